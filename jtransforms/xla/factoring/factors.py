"""The factors of a product: small arrays with labelled dimensions, described but not yet computed."""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple, TypeAlias

import jax
import jax.numpy as jnp
from jax import lax

from jtransforms.base.types import Shape
from jtransforms.xla.steps import Node

#: Indices, as in `einsum`. Each is a position in a table of sizes, and no size is 1.
Labels: TypeAlias = tuple[int, ...]
Sizes: TypeAlias = Sequence[int]


@dataclass(frozen=True)
class Derived:
    """The array `function(*sources, *static)`."""

    function: Callable[..., Any]
    sources: tuple[Source, ...]
    static: tuple[Any, ...] = ()

    def __hash__(self) -> int:
        return self._hash

    @functools.cached_property
    def _hash(self) -> int:
        return hash((self.function, self.sources, self.static))

    @functools.cached_property
    def depth(self) -> int:
        return 1 + max((x.depth for x in self.sources if isinstance(x, Derived)), default=0)

    @functools.cached_property
    def leaves(self) -> frozenset[Node]:
        """The program's arrays that this one is made from."""
        return frozenset().union(*map(leaves_of, self.sources))


Source: TypeAlias = Node | Derived


def leaves_of(source: Source) -> frozenset[Node]:
    """Return the program's arrays that a source is made from."""
    return frozenset([source]) if isinstance(source, Node) else source.leaves


def operations(sources: Iterable[Source]) -> int:
    """Return how many arrays have to be derived to get these sources."""
    found, pending = set(), list(sources)
    while pending:
        if isinstance(source := pending.pop(), Derived) and source not in found:
            found.add(source)
            pending += source.sources
    return len(found)


class Factor(NamedTuple):
    """An array, read in row-major order with the sizes of its labels whatever its own shape is."""

    source: Source
    labels: Labels

    def shape(self, sizes: Sizes) -> Shape:
        return tuple(sizes[label] for label in self.labels)

    def through(self, function: Callable[..., Any]) -> Factor:
        """Apply an elementwise function."""
        return Factor(Derived(function, (self.source,)), self.labels)

    def indices(self, sizes: Sizes) -> Factor | None:
        """Return the positions of the ones, if this is one-hot along its last label."""
        source = self.source
        if not (isinstance(source, Derived) and source.function is _one_hot):
            return None
        is_whole = source.static == (sizes[self.labels[-1]],)
        return Factor(source.sources[0], self.labels[:-1]) if is_whole else None


class Reader:
    """Computes sources, each once, with floating-point numbers widened to one type."""

    def __init__(self, read: Callable[[Node], Any], dtype: Any) -> None:
        self.read, self.dtype = read, dtype
        self._values: dict[Source, jax.Array] = {}

    def __call__(self, source: Source) -> jax.Array:
        if source not in self._values:
            if isinstance(source, Node):
                value = jnp.asarray(self.read(source))
            else:
                value = source.function(*map(self, source.sources), *source.static)
            is_float = jnp.issubdtype(value.dtype, jnp.floating)
            self._values[source] = (
                lax.convert_element_type(value, self.dtype) if is_float else value
            )
        return self._values[source]


def spread(x: jax.Array, labels: Labels, onto: Labels, shape: Shape) -> jax.Array:
    """Broadcast an array with `labels` to one of `shape` with the labels `onto`."""
    places = [onto.index(label) for label in labels]
    x = lax.reshape(x, [shape[place] for place in places])
    x = lax.transpose(x, sorted(range(len(places)), key=places.__getitem__))
    return lax.broadcast_in_dim(x, shape, sorted(places))


def combine(
    function: Callable[..., Any], factors: Sequence[Factor], onto: Labels, sizes: Sizes
) -> Factor:
    """Apply an elementwise function to factors whose labels are among `onto`."""
    places = tuple(tuple(map(onto.index, factor.labels)) for factor in factors)
    static = function, places, tuple(sizes[label] for label in onto)
    return Factor(Derived(_combine, tuple(f.source for f in factors), (static,)), onto)


def _combine(*arguments: Any) -> Any:
    *arrays, (function, places, shape) = arguments
    onto = tuple(range(len(shape)))
    return function(*(spread(x, own, onto, shape) for x, own in zip(arrays, places, strict=True)))


def constant(number: int) -> Factor:
    """Return a number as a factor."""
    return Factor(Derived(_constant, (), (number,)), ())


def _constant(number: int) -> jax.Array:
    return jnp.asarray(float(number))


def counting(numbers: range) -> Derived:
    """Return a range as an array."""
    return Derived(_counting, (), (numbers,))


def _counting(numbers: range) -> jax.Array:
    return numbers.start + numbers.step * lax.iota(jnp.int32, len(numbers))


def one_hot(indices: Factor, label: int, sizes: Sizes) -> Factor:
    """Return a factor that is 1 where `label` equals an index, which must be in range, and else 0.

    It can be built like any other. While it is unchanged, `contraction` uses the indices instead.
    """
    return Factor(Derived(_one_hot, (indices.source,), (sizes[label],)), (*indices.labels, label))


def _one_hot(indices: jax.Array, length: int) -> jax.Array:
    return jax.nn.one_hot(indices, length, dtype=jnp.float32)


def looked_up(factor: Factor, label: int, indices: Factor, sizes: Sizes) -> Factor:
    """Return the sum over `label` of a factor times the one-hot form of `indices`."""
    others = factor.indices(sizes)
    if others and label == factor.labels[-1]:
        labels = tuple(dict.fromkeys(indices.labels + others.labels))
        return combine(_matches, [indices, others], labels, sizes)
    shared = tuple(x for x in factor.labels if x in indices.labels)
    own = tuple(x for x in factor.labels if x != label and x not in shared)
    table = combine(jnp.asarray, [factor], (*shared, label, *own), sizes)
    static = indices.shape(sizes), tuple(map(indices.labels.index, shared))
    return Factor(Derived(_look_up, (table.source, indices.source), static), indices.labels + own)


