"""Runs a plan: the steps before the loop over tiles, that loop, and the steps after it."""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any

import jax.numpy as jnp
from jax import lax

from jtransforms.base.dtypes import working_type
from jtransforms.xla import steps
from jtransforms.xla.steps import ELEMENTWISE, MOVES, Node, Step
from jtransforms.xla.tiling.links import Cut, Link, link


@dataclass
class Plan:
    """A program's steps, in three parts."""

    count: int
    before: list[Step] = field(default_factory=list)
    inside: dict[Step, Link] = field(default_factory=dict)
    after: list[Step] = field(default_factory=list)
    #: The arrays that are made inside as tiles, those of them that are needed whole, and the other results.
    cuts: dict[Node, Cut] = field(default_factory=dict)
    leaving: list[Node] = field(default_factory=list)
    sums: list[Node] = field(default_factory=list)


def _apart(shape: Sequence[int], cut: Cut, count: int) -> tuple[int, ...]:
    rest = shape[cut.axis] // (cut.outer * cut.count)
    return (*shape[: cut.axis], cut.outer, count, rest, *shape[cut.axis + 1 :])


class _Tile:
    """One turn of the loop. `read` gives the arrays from before it."""

    def __init__(self, plan: Plan, read: Callable[[Node], Any], number: Any) -> None:
        self._plan, self._read, self._number = plan, read, number
        self._known: dict[tuple[Node, Cut | None], Any] = {}

    def get(self, node: Node, cut: Cut | None) -> Any:
        """Return a tile of an array, or all of it."""
        if (node, cut) not in self._known:
            self._known[node, cut] = self._whole(node) if cut is None else self._part(node, cut)
        return self._known[node, cut]

    def _whole(self, node: Node) -> Any:
        # XLA builds whatever enters a loop, so broadcasts and a matrix's transposes are done inside.
        step = node.step
        if step is None or step.name not in (*MOVES, "iota") or len(node.shape) > 3:
            return self._read(node)
        return steps.bind(step.eqn, [self.get(x, None) for x in step.operands])[0]

    def _part(self, node: Node, cut: Cut) -> Any:
        step = node.step
        is_cheap = step is not None and (
            step.name in (*MOVES, "iota") or (step.name in ELEMENTWISE and node.aval.dtype != bool)
        )
        if (
            step is not None
            and is_cheap
            and (found := link(step, [*[None] * len(step.operands), cut]))
        ):
            return found.run([*map(self.get, step.operands, found.operands)])[0]
        tiles = jnp.reshape(self._read(node), _apart(node.shape, cut, cut.count))
        tile = lax.dynamic_index_in_dim(tiles, self._number, cut.axis + 1)
        return tile.reshape(cut.of(node.shape))

    def compute(self, step: Step, _: Any) -> Sequence[Any]:
        """Run a step of the loop."""
        found = self._plan.inside[step]
        operands = [*map(self.get, step.operands, found.operands)]
        for place in found.starts.values():
            operands[place] = jnp.zeros_like(operands[place])
        results = found.run(operands)
        self._known.update(zip(zip(step.results, found.results, strict=True), results, strict=True))
        return results


def _joined(tiles: Any, node: Node, cut: Cut) -> Any:
    apart = tiles.reshape(cut.count, *_apart(node.shape, cut, 1))
    return apart.swapaxes(0, cut.axis + 2).reshape(node.shape)


def _turn(plan: Plan, read: Callable[[Node], Any], totals: Any, number: Any) -> Any:
    made = steps.run(
        [], list(plan.inside), plan.sums + plan.leaving, [], _Tile(plan, read, number).compute
    )
    totals = [total + part.astype(total.dtype) for total, part in zip(totals, made, strict=False)]
    return totals, made[len(totals) :]


def run(plan: Plan, inputs: list[Node], outputs: list[Node], *arguments: Any) -> list[Any]:
    """Compute a program's outputs."""
    early = inputs + [node for step in plan.before for node in step.results]
    arrays = dict(zip(early, steps.evaluate(inputs, plan.before, early, *arguments), strict=True))
    read: Callable[[Node], Any] = lambda node: arrays.get(node, node.known)
    starts = {
        step.results[place]: step.operands[source]
        for step, found in plan.inside.items()
        for place, source in found.starts.items()
    }
    totals = [
        jnp.full(x.shape, read(starts[x]) if x in starts else 0, working_type(x.aval.dtype))
        for x in plan.sums
    ]
    totals, tiles = lax.scan(functools.partial(_turn, plan, read), totals, jnp.arange(plan.count))
    arrays |= {x: total.astype(x.aval.dtype) for x, total in zip(plan.sums, totals, strict=True)}
    arrays |= {x: _joined(y, x, plan.cuts[x]) for x, y in zip(plan.leaving, tiles, strict=True)}
    return steps.evaluate(list(arrays), plan.after, outputs, *arrays.values())
