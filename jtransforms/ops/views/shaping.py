"""Views that rearrange a tensor's elements."""

from __future__ import annotations

import functools
import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from jtransforms.base import shapes
from jtransforms.base.shapes import wrap_dim, wrap_dims
from jtransforms.base.types import Dims, Shape
from jtransforms.core import checks
from jtransforms.dispatch.apply import copied
from jtransforms.dispatch.operator import alias, attribute, operator
from jtransforms.dispatch.tags import MAY_ALIAS, READS_STRIDES, VIEW
from jtransforms.ops.views.reinterpret import is_dtype, view_dtype
from jtransforms.tensors import facts, viewing
from jtransforms.tensors.layout import (
    Layout,
    dense_strides,
    extent,
    is_packed,
    memory_order,
    positions,
    view_strides,
)
from jtransforms.tensors.tensor import Tensor
from jtransforms.tensors.viewing import view_of
from jtransforms.tensors.views import kinds as views


def _reshaped(input: Tensor, shape: Shape, strides: Shape | None = None) -> Tensor:
    steps = () if shape == input._layout.shape else (views.reshape(shape=shape),)
    return view_of(input, *steps, strides=strides)


@operator(tags=VIEW + MAY_ALIAS)
def view(input: Tensor, *shape: Any, size: Dims | None = None, dtype: Any = None) -> Tensor:
    """Show the same elements under another shape, or the same bytes as another dtype."""
    if dtype is not None or (len(shape) == 1 and is_dtype(shape[0])):
        return view_dtype(input, shape[0] if dtype is None else dtype)
    sizes = shapes.as_ints(shape if size is None else size)
    return _reshaped(input, shapes.infer_size(sizes, input._layout.numel))


@operator(tags=VIEW)
def view_as(input: Tensor, other: Tensor) -> Tensor:
    """View the tensor with the shape of `other`."""
    return view(input, other.shape)


@operator(tags=VIEW + MAY_ALIAS)
def reshape(input: Tensor, *sizes: Dims, shape: Dims | None = None) -> Tensor:
    """Give the elements another shape: as a view if the strides allow it, and else as a copy."""
    target = shapes.infer_size(
        shapes.as_ints(sizes if shape is None else shape), input._layout.numel
    )
    if view_strides(input._layout, target) is None:
        return copied(_reshaped(copied(input), target))
    return _reshaped(input, target)


@operator(tags=VIEW + MAY_ALIAS)
def reshape_as(input: Tensor, other: Tensor) -> Tensor:
    """Reshape the tensor to the shape of `other`."""
    return reshape(input, other.shape)


@operator(tags=VIEW + MAY_ALIAS)
def flatten(input: Tensor, start_dim: int = 0, end_dim: int = -1) -> Tensor:
    """Merge a range of dimensions, as `reshape` does."""
    shape = input._layout.shape
    start, end = wrap_dim(start_dim, len(shape)), wrap_dim(end_dim, len(shape))
    if start > end:
        raise RuntimeError(f"flatten: start_dim {start_dim} cannot come after end_dim {end_dim}")
    if shape and start == end:
        return input
    return reshape(input, (*shape[:start], math.prod(shape[start : end + 1]), *shape[end + 1 :]))


@operator(tags=VIEW + MAY_ALIAS)
def ravel(input: Tensor) -> Tensor:
    """Return the elements as a contiguous vector: a view if the tensor is contiguous."""
    return view(
        input if input._layout.is_contiguous else copied(input), -1 if input._layout.numel else 0
    )


@operator(tags=VIEW)
def unflatten(input: Tensor, dim: int, sizes: Sequence[int]) -> Tensor:
    """Split one dimension into several."""
    shape = input._layout.shape
    if not shape or not sizes:
        raise RuntimeError(f"unflatten: cannot split shape {shape} into sizes {tuple(sizes)}")
    dim = wrap_dim(dim, len(shape))
    parts = shapes.infer_size(shapes.as_ints(sizes), shape[dim])
    return _reshaped(input, (*shape[:dim], *parts, *shape[dim + 1 :]))


