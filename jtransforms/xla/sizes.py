"""Symbolic sizes, as the room that they need and as the numbers that they are in one run."""

from __future__ import annotations

import functools
import itertools
import operator
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax

from jtransforms.base.types import Shape

is_symbolic: Callable[[Any], bool] = jax.export.is_symbolic_dim


def is_static(shape: Sequence[Any]) -> bool:
    """Return whether no size is symbolic."""
    return not any(map(is_symbolic, shape))


@functools.lru_cache(maxsize=1024)
def _code(formula: str) -> Any:
    return compile(formula.replace("^", "**"), "<size>", "eval")


def evaluated(size: Any, variables: Mapping[str, Any], most: Any = max, least: Any = min) -> Any:
    """Return a size for some values of its variables. JAX shows its parts only as text."""
    if not is_symbolic(size):
        return size
    functions = {"floordiv": operator.floordiv, "mod": operator.mod, "max": most, "min": least}
    return eval(_code(str(size)), {"__builtins__": {}} | functions, variables)


def _at_corners(function: Callable[[int, int], int]) -> Callable[[Any, Any], _Span]:
    def bounds(*operands: Any) -> _Span:
        ends = [(x.low, x.high) if isinstance(x, _Span) else (x,) for x in operands]
        results = list(itertools.starmap(function, itertools.product(*ends)))
        return _Span(min(results), max(results))

    return bounds


@dataclass(frozen=True)
class _Span:
    """The least and the greatest value that a formula can have."""

    low: int
    high: int

    __add__ = __radd__ = _at_corners(operator.add)
    __mul__ = __rmul__ = _at_corners(operator.mul)
    __sub__ = _at_corners(operator.sub)
    __rsub__ = _at_corners(lambda a, b: b - a)
    __pow__ = _at_corners(operator.pow)
    __floordiv__ = _at_corners(lambda a, b: a // (b or 1))
    __rfloordiv__ = _at_corners(lambda a, b: b // (a or 1))

    def __neg__(self) -> _Span:
        return _Span(-self.high, -self.low)

    def __mod__(self, divisor: Any) -> _Span:
        return _Span(0, getattr(divisor, "high", divisor) - 1)

    def __rmod__(self, dividend: int) -> _Span:
        return _Span(0, self.high - 1)


@dataclass(frozen=True)
class Sizes:
    """What the variables of some symbolic shapes stand for.

    An array of such a shape is *padded*: each dimension has its capacity, and the real entries come first.
    """

    capacities: Mapping[str, int]
    lengths: Mapping[str, jax.Array]

    def capacity(self, size: Any) -> int:
        """Return a number that a size never exceeds."""
        spans = {name: _Span(min(1, most), most) for name, most in self.capacities.items()}
        found = evaluated(size, spans, _at_corners(max), _at_corners(min))
        return max(found.high, 0) if isinstance(found, _Span) else int(found)

    def padded(self, shape: Sequence[Any]) -> Shape:
        """Return the shape of a padded array."""
        return tuple(map(self.capacity, shape))

    def value(self, size: Any) -> Any:
        """Return a size in this run."""
        return evaluated(size, self.lengths, jnp.maximum, jnp.minimum)

    def real(self, shape: Sequence[Any]) -> Any:
        """Return which entries of a padded array are real."""
        return within(self.padded(shape), [*map(self.value, shape)])

    def filled(self, x: Any, shape: Sequence[Any], filler: Any = 0) -> Any:
        """Return a padded array with `filler` as its padding. No derivative passes through that."""
        return x if is_static(shape) else kept(self.real(shape), x, filler)


def positions(shape: Shape, axis: int) -> jax.Array:
    """Return each entry's position along one axis."""
    return lax.broadcasted_iota(jnp.int64, shape, axis)


def within(shape: Shape, lengths: Sequence[Any]) -> jax.Array:
    """Return which entries of an array lie before the given length on each axis."""
    tests = [
        positions(shape, axis) < length
        for axis, length in enumerate(lengths)
        if not isinstance(length, int) or length < shape[axis]
    ]
    return functools.reduce(operator.and_, tests) if tests else jnp.ones(shape, bool)


def kept(mask: Any, x: Any, other: Any) -> jax.Array:
    """Return `where(mask, x, other)`, in the type of `x`."""
    other = lax.convert_element_type(other, x.dtype)
    return lax.select(jnp.broadcast_to(mask, x.shape), x, jnp.broadcast_to(other, x.shape))


def resized(x: Any, shape: Shape) -> Any:
    """Cut an array, or extend it with zeros, at the end of each axis."""
    if jnp.shape(x) == shape:
        return x
    changes = [(0, new - old, 0) for old, new in zip(x.shape, shape, strict=True)]
    return lax.pad(x, jnp.zeros((), x.dtype), changes)


def reshape_keeps_padding(old: Sequence[Any], new: Sequence[Any]) -> bool:
    """Return whether reshaping a padded array leaves its real entries first along each axis.

    It does if each symbolic size leads the run of axes that it is merged with or split into.
    """
    before = [[*itertools.accumulate(shape, operator.mul, initial=1)] for shape in (old, new)]
    return all(
        before[side][axis] in before[1 - side]
        for side, shape in enumerate((old, new))
        for axis, size in enumerate(shape)
        if is_symbolic(size)
    )
