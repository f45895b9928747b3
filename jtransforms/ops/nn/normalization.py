"""Normalisation layers."""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp

from jtransforms.base import dtypes, shapes
from jtransforms.base.types import Dims, Shape
from jtransforms.core import history
from jtransforms.dispatch.apply import apply_many, copied
from jtransforms.dispatch.elementwise import Pointwise
from jtransforms.dispatch.layers import (
    along,
    check_shape,
    floating,
    functional,
    fused,
    held_constant,
)
from jtransforms.tensors import access, writing
from jtransforms.tensors.devices import memory_format, strides_for
from jtransforms.tensors.storage import all_or_none
from jtransforms.tensors.tensor import Tensor


def _affine(x: jax.Array, weight: jax.Array | None, bias: jax.Array | None) -> jax.Array:
    x = x if weight is None else x * weight
    return x if bias is None else x + bias


def _by_channel(
    x: jax.Array, pooled: Callable[[jax.Array], jax.Array], weight: Any, bias: Any, eps: Any
) -> tuple[jax.Array, jax.Array, jax.Array]:
    """Normalise by what `pooled` makes of each example's and channel's statistics. Return those too.

    The large array is never reshaped, so it may lie in any order. It is centred on a constant, and the
    mean's own slope joins the bias: the backward step then takes two sums over it, in place of four.
    """
    spatial = tuple(range(2, x.ndim))

    def averaged(terms: jax.Array) -> jax.Array:
        return pooled(terms.sum(spatial)) / math.prod(x.shape[2:])

    mean = averaged(x)
    centre = jax.lax.stop_gradient(mean)
    centred, drift = x - jnp.expand_dims(centre, spatial), mean - centre
    var = averaged(jnp.square(centred)) - jnp.square(drift)
    scale = _affine(jax.lax.rsqrt(var + eps), weight, None)
    shift = _affine(-drift * scale, None, bias)
    return centred * jnp.expand_dims(scale, spatial) + jnp.expand_dims(shift, spatial), mean, var


@fused("layer_norm")
def layer_norm_p(x: jax.Array, weight: Any, bias: Any, eps: Any, *, rank: int) -> jax.Array:
    dims = tuple(range(-rank, 0))
    centred = x - x.mean(dims, keepdims=True)
    var = jnp.square(centred).mean(dims, keepdims=True)
    return _affine(centred * jax.lax.rsqrt(var + eps), weight, bias)


@fused("rms_norm")
def rms_norm_p(x: jax.Array, weight: Any, eps: Any, *, rank: int) -> jax.Array:
    power = jnp.square(x).mean(tuple(range(-rank, 0)), keepdims=True)
    return _affine(x * jax.lax.rsqrt(power + eps), weight, None)


