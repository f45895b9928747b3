"""Reductions."""

from __future__ import annotations

from jtransforms.core import dtypes, shapes, values
from jtransforms.core.access import read
from jtransforms.core.dtypes import DType
from jtransforms.core.operator import operator
from jtransforms.core.tensor import Tensor, wrap
from jtransforms.core.types import Dims

__all__ = ["sum"]


@operator(tags=("reduction",))
def sum(
    input: Tensor, dim: Dims | None = None, keepdim: bool = False, *, dtype: DType | None = None
) -> Tensor:
    """Add up the elements along `dim`, or all of them."""
    dims = shapes.wrap_dims(dim, input.ndim) if dim is not None else ()
    dims = tuple(sorted(dims)) if dims and input.ndim else tuple(range(input.ndim))
    is_integral = input.dtype.category < dtypes.FLOATING
    dtype = dtype or (dtypes.index_dtype() if is_integral else input.dtype)
    total = values.sum_p(values.cast(read(input), dtype), dims=dims)
    if keepdim:
        total = values.reshape(total, [1 if d in dims else n for d, n in enumerate(input.shape)])
    return wrap(total)
