"""The batch rules of products. A shared operand is never copied."""

from __future__ import annotations

from typing import Any

from jtransforms.core import values
from jtransforms.core.batching import Pair
from jtransforms.ops.products.cdist import cdist_p
from jtransforms.ops.products.contraction import DimPairs, contract_p, free_dims
from jtransforms.ops.products.matrices import cross_p

from .helpers import batch_rule, bdim_to_front, logical_rank, pad_to_rank, skip_bdim


@batch_rule(contract_p)
def _contract(x: Pair, y: Pair, *, summed: DimPairs, batch: DimPairs) -> Pair:
    summed = skip_bdim(x, summed[0]), skip_bdim(y, summed[1])
    batch = skip_bdim(x, batch[0]), skip_bdim(y, batch[1])
    if x.bdim is not None and y.bdim is not None:
        batch, bdim = ((x.bdim, *batch[0]), (y.bdim, *batch[1])), 0
    else:  # the batch is one more free dimension of the operand that has it
        free = [(0, d) for d in free_dims(x.value.ndim, summed[0], batch[0])]
        free += [(1, d) for d in free_dims(y.value.ndim, summed[1], batch[1])]
        bdim = len(batch[0]) + free.index((1, y.bdim) if x.bdim is None else (0, x.bdim))  # type: ignore[arg-type]
    return Pair(contract_p(x.value, y.value, summed=summed, batch=batch), bdim)


@batch_rule(cross_p)
def _cross(*pairs: Pair, dim: int) -> Pair:
    fronted = [
        values.reshape(pair.value, (1, *pair.shape)) if pair.bdim is None else bdim_to_front(pair)
        for pair in pairs
    ]
    return Pair(cross_p(*fronted, dim=dim + 1), 0)


@batch_rule(cdist_p)
def _cdist(x: Pair, y: Pair, **static: Any) -> Pair:
    rank = max(logical_rank(x), logical_rank(y))
    return Pair(cdist_p(pad_to_rank(x, rank), pad_to_rank(y, rank), **static), 0)
