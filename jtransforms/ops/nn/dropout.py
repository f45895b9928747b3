"""Dropout, and the other layers that draw random numbers."""

from __future__ import annotations

import math
from typing import Any

import jax
import jax.numpy as jnp

from jtransforms.base import dtypes, shapes
from jtransforms.base.types import Shape
from jtransforms.core.errors import warn
from jtransforms.dispatch.elementwise import Pointwise
from jtransforms.dispatch.layers import along, floating, functional, fused, with_inplace_flag
from jtransforms.dispatch.operator import Operand, in_place_of
from jtransforms.dispatch.tags import POINTWISE, RANDOM
from jtransforms.ops.nn.activations import SELU_ALPHA, SELU_SCALE, leaky_relu_p
from jtransforms.ops.random import samplers
from jtransforms.tensors.tensor import Tensor

_elementwise = with_inplace_flag(POINTWISE + RANDOM)
_channelwise = with_inplace_flag(RANDOM)

dropout_p = Pointwise("dropout", lambda x, keep, scale: x * (keep * scale))
alpha_dropout_p = Pointwise(
    "alpha_dropout", lambda x, keep, scale, drop, shift: scale * (x * keep + drop * (keep - shift))
)


def check_rate(name: str, p: float) -> None:
    """Refuse a probability of dropping that is none."""
    if not 0 <= p <= 1:
        raise ValueError(f"{name}: dropout probability has to be between 0 and 1, but got {p}")


def draw_mask(name: str, shape: Shape, p: float) -> Tensor:
    """Draw which elements to keep, when each is dropped with probability `p`."""
    return samplers.bernoulli.draw(name, None, shape, dtypes.bool, 1.0 - p)


def _drop(
    name: str, input: Tensor, p: float, training: bool, kept_dims: int, alpha: bool = False
) -> Tensor:
    """Drop whole slices: there is one draw for each index into the first `kept_dims` dimensions."""
    check_rate(name, p)
    if not training or p == 0 or not input.numel():
        return input
    if kept_dims > input.ndim:
        raise RuntimeError(f"{name}: expected 2 or more dimensions, got shape {tuple(input.shape)}")
    if p == 1:
        return dropout_p.on(input, 0, 0, dtype=input.dtype)
    floating(name, input)
    keep = draw_mask(name, (*input.shape[:kept_dims], *[1] * (input.ndim - kept_dims)), p)
    if not alpha:
        return dropout_p.on(input, keep, 1 / (1 - p))
    saturation = SELU_ALPHA * SELU_SCALE
    scale = 1 / math.sqrt((saturation**2 * p + 1) * (1 - p))
    return alpha_dropout_p.on(input, keep, scale, saturation, 1 - p)


@_elementwise
def dropout(input: Tensor, p: float = 0.5, training: bool = True, inplace: bool = False) -> Tensor:
    """In training, set each element to 0 with probability `p`, and divide the rest by `1 - p`."""
    return _drop("dropout", input, p, training, input.ndim)


@_channelwise
def dropout1d(
    input: Tensor, p: float = 0.5, training: bool = True, inplace: bool = False
) -> Tensor:
    """Drop whole channels of an input of shape `(N, C, L)` or `(C, L)`. See `dropout`."""
    if input.ndim not in (2, 3):
        raise RuntimeError(
            f"dropout1d: expected a 2-D or 3-D input, got shape {tuple(input.shape)}"
        )
    return _drop("dropout1d", input, p, training, input.ndim - 1)


@_channelwise
def dropout2d(
    input: Tensor, p: float = 0.5, training: bool = True, inplace: bool = False
) -> Tensor:
    """Drop whole channels of an input of shape `(N, C, H, W)`. See `dropout`."""
    if input.ndim != 4:
        message = f"dropout2d: a {input.ndim}-D input is read as (N, C, ...); 4-D is expected"
        warn(message)
    return _drop("dropout2d", input, p, training, 2)


@_channelwise
def dropout3d(
    input: Tensor, p: float = 0.5, training: bool = True, inplace: bool = False
) -> Tensor:
    """Drop whole channels of an input of shape `(N, C, D, H, W)` or `(C, D, H, W)`."""
    if input.ndim not in (4, 5):
        message = f"dropout3d: a {input.ndim}-D input is read as (C, ...); 4-D or 5-D is expected"
        warn(message)
    return _drop("dropout3d", input, p, training, 2 if input.ndim == 5 else 1)


@_elementwise
def alpha_dropout(
    input: Tensor, p: float = 0.5, training: bool = False, inplace: bool = False
) -> Tensor:
    """Drop elements to `selu`'s lower limit, keeping a mean of 0 and a variance of 1."""
    return _drop("alpha_dropout", input, p, training, input.ndim, alpha=True)


@_channelwise
def feature_alpha_dropout(
    input: Tensor, p: float = 0.5, training: bool = False, inplace: bool = False
) -> Tensor:
    """Apply `alpha_dropout` to whole channels of an input of shape `(N, C, ...)`."""
    return _drop("feature_alpha_dropout", input, p, training, 2, alpha=True)


@_elementwise
def rrelu(
    input: Tensor,
    lower: float = 1 / 8,
    upper: float = 1 / 3,
    training: bool = False,
    inplace: bool = False,
) -> Tensor:
    """Apply `leaky_relu` with slopes drawn from `[lower, upper)`; outside training, their mean."""
    if not -math.inf < lower <= upper < math.inf:
        raise RuntimeError(f"rrelu: expected finite bounds lower <= upper, got {lower} and {upper}")
    dtype = floating("rrelu", input)
    if not training:
        return leaky_relu_p.on(input, (lower + upper) / 2)
    slopes = samplers.uniform.draw("rrelu", None, input.shape, dtype, float(lower), float(upper))
    return leaky_relu_p.on(input, slopes)


rrelu_ = in_place_of(rrelu)


@fused("gumbel_softmax")
def gumbel_softmax_p(x: jax.Array, noise: jax.Array, tau: Any, *, dim: int, hard: bool) -> Any:
    soft = jax.nn.softmax(jnp.atleast_1d((x + noise) / tau), dim)
    if hard:
        chosen = soft.argmax(dim, keepdims=True) == along(
            jnp.arange(soft.shape[dim]), dim, soft.ndim
        )
        soft = chosen + (soft - jax.lax.stop_gradient(soft))
    return soft.reshape(x.shape)


@functional
def gumbel_softmax(
    logits: Tensor, tau: Operand = 1.0, hard: bool = False, eps: float = 1e-10, dim: int = -1
) -> Tensor:
    """Draw relaxed one-hot samples. With `hard` they are one-hot, with the relaxed gradient."""
    if eps != 1e-10:
        warn("gumbel_softmax: eps is deprecated and has no effect")
    dtype, dim = floating("gumbel_softmax", logits), shapes.wrap_dim(dim, logits.ndim)
    if isinstance(tau, Tensor):
        shapes.check_broadcasts_to("gumbel_softmax", tau._layout.shape, logits._layout.shape)
    noise = samplers.gumbel.draw("gumbel_softmax", None, logits.shape, dtypes.opmath(dtype))
    return gumbel_softmax_p.on(logits, noise, tau, dtype=dtype, dim=dim, hard=bool(hard))
