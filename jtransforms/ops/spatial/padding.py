"""Padding with a constant, or with the input's own elements."""

from __future__ import annotations

from typing import Any

import jax
import jax.numpy as jnp

from jtransforms.base import dtypes, shapes
from jtransforms.base.types import Dims, Number
from jtransforms.core.primitive import primitive
from jtransforms.core.values import cast_array, tangent_follows
from jtransforms.dispatch.apply import apply, copied
from jtransforms.dispatch.layers import functional
from jtransforms.ops.spatial import windows
from jtransforms.tensors.layout import preserved_strides
from jtransforms.tensors.tensor import Tensor

#: How much to add before and after each of the last dimensions. A negative amount crops.
Widths = tuple[tuple[int, int], ...]


def _resized(x: jax.Array, value: Any, widths: Widths) -> jax.Array:
    config = [(0, 0, 0)] * (x.ndim - len(widths)) + [(*pair, 0) for pair in widths]
    return jax.lax.pad(x, cast_array(value, x.dtype), config)


@primitive("pad_constant", linear=True)
def pad_constant_p(x: jax.Array, value: Any, *, widths: Widths) -> jax.Array:
    return _resized(x, value, widths)


@tangent_follows
@primitive("pad_from_input", linear=True)
def pad_from_input_p(x: jax.Array, *, widths: Widths, mode: str) -> jax.Array:
    crops = tuple((min(before, 0), min(after, 0)) for before, after in widths)
    margins = [(0, 0)] * (x.ndim - len(widths)) + [(max(a, 0), max(b, 0)) for a, b in widths]
    if mode == "circular":  # it wraps around what is left; the others see the whole input
        return jnp.pad(_resized(x, False, crops), margins, "wrap")
    if mode == "reflect":
        return _resized(jnp.pad(x, margins, mode), False, crops)
    for axis, (before, after) in enumerate(margins):
        if before or after:
            first, last = (jax.lax.index_in_dim(x, end, axis) for end in (0, -1))
            x = jnp.concatenate([first.repeat(before, axis), x, last.repeat(after, axis)], axis)
    return _resized(x, False, crops)


def _check_source(input: Tensor, widths: Widths, mode: str) -> None:
    """Check that the input has the elements that a mode copies."""
    rank = len(widths)
    if not 1 <= rank <= 3 or input.ndim - rank not in (1, 2):
        raise NotImplementedError(
            f"pad: mode {mode!r} pads the last 1, 2 or 3 dimensions of an input with one or two "
            f"more, got {2 * rank} amounts for shape {tuple(input.shape)}. Use unsqueeze to add one."
        )
    if mode != "circular":
        windows.check_filled("pad", input, rank)
    for size, pair in zip(input.shape[-rank:], widths, strict=True):
        kept = size + min(*pair, 0)
        limit = {"reflect": size - 1, "circular": kept}.get(mode)
        if limit is not None and max(pair) > limit:
            raise RuntimeError(
                f"pad: mode {mode!r} can add at most {limit} to a side of a dimension of size "
                f"{size}, got {pair}. Pad in several steps."
            )


@functional
def pad(input: Tensor, pad: Dims, mode: str = "constant", value: Number | None = None) -> Tensor:
    """Pad by `(before, after)` amounts, from the last dimension back. A negative amount crops.

    The modes are `constant`, `reflect`, `replicate` and `circular`.
    """
    amounts = shapes.as_ints(pad)
    if len(amounts) % 2 or len(amounts) > 2 * input.ndim:
        raise RuntimeError(
            f"pad: expected two amounts for each of at most {input.ndim} dimensions, got {amounts}"
        )
    if mode not in ("constant", "reflect", "replicate", "circular"):
        raise NotImplementedError(
            f"pad: mode must be 'constant', 'reflect', 'replicate' or 'circular', got {mode!r}"
        )
    widths = tuple(zip(amounts[::2], amounts[1::2], strict=True))[::-1]
    if mode != "constant":
        if value:
            raise RuntimeError(f"pad: mode {mode!r} takes no value, got {value}")
        _check_source(input, widths, mode)
    lead = input.ndim - len(widths)
    pairs = list(zip(input.shape[lead:], widths, strict=True))
    size = tuple(n + before + after for n, (before, after) in pairs)
    if mode in ("constant", "circular"):
        is_overcut = any(n + min(before, 0) + min(after, 0) < 0 for n, (before, after) in pairs)
    else:
        is_overcut = any(n < 0 for n in size) or all(n == 0 for n in size)
    if is_overcut:
        raise RuntimeError(f"pad: {amounts} crops too much from shape {tuple(input.shape)}")
    shapes.check_size("pad", (*input.shape[:lead], *size), input.dtype)
    if mode == "circular":
        return apply(pad_from_input_p, input, widths=widths, mode=mode)
    if mode != "constant":
        run = windows.apply_in_format if lead == 2 else apply
        return run(pad_from_input_p, input, widths=widths, mode=mode)
    if all(amount <= 0 for amount in amounts):
        for dim, (n, (before, after)) in enumerate(pairs, lead):
            input = input.narrow(dim, -before, n + before + after)
        return copied(input, preserved_strides(input._layout))
    fill = dtypes.fit_number(0 if value is None else value, input.dtype)
    return windows.apply_in_format(pad_constant_p, input, fill, widths=widths)
