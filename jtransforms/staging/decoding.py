"""Rebuilds what an encoder described, on other storages and values."""

from __future__ import annotations

import weakref
from collections.abc import Sequence
from typing import Any

from jtransforms.base.types import Value
from jtransforms.core import checks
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
from jtransforms.staging.objects import Holder
from jtransforms.tensors import convert, trees, viewing
from jtransforms.tensors.layout import Layout
from jtransforms.tensors.storage import Gate, Storage
from jtransforms.tensors.tensor import Tensor, handle
from jtransforms.tensors.views import chain
from jtransforms.xla.tracing import trace_state


class Decoder:
    """Decodes forms in the order in which they were encoded. `tensors` and `things` came before."""

    def __init__(
        self,
        storages: list[Storage],
        values: Sequence[Value],
        hosts: Sequence[Any] = (),
        tensors: Sequence[Tensor] = (),
        things: Sequence[Any] = (),
    ) -> None:
        self.storages, self.values, self.hosts = storages, values, hosts
        self.tensors, self.objects = list(tensors), list(things)

    def tree(self, form: Form) -> Any:
        """Decode anything."""
        kind = type(form)
        if kind is int:
            storage = self.storages[form]
            self.tensors.append(handle(storage, storage.layout))
            return self.tensors[-1]
        if kind is Static:
            return form.value
        if kind is Container:
            return self._container(form)
        match form:
            case Host(_, position):
                return self.hosts[position]
            case ViewOf():
                self.tensors.append(self.view(form))
                return self.tensors[-1]
            case Converted(function, source):
                place = self._reserve(None)
                self.objects[place] = function(self.tree(source))
                return self.objects[place]
            case Attributed(tensor, attributes):
                return self._filled(Holder(vars(thing := self.tree(tensor))), attributes) or thing
            case Instance(kind, settings, parts):
                self._reserve(thing := objects.blank(kind, settings.value))
                list(map(self._filled, objects.holders_of(thing), parts))
                return thing
            case Subclass(kind, rest, parts):
                return kind._from_parts(self.tree(parts), rest)
            case Reference("same tensor", position):
                return self.tensors[position]
            case Reference("same object", position):
                return self.objects[position]
            case Reference("tensor", position):
                return convert.to_tensor(self.values[position])
            case Reference("number", position):
                return checks.to_host(self.values[position], ".item()", "Return a tensor.").item()
        return self.values[form.position]

    def _reserve(self, thing: Any) -> int:
        self.objects.append(thing)
        return len(self.objects) - 1

    def _filled(self, holder: Holder, entries: Entries) -> Any:
        for key, value in entries:
            holder.put(self.tree(key), self.tree(value))

    def _container(self, form: Container) -> Any:
        kind, context, children = form
        if issubclass(kind, tuple):
            return trees.assemble(kind, context, list(map(self.tree, children)))
        if kind is list or kind is dict:  # made first, since it may contain itself
            node: Any = kind()
            self._reserve(node)
            made = map(self.tree, children)
            node.extend(made) if kind is list else node.update(zip(context, made, strict=True))
            return node
        place = self._reserve(None)
        self.objects[place] = trees.assemble(kind, context, list(map(self.tree, children)))
        return self.objects[place]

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
        tensor = handle(storage, layout, steps, gate, base, trace_state())
        if form.leaf is not None and gate is not None and self.values[form.leaf[0]] is not None:
            leaf = self.values[form.leaf[0]].history[0]
            tensor._gate = gate._replace(leaf=leaf)
            if form.leaf[1] and leaf.owner() is None:
                leaf.owner = weakref.ref(tensor)
        return tensor

    def _base(self, storage: Storage) -> Tensor:
        for tensor in self.tensors:
            if tensor._storage is storage:
                return tensor if tensor._base is None else tensor._base
        return handle(storage, storage.layout)
