"""Lets an eager operator call go straight to its kernels.

Outside all transforms, what an operator does is decided by its tensors' layouts and its other
arguments, unless it looks at the contents. So a call that repeats is watched. If it only ran kernels
on its arguments or took views of them, later calls like it skip the checks, the promotion and the levels.
"""

from __future__ import annotations

from collections.abc import Callable, Hashable
from functools import partial
from typing import Any

import jax

from jtransforms.base import atomic
from jtransforms.base.types import NUMBER_TYPES, Value
from jtransforms.core.errors import api_boundary, trim_traceback
from jtransforms.core.primitive import as_tuple
from jtransforms.core.state import state
from jtransforms.dispatch.shortcuts import Shortcut, Shortcuts
from jtransforms.dispatch.tags import HOST, INPLACE, METADATA, VIEW
from jtransforms.tensors.layout import Layout
from jtransforms.tensors.storage import Storage
from jtransforms.tensors.tensor import Tensor, handle
from jtransforms.tensors.views.chain import Chain
from jtransforms.xla.tracing import x64_mode

#: A shortcut keeps all its kernels' results until it ends.
_MOST_KERNELS = 6


def _none(tensors: list[Tensor], arrays: list[Value]) -> Any:
    """The shortcut of a call that has to take the usual path."""
    return NotImplemented


def _untried(tensors: list[Tensor], arrays: list[Value]) -> Any:
    """Marks a call that has been made once. Most never repeat, and watching costs time."""


def _itself(tensors: list[Tensor], arrays: list[Value]) -> Tensor:
    return tensors[0]


def _view(layout: Layout, chain: Chain, tensors: list[Tensor], arrays: list[Value]) -> Tensor:
    base = tensors[0]._base
    return handle(tensors[0]._storage, layout, chain, None, tensors[0] if base is None else base)


def _each(shortcuts: list[Shortcut], tensors: list[Tensor], arrays: list[Value]) -> Any:
    return tuple([shortcut(tensors, arrays) for shortcut in shortcuts])


def _kernels(
    steps: list[tuple[Callable[..., Any], list[int] | None]],
    numbers: list[Any],
    place: int,
    layout: Layout | None,
    tensors: list[Tensor],
    pool: list[Value],
) -> Tensor:
    """Run kernels on a pool: the call's arrays, `numbers`, and then the kernels' outputs.

    A step names its operands by their positions in it, or takes all of it. The array at `place` becomes a
    new tensor, or without a layout is written to the first argument.
    """
    pool += numbers
    for kernel, places in steps:
        output = kernel(*pool) if places is None else kernel(*map(pool.__getitem__, places))
        pool += output if type(output) is tuple else (output,)
    if layout is not None:
        return handle(Storage(pool[place], layout, True, True), layout)
    tensors[0]._storage.replace(pool[place], owned=True)
    return tensors[0]


class Repeats(Shortcuts):
    """The shortcuts of an operator, which `run(args, kwargs)` computes in the usual way."""

    def __init__(self, run: Callable[[Any, dict[str, Any]], Any], tags: frozenset[str]) -> None:
        super().__init__("arithmetic" in tags)
        self._run, self._writes = run, "inplace" in tags

    def call(self, args: Any, kwargs: dict[str, Any], modes: Hashable, is_recording: bool) -> Any:
        """Return the operator's result, or `NotImplemented` to leave the call to the usual path."""
        if (
            state.levels
            or state.region
            or state.detector
            or state.autocast
            or state.kernel_log is not None
        ):
            return NotImplemented
        mode = x64_mode.get_local()
        try:
            return atomic.within(atomic.lock, self._call, args, kwargs, modes, is_recording, mode)
        except BaseException as error:
            x64_mode.set_local(mode)
            trim_traceback(error)
            raise

    def _call(self, args: Any, kwargs: Any, modes: Hashable, is_recording: bool, mode: Any) -> Any:
        shortcut, key, tensors, arrays = self.find(args, kwargs, modes, is_recording)
        if shortcut is None:
            if key is not None and tensors:
                self.keep(key, _untried)
            return NotImplemented
        if shortcut is _untried:
            return self._watch(key, tensors, arrays, args, kwargs)
        x64_mode.set_local(True)
        result = shortcut(tensors, arrays)
        x64_mode.set_local(mode)
        return result

    @api_boundary
    def _watch(
        self, key: Hashable, tensors: list[Tensor], given: list[Value], args: Any, kwargs: Any
    ) -> Any:
        before = {x._storage: (x._storage.reads, x._storage.version) for x in tensors}
        log: list[Any] = []
        state.kernel_log = log
        result = self._run(args, kwargs)
        state.kernel_log = None
        reads = sum(storage.reads - counts[0] for storage, counts in before.items())
        writes = sum(storage.version - counts[1] for storage, counts in before.items())
        is_in_place, found = bool(args) and result is args[0] and "out" not in kwargs, None
        if log and writes == is_in_place:
            found = _learn(log, given, reads, result, is_in_place)
        elif len(tensors) == 1 and not (log or reads or writes or self._writes):
            found = _learn_views(tensors[0], result)
        self.keep(key, found or _none)
        return result


def can_repeat(tags: frozenset[str]) -> bool:
    """Return whether an operator does nothing but run kernels and take views, unless it says so."""
    return tags.isdisjoint((*HOST, *METADATA, "attribute")) and not tags.issuperset(VIEW + INPLACE)


def _learn_views(tensor: Tensor, result: Any) -> Shortcut | None:
    """Return the shortcut for a call that gave its one tensor back, or plain views of it."""
    if result is tensor:
        return _itself
    base, views = tensor if tensor._base is None else tensor._base, as_tuple(result)
    if tensor._gate or not all(type(x) is Tensor and x._base is base for x in views):
        return None
    if any(x._gate or x._lineage or x._storage is not tensor._storage for x in views):
        return None
    each: list[Shortcut] = [partial(_view, view._layout, view._chain) for view in views]
    return partial(_each, each) if type(result) is tuple else each[0]


def _learn(
    log: list[Any], given: list[Value], reads: int, result: Any, is_in_place: bool
) -> Shortcut | None:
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
        steps.append((kernel.eager(), None if taken == pool else list(map(pool.index, taken))))
        pool += map(id, as_tuple(output))
    if (made := id(result._storage.value)) in arguments or made not in pool:
        return None
    layout = None if is_in_place else result._layout
    return partial(_kernels, steps, numbers, pool.index(made), layout)
