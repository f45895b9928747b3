"""What attention computes for one block of queries and one of keys, and its derivatives.

Blocks are `(*heads, rows, features)`.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import jax
import jax.numpy as jnp

from jtransforms.base.subsets import Mask, chosen, merged
from jtransforms.xla.compile import precision

#: Whose rows an array has: the queries' or the keys'.
QUERIES, KEYS = 0, 1
Sides = tuple[int, ...]
Blocks = Sequence[jax.Array]


class Term:
    """A function of a pair of blocks, to be summed over all pairs."""

    @property
    def inputs(self) -> Sides:
        """The side of each array that it takes."""
        raise NotImplementedError

    @property
    def outputs(self) -> Sides:
        """The side of each array that it gives."""
        raise NotImplementedError

    def __call__(self, allowed: jax.Array, *blocks: jax.Array) -> Blocks:
        """Compute the term. `allowed` says which query may attend to which key."""
        raise NotImplementedError

    def starts(self) -> Sequence[float]:
        """Return what each output holds before the first pair."""
        return [0] * len(self.outputs)

    def advance(self, totals: Blocks, allowed: jax.Array, *blocks: jax.Array) -> Blocks:
        """Return the outputs' blocks after one more pair."""
        return [total + part for total, part in zip(totals, self(allowed, *blocks), strict=True)]


def _hashed(x: jax.Array) -> jax.Array:
    """Scramble 32 bits, by shifts and odd multipliers."""
    for multiplier in (0x85EBCA6B, 0xC2B2AE35):
        x = (x ^ (x >> 16)) * jnp.uint32(multiplier)
    return x ^ (x >> 16)


@dataclass(frozen=True)
class Weights(Term):
    """The numerator and the denominator of the softmax's average of the values."""

    dropout: float
    #: The type of the tensors, before they were widened.
    stored: Any

    @property
    def inputs(self) -> Sides:
        """Queries, keys and values; for dropout, a seed for each row; each query's peak score."""
        return (QUERIES, KEYS, KEYS, *((QUERIES, KEYS) if self.dropout else ()), QUERIES)

    @property
    def outputs(self) -> Sides:
        """The numerator and the denominator."""
        return QUERIES, QUERIES

    def __call__(self, allowed: jax.Array, *blocks: jax.Array) -> Blocks:
        """Take what `inputs` lists."""
        query, key, *rest, peak = blocks
        return self.average(self.scores(allowed, query, key) - peak, *rest)

    def scores(self, allowed: jax.Array, query: jax.Array, key: jax.Array) -> jax.Array:
        """Return the masked products."""
        products = jnp.einsum("...qe,...ke->...qk", query, key, precision=precision(self.stored))
        return jnp.where(allowed, products, -jnp.inf)

    def average(self, scores: jax.Array, value: jax.Array, *seeds: jax.Array) -> Blocks:
        """Compute the term from scores that are at most 0."""
        weights = kept = jnp.exp(scores)
        if seeds:  # every derivative must see the same draw, so it is a function of the two rows
            rows, columns = (seed.astype(jnp.uint32) for seed in seeds)
            threshold = jnp.uint32(min(int(self.dropout * 2**32), 2**32 - 1))
            kept = jnp.where(_hashed(_hashed(rows) + columns.mT) >= threshold, weights, 0)
        return jnp.matmul(kept, value, precision=precision(self.stored)), weights.sum(
            -1, keepdims=True
        )


@dataclass(frozen=True)
class Running(Term):
    """`Weights`, which finds the peaks on the way, and gives them as a third output."""

    weights: Weights

    @property
    def inputs(self) -> Sides:
        """Those of `Weights`, without the peaks."""
        return self.weights.inputs[:-1]

    @property
    def outputs(self) -> Sides:
        """Those of `Weights`, and the peaks."""
        return QUERIES, QUERIES, QUERIES

    def __call__(self, allowed: jax.Array, *blocks: jax.Array) -> Blocks:
        """Compute the outputs for one pair alone."""
        return self.advance(
            [jnp.asarray(x, blocks[0].dtype) for x in self.starts()], allowed, *blocks
        )

    def starts(self) -> Sequence[float]:
        """Start from the lowest peak that is finite in every working precision."""
        return 0, 0, float(jnp.finfo(jnp.float32).min)

    def advance(self, totals: Blocks, allowed: jax.Array, *blocks: jax.Array) -> Blocks:
        """Rescale the totals to the new peaks, and add the pair."""
        (mixed, total, old), (query, key, *rest) = totals, blocks
        scores = self.weights.scores(allowed, query, key)
        peak = jnp.maximum(old, scores.max(-1, keepdims=True))
        more, heavier = self.weights.average(scores - peak, *rest)
        decay = jnp.exp(old - peak)
        return mixed * decay + more, total * decay + heavier, peak


@dataclass(frozen=True)
class Pulled(Term):
    """Takes a term's inputs and the `present` cotangents, and gives the `wanted` gradients."""

    term: Term
    wanted: Mask
    present: Mask

    @property
    def inputs(self) -> Sides:
        """The term's inputs, then the cotangents."""
        return self.term.inputs + chosen(self.term.outputs, self.present)

    @property
    def outputs(self) -> Sides:
        """The gradients."""
        return chosen(self.term.inputs, self.wanted)

    def __call__(self, allowed: jax.Array, *blocks: jax.Array) -> Blocks:
        """Pull the cotangents back."""
        primals, cotangents = blocks[: len(self.wanted)], blocks[len(self.wanted) :]
        term = lambda *x: chosen(self.term(allowed, *merged(primals, self.wanted, x)), self.present)
        gradients: Blocks = jax.vjp(term, *chosen(primals, self.wanted))[1](cotangents)
        return gradients


@dataclass(frozen=True)
class Pushed(Term):
    """Takes a term's inputs and the tangents of the `tracked` ones, and gives its own tangents."""

    term: Term
    tracked: Mask

    @property
    def inputs(self) -> Sides:
        """The term's inputs, then the tangents."""
        return self.term.inputs + chosen(self.term.inputs, self.tracked)

    @property
    def outputs(self) -> Sides:
        """Those of the term."""
        return self.term.outputs

    def __call__(self, allowed: jax.Array, *blocks: jax.Array) -> Blocks:
        """Push the tangents forward."""
        primals, tangents = blocks[: len(self.tracked)], blocks[len(self.tracked) :]
        term = lambda *x: tuple(self.term(allowed, *merged(primals, self.tracked, x)))
        pushed: Blocks = jax.jvp(term, chosen(primals, self.tracked), tangents)[1]
        return pushed
