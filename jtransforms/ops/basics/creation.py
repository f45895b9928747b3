"""Functions that make tensors."""

from __future__ import annotations

from typing import Any, Unpack

import jax
import numpy as np

from jtransforms.base import dtypes, shapes
from jtransforms.base.dtypes import DType
from jtransforms.base.types import Dims, Shape
from jtransforms.core import history, values
from jtransforms.core.primitive import is_concrete, unshared
from jtransforms.dispatch.apply import result_type
from jtransforms.dispatch.operator import Operand, operator
from jtransforms.dispatch.tags import FACTORY, LIKE, TAKES_NUMBERS
from jtransforms.ops.basics.conversion import device_like, to
from jtransforms.ops.views.shaping import as_strided
from jtransforms.tensors import access, convert
from jtransforms.tensors.devices import (
    FactoryOptions,
    MemoryFormat,
    at_home,
    full_at,
    placed,
    strides_for,
)
from jtransforms.tensors.layout import dense_strides, extent, preserved_strides
from jtransforms.tensors.tensor import Tensor, wrap


def _native(data: Any) -> Any:
    """Convert another library's tensor, which has strides of its own. Leave the rest."""
    tensor = (
        NotImplemented if isinstance(data, (np.ndarray, jax.Array)) else convert.as_array_like(data)
    )
    return data if tensor is NotImplemented else tensor


def _number_type(data: Any) -> DType | None:
    """Return the default type for a tensor that stands for a Python number."""
    return result_type(data) if type(data) is Tensor and data._storage.is_number else None


def _strides_like(data: Any) -> Shape | None:
    """Return the strides of a copy that keeps the order of an array's dimensions."""
    if isinstance(data, Tensor):
        return preserved_strides(data._layout)
    return convert.strides_of_host(data) if isinstance(data, np.ndarray) else None


@operator(method=False, tags=FACTORY + TAKES_NUMBERS)
def tensor(data: Any, *, dtype: DType | None = None, **options: Unpack[FactoryOptions]) -> Tensor:
    """Copy numbers, arrays or nested sequences of them into a tensor without derivative history."""
    data = _native(data)
    value = history.detach(convert.to_value(data, dtype or _number_type(data)))
    value = unshared(value) if isinstance(data, (Tensor, jax.Array)) else value
    return wrap(placed(value, options), _strides_like(data))


@operator(method=False, tags=FACTORY + TAKES_NUMBERS)
def as_tensor(data: Any, dtype: DType | None = None, device: Any = None) -> Tensor:
    """Convert to a tensor, keeping derivative history. NumPy data is copied, a `jax.Array` is not."""
    if isinstance(data := _native(data), Tensor):
        number_type = _number_type(data)
        return to(data, dtype=dtype or number_type, device=device, copy=bool(number_type))
    return to(wrap(convert.to_value(data, dtype), _strides_like(data)), device=device)


@operator(method=False, tags=FACTORY)
def asarray(
    obj: Any,
    *,
    dtype: DType | None = None,
    device: Any = None,
    copy: bool | None = None,
    requires_grad: bool | None = None,
) -> Tensor:
    """Like `as_tensor`, but `copy=True` always copies, and `copy=False` raises if it would have to."""
    result = as_tensor(obj, dtype, device)
    is_shared = result is obj or (isinstance(obj, jax.Array) and access.read(result) is obj)
    if copy is False and not is_shared:
        raise ValueError(
            f"asarray: cannot convert this {type(obj).__name__} without a copy. Only a tensor or a "
            "jax.Array that keeps its dtype and device is shared; leave copy=False out."
        )
    return to(result, copy=True) if copy and result is obj else result


@operator(method=False, tags=FACTORY)
def from_numpy(ndarray: Any) -> Tensor:
    """Copy a NumPy array. Unlike in PyTorch, a later write to either does not reach the other."""
    if not isinstance(ndarray, np.ndarray):
        raise TypeError(
            f"from_numpy: expected np.ndarray, got {type(ndarray).__name__}. Use jt.tensor."
        )
    return tensor(ndarray)


def _filled(
    name: str,
    shape: Shape,
    fill: Operand,
    dtype: DType,
    options: FactoryOptions,
    strides: Shape | None = None,
    home: Any = None,
) -> Tensor:
    shapes.check_size(name, shape, dtype)
    if not isinstance(fill, Tensor):
        value = placed(full_at(home, shape, dtypes.fit_number(fill, dtype), dtype), options)
        return wrap(value, strides, owned=is_concrete(value))
    if fill.ndim:
        raise TypeError(
            f"{name}: the value must be a number or a 0-d tensor, got shape {tuple(fill.shape)}. "
            "To repeat a tensor, use .expand(size).clone()."
        )
    value = values.conform(history.copy_of(access.read(fill)), shape, dtype)
    return wrap(placed(at_home(value, home), options), strides)


@operator(method=False, tags=FACTORY + TAKES_NUMBERS)
def full(
    size: Dims,
    fill_value: Operand,
    *,
    dtype: DType | None = None,
    **options: Unpack[FactoryOptions],
) -> Tensor:
    """Make a tensor that holds `fill_value` everywhere."""
    if dtype is None:
        dtype = result_type(fill_value)
    return _filled("full", shapes.as_ints(size), fill_value, dtype, options)


@operator(method=False, tags=FACTORY)
def zeros(
    *sizes: Dims,
    size: Dims | None = None,
    dtype: DType | None = None,
    **options: Unpack[FactoryOptions],
) -> Tensor:
    """Make a tensor of zeros."""
    shape = shapes.as_ints(sizes if size is None else size)
    return _filled("zeros", shape, 0, dtype or dtypes.get_default_dtype(), options)


