"""Activation functions. Each `where` puts a kink on the side whose slope PyTorch uses there."""

from __future__ import annotations

import math
from typing import Any

import jax
import jax.numpy as jnp

from jtransforms.base import dtypes, shapes
from jtransforms.base.dtypes import DType
from jtransforms.base.promotion import Promotion
from jtransforms.core.errors import api_boundary, warn
from jtransforms.dispatch.elementwise import Pointwise
from jtransforms.dispatch.layers import NAMESPACE, floating, functional, real, with_inplace_flag
from jtransforms.dispatch.operator import Factor, in_place_of, operator
from jtransforms.dispatch.tags import POINTWISE
from jtransforms.ops.pointwise.signs import magnitude
from jtransforms.tensors.convert import to_tensor
from jtransforms.tensors.tensor import Tensor

SELU_ALPHA = 1.6732632423543772848170429916717
SELU_SCALE = 1.0507009873554804934193349852946

_pointwise = operator(namespace=NAMESPACE, tags=POINTWISE)
_writable = with_inplace_flag(POINTWISE)


def _hardtanh(x: jax.Array, low: Any, high: Any) -> jax.Array:
    return jnp.where(x <= low, low, jnp.where(x >= high, high, x))


def _hardsigmoid(x: jax.Array) -> jax.Array:
    return (_hardtanh(x, -3, 3) + 3) / 6


def _elu(x: jax.Array, alpha: jax.Array, scale: jax.Array, input_scale: jax.Array) -> jax.Array:
    negative = jnp.where(x > 0, 0, x)  # an overflow in the unused branch would make the slope NaN
    return scale * jnp.where(x > 0, x, alpha * jnp.expm1(negative * input_scale))


def _gelu(x: jax.Array, *, approximate: bool) -> jax.Array:
    if approximate:
        return jax.nn.gelu(x, approximate=True)
    return 0.5 * x * (1 + jax.lax.erf(x * math.sqrt(0.5)))


def _softplus(x: jax.Array, beta: jax.Array, threshold: jax.Array) -> jax.Array:
    return jnp.where(x * beta > threshold, x, jax.nn.softplus(x * beta) / beta)


def _softshrink(x: jax.Array, lambd: jax.Array) -> jax.Array:
    return jnp.where(jnp.abs(x) <= lambd, 0, x - jnp.sign(x) * lambd)


relu_p = Pointwise("relu", lambda x: jnp.where(x <= 0, 0, x))
threshold_p = Pointwise("threshold", lambda x, limit, value: jnp.where(x <= limit, value, x))
leaky_relu_p = Pointwise("leaky_relu", lambda x, slope: jnp.where(x > 0, x, x * slope))
hardtanh_p = Pointwise("hardtanh", _hardtanh)
hardsigmoid_p = Pointwise("hardsigmoid", _hardsigmoid)
hardswish_p = Pointwise("hardswish", lambda x: x * _hardsigmoid(x))
hardshrink_p = Pointwise("hardshrink", lambda x, lambd: jnp.where(jnp.abs(x) <= lambd, 0, x))
softshrink_p = Pointwise("softshrink", _softshrink)
elu_p = Pointwise("elu", _elu)
gelu_p = Pointwise("gelu", _gelu)
silu_p = Pointwise("silu", lambda x: x * jax.lax.logistic(x))
mish_p = Pointwise("mish", jax.nn.mish)
softplus_p = Pointwise("softplus", _softplus)
logsigmoid_p = Pointwise("logsigmoid", jax.nn.log_sigmoid)
softsign_p = Pointwise("softsign", lambda x: x / (1 + magnitude(x)), Promotion.INT_TO_FLOAT)
tanhshrink_p = Pointwise("tanhshrink", lambda x: x - jnp.tanh(x), Promotion.INT_TO_FLOAT)
gate_p = Pointwise("gate", lambda x, gate: x * jax.lax.logistic(gate))


@operator(name="relu", inplace=True, tags=POINTWISE)
def plain_relu(input: Tensor) -> Tensor:
    """Return `max(input, 0)`. The slope at 0 is 0."""
    return relu_p.on(input, dtype=real("relu", input))


relu_ = in_place_of(plain_relu)


def relu(input: Tensor, inplace: bool = False) -> Tensor:
    """Return `max(input, 0)`. The slope at 0 is 0."""
    return relu_(input) if inplace else plain_relu(input)


