"""Regions: while one is open, outside storages are read and written through stand-ins."""

from __future__ import annotations

from collections.abc import Callable, Collection, Hashable, Iterator, Sequence
from typing import Any, Self

import jax
import jax.numpy as jnp

from jtransforms.base import atomic
from jtransforms.base.types import Value
from jtransforms.core import checks, provenance
from jtransforms.core.primitive import Primitive, Wrapper, is_concrete
from jtransforms.core.state import end_levels, state, unwatched
from jtransforms.core.tape import Node
from jtransforms.tensors import access
from jtransforms.tensors.storage import Storage, all_or_none
from jtransforms.xla.compile import Compiled
from jtransforms.xla.placement import has_many_places, jax_default, sole_device
from jtransforms.xla.tracing import EAGER, is_tracing, trace_state


class Region:
    """Keeps a function's writes from the storages outside it. Enter it inside the JAX trace."""

    #: Whether it runs any number of times, as that of a loop or a branch does.
    is_body = False
    #: Whether its writes are dropped, since the function will run again.
    is_rehearsal = False
    #: Whether it is one operator's, traced with symbolic sizes. See `padded.tracing`.
    is_symbolic = False
    #: Whether a leaf that is made in it can outlive it.
    keeps_leaves = False
    #: Why the trace cannot stand, in case the function has swallowed that.
    refusal: BaseException | None = None
    #: The Python state that the function reaches, if that is followed.
    heap: Any = None
    accelerator: Any = None

    def __init__(self, name: str, checks: bool = True) -> None:
        self.name = name
        self.parent: Any = state.region
        self.checks = checks and (self.parent is None or self.parent.checks)
        self.fault: Value = None
        #: Whether a trace that is not a region's encloses it.
        self.is_guest: bool = is_tracing() and (
            self.parent is None or self.parent.trace != trace_state()
        )
        self.finished = False
        #: The stand-in of each outside storage, as the enclosing region knows it.
        self.stand_ins: dict[Storage, Storage] = {}
        #: See `watch`.
        self.watched: dict[Hashable, Callable[[], object]] = {}
        #: The storages that were made here, and that have since been used outside.
        self.escaped: list[Storage] = []
        self.starts: dict[Storage, int | None] = {}
        #: What masks were found to select.
        self.searched: dict[Any, Any] = {}
        #: What to call when the trace has ended, the last entry first.
        self.cleanups: list[Callable[[], object]] = [self.searched.clear]
        #: How many levels enclose the region.
        self.depth = len(state.levels)
        self._born = state.levels[-1].serial if state.levels else 0

    def __enter__(self) -> Self:
        self.trace = trace_state()
        state.region = self
        return self

    def __exit__(self, *exception: object) -> None:
        self.finished = True
        end_levels(self.depth)
        while self.cleanups:
            self.cleanups[-1]()
            self.cleanups.pop()
        state.region = self.parent

    def note_rebinding(self, storage: Storage) -> None:
        """Learn that the metadata of a tensor on a storage is about to change."""
        if self.parent is not None:
            self.parent.note_rebinding(storage)

    def outside(self, storage: Storage) -> Storage:
        """Return a storage as the enclosing region knows it."""
        parent = self.parent
        return storage if parent is None or storage.region is parent else parent.stand_in(storage)

    def stand_in(self, storage: Storage) -> Storage:
        """Return the storage that takes the place of an outside one."""
        outer = self.outside(storage)
        inner = self.stand_ins.get(outer) or self.admit(outer, self.capture(outer))
        if inner.moved is not None:
            raise RuntimeError(
                f"{self.name}: a captured tensor shares a storage that resize_ has grown"
            )
        return inner

    def capture(self, outer: Storage) -> Value:
        """Return the value that a new stand-in starts with."""
        return shared_contents(outer)

    def admit(self, outer: Storage, value: Value) -> Storage:
        """Make a stand-in. What the enclosing levels allow in it is checked by `commit`."""
        inner = self.stand_ins[outer] = Storage(value, outer.layout)
        inner.region, inner.trace, inner.born = self, self.trace, self._born
        inner.external = outer.external or self.parent is None
        inner.condition, inner.is_entropy = outer.condition, outer.is_entropy
        inner.copied_from = outer, outer.layout
        if has_many_places() and sole_device(home := outer.home) is not None:
            inner.traced_home = home
        return inner

    def note_device(self, device: Any) -> None:
        """Learn that a tensor belongs on a device. The first accelerator is the one to run on."""
        if device.platform != "cpu":
            self.accelerator = self.accelerator or device
        if self.parent is not None:
            self.parent.note_device(device)

    def device(self) -> Any:
        """Return the device that the program is going to run on, as far as one can tell."""
        placed = [x for x in self.stand_ins.values() if x.traced_home is not None]
        largest = max(placed, key=lambda storage: storage.layout.nbytes, default=None)
        outer = jax_default() if self.parent is None else self.parent.device()
        return self.accelerator or (outer if largest is None else sole_device(largest.traced_home))

    def trace_back(self, values: Sequence[Value]) -> tuple[Sequence[Any], Sequence[Value]]:
        """Return the values twice: with this region's inputs as positions, and as seen outside."""
        return values, values

    def vouches_for(self, array: Value, is_bad: Callable[[Any], Any]) -> bool:
        """Return whether a check is made before the program starts, which then runs only if it passes."""
        return self.parent is not None and self.parent.vouches_for(array, is_bad)

    def can_assume(self) -> bool:
        """Return whether the running code may look at contents, which the program then checks."""
        return False

    def assume_contents(self, array: Value, need: str, way_out: str) -> Value:
        """Return what a traced array holds in the call at hand, or `None` unless `can_assume`."""
        return None

    def outside_nodes(self) -> Collection[Node]:
        """Return the nodes that stand for parts of a tape outside the region."""
        return ()

    def written(self) -> list[Storage]:
        """Return the outside storages whose stand-ins were written to."""
        return [outer for outer, inner in self.stand_ins.items() if inner.version]

    def run(self, op: Primitive, kernel: Callable[..., Any], operands: tuple[Value, ...]) -> Any:
        """Run a kernel."""
        return unwatched(kernel, *operands)

    def release(self, storage: Storage) -> None:
        """Take over a storage that was made here and is still in use, if it holds a constant."""
        value = storage.value
        if storage.version or isinstance(value, Wrapper) or not provenance.is_constant(value):
            raise RuntimeError(
                f"a tensor of shape {storage.layout.shape} escaped from {self.name}: it only stood for "
                "a value while the function was traced. Return it from the function, in a tuple, list "
                "or dict, or write it into an existing tensor with copy_."
            )
        storage.value, storage.region, storage.trace = provenance.evaluate(value), None, EAGER
        self.escaped.append(storage)


