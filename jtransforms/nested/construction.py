"""The constructors of nested tensors, and the conversions between layouts."""

from __future__ import annotations

import copyreg
import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from jtransforms.base import dtypes, shapes
from jtransforms.base.dtypes import DType
from jtransforms.base.types import Shape, Value
from jtransforms.core import checks, values
from jtransforms.core.errors import api_boundary
from jtransforms.core.primitive import is_concrete
from jtransforms.nested import buffers, jagged, tables
from jtransforms.nested.base import NestedTensor
from jtransforms.nested.jagged import JaggedTensor
from jtransforms.nested.rows import NOWHERE, Rows, running_total
from jtransforms.nested.strided import Geometry, StridedTensor, viewing_all
from jtransforms.nested.tables import check_components, derive
from jtransforms.tensors import access, convert, devices, viewing
from jtransforms.tensors.layout import extent
from jtransforms.tensors.tensor import Tensor, wrap

Layout = devices.layout


def wants_jagged(name: str, layout: Any) -> bool:
    """Return whether a `layout` argument asks for the jagged layout."""
    if layout is not None and not isinstance(layout, Layout):
        raise RuntimeError(f"{name}: layout must be jt.strided or jt.jagged, got {layout!r}")
    return layout is Layout.jagged


def dense_argument(name: str, data: Any) -> Tensor:
    """Convert an argument that may not be nested."""
    tensor = convert.to_tensor(data)
    if tensor.is_nested:
        raise RuntimeError(f"{name}: expected a dense tensor, got a nested one")
    return tensor


def _common_rank(name: str, sizes: Sequence[Shape]) -> int:
    for position, size in enumerate(sizes):
        if len(size) != len(sizes[0]):
            raise RuntimeError(
                f"{name}: all components must have the same number of dimensions, but component "
                f"{position} has shape {size} and component 0 has {sizes[0]}"
            )
    return len(sizes[0]) if sizes else 0


def _ragged_axis(name: str, sizes: Sequence[Shape]) -> int:
    """Return the one dimension in which the components differ, or 0 if there is none."""
    if not sizes or not sizes[0]:
        raise RuntimeError(
            f"{name}: the jagged layout needs at least one component, with at least one dimension. "
            "Use layout=jt.strided."
        )
    ragged: set[int] = set()
    for position, size in enumerate(sizes):
        ragged |= {axis for axis, n in enumerate(size) if n != sizes[0][axis]}
        if len(ragged) > 1:
            raise RuntimeError(
                f"{name}: the jagged layout has one ragged dimension, but with component {position} "
                f"of shape {size} the components differ in dimensions {sorted(ragged)}. Use "
                "layout=jt.strided."
            )
    return min(ragged, default=0)


def _from_list(
    name: str, parts: list[Tensor], dtype: DType | None, device: Any, is_jagged: bool
) -> NestedTensor:
    sizes = [part._layout.shape for part in parts]
    rank = _common_rank(name, sizes)
    if dtype is None and is_jagged:
        for position, part in enumerate(parts):
            if part.dtype is not parts[0].dtype:
                raise RuntimeError(
                    f"{name}: component {position} has type {part.dtype}, but component 0 has "
                    f"{parts[0].dtype}. Pass a dtype."
                )
    own = parts[0].dtype if parts else dtypes.get_default_dtype()
    dtype = own if dtype is None else dtypes.canonical(dtype)
    nested: NestedTensor
    if is_jagged:
        axis = _ragged_axis(name, sizes)
        rows = Rows.of_lengths(tables.constant([size[axis] for size in sizes]))
        parts = [part.movedim(axis, 0) for part in parts] if axis else parts
        nested = JaggedTensor._from_rows_first(
            buffers.joined(parts, dtype, rows.capacity), rows, axis + 1
        )
        nested = nested._with(nested._buffer.contiguous())
    else:
        geometry = Geometry.packed(sizes, rank)
        flat = [part.reshape(part.numel()) for part in parts] or [wrap(values.full((0,), 0, dtype))]
        nested = StridedTensor(buffers.joined(flat, dtype, geometry.numel), geometry)
    return nested if device is None else nested._with(nested._buffer.to(device=device))


