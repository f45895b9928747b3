"""Circular and hyperbolic functions."""

from __future__ import annotations

import math

import jax
import jax.numpy as jnp

from jtransforms.base.promotion import Promotion
from jtransforms.dispatch.elementwise import ORDERED, binary, special_unary, unary, with_slopes
from jtransforms.dispatch.operator import alias


def _sine_ratio(angle: jax.Array) -> jax.Array:
    # Near 0 the derivatives of the quotient cancel badly, and those of the series do not.
    is_small = jnp.abs(angle) < 0.5
    square, far = jnp.square(jnp.where(is_small, angle, 0)), jnp.where(is_small, 1, angle)
    series = jnp.ones_like(angle)
    for n in range(14, 0, -2):
        series = 1 - series * square / (n * (n + 1))
    return jnp.where(is_small, series, jnp.sin(far) / far)


def _over_squared_radius(top: jax.Array, y: jax.Array, x: jax.Array) -> jax.Array:
    squared = x * x + y * y
    return jnp.where(squared == 0, 0, top / jnp.where(squared == 0, 1, squared))


_atan2 = with_slopes(
    jnp.arctan2,
    lambda t, _, y, x: t * _over_squared_radius(x, y, x),
    lambda t, _, y, x: t * _over_squared_radius(-y, y, x),
)


def _acosh_slope(t: jax.Array, result: jax.Array, x: jax.Array) -> jax.Array:
    if jnp.iscomplexobj(x):  # one root of the product would take the wrong branch
        return t / (jnp.sqrt(x + 1) * jnp.sqrt(x - 1))
    return t * jax.lax.rsqrt(x * x - 1)


sin = unary("sin", jnp.sin, "Return the sines.")
cos = unary("cos", jnp.cos, "Return the cosines.")
tan = unary("tan", jnp.tan, "Return the tangents.")
asin = unary("asin", jnp.arcsin, "Return the inverse sines.")
acos = unary("acos", jnp.arccos, "Return the inverse cosines.")
atan = unary("atan", jnp.arctan, "Return the inverse tangents.")
sinh = unary("sinh", jnp.sinh, "Return the hyperbolic sines.")
cosh = unary("cosh", jnp.cosh, "Return the hyperbolic cosines.")
tanh = unary("tanh", jnp.tanh, "Return the hyperbolic tangents.")
asinh = unary("asinh", jnp.arcsinh, "Return the inverse hyperbolic sines.")
acosh = unary(
    "acosh", with_slopes(jnp.arccosh, _acosh_slope), "Return the inverse hyperbolic cosines."
)
atanh = unary("atanh", jnp.arctanh, "Return the inverse hyperbolic tangents.")
sinc = unary(
    "sinc",
    lambda x: _sine_ratio(math.pi * x),
    "Return `sin(pi * input) / (pi * input)`, and 1 at 0.",
)
spherical_bessel_j0 = special_unary(
    "spherical_bessel_j0",
    lambda x: jnp.where(jnp.isinf(x), 0, _sine_ratio(x)),
    "Return `sin(input) / input`, and 1 at 0.",
)
deg2rad = unary("deg2rad", jnp.deg2rad, "Convert degrees to radians.", accepts=ORDERED, linear=True)
rad2deg = unary("rad2deg", jnp.rad2deg, "Convert radians to degrees.", accepts=ORDERED, linear=True)
atan2 = binary(
    "atan2", _atan2, "Return the angle of each point `(other, input)`.", Promotion.INT_TO_FLOAT,
    accepts=ORDERED,
)  # fmt: skip

arcsin = alias(asin, "arcsin")
arccos = alias(acos, "arccos")
arctan = alias(atan, "arctan")
arcsinh = alias(asinh, "arcsinh")
arccosh = alias(acosh, "arccosh")
arctanh = alias(atanh, "arctanh")
arctan2 = alias(atan2, "arctan2")
