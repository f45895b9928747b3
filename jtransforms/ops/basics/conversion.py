"""Conversions between dtypes and devices, and out of tensors into Python, NumPy and JAX."""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import Any

import jax
import numpy as np

from jtransforms.base import dtypes
from jtransforms.base.dtypes import DType
from jtransforms.base.types import Value
from jtransforms.core import checks, history, values
from jtransforms.core.agreement import agreed
from jtransforms.core.primitive import Wrapper, unshared
from jtransforms.core.state import bar_shortcut, state
from jtransforms.dispatch.apply import apply
from jtransforms.dispatch.operator import attach, attribute, operator
from jtransforms.dispatch.placing import home_for, note_home
from jtransforms.dispatch.tags import HOST, MAY_ALIAS, MOVING, POINTWISE
from jtransforms.tensors import access, convert, devices, facts, symbols, viewing
from jtransforms.tensors.devices import MemoryFormat, suggested_format
from jtransforms.tensors.pytree import refuse_live
from jtransforms.tensors.tensor import Tensor, wrap
from jtransforms.tensors.views import kinds as views
from jtransforms.xla.placement import has_many_places, sole_device
from jtransforms.xla.tracing import is_tracing

_KEEP_TENSOR = "Keep it as a tensor, and return it from the transformed function."
_BRANCH = "For data-dependent control flow, use jt.cond, jt.while_loop or jt.where."


@operator(tags=POINTWISE + MOVING + MAY_ALIAS)
def to(
    input: Tensor,
    *targets: Any,
    dtype: Any = None,
    device: Any = None,
    non_blocking: bool = False,
    copy: bool = False,
    memory_format: MemoryFormat | None = None,
) -> Tensor:
    """Convert to a dtype, a device, or those of another tensor. Copies only if it must."""
    flags = [target for target in targets if isinstance(target, bool)]
    copy = copy or any(flags[1:])
    for target in targets:
        if (other := convert.as_array_like(target)) is not NotImplemented:
            dtype, device = other.dtype, device_like(other)
        elif isinstance(target, (str, int, jax.Device)) or type(target).__name__ == "device":
            device = device if isinstance(target, bool) else target
        elif target is not None:
            dtype = target
    if dtype is not None:
        dtype = dtypes.canonical(dtype)
    layout = input._layout
    keeps_format = memory_format in (None, MemoryFormat.preserve_format, suggested_format(layout))
    stays = device is None or devices.jax_device(device) == input.device.jax()
    if dtype in (None, layout.dtype) and stays and keeps_format and not copy:
        return input
    value = history.copy_of(access.read(input))
    value = unshared(value) if dtype in (None, layout.dtype) else values.cast(value, dtype)
    result = wrap(devices.moved_to(value, device), devices.strides_for(layout, memory_format))
    if is_tracing() and has_many_places():
        note_home(result, access.locate(input).home if stays else home_for(device))
    return result


def converted(tensor: Tensor, dtype: DType) -> Tensor:
    """Return the tensor itself if it has this dtype, and else a contiguous copy that has."""
    return tensor if tensor.dtype is dtype else apply(values.cast_p, tensor, dtype=dtype.dtype)


def _conversion(name: str, dtype: DType) -> None:
    def convert(input: Tensor, *, memory_format: MemoryFormat | None = None) -> Tensor:
        return to(input, dtype=dtype, memory_format=memory_format)

    convert.__doc__ = f"Convert to {dtype.name}."
    operator(name=name, tags=POINTWISE)(convert)


for _name, _dtype in {
    "bool": dtypes.bool,
    "byte": dtypes.uint8,
    "char": dtypes.int8,
    "short": dtypes.int16,
    "int": dtypes.int32,
    "long": dtypes.int64,
    "half": dtypes.float16,
    "bfloat16": dtypes.bfloat16,
    "float": dtypes.float32,
    "double": dtypes.float64,
    "cfloat": dtypes.complex64,
    "cdouble": dtypes.complex128,
}.items():
    _conversion(_name, _dtype)


@operator(tags=MOVING)
def type_as(input: Tensor, other: Tensor) -> Tensor:
    """Convert to the dtype and the device of `other`."""
    return to(input, dtype=other.dtype, device=device_like(other))


def device_like(input: Tensor) -> Any:
    """Return a tensor's `jax.Device`, or `None` if it has several or there is no choice."""
    bar_shortcut()
    return sole_device(access.locate(input).home) if type(input) is Tensor else None


@operator(tags=POINTWISE + MOVING)
def cpu(input: Tensor) -> Tensor:
    """Move to the CPU."""
    return to(input, device="cpu")


@operator(tags=POINTWISE + MOVING)
def cuda(input: Tensor, device: Any = None, non_blocking: bool = False) -> Tensor:
    """Move to a GPU."""
    return to(input, device="cuda" if device is None else device)


@attribute("device")
def _device(input: Tensor) -> devices.device:
    """Where the tensor lives."""
    bar_shortcut()
    return devices.device_at(access.locate(input).home)


@attribute("is_cuda")
def _is_cuda(input: Tensor) -> bool:
    """Whether the tensor lives on a GPU."""
    return _device(input).type == "cuda"


@attribute("is_cpu")
def _is_cpu(input: Tensor) -> bool:
    """Whether the tensor lives on the CPU."""
    return _device(input).type == "cpu"


