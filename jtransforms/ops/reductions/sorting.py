"""Sorting and order statistics. NaN counts as the largest number, and every sort is stable."""

from __future__ import annotations

import math
from typing import Any, overload

import jax
import jax.numpy as jnp

from jtransforms.base import dtypes, shapes
from jtransforms.base.types import Shape
from jtransforms.core import checks
from jtransforms.core.primitive import primitive
from jtransforms.dispatch.apply import apply
from jtransforms.dispatch.axiswise import (
    Axiswise,
    ValuesIndices,
    as_index,
    check_nonempty,
    check_ordered,
    count_along,
    lanewise,
    merged_last,
    one_dim,
    reduced_dims,
    reduction,
)
from jtransforms.dispatch.operator import Operand, operator
from jtransforms.dispatch.tags import REDUCTION
from jtransforms.ops.basics.creation import full
from jtransforms.ops.reductions.extrema import shared_by_ties
from jtransforms.tensors.access import read
from jtransforms.tensors.layout import preserved_strides
from jtransforms.tensors.tensor import Tensor

Found = tuple[jax.Array, jax.Array]

_ROUNDINGS = {"lower": jnp.floor, "higher": jnp.ceil, "nearest": jnp.round}
_INTERPOLATIONS = ("linear", "midpoint", *_ROUNDINGS)


def _argsort(x: jax.Array, axis: int, *, descending: bool = False) -> jax.Array:
    return as_index(jnp.argsort(jax.lax.stop_gradient(x), axis, descending=descending))


def _sort(x: jax.Array, axis: int, *, descending: bool = False) -> Found:
    indices = _argsort(x, axis, descending=descending)
    return jnp.take_along_axis(x, indices, axis), indices


def _topk(x: jax.Array, axis: int, *, k: int, largest: bool) -> Found:
    keys = jnp.moveaxis(jax.lax.stop_gradient(x), axis, -1)
    if jnp.issubdtype(x.dtype, jnp.floating):  # `top_k` orders NaNs by their sign
        nan = math.nan if largest else -math.nan
        keys = jnp.where(jnp.isnan(keys), nan, keys if largest else -keys)
    elif not largest:
        keys = ~keys
    indices = as_index(jnp.moveaxis(jax.lax.top_k(keys, k)[1], -1, axis))
    return jnp.take_along_axis(x, indices, axis), indices


def _pick(lanes: jax.Array, positions: Any) -> jax.Array:
    """Return one element of each lane of the last dimension."""
    positions = jnp.broadcast_to(positions, lanes.shape[:-1])
    return jnp.take_along_axis(lanes, positions[..., None], -1)[..., 0]


def _ranked(lanes: jax.Array, rank: Any) -> Found:
    index = _pick(_argsort(lanes, -1), rank)
    return _pick(lanes, index), index


