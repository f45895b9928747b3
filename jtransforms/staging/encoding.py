"""Describes any Python data as storages, run-time values, host values and a hashable form."""

from __future__ import annotations

import collections
import dataclasses
import enum
import itertools
import types
from collections.abc import Collection, Mapping, Sequence
from typing import Any

import jax
import numpy as np

from jtransforms.base import dtypes
from jtransforms.base.types import Value
from jtransforms.core.autodiff import TensorWrapper
from jtransforms.core.errors import Uncompilable
from jtransforms.core.state import state
from jtransforms.staging import objects
from jtransforms.staging.forms import (
    Attributed,
    Container,
    Converted,
    Entries,
    Form,
    Host,
    Instance,
    Reference,
    Static,
    Subclass,
    ViewOf,
)
from jtransforms.staging.heap import Heap
from jtransforms.staging.objects import Holder, traits
from jtransforms.tensors import access, convert, symbols, trees, viewing
from jtransforms.tensors.lineage import Lineage
from jtransforms.tensors.storage import Storage
from jtransforms.tensors.tensor import Tensor
from jtransforms.tensors.views import chain
from jtransforms.tensors.views.kinds import offset_value
from jtransforms.xla.fingerprints import Same

_TEXT = frozenset({str})
_SINGLETONS = {x: Static((type(x), x), x) for x in (None, True, False)}
#: A list of this many tensors may still be a model's parameters, rather than a data set.
_MOST_TENSORS = 4096


class Role(enum.Enum):
    """What becomes of the arrays of other libraries."""

    ARGUMENT = "They become tensors."
    FIELD = "In a JAX library's own containers, NumPy's and JAX's are JAX arrays."
    STATE = "They keep their types."


@dataclasses.dataclass
class Habits:
    """How to take one function's arguments apart, as its earlier calls have shown."""

    #: The objects that it also reaches in another way, by id. They get no twins.
    known: dict[int, Any] = dataclasses.field(default_factory=dict)
    #: The containers and arrays that are large or that keep changing, by id. They become symbols.
    lazy: dict[int, Any] = dataclasses.field(default_factory=dict)
    #: The classes of which each call brings a new instance.
    opened: set[type] = dataclasses.field(default_factory=set)
    #: Whether it works on adopted tensors, so that it is PyTorch code and gets PyTorch's tensors.
    is_foreign: bool = False


