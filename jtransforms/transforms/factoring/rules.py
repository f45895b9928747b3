"""The form of each primitive's result, given the forms of its operands."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.core import Tracer

from jtransforms.transforms.factoring import forms, terms
from jtransforms.transforms.factoring.forms import Form, Sum
from jtransforms.transforms.factoring.steps import GROWTH, Node, Step
from jtransforms.transforms.factoring.terms import Term, Unfactorable

#: A rule gets a step and the form of each operand, which for a built one is a single factor.
Rule = Callable[..., Form]
RULES: dict[str, Rule] = {}
#: Primitives that only move elements, and that XLA does for nothing.
MOVES = frozenset(["broadcast_in_dim", "reshape", "squeeze", "transpose", "copy"])


def _rule(*names: str) -> Callable[[Rule], Rule]:
    def register(rule: Rule) -> Rule:
        RULES.update(dict.fromkeys(names, rule))
        return rule

    return register


def built(node: Node) -> Form:
    """Return the form of an array that exists. If it is a broadcast, only its source is a factor."""
    moves = []
    source = node
    while source.step is not None and source.step.name in MOVES:
        moves.append(source.step)
        source = source.step.operands[0]
    while moves and moves[-1].results[0].size == source.size:
        source = moves.pop().results[0]
    form: Form = Sum((terms.whole(source),))
    try:
        for step in reversed(moves):
            form = RULES[step.name](step, form)
    except Unfactorable:
        return Sum((terms.whole(node),))
    return form


def _number(node: Node) -> Any:
    """Return an array's value if it is one number that is known while tracing, or else `None`."""
    is_number = node.known is not None and not node.shape and not isinstance(node.known, Tracer)
    return np.asarray(node.known).item() if is_number else None


def _is_zero(node: Node) -> bool:
    while node.step is not None and node.step.name in (*MOVES, "convert_element_type"):
        node = node.step.operands[0]
    return bool(_number(node) == 0)


def operands_of(step: Step) -> list[Node]:
    """Return a step's operands, less an absolute value that the step goes on to square."""
    inner = step.operands[0].step
    if inner is None or step.name not in ("square", "integer_pow") or _power(step) != 2:
        return step.operands
    calls = inner.eqn.params["call_jaxpr"].eqns if inner.name == "custom_jvp_call" else [inner.eqn]
    is_abs = [eqn.primitive.name for eqn in calls] == ["abs"] and len(inner.operands) == 1
    return inner.operands if is_abs and len(inner.results) == 1 else step.operands


def _power(step: Step) -> int:
    return int(step.eqn.params.get("y", 2))


def _full(step: Step, form: Form) -> Form:
    """Broadcast an operand of an elementwise step to the shape of the result."""
    return forms.broadcast(form, step.results[0].shape, range(len(form.shape)))


def _single(form: Form) -> Term:
    """Return the term of a form that is one array, perhaps broadcast."""
    form = forms.as_sum(form)
    if form.can_cancel or len(form.terms[0].factors) > 1:
        raise Unfactorable
    return form.terms[0]


@_rule("copy", "convert_element_type")
def _same(step: Step, x: Form) -> Form:
    return x


@_rule("stop_gradient")
def _stop_gradient(step: Step, x: Form) -> Form:
    return forms.each_term(x, lambda term: terms.each_factor(term, lax.stop_gradient))


@_rule("transpose")
def _transpose(step: Step, x: Form) -> Form:
    return forms.transpose(x, step.eqn.params["permutation"])


@_rule("reshape", "squeeze")
def _reshape(step: Step, x: Form) -> Form:
    if step.name == "reshape" and step.eqn.params["dimensions"] is not None:
        x = forms.transpose(x, step.eqn.params["dimensions"])
    return forms.reshape(x, step.results[0].shape)


@_rule("broadcast_in_dim")
def _broadcast(step: Step, x: Form) -> Form:
    dims = [int(dim) for dim in step.eqn.params["broadcast_dimensions"]]
    if dims != sorted(dims):
        raise Unfactorable
    return forms.broadcast(x, step.results[0].shape, dims)


@_rule("slice")
def _slice(step: Step, x: Form) -> Form:
    params = step.eqn.params
    if any(stride != 1 for stride in params["strides"] or ()):
        raise Unfactorable
    for axis, bounds in enumerate(
        zip(params["start_indices"], params["limit_indices"], strict=True)
    ):
        x = forms.narrow(x, axis, int(bounds[0]), int(bounds[1]))
    return x


