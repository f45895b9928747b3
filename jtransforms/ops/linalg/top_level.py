"""The older spellings of linear algebra, which are functions of the top level and methods."""

from __future__ import annotations

from typing import NamedTuple

from jtransforms.base import dtypes
from jtransforms.dispatch.apply import apply, apply_many, copied
from jtransforms.dispatch.operator import operator
from jtransforms.ops.linalg import (
    determinants,
    factorizations,
    functions,
    least_squares,
    solvers,
    spectral,
)
from jtransforms.ops.linalg.common import check_info, check_matrix, column_major
from jtransforms.ops.linalg.determinants import SlogdetResult
from jtransforms.ops.linalg.factorizations import LUResult, QRResult
from jtransforms.tensors.tensor import Tensor


class USVResult(NamedTuple):
    U: Tensor
    S: Tensor
    V: Tensor


class TriangularSolveResult(NamedTuple):
    solution: Tensor
    cloned_coefficient: Tensor


@operator()
def det(input: Tensor) -> Tensor:
    """Return the determinant of each matrix."""
    return determinants.det(input)


@operator()
def slogdet(input: Tensor) -> SlogdetResult:
    """Return the sign of each determinant, and the logarithm of its magnitude."""
    return determinants.slogdet(input)


@operator()
def logdet(input: Tensor) -> Tensor:
    """Return the logarithm of each determinant: NaN for a negative one."""
    check_matrix("logdet", input, square=True)
    return apply(determinants.logdet_p, input)


@operator()
def inverse(input: Tensor) -> Tensor:
    """Return the inverse of each matrix."""
    return solvers.checked_inverse("inverse", input).inverse


@operator()
def pinverse(input: Tensor, rcond: float = 1e-15) -> Tensor:
    """Return the pseudo-inverse, dropping singular values up to `rcond` times the largest."""
    return least_squares.pinv(input, rcond)


@operator()
def matrix_exp(input: Tensor) -> Tensor:
    """Return the exponential of each matrix."""
    return functions.matrix_exp(input)


@operator()
def matrix_power(input: Tensor, n: int) -> Tensor:
    """Multiply each matrix by itself `n` times. A negative `n` gives a power of the inverse."""
    return functions.matrix_power(input, n)


@operator()
def cholesky(input: Tensor, upper: bool = False) -> Tensor:
    """Return the lower-triangular `L` with `input = L @ L.mH`, or `L.mH`."""
    return factorizations.factor_cholesky("cholesky", input, upper, True).L


@operator()
def cholesky_solve(input: Tensor, input2: Tensor, upper: bool = False) -> Tensor:
    """Solve `A @ X = input`, where `input2` is the Cholesky factor of `A`."""
    solvers.check_system("cholesky_solve", input2, input)
    return column_major(apply(solvers.cholesky_solve_p, input2.mH if upper else input2, input))


@operator()
def cholesky_inverse(input: Tensor, upper: bool = False) -> Tensor:
    """Return the inverse of the matrix whose Cholesky factor is `input`."""
    check_matrix("cholesky_inverse", input, square=True)
    result, info = apply_many(solvers.cholesky_inverse_p, input.mH if upper else input)
    check_info(info, "cholesky_inverse: the diagonal element {} is zero, so the matrix is singular")
    return column_major(result)


@operator()
def qr(input: Tensor, some: bool = True) -> QRResult:
    """Return the reduced QR factorization, or without `some` the complete one."""
    return factorizations.qr(input, "reduced" if some else "complete")


@operator()
def svd(input: Tensor, some: bool = True, compute_uv: bool = True) -> USVResult:
    """Return `U`, `S` and `V` with `input = U @ diag(S) @ V.mH`. Without `compute_uv`, zeros."""
    if compute_uv:
        u, s, vh = spectral.svd(input, not some)
        return USVResult(u, s, vh.mH)
    s = spectral.svdvals(input)
    u, v = (input.new_zeros((*input.shape[:-2], size, size)) for size in input.shape[-2:])
    return USVResult(u, s, v)


@operator()
def lu_solve(input: Tensor, LU_data: Tensor, LU_pivots: Tensor) -> Tensor:
    """Solve `A @ X = input`, given `linalg.lu_factor(A)`."""
    return solvers.lu_solve(LU_data, LU_pivots, input)


@operator(method=False)
def lu_unpack(
    LU_data: Tensor, LU_pivots: Tensor, unpack_data: bool = True, unpack_pivots: bool = True
) -> LUResult:
    """Turn the result of `linalg.lu_factor` into `P`, `L` and `U`. Parts not asked for are empty."""
    check_matrix("lu_unpack", LU_data)
    factorizations.check_pivots("lu_unpack", LU_data, LU_pivots)
    parts = apply_many(factorizations.lu_unpack_p, LU_data, LU_pivots)
    wanted = zip(parts, (unpack_pivots, unpack_data, unpack_data), strict=True)
    return LUResult(*(part if is_wanted else part.new_zeros(0) for part, is_wanted in wanted))


@operator()
def triangular_solve(
    input: Tensor,
    A: Tensor,
    upper: bool = True,
    transpose: bool = False,
    unitriangular: bool = False,
) -> TriangularSolveResult:
    """Solve `A @ X = input`, or `A.mT @ X = input`, reading one triangle of `A`."""
    solvers.check_system("triangular_solve", A, input)
    solution = solvers.solve_triangular(
        A.mT if transpose else A, input, upper=upper != transpose, unitriangular=unitriangular
    )
    coefficients = A.expand(*solution.shape[:-2], -1, -1)
    return TriangularSolveResult(solution, column_major(copied(coefficients)))


@operator(method=False)
def vander(x: Tensor, N: int | None = None, increasing: bool = False) -> Tensor:
    """Return the powers `N - 1` down to 0 of each element of a vector, or else up from 0."""
    if x.ndim != 1 or (columns := len(x) if N is None else N) < 0:
        raise RuntimeError(f"vander: needs a vector and N >= 0, got shape {tuple(x.shape)}, N={N}")
    points = x.long() if x.dtype.category < dtypes.FLOATING else x
    powers = functions.vander(points, N=max(columns, 2))[:, :columns]
    return powers.contiguous() if increasing else powers.flip(1)
