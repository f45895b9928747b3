"""Python objects as `jit` sees them: which of them hold state, and how that is read and written."""

from __future__ import annotations

import array
import collections
import enum
import functools
import io
import operator
import queue
import random
import sys
import types
from collections.abc import Callable, Iterable
from typing import Any, NamedTuple, Protocol

import numpy as np

from jtransforms.core.errors import Uncompilable
from jtransforms.core.frames import LIBRARIES, OURS, package_of
from jtransforms.tensors.symbols import SCALARS
from jtransforms.tensors.tensor import Tensor

#: The value of an entry that is not there.
ABSENT: Any = type("Absent", (), {"__repr__": lambda _: "nothing"})()
#: A container with more entries, or an array with more bytes, is compared only if the function uses it.
_MOST_ENTRIES, _MOST_BYTES = 256, 2**14
DRAW = (
    "it draws random numbers from Python or NumPy",
    "Draw them with jt.rand and the like, or pass them in.",
)
CONTAINERS = (collections.OrderedDict, collections.defaultdict, dict, list, collections.deque, set)
#: Objects of these packages are values, or keep nothing that a function's result depends on.
_CLOSED = OURS | {
    "numpy", "ml_dtypes", "abc", "dataclasses", "datetime", "decimal", "fractions", "importlib",
    "_frozen_importlib", "inspect", "logging", "pathlib", "re", "threading", "typing",
    "IPython", "ipykernel", "pluggy", "_pytest",
}  # fmt: skip
#: Objects of these packages and types change in ways that no walk could see or undo.
_HIDING = {
    "asyncio",
    "concurrent",
    "multiprocessing",
    "sqlite3",
    "h5py",
    "matplotlib",
    "pandas",
    "tqdm",
}
_HIDING_TYPES = (
    random.Random, np.random.RandomState, np.random.Generator, np.random.BitGenerator,
    np.random.SeedSequence, array.array, bytearray, memoryview, io.IOBase, queue.Queue, queue.SimpleQueue,
)  # fmt: skip


class Bridge(Protocol):
    """What a trace needs to know about another library's tensors."""

    def is_tensor(self, thing: Any) -> bool:
        """Return whether something is one of its tensors."""

    def behind(self, tensor: Any) -> Tensor | None:
        """Return our tensor that one of its tensors stands for, if any."""

    def split(self, tensor: Any, is_input: bool) -> tuple[Tensor, Callable[[Tensor], Any]]:
        """Return a tensor as ours, and a hashable function that turns such a one back."""

    def has_attributes(self, tensor: Any) -> bool:
        """Return whether the user has set attributes on one of its tensors."""

    def is_adopted(self, thing: Any) -> bool:
        """Return whether something is a tensor that has moved onto our storage for good."""

    def hides_state(self, kind: type) -> bool:
        """See `hides_state`."""

    def prepare(self, thing: Any) -> None:
        """See an object before a walk looks into it."""

    def tracing(self, action: Callable[[], Any]) -> Any:
        """Call a function that is being traced."""


#: Each gives its bridge, once the user has imported the library.
BRIDGES: list[Callable[[], Bridge | None]] = []


def bridge() -> Bridge | None:
    """Return the bridge that is in use."""
    return next(filter(None, (find() for find in BRIDGES)), None)


class Holder:
    """Something with entries that can be replaced: here, all of a dict."""

    __slots__ = ("target",)

    def __init__(self, target: Any) -> None:
        self.target = target

    @property
    def _base(self) -> Any:
        """A subclass's own methods may check, convert or fill in entries."""
        return collections.OrderedDict if isinstance(self.target, collections.OrderedDict) else dict

    def entries(self) -> dict[Any, Any]:
        """Return a copy of the entries."""
        return dict(self._base.items(self.target))

    def get(self, key: Any) -> Any:
        """Return an entry, or `ABSENT`."""
        return dict.get(self.target, key, ABSENT)

    def put(self, key: Any, value: Any) -> None:
        """Replace, add or remove an entry."""
        if value is not ABSENT:
            self._base.__setitem__(self.target, key, value)
        elif dict.__contains__(self.target, key):
            self._base.__delitem__(self.target, key)

    def views(self) -> tuple[Iterable[Any], Iterable[Any]]:
        """Return live views of the keys and the values."""
        return self._base.keys(self.target), dict.values(self.target)


