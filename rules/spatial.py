"""Batch rules for pooling, padding and resampling."""

from __future__ import annotations

from typing import Any

from jtransforms.core.batching import Pair
from jtransforms.core.primitive import Primitive
from jtransforms.ops.nn import padding, pooling_kernels

from . import families
from .helpers import batch_rule, bdim_to_front


def _leading_rule(op: Primitive) -> None:
    """For a primitive of one array with any leading dimensions, and of numbers."""

    @batch_rule(op)
    def rule(x: Pair, *numbers: Pair, **static: Any) -> Any:
        if any(number.bdim is not None for number in numbers):
            return NotImplemented
        return Pair(op(bdim_to_front(x), *(number.value for number in numbers), **static), 0)


for _op in (
    padding.pad_constant_p,
    padding.pad_from_input_p,
    pooling_kernels.adaptive_avg_pool_p,
    pooling_kernels.argmax_pool_p,
    pooling_kernels.avg_pool_p,
    pooling_kernels.max_pool_p,
):
    _leading_rule(_op)

families.variadic_bdims(pooling_kernels.unpool_p)
