"""The Cholesky, QR and LU factorizations."""

from __future__ import annotations

import functools
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax.lax import linalg as lax_linalg

from jtransforms.base import dtypes
from jtransforms.core import checks
from jtransforms.core.primitive import primitive
from jtransforms.dispatch.apply import apply, apply_many
from jtransforms.dispatch.operator import operator
from jtransforms.ops.linalg.common import (
    adjoint,
    check_info,
    check_matrix,
    column_major,
    diagonal,
    identity,
    mm,
    split_derivatives,
)
from jtransforms.tensors.access import read
from jtransforms.tensors.tensor import Tensor


class CholeskyResult(NamedTuple):
    L: Tensor
    info: Tensor


class QRResult(NamedTuple):
    Q: Tensor
    R: Tensor


class LUResult(NamedTuple):
    P: Tensor
    L: Tensor
    U: Tensor


class LUFactorResult(NamedTuple):
    LU: Tensor
    pivots: Tensor


class LUFactorExResult(NamedTuple):
    LU: Tensor
    pivots: Tensor
    info: Tensor


def _cholesky_tangent(tangent: jax.Array, factor: jax.Array, symmetrize: bool = False) -> jax.Array:
    solve = functools.partial(lax_linalg.triangular_solve, factor, lower=True)
    inner = solve(solve(tangent, left_side=True), transpose_a=True, conjugate_a=True)
    below = (inner + adjoint(inner)) / 2 if symmetrize else inner
    return mm(factor, jnp.tril(below, -1) + inner * identity(inner) / 2)


@functools.partial(jax.custom_jvp, nondiff_argnums=(1,))
def _cholesky(a: jax.Array, upper: bool) -> jax.Array:
    return lax_linalg.cholesky(adjoint(a) if upper else a, symmetrize_input=False)


@_cholesky.defjvp
def _(upper: bool, primals: Any, tangents: Any) -> tuple[jax.Array, jax.Array]:
    factor = _cholesky(primals[0], upper)
    return factor, _cholesky_tangent(tangents[0], factor, symmetrize=True)


@primitive("cholesky")
def cholesky_p(a: jax.Array, *, upper: bool) -> jax.Array:
    """The factor is lower-triangular, whichever triangle is read."""
    return _cholesky(a, upper)


split_derivatives(
    cholesky_p, _cholesky_tangent, functools.partial(_cholesky_tangent, symmetrize=True)
)


@primitive("cholesky_info", differentiable=False)
def cholesky_info_p(a: jax.Array, factor: jax.Array, *, upper: bool) -> jax.Array:
    """JAX reports a failure only as NaNs, so bisection finds the first minor that fails."""
    a, factor = jax.lax.stop_gradient((a, factor))
    size = a.shape[-1]
    orders = jnp.maximum(jnp.arange(size)[:, None], jnp.arange(size)) + 1

    def fails(factor: jax.Array) -> jax.Array:
        return jnp.isnan(diagonal(factor)).any(-1)

    def halve(bounds: tuple[jax.Array, jax.Array]) -> tuple[jax.Array, jax.Array]:
        good, bad = bounds
        middle = (good + bad) // 2
        minor = jnp.where(orders <= middle[..., None, None], a, identity(a))
        failed = fails(_cholesky(minor, upper))
        return jnp.where(failed, good, middle), jnp.where(failed, middle, bad)

    bad = jnp.where(fails(factor), size, 0).astype(jnp.int32)
    start = (jnp.zeros_like(bad), bad)
    return jax.lax.while_loop(lambda b: (b[1] - b[0] > 1).any(), halve, start)[1]


def factor_cholesky(name: str, input: Tensor, upper: bool, check_errors: bool) -> CholeskyResult:
    """Do what `cholesky_ex` does, with `name` in its errors."""
    check_matrix(name, input, square=True)
    factor = apply(cholesky_p, input, upper=bool(upper))
    info = apply(cholesky_info_p, input, factor, upper=bool(upper))
    if check_errors:
        check_info(
            info,
            f"{name}: the factorization could not be completed because the input is not "
            "positive-definite (the leading minor of order {} is not positive-definite). Add a "
            "small multiple of the identity, or use linalg.cholesky_ex.",
        )
    return CholeskyResult(column_major(factor.mH if upper else factor), info)


