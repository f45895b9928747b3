"""One JAX primitive that holds a jaxpr of ours, wherever JAX takes it.

JAX differentiates, batches and lowers a jaxpr long after it was traced, in the user's 32-bit mode.
The rules here do each in 64-bit mode, and seal what they derive. Lowering, which is the first to know
the device, also restates the steps that XLA would get wrong.
"""

from __future__ import annotations

import enum
import functools
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.extend.core as jex
import jax.numpy as jnp
from jax.core import Tracer
from jax.extend.mlir import ir
from jax.extend.mlir.dialects import stablehlo
from jax.interpreters import ad, batching, mlir

from jtransforms.base.subsets import chosen, merged, spread
from jtransforms.xla import cpu, steps
from jtransforms.xla.arithmetic import Arithmetic
from jtransforms.xla.layouts import with_channels_last
from jtransforms.xla.steps import Node, Step
from jtransforms.xla.tracing import claim_trace, x64


class Place(enum.Enum):
    """What surrounds a sealed jaxpr when XLA compiles it."""

    PROGRAM = "nothing, and the compiler has our options"
    BODY = "the loop or the branch of such a program"
    GUEST = "the user's own JAX code"


sealed_p = jex.Primitive("jtransforms")
sealed_p.multiple_results = True


#: Marks a float32 product of numbers that were stored in 16 bits. A GPU narrows its operands again.
HALF_PRODUCTS = {
    jnp.dtype("float16"): jax.lax.DotAlgorithmPreset.F16_F16_F32,
    jnp.dtype("bfloat16"): jax.lax.DotAlgorithmPreset.BF16_BF16_F32,
}


def traced(function: Callable[..., Any], *arguments: Any) -> tuple[Any, Any]:
    """Return the closed jaxpr of a function that will be sealed, and the structure of its result."""

    def claimed(*given: Any) -> Any:
        claim_trace()
        return function(*given)

    closed, shapes = jax.make_jaxpr(claimed, return_shape=True)(*arguments)
    return closed, jax.tree.structure(shapes)


def sealed(function: Callable[..., Any], place: Place = Place.GUEST) -> Callable[..., Any]:
    """Return a function of pytrees of arrays as one call of the primitive."""

    @functools.wraps(function)
    def call(*arguments: Any) -> Any:
        with x64():
            (closed, structure), leaves = traced(function, *arguments), jax.tree.leaves(arguments)
            if any(isinstance(constant, Tracer) for constant in closed.consts):
                evaluate = functools.partial(jax.core.eval_jaxpr, closed.jaxpr)
                return structure.unflatten(sealed(evaluate, place)(closed.consts, *leaves))
            return structure.unflatten(sealed_p.bind(*leaves, jaxpr=closed, place=place))

    return call


def _types(*operands: Any, jaxpr: Any, place: Place) -> Any:
    return jaxpr.out_avals, jaxpr.effects


def _evaluate(*operands: Any, jaxpr: Any, place: Place) -> Any:
    with x64():
        return jex.jaxpr_as_fun(jaxpr)(*operands)


def _batched(operands: Any, dims: Any, *, jaxpr: Any, place: Place) -> Any:
    results = sealed(jax.vmap(jex.jaxpr_as_fun(jaxpr), tuple(dims)))(*operands)
    return results, [0] * len(results)


def _pushed(primals: Any, tangents: Any, *, jaxpr: Any, place: Place) -> Any:
    varied = [type(tangent) is not ad.Zero for tangent in tangents]
    inexact = [jnp.issubdtype(aval.dtype, jnp.inexact) for aval in jaxpr.out_avals]

    def linearized(*given: Any) -> Any:
        def partial(*some: Any) -> Any:
            results = jex.jaxpr_as_fun(jaxpr)(*merged(given, varied, some))
            return chosen(results, inexact), results

        return jax.linearize(partial, *chosen(given, varied), has_aux=True)[1:]

    push, results = sealed(linearized)(*primals)
    pushed = sealed(lambda push, *seeds: push(*seeds))(push, *chosen(tangents, varied))
    zeros = [ad.Zero(aval.to_tangent_aval()) for aval in jaxpr.out_avals]
    return results, merged(zeros, inexact, pushed)


def _transposed(cotangents: Any, *operands: Any, jaxpr: Any, place: Place) -> Any:
    linear = list(map(ad.is_undefined_primal, operands))
    present = [type(cotangent) is not ad.Zero for cotangent in cotangents]

    def pull(known: Any, seeds: Any) -> Any:
        def partial(*some: Any) -> Any:
            return chosen(jex.jaxpr_as_fun(jaxpr)(*merged(known, linear, some)), present)

        return jax.linear_transpose(partial, *chosen(jaxpr.in_avals, linear))(seeds)

    known = [None if flag else operand for operand, flag in zip(operands, linear, strict=True)]
    return spread(sealed(pull)(known, chosen(cotangents, present)), linear)


