"""Questions about dtypes: their limits, and how they promote."""

from __future__ import annotations

from typing import Any

import jax.numpy as jnp
import numpy as np

from jtransforms.base import dtypes, promotion
from jtransforms.base.dtypes import DType
from jtransforms.dispatch import apply
from jtransforms.dispatch.operator import Operand, operator


class _Limits:
    def __eq__(self, other: object) -> bool:
        return isinstance(other, _Limits) and vars(self) == vars(other)

    def __hash__(self) -> int:
        return hash(tuple(vars(self).values()))

    def __repr__(self) -> str:
        fields = ", ".join(f"{name}={value}" for name, value in vars(self).items())
        return f"{type(self).__name__}({fields})"


class finfo(_Limits):
    """The limits of a floating-point type."""

    def __init__(self, type: Any = None) -> None:
        dtype = dtypes.get_default_dtype() if type is None else dtypes.canonical(type).to_real()
        if not dtype.is_floating_point:
            raise TypeError(f"finfo requires a floating-point type, got {dtype}. Use iinfo.")
        limits = jnp.finfo(dtype.dtype)
        self.resolution: float = 10.0**-limits.precision
        self.min, self.max, self.eps = float(limits.min), float(limits.max), float(limits.eps)
        self.smallest_normal = self.tiny = float(limits.tiny)
        self.bits, self.dtype = 8 * dtype.itemsize, dtype.name


class iinfo(_Limits):
    """The limits of an integer type."""

    def __init__(self, type: Any) -> None:
        dtype = dtypes.canonical(type)
        if dtype.category != dtypes.INTEGRAL:
            raise TypeError(f"iinfo requires an integer type, got {dtype}. For floats, use finfo.")
        limits = np.iinfo(dtype.dtype)
        self.min, self.max = int(limits.min), int(limits.max)
        self.bits, self.dtype = 8 * dtype.itemsize, dtype.name


@operator(method=False)
def result_type(tensor1: Operand, tensor2: Operand) -> DType:
    """Return the type of an arithmetic operation on two tensors or numbers."""
    return apply.result_type(tensor1, tensor2)


def promote_types(type1: DType, type2: DType) -> DType:
    """Return the narrowest type that is of no lower kind or width than either."""
    return promotion.promote_types(dtypes.canonical(type1), dtypes.canonical(type2))


def can_cast(from_: DType, to: DType) -> bool:
    """Return whether a result of type `from_` may be written into a tensor of type `to`."""
    return promotion.can_cast(dtypes.canonical(from_), dtypes.canonical(to))
