"""A Python function as a program: its results, their aliasing, and its effects on Python's objects."""

from __future__ import annotations

import collections
import functools
import operator
from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from jtransforms.base import atomic
from jtransforms.base.types import Value
from jtransforms.core.errors import Uncompilable
from jtransforms.core.state import settings, state
from jtransforms.staging import objects
from jtransforms.staging.assumptions import Apart, Call, Scripted
from jtransforms.staging.decoding import Decoder
from jtransforms.staging.encoding import Arguments, Habits, Results
from jtransforms.staging.forms import Form
from jtransforms.staging.heap import Heap, Seen
from jtransforms.staging.inputs import Inputs
from jtransforms.staging.objects import Holder, Slot
from jtransforms.staging.program import Program
from jtransforms.staging.watching import Watcher
from jtransforms.tensors import access, leaves, symbols, viewing
from jtransforms.tensors.devices import Home
from jtransforms.tensors.layout import Layout, overlaps_itself, preserved_strides
from jtransforms.tensors.storage import Storage
from jtransforms.tensors.symbols import Script
from jtransforms.tensors.tensor import Tensor, wrap
from jtransforms.xla.tracing import is_tracing


class Learnt(BaseException):
    """The trace has changed the plan, and the arguments must be taken apart again."""


@dataclass
class Plan:
    """How to trace a function whose program is to serve later calls too."""

    habits: Habits
    #: The promoted slots, whose values follow the arguments.
    slots: dict[Any, Slot] = field(default_factory=dict)
    #: The positions of the host values that become symbols.
    symbolic: Collection[int] = ()
    #: The lines that asked for contents which the next call did not repeat.
    hopeless: set[str] = field(default_factory=set)
    #: Whether symbols have failed even for what is large.
    walks_all: bool = False


class _Write(NamedTuple):
    """A change to a Python object."""

    #: A holder, or the form of an argument with the position of one of its holders or a method's name.
    target: Any
    arguments: tuple[Form, ...]


@dataclass(slots=True)
class _Effects:
    """How to rebuild a call's result, and its changes, from a program's values."""

    result: Form
    writes: list[_Write]
    #: The new view of each argument whose metadata changed, by position.
    rebound: list[tuple[int, Form]]
    #: For each outside storage that grew, its position and that of its successor.
    grown: list[tuple[int, int]]
    #: The storages made inside, whose values come first among the program's results.
    layouts: list[Layout]
    #: The position of each of those that belongs on a certain device, with its home.
    homes: list[tuple[int, Home]]
    heap: Heap
    #: Whether the call changes only tensors' contents, and the values of new storages are all it needs.
    only_results: bool = False


def _identity(tensor: Tensor) -> tuple[Any, ...]:
    return tensor._storage, tensor._layout, tensor._gate


def _compact_lone_views(tensors: list[Tensor]) -> None:
    """Give a view that is all that leaves of a new storage its own, so that XLA can drop the rest."""
    users = collections.Counter(map(access.locate, tensors))
    for tensor in tensors:
        storage, layout = access.locate(tensor), tensor._layout
        is_view = (tensor._chain or tensor._gate is not None) and leaves.own_leaf(tensor) is None
        is_lone = users[storage] == 1 and not storage.external and storage is tensor._storage
        if is_view and is_lone and not overlaps_itself(layout.shape, layout.strides):
            viewing.rebind("jit", tensor, wrap(access.read(tensor), preserved_strides(layout)))


