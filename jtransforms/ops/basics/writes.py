"""Copies, fills and resizing."""

from __future__ import annotations

from jtransforms.base import shapes
from jtransforms.base.types import Dims
from jtransforms.core import values
from jtransforms.core.state import state
from jtransforms.dispatch.apply import copied
from jtransforms.dispatch.operator import Operand, operator
from jtransforms.dispatch.tags import INPLACE, MAY_ALIAS, POINTWISE, VIEW
from jtransforms.ops.views.shaping import as_strided
from jtransforms.tensors import access, viewing, writing
from jtransforms.tensors.devices import MemoryFormat, memory_format, strides_for, suggested_format
from jtransforms.tensors.layout import is_packed
from jtransforms.tensors.tensor import Tensor, wrap
from jtransforms.tensors.views import kinds as views
from jtransforms.xla.tracing import is_tracing

_WRITE = POINTWISE + INPLACE
_CONTIGUOUS = memory_format.contiguous_format


@operator(tags=POINTWISE)
def clone(input: Tensor, *, memory_format: MemoryFormat | None = None) -> Tensor:
    """Return a copy with a storage of its own. The dimensions keep their order in memory."""
    return copied(input, strides_for(input._layout, memory_format))


@operator()
def is_contiguous(input: Tensor, memory_format: MemoryFormat = _CONTIGUOUS) -> bool:
    """Return whether the elements lie without gaps, in the order of `memory_format`."""
    layout = input._layout
    if memory_format.name.startswith("channels_last"):
        fits = input.ndim == (5 if memory_format.name.endswith("3d") else 4)
        return fits and is_packed(layout.shape, layout.strides, memory_format.order(input.ndim))
    return layout.is_contiguous


@operator(tags=MAY_ALIAS)
def contiguous(input: Tensor, memory_format: MemoryFormat = _CONTIGUOUS) -> Tensor:
    """Return the tensor itself if it is contiguous, and otherwise a copy that is."""
    if is_contiguous(input, memory_format):
        return input
    return copied(input, strides_for(input._layout, memory_format))


def is_same_view(first: Tensor, second: Tensor) -> bool:
    """Return whether two tensors show the same elements in the same places."""
    a, b = first._layout, second._layout
    if first._storage is not second._storage or first._gate is not second._gate:
        return False
    same_shifts = len(a.shifts) == len(b.shifts) and all(
        i is j and s == t for (i, s), (j, t) in zip(a.shifts, b.shifts, strict=True)
    )
    fields = ("shape", "strides", "offset", "dtype", "mapped", "conj", "neg")
    return (
        a.strided
        and b.strided
        and same_shifts
        and all(getattr(a, f) == getattr(b, f) for f in fields)
    )


@operator(tags=_WRITE)
def copy_(input: Tensor, src: Operand, non_blocking: bool = False) -> Tensor:
    """Write `src`, broadcast and converted, into the tensor. JAX never blocks on a copy."""
    if not isinstance(src, Tensor):
        writing.write(input, src, "copy_")
    elif not is_same_view(input, src):  # `x[i] += y` ends by assigning the view to itself
        shapes.check_broadcasts_to("copy_", src._layout.shape, input._layout.shape)
        writing.write(input, access.read(src), "copy_")
    return input


@operator(tags=_WRITE)
def fill_(input: Tensor, value: Operand) -> Tensor:
    """Set every element to a number, or to the value of a 0-d tensor."""
    if isinstance(value, Tensor) and value.ndim:
        raise RuntimeError(f"fill_ needs a number or a 0-d tensor, got shape {tuple(value.shape)}")
    writing.write(input, access.value_of(value), "fill_")
    return input


@operator(method=False, tags=POINTWISE)
def fill(input: Tensor, value: Operand) -> Tensor:
    """Return a tensor like `input` that holds `value` everywhere."""
    blank = wrap(values.zeros_like(input._layout), strides_for(input._layout, None))
    return fill_(blank, value)


@operator(tags=_WRITE)
def zero_(input: Tensor) -> Tensor:
    """Set every element to zero."""
    writing.write(input, 0, "zero_")
    return input


@operator(tags=VIEW + INPLACE)
def resize_(
    input: Tensor, *sizes: Dims, size: Dims | None = None, memory_format: MemoryFormat = _CONTIGUOUS
) -> Tensor:
    """Give the tensor a new shape over the same storage, which grows with zeros if it must."""
    shape = shapes.as_ints(sizes if size is None else size)
    order = list(memory_format.order(len(shape)))
    if order == sorted(order):
        return viewing.resize("resize_", input, shape)
    viewing.resize("resize_", input, tuple(shape[dim] for dim in order))
    step = views.permute(dims=values.inverse_permutation(order))
    return viewing.rebind("resize_", input, viewing.view_of(input, step))


@operator(tags=VIEW + INPLACE)
def resize_as_(
    input: Tensor, other: Tensor, *, memory_format: MemoryFormat = _CONTIGUOUS
) -> Tensor:
    """Resize the tensor to the shape of `other`. See `resize_`."""
    if memory_format is MemoryFormat.preserve_format:
        memory_format = suggested_format(other._layout)
    return resize_(input, other.shape, memory_format=memory_format)


@operator(tags=VIEW + INPLACE)
def set_(
    input: Tensor,
    source: Tensor | None = None,
    storage_offset: int | None = None,
    size: Dims | None = None,
    stride: Dims | None = None,
) -> Tensor:
    """Make this handle view `source`, or a part of its storage, or without one a new empty storage."""
    if state.levels or is_tracing():
        raise RuntimeError("set_ is not allowed inside a transform. Use copy_, or bind a new name.")
    if (size is None) != (storage_offset is None) or (size is None and stride is not None):
        raise TypeError("set_: give storage_offset and size together, with or without stride")
    if source is None:
        source = wrap(values.full((0,), False, input.dtype))
    if source.dtype is not input.dtype:
        raise RuntimeError(f"set_: cannot set a tensor of {input.dtype} to one of {source.dtype}")
    if size is not None and storage_offset is not None:
        if not source._layout.is_contiguous:
            raise RuntimeError("set_: with a size, the source must be contiguous")
        strides = shapes.as_ints(stride) if stride else None
        start = source.storage_offset() + storage_offset
        source = as_strided(source, shapes.as_ints(size), strides, start)
    viewing.rebind("set_", input, source)
    input._base = None
    return input


@operator()
def is_set_to(input: Tensor, tensor: Tensor) -> bool:
    """Return whether two tensors show the same elements of one storage in the same places."""
    access.settle(input)
    access.settle(tensor)
    return is_same_view(input, tensor)