def _matches(x: jax.Array, y: jax.Array) -> jax.Array:
    return lax.convert_element_type(lax.eq(x, y), jnp.float32)


def rows_of(table: jax.Array, indices: jax.Array, shape: Shape, shared: Shape) -> Any:
    """Address the rows of a table that starts with the `shared` axes of the indices."""
    places = [lax.broadcasted_iota(indices.dtype, shape, axis) for axis in shared]
    return table.at[(*places, indices.reshape(shape))]


def _look_up(table: jax.Array, indices: jax.Array, shape: Shape, shared: Shape) -> Any:
    return rows_of(table, indices, shape, shared).get(wrap_negative_indices=False)


def _along(
    factor: Factor,
    label: int,
    sizes: Sizes,
    function: Callable[..., Any],
    sources: tuple[Source, ...],
    *static: Any,
) -> Factor:
    """Choose among the positions of one label, by `function(x, *sources, shape, axis, *static)`."""
    if label not in factor.labels:
        return factor
    if (indices := factor.indices(sizes)) and label in indices.labels:
        chosen = _along(indices, label, sizes, function, sources, *static)
        return one_hot(chosen, factor.labels[-1], sizes)
    static = factor.shape(sizes), factor.labels.index(label), *static
    return Factor(Derived(function, (factor.source, *sources), static), factor.labels)


def sliced(factor: Factor, label: int, start: int, stop: int, sizes: Sizes) -> Factor:
    """Keep a range of one label."""
    return _along(factor, label, sizes, _slice, (), start, stop)


def _slice(x: jax.Array, shape: Shape, axis: int, start: int, stop: int) -> jax.Array:
    return lax.slice_in_dim(x.reshape(shape), start, stop, axis=axis)


def taken(factor: Factor, label: int, positions: Source, sizes: Sizes) -> Factor:
    """Keep some positions of one label. Those out of range are clamped."""
    return _along(factor, label, sizes, _take, (positions,))


def _take(x: jax.Array, positions: jax.Array, shape: Shape, axis: int) -> jax.Array:
    return jnp.take(x.reshape(shape), positions.reshape(-1), axis, mode="clip")


def sliced_at(factor: Factor, label: int, start: Source, length: int, sizes: Sizes) -> Factor:
    """Keep a range of one label, clamping its start as the `dynamic_slice` primitive does."""
    return _along(factor, label, sizes, _slice_at, (start,), length)


def _slice_at(x: jax.Array, start: jax.Array, shape: Shape, axis: int, length: int) -> jax.Array:
    x = x.reshape(shape)
    return lax.dynamic_slice_in_dim(x, start, length, axis, allow_negative_indices=False)


def picked(factor: Factor, labels: Labels, index: Node, sizes: Sizes) -> Factor:
    """Fix `labels` at a position, counted through all of them, that is known only at run time."""
    stride = 1
    for label in reversed(labels):
        source, rest = _along(factor, label, sizes, _pick, (index,), stride)
        factor = Factor(source, tuple(other for other in rest if other != label))
        stride *= sizes[label]
    return factor


def _pick(x: jax.Array, index: jax.Array, shape: Shape, axis: int, stride: int) -> Any:
    return lax.dynamic_index_in_dim(x.reshape(shape), index // stride % shape[axis], axis, False)


def stacked(factors: Sequence[Factor], label: int, sizes: Sizes) -> Factor:
    """Join factors that have the same labels along a new one."""
    indices = [found for factor in factors if (found := factor.indices(sizes))]
    if len(indices) == len(factors):
        return one_hot(stacked(indices, label, sizes), factors[0].labels[-1], sizes)
    function = functools.partial(_stack, factors[0].shape(sizes))
    return Factor(Derived(function, tuple(f.source for f in factors)), (label, *factors[0].labels))


def _stack(shape: Shape, *arrays: jax.Array) -> jax.Array:
    return jnp.stack([x.reshape(shape) for x in arrays])


def balanced(x: Factor, y: Factor, sizes: Sizes) -> tuple[Factor, Factor]:
    """Move a power of two between two factors, so that their squares have the range of the product."""
    shared = tuple(label for label in x.labels if label in y.labels)

    def peak(factor: Factor) -> Factor:
        own = tuple(place for place, label in enumerate(factor.labels) if label not in shared)
        rest = tuple(label for label in factor.labels if label in shared)
        return Factor(Derived(_peak, (factor.source,), (factor.shape(sizes), own)), rest)

    scale = combine(_scale, [peak(x), peak(y)], shared, sizes)
    return combine(lax.mul, [x, scale], x.labels, sizes), combine(
        lax.div, [y, scale], y.labels, sizes
    )


def _peak(x: jax.Array, shape: Shape, axes: Shape) -> jax.Array:
    return lax.reduce_max(lax.abs(lax.stop_gradient(x).reshape(shape)), axes)


def _scale(x: jax.Array, y: jax.Array) -> jax.Array:
    x, y = (lax.select(peak > 0, peak, lax.full_like(peak, 1)) for peak in (x, y))
    ratio = lax.reduce_precision(lax.sqrt(y) * lax.rsqrt(x), jnp.finfo(x.dtype).nexp, 0)
    return lax.select(lax.is_finite(ratio) & (ratio > 0), ratio, lax.full_like(ratio, 1))
