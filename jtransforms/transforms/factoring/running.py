"""Run a list of steps."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp

from jtransforms.transforms.factoring import evaluation, sums
from jtransforms.transforms.factoring.factors import Reader
from jtransforms.transforms.factoring.forms import Form
from jtransforms.transforms.factoring.steps import Node, Step


def run(
    inputs: list[Node],
    steps: list[Step],
    shortcuts: dict[Step, Form],
    outputs: list[Node],
    *arguments: Any,
) -> list[Any]:
    """Run steps, computing a form in place of each one in `shortcuts`."""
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


def working_type(form: Form, dtype: Any) -> Any:
    """Return single precision at least, so that half precision is rounded once, at the end."""
    leaves = [node for part in evaluation.sums_in(form) for node in part.leaves]
    is_double = jnp.float64 in (dtype, *(node.aval.dtype for node in leaves))
    return jnp.float64 if is_double else jnp.float32


def _compute(form: Form, read: Callable[[Node], Any], dtype: Any) -> jax.Array:
    reader = Reader(read, working_type(form, dtype))
    return jax.lax.convert_element_type(evaluation.compute(form, reader), dtype)


def _bind(step: Step, operands: list[Any]) -> Any:
    eqn = sums.squeezed(step.eqn)
    primitive = eqn.primitive
    with eqn.ctx.manager:
        results = primitive.bind(*operands, **primitive.get_bind_params(eqn.params))
    return results if primitive.multiple_results else [results]