class Items(Holder):
    """A list or a deque. Entries come and go at the end."""

    def entries(self) -> dict[Any, Any]:
        return dict(enumerate(self.target))

    def get(self, key: Any) -> Any:
        return self.target[key] if key < len(self.target) else ABSENT

    def put(self, key: Any, value: Any) -> None:
        base: Any = list if isinstance(self.target, list) else collections.deque
        if key >= len(self.target):
            base.extend(self.target, [value] * (value is not ABSENT))
        elif value is ABSENT:
            base.__delitem__(self.target, key)
        else:
            base.__setitem__(self.target, key, value)

    def views(self) -> tuple[Iterable[Any], Iterable[Any]]:
        return (), self.target


class Members(Holder):
    """A set."""

    def entries(self) -> dict[Any, Any]:
        return dict.fromkeys(self.target)

    def get(self, key: Any) -> Any:
        return None if key in self.target else ABSENT

    def put(self, key: Any, value: Any) -> None:
        (set.discard if value is ABSENT else set.add)(self.target, key)

    def views(self) -> tuple[Iterable[Any], Iterable[Any]]:
        return self.target, ()


class Class(Holder):
    """A class's own attributes."""

    def entries(self) -> dict[Any, Any]:
        return dict(vars(self.target))

    def get(self, key: Any) -> Any:
        return vars(self.target).get(key, ABSENT)

    def put(self, key: Any, value: Any) -> None:
        if value is not ABSENT:
            type.__setattr__(self.target, key, value)
        elif key in vars(self.target):
            type.__delattr__(self.target, key)

    def views(self) -> tuple[Iterable[Any], Iterable[Any]]:
        return vars(self.target).keys(), vars(self.target).values()


class Names(Holder):
    """Some names of a module."""

    __slots__ = ("names",)

    def __init__(self, target: Any, names: Iterable[str]) -> None:
        self.target, self.names = target, list(names)

    def entries(self) -> dict[Any, Any]:
        return {name: self.get(name) for name in self.names}

    def getter(self, name: str) -> Callable[[], Any]:
        """Return a function, written in C, that reads one entry."""
        return functools.partial(self.target.get, name, ABSENT)


class Fields(Names):
    """Attributes that are in no dict: slots, a cell's contents, a function's defaults."""

    def get(self, key: Any) -> Any:
        try:
            return object.__getattribute__(self.target, key)
        except (AttributeError, ValueError):
            return ABSENT

    def put(self, key: Any, value: Any) -> None:
        if value is not ABSENT:
            object.__setattr__(self.target, key, value)
        elif self.get(key) is not ABSENT:
            object.__delattr__(self.target, key)

    def getter(self, name: str) -> Callable[[], Any]:
        if self.get(name) is ABSENT:
            return functools.partial(self.get, name)
        return functools.partial(operator.attrgetter(name), self.target)


class Slot(NamedTuple):
    """One entry of a holder, and how the user would name it."""

    holder: Holder
    key: Any
    name: str

    @property
    def identity(self) -> tuple[int, Any]:
        """The same for every holder of one target."""
        return id(self.holder.target), self.key


class Traits(NamedTuple):
    """What is true of all instances of a type."""

    is_closed: bool
    hides_state: bool
    #: Whether the attributes of the class itself are followed.
    is_users: bool
    slots: tuple[str, ...]
    #: The built-in type whose `__new__` makes a blank instance, if one does.
    base: Any


