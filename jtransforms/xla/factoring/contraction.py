"""The order in which a term's factors are multiplied, its price, and the computation itself.

Prices count the multiply-adds of a matrix product.
"""

from __future__ import annotations

import itertools
import math
from collections.abc import Iterator
from typing import NamedTuple

import jax
from jax import lax

from jtransforms.xla.compile import precision
from jtransforms.xla.factoring import terms
from jtransforms.xla.factoring.factors import Factor, Labels, Reader, rows_of, spread
from jtransforms.xla.factoring.terms import Term

#: The price of reading or writing one element.
_ELEMENT = 16
#: An array of more elements than this is in no cache, and each costs `_UNCACHED` times as much.
_CACHE, _UNCACHED = 1 << 22, 3
#: The price of starting one kernel, or one matrix product of a batch.
_KERNEL = 20_000


def traffic(*sizes: int) -> int:
    """Return the price of reading or writing arrays of these sizes."""
    return _ELEMENT * sum(size * _UNCACHED if size > _CACHE else size for size in sizes)


class _Product(NamedTuple):
    """Two operands leave the list, and their product joins its end."""

    price: int
    left: int
    right: int
    batch: Labels
    summed: Labels
    labels: Labels


def _needed(term: Term) -> list[Labels]:
    """Return the labels of each factor that an axis or another factor has too."""
    groups = [*term.axes, *(factor.labels for factor in term.factors)]
    return [
        tuple(label for label in factor.labels if sum(label in group for group in groups) > 1)
        for factor in term.factors
    ]


def _products(term: Term) -> Iterator[_Product]:
    """Take the cheapest product of two operands until one is left."""
    operands, outer = _needed(term), sum(term.axes, ())

    def product(left: int, right: int) -> _Product:
        x, y = operands[left], operands[right]
        wanted = set(outer).union(*(z for i, z in enumerate(operands) if i not in (left, right)))
        batch = tuple(label for label in x if label in y and label in wanted)
        summed = tuple(label for label in x if label in y and label not in wanted)
        labels = (*batch, *(label for label in (*x, *y) if (label in x) != (label in y)))
        rows, columns = set(x) - set(y), set(y) - set(x)
        starts = term.count(batch) if rows and columns and summed else 1
        price = _KERNEL * starts + term.count((*labels, *summed))
        price += 2 * traffic(term.count(x), term.count(y))  # they may have to be transposed first
        price += traffic(term.count(labels))
        return _Product(price, left, right, batch, summed, labels)

    def rank(candidate: _Product) -> tuple[int, list[int]]:
        return candidate.price, list(candidate.labels)  # labels in order need no transpose

    while len(operands) > 1:
        pairs = itertools.permutations(range(len(operands)), 2)
        best = min(itertools.starmap(product, pairs), key=rank)
        operands = [x for i, x in enumerate(operands) if i not in (best.left, best.right)]
        operands.append(best.labels)
        yield best


def _rows(term: Term) -> tuple[Term, Factor, Labels] | None:
    """Describe a term with a one-hot factor as rows, their indices, and the labels of their table."""
    *others, last = term.factors
    if not (indices := last.indices(term.sizes)):
        return None
    outer = sum(term.axes, ())
    own = tuple(label for label in outer if label not in last.labels)
    rows = terms.make(others, [(label,) for label in (*indices.labels, *own)], term.sizes)
    return rows, indices, (*(label for label in last.labels if label in outer), *own)


def price(term: Term) -> int:
    """Return the price of computing a term."""
    term = terms.look_up(term)
    if found := _rows(term):
        return price(found[0]) + _KERNEL + 2 * traffic(math.prod(found[0].shape))
    return _KERNEL + traffic(term.stored) + sum(product.price for product in _products(term))


def compute(term: Term, read: Reader) -> jax.Array:
    """Compute a term."""
    term = terms.look_up(term)
    if found := _rows(term):
        rows, indices, labels = found
        shared = tuple(place for place, label in enumerate(indices.labels) if label in labels)
        table = lax.full([term.sizes[label] for label in labels], 0, read.dtype)
        at = rows_of(table, read(indices.source), indices.shape(term.sizes), shared)
        result = at.add(compute(rows, read), wrap_negative_indices=False)
    else:
        result, labels = _multiply(term, read)
    outer = sum(term.axes, ())
    result = spread(result, labels, outer, tuple(term.sizes[label] for label in outer))
    return lax.reshape(result, term.shape)


def _multiply(term: Term, read: Reader) -> tuple[jax.Array, Labels]:
    operands = []
    for factor, labels in zip(term.factors, _needed(term), strict=True):
        x = lax.reshape(read(factor.source), factor.shape(term.sizes))
        own = [place for place, label in enumerate(factor.labels) if label not in labels]
        operands.append((lax.reduce_sum(x, own) if own else x, labels))
    for _, left, right, batch, summed, labels in _products(term):
        (x, in_x), (y, in_y) = operands[left], operands[right]
        dims = [([*map(in_x.index, group)], [*map(in_y.index, group)]) for group in (summed, batch)]
        operands = [pair for i, pair in enumerate(operands) if i not in (left, right)]
        operands.append((lax.dot_general(x, y, (dims[0], dims[1]), precision()), labels))
    return operands[0]
