"""The gamma function and its relatives."""

from __future__ import annotations

import math
from collections.abc import Callable

import jax
import jax.numpy as jnp

from jtransforms.base import dtypes
from jtransforms.base.promotion import Promotion
from jtransforms.base.shapes import as_size
from jtransforms.dispatch.elementwise import ORDERED, Numbers, Pointwise, unary, with_slopes
from jtransforms.dispatch.operator import Operand, operator
from jtransforms.dispatch.tags import POINTWISE
from jtransforms.tensors.tensor import Tensor

_FLOAT = Promotion.INT_TO_FLOAT


def _hurwitz(s: jax.Array, q: jax.Array) -> jax.Array:
    """Sum `(q + k)**-s`. XLA's series fails for very negative `q`, so those terms are reflected."""
    s, q = jnp.broadcast_arrays(s, q)
    floor = jnp.floor(q)
    is_reflected = (q < 0) & (q != floor) & (s == jnp.floor(s))
    starts = jnp.stack([jnp.where(is_reflected, q - floor, q), jnp.ceil(q) - q, 1 - q])
    upward, downward, beyond = jax.lax.zeta(jnp.broadcast_to(s, starts.shape), starts)
    total = jnp.where(is_reflected, upward + (1 - 2 * (s % 2)) * (downward - beyond), upward)
    # From here on the first term is all that counts, and XLA's correction terms overflow.
    total = jnp.where((q == math.inf) | (q > 0) & (s > 1000 * (q + 1)), q**-s, total)
    is_pole = (s == 1) | (q <= 0) & (q == floor)
    return jnp.where(s >= 1, jnp.where(is_pole, math.inf, total), math.nan)


def _no_slope(*_: jax.Array) -> jax.Array:
    raise NotImplementedError("zeta has no derivative in its first argument. Detach it.")


_zeta: Callable[..., jax.Array] = with_slopes(
    _hurwitz, _no_slope, lambda t, _, s, q: t * (-s * _zeta(s + 1, q))
)


def _polygamma(x: jax.Array, *, n: int) -> jax.Array:
    if n == 0:
        return _digamma(x)
    factorial = float(math.factorial(n)) if n <= 170 else math.inf
    return (factorial if n % 2 else -factorial) * _zeta(jnp.asarray(n + 1, x.dtype), x)


_digamma = with_slopes(
    lambda x: jnp.where((x == 0) | (x == math.inf), x - 1 / x, jax.lax.digamma(x)),
    lambda t, _, x: t * _polygamma(x, n=1),
)
_lgamma = with_slopes(
    lambda x: jnp.where((x == 1) | (x == 2), 0, jax.lax.lgamma(x)),  # so that log(0!) is exact
    lambda t, _, x: t * _digamma(x),
)


def _mvlgamma(x: jax.Array, *, p: int) -> jax.Array:
    terms = _lgamma(x[..., None] - jnp.arange(p, dtype=x.dtype) / 2)
    return terms.sum(-1) + p * (p - 1) * math.log(math.pi) / 4


polygamma_p = Pointwise("polygamma", _polygamma, _FLOAT, accepts=ORDERED)
mvlgamma_p = Pointwise("mvlgamma", _mvlgamma, _FLOAT, accepts=ORDERED)
zeta_p = Pointwise("zeta", _zeta, _FLOAT, accepts=ORDERED)

lgamma = unary("lgamma", _lgamma, "Return `log(abs(gamma(input)))`.", accepts=ORDERED)
digamma = unary("digamma", _digamma, "Return the derivative of `lgamma`.", accepts=ORDERED)


@operator(method=False, tags=POINTWISE)
def polygamma(n: int, input: Tensor) -> Tensor:
    """Return the `n`-th derivative of `digamma`."""
    if (n := as_size(n)) < 0:
        raise RuntimeError(f"polygamma: n must be at least 0, got {n}")
    return polygamma_p.on(input, n=n)


@operator(name="polygamma", namespace="Tensor", method=True, inplace=True, tags=POINTWISE)
def _polygamma_method(input: Tensor, n: int) -> Tensor:
    """Return the `n`-th derivative of `digamma`."""
    return polygamma(n, input)


@operator(inplace=True, tags=POINTWISE)
def mvlgamma(input: Tensor, p: int) -> Tensor:
    """Return the logarithm of the multivariate gamma function of dimension `p`."""
    if (p := as_size(p)) < 1:
        raise RuntimeError(f"mvlgamma: p must be at least 1, got {p}")
    if input.dtype is dtypes.bool:
        raise RuntimeError(
            "mvlgamma: the input may not be a bool tensor. Convert it with .float()."
        )
    return mvlgamma_p.on(input, p=p)


@operator(namespace="special", tags=POINTWISE)
def zeta(input: Operand, other: Operand) -> Tensor:
    """Return the Hurwitz zeta function: the sum of `(other + k)**-input` over `k >= 0`."""
    Numbers.EITHER.check("zeta", input, other)
    return zeta_p.on(input, other)
