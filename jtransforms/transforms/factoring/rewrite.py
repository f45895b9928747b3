"""Run a jaxpr, computing from factors the reductions for which that pays."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax.extend.core import jaxpr_as_fun

from jtransforms.transforms.factoring import evaluation, plan
from jtransforms.transforms.factoring.factors import Reader
from jtransforms.transforms.factoring.forms import Form
from jtransforms.transforms.factoring.steps import (
    BODIES,
    Node,
    Step,
    bodies,
    flatten,
    has_large_product,
)


def factored(closed: Any) -> Callable[..., list[Any]]:
    """Return a closed jaxpr as a function, like `jaxpr_as_fun`, that avoids its large products."""
    return _rewritten(closed) or jaxpr_as_fun(closed)


def _rewritten(closed: Any) -> Callable[..., list[Any]] | None:
    """Return `None` if there is nothing to gain."""
    if not has_large_product(closed.jaxpr):
        return None
    inputs, steps, outputs = flatten(closed)
    steps, shortcuts = plan.choose(steps, outputs)
    changed = [_rewrite_bodies(step) for step in steps if step.name in BODIES]
    if not (shortcuts or any(changed)):
        return None
    return functools.partial(_run, inputs, steps, shortcuts, outputs)


def _rewrite_bodies(step: Step) -> bool:
    """Rewrite the jaxprs that a call, a branch or a loop runs. Return whether any changed."""
    old, key = bodies(step.eqn), BODIES[step.name]
    functions = [None if body.effects else _rewritten(body) for body in old]
    if not any(functions):
        return False
    new = tuple(
        jax.make_jaxpr(function)(*body.in_avals) if function else body
        for function, body in zip(functions, old, strict=True)
    )
    if any(body.consts for body in new):  # the primitives take these as operands
        return False
    held = new if isinstance(step.eqn.params[key], tuple) else new[0]
    step.eqn = step.eqn.replace(params={**step.eqn.params, key: held})
    return True


def _run(
    inputs: list[Node],
    steps: list[Step],
    shortcuts: dict[Step, Form],
    outputs: list[Node],
    *arguments: Any,
) -> list[Any]:
    values = dict(zip(inputs, arguments, strict=True))

    def read(node: Node) -> Any:
        return values[node] if node.known is None else node.known

    with jax.debug_nans(False):  # as in `jaxpr_as_fun`: kernels make NaNs and then discard them
        for step in steps:
            if step in shortcuts:
                results = [_compute(shortcuts[step], read, step.results[0].aval.dtype)]
            else:
                results = _bind(step, [*map(read, step.operands)])
            values.update(zip(step.results, results, strict=True))
    return [*map(read, outputs)]


def _compute(form: Form, read: Callable[[Node], Any], dtype: Any) -> jax.Array:
    """Compute in single precision at least, so that half precision is rounded once, at the end."""
    leaves = [node for part in evaluation.sums_in(form) for node in part.leaves]
    is_double = jnp.float64 in (dtype, *(node.aval.dtype for node in leaves))
    reader = Reader(read, jnp.float64 if is_double else jnp.float32)
    return jax.lax.convert_element_type(evaluation.compute(form, reader), dtype)


def _bind(step: Step, operands: list[Any]) -> Any:
    primitive = step.eqn.primitive
    with step.eqn.ctx.manager:
        results = primitive.bind(*operands, **primitive.get_bind_params(step.eqn.params))
    return results if primitive.multiple_results else [results]
