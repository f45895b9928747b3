"""A jaxpr as a flat list of live steps."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, TypeAlias

import jax
import numpy as np
from jax.core import Tracer
from jax.extend import source_info_util
from jax.extend.core import Jaxpr, JaxprEqn, Literal

from jtransforms.base.dtypes import is_inexact

#: The primitives that run other jaxprs, and the parameter that holds them.
BODIES = {"jit": "jaxpr", "scan": "jaxpr", "while": "body_jaxpr", "cond": "branches"}
#: Primitives that only move elements, and that XLA does for nothing.
MOVES = frozenset(["broadcast_in_dim", "reshape", "squeeze", "transpose", "copy"])

#: Primitives that treat each element alone.
ELEMENTWISE = frozenset(
    """abs acos acosh add add_any and asin asinh atan atan2 atanh bessel_i0e bessel_i1e cbrt ceil clamp
    clz complex conj convert_element_type copy cos cosh digamma div eq erf erf_inv erfc exp exp2 expm1
    floor ge gt igamma igamma_grad_a igammac imag integer_pow is_finite le le_to lgamma log log1p log2
    logistic lt lt_to max min mul ne neg nextafter not one_minus_square or polygamma population_count
    pow real reduce_precision rem round rsqrt select_n shift_left shift_right_arithmetic
    shift_right_logical sign sin sinh sqrt square stop_gradient sub tan tanh xor zeta""".split()  # noqa: SIM905
)

#: Gives the closed jaxpr to put in place of an equation, or `None` to keep the equation.
Opener: TypeAlias = Callable[[JaxprEqn], Any]


@dataclass(eq=False, slots=True, repr=False)
class Node:
    """An array of the program."""

    aval: Any
    step: Step | None = None
    #: Its value, if it is a literal or a constant of an inlined call.
    known: Any = None

    @property
    def shape(self) -> tuple[int, ...]:
        return tuple(getattr(self.aval, "shape", ()))

    @property
    def size(self) -> int:
        return size_of(self.aval)

    @property
    def is_inexact(self) -> bool:
        return hasattr(self.aval, "dtype") and is_inexact(self.aval.dtype)

    @property
    def number(self) -> Any:
        """Its value if it is one number that is known while tracing, or else `None`."""
        is_number = self.known is not None and not self.shape and not isinstance(self.known, Tracer)
        return np.asarray(self.known).item() if is_number else None

    @property
    def origin(self) -> Node:
        """The array that this one is made from by moves and conversions alone."""
        node = self
        while node.step is not None and node.step.name in (*MOVES, "convert_element_type"):
            node = node.step.operands[0]
        return node

    @property
    def is_zero(self) -> bool:
        return bool(self.origin.number == 0)


@dataclass(eq=False, slots=True, repr=False)
class Step:
    """An equation of the program."""

    eqn: JaxprEqn
    operands: list[Node]
    results: list[Node]

    @property
    def name(self) -> str:
        return self.eqn.primitive.name


def bind(eqn: JaxprEqn, operands: Sequence[Any]) -> Sequence[Any]:
    """Run an equation as it is, and return its results."""
    primitive = eqn.primitive
    with eqn.ctx.manager:
        results = primitive.bind(*operands, **primitive.get_bind_params(eqn.params))
    return results if primitive.multiple_results else [results]


def run(
    inputs: Sequence[Node],
    steps: Sequence[Step],
    outputs: Sequence[Node],
    arguments: Sequence[Any],
    compute: Callable[[Step, Callable[[Node], Any]], Sequence[Any]],
) -> list[Any]:
    """Run steps by `compute(step, read)`, where `read` gives the array of any earlier node."""
    values = dict(zip(inputs, arguments, strict=True))

    def read(node: Node) -> Any:
        return values[node] if node.known is None else node.known

    with jax.debug_nans(False):  # as in `jaxpr_as_fun`: kernels make NaNs and then discard them
        for step in steps:
            made = step.eqn.source_info  # profiles show the user's line and named scopes
            scopes = source_info_util.current_name_stack() + made.name_stack
            with source_info_util.user_context(made.traceback, name_stack=scopes):
                values.update(zip(step.results, compute(step, read), strict=True))
    return [*map(read, outputs)]


def evaluate(
    inputs: Sequence[Node], steps: Sequence[Step], outputs: Sequence[Node], *arguments: Any
) -> list[Any]:
    """Run steps as they are."""
    as_it_is = lambda step, read: bind(step.eqn, [*map(read, step.operands)])
    return run(inputs, steps, outputs, arguments, as_it_is)


def size_of(aval: Any) -> int:
    """Return the number of elements, or 0 if it is symbolic."""
    size = math.prod(getattr(aval, "shape", ()))
    return size if isinstance(size, int) else 0


def bodies(eqn: JaxprEqn) -> tuple[Any, ...]:
    """Return the closed jaxprs of a primitive in `BODIES`."""
    held = eqn.params[BODIES[eqn.primitive.name]]
    return held if isinstance(held, tuple) else (held,)


def scan_parts(step: Step) -> tuple[int, int]:
    """Return how many operands the steps of a `scan` share, and how many they carry."""
    (body,) = bodies(step.eqn)
    whole, carried = (
        sum(aval.shape == node.shape for aval, node in zip(avals, nodes, strict=True))
        for avals, nodes in ((body.in_avals, step.operands), (body.out_avals, step.results))
    )
    return whole - carried, carried


def added(old: Node, new: Node) -> Node:
    """Return what is added to `old` to give `new`. Without such a step, return `old`."""
    step = new.step
    if step is None or step.name not in ("add", "add_any") or old not in step.operands:
        return old
    other = step.operands[1 - step.operands.index(old)]
    return other if other.shape == new.shape else old


def with_bodies(eqn: JaxprEqn, new: tuple[Any, ...]) -> Any:
    """Undo `bodies`."""
    key = BODIES[eqn.primitive.name]
    return eqn.replace(
        params={**eqn.params, key: new if type(eqn.params[key]) is tuple else new[0]}
    )


def without_constants(jaxpr: Any) -> Any:
    """Return a jaxpr that takes its constants as its first arguments."""
    given, info = [*jaxpr.constvars, *jaxpr.invars], jaxpr.debug_info.with_unknown_names()
    return Jaxpr([], given, jaxpr.outvars, jaxpr.eqns, jaxpr.effects, info)


def flatten(closed: Any, opened: Opener) -> tuple[list[Node], list[Step], list[Node]]:
    """Return the inputs, the live steps and the outputs."""
    steps: list[Step] = []
    inputs = [Node(var.aval) for var in closed.jaxpr.invars]
    outputs = inline(closed, inputs, steps, opened)
    return inputs, live_steps(steps, outputs), outputs


def live_steps(steps: list[Step], outputs: list[Node]) -> list[Step]:
    """Return the steps that have effects, or that the outputs need."""
    live, kept = set(outputs), []
    for step in reversed(steps):
        if step.eqn.effects or not live.isdisjoint(step.results):
            live.update(step.operands)
            kept.append(step)
    return kept[::-1]


def inline(closed: Any, inputs: list[Node], steps: list[Step], opened: Opener) -> list[Node]:
    """Add a closed jaxpr's steps to a list, and return its outputs."""
    jaxpr = closed.jaxpr
    nodes = dict(zip(jaxpr.invars, inputs, strict=True))
    for var, constant in zip(jaxpr.constvars, closed.consts, strict=True):
        nodes[var] = Node(var.aval, known=constant)

    def node(atom: Any) -> Node:
        return Node(atom.aval, known=atom.val) if isinstance(atom, Literal) else nodes[atom]

    for eqn in jaxpr.eqns:
        operands = list(map(node, eqn.invars))
        if (inner := opened(eqn)) is not None:
            results = inline(inner, operands, steps, opened)
        else:
            step = Step(eqn, operands, [])
            results = step.results = [Node(var.aval, step) for var in eqn.outvars]
            steps.append(step)
        nodes.update(zip(eqn.outvars, results, strict=True))
    return list(map(node, jaxpr.outvars))
