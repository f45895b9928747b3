"""The pseudo-inverse, the numerical rank, and least squares."""

from __future__ import annotations

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.lax import linalg as lax_linalg

from jtransforms.base import dtypes, shapes
from jtransforms.core import checks
from jtransforms.core.primitive import primitive
from jtransforms.dispatch.apply import apply_many
from jtransforms.dispatch.operator import operator
from jtransforms.ops.linalg.common import LinAlgError, adjoint, check_matrix, column_major, mm
from jtransforms.ops.linalg.solvers import holds_vectors
from jtransforms.ops.linalg.spectral import check_spectrum, singular_values, svd_arrays
from jtransforms.ops.products.matrices import check_dtypes
from jtransforms.tensors.access import read
from jtransforms.tensors.tensor import Tensor

_DRIVERS = ("gels", "gelsy", "gelsd", "gelss")


class LstsqResult(NamedTuple):
    solution: Tensor
    residuals: Tensor
    rank: Tensor
    singular_values: Tensor


def _significant(a: jax.Array, spectrum: jax.Array, atol: Any, rtol: Any) -> jax.Array:
    """Mark the singular values, or eigenvalues, that count as non-zero."""
    if not a.size:  # nothing is compared, so the tolerances do not broadcast either
        return spectrum != 0
    atol = jnp.asarray(0 if atol is None else atol, spectrum.dtype)
    if rtol is None:
        rtol = jnp.where(atol > 0, 0, float(np.finfo(spectrum.dtype).eps) * max(a.shape[-2:]))
    sizes = jnp.abs(spectrum)
    cutoff = jnp.maximum(atol, jnp.asarray(rtol, sizes.dtype) * jnp.max(sizes, -1))
    return sizes > cutoff[..., None]


@jax.custom_jvp
def _as_pseudo_inverse(a: jax.Array, inverse: jax.Array) -> jax.Array:
    """Give `inverse` the derivatives of the pseudo-inverse of `a`, at a constant rank."""
    return inverse


def _pinv_tangent(a: jax.Array, inverse: jax.Array, tangent: jax.Array) -> jax.Array:
    if a.shape[-2] < a.shape[-1]:  # keeps every intermediate square matrix small
        return _pinv_tangent(a.mT, inverse.mT, tangent.mT).mT
    inner = mm(inverse, tangent)
    outside = mm(inverse, adjoint(inverse), adjoint(tangent))
    square = adjoint(inner) - inner - mm(inverse, a, adjoint(inner)) - mm(outside, a)
    return outside + mm(square, inverse)


@_as_pseudo_inverse.defjvp
def _(primals: Any, tangents: Any) -> tuple[jax.Array, jax.Array]:
    inverse = _as_pseudo_inverse(*primals)
    return inverse, _pinv_tangent(primals[0], inverse, tangents[0])


@primitive("pinv")
def pinv_p(a: jax.Array, atol: Any, rtol: Any, *, hermitian: bool) -> tuple[jax.Array, ...]:
    """Return the pseudo-inverse, the rank and the spectrum. Only the first has derivatives."""
    fixed = jax.lax.stop_gradient(a)
    if hermitian:
        u, spectrum = lax_linalg.eigh(fixed, symmetrize_input=False)
        vh = adjoint(u)
    else:
        u, spectrum, vh = svd_arrays(fixed, False)
    kept = _significant(a, spectrum, atol, rtol)
    reciprocals = jnp.where(kept, 1 / spectrum, 0 * spectrum)  # a NaN stays one
    inverse = mm(adjoint(vh) * reciprocals[..., None, :], adjoint(u))
    return _as_pseudo_inverse(a, inverse), kept.sum(-1, dtypes.int64.dtype), spectrum


@primitive("matrix_rank", differentiable=False)
def matrix_rank_p(a: jax.Array, atol: Any, rtol: Any, *, hermitian: bool) -> tuple[jax.Array, ...]:
    a = jax.lax.stop_gradient(a)
    spectrum = lax_linalg.eigh(a, symmetrize_input=False)[1] if hermitian else singular_values(a)
    return _significant(a, spectrum, atol, rtol).sum(-1, dtypes.int64.dtype), spectrum


def _check_tolerances(name: str, input: Tensor, hermitian: bool, *tolerances: Any) -> None:
    check_matrix(name, input, square=hermitian)
    for tolerance in tolerances:
        is_tensor = isinstance(tolerance, Tensor)
        if tolerance.dtype.is_complex if is_tensor else isinstance(tolerance, complex):
            raise RuntimeError(f"{name}: a tolerance cannot be complex")
        if is_tensor and 0 not in input.shape:
            shapes.broadcast(tolerance.shape, input.shape[:-2], name=name)


