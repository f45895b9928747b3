"""Batch rules for losses, normalisation, embeddings and attention."""

from __future__ import annotations

import functools
from typing import Any

from jtransforms.core.batching import Pair, batched_at
from jtransforms.core.primitive import Primitive
from jtransforms.ops.nn import attention_blocks, attention_cudnn, embedding, normalization

from . import families
from .helpers import (
    batch_rule,
    batch_size,
    ensure_bdim,
    reshape_dim_into,
    reshape_dim_outof,
)


def _samples(op: Primitive, x: Pair, *parameters: Pair, **static: Any) -> Any:
    """With shared parameters, the batch joins the samples, which the primitive treats apart."""
    if x.bdim is None or any(parameter.bdim is not None for parameter in parameters):
        return NotImplemented
    result = op(reshape_dim_into(x.bdim, 0, x.value), *(p.value for p in parameters), **static)
    return Pair(reshape_dim_outof(0, x.value.shape[x.bdim], result, x.shape[0]), 0)


def _heads(op: Primitive, mask: Pair, *operands: Pair, **static: Any) -> Any:
    """With a shared mask and scale, the examples are more heads."""
    if mask.bdim is not None or operands[3].bdim is not None:
        return NotImplemented
    size = batch_size(*operands)
    given = [
        x.value if x is operands[3] or x.value is None else ensure_bdim(x, size) for x in operands
    ]
    return batched_at(op(mask.value, *given, **static), 0)


families.leading_bdims(normalization.layer_norm_p, normalization.rms_norm_p, embedding.one_hot_p)
for _op in (normalization.group_norm_p, normalization.fixed_norm_p):
    _op.batch_rule = functools.partial(_samples, _op)

for _op in (attention_blocks.blocks_p, attention_blocks.backward_p):
    _op.batch_rule = functools.partial(_heads, _op)
families.variadic_bdims(attention_cudnn.cudnn_p, attention_cudnn.backward_p)
families.pointwise(embedding.scale_gradient_p)


@batch_rule(embedding.embedding_p)
def _embedding(weight: Pair, index: Pair) -> Any:
    if weight.bdim is None:
        return Pair(embedding.embedding_p(weight.value, index.value), index.bdim)
    return NotImplemented
