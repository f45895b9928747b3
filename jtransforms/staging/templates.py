"""Cuts a stretch out of a tape, so that it can be walked back later with other saved values."""

from __future__ import annotations

import itertools
from collections.abc import Sequence
from typing import Any, NamedTuple

from jtransforms.base.types import Spec, Value
from jtransforms.core.autodiff import Tape
from jtransforms.core.checks import Undecided
from jtransforms.core.primitive import has_derivative
from jtransforms.core.state import Level
from jtransforms.core.tape import Backward, Edge, Node, backpropagate


class _Slot(NamedTuple):
    """Stands for the saved value at this position."""

    position: int


class _Step(NamedTuple):
    backward: Backward | None
    saved: tuple[Any, ...]
    #: Each input as a position among the template's inputs and steps, and an output of that.
    inputs: tuple[tuple[int, int] | None, ...]
    output_count: int


class Template(NamedTuple):
    """A stretch of a tape without its values."""

    input_count: int
    steps: list[_Step]
    outputs: list[tuple[int, int] | None]
    #: The position among the outputs of each saved value that has a history, if all are known. The
    #: outputs end with those, so that a backward pass can be differentiated on the same tape.
    sources: list[int | None] | None

    def pull(self, saved: Sequence[Value], cotangents: Sequence[Value]) -> list[Value]:
        """Return a cotangent, or `None`, for each input."""
        nodes = [Node() for _ in range(self.input_count)]

        def edge(place: tuple[int, int] | None) -> Edge | None:
            return None if place is None else (nodes[place[0]], place[1])

        for step in self.steps:
            filled = tuple(saved[x.position] if type(x) is _Slot else x for x in step.saved)
            nodes.append(
                Node(step.backward, filled, list(map(edge, step.inputs)), step.output_count)
            )
        seeds = zip(map(edge, self.outputs), cotangents, strict=False)
        return backpropagate(seeds, nodes[: self.input_count])


def export(
    outputs: Sequence[Edge], start: Node, level: Level
) -> tuple[Template, list[Value], list[Edge]]:
    """Cut out what leads to `outputs` since `start`. Also return its saved values and its inputs."""
    inputs: dict[Edge, int] = {}
    found: set[Node] = set()
    pending = list(outputs)
    while pending:
        edge = pending.pop()
        node = edge[0]
        if node.hooks and node.serial > start.serial:
            raise Undecided("a hook on a tensor cannot wait in a program for a later backward pass")
        if node.backward is None or node.serial < start.serial:
            inputs.setdefault(edge, len(inputs))
        elif node not in found:
            found.add(node)
            pending += [earlier for earlier in node.inputs if earlier is not None]
    nodes = sorted(found, key=lambda node: node.serial)
    positions = {node: len(inputs) + position for position, node in enumerate(nodes)}
    saved: list[Value] = []
    slots: dict[tuple[int, Edge | None], _Slot] = {}
    edges = [node.saved_edges() if type(level) is Tape else None for node in nodes]
    is_sourced = type(level) is Tape and None not in edges

    def place(edge: Edge | None) -> tuple[int, int] | None:
        if edge is None:
            return None
        if edge not in inputs and edge[0] not in found:
            return None
        return (inputs[edge], 0) if edge in inputs else (positions[edge[0]], edge[1])

    def slot(item: Any, source: Edge | None) -> Any:
        if type(item) is Spec or not hasattr(item, "shape"):
            return item
        if (key := (id(item), source if has_derivative(item) else None)) not in slots:
            slots[key] = _Slot(len(saved))
            saved.append(item)
        return slots[key]

    steps = [
        _Step(
            node.backward,
            tuple(
                map(slot, node.saved, sources if is_sourced and sources else itertools.repeat(None))
            ),
            tuple(map(place, node.inputs)),
            node.output_count,
        )
        for node, sources in zip(nodes, edges, strict=True)
    ]
    places, own = list(map(place, outputs)), list[int | None]()
    for _, source in slots:
        own.append(None if place(source) is None else len(places))
        places += [place(source)] * (own[-1] is not None)
    return Template(len(inputs), steps, places, own if is_sourced else None), saved, list(inputs)
