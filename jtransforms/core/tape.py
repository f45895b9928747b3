"""The graph that reverse mode records, and the walk back through it."""

from __future__ import annotations

import functools
import heapq
import itertools
from collections.abc import Callable, Collection, Iterable, Sequence
from operator import attrgetter
from typing import Any, NoReturn, TypeAlias

from jtransforms.base.types import Spec, Value
from jtransforms.core import donation
from jtransforms.core.derivatives import Pullback
from jtransforms.core.state import state
from jtransforms.core.values import accumulate

#: `backward(saved, cotangents)` gives a cotangent for each input, with `None` for zero.
Backward: TypeAlias = Callable[[tuple[Value, ...], Sequence[Value]], Sequence[Value]]

_serials = itertools.count()


class Node:
    """One recorded step. A node without a `backward` is an input of the tape.

    Every value that `backward` needs must be in `saved`, never in a closure: `jit` keeps
    `backward` for later calls and swaps the saved values.
    """

    __slots__ = (
        "backward",
        "hooks",
        "inputs",
        "origin",
        "output_count",
        "saved",
        "serial",
        "sources",
    )

    def __init__(
        self,
        backward: Backward | None = None,
        saved: tuple[Value, ...] = (),
        inputs: Sequence[Edge | None] = (),
        output_count: int = 1,
        sources: Sequence[Edge | int | None] | None = None,
    ) -> None:
        self.backward = backward
        self.saved = saved
        self.inputs = inputs
        self.output_count = output_count
        self.serial = next(_serials)
        #: Under `detect_anomaly`, the operator and the line that recorded it.
        self.origin: str | None = state.detector and state.detector.place()
        #: The history of each saved value: an edge, or the position of one of the node's own outputs.
        #: `None` if that is not known, as for the residuals of JAX code.
        self.sources = sources
        #: For each output, functions that see its cotangent and return the one to go on with.
        self.hooks: dict[int, dict[Any, Callable[[Value], Value]]] | None = None

    def saved_edges(self) -> list[Edge | None] | None:
        """Return the edge of each saved value, if those are known."""
        sources = self.sources
        if type(self.backward) is Pullback:
            sources = [*self.inputs, *range(self.output_count)][: len(self.saved)]
        elif not self.saved:
            return []
        if sources is None:
            return None
        return [(self, source) if isinstance(source, int) else source for source in sources]

    def free(self) -> None:
        """Let go of the saved arrays, if there are any. Walking back through the node then raises."""
        if any(hasattr(x, "shape") and type(x) is not Spec for x in self.saved):
            self.backward, self.saved, self.inputs = freed, (), ()


class Leaf(Node):
    """The input of a tape that stands for a tensor which requires a gradient."""

    __slots__ = ("level", "owner")

    def __init__(self, level: Any) -> None:
        super().__init__()
        self.level = level
        #: Gives that tensor, or `None`.
        self.owner: Callable[[], Any] = lambda: None


def freed(*given: object) -> NoReturn:
    """The backward function of a node that has been freed."""
    raise RuntimeError(
        "Trying to backward through the graph a second time. Its saved values were freed by the first "
        ".backward() or autograd.grad(): pass retain_graph=True to that, or detach the tensor."
    )


#: One output of a node.
Edge: TypeAlias = tuple[Node, int]


def upstream(edges: Iterable[Edge | None]) -> set[Node]:
    """Return the nodes that some edges come from, directly or not."""
    found: set[Node] = set()
    pending = list(edges)
    while pending:
        if (edge := pending.pop()) is not None and edge[0] not in found:
            found.add(edge[0])
            pending += edge[0].inputs
    return found


def backpropagate(
    seeds: Iterable[tuple[Edge | None, Value]], inputs: Sequence[Node]
) -> list[Value]:
    """Pull cotangents back from the seeded edges; give `None` for an input that none reaches."""
    reached = walk(seeds, attrgetter("saved"))
    return [reached[node][0] if node in reached else None for node in inputs]


def walk(
    seeds: Iterable[tuple[Edge | None, Value]],
    saved_of: Callable[[Node], tuple[Value, ...] | None],
    kept: Collection[Node] = (),
) -> dict[Node, list[Value]]:
    """Return the cotangents of the `kept` nodes, and of those at which the walk ends.

    It ends at the tape's inputs, and where `saved_of` gives `None` for the values to go on with.
    """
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
        backward, given = node.backward, pending[node]
        for output, hooks in list((node.hooks or {}).items()):
            for hook in list(hooks.values()) if given[output] is not None else ():
                given[output] = hook(given[output])
        if backward is None or (saved := saved_of(node)) is None:
            continue
        is_spare = spare.pop(node, None) is given[0] and node.hooks is None and node not in kept
        if node not in kept:
            del pending[node]
        if type(backward) is Pullback and backward.op.takes_donation:
            step = functools.partial(backward, saved, given)
            cotangents = donation.offering(given[0], step, lambda _: None) if is_spare else step()
            if (first := node.inputs[0]) is not None:
                spare[first[0]] = cotangents[0]
        else:
            cotangents = backward(saved, given)
        if state.detector is not None:
            state.detector.check_step(node.origin, cotangents)
        for edge, cotangent in zip(node.inputs, cotangents, strict=False):
            send(edge, cotangent)
    return pending
