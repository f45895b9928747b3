"""`x[index]`, `x[index] = value` and `index_put`."""

from __future__ import annotations

import functools
from collections.abc import Sequence
from typing import Any, NamedTuple, cast

from jtransforms.base import shapes
from jtransforms.base.dtypes import DType
from jtransforms.base.types import Shape
from jtransforms.dispatch.apply import Update, apply_strided
from jtransforms.dispatch.operator import Operand, operator, operator_of, updating
from jtransforms.dispatch.tags import INPLACE, SUBSCRIPT
from jtransforms.ops.basics.writes import is_same_view
from jtransforms.ops.indexing import masking, sizing
from jtransforms.ops.indexing.addressing import (
    check_range,
    check_same_dtype,
    index_tensor,
    reshaped,
    scattered,
    set_places,
    without_leading_ones,
)
from jtransforms.ops.indexing.kernels import Address, take_p
from jtransforms.ops.indexing.subscripts import Subscript, is_mask, is_unknown, parse
from jtransforms.tensors import access, writing
from jtransforms.tensors.layout import Layout, pointwise_strides, view_strides
from jtransforms.tensors.padded import PaddedTensor, along
from jtransforms.tensors.tensor import Tensor


class _Part(NamedTuple):
    """The elements of a view that checked integer indices pick."""

    indices: list[Tensor]
    at: Address
    shape: Shape


def _integer_indices(subscript: Subscript) -> dict[int, Tensor]:
    """Return an index for each addressed dimension, finding those of masks on the host."""
    indices: dict[int, Tensor] = {}
    for dim, entry in subscript.advanced:
        if is_mask(entry):
            indices.update(enumerate(map(index_tensor, set_places(entry)), dim))
        else:
            indices[dim] = entry
    return indices


@functools.lru_cache(maxsize=1024)
def _geometry(
    name: str, shape: Shape, dtype: DType, dims: Shape, *index_shapes: Shape
) -> tuple[Address, Shape, bool]:
    """Return the address and the shape of a part, and whether the indices name any place."""
    try:
        index_shape = shapes.broadcast(*index_shapes)
    except RuntimeError:
        raise IndexError(
            f"{name}: shape mismatch: indexing tensors could not be broadcast together with "
            f"shapes {', '.join(map(str, index_shapes))}"
        ) from None
    # The indices' dimensions replace those that they address if these adjoin, and else come first.
    first = dims[0] if dims[-1] - dims[0] < len(dims) else 0
    at = Address(dims, tuple(range(first, first + len(index_shape))))
    part = at.part_shape(shape, index_shape)
    shapes.check_size(name, part, dtype)
    return at, part, 0 not in index_shape


def _part(name: str, subscript: Subscript) -> _Part:
    by_dim, view = _integer_indices(subscript), subscript.view._layout
    indices = list(by_dim.values())
    index_shapes = [index._layout.shape for index in indices]
    at, shape, is_used = _geometry(name, view.shape, view.dtype, tuple(by_dim), *index_shapes)
    for dim, entry in subscript.advanced:
        if is_used and not is_mask(entry):
            check_range(name, entry, view.shape[dim], dim, negative=True)
    return _Part(indices, at, shape)


def _part_strides(view: Layout, part: _Part) -> Shape | None:
    """Order the result as a pointwise operator of the view and the indices would, like PyTorch."""
    if view.plain and all(index._layout.plain for index in part.indices):
        return None
    places = part.at.places
    strides = part.at.part_shape(view.strides, (0,) * len(places))
    layouts = [Layout(part.shape, strides, view.dtype)]
    for index in part.indices:
        shape = (1,) * (places[-1] + 1 - index.ndim) + index._layout.shape
        shape += (1,) * (len(part.shape) - len(shape))
        steps = view_strides(index._layout, shape)
        assert steps is not None  # only dimensions of size 1 were added
        layouts.append(Layout(shape, steps, index.dtype))
    return pointwise_strides(part.shape, layouts)


def _is_open(subscript: Subscript) -> bool:
    """Return whether an entry selects a number of elements that is not known."""
    entries = (entry for _, entry in subscript.advanced)
    return any(isinstance(x, slice) or (is_mask(x) and is_unknown(x)) for x in entries)


def _is_mixed(subscript: Subscript) -> bool:
    return len(subscript.advanced) > 1 and _is_open(subscript)


