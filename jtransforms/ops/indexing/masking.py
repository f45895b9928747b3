"""Writes to the places that a mask or a slice selects, without knowing how many there are."""

from __future__ import annotations

from jtransforms.base import dtypes, shapes
from jtransforms.core import checks, values
from jtransforms.dispatch.apply import apply, copied
from jtransforms.dispatch.operator import Operand
from jtransforms.ops.indexing.addressing import (
    check_same_dtype,
    reshaped,
    slices_of,
    without_leading_ones,
)
from jtransforms.ops.indexing.kernels import rank_p, slice_mask_p, take_p
from jtransforms.ops.indexing.subscripts import slice_indices
from jtransforms.ops.pointwise.choosing import where_p
from jtransforms.ops.views.slicing import position_of
from jtransforms.tensors import access
from jtransforms.tensors.layout import preserved_strides
from jtransforms.tensors.tensor import Tensor, wrap


def choose(mask: Tensor, selected: Tensor, other: Operand) -> Tensor:
    """Return `where(mask, selected, other)` in the dtype of `selected`."""
    return where_p.on(mask, selected, other, dtype=selected.dtype)


def count_set(mask: Tensor) -> Tensor:
    """Return how many elements of a mask are true."""
    ones = values.cast(access.read(mask), dtypes.int64)
    return wrap(values.sum_p(ones, dims=tuple(range(mask.ndim))))


def lined_up(mask: Tensor, dim: int, rank: int) -> Tensor:
    """Shape a vector to broadcast along one dimension of a tensor of the given rank."""
    return reshaped(mask, (mask._layout.numel, *[1] * (rank - dim - 1)))


def spread(name: str, source: Tensor, dim: int, mask: Tensor) -> Tensor:
    """Move the entries of a dimension, in order, to the places that a vector `mask` selects."""
    size = source._layout.shape[dim]
    message = (
        f"{name}: a value with {size} entries does not fit the {{}} that are selected. That number "
        "depends on the data: assign a value that broadcasts, or use jt.where."
    )
    checks.check(access.read(count_set(mask)), lambda count: count != size, RuntimeError, message)
    return apply(take_p, source, apply(rank_p, mask), at=slices_of(dim))


def _size_from_end(tensor: Tensor, back: int) -> int:
    return tensor._layout.shape[-back] if back <= tensor.ndim else 1


def _mask_of(entry: Tensor | slice, size: int) -> Tensor:
    if isinstance(entry, Tensor):
        return entry
    bounds = (entry.start, entry.stop)
    low, high = (None if isinstance(bound, Tensor) else bound for bound in bounds)
    *defaults, step = slice_indices(slice(low, high, entry.step), size)
    start, stop = (
        position_of(bound) if isinstance(bound, Tensor) else default
        for bound, default in zip(bounds, defaults, strict=True)
    )
    return apply(slice_mask_p, start, stop, size=size, step=min(step, max(size, 1)))


def is_uniform(view: Tensor, dim: int, mask: Tensor, value: Operand) -> bool:
    """Return whether a value is the same for all entries that a mask selects."""
    back = view.ndim - mask.ndim + 1 - dim
    return not isinstance(value, Tensor) or _size_from_end(value, back) == 1


def assigned(
    name: str, view: Tensor, dim: int, entry: Tensor | slice, value: Operand, add: bool
) -> Tensor:
    """Return a view's values after a write through a mask or a slice, without their number."""
    shape = view._layout.shape
    mask = _mask_of(entry, shape[dim])
    if isinstance(value, Tensor):
        value = _laid_out(name, view, dim, mask, value, converts=isinstance(entry, slice))
    else:
        value = dtypes.fit_number(value, view.dtype)
    keep = reshaped(mask, mask._layout.shape + (1,) * (len(shape) - dim - mask.ndim))
    result = where_p.on(keep, view + value if add else value, view, dtype=view.dtype)
    strides = preserved_strides(view._layout)
    return result if result._layout.strides == strides else copied(result, strides)


def _laid_out(
    name: str, view: Tensor, dim: int, mask: Tensor, value: Tensor, converts: bool
) -> Tensor:
    """Return a value for the selected entries as one that broadcasts to the whole view."""
    shape = view._layout.shape
    one_entry = (*shape[:dim], 1, *shape[dim + mask.ndim :])
    back = len(one_entry) - dim
    if not converts and value._layout.numel != 1:
        check_same_dtype(name, view, value)
    if is_spread := _size_from_end(value, back) != 1:
        value = spread(name, value, value.ndim - back, reshaped(mask, (mask._layout.numel,)))
    given = (1,) * back + value._layout.shape
    before, after = given[back:][:-back], given[len(given) - back + 1 :]
    entry = without_leading_ones((*before, 1, *after), len(one_entry))
    shapes.check_broadcasts_to(name, entry, one_entry)
    middle = mask._layout.shape if is_spread else (1,) * mask.ndim
    return reshaped(value, (*entry[:-back], *middle, *after))
