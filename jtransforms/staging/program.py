"""A function of storages and values, traced once under the live levels into a pure JAX function.

The levels are not hidden behind one opaque operation: they act inside the trace. Batch dimensions
and tangents become arrays of the program. A reverse-mode level exports its saved values, and gets
one tape node whose backward is a program in turn.
"""

from __future__ import annotations

import collections
import functools
from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass, field
from typing import Any, TypeVar

import jax
from jax.extend.core import take_current_trace

from jtransforms.base import atomic
from jtransforms.base.types import Value
from jtransforms.core import conditions, provenance
from jtransforms.core.autodiff import ROOT, level_at
from jtransforms.core.donation import is_large
from jtransforms.core.primitive import is_concrete, unshared
from jtransforms.core.state import state
from jtransforms.core.tape import Backward, Edge, Leaf, Node
from jtransforms.staging import regions
from jtransforms.staging.assumptions import Call
from jtransforms.staging.executable import Executable, Retreat
from jtransforms.staging.inputs import Inputs, Tracing
from jtransforms.staging.packing import Form, Packer, can_stage, unpack
from jtransforms.staging.templates import Template, export
from jtransforms.tensors import access, writing
from jtransforms.tensors.storage import Storage
from jtransforms.xla.sealing import traced
from jtransforms.xla.tracing import EAGER, is_tracing, x64

#: `function(storages, values)` gives values. It may capture other storages, and write to any.
Function = Callable[[list[Storage], list[Value]], Sequence[Value]]


R = TypeVar("R")
#: The leaves that a call's results are made of, and their edges at each reverse-mode level.
_Ending = tuple[list[Value], dict[int, list[Edge]]]


class Missed(Exception):
    """A run failed the guard at this position, and has changed nothing."""


@dataclass
class Recorded:
    """What one reverse-mode level recorded in a program."""

    template: Template
    saved: list[Form]
    #: Each input as a position among the program's edges, as an edge that was closed over, or as `None`
    #: for a leaf that each call makes anew.
    inputs: list[int | Edge | None]
    programs: dict[Hashable, Program] = field(default_factory=dict)

    def backward(self, saved: tuple[Value, ...], cotangents: Sequence[Value]) -> Sequence[Value]:
        """Walk back through the tape, as a compiled program."""
        if not can_stage() or state.region is not None:
            return self.template.pull(saved, cotangents)
        count = len(saved)
        inputs = Inputs((), [*saved, *cotangents])
        program = self.programs.get(key := inputs.key())
        if program is None or program.escaped or (bound := program.bind(inputs)) is None:
            program = Program("jit", lambda _, v: self.template.pull(v[:count], v[count:]), inputs)
            bound = program.bind(inputs)
            if program.is_reusable:
                self.programs[key] = program
        assert bound is not None
        return program.run(bound, list)


