"""Stand-ins for Python values that differ between the calls of a compiled function.

A symbol records the arithmetic that is done on it, which a `Script` repeats before each call. It
becomes an input of the program where it meets a tensor. Code that needs the value itself gets it, and
the program then serves only calls with that value. The result of `.item()` is a symbol too, whose
arithmetic runs in the program.

A symbol is no subclass of its value's type, because C code would read such an object unnoticed.
"""

from __future__ import annotations

import collections
import functools
import math
import operator
import os
import struct
import threading
from collections.abc import Callable, Hashable
from typing import Any, ClassVar, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from jtransforms.base import dtypes
from jtransforms.base.types import Value
from jtransforms.core import checks, frames, values
from jtransforms.core.primitive import Primitive, innermost
from jtransforms.tensors import access, convert
from jtransforms.tensors.layout import dense_layout
from jtransforms.tensors.storage import Storage
from jtransforms.tensors.tensor import Tensor, handle, wrap

NUMBERS = (int, float, np.integer, np.floating)
SCALARS = (*NUMBERS, str, bytes, os.PathLike)
_IMMUTABLE = (*SCALARS, complex, type, type(...), np.generic, np.dtype, dtypes.DType)


def exact_key(value: Any) -> Any:
    """Return a key that tells 1 from 1.0 and True, and 0.0 from -0.0, and equates NaNs."""
    kind = type(value)
    if kind is float:
        return kind, struct.pack("d", value)
    if isinstance(value, (np.ndarray, np.generic)):
        return kind, value.shape, value.dtype, value.tobytes()
    if kind is tuple or kind is slice:
        return kind, *map(exact_key, value if kind is tuple else value.__reduce__()[1])
    return kind, value


class Changed(Exception):
    """A value is not the one that the trace relied on."""


class _Expectation(NamedTuple):
    value: Any
    #: `None` for an object that must be the very same.
    key: Hashable
    place: str

    def __call__(self, found: Any) -> None:
        if found is not self.value if self.key is None else exact_key(found) != self.key:
            what = f"the value that {self.place} needs" if self.place else "an argument"
            is_short = type(found) in (bool, int, float, str)
            raise Changed(f"{what} changed" + f" from {self.value!r} to {found!r}" * is_short)


class Script:
    """What one trace computed on the host. Its first slots hold a call's own Python values."""

    def __init__(self, given: list[Any], on_pin: Callable[[Any], None]) -> None:
        #: Each slot's value in the trace. The slot after the given ones is the list for `undo`.
        self.slots: list[Any] = [*given, []]
        self.count = len(given)
        self.steps: list[tuple[int, Callable[..., Any], tuple[int, ...]]] = []
        #: The storages that stand for the program's fed inputs, with their slots.
        self.feeds: dict[Storage, int] = {}
        #: The calls that change a container which the function never looked into.
        self.writes: dict[int, list[tuple[str, tuple[Any, ...]]]] = {}
        self.thread: int | None = threading.get_ident()
        self._on_pin = on_pin
        self._constants: set[int] = set()
        self._known: dict[Hashable, int] = {}
        self.pinned: set[int] = set()

    def symbol(self, slot: int) -> Any:
        """Return a stand-in for a slot."""
        kind: Any = type(self.slots[slot])
        return _class_for(kind)(self, slot, None)

    def _slot(self, operand: Any) -> int:
        if isinstance(operand, Symbol):
            return operand._slot
        key = exact_key(operand)
        if key not in self._known:
            self._constants.add(self._known.setdefault(key, len(self.slots)))
            self.slots.append(operand)
        return self._known[key]

    def add(self, function: Callable[..., Any], *operands: int, is_pure: bool = True) -> int:
        """Call a function on some slots, now and before each run, and return the result's slot."""
        if not is_pure or (function, operands) not in self._known:
            self.slots.append(function(*[self.slots[slot] for slot in operands]))
            self.steps.append((len(self.slots) - 1, function, operands))
            self._known[function, operands] = len(self.slots) - 1
        return self._known[function, operands]

    def pin(self, slot: int, place: str | None = None) -> Any:
        """Return a slot's value, which every call must then have."""
        value = self.slots[slot]
        if slot not in self.pinned:
            self.pinned.add(slot)
            self._on_pin(value)
            is_array = isinstance(value, np.ndarray) and not value.dtype.hasobject
            is_plain = is_array or _is_immutable(value)
            place = frames.user_line() if place is None else place
            self.add(
                _Expectation(value, exact_key(value) if is_plain else None, place).__call__, slot
            )
            for name, arguments in self.writes.pop(slot, ()):
                getattr(value, name)(*arguments)
        return value

    def fed(self, slot: int) -> Tensor:
        """Return a tensor that holds a slot's number or array in each call."""
        self.pin(self.add(_spec, slot))
        slot = self.add(_stored, slot)
        self.feeds[self.slots[slot]] = slot
        return handle(self.slots[slot], self.slots[slot].layout)

    def close(self) -> None:
        """End the trace, take back its draws, and let go of its values."""
        self.thread, undo = None, self.slots[self.count]
        while undo:
            undo.pop()()
        self._known.clear()
        self.slots = [x if slot in self._constants else None for slot, x in enumerate(self.slots)]

    def run(self, given: list[Any], undo: list[Callable[[], object]]) -> list[Any]:
        """Return the slots for a call. Raise if it does not fit."""
        slots = [*given, undo, *self.slots[self.count + 1 :]]
        for slot, function, operands in self.steps:
            slots[slot] = function(*[slots[operand] for operand in operands])
        return slots