@operator(namespace="linalg")
def cholesky(input: Tensor, *, upper: bool = False) -> Tensor:
    """Return the lower-triangular `L` with `input = L @ L.mH`, or `L.mH`. It reads that triangle."""
    return factor_cholesky("linalg.cholesky", input, upper, True).L


@operator(namespace="linalg")
def cholesky_ex(
    input: Tensor, *, upper: bool = False, check_errors: bool = False
) -> CholeskyResult:
    """Like `cholesky`, but a failure gives NaNs, and the order of the first bad minor in `info`."""
    return factor_cholesky("linalg.cholesky_ex", input, upper, check_errors)


@functools.partial(jax.custom_jvp, nondiff_argnums=(1,))
def _qr(a: jax.Array, complete: bool) -> tuple[jax.Array, jax.Array]:
    q, r = lax_linalg.qr(a, full_matrices=complete)
    return q, r


@_qr.defjvp
def _(complete: bool, primals: Any, tangents: Any) -> Any:
    (q, r), (tangent,) = _qr(primals[0], complete), tangents
    rank = min(tangent.shape[-2:])
    if q.shape[-1] > rank:
        raise RuntimeError(
            "linalg.qr: with mode='complete', a matrix with more rows than columns has no "
            "derivative. Use mode='reduced'."
        )
    scaled = lax_linalg.triangular_solve(r[..., :rank], tangent[..., :rank])
    inner = mm(adjoint(q), scaled)
    half = jnp.tril(inner, -1) + inner * identity(inner) / 2
    rotation = half - adjoint(half)
    dr = jnp.triu(mm(adjoint(q), tangent) - mm(rotation, r))
    return (q, r), (mm(q, rotation - inner) + scaled, dr)


@primitive("qr")
def qr_p(a: jax.Array, *, complete: bool) -> tuple[jax.Array, jax.Array]:
    return _qr(a, complete)


@operator(namespace="linalg")
def qr(A: Tensor, mode: str = "reduced") -> QRResult:
    """Return `Q` with orthonormal columns and upper-triangular `R`. With mode `r`, `Q` is empty."""
    check_matrix("linalg.qr", A)
    if mode not in ("reduced", "complete", "r"):
        raise RuntimeError(f"linalg.qr: mode must be 'reduced', 'complete' or 'r', got {mode!r}")
    q, r = apply_many(qr_p, A, complete=mode == "complete")
    return QRResult(A.new_zeros(0) if mode == "r" else column_major(q), column_major(r))


@primitive("householder_product")
def householder_product_p(a: jax.Array, tau: jax.Array) -> jax.Array:
    # JAX's own operator has no derivative.
    first = jnp.broadcast_to(jnp.eye(a.shape[-2], a.shape[-1], dtype=a.dtype), a.shape)
    vectors = (jnp.tril(a, -1) + first)[..., None, : tau.shape[-1]]

    def reflect(q: jax.Array, reflector: Any) -> tuple[jax.Array, None]:
        v, scale = reflector
        return q - scale[..., None, None] * v * mm(adjoint(v), q), None

    reflectors = jnp.moveaxis(vectors, -1, 0), jnp.moveaxis(tau, -1, 0)
    product: jax.Array = jax.lax.scan(reflect, first, reflectors, reverse=True)[0]
    return product


@operator(namespace="linalg")
def householder_product(input: Tensor, tau: Tensor) -> Tensor:
    """Return the first columns of the product of the reflectors below the diagonal of `input`."""
    check_matrix("linalg.householder_product", input)
    *batch, rows, columns = input.shape
    fits = tau.ndim and list(tau.shape[:-1]) == batch and rows >= columns >= tau.shape[-1]
    if not fits or tau.dtype != input.dtype:
        raise RuntimeError(
            "linalg.householder_product: expected shapes (*, m, n) and (*, k) with m >= n >= k, and "
            f"one dtype; got {tuple(input.shape)} of {input.dtype}, {tuple(tau.shape)} of {tau.dtype}"
        )
    return column_major(apply(householder_product_p, input, tau))


