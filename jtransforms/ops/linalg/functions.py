"""Powers and exponentials of matrices, and the products that `linalg` names."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp

from jtransforms.base import dtypes, shapes
from jtransforms.core import values
from jtransforms.core.primitive import primitive
from jtransforms.dispatch.apply import apply, copied
from jtransforms.dispatch.operator import operator
from jtransforms.dispatch.tags import VIEW
from jtransforms.ops.linalg.common import check_matrix, identity, mm
from jtransforms.ops.linalg.solvers import checked_inverse
from jtransforms.ops.products import matrices as products
from jtransforms.ops.products.labelled import Labels, contract
from jtransforms.tensors.tensor import Tensor

#: Reverse mode needs a loop of fixed length. Past a norm of 2**40, derivatives are NaN.
_MAX_SQUARINGS = 40


def _scaled_exp(a: jax.Array) -> tuple[jax.Array, jax.Array]:
    """Return `exp(a / 2**s)`, by Taylor's series to degree 19, and `s`."""
    norm = jnp.abs(jax.lax.stop_gradient(a)).sum(-2, keepdims=True).max(-1, keepdims=True)
    reach = 3.0 if norm.dtype == jnp.float32 else 1.0  # of the series, at the dtype's precision
    count = jnp.where(jnp.isfinite(norm), jnp.maximum(jnp.ceil(jnp.log2(norm / reach)), 0), 0)
    scaled = a * jnp.ldexp(jnp.ones_like(norm), -count.astype(jnp.int32))
    square = mm(scaled, scaled)
    powers, fourth = (identity(a), scaled, square, mm(square, scaled)), mm(square, square)
    *blocks, total = (
        sum((power * (1 / math.factorial(start + k)) for k, power in enumerate(powers)), 0 * a)
        for start in range(0, 20, 4)
    )
    for block in reversed(blocks):
        total = block + mm(total, fourth)
    return total, count


def _square_where(x: jax.Array, chosen: jax.Array) -> jax.Array:
    # A finished matrix is left out of the product, whose overflow would reach its gradient.
    factor = jnp.where(chosen, x, 0)
    return jnp.where(chosen, mm(factor, factor), x)


@jax.custom_jvp
def _exp(a: jax.Array) -> jax.Array:
    start, count = _scaled_exp(a)
    steps = count.max().astype(jnp.int32)
    result: jax.Array = jax.lax.fori_loop(0, steps, lambda i, x: _square_where(x, i < count), start)
    return result


def _bounded_exp(a: jax.Array) -> jax.Array:
    start, count = _scaled_exp(a)

    def step(i: jax.Array, x: jax.Array) -> Any:
        return jax.lax.cond((i < count).any(), _square_where, lambda x, _: x, x, i < count)

    result: jax.Array = jax.lax.fori_loop(0, _MAX_SQUARINGS, step, start)
    return result * jnp.where(count > _MAX_SQUARINGS, jnp.nan, 1).astype(a.dtype)


_exp.defjvp(lambda primals, tangents: jax.jvp(_bounded_exp, primals, tangents))


@primitive("matrix_exp")
def matrix_exp_p(a: jax.Array) -> jax.Array:
    wide = values.widened(a)
    return (_exp(wide) if a.size and a.shape[-1] > 1 else jnp.exp(wide)).astype(a.dtype)


@operator(namespace="linalg")
def matrix_exp(input: Tensor) -> Tensor:
    """Return the exponential of each matrix."""
    check_matrix("linalg.matrix_exp", input, square=True, halves=True)
    return apply(matrix_exp_p, input)


