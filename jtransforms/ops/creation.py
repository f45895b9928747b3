"""Functions that make tensors."""

from __future__ import annotations

from typing import Any, Unpack

import jax

from jtransforms.core import convert, dtypes, history, shapes, values
from jtransforms.core.access import read
from jtransforms.core.apply import result_type
from jtransforms.core.devices import FactoryOptions, MemoryFormat, placed, strides_for
from jtransforms.core.dtypes import DType
from jtransforms.core.layout import dense_strides
from jtransforms.core.operator import Operand, operator
from jtransforms.core.tensor import Tensor, wrap
from jtransforms.core.types import Dims, Shape

__all__ = [
    "as_tensor",
    "empty",
    "empty_like",
    "full",
    "full_like",
    "ones",
    "ones_like",
    "tensor",
    "zeros",
    "zeros_like",
]

FACTORY = ("factory",)


@operator(method=False, tags=FACTORY)
def tensor(data: Any, *, dtype: DType | None = None, **options: Unpack[FactoryOptions]) -> Tensor:
    """Copy numbers, arrays or nested sequences of them into a tensor without derivative history."""
    return wrap(placed(history.detach(convert.to_value(data, dtype)), options))


@operator(method=False, tags=FACTORY)
def as_tensor(data: Any, dtype: DType | None = None, device: Any = None) -> Tensor:
    """Convert to a tensor, keeping derivative history. A tensor or `jax.Array` is not copied."""
    value = placed(convert.to_value(data, dtype), {"device": device})
    if isinstance(data, Tensor) and dtype in (None, data.dtype) and device is None:
        return data
    return wrap(value)


def _filled(
    name: str,
    shape: Shape,
    fill: Operand,
    dtype: DType,
    options: FactoryOptions,
    strides: Shape | None = None,
) -> Tensor:
    shapes.check_size(name, shape, dtype)
    value = read(fill) if isinstance(fill, Tensor) else dtypes.fit_number(fill, dtype)
    return wrap(placed(values.conform(value, shape, dtype), options), strides)


@operator(method=False, tags=FACTORY)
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


@operator(method=False, tags=("like",))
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
    return _filled(
        "full_like", input._layout.shape, fill_value, dtype or input.dtype, options, strides
    )


@operator(method=False, tags=("like",))
def zeros_like(input: Tensor, **options: Any) -> Tensor:
    """Make zeros like `input`. See `full_like`."""
    return full_like(input, 0, **options)


@operator(method=False, tags=("like",))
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


@operator(method=False, tags=("like",))
def empty_like(input: Tensor, **options: Any) -> Tensor:
    """Make a tensor like `input` to fill in later. It starts as zeros. See `full_like`."""
    return full_like(input, 0, **options)


def _inherited(input: Tensor, options: dict[str, Any]) -> dict[str, Any]:
    """Return a factory's options, with the dtype and device of `input` as the defaults."""
    given = {name: option for name, option in options.items() if option is not None}
    return {"dtype": input.dtype, "device": _device_like(input), **given}


def _device_like(input: Tensor) -> Any:
    return None if jax.default_backend() == "cpu" and jax.device_count() == 1 else input.device


@operator()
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


@operator()
def new_tensor(input: Tensor, data: Any, **options: Any) -> Tensor:
    """Call `tensor` with this tensor's dtype and device as the defaults."""
    return tensor(data, **_inherited(input, options))