def _components(name: str, data: Any, dtype: DType | None) -> list[Tensor]:
    if not isinstance(data, (list, tuple)):
        raise TypeError(f"{name}: expected a list of tensors, got {type(data).__name__}")
    dtype = None if dtype is None else dtypes.canonical(dtype)
    made = (x if isinstance(x, Tensor) else wrap(convert.to_value(x, dtype)) for x in data)
    return [dense_argument(name, tensor) for tensor in made]


@api_boundary
def nested_tensor(
    tensor_list: Sequence[Any],
    *,
    dtype: DType | None = None,
    layout: Layout | None = None,
    device: Any = None,
    requires_grad: bool = False,
    pin_memory: bool = False,
) -> NestedTensor:
    """Copy tensors, arrays or lists of one rank into a nested tensor, strided by default.

    As with `jt.tensor`, the copy is a constant to `grad`. `as_nested_tensor` keeps derivatives.
    """
    name = "nested_tensor"
    if pin_memory:
        raise NotImplementedError(f"{name}: XLA owns the memory, so it cannot be pinned")
    parts = [viewing.detached(part) for part in _components(name, tensor_list, dtype)]
    made = _from_list(name, parts, dtype, device, wants_jagged(name, layout))
    made._buffer.requires_grad_(requires_grad)
    return made


@api_boundary
def as_nested_tensor(
    ts: Tensor | Sequence[Tensor],
    dtype: DType | None = None,
    device: Any = None,
    layout: Layout | None = None,
) -> NestedTensor:
    """Make a nested tensor that keeps the derivatives of its components.

    A list is copied. A contiguous dense tensor, whose first dimension is the batch, is viewed.
    """
    name = "as_nested_tensor"
    is_jagged = wants_jagged(name, layout)
    if not isinstance(ts, Tensor):
        return _from_list(name, _components(name, ts, dtype), dtype, device, is_jagged)
    source: Any = ts.to(dtype=dtype, device=device)
    if isinstance(source, NestedTensor):
        if layout in (None, source._kind):
            return source
        return to_jagged(source) if is_jagged else to_strided(source)
    if source.ndim < 2:
        raise RuntimeError(f"{name}: expected at least 2 dimensions, got shape {tuple(ts.shape)}")
    count, *size = source.shape
    if is_jagged:
        return from_dense(source.contiguous(), 1)
    geometry = Geometry.packed([tuple(size)] * count, len(size))
    return StridedTensor(source.contiguous().view(geometry.numel), geometry)


def from_dense(tensor: Tensor, dim: int) -> JaggedTensor:
    """Treat one dimension of a dense tensor as ragged."""
    count, length = len(tensor), tensor.size(dim)
    rows = Rows(tables.constant(np.arange(count + 1) * length), None, None, count * length, True)
    return JaggedTensor._from_rows_first(tensor.movedim(dim, 1).flatten(0, 1), rows, dim)


def to_jagged(nested: Any) -> JaggedTensor:
    """Return a strided tensor with at most one ragged dimension as a jagged one. It may copy."""
    sizes = nested._geometry.sizes
    axis = _ragged_axis("as_nested_tensor", sizes)
    if axis:
        moved = [part.movedim(axis, 0) for part in nested._components()]
        nested = viewing_all(moved, nested._buffer, len(sizes[0]))
    offsets = running_total(np, np.array([size[axis] for size in sizes]))
    buffer = nested._elements().view(int(offsets[-1]), *nested._geometry.sizes[0][1:])
    rows = Rows(tables.constant(offsets), None, None, len(buffer), True)
    return JaggedTensor._from_rows_first(buffer, rows, axis + 1)