@operator(inplace=True, tags=VIEW)
def squeeze(input: Tensor, *dims: Dims, dim: Dims | None = None) -> Tensor:
    """Drop the given dimensions if they have size 1, or all that do."""
    layout = input._layout
    chosen: Sequence[int] = range(input.ndim)
    if dims or dim is not None:
        chosen = wrap_dims(shapes.as_ints(dims if dim is None else dim), input.ndim)
    kept = [d for d, size in enumerate(layout.shape) if size != 1 or d not in chosen]
    return _reshaped(
        input, tuple(layout.shape[d] for d in kept), tuple(layout.strides[d] for d in kept)
    )


@operator(inplace=True, tags=VIEW)
def unsqueeze(input: Tensor, dim: int) -> Tensor:
    """Insert a dimension of size 1."""
    shape, strides = input._layout.shape, input._layout.strides
    dim = wrap_dim(dim, len(shape) + 1)
    stride = shape[dim] * strides[dim] if dim < len(shape) else 1
    return _reshaped(
        input, (*shape[:dim], 1, *shape[dim:]), (*strides[:dim], stride, *strides[dim:])
    )


def _permuted(input: Tensor, dims: Sequence[int]) -> Tensor:
    is_identity = list(dims) == list(range(len(dims)))
    return view_of(input) if is_identity else view_of(input, views.permute(dims=tuple(dims)))


@operator(tags=VIEW)
def permute(input: Tensor, *order: Dims, dims: Dims | None = None) -> Tensor:
    """Reorder the dimensions."""
    given = shapes.as_ints(order if dims is None else dims)
    if len(given) != input.ndim:
        raise RuntimeError(
            f"permute: {given} does not name each dimension of shape {tuple(input.shape)} once"
        )
    return _permuted(input, wrap_dims(given, input.ndim))


@operator(inplace=True, tags=VIEW)
def transpose(input: Tensor, dim0: int, dim1: int) -> Tensor:
    """Swap two dimensions."""
    first, second = wrap_dim(dim0, input.ndim), wrap_dim(dim1, input.ndim)
    swapped = {first: second, second: first}
    return _permuted(input, [swapped.get(dim, dim) for dim in range(input.ndim)])


swapdims = alias(transpose, "swapdims")


@operator(inplace=True, tags=VIEW)
def swapaxes(input: Tensor, axis0: int, axis1: int) -> Tensor:
    """Swap two dimensions."""
    return transpose(input, axis0, axis1)


@operator(inplace=True, tags=VIEW)
def t(input: Tensor) -> Tensor:
    """Transpose a matrix. A vector or a scalar stays as it is."""
    if input.ndim > 2:
        raise RuntimeError(f"t() expects at most 2 dimensions, got shape {tuple(input.shape)}")
    return transpose(input, 0, -1)


@attribute("T")
def _reversed(input: Tensor) -> Tensor:
    """A view with the dimensions in reverse order."""
    return _permuted(input, range(input.ndim)[::-1])


@attribute("mT")
def _matrix_transposed(input: Tensor) -> Tensor:
    """A view with the last two dimensions swapped."""
    if input.ndim == 1:
        raise RuntimeError(f"mT needs a matrix or a batch of them, got shape {tuple(input.shape)}")
    return transpose(input, -2, -1) if input.ndim else view_of(input)


@attribute("mH")
def _matrix_adjoint(input: Tensor) -> Tensor:
    """A conjugated view with the last two dimensions swapped."""
    return _matrix_transposed(input).conj()


@attribute("H")
def _hermitian(input: Tensor) -> Tensor:
    """The conjugate transpose of a matrix, as a view."""
    if input.ndim > 2:
        raise RuntimeError(f"H needs a matrix, got shape {tuple(input.shape)}. Use .mH instead.")
    return _matrix_adjoint(input)


