"""PyTorch's type promotion."""

from __future__ import annotations

import enum
from collections.abc import Iterable

import numpy as np

from jtransforms.base import dtypes
from jtransforms.base.dtypes import BOOLEAN, COMPLEX, FLOATING, DType


class Promotion(enum.Enum):
    """How an operator turns its operands' common type into the type it computes in."""

    DEFAULT = "the common type"
    INT_TO_FLOAT = "integers and Booleans become the default float"
    BOOL_TO_LONG = "Booleans become int64"

    def apply(self, common: DType) -> DType:
        """Return the type to compute in."""
        if common.category >= FLOATING or self is Promotion.DEFAULT:
            return common
        if self is Promotion.INT_TO_FLOAT:
            return dtypes.get_default_dtype()
        return dtypes.int64 if common.category == BOOLEAN else common


def promote_types(type1: DType, type2: DType) -> DType:
    """Return the narrowest type that is of no lower kind or width than either."""
    if type1 is type2:
        return type1
    if dtypes.is_float8(type1) or dtypes.is_float8(type2):
        raise RuntimeError(
            f"float8 types do not promote, got {type1} and {type2}; cast one of them"
        )
    low, high = (type1, type2) if type1.category <= type2.category else (type2, type1)
    if low.category != high.category:
        return dtypes.complex128 if high.is_complex and low is dtypes.float64 else high
    if low.is_floating_point and low.itemsize == high.itemsize:
        return dtypes.float32
    if low.category >= FLOATING:
        return low if low.itemsize > high.itemsize else high
    common = dtypes.from_numpy(np.promote_types(low.dtype, high.dtype))
    if common.is_floating_point:
        raise RuntimeError(f"no integer type holds both {type1} and {type2}; cast one of them")
    return common


def can_cast(from_: DType, to: DType) -> bool:
    """Return whether a result of type `from_` may be written into a tensor of type `to`."""
    return from_.category <= to.category


def combine_tiers(tiers: Iterable[DType | None]) -> DType:
    """Combine the types of tensors with dimensions, of 0-d tensors and of numbers, in that order.

    A later tier matters only if it is of a higher kind.
    """
    result = None
    for tier in tiers:
        if tier is None or (result is not None and tier.category <= result.category):
            continue
        keeps_width = result is not None and result.is_floating_point and tier.category == COMPLEX
        result = result.to_complex() if result is not None and keeps_width else tier
    if result is None:
        raise TypeError("expected at least one tensor or number")
    return result
