"""Runs one step of a traced loop again, under its levels, without calling the body.

A replay holds no values and no levels, so a program may keep it. It is called with the values that it
`held`, among which is a wrapper of each level.
"""

from __future__ import annotations

from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass
from typing import Any, TypeAlias

from jtransforms.base.types import Spec, Value
from jtransforms.core import values
from jtransforms.core.primitive import Wrapper, shed
from jtransforms.core.tape import Node
from jtransforms.staging import bodies
from jtransforms.staging.bodies import Saved, Values
from jtransforms.staging.templates import Template

#: `replay(carry, held)` gives the next carry and the `y`.
Replay: TypeAlias = Callable[[Values, Sequence[Value]], tuple[Values, Values]]


@dataclass
class OnArrays:
    """The step's jaxpr. It holds what that closes over."""

    kernel: Callable[..., Any]
    structure: Any
    carried: dict[Hashable, Spec]
    stacked: list[Hashable]

    def __call__(self, carry: Values, held: Sequence[Value]) -> tuple[Values, Values]:
        given = [
            shed(carry[key]) if key in carry else values.zeros_like(spec)
            for key, spec in self.carried.items()
        ]
        after, y = self.structure.unflatten(self.kernel(*held, *given))
        return dict(zip(self.carried, after, strict=True)), dict(zip(self.stacked, y, strict=True))


@dataclass
class InParts:
    """A replay under a level without a tape. A `jvp` may have ended."""

    below: Replay
    depth: int
    carried: set[Hashable]
    stacked: set[Hashable]

    def __call__(self, carry: Values, held: Sequence[Value]) -> tuple[Values, Values]:
        level = getattr(shed(held[0]), "level", None)
        if level is None:
            after, y = self.below(carry, held[1:])
            return bodies.without_parts(self.depth, after), bodies.without_parts(self.depth, y)
        after, y = self.below(bodies.take_apart(level, carry, self.carried), held[1:])
        after = bodies.put_together(level, after, self.carried)
        return after, bodies.put_together(level, y, self.stacked)


@dataclass
class Recorded:
    """A replay under a `grad`, which may have ended. It holds a value with each input's edge."""

    below: Replay
    depth: int
    template: Template
    #: For each input of the template: whether it is carried or from outside, and its key.
    sources: list[tuple[str, Hashable]]
    #: The tracked keys of the next carry and of the `y`.
    produced: list[Hashable]
    stacked: list[Hashable]

    def __call__(self, carry: Values, held: Sequence[Value]) -> tuple[Values, Values]:
        count = len(self.sources)
        outside, held = list(map(shed, held[:count])), held[count:]
        tracked = [x for x in outside if isinstance(x, Wrapper)]
        level: Any = tracked[0].level if tracked else None
        carry, edges = (carry, {}) if level is None else bodies.split_histories(level, carry)
        after, y = self.below(carry, held)
        saved = [y.pop(key) for key in list(y) if type(key) is Saved and key.depth == self.depth]
        if level is None or not level.records:
            return after, y
        inputs = [
            edges.get(key) if role == "carry" else level.split(value)[1]
            for (role, key), value in zip(self.sources, outside, strict=True)
        ]
        node = Node(self.template.pull, tuple(saved), inputs, len(self.template.outputs))
        outputs = ((node, index) for index in range(node.output_count))
        return (
            bodies.join_histories(level, after, {key: next(outputs) for key in self.produced}),
            bodies.join_histories(level, y, {key: next(outputs) for key in self.stacked}),
        )