class _Trace:
    """One run of a function on twins of its arguments, after which all is as it was."""

    def __init__(
        self, func: Callable[..., Any], form: Form, given: Arguments, plan: Plan | None
    ) -> None:
        self.func, self.form, self.given, self.plan = func, form, given, plan
        self.slots = list(plan.slots.values()) if plan else []
        self.heap = Heap(set(plan.slots) if plan else (), self._is_lazy)
        self.script = Script(given.hosts, self._follow_pinned) if plan else None
        self.watcher = Watcher(self.heap, self._check_reach, is_strict=plan is not None)

    def _is_lazy(self, thing: Any) -> bool:
        if objects.hides_state(thing):
            return True
        if self.plan is None:
            return objects.is_large(thing) and type(thing) is not dict
        return not self.plan.walks_all and (
            objects.is_large(thing) or id(thing) in self.plan.habits.lazy
        )

    def _follow_pinned(self, value: Any) -> None:
        if objects.hides_state(value):
            raise objects.refusal(value)
        self.heap.follow(value, f"a {type(value).__name__}")
        self._check_reach()

    def _check_reach(self) -> None:
        """Start again if the walk has found something that changes how the arguments are taken apart."""
        heap, plan = self.heap, self.plan
        if plan is None:
            return
        if heap.wanted:
            for slot, thing in heap.wanted:
                plan.slots[slot.identity] = slot
                if not objects.hides_state(thing):
                    plan.habits.lazy[id(thing)] = thing
            raise Learnt
        if heap.has_adopted and not plan.habits.is_foreign:
            plan.habits.is_foreign = True
            raise Learnt
        self._know(heap.keys)
        for name in heap.hiding:
            raise Uncompilable(
                f"it reaches an iterator, a random generator or a file through `{name}`",
                "Use that outside, and pass in what it gives.",
            )
        for position in self.given.lazy:
            if self.script is not None and id(self.given.hosts[position]) in heap.reached:
                self.script.pin(position)

    def _know(self, ids: Collection[int]) -> None:
        """Start again without twins for the arguments whose ids, or whose twins' ids, are among these."""
        reals = (*self.given.tensors, *self.given.objects) if ids else ()
        pairs = zip(reals, self.twins, strict=False)
        if found := {id(real): real for real, twin in pairs if id(real) in ids or id(twin) in ids}:
            assert self.plan is not None
            self.plan.habits.known.update(found)
            raise Learnt

    def __call__(self, storages: list[Storage], values: list[Value]) -> Sequence[Value]:
        region, script, hosts = state.region, self.script, self.given.hosts
        region.heap, outer = self.heap, state.script
        if script is not None and self.plan is not None:
            region.hopeless = self.plan.hopeless
            hosts = [
                script.symbol(i) if i in self.plan.symbolic else x for i, x in enumerate(hosts)
            ]
        decoder = Decoder(storages, values, hosts)
        args, kwargs, *twins = decoder.tree(self.form)
        self.twins = [*decoder.tensors, *decoder.objects]
        originals = [slot.holder.get(slot.key) for slot in self.slots]

        def run() -> Sequence[Value]:
            state.script = script or outer
            for slot, twin in zip(self.slots, twins, strict=True):
                slot.holder.put(slot.key, twin)
            return self._run(decoder, args, kwargs)

        def restore() -> None:
            state.script = outer
            self.heap.undo()
            self.watcher.restore_numpy()
            for slot, original in zip(self.slots, originals, strict=True):
                slot.holder.put(slot.key, original)
            if script is not None and script.thread is not None:
                script.close()

        outputs = atomic.restoring(run, restore)
        if script is not None:
            self.heap.seal()
            region.python[:0] = [
                self.heap,
                *[Scripted(script)] * bool(script.steps or script.count),
            ]
        return outputs

    def _run(self, decoder: Decoder, args: Any, kwargs: Any) -> Sequence[Value]:
        heap, script, region, modes = self.heap, self.script, state.region, settings()
        heap.follow(self.func, getattr(self.func, "__name__", "self"))
        for root in self.given.roots:
            heap.follow(root, type(root).__name__)
        for twin in decoder.objects:
            heap.follow(type(twin), "")
            heap.follow(objects.settings_of(twin), "")
        for position, host in enumerate(decoder.hosts):
            if script is not None and not symbols.is_symbol(host):
                script.pin(position, "")
        self._check_reach()
        before = [(tensor, _identity(tensor)) for tensor in decoder.tensors]
        twins = [
            (Seen(holder, holder.entries(), "", twin), part)
            for twin in self.twins
            for part, holder in enumerate(objects.holders_of(twin))
        ]
        call = functools.partial(self.watcher.run, lambda: self.func(*args, **dict(kwargs)))
        result = call() if (bridge := objects.bridge()) is None else bridge.tracing(call)
        if region.refusal is not None:
            raise region.refusal
        self._check_reach()
        if script is not None:
            self._check_repeatable(modes)
        changed = [
            i for i, (t, old) in enumerate(before) if not all(map(operator.is_, _identity(t), old))
        ]
        writes: list[tuple[Any, Any]] = [
            (seen.holder, x) for seen, changes in heap.changes() for x in changes
        ]
        heap.written = {(id(holder.target), change[0]) for holder, change in writes}
        writes += [
            ((seen.owner, part), change) for seen, part in twins for change in seen.changes()
        ]
        for slot, calls in script.writes.items() if script else ():
            writes += [((script.symbol(slot), name), x) for name, x in calls]  # type: ignore[union-attr]
        if script is not None:
            self._check_twins(writes)
        leaving = self._encode(decoder, result, writes, [])[0].tensors[len(before) :]
        _compact_lone_views([*leaving, *(before[i][0] for i in changed)])
        encoder, self.effects = self._encode(decoder, result, writes, changed)
        region.is_all_or_none = bool(writes) and script is not None
        made = list(encoder.storages)[len(encoder.storages) - len(self.effects.layouts) :]
        return [*map(access.contents, made), *encoder.values]

    def _check_repeatable(self, modes: tuple[Any, ...]) -> None:
        assert self.plan is not None
        for _, _, name in self.heap.changed_arrays():
            raise Uncompilable(f"it writes to the NumPy array `{name}`", "Make that a tensor.", "")
        if settings() != modes:
            raise Uncompilable(
                "it leaves a mode, such as the grad mode, changed", "Use a `with`.", ""
            )
        if self.watcher.compares_types and any(
            not objects.hides_state(self.given.hosts[position]) for position in self.plan.symbolic
        ):
            raise TypeError("`type` would tell a symbol from its value")

    def _check_twins(self, writes: list[tuple[Any, Any]]) -> None:
        """A twin does for an object that is also reached another way, unless its identity matters."""
        heap, by_identity = self.heap, self.watcher.compares_identities
        matter = {id(seen.owner) for seen, _ in heap.changes()}
        if by_identity or any(
            type(target) is tuple and type(target[1]) is int for target, _ in writes
        ):
            matter |= {id(x.owner) for x in heap.seen if by_identity or type(x.owner) is not Tensor}
        for target, change in writes:
            if type(target) is Holder and type(change[0]) is int:
                heap.note_key(change[0])
        self._know(matter := matter | heap.keys)
        # A small integer key is no object's id.
        if matter := {key for key in matter if key > 2**20} - {
            id(None),
            *map(id, self.given.hosts),
        }:
            state.region.python.append(Apart(frozenset(matter)))

    def _encode(
        self, decoder: Decoder, result: Any, writes: list[tuple[Any, Any]], changed: list[int]
    ) -> tuple[Results, _Effects]:
        # Encoding may capture a storage, which must then come before the new ones.
        count = -1
        while count != len(outside := list(state.region.stand_ins.values())):
            count, encoder = len(outside), Results(self.heap, self.script)
            encoder.know(decoder.tensors, decoder.objects)
            list(map(encoder.position, outside))
            form, encoded = encoder.tree(result), []
            for target, arguments in writes:
                owner = (encoder.tree(target[0]), target[1]) if type(target) is tuple else target
                encoded.append(_Write(owner, tuple(map(encoder.tree, arguments))))
            rebound = [(i, encoder.view(decoder.tensors[i])) for i in changed]
        grown = [(i, encoder.position(_successor(s))) for i, s in enumerate(outside) if s.moved]
        made = list(encoder.storages)[count:]
        homes = [(i, x.traced_home) for i, x in enumerate(made) if x.traced_home is not None]
        layouts = [storage.layout for storage in made]
        effects = _Effects(form, encoded, rebound, grown, layouts, homes, self.heap)
        effects.only_results = not (
            (self.script and self.script.feeds)
            or rebound
            or encoded
            or grown
            or encoder.values
            or encoder.refers_to_call
            or state.region.python
        )
        return encoder, effects


