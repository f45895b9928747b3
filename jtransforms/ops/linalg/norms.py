"""Matrix norms and condition numbers."""

from __future__ import annotations

import math
from collections.abc import Sequence

from jtransforms.base import shapes
from jtransforms.base.dtypes import DType
from jtransforms.base.promotion import promote_types
from jtransforms.base.types import Dims
from jtransforms.dispatch.operator import operator
from jtransforms.ops.linalg.common import check_matrix
from jtransforms.ops.linalg.solvers import checked_inverse
from jtransforms.ops.linalg.spectral import svdvals
from jtransforms.ops.reductions.vector_norms import vector_norm
from jtransforms.tensors.tensor import Tensor

_ORDERS = ("fro", "nuc", 1, -1, 2, -2, math.inf, -math.inf)


def _check_order(name: str, order: float | str) -> None:
    if order not in _ORDERS:
        raise RuntimeError(f"{name}: order {order!r} is not supported; use one of {_ORDERS}")


def _extreme(norms: Tensor, is_largest: bool) -> Tensor:
    if is_largest and not norms.shape[-1]:
        return norms.sum(-1)
    return norms.amax(-1) if is_largest else norms.amin(-1)


@operator(namespace="linalg")
def matrix_norm(
    input: Tensor,
    ord: float | str = "fro",
    dim: Sequence[int] = (-2, -1),
    keepdim: bool = False,
    *,
    dtype: DType | None = None,
) -> Tensor:
    """Return a norm of the matrices in `dim`: `"fro"`, `"nuc"`, or ±1, ±2 or ±infinity."""
    name = "linalg.matrix_norm"
    check_matrix(name, input, halves=ord not in ("nuc", 2, -2))
    _check_order(name, ord)
    dims = shapes.wrap_dims(dim, input.ndim)
    if len(dims) != 2:
        raise RuntimeError(f"{name}: dim must be a 2-tuple, got {dim}")
    if dtype is not None:
        is_wider = promote_types(input.dtype, dtype) is dtype
        if not is_wider or dtype.category != input.dtype.category:
            raise RuntimeError(
                f"{name}: dtype {dtype} must be {input.dtype}, or wider of that kind"
            )
        input = input.to(dtype)
    if ord == "fro":
        return vector_norm(input, 2, dims, keepdim)
    matrices = input.movedim(dims, (-2, -1))
    if isinstance(ord, str):
        result = svdvals(matrices).sum(-1)
    elif abs(ord) == 2:
        result = _extreme(svdvals(matrices), ord > 0)
    else:
        result = _extreme(vector_norm(matrices, 1, -2 if abs(ord) == 1 else -1), ord > 0)
    if keepdim:
        return result.view([1 if d in dims else size for d, size in enumerate(input.shape)])
    return result


@operator(namespace="linalg")
def norm(
    input: Tensor,
    ord: float | str | None = None,
    dim: Dims | None = None,
    keepdim: bool = False,
    *,
    dtype: DType | None = None,
) -> Tensor:
    """Return a vector norm over one dimension or a matrix norm over two. By default, the 2-norm of all."""
    dims = None if dim is None else shapes.as_ints(dim)
    count = input.ndim if dims is None else len(dims)
    if count not in (1, 2) and (dims is not None or ord is not None):
        raise RuntimeError(
            f"linalg.norm: a norm of order {ord} needs 1 or 2 dimensions, got dim={dim} for shape "
            f"{tuple(input.shape)}. Use linalg.vector_norm for more."
        )
    if ord is not None and (count == 2 or isinstance(ord, str)):
        return matrix_norm(input, ord, (0, 1) if dims is None else dims, keepdim, dtype=dtype)
    return vector_norm(input, 2 if ord is None else ord, dims, keepdim, dtype=dtype)


@operator(namespace="linalg")
def cond(input: Tensor, p: float | str | None = None) -> Tensor:
    """Return the condition number in a `matrix_norm`, by default the 2-norm."""
    name, p = "linalg.cond", 2 if p is None else p
    _check_order(name, p)
    check_matrix(name, input, square=p not in (2, -2))
    if 0 in input.shape:
        return input.new_zeros(input.shape[:-2], dtype=input.dtype.to_real())
    if p in (2, -2):
        s = svdvals(input)
        return s[..., 0] / s[..., -1] if p == 2 else s[..., -1] / s[..., 0]
    if p == "nuc":
        s = svdvals(input)
        result = s.sum(-1) * (1 / s).sum(-1)
    else:
        result = matrix_norm(input, p) * matrix_norm(checked_inverse(name, input, False).inverse, p)
    return result.nan_to_num(math.inf, math.inf)
