"""Checks on the parameters of distributions."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import jax.numpy as jnp
import numpy as np

from jtransforms.base import dtypes, shapes
from jtransforms.base.dtypes import DType
from jtransforms.core import checks
from jtransforms.dispatch.operator import Operand
from jtransforms.tensors.access import peek
from jtransforms.tensors.tensor import Tensor

_LARGEST_HALF = 65504


def inexact(name: str, dtype: DType | None, *, allow_complex: bool = False) -> DType:
    """Return the type to draw in, by default the default float, and refuse an exact one."""
    dtype = dtype or dtypes.get_default_dtype()
    if not (dtype.is_floating_point or (allow_complex and dtype.is_complex)):
        raise NotImplementedError(
            f"{name}: not implemented for {dtype}. Use a floating-point type."
        )
    return dtype


def require(name: str, holds: bool, expectation: str, got: object) -> None:
    """Refuse a parameter unless `holds`."""
    if not holds:
        raise RuntimeError(f"{name}: expected {expectation}, got {got}")


def require_all(name: str, operand: Any, holds: Callable[[Any], Any], expectation: str) -> None:
    """Refuse a number, or a tensor with an element, for which `holds` is false."""
    if isinstance(operand, Tensor):
        checks.check(
            peek(operand), lambda x: ~holds(x), RuntimeError, f"{name}: expected {expectation}"
        )
    else:
        require(name, holds(operand), expectation, operand)


def whole_numbers(dtype: DType) -> tuple[int, int]:
    """Return the first and the last of the consecutive integers that a type holds."""
    if dtype.category == dtypes.BOOLEAN:
        return 0, 1
    if dtype.category == dtypes.INTEGRAL:
        return int(np.iinfo(dtype.dtype).min), int(np.iinfo(dtype.dtype).max)
    exact = 2 ** (int(jnp.finfo(dtype.dtype).nmant) + 1)
    return -exact, exact


def integer_range(name: str, low: int, high: int, dtype: DType) -> tuple[tuple[Any, Any], bool]:
    """Return the parameters of `samplers.integers` for `[low, high)`, and its `few`."""
    low, high = shapes.as_size(low), shapes.as_size(high)
    require(name, low < high, "'from' to be less than 'to'", f"from={low} and to={high}")
    require(name, not dtype.is_complex, "a real type", dtype)
    first, last = whole_numbers(dtypes.int64 if dtype.is_floating_point else dtype)
    if dtype is dtypes.float16:
        first, last = -_LARGEST_HALF, _LARGEST_HALF
    if low < first or high - 1 > last:
        raise RuntimeError(
            f"{name}: the range [{low}, {high}) is out of bounds for {dtype}, whose draws range "
            f"from {first} to {last}"
        )
    word = next(
        np.dtype(kind)
        for kind in ("int32", "uint32", "int64", "uint64")
        if np.iinfo(kind).min <= low and high - 1 <= np.iinfo(kind).max
    )
    largest = np.dtype(f"u{word.itemsize}").type(high - 1 - low)
    return (word.type(low), largest), high - low <= 2**16


def check_probability(name: str, p: Operand) -> None:
    """Refuse probabilities outside `[0, 1]`."""
    if isinstance(p, Tensor):
        inexact(name, p.dtype)
    require_all(name, p, lambda p: (p >= 0) & (p <= 1), "probabilities p in [0, 1]")
