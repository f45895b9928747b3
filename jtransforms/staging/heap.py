"""The Python state that a traced function can reach: walked once, and then compared by identity.

The walk takes a snapshot. Its difference from the state after the trace is what the function wrote, which
is undone, and made again after each run. A slot whose value changes is *promoted* to an argument.
"""

from __future__ import annotations

import contextvars
import functools
import operator
import sys
import threading
import types
import weakref
from collections.abc import Callable, Collection, Iterable, Iterator
from itertools import chain, compress
from typing import Any, NamedTuple

import numpy as np

from jtransforms.core.frames import LIBRARIES, package_of
from jtransforms.staging import objects
from jtransforms.staging.objects import ABSENT, Class, Fields, Holder, Items, Names, Slot, traits
from jtransforms.tensors import viewing
from jtransforms.tensors.symbols import SCALARS, exact_key
from jtransforms.tensors.tensor import Tensor

#: Held while a trace, or a call of a module, has put stand-ins into the user's objects.
lock = threading.RLock()
_LEAVES = frozenset({type(None), bool, int, float, str, type(ABSENT)})
#: What the built-in kinds of callables and descriptors refer to.
_LINKS: dict[Any, tuple[str, ...]] = {
    types.MethodType: ("__self__", "__func__"),
    types.BuiltinFunctionType: ("__self__",),
    types.MethodWrapperType: ("__self__",),
    functools.partial: ("func", "args", "keywords"),
    property: ("fget", "fset"),
    staticmethod: ("__func__",),
    classmethod: ("__func__",),
}
_tensor_fields = operator.attrgetter("_storage", "_layout", "_gate")


class Seen(NamedTuple):
    """A holder, with the entries that the walk found."""

    holder: Holder
    before: dict[Any, Any]
    name: str
    #: What the holder is a part of.
    owner: Any

    def changes(self, backwards: bool = False) -> list[tuple[Any, Any]]:
        """Return the calls of `put` that lead from the snapshot to the present, or back."""
        now = self.holder.entries()
        old, new = (now, self.before) if backwards else (self.before, now)
        return objects.differences(old, new, type(self.holder) is Holder)

    def slot(self, key: Any) -> Slot:
        """Return one of the entries."""
        is_item = self.holder.target is self.owner and not isinstance(self.holder, (Names, Class))
        if is_item or type(key) is not str:
            shown = repr(key) if type(key) in _LEAVES else "..."
            return Slot(self.holder, key, f"{self.name}[{shown}]")
        is_cell = type(self.owner) is types.CellType
        return Slot(self.holder, key, self.name if is_cell else f"{self.name}.{key}".lstrip("."))


