"""A program's inputs: those that a call passes, and those that its trace finds captured."""

from __future__ import annotations

from collections.abc import Callable, Collection, Hashable, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.extend.core import set_current_trace

from jtransforms.base import dtypes
from jtransforms.base.types import Value
from jtransforms.core import frames, provenance, values
from jtransforms.core.errors import Uncompilable
from jtransforms.core.primitive import Primitive, innermost
from jtransforms.core.state import settings, state
from jtransforms.core.tape import Edge, Leaf, Node
from jtransforms.staging.assumptions import (
    Assumption,
    Call,
    Captured,
    Fact,
    Passes,
    Placed,
    StartsAt,
    Unaliased,
    Unchanged,
)
from jtransforms.staging.packing import Form, Packer, unpack
from jtransforms.staging.regions import Region
from jtransforms.tensors import access
from jtransforms.tensors.storage import Storage
from jtransforms.xla.meshes import explicit_sharding, has_many_devices
from jtransforms.xla.placement import has_many_places, sole_device
from jtransforms.xla.tracing import trace_state, x64

#: An array of this size is checked faster inside the program, and another thread might donate it.
_MOST_CHECKED_ON_HOST = 4096

#: A larger array that Python reads is unlikely to come again.
_MOST_ASSUMED = 2**16


def _equals(x: jax.Array, y: jax.Array) -> jax.Array:
    same = x == y
    if jnp.issubdtype(x.dtype, jnp.floating):
        same &= jnp.signbit(x) == jnp.signbit(y)
    return (same | ((x != x) & (y != y))).all()


_equals_p = Primitive("equals", _equals, differentiable=False)


class Answer(NamedTuple):
    """The contents that one line of the user's code was given."""

    contents: bytes
    place: str
    is_inexact: bool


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
            settings(),
            jax.sharding.get_abstract_mesh(),
            tuple(map(explicit_sharding, self.packer.leaves)) if has_many_devices() else (),
        )


def _type_of(value: Value) -> Any:
    if not hasattr(innermost(value), "shape"):
        return type(value)
    return value.shape, value.dtype, getattr(value, "weak_type", False)


class Tracing(Region):
    """Gives each captured storage placeholders, which end up among the jaxpr's constants."""

    def __init__(self, name: str, inputs: Inputs, checks: bool) -> None:
        super().__init__(name, checks)
        self.inputs = inputs
        self.keeps_leaves = self.parent is None or self.parent.keeps_leaves
        self.packer = inputs.packer.copy()
        self.leaves: list[Value] = []
        self.edges: dict[int, list[Edge]] = {}
        self.captures: dict[Storage, Captured] = {}
        self.outer_trace: Any = None
        self._checked: dict[Hashable, Passes] = {}
        self._facts: list[Fact] = []
        #: Those about Python state, which are checked first.
        self.python: list[Assumption] = []
        #: `None` unless the program may check contents. Else the lines that it must not do so for.
        self.hopeless: Collection[str] | None = None
        #: Each answer that Python was given about contents, and whether a run bears it out.
        self.answers: list[Answer] = []
        self.guards: list[Value] = []
        #: Whether a run that sets the fault must leave no trace, as one that fails a guard does.
        self.is_all_or_none = False

    def assumptions(self) -> list[Assumption]:
        """Return what the finished trace took for granted, in the order in which to check it."""
        inners = enumerate(self.stand_ins.values())
        return [
            *self.python,
            *(Unchanged(key, look, look()) for key, look in self.watched.items()),
            *self.captures.values(),
            *[Unaliased()] * bool(self.captures),
            *[Placed([sole_device(x.home) for x in self.stand_ins])] * has_many_places(),
            *self._checked.values(),
            *self._facts,
            *(StartsAt(at, self.starts[inner]) for at, inner in inners if inner in self.starts),
        ]

    def outside_nodes(self) -> Collection[Node]:
        return {node for edges in self.edges.values() for node, _ in edges}

    def can_assume(self) -> bool:
        return self.hopeless is not None and not self.is_guest and trace_state() == self.trace

    def assume_contents(self, array: Value, need: str, way_out: str) -> Value:
        if not self.can_assume():
            return None
        place = frames.user_line()
        if place in (self.hopeless or ()) or array.size > _MOST_ASSUMED:
            raise Uncompilable(f"{need}, which differ from call to call", way_out)
        if not provenance.can_evaluate(array):
            raise Uncompilable(f"{need}, which JAX code has computed", way_out)
        contents = provenance.evaluate(array)
        host = np.asarray(jax.block_until_ready(contents))
        self.answers.append(Answer(host.tobytes(), place, dtypes.is_inexact(host.dtype)))
        self.guards.append(_equals_p(array, contents))
        return contents

    def verdict(self) -> Value:
        """Return the position of the first guard that fails, or -1. The fault comes after them all."""
        with x64():
            sound = [] if self.fault is None else [self.fault[0] == 0]
            if not self.guards and not (sound and self.is_all_or_none):
                return None
            passed = values.concatenate([x[None] for x in (*self.guards, *sound)], 0)
            return jnp.where(passed.all(), -1, passed.argmin())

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
                placeholder = jax.lax.optimization_barrier(jnp.zeros_like(leaf))
                self.leaves.append(provenance.standing_for(placeholder, leaf))
        for depth, edges in self.packer.edges.items():
            twins = self.edges.setdefault(depth, [])
            for node, _ in edges[len(twins) :]:
                twins.append((Leaf(node.level) if type(node) is Leaf else Node(), 0))
        return unpack(form, self.leaves, self.edges)
