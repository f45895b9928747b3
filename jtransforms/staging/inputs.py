"""A program's inputs: those that a call passes, and those that its trace finds captured."""

from __future__ import annotations

from collections.abc import Callable, Hashable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax.extend.core import set_current_trace

from jtransforms.base import dtypes
from jtransforms.base.types import Value
from jtransforms.core.state import state
from jtransforms.core.tape import Edge, Node
from jtransforms.staging.assumptions import (
    Assumption,
    Call,
    Captured,
    Fact,
    Passes,
    StartsAt,
    Unaliased,
    Unchanged,
)
from jtransforms.staging.packing import Form, Packer, unpack
from jtransforms.staging.regions import Region
from jtransforms.tensors import access
from jtransforms.tensors.storage import Storage
from jtransforms.xla.meshes import explicit_sharding, has_many_devices
from jtransforms.xla.tracing import x64

#: An array of this size is checked faster inside the program, and another thread might donate it.
_MOST_CHECKED_ON_HOST = 4096


class Inputs:
    """The explicit inputs of one call."""

    __slots__ = ("forms", "packer", "storages", "values")

    def __init__(self, storages: Sequence[Storage], values: Sequence[Value]) -> None:
        self.storages = list(storages)
        self.values = values
        self.packer = Packer()
        self.forms = self.packer.pack_all([*[storage.value for storage in storages], *values])

    def key(self) -> Hashable:
        """Return all that a trace depends on, apart from the function and what it captures."""
        levels = state.levels
        return (
            self.forms,
            tuple([storage.layout for storage in self.storages]),
            tuple(map(_type_of, self.values)),
            tuple([level.signature() for level in levels]) if levels else (),
            state.grad_enabled,
            state.grad_floor > 0,
            jax.enable_x64.value,
            dtypes.get_default_dtype(),
            jax.default_matmul_precision.value,
            jax.sharding.get_abstract_mesh(),
            tuple(map(explicit_sharding, self.packer.leaves)) if has_many_devices() else (),
        )


def _type_of(value: Value) -> Any:
    if not hasattr(value, "shape"):
        return type(value)
    return value.shape, value.dtype, getattr(value, "weak_type", False)


class Tracing(Region):
    """Gives each captured storage placeholders, which end up among the jaxpr's constants."""

    def __init__(self, name: str, inputs: Inputs, checks: bool) -> None:
        super().__init__(name, checks)
        self.inputs = inputs
        self.packer = inputs.packer.copy()
        self.leaves: list[Value] = []
        self.edges: dict[int, list[Edge]] = {}
        self.captures: dict[Storage, Captured] = {}
        self.outer_trace: Any = None
        self._checked: dict[Hashable, Passes] = {}
        self._facts: list[Fact] = []

    def assumptions(self) -> list[Assumption]:
        """Return what the finished trace took for granted, in the order in which to check it."""
        inners = enumerate(self.stand_ins.values())
        return [
            *(Unchanged(key, look, look()) for key, look in self.watched.items()),
            *self.captures.values(),
            *[Unaliased()] * bool(self.captures),
            *self._checked.values(),
            *self._facts,
            *(StartsAt(at, self.starts[inner]) for at, inner in inners if inner in self.starts),
        ]

    def assume_fact(self, summary: Callable[..., Hashable], sources: Any, fact: Hashable) -> None:
        """Note what `facts.observe` found."""
        self._facts.append(Fact(summary, sources, fact))

    def vouches_for(self, array: Value, is_bad: Callable[[Any], Any]) -> bool:
        (place,), _ = self.trace_back([array])
        is_small = type(array.size) is int and array.size < _MOST_CHECKED_ON_HOST
        if type(place) is not int or not is_small or has_many_devices():
            return False
        assumption = Passes(place, is_bad)
        if not assumption.holds(Call([], self.packer)):
            return False
        self._checked[place, is_bad] = assumption
        return True

    def trace_back(self, values: Sequence[Value]) -> tuple[Sequence[Any], Sequence[Value]]:
        places = {id(leaf): place for place, leaf in enumerate(self.leaves)}
        sources = [places.get(id(value), value) for value in values]
        return sources, [self.packer.leaves[s] if type(s) is int else s for s in sources]

    def stand_in(self, storage: Storage) -> Storage:
        outer = self.outside(storage)
        if outer not in self.captures and outer in self.stand_ins:
            position = self.inputs.storages.index(outer)
            self.captures[outer] = Captured(storage, storage.layout_version, position=position)
        elif outer not in self.captures:
            form = self.packer.pack(access.contents(outer))
            self.captures[outer] = Captured(storage, storage.layout_version, form)
            self.admit(outer, self.rebuild(form))
        return super().stand_in(storage)

    def admit(self, outer: Storage, value: Value) -> Storage:
        inner = super().admit(outer, value)
        inner.external = True
        return inner

    def rebuild(self, form: Form) -> Value:
        """Return the traced twin of a value that the packer has taken in."""
        with set_current_trace(self.outer_trace), x64():
            for leaf in self.packer.leaves[len(self.leaves) :]:
                self.leaves.append(jax.lax.optimization_barrier(jnp.zeros_like(leaf)))
        for depth, edges in self.packer.edges.items():
            twins = self.edges.setdefault(depth, [])
            twins += [(Node(), 0) for _ in edges[len(twins) :]]
        return unpack(form, self.leaves, self.edges)
