"""Eigenvalues and singular values."""

from __future__ import annotations

import functools
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax.lax import linalg as lax_linalg

from jtransforms.core import checks
from jtransforms.core.primitive import primitive
from jtransforms.dispatch.apply import apply, apply_many
from jtransforms.dispatch.operator import operator
from jtransforms.ops.linalg.common import (
    LinAlgError,
    adjoint,
    check_matrix,
    column_major,
    diagonal,
    identity,
    mm,
    split_derivatives,
)
from jtransforms.ops.linalg.solvers import solve_arrays
from jtransforms.tensors.access import read
from jtransforms.tensors.tensor import Tensor


class EigenResult(NamedTuple):
    eigenvalues: Tensor
    eigenvectors: Tensor


class SVDResult(NamedTuple):
    U: Tensor
    S: Tensor
    Vh: Tensor


def _over_gaps(matrix: jax.Array, spectrum: jax.Array) -> jax.Array:
    """Divide entry `(i, j)` by `spectrum[j] - spectrum[i]`, and clear the diagonal."""
    on_diagonal = jnp.eye(spectrum.shape[-1], dtype=bool)
    gaps = jnp.where(on_diagonal, 1, spectrum[..., None, :] - spectrum[..., None])
    return jnp.where(on_diagonal, 0, matrix / gaps)


def _finite_part(a: jax.Array) -> tuple[jax.Array, jax.Array]:
    """Clear the matrices that are not finite, on which LAPACK may never return, and mark them."""
    is_finite = jnp.isfinite(a).all((-2, -1))[..., None]
    return jnp.where(is_finite[..., None], a, 0), is_finite


def check_spectrum(name: str, spectrum: Tensor) -> None:
    """Raise `LinAlgError` if a decomposition failed."""
    message = (
        f"{name}: the algorithm failed to converge, or the input matrix contained non-finite "
        "values. Remove any infs and NaNs."
    )
    checks.check(read(spectrum), lambda value: value != value, LinAlgError, message)


def _eigh_tangents(tangent: jax.Array, spectrum: jax.Array, vectors: jax.Array) -> Any:
    inner = mm(adjoint(vectors), tangent, vectors)
    return diagonal(inner).real, mm(vectors, _over_gaps(inner, spectrum))


def _symmetrized_eigh_tangents(tangent: jax.Array, spectrum: jax.Array, vectors: jax.Array) -> Any:
    return _eigh_tangents((tangent + adjoint(tangent)) / 2, spectrum, vectors)


@functools.partial(jax.custom_jvp, nondiff_argnums=(1,))
def _eigh(a: jax.Array, lower: bool) -> tuple[jax.Array, jax.Array]:
    vectors, spectrum = lax_linalg.eigh(a, lower=lower, symmetrize_input=False)
    return spectrum, vectors


@_eigh.defjvp
def _(lower: bool, primals: Any, tangents: Any) -> Any:
    factors = _eigh(primals[0], lower)
    return factors, _symmetrized_eigh_tangents(tangents[0], *factors)


@primitive("eigh")
def eigh_p(a: jax.Array, *, lower: bool) -> tuple[jax.Array, jax.Array]:
    return _eigh(a, lower)


split_derivatives(eigh_p, _eigh_tangents, _symmetrized_eigh_tangents)


def _hermitian_eigen(name: str, input: Tensor, triangle: str) -> tuple[Tensor, ...]:
    check_matrix(name, input, square=True)
    if triangle not in ("L", "U", "l", "u"):
        raise RuntimeError(f"{name}: UPLO must be 'L' or 'U', got {triangle!r}")
    spectrum, vectors = apply_many(eigh_p, input, lower=triangle in "Ll")
    check_spectrum(name, spectrum)
    return spectrum, vectors


@operator(namespace="linalg")
def eigh(input: Tensor, UPLO: str = "L") -> EigenResult:
    """Return a Hermitian matrix's ascending eigenvalues and its eigenvectors, from one triangle.

    As with `eig` and `svd`, each vector's sign or phase is arbitrary, so a function that depends on
    it has no meaningful derivative.
    """
    spectrum, vectors = _hermitian_eigen("linalg.eigh", input, UPLO)
    return EigenResult(spectrum, column_major(vectors))


@operator(namespace="linalg")
def eigvalsh(input: Tensor, UPLO: str = "L") -> Tensor:
    """Return a Hermitian matrix's ascending eigenvalues, from one triangle."""
    return _hermitian_eigen("linalg.eigvalsh", input, UPLO)[0]


@jax.custom_jvp
def _eig(a: jax.Array) -> tuple[jax.Array, jax.Array]:
    cleared, is_finite = _finite_part(a)
    spectrum, vectors = lax_linalg.eig(cleared, compute_left_eigenvectors=False)
    return jnp.where(is_finite, spectrum, jnp.nan), vectors


