"""Lets a trace depend on a fact about its inputs' contents, which later calls must share."""

from __future__ import annotations

from collections.abc import Callable, Hashable, Iterator
from operator import attrgetter
from typing import Any

import numpy as np

from jtransforms.base.types import Value
from jtransforms.core import checks, provenance
from jtransforms.core.primitive import innermost
from jtransforms.core.state import state
from jtransforms.tensors.layout import Layout


def observe(summary: Callable[..., Hashable], *values: Value) -> Any:
    """Return `summary` of the values as NumPy arrays, or `None` if their contents are unknown.

    A traced value is known if it is an unchanged input of `jit`, and that program then
    assumes the result.
    """
    region = state.region
    pending = []
    while region is not None and not all(map(checks.is_known, values)):
        sources, values = region.trace_back(values)
        if any(type(source) is int for source in sources):
            pending.append((region, sources))
        region = region.parent
    if not all(map(checks.is_known, values)):
        return None
    fact = summary(*(np.asarray(provenance.evaluate(innermost(value))) for value in values))
    for region, sources in pending:
        region.assume_fact(summary, sources, fact)
    return fact


def _placed(layout: Layout, indices: Iterator[Any]) -> Layout:
    shift = sum(int(next(indices)) * stride for _, stride in layout.shifts)
    return layout.but(offset=layout.offset + shift, shifts=())


def observe_layouts(summary: Callable[..., Hashable], *layouts: Layout) -> Any:
    """Like `observe`, for a `summary` of layouts whose offsets are plain integers."""
    indices = [index for layout in layouts for index, _ in layout.shifts]
    if not indices:
        return summary(*layouts)
    # An assumption outlives the trace, so it must not hold the traced indices.
    bare = [x.but(shifts=tuple((None, s) for _, s in x.shifts), examples=()) for x in layouts]

    def placed_summary(*known: Any) -> Hashable:
        remaining = iter(known)
        return summary(*[_placed(layout, remaining) for layout in bare])

    return observe(placed_summary, *indices)


def known_offset(layout: Layout) -> int | None:
    """Return a layout's whole offset, unless it is batched or was computed while tracing."""
    offset: int | None = observe_layouts(attrgetter("offset"), layout)
    return offset


def may_intersect(first: Layout, second: Layout) -> bool:
    """Return whether two views of one storage may share an element."""
    return observe_layouts(Layout.intersects, first, second) is not False
