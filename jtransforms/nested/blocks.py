"""Sums a term over the pairs of blocks that each sequence covers.

The loop has a run-time bound, which JAX cannot differentiate in reverse. But the derivative of a
sum over pairs is another such sum, of the derivative of its term. So one primitive, with the term
as a static argument, is closed under both modes, to any order.
"""

from __future__ import annotations

import functools
from dataclasses import dataclass
from typing import Any

import jax
import jax.numpy as jnp

from jtransforms.base.subsets import Mask, chosen, spread
from jtransforms.base.types import Value
from jtransforms.core.primitive import primitive
from jtransforms.nested.terms import KEYS, QUERIES, Pulled, Pushed, Running, Term

#: The starts and the lengths of the queries, then those of the keys, come before the arrays.
TABLES = 4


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
        size, axis = len(self.inside), x.ndim - 2
        return jax.lax.dynamic_slice_in_dim(x, self.first, size, axis, allow_negative_indices=False)

    def load(self, x: jax.Array) -> jax.Array:
        """Return the block with zeros for other rows, so that not even their NaNs get in."""
        return jnp.where(self.inside[:, None], self.window(x), 0)

    def store(self, x: jax.Array, block: jax.Array) -> jax.Array:
        block, axis = jnp.where(self.inside[:, None], block, self.window(x)), x.ndim - 2
        return jax.lax.dynamic_update_slice_in_dim(
            x, block, self.first, axis, allow_negative_indices=False
        )


def _block_size(capacity: int, count: int) -> int:
    """Return a size near the average length, since each sequence fills whole blocks."""
    average = capacity / max(count, 1)
    return min(capacity, next((size for size in (8, 16, 32) if average <= size), 64))


def _sum_pairs(term: Term, causal: bool, tables: Any, arrays: Any) -> tuple[jax.Array, ...]:
    capacities = [arrays[term.inputs.index(side)].shape[-2] for side in (QUERIES, KEYS)]
    sizes = [_block_size(capacity, len(tables[0])) for capacity in capacities]
    inputs = list(zip(arrays, term.inputs, strict=True))
    one_row = (jax.ShapeDtypeStruct((*x.shape[:-2], 1, x.shape[-1]), x.dtype) for x in arrays)
    specs = jax.eval_shape(term, jax.ShapeDtypeStruct((1, 1), bool), *one_row)
    totals = tuple(
        jnp.full((*spec.shape[:-2], capacities[side], spec.shape[-1]), start, spec.dtype)
        for spec, side, start in zip(specs, term.outputs, term.starts(), strict=True)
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
        outputs = [(total, blocks[side]) for total, side in zip(totals, term.outputs, strict=True)]
        earlier = [block.window(total) for total, block in outputs]
        later = term.advance(earlier, allowed, *(blocks[side].load(x) for x, side in inputs))
        totals = tuple(block.store(x, new) for (x, block), new in zip(outputs, later, strict=True))
        ends_row = (column + 1) * sizes[1] >= key_length
        ends_sequence = ends_row & ((row + 1) * sizes[0] >= query_length)
        row = jnp.where(ends_sequence, 0, row + ends_row)
        return (sequence + ends_sequence, row, jnp.where(ends_row, 0, column + 1)), totals

    origin = (jnp.zeros((), query_starts.dtype),) * 3
    is_unfinished = lambda state: state[0][0] < len(query_starts)
    return jax.lax.while_loop(is_unfinished, step, (origin, totals))[1]


def _pull(run: Any, term: Term, arrays: Any, outputs: Any, cotangents: Any, wanted: Mask) -> Any:
    """Return the gradient of each array, or `None`, by `run(term, arrays)`."""
    count = len(arrays)
    if isinstance(term, Running):  # the peaks cancel out of the softmax, so they count as constants
        term, cotangents = term.weights, cotangents[:-1]
        arrays, wanted = (*arrays, outputs[-1]), (*wanted, False)
    present = tuple(cotangent is not None for cotangent in cotangents)
    if not any(present):
        return [None] * count
    gradients = run(Pulled(term, wanted, present), (*arrays, *chosen(cotangents, present)))
    return spread(gradients, wanted)[:count]


# Our own transforms use the rules below. This serves `jax.grad`.
@functools.partial(jax.custom_vjp, nondiff_argnums=(0, 1))
def _reversible(term: Term, causal: bool, tables: Any, arrays: Any) -> tuple[jax.Array, ...]:
    return _sum_pairs(term, causal, tables, arrays)


def _forward(term: Term, causal: bool, tables: Any, arrays: Any) -> Any:
    outputs = _reversible(term, causal, tables, arrays)
    return outputs, (tables, arrays, outputs)


def _backward(term: Term, causal: bool, saved: Any, cotangents: Any) -> Any:
    tables, arrays, outputs = saved
    wanted = tuple(bool(jnp.issubdtype(x.dtype, jnp.floating)) for x in arrays)
    run = lambda term, arrays: _reversible(term, causal, tables, arrays)
    return None, tuple(_pull(run, term, arrays, outputs, cotangents, wanted))


_reversible.defvjp(_forward, _backward)


@primitive("sum_block_pairs", keeps_outputs=True)
def block_pairs_p(*operands: jax.Array, term: Term, causal: bool) -> tuple[jax.Array, ...]:
    """Take the `TABLES`, then arrays of shape `(*heads, rows, features)`."""
    return _reversible(term, causal, operands[:TABLES], operands[TABLES:])


def _vjp(saved: Any, cotangents: Any, wanted: Mask, *, term: Term, causal: bool) -> list[Value]:
    tables, arrays, outputs = saved[:TABLES], saved[TABLES : len(wanted)], saved[len(wanted) :]
    run = lambda term, arrays: block_pairs_p(*tables, *arrays, term=term, causal=causal)
    return [*[None] * TABLES, *_pull(run, term, arrays, outputs, cotangents, wanted[TABLES:])]


def _jvp(operands: Any, tangents: Any, *, term: Term, causal: bool) -> Any:
    if isinstance(term, Running):
        peak = block_pairs_p(*operands, term=term, causal=causal)[-1]
        return *_jvp((*operands, peak), (*tangents, None), term=term.weights, causal=causal), None
    tracked = tuple(tangent is not None for tangent in tangents)
    pushed = Pushed(term, tracked[TABLES:])
    return block_pairs_p(*operands, *chosen(tangents, tracked), term=pushed, causal=causal)


block_pairs_p.vjp, block_pairs_p.jvp = _vjp, _jvp
