"""Lets a trace depend on a fact about its inputs' contents, which later calls must share."""

from __future__ import annotations

from collections.abc import Callable, Hashable, Sequence
from typing import Any, NamedTuple

import numpy as np

from jtransforms.core import checks, constants
from jtransforms.core.primitive import innermost
from jtransforms.core.state import state
from jtransforms.core.types import Value


class Guard(NamedTuple):
    """What one program assumed."""

    summary: Callable[..., Hashable]
    #: Each argument of `summary`: a position among the program's arrays, or else a value.
    sources: list[int | Value]
    fact: Hashable

    def holds(self, leaves: Sequence[Value]) -> bool:
        """Return whether the fact is also true of another call's arrays."""
        values = [leaves[source] if type(source) is int else source for source in self.sources]
        return observe(self.summary, *values) == self.fact


def observe(summary: Callable[..., Hashable], *values: Value) -> Any:
    """Return `summary` of the values as NumPy arrays, or `None` if their contents are unknown.

    A traced value is known if it is an unchanged input of `jit`, and that program is then
    guarded on the result.
    """
    region: Any = state.region
    pending = []
    while region is not None and not all(map(checks.is_known, values)):
        sources, values = region.trace_back(values)
        if any(type(source) is int for source in sources):
            pending.append((region, sources))
        region = region.parent
    if not all(map(checks.is_known, values)):
        return None
    fact = summary(*(np.asarray(constants.evaluate(innermost(value))) for value in values))
    for region, sources in pending:
        region.guards.append(Guard(summary, sources, fact))
    return fact
