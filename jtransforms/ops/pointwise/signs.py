"""Magnitudes, signs and phases."""

from __future__ import annotations

import math
from typing import Any

import jax
import jax.numpy as jnp

from jtransforms.base import dtypes
from jtransforms.base.promotion import Promotion
from jtransforms.dispatch.elementwise import (
    NUMERIC,
    ORDERED,
    Numbers,
    Pointwise,
    binary,
    unary,
    with_slopes,
)
from jtransforms.dispatch.operator import Operand, alias, operator
from jtransforms.dispatch.tags import POINTWISE
from jtransforms.tensors.tensor import Tensor

_KEEP, _FLOAT = Promotion.DEFAULT, Promotion.INT_TO_FLOAT


def _sign(x: jax.Array) -> jax.Array:
    """Give 0 for NaN and for -0.0, where `jnp.sign` gives them back."""
    return x if x.dtype == bool else (x > 0).astype(x.dtype) - (x < 0).astype(x.dtype)


def _sgn(x: jax.Array) -> jax.Array:
    if not jnp.iscomplexobj(x):
        return _sign(x)
    safe = jnp.where(x == 0, 1, x)
    size = magnitude(safe)
    return jnp.where(x == 0, 0, jax.lax.complex(safe.real / size, safe.imag / size))


#: `abs` for kernels, with slope 0 at 0.
magnitude = with_slopes(jnp.abs, lambda t, _, x: jnp.real(t * jnp.conj(_sgn(x))))

_phase = with_slopes(
    jnp.angle, lambda t, _, z: jnp.where(z == 0, 0, jnp.imag(t / jnp.where(z == 0, 1, z)))
)


def _angle(x: jax.Array) -> jax.Array:
    if jnp.iscomplexobj(x):
        return _phase(x)
    return jnp.where(jnp.isnan(x), math.nan, (x < 0).astype(x.dtype) * math.pi)


_copysign = with_slopes(jnp.copysign, lambda t, result, x, y: t * _sign(x) * _sign(result), None)
_hypot = with_slopes(
    jnp.hypot, lambda t, result, x, y: t * (x / result), lambda t, result, x, y: t * (y / result)
)

abs = unary("abs", magnitude, "Return the absolute values.", _KEEP, dunder="abs", accepts=NUMERIC)
absolute = alias(abs, "absolute")
sign = unary(
    "sign", _sign, "Return -1, 0 or 1 for each element. For complex numbers, use `sgn`.", _KEEP,
    accepts=ORDERED, differentiable=False,
)  # fmt: skip
sgn = unary("sgn", _sgn, "Return `input / abs(input)`, and 0 at 0.", _KEEP)
signbit = unary(
    "signbit", lambda x: jnp.signbit(x) if jnp.issubdtype(x.dtype, jnp.floating) else x < 0,
    "Return whether each sign bit is set.", _KEEP, inplace=False, accepts=ORDERED, widen=False,
)  # fmt: skip
angle = unary("angle", _angle, "Return the phase of each element, in radians.", inplace=False)
copysign = binary(
    "copysign",
    _copysign,
    "Return `input` with the signs of `other`.",
    _FLOAT,
    numbers=Numbers.SECOND,
    accepts=ORDERED,
)
hypot = binary("hypot", _hypot, "Return `sqrt(input**2 + other**2)`.", accepts=(dtypes.FLOATING,))

conj_physical_p = Pointwise("conj_physical", jnp.conj, linear=True)
complex_p = Pointwise(
    "complex", lambda x, y: jax.lax.complex(*jnp.broadcast_arrays(x, y)), linear=True
)
polar_p = Pointwise("polar", lambda r, t: jax.lax.complex(r * jnp.cos(t), r * jnp.sin(t)))


@operator(inplace=True, tags=POINTWISE)
def conj_physical(input: Tensor) -> Tensor:
    """Return the conjugates in a new tensor. A real tensor is returned as it is."""
    return conj_physical_p.on(input) if input.dtype.is_complex else input


def _from_parts(op: Pointwise, first: Any, second: Any) -> Tensor:
    Numbers.NEITHER.check(op.name, first, second)
    if first.dtype is not second.dtype or first.dtype not in (dtypes.float32, dtypes.float64):
        raise RuntimeError(
            f"{op.name}: expected two float32 or two float64 tensors, got {first.dtype} and "
            f"{second.dtype}. Convert them with .to()."
        )
    return op.on(first, second)


@operator(method=False, tags=POINTWISE)
def complex(real: Operand, imag: Operand) -> Tensor:
    """Make complex numbers from their real and imaginary parts."""
    return _from_parts(complex_p, real, imag)


@operator(method=False, tags=POINTWISE)
def polar(abs: Operand, angle: Operand) -> Tensor:
    """Make complex numbers from their magnitudes and phases."""
    return _from_parts(polar_p, abs, angle)