@operator(tags=VIEW)
def adjoint(input: Tensor) -> Tensor:
    """Return a conjugated view with the last two dimensions swapped."""
    return _matrix_adjoint(input)


@operator(tags=VIEW)
def movedim(input: Tensor, source: Dims, destination: Dims) -> Tensor:
    """Move dimensions to new positions. The others keep their order."""
    sources, targets = wrap_dims(source, input.ndim), wrap_dims(destination, input.ndim)
    if len(sources) != len(targets):
        raise RuntimeError(
            f"movedim: source {source} and destination {destination} differ in length"
        )
    moved = dict(zip(targets, sources, strict=True))
    rest = (dim for dim in range(input.ndim) if dim not in sources)
    return _permuted(input, [moved[d] if d in moved else next(rest) for d in range(input.ndim)])


moveaxis = alias(movedim, "moveaxis")


@operator(tags=VIEW)
def expand(input: Tensor, *sizes: Dims, size: Dims | None = None) -> Tensor:
    """Repeat dimensions of size 1, and add leading ones, without a copy. -1 keeps a size."""
    given, old = shapes.as_ints(sizes if size is None else size), input._layout.shape
    added = len(given) - len(old)
    if added < 0 or any(
        n != 1 and new not in (-1, n) for n, new in zip(old, given[added:], strict=True)
    ):
        raise RuntimeError(
            f"expand: shape {old} cannot be expanded to {given}: only sizes of 1 can grow, and "
            "dimensions can only be added in front"
        )
    shape = given[:added] + tuple(
        n if new == -1 else new for n, new in zip(old, given[added:], strict=True)
    )
    shapes.check_size("expand", shape)
    return view_of(input) if shape == old else view_of(input, views.expand(shape=shape))


@operator(tags=VIEW)
def expand_as(input: Tensor, other: Tensor) -> Tensor:
    """Expand the tensor to the shape of `other`."""
    return expand(input, other.shape)


@operator(tags=VIEW)
def broadcast_to(input: Tensor, size: Dims) -> Tensor:
    """Expand the tensor to `size`."""
    return expand(input, size)


@operator(tags=VIEW)
def diagonal(input: Tensor, offset: int = 0, dim1: int = 0, dim2: int = 1) -> Tensor:
    """View a diagonal of two dimensions, as the last dimension."""
    first, second = wrap_dim(dim1, input.ndim), wrap_dim(dim2, input.ndim)
    if first == second:
        raise RuntimeError(f"diagonal: the dimensions cannot be identical, got {dim1} and {dim2}")
    return view_of(input, views.diagonal(offset=offset, dim1=first, dim2=second))


@operator(tags=VIEW)
def unfold(input: Tensor, dimension: int, size: int, step: int) -> Tensor:
    """View all windows of `size` entries, `step` apart, with their contents as the last dimension."""
    dim = wrap_dim(dimension, input.ndim)
    length = input.shape[dim] if input.ndim else 1
    if not 0 <= size <= length or step < 1:
        raise RuntimeError(
            f"unfold: windows of size {size} and step {step} do not fit dimension {dim} of shape "
            f"{tuple(input.shape)}; the size may be at most {length}, and the step must be positive"
        )
    if not input.ndim:
        return unsqueeze(input, 0)[:size]
    return view_of(input, views.unfold(dim=dim, size=size, step=step))


