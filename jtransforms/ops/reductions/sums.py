"""Sums, products, means, variances and logical reductions."""

from __future__ import annotations

from collections.abc import Sequence

import jax
import jax.numpy as jnp

from jtransforms.base import dtypes, shapes
from jtransforms.base.dtypes import DType
from jtransforms.base.promotion import Promotion
from jtransforms.base.types import Dims, Shape
from jtransforms.core.errors import warn
from jtransforms.dispatch.axiswise import (
    Axiswise,
    accumulator,
    as_index,
    check_inexact,
    count_along,
    one_dim,
    reduced_dims,
    reduction,
)
from jtransforms.dispatch.operator import operator
from jtransforms.dispatch.tags import REDUCTION
from jtransforms.ops.views.shaping import view
from jtransforms.tensors.tensor import Tensor
from jtransforms.xla.sizes import is_symbolic


def squared_magnitude(x: jax.Array) -> jax.Array:
    """Inside a kernel, return `|x|²` as a real array."""
    return jnp.square(x.real) + jnp.square(x.imag) if jnp.iscomplexobj(x) else jnp.square(x)


def flat_sqrt(x: jax.Array) -> jax.Array:
    """Inside a kernel, return the square root, with a slope of 0 at zero."""
    return jnp.where(x == 0, 0, jnp.sqrt(jnp.where(x == 0, 1, x)))


def _mean(x: jax.Array, dims: Shape) -> jax.Array:
    return jnp.sum(x, dims) / jnp.asarray(count_along(x, dims) * 1.0, x.dtype)


def _nansum(x: jax.Array, dims: Shape) -> jax.Array:
    return jnp.sum(jnp.where(jnp.isnan(x), 0, x), dims)


def _nanmean(x: jax.Array, dims: Shape) -> jax.Array:
    return _nansum(x, dims) / jnp.sum(~jnp.isnan(x), dims).astype(x.dtype)


def _spread(
    x: jax.Array, dims: Shape, freedom: float, *, root: bool, with_mean: bool
) -> jax.Array | tuple[jax.Array, jax.Array]:
    # Measured from the first element, equal elements have a variance of exactly 0.
    first = x[tuple(slice(1 if dim in dims else None) for dim in range(x.ndim))]
    shifted = x - jax.lax.stop_gradient(first)
    if not x.size:  # the slope would be 0 / 0
        shifted = jax.lax.stop_gradient(shifted)
    centred = shifted - jnp.expand_dims(_mean(shifted, dims), dims)
    variance = jnp.sum(squared_magnitude(centred), dims) / freedom
    spread = flat_sqrt(variance) if root else variance
    return (spread, _mean(x, dims)) if with_mean else spread


sum_p = reduction("sum", lambda x, dims: jnp.sum(x, dims, x.dtype), linear=True)
prod_p = reduction("prod", lambda x, dims: jnp.prod(x, dims, x.dtype))
mean_p = reduction("mean", _mean, linear=True)
nansum_p = reduction("nansum", _nansum)
nanmean_p = reduction("nanmean", _nanmean)
spread_p = reduction("spread", _spread)
logsumexp_p = reduction("logsumexp", jax.nn.logsumexp)
all_p = reduction("all", lambda x, dims: jnp.all(x != 0, dims), differentiable=False)
any_p = reduction("any", lambda x, dims: jnp.any(x != 0, dims), differentiable=False)
count_nonzero_p = reduction(
    "count_nonzero", lambda x, dims: jnp.sum(as_index(x != 0), dims), differentiable=False
)


@operator(tags=REDUCTION)
def sum(
    input: Tensor, dim: Dims | None = None, keepdim: bool = False, *, dtype: DType | None = None
) -> Tensor:
    """Add up the elements along `dim`, or all of them."""
    dims = reduced_dims(input, dim)
    return sum_p.on(input, dims=dims, keepdim=keepdim, dtype=accumulator(input, dtype))


@operator(tags=REDUCTION)
def nansum(
    input: Tensor, dim: Dims | None = None, keepdim: bool = False, *, dtype: DType | None = None
) -> Tensor:
    """Add up the elements that are not NaN."""
    dims, dtype = reduced_dims(input, dim), accumulator(input, dtype)
    if dtype.category >= dtypes.FLOATING:
        return nansum_p.on(input, dims=dims, keepdim=keepdim, dtype=dtype)
    if input.dtype.category >= dtypes.FLOATING:  # NaNs must go before the conversion
        input = nansum_p.on(input, dims=(), keepdim=False)
    return sum_p.on(input, dims=dims, keepdim=keepdim, dtype=dtype)


@operator(tags=REDUCTION)
def prod(
    input: Tensor, dim: int | None = None, keepdim: bool = False, *, dtype: DType | None = None
) -> Tensor:
    """Multiply the elements along `dim`, or all of them."""
    dims = reduced_dims(input, None) if dim is None else one_dim(input, dim)
    return prod_p.on(input, dims=dims, keepdim=keepdim, dtype=accumulator(input, dtype))


@operator(tags=REDUCTION)
def mean(
    input: Tensor, dim: Dims | None = None, keepdim: bool = False, *, dtype: DType | None = None
) -> Tensor:
    """Average the elements along `dim`, or all of them."""
    check_inexact("mean", dtype or input.dtype)
    return mean_p.on(input, dims=reduced_dims(input, dim), keepdim=keepdim, dtype=dtype)