def opened(eqn: jex.JaxprEqn) -> Any:
    """Open every plain call. Nothing is differentiated any more."""
    params = eqn.params
    if eqn.primitive.name in ("custom_jvp_call", "custom_vjp_call"):
        return params["call_jaxpr"]
    if eqn.primitive.name == "jit":
        shardings = params["in_shardings"] + params["out_shardings"]
        return (
            None
            if any(isinstance(x, jax.sharding.Sharding) for x in shardings)
            else params["jaxpr"]
        )
    return params["jaxpr"] if eqn.primitive is sealed_p else None


def _with_sealed_bodies(eqn: jex.JaxprEqn, place: Place) -> Any:
    def seal(body: Any) -> Any:
        call = functools.partial(sealed_p.bind, jaxpr=body, place=place)
        return jax.make_jaxpr(call)(*body.in_avals)

    with eqn.ctx.manager:
        if eqn.primitive.name == "remat2":
            body = seal(jex.ClosedJaxpr(eqn.params["jaxpr"], ()))
            return eqn.replace(params={**eqn.params, "jaxpr": body.jaxpr})
        if eqn.primitive.name in steps.BODIES:
            return steps.with_bodies(eqn, tuple(map(seal, steps.bodies(eqn))))
    return eqn


def _constants(listed: Sequence[Step], inputs: Sequence[Node]) -> set[Node]:
    """Return the arrays that are computed from literals and the given inputs alone."""
    found = {node for step in listed for node in step.operands if node.known is not None}
    found.update(inputs)
    for step in listed:
        if found.issuperset(step.operands) and step.name != "optimization_barrier":
            found.update(step.results)
    return found


def _restated(*arguments: Any, jaxpr: Any, place: Place, is_cpu: bool) -> list[Any]:
    """Run a jaxpr, in steps that XLA compiles faithfully."""
    jaxpr = with_channels_last(jaxpr, opened) if is_cpu else jaxpr
    inputs, listed, outputs = steps.flatten(jaxpr, opened)
    is_alone = place is Place.PROGRAM
    # A number that comes from surrounding code may be a literal there.
    numbers = [] if is_alone else [node for node in inputs if node.size == 1]
    is_guest = place is Place.GUEST
    leaving = outputs if is_guest else ()
    arithmetic = Arithmetic(listed, _constants(listed, numbers), leaving, is_cpu)
    constants, stored = _constants(listed, ()), set(inputs if is_alone else ())

    built = cpu.built_for_products(listed) if is_cpu else set()

    def compute(step: Step, read: Callable[[Node], Any]) -> Sequence[Any]:
        operands = list(map(read, step.operands))
        for half, mark in HALF_PRODUCTS.items():
            if step.eqn.params.get("precision") is mark and step.name == "dot_general":
                step.eqn = step.eqn.replace(params=step.eqn.params | {"precision": None})
                if not is_cpu:
                    return steps.bind(step.eqn, [x.astype(half) for x in operands])
        if is_cpu:
            step.eqn = cpu.without_precision(step.eqn)
            operands = cpu.guarded(step, operands, constants, stored)
            if (result := cpu.reduced(step, operands, not is_guest)) is not None:
                return [result]
            if (result := cpu.flattened(step, operands)) is not None:
                return [result]
        step.eqn = _with_sealed_bodies(step.eqn, Place.BODY if is_alone else place)
        results = arithmetic.run(step, operands)
        return [cpu.built(step, *results)] if built.intersection(step.results) else results

    given = list(map(arithmetic.entering, inputs, arguments)) if is_guest else arguments
    return steps.run(inputs, listed, outputs, given, compute)


def _lower(context: Any, *operands: Any, is_cpu: bool, **params: Any) -> Any:
    # The symbolic sizes of an export have the width of the mode, too.
    wide = ir.RankedTensorType.get([], ir.IntegerType.get_signless(64))
    sizes = [stablehlo.convert(wide, size) for size in context.dim_var_values]
    with x64():
        return mlir.lower_fun(functools.partial(_restated, is_cpu=is_cpu, **params))(
            context.replace(dim_var_values=sizes), *operands
        )


sealed_p.def_effectful_abstract_eval(_types)
sealed_p.def_impl(_evaluate)
# Lowering expands the high-level primitives inside, as it does for any function that it traces.
sealed_p.is_high = lambda *operands, **params: False  # type: ignore[method-assign]
batching.primitive_batchers[sealed_p] = _batched
ad.primitive_jvps[sealed_p] = _pushed
ad.primitive_transposes[sealed_p] = _transposed
mlir.register_lowering(sealed_p, functools.partial(_lower, is_cpu=False))
mlir.register_lowering(sealed_p, functools.partial(_lower, is_cpu=True), platform="cpu")
