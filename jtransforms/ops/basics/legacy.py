"""PyTorch's older ways to make and convert tensors: `Tensor(...)`, `FloatTensor`, `new`, `type`."""

from __future__ import annotations

from typing import Any

import numpy as np

from jtransforms.base import dtypes
from jtransforms.base.dtypes import DType
from jtransforms.base.types import Size
from jtransforms.dispatch.operator import attach, operator
from jtransforms.ops.basics.conversion import to
from jtransforms.ops.basics.creation import empty, new_empty, new_tensor, tensor
from jtransforms.tensors.tensor import Tensor


def _sizes_among(name: str, args: tuple[Any, ...]) -> Any:
    """Return the shape that a constructor's arguments spell, or `None` if they hold data."""
    if all(isinstance(arg, (int, np.integer)) for arg in args):
        return args or (0,)
    if len(args) > 1 or isinstance(args[0], (float, complex)):
        raise TypeError(f"{name}: expected sizes or one sequence, got {args}. Use jt.tensor(data).")
    return args[0] if isinstance(args[0], Size) else None


def _alias(name: str, source: Tensor, dtype: DType) -> Tensor:
    if source.dtype != dtype:
        raise TypeError(f"{name}: expected {dtype}, got {source.dtype}. Use .to(dtype).")
    return source[...]


def _construct(name: str, dtype: DType, args: tuple[Any, ...], device: Any) -> Tensor:
    if (sizes := _sizes_among(name, args)) is not None:
        return empty(sizes, dtype=dtype, device=device)
    if isinstance(args[0], Tensor):
        return to(_alias(name, args[0], dtype), device=device)
    return tensor(args[0], dtype=dtype, device=device)


def _initialise(self: Tensor, *args: Any, device: Any = None) -> None:
    """Make a tensor of the default floating-point type from data, or zeros from sizes."""
    is_alias = len(args) == 1 and isinstance(args[0], Tensor)
    dtype = args[0].dtype if is_alias else dtypes.get_default_dtype()
    made = _construct("Tensor", dtype, args, device)
    for slot in set(Tensor.__slots__) - {"__dict__", "__weakref__"}:
        setattr(self, slot, getattr(made, slot))


attach("__init__", _initialise)


@operator()
def new(input: Tensor, *args: Any, device: Any = None) -> Tensor:
    """Make a tensor with this one's dtype and device from data, or zeros from sizes."""
    if (sizes := _sizes_among("new", args)) is not None:
        return new_empty(input, sizes, device=device)
    if isinstance(args[0], Tensor):
        return to(_alias("new", args[0], input.dtype), device=device)
    return new_tensor(input, args[0], device=device)


class TensorType:
    """Stands for the tensors of one dtype, on any device: call it, or give it to `isinstance`."""

    def __init__(self, name: str, dtype: DType) -> None:
        self.name, self.dtype = f"{name}Tensor", dtype
        _TYPES[f"torch.{self.name}"] = self

    def __call__(self, *args: Any, device: Any = None) -> Tensor:
        """Make a tensor from data, or zeros from sizes."""
        return _construct(self.name, dtypes.canonical(self.dtype), args, device)

    def __instancecheck__(self, instance: object) -> bool:
        return isinstance(instance, Tensor) and instance.dtype == self.dtype

    def __repr__(self) -> str:
        return f"jtransforms.{self.name}"


#: By the names that PyTorch code compares `x.type()` with. The first that fits a tensor names it.
_TYPES: dict[str, TensorType] = {}

BoolTensor = TensorType("Bool", dtypes.bool)
ByteTensor = TensorType("Byte", dtypes.uint8)
CharTensor = TensorType("Char", dtypes.int8)
ShortTensor = TensorType("Short", dtypes.int16)
LongTensor = TensorType("Long", dtypes.int64)
IntTensor = TensorType("Int", dtypes.int32)
HalfTensor = TensorType("Half", dtypes.float16)
BFloat16Tensor = TensorType("BFloat16", dtypes.bfloat16)
FloatTensor = TensorType("Float", dtypes.float32)
DoubleTensor = TensorType("Double", dtypes.float64)
TensorType("ComplexFloat", dtypes.complex64)
TensorType("ComplexDouble", dtypes.complex128)


def _type(self: Tensor, dtype: Any = None, non_blocking: bool = False) -> Any:
    """Convert to a dtype, or to a type such as `FloatTensor`. With neither, name the type."""
    if dtype is None:
        for name, kind in _TYPES.items():
            if kind.dtype == self.dtype:
                return name
        raise TypeError(f"type: there is no tensor type for {self.dtype}. Use .dtype.")
    if isinstance(dtype, str):
        if dtype not in _TYPES:
            raise ValueError(f"type: invalid type {dtype!r}. Use .to(device, dtype).")
        dtype = _TYPES[dtype]
    if dtype is Tensor:
        dtype = dtypes.get_default_dtype()
    return to(self, dtype=dtype.dtype if isinstance(dtype, TensorType) else dtype)


attach("type", _type)
