"""Scaled dot-product attention."""

from __future__ import annotations

import math
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jtransforms.base import dtypes, shapes
from jtransforms.base.types import Shape
from jtransforms.core import values
from jtransforms.core.state import state
from jtransforms.dispatch.apply import apply_strided, evaluate
from jtransforms.dispatch.layers import floating, functional, fused
from jtransforms.ops.nn import attention_cudnn as cudnn
from jtransforms.ops.nn.attention_blocks import BLOCK, blocks_p, exponentials, masked
from jtransforms.ops.nn.dropout import check_rate, draw_mask
from jtransforms.tensors import access
from jtransforms.tensors.layout import preserved_strides
from jtransforms.tensors.tensor import Tensor, wrap
from jtransforms.xla.compile import precision
from jtransforms.xla.sizes import is_static
from jtransforms.xla.tracing import is_tracing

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
    stored: Any,
) -> jax.Array:
    if grouped:
        key, value = (jnp.repeat(x, query.shape[-3] // x.shape[-3], -3) for x in (key, value))
    scores = masked(jnp.matmul(query * scale, key.mT, precision=precision(stored)), mask)
    if causal:
        scores = masked(scores, jnp.tri(query.shape[-2], key.shape[-2], dtype=bool))
    weights, _, total = exponentials(scores)
    weights /= total
    if keep is not None:
        weights *= keep * boost
    return jnp.matmul(weights, value, precision=precision(stored))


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


def _with_room(mask: Tensor | None, key: Tensor, value: Tensor) -> tuple[Any, Any, Any]:
    """Add masked keys, up to one of a few lengths, so that eager decoding compiles no kernel a token."""
    length = key.size(-2)
    spare = -length % max(16, 1 << length.bit_length() >> 3)

    def longer(x: Any, dim: int) -> Any:
        zeros = np.zeros((*x.shape[:dim], spare, *x.shape[dim + 1 :]), x.dtype)
        return values.concatenate([x, zeros], dim)

    if not spare:
        return mask, key, value
    seen = np.arange(length + spare) < length
    seen = seen if mask is None else longer(access.read(mask), mask.ndim - 1)
    key, value = (longer(access.read(x), x.ndim - 2) for x in (key, value))
    return seen, key, value


def _is_decoding(shape: Shape, mask: Tensor | None) -> bool:
    if shape[-2] != 1 or state.grad_enabled or state.levels or is_tracing():
        return False
    return mask is None or (mask.dtype is dtypes.bool and mask.shape[-1:] == shape[-1:])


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
    strides = preserved_strides(query._layout) if is_flash else None
    static: dict[str, Any] = {"causal": bool(is_causal), "stored": dtype.dtype}
    is_plain = is_flash and attn_mask is None and type(scale) is float and is_static(shape)
    if is_plain and cudnn.applies(query, key, value, bool(is_causal)):
        options = {
            "implementation": cudnn.IMPLEMENTATION,
            "scale": scale,
            "causal": bool(is_causal),
        }
        return apply_strided(cudnn.cudnn_p, strides, query, key, value, **options)
    if keep is None and is_static(shape) and min(shape[-2:]) > 2 * BLOCK:
        if enable_gqa:
            key, value = (x.repeat_interleave(shape[-3] // x.size(-3), -3) for x in (key, value))
        batch = shapes.broadcast(shape[:-2], value.shape[:-2])
        given = attn_mask, *(x.expand(*batch, -1, -1) for x in (query, key, value)), scale
        (result, *_), is_new = evaluate(blocks_p, given, {"dtype": dtype.dtype, **static})
        return wrap(result, strides, owned=is_new)
    if keep is None and not is_causal and _is_decoding(shape, attn_mask):
        attn_mask, key, value = _with_room(attn_mask, key, value)
    operands = attn_mask, keep, query, key, value, scale, boost
    return attention_p.on(
        *operands, dtype=dtype, strides=strides, grouped=bool(enable_gqa), **static
    )
