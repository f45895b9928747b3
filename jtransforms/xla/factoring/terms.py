"""One product of factors, and how it goes through changes of shape, sums and further products."""

from __future__ import annotations

import math
from collections.abc import Callable, Hashable, Iterable, Sequence
from typing import Any, NamedTuple

import jax.numpy as jnp
from jax import lax

from jtransforms.base.types import Shape
from jtransforms.xla.factoring import factors
from jtransforms.xla.factoring.factors import Factor, Labels, Sizes
from jtransforms.xla.steps import Node


class Unfactorable(Exception):
    """The result of a step has no factored form, so it is built."""


class Term(NamedTuple):
    """A product of factors, summed over the labels that no axis has.

    An axis runs through its labels in row-major order, so flattening only regroups labels. A label
    that no factor has is broadcast. Labels are numbered as they appear: equal terms compare equal.
    One-hot factors come last, after at least one other.
    """

    factors: tuple[Factor, ...]
    axes: tuple[Labels, ...]
    sizes: Shape

    @property
    def shape(self) -> Shape:
        return tuple(map(self.count, self.axes))

    @property
    def stored(self) -> int:
        """The number of elements in the factors."""
        return sum(self.count((f.indices(self.sizes) or f).labels) for f in self.factors)

    @property
    def is_zero(self) -> bool:
        source = self.factors[0].source
        return len(self.factors) == 1 and isinstance(source, Node) and source.is_zero

    @property
    def has_sum(self) -> bool:
        return len(self.sizes) > sum(map(len, self.axes))

    @property
    def pattern(self) -> Hashable:
        """All but the arrays."""
        kinds = tuple((f.labels, f.indices(self.sizes) is None) for f in self.factors)
        return kinds, self.axes, self.sizes

    def count(self, labels: Iterable[int]) -> int:
        return math.prod(self.sizes[label] for label in labels)


def make(
    given: Sequence[Factor], axes: Sequence[Sequence[int]], sizes: Sizes, summed: Iterable[int] = ()
) -> Term:
    """Return a term in its normal form. `summed` are the labels that have just left the axes."""
    kept = [Factor(source, tuple(x for x in labels if sizes[x] > 1)) for source, labels in given]
    used = {label for factor in kept for label in factor.labels}
    if (repeats := math.prod(sizes[label] for label in summed if label not in used)) > 1:
        kept.append(factors.constant(repeats))
    one_hot = [factor for factor in kept if factor.indices(sizes)]
    kept = _absorbed([factor for factor in kept if not factor.indices(sizes)], sizes) + one_hot
    groups = [[label for label in axis if sizes[label] > 1] for axis in axes]
    order = dict.fromkeys(x for group in (*groups, *(f.labels for f in kept)) for x in group)
    new = {label: number for number, label in enumerate(order)}.__getitem__
    return Term(
        tuple(Factor(source, tuple(map(new, labels))) for source, labels in kept),
        tuple(tuple(map(new, group)) for group in groups),
        tuple(sizes[label] for label in order),
    )


def _absorbed(given: list[Factor], sizes: Sizes) -> list[Factor]:
    """Multiply each factor into the smallest other one that has all its labels."""
    for place in reversed(range(len(given))):
        guest = given[place]
        hosts = [
            other
            for other, host in enumerate(given)
            if other != place and set(guest.labels) <= set(host.labels)
        ]
        if hosts:
            host = min(hosts, key=lambda other: math.prod(given[other].shape(sizes)))
            given[host] = factors.combine(lax.mul, [given[host], guest], given[host].labels, sizes)
            del given[place]
    return given