def shared_contents(storage: Storage) -> Value:
    """Return a storage's value, which no write will then donate."""
    with atomic.lock:
        storage.reads += 1
        storage.owned = False
        return access.contents(storage)


def enclosing() -> Iterator[Any]:
    """Yield the open regions, the innermost first."""
    region = state.region
    while region is not None:
        yield region
        region = region.parent


def watch(key: Hashable, look: Callable[[], object]) -> None:
    """Let the programs being traced run only while `look()` equals what it gave after the trace."""
    for region in enclosing():
        region.watched[key] = look


def follow(thing: Any, name: str) -> None:
    """Let the programs being traced depend on an object's state, however they came by it."""
    for region in enclosing():
        if region.heap is not None:
            region.heap.follow(thing, name)


def check_writes(name: str, storages: Sequence[Storage]) -> None:
    """Refuse writes to whole storages that the running transforms could not honour."""
    for storage in storages:
        storage.check_writable(name, storage.layout)


@Compiled
def _merged(base: jax.Array, ours: jax.Array, theirs: jax.Array) -> jax.Array:
    return jnp.where((ours == base) | ((ours != ours) & (base != base)), theirs, ours)


def commit(
    name: str, storages: Sequence[Storage], old_values: Sequence[Value], new_values: Sequence[Value]
) -> None:
    """Give storages the values that a region made of their old ones: all of them, or none.

    What another thread has written meanwhile stays, in the elements that the region left alone.
    """
    check_writes(name, storages)
    for storage, value in zip(storages, new_values, strict=True):
        storage.check_holds(name, value, storage.layout.shape)

    def replace() -> None:
        for storage, old, new in zip(storages, old_values, new_values, strict=True):
            now = storage.value
            is_plain = all(x is not None and is_concrete(x) for x in (old, new, now))
            storage.replace(_merged(old, new, now) if is_plain and now is not old else new)

    all_or_none(storages, replace)


def report(fault: Value) -> None:
    """Raise a region's fault if it is known, and else pass it to the enclosing region."""
    if fault is not None:
        (checks.raise_fault if is_concrete(fault) else checks.record_fault)(fault)
