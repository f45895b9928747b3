"""Determinants. That of a singular matrix has its true derivatives, as a polynomial does."""

from __future__ import annotations

import itertools
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.lax import linalg as lax_linalg

from jtransforms.base.types import Value
from jtransforms.core import values
from jtransforms.core.primitive import primitive
from jtransforms.dispatch.apply import apply, apply_many
from jtransforms.dispatch.operator import operator
from jtransforms.ops.linalg.common import adjoint, check_matrix, diagonal, identity, mm
from jtransforms.ops.linalg.solvers import invert, solve_arrays
from jtransforms.ops.linalg.spectral import svd_arrays
from jtransforms.ops.products.contraction import contract_p
from jtransforms.tensors.tensor import Tensor

#: Up to this size, derivatives come from the sum over all permutations.
_SMALL = 4


class SlogdetResult(NamedTuple):
    sign: Tensor
    logabsdet: Tensor


def _pivots_and_sign(a: jax.Array) -> tuple[jax.Array, jax.Array]:
    factors, swaps, _ = lax_linalg.lu(a)
    parity = (swaps != jnp.arange(a.shape[-1])).sum(-1) % 2
    return diagonal(factors), (1 - 2 * parity).astype(a.dtype)


def _by_elimination(a: jax.Array) -> jax.Array:
    pivots, sign = _pivots_and_sign(a)
    return sign * pivots.prod(-1)


def _by_permutations(a: jax.Array) -> jax.Array:
    size = a.shape[-1]
    orders = np.array(list(itertools.permutations(range(size))), np.int32)
    inversions = np.triu(orders[:, :, None] > orders[:, None, :]).sum((1, 2))
    terms = a[..., np.arange(size), orders].prod(-1)
    return jnp.where(inversions % 2 == 1, -terms, terms).sum(-1)


def _smooth_det(a: jax.Array) -> jax.Array:
    """Compute the determinant without dividing by any of the smallest singular values.

    In the basis of the singular vectors, those make up a last block. Its Schur complement is small
    enough for the sum over permutations, which has every derivative.
    """
    if a.shape[-1] <= _SMALL:
        return _by_permutations(a)
    fixed = jax.lax.stop_gradient(a)
    u, s, vh = svd_arrays(fixed, False)
    large = a.shape[-1] - _SMALL
    # Zeros beyond the last block only reach derivatives of a higher order than its size.
    floor = np.finfo(s.dtype).eps * jnp.min(jnp.where(s > 0, s, 1), -1, keepdims=True)
    s = jnp.where((s == 0) & (jnp.arange(a.shape[-1]) < large), floor, s)
    b = identity(a) * s[..., None] + mm(adjoint(u), a - fixed, adjoint(vh))
    lead = b[..., :large, :large]
    eliminated = mm(b[..., large:, :large], solve_arrays(lead, b[..., :large, large:])[0])
    complement = _by_permutations(b[..., large:, large:] - eliminated)
    return _by_elimination(mm(u, vh)) * _by_elimination(lead) * complement


def _smooth_cofactors(a: jax.Array) -> jax.Array:
    result, pull = jax.vjp(_smooth_det, a)
    cofactors: jax.Array = pull(jnp.ones_like(result))[0]
    return cofactors


@jax.custom_jvp
def _cofactors(a: jax.Array) -> jax.Array:
    if a.shape[-1] <= _SMALL:
        return _smooth_cofactors(a)
    result = _by_elimination(a)[..., None, None]
    regular = result * invert(a)[0].mT
    cofactors: jax.Array = jax.lax.cond(
        (result == 0).any(),
        lambda: jnp.where(result == 0, _smooth_cofactors(a), regular),
        lambda: regular,
    )
    return cofactors


_cofactors.defjvp(lambda primals, tangents: jax.jvp(_smooth_cofactors, primals, tangents))


@primitive("cofactors")
def cofactors_p(a: jax.Array) -> jax.Array:
    return _cofactors(a) if a.size else a


@jax.custom_jvp
def _det(a: jax.Array) -> jax.Array:
    return _by_elimination(a)


@_det.defjvp
def _(primals: Any, tangents: Any) -> tuple[jax.Array, jax.Array]:
    return _det(*primals), (cofactors_p.kernel(*primals) * tangents[0]).sum((-2, -1))


@primitive("det")
def det_p(a: jax.Array) -> jax.Array:
    return _det(a)


# Stated in our own primitives, a batch of regular matrices skips the branch for singular ones.
def _det_jvp(operands: Any, tangents: Any) -> tuple[Value]:
    dims = tuple(range(operands[0].ndim))
    summed, batch = (dims[-2:],) * 2, (dims[:-2],) * 2
    return (contract_p(cofactors_p(*operands), tangents[0], summed=summed, batch=batch),)


def _det_vjp(operands: Any, cotangents: Any, wanted: Any) -> tuple[Value]:
    batch = (tuple(range(cotangents[0].ndim)),) * 2
    cofactors = values.conj(cofactors_p(*operands))
    return (contract_p(cotangents[0], cofactors, summed=((), ()), batch=batch),)


det_p.jvp, det_p.vjp, det_p.is_restated = _det_jvp, _det_vjp, True


@jax.custom_jvp
def _slogdet(a: jax.Array) -> tuple[jax.Array, jax.Array]:
    pivots, sign = _pivots_and_sign(a)
    return sign * jnp.sign(pivots).prod(-1), jnp.log(jnp.abs(pivots)).sum(-1)


@_slogdet.defjvp
def _(primals: Any, tangents: Any) -> Any:
    sign, logarithm = _slogdet(*primals)
    trace = (invert(*primals)[0].mT * tangents[0]).sum((-2, -1))
    turn = 1j * trace.imag * sign if jnp.iscomplexobj(sign) else jnp.zeros_like(sign)
    return (sign, logarithm), (turn, trace.real)


@primitive("slogdet")
def slogdet_p(a: jax.Array) -> tuple[jax.Array, jax.Array]:
    return _slogdet(a)


@primitive("logdet")
def logdet_p(a: jax.Array) -> jax.Array:
    sign, logarithm = _slogdet(a)
    if jnp.iscomplexobj(a):
        return jnp.log(sign) + logarithm
    return jnp.where(sign == -1, jnp.nan, logarithm)


@operator(namespace="linalg")
def det(A: Tensor) -> Tensor:
    """Return the determinant of each matrix."""
    check_matrix("linalg.det", A, square=True)
    return apply(det_p, A)


@operator(namespace="linalg")
def slogdet(A: Tensor) -> SlogdetResult:
    """Return the sign of each determinant, and the logarithm of its magnitude."""
    check_matrix("linalg.slogdet", A, square=True)
    return SlogdetResult(*apply_many(slogdet_p, A))
