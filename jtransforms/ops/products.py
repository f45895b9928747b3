"""Matrix products."""

from __future__ import annotations

from jtransforms.core import shapes
from jtransforms.core.apply import apply
from jtransforms.core.operator import operator
from jtransforms.core.tensor import Tensor
from jtransforms.ops.contraction import contract_p

__all__ = ["matmul"]


@operator(dunder="matmul")
def matmul(input: Tensor, other: Tensor) -> Tensor:
    """Multiply matrices, or vectors, broadcasting any leading dimensions."""
    inner = max(other.ndim - 2, 0)
    if not (input.ndim and other.ndim) or input.shape[-1] != other.shape[inner]:
        raise RuntimeError(
            f"matmul: shapes {tuple(input.shape)} and {tuple(other.shape)} cannot be multiplied: "
            "the last size of the first must equal the second-to-last of the second. Transpose or "
            "reshape an operand."
        )
    if input.dtype != other.dtype:
        raise RuntimeError(f"matmul: expected one dtype, got {input.dtype} and {other.dtype}")
    if other.ndim <= 2 or input.ndim == 1:
        return apply(contract_p, input, other, summed=((input.ndim - 1,), (inner,)), batch=((), ()))
    lead = shapes.broadcast(input.shape[:-2], other.shape[:-2], name="matmul")
    left, right = (x.expand(*lead, *x.shape[-2:]) for x in (input, other))
    shared = tuple(range(len(lead)))
    return apply(
        contract_p, left, right, summed=((len(lead) + 1,), (len(lead),)), batch=(shared, shared)
    )