def _spec(value: Any) -> tuple[Any, ...]:
    return (value.shape, value.dtype) if isinstance(value, np.ndarray) else (type(value),)


def _stored(value: Any) -> Storage:
    array: Any
    if isinstance(value, np.ndarray):
        array = convert.from_host(value)
    else:  # a call converts a NumPy scalar faster than `from_host` does
        array = np.asarray(value, np.int64 if isinstance(value, (int, np.integer)) else np.float64)
    return Storage(array, dense_layout(array.shape, array.dtype), is_eager=True)


class Symbol:
    """Stands for a slot of a script, or for the number in a traced 0-d array."""

    __slots__ = ("_array", "_script", "_slot", "_value")
    _kind: ClassVar[type]

    def __init__(self, script: Script, slot: Any, array: Value) -> None:
        value = script.slots[slot] if array is None else None
        for name, field in zip(Symbol.__slots__, (array, script, slot, value), strict=True):
            object.__setattr__(self, name, field)

    _array: Value
    _script: Script
    _slot: int
    _value: Any

    @property  # type: ignore[misc]
    def __class__(self) -> type:
        if is_free(self) and self._array is None and self._slot > self._script.count:
            pinned(derived(type, self))
        return self._kind

    def __getattr__(self, name: str) -> Any:
        if is_free(self):
            if name in _DEFERRED.get(self._kind, ()):
                return functools.partial(_defer, self, name)
            if self._kind is dict and name == "get":
                return functools.partial(_looked_up, dict.get, self)
            if self._kind is np.ndarray and name in ("shape", "dtype", "ndim", "size"):
                return pinned(derived(getattr, self, name))
            if issubclass(self._kind, (*SCALARS, np.ndarray, *_DEFERRED)) and not (
                hasattr(self._kind, name) or hasattr(self._value, name)
            ):
                raise AttributeError(f"{self._kind.__name__!r} object has no attribute {name!r}")
        return getattr(pinned(self), name)

    def __setattr__(self, name: str, value: Any) -> None:
        setattr(pinned(self), name, value)

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> np.ndarray[Any, Any]:
        return np.array(pinned(self), dtype, copy=copy or None)


def is_symbol(thing: Any) -> bool:
    """Return whether something is a stand-in. This asks nothing of it."""
    return issubclass(type(thing), Symbol)


def is_free(symbol: Symbol) -> bool:
    """Return whether what is done to a symbol is recorded, and its value is not yet fixed."""
    script = symbol._script
    return script.thread == threading.get_ident() and symbol._slot not in script.pinned


def is_number(thing: Any) -> bool:
    """Return whether something stands for a number that may differ between calls."""
    return is_symbol(thing) and is_free(thing) and issubclass(thing._kind, NUMBERS)


def pinned(thing: Any) -> Any:
    """Return what a symbol stands for, and anything else as it is."""
    if not is_symbol(thing):
        return thing
    if thing._array is not None:
        way_out = "Keep it as a tensor, or use it only in arithmetic and comparisons."
        return checks.to_host(thing._array, "This use of .item()", way_out).item()
    return thing._script.pin(thing._slot) if is_free(thing) else thing._value


def unrecorded(thing: Any) -> Any:
    """Like `pinned`, for the library's own look at a container, which no program depends on."""
    return thing._value if is_symbol(thing) else thing


