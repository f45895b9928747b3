"""Run a list of steps."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp

from jtransforms.xla.factoring import evaluation
from jtransforms.xla.factoring.factors import Reader
from jtransforms.xla.factoring.forms import Form
from jtransforms.xla.steps import Node, Step, bind
from jtransforms.xla.steps import run as run_steps


def run(
    inputs: list[Node],
    steps: list[Step],
    shortcuts: dict[Step, Form],
    outputs: list[Node],
    *arguments: Any,
) -> list[Any]:
    """Run steps, computing a form in place of each one in `shortcuts`."""

    def compute(step: Step, read: Callable[[Node], Any]) -> Sequence[Any]:
        if step in shortcuts:
            return [_compute(shortcuts[step], read, step.results[0].aval.dtype)]
        return bind(step.eqn, [*map(read, step.operands)])

    return run_steps(inputs, steps, outputs, arguments, compute)


def working_type(form: Form, dtype: Any) -> Any:
    """Return single precision at least, so that half precision is rounded once, at the end."""
    leaves = [node for part in evaluation.sums_in(form) for node in part.leaves]
    is_double = jnp.float64 in (dtype, *(node.aval.dtype for node in leaves))
    return jnp.float64 if is_double else jnp.float32


def _compute(form: Form, read: Callable[[Node], Any], dtype: Any) -> jax.Array:
    reader = Reader(read, working_type(form, dtype))
    return jax.lax.convert_element_type(evaluation.compute(form, reader), dtype)
