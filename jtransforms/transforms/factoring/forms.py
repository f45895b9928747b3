"""Descriptions of arrays that are not built, and the algebra on them.

An operation whose result it cannot describe raises `Unfactorable`.
"""

from __future__ import annotations

import functools
import itertools
import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import TypeAlias

from jax import lax

from jtransforms.core.types import Shape
from jtransforms.transforms.factoring import terms
from jtransforms.transforms.factoring.factors import Derived, Factor, leaves_of
from jtransforms.transforms.factoring.steps import Node
from jtransforms.transforms.factoring.terms import Term, Unfactorable

# These bound the time that tracing and compiling take.
_MOST_TERMS = 64
_DEEPEST = 64
_MOST_PRODUCTS = 9
_MOST_FACTORS = 8


@dataclass(frozen=True)
class Sum:
    """A sum of terms of one shape."""

    terms: tuple[Term, ...]

    def __post_init__(self) -> None:
        sources = [factor.source for term in self.terms for factor in term.factors]
        if any(isinstance(source, Derived) and source.depth > _DEEPEST for source in sources):
            raise Unfactorable

    @property
    def shape(self) -> Shape:
        return self.terms[0].shape

    @property
    def can_cancel(self) -> bool:
        """Whether an element is a sum, and so may be far smaller than its parts."""
        return len(self.terms) > 1 or self.terms[0].has_sum

    @property
    def stored(self) -> int:
        return sum(term.stored for term in self.terms)

    @property
    def leaves(self) -> frozenset[Node]:
        return frozenset().union(*(leaves_of(f.source) for t in self.terms for f in t.factors))

    def each(self, function: Callable[[Term], Term]) -> Sum:
        return Sum(tuple(map(function, self.terms)))


@dataclass(frozen=True)
class Square:
    """The elementwise square of a sum that can cancel. Multiplied out, it would lose digits."""

    root: Sum

    @property
    def shape(self) -> Shape:
        return self.root.shape


@dataclass(frozen=True)
class Blocks:
    """A concatenation."""

    axis: int
    parts: tuple[Form, ...]

    @property
    def shape(self) -> Shape:
        return _with(self.parts[0].shape, self.axis, sum(p.shape[self.axis] for p in self.parts))


@dataclass(frozen=True)
class SumOfSquares:
    """A `Square` summed over `axes`. `expanded` is the same, multiplied out."""

    root: Sum
    axes: Shape
    expanded: Sum
    #: The sum of the squares of all that the root adds up: the scale of the rounding errors.
    scale: Sum

    @property
    def shape(self) -> Shape:
        return self.expanded.shape


@dataclass(frozen=True)
class Gram:
    """The inner products among `rows` rows that can cancel. The diagonal is not negative."""

    expanded: Sum
    rows: int

    @property
    def shape(self) -> Shape:
        return self.expanded.shape


@dataclass(frozen=True)
class Total:
    """The sum of what the parts of a concatenation were reduced to."""

    parts: tuple[Form, ...]

    @property
    def shape(self) -> Shape:
        return self.parts[0].shape


#: The last three are results of reductions: they can be computed, but take part in nothing more.
Form: TypeAlias = Sum | Square | Blocks | SumOfSquares | Gram | Total


def _with(shape: Shape, axis: int, length: int) -> Shape:
    return (*shape[:axis], length, *shape[axis + 1 :])


def as_sum(form: Form) -> Sum:
    """Return a form that has to be a sum."""
    if not isinstance(form, Sum):
        raise Unfactorable
    return form


def each_term(form: Form, function: Callable[[Term], Term]) -> Form:
    """Apply a function that moves elements, or otherwise commutes with squaring."""
    if isinstance(form, Blocks):
        return Blocks(form.axis, tuple(each_term(part, function) for part in form.parts))
    if isinstance(form, Square):
        return Square(form.root.each(function))
    return as_sum(form).each(function)


def transpose(form: Form, permutation: Sequence[int]) -> Form:
    """Reorder the axes."""
    if isinstance(form, Blocks):
        parts = tuple(transpose(part, permutation) for part in form.parts)
        return Blocks(list(permutation).index(form.axis), parts)
    return each_term(form, lambda term: terms.transpose(term, permutation))


