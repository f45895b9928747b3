"""Sums a term over the pairs of blocks that each sequence covers.

The loop has a run-time bound, which JAX cannot differentiate in reverse. But the derivative of a
sum over pairs is another such sum, of the derivative of its term. So one primitive, with the term
as a static argument, is closed under both modes, to any order.
"""

from __future__ import annotations

import functools
import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from jtransforms.base.subsets import Mask, chosen, spread
from jtransforms.base.types import Value
from jtransforms.core.primitive import primitive
from jtransforms.nested.operators.terms import KEYS, QUERIES, Pulled, Pushed, Running, Term

#: The starts and the lengths of the queries, then those of the keys, come before the arrays.
TABLES = 4
#: How many scores one step computes on a GPU.
_SCORES_AT_ONCE = 2**24


class _Block(NamedTuple):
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

    def scatter(self, x: jax.Array, blocks: jax.Array, adds: bool) -> jax.Array:
        """Like `store`, for a block from each of several lanes."""
        rows = self.first[:, None] + jnp.arange(self.inside.shape[1])
        target = x.at[..., jnp.where(self.inside, rows, x.shape[-2]), :]
        return (target.add if adds else target.set)(jnp.moveaxis(blocks, 0, -3), mode="drop")


def plan(capacities: Sequence[int], count: int, heads: int) -> tuple[int, list[int]]:
    """Return how many sequences run side by side, and the rows in a block of queries and of keys.

    A size is near the average length, since each sequence fills whole blocks. A CPU is quickest with one
    small block in its cache, and a GPU with few steps.
    """
    is_cpu = jax.default_backend() == "cpu"
    choices = (8, 16, 32, 64) if is_cpu else (16, 32, 64, 128, 256)
    sizes = [min(n, next((x for x in choices if n <= x * count), choices[-1])) for n in capacities]
    lanes = 1 if is_cpu else _SCORES_AT_ONCE // max(heads * math.prod(sizes), 1)
    return max(min(lanes, count), 1), sizes


def _sum_pairs(term: Term, causal: bool, tables: Any, arrays: Any) -> tuple[jax.Array, ...]:
    capacities = [arrays[term.inputs.index(side)].shape[-2] for side in (QUERIES, KEYS)]
    count = len(tables[0])
    lanes, sizes = plan(capacities, count, math.prod(arrays[0].shape[:-2]))
    inputs = list(zip(arrays, term.inputs, strict=True))
    one_row = (jax.ShapeDtypeStruct((*x.shape[:-2], 1, x.shape[-1]), x.dtype) for x in arrays)
    specs = jax.eval_shape(term, jax.ShapeDtypeStruct((1, 1), bool), *one_row)
    totals = tuple(
        jnp.full((*spec.shape[:-2], capacities[side], spec.shape[-1]), start, spec.dtype)
        for spec, side, start in zip(specs, term.outputs, term.starts(), strict=True)
    )
    if 0 in (*capacities, count):
        return totals
    query_starts, query_lengths, key_starts, key_lengths = tables

    def pair(place: Any, totals: Any) -> Any:
        """Return a lane's next place, the block of each output, and that block's new values."""
        sequence, row, column = place
        query_length, key_length = query_lengths[sequence], key_lengths[sequence]
        if lanes > 1:  # one that has finished waits for the others
            query_length, key_length = (x * (sequence < count) for x in (query_length, key_length))
        blocks = (
            _Block.at(row, sizes[0], query_starts[sequence], query_length, capacities[0]),
            _Block.at(column, sizes[1], key_starts[sequence], key_length, capacities[1]),
        )
        allowed = blocks[0].inside[:, None] & blocks[1].inside
        if causal:
            allowed &= blocks[0].positions[:, None] >= blocks[1].positions
            key_length = jnp.minimum(key_length, (row + 1) * sizes[0])
        targets = [blocks[side] for side in term.outputs]
        earlier = [block.window(total) for block, total in zip(targets, totals, strict=True)]
        earlier = list(map(jnp.zeros_like, earlier)) if adds else earlier
        later = term.advance(earlier, allowed, *(blocks[side].load(x) for x, side in inputs))
        ends_row = (column + 1) * sizes[1] >= key_length
        ends_sequence = ends_row & ((row + 1) * sizes[0] >= query_length)
        row, column = (
            jnp.where(ends_sequence, 0, row + ends_row),
            jnp.where(ends_row, 0, column + 1),
        )
        return (
            (sequence + lanes * ends_sequence.astype(sequence.dtype), row, column),
            targets,
            later,
        )

    def step(state: Any) -> Any:
        place, targets, later = (pair if lanes == 1 else jax.vmap(pair, (0, None)))(*state)
        store = _Block.store if lanes == 1 else functools.partial(_Block.scatter, adds=adds)
        return place, tuple(map(store, targets, state[1], later))

    # Lanes may share rows, as when keys are broadcast, so each gives only what it adds.
    adds = lanes > 1 and not isinstance(term, Running)
    first = jnp.arange(lanes, dtype=query_starts.dtype).squeeze()
    origin = first, jnp.zeros_like(first), jnp.zeros_like(first)
    return jax.lax.while_loop(lambda state: state[0][0].min() < count, step, (origin, totals))[1]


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
