"""One XLA loop under any levels."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass, replace
from typing import Any, TypeAlias

import jax
import jax.numpy as jnp

from jtransforms.base.types import Spec, Value
from jtransforms.core import values
from jtransforms.core.autodiff import GradLevel, JvpLevel, Tape, live_levels
from jtransforms.core.batching import VmapLevel
from jtransforms.core.checks import Undecided
from jtransforms.core.primitive import Primitive, shed
from jtransforms.core.provenance import run_noted
from jtransforms.core.state import Level
from jtransforms.core.tape import Edge, Node
from jtransforms.staging import bodies
from jtransforms.staging.bodies import FAULT, Context, Retrace, Values, present
from jtransforms.staging.templates import Template, export
from jtransforms.xla.tracing import claim_trace

#: `body(carry, x)` gives the next carry and a `y`.
Body: TypeAlias = Callable[[Values, Values], tuple[Values, Values]]

#: The carried key that keeps a loop without a length going, while it holds for any example.
GO = "go"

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

    def peel(
        self, levels: Sequence[Level], body: Body, carry: Values, xs: Values
    ) -> tuple[Values, Values]:
        if not levels:
            return self._arrays(body, carry, xs)
        level, below = levels[-1], levels[:-1]
        if isinstance(level, VmapLevel):
            return self._batched(level, below, body, carry, xs)
        if isinstance(level, GradLevel):
            return self._recorded(level, below, body, carry, xs)
        assert isinstance(level, JvpLevel)
        return self._with_tangents(level, below, body, carry, xs)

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

        final, ys = run_noted(repeat, list(carry.values()), list(xs.values()))
        return dict(zip(carry, final, strict=True)), dict(zip(y_keys, ys, strict=True))

    def _batched(
        self, level: VmapLevel, below: Sequence[Level], body: Body, carry: Values, xs: Values
    ) -> tuple[Values, Values]:
        carried = self.context.wrapped[level]
        carried |= bodies.batched_keys(level, carry)
        mapped, stacked = bodies.batched_keys(level, xs), set[Hashable]()

        def lowered(before: Values, x: Values) -> tuple[Values, Values]:
            after, y = body(
                bodies.hide_batch(level, before, carried), bodies.hide_batch(level, x, mapped)
            )
            self._grow(carried, bodies.batched_keys(level, after))
            stacked.update(bodies.batched_keys(level, y))
            return bodies.show_batch(level, after, carried), bodies.show_batch(level, y, stacked)

        start = bodies.show_batch(level, carry, carried)
        final, ys = self.peel(below, lowered, start, bodies.show_batch(level, xs, mapped, 1))
        return bodies.hide_batch(level, final, carried), bodies.hide_batch(level, ys, stacked, 1)

    def _with_tangents(
        self, level: JvpLevel, below: Sequence[Level], body: Body, carry: Values, xs: Values
    ) -> tuple[Values, Values]:
        def lowered(before: Values, x: Values) -> tuple[Values, Values]:
            after, y = body(bodies.hide_tangents(level, before), bodies.hide_tangents(level, x))
            return bodies.show_tangents(level, after), bodies.show_tangents(level, y)

        start = bodies.show_tangents(level, carry)
        final, ys = self.peel(below, lowered, start, bodies.show_tangents(level, xs))
        return bodies.hide_tangents(level, final), bodies.hide_tangents(level, ys)

    def _recorded(
        self, level: GradLevel, below: Sequence[Level], body: Body, carry: Values, xs: Values
    ) -> tuple[Values, Values]:
        carry, carry_edges = bodies.split_histories(level, carry)
        xs, x_edges = bodies.split_histories(level, xs)
        tracked = self.context.wrapped[level]
        tracked.update(carry_edges)
        traced: list[tuple[_Backward, list[Value], list[Edge]]] = []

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
            if after_edges and self.schedule.length is None and type(level) is Tape:
                raise Undecided("while_loop keeps no graph for .backward()")
            if after_edges and self.schedule.length is None:
                raise RuntimeError(
                    "while_loop: reverse mode (grad, vjp, jacrev) cannot go back through a loop whose "
                    "length depends on the data. Use scan with a fixed number of steps, or jvp."
                )
            template, saved, inputs = export(
                [*after_edges.values(), *y_edges.values()], start, level
            )
            roles: dict[Edge, Any] = {edge: ("carry", key) for key, edge in carried.items()}
            roles |= {edge: ("x", key) for key, edge in sliced.items()}
            varying = [not self.context.is_invariant(value) for value in saved]
            sources = [roles.get(edge, ("outside", i)) for i, edge in enumerate(inputs)]
            keys = list(carried), list(after_edges), list(y_edges)
            traced[:] = [
                (_Backward(self.schedule, template, varying, sources, *keys), saved, inputs)
            ]
            return after, y | {("saved", level, i): v for i, v in enumerate(saved) if varying[i]}

        final, ys = self.peel(below, lowered, carry, xs)
        ((backward, saved, inputs),) = traced
        saved = [ys.pop(("saved", level, i), value) for i, value in enumerate(saved)]
        edges = [carry_edges.get(key) for key in backward.carried]
        for (role, key), edge in zip(backward.sources, inputs, strict=True):
            if role != "carry":
                edges.append(x_edges[key] if role == "x" else edge)
        count, own = len(backward.carried) + len(backward.stacked), backward.template.sources
        node = Node(backward, tuple(saved), edges, count + len(backward.residuals()))
        outputs, extra = ((node, index) for index in range(count)), itertools.count(count)
        node.sources = own and [None if at is None else next(extra) for at in own]
        return (
            bodies.join_histories(level, final, {key: next(outputs) for key in backward.carried}),
            bodies.join_histories(level, ys, {key: next(outputs) for key in backward.stacked}),
        )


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
            seeds = [before.get(("carry", key)) for key in self.produced]
            seeds += [x.get(("y", key)) for key in self.stacked]
            seeds += [x.get(name, shared.get(name)) for name in residuals]
            pulled = self.template.pull([x.get(i, value) for i, value in enumerate(saved)], seeds)
            after, y = {}, {}
            for source, cotangent in zip(self.sources, pulled, strict=True):
                if source[0] == "x":
                    y[source] = cotangent
                else:
                    total = before.get(source) if source[0] == "outside" else None
                    after[source] = values.accumulate(total, cotangent)
            return present(after), present(y)

        backwards = replace(self.schedule, reverse=not self.schedule.reverse, hoists=True)
        final, ys = loop("scan", backwards, step, carry, xs)
        wanted = names[: len(self.carried)] + [s for s in self.sources if s[0] != "carry"]
        return list(map((final | ys).get, wanted))