def to_strided(nested: Any) -> StridedTensor:
    """Return a jagged tensor as a contiguous strided one. It may copy."""
    sizes = [tuple(size) for size in nested._shapes("The strided layout").tolist()]
    if nested._dim != 1:
        return viewing_all(nested._components(), nested._buffer, nested.ndim - 1)._packed()
    elements = nested._exact("The strided layout").contiguous().flatten()
    return StridedTensor(elements, Geometry.packed(sizes, nested.ndim - 1))


def integer_table(name: str, what: str, data: Any, rank: int = 1) -> Value:
    """Convert offsets or lengths to a table."""
    tensor = dense_argument(name, data)
    if tensor.ndim != rank or (tensor.dtype.category != dtypes.INTEGRAL and tensor.numel()):
        raise RuntimeError(
            f"{name}: {what} must be a {rank}-D tensor of integers, got shape {tuple(tensor.shape)} "
            f"and type {tensor.dtype}"
        )
    value = access.read(tensor)
    if is_concrete(value):
        return tables.constant(np.asarray(value))
    return values.cast(value, dtypes.int64)


def _is_negative(xp: Any, entries: Any) -> Any:
    return entries < 0


def _starts_below_zero(xp: Any, offsets: Any) -> Any:
    return offsets[: max(offsets.shape[0] - 1, 1)] < 0


def _decreases(xp: Any, offsets: Any) -> Any:
    return offsets[1:] < offsets[:-1]


def _ends_past(xp: Any, offsets: Any, count: Any) -> Any:
    return offsets[min(offsets.shape[0] - 1, 1) :] > count


def _runs_past(xp: Any, offsets: Any, lengths: Any, count: Any) -> Any:
    return lengths > count - offsets[:-1]


def _runs_into_next(xp: Any, offsets: Any, lengths: Any) -> Any:
    return lengths[:-1] > offsets[1:-1] - offsets[:-2]


def _check_rows(name: str, offsets: Value, lengths: Value, count: int) -> None:
    def refuse(test: tables.Formula, fault: str, *given: Value) -> None:
        message = f"{name}: component {{}} {fault}"
        check_components(test, *given, error=RuntimeError, message=message)

    too_far, limit = f"reaches past the end of the {count} rows of values", tables.constant(count)
    if lengths is not None:
        refuse(_is_negative, "has a negative length", lengths)
    refuse(_starts_below_zero, "starts at a negative offset", offsets)
    refuse(_decreases, "ends before it starts: the offsets must not decrease", offsets)
    if lengths is None:
        refuse(_ends_past, too_far, offsets, limit)
    else:
        refuse(_runs_past, too_far, offsets, lengths, limit)
        refuse(_runs_into_next, "overlaps the next one", offsets, lengths)


@api_boundary
def nested_tensor_from_jagged(
    values: Tensor,
    offsets: Tensor | None = None,
    lengths: Tensor | None = None,
    jagged_dim: int | None = None,
    min_seqlen: int | None = None,
    max_seqlen: int | None = None,
) -> JaggedTensor:
    """View `values` as a jagged tensor. Later writes to `offsets` and `lengths` do not reach it.

    Args:
        values: The components, joined along their ragged dimension.
        offsets: Where each component starts, and where the last one ends.
        lengths: The components' lengths. With `offsets` too, there may be gaps between them.
        jagged_dim: The ragged dimension of the result, 1 by default.
        min_seqlen: A promise about the shortest component, which is checked.
        max_seqlen: A promise about the longest component, which is checked.
    """
    name, dim = "nested_tensor_from_jagged", 1 if jagged_dim is None else jagged_dim
    buffer = dense_argument(name, values)
    if not 1 <= dim <= buffer.ndim:
        raise ValueError(
            f"{name}: jagged_dim must be from 1 to {buffer.ndim} for values of shape "
            f"{tuple(buffer.shape)}, got {dim}"
        )
    if offsets is None and lengths is None:
        raise RuntimeError(f"{name}: at least one of offsets and lengths is required")
    sizes = None if lengths is None else integer_table(name, "lengths", lengths)
    bounds = (
        derive(running_total, sizes) if offsets is None else integer_table(name, "offsets", offsets)
    )
    if not bounds.shape[0] or (sizes is not None and sizes.shape[0] != bounds.shape[0] - 1):
        raise RuntimeError(
            f"{name}: offsets needs one more entry than there are components, got {bounds.shape[0]}"
        )
    _check_rows(name, bounds, sizes, buffer.size(dim - 1))
    if min_seqlen is not None or max_seqlen is not None:
        low, high = min_seqlen or 0, NOWHERE if max_seqlen is None else max_seqlen
        message = (
            f"{name}: the length {{}} is outside min_seqlen={min_seqlen}, max_seqlen={max_seqlen}"
        )
        every = Rows(bounds, sizes, None, 0, False).sizes()
        checks.check(every, lambda n: (n < low) | (n > high), RuntimeError, message)
    return jagged.over(buffer, bounds, None if offsets is None else sizes, dim)


