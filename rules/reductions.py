"""The batch rule of reductions, scans and sorts. The batch dimension stays where it is."""

from __future__ import annotations

from typing import Any

from jtransforms.core.batching import Pair, batched_at
from jtransforms.core.primitive import Primitive
from jtransforms.core.types import Shape
from jtransforms.ops.axiswise import AXISWISE_PRIMITIVES

from .helpers import batch_rule, skip_bdim


def _axiswise_rule(op: Primitive) -> None:
    @batch_rule(op)
    def rule(x: Pair, *numbers: Pair, dims: Shape, **static: Any) -> Any:
        assert x.bdim is not None
        dropped = 0 if static.get("keepdim", True) else sum(dim < x.bdim for dim in dims)
        result = op(x.value, *(n.value for n in numbers), dims=skip_bdim(x, dims), **static)
        return batched_at(result, x.bdim - dropped)


for _op in AXISWISE_PRIMITIVES:
    _axiswise_rule(_op)
