"""Sizes that are known only at run time, because they are batched or traced."""

from __future__ import annotations

import functools
import math
import operator
from collections.abc import Callable, Hashable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from jtransforms.base.types import Value
from jtransforms.core import agreement, checks, conditions, provenance
from jtransforms.core.primitive import Primitive, innermost
from jtransforms.core.state import state
from jtransforms.tensors import access
from jtransforms.tensors.tensor import Tensor, wrap

_WAY_OUT = "Keep to operators on the whole tensor, or to a fixed shape with jt.where or narrow."

_arithmetic_p = Primitive("size", lambda *xs, function: function(*xs), differentiable=False)


def computed(function: Callable[..., Any], *numbers: Value) -> Value:
    """Apply a function of numbers to 0-d values."""
    return _arithmetic_p(*numbers, function=function)


class Count(NamedTuple):
    """A number of entries that is data."""

    #: Holds it. A tensor can be captured by a program, as a value cannot.
    holder: Tensor
    capacity: int
    #: A number that it is never below.
    least: int = 0
    #: Whether it is that of a slice such as `i:i + 4`, and so as a rule equals its capacity.
    is_window: bool = False

    @property
    def value(self) -> Value:
        return access.read(self.holder)

    @property
    def identity(self) -> Hashable:
        """What two counts that are certain to be equal share."""
        return access.locate(self.holder), self.capacity

    def known(self, action: str) -> int:
        """Return it as a Python integer. `jit` then guards on it, and `vmap` may split its batch."""
        if not self.is_window or checks.is_known(self.value):
            return int(agreement.shared_size(self.value, action, _WAY_OUT))
        check_uncut(computed(operator.eq, self.value, self.capacity))
        return self.capacity


def check_uncut(is_whole: Value) -> None:
    """Refuse a slice such as `i:i + 4` whose shape is needed, if it is shorter than it looks."""
    message = (
        "a slice with batched or traced bounds reaches past an end of its dimension, but this use "
        "needs its full length. Pad the tensor, or keep the bounds inside it."
    )
    checks.check(is_whole, lambda whole: ~whole, IndexError, message)


class Extent(NamedTuple):
    """A run-time size: an integer times some counts."""

    counts: tuple[Count, ...]
    factor: int = 1

    @classmethod
    def of(cls, length: Value, capacity: int, **traits: Any) -> Extent:
        """Return the size that a 0-d `int64` value gives."""
        return cls((Count(wrap(length), capacity, **traits),))

    @property
    def capacity(self) -> int:
        return self.factor * math.prod(count.capacity for count in self.counts)

    @property
    def least(self) -> int:
        return self.factor * math.prod(count.least for count in self.counts)

    @property
    def value(self) -> Value:
        numbers = [count.value for count in self.counts] + [self.factor] * (self.factor != 1)
        return functools.reduce(functools.partial(computed, operator.mul), numbers)

    @property
    def identity(self) -> Hashable:
        return self.factor, tuple(count.identity for count in self.counts)

    def known(self, action: str) -> int:
        """See `Count.known`."""
        return self.factor * math.prod(count.known(action) for count in self.counts)

    def shown(self) -> Any:
        """Return what `shape` shows for it."""
        is_window = all(count.is_window for count in self.counts)
        return self.known("The shape") if is_window else Length(self.value, self)


def _room_for(lengths: jax.Array) -> jax.Array:
    return 1 << (64 - jax.lax.clz(jnp.max(lengths, initial=8) - 1))


def bounded(length: Value, action: str, way_out: str) -> Extent:
    """Return the extent for a per-example size with no bound. `jit` guards on the next power of two."""
    taken = (
        length if state.condition is None else conditions.select(state.condition.taken, length, 0)
    )
    room = checks.to_host(computed(_room_for, innermost(taken)), action, way_out)
    return Extent.of(length, int(room))


def split_extent(extent: Extent | None) -> tuple[Any, Hashable]:
    """Return the tensors in an extent, and the rest."""
    if extent is None:
        return (), None
    return [n.holder for n in extent.counts], (extent.factor, tuple(n[1:] for n in extent.counts))


def joined_extent(holders: Any, rest: Any) -> Extent | None:
    """Undo `split_extent`."""
    return rest and Extent(tuple(map(lambda x, y: Count(x, *y), holders, rest[1])), rest[0])


