"""Element types, and what they mean while JAX's 64-bit mode is off."""

from __future__ import annotations

import builtins
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jtransforms.core.errors import warn

BOOLEAN, INTEGRAL, FLOATING, COMPLEX = range(4)

_BY_NUMPY: dict[np.dtype[Any], dtype] = {}


def x64_enabled() -> builtins.bool:
    """Return whether JAX has 64-bit types right now."""
    enabled: builtins.bool = jax.enable_x64.value
    return enabled


class dtype:
    """The type of a tensor's elements. JAX and NumPy accept it wherever they take a dtype."""

    __slots__ = (
        "_hash",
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
        self._hash = hash("int32" if name == "int64" else name)
        _BY_NUMPY[self.dtype] = self

    def __eq__(self, other: object) -> builtins.bool:
        # `indices.dtype == jt.int64` must hold where int64 means int32.
        if self is other:
            return True
        if not isinstance(other, dtype):
            return NotImplemented
        return self._hash == other._hash and not x64_enabled()

    def __hash__(self) -> int:
        return self._hash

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


# Pickles name the public module.
dtype.__module__ = "jtransforms"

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
float32 = dtype("float32", FLOATING)
float64 = dtype("float64", FLOATING)
complex64 = dtype("complex64", COMPLEX)
complex128 = dtype("complex128", COMPLEX)

_NARROWED = {"int64": int32, "uint64": uint32, "float64": float32, "complex128": complex64}
#: What `set_default_dtype` was last given. Unlike `get_default_dtype`, it is never narrowed.
chosen_default = float32
_warned = False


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


def narrowed(wide: DType) -> DType:
    """Return the type that stands for `wide` in JAX's current mode."""
    return wide if x64_enabled() else _NARROWED.get(wide.name, wide)


def is_torch_dtype(candidate: object) -> builtins.bool:
    """Return whether something is one of PyTorch's types, without importing PyTorch."""
    return (type(candidate).__module__, type(candidate).__name__) == ("torch", "dtype")


def as_numpy(requested: Any) -> np.dtype[Any]:
    """Return the NumPy type for one of any library. PyTorch's have the same names."""
    return np.dtype(
        str(requested).removeprefix("torch.") if is_torch_dtype(requested) else requested
    )


def canonical(requested: Any) -> DType:
    """Return the type that a user's `dtype=` argument gives, warning once of lost precision."""
    global _warned
    if not isinstance(requested, dtype):
        if requested is None or isinstance(requested, str):
            raise TypeError(f"expected a dtype such as jtransforms.float32, got {requested!r}")
        requested = from_numpy(as_numpy(requested))
    actual = narrowed(requested)
    if actual is not requested and actual.category >= FLOATING and not _warned:
        _warned = True
        warn(
            f"{requested} is not available, so {actual} is used. For 64-bit types, call "
            "jax.config.update('jax_enable_x64', True) or set JAX_ENABLE_X64=1."
        )
    return actual


def index_dtype() -> DType:
    """Return the type of indices and of Python integers: int64, or what stands for it."""
    return int64 if x64_enabled() else int32


def get_default_dtype() -> DType:
    """Return the type that Python floats become."""
    return chosen_default if chosen_default is float32 else narrowed(chosen_default)


def set_default_dtype(d: DType) -> None:
    """Set the type that Python floats become."""
    global chosen_default
    if not canonical(d).is_floating_point:
        raise TypeError(f"set_default_dtype: only floating-point types can be the default, got {d}")
    chosen_default = canonical(d)


def default_for(category: int) -> DType:
    """Return the type that Python numbers of a category become."""
    if category == FLOATING:
        return get_default_dtype()
    if category == INTEGRAL:
        return index_dtype()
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
    """Return the type to compute in: float32 for the 16-bit floats."""
    return float32 if storage_type is float16 or storage_type is bfloat16 else storage_type


def working_type(numpy_dtype: np.dtype[Any]) -> np.dtype[Any]:
    """Return `opmath` of a NumPy type, as one."""
    return opmath(from_numpy(numpy_dtype)).dtype


def is_inexact(numpy_dtype: np.dtype[Any]) -> builtins.bool:
    """Return whether values of this NumPy type have derivatives."""
    known = _BY_NUMPY.get(numpy_dtype)
    return known is not None and known.category >= FLOATING


def fit_number(number: Any, target: DType, *, wrap: builtins.bool = False) -> Any:
    """Return a Python number as an operand that a kernel can cast to `target` safely.

    An integer out of range raises, unless `wrap` lets a type under 32 bits wrap around.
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
        return float(number)
    bits = 8 * target.itemsize
    high = 2 ** (bits - target.is_signed)
    if not (-high <= number < high or (wrap and bits < 32 and -(2**31) <= number < 2**31)):
        hint = "" if x64_enabled() or bits < 32 else "; 64-bit integers need jax_enable_x64"
        raise RuntimeError(f"value {number} cannot be converted to {target} without overflow{hint}")
    whole = int(number)
    return whole if target.is_signed or whole < 2**31 else target.dtype.type(whole)