@operator(namespace="linalg")
def matrix_power(input: Tensor, n: int) -> Tensor:
    """Multiply each matrix by itself `n` times. A negative `n` gives a power of the inverse."""
    name, n = "linalg.matrix_power", shapes.as_size(n)
    if input.ndim < 2 or input.shape[-1] != input.shape[-2]:
        raise RuntimeError(f"{name}: expected square matrices, got shape {tuple(input.shape)}")
    if n == 0:
        result = input.new_zeros(input.shape)
        result.diagonal(0, -2, -1).fill_(1)
        return result
    base = input if n > 0 else checked_inverse(name, input).inverse
    result = base
    for bit in f"{abs(n):b}"[1:]:
        result = products.matrix_product(name, result, result)
        if bit == "1":
            result = products.matrix_product(name, result, base)
    return copied(input) if n == 1 else result


@primitive("vander")
def vander_p(x: jax.Array, *, columns: int) -> jax.Array:
    repeated = jnp.broadcast_to(x[..., None], (*x.shape, columns))
    return jnp.cumprod(jnp.where(jnp.arange(columns) == 0, 1, repeated), -1, x.dtype)


@operator(namespace="linalg")
def vander(x: Tensor, *, N: int | None = None) -> Tensor:
    """Return the powers 0 to `N - 1` of each element, along a new last dimension."""
    points = x if x.ndim else x.unsqueeze(0)
    columns = points.shape[-1] if N is None else N
    if columns < 2 or x.dtype is dtypes.bool:
        raise RuntimeError(
            f"linalg.vander: N must be greater than 1 and x must hold numbers, got {columns} and "
            f"{x.dtype}"
        )
    if x.dtype.category == dtypes.INTEGRAL:
        points = points.long()
    return apply(vander_p, points, columns=columns)


@operator(namespace="linalg")
def matmul(input: Tensor, other: Tensor) -> Tensor:
    """Multiply matrices, or vectors, broadcasting any leading dimensions."""
    return products.matrix_product("linalg.matmul", input, other)


@operator(namespace="linalg")
def cross(input: Tensor, other: Tensor, *, dim: int = -1) -> Tensor:
    """Return the cross products along `dim`."""
    return products.cross_product("linalg.cross", input, other, dim)


@operator(namespace="linalg", tags=VIEW)
def diagonal(A: Tensor, *, offset: int = 0, dim1: int = -2, dim2: int = -1) -> Tensor:
    """View a diagonal of each matrix."""
    return A.diagonal(offset, dim1, dim2)


@operator(namespace="linalg")
def vecdot(x: Tensor, y: Tensor, *, dim: int = -1) -> Tensor:
    """Return the dot products along `dim` of two tensors that broadcast, conjugating `x`."""
    products.check_dtypes("linalg.vecdot", x, y)
    if x.dtype.category < dtypes.FLOATING:
        raise RuntimeError(f"linalg.vecdot: expected floating point or complex, got {x.dtype}")
    rank = len(shapes.broadcast(x.shape, y.shape, name="linalg.vecdot"))
    summed = shapes.wrap_dim(dim, rank) - rank
    labels = tuple(range(-x.ndim, 0)), tuple(range(-y.ndim, 0))
    return contract((x.conj(), y), labels, tuple(d for d in range(-rank, 0) if d != summed))


@operator(namespace="linalg")
def multi_dot(tensors: Sequence[Tensor]) -> Tensor:
    """Multiply a chain of matrices in a cheap order. The first and the last may be vectors."""
    given, last = [tuple(tensor.shape) for tensor in tensors], len(tensors) - 1
    has_ranks = all(len(s) == 2 or (len(s) == 1 and i in (0, last)) for i, s in enumerate(given))
    if last < 1 or not has_ranks or any(given[i][-1] != given[i + 1][0] for i in range(last)):
        raise RuntimeError(
            f"linalg.multi_dot: shapes {given} cannot be multiplied: expected two or more matrices "
            "whose neighbouring sizes match, of which the first and the last may be vectors"
        )
    products.check_dtypes("linalg.multi_dot", *tensors)
    labels: list[Labels] = [(i, i + 1) for i in range(last + 1)]
    labels[0], labels[-1] = labels[0][-len(given[0]) :], labels[-1][: len(given[-1])]
    return contract(tensors, labels, (*labels[0][:-1], *labels[-1][1:]))
