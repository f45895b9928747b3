"""Losses that compare an input with a target element by element."""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax.scipy.special import xlogy

from jtransforms.base import shapes
from jtransforms.base.dtypes import DType
from jtransforms.base.promotion import Promotion
from jtransforms.core import checks
from jtransforms.core.errors import warn
from jtransforms.dispatch.apply import result_type
from jtransforms.dispatch.layers import Fused, floating, floored, functional, held_constant
from jtransforms.dispatch.operator import Operand
from jtransforms.ops.pointwise.signs import magnitude
from jtransforms.tensors.access import peek
from jtransforms.tensors.layout import pointwise_strides
from jtransforms.tensors.tensor import Tensor


def reduction_of(
    reduction: str, size_average: bool | None = None, reduce: bool | None = None
) -> str:
    """Check a loss's `reduction`. The two deprecated flags override it."""
    if size_average is not None or reduce is not None:
        averages = size_average is None or size_average
        reduction = ("mean" if averages else "sum") if reduce is None or reduce else "none"
        message = f"size_average and reduce are deprecated. Use reduction={reduction!r}."
        warn(message)
    if reduction not in ("none", "mean", "sum"):
        raise ValueError(
            f"{reduction!r} is not a valid value for reduction. Use 'none', 'mean' or 'sum'."
        )
    return reduction


def reduced(losses: jax.Array, reduction: str) -> jax.Array:
    """Inside a kernel, apply a loss's reduction."""
    if reduction == "none":
        return losses
    return jnp.mean(losses) if reduction == "mean" else jnp.sum(losses, promote_integers=False)


class Loss(Fused):
    """A pointwise function of broadcast operands, followed by a reduction."""

    def __init__(self, name: str, function: Callable[..., jax.Array]) -> None:
        super().__init__(
            name, lambda *xs, reduction, **static: reduced(function(*xs, **static), reduction)
        )

    def of(self, *operands: Any, reduction: str, dtype: DType, **static: Any) -> Tensor:
        """Apply the primitive. An unreduced result has the strides of a pointwise one."""
        layouts = [x._layout for x in operands if isinstance(x, Tensor)]
        shape = shapes.broadcast(*(layout.shape for layout in layouts), name=self.name)
        strides = pointwise_strides(shape, layouts) if reduction == "none" else None
        return self.on(*operands, dtype=dtype, strides=strides, reduction=reduction, **static)


def _weighted(losses: jax.Array, weight: jax.Array | None) -> jax.Array:
    return losses if weight is None else losses * weight


def _huber(x: jax.Array, y: jax.Array, delta: jax.Array, divisor: jax.Array, weight: Any) -> Any:
    is_near = jnp.abs(x - y) < delta
    near = jnp.where(is_near, x - y, 0)
    losses = jnp.where(is_near, 0.5 * near * near, delta * (jnp.abs(x - y) - 0.5 * delta))
    return _weighted(losses / divisor, weight)


@jax.custom_jvp
def _bce(x: jax.Array, y: jax.Array) -> jax.Array:
    return (y - 1) * jnp.maximum(jnp.log1p(-x), -100) - y * jnp.maximum(jnp.log(x), -100)


def _bce_slope(dx: jax.Array, _: jax.Array, x: jax.Array, y: jax.Array) -> jax.Array:
    return dx * (x - y) / jnp.maximum((1 - x) * x, 1e-12)  # finite, and not 0, at 0 and at 1


_bce.defjvps(_bce_slope, lambda dy, _, x, y: dy * (jnp.log1p(-x) - jnp.log(x)))


def _bce_with_logits(x: jax.Array, y: jax.Array, weight: Any, pos_weight: Any) -> jax.Array:
    emphasis = None if pos_weight is None else (pos_weight - 1) * y + 1
    return _weighted((1 - y) * x - _weighted(jax.nn.log_sigmoid(x), emphasis), weight)


def _kl_div(x: jax.Array, y: jax.Array, *, log_target: bool) -> jax.Array:
    return jnp.exp(y) * (y - x) if log_target else xlogy(y, y) - y * x


def _poisson(x: jax.Array, y: jax.Array, eps: jax.Array, *, log_input: bool, full: bool) -> Any:
    losses = jnp.exp(x) - y * x if log_input else x - y * jnp.log(x + eps)
    if not full:
        return losses
    n = jnp.where(y <= 1, 1, y)
    return losses + jnp.where(y <= 1, 0, n * jnp.log(n) - n + 0.5 * jnp.log(2 * math.pi * n))


def _gaussian(x: jax.Array, y: jax.Array, var: jax.Array, eps: jax.Array, *, full: bool) -> Any:
    var = floored(var, eps)
    return 0.5 * (jnp.log(var) + jnp.square(x - y) / var + full * math.log(2 * math.pi))


