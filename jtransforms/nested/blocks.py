"""Attention over the blocks that each sequence covers, and its derivatives of any order.

The loops have run-time bounds, which JAX cannot differentiate in reverse. But the derivative of a
sum over pairs of blocks is another such sum, of the derivative of its term. So one primitive,
with the term as a static argument, is closed under both modes.
"""

from __future__ import annotations

import functools
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import jax
import jax.numpy as jnp

from jtransforms.core.primitive import primitive
from jtransforms.core.types import Value
from jtransforms.nested.kernels import along_rows
from jtransforms.ops.contraction import precision

#: Whose rows an array has: the queries' or the keys'.
QUERIES, KEYS = 0, 1
Sides = tuple[int, ...]
Mask = tuple[bool, ...]
#: The starts and the lengths of the queries, then those of the keys, come before the arrays.
TABLES = 4


class Term:
    """A function of one block of queries and one of keys. Arrays are `(rows, *heads, features)`."""

    @property
    def inputs(self) -> Sides:
        """The side of each array that it takes."""
        raise NotImplementedError

    @property
    def outputs(self) -> Sides:
        """The side of each array that it gives."""
        raise NotImplementedError

    def __call__(self, allowed: jax.Array, *blocks: jax.Array) -> Sequence[jax.Array]:
        """Compute the term. `allowed` says which query may attend to which key."""
        raise NotImplementedError


def _scores(allowed: jax.Array, query: jax.Array, key: jax.Array) -> jax.Array:
    products = jnp.einsum("q...e,k...e->...qk", query, key, precision=precision())
    return jnp.where(allowed, products, -jnp.inf)


def _per_query(x: jax.Array) -> jax.Array:
    """Turn `(*heads, queries, n)` into `(queries, *heads, n)`."""
    return jnp.moveaxis(x, -2, 0)


@dataclass(frozen=True)
class Peak(Term):
    """Each query's largest score. These terms combine by their maximum, and have no derivative."""

    inputs = (QUERIES, KEYS)
    outputs = (QUERIES,)

    def __call__(self, allowed: jax.Array, *blocks: jax.Array) -> Sequence[jax.Array]:
        """Take the queries and the keys."""
        return (_per_query(_scores(allowed, *blocks).max(-1, keepdims=True)),)


def _mixed(x: jax.Array) -> jax.Array:
    """Hash 32 bits to 32 others, by two rounds of shifts and odd multipliers."""
    for multiplier in (0x85EBCA6B, 0xC2B2AE35):
        x = (x ^ (x >> 16)) * jnp.uint32(multiplier)
    return x ^ (x >> 16)


@dataclass(frozen=True)
class Weights(Term):
    """The numerator and the denominator of the softmax's average of the values."""

    dropout: float = 0.0
    outputs = (QUERIES, QUERIES)

    @property
    def inputs(self) -> Sides:
        """The queries, their peaks, the keys and the values; for dropout, a seed for each row."""
        return (QUERIES, QUERIES, KEYS, KEYS, *((QUERIES, KEYS) if self.dropout else ()))

    def __call__(self, allowed: jax.Array, *blocks: jax.Array) -> Sequence[jax.Array]:
        """Take what `inputs` lists."""
        query, peak, key, value, *seeds = blocks
        weights = kept = jnp.exp(_scores(allowed, query, key) - jnp.moveaxis(peak, 0, -2))
        if seeds:  # every derivative must see the same draw, so it is a function of the two rows
            rows, columns = (jnp.moveaxis(seed.astype(jnp.uint32), 0, -2) for seed in seeds)
            threshold = jnp.uint32(min(int(self.dropout * 2**32), 2**32 - 1))
            kept = jnp.where(_mixed(_mixed(rows) + columns.mT) >= threshold, weights, 0)
        mixed = jnp.einsum("...qk,k...e->q...e", kept, value, precision=precision())
        return mixed, _per_query(weights.sum(-1, keepdims=True))


