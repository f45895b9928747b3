"""Descriptions of arrays that are not built, and the algebra on them.

An operation whose result it cannot describe raises `Unfactorable`.
"""

from __future__ import annotations

import itertools
import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import NamedTuple, TypeAlias

from jax import lax

from jtransforms.base.types import Shape
from jtransforms.xla.factoring import terms
from jtransforms.xla.factoring.factors import Derived, Factor, leaves_of
from jtransforms.xla.factoring.terms import Term, Unfactorable
from jtransforms.xla.steps import Node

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


class Norm(NamedTuple):
    """The sums of squares of an operand, and of all that it adds up: the scale of their errors."""

    squares: Sum
    scale: Sum


@dataclass(frozen=True)
class Reduction:
    """The sum of one operand, or the contraction of two, computed by moving products across sums.

    The operands' axes start with `batch` kept ones and then `summed` ones. `quick` stands unless it is
    not finite, or a norm shows that digits were lost. Then the operands are built, a slice at a time.
    """

    quick: Sum
    operands: tuple[Sum, ...]
    batch: int
    summed: int
    norms: tuple[Norm, ...] = ()

    @property
    def shape(self) -> Shape:
        return self.quick.shape


@dataclass(frozen=True)
class Total:
    """The sum of what the parts of a concatenation were reduced to."""

    parts: tuple[Form, ...]

    @property
    def shape(self) -> Shape:
        return self.parts[0].shape


#: The last two are results of reductions: they can be computed, but take part in nothing more.
Form: TypeAlias = Sum | Square | Blocks | Reduction | Total


def _with(shape: Shape, axis: int, length: int) -> Shape:
    return (*shape[:axis], length, *shape[axis + 1 :])


def as_sum(form: Form) -> Sum:
    """Return a form that has to be a sum."""
    if not isinstance(form, Sum):
        raise Unfactorable
    return form


def continued(form: Form) -> Form:
    """Return the result of a reduction as a form that later steps can work on."""
    if isinstance(form, Blocks):
        return Blocks(form.axis, tuple(map(continued, form.parts)))
    return form.quick if isinstance(form, Reduction) and not form.norms else form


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
    if x.can_cancel and y.can_cancel:
        if x != y:
            raise Unfactorable  # multiplied out, it could lose any number of digits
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
    kept = [axis for axis in range(len(form.shape)) if axis not in axes]
    form = transpose(form, [*kept, *axes])
    if isinstance(form, Square):
        return contract(form.root, form.root, len(kept), len(axes))
    quick = as_sum(form).each(lambda term: terms.total(term, range(len(kept), len(term.axes))))
    return _reduction(quick, (as_sum(form),), len(kept), len(axes))


def _reduction(quick: Sum, operands: tuple[Sum, ...], batch: int, summed: int) -> Form:
    """Return `quick` itself if it adds up the very products that the plain steps would."""
    if any(map(terms.distributes, quick.terms)):
        return Reduction(quick, operands, batch, summed)
    return quick


def _norm(x: Sum, batch: int, summed: int) -> Norm:
    """Return the norms of the vectors along a sum's `summed` axes."""
    rank, x = len(x.shape), Sum(tuple(terms.merge(x.terms)))
    order = [*range(batch), *range(batch + summed, rank), *range(batch, batch + summed)]
    x = as_sum(transpose(x, order))
    squared = x.each(lambda term: terms.each_factor(terms.balance(term), lax.square))
    scale = squared.each(lambda term: terms.total(term, range(rank - summed, rank)))
    return Norm(_expand(x, x, rank - summed, summed), scale)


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
    if not (x.can_cancel and y.can_cancel):
        return _reduction(_expand(x, y, batch, summed), (x, y), batch, summed)
    is_inner = len(x.shape) == len(y.shape) == paired
    if is_inner and _is_rescaled(x, y):
        raise Unfactorable  # it could come out negative, and nothing would notice
    norms = tuple(_norm(side, batch, summed) for side in dict.fromkeys((x, y)))
    quick = norms[0].squares if is_inner and x == y else _expand(x, y, batch, summed)
    return Reduction(quick, (x, y), batch, summed, norms)
