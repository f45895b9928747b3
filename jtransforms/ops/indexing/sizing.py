"""Masks and slices whose contents are batched or traced, and which so give run-time sizes."""

from __future__ import annotations

import functools
from typing import Any

import jax
import jax.numpy as jnp

from jtransforms.base import dtypes
from jtransforms.base.types import Value
from jtransforms.core.primitive import Primitive
from jtransforms.core.state import state
from jtransforms.dispatch.apply import apply
from jtransforms.ops.indexing.kernels import nonzero_p, slice_bounds
from jtransforms.ops.indexing.masking import count_set
from jtransforms.ops.indexing.subscripts import slice_indices
from jtransforms.ops.views.slicing import position_of
from jtransforms.tensors import access
from jtransforms.tensors.extents import Extent, Length, computed
from jtransforms.tensors.layout import Layout
from jtransforms.tensors.padded import padded, parts_of
from jtransforms.tensors.tensor import Tensor
from jtransforms.tensors.viewing import view_of
from jtransforms.tensors.views import kinds as views
from jtransforms.tensors.views.kernels import Cut
from jtransforms.tensors.views.kinds import View


def nonzero_rows(input: Tensor) -> tuple[Tensor, Extent]:
    """Return the indices of the non-zero elements, a row each with zeros after them, and their number.

    The answer is kept, so that `x[mask]` and `y[mask]` are known to have one size.
    """
    storage, region = access.locate(input), state.region
    scope = state.levels[-1] if len(state.levels) > getattr(region, "depth", 0) else region
    found: dict[Any, tuple[Tensor, Extent]] = {} if scope is None else scope.searched
    if (key := (storage, storage.version, input._layout, input._chain)) not in found:
        count = access.read(count_set(input if input.dtype is dtypes.bool else input != 0))
        room = input._layout.numel
        found[key] = apply(nonzero_p, input, 0, size=room), Extent.of(count, room)
    return found[key]


def _rolled_layout(layout: Layout, start: Value, *, dim: int) -> Layout:
    return layout.but(strided=False)


def _roll(x: jax.Array, start: jax.Array, *, dim: int, sign: int) -> jax.Array:
    size = x.shape[dim]
    return jax.lax.dynamic_slice_in_dim(
        jnp.concatenate([x, x], dim), sign * start % size, size, dim
    )


_roll_p = Primitive("roll_by", _roll, linear=True)
#: Shows a dimension from a run-time `start` on. The entries before that follow, as padding.
_rolled = View("rolled", functools.partial(_roll_p, sign=1), _rolled_layout)
_rolled.inverse = lambda base, view, start, dim: _roll_p(view, start, dim=dim, sign=-1)


def _span(start: Any, stop: Any, size: Any, step: Any) -> tuple[Any, Any]:
    start, stop = slice_bounds(start, stop, size)
    return start, jnp.maximum(-((start - stop) // step), 0)


def sliced(input: Tensor, dim: int, entry: slice, is_window: bool = False) -> Tensor:
    """Return a slice of one dimension, whose size or whose bounds may be data."""
    full, extents = parts_of(input)
    room, extent = full.size(dim), extents[dim]
    step = min(slice_indices(slice(None, None, entry.step), 0)[2], max(room, 1))
    start, stop = (
        default if bound is None else _bound(bound, room)
        for bound, default in ((entry.start, 0), (entry.stop, room))
    )
    is_fixed = type(start) is int and start >= 0
    given = entry.stop._extent if isinstance(entry.stop, Length) else None
    most = min(room, given.capacity if given else stop if type(stop) is int and stop >= 0 else room)
    if type(start) is int:
        most = max(most - start, 0) if is_fixed else min(most, -start)
    most = -(-most // step)
    first, count = computed(_span, start, stop, extent.value if extent else room, step)
    least = extent.least if extent else room
    if is_fixed and not start and step == 1 and given and given.capacity <= least:
        size = given
    elif type(start) is int is type(stop) and len(range(least)[start:stop:step]) == most:
        size = None
    else:
        size = Extent.of(count, most, is_window=is_window) if most else None
    cut = (Cut(dim, most, step if most > 1 else 1),)
    if is_fixed or not most:
        view = view_of(full, views.window(min(start, room) if most else 0, cuts=cut))
    elif size is None or most == 1:
        view = view_of(full, views.window(computed(jnp.minimum, first, room - 1), cuts=cut))
    else:
        view = view_of(full, _rolled(first, dim=dim), views.window(0, cuts=cut))
    return padded(
        view, [*extents[:dim], size, *extents[dim + 1 :]], getattr(input, "_is_slice", True)
    )


def _bound(bound: Any, room: int) -> Value:
    position = position_of(bound)
    return max(-room - 1, min(position, room)) if type(position) is int else position
