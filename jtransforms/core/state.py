"""The level stack and the other per-thread state."""

from __future__ import annotations

import itertools
import sys
import threading
from collections.abc import Callable, Sequence
from typing import Any, ClassVar, Self, TypeAlias

import jax
from jax.extend.core import find_top_trace, set_current_trace

from jtransforms.base import dtypes
from jtransforms.base.atomic import lock
from jtransforms.base.types import Value
from jtransforms.xla.tracing import is_jit_disabled, x64_mode

_serials = itertools.count(1)


class Level:
    """One running transform. Use it as a context manager: leaving it kills all its wrappers."""

    kind: ClassVar[str]
    #: Whether `signature` is all that a program traced under this level depends on.
    can_stage = False
    #: Whether its wrappers' tags are edges of a tape, which differ from call to call.
    has_tape = False
    #: If it may have to start again, the first values of the older storages that were written under it.
    #: An ellipsis stands for a change that cannot be undone.
    overwritten: dict[Any, Value] | None = None

    def __init__(self) -> None:
        #: Unique, and greater than that of every enclosing level.
        self.serial = next(_serials)
        #: A storage that was made under an earlier level than this may not hold its values.
        self.floor = self.serial
        #: The position in the stack. Cached programs name a level by it.
        self.depth = len(state.levels)
        self.alive = False
        #: Older storages that may hold this level's values all the same.
        self.admitted: set[Any] = set()
        #: Parts of storages that this level took a copy of, and that must not change under it.
        self.pinned: dict[Any, list[Any]] = {}
        #: The parts of the pinned storages that were read under this level, one entry a read.
        self.reached: dict[Any, list[Any]] = {}
        #: What masks were found to select.
        self.searched: dict[Any, Any] = {}

    def __enter__(self) -> Self:
        self.alive = True
        state.levels = (*state.levels, self)
        return self

    def __exit__(self, *exception: object) -> None:
        end_levels(self.depth)
        self.alive = False
        self.admitted.clear()
        self.pinned.clear()
        self.searched.clear()

    def process(self, op: Any, operands: tuple[Value, ...], static: dict[str, Any]) -> Any:
        """Run `op`, given that this is the highest level among its operands."""
        raise NotImplementedError

    def owns(self, value: Value) -> bool:
        """Return whether the outermost wrapper of a value is this level's."""
        return getattr(value, "level", None) is self

    def split(self, value: Value) -> tuple[tuple[Value, ...], Any]:
        """Return the parts and the tag of this level's wrapper. Any other value is its own one part."""
        parts, (_, tag) = value.tree_flatten() if self.owns(value) else ((value,), (None, None))
        return parts, tag

    def lifted(self, value: Value, dim: int) -> Value:
        """For a level without a tape, return any value as a wrapper that `join` makes with the tag `dim`."""
        raise NotImplementedError

    def join(self, parts: Sequence[Value], tag: Any) -> Value:
        """Undo `split` of a wrapper."""
        raise NotImplementedError

    def signature(self) -> tuple[Any, ...]:
        """Return all that a program traced under this level depends on, without its identity."""
        return (self.kind,)


class Condition:
    """A branch that only some examples of a `vmap` take, and that runs for all of them."""

    def __init__(self, taken: Value) -> None:
        #: A batched Boolean scalar, which includes the enclosing conditions.
        self.taken = taken
        #: The views taken in the branch, by id. Their metadata is the branch's own to change.
        self.views: dict[int, Any] = {}


class State(threading.local):
    """What is running in this thread."""

    levels: tuple[Level, ...] = ()
    grad_enabled = True
    #: Reverse-mode levels with a lower serial do not record: `no_grad` enclosed a later one.
    grad_floor = 0
    #: The innermost `staging.regions.Region`: a function that one of our transforms is tracing.
    region: Any = None
    condition: Condition | None = None
    #: The `autocast.Casting` that is in force, if any.
    autocast: Any = None
    #: Under `detect_anomaly`, the `anomalies.Detector`.
    detector: Any = None
    #: The `jax.Device` that `set_default_device` chose, if any.
    default_device: Any = None
    #: Where there are several devices, the operator that is running. See `dispatch.placing`.
    operator: Any = None
    #: Whether that one only reads, so that an error about an index need not wait for a GPU.
    may_raise_late = False
    #: While `make_fx` traces, it is told of each operator, kernel and check.
    recorder: Any = None
    #: While `jit` traces, how each value that depends on its inputs was made. See `provenance`.
    recipes: Any = None
    #: While `jit` traces, the `symbols.Script` of the Python values that differ between its calls.
    script: Any = None
    #: While `jit` traces, the profile function that watches the user's code.
    watcher: Any = None
    #: While an eager call is watched, each kernel that runs, with its operands and result.
    kernel_log: list[Any] | None = None
    #: An array that nothing will read again, and the list for the result of the kernel that takes it.
    donation: tuple[Value, list[Value]] | None = None


state = State()


#: The fields of `state`, JAX's 64-bit mode and trace, and whether this thread holds the lock.
Snapshot: TypeAlias = tuple[dict[str, Any], Any, Any, bool]


def end_levels(depth: int) -> None:
    """Leave so many levels running. A tape has no exit of its own, and ends with what encloses it."""
    for level in state.levels[depth:]:
        level.alive = False
    state.levels = state.levels[:depth]


def is_stepping() -> bool:
    """Return whether the user is debugging, and wants functions, loops and branches run as Python."""
    return state.detector is not None or is_jit_disabled()


def settings() -> tuple[Any, ...]:
    """Return the modes of this thread that a trace depends on."""
    return (
        state.grad_enabled,
        state.grad_floor > 0,
        state.autocast,
        state.default_device,
        is_stepping(),
        x64_mode.value,
        dtypes.default.dtype,
        jax.default_matmul_precision.value,
    )


def snapshot() -> Snapshot:
    """Return all that a call changes in its thread while it runs."""
    return vars(state).copy(), x64_mode.get_local(), find_top_trace(()), lock._is_owned()


def restore(before: Snapshot) -> None:
    """Go back to a snapshot. An interrupt may have kept any context from exiting."""
    fields, mode, trace, was_locked = before
    for level in state.levels[len(fields.get("levels", ())) :]:
        level.alive = False
    while state.region is not None and state.region is not fields.get("region"):
        state.region.__exit__(BaseException)
    vars(state).clear()
    vars(state).update(fields)
    x64_mode.set_local(mode)
    if find_top_trace(()) is not trace:
        set_current_trace(trace).__enter__()
    while not was_locked and lock._is_owned():
        lock.release()


def is_watched() -> bool:
    """Return whether the watcher of a trace sees each call right now."""
    return state.watcher is not None and sys.getprofile() is state.watcher


def unwatched(action: Callable[..., Any], *args: Any) -> Any:
    """Call the library's own code without the watcher, which would make it several times slower."""
    if not is_watched():
        return action(*args)
    try:
        sys.setprofile(None)
        return action(*args)
    finally:
        sys.setprofile(state.watcher)


def bar_shortcut() -> None:
    """Note that the running operator call does more than run kernels, and must do so each time."""
    if state.kernel_log is not None:
        state.kernel_log.append(None)