class Program:
    """A traced function. Build it under the levels, and with the inputs, of a real call."""

    def __init__(
        self,
        name: str,
        function: Function,
        inputs: Inputs,
        checks: bool = True,
        assumes: bool = False,
    ) -> None:
        self.name = name
        #: Whatever the caller wants to keep beside the program.
        self.notes: Any = None
        region = Tracing(name, inputs, checks)

        is_wide = jax.enable_x64.value

        def flat(*leaves: Value) -> list[Value]:
            region.leaves += leaves
            start = Node()
            with jax.enable_x64(is_wide), region:
                list(map(provenance.standing_for, leaves, inputs.packer.leaves))
                given = [region.rebuild(form) for form in inputs.forms]
                storages = list(map(region.admit, inputs.storages, given))
                results = function(storages, given[len(storages) :])
            return self._export(region, results, start)

        def enclosing() -> None:
            with take_current_trace() as region.outer_trace:
                pass
            with x64():
                closed, _ = traced(flat, *inputs.packer.leaves)
            self.executable = Executable(closed, region, self._retreat)

        outer = state.recipes
        state.recipes = {} if assumes or outer is None else outer
        try:
            with jax.check_tracer_leaks(False):  # the region keeps tracers, to stand for inputs
                jax.make_jaxpr(enclosing)()
        finally:
            state.recipes = outer
        self.answers = region.answers
        self.assumptions = region.assumptions()
        self._captures = bool(region.captures)
        #: Tensors that the trace made and kept. The program holds their first contents, so it is
        #: stale once there are any: a new trace will capture them.
        self.escaped = region.escaped
        closed = [x for tape in self.tapes.values() for x in tape.inputs if type(x) is tuple]
        closes_over_edges = any(
            type(node) is not Leaf or node.level is not ROOT for node, _ in closed
        )
        #: False if the program holds something that ends with this call.
        self.is_reusable = not (
            closes_over_edges
            or self.executable.closed_over
            or any(capture.storage.trace != EAGER for capture in region.captures.values())
        )
        forms = [*self.results, *self.writes.values(), *[self.fault] * (self.fault is not None)]
        #: Whether it only computes, and each form is the position of an output.
        self.is_plain = (
            self.is_reusable
            and not (self.tapes or self._retreat or self.executable.has_callbacks)
            and forms == sorted(self.exclusive)
        )

    def _export(self, region: Tracing, results: Sequence[Value], start: Node) -> list[Value]:
        """Note how to rebuild the results, the writes and the tapes. Return the traced outputs."""
        out = Packer()
        self.results = [out.pack(value) for value in results]
        self.writes = {
            position: out.pack(inner.value)
            for position, inner in enumerate(region.stand_ins.values())
            if inner.version and inner.moved is None
        }
        held = len(out.leaves)
        self.tapes: dict[int, Recorded] = {}
        for depth in reversed(range(-1, len(state.levels))):  # saved values add edges further down
            if depth in out.edges:
                template, saved, edges = export(out.edges[depth], start, level_at(depth))
                own = {edge: position for position, edge in enumerate(region.edges.get(depth, ()))}
                sources = [own.get(x, x if x[0].serial < start.serial else None) for x in edges]
                self.tapes = {
                    depth: Recorded(template, list(map(out.pack, saved)), sources)
                } | self.tapes
        self._verdict = out.pack(region.verdict())
        self.fault = out.pack(region.fault if self._verdict is None else None)

        # A result that is an input, a constant or a repeat does not pass through XLA.
        places = {id(leaf): place for place, leaf in enumerate(region.leaves)}
        self._literals = [leaf for leaf in out.leaves if is_concrete(leaf)]
        outputs = list(
            {id(x): x for x in out.leaves if id(x) not in places and not is_concrete(x)}.values()
        )
        first_output, last_output = len(region.leaves), len(region.leaves) + len(outputs)
        places |= {
            id(leaf): place for place, leaf in enumerate(outputs + self._literals, first_output)
        }
        self._places = [places[id(leaf)] for leaf in out.leaves]
        uses = collections.Counter(self._places)
        self._forwards = any(place < first_output for place in uses)
        #: The forms of the values that nothing else refers to, when the program runs eagerly.
        self.exclusive = {
            form
            for form, place in enumerate(self._places)
            if uses[place] == 1 and first_output <= place < last_output
        }
        #: The results and the written values that would share a buffer with an input or each other.
        self._repeats = [
            form
            for form, place in enumerate(self._places[:held])
            if not first_output <= place < last_output
            or (uses[place] > 1 and self._places.index(place) < form)
        ]
        stand_ins = list(region.stand_ins.items())
        forms = [*region.inputs.forms[: len(region.inputs.storages)]]
        forms += [capture.form for capture in region.captures.values() if capture.position is None]
        #: The position of each storage that holds a plain array, and that array's among the inputs.
        self._plain = [(position, form) for position, form in enumerate(forms) if type(form) is int]
        #: The position of each storage whose array is donated, and that array's among the inputs.
        self._donated = {
            position: forms[position]
            for position, form in self.writes.items()
            if form in self.exclusive
            and type(forms[position]) is int
            and forms[position] not in uses
            and is_large(stand_ins[position][0].layout.nbytes)
        }
        self._retreat = None
        if self._verdict is not None:
            kept = tuple(
                (self._places[self.writes[at]] - first_output, place)
                for at, place in self._donated.items()
            )
            self._retreat = Retreat(self._places[self._verdict] - first_output, kept)
        return outputs

    def bind(self, inputs: Inputs, arguments: Any = None) -> Call | None:
        """Add the captured storages to a call's inputs, or return `None` if the trace does not fit."""
        call = Call(inputs.storages, inputs.packer, arguments)
        if self._captures:
            call = Call(inputs.storages.copy(), inputs.packer.copy(), arguments)
        return call if self.serves(call) else None

    def misfit(self, inputs: Inputs, arguments: Any) -> str:
        """Say why `bind` gives `None`."""
        call = Call(inputs.storages.copy(), inputs.packer.copy(), arguments)
        found = next((x.reason(call) for x in self.assumptions if not x.holds(call)), "")
        call.abandon()
        return found

    def serves(self, call: Call) -> bool:
        """Return whether all that the trace took for granted is true of a call."""
        for assumption in self.assumptions:
            if not assumption.holds(call):
                call.abandon()
                return False
        return self._retreat is None or not is_tracing()

    def _check_verdict(self, outputs: list[Value]) -> None:
        if self._retreat is not None and (missed := int(outputs[self._retreat.verdict])) >= 0:
            raise Missed(missed)

    def leaves_after(self, leaves: list[Value], outputs: Sequence[Value]) -> list[Value]:
        """Return the leaves that the forms of results, writes and saved values refer to."""
        pool = [*leaves, *outputs, *self._literals]
        leaves = [pool[place] for place in self._places]
        for form in self._repeats:
            leaves[form] = unshared(leaves[form])
        return leaves

    def record(
        self,
        leaves: list[Value],
        edges: dict[int, list[Edge]],
        below: int | None = None,
        node_for: Callable[[int], tuple[Backward, tuple[Value, ...]]] | None = None,
    ) -> dict[int, list[Edge]]:
        """Add a node to the tape of each level, or of each one under `below`. Return their edges."""
        recorded: dict[int, list[Edge]] = {}
        for depth, tape in self.tapes.items():
            if below is not None and depth >= below:
                break
            if node_for is None:
                backward: Backward = tape.backward
                saved = tuple(unpack(form, leaves, recorded) for form in tape.saved)
            else:
                backward, saved = node_for(depth)
            template, level = tape.template, level_at(depth)
            inputs = [
                edges[depth][x] if isinstance(x, int) else x or (Leaf(level), 0)
                for x in tape.inputs
            ]
            node = Node(
                backward,
                saved,
                inputs,
                len(template.outputs),
                None if node_for else template.sources,
            )
            # An input that comes out as it is keeps its edge, so a leaf stays a leaf.
            recorded[depth] = [
                inputs[place[0]] if place and place[0] < len(inputs) else (node, output)
                for output, place in enumerate(template.outputs)
            ]
        return recorded

    def run(
        self,
        bound: Call,
        finish: Callable[[list[Value]], R],
        *,
        compile: bool = True,
        node_for: Callable[[int], tuple[Backward, tuple[Value, ...]]] | None = None,
    ) -> R:
        """Run the program, write its changes back, raise its fault, and `finish` with its results.

        Once the changes are written, `finish` runs even after an interrupt, perhaps twice.
        """
        written = [bound.storages[position] for position in self.writes]
        if written:
            regions.check_writes(self.name, written)
        start = functools.partial(self._start, bound, written, compile, node_for)
        if not self.executable.has_callbacks:
            start = functools.partial(atomic.within, atomic.lock, start)

        def conclude(ending: _Ending) -> R:
            leaves, edges = ending
            if self.fault is not None:
                regions.report(leaves[self.fault])
            return finish([unpack(form, leaves, edges) for form in self.results])

        return atomic.completed(start, conclude)

    def execute(
        self, storages: list[Storage], given: list[Value], store: Callable[[list[Value]], R]
    ) -> R:
        """Run outside all transforms, donating the large written arrays, and `store` the outputs."""
        for position, place in self._donated.items():
            if not storages[position].owned:  # one copy now spares compiling a second program
                given[place] = unshared(given[place])
        compiled = self.executable.compiled(tuple(self._donated.values()))
        if self._retreat is None:
            return atomic.completed(lambda outputs: compiled.into(outputs, given), store)
        kept = self._retreat.kept

        def finish(outputs: list[Value]) -> R:
            try:
                self._check_verdict(outputs)
            except Missed:
                for position, (output, _) in zip(self._donated, kept, strict=True):
                    storages[position].value, storages[position].owned = outputs[output], True
                raise
            return store(outputs)

        return atomic.completed(lambda outputs: compiled.into(outputs, given), finish)

    def _start(
        self,
        bound: Call,
        written: list[Storage],
        compile: bool,
        node_for: Any,
        ending: list[_Ending],
    ) -> None:
        """Run the program and write its changes back. Add what its results are made of to `ending`."""
        storages, given = bound.storages, bound.packer.leaves
        is_alone = compile and not (state.levels or self.executable.has_callbacks or is_tracing())
        with atomic.lock:
            for position, place in self._plain:  # another thread may have written since `bind`
                given[place] = access.contents(storages[position])
            if not is_alone or self._forwards:
                list(map(regions.shared_contents, storages))
            old_values = [storage.value for storage in written]

        def store(outputs: list[Value]) -> None:
            leaves = self.leaves_after(given, outputs)
            edges = self.record(leaves, bound.packer.edges, node_for=node_for) if self.tapes else {}
            for storage, form in zip(written, self.writes.values(), strict=True):
                storage.replace(unpack(form, leaves, edges), owned=form in self.exclusive)
            ending[:] = [(leaves, edges)]

        if is_alone:
            return self.execute(storages, given, store)
        outputs = (self.executable.compiled() if compile else self.executable.inline)(*given)
        if self.executable.has_callbacks:  # their errors come late, and would spoil the storages
            jax.block_until_ready(list(filter(is_concrete, outputs)))
        self._check_verdict(outputs)
        leaves = self.leaves_after(given, outputs)
        edges = self.record(leaves, bound.packer.edges, node_for=node_for)
        new_values = [unpack(form, leaves, edges) for form in self.writes.values()]
        for position, storage in enumerate(written):
            if writing.is_faultable(storage) and storage.value is not None:
                new_values[position] = conditions.select(
                    writing.is_sound(), new_values[position], storage.value
                )

        def commit(_: None) -> None:
            regions.commit(self.name, written, old_values, new_values)
            ending[:] = [(leaves, edges)]

        atomic.completed(lambda started: started.append(None), commit)
