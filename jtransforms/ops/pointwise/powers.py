"""Powers, exponentials and logarithms."""

from __future__ import annotations

import math
from collections.abc import Callable

import jax
import jax.numpy as jnp

from jtransforms.base import dtypes
from jtransforms.base.dtypes import COMPLEX, FLOATING
from jtransforms.base.promotion import Promotion
from jtransforms.dispatch.apply import result_type
from jtransforms.dispatch.elementwise import (
    NUMERIC,
    ORDERED,
    Numbers,
    Pointwise,
    binary,
    special_unary,
    unary,
    with_slopes,
)
from jtransforms.dispatch.operator import Operand, operator
from jtransforms.dispatch.tags import POINTWISE
from jtransforms.tensors.tensor import Tensor

#: Whole exponents up to this size are multiplied out. Each one is a compile of its own.
_SMALL_EXPONENT = 8


def _whole_power(x: jax.Array, y: jax.Array) -> jax.Array:
    """Raise integers by repeated squaring. `jnp.power` reads only six bits of the exponent."""
    result = jnp.ones(jnp.broadcast_shapes(x.shape, y.shape), x.dtype)
    square, bits = x, y
    # After this many squarings an odd base is 1 and an even one is 0.
    for _ in range(8 * x.dtype.itemsize - 1):
        result = jnp.where(bits & 1, result * square, result)
        square, bits = square * square, bits >> 1
    result = jnp.where(bits != 0, result * square, result)
    return jnp.where((y < 0) & (jnp.abs(x) != 1), 0, result)


def _raw_power(x: jax.Array, y: jax.Array) -> jax.Array:
    if jnp.issubdtype(x.dtype, jnp.integer):
        return _whole_power(x, y)
    result = jax.lax.pow(*jnp.broadcast_arrays(x, y))
    return jnp.where((x == 0) & (y.real > 0), 0, result) if jnp.iscomplexobj(x) else result


def _slope_in_base(t: jax.Array, result: jax.Array, x: jax.Array, y: jax.Array) -> jax.Array:
    is_flat = (y == 0) & ((x == 0) | jnp.isnan(x))
    return t * (y * _power(jnp.where(is_flat, 1, x), y - 1))


def _slope_in_exponent(t: jax.Array, result: jax.Array, x: jax.Array, y: jax.Array) -> jax.Array:
    is_flat = (x == 0) & (y.real >= 0) & (y.imag == 0)
    return t * (result * jnp.log(jnp.where(is_flat, 1, x)))


_power = with_slopes(_raw_power, _slope_in_base, _slope_in_exponent)

pow_p = Pointwise("pow", _power, accepts=NUMERIC)
#: For a real exponent that is a number other than 0, JAX's own derivative is right.
number_pow_p = Pointwise("number_pow", jnp.power)
integer_pow_p = Pointwise("integer_pow", lambda x, *, exponent: jax.lax.integer_pow(x, exponent))


def _power_of_number(input: Tensor, exponent: float, dtype: dtypes.DType) -> Tensor:
    if dtype.category < FLOATING and exponent < 0:
        raise RuntimeError(
            f"pow: integers to negative integer powers ({exponent}) are not allowed. Convert the "
            "tensor or the exponent to floating point."
        )
    if dtype is dtypes.bool:
        return input.ge(exponent)  # false only for False ** True
    if abs(exponent) <= _SMALL_EXPONENT and exponent == int(exponent):
        return integer_pow_p.on(input, dtype=dtype, exponent=int(exponent))
    if abs(exponent) == 0.5 and input.dtype is dtype:
        return sqrt(input) if exponent > 0 else rsqrt(input)
    return (number_pow_p if dtype.category == FLOATING else pow_p).on(input, exponent, dtype=dtype)


def _pow(input: Operand, exponent: Operand, dtype: dtypes.DType) -> Tensor:
    if isinstance(input, Tensor) and isinstance(exponent, (int, float)):
        return _power_of_number(input, exponent, dtype)
    return pow_p.on(input, exponent, dtype=dtype)


@operator(inplace=True, dunder="pow", tags=POINTWISE)
def pow(input: Operand, exponent: Operand) -> Tensor:
    """Return `input ** exponent`."""
    Numbers.EITHER.check("pow", input, exponent)
    return _pow(input, exponent, result_type(input, exponent))


@operator(inplace=True, tags=POINTWISE)
def float_power(input: Operand, exponent: Operand) -> Tensor:
    """Return `input ** exponent` in the widest floating-point or complex type."""
    Numbers.EITHER.check("float_power", input, exponent)
    widest = dtypes.complex128 if result_type(input, exponent).is_complex else dtypes.float64
    return _pow(input, exponent, widest)


def _exp2(x: jax.Array) -> jax.Array:
    # `jnp.exp2` is `exp(x * log(2))`, which misses whole powers of two.
    return jnp.exp2(x) if jnp.iscomplexobj(x) else jnp.power(jnp.asarray(2, x.dtype), x)


