"""Element types."""

from __future__ import annotations

import builtins
import math
import threading
from typing import Any

import jax.numpy as jnp
import numpy as np

BOOLEAN, INTEGRAL, FLOATING, COMPLEX = range(4)

_BY_NUMPY: dict[np.dtype[Any], dtype] = {}


class dtype:
    """The type of a tensor's elements. JAX and NumPy accept it wherever they take a dtype."""

    __slots__ = (
        "category",
        "dtype",
        "is_complex",
        "is_floating_point",
        "is_signed",
        "itemsize",
        "name",
    )

    def __init__(self, name: str, category: int) -> None:
        self.name = name
        self.category = category
        self.dtype: np.dtype[Any] = jnp.dtype(name)
        self.itemsize: int = self.dtype.itemsize
        self.is_floating_point = category == FLOATING
        self.is_complex = category == COMPLEX
        self.is_signed = self.dtype.kind not in "bu"
        _BY_NUMPY[self.dtype] = self

    def __repr__(self) -> str:
        return f"jtransforms.{self.name}"

    def __reduce__(self) -> str:
        return self.name

    def to_real(self) -> DType:
        """Return the type of this type's real part."""
        return {complex64: float32, complex128: float64}.get(self, self)

    def to_complex(self) -> DType:
        """Return the narrowest complex type that holds this type."""
        return complex128 if self in (float64, complex128) else complex64


#: For annotations, where an argument called `dtype` hides the class.
DType = dtype

bool = dtype("bool", BOOLEAN)
uint8 = dtype("uint8", INTEGRAL)
uint16 = dtype("uint16", INTEGRAL)
uint32 = dtype("uint32", INTEGRAL)
uint64 = dtype("uint64", INTEGRAL)
int8 = dtype("int8", INTEGRAL)
int16 = dtype("int16", INTEGRAL)
int32 = dtype("int32", INTEGRAL)
int64 = dtype("int64", INTEGRAL)
float16 = dtype("float16", FLOATING)
bfloat16 = dtype("bfloat16", FLOATING)
float8_e4m3fn = dtype("float8_e4m3fn", FLOATING)
float8_e4m3fnuz = dtype("float8_e4m3fnuz", FLOATING)
float8_e5m2 = dtype("float8_e5m2", FLOATING)
float8_e5m2fnuz = dtype("float8_e5m2fnuz", FLOATING)
float32 = dtype("float32", FLOATING)
float64 = dtype("float64", FLOATING)
complex64 = dtype("complex64", COMPLEX)
complex128 = dtype("complex128", COMPLEX)


class _Default(threading.local):
    """The class holds what `set_default_dtype` was last given. A thread may override it."""

    dtype = float32


default = _Default()


def from_numpy(numpy_dtype: np.dtype[Any]) -> DType:
    """Return our type for a NumPy one."""
    try:
        return _BY_NUMPY[numpy_dtype]
    except KeyError:
        names = ", ".join(known.name for known in _BY_NUMPY.values())
        raise TypeError(f"a tensor cannot hold {numpy_dtype}; the types are {names}") from None


def is_supported(numpy_dtype: object) -> builtins.bool:
    """Return whether a tensor can hold this NumPy type."""
    return numpy_dtype in _BY_NUMPY


def is_torch_dtype(candidate: object) -> builtins.bool:
    """Return whether something is one of PyTorch's types, without importing PyTorch."""
    return (type(candidate).__module__, type(candidate).__name__) == ("torch", "dtype")


def as_numpy(requested: Any) -> np.dtype[Any]:
    """Return the NumPy type for one of any library. PyTorch's have the same names."""
    return np.dtype(
        str(requested).removeprefix("torch.") if is_torch_dtype(requested) else requested
    )


def canonical(requested: Any) -> DType:
    """Return the type that a user's `dtype=` argument names."""
    if isinstance(requested, dtype):
        return requested
    if requested is None or isinstance(requested, str):
        raise TypeError(f"expected a dtype such as jtransforms.float32, got {requested!r}")
    return from_numpy(as_numpy(requested))


def get_default_dtype() -> DType:
    """Return the type that Python floats become."""
    return default.dtype


def set_default_dtype(d: DType) -> None:
    """Set the type that Python floats become."""
    if not canonical(d).is_floating_point or is_float8(canonical(d)):
        raise TypeError(
            f"set_default_dtype: expected a floating-point type of 16 bits or more, got {d}"
        )
    _Default.dtype = canonical(d)