@_rule("dynamic_slice")
def _dynamic_slice(step: Step, x: Form, *starts: Form) -> Form:
    for axis, length in enumerate(step.results[0].shape):
        if (last := x.shape[axis] - length) == 0:
            continue
        node = step.operands[1 + axis]
        if (start := _number(node)) is None:
            x = forms.narrow_at(x, axis, node, length)
        else:
            start = min(max(start, 0), last)
            x = forms.narrow(x, axis, start, start + length)
    return x


@_rule("concatenate")
def _concatenate(step: Step, *parts: Form) -> Form:
    return forms.concatenate(parts, int(step.eqn.params["dimension"]))


@_rule("stack")
def _stack(step: Step, *parts: Form) -> Form:
    axis, shape = int(step.eqn.params["axis"]), parts[0].shape
    shape = (*shape[:axis], 1, *shape[axis:])
    return forms.concatenate([forms.reshape(part, shape) for part in parts], axis)


@_rule("neg")
def _negate(step: Step, x: Form) -> Form:
    return forms.blockwise(lambda part: forms.as_sum(part).each(terms.negate), x)


@_rule("add", "add_any", "sub")
def _add(step: Step, x: Form, y: Form) -> Form:
    x, y = _full(step, x), _full(step, y)
    if step.name == "sub":
        y = _negate(step, y)
    for node, form, other in zip(step.operands, (x, y), (y, x), strict=True):
        if _is_zero(node):
            return other
        if isinstance(form, Sum) and any(t.stored >= math.prod(t.shape) for t in form.terms):
            raise Unfactorable  # an array of this size exists already
    return forms.blockwise(forms.add, x, y)


@_rule("mul")
def _multiply(step: Step, x: Form, y: Form) -> Form:
    if any(node.aval.dtype != step.results[0].aval.dtype for node in step.operands):
        raise Unfactorable
    return forms.blockwise(forms.multiply, _full(step, x), _full(step, y))


@_rule("div")
def _divide(step: Step, x: Form, y: Form) -> Form:
    return _multiply(step, x, Sum((terms.each_factor(_single(y), lax.reciprocal),)))


@_rule("square", "integer_pow")
def _square(step: Step, x: Form) -> Form:
    power = _power(step)
    if power not in (1, 2):
        raise Unfactorable
    return x if power == 1 else forms.blockwise(forms.multiply, x, x)


@_rule("select_n")
def _select(step: Step, condition: Form, *cases: Form) -> Form:
    if step.operands[0].aval.dtype != jnp.bool_:
        raise Unfactorable
    holds = _single(_full(step, condition))
    masks = terms.each_factor(holds, lax.bitwise_not), holds
    parts = [
        forms.blockwise(_mask, case, Sum((mask,)))
        for node, case, mask in zip(step.operands[1:], cases, masks, strict=False)
        if not _is_zero(node)
    ]
    if len(cases) != 2 or not parts:
        raise Unfactorable
    return functools.reduce(functools.partial(forms.blockwise, forms.add), parts)


def _mask(x: Form, condition: Form) -> Form:
    return forms.each_term(x, lambda term: terms.mask(term, _single(condition)))


@_rule("reduce_sum")
def _sum(step: Step, x: Form) -> Form:
    return forms.total(x, tuple(sorted(map(int, step.eqn.params["axes"]))))


@_rule("dot_general")
def _dot(step: Step, x: Form, y: Form) -> Form:
    summed, batch = step.eqn.params["dimension_numbers"]
    if not all(jnp.issubdtype(node.aval.dtype, jnp.floating) for node in step.operands):
        raise Unfactorable

    def ordered(form: Form, side: int) -> Any:
        first = [*map(int, batch[side]), *map(int, summed[side])]
        return forms.transpose(form, first + [a for a in range(len(form.shape)) if a not in first])

    return forms.contract(ordered(x, 0), ordered(y, 1), len(batch[0]), len(summed[0]))


def is_worth_keeping(form: Form) -> bool:
    """Return whether the result of a reduction is still much larger than its factors."""
    if isinstance(form, forms.Blocks):
        kinds = Sum | forms.Blocks
        return all(isinstance(p, kinds) for p in form.parts) and any(
            map(is_worth_keeping, form.parts)
        )
    return isinstance(form, Sum) and math.prod(form.shape) >= GROWTH * form.stored
