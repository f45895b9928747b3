"""The product of many rows with one matrix, whose backward step is arranged for XLA on a CPU.

The matrix's gradient sums over the rows, the first dimension of both factors. XLA computes that
about a third faster if the narrower factor is transposed beforehand.
"""

from __future__ import annotations

from typing import Any

import jax

from jtransforms.base import dtypes
from jtransforms.base.types import Value
from jtransforms.core import values
from jtransforms.core.primitive import primitive
from jtransforms.dispatch.apply import apply
from jtransforms.ops.products.contraction import contract_p
from jtransforms.tensors.tensor import Tensor

#: `contract_p`'s arguments for a product of two matrices.
MATRIX_PRODUCT = {"summed": ((1,), (0,)), "batch": ((), ())}


@values.tangent_follows
@primitive("transpose_apart", linear=True)
def transpose_apart_p(x: jax.Array) -> jax.Array:
    """Swap the last two dimensions, where XLA cannot merge that into a product."""
    result: jax.Array = jax.lax.optimization_barrier(x.mT)
    return result


@primitive("project_rows", multilinear=True)
def project_p(rows: jax.Array, matrix: jax.Array) -> jax.Array:
    result: jax.Array = contract_p.kernel(rows, matrix, **MATRIX_PRODUCT)
    return result


def _project_vjp(operands: Any, cotangents: Any, wanted: Any) -> list[Value]:
    (rows, matrix), (cotangent,) = operands, cotangents
    gradients: list[Value] = [None, None]
    if wanted[0]:
        gradients[0] = contract_p(cotangent, matrix, summed=((1,), (1,)), batch=((), ()))
    if wanted[1] and rows.shape[1] <= cotangent.shape[1]:
        gradients[1] = contract_p(transpose_apart_p(rows), cotangent, **MATRIX_PRODUCT)
    elif wanted[1]:
        flipped = contract_p(transpose_apart_p(cotangent), rows, **MATRIX_PRODUCT)
        gradients[1] = transpose_apart_p(flipped)
    return gradients


project_p.vjp = _project_vjp
transpose_apart_p.vjp = lambda operands, cotangents, wanted: (transpose_apart_p(cotangents[0]),)


def projected(rows: Tensor, matrix: Tensor) -> Tensor | None:
    """Return `rows @ matrix`, or `None` if this is no case for `project_p`."""
    is_plain = rows.ndim == matrix.ndim == 2 and rows.size(1) == matrix.size(0)
    is_real = rows.dtype is matrix.dtype and rows.dtype in (dtypes.float32, dtypes.float64)
    is_worthwhile = is_plain and is_real and jax.default_backend() == "cpu"
    return apply(project_p, rows, matrix) if is_worthwhile else None
