"""The graph that reverse mode records, and the walk back through it."""

from __future__ import annotations

import functools
import heapq
import itertools
from collections.abc import Callable, Iterable, Sequence
from typing import TypeAlias

from jtransforms.base.types import Value
from jtransforms.core import donation
from jtransforms.core.derivatives import Pullback
from jtransforms.core.values import accumulate

#: `backward(saved, cotangents)` gives a cotangent for each input, with `None` for zero.
Backward: TypeAlias = Callable[[tuple[Value, ...], Sequence[Value]], Sequence[Value]]

_serials = itertools.count()


class Node:
    """One recorded step. A node without a `backward` is an input of the tape.

    Every value that `backward` needs must be in `saved`, never in a closure: `jit` keeps
    `backward` for later calls and swaps the saved values.
    """

    __slots__ = ("backward", "inputs", "output_count", "saved", "serial")

    def __init__(
        self,
        backward: Backward | None = None,
        saved: tuple[Value, ...] = (),
        inputs: Sequence[Edge | None] = (),
        output_count: int = 1,
    ) -> None:
        self.backward = backward
        self.saved = saved
        self.inputs = inputs
        self.output_count = output_count
        self.serial = next(_serials)


#: One output of a node.
Edge: TypeAlias = tuple[Node, int]


def backpropagate(
    seeds: Iterable[tuple[Edge | None, Value]], inputs: Sequence[Node]
) -> list[Value]:
    """Pull cotangents back from the seeded edges; give `None` for an input that none reaches."""
    pending: dict[Node, list[Value]] = {}
    latest_first: list[tuple[int, Node]] = []
    # The cotangents that only this walk has seen: a run of writes passes one buffer along.
    spare: dict[Node, Value] = {}

    def send(edge: Edge | None, cotangent: Value) -> None:
        if edge is None or cotangent is None:
            return
        node, output = edge
        slots = pending.get(node)
        if slots is None:
            slots = pending[node] = [None] * node.output_count
            heapq.heappush(latest_first, (-node.serial, node))
        slots[output] = accumulate(slots[output], cotangent)

    for seed in seeds:
        send(*seed)
    while latest_first:
        node = heapq.heappop(latest_first)[1]
        backward = node.backward
        if backward is None:
            continue
        given = pending.pop(node)
        is_spare = spare.pop(node, None) is given[0]
        if type(backward) is Pullback and backward.op.takes_donation:
            step = functools.partial(backward, node.saved, given)
            cotangents = donation.offering(given[0], step, lambda _: None) if is_spare else step()
            if (first := node.inputs[0]) is not None:
                spare[first[0]] = cotangents[0]
        else:
            cotangents = backward(node.saved, given)
        for edge, cotangent in zip(node.inputs, cotangents, strict=False):
            send(edge, cotangent)
    return [pending[node][0] if node in pending else None for node in inputs]
