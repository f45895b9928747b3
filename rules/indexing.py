"""Batch rules for reads and writes at indices. A shared table is never copied for a read."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from jtransforms.base.types import Value
from jtransforms.core.batching import Pair
from jtransforms.core.primitive import Primitive
from jtransforms.ops.indexing import kernels
from jtransforms.ops.indexing.kernels import Address

from . import families
from .helpers import batch_rule, batch_size, bdim_to_front, ensure_bdim, logical_rank, pad_to_rank

families.variadic_bdims(kernels.rank_p)


def _batched(at: Address, in_array: bool, indices: Sequence[Pair]) -> tuple[Address, list[Value]]:
    """Return the address and the indices that give the part a leading batch dimension."""
    in_indices = any(index.bdim is not None for index in indices)
    paired = tuple((dim + in_array, other + in_indices) for dim, other in at.paired)
    address = Address(
        tuple(dim + in_array for dim in at.dims),
        (0,) * in_indices + tuple(place + 1 for place in at.places),
        ((0, 0),) * (in_array and in_indices) + paired,
    )
    return address, [pad_to_rank(index, len(at.places)) for index in indices]


@batch_rule(kernels.take_p)
def _take(x: Pair, *indices: Pair, at: Address) -> Pair:
    at, aligned = _batched(at, x.bdim is not None, indices)
    return Pair(kernels.take_p(bdim_to_front(x), *aligned, at=at), 0)


def _write_rule(op: Primitive) -> None:
    @batch_rule(op)
    def rule(x: Pair, source: Pair, *indices: Pair, at: Address, **static: Any) -> Pair:
        target = ensure_bdim(x, batch_size(x, source, *indices))
        part_rank = len(at.places) + len(at.free(logical_rank(x)))
        at, aligned = _batched(at, True, indices)
        return Pair(op(target, pad_to_rank(source, part_rank), *aligned, at=at, **static), 0)


_write_rule(kernels.put_p)
_write_rule(kernels.reduce_p)
