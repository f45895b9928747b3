"""Operators that run along one dimension and keep the shape: running totals, and softmax."""

from __future__ import annotations

import functools
from collections.abc import Callable

import jax
import jax.numpy as jnp

from jtransforms.base import dtypes
from jtransforms.base.dtypes import DType
from jtransforms.dispatch.axiswise import (
    Axiswise,
    ValuesIndices,
    accumulator,
    check_inexact,
    check_ordered,
    lanewise,
    one_dim,
)
from jtransforms.dispatch.operator import operator
from jtransforms.tensors.tensor import Tensor
from jtransforms.xla.sizes import is_symbolic


def _running_extreme(
    accumulate: Callable[..., jax.Array], x: jax.Array, axis: int
) -> tuple[jax.Array, jax.Array]:
    keys = jax.lax.stop_gradient(x.astype("uint8") if x.dtype == bool else x)
    is_record = (keys == accumulate(keys, axis)) | jnp.isnan(keys)
    positions = jax.lax.broadcasted_iota(dtypes.int64.dtype, x.shape, axis)
    indices = jax.lax.cummax(jnp.where(is_record, positions, 0), axis)
    return jnp.take_along_axis(x, indices, axis), indices


def _masked_logaddexp(x: jax.Array, y: jax.Array) -> jax.Array:
    """Two terms of -inf get a slope of 0, where JAX's is NaN."""
    is_masked = jnp.isneginf(x) & jnp.isneginf(y)
    return jnp.where(is_masked, -jnp.inf, jnp.logaddexp(jnp.where(is_masked, 0, x), y))


def _logcumsumexp(x: jax.Array, axis: int) -> jax.Array:
    if not jnp.iscomplexobj(x) and not is_symbolic(x.shape[axis]):
        return jnp.asarray(jax.lax.associative_scan(_masked_logaddexp, x, axis=axis))

    # The branch of the complex logarithm depends on the order of the terms, so go one at a time.
    def step(total: jax.Array, term: jax.Array) -> tuple[jax.Array, jax.Array]:
        if not jnp.iscomplexobj(x):
            return (_masked_logaddexp(total, term),) * 2
        is_larger = term.real >= total.real
        high, low = jnp.where(is_larger, term, total), jnp.where(is_larger, total, term)
        total = high + jnp.log1p(jnp.exp(low - jnp.where(jnp.isneginf(high.real), 0, high)))
        return total, total

    terms = jnp.moveaxis(x, axis, 0)
    start = jnp.full(terms.shape[1:], -jnp.inf, x.dtype)
    return jnp.moveaxis(jax.lax.scan(step, start, terms)[1], 0, axis)


cumsum_p = lanewise("cumsum", jax.lax.cumsum, linear=True)
cumprod_p = lanewise("cumprod", jax.lax.cumprod)
cummax_p = lanewise("cummax", functools.partial(_running_extreme, jax.lax.cummax))
cummin_p = lanewise("cummin", functools.partial(_running_extreme, jax.lax.cummin))
logcumsumexp_p = lanewise("logcumsumexp", _logcumsumexp)
softmax_p = lanewise("softmax", jax.nn.softmax)
log_softmax_p = lanewise("log_softmax", jax.nn.log_softmax)


def _running_total(op: Axiswise, input: Tensor, dim: int, dtype: DType | None) -> Tensor:
    if dtype is dtypes.bool:
        raise NotImplementedError(f"{op.name}: cannot accumulate in {dtype}. Use an integer dtype.")
    return op.on(input, dims=one_dim(input, dim), dtype=accumulator(input, dtype))


@operator(inplace=True)
def cumsum(input: Tensor, dim: int, *, dtype: DType | None = None) -> Tensor:
    """Return the running sum along `dim`."""
    return _running_total(cumsum_p, input, dim, dtype)


@operator(inplace=True)
def cumprod(input: Tensor, dim: int, *, dtype: DType | None = None) -> Tensor:
    """Return the running product along `dim`."""
    return _running_total(cumprod_p, input, dim, dtype)


@operator()
def cummax(input: Tensor, dim: int) -> ValuesIndices:
    """Return the running maximum along `dim`, and where it last occurred."""
    check_ordered("cummax", input)
    return ValuesIndices(*cummax_p.many(input, dims=one_dim(input, dim)))


@operator()
def cummin(input: Tensor, dim: int) -> ValuesIndices:
    """Return the running minimum along `dim`, and where it last occurred."""
    check_ordered("cummin", input)
    return ValuesIndices(*cummin_p.many(input, dims=one_dim(input, dim)))


@operator()
def logcumsumexp(input: Tensor, dim: int) -> Tensor:
    """Return `log(cumsum(exp(input)))` along `dim`, without overflow."""
    check_inexact("logcumsumexp", input.dtype)
    return logcumsumexp_p.on(input, dims=one_dim(input, dim))


def _normalized(op: Axiswise, input: Tensor, dim: int, dtype: DType | None) -> Tensor:
    if not (dtype or input.dtype).is_floating_point:
        raise NotImplementedError(
            f"{op.name}: expected a floating-point dtype, got {dtype or input.dtype}. "
            "Pass dtype=jtransforms.float32."
        )
    return op.on(input, dims=one_dim(input, dim), dtype=dtype)


@operator()
def softmax(input: Tensor, dim: int, dtype: DType | None = None) -> Tensor:
    """Return `exp(input)`, scaled to sum to 1 along `dim`."""
    return _normalized(softmax_p, input, dim, dtype)


@operator()
def log_softmax(input: Tensor, dim: int, dtype: DType | None = None) -> Tensor:
    """Return the logarithm of `softmax`, without underflow."""
    return _normalized(log_softmax_p, input, dim, dtype)
