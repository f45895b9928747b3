"""Square linear systems and inverses."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax.lax import linalg as lax_linalg

from jtransforms.base import shapes
from jtransforms.core.primitive import primitive
from jtransforms.dispatch.apply import apply, apply_many
from jtransforms.dispatch.operator import operator
from jtransforms.ops.linalg.common import (
    adjoint,
    check_info,
    check_matrix,
    column_major,
    identity,
    mm,
)
from jtransforms.ops.linalg.factorizations import check_pivots, first_zero_pivot, row_order
from jtransforms.ops.products.matrices import check_dtypes
from jtransforms.tensors.tensor import Tensor


class InverseResult(NamedTuple):
    inverse: Tensor
    info: Tensor


class SolveResult(NamedTuple):
    result: Tensor
    info: Tensor


def _broadcasting(function: Callable[..., Any], signature: str) -> Callable[..., jax.Array]:
    """Map over leading dimensions. Right-hand sides that share a matrix become its columns."""
    return jnp.vectorize(function, signature=signature)


def _substitute(factors: jax.Array, order: jax.Array, b: jax.Array, transposed: bool) -> jax.Array:
    """Solve one system, or its transpose, from LU factors."""
    step = functools.partial(
        lax_linalg.triangular_solve, factors, left_side=True, transpose_a=transposed
    )
    if not b.size:
        return b
    if transposed:
        return step(step(b), lower=True, unit_diagonal=True)[jnp.argsort(order)]
    return step(step(b[order], lower=True, unit_diagonal=True))


def _solve_factored(a: jax.Array, factors: jax.Array, order: jax.Array, b: jax.Array) -> Any:
    return jax.lax.custom_linear_solve(
        lambda x: mm(a, x),
        b,
        solve=lambda _, rhs: _substitute(factors, order, rhs, False),
        transpose_solve=lambda _, rhs: _substitute(factors, order, rhs, True),
    )


def solve_arrays(a: jax.Array, b: jax.Array) -> tuple[jax.Array, jax.Array]:
    """Inside a kernel, return the solution of `a @ x = b` and LAPACK's status."""
    factors, _, order = lax_linalg.lu(jax.lax.stop_gradient(a))
    each = _broadcasting(_solve_factored, "(n,n),(n,n),(n),(n,k)->(n,k)")
    return each(a, factors, order, b), first_zero_pivot(factors)


solve_p = primitive("solve")(solve_arrays)


@jax.custom_jvp
def invert(a: jax.Array) -> tuple[jax.Array, jax.Array]:
    """Inside a kernel, return the inverse and LAPACK's status."""
    return solve_arrays(a, jnp.broadcast_to(identity(a), a.shape))


@invert.defjvp
def _(primals: Any, tangents: Any) -> Any:
    inverse, info = invert(*primals)
    no_tangent = jax.custom_derivatives.zero_from_primal(info)
    return (inverse, info), (-mm(inverse, tangents[0], inverse), no_tangent)


@primitive("inv")
def inv_p(a: jax.Array) -> tuple[jax.Array, jax.Array]:
    return invert(a)


@primitive("lu_solve")
def lu_solve_p(factors: jax.Array, pivots: jax.Array, b: jax.Array, *, transposed: bool) -> Any:
    substitute = functools.partial(_substitute, transposed=transposed)
    order = row_order(pivots, factors.shape[-1])
    return _broadcasting(substitute, "(n,n),(n),(n,k)->(n,k)")(factors, order, b)


@primitive("solve_triangular")
def solve_triangular_p(a: jax.Array, b: jax.Array, *, upper: bool, left: bool, unit: bool) -> Any:
    substitute = functools.partial(
        lax_linalg.triangular_solve, left_side=left, lower=not upper, unit_diagonal=unit
    )
    return _broadcasting(substitute, "(n,n),(i,j)->(i,j)")(a, b)


@jax.custom_jvp
def _with_whole_slope(factor: jax.Array) -> jax.Array:
    """Take the lower triangle. As in PyTorch, the entries that are not read have slopes too."""
    return jnp.tril(factor)


_with_whole_slope.defjvp(lambda primals, tangents: (_with_whole_slope(*primals), tangents[0]))


@primitive("cholesky_solve")
def cholesky_solve_p(factor: jax.Array, b: jax.Array) -> jax.Array:
    def solve_one(factor: jax.Array, b: jax.Array) -> Any:
        step = functools.partial(
            lax_linalg.triangular_solve, jax.lax.stop_gradient(factor), left_side=True, lower=True
        )

        def substitute(_: Any, rhs: jax.Array) -> jax.Array:
            return step(step(rhs), transpose_a=True, conjugate_a=True)

        return jax.lax.custom_linear_solve(
            lambda x: mm(factor, mm(adjoint(factor), x)),
            b,
            solve=substitute,
            transpose_solve=lambda _, rhs: jnp.conj(substitute(None, jnp.conj(rhs))),
        )

    return _broadcasting(solve_one, "(n,n),(n,k)->(n,k)")(_with_whole_slope(factor), b)


@primitive("cholesky_inverse")
def cholesky_inverse_p(factor: jax.Array) -> tuple[jax.Array, jax.Array]:
    return cholesky_solve_p.kernel(factor, identity(factor)), first_zero_pivot(factor)


def check_system(name: str, A: Tensor, B: Tensor, left: bool = True) -> None:
    """Refuse a square matrix and a right-hand side that do not go together."""
    check_matrix(name, A, square=True)
    check_dtypes(name, A, B)
    if B.ndim < 2 or A.shape[-1] != B.shape[-2 if left else -1]:
        raise RuntimeError(
            f"{name}: incompatible shapes {tuple(A.shape)} and {tuple(B.shape)} of A and B for the "
            f"equation {'AX' if left else 'XA'} = B, where B holds matrices"
        )
    shapes.broadcast(A.shape[:-2], B.shape[:-2], name=name)


