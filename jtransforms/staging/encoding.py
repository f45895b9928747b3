"""Describes a pytree of tensors as storages, run-time values and a hashable form, and back."""

from __future__ import annotations

import itertools
import struct
import weakref
from collections import OrderedDict, defaultdict
from collections.abc import Hashable, Sequence
from dataclasses import dataclass, field
from types import ModuleType
from typing import Any, Literal, NamedTuple

import jax
import numpy as np

from jtransforms.base import dtypes
from jtransforms.base.types import Shape, Value
from jtransforms.core.state import state
from jtransforms.tensors import access, convert, trees, viewing
from jtransforms.tensors.layout import Layout
from jtransforms.tensors.storage import Gate, Storage
from jtransforms.tensors.tensor import Tensor, handle
from jtransforms.tensors.views import chain
from jtransforms.tensors.views.kinds import offset_value
from jtransforms.xla.tracing import trace_state

#: One of the records below, or the position of a storage for a tensor that shows all of it.
Form = Any


class Atom(NamedTuple):
    """An integer, a string, a Boolean or `None`. The type tells 1 from True."""

    kind: type
    value: Any


class Reference(NamedTuple):
    """A tensor or container that was met before, or a run-time value as an array or as a tensor."""

    kind: Literal["same tensor", "same container", "array", "tensor"]
    position: int


class Container(NamedTuple):
    """A pytree node. See `trees.children_of`."""

    kind: type
    context: Any
    children: tuple[Form, ...]


class Subclass(NamedTuple):
    """An instance of a subclass of `Tensor`, as its `_parts` describe it."""

    kind: Any
    rest: Hashable
    parts: Form


class ViewOf(NamedTuple):
    """Any dense tensor."""

    storage: int
    #: The position of the gate's storage, and whether it is `reverse_only`.
    gate: tuple[int, bool] | None
    chain: tuple[Any, ...]
    #: Where the chain's offsets begin among the run-time values.
    first_value: int
    shape: Shape
    strides: Shape
    dtype: dtypes.DType
    #: `None` if it is the run-time value after those.
    offset: int | None
    #: The depth and the stride of each `vmap` that maps it.
    mapped: tuple[tuple[int, int], ...]
    #: The layout's `conj`, `neg`, `strided` and `spread`.
    flags: tuple[Any, ...]
    has_base: bool


@dataclass(frozen=True, slots=True)
class _Static:
    """An argument that the trace depends on, compared by `key`."""

    key: Hashable
    value: Any = field(compare=False)


def _static_key(value: Any) -> Any:
    """Return a key that tells 1 from 1.0 and True, and 0.0 from -0.0, and equates NaNs."""
    if isinstance(value, float):
        return type(value), struct.pack("d", value)
    if isinstance(value, Tensor):
        return Tensor, id(value), weakref.ref(value)  # a later tensor may get the same id
    if isinstance(value, slice):
        value = value.start, value.stop, value.step
    if isinstance(value, (list, tuple, dict)):
        items = value.items() if isinstance(value, dict) else value
        return type(value), tuple(map(_static_key, items))
    if isinstance(value, Hashable):
        return type(value), value, _attributes_key(value)
    if isinstance(value, set):
        return set, frozenset(value)
    if isinstance(value, np.ndarray):
        return value.shape, value.dtype, value.tobytes()
    if hasattr(value, "__dict__"):
        return type(value), _static_key(vars(value))
    raise TypeError(
        f"jit: an argument of type {type(value).__name__} is no tensor, array or pytree, "
        "and cannot be hashed as a static one. Close over it instead."
    )


def _is_plain(value: Any) -> bool:
    if type(value) in (list, tuple, dict):
        return all(map(_is_plain, value.values() if type(value) is dict else value))
    return value is None or isinstance(value, (int, float, complex, str, Tensor))


def _attributes_key(value: Any) -> Any:
    """Return a key for the numbers, strings and tensors in an object that is hashed by identity."""
    kind: Any = type(value)
    is_ours = kind.__module__.partition(".")[0] == "jtransforms"
    if is_ours or kind.__hash__ is not object.__hash__ or isinstance(value, (type, ModuleType)):
        return None
    attributes = getattr(value, "__dict__", {}).items()
    return tuple([(name, _static_key(x)) for name, x in attributes if _is_plain(x)])


def _is_mutable(kind: type) -> bool:
    """Return whether a function's changes to such a container reach the caller."""
    return kind is list or kind is dict or kind is OrderedDict or kind is defaultdict


