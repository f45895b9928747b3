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
        step, kept = _derived(_vjp_kernel, op, self.static, operands, self.wanted, present)
        return spread(step(*kept, *(g for g in cotangents if g is not None)), self.wanted)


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
    step, kept = _derived(_jvp_kernel, op, static, needed, tracked, inexact)
    return spread(step(*kept, *(t for t in tangents if t is not None)), inexact)


def _derived(
    differentiate: Callable[..., tuple[jax.Array, ...]],
    op: Primitive,
    static: dict[str, Any],
    operands: Sequence[Value],
    inputs: Mask,
    outputs: Mask,
) -> tuple[Primitive, list[Value]]:
    """Return the derivative of the chosen outputs by the chosen inputs, and its first operands."""
    specs = tuple(operand if type(operand) is Spec else None for operand in operands)
    kept = [operand for operand in operands if type(operand) is not Spec]
    key = (differentiate, freeze(static), specs, inputs, outputs)
    step = op.derived.get(key)
    if step is None:
        forward, count = op.specialized(static), len(kept)

        def kernel(*args: Value) -> tuple[jax.Array, ...]:
            given = iter(args)
            filled = [next(given) if spec is None else jnp.zeros(*spec) for spec in specs]
            primals, seeds = varying_alike(filled, args[count:])

            def restricted(*varied: Value) -> tuple[jax.Array, ...]:
                return chosen(as_tuple(forward(*merged(primals, inputs, varied))), outputs)

            return differentiate(restricted, chosen(primals, inputs), tuple(seeds))

        name = f"{op.name}{differentiate.__name__.removesuffix('_kernel')}"
        step = op.derived[key] = Primitive(name, kernel, linear=op.linear)
    return step, kept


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