def first_zero_pivot(factors: jax.Array) -> jax.Array:
    """Inside a kernel, return LAPACK's status for LU factors: that pivot's number, or 0."""
    is_zero = diagonal(factors) == 0
    count = is_zero.shape[-1]
    first = jnp.min(jnp.where(is_zero, jnp.arange(count), count), -1, initial=count)
    return jnp.where(first < count, first + 1, 0).astype(jnp.int32)


@primitive("lu_factor")
def lu_factor_p(a: jax.Array) -> tuple[jax.Array, jax.Array, jax.Array]:
    factors, pivots, _ = lax_linalg.lu(a)
    return factors, pivots + 1, first_zero_pivot(factors)


def row_order(pivots: jax.Array, rows: int) -> jax.Array:
    """Inside a kernel, turn LAPACK's row swaps, counted from 1, into a permutation."""
    if not pivots.size:
        return jnp.broadcast_to(jnp.arange(rows, dtype=jnp.int32), (*pivots.shape[:-1], rows))
    order: jax.Array = lax_linalg.lu_pivots_to_permutation(pivots - 1, rows)
    return order


@primitive("lu_unpack")
def lu_unpack_p(factors: jax.Array, pivots: jax.Array) -> tuple[jax.Array, jax.Array, jax.Array]:
    rows, rank = factors.shape[-2], min(factors.shape[-2:])
    permutation = jnp.arange(rows)[:, None] == row_order(pivots, rows)[..., None, :]
    lower = jnp.tril(factors[..., :rank], -1) + jnp.eye(rows, rank, dtype=factors.dtype)
    return permutation.astype(factors.dtype), lower, jnp.triu(factors[..., :rank, :])


def check_pivots(name: str, factors: Tensor, pivots: Tensor) -> None:
    """Refuse pivots that `lu_factor` cannot have returned with these factors."""
    rows, shape = factors.shape[-2], (*factors.shape[:-2], min(factors.shape[-2:]))
    if pivots.dtype is not dtypes.int32 or pivots.shape != shape:
        raise RuntimeError(
            f"{name}: expected int32 pivots of shape {shape}, as lu_factor returns them, got "
            f"{pivots.dtype} and {tuple(pivots.shape)}"
        )
    message = f"{name}: pivots must lie between 1 and {rows}, got {{}}"
    checks.check(read(pivots), lambda row: (row < 1) | (row > rows), RuntimeError, message)


def _factor_lu(name: str, A: Tensor, pivot: bool, check_errors: bool) -> LUFactorExResult:
    check_matrix(name, A)
    if not pivot:
        raise NotImplementedError(
            f"{name}: LU without pivoting is not implemented. Use pivot=True."
        )
    factors, pivots, info = apply_many(lu_factor_p, A)
    if check_errors:
        check_info(
            info,
            f"{name}: U[{{}},{{}}] is zero, so lu_solve would divide by zero. To factorize a singular "
            "matrix, use linalg.lu or linalg.lu_factor_ex.",
        )
    return LUFactorExResult(column_major(factors), pivots, info)


@operator(namespace="linalg")
def lu_factor(A: Tensor, *, pivot: bool = True) -> LUFactorResult:
    """Return the LU factors packed into one matrix, and the row swaps, for `lu_solve`."""
    return LUFactorResult(*_factor_lu("linalg.lu_factor", A, pivot, True)[:2])


@operator(namespace="linalg")
def lu_factor_ex(A: Tensor, *, pivot: bool = True, check_errors: bool = False) -> LUFactorExResult:
    """Like `lu_factor`, but `info` holds the number of the first zero pivot, or 0."""
    return _factor_lu("linalg.lu_factor_ex", A, pivot, check_errors)


@operator(namespace="linalg")
def lu(A: Tensor, *, pivot: bool = True) -> LUResult:
    """Return a permutation matrix and triangular factors with `A = P @ L @ U`."""
    return LUResult(*apply_many(lu_unpack_p, *_factor_lu("linalg.lu", A, pivot, False)[:2]))