def _selection(subscript: Subscript) -> Tensor:
    """Return the entries that one mask or slice selects. As in PyTorch, only a slice gives a view."""
    view, ((dim, entry),), is_window = subscript
    if isinstance(entry, slice):
        return sizing.sliced(view, dim, entry, is_window)
    rows, extent = sizing.nonzero_rows(entry)
    at = Address(tuple(range(dim, dim + entry.ndim)), (dim,))
    return along(apply_strided(take_p, None, view, *rows.unbind(1), at=at), dim, extent)


@operator(name="__getitem__", tags=SUBSCRIPT)
def getitem(input: Tensor, index: Any) -> Tensor:
    """Return `input[index]`: a view, unless the index holds a list, a mask or an index tensor."""
    subscript = parse(input, index)
    if not subscript.advanced:
        return subscript.view
    if _is_mixed(subscript):
        return cast(Tensor, PaddedTensor._intercept(operator_of(getitem), (input, index), {}))
    if _is_open(subscript):
        return _selection(subscript)
    part = _part("index", subscript)
    strides = _part_strides(subscript.view._layout, part)
    return apply_strided(take_p, strides, subscript.view, *part.indices, at=part.at)


def _fitted(name: str, value: Tensor, shape: Shape) -> Tensor:
    given = without_leading_ones(value._layout.shape, len(shape))
    shapes.check_broadcasts_to(name, given, shape)
    return reshaped(value, given)


def _goes_by_where(subscript: Subscript, value: Operand) -> bool:
    """Return whether a write is a pass over the view, with no search for the selected places."""
    if _is_open(subscript):
        return True
    view, ((dim, entry), *others), _ = subscript
    if others or not is_mask(entry):
        return False
    # A search means a new kernel for each count, which pays only if it spares many large rows.
    has_large_rows = view._layout.numel > max(64 * entry._layout.numel, 2**16)
    return masking.is_uniform(view, dim, entry, value) and not has_large_rows


def _assignment(name: str, subscript: Subscript, value: Operand, how: str) -> Update | Tensor:
    """Plan a write through index tensors, or return all of the view's new values."""
    if _goes_by_where(subscript, value):
        ((dim, entry),) = subscript.advanced
        return masking.assigned(name, subscript.view, dim, entry, value, add=how == "sum")
    part = _part(name, subscript)
    if isinstance(value, Tensor):
        if value._layout.numel != 1:
            check_same_dtype(name, subscript.view, value)
        value = _fitted(name, value, part.shape)
    return scattered(subscript.view, value, part.indices, part.at, how)


@operator(name="__setitem__", tags=INPLACE + SUBSCRIPT)
def setitem(input: Tensor, index: Any, value: Operand) -> None:
    """Do `input[index] = value`. Where an index repeats, the last value wins."""
    subscript = parse(input, index)
    target = subscript.view
    if _is_mixed(subscript):
        PaddedTensor._intercept(operator_of(setitem), (input, index, value), {})
    elif subscript.advanced:
        change = _assignment("setitem", subscript, value, "set")
        if isinstance(change, Update):
            change.commit("setitem")
        else:
            writing.write(target, access.read(change), "setitem")
    elif not isinstance(value, Tensor):
        writing.write(target, value, "setitem")
    elif not is_same_view(target, value):
        value = _fitted("setitem", value, target._layout.shape)
        writing.write(target, access.read(value), "setitem")


@operator(inplace=True)
@updating
def index_put(
    input: Tensor, indices: Sequence[Tensor], values: Operand, accumulate: bool = False
) -> Update | Tensor:
    """Return the tensor after `input[indices] = values`. With `accumulate`, repeats add up."""
    if isinstance(indices, Tensor) or all(index is None for index in indices):
        raise TypeError("index_put: indices must be a tuple with at least one tensor")
    entries = tuple(slice(None) if index is None else index for index in indices)
    subscript = parse(input, entries, selects=False)
    if _is_mixed(subscript):
        given = input, indices, values, accumulate
        return cast(Tensor, PaddedTensor._intercept(operator_of(index_put), given, {}))
    change = _assignment("index_put", subscript, values, "sum" if accumulate else "set")
    if subscript.view is input:
        return change
    # A 0-d mask has added a dimension.
    return reshaped(change.compute() if isinstance(change, Update) else change, input.shape)