@_eig.defjvp
def _(primals: Any, tangents: Any) -> Any:
    spectrum, vectors = _eig(*primals)
    inner = solve_arrays(vectors, mm(tangents[0].astype(vectors.dtype), vectors))[0]
    moved = mm(vectors, _over_gaps(inner, spectrum))
    growth = (jnp.conj(vectors) * moved).real.sum(-2, keepdims=True)  # the vectors keep length 1
    return (spectrum, vectors), (diagonal(inner), moved - vectors * growth)


@primitive("eig")
def eig_p(a: jax.Array) -> tuple[jax.Array, jax.Array]:
    return _eig(a)


def _general_eigen(name: str, input: Tensor) -> EigenResult:
    check_matrix(name, input, square=True)
    spectrum, vectors = apply_many(eig_p, input)
    check_spectrum(name, spectrum)
    return EigenResult(spectrum, column_major(vectors))


@operator(namespace="linalg")
def eig(input: Tensor) -> EigenResult:
    """Return a square matrix's complex eigenvalues, in no set order, and its unit eigenvectors."""
    return _general_eigen("linalg.eig", input)


@operator(namespace="linalg")
def eigvals(input: Tensor) -> Tensor:
    """Return a square matrix's complex eigenvalues, in no set order."""
    return _general_eigen("linalg.eigvals", input).eigenvalues


@functools.partial(jax.custom_jvp, nondiff_argnums=(1,))
def svd_arrays(a: jax.Array, full: bool) -> tuple[jax.Array, jax.Array, jax.Array]:
    """Inside a kernel, return `U`, `S` and `Vh`. `S` is NaN for a matrix that is not finite."""
    cleared, is_finite = _finite_part(a)
    u, s, vh = lax_linalg.svd(cleared, full_matrices=full)
    return u, jnp.where(is_finite, s, jnp.nan), vh


@svd_arrays.defjvp
def _(full: bool, primals: Any, tangents: Any) -> Any:
    factors, (tangent,) = svd_arrays(primals[0], full), tangents
    rows, columns = tangent.shape[-2:]
    rank = min(rows, columns)
    u, s, vh = factors[0][..., :rank], factors[1], factors[2][..., :rank, :]
    across, down = s[..., None, :], s[..., None]
    projected = mm(adjoint(u), tangent)
    inner = mm(projected, adjoint(vh))
    left = _over_gaps(inner * across + adjoint(inner * across), s * s)
    right = -_over_gaps(inner * down + adjoint(inner * down), s * s)
    if jnp.iscomplexobj(tangent):  # the two sides share a change of phase equally
        phase = identity(inner) * (0.5j * diagonal(inner).imag / s)[..., None, :]
        left, right = left + phase, right + phase
    du, dvh = mm(u, left), mm(right, vh)
    if rows > rank:
        du += (mm(tangent, adjoint(vh)) - mm(u, inner)) / across
    if columns > rank:
        dvh += (projected - mm(inner, vh)) / down
    # The vectors that only complete a basis are arbitrary, and count as constants.
    du, dvh = (
        jnp.pad(part, [(0, n - m) for n, m in zip(whole.shape, part.shape, strict=True)])
        for whole, part in ((factors[0], du), (factors[2], dvh))
    )
    return factors, (du, diagonal(inner).real, dvh)


@primitive("svd")
def svd_p(a: jax.Array, *, full: bool) -> tuple[jax.Array, jax.Array, jax.Array]:
    return svd_arrays(a, full)


@jax.custom_jvp
def singular_values(a: jax.Array) -> jax.Array:
    """Inside a kernel, return the `S` of `svd_arrays` without the work for the vectors."""
    cleared, is_finite = _finite_part(a)
    return jnp.where(is_finite, lax_linalg.svd(cleared, compute_uv=False), jnp.nan)


@singular_values.defjvp
def _(primals: Any, tangents: Any) -> tuple[jax.Array, jax.Array]:
    u, s, vh = svd_arrays(primals[0], False)
    return s, (jnp.conj(u) * mm(tangents[0], adjoint(vh))).real.sum(-2)


@primitive("svdvals")
def svdvals_p(a: jax.Array) -> jax.Array:
    return singular_values(a)


def _check_svd(name: str, A: Tensor, driver: str | None) -> None:
    check_matrix(name, A)
    if driver is not None:
        raise RuntimeError(f"{name}: driver={driver!r} is not supported, as XLA picks the method")


@operator(namespace="linalg")
def svd(A: Tensor, full_matrices: bool = True, *, driver: str | None = None) -> SVDResult:
    """Return the singular value decomposition `A = U @ diag(S) @ Vh`, with `S` descending."""
    _check_svd("linalg.svd", A, driver)
    u, s, vh = apply_many(svd_p, A, full=bool(full_matrices))
    check_spectrum("linalg.svd", s)
    return SVDResult(column_major(u), s, column_major(vh))


@operator(namespace="linalg")
def svdvals(A: Tensor, *, driver: str | None = None) -> Tensor:
    """Return the singular values, in descending order."""
    _check_svd("linalg.svdvals", A, driver)
    s = apply(svdvals_p, A)
    check_spectrum("linalg.svdvals", s)
    return s
