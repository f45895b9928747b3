"""The types and constants of the top-level namespace."""

from math import e, inf, nan, pi

from jtransforms.base.dtypes import (
    bfloat16,
    bool,
    complex64,
    complex128,
    dtype,
    float8_e4m3fn,
    float8_e4m3fnuz,
    float8_e5m2,
    float8_e5m2fnuz,
    float16,
    float32,
    float64,
    get_default_dtype,
    int8,
    int16,
    int32,
    int64,
    set_default_dtype,
    uint8,
    uint16,
    uint32,
    uint64,
)
from jtransforms.base.types import Size
from jtransforms.tensors.devices import device, layout, memory_format
from jtransforms.tensors.tensor import Tensor

__all__ = [
    "Size",
    "Tensor",
    "bfloat16",
    "bool",
    "cdouble",
    "cfloat",
    "channels_last",
    "channels_last_3d",
    "complex64",
    "complex128",
    "contiguous_format",
    "device",
    "double",
    "dtype",
    "e",
    "float",
    "float8_e4m3fn",
    "float8_e4m3fnuz",
    "float8_e5m2",
    "float8_e5m2fnuz",
    "float16",
    "float32",
    "float64",
    "get_default_dtype",
    "half",
    "inf",
    "int",
    "int8",
    "int16",
    "int32",
    "int64",
    "jagged",
    "layout",
    "long",
    "memory_format",
    "nan",
    "newaxis",
    "pi",
    "preserve_format",
    "set_default_dtype",
    "short",
    "strided",
    "uint8",
    "uint16",
    "uint32",
    "uint64",
]

short, int, long = int16, int32, int64
half, float, double = float16, float32, float64
cfloat, cdouble = complex64, complex128
newaxis = None

strided, jagged = layout.strided, layout.jagged
contiguous_format, preserve_format = memory_format.contiguous_format, memory_format.preserve_format
channels_last, channels_last_3d = memory_format.channels_last, memory_format.channels_last_3d