@operator(namespace="linalg")
def pinv(
    input: Tensor,
    rcond: Tensor | float | None = None,
    hermitian: bool = False,
    *,
    atol: Tensor | float | None = None,
    rtol: Tensor | float | None = None,
) -> Tensor:
    """Return the pseudo-inverse, dropping singular values up to `max(atol, rtol * largest)`.

    `rtol`, or `rcond`, defaults to the dtype's `eps` times the larger size, or to 0 if `atol > 0`.
    """
    if rcond is not None:
        if atol is not None or rtol is not None:
            raise TypeError("linalg.pinv: give rcond, or atol and rtol, but not both")
        rtol = rcond
    _check_tolerances("linalg.pinv", input, hermitian, atol, rtol)
    inverse, _, spectrum = apply_many(pinv_p, input, atol, rtol, hermitian=bool(hermitian))
    check_spectrum("linalg.pinv", spectrum)
    return inverse


@operator(namespace="linalg")
def matrix_rank(
    input: Tensor,
    tol: Tensor | float | None = None,
    hermitian: bool = False,
    *,
    atol: Tensor | float | None = None,
    rtol: Tensor | float | None = None,
) -> Tensor:
    """Count the singular values above `tol`, or above the threshold that `pinv` uses."""
    if tol is not None:
        if atol is not None or rtol is not None:
            raise TypeError("linalg.matrix_rank: give tol, or atol and rtol, but not both")
        atol, rtol = tol, 0.0
    _check_tolerances("linalg.matrix_rank", input, hermitian, atol, rtol)
    rank, spectrum = apply_many(matrix_rank_p, input, atol, rtol, hermitian=bool(hermitian))
    check_spectrum("linalg.matrix_rank", spectrum)
    return rank


def _is_known_deficient(rank: Tensor, full: int) -> bool:
    value = read(rank)
    return checks.is_known(value) and bool((checks.to_host(value, "lstsq", "") < full).any())


@operator(namespace="linalg")
def lstsq(
    input: Tensor, b: Tensor, rcond: float | None = None, *, driver: str | None = None
) -> LstsqResult:
    """Return the `X` of least norm that minimizes the norm of `input @ X - b`.

    Every driver uses the SVD; it chooses which other fields are filled, as on PyTorch's CPU. Under
    `vmap` and `jit`, `gelsd` and `gelss` also return the residuals of a rank-deficient matrix.
    """
    name, driver = "linalg.lstsq", "gelsy" if driver is None else driver.lower()
    check_matrix(name, input)
    check_dtypes(name, input, b)
    if driver not in _DRIVERS:
        raise RuntimeError(f"{name}: driver must be one of {_DRIVERS}, got {driver!r}")
    (rows, count), is_vector = input.shape[-2:], holds_vectors(input, b)
    columns = b.unsqueeze(-1) if is_vector else b
    if columns.ndim != input.ndim or columns.shape[-2] != rows:
        raise RuntimeError(
            f"{name}: expected shapes (*, m, n) and (*, m, k) or (*, m), got {tuple(input.shape)} "
            f"and {tuple(b.shape)}"
        )
    shapes.broadcast(input.shape[:-2], columns.shape[:-2], name=name)
    if rcond is not None and rcond < 0:  # LAPACK's way to ask for the machine's precision
        rcond = float(np.finfo(input.dtype.dtype).eps)
    rtol = 0.0 if driver == "gels" else rcond
    inverse, rank, spectrum = apply_many(pinv_p, input, None, rtol, hermitian=False)
    check_spectrum(name, spectrum)
    if driver == "gels":
        message = f"{name}: driver 'gels' needs full rank, but the rank is {{}}. Use 'gelsd'."
        checks.check(read(rank), lambda found: found < min(rows, count), LinAlgError, message)
    solution = inverse @ columns
    residuals = spectrum.new_zeros(0)
    if rows > count and driver != "gelsy" and not _is_known_deficient(rank, count):
        errors = input @ solution - columns
        residuals = (errors.conj() * errors).real.sum(-2)
    return LstsqResult(
        solution.squeeze(-1) if is_vector else column_major(solution),
        residuals,
        rank.new_zeros(0) if driver == "gels" else rank,
        spectrum if driver in _DRIVERS[2:] else spectrum.new_zeros(0),
    )
