"""Pointwise sums, products and quotients."""

from __future__ import annotations

from typing import Any

import jax
import jax.numpy as jnp

from jtransforms.base import dtypes
from jtransforms.base.dtypes import BOOLEAN, FLOATING, INTEGRAL, DType
from jtransforms.base.promotion import Promotion, promote_types
from jtransforms.base.types import Spec
from jtransforms.core import checks
from jtransforms.core.derivatives import Pullback, pushforward
from jtransforms.dispatch.apply import result_type
from jtransforms.dispatch.elementwise import (
    NUMERIC,
    REAL,
    Numbers,
    Pointwise,
    binary,
    unary,
    with_slopes,
)
from jtransforms.dispatch.operator import METHODS, Factor, Operand, alias, attach, operator
from jtransforms.dispatch.tags import ARITHMETIC, DIVIDING, POINTWISE
from jtransforms.ops.basics import affine
from jtransforms.tensors import access
from jtransforms.tensors.tensor import Tensor


def _floor_divide(x: jax.Array, y: jax.Array) -> jax.Array:
    x, y = jax.lax.stop_gradient((x, y))
    floored = jnp.floor_divide(x, y)
    if jnp.issubdtype(x.dtype, jnp.integer):
        return floored
    # The true quotient supplies the infinities of x / 0 and the sign of a zero.
    return jnp.where(y == 0, x / y, jnp.where(floored == 0, jnp.copysign(0, x / y), floored))


def _trunc_divide(x: jax.Array, y: jax.Array) -> jax.Array:
    x, y = jnp.broadcast_arrays(*jax.lax.stop_gradient((x, y)))
    return jnp.trunc(jax.lax.div(x, y))


def _gcd(x: jax.Array, y: jax.Array) -> jax.Array:
    # `jnp.gcd` may never return for a type's minimum, whose magnitude fits only when unsigned.
    unsigned = f"uint{8 * x.dtype.itemsize}"
    return jnp.gcd(jnp.abs(x).astype(unsigned), jnp.abs(y).astype(unsigned)).astype(x.dtype)


