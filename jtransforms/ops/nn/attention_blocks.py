"""Attention for long sequences, a block of queries at a time, so that memory is linear in the length.

The backward step computes each block's weights again, from the two numbers that a query keeps. A causal block
sees only the keys up to its end.
"""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Iterator
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jtransforms.core import values
from jtransforms.dispatch.layers import fused
from jtransforms.xla.compile import precision
from jtransforms.xla.meshes import has_many_devices

#: The queries of one block.
BLOCK = 128
#: More blocks than this run in loops, of which there are this many if the attention is causal.
_MOST_RUNS = 8


def masked(scores: jax.Array, mask: jax.Array | None) -> jax.Array:
    """Apply a mask of Booleans, or of numbers to add."""
    if mask is None:
        return scores
    return (
        jnp.where(mask, scores, -jnp.inf)
        if mask.dtype == bool
        else scores + mask.astype(scores.dtype)
    )


def exponentials(scores: jax.Array) -> tuple[jax.Array, jax.Array, jax.Array]:
    """Return a softmax's numerators, the shift that was taken from the scores, and its denominators."""
    # A query that may attend to nothing gets zeros, where a plain softmax gives NaN.
    largest = lax.stop_gradient(scores).max(-1, keepdims=True, initial=-jnp.inf)
    is_empty = largest == -jnp.inf
    weights = jnp.exp(scores - (shift := jnp.where(is_empty, 0, largest)))
    return weights, shift, jnp.where(is_empty, 1, weights.sum(-1, keepdims=True))


def _product(stored: Any) -> Callable[[jax.Array, jax.Array], jax.Array]:
    return functools.partial(jnp.matmul, precision=precision(stored))


