"""Scaled dot-product attention."""

from __future__ import annotations

import math
from typing import Any

import jax
import jax.numpy as jnp

from jtransforms.base import dtypes, shapes
from jtransforms.base.types import Shape
from jtransforms.dispatch.layers import floating, functional, fused
from jtransforms.ops.nn.dropout import check_rate, draw_mask
from jtransforms.tensors.layout import preserved_strides
from jtransforms.tensors.tensor import Tensor
from jtransforms.xla.compile import precision

_NAME = "scaled_dot_product_attention"


@fused("attention", indices=2)
def attention_p(
    mask: jax.Array | None,
    keep: jax.Array | None,
    query: jax.Array,
    key: jax.Array,
    value: jax.Array,
    scale: jax.Array,
    boost: jax.Array,
    *,
    causal: bool,
    grouped: bool,
) -> jax.Array:
    if grouped:
        key, value = (jnp.repeat(x, query.shape[-3] // x.shape[-3], -3) for x in (key, value))
    scores = jnp.matmul(query * scale, key.mT, precision=precision())
    if mask is not None:
        is_boolean = mask.dtype == bool
        scores = (
            jnp.where(mask, scores, -jnp.inf) if is_boolean else scores + mask.astype(scale.dtype)
        )
    if causal:
        scores = jnp.where(jnp.tri(query.shape[-2], key.shape[-2], dtype=bool), scores, -jnp.inf)
    # A query that may attend to nothing gets zeros, where a plain softmax gives NaN.
    largest = jax.lax.stop_gradient(scores).max(-1, keepdims=True, initial=-jnp.inf)
    is_empty = largest == -jnp.inf
    weights = jnp.exp(scores - jnp.where(is_empty, 0, largest))
    weights /= jnp.where(is_empty, 1, weights.sum(-1, keepdims=True))
    if keep is not None:
        weights *= keep * boost
    return jnp.matmul(weights, value, precision=precision())


def _scores_shape(query: Tensor, key: Tensor, value: Tensor, grouped: bool) -> Shape:
    q, k, v = (tuple(x.shape) for x in (query, key, value))
    if min(map(len, (q, k, v))) < 2 + grouped or q[-1] != k[-1] or k[-2] != v[-2]:
        heads = "H, " * grouped
        raise RuntimeError(
            f"{_NAME}: expected a query (..., {heads}L, E), a key (..., {heads}S, E) and a value "
            f"(..., {heads}S, Ev), got shapes {q}, {k} and {v}"
        )
    if grouped:
        if any(not shape[-3] or q[-3] % shape[-3] for shape in (k, v)):
            raise RuntimeError(
                f"{_NAME}: the {k[-3]} key heads and {v[-3]} value heads must divide the {q[-3]} "
                "query heads"
            )
        k, v = ((*shape[:-3], q[-3], *shape[-2:]) for shape in (k, v))
    shapes.broadcast(q[:-2], k[:-2], v[:-2], name=_NAME)
    return (*shapes.broadcast(q[:-2], k[:-2]), q[-2], k[-2])


def _fits_flash_kernel(
    query: Tensor, key: Tensor, value: Tensor, mask: Tensor | None, grouped: bool
) -> bool:
    """Return whether PyTorch picks its fused kernel, whose result has the query's strides.

    Code relies on that when it views the heads side by side again. That kernel also takes a mask
    together with `is_causal`.
    """
    shared = 1 if grouped else 2
    return (mask is None or mask.ndim in (2, 4)) and all(
        x.ndim == 4
        and x.stride(-1) == 1
        and x.shape[:shared] == query.shape[:shared]
        and x.shape[-1] == query.shape[-1]
        for x in (query, key, value)
    )


@functional
def scaled_dot_product_attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attn_mask: Tensor | None = None,
    dropout_p: float = 0.0,
    is_causal: bool = False,
    scale: float | None = None,
    enable_gqa: bool = False,
) -> Tensor:
    """Return `softmax(scale * query @ key.mT + mask) @ value`.

    Args:
        query: Of shape `(..., L, E)`.
        key: Of shape `(..., S, E)`.
        value: Of shape `(..., S, Ev)`.
        attn_mask: Broadcasts to `(..., L, S)`: true where attention is allowed, or numbers to add.
        dropout_p: The probability of dropping each attention weight.
        is_causal: Whether query `i` attends only to the keys up to `i`.
        scale: By default, `1 / sqrt(E)`.
        enable_gqa: Whether groups of query heads (dimension -3) share a key and value head.
    """
    dtype = floating(_NAME, query)
    if key.dtype != dtype or value.dtype != dtype:
        raise RuntimeError(
            f"{_NAME}: expected query, key and value to have the same dtype, got {dtype}, "
            f"{key.dtype} and {value.dtype}"
        )
    shape = _scores_shape(query, key, value, bool(enable_gqa))
    is_flash = not dropout_p and _fits_flash_kernel(query, key, value, attn_mask, bool(enable_gqa))
    if attn_mask is not None:
        if is_causal and not is_flash:
            raise RuntimeError(f"{_NAME}: explicit attn_mask should not be set when is_causal=True")
        if attn_mask.dtype not in (dtypes.bool, dtypes.float32, dtype):
            raise RuntimeError(
                f"{_NAME}: attn_mask must be bool, float32 or {dtype}, got {attn_mask.dtype}"
            )
        shapes.check_broadcasts_to(f"{_NAME} (attn_mask)", attn_mask._layout.shape, shape)
    check_rate(_NAME, dropout_p)
    keep = draw_mask(_NAME, shape, dropout_p) if dropout_p else None
    boost = 1 / (1 - dropout_p) if dropout_p < 1 else 0.0
    scale = 1 / math.sqrt(max(query.shape[-1], 1)) if scale is None else scale
    operands: tuple[Any, ...] = attn_mask, keep, query, key, value, scale, boost
    strides = preserved_strides(query._layout) if is_flash else None
    return attention_p.on(
        *operands, dtype=dtype, strides=strides, causal=bool(is_causal), grouped=bool(enable_gqa)
    )
