"""Sampling images and volumes at the points of a grid."""

from __future__ import annotations

import functools
import math
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jtransforms.base import shapes
from jtransforms.base.types import Dims, Shape
from jtransforms.core.errors import warn
from jtransforms.core.primitive import primitive
from jtransforms.core.values import widened
from jtransforms.dispatch.apply import apply
from jtransforms.dispatch.layers import functional
from jtransforms.ops.spatial import windows
from jtransforms.ops.spatial.pooling_kernels import flattened
from jtransforms.ops.spatial.resampling import cubic
from jtransforms.tensors.tensor import Tensor
from jtransforms.xla.compile import precision


def _confined(place: jax.Array, size: int, padding: str, align_corners: bool) -> jax.Array:
    """Bring a coordinate inside the image, as the padding mode says. On the border its slope is 0."""
    if padding == "zeros":
        return place
    if padding == "reflection":
        low, span = (0.0, size - 1) if align_corners else (-0.5, size)
        distance = jnp.where(place < low, low - place, place - low)
        flips, rest = jnp.divmod(distance, max(span, 1))
        place = low + jnp.where(flips % 2 == 0, rest, span - rest)
    return jnp.where(place > 0, jnp.where(place < size - 1, place, size - 1), 0)


def _taps(
    point: jax.Array, size: int, mode: str, padding: str, align_corners: bool
) -> tuple[jax.Array, jax.Array]:
    """Return, along a new last dimension, the positions to read for a coordinate and their weights."""
    place = (point + 1) * ((size - 1) / 2) if align_corners else (point + 1) * (size / 2) - 0.5
    place = place[..., None]
    if mode != "bicubic":
        place = _confined(place, size, padding, align_corners)
    if mode == "nearest":
        return jnp.round(place), jnp.ones_like(place)
    below = jnp.floor(place)
    t = place - below
    if mode == "bilinear":
        return below + np.arange(2, dtype=t.dtype), jnp.concatenate([1 - t, t], -1)
    weights = cubic(jnp.concatenate([1 + t, t, 1 - t, 2 - t], -1), -0.75, jnp.where)
    return _confined(below + np.arange(-1, 3, dtype=t.dtype), size, padding, align_corners), weights


@primitive("grid_sample")
def grid_sample_p(x: jax.Array, grid: jax.Array, **options: Any) -> jax.Array:
    """Sample `(batch, channels, *size)` at `(batch, *points, rank)`, with any number of points."""
    (batch, channels, *size), points = x.shape, grid.shape[1:-1]
    flat = widened(grid).reshape(batch, math.prod(points), len(size))
    index: Any = 0
    weight: Any = 1
    is_inside: Any = True
    for dim, length in enumerate(size):  # each dimension's taps get an axis of their own
        places, weights = _taps(flat[..., -1 - dim], length, **options)
        shape = (*flat.shape[:2], *[1] * dim, places.shape[-1], *[1] * (len(size) - dim - 1))
        places = places.reshape(shape)
        is_inside = is_inside & (places >= 0) & (places < length)
        index = index * length + places.astype(np.int32)
        weight = weight * weights.reshape(shape)
    index = jnp.where(is_inside, index, math.prod(size))
    read = jax.vmap(functools.partial(jnp.take, axis=1, mode="fill", fill_value=0))
    samples = read(flattened(widened(x), len(size)), index) * weight[:, None]
    return flattened(samples, len(size)).sum(-1).reshape(batch, channels, *points).astype(x.dtype)


@primitive("affine_grid", linear=True)
def affine_grid_p(theta: jax.Array, *, size: Shape, align_corners: bool) -> jax.Array:
    def line(n: int) -> jax.Array:
        limit = (1.0 if align_corners else (n - 1) / n) if n > 1 else 0.0
        return jnp.asarray(np.linspace(-limit, limit, n), theta.dtype)

    coordinates = jnp.meshgrid(*map(line, size), indexing="ij")[::-1]
    base = jnp.stack([*coordinates, jnp.ones(size, theta.dtype)], -1).reshape(-1, len(size) + 1)
    points = jnp.einsum("pk,...dk->...pd", base, theta, precision=precision())
    return points.reshape(*theta.shape[:-2], *size, len(size))


def _alignment(name: str, align_corners: bool | None) -> bool:
    if align_corners is None:
        warn(f"{name}: align_corners is not given, so False is used")
    return bool(align_corners)


@functional
def grid_sample(
    input: Tensor,
    grid: Tensor,
    mode: str = "bilinear",
    padding_mode: str = "zeros",
    align_corners: bool | None = None,
) -> Tensor:
    """Read images or volumes at `(x, y)` or `(x, y, z)` points, which span them from -1 to 1."""
    for what, given, known in (
        ("mode", mode, ("bilinear", "nearest", "bicubic")),
        ("padding_mode", padding_mode, ("zeros", "border", "reflection")),
    ):
        if given not in known:
            raise ValueError(f"grid_sample: {what} must be one of {known}, got {given!r}")
    rank = input.ndim - 2
    if (
        rank not in (2, 3)
        or grid.ndim != input.ndim
        or (grid.shape[0], grid.shape[-1]) != (input.shape[0], rank)
    ):
        raise RuntimeError(
            "grid_sample: expected an input (N, C, H, W) with a grid (N, h, w, 2), or (N, C, D, H, W) "
            f"with (N, d, h, w, 3), got {tuple(input.shape)} and {tuple(grid.shape)}"
        )
    if 0 in input.shape[2:]:
        raise RuntimeError(f"grid_sample: cannot sample the empty images of {tuple(input.shape)}")
    if mode == "bicubic" and rank == 3:
        raise RuntimeError("grid_sample: mode 'bicubic' needs a 4D input. Use 'bilinear'.")
    if not input.dtype.is_floating_point:
        raise windows.refuse_dtype("grid_sample", input)
    if grid.dtype != input.dtype:
        raise RuntimeError(f"grid_sample: expected one dtype, got {input.dtype} and {grid.dtype}")
    aligned = _alignment("grid_sample", align_corners)
    return apply(grid_sample_p, input, grid, mode=mode, padding=padding_mode, align_corners=aligned)


@functional
def affine_grid(theta: Tensor, size: Dims, align_corners: bool | None = None) -> Tensor:
    """Make the grid with which `grid_sample` applies affine maps and gives a result of `size`."""
    size = shapes.as_ints(size)
    rank = len(size) - 2
    if not theta.dtype.is_floating_point:
        raise ValueError(f"affine_grid: theta must have a floating-point type, got {theta.dtype}")
    if rank not in (2, 3):
        raise NotImplementedError(f"affine_grid: size must have 4 or 5 entries, got {size}")
    if theta.shape[1:] != (rank, rank + 1) or any(n < 1 for n in size):
        raise ValueError(
            f"affine_grid: expected a positive size and theta of shape (N, {rank}, {rank + 1}), "
            f"got {size} and {tuple(theta.shape)}"
        )
    if theta.shape[0] != size[0]:
        raise RuntimeError(
            f"affine_grid: theta of shape {tuple(theta.shape)} and size {size} differ in batch size"
        )
    shapes.check_size("affine_grid", (size[0], *size[2:], rank), theta.dtype)
    aligned = _alignment("affine_grid", align_corners)
    return apply(affine_grid_p, theta, size=size[2:], align_corners=aligned)
