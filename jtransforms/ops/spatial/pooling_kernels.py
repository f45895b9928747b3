"""The primitives of pooling. They act on the last dimensions and accept any leading ones."""

from __future__ import annotations

import functools
import math
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jtransforms.base.types import Shape
from jtransforms.core.primitive import primitive
from jtransforms.core.values import tangent_follows, widened
from jtransforms.ops.indexing.kernels import extreme
from jtransforms.ops.spatial.windows import Window, taps_of

#: The position of padding, which loses every tie.
_NOWHERE = np.int32(np.iinfo(np.int32).max)
#: Windows of up to this many elements are worth unrolling.
FEW_TAPS = 9


def flattened(x: jax.Array, rank: int) -> jax.Array:
    """Merge the last `rank` dimensions."""
    return x.reshape(*x.shape[:-rank], math.prod(x.shape[-rank:]))


def _reduce_windows(operands: Any, initial: Any, combine: Any, window: Window, ndim: int) -> Any:
    ones = [1] * (ndim - len(window))
    return lax.reduce_window(
        operands,
        initial,
        combine,
        window_dimensions=ones + [slide.kernel for slide in window],
        window_strides=ones + [slide.stride for slide in window],
        padding=[(0, 0)] * len(ones) + [(slide.before, slide.after) for slide in window],
        window_dilation=ones + [slide.dilation for slide in window],
    )


def _lowest(x: jax.Array) -> Any:
    return np.array(extreme(x.dtype, highest=False), x.dtype)


def _winner(left: Any, right: Any) -> tuple[jax.Array, jax.Array]:
    """Choose between two (value, position) pairs as PyTorch does: the first maximum, or last NaN."""
    (a, i), (b, j) = left, right
    wins = (a > b) | ((a == b) & (i < j)) | ((a != a) & ((b == b) | (i > j)))
    return lax.select(wins, a, b), lax.select(wins, i, j)


def _adaptive_taps(old: int, new: int) -> tuple[np.ndarray[Any, Any], np.ndarray[Any, Any]]:
    """Return a row of positions for each window, filled up with `old`, and the windows' lengths."""
    steps = np.arange(new + 1) * old
    starts, ends = steps[:-1] // max(new, 1), -(-steps[1:] // max(new, 1))
    taps = starts[:, None] + np.arange((ends - starts).max(initial=1))
    return np.where(taps < ends[:, None], taps, old), ends - starts


def _argmax(x: jax.Array, window: Window, size: Shape) -> jax.Array:
    rank = len(window or size)
    plane = x.shape[-rank:]
    positions = jnp.arange(math.prod(plane), dtype=np.int32).reshape(plane)
    pair = x, jnp.broadcast_to(positions, x.shape)
    initial = _lowest(x), _NOWHERE
    if window and math.prod(slide.kernel for slide in window) <= FEW_TAPS:
        # Unrolled, the comparisons are vectorised, which they are not in `reduce_window`.
        taps = taps_of(x, initial[0], window)
        places = [
            jnp.broadcast_to(each, taps[0].shape) for each in taps_of(positions, _NOWHERE, window)
        ]
        return functools.reduce(_winner, zip(taps, places, strict=True))[1]
    if window:
        found: jax.Array = _reduce_windows(pair, initial, _winner, window, x.ndim)[1]
        return found
    for axis, new in enumerate(size, x.ndim - rank):
        rows, lengths = _adaptive_taps(x.shape[axis], new)
        rows = np.minimum(rows, rows[:, :1] + lengths[:, None] - 1)  # a repeat changes no maximum
        gathered = tuple(jnp.take(each, rows, axis, mode="clip") for each in pair)
        pair = lax.reduce(gathered, initial, _winner, (axis + 1,))
    return pair[1]


def _pick(x: jax.Array, positions: jax.Array, rank: int) -> jax.Array:
    flat = flattened(x, rank), flattened(positions, rank)
    return jnp.take_along_axis(*flat, -1, mode="fill", fill_value=0).reshape(positions.shape)


def _pick_from_tiles(x: jax.Array, positions: jax.Array, window: Window) -> jax.Array:
    """Like `_pick`, for windows that lie side by side. Its transpose is a mask, not a scatter."""
    rank = len(window)
    lead, counts = x.shape[:-rank], positions.shape[-rank:]
    covered = tuple(slice(n * s.kernel) for n, s in zip(counts, window, strict=True))
    split = [size for n, s in zip(counts, window, strict=True) for size in (n, s.kernel)]
    places = jnp.arange(math.prod(x.shape[-rank:]), dtype=np.int32).reshape(x.shape[-rank:])
    taps = tuple(range(len(lead) + 1, len(lead) + 2 * rank, 2))
    is_chosen = places[covered].reshape(split) == jnp.expand_dims(positions, taps)
    return jnp.where(is_chosen, x[(..., *covered)].reshape(*lead, *split), 0).sum(taps)