def strided_layout(
    input: Tensor, size: Sequence[int], stride: Sequence[int] | None, storage_offset: int | None
) -> Layout:
    """Return the layout that `as_strided` is asked for, if that lies in the tensor's storage."""
    shape = shapes.as_ints(size)
    strides = dense_strides(shape) if stride is None else shapes.as_ints(stride)
    shapes.check_size("as_strided", shape)
    if len(shape) != len(strides) or min((*strides, storage_offset or 0)) < 0:
        raise RuntimeError(
            f"as_strided: size {shape} needs as many strides, and neither strides nor the offset "
            f"can be negative; got strides {strides} and offset {storage_offset}"
        )
    layout = input._layout.viewed(shape, strides)
    if storage_offset is not None:
        start = viewing.storage_start("as_strided", input)
        if storage_offset < start and 0 not in shape:
            raise RuntimeError(
                f"as_strided: storage offset {storage_offset} reaches outside a differentiated "
                f"argument, or one of make_fx, that begins at {start}. Pass the whole base, and "
                "slice it inside the function."
            )
        layout = layout.but(offset=storage_offset - start, shifts=())
    if layout.strided:
        viewing.check_in_bounds("as_strided", input, layout)
    return layout


def _strays(part: Layout, whole: Layout, depth: int) -> np.ndarray[Any, Any]:
    """Return the places of `part` that `whole` lacks, in the first example of the outer `depth` maps."""
    (shape, strides), (outer, steps) = (
        (sizes[depth:], spacing[depth:]) for sizes, spacing in (part.physical(), whole.physical())
    )
    ahead = part.offset - whole.offset
    is_dense = is_packed(outer, steps, memory_order(steps))
    if is_dense and 0 <= ahead <= extent(outer, steps) - extent(shape, strides):
        return np.zeros(0, np.int64)
    return np.setdiff1d(positions(shape, strides) + ahead, positions(outer, steps))


def _meets_others(part: Layout, example: Layout) -> bool:
    """Return whether a view has an element that only other examples of `example`'s map have."""
    depth, step = len(example.mapped), example.mapped[-1][1]
    strays = _strays(part, example, depth)
    if not strays.size or not step:
        return False
    return bool(np.isin(strays % step, positions(example.shape, example.strides) % step).any())


def _leaves(part: Layout, example: Layout, ahead: Any) -> Any:
    """Return for each offset from an example whether a view there has an element that it lacks."""
    shape, strides = (x[len(example.mapped) :] for x in part.physical())
    places = ahead[..., None] + positions(shape, strides).ravel()
    xp = places.__array_namespace__()
    return ~xp.isin(places, positions(example.shape, example.strides)).all(-1)


def _check_keeps_to_examples(source: Layout, layout: Layout) -> None:
    if layout.shifts is source.shifts and not _strays(layout, source, len(layout.mapped)).size:
        return
    message = (
        f"as_strided: size {layout.shape} and strides {layout.strides} may reach another example of the "
        f"vmap, from one with shape {source.shape} and strides {source.strides}. Use the example's own "
        "stride(), or clone it first."
    )
    examples = [x for x in layout.examples[: len(layout.mapped)] if x.dtype is layout.dtype]
    if len(examples) < len(layout.mapped):
        raise RuntimeError(message)
    for example in examples:
        if verdict := facts.observe_layouts(_meets_others, layout, example):
            raise RuntimeError(message)
        if verdict is None:  # the offset is batched or traced
            shifts = (*layout.shifts, *((index, -stride) for index, stride in example.shifts))
            ahead = views.offset_value(
                layout.but(offset=layout.offset - example.offset, shifts=shifts)
            )
            checks.check(ahead, functools.partial(_leaves, layout, example), RuntimeError, message)


@operator(inplace=True, tags=VIEW + READS_STRIDES)
def as_strided(
    input: Tensor,
    size: Sequence[int],
    stride: Sequence[int] | None = None,
    storage_offset: int | None = None,
) -> Tensor:
    """View any part of the tensor's storage.

    Under `vmap`, offsets count from each example's place, and reaching another example raises.
    """
    layout = strided_layout(input, size, stride, storage_offset)
    if layout.mapped and 0 not in layout.physical()[0]:
        _check_keeps_to_examples(input._layout, layout)
    return viewing.view_at(input, layout)
