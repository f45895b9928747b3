"""What loops and branches share: their bodies' writes, and the search for a stable form.

A body runs under the live levels. Each level in turn is then peeled off, so that `lax` sees plain
arrays. Values travel in dicts; a key that is absent stands for zeros.
"""

from __future__ import annotations

import collections
import itertools
from collections.abc import Callable, Collection, Hashable, Mapping
from dataclasses import dataclass
from typing import Any, TypeAlias, TypeVar

import jax
from jax.core import Tracer
from jax.extend.core import set_current_trace, take_current_trace

from jtransforms.base.types import Value
from jtransforms.core.grad_mode import grad_mode
from jtransforms.core.primitive import PRIMITIVES, Primitive, shed
from jtransforms.core.state import Level, state
from jtransforms.staging import regions
from jtransforms.staging.regions import Region
from jtransforms.tensors.storage import Storage
from jtransforms.xla.tracing import is_tracing

T = TypeVar("T")
Values: TypeAlias = dict[Any, Value]

FAULT = "fault"
#: The carried key that keeps a loop without a length going, while it holds for any example.
GO = "go"


@dataclass(frozen=True)
class Part:
    """The key of a later part of another key's wrapper, such as a tangent, at the level with this depth."""

    depth: int
    key: Hashable
    position: int


@dataclass(frozen=True)
class Saved:
    """The key of a value that one step saves, on the tape of the level with this depth."""

    depth: int
    position: int


class Retrace(Exception):
    """A body turned out to batch, track or write more than its trace assumed."""


class Context:
    """What one loop or branch has learnt about its bodies. It lasts over all attempts to trace them."""

    def __init__(self, name: str, hoists: bool = False) -> None:
        self.name = name
        #: Whether kernels of invariant operands run outside the bodies.
        self.hoists = hoists
        #: For each level, the keys whose values it wraps.
        self.wrapped: dict[Level, set[Hashable]] = collections.defaultdict(set)
        #: The outside storages that the bodies write to.
        self.storages: list[Storage] = []
        #: Their values before the loop or the branch.
        self._entering: list[Value] = []
        self.is_stale = False
        self.is_eager = not is_tracing()
        self._mode = state.grad_enabled, state.grad_floor
        self._is_wide = jax.enable_x64.value
        self._invariant: dict[int, Value] = {}
        with take_current_trace() as self._outer_trace:
            pass

    def solve(self, attempt: Callable[[Values], T]) -> T:
        """Call `attempt` with the written storages' values and the fault, until it holds."""
        while True:
            self.is_stale = False
            effects: Values = {("storage", i): value for i, value in enumerate(self._entering)}
            effects[FAULT] = None if state.region is None else state.region.fault
            try:
                # Moving a batch dimension must not cut the history of a value that passes through.
                with grad_mode(True, floor=0):
                    return attempt(present(effects))
            except Retrace:
                continue

    def run(self, body: Callable[[], T], effects: Values) -> tuple[T, Values]:
        """Run a body on the given values of the written storages, and return their new ones too."""
        with jax.enable_x64(self._is_wide), _Body(self) as region, grad_mode(*self._mode):
            region.fault = effects.get(FAULT)
            for i, storage in enumerate(self.storages):
                region.admit(storage, effects.get(("storage", i), self._entering[i]))
            result = body()
        for storage in region.written():
            if storage not in self.storages:
                self.storages.append(storage)
                self._entering.append(region.captured[storage])
                self.is_stale = True
        after: Values = {
            ("storage", i): shed(region.stand_ins[s].value) for i, s in enumerate(self.storages)
        }
        return result, present(after | {FAULT: region.fault})

    def commit(self, effects: Values) -> None:
        """Write the final values into the outside storages, and pass on the fault."""
        final = [effects["storage", i] for i in range(len(self.storages))]
        regions.commit(self.name, self.storages, self._entering, final)
        regions.report(effects.get(FAULT))

    def note_invariant(self, value: Any) -> None:
        """Note that a value, or a tuple of them, exists outside the bodies."""
        self._invariant.update({id(leaf): leaf for leaf in jax.tree.leaves(value)})

    def is_invariant(self, value: Any) -> bool:
        """Return whether a value is known to exist outside the bodies."""
        return all(
            not isinstance(x, Tracer) or id(x) in self._invariant for x in jax.tree.leaves(value)
        )

    def hoist(self, kernel: Callable[..., Any], operands: tuple[Value, ...]) -> Any:
        """Run a kernel on invariant operands outside the bodies."""
        with set_current_trace(self._outer_trace):
            result = kernel(*operands)
        self.note_invariant(result)
        return result


class _Body(Region):
    is_body = True

    def __init__(self, context: Context) -> None:
        super().__init__(context.name)
        self.context = context
        self.captured: dict[Storage, Value] = {}

    def capture(self, outer: Storage) -> Value:
        value = self.captured[outer] = super().capture(outer)
        self.context.note_invariant(value)
        return value

    def run(self, op: Primitive, kernel: Callable[..., Any], operands: tuple[Value, ...]) -> Any:
        is_known = self.context.hoists and PRIMITIVES.get(op.name) is op
        if (
            is_known
            and any(hasattr(x, "shape") for x in operands)
            and self.context.is_invariant(operands)
        ):
            return self.context.hoist(kernel, operands)
        return super().run(op, kernel, operands)


def present(items: Mapping[Any, Value]) -> Values:
    """Drop the `None`s."""
    return {key: value for key, value in items.items() if value is not None}


def wrapped_keys(level: Level, items: Values) -> set[Hashable]:
    """Return the keys whose values a level has wrapped."""
    return {key for key, value in items.items() if level.owns(shed(value))}


def take_apart(level: Level, items: Values, keys: Collection[Hashable], dim: int = 0) -> Values:
    """Take a level without a tape off, as if it had wrapped the values of all the chosen keys."""
    plain = dict(items)
    for key in filter(keys.__contains__, items):
        plain[key], *others = level.split(level.lifted(shed(items[key]), dim))[0]
        plain |= {Part(level.depth, key, position): x for position, x in enumerate(others)}
    return plain


def put_together(level: Level, items: Values, keys: Collection[Hashable], dim: int = 0) -> Values:
    """Undo `take_apart`."""

    def joined(key: Hashable) -> Value:
        later = (Part(level.depth, key, position) for position in itertools.count())
        return level.join(
            [items[x] for x in (key, *itertools.takewhile(items.__contains__, later))], dim
        )

    plain = without_parts(level.depth, items)
    return plain | {key: joined(key) for key in plain if key in keys}


def without_parts(depth: int, items: Values) -> Values:
    """Drop the keys that `take_apart` added."""
    return {k: v for k, v in items.items() if not (type(k) is Part and k.depth == depth)}


def split_histories(level: Level, items: Values) -> tuple[Values, dict[Hashable, Any]]:
    """Take a level with a tape off. Also return the edge of each value that has one."""
    splits = {key: level.split(shed(value)) for key, value in items.items()}
    edges = present({key: edge for key, (_, edge) in splits.items()})
    return {key: parts[0] for key, (parts, _) in splits.items()}, edges


def join_histories(level: Level, items: Values, edges: Mapping[Any, Any]) -> Values:
    """Undo `split_histories`."""
    return {key: level.join([x], edges[key]) if key in edges else x for key, x in items.items()}
