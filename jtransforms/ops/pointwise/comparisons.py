"""Comparisons, and tests of each element."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp

from jtransforms.base import dtypes
from jtransforms.base.promotion import Promotion
from jtransforms.core import checks
from jtransforms.dispatch.apply import result_type
from jtransforms.dispatch.elementwise import ANY, ORDERED, Binary, Numbers, Pointwise, Unary, unary
from jtransforms.dispatch.operator import Operand, alias, operator
from jtransforms.dispatch.tags import ARITHMETIC, POINTWISE
from jtransforms.tensors import access
from jtransforms.tensors.tensor import Tensor


def _comparison(
    name: str, function: Callable[..., Any], symbol: str, accepts: Any = ORDERED
) -> Binary:
    op = Pointwise(name, function, accepts=accepts, widen=False, differentiable=False)

    def compare(input: Operand, other: Operand) -> Tensor:
        Numbers.SECOND.check(name, input, other)
        is_beyond = type(other) is int and not -(2**31) <= other < 2**31
        if is_beyond and result_type(input, other) is dtypes.int32:
            return op.on(input, other, dtype=dtypes.int64)
        return op.on(input, other)

    compare.__doc__ = f"Return `input {symbol} other`, element by element."
    declare = operator(name=name, inplace=True, dunder=name, tags=ARITHMETIC)
    return declare(compare)  # type: ignore[return-value]


eq = _comparison("eq", jnp.equal, "==", ANY)
ne = _comparison("ne", jnp.not_equal, "!=", ANY)
lt = _comparison("lt", jnp.less, "<")
le = _comparison("le", jnp.less_equal, "<=")
gt = _comparison("gt", jnp.greater, ">")
ge = _comparison("ge", jnp.greater_equal, ">=")

not_equal = alias(ne, "not_equal")
less = alias(lt, "less")
less_equal = alias(le, "less_equal")
greater = alias(gt, "greater")
greater_equal = alias(ge, "greater_equal")


def _test(name: str, function: Callable[..., Any], what: str, accepts: Any = ANY) -> Unary:
    doc = f"Return whether each element is {what}."
    traits = {"accepts": accepts, "widen": False, "differentiable": False}
    return unary(name, function, doc, Promotion.DEFAULT, inplace=False, **traits)


isnan = _test("isnan", jnp.isnan, "NaN")
isinf = _test("isinf", jnp.isinf, "infinite")
isfinite = _test("isfinite", jnp.isfinite, "neither infinite nor NaN")
isposinf = _test("isposinf", jnp.isposinf, "positive infinity", ORDERED)
isneginf = _test("isneginf", jnp.isneginf, "negative infinity", ORDERED)
isreal = _test("isreal", jnp.isreal, "without an imaginary part")


def _isclose(rtol: float, atol: float, x: jax.Array, y: jax.Array, *, equal_nan: bool) -> jax.Array:
    same = x == y
    if equal_nan:
        same |= jnp.isnan(x) & jnp.isnan(y)
    if not jnp.issubdtype(x.dtype, jnp.inexact):
        x, y = x.astype(jnp.float32), y.astype(jnp.float32)
    error = jnp.abs(x - y)
    is_tolerant = (rtol > 0) | (atol > 0)
    return same | is_tolerant & jnp.isfinite(error) & (error <= atol + rtol * jnp.abs(y))


isclose_p = Pointwise("isclose", _isclose, masks=2, differentiable=False)


@operator(tags=POINTWISE)
def isclose(
    input: Operand, other: Operand, rtol: float = 1e-5, atol: float = 1e-8, equal_nan: bool = False
) -> Tensor:
    """Return where `abs(input - other) <= atol + rtol * abs(other)`."""
    Numbers.NEITHER.check("isclose", input, other)
    if (first := result_type(input)) != (second := result_type(other)):
        raise RuntimeError(f"isclose: {first} did not match {second}. Convert one with .to().")
    if not (rtol >= 0 and atol >= 0):
        raise RuntimeError(f"isclose: rtol and atol must be at least 0, got {rtol} and {atol}")
    return isclose_p.on(float(rtol), float(atol), input, other, equal_nan=bool(equal_nan))


def _on_host(mask: Tensor, action: str, way_out: str) -> Any:
    return checks.to_host(access.read(mask), action, f"Use {way_out}, which gives a tensor.")


@operator()
def allclose(
    input: Tensor, other: Tensor, rtol: float = 1e-5, atol: float = 1e-8, equal_nan: bool = False
) -> bool:
    """Return whether `isclose` holds everywhere, as a Python bool."""
    close = isclose(input, other, rtol, atol, equal_nan)
    return bool(_on_host(close, "allclose", "isclose(a, b).all()").all())


@operator()
def equal(input: Tensor, other: Tensor) -> bool:
    """Return whether two tensors have the same shape and elements, as a Python bool."""
    if input.shape != other.shape:
        return False
    return bool(_on_host(eq(input, other), "equal", "(a == b).all()").all())


@operator(name="__contains__")
def _contains(input: Tensor, element: Operand) -> bool:
    """Return whether any element equals `element`."""
    if not isinstance(element, (Tensor, int, float, complex)):
        raise RuntimeError(f"`in` needs a tensor or a number, got {type(element).__name__}")
    return bool(_on_host(eq(input, element), "`in`", "(tensor == element).any()").any())
