"""Rounding to a grid of integers and back, for training a model that will be quantized."""

from __future__ import annotations

import functools
from typing import Any

import jax
import jax.numpy as jnp

from jtransforms.base import dtypes, shapes
from jtransforms.core import checks
from jtransforms.dispatch.elementwise import Pointwise, with_slopes
from jtransforms.dispatch.operator import Operand, operator
from jtransforms.tensors.access import read
from jtransforms.tensors.tensor import Tensor


def _level(x: jax.Array, scale: jax.Array, zero: jax.Array, is_whole: bool) -> jax.Array:
    scaled = x * (1 / scale.astype(jnp.float32)).astype(x.dtype)
    return jnp.round(scaled) + zero if is_whole else jnp.round(scaled + zero)


def _quantized(x: Any, scale: Any, zero: Any, *, low: int, high: int, is_whole: bool) -> jax.Array:
    level = functools.partial(_level, is_whole=is_whole)

    def rounded(x: jax.Array, scale: jax.Array, zero: jax.Array) -> jax.Array:
        return (jnp.fmin(jnp.fmax(level(x, scale, zero), low), high) - zero) * scale

    def slope(tangent: jax.Array, _: jax.Array, *operands: jax.Array) -> jax.Array:
        return jnp.where((level(*operands) >= low) & (level(*operands) <= high), tangent, 0)

    return with_slopes(rounded, slope, None, None)(x, scale, zero)


fake_quantize_p = Pointwise("fake_quantize", _quantized, accepts=(dtypes.FLOATING,))


def _fake_quantize(
    name: str, input: Tensor, scale: Operand, zero: Operand, low: int, high: int
) -> Tensor:
    if low > high:
        raise RuntimeError(f"{name}: quant_min cannot exceed quant_max, got {low} and {high}")
    message = f"{name}: zero_point {{}} is not between quant_min={low} and quant_max={high}"
    is_whole = not (isinstance(zero, Tensor) and zero.dtype.is_floating_point)
    if not isinstance(zero, Tensor) and not low <= zero.real <= high:
        raise RuntimeError(message.format(zero))
    if isinstance(zero, Tensor) and is_whole:
        checks.check(read(zero), checks.Outside(low, high + 1), RuntimeError, message)
    scale, zero = (x.detach() if isinstance(x, Tensor) else x for x in (scale, zero))
    return fake_quantize_p.on(
        input, scale, zero, dtype=input.dtype, low=low, high=high, is_whole=is_whole
    )


@operator(method=False)
def fake_quantize_per_tensor_affine(
    input: Tensor, scale: Operand, zero_point: Operand, quant_min: int, quant_max: int
) -> Tensor:
    """Round to the nearest `(q - zero_point) * scale`, for an integer `q` in the given range.

    The gradient passes unchanged, except where the input was clamped.
    """
    scale, zero_point = (x.reshape(()) if isinstance(x, Tensor) else x for x in (scale, zero_point))
    name = "fake_quantize_per_tensor_affine"
    return _fake_quantize(name, input, scale, zero_point, quant_min, quant_max)


@operator(method=False)
def fake_quantize_per_channel_affine(
    input: Tensor, scale: Tensor, zero_point: Tensor, axis: int, quant_min: int, quant_max: int
) -> Tensor:
    """Like `fake_quantize_per_tensor_affine`, with a scale and a zero point for each entry of `axis`."""
    name, axis = "fake_quantize_per_channel_affine", shapes.wrap_dim(axis, input.ndim)
    if not scale.shape == zero_point.shape == (input.shape[axis],):
        raise RuntimeError(
            f"{name}: scale and zero_point need the shape ({input.shape[axis]},), got "
            f"{tuple(scale.shape)} and {tuple(zero_point.shape)}"
        )
    along = (slice(None), *[None] * (input.ndim - axis - 1))
    return _fake_quantize(name, input, scale[along], zero_point[along], quant_min, quant_max)
