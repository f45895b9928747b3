"""One XLA loop under any levels."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, TypeAlias

import jax
import jax.numpy as jnp

from jtransforms.base.types import Spec, Value
from jtransforms.core import values
from jtransforms.core.autodiff import Tape, live_levels
from jtransforms.core.checks import Undecided
from jtransforms.core.primitive import Primitive, shed
from jtransforms.core.provenance import run_noted
from jtransforms.core.state import Level
from jtransforms.core.tape import Edge, Node
from jtransforms.staging import bodies, replays, reversal
from jtransforms.staging.bodies import FAULT, GO, Context, Retrace, Saved, Values, present
from jtransforms.staging.templates import Template, export
from jtransforms.xla.compile import compiled_call
from jtransforms.xla.tracing import claim_trace

#: `body(carry, x)` gives the next carry and a `y`.
Body: TypeAlias = Callable[[Values, Values], tuple[Values, Values]]

#: The key under which a loop without a length gives how many steps it took.
_STEPS = "steps"

_part_p = Primitive("part", lambda x, *, count: x / count, linear=True)


@dataclass(frozen=True)
class Schedule:
    """How often, and in which direction, a loop runs."""

    length: int | None
    reverse: bool = False
    #: Whether to compute what all steps share once, or a tape would keep `weight.t()` for each.
    hoists: bool = False


def loop(
    name: str, schedule: Schedule, body: Body, carry: Values, xs: Values
) -> tuple[Values, Values]:
    """Run a body, which may write to outside tensors, over the leading dimension of `xs`."""
    context = Context(name, schedule.hoists and any(level.has_tape for level in live_levels()))
    context.note_invariant([*carry.values(), *xs.values()])
    peeler, levels = _Peeler(context, schedule), live_levels()

    def step(carried: Values, x: Values) -> tuple[Values, Values]:
        (after, y), effects = context.run(lambda: body(carried, x), carried)
        after, y = ({key: shed(value) for key, value in items.items()} for items in (after, y))
        return after | effects, y

    final, ys = context.solve(lambda effects: peeler.peel(levels, step, carry | effects, xs))
    context.commit(final)
    return final, ys


class _Peeler:
    """Turns a loop under some levels into one under the levels below the highest."""

    def __init__(self, context: Context, schedule: Schedule) -> None:
        self.context = context
        self.schedule = schedule
        #: The carried keys that start as zeros.
        self.zeros: dict[Hashable, Spec] = {}
        #: Reverse mode cannot stack what the steps save if their number is open, so it runs them again.
        self.replays = schedule.length is None and any(x.has_tape for x in live_levels())
        #: The step under the levels that have been put back so far, and its values.
        self.replay: Any = None
        self.held: list[Value] = []

    def peel(
        self, levels: Sequence[Level], body: Body, carry: Values, xs: Values
    ) -> tuple[Values, Values]:
        if not levels:
            return self._arrays(body, carry, xs)
        rule = self._recorded if levels[-1].has_tape else self._in_parts
        return rule(levels[-1], levels[:-1], body, carry, xs)

    def _grow(self, known: set[Hashable], found: Any) -> None:
        if not known.issuperset(found):
            known.update(found)
            self.context.is_stale = True

    def _arrays(self, body: Body, carry: Values, xs: Values) -> tuple[Values, Values]:
        carry = {key: values.zeros_like(spec) for key, spec in self.zeros.items()} | carry
        y_keys: list[Hashable] = []

        def step(carried: list[Value], x: list[Value]) -> tuple[list[Value], list[Value]]:
            claim_trace()
            before = dict(zip(carry, carried, strict=True))
            after, y = body(before, dict(zip(xs, x, strict=True)))
            for key, value in after.items():
                spec = Spec(value.shape, value.dtype)
                if self.zeros.get(key, spec if key in carry else None) != spec:
                    self.zeros[key], self.context.is_stale = spec, True
            if self.context.is_stale:
                raise Retrace
            y_keys[:] = y
            return [after[k] if k in after else jnp.zeros_like(v) for k, v in before.items()], [
                *y.values()
            ]

        def goes_on(carried: list[Value]) -> Value:
            named = dict(zip(carry, carried, strict=True))
            return named[GO].any() & (named[FAULT][0] == 0 if FAULT in named else True)

        def repeat(start: list[Value], scanned: list[Value]) -> Any:
            if self.schedule.length is None:
                return jax.lax.while_loop(goes_on, lambda c: step(c, [])[0], start), []
            return jax.lax.scan(step, start, scanned, self.schedule.length, self.schedule.reverse)

        def counted(start: list[Value]) -> Any:
            kernel, operands, structure = compiled_call(lambda carried: step(carried, []), start)
            held = list(operands[: len(operands) - len(start)])
            specs = {key: Spec(value.shape, value.dtype) for key, value in carry.items()}
            self.replay, self.held = replays.OnArrays(kernel, structure, specs, y_keys), held

            def again(carried: Any) -> Any:
                claim_trace()
                return carried[0] + 1, structure.unflatten(kernel(*held, *carried[1]))[0]

            count, final = run_noted(
                lambda given: jax.lax.while_loop(lambda c: goes_on(c[1]), again, (0, given)), start
            )
            return dict(zip(carry, final, strict=True)) | {_STEPS: count}, {}

        if self.replays:
            result: tuple[Values, Values] = counted(list(carry.values()))
            return result
        final, ys = run_noted(repeat, list(carry.values()), list(xs.values()))
        return dict(zip(carry, final, strict=True)), dict(zip(y_keys, ys, strict=True))

    def _in_parts(
        self, level: Level, below: Sequence[Level], body: Body, carry: Values, xs: Values
    ) -> tuple[Values, Values]:
        apart, together = partial(bodies.take_apart, level), partial(bodies.put_together, level)
        carried = self.context.wrapped[level]
        carried |= bodies.wrapped_keys(level, carry)
        scanned, stacked = bodies.wrapped_keys(level, xs), set[Hashable]()

        def lowered(before: Values, x: Values) -> tuple[Values, Values]:
            after, y = body(together(before, carried), together(x, scanned))
            self._grow(carried, bodies.wrapped_keys(level, after))
            stacked.update(bodies.wrapped_keys(level, y))
            return apart(after, carried), apart(y, stacked)

        final, ys = self.peel(below, lowered, apart(carry, carried), apart(xs, scanned, 1))
        if self.replays:
            self.replay = replays.InParts(self.replay, level.depth, carried, stacked)
            self.held.insert(0, level.lifted(_zero(), 0))
        return together(final, carried), together(ys, stacked, 1)

    def _recorded(
        self, level: Level, below: Sequence[Level], body: Body, carry: Values, xs: Values
    ) -> tuple[Values, Values]:
        carry, carry_edges = bodies.split_histories(level, carry)
        xs, x_edges = bodies.split_histories(level, xs)
        tracked = self.context.wrapped[level]
        tracked.update(carry_edges)
        traced: list[tuple[_Backward, list[Value], list[Edge]]] = []
        entering: dict[Hashable, Spec] = {}
        specs: list[Spec | None] = []

        def lowered(before: Values, x: Values) -> tuple[Values, Values]:
            start = Node()
            carried = {key: (Node(), 0) for key in before if key in tracked}
            sliced = {key: (Node(), 0) for key in x_edges}
            after, y = body(
                bodies.join_histories(level, before, carried),
                bodies.join_histories(level, x, sliced),
            )
            (after, after_edges), (y, y_edges) = (
                bodies.split_histories(level, d) for d in (after, y)
            )
            self._grow(tracked, after_edges)
            if after_edges and self.replays and type(level) is Tape and self.context.is_eager:
                raise Undecided("a Python loop leaves a graph that create_graph can use")
            template, saved, inputs = export(
                [*after_edges.values(), *y_edges.values()], start, level
            )
            roles: dict[Edge, Any] = {edge: ("carry", key) for key, edge in carried.items()}
            roles |= {edge: ("x", key) for key, edge in sliced.items()}
            varying = [self.replays or not self.context.is_invariant(x) for x in saved]
            sources = [roles.get(edge, ("outside", i)) for i, edge in enumerate(inputs)]
            keys = list(carried), list(after_edges), list(y_edges)
            traced[:] = [
                (_Backward(self.schedule, template, varying, sources, *keys), saved, inputs)
            ]
            entering.update({key: Spec(value.shape, value.dtype) for key, value in before.items()})
            if self.replays and y_edges:  # a later level saves values that this one tracks
                outputs = [*map(after.get, after_edges), *map(y.get, y_edges)]
                found = template.pull(
                    saved, [*map(values.zeros_like, outputs), *[None] * len(saved)]
                )
                specs[:] = [x if x is None else Spec(x.shape, x.dtype) for x in found]
            return after, y | {Saved(level.depth, i): v for i, v in enumerate(saved) if varying[i]}

        final, ys = self.peel(below, lowered, carry, xs)
        ((backward, saved, inputs),) = traced
        saved = [ys.pop(Saved(level.depth, i), value) for i, value in enumerate(saved)]
        edges = [carry_edges.get(key) for key in backward.carried]
        for (role, key), edge in zip(backward.sources, inputs, strict=True):
            if role != "carry":
                edges.append(x_edges[key] if role == "x" else edge)
        if self.replays:
            first = {
                k: carry[k] if k in carry else values.zeros_like(x) for k, x in entering.items()
            }
            reverse = _Reversal(backward, self.replay, level.depth, list(first))
            kept = final[_STEPS], *first.values(), *self.held
            node = Node(reverse, kept, edges, len(backward.carried))
            self._record_replay(level, backward, specs, inputs)
            tracks = {key: (node, index) for index, key in enumerate(backward.carried)}
            return bodies.join_histories(level, final, tracks), ys
        count, own = len(backward.carried) + len(backward.stacked), backward.template.sources
        node = Node(backward, tuple(saved), edges, count + len(backward.residuals()))
        outputs, extra = ((node, index) for index in range(count)), itertools.count(count)
        node.sources = own and [None if at is None else next(extra) for at in own]
        return (
            bodies.join_histories(level, final, {key: next(outputs) for key in backward.carried}),
            bodies.join_histories(level, ys, {key: next(outputs) for key in backward.stacked}),
        )

    def _record_replay(
        self, level: Level, backward: _Backward, specs: list[Spec | None], inputs: list[Edge]
    ) -> None:
        """Let the replay, which a later level's backward pass runs, go on this level's tape."""
        sources = backward.sources if specs else []
        self.replay = replays.Recorded(
            self.replay,
            level.depth,
            backward.template,
            sources,
            backward.produced,
            backward.stacked,
        )
        self.held[:0] = [
            level.join([_zero()], (Node(), 0))
            if spec is None or role == "carry"
            else level.join([values.zeros_like(spec)], edge)
            for (role, _), spec, edge in zip(sources, specs, inputs, strict=False)
        ]


def _zero() -> Value:
    return values.full((), False, "float32")


def _repeat(body: Callable[[Values], Values], carry: Values) -> Values:
    return loop("while_loop", Schedule(None), lambda before, _: (body(before), {}), carry, {})[0]


@dataclass
class _Reversal:
    """The backward step of a loop without a length. It saves the count, the first carry and a replay."""

    backward: _Backward
    replay: replays.Replay
    depth: int
    keys: list[Hashable]

    def __call__(self, saved: tuple[Value, ...], cotangents: Sequence[Value]) -> list[Value]:
        backward, (count, *rest) = self.backward, saved
        first, held = dict(zip(self.keys, rest, strict=False)), rest[len(self.keys) :]

        def visit(carry: Values, totals: Values) -> Values:
            y = self.replay(carry, held)[1]
            kept = [y[Saved(self.depth, i)] for i in range(len(backward.varying))]
            return backward.step(kept, totals, [None] * (len(backward.stacked) + len(kept)))[0]

        totals = present(
            {("carry", k): g for k, g in zip(backward.carried, cotangents, strict=True)}
        )
        step = lambda carry: self.replay(carry, held)[0]
        return backward.arranged(reversal.backwards(_repeat, count, first, step, visit, totals))


@dataclass
class _Backward:
    """The backward step of a scan: a scan the other way, over what each step saved."""

    schedule: Schedule
    template: Template
    #: For each saved value, whether it has an entry for every step.
    varying: list[bool]
    #: For each input of the template: whether it is carried, scanned or from outside, and its key.
    sources: list[tuple[str, Hashable]]
    #: The tracked keys of the carry, of one step's new carry, and of the `ys`.
    carried: list[Hashable]
    produced: list[Hashable]
    stacked: list[Hashable]

    def residuals(self) -> list[int]:
        """Return the positions of the saved values that are outputs of the template too."""
        return [i for i, at in enumerate(self.template.sources or ()) if at is not None]

    def step(self, saved: list[Value], before: Values, seeds: list[Value]) -> tuple[Values, Values]:
        """Go back one step, given the cotangents so far and those of its other outputs."""
        seeds = [before.get(("carry", key)) for key in self.produced] + seeds
        after, y = {}, {}
        for source, cotangent in zip(self.sources, self.template.pull(saved, seeds), strict=True):
            if source[0] == "x":
                y[source] = cotangent
            else:
                total = before.get(source) if source[0] == "outside" else None
                after[source] = values.accumulate(total, cotangent)
        return present(after), present(y)

    def arranged(self, totals: Values) -> list[Value]:
        """Return the cotangents in the order of the loop's inputs."""
        names = [("carry", key) for key in self.carried]
        return list(map(totals.get, names + [x for x in self.sources if x[0] != "carry"]))

    def __call__(self, saved: tuple[Value, ...], cotangents: Sequence[Value]) -> list[Value]:
        names = [("carry", key) for key in self.carried] + [("y", key) for key in self.stacked]
        residuals = [("saved", i) for i in self.residuals()]
        given = present(dict(zip(names + residuals, cotangents, strict=True)))
        # All steps share an invariant value, so each gets an equal part of its cotangent.
        shared = {
            name: _part_p(given.pop(name), count=self.schedule.length)
            for name in residuals
            if name in given and not self.varying[name[1]]
        }
        carry = {name: given.pop(name) for name in names[: len(self.carried)] if name in given}
        xs = given | {i: value for i, value in enumerate(saved) if self.varying[i]}

        def step(before: Values, x: Values) -> tuple[Values, Values]:
            seeds = [x.get(("y", key)) for key in self.stacked]
            seeds += [x.get(name, shared.get(name)) for name in residuals]
            return self.step([x.get(i, value) for i, value in enumerate(saved)], before, seeds)

        backwards = replace(self.schedule, reverse=not self.schedule.reverse, hoists=True)
        final, ys = loop("scan", backwards, step, carry, xs)
        return self.arranged(final | ys)