def _runs(length: int, causal: bool) -> Iterator[tuple[int, int, int]]:
    """Yield the first query, the number of blocks and their size, for each run of equal blocks."""
    count = length // BLOCK
    step = max(-(-count // _MOST_RUNS) if causal else count, 1)
    for at in range(0, count, step):
        yield at * BLOCK, min(step, count - at), BLOCK
    if length % BLOCK:
        yield count * BLOCK, 1, length % BLOCK


def _over_blocks(
    step: Callable[..., Any],
    carry: Any,
    mask: Any,
    query: jax.Array,
    key: jax.Array,
    causal: bool,
    stored: Any,
) -> tuple[Any, list[jax.Array]]:
    """Run `carry, parts = step(carry, scores, rows)` for each block, and join the parts.

    `rows` takes the block's part of an array with a row for each query.
    """
    joined = []
    for start, count, size in _runs(query.shape[-2], causal):
        end = min(start + count * size, key.shape[-2]) if causal else key.shape[-2]

        def block(carry: Any, first: Any, size: int = size, end: int = end) -> Any:
            def rows(x: jax.Array) -> jax.Array:
                return x if x.shape[-2] == 1 else lax.dynamic_slice_in_dim(x, first, size, -2)

            scores = _product(stored)(rows(query), key[..., :end, :].mT)
            scores = masked(scores, None if mask is None else rows(jnp.atleast_2d(mask))[..., :end])
            is_earlier = jnp.arange(end) <= first + jnp.arange(size)[:, None]
            return step(carry, masked(scores, is_earlier if causal else None), rows)

        if count == 1:
            carry, parts = block(carry, start)
        else:
            carry, parts = lax.scan(block, carry, start + size * jnp.arange(count))
            parts = [jnp.moveaxis(y, 0, -3).reshape(*y.shape[1:-2], -1, y.shape[-1]) for y in parts]
        joined.append(parts)
    return carry, [jnp.concatenate(parts, -2) for parts in zip(*joined, strict=True)]


def _each_head(kernel: Callable[..., Any]) -> Callable[..., Any]:
    """On a CPU, run a kernel for one head at a time, so that a block's scores stay in the cache."""

    @functools.wraps(kernel)
    def looped(mask: Any, *operands: Any, **static: Any) -> Any:
        heads = operands[0].shape[:-2]
        if jax.default_backend() != "cpu" or has_many_devices() or math.prod(heads) < 2:
            return kernel(mask, *operands, **static)

        def head(given: Any) -> Any:
            position, own = given
            place = (
                jnp.unravel_index(position, heads)[len(heads) + 2 - mask.ndim :] if is_split else ()
            )
            part = (
                mask[tuple(map(jnp.minimum, place, np.subtract(mask.shape, 1)))]
                if is_split
                else mask
            )
            return kernel(part, *(own.get(at, x) for at, x in enumerate(operands)), **static)

        is_split = mask is not None and mask.ndim > 2
        full = {at: x for at, x in enumerate(operands) if x is not None and x.ndim > 2}
        flat = {at: x.reshape(-1, *x.shape[-2:]) for at, x in full.items()}
        results = lax.map(head, (jnp.arange(math.prod(heads)), flat))
        return tuple(x.reshape(*heads, *x.shape[1:]) for x in results)

    return looped


@fused("attention_blocks", indices=1)
@_each_head
def blocks_p(
    mask: Any, query: Any, key: Any, value: Any, scale: Any, *, causal: bool, stored: Any
) -> Any:
    """Also gives each query's shift and denominator. The leading dimensions are equal."""
    product = _product(stored)

    def step(_: None, scores: jax.Array, rows: Any) -> Any:
        weights, shift, total = exponentials(scores)
        return None, [product(weights, value[..., : scores.shape[-1], :]) / total, shift, total]

    return tuple(_over_blocks(step, None, mask, query * scale, key, causal, stored)[1])


@fused("attention_blocks_backward", indices=1)
@_each_head
def backward_p(
    mask: Any, query: Any, key: Any, value: Any, scale: Any, *rest: Any, causal: bool, stored: Any
) -> Any:
    """Gives the gradients of the key and the value transposed, which is slow inside the loop over heads."""
    product = _product(stored)
    over_queries = functools.partial(jnp.einsum, "...qe,...qk->...ek", precision=precision(stored))
    output, shift, total, of_output, of_total = rest
    # Without the barrier, XLA would keep the forward step's scores in place of computing them again.
    query, of_output = lax.optimization_barrier((query * scale, of_output))
    of_output = of_output / total
    common = (of_output * output).sum(-1, keepdims=True) - (0 if of_total is None else of_total)

    def step(totals: Any, scores: jax.Array, rows: Any) -> Any:
        seen = (..., slice(scores.shape[-1]), slice(None))
        weights = jnp.exp(scores - rows(shift))
        slopes = weights * (product(rows(of_output), value[seen].mT) - rows(common))
        terms = over_queries(rows(query), slopes), over_queries(rows(of_output), weights)
        margins = [(0, 0)] * (key.ndim - 1) + [(0, key.shape[-2] - scores.shape[-1])]
        totals = [x + jnp.pad(term, margins) for x, term in zip(totals, terms, strict=True)]
        return totals, [product(slopes, key[seen])]

    zeros = [jnp.zeros_like(key.mT), jnp.zeros_like(value.mT)]
    (of_key, of_value), (of_query,) = _over_blocks(step, zeros, mask, query, key, causal, stored)
    return of_query * scale, of_key, of_value


def _blocks_vjp(saved: Any, cotangents: Any, wanted: Any, **static: Any) -> Any:
    of_output, _, of_total = cotangents
    if wanted[0] or of_output is None:
        return NotImplemented
    of_query, *transposed = backward_p(*saved, of_output, of_total, **static)
    found = of_query, *(values.movedim(x, x.ndim - 1, x.ndim - 2) for x in transposed)
    return [None, *(values.cast(x, static["dtype"]) for x in found), None]


blocks_p.keeps_outputs, blocks_p.vjp = True, _blocks_vjp
