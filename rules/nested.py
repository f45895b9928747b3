"""Batch rules for the primitives of nested tensors.

The batch becomes one more dimension of each row, or one more of the heads. Examples with tables of
their own are left to `jax.vmap`.
"""

from __future__ import annotations

import functools
from typing import Any

from jtransforms.core.batching import Pair, batched_at, with_bdim_at
from jtransforms.core.primitive import Primitive
from jtransforms.nested.kernels import (
    put_rows_p,
    reduce_rows_p,
    repeat_rows_p,
    scan_rows_p,
    take_rows_p,
)
from jtransforms.nested.operators.blocks import TABLES, block_pairs_p

from .helpers import batch_rule, batch_size


def _along_rows(op: Primitive, x: Pair, owners: Pair, **static: Any) -> Any:
    if owners.bdim is not None:
        return NotImplemented
    return Pair(op(with_bdim_at(x, 1, batch_size(x)), owners.value, **static), 1)


for _op in (reduce_rows_p, repeat_rows_p, scan_rows_p):
    _op.batch_rule = functools.partial(_along_rows, _op)


@batch_rule(block_pairs_p)
def _block_pairs(*pairs: Pair, **static: Any) -> Any:
    if any(table.bdim is not None for table in pairs[:TABLES]):
        return NotImplemented
    arrays = [with_bdim_at(pair, 0, batch_size(*pairs)) for pair in pairs[TABLES:]]
    return batched_at(block_pairs_p(*(t.value for t in pairs[:TABLES]), *arrays, **static), 0)


@batch_rule(take_rows_p)
def _take_rows(x: Pair, index: Pair) -> Any:
    if index.bdim is not None:
        return NotImplemented
    return Pair(take_rows_p(with_bdim_at(x, 1, batch_size(x)), index.value), len(index.shape))


@batch_rule(put_rows_p)
def _put_rows(x: Pair, rows: Pair, index: Pair) -> Any:
    if index.bdim is not None:
        return NotImplemented
    size = batch_size(x, rows)
    target, source = with_bdim_at(x, 1, size), with_bdim_at(rows, len(index.shape), size)
    return Pair(put_rows_p(target, source, index.value), 1)
