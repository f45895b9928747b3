"""Derives a primitive's backward and forward steps, as primitives, from JAX's derivatives."""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import jax
import jax.numpy as jnp

from jtransforms.base.subsets import Mask, chosen, merged, spread
from jtransforms.base.types import Spec, Value
from jtransforms.core import values
from jtransforms.core.primitive import Primitive, as_tuple, freeze, has_derivative
from jtransforms.xla.meshes import varying_alike


def needed_operands(op: Primitive, operands: Sequence[Value], tracked: Mask) -> tuple[Value, ...]:
    """Replace the operands that the derivative does not read by their `Spec`s."""
    if op.linear:
        dropped: Sequence[bool] = [has_derivative(operand) for operand in operands]
    elif op.multilinear and sum(tracked) == 1:
        dropped = tracked
    else:
        return tuple(operands)
    return tuple(
        Spec(operand.shape, operand.dtype) if drop else operand
        for operand, drop in zip(operands, dropped, strict=True)
    )


@dataclass(slots=True)
class Pullback:
    """The backward function of one call of a primitive. It holds no values."""

    op: Primitive
    static: dict[str, Any]
    wanted: Mask

    def __call__(self, saved: tuple[Value, ...], cotangents: Sequence[Value]) -> Sequence[Value]:
        """Return a cotangent, or `None`, for each operand."""
        op = self.op
        if op.vjp is not None:
            result: Sequence[Value] = op.vjp(saved, cotangents, self.wanted, **self.static)
            if result is not NotImplemented:
                return result
        present = tuple(cotangent is not None for cotangent in cotangents)
        operands = saved[: len(self.wanted)]
        step = _derivative(op, self.static, operands, True, self.wanted, present)
        return spread(step.apply(operands, cotangents), self.wanted)


def pushforward(
    op: Primitive,
    operands: Sequence[Value],
    tangents: Sequence[Value],
    outputs: Sequence[Value],
    static: dict[str, Any],
) -> Sequence[Value]:
    """Return a tangent, or `None`, for each output."""
    if op.jvp is not None:
        result: Sequence[Value] = op.jvp(operands, tangents, **static)
        if result is not NotImplemented:
            return result
    if op.multilinear:
        terms = [
            op(*operands[:position], tangent, *operands[position + 1 :], **static)
            for position, tangent in enumerate(tangents)
            if tangent is not None
        ]
        return (functools.reduce(values.accumulate, terms),)
    tracked = tuple(tangent is not None for tangent in tangents)
    inexact = tuple(map(has_derivative, outputs))
    needed = needed_operands(op, operands, tracked)
    step = _derivative(op, static, needed, False, tracked, inexact)
    return spread(step.apply(needed, tangents), inexact)


class Derivative(Primitive):
    """The derivative of a primitive's chosen outputs by its chosen inputs, from JAX's of its kernel.

    Its operands are the primitive's, less those that `specs` stand for, and then the seeds: the
    outputs' cotangents if it `is_backward`, and else the inputs' tangents.
    """

    def __init__(
        self,
        of: Primitive,
        static: dict[str, Any],
        specs: tuple[Spec | None, ...],
        is_backward: bool,
        inputs: Mask,
        outputs: Mask,
    ) -> None:
        super().__init__(
            f"{of.name}_{'vjp' if is_backward else 'jvp'}", self._differentiate, linear=of.linear
        )
        self.of, self.static, self.specs = of, static, specs
        self.is_backward, self.inputs, self.outputs = is_backward, inputs, outputs

    def _differentiate(self, *args: Value) -> tuple[jax.Array, ...]:
        given, forward = iter(args), self.of.specialized(self.static)
        filled = [next(given) if spec is None else jnp.zeros(*spec) for spec in self.specs]
        primals, seeds = varying_alike(filled, tuple(given))

        def restricted(*varied: Value) -> tuple[jax.Array, ...]:
            return chosen(as_tuple(forward(*merged(primals, self.inputs, varied))), self.outputs)

        differentiate = _vjp_kernel if self.is_backward else _jvp_kernel
        return differentiate(restricted, chosen(primals, self.inputs), tuple(seeds))

    def at(self, operands: Sequence[Value], static: dict[str, Any]) -> Derivative:
        """Return the same derivative of another call of the primitive."""
        return _derivative(self.of, static, operands, self.is_backward, self.inputs, self.outputs)

    def apply(self, operands: Sequence[Value], seeds: Sequence[Value]) -> tuple[Value, ...]:
        """Bind it to the operands that are no `Spec`s, and the seeds that are present."""
        kept = [operand for operand in operands if type(operand) is not Spec]
        result: tuple[Value, ...] = self(*kept, *[seed for seed in seeds if seed is not None])
        return result


def _derivative(
    op: Primitive, static: dict[str, Any], operands: Sequence[Value], *which: Any
) -> Derivative:
    specs = tuple([operand if type(operand) is Spec else None for operand in operands])
    key = (freeze(static), specs, which)
    step: Derivative | None = op.derived.get(key)
    if step is None:
        step = op.derived[key] = Derivative(op, static, specs, *which)
    return step


def _vjp_kernel(
    function: Callable[..., Any], primals: tuple[Value, ...], cotangents: tuple[Value, ...]
) -> tuple[jax.Array, ...]:
    # PyTorch's complex gradients are the conjugates of JAX's.
    pull = jax.vjp(function, *primals)[1]
    return tuple(g.conj() for g in pull(tuple(g.conj() for g in cotangents)))


def _jvp_kernel(
    function: Callable[..., Any], primals: tuple[Value, ...], tangents: tuple[Value, ...]
) -> tuple[jax.Array, ...]:
    return tuple(jax.jvp(function, primals, tangents)[1])
