"""Vector norms. Their slope is 0 at a zero element and at a zero vector."""

from __future__ import annotations

import math
from collections.abc import Sequence

import jax
import jax.numpy as jnp

from jtransforms.base import dtypes, shapes
from jtransforms.base.dtypes import DType
from jtransforms.base.promotion import promote_types
from jtransforms.base.types import Dims, Shape
from jtransforms.dispatch.axiswise import (
    Axiswise,
    check_inexact,
    check_nonempty,
    count_along,
    reduced_dims,
    reduction,
)
from jtransforms.dispatch.operator import OPERATORS, operator
from jtransforms.dispatch.tags import REDUCTION
from jtransforms.ops.reductions.extrema import shared_by_ties
from jtransforms.ops.reductions.sums import flat_sqrt, squared_magnitude
from jtransforms.tensors.tensor import Tensor

#: Orders with a formula of their own. Any other is an operand, so that it does not recompile.
_SPECIAL_ORDERS = (0, 1, 2, math.inf, -math.inf)


def _norm(x: jax.Array, dims: Shape, power: float, *, special: float | None) -> jax.Array:
    if special == 0:
        return jnp.sum(x != 0, dims).astype(x.real.dtype)
    is_single = count_along(x, dims) == 1
    if special == 2 and not is_single:
        return flat_sqrt(jnp.sum(squared_magnitude(x), dims))
    nonzero = jnp.abs(jnp.where(x == 0, 1, x))
    magnitude = jnp.where(x == 0, 0, nonzero)
    if special == 1 or is_single:
        return jnp.sum(magnitude, dims)
    if special is not None:
        return shared_by_ties(jnp.max if special > 0 else jnp.min, magnitude, dims)
    total = jnp.sum(jnp.where(x == 0, jnp.where(power < 0, jnp.inf, 0), nonzero**power), dims)
    return jnp.where(total == 0, 0, jnp.where(total == 0, 1, total) ** (1 / power))


def _renorm(
    x: jax.Array, power: float, limit: float, *, dims: Shape, special: float | None
) -> jax.Array:
    length = jnp.expand_dims(_norm(x, dims, power, special=special), dims)
    return x * jnp.where(length > limit, limit / (length + 1e-7), 1).astype(x.dtype)


vector_norm_p = reduction("vector_norm", _norm)
renorm_p = Axiswise("renorm", _renorm)


def _order(name: str, order: float) -> tuple[float, float | None]:
    """Return the order as an operand, and as a static argument if it has its own formula."""
    if not isinstance(order, (int, float)):
        error = RuntimeError if isinstance(order, complex) else TypeError
        raise error(f"{name}: the order must be a real number, got {order!r}")
    return float(order), float(order) if order in _SPECIAL_ORDERS else None


def _vector_norm(
    name: str, x: Tensor, order: float, dim: Dims | None, keepdim: bool, dtype: DType | None
) -> Tensor:
    check_inexact(name, x.dtype)
    if dtype is not None and (
        dtype.category != x.dtype.category or promote_types(x.dtype, dtype) is not dtype
    ):
        raise RuntimeError(
            f"{name}: dtype must be of the same kind as the input's {x.dtype} and no narrower, "
            f"got {dtype}. Convert the tensor first."
        )
    (power, special), dims = _order(name, order), reduced_dims(x, dim)
    if power < 0 or power == math.inf:
        check_nonempty(name, x, dims, RuntimeError)
    return vector_norm_p.on(x, power, dims=dims, keepdim=keepdim, special=special, dtype=dtype)


@operator(namespace="linalg", tags=REDUCTION)
def vector_norm(
    x: Tensor,
    ord: float = 2,
    dim: Dims | None = None,
    keepdim: bool = False,
    *,
    dtype: DType | None = None,
) -> Tensor:
    """Return `sum(|x| ** ord) ** (1 / ord)` along `dim`. Order 0 counts the non-zero elements."""
    return _vector_norm("linalg.vector_norm", x, ord, dim, keepdim, dtype)


@operator(tags=REDUCTION)
def norm(
    input: Tensor,
    p: float | str | None = "fro",
    dim: Dims | None = None,
    keepdim: bool = False,
    dtype: DType | None = None,
) -> Tensor:
    """Return the vector `p`-norm along `dim`, or the matrix norm `"fro"` or `"nuc"`."""
    if p == "nuc":
        if dim is None and input.ndim != 2:
            raise RuntimeError(f"norm: 'nuc' needs a matrix or two dims, got shape {input.shape}")
        matrix_norm = OPERATORS["linalg.matrix_norm"].call
        result: Tensor = matrix_norm(input, p, (0, 1) if dim is None else dim, keepdim, dtype=dtype)
        return result
    if isinstance(p, str) and p != "fro":
        raise RuntimeError(f"norm: p must be a number, 'fro' or 'nuc', got {p!r}")
    if p == "fro" and isinstance(dim, Sequence) and len(dim) > 2:
        raise RuntimeError(f"norm: 'fro' takes at most 2 dimensions, got {dim}. Pass p=2.")
    order = 2 if p is None or isinstance(p, str) else p
    return _vector_norm("norm", input, order, dim, keepdim, dtype)


@operator()
def dist(input: Tensor, other: Tensor, p: float = 2) -> Tensor:
    """Return the `p`-norm of `input - other`."""
    return _vector_norm("dist", input - other, p, None, False, None)


@operator(inplace=True)
def renorm(input: Tensor, p: float, dim: int, maxnorm: float) -> Tensor:
    """Scale down each slice along `dim` whose `p`-norm is above `maxnorm`."""
    check_inexact("renorm", input.dtype)
    power, special = _order("renorm", p)
    if power <= 0 or dtypes.category_of(maxnorm) == dtypes.COMPLEX or maxnorm < 0:
        raise RuntimeError(f"renorm: expected p > 0 and maxnorm >= 0, got {p} and {maxnorm}")
    if input.ndim < 2:
        raise RuntimeError(f"renorm: needs at least 2 dimensions, got shape {tuple(input.shape)}")
    dim = shapes.wrap_dim(dim, input.ndim)
    dims = tuple(other for other in range(input.ndim) if other != dim)
    return renorm_p.on(input, power, float(maxnorm), dims=dims, special=special)