@attribute("layout")
def _layout(input: Tensor) -> devices.layout:
    """How the elements are arranged."""
    return devices.layout.strided


@attribute("itemsize")
def _itemsize(input: Tensor) -> int:
    """The bytes in one element."""
    return input.dtype.itemsize


@attribute("nbytes")
def _nbytes(input: Tensor) -> int:
    """The bytes in all elements."""
    return numel(input) * input.dtype.itemsize


@operator()
def element_size(input: Tensor) -> int:
    """Return the bytes in one element."""
    return input.dtype.itemsize


@operator()
def numel(input: Tensor) -> int:
    """Return the number of elements."""
    return math.prod(input._layout.shape)


attach("nelement", numel)


@operator()
def is_floating_point(input: Tensor) -> bool:
    """Return whether the elements are real floating-point numbers."""
    return input.dtype.is_floating_point


@operator()
def is_complex(input: Tensor) -> bool:
    """Return whether the elements are complex."""
    return input.dtype.is_complex


@operator()
def is_signed(input: Tensor) -> bool:
    """Return whether the elements can be negative."""
    return input.dtype.is_signed


def is_tensor(obj: object) -> bool:
    """Return whether `obj` is a tensor."""
    return isinstance(obj, Tensor)


@operator()
def storage_offset(input: Tensor) -> int:
    """Return the position of the first element in the storage."""
    start = viewing.storage_start("storage_offset", input)
    if (known := facts.known_offset(input._layout)) is not None:
        return start + known
    offset = views.offset_value(input._layout)
    return start + int(
        checks.to_host(offset, "storage_offset()", "Compute it outside the transform.")
    )


def _element(
    input: Tensor,
    action: str,
    way_out: str,
    error: type[Exception] = RuntimeError,
    is_test: bool = False,
) -> Value:
    if numel(input) != 1:
        raise error(
            f"{action} needs exactly one element, but the tensor has shape {tuple(input.shape)}; "
            "with more or fewer it is ambiguous. Reduce it first, as with .sum() or .any()."
        )
    value = access.read(input)
    if is_test and not checks.is_known(value):
        value = values.cast(value, dtypes.bool)
    return agreed(value, action, way_out, is_test)


def _scalar(input: Tensor, action: str, way_out: str, *options: Any) -> Any:
    return checks.to_host(_element(input, action, way_out, *options), action, way_out).item()


@operator(tags=HOST)
def item(input: Tensor) -> Any:
    """Return the one element as a Python number."""
    way_out = f"{_KEEP_TENSOR} {_BRANCH}"
    value = _element(input, ".item()", way_out)
    is_real = input.dtype.is_floating_point or (
        input.dtype.category == dtypes.INTEGRAL and input.dtype is not dtypes.uint64
    )
    if is_real and not checks.is_known(value) and state.region and state.region.can_assume():
        return symbols.number_in(state.script, value)
    return checks.to_host(value, ".item()", way_out).item()


@operator(tags=HOST)
def is_nonzero(input: Tensor) -> bool:
    """Return the truth of the one element."""
    return bool(_scalar(input, "A truth test (if, while, and, or)", _BRANCH, RuntimeError, True))


attach("__bool__", is_nonzero)


def _number_protocol(kind: Callable[[Any], Any]) -> None:
    def convert(input: Tensor) -> Any:
        return kind(_scalar(input, f"{kind.__name__}(), like .item(),", _KEEP_TENSOR, ValueError))

    operator(name=f"__{kind.__name__}__", tags=HOST)(convert)


for _kind in (int, float, complex):
    _number_protocol(_kind)


@operator(name="__index__", tags=HOST)
def _index(input: Tensor) -> int:
    if input.dtype.category >= dtypes.FLOATING or numel(input) != 1:
        raise TypeError("only an integer tensor with one element can be converted to an index")
    return int(_scalar(input, "Use as a Python integer, like .item(),", _KEEP_TENSOR))


@operator(tags=HOST)
def tolist(input: Tensor) -> Any:
    """Return the elements as nested lists of Python numbers."""
    return checks.to_host(access.read(input), ".tolist()", _KEEP_TENSOR).tolist()


@operator(tags=HOST)
def numpy(input: Tensor, *, force: bool = False) -> np.ndarray[Any, Any]:
    """Return the current values as a read-only NumPy array. `force` detaches first.

    It is read-only because a write to it could not reach the tensor.
    """
    value = access.read(input)
    if not force and history.is_tracked(value):
        refuse_live("Calling .numpy() without .detach()")
    way_out = f"{_KEEP_TENSOR} To run JAX code on it, use jt.call_jax."
    return checks.to_host(value, "Conversion to NumPy", way_out)


# Matplotlib looks for this name. Without it, it takes a tensor apart element by element.
attach("to_numpy", numpy)


@operator(name="__array__", tags=HOST)
def _array(input: Tensor, dtype: Any = None, copy: bool | None = None) -> np.ndarray[Any, Any]:
    return np.array(numpy(input), dtype, copy=copy)


@operator(name="jax", tags=HOST)
def to_jax(input: Tensor) -> jax.Array:
    """Return the current values as a `jax.Array`, without a copy. Later writes do not reach it."""
    value: jax.Array = access.read(input)
    if isinstance(value, Wrapper):
        refuse_live("Calling .jax()")
    return value
