"""The mutable cell behind tensors, and the rules for what it may hold."""

from __future__ import annotations

from collections.abc import Callable, Iterable
from typing import Any, NamedTuple, TypeVar

from jtransforms.base import atomic
from jtransforms.base.types import Value
from jtransforms.core.batching import BatchedTensor
from jtransforms.core.donation import is_large
from jtransforms.core.primitive import wrappers
from jtransforms.core.state import Condition, Level, state
from jtransforms.tensors.devices import Home, at_home, home_of
from jtransforms.tensors.facts import known_offset, may_intersect
from jtransforms.tensors.layout import Layout
from jtransforms.tensors.views.chain import Chain
from jtransforms.xla.placement import sole_device
from jtransforms.xla.tracing import EAGER, is_tracing, trace_state

R = TypeVar("R")


class Storage:
    """Holds one immutable value, which a write replaces."""

    # These defaults are those of a storage made outside all transforms, so that one is quick to make.
    #: The serial of the highest level that was live when this storage was made.
    born = 0
    trace = EAGER
    region: Any = None
    condition: Condition | None = None
    #: Whether this is a generator's state, which advances whichever examples draw from it.
    is_entropy = False
    #: Whether it holds a Python number of a compiled function, which is weak in type promotion.
    is_number = False
    #: Whether writes outlive the running region, as for an argument or a captured tensor.
    external = False
    #: The larger storage that replaced this one, and the steps from it to this one's value.
    moved: tuple[Storage, Chain] | None = None
    #: The part of another storage that this one stands for. Storage offsets count from there.
    copied_from: tuple[Storage, Layout] | None = None
    #: Copies that stand for views of it, or what it is such a copy of. No write could reach both.
    twins: Any = None
    #: While its value is traced, where it would be if that were not so.
    traced_home: Home = None
    version = 0
    reads = 0
    #: Counts the changes to how existing tensors view this storage.
    layout_version = 0

    def __init__(
        self, value: Value, layout: Layout, owned: bool = False, is_eager: bool = False
    ) -> None:
        """`is_eager` says that no transform is running, which spares asking."""
        self.value = value
        #: Dense, with the value's shape. It says in which order the elements count as stored.
        self.layout = layout
        #: Whether nothing else refers to the array, so that a write may donate it.
        self.owned = owned
        if not is_eager:
            levels = state.levels
            self.born = levels[-1].serial if levels else 0
            self.trace = trace_state() if is_tracing() else EAGER
            self.region, self.condition = state.region, state.condition

    @property
    def can_donate(self) -> bool:
        """Whether a write should reuse the array's buffer."""
        return self.owned and is_large(self.layout.nbytes)

    @property
    def home(self) -> Home:
        """Where the value lives. A generator's state goes wherever it is needed."""
        return None if self.is_entropy else self.traced_home or home_of(self.value)

    def settle_at(self, home: Home) -> None:
        """Put a new storage where it belongs, or note that for when it leaves the running trace."""
        self.value = at_home(self.value, home)
        if is_tracing() and sole_device(home) is not None:
            self.traced_home = home

    def start(self) -> int | None:
        """Return the byte at which users see this storage begin, if that can be known."""
        if self.copied_from is None:
            return 0
        source, part = self.copied_from
        before, offset = source.start(), known_offset(part)
        start = None if before is None or offset is None else before + offset * part.dtype.itemsize
        if self.region is not None:
            self.region.starts[self] = start
        return start

    def check_writable(self, name: str, layout: Layout) -> None:
        """Refuse a write to part of this storage that the running transforms could not honour."""
        if is_tracing() and trace_state() != self.trace:
            raise RuntimeError(
                f"{name}: cannot write to a tensor of shape {layout.shape} that was made outside "
                "this JAX transform (jax.jit, jax.grad, lax.scan, ...): the write would happen "
                "once, while tracing. Pass the tensor as an argument and return it, or use jt.jit."
            )
        if self.twins:
            raise RuntimeError(
                f"{name}: cannot write to a tensor that shares memory with a view that run-time sizes made "
                "a copy of. Clone one of the two first."
            )
        for level in state.levels:
            if self in level.pinned and any(may_intersect(layout, x) for x in level.pinned[self]):
                raise RuntimeError(
                    f"{name}: cannot write to a tensor of shape {layout.shape} that shares memory "
                    f"with an argument that {level.kind} is differentiating. Write to that "
                    "argument itself, or pass a clone."
                )

    def may_hold(self, level: Level) -> bool:
        """Return whether values of a level may be written here."""
        return level.floor <= self.born or self in level.admitted

    def check_holds(self, name: str, value: Value, shape: tuple[int, ...]) -> None:
        """Refuse a value of a level that began after this storage was made."""
        for wrapper in wrappers(value):
            level = wrapper.level
            if self.may_hold(level):
                continue
            if isinstance(wrapper, BatchedTensor):
                raise RuntimeError(
                    f"{name}: cannot write a per-example value into a tensor of shape {shape} that "
                    "all examples of this vmap share. Create the tensor inside the function, or "
                    "pass it with in_dims=0."
                )
            raise RuntimeError(
                f"{name}: cannot write a value that {level.kind} is tracking into a captured tensor "
                f"of shape {shape}. Create the tensor inside the function, pass it as an argument, "
                "or write value.detach()."
            )

    def replace(self, value: Value, owned: bool = False) -> None:
        """Take a new value, which has passed the checks above. It stays on the old one's devices."""
        old = self.value
        for level in state.levels:
            if level.overwritten is not None and self.born < level.serial:
                level.overwritten.setdefault(self, old)
        self.version += 1
        self.owned = False
        self.value = value if old is None or self.is_entropy else at_home(value, home_of(old))
        self.owned = owned


class Gate(NamedTuple):
    """Keeps a storage's derivative history from a detached tensor and its views."""

    #: Holds the history that was written through the gate, or `None`. Only these tensors see it.
    history: Storage
    #: True for a view taken under `no_grad`, which forward mode passes through.
    reverse_only: bool = False
    #: The `tape.Leaf` that is the history of these tensors instead.
    leaf: Any = None

    @property
    def is_idle(self) -> bool:
        """Whether it makes no difference to a plain array, right now."""
        return self.history.value is None and (self.leaf is None or not state.grad_enabled)


def undoing(storages: Iterable[Storage]) -> Callable[[], None]:
    """Return a function that gives the storages the values back that they have now."""
    before = [(storage, storage.value, storage.version) for storage in storages]
    for storage, _, _ in before:
        storage.owned = False

    def undo() -> None:
        for storage, value, version in before:
            if storage.version != version:
                storage.replace(value)

    return undo


def all_or_none(storages: Iterable[Storage], action: Callable[[], R]) -> R:
    """Call `action`, and give the storages their old values back if it does not finish."""
    return atomic.within(atomic.lock, lambda: atomic.unless_failed(action, undoing(storages)))
