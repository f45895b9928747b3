"""Gives a tracked view one place in the graph, as hooks and `autograd.grad` need.

A view is otherwise replayed from its storage on each read, which makes new nodes and passes by the views
that it was taken of.
"""

from __future__ import annotations

from typing import Any

from jtransforms.base.types import Value
from jtransforms.core.checks import Undecided
from jtransforms.core.state import state
from jtransforms.tensors.views import chain as chains


class Lineage:
    """The steps from another view, or from the storage, and the value that they gave."""

    __slots__ = ("is_bypassed", "is_hooked", "parent", "region", "source", "steps", "value")

    def __init__(self, source: Value, parent: Lineage | None, steps: chains.Chain) -> None:
        #: The storage's value. A write to it ends the lineage.
        self.source = source
        self.parent, self.steps, self.region = parent, steps, state.region
        self.value: Value = None
        self.is_hooked = False
        #: Whether a program has read the view from its storage, so that its edge misses that use.
        self.is_bypassed = False

    def ancestry(self) -> list[Lineage]:
        """Return this and the views that it comes from, the latest first."""
        found = [self]
        while found[-1].parent is not None:
            found.append(found[-1].parent)
        return found

    def read(self, whole: Any) -> Value:
        """Return the view's value. `whole` gives that of the storage, with its history."""
        pending = []
        lineage: Lineage | None = self
        while lineage is not None and lineage.value is None:
            pending.append(lineage)
            lineage = lineage.parent
        value = whole() if lineage is None else lineage.value
        for lineage in reversed(pending):
            value = lineage.value = chains.replay(value, lineage.steps)
        return value

    def bypass(self) -> None:
        """Note that a traced function reads the view from its storage."""
        for lineage in self.ancestry():
            if lineage.is_hooked:
                raise Undecided(
                    "a view with a hook, or that retains its gradient, cannot enter a program"
                )
            lineage.is_bypassed = True