@operator(tags=REDUCTION)
def nanmean(
    input: Tensor, dim: Dims | None = None, keepdim: bool = False, *, dtype: DType | None = None
) -> Tensor:
    """Average the elements that are not NaN."""
    check_inexact("nanmean", input.dtype)
    check_inexact("nanmean", dtype or input.dtype)
    return nanmean_p.on(input, dims=reduced_dims(input, dim), keepdim=keepdim, dtype=dtype)


@operator(tags=REDUCTION)
def logsumexp(input: Tensor, dim: Dims, keepdim: bool = False) -> Tensor:
    """Return `log(sum(exp(input)))` along `dim`, without overflow."""
    dtype = Promotion.INT_TO_FLOAT.apply(input.dtype)
    return logsumexp_p.on(input, dims=reduced_dims(input, dim), keepdim=keepdim, dtype=dtype)


@operator()
def sum_to_size(input: Tensor, *sizes: Dims, size: Dims | None = None) -> Tensor:
    """Sum over the dimensions that broadcasting from `size` would add."""
    shape, whole = shapes.as_ints(sizes if size is None else size), tuple(input.shape)
    padded = (1,) * (input.ndim - len(shape)) + shape
    dims = tuple(dim for dim, n in enumerate(whole) if padded[dim] != n)
    if len(shape) > input.ndim or {padded[dim] for dim in dims} - {1}:
        raise RuntimeError(f"sum_to_size: size {shape} is not expandable to size {whole}")
    if shape and shape == whole:
        return input
    return view(sum_p.on(input, dims=dims, keepdim=False, dtype=accumulator(input, None)), shape)


def _logical(op: Axiswise, input: Tensor, dim: Dims | None, keepdim: bool) -> Tensor:
    dims = () if isinstance(dim, Sequence) and not dim else reduced_dims(input, dim)
    result = op.on(input, dims=dims, keepdim=keepdim)
    return result.to(dtypes.uint8) if input.dtype is dtypes.uint8 else result


@operator(tags=REDUCTION)
def all(input: Tensor, dim: Dims | None = None, keepdim: bool = False) -> Tensor:
    """Return whether every element is non-zero. `dim=()` reduces nothing."""
    return _logical(all_p, input, dim, keepdim)


@operator(tags=REDUCTION)
def any(input: Tensor, dim: Dims | None = None, keepdim: bool = False) -> Tensor:
    """Return whether some element is non-zero. `dim=()` reduces nothing."""
    return _logical(any_p, input, dim, keepdim)


@operator(tags=REDUCTION)
def count_nonzero(input: Tensor, dim: Dims | None = None) -> Tensor:
    """Count the non-zero elements along `dim`, or all of them."""
    return count_nonzero_p.on(input, dims=reduced_dims(input, dim), keepdim=False)


def _moments(
    name: str,
    input: Tensor,
    dim: Dims | None,
    unbiased: bool | None,
    keepdim: bool,
    correction: float | None,
    *,
    root: bool = False,
    with_mean: bool = False,
) -> tuple[Tensor, ...]:
    check_inexact(name, input.dtype)
    if isinstance(dim, bool):  # as in `x.var(False)`
        dim, unbiased = None, dim
    if correction is None:
        correction = 1 if unbiased is None or unbiased else 0
    elif unbiased is not None:
        raise TypeError(f"{name}: pass either `correction` or `unbiased`, not both")
    dims = reduced_dims(input, dim)
    count = count_along(input, dims)
    freedom = count - (
        int(correction) if is_symbolic(count) and correction % 1 == 0 else correction
    )
    if freedom <= 0:
        warn(
            f"{name}: degrees of freedom is <= 0: the correction is {correction}, and each result "
            f"has {count_along(input, dims)} elements"
        )
    divisor = freedom if is_symbolic(freedom) else float(max(freedom, 0))
    if with_mean:
        return spread_p.many(input, divisor, dims=dims, keepdim=keepdim, root=root, with_mean=True)
    return (spread_p.on(input, divisor, dims=dims, keepdim=keepdim, root=root, with_mean=False),)


@operator(tags=REDUCTION)
def var(
    input: Tensor,
    dim: Dims | None = None,
    unbiased: bool | None = None,
    keepdim: bool = False,
    *,
    correction: float | None = None,
) -> Tensor:
    """Return the variance. The divisor is the count less `correction`, which is 1 by default."""
    return _moments("var", input, dim, unbiased, keepdim, correction)[0]


@operator(tags=REDUCTION)
def std(
    input: Tensor,
    dim: Dims | None = None,
    unbiased: bool | None = None,
    keepdim: bool = False,
    *,
    correction: float | None = None,
) -> Tensor:
    """Return the square root of `var`. Where that is zero, so is the slope."""
    return _moments("std", input, dim, unbiased, keepdim, correction, root=True)[0]


@operator(method=False, tags=REDUCTION)
def var_mean(
    input: Tensor,
    dim: Dims | None = None,
    unbiased: bool | None = None,
    keepdim: bool = False,
    *,
    correction: float | None = None,
) -> tuple[Tensor, Tensor]:
    """Return `var` and `mean`."""
    spread, centre = _moments("var_mean", input, dim, unbiased, keepdim, correction, with_mean=True)
    return spread, centre


@operator(method=False, tags=REDUCTION)
def std_mean(
    input: Tensor,
    dim: Dims | None = None,
    unbiased: bool | None = None,
    keepdim: bool = False,
    *,
    correction: float | None = None,
) -> tuple[Tensor, Tensor]:
    """Return `std` and `mean`."""
    spread, centre = _moments(
        "std_mean", input, dim, unbiased, keepdim, correction, root=True, with_mean=True
    )
    return spread, centre
