"""`interpolate`: each result is a weighted sum of a few inputs, one dimension at a time."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any, NamedTuple, TypeAlias

import jax
import jax.numpy as jnp
import numpy as np

from jtransforms.base import dtypes, shapes
from jtransforms.base.types import Dims, Shape
from jtransforms.core.primitive import primitive
from jtransforms.core.values import tangent_follows, widened
from jtransforms.dispatch.layers import functional
from jtransforms.ops.spatial import windows
from jtransforms.ops.spatial.adaptive_pooling import adaptive_average
from jtransforms.tensors.tensor import Tensor

Table: TypeAlias = np.ndarray[Any, Any]

#: The numbers of spatial dimensions that each mode takes.
_RANKS = {
    "nearest": (1, 2, 3),
    "nearest-exact": (1, 2, 3),
    "area": (1, 2, 3),
    "linear": (1,),
    "bilinear": (2,),
    "trilinear": (3,),
    "bicubic": (2,),
    "lanczos": (2,),
}


class _Axis(NamedTuple):
    old: int
    new: int
    #: The distance between results, in input elements, at the precision that PyTorch uses.
    step: Any

    def centers(self) -> Table:
        centers: Table = (np.arange(self.new, dtype=self.step.dtype) + 0.5) * self.step
        return centers


def cubic(distance: Any, a: float, where: Any) -> Any:
    """Evaluate the cubic convolution kernel with parameter `a`, for distances from 0 to 2."""
    near = ((a + 2) * distance - (a + 3)) * distance * distance + 1
    return where(distance < 1, near, a * (((distance - 5) * distance + 8) * distance - 4))


def _nearest(axis: _Axis, is_exact: bool, is_direct: bool) -> Table:
    """Return each result's source. PyTorch has two kernels for this, which round differently."""
    steps = np.arange(axis.new, dtype=axis.step.dtype)
    if not is_exact:
        is_multiple = is_direct and axis.new in (axis.old, 2 * axis.old)
        sources = steps // (axis.new // axis.old) if is_multiple else steps * axis.step
    elif is_direct:
        sources = axis.centers()
    else:
        sources = ((steps + 0.5) * np.float64(axis.step) - 0.5).astype(steps.dtype) + 0.5
    found: Table = np.minimum(sources.astype(np.float32).astype(int), axis.old - 1)
    return found


def _neighbours(axis: _Axis, is_cubic: bool, align_corners: bool) -> tuple[Table, Table]:
    """Return the two or four inputs around each result, and their weights."""
    steps = np.arange(axis.new, dtype=axis.step.dtype)
    sources = steps * axis.step if align_corners else axis.centers() - 0.5
    sources = sources if is_cubic else np.maximum(sources, 0)
    below = np.minimum(np.floor(sources), axis.old - 1)
    offsets = np.arange(-1, 3) if is_cubic else np.arange(2)
    distances = np.abs(np.clip(sources - below, 0, 1)[:, None] - offsets)
    taps = np.clip(below.astype(int)[:, None] + offsets, 0, axis.old - 1)
    return taps, cubic(distances, -0.75, np.where) if is_cubic else 1 - distances


def _filtered(axis: _Axis, mode: str) -> tuple[Table, Table]:
    """Return the taps and weights of a filter that widens as the image shrinks."""
    radius, width = {"bilinear": 1, "bicubic": 2, "lanczos": 3}[mode], max(axis.step, 1)
    centers = axis.centers()[:, None]
    starts = np.maximum((centers - radius * width + 0.5).astype(int), 0)
    ends = np.minimum((centers + radius * width + 0.5).astype(int), axis.old)
    taps = starts + np.arange((ends - starts).max())
    distances = np.abs(taps - centers + 0.5) / width
    if mode == "lanczos":
        weights = np.sinc(distances) * np.sinc(distances / radius)
    else:
        weights = cubic(distances, -0.5, np.where) if mode == "bicubic" else 1 - distances
    weights = np.where((taps < ends) & (distances < radius), weights, 0)
    return np.where(taps < ends, taps, axis.old), weights / weights.sum(1, keepdims=True)


def _weighted_sum(x: jax.Array, dim: int, taps: Table, weights: Table) -> jax.Array:
    """Combine elements along a dimension. A tap past the end reads zero."""
    gathered = jnp.take(x, taps, dim, mode="fill", fill_value=0)
    return (gathered * weights.reshape(*taps.shape, *[1] * (x.ndim - dim - 1)).astype(x.dtype)).sum(
        dim + 1, promote_integers=False
    )


def _weighted_bytes(x: jax.Array, dim: int, taps: Table, weights: Table) -> jax.Array:
    """Like `_weighted_sum`, in the 16-bit fixed point that PyTorch uses for `uint8`."""
    weights = weights.copy()
    for column in range(1, taps.shape[1]):  # the taps that the border repeats count as one
        is_repeat = taps[:, column] == taps[:, column - 1]
        weights[is_repeat, column] += weights[is_repeat, column - 1]
        weights[is_repeat, column - 1] = 0
    bits = next((n for n in range(22) if weights.max() * 2 ** (n + 1) + 0.5 >= 2**15), 22)
    fixed = np.trunc(weights * 2**bits + np.copysign(0.5, weights))
    total = _weighted_sum(x.astype(np.int32), dim, taps, fixed) + 2 ** (bits - 1)
    return jnp.clip(total >> bits, 0, 255).astype(np.uint8)


