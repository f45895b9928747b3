"""Lets an eager operator call go straight to its kernels.

Outside all transforms, what an operator does is decided by its tensors' layouts and its other
arguments, unless it looks at the contents. So a call that repeats is watched. If it only ran kernels
on its arguments or took views of them, later calls like it skip the checks, the promotion and the levels.
"""

from __future__ import annotations

from collections.abc import Callable, Iterable
from typing import Any, NamedTuple

import jax
from jax.core import Tracer

from jtransforms.base import dtypes
from jtransforms.base.types import NUMBER_TYPES, Size, Value
from jtransforms.core.primitive import Wrapper, as_tuple
from jtransforms.core.state import state
from jtransforms.tensors.layout import Layout
from jtransforms.tensors.storage import Storage
from jtransforms.tensors.tensor import Tensor, handle
from jtransforms.tensors.views.chain import Chain
from jtransforms.xla.tracing import is_tracing

_PLAIN = frozenset({bool, int, str, type(None), type(...), dtypes.DType})
_SEQUENCES = frozenset({tuple, list, Size})
_NOT_CONCRETE = (Wrapper, Tracer)
_MOST_ENTRIES = 512
#: A shortcut keeps all its kernels' results until it ends.
_MOST_KERNELS = 6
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
    """Add arguments to a cache key, and collect their tensors and the arrays of those tensors' storages.

    Return false unless all are simple: numbers, strings, tensors without a history on concrete storages,
    and containers of those. With `takes_any_float`, floats go among the arrays, not into the key.
    """
    for argument in arguments:
        kind = type(argument)
        if kind is Tensor:
            storage, layout, gate = argument._storage, argument._layout, argument._gate
            value = storage.value
            if (
                type(storage) is not Storage
                or storage.moved
                or storage.region
                or storage.copied_from
                or isinstance(value, _NOT_CONCRETE)
                or (gate is not None and not gate.is_idle)
            ):
                return False
            if layout is storage.layout and gate is None and not argument._chain:
                key.append(layout)
            elif layout.shifts or layout.mapped or argument._lineage:
                return False
            else:  # Views compare by identity. A shortcut gives the same ones each time.
                key.append((layout, storage.layout, argument._chain, gate is None))
            tensors.append(argument)
            given.append(value)
        elif kind in _PLAIN:
            key.append((kind, argument))
        elif kind is float and takes_any_float and not 0 < abs(argument) < _TINY:
            given.append(argument)
            key.append(kind)
        elif kind is float:
            key.append((kind, argument.hex()))
        elif kind in _SEQUENCES or kind is dict:
            key.append((kind, tuple(argument) if kind is dict else len(argument)))
            if not describe(argument.values() if kind is dict else argument, key, tensors, given):
                return False
        elif kind is slice:
            key.append(kind)
            if not describe((argument.start, argument.stop, argument.step), key, tensors, given):
                return False
        else:
            return False
    return True


class _View(NamedTuple):
    layout: Layout
    chain: Chain


class _Shortcut(NamedTuple):
    #: Each kernel, with its operands as positions in a pool: the collected arguments, `numbers`, and then
    #: the kernels' outputs. `None` stands for the whole pool.
    steps: list[tuple[Callable[..., Any], list[int] | None]]
    numbers: list[Any]
    #: The position of the result's array, if a kernel gives it.
    place: int | None
    #: The layout of a new result, the views of the first argument that are returned, or `None` to return
    #: that argument, with the array written to it.
    form: Layout | _View | list[_View] | None


def _viewed(tensor: Tensor, view: _View) -> Tensor:
    base = tensor if tensor._base is None else tensor._base
    return handle(tensor._storage, view.layout, view.chain, None, base)


