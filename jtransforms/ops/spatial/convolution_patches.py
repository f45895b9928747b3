"""Convolution as patches and matrix products, for the cases where XLA is slow on a CPU.

Arrays have exactly one leading dimension of models here. Large temporaries cost more than the
arithmetic, so models and examples are walked in tiles whose patches stay in the cache.
"""

from __future__ import annotations

import itertools
import math
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jtransforms.base.types import Shape
from jtransforms.ops.spatial.windows import Window, output_size
from jtransforms.xla.compile import precision

#: How many elements the patches of one tile should have.
TILE_ELEMENTS = 2**18
#: A loop takes so many turns at least, so that `xla.tiling` can split it further.
_LEAST_TURNS = 8


def patch_elements(shape: Shape, window: Window) -> int:
    """Return how many elements the patches of one example have."""
    taps = math.prod(slide.kernel for slide in window)
    return shape[-len(window) - 1] * taps * math.prod(output_size(window, shape))


def _patches(x: jax.Array, window: Window, groups: int) -> jax.Array:
    """Turn `(examples, channels, *size)` into `(groups, channels * taps, examples * windows)`."""
    rank, (examples, channels) = len(window), x.shape[:2]
    margins = [(0, 0, 0)] * 2 + [(slide.before, slide.after, 0) for slide in window]
    x = lax.pad(x, np.zeros((), x.dtype), margins).swapaxes(0, 1)
    taps = np.array(
        list(itertools.product(*(range(0, s.reach, s.dilation) for s in window))), np.int32
    )
    spans = [size - slide.reach + 1 for slide, size in zip(window, x.shape[2:], strict=True)]
    numbers = lax.GatherDimensionNumbers((0, *range(2, rank + 3)), (), tuple(range(2, rank + 2)))
    shifted = lax.gather(x, taps, numbers, (channels, examples, *spans), mode="promise_in_bounds")
    strided = lax.slice(
        shifted, [0] * shifted.ndim, shifted.shape, [1, 1, 1, *(s.stride for s in window)]
    )
    return strided.reshape(groups, channels // groups * len(taps), -1)


def tile_size(count: int, cost: int, least: int = 0) -> int:
    """Return how many of `count` items, of `cost` elements each, go into a tile."""
    if jax.device_count() > 1:  # a loop would gather a sharded batch onto one device
        return count
    most = min(count, max(max(TILE_ELEMENTS, least) // cost, 1))
    if most < count and count >= 2 * _LEAST_TURNS:
        most = min(most, count // _LEAST_TURNS)
    even = (size for size in range(most, most // 2, -1) if count % size == 0)
    return next(even, most)


def _scan_tiles(step: Callable[..., Any], start: Any, size: int, *arrays: jax.Array) -> Any:
    """Run `step(carry, *tiles)` along the first dimension. The last tile is filled up with zeros."""
    # Tiles enter flat, or XLA copies whole arrays just to reorder their dimensions of size 1.
    rows = [
        jnp.pad(x, [(0, -len(x) % size)] + [(0, 0)] * (x.ndim - 1)).reshape(
            -1, size * math.prod(x.shape[1:])
        )
        for x in arrays
    ]

    def body(carry: Any, flat: list[jax.Array]) -> Any:
        tiles = [row.reshape(size, *x.shape[1:]) for row, x in zip(flat, arrays, strict=True)]
        return step(carry, *tiles)

    return lax.scan(body, start, rows)


def map_tiles(function: Callable[..., jax.Array], size: int, *arrays: jax.Array) -> jax.Array:
    """Apply a function, which keeps the first dimension, to one tile after another."""
    count = len(arrays[0])
    if size == count:
        return function(*arrays)
    results: jax.Array = _scan_tiles(
        lambda _, *tiles: (None, function(*tiles)), None, size, *arrays
    )[1]
    return results.reshape(-1, *results.shape[2:])[:count]


def over_models(kernel: Callable[..., jax.Array]) -> Callable[..., jax.Array]:
    """Like `jax.vmap`, but one model gets no dimension of size 1, which costs XLA copies."""
    return lambda a, b: kernel(a[0], b[0])[None] if a.shape[0] == 1 else jax.vmap(kernel)(a, b)


def _plan(x: jax.Array, window: Window, weights: int) -> tuple[int, int]:
    """Return the models and the examples in a tile. A tile must repay a pass over the weights."""
    cost, (models, examples) = patch_elements(x.shape, window), x.shape[:2]
    return (
        tile_size(models, cost * examples),
        tile_size(examples, cost, weights),
    )


def convolve(x: jax.Array, w: jax.Array, window: Window, groups: int) -> jax.Array:
    """Convolve each model's examples with its weight."""
    models, examples = _plan(x, window, w.size // len(w))
    filters, size = w.shape[1], output_size(window, x.shape)

    def model(x: jax.Array, w: jax.Array) -> jax.Array:
        def tile(x: jax.Array) -> jax.Array:
            rows = w.reshape(groups, filters // groups, -1)
            y = jnp.matmul(rows, _patches(x, window, groups), precision=precision())
            return y.reshape(filters, len(x), *size).swapaxes(0, 1)

        return map_tiles(tile, examples, x)

    return map_tiles(over_models(model), models, x, w)


def to_weight(x: jax.Array, y: jax.Array, window: Window, groups: int) -> jax.Array:
    """Correlate each model's inputs with its outputs, and sum over its examples."""
    filters = y.shape[2]
    shape = (filters, x.shape[2] // groups, *(slide.kernel for slide in window))
    models, examples = _plan(x, window, math.prod(shape))

    def tile(x: jax.Array, y: jax.Array) -> jax.Array:
        rows = y.swapaxes(0, 1).reshape(groups, filters // groups, -1)
        numbers = ((2,), (2,)), ((0,), (0,))
        return lax.dot_general(rows, _patches(x, window, groups), numbers, precision()).reshape(
            shape
        )

    def model(x: jax.Array, y: jax.Array) -> jax.Array:
        if examples == len(x):
            return tile(x, y)
        add = lambda total, x, y: (total + tile(x, y), None)
        total: jax.Array = _scan_tiles(add, jnp.zeros(shape, x.dtype), examples, x, y)[0]
        return total

    return map_tiles(over_models(model), models, x, y)