class Encoder:
    """Collects what some data refers to. Aliased tensors share a storage's position."""

    def __init__(self, known: Mapping[int, Any], lazy: Collection[int] = ()) -> None:
        self.storages: dict[Storage, int] = {}
        self.values: list[Value] = []
        self.tensors: list[Tensor] = []
        #: The other things that have an identity and were taken apart.
        self.objects: list[Any] = []
        self._known, self._lazy = known, lazy
        self.lineages: list[Lineage] = []
        self._tensors_seen: dict[int, int] = {}
        self._seen: dict[int, Form] = {}
        self._region = state.region

    def know(self, tensors: Sequence[Tensor], things: Sequence[Any] = ()) -> None:
        """Treat tensors and objects as encoded already."""
        self._tensors_seen.update(zip(map(id, tensors), itertools.count(len(self.tensors))))
        self.tensors += tensors
        list(map(self._register, things))

    def position(self, storage: Storage) -> int:
        """Return a storage's position, giving it the next one if it is new."""
        return self.storages.setdefault(storage, len(self.storages))

    def tree(self, node: Any, role: Role = Role.STATE) -> Form:
        """Encode anything."""
        kind = type(node)
        if kind is Tensor and id(node) not in self._known:
            count = len(self.tensors)
            if (earlier := self._tensors_seen.setdefault(id(node), count)) != count:
                return Reference("same tensor", earlier)
            self.tensors.append(node)
            storage = node._storage
            if storage.moved or storage.region is not self._region or type(storage) is not Storage:
                storage = access.locate(node)
            if node._layout is storage.layout and not node._chain and node._gate is None:
                form: Form = self.storages.setdefault(storage, len(self.storages))
            else:
                form = self.view(node)
            return Attributed(form, self._entries(Holder(vars(node)))) if node.__dict__ else form
        if node is None or kind is bool:
            return _SINGLETONS[node]
        if id(node) in self._seen:
            return self._seen[id(node)]
        if id(node) in self._known:
            return self._itself(node)
        if issubclass(kind, Tensor):
            parts, rest = node._parts()
            return Subclass(kind, rest, self.tree(parts))
        is_plain = kind is tuple or kind is list or (kind is dict and set(map(type, node)) <= _TEXT)
        if not is_plain or role is Role.STATE or id(node) in self._lazy:
            form = self._special(node, role)
            if form is not None:
                return form
        if is_plain:
            context = tuple(node) if kind is dict else None
            return self._container(node, context, [*node.values()] if kind is dict else node, role)
        if issubclass(kind, tuple) or (
            kind not in objects.CONTAINERS and jax.tree_util.is_tree_node(kind)
        ):
            context, children = trees.children_of(node) or (None, node)
            if context is None and set(map(type, node)) <= {int}:  # a shape
                return Static((kind, node), node)
            return self._container(
                node, context, children, Role.FIELD if role is Role.ARGUMENT else role
            )
        if issubclass(kind, (jax.Array, jax.core.Tracer)) or (
            not symbols.is_symbol(node) and isinstance(node, jax.Array)
        ):
            if role is Role.ARGUMENT and dtypes.is_supported(node.dtype):
                return self.tree(convert.to_tensor(node))
            self.values.append(node)
            return Reference("array", len(self.values) - 1)
        if not symbols.is_symbol(node) and (form := self._foreign(node, role)) is not None:
            return form
        if traits(kind).base is None or not self._opens(node):
            return self._itself(node)
        self._register(node)
        inner = Role.STATE if kind not in objects.CONTAINERS or role is Role.STATE else Role.FIELD
        inner = role if kind is dict else inner
        parts = tuple([self._entries(holder, inner) for holder in objects.holders_of(node)])
        settings = objects.settings_of(node)
        return Instance(kind, Static(settings, settings), parts)

    def _register(self, node: Any) -> None:
        self._seen[id(node)] = Reference("same object", len(self.objects))
        self.objects.append(node)

    def _container(self, node: Any, context: Any, children: Sequence[Any], role: Role) -> Form:
        if not issubclass(type(node), tuple):
            self._register(node)
        forms = self._whole_tensors(children) if len(children) > 2 else None
        return Container(
            type(node), context, forms or tuple([self.tree(x, role) for x in children])
        )

    def _entries(self, holder: Holder, role: Role = Role.STATE) -> Entries:
        return tuple([(self.key(key), self.tree(x, role)) for key, x in holder.entries().items()])

    def key(self, key: Any) -> Form:
        """Encode the key of an entry. A number or a string is part of the form."""
        is_plain = type(key) in (str, int, float)
        return Static(symbols.exact_key(key), key) if is_plain else self.tree(key)

    def _foreign(self, node: Any, role: Role) -> Form:
        """Encode another library's tensor, and return `None` for anything else."""
        raise NotImplementedError

    def _special(self, node: Any, role: Role) -> Form:
        """Encode what only arguments or only results have, and return `None` for anything else."""
        raise NotImplementedError

    def _opens(self, node: Any) -> bool:
        raise NotImplementedError

    def _itself(self, node: Any) -> Form:
        raise NotImplementedError

    def _whole_tensors(self, children: Sequence[Any]) -> tuple[int, ...] | None:
        """Encode the common case in bulk: tensors that each show a whole storage not seen before."""
        storages = {
            storage: None
            for child in children
            if type(child) is Tensor
            and child._layout is (storage := child._storage).layout
            and not (child._chain or child._gate or storage.moved or child.__dict__)
            and storage.region is self._region
        }
        if len(storages) < len(children) or not self.storages.keys().isdisjoint(storages):
            return None
        if self._known and not self._known.keys().isdisjoint(map(id, children)):
            return None
        forms = tuple(range(len(self.storages), len(self.storages) + len(storages)))
        self.storages.update(zip(storages, forms, strict=True))
        self.know(children)
        return forms

    def view(self, tensor: Tensor) -> Form:
        """Encode any tensor. The offsets of its views become run-time values."""
        position = self.position(access.locate(tensor))
        layout, gate, first = tensor._layout, tensor._gate, len(self.values)
        self.values += chain.state_of(tensor._chain)
        # Views of one shape at different places share a program, so their offset is a value too.
        is_placed = len(self.values) > first
        if is_placed:
            self.values.append(offset_value(layout))
        gating = None
        if gate is not None and viewing.is_differentiating():
            gating = self.position(access.resolve(gate.history)), gate.reverse_only
        mapped = tuple([(level.depth, stride) for level, stride in layout.mapped])
        flags = layout.conj, layout.neg, layout.strided, layout.spread
        geometry = layout.shape, layout.strides, layout.dtype, None if is_placed else layout.offset
        structure = chain.structure_of(tensor._chain)
        has_base = tensor._base is not None
        leaf = None
        if gate is not None and gate.leaf is not None and gate.leaf.level.alive:
            leaf = len(self.values), gate.leaf.owner() is tensor
            self.values.append(TensorWrapper(None, gate.leaf.level, (gate.leaf, 0)))
        if tensor._lineage is not None:
            self.lineages.append(tensor._lineage)
        return ViewOf(position, gating, structure, first, *geometry, mapped, flags, has_base, leaf)