def _exact_at_powers(logarithm: Callable[..., jax.Array], base: int) -> Callable[..., jax.Array]:
    """Make a logarithm whole at the powers of its base, so that `floor` and `ceil` are right."""

    def snapped(x: jax.Array) -> jax.Array:
        result = logarithm(x)
        if jnp.iscomplexobj(x):
            return result
        whole = jnp.round(result)
        return jnp.where(jnp.power(jnp.asarray(base, x.dtype), whole) == x, whole, result)

    return with_slopes(snapped, lambda t, _, x: t / (x * math.log(base)))


exp = unary("exp", jnp.exp, "Return e to the power of each element.")
exp2 = unary("exp2", _exp2, "Return 2 to the power of each element.")
expm1 = unary("expm1", jnp.expm1, "Return `exp(input) - 1`, accurately near 0.")
log = unary("log", jnp.log, "Return the natural logarithms.")
log2 = unary("log2", _exact_at_powers(jnp.log2, 2), "Return the logarithms to base 2.")
log10 = unary("log10", _exact_at_powers(jnp.log10, 10), "Return the logarithms to base 10.")
log1p = unary("log1p", jnp.log1p, "Return `log(1 + input)`, accurately near 0.")
sqrt = unary("sqrt", jnp.sqrt, "Return the square roots.")
rsqrt = unary("rsqrt", jax.lax.rsqrt, "Return `1 / sqrt(input)`.")
sigmoid = unary("sigmoid", jax.lax.logistic, "Return `1 / (1 + exp(-input))`.")


def _logaddexp(x: jax.Array, y: jax.Array) -> jax.Array:
    if not jnp.iscomplexobj(x):
        return jnp.logaddexp(x, y)
    # The phase stays near that of the larger term, where JAX would wrap it.
    high, low = jnp.where(x.real > y.real, x, y), jnp.where(x.real > y.real, y, x)
    return jnp.where(low.real == -math.inf, high, high + jnp.log1p(jnp.exp(low - high)))


def _log_of_sum(function: Callable[..., jax.Array], base: float) -> Callable[..., jax.Array]:
    scale = math.log(base)
    return with_slopes(
        function,
        lambda t, _, x, y: t * jax.lax.logistic((x - y) * scale),
        lambda t, _, x, y: t * jax.lax.logistic((y - x) * scale),
    )


logaddexp = binary(
    "logaddexp", _log_of_sum(_logaddexp, math.e), "Return `log(exp(input) + exp(other))`.",
    inplace=False, accepts=(FLOATING, COMPLEX),
)  # fmt: skip
logaddexp2 = binary(
    "logaddexp2", _log_of_sum(jnp.logaddexp2, 2), "Return `log2(2**input + 2**other)`.",
    inplace=False, accepts=(FLOATING,),
)  # fmt: skip


def _times_log(logarithm: Callable[..., jax.Array], shift: int) -> Callable[..., jax.Array]:
    """Return `x * log(shift + y)`, taken as 0 where `x` is 0 and `y` is not NaN."""

    def product(x: jax.Array, y: jax.Array) -> jax.Array:
        return jnp.where((x == 0) & ~jnp.isnan(y), 0, x * logarithm(y))

    return with_slopes(
        product,
        lambda t, _, x, y: t * logarithm(jnp.where((x == 0) & (y <= -shift), 1 - shift, y)),
        lambda t, _, x, y: t * (x / (y + shift)),
    )


xlogy = binary(
    "xlogy", _times_log(jnp.log, 0), "Return `input * log(other)`, or 0 where `input` is 0.",
    Promotion.INT_TO_FLOAT, numbers=Numbers.EITHER, accepts=ORDERED,
)  # fmt: skip
xlog1py = binary(
    "xlog1py", _times_log(jnp.log1p, 1), "Return `input * log1p(other)`, or 0 where `input` is 0.",
    Promotion.INT_TO_FLOAT, numbers=Numbers.EITHER, namespace="special", inplace=False, accepts=ORDERED,
)  # fmt: skip

_entr = with_slopes(
    lambda x: jnp.where(x < 0, -math.inf, jnp.where(x == 0, 0, -x * jnp.log(x))),
    lambda t, _, x: t * (-1 - jnp.log(x)),
)
entr = special_unary("entr", _entr, "Return `-input * log(input)`: 0 at 0, and -inf below.")

_log_odds = with_slopes(
    lambda p: jnp.log(p / (1 - p)),
    lambda t, _, p: t / jnp.where((p < 0) | (p > 1), math.nan, p * (1 - p)),
)


def _logit(x: jax.Array, eps: jax.Array | None) -> jax.Array:
    if eps is not None:
        x = jnp.where(x < eps, eps, jnp.where(x > 1 - eps, 1 - eps, x))
    return _log_odds(x)


logit_p = Pointwise("logit", _logit, Promotion.INT_TO_FLOAT, accepts=ORDERED)


@operator(inplace=True, tags=POINTWISE)
def logit(input: Tensor, eps: float | None = None) -> Tensor:
    """Return `log(input / (1 - input))`, after clamping `input` to `[eps, 1 - eps]`."""
    return logit_p.on(input, None if eps is None or eps < 0 else eps)
