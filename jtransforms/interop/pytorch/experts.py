"""The grouped matrix product, which runs the experts of a mixture on tokens sorted by expert."""

from __future__ import annotations

from typing import Any

from jtransforms.core import checks
from jtransforms.interop.pytorch.tensors import unsupported
from jtransforms.ops.arranging.joining import cat
from jtransforms.ops.basics.ranges import arange
from jtransforms.ops.reductions.searching import searchsorted
from jtransforms.tensors import access
from jtransforms.tensors.tensor import Tensor


def grouped_mm(
    input: Tensor,
    mat2: Tensor,
    offs: Tensor | None = None,
    bias: Tensor | None = None,
    out_dtype: Any = None,
) -> Tensor:
    """Multiply each group of rows, or of columns, by its own matrix. `offs` holds their ends."""
    if bias is not None or out_dtype not in (None, input.dtype) or input.ndim == mat2.ndim == 2:
        unsupported("grouped_mm with a bias, another out_dtype or two matrices")
    if offs is None:
        return input.bmm(mat2)
    if (input.ndim, mat2.ndim) == (3, 2):
        return grouped_mm(mat2.mT, input.mT, offs).mT.contiguous()
    if (input.ndim, mat2.ndim) != (2, 3) or offs.shape != mat2.shape[:1]:
        raise RuntimeError(
            "grouped_mm: expected operands of shapes (rows, k) and (groups, k, n) and an offset "
            f"for each group, got {tuple(input.shape)}, {tuple(mat2.shape)} and {tuple(offs.shape)}"
        )
    rows, groups = len(input), len(mat2)
    # The rows past the last offset form one more group, whose result is zero.
    starts = cat([offs.new_zeros(1), offs])
    sizes = cat([offs, offs.new_full((1,), rows)]) - starts
    message = f"grouped_mm: the offsets must rise from 0 to at most {rows}"
    checks.check(access.peek(sizes), lambda size: size < 0, RuntimeError, message)

    # Padding each group to whole blocks gives fixed shapes, for about twice the arithmetic.
    height = max(1, -(-rows // groups))
    count = min(rows, (rows + (groups + 1) * (height - 1)) // height)
    blocks = (sizes + (height - 1)) // height
    ends = blocks.cumsum(0)
    group = searchsorted(offs, arange(rows), right=True)
    slot = arange(rows) + ((ends - blocks) * height - starts)[group]
    owner = searchsorted(ends, arange(count), right=True).clamp(max=groups - 1)

    is_spare, width = (group == groups)[:, None], input.shape[1]
    padded = input.new_zeros(count * height, width)
    padded = padded.index_copy(0, slot, input.masked_fill(is_spare, 0))
    products = padded.view(count, height, width).bmm(mat2[owner])
    return products.flatten(0, 1)[slot].masked_fill(is_spare, 0)