@functools.partial(jax.custom_jvp, nondiff_argnums=(1,))
def _max_windows(x: jax.Array, window: Window) -> jax.Array:
    result: jax.Array = _reduce_windows(x, _lowest(x), lax.max, window, x.ndim)
    return result


@_max_windows.defjvp
def _max_windows_jvp(window: Window, primals: Any, tangents: Any) -> tuple[jax.Array, jax.Array]:
    (x,), (tangent,) = primals, tangents
    positions = _argmax(lax.stop_gradient(x), window, ())
    if all(slide == (slide.kernel, slide.kernel, 1, 0, 0) for slide in window):
        return _max_windows(x, window), _pick_from_tiles(tangent, positions, window)
    return _max_windows(x, window), _pick(tangent, positions, len(window))


@primitive("max_pool")
def max_pool_p(x: jax.Array, *, window: Window = (), size: Shape = ()) -> jax.Array:
    """Take maxima over a sliding `window`, or over the adaptive windows that give `size`."""
    if window:
        return _max_windows(x, window)
    return _pick(x, _argmax(lax.stop_gradient(x), (), size), len(size))


@primitive("argmax_pool", differentiable=False)
def argmax_pool_p(x: jax.Array, *, dtype: Any, window: Window = (), size: Shape = ()) -> jax.Array:
    """Find where `max_pool_p`'s results lie in the flattened spatial dimensions."""
    return _argmax(lax.stop_gradient(x), window, size).astype(dtype)


def _window_sizes(window: Window, shape: Shape, counts_padding: bool) -> Any:
    """Count the elements of each window. The room that `ceil_mode` adds never counts."""
    total: Any = 1
    for slide, size in zip(window, shape[-len(window) :], strict=True):
        margin = slide.before if counts_padding else 0
        if margin == slide.before == slide.after:
            lengths = np.full(1, slide.kernel)
        else:
            starts = np.arange(slide.places(size)) * slide.stride - slide.before
            lengths = np.minimum(starts + slide.kernel, size + margin) - np.maximum(starts, -margin)
        total = np.multiply.outer(total, lengths)
    return total


@tangent_follows
@primitive("avg_pool", linear=True)
def avg_pool_p(x: jax.Array, divisor: Any, *, window: Window, counts_padding: bool) -> jax.Array:
    wide = widened(x)
    sums = _reduce_windows(wide, np.zeros((), wide.dtype), lax.add, window, x.ndim)
    if divisor is None:
        divisor = _window_sizes(window, x.shape, counts_padding)
    return lax.div(sums, jnp.broadcast_to(divisor, sums.shape).astype(wide.dtype)).astype(x.dtype)


@tangent_follows
@primitive("adaptive_avg_pool", linear=True)
def adaptive_avg_pool_p(x: jax.Array, *, size: Shape) -> jax.Array:
    result = widened(x)
    for axis, new in enumerate(size, x.ndim - len(size)):
        taps, lengths = _adaptive_taps(x.shape[axis], new)
        sums = jnp.take(result, taps, axis, mode="fill", fill_value=0).sum(axis + 1)
        result = sums / lengths.reshape(new, *[1] * (x.ndim - axis - 1)).astype(sums.dtype)
    return result.astype(x.dtype)


def _spread(x: jax.Array, positions: jax.Array, size: Shape, how: str) -> jax.Array:
    def row(values: jax.Array, places: jax.Array) -> Any:
        return getattr(jnp.zeros(math.prod(size), x.dtype).at[places], how)(values)

    rank = len(size)
    for _ in x.shape[:-rank]:
        row = jax.vmap(row)
    rows: jax.Array = row(flattened(x, rank), flattened(positions, rank))
    return rows.reshape(*x.shape[:-rank], *size)


@tangent_follows
@primitive("max_unpool", linear=True)
def unpool_p(x: jax.Array, positions: jax.Array, *, size: Shape) -> jax.Array:
    # Where windows share a maximum, PyTorch gives every copy of it the whole gradient.
    unpool = jax.custom_jvp(lambda x, positions: _spread(x, positions, size, "set"))
    unpool.defjvps(lambda tangent, _, x, positions: _spread(tangent, positions, size, "add"), None)
    result: jax.Array = unpool(x, positions)
    return result
