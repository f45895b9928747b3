"""A jaxpr as a flat list of live steps."""

from __future__ import annotations

import itertools
import math
from dataclasses import dataclass
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.core import Tracer
from jax.extend.core import JaxprEqn, Literal

from jtransforms.core.types import Shape

#: A product with fewer elements than this stays in the cache, and is not worth a rewrite.
SMALLEST = 1 << 15
#: A product is large if it has this many times the elements of its factors.
GROWTH = 2
#: The primitives that run other jaxprs, and the parameter that holds them.
BODIES = {"jit": "jaxpr", "scan": "jaxpr", "while": "body_jaxpr", "cond": "branches"}
#: Primitives that only move elements, and that XLA does for nothing.
MOVES = frozenset(["broadcast_in_dim", "reshape", "squeeze", "transpose", "copy"])
SCATTERS = "scatter-add", "scatter"


@dataclass(eq=False, slots=True)
class Node:
    """An array of the program."""

    aval: Any
    step: Step | None = None
    #: Its value, if it is a literal or a constant of an inlined call.
    known: Any = None

    @property
    def shape(self) -> Shape:
        return tuple(getattr(self.aval, "shape", ()))

    @property
    def size(self) -> int:
        return size_of(self.aval)

    @property
    def number(self) -> Any:
        """Its value if it is one number that is known while tracing, or else `None`."""
        is_number = self.known is not None and not self.shape and not isinstance(self.known, Tracer)
        return np.asarray(self.known).item() if is_number else None

    @property
    def is_zero(self) -> bool:
        node = self
        while node.step is not None and node.step.name in (*MOVES, "convert_element_type"):
            node = node.step.operands[0]
        return bool(node.number == 0)


@dataclass(eq=False, slots=True)
class Step:
    """An equation of the program."""

    eqn: JaxprEqn
    operands: list[Node]
    results: list[Node]

    @property
    def name(self) -> str:
        return self.eqn.primitive.name


def size_of(aval: Any) -> int:
    """Return the number of elements, or 0 if it is symbolic."""
    size = math.prod(getattr(aval, "shape", ()))
    return size if isinstance(size, int) else 0


def is_real(aval: Any) -> bool:
    """Return whether an array has an ordinary floating-point type."""
    floats = jnp.float32, jnp.float64, jnp.float16, jnp.bfloat16
    return getattr(aval, "dtype", None) in floats and not aval.weak_type


def is_large_product(eqn: JaxprEqn) -> bool:
    """Return whether an equation is a product that is much larger than its operands.

    Adding rows to a table counts as one: a one-hot matrix times the rows.
    """
    if eqn.primitive.name not in ("dot_general", "mul", *SCATTERS):
        return False
    size = size_of(eqn.outvars[0].aval)
    if size < SMALLEST:
        return False
    sizes = [size_of(var.aval) for var in eqn.invars[-2:]]
    return min(sizes) > 1 and size >= GROWTH * sum(sizes) and is_real(eqn.outvars[0].aval)


def has_large_product(jaxpr: Any) -> bool:
    """Return whether a jaxpr, or a call, branch or loop in it, has a large product."""
    return any(
        any(map(has_large_product, bodies(eqn)))
        if eqn.primitive.name in BODIES
        else is_large_product(eqn)
        for eqn in jaxpr.eqns
    )


def bodies(eqn: JaxprEqn) -> tuple[Any, ...]:
    """Return the closed jaxprs of a primitive in `BODIES`."""
    held = eqn.params[BODIES[eqn.primitive.name]]
    return held if isinstance(held, tuple) else (held,)


def with_bodies(eqn: JaxprEqn, new: tuple[Any, ...]) -> Any:
    """Undo `bodies`."""
    key = BODIES[eqn.primitive.name]
    return eqn.replace(
        params={**eqn.params, key: new if type(eqn.params[key]) is tuple else new[0]}
    )


def flatten(closed: Any) -> tuple[list[Node], list[Step], list[Node]]:
    """Return the inputs, the live steps and the outputs, with calls on large arrays inlined."""
    steps: list[Step] = []
    inputs = [Node(var.aval) for var in closed.jaxpr.invars]
    outputs = inline(closed, inputs, steps)
    return inputs, live_steps(steps, outputs), outputs


def live_steps(steps: list[Step], outputs: list[Node]) -> list[Step]:
    """Return the steps that have effects, or that the outputs need."""
    live, kept = set(outputs), []
    for step in reversed(steps):
        if step.eqn.effects or not live.isdisjoint(step.results):
            live.update(step.operands)
            kept.append(step)
    return kept[::-1]


def inline(closed: Any, inputs: list[Node], steps: list[Step]) -> list[Node]:
    """Add a closed jaxpr's steps to a list, and return its outputs."""
    jaxpr = closed.jaxpr
    nodes = dict(zip(jaxpr.invars, inputs, strict=True))
    for var, constant in zip(jaxpr.constvars, closed.consts, strict=True):
        nodes[var] = Node(var.aval, known=constant)

    def node(atom: Any) -> Node:
        return Node(atom.aval, known=atom.val) if isinstance(atom, Literal) else nodes[atom]

    for eqn in jaxpr.eqns:
        operands = list(map(node, eqn.invars))
        if eqn.primitive.name == "jit" and any(
            size_of(var.aval) >= SMALLEST for var in (*eqn.invars, *eqn.outvars)
        ):
            results = inline(eqn.params["jaxpr"], operands, steps)
        elif eqn.primitive.name == "split" and size_of(eqn.invars[0].aval) >= SMALLEST:
            results = inline(_as_slices(eqn), operands, steps)
        else:
            step = Step(eqn, operands, [])
            results = step.results = [Node(var.aval, step) for var in eqn.outvars]
            steps.append(step)
        nodes.update(zip(eqn.outvars, results, strict=True))
    return list(map(node, jaxpr.outvars))


def _as_slices(split: JaxprEqn) -> Any:
    """Return a `split` as a jaxpr whose steps have one result each."""
    ends = itertools.accumulate(map(int, split.params["sizes"]), initial=0)
    ranges, axis = list(itertools.pairwise(ends)), split.params["axis"]
    slices = lambda x: [jax.lax.slice_in_dim(x, *bounds, axis=axis) for bounds in ranges]
    return jax.make_jaxpr(slices)(split.invars[0].aval)
