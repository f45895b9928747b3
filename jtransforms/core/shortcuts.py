"""Lets an eager operator call go straight to its kernel.

Outside all transforms, what an operator does is decided by its tensors' layouts and its other
arguments, unless it looks at the contents. So the first call is watched. If it only ran one kernel
on its arguments, later calls like it skip the checks, the promotion and the levels.
"""

from __future__ import annotations

from collections.abc import Callable, Iterable
from typing import Any, NamedTuple

import jax
from jax.core import Tracer

from jtransforms.core import dtypes
from jtransforms.core.layout import Layout
from jtransforms.core.primitive import Wrapper
from jtransforms.core.state import EAGER, state, trace_state
from jtransforms.core.storage import Storage
from jtransforms.core.tensor import Tensor, handle
from jtransforms.core.types import NUMBER_TYPES

_PLAIN = frozenset({bool, int, str, type(None)})
_NOT_CONCRETE = (Wrapper, Tracer)
_MOST_ENTRIES = 512


def describe(arguments: Iterable[Any], key: list[Any], tensors: list[Tensor]) -> bool:
    """Add arguments to a cache key, and collect their tensors. Return false unless all are simple.

    Simple are numbers, strings, tensors that show a whole concrete storage, and containers of those.
    """
    for argument in arguments:
        kind = type(argument)
        if kind is Tensor:
            storage, layout = argument._storage, argument._layout
            if type(storage) is not Storage or layout is not storage.layout or argument._chain:
                return False
            if storage.moved or storage.region or isinstance(storage.value, _NOT_CONCRETE):
                return False
            tensors.append(argument)
            key.append(layout)
        elif kind is float:
            key.append((kind, argument.hex()))
        elif kind in _PLAIN:
            key.append((kind, argument))
        elif kind is tuple or kind is list or kind is dict:
            key.append((kind, tuple(argument) if kind is dict else len(argument)))
            if not describe(argument.values() if kind is dict else argument, key, tensors):
                return False
        else:
            return False
    return True


class _Shortcut(NamedTuple):
    kernel: Callable[..., Any]
    #: The kernel's operands, as positions among the tensors' arrays followed by `numbers`.
    #: `None` if they are just those, in order.
    places: list[int] | None
    numbers: list[Any]
    layout: Layout


class Shortcuts:
    """What is known about the eager calls of one operator."""

    def __init__(self, dispatch: Callable[[tuple[Any, ...], dict[str, Any]], Any]) -> None:
        self._dispatch = dispatch
        self._known: dict[tuple[Any, ...], _Shortcut | None] = {}

    def call(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        """Return the operator's result, or `NotImplemented` to leave the call to the usual path."""
        key: list[Any] = [jax.enable_x64.value, dtypes.get_default_dtype().name, *kwargs]
        tensors: list[Tensor] = []
        if not describe((*args, *kwargs.values()) if kwargs else args, key, tensors):
            return NotImplemented
        if not tensors or not trace_state() == EAGER:  # noqa: SIM201 (`!=` is slower)
            return NotImplemented
        arrays = [tensor._storage.value for tensor in tensors]
        if len(arrays) > 1:  # operands are told apart by identity, so repeats make another case
            identities = list(map(id, arrays))
            key += map(identities.index, identities)
        shortcut = self._known.get(tuple(key), NotImplemented)
        if shortcut is NotImplemented:
            return self._watch(tuple(key), tensors, args, kwargs)
        if shortcut is None:
            return NotImplemented
        kernel, places, numbers, layout = shortcut
        arrays += numbers
        result = kernel(*arrays) if places is None else kernel(*[arrays[at] for at in places])
        return handle(Storage(result, layout, True, True), layout)

    def _watch(
        self,
        key: tuple[Any, ...],
        tensors: list[Tensor],
        args: tuple[Any, ...],
        kwargs: dict[str, Any],
    ) -> Any:
        storages = [tensor._storage for tensor in tensors]
        arrays = [id(storage.value) for storage in storages]
        before = sum(storage.reads + storage.version for storage in set(storages))
        log: list[Any] = []
        state.kernel_log = log
        try:
            result = self._dispatch(args, kwargs)
        finally:
            state.kernel_log = None
        uses = sum(storage.reads + storage.version for storage in set(storages)) - before
        if len(self._known) >= _MOST_ENTRIES:
            self._known.clear()
        self._known[key] = _learn(log, arrays, uses, result)
        return result


def _learn(log: list[Any], arrays: list[int], uses: int, result: Any) -> _Shortcut | None:
    """Return the shortcut for a call that ran one kernel, and used its tensors for nothing else."""
    if len(log) != 1 or type(result) is not Tensor or result._chain:
        return None
    kernel, operands, output = log[0]
    numbers = [x for x in operands if id(x) not in arrays]
    if result._storage.value is not output or result._layout is not result._storage.layout:
        return None
    if uses != len(operands) - len(numbers):
        return None
    if not set(arrays) <= set(map(id, operands)):  # such a tensor says where the result goes
        return None
    if not all(x is None or isinstance(x, NUMBER_TYPES) for x in numbers):
        return None
    pool = arrays + list(map(id, numbers))
    given = list(map(id, operands))
    return _Shortcut(
        kernel, None if given == pool else list(map(pool.index, given)), numbers, result._layout
    )
