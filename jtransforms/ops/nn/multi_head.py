"""Multi-head attention with its projections, as `torch.nn.MultiheadAttention` calls it."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

from jtransforms.base import dtypes
from jtransforms.dispatch.layers import functional
from jtransforms.ops.arranging.joining import cat
from jtransforms.ops.nn.attention import scaled_dot_product_attention
from jtransforms.ops.nn.dropout import dropout
from jtransforms.ops.nn.linear import linear
from jtransforms.tensors.tensor import Tensor

_NAME = "multi_head_attention_forward"


def _expect(holds: bool, message: str, error: type[Exception] = AssertionError) -> None:
    if not holds:
        raise error(f"{_NAME}: {message}")


def _additive(role: str, mask: Tensor, query: Tensor, extra: int) -> Tensor:
    """Return numbers to add to the scores, with zeros for `extra` keys. True hides a key."""
    if mask.dtype is dtypes.bool:
        mask = query.new_zeros(mask.shape).masked_fill(mask, -math.inf)
    _expect(mask.is_floating_point(), f"{role} must be bool or floating-point, got {mask.dtype}")
    return cat([mask, mask.new_zeros(*mask.shape[:-1], extra)], -1) if extra else mask


def _heads(x: Tensor, count: int) -> Tensor:
    """Turn `(steps, batch, features)` into `(batch, heads, steps, features / heads)`."""
    return x.unflatten(2, (count, x.shape[2] // count)).permute(1, 2, 0, 3)


def _memory(
    projected: Tensor, static: Tensor | None, bias: Tensor | None, heads: int, add_zero: bool
) -> Tensor:
    """Return all the keys, or all the values, by head."""
    batch, width = projected.shape[1], projected.shape[2] // heads
    if bias is not None:
        _expect(static is None, "a bias cannot be added to a static key or value")
        projected = cat([projected, bias.expand(1, batch, -1)])
    if static is not None:
        _expect(
            static.ndim == 3 and static.shape[::2] == (batch * heads, width),
            f"expected a static key or value ({batch * heads}, S, {width}), got {tuple(static.shape)}",
        )
    x = _heads(projected, heads) if static is None else static.unflatten(0, (batch, heads))
    return cat([x, x.new_zeros(batch, heads, 1, width)], 2) if add_zero else x


@functional
def multi_head_attention_forward(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    embed_dim_to_check: int,
    num_heads: int,
    in_proj_weight: Tensor | None,
    in_proj_bias: Tensor | None,
    bias_k: Tensor | None,
    bias_v: Tensor | None,
    add_zero_attn: bool,
    dropout_p: float,
    out_proj_weight: Tensor,
    out_proj_bias: Tensor | None,
    training: bool = True,
    key_padding_mask: Tensor | None = None,
    need_weights: bool = True,
    attn_mask: Tensor | None = None,
    use_separate_proj_weight: bool = False,
    q_proj_weight: Tensor | None = None,
    k_proj_weight: Tensor | None = None,
    v_proj_weight: Tensor | None = None,
    static_k: Tensor | None = None,
    static_v: Tensor | None = None,
    average_attn_weights: bool = True,
    is_causal: bool = False,
) -> tuple[Tensor, Tensor | None]:
    """Project a query `(L, N, E)` and a key and value `(S, N, E)`, attend, and project the result.

    Returns the output and, with `need_weights`, the attention weights. `N` may be absent. In both
    masks, true hides a key. `is_causal` promises that `attn_mask` is the causal mask.
    """
    given = [tuple(x.shape) for x in (query, key, value)]
    _expect(
        query.ndim in (2, 3)
        and query.ndim == key.ndim
        and key.shape[:-1] == value.shape[:-1]
        and query.shape[1:-1] == key.shape[1:-1],
        f"expected a query (L, N, E) and a key and value (S, N, E), with or without N, got {given}",
    )
    is_batched = query.ndim == 3
    inputs = [x if is_batched else x.unsqueeze(1) for x in (query, key, value)]
    length, batch, features = inputs[0].shape
    _expect(
        features == embed_dim_to_check and num_heads > 0 and not features % num_heads,
        f"expected {embed_dim_to_check} features, divisible among {num_heads} heads, got {features}",
    )
    _expect((bias_k is None) == (bias_v is None), "give both bias_k and bias_v, or neither")
    _expect(attn_mask is not None or not is_causal, "is_causal needs attn_mask too", RuntimeError)

    weights: Sequence[Any] = q_proj_weight, k_proj_weight, v_proj_weight
    if not use_separate_proj_weight:
        weights = [None] if in_proj_weight is None else in_proj_weight.chunk(3)
    _expect(all(w is not None for w in weights), "a weight of the input projection is missing")
    biases: Sequence[Any] = [None] * 3 if in_proj_bias is None else in_proj_bias.chunk(3)
    q, k, v = (linear(*parts) for parts in zip(inputs, weights, biases, strict=True))
    q = _heads(q, num_heads)
    k = _memory(k, static_k, bias_k, num_heads, add_zero_attn)
    v = _memory(v, static_v, bias_v, num_heads, add_zero_attn)

    extra = (bias_k is not None) + bool(add_zero_attn)
    keys, mask = k.shape[2] - extra, None
    is_causal = bool(is_causal) and key_padding_mask is None and not need_weights
    if attn_mask is not None and not is_causal:
        allowed = (length, keys), (batch * num_heads, length, keys)
        message = (
            f"attn_mask must have shape {allowed[0]} or {allowed[1]}, got {tuple(attn_mask.shape)}"
        )
        _expect(attn_mask.shape in allowed, message, RuntimeError)
        mask = _additive("attn_mask", attn_mask, query, extra)
        mask = mask.unflatten(0, (batch, num_heads)) if mask.ndim == 3 else mask
    if key_padding_mask is not None:
        shape = (batch, keys) if is_batched else (keys,)
        message = f"key_padding_mask must have shape {shape}, got {tuple(key_padding_mask.shape)}"
        _expect(key_padding_mask.shape == shape, message)
        padding = _additive("key_padding_mask", key_padding_mask, query, extra)
        padding = padding.reshape(batch, 1, 1, keys + extra)
        mask = padding if mask is None else mask + padding

    rate, shares = dropout_p if training else 0.0, None
    if need_weights:
        scores = (q * q.shape[-1] ** -0.5) @ k.mT
        shares = dropout((scores if mask is None else scores + mask).softmax(-1), rate)
        mixed = shares @ v
        shares = shares.mean(1) if average_attn_weights else shares
    else:
        mixed = scaled_dot_product_attention(q, k, v, mask, rate, is_causal)
    output = linear(mixed.permute(2, 0, 1, 3).flatten(2), out_proj_weight, out_proj_bias)
    if is_batched:
        return output, shares
    return output.squeeze(1), shares if shares is None else shares.squeeze(0)