def number_in(script: Script, value: Value) -> Any:
    """Return a stand-in for the one integer or float in a traced value."""
    kind = float if dtypes.is_inexact(value.dtype) else int
    array = values.cast(values.reshape(innermost(value), ()), np.dtype(f"{kind.__name__}64"))
    return _class_for(kind)(script, None, array)


def as_tensor(symbol: Symbol) -> Tensor:
    """Return a number or a NumPy array as a tensor. A number keeps its weak part in promotion."""
    tensor = symbol._script.fed(symbol._slot) if symbol._array is None else wrap(symbol._array)
    tensor._storage.is_number = symbol._kind is not np.ndarray
    return tensor


def derived(function: Callable[..., Any], *operands: Any) -> Any:
    """Apply a pure function to symbols and plain values, and give a symbol where that is possible."""
    free = [x for x in operands if is_symbol(x) and is_free(x)]
    operands = tuple(x if is_symbol(x) and is_free(x) else pinned(x) for x in operands)
    if any(symbol._array is not None for symbol in free):
        if function in _ON_DEVICE and all(
            is_number(x) or type(x) in (int, float) for x in operands
        ):
            return _on_device(free[0]._script, function, operands)
    elif free and all(is_symbol(x) or _is_immutable(x) for x in operands):
        script = free[0]._script
        slot = script.add(function, *map(script._slot, operands))
        is_varied = isinstance(result := script.slots[slot], (*SCALARS, np.ndarray))
        return script.symbol(slot) if is_varied and type(result) is not bool else script.pin(slot)
    return function(*map(pinned, operands))


def _is_immutable(thing: Any) -> bool:
    if type(thing) in (tuple, slice):
        return all(map(_is_immutable, thing if type(thing) is tuple else thing.__reduce__()[1]))
    return thing is None or issubclass(type(thing), _IMMUTABLE)


def _arithmetic(*xs: jax.Array, function: Callable[..., Any]) -> tuple[jax.Array, jax.Array]:
    """Also say whether Python would give this result, rather than an error or a longer integer."""
    result, real = function(*xs), function(*(jnp.asarray(x, jnp.float64) for x in xs))
    limit = jnp.inf if result.dtype.kind == "f" else 2.0**62
    is_odd = functools.reduce(operator.or_, [~jnp.isfinite(x) for x in xs])
    return result.astype(result.dtype), is_odd | (jnp.abs(real) < limit)


_arithmetic_p = Primitive("number", _arithmetic, differentiable=False)


def _on_device(script: Script, function: Callable[..., Any], operands: tuple[Any, ...]) -> Any:
    given = [access.read(as_tensor(x)) if is_symbol(x) else x for x in operands]
    is_whole = all(isinstance(x, (int, np.integer)) for x in operands)
    if function is operator.pow and is_whole:
        return function(*map(pinned, operands))
    result, is_right = _arithmetic_p(*given, function=function)
    if result.dtype == bool:
        return pinned(_class_for(int)(script, None, result))
    may_fail = function in _PARTIAL or (is_whole and function is operator.mul)
    if may_fail and not pinned(_class_for(int)(script, None, is_right)):
        return function(*map(pinned, operands))
    return number_in(script, result)


def _item(container: Any, *keys: Any) -> Any:
    """Index by parts, so that the bounds of a slice can be symbols."""
    return container[keys[0] if len(keys) == 1 else slice(*keys)]


def _looked_up(function: Callable[..., Any], container: Symbol, *keys: Any) -> Any:
    """Read one entry, so that a call compares that entry and not the whole container."""
    script = container._script
    if not is_free(container) or container._kind not in (list, dict, np.ndarray):
        return function(*map(pinned, (container, *keys)))
    if container._slot in script.writes or (container._kind is list and len(keys) == 3):
        return function(*map(pinned, (container, *keys)))
    return derived(function, container, *keys)


def _getitem(container: Symbol, key: Any) -> Any:
    return _looked_up(_item, container, *(key.__reduce__()[1] if type(key) is slice else [key]))


def _length(container: Symbol) -> Any:
    writes = container._script.writes.get(container._slot, ()) if is_free(container) else ()
    if writes and container._kind is not list:
        pinned(container)
    return derived(len, container) + len(writes if is_free(container) else ())