@tangent_follows
@primitive("resample", linear=True)
def resample_p(
    x: jax.Array,
    *,
    size: Shape,
    factors: tuple[float, ...] | None,
    mode: str,
    align_corners: bool,
    antialias: bool,
    is_direct: bool,
) -> jax.Array:
    result, is_bytes = widened(x), x.dtype == np.uint8
    is_nearest = mode.startswith("nearest")
    is_double = x.dtype == np.float64 and not is_direct
    real = np.float64 if is_double or (is_bytes and not is_nearest) else np.float32
    for index, new in reversed(list(enumerate(size))):
        dim = x.ndim - len(size) + index
        old = x.shape[dim]
        if align_corners:
            step = real(old - 1) / real(max(new - 1, 1)) * real(new > 1)
        else:
            step = real(old) / real(new) if factors is None else real(1 / factors[index])
        axis = _Axis(old, new, step)
        if is_nearest:
            result = jnp.take(
                result, _nearest(axis, mode != "nearest", is_direct), dim, mode="clip"
            )
        elif old != new or (mode == "bicubic" and not antialias and not is_bytes):
            table = (
                _filtered(axis, mode)
                if antialias
                else _neighbours(axis, mode == "bicubic", align_corners)
            )
            result = (_weighted_bytes if is_bytes else _weighted_sum)(result, dim, *table)
    return result.astype(x.dtype)


def _for_each_dim(what: str, given: Any, input: Tensor) -> tuple[Any, ...]:
    rank = input.ndim - 2
    if not isinstance(given, Sequence):
        return (given,) * rank
    if len(given) != rank:
        raise ValueError(
            f"interpolate: {what} needs one entry for each spatial dimension of the input, whose "
            f"shape {tuple(input.shape)} is read as (batch, channels, ...), got {given}"
        )
    return tuple(given)


def _check_mode(input: Tensor, mode: str, align_corners: bool | None, antialias: bool) -> None:
    if align_corners is not None and mode in ("nearest", "nearest-exact", "area"):
        raise ValueError(f"interpolate: align_corners cannot be set with mode {mode!r}")
    if antialias and (_RANKS.get(mode) != (2,) or input.ndim != 4):
        raise ValueError(
            "interpolate: antialias needs a 4D input and mode 'bilinear', 'bicubic' or 'lanczos'"
        )
    if input.ndim - 2 not in _RANKS.get(mode, ()):
        fitting = [name for name, ranks in _RANKS.items() if input.ndim - 2 in ranks]
        way_out = f"Its modes are {fitting}." if fitting else "It must have 3, 4 or 5 dimensions."
        raise NotImplementedError(
            f"interpolate: mode {mode!r} does not take an input of shape {tuple(input.shape)}. {way_out}"
        )
    if mode == "lanczos" and (align_corners or not antialias):
        raise ValueError("interpolate: mode 'lanczos' needs antialias=True, and no align_corners")
    takes_bytes = mode.startswith("nearest") or _RANKS[mode] == (2,)
    if not (input.dtype.is_floating_point or (input.dtype is dtypes.uint8 and takes_bytes)):
        raise windows.refuse_dtype(f"interpolate with mode {mode!r}", input)


@functional
def interpolate(
    input: Tensor,
    size: Dims | None = None,
    scale_factor: float | Sequence[float] | None = None,
    mode: str = "nearest",
    align_corners: bool | None = None,
    recompute_scale_factor: bool | None = None,
    antialias: bool = False,
) -> Tensor:
    """Resize the dimensions after the batch and the channels, to `size` or by `scale_factor`.

    The modes are `nearest`, `nearest-exact`, `area`, `linear`, `bilinear`, `trilinear`, `bicubic`
    and `lanczos`.
    """
    if (size is None) == (scale_factor is None):
        raise ValueError("interpolate: give either size or scale_factor, and not both")
    factors = None
    if size is None:
        factors = tuple(map(float, _for_each_dim("scale_factor", scale_factor, input)))
        size = [math.floor(n * f) for n, f in zip(input.shape[2:], factors, strict=True)]
    elif recompute_scale_factor:
        raise ValueError("interpolate: recompute_scale_factor has no meaning with a size")
    size = shapes.as_ints(_for_each_dim("size", size, input))
    _check_mode(input, mode, align_corners, antialias)
    if mode == "area":
        return adaptive_average("interpolate", len(size), input, size)
    if any(n < 1 for n in (*input.shape[1:], *size)):
        raise RuntimeError(
            "interpolate: input and output sizes must be greater than 0, got an input of shape "
            f"{tuple(input.shape)} and the output size {size}"
        )
    shapes.check_size("interpolate", (*input.shape[:2], *size), input.dtype)
    is_small = len(size) == 2 and sum(size) <= 128
    is_interleaved = windows.is_channels_last(input) and input.shape[1] > 3
    return windows.apply_in_format(
        resample_p,
        input,
        size=size,
        factors=None if recompute_scale_factor else factors,
        mode=mode,
        align_corners=bool(align_corners),
        antialias=bool(antialias),
        is_direct=mode.startswith("nearest") and (is_small or is_interleaved),
    )
