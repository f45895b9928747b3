"""Pointwise arithmetic."""

from __future__ import annotations

import jax.numpy as jnp

from jtransforms.core.operator import Operand, operator
from jtransforms.core.promotion import Promotion
from jtransforms.core.tensor import Tensor
from jtransforms.ops.elementwise import POINTWISE, Pointwise, unary

__all__ = ["add", "cos", "div", "eq", "gt", "lt", "mul", "neg", "sin", "square", "sub", "tanh"]

add_p = Pointwise("add", jnp.add, linear=True)
sub_p = Pointwise("sub", jnp.subtract, linear=True)
mul_p = Pointwise("mul", jnp.multiply, multilinear=True)
div_p = Pointwise("div", jnp.true_divide, Promotion.INT_TO_FLOAT)
neg_p = Pointwise("neg", jnp.negative, linear=True)
eq_p = Pointwise("eq", jnp.equal, differentiable=False)
gt_p = Pointwise("gt", jnp.greater, differentiable=False)
lt_p = Pointwise("lt", jnp.less, differentiable=False)

sin = unary("sin", jnp.sin, "Return the sine of each element.")
cos = unary("cos", jnp.cos, "Return the cosine of each element.")
tanh = unary("tanh", jnp.tanh, "Return the hyperbolic tangent of each element.")
square = unary("square", jnp.square, "Return each element squared.", Promotion.BOOL_TO_LONG)


@operator(inplace=True, dunder="add", tags=POINTWISE)
def add(input: Operand, other: Operand) -> Tensor:
    """Return `input + other`."""
    return add_p.on(input, other)


@operator(inplace=True, dunder="sub", tags=POINTWISE)
def sub(input: Operand, other: Operand) -> Tensor:
    """Return `input - other`."""
    return sub_p.on(input, other)


@operator(inplace=True, dunder="mul", tags=POINTWISE)
def mul(input: Operand, other: Operand) -> Tensor:
    """Return `input * other`."""
    return mul_p.on(input, other)


@operator(inplace=True, dunder="truediv", tags=POINTWISE)
def div(input: Operand, other: Operand) -> Tensor:
    """Return `input / other`."""
    return div_p.on(input, other)


@operator(inplace=True, dunder="neg", tags=POINTWISE)
def neg(input: Tensor) -> Tensor:
    """Return `-input`."""
    return neg_p.on(input)


@operator(inplace=True, dunder="eq", tags=POINTWISE)
def eq(input: Operand, other: Operand) -> Tensor:
    """Return `input == other`."""
    return eq_p.on(input, other)


@operator(inplace=True, dunder="gt", tags=POINTWISE)
def gt(input: Operand, other: Operand) -> Tensor:
    """Return `input > other`."""
    return gt_p.on(input, other)


@operator(inplace=True, dunder="lt", tags=POINTWISE)
def lt(input: Operand, other: Operand) -> Tensor:
    """Return `input < other`."""
    return lt_p.on(input, other)