class Encoder:
    """Collects what a pytree refers to. Aliased tensors share a storage's position."""

    def __init__(self, *, is_input: bool) -> None:
        self.is_input = is_input
        self.storages: dict[Storage, int] = {}
        self.values: list[Value] = []
        self.tensors: list[Tensor] = []
        #: The lists and dicts, which a function may change.
        self.containers: list[Any] = []
        self._seen: dict[int, int] = {}
        self._containers_seen: dict[int, int] = {}
        self._region = state.region

    def know(self, tensors: Sequence[Tensor]) -> None:
        """Treat tensors as encoded already."""
        self._seen.update(zip(map(id, tensors), itertools.count(len(self.tensors))))
        self.tensors += tensors

    def position(self, storage: Storage) -> int:
        """Return a storage's position, giving it the next one if it is new."""
        return self.storages.setdefault(storage, len(self.storages))

    def tree(self, node: Any, keeps_arrays: bool = False) -> Form:
        """Encode a pytree. JAX arrays in a JAX library's own containers stay arrays."""
        kind = type(node)
        if kind is Tensor:
            count = len(self.tensors)
            if (earlier := self._seen.setdefault(id(node), count)) != count:
                return Reference("same tensor", earlier)
            self.tensors.append(node)
            storage = node._storage
            if storage.moved or storage.region is not self._region or type(storage) is not Storage:
                storage = access.locate(node)
            if node._layout is storage.layout and not node._chain and node._gate is None:
                return self.storages.setdefault(storage, len(self.storages))
            return self.view(node)
        if kind is int or kind is str or kind is bool or node is None:
            return Atom(kind, node)
        if isinstance(node, Tensor):
            parts, rest = node._parts()
            return Subclass(kind, rest, self.tree(parts))
        if (opened := trees.children_of(node)) is not None:
            if kind is not tuple:
                if _is_mutable(kind):
                    count = len(self.containers)
                    earlier = self._containers_seen.setdefault(id(node), count)
                    if earlier != count and self.is_input:
                        return Reference("same container", earlier)
                    self.containers.append(node)
                keeps_arrays = keeps_arrays or not (kind is list or kind is dict)
            forms = self._whole_tensors(opened[1]) if self.is_input and len(opened[1]) > 2 else None
            forms = forms or tuple([self.tree(x, keeps_arrays) for x in opened[1]])
            return Container(kind, opened[0], forms)
        stays = keeps_arrays or not self.is_input
        if isinstance(node, jax.Array) and (stays or not dtypes.is_supported(node.dtype)):
            self.values.append(node)
            return Reference("array", len(self.values) - 1)
        if not self.is_input:
            return _Static(None, node)
        if isinstance(node, np.ndarray) and keeps_arrays:
            return self.tree(convert.from_host(node), keeps_arrays)
        if (tensor := convert.as_argument(node)) is not NotImplemented:
            return self.tree(tensor)
        return _Static(_static_key(node), node)

    def _whole_tensors(self, children: Sequence[Any]) -> tuple[int, ...] | None:
        """Encode the common case in bulk: tensors that each show a whole storage not seen before."""
        storages = {
            storage: None
            for child in children
            if type(child) is Tensor
            and child._layout is (storage := child._storage).layout
            and not (child._chain or child._gate or storage.moved)
            and storage.region is self._region
        }
        if len(storages) < len(children) or not self.storages.keys().isdisjoint(storages):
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
        return ViewOf(position, gating, structure, first, *geometry, mapped, flags, has_base)


class Decoder:
    """Rebuilds what an `Encoder` described, on other storages and values."""

    def __init__(
        self, storages: list[Storage], values: Sequence[Value], known: Sequence[Tensor] = ()
    ) -> None:
        self.storages = storages
        self.values = values
        self.tensors = list(known)
        self.containers: list[Any] = []

    def tree(self, form: Form) -> Any:
        """Decode a pytree."""
        if type(form) is int:
            storage = self.storages[form]
            self.tensors.append(handle(storage, storage.layout))
            return self.tensors[-1]
        if type(form) is Container:
            place, is_mutable = len(self.containers), _is_mutable(form.kind)
            if is_mutable:
                self.containers.append(None)
            node = trees.assemble(form.kind, form.context, list(map(self.tree, form.children)))
            if is_mutable:
                self.containers[place] = node
            return node
        match form:
            case ViewOf():
                self.tensors.append(self.view(form))
                return self.tensors[-1]
            case Subclass(kind, rest, parts):
                return kind._from_parts(self.tree(parts), rest)
            case Reference("same tensor", position):
                return self.tensors[position]
            case Reference("same container", position):
                return self.containers[position]
            case Reference("array", position):
                return self.values[position]
            case Reference("tensor", position):
                return convert.to_tensor(self.values[position])
        return form.value

    def view(self, form: ViewOf) -> Tensor:
        """Decode what `Encoder.view` gave."""
        storage, given = self.storages[form.storage], iter(self.values[form.first_value :])
        steps = chain.rebuild(form.chain, given)
        offset = next(given) if form.offset is None else form.offset
        offset, shifts = (offset, ()) if type(offset) is int else (0, ((offset, 1),))
        levels: Any = tuple((state.levels[depth], stride) for depth, stride in form.mapped)
        gate = None
        if form.gate is not None and viewing.is_differentiating():
            gate = Gate(self.storages[form.gate[0]], form.gate[1])
        layout = Layout(form.shape, form.strides, form.dtype, offset, shifts, levels, *form.flags)
        base = self._base(storage) if form.has_base else None
        return handle(storage, layout, steps, gate, base, trace_state())

    def _base(self, storage: Storage) -> Tensor:
        for tensor in self.tensors:
            if tensor._storage is storage:
                return tensor if tensor._base is None else tensor._base
        return handle(storage, storage.layout)
