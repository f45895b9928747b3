"""The price and the value of a form."""

from __future__ import annotations

import functools
import math
from collections.abc import Iterator
from dataclasses import replace
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax

from jtransforms.xla.compile import precision
from jtransforms.xla.factoring import contraction, forms, terms
from jtransforms.xla.factoring.factors import Reader, operations
from jtransforms.xla.factoring.forms import Blocks, Form, Reduction, Square, Sum, Total
from jtransforms.xla.factoring.terms import Unfactorable
from jtransforms.xla.steps import Node

#: A sum of squares this far below the squares of its parts has lost too many digits.
_CANCELLED = 2.0**-5


def sums_in(form: Form) -> Iterator[Sum]:
    """Yield the sums that computing a form computes."""
    if isinstance(form, Blocks | Total):
        for part in form.parts:
            yield from sums_in(part)
    elif isinstance(form, Reduction):
        yield from dict.fromkeys([form.quick, *(part for norm in form.norms for part in norm)])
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
    if isinstance(form, Reduction):
        return _checked(form, read)
    merged = terms.merge(form.terms)
    return functools.reduce(lax.add, (contraction.compute(term, read) for term in merged))


def _checked(form: Reduction, read: Reader) -> jax.Array:
    """Take the quick way, and start again if its result shows that the plain one would differ."""
    # An operand that cancels is exact enough in 64 bits, where no norm is at hand to check it by.
    is_wide = not form.norms and any(x.can_cancel for x in form.operands)
    quick = compute(form.quick, Reader(read.read, jnp.float64) if is_wide else read)
    quick = lax.convert_element_type(quick, read.dtype)
    holds = jnp.all(jnp.isfinite(quick))
    for squares, scale in form.norms:
        found = quick if squares == form.quick else compute(squares, read)
        holds &= jnp.all(found >= _CANCELLED * compute(scale, read))
    result: jax.Array = lax.cond(holds, lambda: quick, lambda: _slice_by_slice(form, read))
    return result


def _sliced_axis(form: Reduction) -> tuple[int, int]:
    """Return an operand and its axis along which slices are cheap, such as that of the examples."""
    paired = form.batch + form.summed

    def merit(choice: tuple[int, int]) -> tuple[Any, ...]:
        side, axis = choice
        x, others = form.operands[side], form.operands[:side] + form.operands[side + 1 :]
        builds_other = axis >= paired and any(y.stored < math.prod(y.shape) for y in others)
        users = [f for t in x.terms for f in t.factors if set(f.labels) & set(t.axes[axis])]
        is_large = x.stored < math.prod(x.shape)
        return x.shape[axis] > 1, not builds_other, is_large, len(users), axis < form.batch

    choices = [(side, a) for side, x in enumerate(form.operands) for a in range(len(x.shape))]
    return max(choices, key=merit)


def _in_blocks(form: Reduction, side: int, axis: int) -> Reduction:
    """Split a summed axis after its first label, so that a slice is not a single element."""
    term = form.operands[side].terms[0]
    count = term.count(term.axes[axis][:1])
    shapes = [
        (*x.shape[:axis], count, x.shape[axis] // count, *x.shape[axis + 1 :])
        for x in form.operands
    ]
    try:
        operands = tuple(map(forms.as_sum, map(forms.reshape, form.operands, shapes)))
    except Unfactorable:
        return form
    return replace(form, operands=operands, summed=form.summed + 1)


def _slice_by_slice(form: Reduction, read: Reader) -> jax.Array:
    """Build and reduce the operands as the plain steps would, without ever holding them whole."""
    (side, axis), index = _sliced_axis(form), Node(None)
    is_summed = form.batch <= axis < form.batch + form.summed
    form = _in_blocks(form, side, axis) if is_summed else form
    kept, summed = range(form.batch), range(form.batch, form.batch + form.summed)

    @jax.checkpoint
    def reduced(position: jax.Array) -> jax.Array:
        inner = Reader(lambda node: position if node is index else read.read(node), read.dtype)
        built = [
            functools.reduce(
                lax.add,
                (
                    contraction.compute(terms.pick(t, axis, index) if is_cut else t, inner)
                    for t in x.terms
                ),
            )
            for x, is_cut in zip(form.operands, cut, strict=True)
        ]
        if len(built) == 1:
            return jnp.sum(built[0], summed)
        return lax.dot_general(built[0], built[1], ((summed, summed), (kept, kept)), precision())

    cut = [axis < summed.stop or own == side for own in range(len(form.operands))]
    positions = lax.iota(jnp.int32, form.operands[side].shape[axis])
    if is_summed:
        add = lambda total, position: (total + reduced(position), None)
        total: jax.Array = lax.scan(add, jnp.zeros(form.shape, jnp.float64), positions)[0]
        return total.astype(read.dtype)
    before = side * (len(form.operands[0].shape) - summed.stop)
    place = axis if axis < form.batch else axis - form.summed + before
    return jnp.moveaxis(lax.map(lambda at: reduced(at).squeeze(place), positions), 0, place)
