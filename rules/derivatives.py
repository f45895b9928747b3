"""The batch rule of the backward and forward steps that JAX derives: that of their family."""

from __future__ import annotations

from typing import Any

from jtransforms.base.subsets import chosen
from jtransforms.base.types import Spec, Value
from jtransforms.core import values
from jtransforms.core.batching import Pair, batched_at
from jtransforms.core.derivatives import Derivative

from .helpers import batch_size


def _inherited(step: Derivative, *pairs: Pair) -> Any:
    """Differentiate the call that the family's rule makes for the batch.

    If the examples share a differentiated operand or a seed, that call would need copies of it, so
    the step is left to `jax.vmap`.
    """
    family = step.of.family
    if family is None:
        return NotImplemented
    key = tuple([(bdim, getattr(value, "shape", ())) for value, bdim in pairs])
    if key in step.derived:
        return batched_at(step.derived[key](*[pair.value for pair in pairs]), 0)
    if any(pair.bdim for pair in pairs):
        return NotImplemented
    size = batch_size(*pairs)
    given = iter(pairs)
    primals = [
        next(given) if spec is None else Pair(Spec((size, *spec.shape), spec.dtype), 0)
        for spec in step.specs
    ]
    seeds, varied = list(given), chosen(primals, step.inputs)
    if any(pair.bdim is None for pair in (*varied, *seeds)):
        return NotImplemented
    rank = max(len(pair.shape) for pair in primals)
    if any(spec is not None and len(spec.shape) < rank for spec in step.specs):
        return NotImplemented  # a `Spec` cannot be reshaped

    def differentiate(*operands: Value, **static: Any) -> tuple[Value, ...]:
        batched, arrays = step.at(operands, static), [seed.value for seed in seeds]
        if all(operand is pair.value for operand, pair in zip(operands, primals, strict=True)):
            step.derived[key] = batched  # the next call like this one need not ask the family
        if step.is_backward:
            gradients = batched.apply(operands, arrays)
            return tuple(map(values.reshape, gradients, (pair.value.shape for pair in varied)))
        shapes = (operand.shape for operand in chosen(operands, step.inputs))
        return batched.apply(operands, list(map(values.reshape, arrays, shapes)))

    return family(differentiate, primals, step.static)


Derivative.batch_rule = _inherited
