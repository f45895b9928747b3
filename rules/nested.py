"""Batch rules for the primitives of nested tensors, whose arrays have their rows first.

The batch becomes one more dimension of each row. Examples with tables of their own are left to
`jax.vmap`.
"""

from __future__ import annotations

from typing import Any

from jtransforms.core.batching import Pair, batched_at
from jtransforms.core.primitive import Primitive
from jtransforms.core.rebatch import with_bdim_at
from jtransforms.nested.blocks import TABLES, block_pairs_p
from jtransforms.nested.kernels import put_rows_p, reduce_rows_p, scan_rows_p, take_rows_p

from .helpers import batch_rule, batch_size


def _after_rows(op: Primitive, pairs: Any, is_table: list[bool], static: dict[str, Any]) -> Any:
    """Run a primitive with the batch as dimension 1 of all its arrays."""
    if any(pair.bdim is not None for pair, table in zip(pairs, is_table, strict=True) if table):
        return NotImplemented
    size = batch_size(*pairs)
    operands = [
        pair.value if table else with_bdim_at(pair, 1, size)
        for pair, table in zip(pairs, is_table, strict=True)
    ]
    return batched_at(op(*operands, **static), 1)


for _op in (reduce_rows_p, scan_rows_p):
    _op.batch_rule = lambda *pairs, _op=_op, **static: _after_rows(
        _op, pairs, [False, True], static
    )


@batch_rule(block_pairs_p)
def _block_pairs(*pairs: Pair, **static: Any) -> Any:
    return _after_rows(block_pairs_p, pairs, [i < TABLES for i in range(len(pairs))], static)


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