def _static(name: str, what: str, data: Any) -> list[Any]:
    entries = data.tolist() if hasattr(data, "tolist") else data
    try:
        return [shapes.as_ints([x] if what == "offsets" else list(x)) for x in entries]
    except TypeError:
        wanted = "an integer" if what == "offsets" else "a row of integers"
        raise RuntimeError(f"{name}: {what} needs {wanted} for each component") from None


@api_boundary
def nested_tensor_from_buffer(
    buffer: Tensor, sizes: Any, strides: Any = None, offsets: Any = None
) -> StridedTensor:
    """View a contiguous vector as a strided nested tensor.

    Args:
        buffer: Holds the elements.
        sizes: Each component's shape, as a table or a list.
        strides: Each component's strides. By default they are row-major.
        offsets: Where each component starts. By default they follow each other from 0.
    """
    name = "nested_tensor_from_buffer"
    buffer = dense_argument(name, buffer)
    if buffer.ndim != 1 or not buffer.is_contiguous():
        raise RuntimeError(
            f"{name}: the buffer must be 1-D and contiguous, got {buffer.ndim} dimensions of shape "
            f"{tuple(buffer.shape)} and strides {buffer.stride()}. Use buffer.contiguous().view(-1)."
        )
    table = _static(name, "sizes", sizes)
    is_table = getattr(sizes, "ndim", 0) == 2
    default = Geometry.packed(table, sizes.shape[1] if is_table else _common_rank(name, table))
    geometry = Geometry(
        default.sizes,
        default.strides if strides is None else tuple(_static(name, "strides", strides)),
        default.offsets if offsets is None else sum(_static(name, "offsets", offsets), ()),
        default.rank,
    )
    if not len(table) == len(geometry.strides) == len(geometry.offsets):
        raise RuntimeError(
            f"{name}: there are {len(table)} sizes, {len(geometry.strides)} strides and "
            f"{len(geometry.offsets)} offsets, but each component needs one of each"
        )
    for position, (size, steps, at) in enumerate(geometry.places()):
        fault = ""
        if len(steps) != len(size):
            fault = "needs one stride for each dimension"
        elif min((*size, *steps, at)) < 0:
            fault = "has a negative size, stride or offset"
        elif math.prod(size) >= 2**63:
            fault = "has so many elements that their number overflows int64"
        elif at + extent(size, steps) > len(buffer):
            fault = f"reaches past the end of the buffer of {len(buffer)} elements"
        if fault:
            raise RuntimeError(
                f"{name}: component {position} (size {size}, strides {steps}, offset {at}) {fault}"
            )
    return StridedTensor(viewing.view_of(buffer), geometry)


def _reduce_jagged(input: JaggedTensor) -> tuple[Any, ...]:
    return nested_tensor_from_jagged, (input._shown(), input.offsets(), input.lengths(), input._dim)


def _reduce_strided(input: StridedTensor) -> tuple[Any, ...]:
    geometry = input._geometry
    sizes, strides = input._table(geometry.sizes), input._table(geometry.strides)
    return nested_tensor_from_buffer, (input._buffer, sizes, strides, geometry.offsets)


copyreg.pickle(JaggedTensor, _reduce_jagged)
copyreg.pickle(StridedTensor, _reduce_strided)