def _chosen(items: Sequence[Any], mask: Mask) -> tuple[Any, ...]:
    return tuple(item for item, is_chosen in zip(items, mask, strict=True) if is_chosen)


def _spread(items: Sequence[Any], mask: Mask, others: Sequence[Any] | None = None) -> list[Any]:
    remaining = iter(items)
    return [next(remaining) if m else others and others[i] for i, m in enumerate(mask)]


@dataclass(frozen=True)
class _Pulled(Term):
    """Takes a term's inputs and the `present` cotangents, and gives the `wanted` gradients."""

    term: Term
    wanted: Mask
    present: Mask

    @property
    def inputs(self) -> Sides:
        return self.term.inputs + _chosen(self.term.outputs, self.present)

    @property
    def outputs(self) -> Sides:
        return _chosen(self.term.inputs, self.wanted)

    def __call__(self, allowed: jax.Array, *blocks: jax.Array) -> Sequence[jax.Array]:
        primals, cotangents = blocks[: len(self.wanted)], blocks[len(self.wanted) :]
        term = lambda *x: _chosen(
            self.term(allowed, *_spread(x, self.wanted, primals)), self.present
        )
        gradients: Sequence[jax.Array] = jax.vjp(term, *_chosen(primals, self.wanted))[1](
            cotangents
        )
        return gradients


@dataclass(frozen=True)
class _Pushed(Term):
    """Takes a term's inputs and the tangents of the `tracked` ones, and gives its own tangents."""

    term: Term
    tracked: Mask

    @property
    def inputs(self) -> Sides:
        return self.term.inputs + _chosen(self.term.inputs, self.tracked)

    @property
    def outputs(self) -> Sides:
        return self.term.outputs

    def __call__(self, allowed: jax.Array, *blocks: jax.Array) -> Sequence[jax.Array]:
        primals, tangents = blocks[: len(self.tracked)], blocks[len(self.tracked) :]
        term = lambda *x: tuple(self.term(allowed, *_spread(x, self.tracked, primals)))
        pushed: Sequence[jax.Array] = jax.jvp(term, _chosen(primals, self.tracked), tangents)[1]
        return pushed


@dataclass(frozen=True)
class _Block:
    """Some rows of one sequence, within a window that lies inside the buffer."""

    first: jax.Array
    #: The position in the sequence of each row of the window.
    positions: jax.Array
    inside: jax.Array

    @classmethod
    def at(cls, number: Any, size: int, start: Any, length: Any, capacity: int) -> _Block:
        first = jnp.minimum(start + number * size, capacity - size)
        positions = first - start + jnp.arange(size, dtype=first.dtype)
        return cls(first, positions, (positions >= number * size) & (positions < length))

    def window(self, x: jax.Array) -> jax.Array:
        return jax.lax.dynamic_slice_in_dim(
            x, self.first, len(self.inside), allow_negative_indices=False
        )

    def load(self, x: jax.Array) -> jax.Array:
        """Return the block with zeros for other rows, so that not even their NaNs get in."""
        return jnp.where(along_rows(self.inside, x), self.window(x), 0)

    def merge(self, x: jax.Array, block: jax.Array, combine: Any) -> jax.Array:
        old = self.window(x)
        new = jnp.where(along_rows(self.inside, x), combine(old, block), old)
        return jax.lax.dynamic_update_slice_in_dim(
            x, new, self.first, 0, allow_negative_indices=False
        )


def _block_size(capacity: int, count: int) -> int:
    """Return a size near the average length, since each sequence fills whole blocks."""
    average = capacity / max(count, 1)
    return min(capacity, next((size for size in (8, 16, 32) if average <= size), 64))


