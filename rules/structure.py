"""Batch rules for the primitives behind views and writes."""

from __future__ import annotations

from typing import Any

from jtransforms.base.types import Shape
from jtransforms.core import conditions, values
from jtransforms.core.batching import Pair, with_bdim_at
from jtransforms.core.primitive import Primitive
from jtransforms.tensors.views import kernels
from jtransforms.tensors.views import kinds as views
from jtransforms.tensors.views.kernels import Cut

from . import families
from .helpers import batch_rule, batch_size, bdim_to_front, ensure_bdim, pad_to_rank, skip_bdim

families.unary(values.cast_p, values.conj_p, kernels.negate_p, kernels.as_real_p)
families.pointwise(kernels.shift_offset_p, conditions.select_p)
families.variadic_bdims(kernels.as_complex_p)
families.along_dims(values.concatenate_p, kernels.unfold_p, views.unfold.inverse)


@batch_rule(values.reshape_p)
def _reshape(x: Pair, *, shape: Shape) -> Pair:
    return Pair(values.reshape(bdim_to_front(x), (batch_size(x), *shape)), 0)


@batch_rule(values.permute_p)
def _permute(x: Pair, *, dims: Shape) -> Pair:
    assert x.bdim is not None
    return Pair(values.permute(x.value, (x.bdim, *skip_bdim(x, dims))), 0)


@batch_rule(values.expand_p)
def _expand(x: Pair, *, shape: Shape) -> Pair:
    return Pair(values.expand(pad_to_rank(x, len(shape)), (batch_size(x), *shape)), 0)


@batch_rule(values.full_p)
def _full(x: Pair, *, shape: Shape, dtype: Any) -> Pair:
    return _expand(Pair(values.cast(x.value, dtype), x.bdim), shape=shape)


@batch_rule(values.sum_p)
def _sum(x: Pair, *, dims: Shape) -> Pair:
    assert x.bdim is not None
    return Pair(
        values.sum_p(x.value, dims=skip_bdim(x, dims)), x.bdim - sum(d < x.bdim for d in dims)
    )


@batch_rule(values.accumulate_p)
def _accumulate(x: Pair, y: Pair) -> Pair:
    size, bdim = batch_size(x, y), x.bdim or 0
    return Pair(values.accumulate(with_bdim_at(x, bdim, size), with_bdim_at(y, bdim, size)), bdim)


@batch_rule(kernels.bitcast_p)
def _bitcast(x: Pair, *, dtype: Any) -> Pair:
    return Pair(kernels.bitcast_p(bdim_to_front(x), dtype=dtype), 0)


def _window_rule(op: Primitive, arrays: int) -> None:
    @batch_rule(op)
    def rule(*pairs: Pair, cuts: tuple[Cut, ...]) -> Any:
        starts = pairs[arrays:]
        if any(start.bdim is not None for start in starts):
            return NotImplemented  # a gather or a scatter
        size = batch_size(*pairs)
        fronted = [ensure_bdim(pair, size) for pair in pairs[:arrays]]
        shifted = tuple(cut._replace(dim=cut.dim + 1) for cut in cuts)
        return Pair(op(*fronted, *(start.value for start in starts), cuts=shifted), 0)


def _diagonal_rule(op: Primitive) -> None:
    @batch_rule(op)
    def rule(*pairs: Pair, offset: int, dim1: int, dim2: int) -> Pair:
        fronted = [ensure_bdim(pair, batch_size(*pairs)) for pair in pairs]
        return Pair(op(*fronted, offset=offset, dim1=dim1 + 1, dim2=dim2 + 1), 0)


_window_rule(kernels.window_p, arrays=1)
_window_rule(views.window.inverse, arrays=2)
_diagonal_rule(kernels.diagonal_p)
_diagonal_rule(views.diagonal.inverse)
