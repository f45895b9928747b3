"""The error function and the normal distribution."""

from __future__ import annotations

import math

import jax
import jax.numpy as jnp
from jax.scipy import special

from jtransforms.dispatch.elementwise import ORDERED, special_unary, unary, with_slopes

_ROOT_PI, _ROOT_TWO = math.sqrt(math.pi), math.sqrt(2)


def _raw_erfcx(x: jax.Array) -> jax.Array:
    # Where `exp(x * x)` grows too large, Laplace's continued fraction converges fast.
    fraction = x
    for k in range(24, 0, -1):
        fraction = x + (k / 2) / fraction
    return jnp.where(x < 4, jnp.exp(x * x) * jax.lax.erfc(x), 1 / (_ROOT_PI * fraction))


_erfcx = with_slopes(_raw_erfcx, lambda t, result, x: t * (2 * x * result - 2 / _ROOT_PI))


def _ndtr(x: jax.Array) -> jax.Array:
    return jax.lax.erfc(-x / _ROOT_TWO) / 2


def _raw_log_ndtr(x: jax.Array) -> jax.Array:
    tail = jnp.log(_erfcx(-x / _ROOT_TWO) / 2) - x * x / 2
    return jnp.where(x < -1, tail, jnp.log1p(-_ndtr(-x)))


def _log_ndtr_slope(t: jax.Array, result: jax.Array, x: jax.Array) -> jax.Array:
    is_tail = x < -1
    tail = 2 / _erfcx(-jnp.where(is_tail, x, 0) / _ROOT_TWO)
    body = jnp.exp(-jnp.where(is_tail, 0, x * x / 2 + result))
    return t * (jnp.where(is_tail, tail, body) / (_ROOT_TWO * _ROOT_PI))


_ndtri = with_slopes(
    lambda p: jnp.where((p >= 0) & (p <= 1), special.ndtri(p), math.nan),
    lambda t, result, p: t * (_ROOT_TWO * _ROOT_PI * jnp.exp(result * result / 2)),
)

erf = unary("erf", jax.lax.erf, "Return the error function.", accepts=ORDERED)
erfc = unary("erfc", jax.lax.erfc, "Return `1 - erf(input)`.", accepts=ORDERED)
erfinv = unary("erfinv", jax.lax.erf_inv, "Return the inverse of `erf`.", accepts=ORDERED)
erfcx = special_unary("erfcx", _erfcx, "Return `exp(input**2) * erfc(input)`.")
ndtr = special_unary("ndtr", _ndtr, "Return the standard normal distribution function.")
ndtri = special_unary("ndtri", _ndtri, "Return the inverse of `ndtr`.")
log_ndtr = special_unary(
    "log_ndtr", with_slopes(_raw_log_ndtr, _log_ndtr_slope), "Return `log(ndtr(input))`."
)