def trace(
    name: str,
    func: Callable[..., Any],
    form: Form,
    given: Arguments,
    inputs: Inputs,
    checks: bool = True,
    plan: Plan | None = None,
) -> Program:
    """Trace a function on the `(args, kwargs, *promoted)` of a form. Without a plan, it is for one call."""
    function = _Trace(func, form, given, plan)
    program = Program(name, function, inputs, checks, assumes=plan is not None)
    program.notes = function.effects
    return program


def _successor(storage: Storage) -> Storage:
    while storage.moved is not None:
        storage = storage.moved[0]
    return storage


def call(program: Program, bound: Call, **options: Any) -> Any:
    """Run a program from `trace`, with its effects on the arguments and the heap. See `Program.run`."""
    for lineage in bound.arguments.lineages:
        lineage.bypass()
    for position, _ in program.notes.rebound:
        viewing.check_rebindable(program.name, bound.arguments.tensors[position])
    return program.run(bound, functools.partial(_finish, program, bound, []), **options)


def _finish(program: Program, bound: Call, done: list[Any], results: list[Value]) -> Any:
    """After an interrupt this runs again, and `done` keeps it from appending anything twice."""
    effects: _Effects = program.notes
    given = bound.arguments
    if not done:
        is_eager = not (state.levels or state.region) and not is_tracing()
        exclusive = program.exclusive if is_eager else ()
        made = [
            Storage(value, layout, form in exclusive, is_eager)
            for value, layout, form in zip(results, effects.layouts, program.results, strict=False)
        ]
        for position, home in effects.homes:
            made[position].settle_at(home)
        storages, values = bound.storages + made, results[len(made) :]
        decoder = Decoder(storages, values, bound.hosts, given.tensors, given.objects)
        result = decoder.tree(effects.result)
        if not (effects.writes or effects.grown or effects.rebound):
            return result
        puts, calls = [], []
        for target, arguments in effects.writes:
            owner, part = (
                (decoder.tree(target[0]), target[1]) if type(target) is tuple else (None, None)
            )
            if type(part) is str:
                calls.append(functools.partial(getattr(owner, part), *map(decoder.tree, arguments)))
            else:
                holder = target if part is None else objects.holders_of(owner)[part]
                puts.append((holder, *map(decoder.tree, arguments)))
        done.append((decoder, result, puts, iter(calls)))
    decoder, result, puts, pending = done[0]
    for holder, key, value in puts:
        holder.put(key, value)
    list(map(operator.call, pending))
    for position, successor in effects.grown:
        viewing.forward_storage(decoder.storages[position], decoder.storages[successor])
    for position, form in effects.rebound:
        tensor, source = given.tensors[position], decoder.view(form)
        viewing.rebind(program.name, tensor, source)._gate = source._gate
        if (leaf := leaves.own_leaf(source)) is not None:
            leaves.give_leaf(tensor, leaf)
    return result
