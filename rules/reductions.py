"""Batch rules of reductions, scans, sorts, searches, histograms and Fourier transforms."""

from __future__ import annotations

from typing import Any

from jtransforms.base.types import Shape
from jtransforms.core.batching import Pair, batched_at
from jtransforms.core.primitive import Primitive
from jtransforms.dispatch.axiswise import AXISWISE_PRIMITIVES
from jtransforms.ops.reductions import calculus, searching, sorting, statistics
from jtransforms.ops.signal import spectrograms

from . import families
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

families.vectorized(
    calculus.gradient_p,
    searching.isin_p,
    searching.searchsorted_p,
    sorting.quantile_p,
    spectrograms.istft_p,
    spectrograms.stft_p,
    statistics.bincount_p,
    statistics.histc_p,
    statistics.histogram_p,
    statistics.histogram_range_p,
)
