"""Rounding, and the parts of floating-point numbers."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from jtransforms.base.dtypes import FLOATING
from jtransforms.base.promotion import Promotion
from jtransforms.dispatch.apply import result_type
from jtransforms.dispatch.elementwise import (
    REAL,
    Numbers,
    Pointwise,
    Unary,
    binary,
    limits_of,
    unary,
    with_slopes,
)
from jtransforms.dispatch.operator import Operand, alias, operator
from jtransforms.dispatch.tags import POINTWISE
from jtransforms.tensors.tensor import Tensor


def _rounding(name: str, function: Callable[..., Any], doc: str) -> Unary:
    return unary(name, function, doc, Promotion.DEFAULT, accepts=REAL, differentiable=False)


floor = _rounding("floor", jnp.floor, "Round each element down.")
ceil = _rounding("ceil", jnp.ceil, "Round each element up.")
trunc = _rounding("trunc", jnp.trunc, "Round each element toward zero.")
fix = alias(trunc, "fix")
frac = unary(
    "frac", lambda x: x - jnp.trunc(x), "Return the fractional parts, with their signs.",
    Promotion.DEFAULT, accepts=(FLOATING,),
)  # fmt: skip
nextafter = binary(
    "nextafter", with_slopes(jnp.nextafter, lambda t, _, x, y: jnp.where(x != y, t, 0), None),
    "Return the next representable value after `input`, toward `other`.",
    accepts=(FLOATING,), widen=False,
)  # fmt: skip


def _round_to(x: jax.Array, scale: jax.Array, *, is_coarse: bool) -> jax.Array:
    if is_coarse:
        return jnp.round(x / scale) * scale
    return jnp.round(x * scale) / scale


round_p = Pointwise("round", jnp.round, accepts=REAL, differentiable=False)
round_to_p = Pointwise("round_decimals", _round_to, accepts=(FLOATING,), differentiable=False)


@operator(inplace=True, tags=POINTWISE)
def round(input: Tensor, *, decimals: int = 0) -> Tensor:
    """Round each element to `decimals` places. Ties go to the even neighbour."""
    if decimals == 0:
        return round_p.on(input)
    scale = float(f"1e{abs(decimals):d}")
    return round_to_p.on(input, scale, dtype=input.dtype, is_coarse=decimals < 0)


def _times_power_of_two(x: jax.Array, exponent: jax.Array) -> jax.Array:
    """Scale in two steps, because the power alone may overflow where the product does not."""
    two, limit = jnp.asarray(2, x.real.dtype), 2 * limits_of(x.dtype).maxexp - 4
    exponent = jnp.clip(exponent.astype(two.dtype), -limit, limit)
    half = jnp.trunc(exponent / 2)
    halfway: jax.Array = jax.lax.optimization_barrier(x * two**half)
    return halfway * two ** (exponent - half)


def _ldexp(x: jax.Array, exponent: jax.Array, *, is_whole: bool) -> jax.Array:
    if is_whole:
        return _times_power_of_two(x, exponent.real)
    return x * jnp.power(jnp.asarray(2, x.dtype), exponent)


ldexp_p = Pointwise("ldexp", _ldexp, Promotion.INT_TO_FLOAT)


@operator(inplace=True, tags=POINTWISE)
def ldexp(input: Operand, other: Operand) -> Tensor:
    """Return `input * 2**other`."""
    Numbers.NEITHER.check("ldexp", input, other)
    return ldexp_p.on(input, other, is_whole=result_type(other).category < FLOATING)


class Frexp(NamedTuple):
    """The result of `frexp`."""

    mantissa: Tensor
    exponent: Tensor


def _exponent(x: jax.Array) -> jax.Array:
    return jnp.frexp(jax.lax.stop_gradient(x))[1].astype(jnp.int32)


_mantissa = with_slopes(
    lambda x: jnp.frexp(x)[0], lambda t, _, x: t / 2 ** _exponent(x).astype(x.dtype)
)
mantissa_p = Pointwise("frexp", _mantissa, accepts=(FLOATING,))
exponent_p = Pointwise("frexp_exponent", _exponent, differentiable=False)


@operator()
def frexp(input: Tensor) -> Frexp:
    """Split each element into `mantissa * 2**exponent`, with `0.5 <= abs(mantissa) < 1`."""
    return Frexp(mantissa_p.on(input), exponent_p.on(input))