class _Draft:
    """Terms side by side with distinct labels, which can be split and identified."""

    def __init__(self, *terms: Term) -> None:
        self.sizes: list[int] = []
        self.axes: list[list[list[int]]] = []
        self._factors: list[tuple[factors.Source, list[int]]] = []
        for term in terms:
            first = len(self.sizes)
            self.sizes += term.sizes
            self.axes.append([[first + label for label in axis] for axis in term.axes])
            self._factors += [(f.source, [first + x for x in f.labels]) for f in term.factors]

    @property
    def factors(self) -> list[Factor]:
        return [Factor(source, tuple(labels)) for source, labels in self._factors]

    def _groups_with(self, label: int) -> list[list[int]]:
        groups = [axis for axes in self.axes for axis in axes] + [x for _, x in self._factors]
        return [group for group in groups if label in group]

    def split(self, label: int, size: int) -> None:
        """Give `label` this size, and follow it with a new label for the rest."""
        if self.sizes[label] % size:
            raise Unfactorable
        if self.sizes[label] > size:
            if any(f.indices(self.sizes) and f.labels[-1] == label for f in self.factors):
                raise Unfactorable  # see `_is_scattered`
            for group in self._groups_with(label):
                group.insert(group.index(label) + 1, len(self.sizes))
            self.sizes.append(self.sizes[label] // size)
            self.sizes[label] = size

    def identify(self, left: list[int], right: list[int]) -> None:
        """Make two axes of the same length run through the same labels."""
        place = 0
        while place < len(left):
            x, y = left[place], right[place]
            size = min(self.sizes[x], self.sizes[y])
            self.split(x, size)
            self.split(y, size)
            for group in self._groups_with(y):
                group[group.index(y)] = x
            place += 1


def whole(node: Node) -> Term:
    """Return an array as a term of one factor."""
    labels = tuple(range(len(node.shape)))
    return make([Factor(node, labels)], [(label,) for label in labels], node.shape)


def transpose(term: Term, permutation: Sequence[int]) -> Term:
    """Reorder the axes."""
    return make(term.factors, [term.axes[axis] for axis in permutation], term.sizes)


def reshape(term: Term, shape: Shape) -> Term:
    """Regroup the labels, splitting those that straddle two axes."""
    draft = _Draft(term._replace(axes=(sum(term.axes, ()),)))
    remaining = draft.axes[0][0]
    axes: list[list[int]] = []
    for length in shape:
        axes.append([])
        while length > 1:
            size = min(length, draft.sizes[remaining[0]])
            if length % size:
                raise Unfactorable
            draft.split(remaining[0], size)
            axes[-1].append(remaining.pop(0))
            length //= size
    return make(draft.factors, axes, draft.sizes)


def broadcast(term: Term, shape: Shape, dims: Sequence[int]) -> Term:
    """Put the axes at `dims` of a larger shape."""
    own = dict(zip(dims, term.axes, strict=True))
    axes = [own.get(dim) or (len(term.sizes) + dim,) for dim in range(len(shape))]
    return make(term.factors, axes, (*term.sizes, *shape))


def _is_scattered(term: Term, label: int) -> bool:
    """Return whether a label is one-hot. A part of it would be built, and `0 * inf` is not 0."""
    return any(f.indices(term.sizes) and f.labels[-1] == label for f in term.factors)


def narrow(term: Term, axis: int, start: int, stop: int) -> Term:
    """Keep a range of an axis, which must be a range of its first label."""
    if stop - start == term.shape[axis]:
        return term
    label, stride = term.axes[axis][0], term.count(term.axes[axis][1:])
    if start % stride or stop % stride or _is_scattered(term, label):
        raise Unfactorable
    start, stop = start // stride, stop // stride
    kept = [factors.sliced(factor, label, start, stop, term.sizes) for factor in term.factors]
    sizes = [*term.sizes[:label], stop - start, *term.sizes[label + 1 :]]
    return make(kept, term.axes, sizes)


def choose(term: Term, axis: int, length: int, function: Callable[..., Factor]) -> Term:
    """Keep `length` positions of an axis of one label, by `function(factor, label, sizes=...)`."""
    if len(term.axes[axis]) != 1 or _is_scattered(term, term.axes[axis][0]):
        raise Unfactorable
    (label,) = term.axes[axis]
    kept = [function(factor, label, sizes=term.sizes) for factor in term.factors]
    return make(kept, term.axes, [*term.sizes[:label], length, *term.sizes[label + 1 :]])


def pick(term: Term, axis: int, index: Node) -> Term:
    """Keep one position of an axis, which gets length 1."""
    kept = [factors.picked(factor, term.axes[axis], index, term.sizes) for factor in term.factors]
    return make(kept, [() if a == axis else x for a, x in enumerate(term.axes)], term.sizes)


def total(term: Term, axes: Sequence[int]) -> Term:
    """Sum over some axes."""
    kept = [labels for axis, labels in enumerate(term.axes) if axis not in axes]
    return make(term.factors, kept, term.sizes, [x for axis in axes for x in term.axes[axis]])


def contract(x: Term, y: Term, batch: int, summed: int) -> Term:
    """Multiply terms whose axes start with `batch` shared ones and then `summed` contracted ones."""
    draft, paired = _Draft(x, y), batch + summed
    left, right = draft.axes
    for axis in range(paired):
        draft.identify(left[axis], right[axis])
    axes = [*left[:batch], *left[paired:], *right[paired:]]
    return make(draft.factors, axes, draft.sizes, [x for axis in left[batch:paired] for x in axis])


def scatter(rows: Term, places: Sequence[int | tuple[Term, int]], scattered: Sequence[int]) -> Term:
    """Return a table of zeros to which `rows` were added, at one place for each `scattered` position.

    An axis of the table is an axis of the rows, or else has the given length and is indexed by a term
    of the `scattered` axes' shape. An index that only counts makes no one-hot factor.
    """
    indexed = [place for place in places if not isinstance(place, int)]
    draft = _Draft(rows, *(index for index, _ in indexed))
    for own in draft.axes[1:]:
        for axis, labels in zip(scattered, own, strict=True):
            draft.identify(draft.axes[0][axis], labels)
    kept, indices = draft.factors[: len(rows.factors)], iter(draft.factors[len(rows.factors) :])
    axes: list[Sequence[int]] = []
    for place in places:
        if isinstance(place, int):
            axes.append(draft.axes[0][place])
            continue
        index, length = next(indices), place[1]
        if length == 1:
            axes.append(())
        elif index.source == factors.counting(range(length)):
            axes.append(index.labels)
        else:
            axes.append((len(draft.sizes),))
            draft.sizes.append(length)
            clamped = factors.Derived(_clamp, (index.source,), (length - 1,))
            kept.append(factors.one_hot(Factor(clamped, index.labels), axes[-1][0], draft.sizes))
    outer = [label for axis in axes for label in axis]
    if len(outer) > len(set(outer)):
        raise Unfactorable
    summed = [label for axis in draft.axes[0] for label in axis if label not in outer]
    return make(kept, axes, draft.sizes, summed)


def _clamp(indices: Any, last: int) -> Any:
    return jnp.clip(indices, 0, last).astype(jnp.int32)


def distributes(term: Term) -> bool:
    """Return whether some factor is multiplied by a sum, not by each of its parts."""
    summed = set(range(len(term.sizes))).difference(*term.axes)
    return any(not summed <= set(f.labels) for f in term.factors if not f.indices(term.sizes))


def divide(term: Term, divisor: Term) -> Term:
    """Divide the smallest factor that has all the labels of a divisor, which is one factor."""
    draft = _Draft(term, divisor)
    for left, right in zip(*draft.axes, strict=True):
        draft.identify(left, right)
    *given, last = draft.factors
    hosts = [f for f in given if set(last.labels) <= set(f.labels) and not f.indices(draft.sizes)]
    if not hosts:
        return make([*given, last.through(lax.reciprocal)], draft.axes[0], draft.sizes)
    host = min(hosts, key=lambda factor: math.prod(factor.shape(draft.sizes)))
    given[given.index(host)] = factors.combine(lax.div, [host, last], host.labels, draft.sizes)
    return make(given, draft.axes[0], draft.sizes)


def each_factor(term: Term, function: Callable[..., Any]) -> Term:
    """Apply an elementwise function to every factor but the one-hot ones, which it must not alter."""
    changed = (f if f.indices(term.sizes) else f.through(function) for f in term.factors)
    return term._replace(factors=tuple(changed))


def negate(term: Term) -> Term:
    """Change the sign."""
    return term._replace(factors=(term.factors[0].through(lax.neg), *term.factors[1:]))


def mask(term: Term, condition: Term) -> Term:
    """Put zeros where a condition is false. Every factor gets them, since any may hold a NaN."""
    draft = _Draft(term, condition)
    for left, right in zip(*draft.axes, strict=True):
        draft.identify(left, right)
    *given, chosen = draft.factors
    one_hot = [factor for factor in given if factor.indices(draft.sizes)]
    given = [factor for factor in given if not factor.indices(draft.sizes)]
    if not all(set(chosen.labels) <= set(factor.labels) for factor in given):
        raise Unfactorable
    kept = [factors.combine(_or_zero, [chosen, f], f.labels, draft.sizes) for f in given]
    return make(kept + one_hot, draft.axes[0], draft.sizes)


def _or_zero(condition: Any, x: Any) -> Any:
    return lax.select(condition, x, lax.full_like(x, 0))


def balance(term: Term) -> Term:
    """Prepare a term for a product with another, in which each factor meets its like first."""
    if len(term.factors) != 2 or term.factors[1].indices(term.sizes):
        return term
    return term._replace(factors=factors.balanced(term.factors[0], term.factors[1], term.sizes))


def look_up(term: Term) -> Term:
    """Index the other factors in place of multiplying them by a one-hot one.

    A one-hot factor stays only if its last label is in an axis, and no other factor then has it.
    """
    for place, factor in enumerate(term.factors):
        if not (indices := factor.indices(term.sizes)):
            continue
        label, others = factor.labels[-1], term.factors[:place] + term.factors[place + 1 :]
        is_kept = any(label in axis for axis in term.axes)
        if is_kept and not any(label in other.labels for other in others):
            continue
        found = [
            factors.looked_up(other, label, indices, term.sizes) if label in other.labels else other
            for other in others
        ]
        if is_kept:
            return look_up(make([*found, factor], term.axes, term.sizes))
        summed = [x for x in indices.labels if not any(x in axis for axis in term.axes)]
        return look_up(make(found, term.axes, term.sizes, summed))
    return term


def merge(terms: Sequence[Term]) -> list[Term]:
    """Turn terms that differ only in their arrays into one, with a sum over a new label."""
    alike: dict[Hashable, list[Term]] = {}
    for term in terms:
        alike.setdefault(term.pattern, []).append(term)
    merged = []
    for first, *rest in alike.values():
        if rest:
            columns = zip(first.factors, *(term.factors for term in rest), strict=True)
            joined = [factors.stacked(column, len(first.sizes), first.sizes) for column in columns]
            first = make(joined, first.axes, (*first.sizes, 1 + len(rest)))
        merged.append(first)
    return merged