def default_for(category: int) -> DType:
    """Return the type that Python numbers of a category become."""
    if category == FLOATING:
        return get_default_dtype()
    if category == INTEGRAL:
        return int64
    return bool if category == BOOLEAN else get_default_dtype().to_complex()


def category_of(number: object) -> int:
    """Return the category of a Python number."""
    if isinstance(number, float):
        return FLOATING
    if isinstance(number, int):
        return BOOLEAN if isinstance(number, builtins.bool) else INTEGRAL
    if isinstance(number, complex):
        return COMPLEX
    raise TypeError(f"expected a tensor or a number, got {type(number).__name__}")


def opmath(storage_type: DType) -> DType:
    """Return the type to compute in: float32 for the narrower floats."""
    return float32 if storage_type.itemsize < 4 and storage_type.is_floating_point else storage_type


def is_float8(candidate: DType) -> builtins.bool:
    """Return whether a type is one of the 8-bit floats."""
    return candidate.itemsize == 1 and candidate.is_floating_point


def bits_of(stored: DType) -> np.dtype[Any] | None:
    """Return the unsigned type that carries a float which NumPy has no name for, and else `None`."""
    is_foreign = stored is bfloat16 or is_float8(stored)
    return np.dtype(f"uint{8 * stored.itemsize}") if is_foreign else None


def saturated(xp: Any, array: Any, target: np.dtype[Any]) -> Any:
    """Prepare NumPy's or JAX's array for a cast. In PyTorch, `float8_e4m3fn` overflows to its largest."""
    if target != float8_e4m3fn.dtype or array.dtype == target:
        return array
    return xp.clip(array.astype(np.float32), -448, 448)


def working_type(numpy_dtype: np.dtype[Any]) -> np.dtype[Any]:
    """Return `opmath` of a NumPy type, as one."""
    return opmath(from_numpy(numpy_dtype)).dtype


def is_64_bit(numpy_dtype: np.dtype[Any]) -> builtins.bool:
    """Return whether JAX has a NumPy type only in its 64-bit mode."""
    return _BY_NUMPY.get(numpy_dtype) in (int64, uint64, float64, complex128)


def is_inexact(numpy_dtype: np.dtype[Any]) -> builtins.bool:
    """Return whether values of this NumPy type have derivatives."""
    known = _BY_NUMPY.get(numpy_dtype)
    return known is not None and known.category >= FLOATING


def is_subnormal(number: float, target: DType) -> builtins.bool:
    """Return whether PyTorch holds a number in a form that XLA would flush to zero."""
    least, normal = _SUBNORMALS[target is float64]
    return least < abs(number) < normal


#: The numbers between these bounds round to subnormal ones, in 32 and in 64 bits.
_SUBNORMALS = (2.0**-150, 2.0**-126), (0.0, 2.0**-1022)
_LARGEST_FLOAT32 = float(np.finfo(np.float32).max)


def _fit_float(number: float, target: DType, wrap: builtins.bool) -> float:
    # PyTorch converts a number to 16 bits by way of 32, and objects only to the first step.
    if not wrap and target is not float64 and math.inf > abs(number) > _LARGEST_FLOAT32:
        raise RuntimeError(f"value {number} cannot be converted to {target} without overflow")
    if target is not float16 and is_subnormal(number, target):
        return math.copysign(_SUBNORMALS[target is float64][1], number)
    return number


def fit_number(number: Any, target: DType, *, wrap: builtins.bool = False) -> Any:
    """Return a Python number as an operand that a kernel can cast to `target` safely.

    One out of range raises, unless `wrap` lets it wrap around or become infinite, as in arithmetic.
    A subnormal one is rounded up, so that an epsilon does not vanish.
    """
    category = target.category
    if category == COMPLEX:
        return complex(number)
    if category == BOOLEAN:
        return builtins.bool(number)
    if isinstance(number, complex):
        if number.imag:
            raise RuntimeError(f"value {number} cannot be converted to {target} without overflow")
        number = number.real
    if category == FLOATING:
        is_ordinary = 1e-37 < abs(number := float(number)) < 1e38
        return number if is_ordinary else _fit_float(number, target, wrap)
    high = 2 ** (8 * target.itemsize - target.is_signed)
    if not (-high <= number < high or (wrap and high < 2**31 and -(2**31) <= number < 2**31)):
        raise RuntimeError(f"value {number} cannot be converted to {target} without overflow")
    whole = int(number)
    return whole if whole < 2**63 else target.dtype.type(whole)
