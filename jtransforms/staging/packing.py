"""Splits wrapped values into plain arrays and a hashable form, and joins them again."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from types import NoneType
from typing import Any, NamedTuple, TypeAlias

from jtransforms.base.types import Value
from jtransforms.core.autodiff import level_at
from jtransforms.core.primitive import Wrapper, shed
from jtransforms.core.state import is_stepping, state
from jtransforms.core.tape import Edge, Leaf


class Wrapped(NamedTuple):
    """A wrapper without its arrays. It names its level by depth, so that it serves later calls."""

    depth: int
    parts: tuple[Form, ...]
    #: The wrapper's own tag, but for an edge its index.
    tag: Any
    is_leaf: bool = False


#: `None`, a leaf's index, or `Wrapped`.
Form: TypeAlias = Any


class Packer:
    """Collects the arrays inside values, and their edges at each reverse-mode level."""

    __slots__ = ("_leaves", "edges", "leaves")

    def __init__(self, leaves: Sequence[Value] = ()) -> None:
        self.leaves = list(leaves)
        self.edges: dict[int, list[Edge]] = {}
        self._leaves: dict[Edge, int] = {}

    def pack(self, value: Value) -> Form:
        """Take in a value, and return its form."""
        if not isinstance(value, Wrapper):
            if value is None:
                return None
            self.leaves.append(value)
            return len(self.leaves) - 1
        if not value.level.alive:
            return self.pack(shed(value))
        parts, (level, tag) = value.tree_flatten()
        forms = tuple(map(self.pack, parts))
        if not level.has_tape:
            return Wrapped(level.depth, forms, tag)
        edges = self.edges.setdefault(level.depth, [])
        if type(tag[0]) is Leaf:  # which must have one twin, however many views of it there are
            if tag not in self._leaves:
                self._leaves[tag] = len(edges)
                edges.append(tag)
            return Wrapped(level.depth, forms, self._leaves[tag], True)
        edges.append(tag)
        return Wrapped(level.depth, forms, len(edges) - 1)

    def pack_all(self, values: list[Value]) -> tuple[Form, ...]:
        """Take in several values, and return their forms."""
        if any(issubclass(kind, (Wrapper, NoneType)) for kind in set(map(type, values))):
            return tuple(map(self.pack, values))
        self.leaves += values
        return tuple(range(len(self.leaves) - len(values), len(self.leaves)))

    def copy(self) -> Packer:
        """Return a packer that continues from here on its own."""
        other = Packer(self.leaves)
        other.edges = {depth: edges.copy() for depth, edges in self.edges.items()}
        other._leaves = self._leaves.copy()
        return other


def unpack(form: Form, leaves: Sequence[Value], edges: Mapping[int, Sequence[Edge]]) -> Value:
    """Rebuild a value under the levels that are live now."""
    if type(form) is not Wrapped:
        return None if form is None else leaves[form]
    level = level_at(form.depth)
    parts = [unpack(part, leaves, edges) for part in form.parts]
    return level.join(parts, edges[form.depth][form.tag] if level.has_tape else form.tag)


def components(value: Value, depth: int) -> list[Value]:
    """Strip the levels from `depth` up. The parts pack into the same leaves as the whole."""
    value = shed(value)
    if not isinstance(value, Wrapper) or value.level.depth < depth:
        return [value]
    return [leaf for part in value.tree_flatten()[0] for leaf in components(part, depth)]


def can_stage() -> bool:
    """Return whether a function can be traced here, rather than run as it is."""
    return (
        all(level.can_stage for level in state.levels)
        and state.recorder is None
        and state.condition is None
        and not is_stepping()
    )