mse_p = Loss("mse_loss", lambda x, y, weight: _weighted(jnp.square(x - y), weight))
l1_p = Loss("l1_loss", lambda x, y, weight: _weighted(magnitude(x - y), weight))
huber_p = Loss("huber_loss", _huber)
bce_p = Loss("binary_cross_entropy", lambda x, y, weight: _weighted(_bce(x, y), weight))
bce_with_logits_p = Loss("binary_cross_entropy_with_logits", _bce_with_logits)
kl_div_p = Loss("kl_div", _kl_div)
poisson_nll_p = Loss("poisson_nll_loss", _poisson)
gaussian_nll_p = Loss("gaussian_nll_loss", _gaussian)
soft_margin_p = Loss("soft_margin_loss", lambda x, y: jax.nn.softplus(-x * y))


def _check_pair(name: str, input: Tensor, target: Tensor, weight: Tensor | None = None) -> None:
    if weight is not None and weight.shape != input.shape:
        raise ValueError(
            f"{name}: the weight must have the input's shape {tuple(input.shape)}, got "
            f"{tuple(weight.shape)}"
        )
    if input.shape != target.shape:
        warn(
            f"{name}: using a target size {tuple(target.shape)} that is different to the input size "
            f"{tuple(input.shape)}. They are broadcast, which is rarely meant."
        )


def _weighted_loss(op: Loss, input: Tensor, target: Tensor, weight: Any, reduction: str) -> Tensor:
    _check_pair(op.name, input, target, weight)
    dtype = result_type(input, target, weight)
    if weight is None or reduction != "mean":
        return op.of(input, target, weight, reduction=reduction, dtype=dtype)
    total: Tensor = op.of(input, target, weight, reduction="sum", dtype=dtype) / weight.sum()
    return total


@functional
def mse_loss(
    input: Tensor,
    target: Tensor,
    size_average: bool | None = None,
    reduce: bool | None = None,
    reduction: str = "mean",
    weight: Tensor | None = None,
) -> Tensor:
    """Return the squared error. With a `weight`, the mean divides by the sum of the weights."""
    floating("mse_loss", input, target)
    reduction = reduction_of(reduction, size_average, reduce)
    return _weighted_loss(mse_p, input, target, weight, reduction)


@functional
def l1_loss(
    input: Tensor,
    target: Tensor,
    size_average: bool | None = None,
    reduce: bool | None = None,
    reduction: str = "mean",
    weight: Tensor | None = None,
) -> Tensor:
    """Return the absolute error. With a `weight`, the mean divides by the sum of the weights."""
    reduction = reduction_of(reduction, size_average, reduce)
    if reduction == "mean" and weight is None and not result_type(input, target).is_complex:
        floating("l1_loss", input, target)
    return _weighted_loss(l1_p, input, target, weight, reduction)


@functional
def smooth_l1_loss(
    input: Tensor,
    target: Tensor,
    size_average: bool | None = None,
    reduce: bool | None = None,
    reduction: str = "mean",
    beta: float = 1.0,
) -> Tensor:
    """Return the absolute error, rounded off to a parabola where it is below `beta`."""
    if beta < 0:
        raise RuntimeError(f"smooth_l1_loss: beta cannot be negative, got {beta}")
    if beta == 0:
        return l1_loss(input, target, size_average, reduce, reduction)
    _check_pair("smooth_l1_loss", input, target)
    reduction = reduction_of(reduction, size_average, reduce)
    dtype = floating("smooth_l1_loss", input, target)
    return huber_p.of(input, target, beta, beta, None, reduction=reduction, dtype=dtype)


@functional
def huber_loss(
    input: Tensor,
    target: Tensor,
    reduction: str = "mean",
    delta: float = 1.0,
    weight: Tensor | None = None,
) -> Tensor:
    """Return half the squared error up to `delta`, continued by a straight line."""
    if delta <= 0:
        raise RuntimeError(f"huber_loss: delta must be positive, got {delta}")
    _check_pair("huber_loss", input, target, weight)
    dtype = floating("huber_loss", input, target, weight)
    return huber_p.of(
        input, target, delta, 1, weight, reduction=reduction_of(reduction), dtype=dtype
    )


def _check_binary(name: str, input: Tensor, target: Tensor, *weights: Tensor | None) -> None:
    if input.shape != target.shape:
        raise ValueError(
            f"{name}: the target size {tuple(target.shape)} must be the same as the input size "
            f"{tuple(input.shape)}"
        )
    for weight in weights:
        if weight is not None:
            shapes.check_broadcasts_to(name, weight._layout.shape, input._layout.shape)


