"""One XLA conditional under any levels, for a predicate that all examples share."""

from __future__ import annotations

import functools
from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass
from typing import Any, TypeAlias

import jax
import jax.numpy as jnp
from jax.extend.core import jaxpr_as_fun

from jtransforms.base.types import Value
from jtransforms.core.autodiff import live_levels
from jtransforms.core.primitive import shed
from jtransforms.core.provenance import run_noted
from jtransforms.core.state import Level
from jtransforms.core.tape import Edge, Node
from jtransforms.staging import bodies
from jtransforms.staging.bodies import Context, Retrace, Values, present
from jtransforms.staging.templates import Template, export
from jtransforms.xla.sealing import traced
from jtransforms.xla.tracing import x64

#: `branch(side)` runs the body for a true predicate (0) or a false one (1), in that order.
Branch: TypeAlias = Callable[[int], Values]


def branch(predicate: Value, body: Branch) -> Values:
    """Run the side that a plain Boolean scalar picks. The bodies may write to outside tensors."""
    context = Context("cond")

    def attempt(effects: Values) -> Values:
        def side(index: int) -> Values:
            result, after = context.run(functools.partial(body, index), effects)
            context.is_stale &= index == 1  # what the first side shows, the second can still heed
            return {key: shed(value) for key, value in result.items()} | after

        return _peel(context, predicate, live_levels(), side)

    result = context.solve(attempt)
    context.commit(result)
    return result


def _peel(context: Context, predicate: Value, levels: Sequence[Level], body: Branch) -> Values:
    if not levels:
        return _arrays(context, predicate, body)
    level, lower = levels[-1], functools.partial(_peel, context, predicate, levels[:-1])
    if level.has_tape:
        return _recorded(context, predicate, level, lower, body)
    return _in_parts(context, level, lower, body)


def _arrays(context: Context, predicate: Value, body: Branch) -> Values:
    keys: list[list[Hashable]] = []

    def flat(side: int) -> list[Value]:
        result = body(side)
        keys.append(list(result))
        return list(result.values())

    with x64():
        sides = [traced(functools.partial(flat, side))[0] for side in (0, 1)]
    if context.is_stale:
        raise Retrace
    types = {
        k: t for side in (0, 1) for k, t in zip(keys[side], sides[side].out_avals, strict=True)
    }

    def padded(side: int) -> list[Value]:
        found = dict(zip(keys[side], jaxpr_as_fun(sides[side])(), strict=True))
        return [found[k] if k in found else jnp.zeros(t.shape, t.dtype) for k, t in types.items()]

    results = run_noted(lambda p: jax.lax.cond(p, lambda: padded(0), lambda: padded(1)), predicate)
    return dict(zip(types, results, strict=True))


def _in_parts(
    context: Context, level: Level, lower: Callable[[Branch], Values], body: Branch
) -> Values:
    wrapped, bare = context.wrapped[level], set[Hashable]()

    def lowered(side: int) -> Values:
        result = body(side)
        wrapped.update(bodies.wrapped_keys(level, result))
        context.is_stale |= not bare.isdisjoint(wrapped)
        bare.update(result.keys() - wrapped)
        return bodies.take_apart(level, result, wrapped)

    return bodies.put_together(level, lower(lowered), wrapped)


def _recorded(
    context: Context,
    predicate: Value,
    level: Level,
    lower: Callable[[Branch], Values],
    body: Branch,
) -> Values:
    sides: list[_Side] = []
    saved: list[Value] = []
    inputs: list[Edge] = []
    #: The key of each saved value that is an output of its side's template too, by position.
    histories: dict[int, Hashable] = {}

    def lowered(side: int) -> Values:
        start = Node()
        result, edges = bodies.split_histories(level, body(side))
        template, kept, sources = export(list(edges.values()), start, level)
        inner = {
            ("saved", level, len(saved) + i): v
            for i, v in enumerate(kept)
            if not context.is_invariant(v)
        }
        own = template.sources or ()
        residuals = {
            len(saved) + i: (level, len(saved) + i) for i, at in enumerate(own) if at is not None
        }
        histories.update(residuals)
        sides.append(_Side(template, [*edges, *residuals.values()], len(saved), len(inputs)))
        saved.extend(kept)
        inputs.extend(sources)
        return result | inner

    result = lower(lowered)
    saved = [result.pop(("saved", level, i), value) for i, value in enumerate(saved)]
    tracked = list(dict.fromkeys(sides[0].outputs + sides[1].outputs))
    node = Node(_Backward(sides, tracked, len(inputs)), (*saved, predicate), inputs, len(tracked))
    if all(side.template.sources is not None for side in sides):
        node.sources = [
            tracked.index(histories[i]) if i in histories else None for i in range(len(saved) + 1)
        ]
    return bodies.join_histories(level, result, {key: (node, i) for i, key in enumerate(tracked)})


@dataclass
class _Side:
    template: Template
    outputs: list[Hashable]
    first_saved: int
    first_input: int


@dataclass
class _Backward:
    """The backward step of a conditional: another one, on the same predicate."""

    sides: list[_Side]
    outputs: list[Hashable]
    input_count: int

    def __call__(self, saved: tuple[Value, ...], cotangents: Sequence[Value]) -> list[Value]:
        given: dict[Any, Value] = dict(zip(self.outputs, cotangents, strict=True))

        def pull(index: int) -> Values:
            side = self.sides[index]
            pulled = side.template.pull(
                saved[side.first_saved :], [given[key] for key in side.outputs]
            )
            return present(dict(enumerate(pulled, side.first_input)))

        return list(map(branch(saved[-1], pull).get, range(self.input_count)))