@fused("group_norm")
def group_norm_p(x: jax.Array, weight: Any, bias: Any, eps: Any, *, groups: int) -> jax.Array:
    def pooled(each: jax.Array) -> jax.Array:
        grouped = each.reshape(len(each), groups, each.shape[1] // groups)
        return jnp.broadcast_to(grouped.mean(2, keepdims=True), grouped.shape).reshape(each.shape)

    return _by_channel(x, pooled, weight, bias, eps)[0]


@fused("channel_norm")
def channel_norm_p(
    x: jax.Array, weight: Any, bias: Any, eps: Any, *, per_instance: bool
) -> tuple[jax.Array, jax.Array, jax.Array]:
    """Also gives each channel's mean and unbiased variance, for the running statistics."""
    dims = tuple(range(2, x.ndim)) if per_instance else (0, *range(2, x.ndim))
    pooled = (lambda each: each) if per_instance else lambda each: each.mean(0, keepdims=True)
    result, mean, var = _by_channel(x, pooled, weight, bias, eps)
    count = math.prod(x.shape[dim] for dim in dims)
    mean, var = (jax.lax.stop_gradient(s).mean(0).ravel() for s in (mean, var))
    return result, mean, var * count / (count - 1)


@fused("fixed_norm")
def fixed_norm_p(x: jax.Array, mean: Any, var: Any, weight: Any, bias: Any, eps: Any) -> jax.Array:
    scale = _affine(jax.lax.rsqrt(var + eps), weight, None)
    shift = None if bias is None else along(bias, 1, x.ndim)
    return _affine(x - along(mean, 1, x.ndim), along(scale, 1, x.ndim), shift)


@fused("local_response_norm")
def local_response_norm_p(x: Any, alpha: Any, beta: Any, k: Any, *, size: int, whole: bool) -> Any:
    window, padding = [1] * x.ndim, [(0, 0)] * x.ndim
    window[1], padding[1] = size, (size // 2, (size - 1) // 2)
    energy = jax.lax.reduce_window(x * x, 0.0, jax.lax.add, window, [1] * x.ndim, padding)
    return x / (k + alpha * (energy // size if whole else energy / size)) ** beta


running_average_p = Pointwise(
    "running_average", lambda old, new, momentum: (1 - momentum) * old + momentum * new
)


def _check_parameters(name: str, input: Tensor, shape: Shape, **parameters: Tensor | None) -> None:
    allowed = input.dtype, dtypes.opmath(floating(name, input))
    for role, parameter in parameters.items():
        check_shape(name, role, parameter, shape)
        if parameter is not None and parameter.dtype not in allowed:
            raise RuntimeError(
                f"{name}: the input is {input.dtype}, but {role} is {parameter.dtype}. Convert one."
            )


def _trailing_shape(name: str, input: Tensor, normalized_shape: Dims) -> Shape:
    shape = shapes.as_ints(normalized_shape)
    if not shape or input.shape[-len(shape) :] != shape:
        raise RuntimeError(
            f"{name}: normalized_shape={list(shape)} must be one or more of the last sizes of the "
            f"input, whose shape is {tuple(input.shape)}"
        )
    return shape


def _channels(name: str, input: Tensor) -> int:
    if input.ndim < 2:
        raise RuntimeError(
            f"{name}: expected at least 2 dimensions, (N, C, ...), got shape {tuple(input.shape)}"
        )
    return input.shape[1]


def _image_strides(input: Tensor) -> Shape | None:
    """Return the strides of a result that keeps a channels-last input's format."""
    format = {4: memory_format.channels_last, 5: memory_format.channels_last_3d}.get(input.ndim)
    if format is None or input.is_contiguous() or not input.is_contiguous(format):
        return None
    return strides_for(input._layout, format)


@functional
def layer_norm(
    input: Tensor,
    normalized_shape: Dims,
    weight: Tensor | None = None,
    bias: Tensor | None = None,
    eps: float = 1e-5,
) -> Tensor:
    """Standardise over the last dimensions, then scale by `weight` and add `bias`."""
    shape = _trailing_shape("layer_norm", input, normalized_shape)
    _check_parameters("layer_norm", input, shape, weight=weight, bias=bias)
    return layer_norm_p.on(input, weight, bias, eps, dtype=input.dtype, rank=len(shape))


@functional
def rms_norm(
    input: Tensor, normalized_shape: Dims, weight: Tensor | None = None, eps: float | None = None
) -> Tensor:
    """Divide by the root mean square of the last dimensions, then scale by `weight`."""
    shape = _trailing_shape("rms_norm", input, normalized_shape)
    check_shape("rms_norm", "weight", weight, shape)
    dtype = input.dtype if input.is_complex() else floating("rms_norm", input)
    eps = float(jnp.finfo(dtypes.opmath(dtype).dtype).eps) if eps is None else eps
    return rms_norm_p.on(input, weight, eps, dtype=dtype, rank=len(shape))


@functional
def group_norm(
    input: Tensor,
    num_groups: int,
    weight: Tensor | None = None,
    bias: Tensor | None = None,
    eps: float = 1e-5,
) -> Tensor:
    """Standardise each sample's groups of channels, then scale and shift each channel."""
    channels = _channels("group_norm", input)
    if num_groups <= 0 or channels % num_groups:
        raise RuntimeError(
            f"group_norm: the {channels} channels of an input of shape {tuple(input.shape)} must be "
            f"divisible by a positive num_groups, got {num_groups}"
        )
    if input.numel() == num_groups and input.shape[0] == 1:
        raise ValueError(
            f"group_norm: expected more than 1 value per group, got {tuple(input.shape)}"
        )
    _check_parameters("group_norm", input, (channels,), weight=weight, bias=bias)
    operands, strides = (input, weight, bias, eps), _image_strides(input)
    return group_norm_p.on(*operands, dtype=input.dtype, strides=strides, groups=num_groups)


def _update_running(name: str, momentum: float, *pairs: tuple[Tensor, Tensor]) -> None:
    """Move running statistics towards the batch's. If one cannot be written, neither is."""

    def update() -> None:
        for running, statistic in pairs:
            average = running_average_p.on(running, statistic, momentum, dtype=running.dtype)
            value = history.detach(access.read(average))
            writing.write(running, value, f"{name} (running statistics)", is_new=True)

    all_or_none([access.locate(running) for running, _ in pairs], update)


def _channel_norm(
    name: str,
    input: Tensor,
    mean: Tensor | None,
    var: Tensor | None,
    weight: Tensor | None,
    bias: Tensor | None,
    measures: bool,
    momentum: float,
    eps: float,
    *,
    per_instance: bool,
) -> Tensor:
    if not input.numel():
        return input.clone()
    shape = (_channels(name, input),)
    _check_parameters(
        name, input, shape, running_mean=mean, running_var=var, weight=weight, bias=bias
    )
    if (mean is None) != (var is None):
        raise ValueError(f"{name}: give both running_mean and running_var, or neither")
    strides = None if per_instance else _image_strides(input)
    if not measures:
        if mean is None:
            raise RuntimeError(
                f"{name}: running_mean and running_var must be defined in evaluation mode"
            )
        mean, var = (
            held_constant(name, "running_mean", mean),
            held_constant(name, "running_var", var),
        )
        return fixed_norm_p.on(
            input, mean, var, weight, bias, eps, dtype=input.dtype, strides=strides
        )
    if math.prod(input.shape[2:]) * (1 if per_instance else input.shape[0]) == 1:
        raise ValueError(
            f"{name}: expected more than 1 value per channel when training, got input size "
            f"{tuple(input.shape)}"
        )
    result, batch_mean, batch_var = apply_many(
        channel_norm_p, input, weight, bias, eps, dtype=input.dtype.dtype, per_instance=per_instance
    )
    if mean is not None and var is not None:
        _update_running(name, momentum, (mean, batch_mean), (var, batch_var))
    return result if strides is None else copied(result, strides)


@functional
def batch_norm(
    input: Tensor,
    running_mean: Tensor | None,
    running_var: Tensor | None,
    weight: Tensor | None = None,
    bias: Tensor | None = None,
    training: bool = False,
    momentum: float = 0.1,
    eps: float = 1e-5,
) -> Tensor:
    """Standardise each channel, by the batch's statistics in training and else by the running ones.

    Training updates the running statistics in place. Under `vmap`, map them too, or pass `None`.
    """
    if eps < 0 or (training and eps == 0):
        raise ValueError(f"batch_norm: eps must be positive, or 0 outside training, got {eps}")
    statistics = running_mean, running_var
    return _channel_norm(
        "batch_norm", input, *statistics, weight, bias, training, momentum, eps, per_instance=False
    )


@functional
def instance_norm(
    input: Tensor,
    running_mean: Tensor | None = None,
    running_var: Tensor | None = None,
    weight: Tensor | None = None,
    bias: Tensor | None = None,
    use_input_stats: bool = True,
    momentum: float = 0.1,
    eps: float = 1e-5,
) -> Tensor:
    """Standardise each channel of each sample. See `batch_norm` for the running statistics."""
    tensors = input, running_mean, running_var, weight, bias
    return _channel_norm(
        "instance_norm", *tensors, use_input_stats, momentum, eps, per_instance=True
    )


@functional
def local_response_norm(
    input: Tensor, size: int, alpha: float = 1e-4, beta: float = 0.75, k: float = 1.0
) -> Tensor:
    """Divide by `(k + alpha * m) ** beta`, where `m` is the mean square of `size` channels."""
    if input.ndim < 3 or size < 1:
        raise ValueError(
            "local_response_norm: expected 3 or more dimensions and a positive size, got shape "
            f"{tuple(input.shape)} and size {size}"
        )
    if not input.numel():
        return input
    dtype = floating("local_response_norm", input, 1.0)
    whole = dtype != input.dtype  # the mean of integers is an integer, as in average pooling
    return local_response_norm_p.on(input, alpha, beta, k, dtype=dtype, size=size, whole=whole)


@functional
def normalize(input: Tensor, p: float = 2.0, dim: Dims = 1, eps: float = 1e-12) -> Tensor:
    """Divide by the `p`-norm along `dim`, or by `eps` where that is larger."""
    return input / input.norm(p, dim, keepdim=True).clamp_min(eps)