@functional
def binary_cross_entropy(
    input: Tensor,
    target: Tensor,
    weight: Tensor | None = None,
    size_average: bool | None = None,
    reduce: bool | None = None,
    reduction: str = "mean",
) -> Tensor:
    """Return the cross entropy of probabilities. Each logarithm is at least -100."""
    name = "binary_cross_entropy"
    reduction = reduction_of(reduction, size_average, reduce)
    _check_binary(name, input, target, weight)
    dtype = floating(name, input)
    for role, tensor in (("input", input), ("target", target)):
        message = f"{name}: all elements of {role} should be between 0 and 1"
        checks.check(peek(tensor), lambda p: ~((p >= 0) & (p <= 1)), RuntimeError, message)
    weight = held_constant(name, "weight", weight)
    return bce_p.of(input, target, weight, reduction=reduction, dtype=dtype)


@functional
def binary_cross_entropy_with_logits(
    input: Tensor,
    target: Tensor,
    weight: Tensor | None = None,
    size_average: bool | None = None,
    reduce: bool | None = None,
    reduction: str = "mean",
    pos_weight: Tensor | None = None,
) -> Tensor:
    """Return the cross entropy of `sigmoid(input)`. `pos_weight` scales the positive term."""
    name = "binary_cross_entropy_with_logits"
    reduction = reduction_of(reduction, size_average, reduce)
    _check_binary(name, input, target, weight, pos_weight)
    floating(name, input)
    operands = input, target, weight, pos_weight
    return bce_with_logits_p.of(*operands, reduction=reduction, dtype=floating(name, target))


@functional
def kl_div(
    input: Tensor,
    target: Tensor,
    size_average: bool | None = None,
    reduce: bool | None = None,
    reduction: str = "mean",
    log_target: bool = False,
) -> Tensor:
    """Return `target * (log(target) - input)`. Only "batchmean" averages true divergences."""
    floating("kl_div", input)
    floating("kl_div", target)
    by_batch = reduction == "batchmean"
    if reduction == "mean" and size_average is None and reduce is None:
        message = "kl_div: reduction='mean' divides by the support size too. 'batchmean' does not."
        warn(message)
    reduction = reduction_of("sum" if by_batch else reduction, size_average, reduce)
    dtype = result_type(input, target)
    loss = kl_div_p.of(input, target, reduction=reduction, dtype=dtype, log_target=bool(log_target))
    return loss / input.shape[0] if by_batch and input.ndim else loss


@functional
def poisson_nll_loss(
    input: Tensor,
    target: Tensor,
    log_input: bool = True,
    full: bool = False,
    size_average: bool | None = None,
    eps: float = 1e-8,
    reduce: bool | None = None,
    reduction: str = "mean",
) -> Tensor:
    """Return the negative log-likelihood of counts. `full` adds Stirling's term."""
    reduction = reduction_of(reduction, size_average, reduce)
    dtype = Promotion.INT_TO_FLOAT.apply(result_type(input, target))
    flags = {"log_input": bool(log_input), "full": bool(full)}
    return poisson_nll_p.of(input, target, eps, reduction=reduction, dtype=dtype, **flags)


@functional
def gaussian_nll_loss(
    input: Tensor,
    target: Tensor,
    var: Operand,
    full: bool = False,
    eps: float = 1e-6,
    reduction: str = "mean",
) -> Tensor:
    """Return the negative log-likelihood of `target`, for normals of mean `input`."""
    negative = "gaussian_nll_loss: var has negative entry/entries"
    if isinstance(var, Tensor):
        checks.check(peek(var), lambda v: v < 0, ValueError, negative)
        if var.shape != input.shape and var.shape == input.shape[:-1]:
            var = var.unsqueeze(-1)
        differing = [n for n, m in zip(var.shape, input.shape, strict=False) if n != m]
        if var.ndim != input.ndim or differing not in ([], [1]):
            raise ValueError(
                f"gaussian_nll_loss: var is of incorrect size {tuple(var.shape)}. Give it the input's "
                f"shape {tuple(input.shape)}, with one size 1 or without the last dimension."
            )
    elif isinstance(var, complex) or var < 0:
        raise ValueError(negative)
    operands, reduction = (input, target, var, eps), reduction_of(reduction)
    dtype = floating("gaussian_nll_loss", *operands)
    return gaussian_nll_p.of(*operands, reduction=reduction, dtype=dtype, full=bool(full))


@functional
def soft_margin_loss(
    input: Tensor,
    target: Tensor,
    size_average: bool | None = None,
    reduce: bool | None = None,
    reduction: str = "mean",
) -> Tensor:
    """Return `log(1 + exp(-target * input))`, for targets of 1 and -1."""
    reduction = reduction_of(reduction, size_average, reduce)
    shapes.check_broadcasts_to("soft_margin_loss", target._layout.shape, input._layout.shape)
    dtype = floating("soft_margin_loss", input)
    return soft_margin_p.of(input, target, reduction=reduction, dtype=dtype)
