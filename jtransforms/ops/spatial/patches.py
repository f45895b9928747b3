"""Moving elements between the channels and the spatial dimensions: patches and shuffles."""

from __future__ import annotations

import math

import jax
import jax.numpy as jnp

from jtransforms.base import shapes
from jtransforms.base.types import Dims, Shape
from jtransforms.core import history
from jtransforms.core.primitive import primitive
from jtransforms.core.values import tangent_follows
from jtransforms.dispatch.apply import apply
from jtransforms.dispatch.layers import functional
from jtransforms.ops.spatial import windows
from jtransforms.ops.spatial.windows import Window
from jtransforms.tensors.access import read
from jtransforms.tensors.tensor import Tensor


def _patches(x: jax.Array, window: Window) -> jax.Array:
    """Turn `(..., channels, *size)` into `(..., channels * taps, windows)`."""
    rank = len(window)
    *lead, channels = x.shape[:-rank]
    x = jnp.pad(x, [(0, 0)] * (x.ndim - rank) + [(s.before, s.after) for s in window])
    for done, slide in enumerate(window):
        axis = x.ndim - rank + done
        span = x.shape[axis] - slide.reach + 1
        starts = range(0, slide.reach, slide.dilation)
        taps = [jax.lax.slice_in_dim(x, i, i + span, slide.stride, axis) for i in starts]
        x = jnp.stack(taps, x.ndim - rank)
    return x.reshape(
        *lead, channels * math.prod(s.kernel for s in window), math.prod(x.shape[-rank:])
    )


@tangent_follows
@primitive("patches", linear=True)
def patches_p(x: jax.Array, *, window: Window) -> jax.Array:
    return _patches(x, window)


@tangent_follows
@primitive("sum_patches", linear=True)
def sum_patches_p(x: jax.Array, *, window: Window, size: Shape) -> jax.Array:
    wide = x.astype(jnp.promote_types(x.dtype, "float32"))
    channels = x.shape[-2] // math.prod(slide.kernel for slide in window)
    image = jax.ShapeDtypeStruct((*x.shape[:-2], channels, *size), wide.dtype)
    total: jax.Array = jax.linear_transpose(lambda image: _patches(image, window), image)(wide)[0]
    return total.astype(x.dtype)


def _check_input(name: str, input: Tensor, rank: int) -> None:
    windows.check_filled(name, input, rank)
    if input.dtype.dtype.kind in "iu":
        raise windows.refuse_dtype(name, input)


@functional
def unfold(
    input: Tensor, kernel_size: Dims, dilation: Dims = 1, padding: Dims = 0, stride: Dims = 1
) -> Tensor:
    """Copy each sliding window of an image into a column: `(batch, channels * taps, windows)`."""
    window = windows.read_window("unfold", 2, kernel_size, stride, padding, dilation)
    _check_input("unfold", input, 2)
    windows.check_fits("unfold", window, input.shape)
    counts = (*(slide.kernel for slide in window), *windows.output_size(window, input.shape))
    shapes.check_size("unfold", (*input.shape[:-2], *counts), input.dtype)
    return apply(patches_p, input, window=window)


@functional
def fold(
    input: Tensor,
    output_size: Dims,
    kernel_size: Dims,
    dilation: Dims = 1,
    padding: Dims = 0,
    stride: Dims = 1,
) -> Tensor:
    """Add columns like those of `unfold` back into an image of `output_size`."""
    window = windows.read_window("fold", 2, kernel_size, stride, padding, dilation)
    size = windows.per_dim("fold", "output_size", output_size, 2, 0)
    _check_input("fold", input, 1)
    windows.check_fits("fold", window, size)
    taps, count = math.prod(s.kernel for s in window), math.prod(windows.output_size(window, size))
    if input.shape[-2] % taps or input.shape[-1] != count:
        raise RuntimeError(
            f"fold: an output of size {size} has {count} windows of {taps} elements, so the input's "
            f"shape must end in (a multiple of {taps}, {count}), got {tuple(input.shape)}"
        )
    shapes.check_size("fold", (*input.shape[:-2], input.shape[-2] // taps, *size), input.dtype)
    return apply(sum_patches_p, input, window=window, size=size)


def _rearranged(input: Tensor, rank: int, split: Shape, order: Shape, merged: Shape) -> Tensor:
    """Split the last `rank` dimensions, reorder the parts and merge them, into a new tensor."""
    lead = input.shape[:-rank]
    dims = (*range(len(lead)), *(len(lead) + dim for dim in order))
    result = input.reshape(*lead, *split).permute(dims).reshape(*lead, *merged)
    return windows.formatted(history.copy_of(read(result)), windows.is_channels_last(input))


def _factor(name: str, input: Tensor, what: str, factor: int) -> int:
    if input.ndim < 3:
        raise RuntimeError(
            f"{name}: expected at least 3 dimensions, got shape {tuple(input.shape)}"
        )
    if factor < 1:
        raise RuntimeError(f"{name}: {what} must be at least 1, got {factor}")
    return shapes.as_size(factor)


def _divided(name: str, input: Tensor, dim: int, parts: int) -> int:
    if input.shape[dim] % parts:
        raise RuntimeError(
            f"{name}: dimension {dim} of shape {tuple(input.shape)} must be divisible by {parts}"
        )
    return input.shape[dim] // parts


@functional
def pixel_shuffle(input: Tensor, upscale_factor: int) -> Tensor:
    """Rearrange `(..., C * r * r, H, W)` into `(..., C, H * r, W * r)`."""
    r = _factor("pixel_shuffle", input, "upscale_factor", upscale_factor)
    c, (h, w) = _divided("pixel_shuffle", input, -3, r * r), input.shape[-2:]
    return _rearranged(input, 3, (c, r, r, h, w), (0, 3, 1, 4, 2), (c, h * r, w * r))


@functional
def pixel_unshuffle(input: Tensor, downscale_factor: int) -> Tensor:
    """Rearrange `(..., C, H * r, W * r)` into `(..., C * r * r, H, W)`."""
    r = _factor("pixel_unshuffle", input, "downscale_factor", downscale_factor)
    c, (h, w) = input.shape[-3], (_divided("pixel_unshuffle", input, dim, r) for dim in (-2, -1))
    return _rearranged(input, 3, (c, h, r, w, r), (0, 2, 4, 1, 3), (c * r * r, h, w))


@functional
def channel_shuffle(input: Tensor, groups: int) -> Tensor:
    """Divide the channels into groups, and interleave the groups."""
    groups = _factor("channel_shuffle", input, "groups", groups)
    split = groups, _divided("channel_shuffle", input, 1, groups), math.prod(input.shape[2:])
    return _rearranged(input, input.ndim - 1, split, (1, 0, 2), input.shape[1:])