class Arguments(Encoder):
    """Encodes what a call is given."""

    def __init__(self, habits: Habits) -> None:
        super().__init__(habits.known, habits.lazy)
        self._habits = habits
        #: The numbers, strings, NumPy arrays and lazy containers.
        self.hosts: list[Any] = []
        #: The positions of the hosts that cost too much to compare, or that cannot be compared.
        self.lazy: list[int] = []
        #: The objects that the function gets as they are.
        self.roots: list[Any] = []

    def call(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Form:
        """Encode a call's arguments, as a pair."""
        forms = self._container(args, None, args, Role.ARGUMENT)
        return Container(
            tuple, None, (forms, self.tree(kwargs, Role.ARGUMENT) if kwargs else _NO_KEYWORDS)
        )

    def _special(self, node: Any, role: Role) -> Form:
        kind = type(node)
        if kind is int or kind is float or kind is str:
            self.hosts.append(node)
            return Host(kind, len(self.hosts) - 1)
        is_array = issubclass(kind, np.ndarray)
        if is_array and role is not Role.STATE:
            return self.tree(convert.from_host(node), role)
        is_lazy = self._is_lazy(node, role)
        if not (is_lazy or is_array or issubclass(kind, symbols.SCALARS)) or issubclass(
            kind, enum.Enum
        ):
            return None
        form = Host(kind, len(self.hosts))
        self.hosts.append(node)
        if is_lazy:
            self.lazy.append(form.position)
            self._seen[id(node)] = form
        return form

    def _is_lazy(self, node: Any, role: Role) -> bool:
        if id(node) in self._habits.lazy or objects.hides_state(node):
            return True
        if role is not Role.STATE or not objects.is_large(node):
            return False
        first = next(iter(node.values() if isinstance(node, dict) else node))
        return type(first) is not Tensor or len(node) > _MOST_TENSORS

    def _foreign(self, node: Any, role: Role) -> Form:
        bridge = objects.bridge()
        if bridge is None or not bridge.is_tensor(node):
            tensor = NotImplemented if role is Role.STATE else convert.as_argument(node)
            return None if tensor is NotImplemented else self.tree(tensor)
        if role is not Role.STATE and not (self._habits.is_foreign or bridge.is_adopted(node)):
            return self.tree(convert.as_argument(node))
        if bridge.has_attributes(node):
            return self._itself(node)
        self._register(node)
        tensor, join = bridge.split(node, is_input=True)
        return Converted(join, self.tree(tensor))

    def _opens(self, node: Any) -> bool:
        kind: Any = type(node)
        if dataclasses.is_dataclass(kind) and kind.__dataclass_params__.frozen:  # type: ignore[union-attr]
            return True
        is_data = dataclasses.is_dataclass(kind) or issubclass(kind, _DATA) or kind in trees.NODES
        return not callable(node) and (is_data or kind in self._habits.opened)

    def _itself(self, node: Any) -> Form:
        kind: Any = type(node)
        is_value = kind.__hash__ not in (None, object.__hash__) or kind is slice
        is_value = is_value and not issubclass(kind, (Tensor, tuple, symbols.Symbol))
        if not (
            is_value
            and (traits(kind).is_closed or kind is types.MethodType or not objects.holders_of(node))
        ):
            self.roots.append(node)
            return Static(Same(node), node)
        if kind is types.MethodType:
            self.roots += node.__self__, node.__func__
        return Static(symbols.exact_key(node), node)


_NO_KEYWORDS = Container(tuple, None, ())
_DATA = (*objects.CONTAINERS, collections.abc.Mapping, types.SimpleNamespace)


class Results(Encoder):
    """Encodes what a trace returned and assigned. What it found in place stands for itself."""

    def __init__(self, heap: Heap, script: symbols.Script | None) -> None:
        super().__init__(heap.reached)
        self._script = script
        #: Whether decoding needs the call's objects or its host values.
        self.refers_to_call = False

    def tree(self, node: Any, role: Role = Role.STATE) -> Form:
        form = super().tree(node, role)
        self.refers_to_call |= type(form) is Host or (
            type(form) is Reference and form.kind == "same object"
        )
        return form

    def _special(self, node: Any, role: Role) -> Form:
        if symbols.is_symbol(node) and node._script is self._script:
            if node._array is None:
                return Host(node._kind, node._slot)
            self.values.append(node._array)
            return Reference("number", len(self.values) - 1)
        if issubclass(type(node), np.ndarray):
            self._register(node)
            return Converted(np.ndarray.copy, Static(None, node))
        return None

    def _foreign(self, node: Any, role: Role) -> Form:
        if (bridge := objects.bridge()) is None or not bridge.is_tensor(node):
            return None
        self._register(node)
        tensor, join = bridge.split(node, is_input=False)
        return Converted(join, self.tree(tensor))

    def _opens(self, node: Any) -> bool:
        return True

    def _itself(self, node: Any) -> Form:
        if id(node) not in self._known and not traits(type(node)).is_closed:
            inside = Heap(known=self._known)
            inside.follow(node, "")
            mutable = (Tensor, symbols.Symbol, *objects.CONTAINERS, types.CellType)
            found = (x for key, x in inside.reached.items() if key not in self._known)
            if inside.hiding or any(issubclass(type(x), mutable) for x in found):
                raise Uncompilable(
                    f"it returns or keeps a new {type(node).__name__}, which cannot be made again",
                    "Return tensors, containers and plain objects.",
                    "",
                )
        return Static(None, node)