class Shortcuts:
    """What is known about the eager calls of one operator."""

    def __init__(
        self,
        dispatch: Callable[[tuple[Any, ...], dict[str, Any]], Any],
        takes_any_float: bool,
        gives_views: bool,
    ) -> None:
        self._dispatch = dispatch
        self._takes_any_float = takes_any_float
        self._gives_views = gives_views
        self._known: dict[tuple[Any, ...], Any] = {}

    def call(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        """Return the operator's result, or `NotImplemented` to leave the call to the usual path."""
        key: list[Any] = [dtypes.default.dtype, *kwargs]
        tensors: list[Tensor] = []
        pool: list[Value] = []
        arguments = (*args, *kwargs.values()) if kwargs else args
        is_simple = describe(arguments, key, tensors, pool, self._takes_any_float)
        if not (is_simple and tensors) or is_tracing():
            return NotImplemented
        # Operands are told apart by identity, so repeats make another case.
        if len(pool) == 2:
            key.append(pool[0] is pool[1])
        elif len(pool) > 2:
            identities = list(map(id, pool))
            key += map(identities.index, identities)
        shortcut = self._known.get(tuple(key), NotImplemented)
        if type(shortcut) is not _Shortcut:
            if shortcut is _SEEN:
                return self._watch(tuple(key), tensors, pool, args, kwargs)
            if shortcut is NotImplemented:
                if len(self._known) >= _MOST_ENTRIES:
                    self._known.clear()
                self._known[tuple(key)] = _SEEN
            return NotImplemented
        steps, numbers, place, form = shortcut
        pool += numbers
        for kernel, places in steps:
            output = kernel(*pool) if places is None else kernel(*map(pool.__getitem__, places))
            pool += output if type(output) is tuple else (output,)
        if type(form) is Layout:
            return handle(Storage(pool[place or 0], form, True, True), form)
        if type(form) is _View:
            return _viewed(tensors[0], form)
        if type(form) is list:
            return tuple([_viewed(tensors[0], view) for view in form])
        if place is not None:
            tensors[0]._storage.replace(pool[place], owned=True)
        return tensors[0]

    def _watch(
        self,
        key: tuple[Any, ...],
        tensors: list[Tensor],
        given: list[Value],
        args: tuple[Any, ...],
        kwargs: dict[str, Any],
    ) -> Any:
        before = {x._storage: (x._storage.reads, x._storage.version) for x in tensors}
        log: list[Any] = []
        state.kernel_log = log
        try:
            result = self._dispatch(args, kwargs)
        finally:
            state.kernel_log = None
        reads = sum(storage.reads - counts[0] for storage, counts in before.items())
        writes = sum(storage.version - counts[1] for storage, counts in before.items())
        is_in_place = bool(args) and result is args[0] and "out" not in kwargs
        if log and writes == is_in_place:
            self._known[key] = _learn(log, given, reads, result, is_in_place)
        elif self._gives_views and len(tensors) == 1 and not (log or reads or writes):
            self._known[key] = _learn_views(tensors[0], result)
        else:
            self._known[key] = None
        return result


def _learn_views(tensor: Tensor, result: Any) -> _Shortcut | None:
    """Return the shortcut for a call that gave its one tensor back, or plain views of it."""
    if result is tensor:
        return _Shortcut([], [], None, None)
    base, views = tensor if tensor._base is None else tensor._base, as_tuple(result)
    if tensor._gate or not all(type(x) is Tensor and x._base is base for x in views):
        return None
    if any(x._gate or x._lineage or x._storage is not tensor._storage for x in views):
        return None
    forms = [_View(view._layout, view._chain) for view in views]
    return _Shortcut([], [], None, forms if type(result) is tuple else forms[0])


def _learn(
    log: list[Any], given: list[Value], reads: int, result: Any, is_in_place: bool
) -> _Shortcut | None:
    """Return the shortcut for a call that ran kernels, and used its tensors for nothing else."""
    if len(log) > _MOST_KERNELS or None in log or type(result) is not Tensor:
        return None
    if result._chain or result._layout is not result._storage.layout:
        return None
    if not is_in_place and (result._gate or result._base is not None):
        return None
    arguments = set(map(id, given))
    operands = [x for _, some, _ in log for x in some]
    if reads != sum(isinstance(x, jax.Array) and id(x) in arguments for x in operands):
        return None
    if not arguments <= set(map(id, operands)):  # such a tensor says where the result goes
        return None
    numbers = [x for x in operands if x is None or isinstance(x, NUMBER_TYPES)]
    numbers = [x for x in numbers if id(x) not in arguments]
    pool, steps = list(map(id, given + numbers)), []
    for kernel, some, output in log:
        if not set(taken := list(map(id, some))) <= set(pool):
            return None
        steps.append((kernel, None if taken == pool else list(map(pool.index, taken))))
        pool += map(id, as_tuple(output))
    if (made := id(result._storage.value)) in arguments or made not in pool:
        return None
    return _Shortcut(steps, numbers, pool.index(made), None if is_in_place else result._layout)