def holds_vectors(A: Tensor, B: Tensor) -> bool:
    """Return whether a right-hand side is one vector, or one for each matrix."""
    return B.ndim == 1 or B.shape == A.shape[:-1]


def _check_regular(name: str, info: Tensor) -> None:
    check_info(
        info,
        f"{name}: the input matrix is singular: the diagonal element {{}} of its LU factorization "
        "is zero. Use linalg.lstsq or linalg.pinv, or the _ex form to get a status instead.",
    )


def _solve(name: str, A: Tensor, B: Tensor, left: bool, check_errors: bool) -> SolveResult:
    is_vector = holds_vectors(A, B)
    if is_vector and not left:
        raise RuntimeError(
            f"{name}: left=False needs B to hold matrices, but shape {tuple(B.shape)} is read as "
            "vectors. Use B.unsqueeze(-2)."
        )
    columns = B.unsqueeze(-1) if is_vector else B
    check_system(name, A, columns, left)
    result, info = apply_many(solve_p, *((A, columns) if left else (A.mT, B.mT)))
    if check_errors:
        _check_regular(name, info)
    if is_vector:
        return SolveResult(result.squeeze(-1), info)
    return SolveResult(column_major(result) if left else column_major(result).mT, info)


@operator(namespace="linalg")
def solve(A: Tensor, B: Tensor, *, left: bool = True) -> Tensor:
    """Solve `A @ X = B`, or `X @ A = B`. A `B` of shape `A.shape[:-1]` holds vectors."""
    return _solve("linalg.solve", A, B, left, True).result


@operator(namespace="linalg")
def solve_ex(A: Tensor, B: Tensor, *, left: bool = True, check_errors: bool = False) -> SolveResult:
    """Like `solve`, but a singular matrix gives a non-zero `info` instead of an error."""
    return _solve("linalg.solve_ex", A, B, left, check_errors)


def checked_inverse(name: str, A: Tensor, check_errors: bool = True) -> InverseResult:
    """Do what `inv_ex` does, with `name` in its errors."""
    check_matrix(name, A, square=True)
    inverse, info = apply_many(inv_p, A)
    if check_errors:
        _check_regular(name, info)
    return InverseResult(column_major(inverse), info)


@operator(namespace="linalg")
def inv(A: Tensor) -> Tensor:
    """Return the inverse of each matrix."""
    return checked_inverse("linalg.inv", A).inverse


@operator(namespace="linalg")
def inv_ex(A: Tensor, *, check_errors: bool = False) -> InverseResult:
    """Like `inv`, but a singular matrix gives a non-zero `info` instead of an error."""
    return checked_inverse("linalg.inv_ex", A, check_errors)


@operator(namespace="linalg")
def solve_triangular(
    input: Tensor, B: Tensor, *, upper: bool, left: bool = True, unitriangular: bool = False
) -> Tensor:
    """Solve `input @ X = B`, or `X @ input = B`, reading one triangle of `input`."""
    check_system("linalg.solve_triangular", input, B, left)
    static = {"upper": bool(upper), "left": bool(left), "unit": bool(unitriangular)}
    return column_major(apply(solve_triangular_p, input, B, **static))


@operator(namespace="linalg")
def lu_solve(
    LU: Tensor, pivots: Tensor, B: Tensor, *, left: bool = True, adjoint: bool = False
) -> Tensor:
    """Solve `A @ X = B`, or `X @ A = B`, given `lu_factor(A)`. `adjoint` puts `A.mH` for `A`."""
    check_system("linalg.lu_solve", LU, B, left)
    check_pivots("linalg.lu_solve", LU, pivots)
    operands = LU.conj() if adjoint else LU, pivots, B if left else B.mT
    result = column_major(apply(lu_solve_p, *operands, transposed=bool(left) == bool(adjoint)))
    return result if left else result.mT


@operator(namespace="linalg")
def tensorinv(input: Tensor, ind: int = 2) -> Tensor:
    """Return the inverse under `tensordot` over the first `ind` dimensions."""
    rows, columns = input.shape[:ind], input.shape[ind:]
    size = math.prod(rows)
    if ind <= 0 or size != math.prod(columns):
        raise RuntimeError(
            "linalg.tensorinv: ind must be positive, and split the shape into two parts of equally "
            f"many elements; got ind={ind} and shape {tuple(input.shape)}"
        )
    inverse = checked_inverse("linalg.tensorinv", input.reshape(size, size)).inverse
    return inverse.reshape((*columns, *rows))


@operator(namespace="linalg")
def tensorsolve(input: Tensor, other: Tensor, dims: Sequence[int] | None = None) -> Tensor:
    """Solve `tensordot(input, X, X.ndim) = other`, after moving `dims` of `input` to the end."""
    if dims is not None:
        input = input.movedim(dims, tuple(range(-len(dims), 0)))
    shape = input.shape[other.ndim :]
    size = math.prod(shape)
    if size != math.prod(input.shape[: other.ndim]) or size != math.prod(other.shape):
        raise RuntimeError(
            f"linalg.tensorsolve: shapes {tuple(input.shape)} and {tuple(other.shape)} do not make "
            "a square system: the first must have the elements of the second, squared"
        )
    system = input.reshape(size, size), other.reshape(size)
    return _solve("linalg.tensorsolve", *system, True, True).result.reshape(shape)
