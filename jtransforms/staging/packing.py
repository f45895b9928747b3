"""Splits wrapped values into plain arrays and a hashable form, and joins them again."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any, TypeAlias

from jtransforms.base.types import Value
from jtransforms.core.autodiff import GradLevel, TensorWrapper
from jtransforms.core.batching import BatchedTensor
from jtransforms.core.primitive import Wrapper, shed
from jtransforms.core.state import state
from jtransforms.core.tape import Edge

#: `None`, a leaf's index, or a wrapper as (kind, depth, form inside, tag). The tag is a batch
#: dimension, an edge's index, or a tangent's form. Levels appear by depth, never by identity.
Form: TypeAlias = Any

_NOT_LEAVES = frozenset({type(None), BatchedTensor, TensorWrapper})


class Packer:
    """Collects the arrays inside values, and their edges at each reverse-mode level."""

    __slots__ = ("edges", "leaves")

    def __init__(self, leaves: Sequence[Value] = ()) -> None:
        self.leaves = list(leaves)
        self.edges: dict[int, list[Edge]] = {}

    def pack(self, value: Value) -> Form:
        """Take in a value, and return its form."""
        if not isinstance(value, Wrapper):
            if value is None:
                return None
            self.leaves.append(value)
            return len(self.leaves) - 1
        level = value.level
        if not level.alive:
            return self.pack(shed(value))
        inner = self.pack(value.value)
        if isinstance(value, BatchedTensor):
            return "batch", level.depth, inner, value.bdim
        assert isinstance(value, TensorWrapper)
        if not isinstance(level, GradLevel):
            return "tangent", level.depth, inner, self.pack(value.history)
        edges = self.edges.setdefault(level.depth, [])
        edges.append(value.history)
        return "edge", level.depth, inner, len(edges) - 1

    def pack_all(self, values: list[Value]) -> tuple[Form, ...]:
        """Take in several values, and return their forms."""
        if not _NOT_LEAVES.isdisjoint(map(type, values)):
            return tuple(map(self.pack, values))
        self.leaves += values
        return tuple(range(len(self.leaves) - len(values), len(self.leaves)))

    def copy(self) -> Packer:
        """Return a packer that continues from here on its own."""
        other = Packer(self.leaves)
        other.edges = {depth: edges.copy() for depth, edges in self.edges.items()}
        return other


def unpack(form: Form, leaves: Sequence[Value], edges: Mapping[int, Sequence[Edge]]) -> Value:
    """Rebuild a value under the levels that are live now."""
    if type(form) is not tuple:
        return None if form is None else leaves[form]
    kind, depth, inner, tag = form
    level: Any = state.levels[depth]
    if kind != "batch":
        tag = edges[depth][tag] if kind == "edge" else unpack(tag, leaves, edges)
    return level.wrap(unpack(inner, leaves, edges), tag)


def components(value: Value, depth: int) -> list[Value]:
    """Strip the levels from `depth` up. The parts pack into the same leaves as the whole."""
    value = shed(value)
    if not isinstance(value, Wrapper) or value.level.depth < depth:
        return [value]
    parts = components(value.value, depth)
    if isinstance(value, TensorWrapper) and not isinstance(value.level, GradLevel):
        parts += components(value.history, depth)
    return parts


def can_stage() -> bool:
    """Return whether a function can be traced here, rather than run as it is."""
    return (
        all(level.can_stage for level in state.levels)
        and state.recorder is None
        and state.condition is None
    )
