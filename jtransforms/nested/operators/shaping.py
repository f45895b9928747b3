"""Views that rearrange or split the dimensions of a nested tensor's components, and joins."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from typing import Any

from jtransforms.base import shapes
from jtransforms.base.types import Shape
from jtransforms.dispatch.apply import result_type
from jtransforms.nested.base import Call, Turned, handles
from jtransforms.nested.construction import as_nested_tensor
from jtransforms.nested.jagged import JaggedTensor, RaggedSize, gathered
from jtransforms.nested.operators.indexing import slice_batch, subscript
from jtransforms.nested.rows import Rows
from jtransforms.nested.strided import StridedTensor, viewing_all
from jtransforms.nested.tables import derive
from jtransforms.ops.arranging.joining import cat, stack
from jtransforms.ops.basics.creation import zeros_like
from jtransforms.ops.views.reinterpret import is_dtype
from jtransforms.tensors.layout import view_strides
from jtransforms.tensors.tensor import Tensor


def _each_view(x: Any, view: Callable[[Tensor], Tensor], rank: int) -> StridedTensor:
    """Take a view of each component. `rank` is that of the results."""
    return viewing_all([view(component) for component in x._components()], x._buffer, rank)


def _inner(call: Call, dim: int, rank: int) -> int:
    """Wrap a dimension that may not be the batch."""
    dim = shapes.wrap_dim(dim, rank)
    return dim or call.refuse("of the batch dimension")


@handles(
    Tensor.transpose, Tensor.swapaxes, Tensor.permute, Tensor.movedim, Tensor.mT, takes_turned=True
)
def _permute(call: Call) -> Any:
    x = call.input
    # A dense tensor whose sizes name its dimensions tells the order, and checks the arguments.
    labels = x._buffer.new_zeros(()).expand(*range(x.ndim))
    if isinstance(x, Turned):
        x, labels = x._inner, labels.movedim(0, x._batch)
    order = list(call.but(labels).run().shape)
    batch, axes = order.index(0), [dim - 1 for dim in order if dim]
    if isinstance(x, JaggedTensor):
        x = JaggedTensor(x._buffer.permute(axes), x._rows, axes.index(x._dim - 1) + 1)
    else:
        x = _each_view(x, lambda component: component.permute(axes), x.ndim - 1)
    return Turned(x, batch) if batch else x


@handles(Tensor.unsqueeze)
def _unsqueeze(call: Call) -> Any:
    x = call.input
    dim = _inner(call, call["dim"], x.ndim + 1)
    if isinstance(x, JaggedTensor):
        return JaggedTensor(x._buffer.unsqueeze(dim - 1), x._rows, x._dim + (dim <= x._dim))
    return _each_view(x, lambda component: component.unsqueeze(dim - 1), x.ndim)


@handles(Tensor.squeeze)
def _squeeze(call: Call) -> Any:
    x, sizes = call.input, call.input._regular_sizes()
    given = call["dims"] if call["dim"] is None else call["dim"]
    dims = range(1, x.ndim) if given is None else shapes.as_ints(given)
    dropped = [dim for dim in (_inner(call, d, x.ndim) for d in dims) if sizes[dim] == 1]
    axes = tuple(dim - 1 for dim in dropped)
    if isinstance(x, JaggedTensor):
        kept = [size for axis, size in enumerate(x._buffer.shape) if axis not in axes]
        return JaggedTensor(
            x._buffer.view(kept), x._rows, x._dim - sum(d < x._dim for d in dropped)
        )
    return _each_view(x, lambda part: part.squeeze(axes) if axes else part, x.ndim - 1 - len(axes))


def _reshaped(x: Any, shape_of: Callable[[Shape], Shape], rank: int, copies: bool) -> StridedTensor:
    """Give each component the shape that `shape_of` its old one says."""
    parts = x._components()
    targets = [shapes.infer_size(shape_of(part._layout.shape), part.numel()) for part in parts]
    if copies and any(
        view_strides(p._layout, t) is None for p, t in zip(parts, targets, strict=True)
    ):
        x = as_nested_tensor(x, layout=StridedTensor._kind)._packed().clone()
        parts = x._components()
    return viewing_all([p.view(t) for p, t in zip(parts, targets, strict=True)], x._buffer, rank)


@handles(Tensor.flatten)
def _flatten(call: Call) -> Any:
    x = call.input
    start, end = (shapes.wrap_dim(call[name], x.ndim) for name in ("start_dim", "end_dim"))
    if start > end:
        raise RuntimeError(f"flatten: start_dim {start} cannot come after end_dim {end}")
    if start == end:
        return x
    if start == 0:  # the components join into one dense tensor
        if isinstance(x, JaggedTensor) and x._dim == 1:
            return x._exact("flatten").flatten(0, end - 1)
        if None in x._regular_sizes()[end + 1 :]:
            call.refuse("of the batch without every ragged dimension")
        flat = as_nested_tensor(x, layout=StridedTensor._kind)._elements()
        return flat.view(-1, *x._regular_sizes()[end + 1 :])
    if isinstance(x, JaggedTensor) and not start <= x._dim <= end:
        dim = x._dim - (end - start) * (end < x._dim)
        return JaggedTensor(x._buffer.flatten(start - 1, end - 1), x._rows, dim)
    if isinstance(x, JaggedTensor) and x._dim == start:
        factor = math.prod(x._buffer.shape[start:end])
        offsets, lengths, window = (
            t if t is None else derive(_times, t, sizes=(factor,)) for t in x._rows.tables
        )
        rows = Rows(offsets, lengths, window, x._rows.capacity * factor, x._rows.packed)
        return JaggedTensor(x._buffer.flatten(start - 1, end - 1), rows, start)
    merged = lambda old: (*old[: start - 1], math.prod(old[start - 1 : end]), *old[end:])
    return _reshaped(x, merged, x.ndim - 1 - (end - start), copies=True)


def _times(xp: Any, table: Any, factor: int) -> Any:
    return table * factor


@handles(Tensor.unflatten)
def _unflatten(call: Call) -> Any:
    x, sizes = call.input, shapes.as_ints(call["sizes"])
    dim = _inner(call, call["dim"], x.ndim)
    if isinstance(x, JaggedTensor) and dim != x._dim:
        ragged = x._dim + (len(sizes) - 1) * (dim < x._dim)
        return JaggedTensor(x._buffer.unflatten(dim - 1, sizes), x._rows, ragged)
    return _each_view(x, lambda part: part.unflatten(dim - 1, sizes), x.ndim + len(sizes) - 2)


@handles(Tensor.view_as, copies=False)
@handles(Tensor.reshape_as, copies=True)
def _view_as(call: Call, copies: bool) -> Any:
    x, other = call.input, call["other"]
    if not (x.is_nested and other.is_nested):
        call.refuse("with a dense tensor")
    if not isinstance(other, StridedTensor):
        return _viewed(call, x, other.shape, copies)
    if len(other) != len(x):
        raise RuntimeError(f"{call.name}: {len(x)} components cannot become {len(other)}")
    remaining = iter(other._geometry.sizes)
    return _reshaped(x, lambda old: next(remaining), other.ndim - 1, copies)


@handles(Tensor.view, copies=False)
@handles(Tensor.reshape, copies=True)
def _view(call: Call, copies: bool) -> Any:
    given: Any = next((call[name] for name in ("sizes", "shape", "size") if call[name]), ())
    given = given[0] if len(given) == 1 and isinstance(given[0], Sequence) else given
    if call["dtype"] is not None or (len(given) == 1 and is_dtype(given[0])):
        call.refuse("as another dtype")
    return _viewed(call, call.input, given, copies)


def _viewed(call: Call, x: Any, given: Sequence[Any], copies: bool) -> Any:
    if isinstance(x, JaggedTensor):
        return _view_jagged(call, x, given, copies)
    batch, *sizes = shapes.as_ints(given) or (None,)
    if batch not in (-1, len(x)):
        call.refuse(f"to {tuple(given)}, which changes the batch,")

    def shape_of(old: Shape) -> Shape:  # as in PyTorch, -1 keeps the size at its position
        if sizes.count(-1) == 1:
            return tuple(sizes)
        return tuple(old[i] if n == -1 and i < len(old) else n for i, n in enumerate(sizes))

    return _reshaped(x, shape_of, len(sizes), copies)


def _view_jagged(call: Call, x: JaggedTensor, given: Sequence[Any], copies: bool) -> Any:
    old, rows = x._buffer.shape, x._rows
    if len(given) < 2 or given[0] not in (-1, len(x)):
        call.refuse(f"to {tuple(given)}, which changes the batch,")
    sizes = list(given[1:])
    marked = [axis for axis, size in enumerate(sizes) if isinstance(size, RaggedSize)]
    inferred = [axis for axis, size in enumerate(sizes) if size == -1]
    for axis in marked:
        rows.check_sizes(call.name, sizes[axis].rows)
    if len(marked) > 1 or not (marked or inferred):
        raise RuntimeError(
            f"{call.name}: the shape {tuple(given)} must keep the ragged dimension of a nested tensor "
            f"of shape {x._describe()}, as -1 or as its entry in .shape"
        )
    axis = (marked or [axis for axis in inferred if axis == x._dim - 1] or inferred)[0]
    before = shapes.infer_size(shapes.as_ints(sizes[:axis]), math.prod(old[: x._dim - 1]))
    after = shapes.infer_size(shapes.as_ints(sizes[axis + 1 :]), math.prod(old[x._dim :]))
    shape = (*before, rows.capacity, *after)
    return JaggedTensor(
        x._buffer.reshape(shape) if copies else x._buffer.view(shape), rows, axis + 1
    )


@handles(Tensor.expand, Tensor.expand_as, Tensor.broadcast_to)
def _expand(call: Call) -> Any:
    x, other = call.input, call["other"]
    if not x.is_nested:
        return zeros_like(other, dtype=x.dtype).copy_(x)
    if not isinstance(x, JaggedTensor) or isinstance(other, StridedTensor):
        call.refuse()
    given = other.shape if other is not None else call["sizes"] or call["size"]
    given = list(given[0] if len(given) == 1 and isinstance(given[0], Sequence) else given)
    is_kept = len(given) == x.ndim and given[0] in (-1, len(x))
    if not is_kept or not (isinstance(given[x._dim], RaggedSize) or given[x._dim] == -1):
        call.refuse(f"to {tuple(given)}")
    if isinstance(given[x._dim], RaggedSize):
        x._rows.check_sizes(call.name, given[x._dim].rows)
    given[x._dim] = -1
    return x._with(x._buffer.expand(given[1:]))


@handles(Tensor.__iter__)
def _iterate(call: Call) -> Any:
    return iter(call.input._components())


@handles(Tensor.unbind)
def _unbind(call: Call) -> Any:
    x = call.input
    dim = shapes.wrap_dim(call["dim"], x.ndim)
    if dim == 0:
        return x._components()
    size = x._regular_sizes()[dim]
    if size is None:
        call.refuse("of a ragged dimension")
    return tuple(subscript(x, (*[slice(None)] * dim, i)) for i in range(size))


@handles(Tensor.chunk, Tensor.split, Tensor.split_with_sizes, Tensor.tensor_split)
def _split(call: Call) -> Any:
    x = call.input
    dim = shapes.wrap_dim(call["dim"], x.ndim)
    size = x._regular_sizes()[dim]
    if size is None:
        call.refuse("of a ragged dimension")
    if dim and isinstance(x, JaggedTensor):
        return tuple(map(x._with, call.but(x._buffer, dim=dim - 1).run()))
    # The pieces of a dense vector tell the bounds.
    vector = x._buffer.new_zeros(size)
    cuts = [(p.storage_offset(), len(p)) for p in call.but(vector, dim=0).run()]
    if dim == 0:
        return tuple(slice_batch(x, slice(at, at + count)) for at, count in cuts)
    return tuple(subscript(x, (*[slice(None)] * dim, slice(at, at + count))) for at, count in cuts)


def _side_by_side(xp: Any, *given: Any) -> Any:
    *vectors, shifts, by_component = given
    moved = [vector + shift for vector, shift in zip(vectors, shifts, strict=True)]
    if by_component:
        return xp.stack(moved, 1).reshape(len(moved) * moved[0].shape[0])
    return xp.concatenate(moved)


def _every(xp: Any, offsets: Any, step: int) -> Any:
    return offsets[::step]


def _cat_rows(parts: Sequence[JaggedTensor], within: bool) -> JaggedTensor:
    """Join along the batch, or `within` each component along the ragged dimension."""
    first = parts[0]
    source = cat([part._rows_first() for part in parts])
    bases = [0]
    for part in parts[:-1]:
        bases.append(bases[-1] + part._rows.capacity)
    starts = derive(_side_by_side, *(x._rows.starts() for x in parts), sizes=(tuple(bases), within))
    unmoved = (0,) * len(parts)
    lengths = derive(_side_by_side, *(x._rows.sizes() for x in parts), sizes=(unmoved, within))
    result = gathered(source, starts, lengths, first._dim, len(source))
    if not within:
        return result
    rows = result._rows
    offsets = derive(_every, rows.offsets, sizes=(len(parts),))
    return JaggedTensor(
        result._buffer, Rows(offsets, None, rows.window, rows.capacity, True), first._dim
    )


def _parts(call: Call) -> Any:
    parts = call["tensors"]
    if isinstance(parts, Tensor) or len({type(part) for part in parts}) > 1:
        call.refuse("of tensors that are not all nested, with one layout,")
    return parts


@handles(stack)
def _stack(call: Call) -> Any:
    parts = _parts(call)
    dim = _inner(call, call["dim"], parts[0].ndim + 1)
    return cat([part.unsqueeze(dim) for part in parts], dim)


@handles(cat)
def _cat(call: Call) -> Any:
    parts = _parts(call)
    first = parts[0]
    dim = shapes.wrap_dim(call["dim"], first.ndim)
    is_jagged = isinstance(first, JaggedTensor)
    others: Callable[[Any], Any] = lambda x: [
        n for d, n in enumerate(x._regular_sizes()) if d != dim and (is_jagged or not d)
    ]
    if any(x.ndim != first.ndim or others(x) != others(first) for x in parts):
        listed = " and ".join(part._describe() for part in parts)
        raise RuntimeError(
            f"cat: nested tensors of shapes {listed} cannot join along dimension {dim}"
        )
    if is_jagged and dim in (0, first._dim):
        return _cat_rows(parts, within=dim != 0)
    if is_jagged:
        return first._with(cat([x._placed_as("cat", first._rows) for x in parts], dim - 1))
    columns = [part._components() for part in parts]
    if dim == 0:
        return as_nested_tensor([c for column in columns for c in column], result_type(*parts))
    return as_nested_tensor([cat(row, dim - 1) for row in zip(*columns, strict=True)])
