"""The price and the value of a form."""

from __future__ import annotations

import functools
import math
from collections.abc import Iterator

import jax
import jax.numpy as jnp
from jax import lax

from jtransforms.transforms.factoring import contraction, terms
from jtransforms.transforms.factoring.factors import Reader, operations
from jtransforms.transforms.factoring.forms import (
    Blocks,
    Form,
    Gram,
    Square,
    Sum,
    SumOfSquares,
    Total,
)
from jtransforms.transforms.factoring.steps import Node

#: A sum of squares this far below the squares of its parts has lost too many digits.
_CANCELLED = 2.0**-8


def sums_in(form: Form) -> Iterator[Sum]:
    """Yield the sums that computing a form computes."""
    if isinstance(form, Blocks | Total):
        for part in form.parts:
            yield from sums_in(part)
    elif isinstance(form, SumOfSquares):
        yield from (form.expanded, form.scale)
    elif isinstance(form, Gram):
        yield form.expanded
    else:
        yield form.root if isinstance(form, Square) else form


def price(form: Form) -> int:
    """Return the price of computing a form."""
    return sum(
        contraction.price(term) + contraction.traffic(math.prod(term.shape))
        for part in sums_in(form)
        for term in terms.merge(part.terms)
    )


def length(form: Form) -> int:
    """Return roughly how many operations computing a form adds to the program."""
    parts = [term for part in sums_in(form) for term in part.terms]
    return len(parts) + operations(factor.source for term in parts for factor in term.factors)


def compute(form: Form, read: Reader) -> jax.Array:
    """Compute a form, in the reader's type."""
    if isinstance(form, Blocks):
        return lax.concatenate([compute(part, read) for part in form.parts], form.axis)
    if isinstance(form, Total):
        return functools.reduce(lax.add, (compute(part, read) for part in form.parts))
    if isinstance(form, Square):
        return lax.square(compute(form.root, read))
    if isinstance(form, SumOfSquares):
        return _sum_of_squares(form, read)
    if isinstance(form, Gram):
        x = compute(form.expanded, read).reshape(-1, form.rows, form.rows)
        is_negative = jnp.eye(form.rows, dtype=bool)[None] & (x < 0)
        return jnp.where(is_negative, x - lax.stop_gradient(x), x).reshape(form.shape)
    merged = terms.merge(form.terms)
    return functools.reduce(lax.add, (contraction.compute(term, read) for term in merged))


def _sum_of_squares(form: SumOfSquares, read: Reader) -> jax.Array:
    """Use Gram matrices, and start again without them if the result shows that digits were lost."""
    fast = compute(form.expanded, read)
    is_accurate = jnp.all(fast >= _CANCELLED * compute(form.scale, read))
    result: jax.Array = lax.cond(is_accurate, lambda: fast, lambda: _slice_by_slice(form, read))
    return result


def _slice_by_slice(form: SumOfSquares, read: Reader) -> jax.Array:
    """Build, square and sum the root, one example at a time."""
    root, index = form.root, Node(None)

    def sharing(axis: int) -> tuple[int, bool]:
        users = [f for t in root.terms for f in t.factors if set(f.labels) & set(t.axes[axis])]
        return len(users), axis not in form.axes

    axis = max(range(len(root.shape)), key=sharing)
    one = [terms.pick(term, axis, index) for term in root.terms]

    def squares(position: jax.Array) -> jax.Array:
        inner = Reader(lambda node: position if node is index else read.read(node), read.dtype)
        x = functools.reduce(lax.add, (contraction.compute(term, inner) for term in one))
        return jnp.sum(lax.square(x), form.axes, keepdims=True).squeeze(axis)

    def from_each(positions: jax.Array) -> jax.Array:
        slices = lax.map(jax.checkpoint(squares), positions)
        return jnp.sum(jnp.moveaxis(slices, 0, axis), form.axes)

    count = root.shape[axis]
    positions = lax.iota(jnp.int32, count)
    if axis not in form.axes or count * math.prod(form.shape) <= root.stored:
        return from_each(positions)
    # Summed in two stages, since the slices together could be as large as the root.
    groups = max(n for n in range(1, math.isqrt(count) + 1) if count % n == 0)
    return jnp.sum(lax.map(jax.checkpoint(from_each), positions.reshape(groups, -1)), 0)
