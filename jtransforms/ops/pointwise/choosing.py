"""Pointwise operators that take each element from one of their operands."""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import Any, cast, overload

import jax
import jax.numpy as jnp

from jtransforms.base import dtypes, shapes
from jtransforms.base.dtypes import DType
from jtransforms.dispatch.apply import apply, result_type
from jtransforms.dispatch.elementwise import (
    ORDERED,
    Binary,
    Numbers,
    Pointwise,
    binary,
    limits_of,
    with_slopes,
)
from jtransforms.dispatch.operator import Operand, alias, attach, operator
from jtransforms.dispatch.tags import POINTWISE
from jtransforms.tensors.tensor import Tensor

where_p = Pointwise("where", jnp.where, masks=1, widen=False, linear=True)


def check_mask(name: str, mask: Tensor) -> None:
    """Refuse a mask that is not Boolean."""
    if mask.dtype is not dtypes.bool:
        raise RuntimeError(f"{name}: expected a mask of dtype bool, got {mask.dtype}. Use .bool().")


def _stored(name: str, operand: Any, dtype: DType) -> Any:
    """Refuse a number that overflows the type it is to be stored in."""
    if operand is None or isinstance(operand, Tensor):
        return operand
    number = dtypes.fit_number(operand, dtype)
    if dtype.is_floating_point and float(limits_of(dtype.dtype).max) < abs(number) < math.inf:
        raise RuntimeError(
            f"{name}: value {operand} cannot be converted to {dtype} without overflow. Use an "
            "infinity, or the limits in finfo(dtype)."
        )
    return number


@overload
def where(condition: Tensor) -> tuple[Tensor, ...]: ...
@overload
def where(
    condition: Tensor, input: Operand, other: Operand, *, out: Tensor | None = None
) -> Tensor: ...
@operator(method=False, tags=POINTWISE)  # type: ignore[misc]
def where(condition: Tensor, input: Operand | None = None, other: Operand | None = None) -> Any:
    """Take `input` where `condition` holds and `other` elsewhere.

    With the condition alone, return `nonzero(condition, as_tuple=True)`.
    """
    if input is None and other is None:
        return condition.nonzero(as_tuple=True)
    if input is None or other is None:
        raise TypeError("where: pass both input and other, or neither")
    if condition.dtype is not dtypes.uint8:
        check_mask("where", condition)
    dtype = result_type(input, other)
    if not dtype.is_floating_point:
        input, other = _stored("where", input, dtype), _stored("where", other, dtype)
    return where_p.on(condition, input, other, dtype=dtype)


def _where_method(input: Tensor, condition: Tensor, other: Operand) -> Tensor:
    """Keep the elements where `condition` holds, and take `other` elsewhere."""
    return where(condition, input, other)


attach("where", _where_method)


@operator(inplace=True, tags=POINTWISE)
def masked_fill(input: Tensor, mask: Tensor, value: Operand) -> Tensor:
    """Replace the elements where `mask` holds by a number or a 0-d tensor."""
    check_mask("masked_fill", mask)
    if isinstance(value, Tensor) and value.ndim:
        raise RuntimeError(
            f"masked_fill: the value must be a number or a 0-d tensor, got shape "
            f"{tuple(value.shape)}. Use where(mask, value, input)."
        )
    if isinstance(value, Tensor) and value.dtype.is_complex and not input.dtype.is_complex:
        raise RuntimeError(f"masked_fill: a complex value cannot be converted to {input.dtype}")
    shape = shapes.broadcast(input.shape, mask.shape, name="masked_fill")
    shapes.check_size("masked_fill", shape, input.dtype)
    value = _stored("masked_fill", value, input.dtype)
    return apply(where_p, mask, value, input, dtype=input.dtype.dtype)  # contiguous, as in PyTorch


def _gate(condition: Callable[..., jax.Array]) -> Callable[..., jax.Array]:
    """Return a slope of 1 where `condition(*operands)` holds. Elsewhere even NaN is stopped."""
    return lambda t, _, *operands: jnp.where(condition(*operands), t, 0)


_clamp_min = with_slopes(jnp.maximum, _gate(jnp.greater_equal), _gate(jnp.less))
_clamp_max = with_slopes(jnp.minimum, _gate(jnp.less_equal), _gate(jnp.greater))
_clamp_both = with_slopes(
    lambda x, low, high: jnp.minimum(jnp.maximum(x, low), high),
    _gate(lambda x, low, high: (x >= low) & (x <= high)),
    _gate(lambda x, low, high: (x < low) & (low < high)),
    _gate(lambda x, low, high: (x > high) | (high < low)),
)


def _clamp(x: jax.Array, low: jax.Array | None, high: jax.Array | None) -> jax.Array:
    if low is None:
        return _clamp_max(x, high)
    return _clamp_min(x, low) if high is None else _clamp_both(x, low, high)