def _sum_pairs(term: Term, causal: bool, tables: Any, arrays: Any) -> tuple[jax.Array, ...]:
    capacities = [len(arrays[term.inputs.index(side)]) for side in (QUERIES, KEYS)]
    sizes = [_block_size(capacity, len(tables[0])) for capacity in capacities]
    specs = jax.eval_shape(
        term,
        jax.ShapeDtypeStruct(sizes, bool),
        *(
            jax.ShapeDtypeStruct((sizes[s], *x.shape[1:]), x.dtype)
            for x, s in zip(arrays, term.inputs, strict=True)
        ),
    )
    combine, neutral = (jnp.maximum, -jnp.inf) if isinstance(term, Peak) else (jnp.add, 0)
    totals = tuple(
        jnp.full((capacities[side], *spec.shape[1:]), neutral, spec.dtype)
        for spec, side in zip(specs, term.outputs, strict=True)
    )
    if 0 in (*capacities, len(tables[0])):
        return totals
    query_starts, query_lengths, key_starts, key_lengths = tables

    def step(state: Any) -> Any:
        (sequence, row, column), totals = state
        query_length, key_length = query_lengths[sequence], key_lengths[sequence]
        blocks = (
            _Block.at(row, sizes[0], query_starts[sequence], query_length, capacities[0]),
            _Block.at(column, sizes[1], key_starts[sequence], key_length, capacities[1]),
        )
        allowed = blocks[0].inside[:, None] & blocks[1].inside
        if causal:
            allowed &= blocks[0].positions[:, None] >= blocks[1].positions
            key_length = jnp.minimum(key_length, (row + 1) * sizes[0])
        terms = term(
            allowed, *(blocks[s].load(x) for x, s in zip(arrays, term.inputs, strict=True))
        )
        merged = zip(totals, terms, term.outputs, strict=True)
        totals = tuple(blocks[side].merge(total, part, combine) for total, part, side in merged)
        ends_row = (column + 1) * sizes[1] >= key_length
        ends_sequence = ends_row & ((row + 1) * sizes[0] >= query_length)
        row = jnp.where(ends_sequence, 0, row + ends_row)
        return (sequence + ends_sequence, row, jnp.where(ends_row, 0, column + 1)), totals

    origin = (jnp.zeros((), query_starts.dtype),) * 3
    return jax.lax.while_loop(
        lambda state: state[0][0] < len(query_starts), step, (origin, totals)
    )[1]


# Our own transforms use the rules below. This serves `jax.grad`.
@functools.partial(jax.custom_vjp, nondiff_argnums=(0, 1))
def _reversible(term: Term, causal: bool, tables: Any, arrays: Any) -> tuple[jax.Array, ...]:
    return _sum_pairs(term, causal, tables, arrays)


def _backward(term: Term, causal: bool, saved: Any, cotangents: Any) -> Any:
    tables, arrays = saved
    wanted = tuple(jnp.issubdtype(x.dtype, jnp.floating) for x in arrays)
    pulled = _Pulled(term, wanted, (True,) * len(cotangents))
    return None, tuple(_spread(_reversible(pulled, causal, tables, (*arrays, *cotangents)), wanted))


_reversible.defvjp(lambda *given: (_reversible(*given), given[2:]), _backward)


@primitive("sum_block_pairs")
def block_pairs_p(*operands: jax.Array, term: Term, causal: bool) -> tuple[jax.Array, ...]:
    """Sum a term over each sequence's pairs of blocks. See `TABLES`."""
    return _reversible(term, causal, operands[:TABLES], operands[TABLES:])


def _vjp(operands: Any, cotangents: Any, wanted: Mask, *, term: Term, causal: bool) -> list[Value]:
    present = tuple(cotangent is not None for cotangent in cotangents)
    pulled = _Pulled(term, wanted[TABLES:], present)
    return _spread(
        block_pairs_p(*operands, *_chosen(cotangents, present), term=pulled, causal=causal), wanted
    )


def _jvp(operands: Any, tangents: Any, *, term: Term, causal: bool) -> Any:
    tracked = tuple(tangent is not None for tangent in tangents)
    pushed = _Pushed(term, tracked[TABLES:])
    return block_pairs_p(*operands, *_chosen(tangents, tracked), term=pushed, causal=causal)


block_pairs_p.vjp, block_pairs_p.jvp = _vjp, _jvp
