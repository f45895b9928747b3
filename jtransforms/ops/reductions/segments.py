"""Reductions over consecutive runs of a dimension."""

from __future__ import annotations

import math

from jtransforms.base import dtypes, shapes
from jtransforms.core import checks
from jtransforms.dispatch.operator import operator
from jtransforms.ops.arranging.joining import cat
from jtransforms.ops.basics.ranges import arange
from jtransforms.ops.reductions.searching import searchsorted
from jtransforms.tensors.access import read
from jtransforms.tensors.tensor import Tensor

#: How `scatter_reduce` calls each reduction, and what an empty run gives.
_REDUCTIONS = {
    "sum": ("sum", 0.0),
    "mean": ("sum", 0.0),
    "prod": ("prod", 1.0),
    "max": ("amax", -math.inf),
    "min": ("amin", math.inf),
}


def _bounds(data: Tensor, given: Tensor, are_lengths: bool, axis: int, unsafe: bool) -> Tensor:
    """Return where each run begins, and where the last one ends."""
    is_aligned = given.ndim == axis + 1 and given.shape[:axis] == data.shape[:axis]
    if given.dtype.category != dtypes.INTEGRAL or not is_aligned:
        raise RuntimeError(
            f"segment_reduce: lengths or offsets must be integers, with the data's sizes before axis {axis} "
            f"and one more dimension; got {given.dtype} of shape {tuple(given.shape)} for data of shape "
            f"{tuple(data.shape)}"
        )
    size, bounds = data.shape[axis], given.long()
    if are_lengths:
        bounds = cat([bounds.new_zeros((*given.shape[:-1], 1)), bounds.cumsum(-1)], -1)
    negative = "segment_reduce: a segment has the negative length {}"
    checks.check(read(bounds.diff()), lambda n: n < 0, RuntimeError, negative)
    if are_lengths and not unsafe:
        uneven = f"segment_reduce: the lengths add up to {{}}, but axis {axis} has size {size}"
        checks.check(read(bounds[..., -1]), checks.Outside(size, size + 1), RuntimeError, uneven)
    else:
        beyond = f"segment_reduce: offset {{}} is out of bounds for axis {axis} with size {size}"
        checks.check(read(bounds), checks.Outside(0, size + 1), RuntimeError, beyond)
    return bounds


@operator(method=False)
def segment_reduce(
    data: Tensor,
    reduce: str,
    *,
    lengths: Tensor | None = None,
    offsets: Tensor | None = None,
    axis: int = 0,
    unsafe: bool = False,
    initial: float | None = None,
) -> Tensor:
    """Take the `"sum"`, `"mean"`, `"prod"`, `"max"` or `"min"` of consecutive runs along `axis`.

    The runs are given by their `offsets`, or else by their `lengths`. Those must cover the axis,
    unless `unsafe`. Each reduction starts from `initial`.
    """
    reduce = reduce.removeprefix("a")
    if reduce not in _REDUCTIONS or not data.dtype.is_floating_point:
        raise RuntimeError(
            f"segment_reduce: expected floating-point data and one of {tuple(_REDUCTIONS)}, got "
            f"{data.dtype} and {reduce!r}"
        )
    if (given := lengths if offsets is None else offsets) is None:
        raise RuntimeError("segment_reduce: give lengths or offsets")
    axis = shapes.wrap_dim(axis, data.ndim)
    bounds = _bounds(data, given, offsets is None, axis, unsafe)
    before, after = data.shape[:axis], data.shape[axis + 1 :]
    spread = (..., *[None] * len(after))

    # What lies before the first run, or after the last, goes into a spare entry at that end.
    places = arange(data.shape[axis]).expand(*before, -1)
    entries = searchsorted(bounds, places, right=True)[spread].expand(data.shape)
    how, identity = _REDUCTIONS[reduce]
    wide = data.to(dtypes.opmath(data.dtype))
    empty = wide.new_full((*before, bounds.shape[-1] + 1, *after), identity)
    result = empty.scatter_reduce(axis, entries, wide, how, include_self=False)
    result = result.narrow(axis, 1, bounds.shape[-1] - 1)
    if initial is not None:
        start = {"sum": Tensor.add, "prod": Tensor.mul, "amax": Tensor.clamp_min}
        result = start.get(how, Tensor.clamp_max)(result, initial)
    if reduce == "mean":
        counts = bounds.diff()[spread]
        result = result / counts.clamp_min(1)
        result = result.masked_fill(counts == 0, math.nan) if initial is None else result
    return result.to(data.dtype).contiguous()