def _median(x: jax.Array, dims: Shape, *, skip_nan: bool) -> Found:
    lanes = merged_last(x, dims)
    size, count = lanes.shape[-1], jnp.sum(~jnp.isnan(lanes), -1)
    if skip_nan:
        return _ranked(lanes, (jnp.where(count == 0, size, count) - 1) // 2)
    return _ranked(lanes, jnp.where(count < size, count, (size - 1) // 2))


def _overall_median(x: jax.Array, dims: Shape, *, skip_nan: bool) -> jax.Array:
    return shared_by_ties(lambda x, dims: _median(x, dims, skip_nan=skip_nan)[0], x, dims)


def _mode(x: jax.Array, dims: Shape) -> Found:
    lanes = merged_last(x, dims)
    ordered, order = _sort(lanes, -1)
    positions = jnp.arange(lanes.shape[-1])
    starts = jnp.where(ordered != jnp.roll(ordered, 1, -1), positions, 0)
    run_lengths = positions - jax.lax.cummax(starts, lanes.ndim - 1)
    index = _pick(order, jnp.argmax(run_lengths, -1))
    return _pick(lanes, index), index


sort_p = lanewise("sort", _sort)
argsort_p = lanewise("argsort", _argsort, differentiable=False)
topk_p = lanewise("topk", _topk)
kthvalue_p = reduction("kthvalue", lambda x, dims, k: _ranked(merged_last(x, dims), k - 1))
median_p = reduction("median", _median)
overall_median_p = reduction("median_overall", _overall_median)
mode_p = reduction("mode", _mode)


@primitive("quantile")
def quantile_p(
    x: jax.Array, q: jax.Array, *, dims: Shape, keepdim: bool, interpolation: str, skip_nan: bool
) -> jax.Array:
    ordered = _sort(merged_last(x, dims), -1)[0]
    last, count = ordered.shape[-1] - 1, jnp.sum(~jnp.isnan(ordered), -1, keepdims=True)
    fractions = jnp.ravel(q).astype(x.dtype)
    if skip_nan:
        ranks = fractions * jnp.maximum(count - 1, 0).astype(x.dtype)
    else:
        ranks = jnp.where(count <= last, last, fractions * last)

    def at(whole: jax.Array) -> jax.Array:
        return jnp.take_along_axis(ordered, as_index(whole), -1, mode="clip")

    if interpolation in _ROUNDINGS:
        result = at(_ROUNDINGS[interpolation](ranks))
    else:
        low, high = at(jnp.floor(ranks)), at(jnp.ceil(ranks))
        weight = ranks - jnp.floor(ranks) if interpolation == "linear" else 0.5
        gap = high - low
        result = jnp.where(weight < 0.5, low + weight * gap, high - (1 - weight) * gap)
    kept = [1 if d in dims else n for d, n in enumerate(x.shape) if keepdim or d not in dims]
    return jnp.moveaxis(result, -1, 0).reshape((*jnp.shape(q), *kept))


@operator()
def sort(
    input: Tensor, dim: int = -1, descending: bool = False, stable: bool | None = False
) -> ValuesIndices:
    """Sort along `dim`. Equal elements keep their order, whatever `stable` is."""
    check_ordered("sort", input)
    dims, strides = one_dim(input, dim), preserved_strides(input._layout)
    return ValuesIndices(*sort_p.many(input, strides=strides, dims=dims, descending=descending))


@operator()
def argsort(input: Tensor, dim: int = -1, descending: bool = False, stable: bool = False) -> Tensor:
    """Return the indices of `sort`."""
    check_ordered("argsort", input)
    dims, strides = one_dim(input, dim), preserved_strides(input._layout)
    return argsort_p.on(input, strides=strides, dims=dims, descending=descending)


@operator()
def msort(input: Tensor) -> Tensor:
    """Sort along the first dimension."""
    return sort(input, 0).values


@operator()
def topk(
    input: Tensor, k: int, dim: int = -1, largest: bool = True, sorted: bool = True
) -> ValuesIndices:
    """Return the `k` largest or smallest elements along `dim`, in order whatever `sorted` is."""
    check_ordered("topk", input)
    dims, k = one_dim(input, dim), shapes.as_size(k)
    if not 0 <= k <= count_along(input, dims):
        raise RuntimeError(
            f"topk: k = {k} is out of range for dimension {dim} of shape {tuple(input.shape)}"
        )
    return ValuesIndices(*topk_p.many(input, dims=dims, k=k if dims else 1, largest=largest))


def _statistic(
    name: str, op: Axiswise, input: Tensor, dim: int, *numbers: int, **static: Any
) -> ValuesIndices:
    check_ordered(name, input)
    dims = one_dim(input, dim)
    check_nonempty(name, input, dims, IndexError)
    return ValuesIndices(*op.many(input, *numbers, dims=dims, **static))


@operator()
def kthvalue(input: Tensor, k: int, dim: int = -1, keepdim: bool = False) -> ValuesIndices:
    """Return the `k`-th smallest element along `dim`, counting from 1."""
    k, size = shapes.as_size(k), count_along(input, one_dim(input, dim))
    if size and not 1 <= k <= size:
        raise RuntimeError(f"kthvalue: k = {k} is out of range for dimension {dim} of size {size}")
    return _statistic("kthvalue", kthvalue_p, input, dim, k, keepdim=keepdim)


@operator()
def mode(input: Tensor, dim: int = -1, keepdim: bool = False) -> ValuesIndices:
    """Return the smallest of the most frequent elements along `dim`, and its last index."""
    return _statistic("mode", mode_p, input, dim, keepdim=keepdim)


def _any_median(name: str, input: Tensor, dim: int | None, keepdim: bool, skip_nan: bool) -> Any:
    if dim is not None:
        return _statistic(name, median_p, input, dim, keepdim=keepdim, skip_nan=skip_nan)
    check_ordered(name, input)
    if keepdim:
        raise TypeError(f"{name}: keepdim needs a dim")
    dims = reduced_dims(input, None)
    if input.dtype.is_floating_point and 0 in input.shape:
        return full((), math.nan, dtype=input.dtype)
    check_nonempty(name, input, dims, RuntimeError)
    return overall_median_p.on(input, dims=dims, keepdim=False, skip_nan=skip_nan)


@overload
def median(input: Tensor) -> Tensor: ...
@overload
def median(input: Tensor, dim: int, keepdim: bool = False) -> ValuesIndices: ...
@operator(tags=REDUCTION)
def median(input: Tensor, dim: int | None = None, keepdim: bool = False) -> Any:
    """Return the lower middle element, or NaN if there is one; along `dim`, also its index."""
    return _any_median("median", input, dim, keepdim, skip_nan=False)


@overload
def nanmedian(input: Tensor) -> Tensor: ...
@overload
def nanmedian(input: Tensor, dim: int, keepdim: bool = False) -> ValuesIndices: ...
@operator(tags=REDUCTION)
def nanmedian(input: Tensor, dim: int | None = None, keepdim: bool = False) -> Any:
    """Return the `median` of the elements that are not NaN."""
    return _any_median("nanmedian", input, dim, keepdim, skip_nan=True)


def _quantile(
    name: str,
    input: Tensor,
    q: Operand,
    dim: int | None,
    keepdim: bool,
    interpolation: str,
    *,
    skip_nan: bool,
) -> Tensor:
    if input.dtype not in (dtypes.float32, dtypes.float64):
        raise RuntimeError(f"{name}: the input must be float32 or float64, got {input.dtype}")
    if 0 in input.shape:
        raise RuntimeError(f"{name}: the input must be non-empty, got shape {tuple(input.shape)}")
    if interpolation not in _INTERPOLATIONS:
        raise RuntimeError(
            f"{name}: interpolation must be one of {_INTERPOLATIONS}, got {interpolation!r}"
        )
    message = f"{name}: q must be in the range [0, 1]"
    if isinstance(q, Tensor):
        if q.ndim > 1 or q.dtype is not input.dtype:
            raise RuntimeError(
                f"{name}: q must be a number, or a 0-d or 1-d tensor of the input's {input.dtype}; "
                f"got {q.dtype} of shape {tuple(q.shape)}"
            )
        checks.check(read(q), lambda q: ~((q >= 0) & (q <= 1)), RuntimeError, message)
    elif isinstance(q, complex) or not 0 <= q <= 1:
        raise RuntimeError(f"{message}, got {q}")
    dims = reduced_dims(input, None) if dim is None else one_dim(input, dim)
    if input.dtype is dtypes.float32 and (count := count_along(input, dims)) > 2**24:
        raise RuntimeError(
            f"{name}: {count} elements are too many to rank in float32. Use kthvalue, or float64."
        )
    static = {"interpolation": interpolation, "skip_nan": skip_nan}
    return apply(quantile_p, input, q, dims=dims, keepdim=keepdim, **static)


@operator()
def quantile(
    input: Tensor,
    q: Operand,
    dim: int | None = None,
    keepdim: bool = False,
    *,
    interpolation: str = "linear",
) -> Tensor:
    """Return the `q`-th quantiles along `dim`. A 1-d `q` gives the result its first dimension."""
    return _quantile("quantile", input, q, dim, keepdim, interpolation, skip_nan=False)


@operator()
def nanquantile(
    input: Tensor,
    q: Operand,
    dim: int | None = None,
    keepdim: bool = False,
    *,
    interpolation: str = "linear",
) -> Tensor:
    """Return the `quantile` of the elements that are not NaN."""
    return _quantile("nanquantile", input, q, dim, keepdim, interpolation, skip_nan=True)
