"""Operators that read at indices, and those that find indices."""

from __future__ import annotations

import math

from jtransforms.base import dtypes, shapes
from jtransforms.base.types import Dims, Shape
from jtransforms.core import values
from jtransforms.dispatch.apply import apply, apply_many, copied
from jtransforms.dispatch.operator import operator
from jtransforms.ops.indexing.addressing import (
    along,
    check_integers,
    check_range,
    check_vector,
    index_tensor,
    reshaped,
    set_places,
    slices_of,
)
from jtransforms.ops.indexing.kernels import Address, locate_p, nonzero_p, take_p
from jtransforms.ops.indexing.sizing import nonzero_rows
from jtransforms.ops.indexing.subscripts import is_unknown
from jtransforms.ops.pointwise.choosing import check_mask
from jtransforms.tensors import access, padded
from jtransforms.tensors.layout import dense_strides
from jtransforms.tensors.tensor import Tensor, wrap


def check_fits(name: str, index: Tensor, other: Tensor, role: str, dim: int | None = None) -> None:
    """Refuse an index that differs in rank from `other`, or is larger outside dimension `dim`."""
    inner, outer = index._layout.shape or (1,), other._layout.shape or (1,)
    sizes = enumerate(zip(inner, outer, strict=False))
    if len(inner) != len(outer) or any(i > o and d != dim for d, (i, o) in sizes):
        apart = "" if dim is None else f" apart from dimension {dim}"
        raise RuntimeError(
            f"{name}: the index (shape {tuple(index.shape)}) must have as many dimensions as "
            f"{role} (shape {tuple(other.shape)}), and be no larger{apart}"
        )


def at_least_1d(tensor: Tensor) -> Tensor:
    """Return a 0-d tensor's value as a vector, for reading only."""
    return tensor if tensor.ndim else reshaped(tensor, (1,))


def expanded(tensor: Tensor, shape: Shape) -> Tensor:
    """Return a tensor's values broadcast to a shape, for reading only."""
    if shape == tensor._layout.shape:
        return tensor
    return wrap(values.expand(access.read(tensor), shape))


@operator()
def gather(input: Tensor, dim: int, index: Tensor, *, sparse_grad: bool = False) -> Tensor:
    """For each element of `index`, read `input` at the same place but with that index in `dim`."""
    if sparse_grad:
        raise NotImplementedError("gather: there are no sparse gradients; leave sparse_grad False")
    dim = shapes.wrap_dim(dim, input.ndim)
    if not index._layout.numel:  # PyTorch accepts an empty index of any shape and dtype
        return apply(take_p, reshaped(input, (input._layout.numel,)), index, at=_flat(index))
    check_integers("gather", index)
    check_fits("gather", index, input, "the input", dim)
    table = at_least_1d(input)
    check_range("gather", index, table._layout.shape[dim], dim)
    at = along(dim, table.ndim) if table.ndim > 1 else _flat(index)
    return apply(take_p, table, index, at=at)


def _flat(index: Tensor) -> Address:
    return slices_of(0, index.ndim)


@operator()
def index_select(input: Tensor, dim: int, index: Tensor) -> Tensor:
    """Return a copy of the entries of `dim` that a vector of indices names."""
    dim = shapes.wrap_dim(dim, input.ndim)
    check_vector("index_select", index)
    if not input.ndim and index._layout.numel != 1:
        raise RuntimeError(
            f"index_select: a 0-d tensor takes one index, got shape {tuple(index.shape)}"
        )
    table = at_least_1d(input)
    check_range("index_select", index, table._layout.shape[dim], dim)
    index = at_least_1d(index) if input.ndim else reshaped(index, ())
    return apply(take_p, table, index, at=slices_of(dim, index.ndim))


@operator()
def take(input: Tensor, index: Tensor) -> Tensor:
    """Read the flattened tensor at `index`, whose shape the result has."""
    check_integers("take", index)
    count = input._layout.numel
    check_range("take", index, count, 0, negative=True)
    return apply(take_p, reshaped(input, (count,)), index, at=_flat(index))