@operator(method=False, tags=FACTORY)
def ones(
    *sizes: Dims,
    size: Dims | None = None,
    dtype: DType | None = None,
    **options: Unpack[FactoryOptions],
) -> Tensor:
    """Make a tensor of ones."""
    shape = shapes.as_ints(sizes if size is None else size)
    return _filled("ones", shape, 1, dtype or dtypes.get_default_dtype(), options)


@operator(method=False, tags=LIKE + TAKES_NUMBERS)
def full_like(
    input: Tensor,
    fill_value: Operand,
    *,
    dtype: DType | None = None,
    memory_format: MemoryFormat | None = None,
    **options: Unpack[FactoryOptions],
) -> Tensor:
    """Make a tensor like `input` that holds `fill_value` everywhere."""
    strides = strides_for(input._layout, memory_format)
    home = access.home_like(input) if options.get("device") is None else None
    return _filled(
        "full_like", input._layout.shape, fill_value, dtype or input.dtype, options, strides, home
    )


@operator(method=False, tags=LIKE)
def zeros_like(input: Tensor, **options: Any) -> Tensor:
    """Make zeros like `input`. See `full_like`."""
    return full_like(input, 0, **options)


@operator(method=False, tags=LIKE)
def ones_like(input: Tensor, **options: Any) -> Tensor:
    """Make ones like `input`. See `full_like`."""
    return full_like(input, 1, **options)


@operator(method=False, tags=FACTORY)
def empty(
    *sizes: Dims,
    size: Dims | None = None,
    dtype: DType | None = None,
    memory_format: MemoryFormat | None = None,
    **options: Unpack[FactoryOptions],
) -> Tensor:
    """Make a tensor to fill in later. It starts as zeros."""
    shape = shapes.as_ints(sizes if size is None else size)
    strides = (
        None if memory_format is None else dense_strides(shape, memory_format.order(len(shape)))
    )
    return _filled("empty", shape, 0, dtype or dtypes.get_default_dtype(), options, strides)


@operator(method=False, tags=LIKE)
def empty_like(input: Tensor, **options: Any) -> Tensor:
    """Make a tensor like `input` to fill in later. It starts as zeros. See `full_like`."""
    return full_like(input, 0, **options)


@operator(method=False, tags=FACTORY)
def empty_strided(size: Dims, stride: Dims, **options: Any) -> Tensor:
    """Make a tensor with the given strides to fill in later. It starts as zeros."""
    shape, strides = shapes.as_ints(size), shapes.as_ints(stride)
    if len(shape) != len(strides) or min((*shape, *strides), default=0) < 0:
        raise RuntimeError(
            f"empty_strided: size {shape} needs as many strides, and none can be negative; got "
            f"strides {strides}"
        )
    result = as_strided(zeros(extent(shape, strides), **options), shape, strides)
    result._base = None
    return result


@operator(method=False, tags=FACTORY)
def empty_permuted(
    size: Dims,
    physical_layout: Dims,
    *,
    dtype: DType | None = None,
    **options: Unpack[FactoryOptions],
) -> Tensor:
    """Like `empty`, with the dimensions in memory in the given order, outermost first."""
    shape, order = shapes.as_ints(size), shapes.as_ints(physical_layout)
    if sorted(order) != list(range(len(shape))):
        raise RuntimeError(f"empty_permuted: {order} does not name each dimension of {shape} once")
    dtype = dtype or dtypes.get_default_dtype()
    return _filled("empty_permuted", shape, 0, dtype, options, dense_strides(shape, order))


@operator(method=False, tags=FACTORY + TAKES_NUMBERS)
def scalar_tensor(
    s: Operand, *, dtype: DType | None = None, **options: Unpack[FactoryOptions]
) -> Tensor:
    """Make a 0-d tensor, of the default floating-point type unless `dtype` is given."""
    return _filled("scalar_tensor", (), s, dtype or dtypes.get_default_dtype(), options)


def _inherited(input: Tensor, options: dict[str, Any]) -> dict[str, Any]:
    """Return a factory's options, with the dtype and device of `input` as the defaults."""
    given = {name: option for name, option in options.items() if option is not None}
    return {"dtype": input.dtype, "device": device_like(input), **given}


@operator(tags=TAKES_NUMBERS)
def new_full(input: Tensor, size: Dims, fill_value: Operand, **options: Any) -> Tensor:
    """Call `full` with this tensor's dtype and device as the defaults."""
    return full(size, fill_value, **_inherited(input, options))


@operator()
def new_zeros(input: Tensor, *sizes: Dims, **options: Any) -> Tensor:
    """Call `zeros` with this tensor's dtype and device as the defaults."""
    return zeros(*sizes, **_inherited(input, options))


@operator()
def new_ones(input: Tensor, *sizes: Dims, **options: Any) -> Tensor:
    """Call `ones` with this tensor's dtype and device as the defaults."""
    return ones(*sizes, **_inherited(input, options))


@operator()
def new_empty(input: Tensor, *sizes: Dims, **options: Any) -> Tensor:
    """Call `empty` with this tensor's dtype and device as the defaults."""
    return empty(*sizes, **_inherited(input, options))


@operator(tags=TAKES_NUMBERS)
def new_tensor(input: Tensor, data: Any, **options: Any) -> Tensor:
    """Call `tensor` with this tensor's dtype and device as the defaults."""
    return tensor(data, **_inherited(input, options))


@operator()
def new_empty_strided(input: Tensor, size: Dims, stride: Dims, **options: Any) -> Tensor:
    """Call `empty_strided` with this tensor's dtype and device as the defaults."""
    return empty_strided(size, stride, **_inherited(input, options))