clamp_p = Pointwise("clamp", _clamp, accepts=ORDERED, widen=False)


@operator(inplace=True, tags=POINTWISE)
def clamp(input: Tensor, min: Operand | None = None, max: Operand | None = None) -> Tensor:
    """Limit the elements to `[min, max]`. Where the limits cross, `max` wins."""
    if min is None and max is None:
        raise RuntimeError("clamp: at least one of min and max must not be None")
    dtype = result_type(input, min, max)
    if dtype.category == dtypes.INTEGRAL:  # a limit that no element can reach need not fit
        limits = limits_of(dtype.dtype)
        min = limits.min if isinstance(min, int) and min < limits.min else min
        max = limits.max if isinstance(max, int) and max > limits.max else max
        min, max = _stored("clamp", min, dtype), _stored("clamp", max, dtype)
    return clamp_p.on(input, min, max, dtype=dtype)


clip = alias(clamp, "clip")


@operator(inplace=True, tags=POINTWISE)
def clamp_min(input: Operand, min: Operand) -> Tensor:
    """Raise the elements to at least `min`."""
    Numbers.SECOND.check("clamp_min", input, min)
    return clamp(cast(Tensor, input), min, None)


@operator(inplace=True, tags=POINTWISE)
def clamp_max(input: Operand, max: Operand) -> Tensor:
    """Lower the elements to at most `max`."""
    Numbers.SECOND.check("clamp_max", input, max)
    return clamp(cast(Tensor, input), None, max)


def _sharing_ties(function: Callable[..., Any], loses: Callable[..., Any]) -> Callable[..., Any]:
    def share(t: jax.Array, mine: jax.Array, theirs: jax.Array) -> jax.Array:
        return jnp.where(loses(mine, theirs), 0, jnp.where(mine == theirs, t / 2, t))

    return with_slopes(
        function, lambda t, _, x, y: share(t, x, y), lambda t, _, x, y: share(t, y, x)
    )


def _skipping_nan(wins: Callable[..., Any]) -> Callable[..., Any]:
    return lambda x, y: jnp.where(wins(x, y) | jnp.isnan(y), x, y)


def _extremum(name: str, function: Callable[..., Any], doc: str) -> Binary:
    return binary(name, function, doc, inplace=False, accepts=ORDERED, widen=False)


maximum = _extremum(
    "maximum", _sharing_ties(jnp.maximum, jnp.less), "Return the larger of each pair, or NaN."
)
minimum = _extremum(
    "minimum", _sharing_ties(jnp.minimum, jnp.greater), "Return the smaller of each pair, or NaN."
)
fmax = _extremum("fmax", _skipping_nan(jnp.greater_equal), "Like `maximum`, but NaN always loses.")
fmin = _extremum("fmin", _skipping_nan(jnp.less_equal), "Like `minimum`, but NaN always loses.")


def _heaviside(x: jax.Array, at_zero: jax.Array) -> jax.Array:
    return jnp.where(x == 0, at_zero, (x > 0).astype(x.dtype))


heaviside_p = Pointwise("heaviside", _heaviside, accepts=ORDERED)


@operator(inplace=True, tags=POINTWISE)
def heaviside(input: Operand, values: Operand) -> Tensor:
    """Return 0 where `input` is negative, 1 where it is positive, and `values` where it is 0."""
    Numbers.NEITHER.check("heaviside", input, values)
    if (first := result_type(input)) != (second := result_type(values)):
        raise RuntimeError(
            f"heaviside: the types must match, got {first} and {second}. Convert one with .to()."
        )
    return heaviside_p.on(input, values)


def _nan_to_num(x: jax.Array, nan: Any, posinf: Any, neginf: Any) -> jax.Array:
    if jnp.iscomplexobj(x):
        fills = [fill if fill is None else fill.real for fill in (nan, posinf, neginf)]
        return jax.lax.complex(_nan_to_num(x.real, *fills), _nan_to_num(x.imag, *fills))
    if not jnp.issubdtype(x.dtype, jnp.floating):
        return jnp.copy(x)
    limits = limits_of(x.dtype)
    infinite = jnp.where(
        x > 0, limits.max if posinf is None else posinf, limits.min if neginf is None else neginf
    )
    return jnp.where(jnp.isnan(x), 0 if nan is None else nan, jnp.where(jnp.isinf(x), infinite, x))


nan_to_num_p = Pointwise("nan_to_num", _nan_to_num, widen=False)


@operator(inplace=True, tags=POINTWISE)
def nan_to_num(
    input: Tensor, nan: float | None = 0.0, posinf: float | None = None, neginf: float | None = None
) -> Tensor:
    """Replace NaN and the infinities, by default with 0 and the type's finite limits."""
    fills = (nan, posinf, neginf) if input.dtype.category >= dtypes.FLOATING else (None,) * 3
    return nan_to_num_p.on(input, *fills, dtype=input.dtype)
