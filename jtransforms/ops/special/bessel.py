"""Modified Bessel functions of the first kind."""

from __future__ import annotations

from collections.abc import Callable

import jax
import jax.numpy as jnp

from jtransforms.dispatch.elementwise import ORDERED, limits_of, special_unary, unary, with_slopes


def _i1_slope(t: jax.Array, result: jax.Array, x: jax.Array) -> jax.Array:
    is_tiny = jnp.abs(x) <= limits_of(x.dtype).eps
    quotient = _i0(x) - result / jnp.where(is_tiny, 1, x)
    return t * jnp.where(is_tiny, 1 / 2 + 3 / 16 * x * x, quotient)


_i1 = with_slopes(lambda x: jnp.exp(jnp.abs(x)) * jax.lax.bessel_i1e(x), _i1_slope)
_i0: Callable[..., jax.Array] = with_slopes(jnp.i0, lambda t, _, x: t * _i1(x))

i0 = unary("i0", _i0, "Return the modified Bessel function of order 0.", accepts=ORDERED)
i1 = special_unary("i1", _i1, "Return the modified Bessel function of order 1.")
i0e = special_unary("i0e", jax.lax.bessel_i0e, "Return `exp(-abs(input)) * i0(input)`.")
i1e = special_unary("i1e", jax.lax.bessel_i1e, "Return `exp(-abs(input)) * i1(input)`.")