class Heap:
    """One trace's snapshot.

    Args:
        promoted: The identities of the slots that are arguments, which the walk passes over.
        is_lazy: Picks the values that should be symbols. Their slots end up in `wanted`.
        known: The ids of the objects at which the walk stops.
    """

    def __init__(
        self,
        promoted: Collection[Any] = (),
        is_lazy: Callable[[Any], bool] = lambda _: False,
        known: Collection[int] = (),
    ) -> None:
        self.seen: list[Seen] = []
        self.reached: dict[int, Any] = {}
        #: The ids of the objects that serve as keys, themselves or by their `id`.
        self.keys: set[int] = set()
        self.wanted: list[tuple[Slot, Any]] = []
        self.has_adopted = False
        #: The identities of the slots that the function assigned to.
        self.written: set[Any] = set()
        #: The objects with hidden state that are in no slot, by name.
        self.hiding: list[str] = []
        self.arrays: list[tuple[Any, Any, str]] = []
        self._promoted, self._is_lazy, self._known = promoted, is_lazy, known
        self._targets: set[int] = set()
        self._tensors: list[Tensor] = []
        self._getters: list[Callable[[], Any]] = []
        self._bridge = objects.bridge()
        self._pending: list[tuple[Any, Slot | None, str]] = []
        #: The user's modules that were reached, and the attribute names in the code that has run.
        self._modules: list[types.ModuleType] = []
        self._attributes: set[str] = set()
        self._names: dict[int, set[str]] = {}

    def follow(self, root: Any, name: str) -> None:
        """Add all that an object leads to."""
        if id(root) not in self.reached and type(root) not in _LEAVES:
            self._open(root, None, name)
        self._walk()

    def follow_code(
        self, namespace: dict[str, Any], names: Iterable[str], attributes: Iterable[str]
    ) -> None:
        """Add the globals that some code names, and the attributes that it might take from a module."""
        module = sys.modules.get(namespace.get("__name__", ""))
        if id(namespace) in self._names or getattr(module, "__dict__", None) is namespace:
            self._add_names(namespace, names, "")  # any other may have been made for an `exec`
        self._attributes.update(attributes := set(attributes) - self._attributes)
        for module in self._modules:
            self._add_names(vars(module), attributes, module.__name__)
        self._walk()

    def _walk(self) -> None:
        while self._pending:
            thing, slot, name = self._pending.pop()
            if id(thing) in self.reached or id(thing) in self._known:
                continue
            if slot is not None and self._is_lazy(thing):
                self.wanted.append((slot, thing))
            else:
                self._open(thing, slot, name)

    def _add_names(self, namespace: dict[str, Any], names: Iterable[str], name: str) -> None:
        known = self._names.setdefault(id(namespace), set())
        if new := set(names) - known:
            known.update(new)
            self._add(Names(namespace, new), name, None)

    def _add(self, holder: Holder, name: str, owner: Any) -> None:
        if not isinstance(holder, Names):
            if id(holder.target) in self._targets:
                return
            self._targets.add(id(holder.target))
        self.seen.append(seen := Seen(holder, holder.entries(), name, owner))
        for key, value in seen.before.items():
            if type(key) is not str and type(holder) is not Items:
                self.note_key(key)
                self._lead_to([key], None, name)
            if type(value) not in _LEAVES and (id(holder.target), key) not in self._promoted:
                slot = seen.slot(key)
                self._pending.append((value, slot, slot.name))

    def note_key(self, key: Any) -> None:
        """Note that the identity of an object picks an entry."""
        if type(key) is tuple:
            list(map(self.note_key, key))
        else:
            self.keys.add(
                key if type(key) is int else id(key() if isinstance(key, weakref.ref) else key)
            )

    def _lead_to(self, things: Iterable[Any], slot: Slot | None, name: str) -> None:
        self._pending += [(thing, slot, name) for thing in things if type(thing) not in _LEAVES]

    def _open(self, thing: Any, slot: Slot | None, name: str) -> None:
        kind = type(thing)
        self.reached[id(thing)] = thing
        if issubclass(kind, Tensor):
            self._tensors += [thing] * (kind is Tensor)
            self._add(Holder(vars(thing)), name, thing)
        elif self._bridge is not None and self._bridge.is_tensor(thing):
            self.has_adopted = self.has_adopted or self._bridge.is_adopted(thing)
            self._lead_to([self._bridge.behind(thing)], None, name)
            self._add(Holder(vars(thing)), name, thing)
        elif objects.hides_state(thing):
            self.hiding.append(name)
        elif issubclass(kind, np.ndarray):
            if thing.dtype.hasobject:
                self._lead_to(thing.flat, None, name)
            self.arrays.append((thing, thing.copy(), name))
        elif issubclass(kind, type):
            for base in thing.__mro__:
                if traits(base).is_users:
                    self._add(Class(base), base.__name__, base)
        elif issubclass(kind, types.ModuleType):
            if package_of(thing.__name__) not in LIBRARIES:
                self._modules.append(thing)
                self._add_names(vars(thing), self._attributes, thing.__name__)
        elif kind is types.FunctionType:
            self._open_function(thing)
        elif kind is contextvars.ContextVar or issubclass(kind, weakref.ref):
            self._getters.append(thing if callable(thing) else functools.partial(thing.get, None))
            self._lead_to([self._getters[-1]()], None, name)
        elif kind is types.MappingProxyType:
            self._getters.append(functools.partial(_is_as_before, thing, dict(thing)))
            self._lead_to(thing.values(), None, name)
        else:
            self._open_instance(thing, slot, name)

    def _open_function(self, function: types.FunctionType) -> None:
        cells = zip(function.__code__.co_freevars, function.__closure__ or (), strict=True)
        if package_of(function.__globals__.get("__name__")) in LIBRARIES:
            for variable, cell in cells:  # which may hold the user's function
                self._lead_to([Fields(cell, ()).get("cell_contents")], None, variable)
            return
        for variable, cell in cells:
            if id(cell) not in self.reached and id(cell) not in self._known:
                self.reached[id(cell)] = cell
                self._add(Fields(cell, ["cell_contents"]), variable, cell)
        self._names.setdefault(id(function.__globals__), set())
        fields = Fields(function, ["__code__", "__defaults__", "__kwdefaults__"])
        for holder in (fields, Holder(vars(function))):
            self._add(holder, function.__name__, function)

    def _open_instance(self, thing: Any, slot: Slot | None, name: str) -> None:
        kind = type(thing)
        for base, links in _LINKS.items():
            if issubclass(kind, base):
                for link in links:
                    is_receiver = link == "__self__"
                    self._lead_to([getattr(thing, link)], None, "self" if is_receiver else name)
        if issubclass(kind, (tuple, frozenset)):
            self._lead_to(thing, slot, f"{name}[...]")
        if traits(kind).is_closed:
            return
        if self._bridge is not None:
            self._bridge.prepare(thing)
        self._lead_to([kind], None, name)
        for holder in objects.holders_of(thing):
            self._add(holder, name, thing)
        if traits(kind).is_users and objects.attributes_of(thing) is not None:
            self._getters += [functools.partial(read, thing) for read in (type, vars)]

    def changes(self) -> Iterator[tuple[Seen, list[tuple[Any, Any]]]]:
        """Yield each holder that differs from its snapshot, with the calls of `put` that did that."""
        for seen in self.seen:
            if changes := seen.changes():
                yield seen, changes

    def changed_arrays(self) -> list[tuple[Any, Any, str]]:
        """Return the NumPy arrays that differ from their copies."""
        return [entry for entry in self.arrays if exact_key(entry[0]) != exact_key(entry[1])]

    def undo(self) -> None:
        """Put everything back as the walk found it."""
        for seen in reversed(self.seen):
            for key, value in seen.changes(backwards=True):
                seen.holder.put(key, value)
        for array, copy, _ in self.changed_arrays():
            array[...] = copy

    def seal(self) -> None:
        """Prepare `holds`, once the trace has been undone. Its loops all run in C."""
        self._empty: list[Any] = []
        self._sized: list[Any] = []
        self._names_in: list[Iterable[Any]] = []
        self._views: list[Iterable[Any]] = []
        for holder, before, _, owner in self.seen:
            # A promoted slot's value is an argument, and must not be kept alive either.
            is_fixed = [(id(holder.target), key) not in self._promoted for key in before]
            before.update(dict.fromkeys(compress(before, map(operator.not_, is_fixed)), ABSENT))
            if isinstance(holder, Names):
                self._getters += map(holder.getter, compress(holder.names, is_fixed))
            elif (
                not before
                and type(holder) is not Class
                and type(holder.target) in objects.CONTAINERS
            ):
                self._empty.append(holder.target)
            else:
                self._compare(holder, owner, is_fixed)
        self._expected = self._look()
        self._fields = [*chain.from_iterable(map(_tensor_fields, self._tensors))]
        self._rebindings = viewing.Rebindings.count
        #: Whether the getters are all that there is to compare, apart from empty containers.
        self._is_flat = not (self._sized or self._tensors or self.arrays)

    def _compare(self, holder: Holder, owner: Any, is_fixed: list[bool]) -> None:
        keys, values = holder.views()
        self._sized.append(keys if type(holder) is objects.Members else values)
        is_foreign = self._bridge is not None and self._bridge.is_tensor(owner)
        if is_foreign and len(is_fixed) == (self._bridge.behind(owner) is not None):  # type: ignore[union-attr]
            return  # it has only the bridge's own attribute
        # A library's object does not swap one attribute for another with the very same value.
        if holder.target is owner or traits(type(owner)).is_users:
            (self._names_in if set(map(type, keys)) <= {str} else self._views).append(keys)
        if any(is_fixed):
            self._views.append(values if all(is_fixed) else _Chosen(values, is_fixed))

    def _look(self) -> tuple[list[Any], list[Any]]:
        """Return what may be compared by `==`, and what must be identical."""
        found = [*map(operator.call, self._getters), *chain.from_iterable(self._views)]
        return [*map(len, self._sized), *chain.from_iterable(self._names_in)], found

    def holds(self, call: Any = None) -> bool:
        """Return whether the state is as the walk found it, apart from the promoted slots."""
        try:
            now = map(operator.call, self._getters)
            if self._is_flat and all(map(operator.is_, now, self._expected[1])):
                return not any(self._empty)
            (plain, found), (expected_plain, expected) = self._look(), self._expected
        except (AttributeError, ValueError):  # a slot or a cell has been emptied
            return False
        if plain != expected_plain or any(self._empty) or (self.arrays and self.changed_arrays()):
            return False
        if self._rebindings != (count := viewing.Rebindings.count):
            fields = chain.from_iterable(map(_tensor_fields, self._tensors))
            if not all(map(operator.is_, fields, self._fields)):
                return False
            self._rebindings = count
        if not all(map(operator.is_, found, expected)):
            if not all(map(is_alike, found, expected)):
                return False
            self._expected = plain, found
        return True

    def rebound_tensors(self) -> set[int]:
        """Return the ids of the tensors that view something else than they did."""
        fields = zip(self._tensors, zip(*[iter(self._fields)] * 3, strict=True), strict=True)
        return {id(x) for x, old in fields if x._storage is not old[0]}

    def changed_slots(self) -> Iterator[tuple[Slot, Any, Any]]:
        """Yield the slots that differ from the sealed snapshot, with their old and new values."""
        for seen in self.seen:
            now = seen.holder.entries()
            for key in {**seen.before, **now}:
                old, new = seen.before.get(key, ABSENT), now.get(key, ABSENT)
                if not is_alike(old, new) and (id(seen.holder.target), key) not in self._promoted:
                    yield seen.slot(key), old, new

    def reason(self, call: Any) -> str:
        """Say why `holds` is false."""
        names = [slot.name for slot, _, _ in self.changed_slots()]
        names += [name for _, _, name in self.changed_arrays()]
        return (
            f"`{names[0]}` changed"
            if names
            else "a tensor or an object that it reaches was altered"
        )


class _Chosen(NamedTuple):
    """A live view of some of a holder's values."""

    values: Iterable[Any]
    chosen: list[bool]

    def __iter__(self) -> Iterator[Any]:
        return compress(self.values, self.chosen)


def is_alike(old: Any, new: Any) -> bool:
    """Return whether no code could tell two values apart, other than by `is`."""
    kind = type(old)
    if old is new or kind is not type(new):
        return old is new
    if kind is tuple:
        return len(old) == len(new) and all(map(is_alike, old, new))
    if kind is types.MethodType:
        return bool(old == new)
    return issubclass(kind, SCALARS) and bool(exact_key(old) == exact_key(new))


def _is_as_before(mapping: Any, before: dict[Any, Any]) -> bool:
    return len(mapping) == len(before) and all(map(operator.is_, mapping.values(), before.values()))