@_writable
def threshold(input: Tensor, threshold: float, value: float, inplace: bool = False) -> Tensor:
    """Replace the elements that do not exceed `threshold` by `value`."""
    return threshold_p.on(input, threshold, value, dtype=real("threshold", input))


@_writable
def hardtanh(
    input: Tensor, min_val: float = -1.0, max_val: float = 1.0, inplace: bool = False
) -> Tensor:
    """Clamp to `[min_val, max_val]`. The slope at the bounds is 0."""
    if min_val > max_val:
        raise ValueError(f"hardtanh: min_val {min_val} cannot be greater than max_val {max_val}")
    if not real("hardtanh", input).is_signed and min_val <= -1:
        raise RuntimeError(f"hardtanh: the limit {min_val} is negative, but {input.dtype} is not")
    return hardtanh_p.on(input, min_val, max_val, dtype=input.dtype)


@_writable
def relu6(input: Tensor, inplace: bool = False) -> Tensor:
    """Clamp to `[0, 6]`."""
    return hardtanh_p.on(input, 0, 6, dtype=real("relu6", input))


@_writable
def leaky_relu(input: Tensor, negative_slope: Factor = 0.01, inplace: bool = False) -> Tensor:
    """Multiply the elements that are not positive by `negative_slope`."""
    return leaky_relu_p.on(input, negative_slope, dtype=floating("leaky_relu", input))


@operator()
def prelu(input: Tensor, weight: Tensor) -> Tensor:
    """Apply `leaky_relu` with one learned slope, or with one for each channel (dimension 1)."""
    if floating("prelu", input) != weight.dtype:
        raise RuntimeError(f"prelu: expected one dtype, got {input.dtype} and {weight.dtype}")
    channels = input.shape[1] if input.ndim > 1 else 1
    if weight.shape not in ((), (1,), (channels,)):
        raise RuntimeError(
            f"prelu: an input of shape {tuple(input.shape)} needs a weight with one slope, or a "
            f"vector with one for each of its {channels} channels; got {tuple(weight.shape)}"
        )
    shape = () if weight.numel() == 1 else (channels, *[1] * (input.ndim - 2))
    return leaky_relu_p.on(input, weight.reshape(shape))


@_writable
def elu(input: Tensor, alpha: float = 1.0, inplace: bool = False) -> Tensor:
    """Keep positive elements, and map the others to `alpha * (exp(x) - 1)`."""
    return elu_p.on(input, alpha, 1.0, 1.0, dtype=floating("elu", input))


@_writable
def celu(input: Tensor, alpha: float = 1.0, inplace: bool = False) -> Tensor:
    """Keep positive elements, and map the others to `alpha * (exp(x / alpha) - 1)`."""
    if alpha == 0:
        raise RuntimeError("celu: alpha cannot be 0, because the input is divided by it")
    return elu_p.on(input, alpha, 1.0, 1 / alpha, dtype=floating("celu", input))


@_writable
def selu(input: Tensor, inplace: bool = False) -> Tensor:
    """Apply `elu`, scaled so that it keeps a mean of 0 and a variance of 1."""
    return elu_p.on(input, SELU_ALPHA, SELU_SCALE, 1.0, dtype=floating("selu", input))


threshold_ = in_place_of(threshold)
hardtanh_ = in_place_of(hardtanh)
leaky_relu_ = in_place_of(leaky_relu)
elu_ = in_place_of(elu)
celu_ = in_place_of(celu)
selu_ = in_place_of(selu)


@_pointwise
def gelu(input: Tensor, approximate: str = "none") -> Tensor:
    """Return `x` times the normal distribution function of `x`, or its "tanh" approximation."""
    if approximate not in ("none", "tanh"):
        raise RuntimeError(f"gelu: approximate must be 'none' or 'tanh', got {approximate!r}")
    return gelu_p.on(input, dtype=floating("gelu", input), approximate=approximate == "tanh")


@_writable
def silu(input: Tensor, inplace: bool = False) -> Tensor:
    """Return `x * sigmoid(x)`."""
    return silu_p.on(input, dtype=input.dtype if input.is_complex() else floating("silu", input))


@_writable
def mish(input: Tensor, inplace: bool = False) -> Tensor:
    """Return `x * tanh(softplus(x))`."""
    return mish_p.on(input, dtype=floating("mish", input))


