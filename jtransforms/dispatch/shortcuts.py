"""Lets an eager operator call go straight to its kernel.

Outside all transforms, what an operator does is decided by its tensors' layouts and its other
arguments, unless it looks at the contents. So a call that repeats is watched. If it only ran one
kernel on its arguments, later calls like it skip the checks, the promotion and the levels.
"""

from __future__ import annotations

from collections.abc import Callable, Iterable
from typing import Any, NamedTuple

import jax
from jax.core import Tracer

from jtransforms.base import dtypes
from jtransforms.base.types import NUMBER_TYPES, Value
from jtransforms.core.primitive import Wrapper
from jtransforms.core.state import state
from jtransforms.tensors.layout import Layout
from jtransforms.tensors.storage import Storage
from jtransforms.tensors.tensor import Tensor, handle
from jtransforms.xla.tracing import is_tracing

_PLAIN = frozenset({bool, int, str, type(None)})
_NOT_CONCRETE = (Wrapper, Tracer)
_MOST_ENTRIES = 512
#: A smaller number may be subnormal, which operators treat apart.
_TINY = 2.0**-126
#: Marks a call that has been made once. Most never repeat, and watching costs time.
_SEEN = object()


def describe(
    arguments: Iterable[Any],
    key: list[Any],
    tensors: list[Tensor],
    given: list[Value],
    takes_any_float: bool = False,
) -> bool:
    """Add arguments to a cache key, and collect their tensors and those tensors' arrays.

    Return false unless all are simple: numbers, strings, tensors that show a whole concrete storage,
    and containers of those. With `takes_any_float`, floats go among the arrays, not into the key.
    """
    for argument in arguments:
        kind = type(argument)
        if kind is Tensor:
            storage, layout = argument._storage, argument._layout
            if type(storage) is not Storage or layout is not storage.layout or argument._chain:
                return False
            value = storage.value
            if (
                storage.moved
                or storage.region
                or isinstance(value, _NOT_CONCRETE)
                or (argument._gate is not None and not argument._gate.is_idle)
            ):
                return False
            tensors.append(argument)
            given.append(value)
            key.append(layout)
        elif kind is float and takes_any_float and not 0 < abs(argument) < _TINY:
            given.append(argument)
            key.append(kind)
        elif kind is float:
            key.append((kind, argument.hex()))
        elif kind in _PLAIN:
            key.append((kind, argument))
        elif kind is tuple or kind is list or kind is dict:
            key.append((kind, tuple(argument) if kind is dict else len(argument)))
            if not describe(argument.values() if kind is dict else argument, key, tensors, given):
                return False
        else:
            return False
    return True


class _Shortcut(NamedTuple):
    kernel: Callable[..., Any]
    #: The kernel's operands, as positions among the collected arguments followed by `numbers`.
    #: `None` if they are just those, in order.
    places: list[int] | None
    numbers: list[Any]
    #: That of the result, or `None` if the result is written to the first argument.
    layout: Layout | None


class Shortcuts:
    """What is known about the eager calls of one operator."""

    def __init__(
        self, dispatch: Callable[[tuple[Any, ...], dict[str, Any]], Any], takes_any_float: bool
    ) -> None:
        self._dispatch = dispatch
        self._takes_any_float = takes_any_float
        self._known: dict[tuple[Any, ...], Any] = {}

    def call(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        """Return the operator's result, or `NotImplemented` to leave the call to the usual path."""
        key: list[Any] = [dtypes.default.dtype, *kwargs]
        tensors: list[Tensor] = []
        given: list[Value] = []
        arguments = (*args, *kwargs.values()) if kwargs else args
        is_simple = describe(arguments, key, tensors, given, self._takes_any_float)
        if not (is_simple and tensors) or is_tracing():
            return NotImplemented
        # Operands are told apart by identity, so repeats make another case.
        if len(given) == 2:
            key.append(given[0] is given[1])
        elif len(given) > 2:
            identities = list(map(id, given))
            key += map(identities.index, identities)
        shortcut = self._known.get(tuple(key), NotImplemented)
        if type(shortcut) is not _Shortcut:
            if shortcut is _SEEN:
                return self._watch(tuple(key), tensors, given, args, kwargs)
            if shortcut is NotImplemented:
                if len(self._known) >= _MOST_ENTRIES:
                    self._known.clear()
                self._known[tuple(key)] = _SEEN
            return NotImplemented
        kernel, places, numbers, layout = shortcut
        if numbers:
            given += numbers
        result = kernel(*given) if places is None else kernel(*map(given.__getitem__, places))
        if layout is not None:
            return handle(Storage(result, layout, True, True), layout)
        tensors[0]._storage.replace(result, owned=True)
        return tensors[0]

    def _watch(
        self,
        key: tuple[Any, ...],
        tensors: list[Tensor],
        given: list[Value],
        args: tuple[Any, ...],
        kwargs: dict[str, Any],
    ) -> Any:
        storages = {tensor._storage for tensor in tensors}
        before = sum(storage.reads + storage.version for storage in storages)
        log: list[Any] = []
        state.kernel_log = log
        try:
            result = self._dispatch(args, kwargs)
        finally:
            state.kernel_log = None
        uses = sum(storage.reads + storage.version for storage in storages) - before
        is_in_place = bool(args) and result is args[0] and "out" not in kwargs
        self._known[key] = _learn(log, given, uses, result, is_in_place)
        return result


def _learn(
    log: list[Any], given: list[Value], uses: int, result: Any, is_in_place: bool
) -> _Shortcut | None:
    """Return the shortcut for a call that ran one kernel, and used its tensors for nothing else."""
    if (
        len(log) != 1
        or type(result) is not Tensor
        or result._chain
        or (result._gate and not is_in_place)
    ):
        return None
    kernel, operands, output = log[0]
    pool, taken = list(map(id, given)), list(map(id, operands))
    if result._storage.value is not output or result._layout is not result._storage.layout:
        return None
    if uses != sum(isinstance(x, jax.Array) for x in operands) + is_in_place:
        return None
    if not set(pool) <= set(taken):  # such a tensor says where the result goes
        return None
    numbers = [x for x in operands if id(x) not in pool]
    if not all(x is None or isinstance(x, NUMBER_TYPES) for x in numbers):
        return None
    pool += map(id, numbers)
    places = None if taken == pool else list(map(pool.index, taken))
    return _Shortcut(kernel, places, numbers, None if is_in_place else result._layout)
