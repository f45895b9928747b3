"""Cuts a stretch out of a tape, so that it can be walked back later with other saved values."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, NamedTuple

from jtransforms.base.types import Spec, Value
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
        seeds = zip(map(edge, self.outputs), cotangents, strict=True)
        return backpropagate(seeds, nodes[: self.input_count])


def export(outputs: Sequence[Edge], start: Node) -> tuple[Template, list[Value], list[Edge]]:
    """Cut out what leads to `outputs` since `start`. Also return its saved values and its inputs."""
    inputs: dict[Edge, int] = {}
    found: set[Node] = set()
    pending = list(outputs)
    while pending:
        edge = pending.pop()
        node = edge[0]
        if node.backward is None or node.serial < start.serial:
            inputs.setdefault(edge, len(inputs))
        elif node not in found:
            found.add(node)
            pending += [earlier for earlier in node.inputs if earlier is not None]
    nodes = sorted(found, key=lambda node: node.serial)
    positions = {node: len(inputs) + position for position, node in enumerate(nodes)}
    saved: list[Value] = []
    slots: dict[int, _Slot] = {}

    def place(edge: Edge | None) -> tuple[int, int] | None:
        if edge is None:
            return None
        return (inputs[edge], 0) if edge in inputs else (positions[edge[0]], edge[1])

    def slot(item: Any) -> Any:
        if type(item) is Spec or not hasattr(item, "shape"):
            return item
        if id(item) not in slots:
            slots[id(item)] = _Slot(len(saved))
            saved.append(item)
        return slots[id(item)]

    steps = [
        _Step(
            node.backward,
            tuple(map(slot, node.saved)),
            tuple(map(place, node.inputs)),
            node.output_count,
        )
        for node in nodes
    ]
    return Template(len(inputs), steps, list(map(place, outputs))), saved, list(inputs)
