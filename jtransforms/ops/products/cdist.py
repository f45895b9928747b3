"""Distances between all pairs of rows."""

from __future__ import annotations

import math
from typing import Any

import jax
import jax.numpy as jnp

from jtransforms.base import shapes
from jtransforms.core.primitive import primitive
from jtransforms.core.values import widened
from jtransforms.dispatch.apply import apply
from jtransforms.dispatch.operator import operator
from jtransforms.ops.products.matrices import check_dtypes
from jtransforms.tensors.tensor import Tensor
from jtransforms.xla.compile import precision

_MODES = (
    "use_mm_for_euclid_dist_if_necessary",
    "use_mm_for_euclid_dist",
    "donot_use_mm_for_euclid_dist",
)
#: With more rows than this, PyTorch takes Euclidean distances from a matrix product.
_FEW_ROWS = 25


def _power(x: jax.Array, exponent: float) -> jax.Array:
    """Raise non-negative numbers to a power, with 0 for the value and every slope at 0."""
    safe = jnp.where(x == 0, 1, x)
    return jnp.where(x == 0, 0, jnp.sqrt(safe) if exponent == 0.5 else safe**exponent)


@jax.custom_jvp
def _largest(gaps: jax.Array) -> jax.Array:
    return jnp.max(jnp.abs(gaps), -1, initial=0)


@_largest.defjvp
def _(primals: Any, tangents: Any) -> tuple[jax.Array, jax.Array]:
    # Each of several largest gaps gets the whole slope.
    (gaps,), largest = primals, _largest(*primals)
    slopes = jnp.where(jnp.abs(gaps) == largest[..., None], jnp.sign(gaps), 0)
    return largest, (slopes * tangents[0]).sum(-1)


def _distances(x: jax.Array, y: jax.Array, p: float, by_product: bool) -> jax.Array:
    if by_product:
        squares = (x * x).sum(-1)[..., :, None] + (y * y).sum(-1)[..., None, :]
        squares -= 2 * jnp.matmul(x, y.mT, precision=precision())
        return _power(jnp.maximum(squares, 0), 0.5)
    gaps = x[..., :, None, :] - y[..., None, :, :]
    if p == 0:
        return jnp.abs(jnp.sign(gaps)).sum(-1)
    if p == 1:
        return (gaps * jnp.sign(gaps)).sum(-1)
    if p == math.inf:
        return _largest(gaps)
    return _power((gaps * gaps if p == 2 else _power(jnp.abs(gaps), p)).sum(-1), 1 / p)


@primitive("cdist")
def cdist_p(x: jax.Array, y: jax.Array, *, p: float, by_product: bool) -> jax.Array:
    return _distances(widened(x), widened(y), p, by_product).astype(x.dtype)


@operator(method=False)
def cdist(x1: Tensor, x2: Tensor, p: float = 2.0, compute_mode: str = _MODES[0]) -> Tensor:
    """Return the `p`-norm distance between each row of `x1` and each row of `x2`."""
    if compute_mode not in _MODES:
        raise ValueError(f"cdist: compute_mode must be one of {_MODES}, got {compute_mode!r}")
    if min(x1.ndim, x2.ndim) < 2 or x1.shape[-1] != x2.shape[-1]:
        raise RuntimeError(
            "cdist: expected shapes (*, rows1, columns) and (*, rows2, columns), got "
            f"{tuple(x1.shape)} and {tuple(x2.shape)}"
        )
    if not x1.dtype.is_floating_point or not p >= 0:
        raise RuntimeError(f"cdist: needs floating-point inputs and p >= 0, got {x1.dtype} and {p}")
    check_dtypes("cdist", x1, x2)
    shapes.broadcast(x1.shape[:-2], x2.shape[:-2], name="cdist")
    is_large = compute_mode == _MODES[0] and max(x1.shape[-2], x2.shape[-2]) > _FEW_ROWS
    by_product = p == 2 and (is_large or compute_mode == _MODES[1])
    return apply(cdist_p, x1, x2, p=float(p), by_product=by_product)
