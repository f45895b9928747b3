"""Convolution as one step for each tap of the window, with the channels last, for a CPU.

This suits a group for each channel, where XLA's own kernel is very slow, windows of one tap, and the weight
gradients of many small models. Arrays have exactly one leading dimension of models here.
"""

from __future__ import annotations

import functools
import math
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jtransforms.base.types import Shape
from jtransforms.ops.spatial.convolution_patches import TILE_ELEMENTS, map_tiles
from jtransforms.ops.spatial.windows import WHOLE, Window, is_padded, taps_of
from jtransforms.xla.compile import precision

#: Each tap is compiled apart.
_MOST_TAPS = 49


def _can_loop(window: Window) -> bool:
    is_alone = jax.device_count() == 1  # a loop would gather a sharded batch onto one device
    return is_alone and math.prod(slide.kernel for slide in window) <= _MOST_TAPS


def is_depthwise(channels: int, filters: int, window: Window, groups: int) -> bool:
    """Return whether each channel has one small filter of its own, and there are enough to fill a vector."""
    return channels == filters == groups >= 8 and _can_loop(window)


def has_long_sums(x: Shape, y: Shape, window: Window) -> bool:
    """Return whether many models each fit the cache, and sum over far more windows than they have filters."""
    models, examples, filters, *size = y
    is_long = examples * math.prod(size) >= 4 * filters and x[2] >= 16
    is_small = models > 1 and math.prod(x[1:]) <= TILE_ELEMENTS
    # Without padding, the forward step may take patches, whose channels come first.
    return is_long and is_small and is_padded(window) and _can_loop(window)


def _taps(x: jax.Array, window: Window, spread: Shape | None = None) -> list[jax.Array]:
    """Return what each tap sees of an array whose channels are last."""
    return taps_of(x, np.zeros((), x.dtype), (*window, WHOLE), (*(spread or ()), 1))


def depthwise(x: jax.Array, w: jax.Array, window: Window, spread: Shape | None) -> jax.Array:
    """Convolve each channel with its own filter. `spread` moves the input's elements apart first."""
    factors = w.reshape(*w.shape[:2], -1).mT

    # A loop keeps each example in the cache, and keeps XLA from computing the result again for each use.
    def one(pair: Any) -> jax.Array:
        model, example = pair
        terms = map(jnp.multiply, _taps(example, window, spread), factors[model])
        return functools.reduce(jnp.add, terms)

    examples = jnp.moveaxis(x, 2, -1).reshape(-1, *x.shape[3:], x.shape[2])
    y = lax.map(one, (jnp.arange(len(examples)) // x.shape[1], examples))
    return jnp.moveaxis(y.reshape(*x.shape[:2], *y.shape[1:]), -1, 2)


def depthwise_to_weight(x: jax.Array, y: jax.Array, window: Window) -> jax.Array:
    """Correlate each channel of each model's inputs with that of its outputs."""

    def add(totals: list[jax.Array], pair: Any) -> tuple[list[jax.Array], None]:
        return [
            t + tap * pair[1] for t, tap in zip(totals, _taps(pair[0], window), strict=True)
        ], None

    def model(pair: Any) -> jax.Array:
        # One example at a time, so that the products stay in the cache.
        totals = [jnp.zeros_like(pair[1][0])] * math.prod(slide.kernel for slide in window)
        totals = lax.scan(add, totals, pair)[0]
        sums = jnp.concatenate(totals, -1).sum(tuple(range(len(window))))
        return sums.reshape(len(totals), -1).T

    x, y = jnp.moveaxis(x, 2, -1), jnp.moveaxis(y, 2, -1)
    w: jax.Array = model((x[0], y[0]))[None] if len(x) == 1 else lax.map(model, (x, y))
    return w.reshape(*w.shape[:2], 1, *(slide.kernel for slide in window))


def dense_to_weight(x: jax.Array, y: jax.Array, window: Window) -> jax.Array:
    """Correlate each model's inputs with its outputs, as one product for each tap."""

    def model(x: jax.Array, y: jax.Array) -> jax.Array:
        # The barrier makes the products share one transposed copy.
        rows = lax.optimization_barrier(y.reshape(-1, y.shape[-1]).T)
        seen = (tap.reshape(-1, x.shape[-1]) for tap in _taps(x, window))
        return jnp.stack([jnp.matmul(rows, tap, precision=precision()) for tap in seen])[None]

    w = jnp.moveaxis(map_tiles(model, 1, jnp.moveaxis(x, 2, -1), jnp.moveaxis(y, 2, -1)), 1, -1)
    return w.reshape(*w.shape[:3], *(slide.kernel for slide in window))


def single_to_weight(x: jax.Array, y: jax.Array, window: Window) -> jax.Array:
    """Correlate each model's inputs with its outputs, for a window of one tap."""
    (x,) = _taps(jnp.moveaxis(x, 2, -1), window)
    x, y = (each.reshape(len(each), -1, each.shape[-1]) for each in (x, jnp.moveaxis(y, 2, -1)))
    # XLA transposes the first operand.
    pair = (y, x) if y.shape[-1] <= x.shape[-1] else (x, y)
    w = lax.optimization_barrier(lax.dot_general(*pair, (((1,), (1,)), ((0,), (0,))), precision()))
    return jnp.expand_dims(w if pair[0] is y else w.mT, range(3, 3 + len(window)))