def reshape(form: Form, shape: Shape) -> Form:
    """Change the shape. A concatenated axis must still start an axis."""
    if not isinstance(form, Blocks):
        return each_term(form, lambda term: terms.reshape(term, shape))
    before, length = math.prod(form.shape[: form.axis]), form.shape[form.axis]
    for axis in range(len(shape)):
        if math.prod(shape[:axis]) == before and shape[axis] % length == 0:
            lengths = [part.shape[form.axis] * shape[axis] // length for part in form.parts]
            shapes = [_with(shape, axis, own) for own in lengths]
            return Blocks(axis, tuple(map(reshape, form.parts, shapes)))
    raise Unfactorable


def broadcast(form: Form, shape: Shape, dims: Sequence[int]) -> Form:
    """Put the axes at `dims` of a larger shape."""
    if form.shape == shape:
        return form
    if not isinstance(form, Blocks):
        return each_term(form, lambda term: terms.broadcast(term, shape, dims))
    axis = dims[form.axis]
    parts = [broadcast(p, _with(shape, axis, p.shape[form.axis]), dims) for p in form.parts]
    return Blocks(axis, tuple(parts))


def concatenate(parts: Sequence[Form], axis: int) -> Form:
    """Join forms along an axis."""
    return parts[0] if len(parts) == 1 else Blocks(axis, tuple(parts))


def _ranges(form: Blocks) -> list[tuple[int, int]]:
    lengths = (part.shape[form.axis] for part in form.parts)
    return list(itertools.pairwise(itertools.accumulate(lengths, initial=0)))


def narrow(form: Form, axis: int, start: int, stop: int) -> Form:
    """Keep a range of an axis."""
    if not isinstance(form, Blocks):
        return each_term(form, lambda term: terms.narrow(term, axis, start, stop))
    if form.axis != axis:
        return Blocks(form.axis, tuple(narrow(part, axis, start, stop) for part in form.parts))
    parts = [
        narrow(part, axis, max(start, first) - first, min(stop, last) - first)
        for part, (first, last) in zip(form.parts, _ranges(form), strict=True)
        if first < stop and start < last
    ]
    return concatenate(parts, axis)


def choose(form: Form, axis: int, length: int, function: Callable[..., Factor]) -> Form:
    """Keep `length` positions of an axis, which `function` chooses in each factor."""
    if not isinstance(form, Blocks):
        return each_term(form, lambda term: terms.choose(term, axis, length, function))
    if form.axis == axis:
        raise Unfactorable
    return Blocks(form.axis, tuple(choose(part, axis, length, function) for part in form.parts))


def overwrite(form: Form, part: Form, corner: Sequence[int], axis: int = 0) -> Form:
    """Replace the box at `corner`."""
    if form.shape == part.shape:
        return part
    start, stop, length = corner[axis], corner[axis] + part.shape[axis], form.shape[axis]
    middle = overwrite(narrow(form, axis, start, stop), part, corner, axis + 1)
    before = [narrow(form, axis, 0, start)] if start else []
    after = [narrow(form, axis, stop, length)] if stop < length else []
    return concatenate([*before, middle, *after], axis)


def blockwise(function: Callable[..., Form], *operands: Form) -> Form:
    """Apply an elementwise operation to operands of one shape, cut into matching blocks."""
    for form in operands:
        if isinstance(form, Blocks):
            parts = [
                blockwise(function, *(narrow(x, form.axis, *bounds) for x in operands))
                for bounds in _ranges(form)
            ]
            return Blocks(form.axis, tuple(parts))
    return function(*operands)


def add(x: Form, y: Form) -> Form:
    """Add two sums."""
    joined = as_sum(x).terms + as_sum(y).terms
    joined = tuple(term for term in joined if not term.is_zero) or joined[:1]
    if len(joined) > _MOST_TERMS:
        raise Unfactorable
    return Sum(joined)


def multiply(x: Form, y: Form) -> Form:
    """Multiply two sums elementwise."""
    x, y = as_sum(x), as_sum(y)
    if x == y and x.can_cancel:
        return Square(x)
    return _expand(x, y, len(x.shape), 0)


def _is_rescaled(x: Sum, y: Sum) -> bool:
    """Return whether one of two different sums looks like a multiple of the other."""
    is_alike = [term.pattern for term in x.terms] == [term.pattern for term in y.terms]
    return x != y and is_alike and (x.leaves <= y.leaves or y.leaves <= x.leaves)


def _expand(x: Sum, y: Sum, batch: int, summed: int) -> Sum:
    """Multiply out a product of sums, with axes in the order that `terms.contract` takes."""
    left, right = x.terms, y.terms
    if any(len(t.factors) > 1 for t in left) and any(len(t.factors) > 1 for t in right):
        if len(x.shape) == batch + summed and x.can_cancel and _is_rescaled(x, y):
            raise Unfactorable  # it could come out negative, and nothing would notice
        left = tuple(map(terms.balance, terms.merge(left)))
        right = left if x == y else tuple(map(terms.balance, terms.merge(right)))
    if len(left) * len(right) > max(_MOST_PRODUCTS, len(left), len(right)):
        raise Unfactorable
    products = tuple(terms.contract(a, b, batch, summed) for a in left for b in right)
    if any(len(term.factors) > _MOST_FACTORS for term in products):
        raise Unfactorable
    return Sum(products)


def total(form: Form, axes: Shape) -> Form:
    """Sum over some axes."""
    if not axes:
        return form
    if isinstance(form, Blocks):
        parts = tuple(total(part, axes) for part in form.parts)
        if form.axis in axes:
            return Total(parts)
        return Blocks(form.axis - sum(axis < form.axis for axis in axes), parts)
    if isinstance(form, Square):
        root = Sum(tuple(terms.merge(form.root.terms)))
        squared = _expand(root, root, len(form.shape), 0)
        parts_squared = root.each(lambda term: terms.each_factor(terms.balance(term), lax.square))
        summed = functools.partial(terms.total, axes=axes)
        return SumOfSquares(root, axes, squared.each(summed), parts_squared.each(summed))
    return as_sum(form).each(lambda term: terms.total(term, axes))


def contract(x: Form, y: Form, batch: int, summed: int) -> Form:
    """Multiply forms whose axes start with `batch` shared ones and then `summed` contracted ones."""
    paired = batch + summed
    for form in (x, y):
        if isinstance(form, Blocks) and form.axis < paired:
            parts = tuple(
                contract(
                    narrow(x, form.axis, *bounds), narrow(y, form.axis, *bounds), batch, summed
                )
                for bounds in _ranges(form)
            )
            return Blocks(form.axis, parts) if form.axis < batch else Total(parts)
    if isinstance(x, Blocks):
        return Blocks(x.axis - summed, tuple(contract(part, y, batch, summed) for part in x.parts))
    if isinstance(y, Blocks):
        axis = y.axis - paired + len(x.shape) - summed
        return Blocks(axis, tuple(contract(x, part, batch, summed) for part in y.parts))
    x, y = as_sum(x), as_sum(y)
    if x != y or not x.can_cancel:
        return _expand(x, y, batch, summed)
    if len(x.shape) == paired:
        return total(Square(x), tuple(range(batch, paired)))
    return Gram(_expand(x, y, batch, summed), math.prod(x.shape[paired:]))
