"""From padded or masked dense tensors to nested ones, and back."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

from jtransforms.base import dtypes, shapes
from jtransforms.core.errors import api_boundary
from jtransforms.nested import tables
from jtransforms.nested.base import NestedTensor
from jtransforms.nested.construction import Layout, dense_argument, integer_table, wants_jagged
from jtransforms.nested.jagged import JaggedTensor
from jtransforms.nested.rows import NOWHERE, Rows, take_rows
from jtransforms.nested.strided import viewing_all
from jtransforms.nested.tables import check_components, derive
from jtransforms.tensors import access
from jtransforms.tensors.tensor import Tensor


def _broadcast(xp: Any, entries: Any, count: int) -> Any:
    return xp.broadcast_to(entries, (count,))


def _leaves_row(xp: Any, starts: Any, lengths: Any, width: Any) -> Any:
    return (starts < 0) | (lengths < 0) | (lengths > width - starts)


def _row_offsets(xp: Any, starts: Any, lengths: Any, width: int) -> Any:
    placed = starts + width * xp.arange(starts.shape[0])
    return xp.concatenate([placed, xp.sum(placed[-1:] + lengths[-1:], keepdims=True)])


@api_boundary
def narrow(
    tensor: Tensor,
    dim: int,
    start: int | Tensor,
    length: int | Tensor,
    layout: Layout = Layout.strided,
) -> NestedTensor:
    """View `length[i]` entries from `start[i]` on, along `dim`, of each `tensor[i]`.

    `start` and `length` are integers or vectors. For the jagged layout `dim` must be 1, and the
    first two dimensions must be viewable as one.
    """
    name = "nested.narrow"
    is_jagged, tensor = wants_jagged(name, layout), dense_argument(name, tensor)
    dim = shapes.wrap_dim(dim, tensor.ndim)
    if dim == 0 or (is_jagged and dim != 1):
        wanted = "1 for the jagged layout" if is_jagged else "a dimension after the batch"
        raise RuntimeError(
            f"{name}: dim must be {wanted}, got {dim} for shape {tuple(tensor.shape)}"
        )
    count, width = len(tensor), tensor.size(dim)
    given = [dense_argument(name, x) for x in (start, length)]
    if any(tuple(x.shape) not in ((), (1,), (count,)) for x in given):
        raise RuntimeError(
            f"{name}: start and length need one entry, or one for each of {count} rows"
        )
    starts, lengths = (
        derive(_broadcast, integer_table(name, "start and length", x, x.ndim), sizes=(count,))
        for x in given
    )
    message = f"{name}: component {{}} does not lie within the {width} entries of dimension {dim}"
    limit = tables.constant(width)
    check_components(_leaves_row, starts, lengths, limit, error=RuntimeError, message=message)
    if is_jagged:
        offsets = derive(_row_offsets, starts, lengths, sizes=(width,))
        buffer = tensor.view(count * width, *tensor.shape[2:])
        return JaggedTensor(buffer, Rows(offsets, lengths, None, len(buffer), False))
    firsts, counts = (tables.contents(name, table).tolist() for table in (starts, lengths))
    parts = [tensor[i].narrow(dim - 1, firsts[i], counts[i]) for i in range(count)]
    return viewing_all(parts, tensor, tensor.ndim - 1)


def _row_counts(xp: Any, mask: Any) -> Any:
    return xp.sum(mask, -1).reshape(math.prod(mask.shape[:-1]))


def _chosen(xp: Any, mask: Any, capacity: int) -> Any:
    order = xp.argsort(~mask.reshape(mask.size), stable=True)
    return xp.concatenate([order, xp.full(capacity, NOWHERE)])[:capacity]


@api_boundary
def masked_select(tensor: Tensor, mask: Tensor) -> JaggedTensor:
    """Return a jagged tensor with the chosen elements of each row of the last dimension."""
    name = "nested.masked_select"
    tensor, mask = dense_argument(name, tensor), dense_argument(name, mask)
    if mask.dtype is not dtypes.bool or not tensor.ndim:
        raise RuntimeError(
            f"{name}: expected a tensor with at least one dimension and a Boolean mask, got shape "
            f"{tuple(tensor.shape)} and {mask.dtype}"
        )
    chosen = access.read(mask.expand(tensor.shape))
    rows = Rows.of_lengths(derive(_row_counts, chosen), tensor.numel())
    index = derive(_chosen, chosen, sizes=(rows.capacity,))
    return JaggedTensor(rows.guarded(take_rows(tensor.flatten(), index)), rows)


@api_boundary
def to_padded_tensor(
    input: NestedTensor, padding: float, output_size: Sequence[int] | None = None
) -> Tensor:
    """Return a dense copy of a nested tensor, with `padding` after the end of each component."""
    if not isinstance(input, NestedTensor):
        raise TypeError(f"to_padded_tensor: expected a nested tensor, got {type(input).__name__}")
    return input.to_padded_tensor(padding, output_size)