def _defer(container: Symbol, name: str, *arguments: Any) -> None:
    if not is_free(container) or name not in _DEFERRED.get(container._kind, ()):
        getattr(pinned(container), name)(*arguments)
    elif name == "extend":
        item: Any
        for item in list(*arguments):
            _defer(container, "append", item)
    else:
        container._script.writes.setdefault(container._slot, []).append((name, arguments))


def _in_place_add(container: Symbol, other: Any) -> Any:
    _defer(container, "extend", other)
    return container


#: The methods that write to a container without looking at it.
_DEFERRED: dict[type, tuple[str, ...]] = {
    list: ("append", "extend"),
    collections.deque: ("append", "extend"),
    set: ("add",),
    dict: ("__setitem__",),
}
_PARTIAL = (operator.truediv, operator.floordiv, operator.mod, operator.pow)
_BINARY = (operator.add, operator.sub, operator.mul, *_PARTIAL)
_COMPARISONS = (operator.eq, operator.ne, operator.lt, operator.le, operator.gt, operator.ge)
_ON_DEVICE = (*_BINARY, *_COMPARISONS, operator.neg, operator.abs)
#: Every special method that a stand-in passes on, if its value has it.
_SPECIAL = """
    abs add and bool bytes call ceil complex contains copy deepcopy delitem divmod enter eq exit float
    floor floordiv format fspath ge getitem gt hash iadd iand ifloordiv imod imul index int invert ior
    ipow isub iter itruediv ixor le len lshift lt matmul mod mul ne neg next or pos pow radd rand
    rdivmod reduce reduce_ex repr reversed rfloordiv rlshift rmatmul rmod rmul ror round rpow rrshift
    rshift rsub rtruediv rxor setitem str sub truediv trunc xor"""


def _forwarded(name: str) -> Callable[..., Any]:
    function = getattr(operator, name, None)
    reflected = getattr(operator, f"__{name[3:]}", None) if name.startswith("__r") else None

    def method(self: Symbol, *args: Any, **kwargs: Any) -> Any:
        value, args = pinned(self), args if name == "__setitem__" else tuple(map(pinned, args))
        if function is None and reflected is not None:
            return reflected(*args, value)
        return function(value, *args) if function else getattr(value, name)(*args, **kwargs)

    return method


def _binary(function: Callable[..., Any], is_reflected: bool) -> Callable[..., Any]:
    def method(self: Symbol, other: Any, *modulus: Any) -> Any:
        if not is_symbol(other) and hasattr(type(other), "__torch_function__"):
            return NotImplemented  # a tensor, whose own operator takes the symbol
        operands = (other, self) if is_reflected else (self, other)
        return derived(pow if modulus else function, *operands, *modulus)

    return method


def _unary(function: Callable[..., Any], is_final: bool = False) -> Callable[..., Any]:
    return lambda *operands: (pinned if is_final else lambda x: x)(derived(function, *operands))


@functools.cache
def _class_for(kind: Any) -> type[Symbol]:
    """Return the class of the stand-ins for a type. It has just the special methods of that type."""
    members: dict[str, Any] = {
        f"__{name}__": _forwarded(f"__{name}__") for name in _SPECIAL.split()
    }
    if issubclass(kind, NUMBERS) or kind is np.ndarray:
        function: Any
        for function in (*_BINARY, *_COMPARISONS):
            members[f"__{function.__name__}__"] = _binary(function, False)
            members[f"__r{function.__name__}__"] = _binary(function, True)
        for function in (operator.neg, operator.abs, round, math.floor, math.ceil):
            members[f"__{function.__name__}__"] = _unary(function)
        members["__int__"] = _unary(int, is_final=True)
        members["__bool__"] = lambda self: bool(self != 0)
    elif kind is str:
        members |= {f"__{f.__name__}__": _binary(f, False) for f in _COMPARISONS}
    if kind is np.ndarray or kind in _DEFERRED:
        members["__getitem__"], members["__len__"] = _getitem, lambda self: pinned(_length(self))
        members["__setitem__"] = lambda self, *entry: _defer(self, "__setitem__", *entry)
    if kind is dict:
        members["__contains__"] = lambda self, key: _looked_up(operator.contains, self, key)
    members = {name: member for name, member in members.items() if getattr(kind, name, None)}
    if kind in _DEFERRED:
        members["__bool__"] = lambda self: bool(_length(self) != 0)
    if kind is list:
        members["__iadd__"] = _in_place_add
    return type(kind.__name__, (Symbol,), {**members, "__slots__": (), "_kind": kind})