@_writable
def hardsigmoid(input: Tensor, inplace: bool = False) -> Tensor:
    """Return `x / 6 + 1 / 2`, clamped to `[0, 1]`."""
    return hardsigmoid_p.on(input, dtype=floating("hardsigmoid", input))


@_writable
def hardswish(input: Tensor, inplace: bool = False) -> Tensor:
    """Return `x * hardsigmoid(x)`."""
    return hardswish_p.on(input, dtype=floating("hardswish", input))


@operator(tags=POINTWISE)
def hardshrink(input: Tensor, lambd: float = 0.5) -> Tensor:
    """Set the elements within `lambd` of 0 to 0."""
    return hardshrink_p.on(input, lambd, dtype=floating("hardshrink", input))


@_pointwise
def softshrink(input: Tensor, lambd: float = 0.5) -> Tensor:
    """Move each element towards 0 by `lambd`, stopping at 0."""
    largest = float(jnp.finfo(floating("softshrink", input).dtype).max)
    if not 0 <= lambd <= largest:
        raise RuntimeError(f"softshrink: lambd must be in the range [0, {largest}], got {lambd}")
    return softshrink_p.on(input, lambd)


@_pointwise
def softplus(input: Tensor, beta: Factor = 1.0, threshold: float = 20.0) -> Tensor:
    """Return `log(1 + exp(beta * x)) / beta`, or `x` where `beta * x` exceeds `threshold`."""
    return softplus_p.on(input, beta, threshold, dtype=floating("softplus", input))


@_pointwise
def logsigmoid(input: Tensor) -> Tensor:
    """Return `log(sigmoid(x))`, without overflow."""
    return logsigmoid_p.on(input, dtype=floating("logsigmoid", input))


@_pointwise
def softsign(input: Tensor) -> Tensor:
    """Return `x / (1 + |x|)`."""
    return softsign_p.on(input)


@_pointwise
def tanhshrink(input: Tensor) -> Tensor:
    """Return `x - tanh(x)`."""
    if input.dtype is dtypes.bool:
        real("tanhshrink", input)
    return tanhshrink_p.on(input)


@functional
def glu(input: Tensor, dim: int = -1) -> Tensor:
    """Split `dim` in two, and multiply the first half by the sigmoid of the second."""
    floating("glu", input)
    if not input.ndim or input.shape[shapes.wrap_dim(dim, input.ndim)] % 2:
        raise RuntimeError(
            f"glu: dimension {dim} of shape {tuple(input.shape)} must have an even size to be halved"
        )
    half = input.shape[dim] // 2
    return gate_p.on(input.narrow(dim, 0, half), input.narrow(dim, half, half))


def _softmax_dim(name: str, input: Tensor, dim: int | None) -> int:
    if dim is not None:
        return dim
    message = f"Implicit dimension choice for {name} is deprecated. Pass dim=."
    warn(message)
    return 0 if input.ndim in (0, 1, 3) else 1


# These only forward to other operators, so whatever those accept works here too.


@api_boundary
def softmax(
    input: Tensor, dim: int | None = None, _stacklevel: int = 3, dtype: DType | None = None
) -> Tensor:
    """Exponentiate, and scale each slice along `dim` to a sum of 1."""
    input = to_tensor(input)
    return input.softmax(_softmax_dim("softmax", input, dim), dtype=dtype)


@api_boundary
def softmin(
    input: Tensor, dim: int | None = None, _stacklevel: int = 3, dtype: DType | None = None
) -> Tensor:
    """Return the softmax of `-input`."""
    input = to_tensor(input)
    return (-input).softmax(_softmax_dim("softmin", input, dim), dtype=dtype)


@api_boundary
def log_softmax(
    input: Tensor, dim: int | None = None, _stacklevel: int = 3, dtype: DType | None = None
) -> Tensor:
    """Return the logarithm of the softmax, without overflow."""
    input = to_tensor(input)
    return input.log_softmax(_softmax_dim("log_softmax", input, dim), dtype=dtype)


def tanh(input: Tensor) -> Tensor:
    """Return the hyperbolic tangent of each element."""
    return to_tensor(input).tanh()


def sigmoid(input: Tensor) -> Tensor:
    """Return `1 / (1 + exp(-x))`."""
    return to_tensor(input).sigmoid()