def _find_traits(kind: Any) -> Traits:
    """Look at a type."""
    package = package_of(kind.__module__)
    # A class that `type` or `make_dataclass` made names a module in which it is not found.
    is_listed = getattr(sys.modules.get(kind.__module__), kind.__name__, None) is kind
    is_python = bool(kind.__flags__ & 1 << 9 and not kind.__flags__ & 1 << 8)
    is_users = is_python and package not in OURS and not (package in LIBRARIES and is_listed)
    advance, link = getattr(kind, "__next__", None), bridge()
    hides = (
        issubclass(kind, _HIDING_TYPES)
        or package in _HIDING
        or (advance is not None and not (is_users and type(advance) is types.FunctionType))
        or (link is not None and link.hides_state(kind))
    )
    is_closed = issubclass(kind, (*SCALARS, enum.Enum)) or (package in _CLOSED and not is_users)
    slots = tuple(
        name
        for base in kind.__mro__
        if "__slots__" in vars(base) and package_of(base.__module__) not in OURS
        for name, member in vars(base).items()
        if type(member) is types.MemberDescriptorType
    )
    base = next(x for x in (*CONTAINERS, types.SimpleNamespace, object) if issubclass(kind, x))
    try:
        has_blank = not (is_closed or hides or hasattr(kind, "__del__") or kind is object)
        has_blank = has_blank and base.__new__(kind) is not None
    except TypeError:
        has_blank = False
    return Traits(is_closed, hides, is_users, slots, base if has_blank else None)


traits: Callable[[Any], Traits] = functools.lru_cache(maxsize=4096)(_find_traits)


def hides_state(thing: Any) -> bool:
    """Return whether something is an iterator, a random generator, a file or the like."""
    if type(thing) in (types.MethodType, types.BuiltinFunctionType, types.MethodWrapperType) or (
        type(thing).__name__ == "cython_function_or_method"
    ):
        thing = getattr(thing, "__self__", None)
    return traits(type(thing)).hides_state


def refusal(thing: Any) -> Uncompilable:
    """Say why a function that uses something with hidden state cannot be compiled."""
    kind = type(getattr(thing, "__self__", thing))
    if issubclass(kind, _HIDING_TYPES[:5]):
        return Uncompilable(*DRAW)
    return Uncompilable(
        f"it uses an object of type {kind.__name__}, such as an iterator or a file, whose state is hidden",
        "Use that outside, and pass in what it gives.",
    )


def is_large(thing: Any) -> bool:
    """Return whether something is too large to compare on each call for nothing."""
    if issubclass(type(thing), np.ndarray):
        return bool(thing.nbytes > _MOST_BYTES)
    return type(thing) in (*CONTAINERS, tuple) and len(thing) > _MOST_ENTRIES


def attributes_of(thing: Any) -> dict[str, Any] | None:
    """Return an object's `__dict__`, past any `__getattr__` of its class."""
    try:
        found = object.__getattribute__(thing, "__dict__")
    except AttributeError:
        return None
    return found if isinstance(found, dict) else None


def holders_of(thing: Any) -> list[Holder]:
    """Return the parts of an instance that hold its state."""
    kind = type(thing)
    found: list[Holder] = []
    if issubclass(kind, CONTAINERS):
        found.append(
            (Holder if issubclass(kind, dict) else Members if issubclass(kind, set) else Items)(
                thing
            )
        )
    if (attributes := attributes_of(thing)) is not None and attributes is not thing:
        found.append(Holder(attributes))
    if slots := traits(kind).slots:
        found.append(Fields(thing, slots))
    return found


def settings_of(thing: Any) -> Any:
    """Return what `blank` needs beside the type."""
    if isinstance(thing, collections.deque):
        return thing.maxlen
    return thing.default_factory if isinstance(thing, collections.defaultdict) else None


def blank(kind: type, settings: Any) -> Any:
    """Make an instance without entries or attributes."""
    base = traits(kind).base
    thing = base.__new__(kind)
    if settings is not None:
        base.__init__(thing, *((), settings) if base is collections.deque else (settings,))
    return thing


def differences(
    before: dict[Any, Any], after: dict[Any, Any], is_ordered: bool
) -> list[tuple[Any, Any]]:
    """Return the calls of `put` that turn some entries into others."""
    kept = [key for key in before if key in after]
    if is_ordered and not all(map(operator.is_, kept, after)):
        return [*((key, ABSENT) for key in before), *after.items()]
    removed = [(key, ABSENT) for key in reversed(before) if key not in after]
    return removed + [
        (key, new) for key, new in after.items() if before.get(key, ABSENT) is not new
    ]
