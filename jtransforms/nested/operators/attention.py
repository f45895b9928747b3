"""Scaled dot-product attention within each component."""

from __future__ import annotations

import math
from typing import Any

from jtransforms.base import dtypes, shapes
from jtransforms.dispatch.apply import apply_many, copied
from jtransforms.dispatch.layers import floating
from jtransforms.nested.base import Call, handles
from jtransforms.nested.construction import from_dense, to_jagged
from jtransforms.nested.jagged import JaggedTensor
from jtransforms.nested.mapping import broadcast_by_component, nested_like
from jtransforms.nested.operators.blocks import block_pairs_p
from jtransforms.nested.operators.pointwise import in_layout_of
from jtransforms.nested.operators.terms import Running, Weights
from jtransforms.ops.nn.attention import scaled_dot_product_attention
from jtransforms.ops.nn.dropout import check_rate
from jtransforms.ops.pointwise.choosing import where
from jtransforms.ops.random.sampling import randint
from jtransforms.tensors.layout import preserved_strides


def _describe(x: Any) -> str:
    return str(x._describe() if x.is_nested else tuple(x.shape))


def _sequences(x: Any) -> JaggedTensor | None:
    """Return an operand as a jagged tensor with ragged tokens, if no other dimension is ragged."""
    tokens = x.ndim - 2
    if not x.is_nested:
        return from_dense(x, tokens)
    ragged = [dim for dim, size in enumerate(x._regular_sizes()) if size is None]
    if ragged != [tokens]:
        return None
    return x if isinstance(x, JaggedTensor) else to_jagged(x)


@handles(scaled_dot_product_attention)
def _attention(call: Call) -> Any:
    given = call["query"], call["key"], call["value"]
    query = given[0]
    if query.ndim < 3 or any(x.ndim != query.ndim or len(x) != len(query) for x in given):
        raise RuntimeError(
            f"{call.name}: expected a query, a key and a value with one batch size and one rank, of 3 "
            f"or more; got shapes {', '.join(map(_describe, given))}"
        )
    if any(isinstance(x, JaggedTensor) and x._dim != x.ndim - 2 for x in given):
        raise RuntimeError(
            f"{call.name}: the ragged dimension must be the last but one, got shapes "
            f"{', '.join(map(_describe, given))}. Use .transpose(1, 2) to put the heads first."
        )
    operands: list[Any] = list(map(_sequences, given))
    if call["attn_mask"] is not None or any(x is None for x in operands):
        result = broadcast_by_component(call, query.ndim)
        return nested_like(query, result) if query.is_nested else result
    result = _by_blocks(call, *operands)
    if query.is_nested:
        return in_layout_of(call, result)
    return result._rows_first().unflatten(0, (len(query), query.size(-2))).movedim(1, -2)


def _by_blocks(
    call: Call, query: JaggedTensor, key: JaggedTensor, value: JaggedTensor
) -> JaggedTensor:
    dtype, rate = floating(call.name, query._buffer), call["dropout_p"]
    check_rate(call.name, rate)
    if key.dtype != dtype or value.dtype != dtype or query.size(-1) != key.size(-1):
        raise RuntimeError(
            f"{call.name}: expected one dtype, and as many features in the query as in the key; got "
            + ", ".join(f"{x.dtype} {x._describe()}" for x in (query, key, value))
        )
    buffers = query._buffer, key._buffer, value._placed_as(call.name, key._rows)
    q, k, v = (x.to(dtypes.opmath(dtype)) for x in buffers)
    if call["enable_gqa"]:
        if q.ndim < 3 or any(not x.size(-3) or q.size(-3) % x.size(-3) for x in (k, v)):
            raise RuntimeError(
                f"{call.name}: the heads of the key {key._describe()} and the value "
                f"{value._describe()} must divide those of the query {query._describe()}"
            )
        k, v = (x.repeat_interleave(q.size(-3) // x.size(-3), -3) for x in (k, v))
    heads = shapes.broadcast(*(x.shape[:-2] for x in (q, k, v)), name=call.name)
    q, k, v = (x.expand(*heads, *x.shape[-2:]) for x in (q, k, v))
    q = q * (1 / math.sqrt(max(q.size(-1), 1)) if call["scale"] is None else call["scale"])
    places = [table for x in (query, key) for table in (x._rows.starts(), x._rows.sizes())]
    seeds = [randint(2**31 - 1, (*x.shape[:-1], 1)) for x in (q, k)] if rate else []
    static = {"term": Running(Weights(float(rate), dtype.dtype)), "causal": bool(call["is_causal"])}
    mixed, total, _ = apply_many(block_pairs_p, *places, q, k, v, *seeds, **static)
    # A query that has no key to attend to gets zeros, as for dense tensors.
    result = mixed / where(total == 0, 1, total)
    result = (result * (1 / (1 - rate) if rate < 1 else 0) if rate else result).to(dtype)
    if result.shape == query._buffer.shape:  # code views the heads side by side again
        result = copied(result, preserved_strides(query._buffer._layout))
    return query._with(result)