@operator()
def take_along_dim(input: Tensor, indices: Tensor, dim: int | None = None) -> Tensor:
    """Gather along `dim`, broadcasting the other dimensions. With no `dim`, flatten both first."""
    name = "take_along_dim"
    check_integers(name, indices)
    if dim is None:
        return take(input, reshaped(indices, (indices._layout.numel,)))
    if input.ndim != indices.ndim:
        raise RuntimeError(
            f"{name}: the input (shape {tuple(input.shape)}) and the indices (shape "
            f"{tuple(indices.shape)}) must have the same number of dimensions"
        )
    dim = shapes.wrap_dim(dim, input.ndim)
    if not input.ndim:
        return take(input, indices)
    own, given = input._layout.shape, indices._layout.shape
    shape = shapes.broadcast((*own[:dim], 1, *own[dim + 1 :]), given, name=name)
    indices = expanded(indices, shape)
    check_range(name, indices, own[dim], dim, negative=True)
    table = expanded(input, (*shape[:dim], own[dim], *shape[dim + 1 :]))
    return apply(take_p, table, indices, at=along(dim, input.ndim))


@operator()
def masked_select(input: Tensor, mask: Tensor) -> Tensor:
    """Return a vector of the elements where `mask`, which broadcasts with `input`, is true."""
    check_mask("masked_select", mask)
    shape = shapes.broadcast(input._layout.shape, mask._layout.shape, name="masked_select")
    flat = (math.prod(shape),)
    return reshaped(expanded(input, shape), flat)[reshaped(expanded(mask, shape), flat)]


@operator()
def nonzero(input: Tensor, *, as_tuple: bool = False) -> Tensor | tuple[Tensor, ...]:
    """Return the indices of the non-zero elements: a row each, or else a vector a dimension."""
    if not as_tuple:
        return argwhere(input)
    if not is_unknown(input):
        return tuple(map(index_tensor, set_places(at_least_1d(input))))
    rows, extent = nonzero_rows(at_least_1d(input))
    return tuple(padded.along(copied(column), 0, extent) for column in rows.unbind(1))


@operator()
def argwhere(input: Tensor) -> Tensor:
    """Return the indices of the non-zero elements, a row each."""
    if not is_unknown(input):
        return index_tensor(set_places(input).T)
    rows, extent = nonzero_rows(input)
    return padded.along(copied(rows), 0, extent)


@operator()
def nonzero_static(input: Tensor, *, size: int, fill_value: int = -1) -> Tensor:
    """Return exactly `size` rows of `nonzero`, padded with `fill_value`."""
    shapes.check_size("nonzero_static", (size, input.ndim), dtypes.int64)
    return apply(nonzero_p, input, dtypes.fit_number(fill_value, dtypes.int64), size=size)


@operator(method=False)
def unravel_index(indices: Tensor, shape: Dims) -> tuple[Tensor, ...]:
    """Turn indices into a flattened tensor of `shape` into one tensor of indices a dimension."""
    if indices.dtype.category != dtypes.INTEGRAL:
        raise TypeError(f"unravel_index: expected integer indices, got {indices.dtype}")
    sizes = shapes.as_ints(shape)
    if min(sizes, default=0) < 0:
        raise ValueError(f"unravel_index: the shape cannot have negative sizes, got {sizes}")
    if 0 in sizes and indices._layout.numel:
        raise RuntimeError(f"unravel_index: a tensor of shape {sizes} has no elements to index")
    if not sizes:
        return ()
    return unraveled(indices.long() % max(math.prod(sizes), 1), sizes)


def unraveled(index: Tensor, shape: Shape) -> tuple[Tensor, ...]:
    """Return the coordinates of flat indices, which count from the end if negative."""
    # The flat tensor is a view of the shaped one, so this locates its elements in their base.
    view, base = ((math.prod(shape),), (1,)), (shape, dense_strides(shape))
    return apply_many(locate_p, 0, index, at=_flat(index), view=view, base=base)