def _lcm(x: jax.Array, y: jax.Array) -> jax.Array:
    divisor = _gcd(x, y)
    return jnp.abs(x // jnp.where(divisor == 0, 1, divisor) * y)


def _lerp(start: jax.Array, end: jax.Array, weight: jax.Array) -> jax.Array:
    # Stepping from the nearer end makes the weights 0 and 1 exact.
    is_near_start = jnp.abs(weight) < 0.5
    step = jnp.where(is_near_start, weight, weight - 1)
    return jnp.where(is_near_start, start, end) + step * (end - start)


add_p = Pointwise("add", jnp.add, linear=True)
sub_p = Pointwise("sub", jnp.subtract, linear=True)
mul_p = Pointwise("mul", jnp.multiply, multilinear=True)
add_scaled_p = Pointwise("add_scaled", lambda x, y, alpha: x + alpha * y, linear=True)
sub_scaled_p = Pointwise("sub_scaled", lambda x, y, alpha: x - alpha * y, linear=True)
div_p = Pointwise("div", jnp.true_divide, Promotion.INT_TO_FLOAT)
floor_divide_p = Pointwise("floor_divide", _floor_divide, accepts=REAL, differentiable=False)
trunc_divide_p = Pointwise("trunc_divide", _trunc_divide, accepts=REAL, differentiable=False)
remainder_p = Pointwise("remainder", jnp.remainder, accepts=REAL, widen=False)
fmod_p = Pointwise("fmod", jnp.fmod, accepts=REAL, widen=False)
addcmul_p = Pointwise("addcmul", lambda x, a, b, value: x + value * a * b, accepts=NUMERIC)
addcdiv_p = Pointwise("addcdiv", lambda x, a, b, value: x + value * a / b)
lerp_p = Pointwise("lerp", _lerp, accepts=(FLOATING, dtypes.COMPLEX))

# JAX's slope in the divisor squares it first, so `0 / 1e-30` would have a NaN gradient. A twin
# supplies the derivatives, which leaves the division itself one plain operation in a jaxpr.
_divide = with_slopes(
    jnp.true_divide, lambda t, _, x, y: t / y, lambda t, _, x, y: t / y * -(x / y)
)
sloped_div_p = Pointwise("sloped_div", _divide)
div_p.is_restated, div_p.restated_as = True, sloped_div_p
div_p.vjp = lambda xs, gs, wanted, dtype: Pullback(sloped_div_p, {"dtype": dtype}, wanted)(xs, gs)
div_p.jvp = lambda xs, ts, dtype: pushforward(
    sloped_div_p, xs, ts, [Spec((), dtype)], {"dtype": dtype}
)

neg = unary(
    "neg", jnp.negative, "Return `-input`.", Promotion.DEFAULT,
    dunder="neg", accepts=NUMERIC, linear=True,
)  # fmt: skip
reciprocal = unary("reciprocal", jnp.reciprocal, "Return `1 / input`.")
square = unary("square", jnp.square, "Return each element squared.", Promotion.BOOL_TO_LONG)
gcd = binary("gcd", _gcd, "Return the greatest common divisors.", accepts=(INTEGRAL,))
lcm = binary("lcm", _lcm, "Return the least common multiples.", accepts=(INTEGRAL,))


def _scaled(op: Pointwise, name: str, input: Operand, other: Operand, alpha: Factor) -> Tensor:
    dtype, category = result_type(input, other), result_type(alpha).category
    if category > max(dtype.category, INTEGRAL) or category == BOOLEAN != dtype.category:
        shown = "" if isinstance(alpha, Tensor) else f"={alpha!r}"
        raise RuntimeError(
            f"{name}: alpha{shown} is of type {result_type(alpha)}, which cannot scale a "
            f"result of type {dtype}. Convert alpha or the operands."
        )
    return op.on(input, other, alpha, dtype=dtype)


@operator(inplace=True, dunder="add", tags=ARITHMETIC)
def add(input: Operand, other: Operand, *, alpha: Factor = 1) -> Tensor:
    """Return `input + alpha * other`."""
    if type(alpha) is int and alpha == 1:
        tensor, number = (other, input) if type(input) is int else (input, other)
        return affine.noted(add_p.on(input, other), tensor, 1, number)
    return _scaled(add_scaled_p, "add", input, other, alpha)


def _scaling(op: Pointwise, input: Operand, other: Operand) -> Tensor:
    """Multiply or divide. A subnormal number would be rounded up, so it is applied in 64 bits."""
    number = other if isinstance(input, Tensor) else input
    if type(number) is not float or not dtypes.is_subnormal(number, dtypes.float32):
        return op.on(input, other)
    dtype = result_type(input, other)
    return op.on(input, other, dtype=promote_types(dtype, dtypes.float64)).to(dtype)


@operator(inplace=True, dunder="mul", tags=ARITHMETIC)
def mul(input: Operand, other: Operand) -> Tensor:
    """Return `input * other`."""
    tensor, number = (other, input) if type(input) is int else (input, other)
    return affine.noted(_scaling(mul_p, input, other), tensor, number, 0)


def _is_boolean(operand: Any) -> bool:
    if isinstance(operand, Tensor):
        return operand._layout.dtype is dtypes.bool
    return type(operand) is bool


@operator(inplace=True, dunder="sub", tags=ARITHMETIC)
def sub(input: Operand, other: Operand, *, alpha: Factor = 1) -> Tensor:
    """Return `input - alpha * other`."""
    if _is_boolean(input) or _is_boolean(other):
        raise NotImplementedError(
            "sub: subtraction with a bool operand is not supported. Use ~ to invert a mask, "
            "^ to compare two, or convert it with .to()."
        )
    if type(alpha) is int and alpha == 1:
        result = sub_p.on(input, other)
        if type(other) is int:
            return affine.noted(result, input, 1, -other)
        return affine.noted(result, other, -1, input)
    return _scaled(sub_scaled_p, "sub", input, other, alpha)


@operator(method=False, tags=POINTWISE)
def rsub(input: Operand, other: Operand, alpha: Factor = 1) -> Tensor:
    """Return `other - alpha * input`."""
    Numbers.SECOND.check("rsub", input, other)
    return sub(other, input, alpha=alpha)


@operator(dunder="pos", tags=POINTWISE)
def positive(input: Tensor) -> Tensor:
    """Return the tensor itself."""
    if input.dtype is dtypes.bool:
        raise RuntimeError("positive: the + operator is not supported on a bool tensor")
    return input


def _divide_exactly(op: Pointwise, input: Operand, other: Operand) -> Tensor:
    """Apply a division that keeps integers, where a zero divisor has no answer."""
    dtype: DType = result_type(input, other)
    result = op.on(input, other, dtype=dtype)
    if dtype.category == INTEGRAL and 0 not in result.shape:
        message = f"{op.name}: ZeroDivisionError: an integer divisor is 0. Mask it, or use floats."
        if isinstance(other, Tensor):
            divisor = access.read(other)
            checks.check(divisor, lambda y: y.astype(dtype.dtype) == 0, RuntimeError, message)
        elif int(other.real) % 2 ** (8 * dtype.itemsize) == 0:
            raise RuntimeError(message)
    return result


@operator(inplace=True, dunder="truediv", tags=ARITHMETIC + DIVIDING)
def div(input: Operand, other: Operand, *, rounding_mode: str | None = None) -> Tensor:
    """Return `input / other`, rounded if `rounding_mode` is "trunc" or "floor"."""
    if rounding_mode is None:
        return _scaling(div_p, input, other)
    if rounding_mode not in ("trunc", "floor"):
        raise RuntimeError(
            f"div: rounding_mode must be None, 'trunc' or 'floor', got {rounding_mode!r}"
        )
    op = floor_divide_p if rounding_mode == "floor" else trunc_divide_p
    return _divide_exactly(op, input, other)


@operator(inplace=True, tags=ARITHMETIC)
def true_divide(input: Operand, other: Operand) -> Tensor:
    """Return `input / other`."""
    return _scaling(div_p, input, other)


@operator(inplace=True, dunder="floordiv", tags=DIVIDING)
def floor_divide(input: Operand, other: Operand) -> Tensor:
    """Return `input / other`, rounded down."""
    return _divide_exactly(floor_divide_p, input, other)


@operator(inplace=True, dunder="mod", tags=DIVIDING)
def remainder(input: Operand, other: Operand) -> Tensor:
    """Return the remainder of a division. It has the sign of `other`."""
    Numbers.EITHER.check("remainder", input, other)
    return _divide_exactly(remainder_p, input, other)


@operator(inplace=True, tags=DIVIDING)
def fmod(input: Operand, other: Operand) -> Tensor:
    """Return the remainder of a division. It has the sign of `input`."""
    Numbers.SECOND.check("fmod", input, other)
    return _divide_exactly(fmod_p, input, other)


@operator(inplace=True, tags=ARITHMETIC)
def addcmul(input: Tensor, tensor1: Tensor, tensor2: Tensor, *, value: Factor = 1) -> Tensor:
    """Return `input + value * tensor1 * tensor2`."""
    return addcmul_p.on(input, tensor1, tensor2, value, dtype=result_type(input, tensor1, tensor2))


@operator(inplace=True, tags=ARITHMETIC)
def addcdiv(input: Tensor, tensor1: Tensor, tensor2: Tensor, *, value: Factor = 1) -> Tensor:
    """Return `input + value * tensor1 / tensor2`."""
    if result_type(tensor1, tensor2).category < FLOATING:
        raise RuntimeError(
            f"addcdiv: integer division ({tensor1.dtype} by {tensor2.dtype}) is not supported. "
            "Convert one of them to a floating-point type."
        )
    return addcdiv_p.on(input, tensor1, tensor2, value, dtype=result_type(input, tensor1, tensor2))


@operator(inplace=True, tags=ARITHMETIC)
def lerp(input: Tensor, end: Tensor, weight: Operand) -> Tensor:
    """Return `input + weight * (end - input)`."""
    for name, operand in (("end", end), ("weight", weight)):
        if not isinstance(operand, Tensor) or (name == "weight" and operand.ndim == 0):
            continue
        if operand.dtype != input.dtype:
            raise RuntimeError(
                f"lerp: expected dtype {input.dtype} for `{name}`, but got {operand.dtype}. "
                "Convert it with .to()."
            )
    dtype = result_type(input, end, weight if isinstance(weight, Tensor) else None)
    return lerp_p.on(input, end, weight, dtype=dtype)


subtract = alias(sub, "subtract")
multiply = alias(mul, "multiply")
divide = alias(div, "divide")
negative = alias(neg, "negative")

for _form in ("", "r", "i"):
    attach(f"__{_form}div__", METHODS[f"__{_form}truediv__"])
