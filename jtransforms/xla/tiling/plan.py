"""Finds the batch of a program, and the steps that can run inside a loop over its tiles."""

from __future__ import annotations

import functools
import itertools
from collections.abc import Callable, Collection, Iterable, Sequence
from typing import Any

from jax.extend.core import ClosedJaxpr

from jtransforms.xla import steps
from jtransforms.xla.sealing import opened
from jtransforms.xla.steps import MOVES, Node, Step
from jtransforms.xla.tiling.links import Cut, Link, link
from jtransforms.xla.tiling.running import Plan, run

#: A program runs whole if the arrays that are alive together take less than this.
KEPT_BYTES = 48 * 2**20
#: What they should take in one tile. With less, the cores wait for each other more than they work.
TILE_BYTES = 40 * 2**20
#: The loop begins at the first floating-point array of this many elements. Labels and masks stay outside,
#: so that their counts are known before it.
LEAST_SIZE = 2**14
#: So many inputs are tried as the batch.
_CANDIDATES = 3
_MOST_TILES = 256
_HEAVY = ("dot_general", "conv_general_dilated", "scan")


def _bytes(node: Node) -> int:
    return node.size * getattr(node.aval.dtype, "itemsize", 0) if node.size else 0


def _planned(listed: Sequence[Step], outputs: Sequence[Node], batch: Node, cut: Cut) -> Plan:
    """Follow the batch's tiles forward. What needs a sum over all of them comes after the loop."""
    plan, cuts = Plan(cut.count), {batch: cut}
    later: set[Node] = set()
    for step in listed:
        is_later = not later.isdisjoint(step.operands)
        found = None if is_later else link(step, [*map(cuts.get, step.operands)])
        is_inside = any(x in plan.cuts for x in step.operands)
        if found and is_inside:  # what is made inside the loop cannot be cut another way
            pairs = zip(step.operands, found.operands, strict=True)
            found = found if all(plan.cuts.get(x, own) == own for x, own in pairs) else None
        if is_later or (is_inside and found is None):
            plan.after.append(step)
            later.update(step.results)
            continue
        pairs = zip(step.results, found.results if found else (), strict=False)
        cuts |= (made := {node: own for node, own in pairs if own is not None})
        is_large = any(x.size >= LEAST_SIZE and x.is_inexact for x in made)
        if found is None or not (is_inside or is_large):
            plan.before.append(step)
            continue
        plan.inside[step] = found
        plan.cuts |= made
        plan.sums += (sums := [node for node in step.results if node not in made])
        later.update(sums)
    wanted = {*outputs, *(node for step in plan.after for node in step.operands)}
    plan.leaving = [node for node in plan.cuts if node in wanted]
    return plan


def _long_sizes(shape: Sequence[int]) -> tuple[int, ...]:
    return tuple(sorted(size for size in shape if size != 1))


def _passes_on(step: Step, found: Link, activations: Collection[Node], result: Node) -> bool:
    """Return whether a result is an activation, whatever its shape: made of a weight, or of one like it."""
    if step.name in ("dot_general", "gather"):
        return None in found.operands
    return any(x in activations and x.size == result.size for x in step.operands)


def _peak(plan: Plan, inputs: Sequence[Node]) -> int:
    """Estimate the most bytes that the steps inside hold at once, for the whole batch."""
    # Each example's gradient of a large input stays factored, and so does what is made of it.
    parameters = {_long_sizes(node.shape) for node in inputs if node.size >= LEAST_SIZE}
    factored: set[Node] = set()
    owners: dict[Node, Node] = {}
    ends: dict[Node, int] = {}
    for time, (step, found) in enumerate(plan.inside.items()):
        ends.update((owners[x], time) for x in step.operands if x in owners)
        for node in filter(plan.cuts.__contains__, step.results):
            axis, first = plan.cuts[node].axis, step.operands[0]
            is_gradient = _long_sizes(node.shape[:axis] + node.shape[axis + 1 :]) in parameters
            is_gradient &= not _passes_on(step, found, owners, node)
            if is_gradient or any(x in factored and x.size == node.size for x in step.operands):
                factored.add(node)
            elif step.name in MOVES and first in owners:
                owners[node] = owners[first]
            else:
                owners[node], ends[node] = node, time
    changes = [0] * (len(plan.inside) + 1)
    for time, step in enumerate(plan.inside):
        for node in filter(ends.__contains__, step.results):
            changes[time] += _bytes(node)
            changes[ends[node] + 1] -= _bytes(node)
    return max(itertools.accumulate(changes))


def _work(listed: Iterable[Step]) -> int:
    return sum(node.size for step in listed if step.name in _HEAVY for node in step.operands)


def _pays(plan: Plan, peak: int, listed: Sequence[Step]) -> bool:
    # Each tile reads all the weights and adds to all their gradients, and what leaves is copied.
    price = plan.count * sum(map(_bytes, plan.sums)) + 4 * sum(map(_bytes, plan.leaving))
    return peak >= max(KEPT_BYTES, price) and _work(plan.inside) > 0.9 * _work(listed)


def _best(inputs: list[Node], listed: list[Step], outputs: list[Node], batch: Node) -> Plan | None:
    """Return the plan with the fewest tiles that are small enough, if tiles pay."""
    best, size = None, batch.shape[0]
    for count in (n for n in range(2, min(size, _MOST_TILES) + 1) if size % n == 0):
        plan = _planned(listed, outputs, batch, Cut(0, 1, count))
        if best is not None and len(plan.inside) < len(best.inside):
            continue  # a loop of the program's own does not split so often
        peak = _peak(plan, inputs)
        if not _pays(plan, peak, listed):
            break
        best = plan
        if peak <= count * TILE_BYTES:
            break
    return best


def in_tiles(jaxpr: Any) -> Callable[..., list[Any]] | None:
    """Return a jaxpr as a loop over tiles, if that pays. It takes the constants, and then the arguments.

    It has lost its custom derivatives, so it is for compiling only.
    """
    variables = (var for eqn in jaxpr.eqns for var in eqn.outvars)
    if jaxpr.effects or 4 * sum(steps.size_of(var.aval) for var in variables) < KEPT_BYTES:
        return None
    inputs, listed, outputs = steps.flatten(ClosedJaxpr(steps.without_constants(jaxpr), ()), opened)
    # A parameter has a result of its shape: a gradient or an update. The data is used first.
    shapes = {node.shape for node in outputs}
    used = dict.fromkeys(x for step in listed for x in step.operands if x.step is None)
    batches = [x for x in used if len(x.shape) > 1 and x.shape not in shapes]
    for batch in batches[:_CANDIDATES]:
        if (plan := _best([*used], listed, outputs, batch)) is not None:
            return functools.partial(run, plan, inputs, outputs)
    return None
