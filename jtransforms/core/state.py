"""The level stack and the other per-thread state."""

from __future__ import annotations

import itertools
import threading
from collections.abc import Callable
from typing import TYPE_CHECKING, Any, ClassVar, Protocol, Self, TypeAlias

import jax
from jax.extend.core import find_top_trace, set_current_trace

from jtransforms.base.atomic import lock
from jtransforms.base.types import Value

if TYPE_CHECKING:
    from jtransforms.core.primitive import Primitive
    from jtransforms.tensors.layout import Layout
    from jtransforms.tensors.storage import Storage

_serials = itertools.count(1)


class Level:
    """One running transform. Use it as a context manager: leaving it kills all its wrappers."""

    kind: ClassVar[str]
    #: Whether `signature` is all that a program traced under this level depends on.
    can_stage = False

    def __init__(self) -> None:
        #: Unique, and greater than that of every enclosing level.
        self.serial = next(_serials)
        #: The position in the stack. Cached programs name a level by it.
        self.depth = len(state.levels)
        self.alive = False
        #: Older storages that may hold this level's values all the same.
        self.admitted: set[Storage] = set()
        #: Parts of storages that this level took a copy of, and that must not change under it.
        self.pinned: dict[Storage, list[Layout]] = {}
        #: The parts of the pinned storages that were read under this level, one entry a read.
        self.reached: dict[Storage, list[Layout]] = {}

    def __enter__(self) -> Self:
        self.alive = True
        state.levels = (*state.levels, self)
        return self

    def __exit__(self, *exception: object) -> None:
        self.alive = False
        state.levels = state.levels[: self.depth]
        self.admitted.clear()
        self.pinned.clear()

    def process(self, op: Primitive, operands: tuple[Value, ...], static: dict[str, Any]) -> Any:
        """Run `op`, given that this is the highest level among its operands."""
        raise NotImplementedError

    def signature(self) -> tuple[Any, ...]:
        """Return all that a program traced under this level depends on, without its identity."""
        return (self.kind,)


class Region(Protocol):
    """A function being traced by one of our own compiling transforms."""

    #: JAX's trace state inside the region.
    trace: Any
    #: Whether run-time checks are wanted.
    checks: bool
    #: The first failed check so far, as a code and a detail. `None` before any check.
    fault: Value

    finished: bool
    #: What `Storage.start` gave for storages of this region. A trace depends on that.
    starts: dict[Storage, int | None]

    def __exit__(self, *exception: object) -> None:
        """Give way to the enclosing region."""

    def note_rebinding(self, storage: Storage) -> None:
        """Learn that the metadata of a tensor on a storage is about to change."""

    def stand_in(self, storage: Storage) -> Storage:
        """Return the storage that takes the place of an outside one while tracing."""

    def release(self, storage: Storage) -> None:
        """Take over a storage that was made in this finished region, or raise."""

    def vouches_for(self, array: Value, is_bad: Callable[[Any], Any]) -> bool:
        """Return whether a check is made before the program starts, which then runs only if it passes."""

    def run(self, op: Primitive, kernel: Callable[..., Any], operands: tuple[Value, ...]) -> Any:
        """Run a kernel."""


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
    region: Region | None = None
    condition: Condition | None = None
    #: While `make_fx` traces, it is told of each operator, kernel and check.
    recorder: Any = None
    #: While an eager call is watched, each kernel that runs, with its operands and result.
    kernel_log: list[Any] | None = None
    #: An array that nothing will read again, and the list for the result of the kernel that takes it.
    donation: tuple[Value, list[Value]] | None = None


state = State()
_x64: Any = jax.enable_x64


#: The fields of `state`, JAX's 64-bit mode and trace, and whether this thread holds the lock.
Snapshot: TypeAlias = tuple[dict[str, Any], Any, Any, bool]


def snapshot() -> Snapshot:
    """Return all that a call changes in its thread while it runs."""
    return vars(state).copy(), _x64.get_local(), find_top_trace(()), lock._is_owned()


def restore(before: Snapshot) -> None:
    """Go back to a snapshot. An interrupt may have kept any context from exiting."""
    fields, mode, trace, was_locked = before
    for level in state.levels[len(fields.get("levels", ())) :]:
        level.alive = False
    while state.region is not None and state.region is not fields.get("region"):
        state.region.__exit__(BaseException)
    vars(state).clear()
    vars(state).update(fields)
    _x64.set_local(mode)
    if find_top_trace(()) is not trace:
        set_current_trace(trace).__enter__()
    while not was_locked and lock._is_owned():
        lock.release()


def bar_shortcut() -> None:
    """Note that the running operator call does more than run a kernel, and must do so each time."""
    if state.kernel_log is not None:
        state.kernel_log += [None, None]