class Length(Tensor):
    """A run-time size in a `shape`, or a number that was computed from one. It acts as a Python number."""

    __slots__ = ("_extent",)

    def __init__(self, value: Value, extent: Extent | None = None) -> None:
        plain = wrap(value)
        plain._storage.is_number = True
        for name in Tensor.__slots__[2:]:
            setattr(self, name, getattr(plain, name))
        #: `None` if no bound is known, so that it cannot be the size of a padded tensor.
        self._extent = extent

    def _known(self, action: str) -> Any:
        if self._extent is not None:
            return self._extent.known(action)
        return agreement.shared_size(access.read(self), action, _WAY_OUT)

    def __bool__(self) -> bool:
        return bool(Length(computed(operator.ne, access.read(self), 0))._known("A test of a size"))

    def __neg__(self) -> Tensor:
        return self * -1

    def __format__(self, format_spec: str) -> str:
        return format(self._known("Showing a size"), format_spec)

    def __repr__(self) -> str:
        return "?"

    def _parts(self) -> tuple[Any, Hashable]:
        holders, rest = split_extent(self._extent)
        return (wrap(access.read(self)), holders), rest

    @classmethod
    def _from_parts(cls, parts: Any, rest: Any) -> Any:
        length = cls(access.read(parts[0]), joined_extent(parts[1], rest))
        return length._known("") if checks.is_known(access.read(length)) else length


def _extent_of(function: Any, first: Any, second: Any, value: Value) -> Extent | None:
    """Return the extent of a sum, a product and so on, where it cannot be negative."""
    a, b = (
        Extent((), x) if type(x) is int and x > 0 else getattr(x, "_extent", None)
        for x in (first, second)
    )
    if a is None or b is None:
        return None
    if function is operator.mul:
        return Extent(a.counts + b.counts, a.factor * b.factor)
    if function is operator.add:
        return Extent.of(value, a.capacity + b.capacity)
    if function is operator.floordiv and not b.counts:
        whole = a._replace(factor=a.factor // b.factor)
        return Extent.of(value, a.capacity // b.factor) if a.factor % b.factor else whole
    is_safe = function is operator.sub and a.least >= b.capacity
    return Extent.of(value, a.capacity - b.factor * (not b.counts)) if is_safe else None


def _binary(function: Any, name: str, is_reflected: bool) -> Callable[[Length, Any], Any]:
    def method(self: Length, other: Any) -> Any:
        other = other.item() if isinstance(other, np.generic) else other
        if type(other) not in (Length, int, float, bool):
            return getattr(Tensor, name)(self, other)
        if function is operator.pow and type(other) is int and other < 0:
            other = float(other)
        operands = (other, self) if is_reflected else (self, other)
        first, second = (x._extent if isinstance(x, Length) else None for x in operands)
        if function in _TESTS and first and second and first.identity == second.identity:
            return function(0, 0)
        value = computed(function, *map(access.value_of, operands))
        return Length(value, _extent_of(function, operands[0], operands[1], value))

    return method


def _conversion(kind: Any) -> Callable[[Length], Any]:
    return lambda self: kind(self._known("Using a size as a Python number"))


_TESTS = (operator.eq, operator.ne, operator.lt, operator.le, operator.gt, operator.ge)
for _function in _TESTS:
    _name = f"__{_function.__name__}__"
    setattr(Length, _name, _binary(_function, _name, False))
for _name in ("add", "sub", "mul", "truediv", "floordiv", "mod", "pow"):
    for _prefix, _base in (("", ""), ("i", ""), ("r", "r")):
        _method = _binary(getattr(operator, _name), f"__{_base}{_name}__", bool(_base))
        setattr(Length, f"__{_prefix}{_name}__", _method)
for _kind in (int, float, operator.index):
    setattr(Length, f"__{_kind.__name__}__", _conversion(_kind))


def check_same_size(name: str, first: Value, second: Value) -> None:
    """Refuse two sizes, now or when the program runs, unless they are equal."""
    message = f"{name}: two sizes that must match differ by {{}}. At least one depends on the data."
    if first is not second:
        checks.check(computed(operator.sub, first, second), lambda n: n != 0, RuntimeError, message)


def are_equal(name: str, first: Value, second: Value) -> bool:
    """Return whether two sizes are equal for all examples. A trace that cannot tell checks that they are."""
    if first is second:
        return True
    differs = innermost(conditions.if_taken(computed(operator.ne, first, second)))
    verdict, region = computed(jnp.any, differs), state.region
    can_guard = region is not None and region.can_assume() and provenance.can_evaluate(verdict)
    if checks.is_known(verdict) or can_guard:
        return not checks.to_host(verdict, name, _WAY_OUT)
    check_same_size(name, first, second)
    return True
