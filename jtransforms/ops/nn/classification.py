"""Losses over scores for classes."""

from __future__ import annotations

from typing import Any

import jax
import jax.numpy as jnp

from jtransforms.base import dtypes, shapes
from jtransforms.core import checks, history
from jtransforms.dispatch.layers import (
    along,
    check_integers,
    check_shape,
    floating,
    functional,
    fused,
    held_constant,
)
from jtransforms.ops.nn.losses import binary_cross_entropy_with_logits, reduced, reduction_of
from jtransforms.tensors.access import peek
from jtransforms.tensors.tensor import Tensor


def _class_dim(rank: int) -> int:
    return min(rank - 1, 1)


@fused("nll_loss", indices=2)
def nll_p(
    target: jax.Array,
    ignore_index: Any,
    x: jax.Array,
    weight: jax.Array | None,
    smoothing: jax.Array | None,
    *,
    logits: bool,
    reduction: str,
) -> jax.Array:
    dim = _class_dim(x.ndim)
    classes, target = x.shape[dim], target.astype(int)
    x = jax.nn.log_softmax(x, dim) if logits else x
    # Unlike a gather, a mask fuses with the softmax and has no scatter in its derivative.
    chosen = jnp.expand_dims(target, dim) == along(jnp.arange(classes), dim, x.ndim)
    counted = target != ignore_index
    if weight is None:
        total = jnp.sum(counted, dtype=x.dtype)
    else:
        weight = along(weight, dim, x.ndim)
        total = jnp.where(counted, jnp.where(chosen, weight, 0).sum(dim), 0).sum()
        x = x * weight
    losses = -jnp.where(chosen, x, 0).sum(dim)
    if smoothing is not None:
        losses = (1 - smoothing) * losses - smoothing / classes * x.sum(dim)
    losses = jnp.where(counted, losses, 0)
    return losses.sum() / total if reduction == "mean" else reduced(losses, reduction)


@fused("soft_cross_entropy")
def soft_cross_entropy_p(
    x: jax.Array, target: jax.Array, weight: Any, smoothing: jax.Array, *, reduction: str
) -> jax.Array:
    dim = _class_dim(x.ndim)
    terms = jax.nn.log_softmax(x, dim) * (target * (1 - smoothing) + smoothing / x.shape[dim])
    terms = terms if weight is None else terms * along(weight, dim, x.ndim)
    return reduced(-terms.sum(dim), reduction)


def _class_count(name: str, input: Tensor, weight: Tensor | None) -> int:
    floating(name, input)
    if not input.ndim:
        raise ValueError(f"{name}: expected an input with a dimension of classes, got a 0-d tensor")
    classes = input.shape[_class_dim(input.ndim)]
    check_shape(name, "a weight for each class,", weight, (classes,))
    return classes


def _check_classes(
    name: str, target: Tensor, classes: int, exempt: int | None, error: type[Exception]
) -> None:
    def is_bad(t: Any) -> Any:
        t = t.astype("int32") if t.dtype.itemsize < 4 else t
        is_outside = (t < 0) | (t >= classes)
        return is_outside if exempt is None else is_outside & (t != exempt)

    check_integers(name, "a target", target)
    message = f"{name}: Target {{}} is out of bounds for {classes} classes"
    checks.check(peek(target), is_bad, error, message)


def _class_loss(
    name: str,
    input: Tensor,
    target: Tensor,
    weight: Tensor | None,
    ignore_index: int,
    smoothing: float | None,
    reduction: str,
    *,
    logits: bool,
) -> Tensor:
    classes, dim = _class_count(name, input, weight), _class_dim(input.ndim)
    if input.ndim == 1 and target.shape == (1,):
        target = target.squeeze(0)
    expected = (*input.shape[:dim], *input.shape[dim + 1 :])
    if target.shape != expected:
        raise (RuntimeError if target.shape[:1] == expected[:1] else ValueError)(
            f"{name}: an input of shape {tuple(input.shape)} needs a target of shape {expected} (its "
            f"batch_size and any extra dimensions), got {tuple(target.shape)}"
        )
    _check_classes(name, target, classes, ignore_index, IndexError)
    if smoothing is not None and weight is not None and history.is_tracked(peek(weight)):
        raise RuntimeError(
            f"{name}: with label_smoothing, 'weight' is not differentiable. Detach it."
        )
    weight = held_constant(name, "weight", weight)
    operands = target, dtypes.fit_number(ignore_index, dtypes.int64), input, weight
    return nll_p.on(*operands, smoothing, dtype=input.dtype, logits=logits, reduction=reduction)


@functional
def nll_loss(
    input: Tensor,
    target: Tensor,
    weight: Tensor | None = None,
    size_average: bool | None = None,
    ignore_index: int = -100,
    reduce: bool | None = None,
    reduction: str = "mean",
) -> Tensor:
    """Return minus the log-probability in `input` of each target class. See `cross_entropy`."""
    reduction = reduction_of(reduction, size_average, reduce)
    return _class_loss(
        "nll_loss", input, target, weight, ignore_index, None, reduction, logits=False
    )


@functional
def cross_entropy(
    input: Tensor,
    target: Tensor,
    weight: Tensor | None = None,
    size_average: bool | None = None,
    ignore_index: int = -100,
    reduce: bool | None = None,
    reduction: str = "mean",
    label_smoothing: float = 0.0,
) -> Tensor:
    """Return the cross entropy of logits, of shape `(C,)` or `(N, C, ...)`.

    The target holds class indices, or, if it has the input's shape, probabilities. For indices,
    the mean divides by the total weight of the targets that are not `ignore_index`, and `weight`
    is a constant to derivatives.
    """
    name = "cross_entropy"
    reduction = reduction_of(reduction, size_average, reduce)
    if not 0 <= label_smoothing <= 1:
        raise RuntimeError(
            f"{name}: label_smoothing must be between 0 and 1, got {label_smoothing}"
        )
    if input.shape != target.shape:
        smoothing = label_smoothing or None  # 0 times a logit of -inf would be NaN
        return _class_loss(
            name, input, target, weight, ignore_index, smoothing, reduction, logits=True
        )
    _class_count(name, input, weight)
    if not target.is_floating_point():
        raise RuntimeError(
            f"{name}: a target with the input's shape holds class probabilities, so it must be "
            f"floating-point, got {target.dtype}. Class indices have no dimension of classes."
        )
    if ignore_index >= 0:
        raise RuntimeError(f"{name}: ignore_index is not supported for class probabilities")
    return soft_cross_entropy_p.on(input, target, weight, label_smoothing, reduction=reduction)


@fused("multi_margin_loss", indices=1)
def multi_margin_p(
    target: jax.Array, x: jax.Array, margin: jax.Array, weight: Any, *, p: int, reduction: str
) -> jax.Array:
    chosen = target[..., None] == jnp.arange(x.shape[-1])
    excess = margin - jnp.where(chosen, x, 0).sum(-1, keepdims=True) + x
    losses = (jnp.where(chosen | (excess <= 0), 0, excess) ** p).mean(-1)
    return reduced(losses if weight is None else losses * weight[target], reduction)


@fused("multilabel_margin_loss", indices=1)
def multilabel_margin_p(target: jax.Array, x: jax.Array, *, reduction: str) -> jax.Array:
    listed = jnp.cumsum(target < 0, -1) == 0
    is_target = ((target[..., None] == jnp.arange(x.shape[-1])) & listed[..., None]).any(-2)
    scores = jnp.take_along_axis(x, jnp.where(listed, target, 0), -1)
    excess = 1 - scores[..., None] + x[..., None, :]
    skipped = ~listed[..., None] | is_target[..., None, :] | (excess <= 0)
    return reduced(jnp.where(skipped, 0, excess).sum(-2).mean(-1), reduction)


def _as_rows(name: str, input: Tensor) -> Tensor:
    floating(name, input)
    if input.ndim > 2 or input.shape[-1:] == (0,):
        raise RuntimeError(
            f"{name}: expected a vector or a matrix with at least one class, got {tuple(input.shape)}"
        )
    return input if input.ndim else input.unsqueeze(0)


@functional
def multi_margin_loss(
    input: Tensor,
    target: Tensor,
    p: int = 1,
    margin: float = 1.0,
    weight: Tensor | None = None,
    size_average: bool | None = None,
    reduce: bool | None = None,
    reduction: str = "mean",
) -> Tensor:
    """Return the mean hinge loss, to the power `p`, of the target's score against each other one."""
    name = "multi_margin_loss"
    reduction = reduction_of(reduction, size_average, reduce)
    if p not in (1, 2):
        raise ValueError(f"{name}: only p == 1 and p == 2 are supported, got {p}")
    rows = _as_rows(name, input)
    count = rows.shape[0] if rows.ndim == 2 else 1
    if target.ndim > 1 or target.numel() != count:
        raise RuntimeError(f"{name}: expected {count} targets, got shape {tuple(target.shape)}")
    check_shape(name, "a weight for each class,", weight, rows.shape[-1:])
    _check_classes(name, target, rows.shape[-1], None, RuntimeError)
    operands = target, rows.reshape(*target.shape, rows.shape[-1]), margin, weight
    return multi_margin_p.on(*operands, dtype=input.dtype, p=int(p), reduction=reduction)


@functional
def multilabel_margin_loss(
    input: Tensor,
    target: Tensor,
    size_average: bool | None = None,
    reduce: bool | None = None,
    reduction: str = "mean",
) -> Tensor:
    """Return the hinge loss of each target class against each other one. A -1 ends the targets."""
    name = "multilabel_margin_loss"
    reduction = reduction_of(reduction, size_average, reduce)
    rows, target = _as_rows(name, input), target if target.ndim else target.unsqueeze(0)
    check_shape(name, "a target", target, rows.shape)
    _check_classes(name, target, rows.shape[-1], -1, RuntimeError)
    return multilabel_margin_p.on(target, rows, reduction=reduction)


@functional
def multilabel_soft_margin_loss(
    input: Tensor,
    target: Tensor,
    weight: Tensor | None = None,
    size_average: bool | None = None,
    reduce: bool | None = None,
    reduction: str = "mean",
) -> Tensor:
    """Return the binary cross entropy of logits, averaged over the last dimension."""
    reduction = reduction_of(reduction, size_average, reduce)
    dtype = floating("multilabel_soft_margin_loss", input, target)
    shape = shapes.broadcast(input.shape, target.shape, name="multilabel_soft_margin_loss")
    pair = input.expand(shape), target.to(dtype).expand(shape)
    terms = binary_cross_entropy_with_logits(*pair, reduction="none")
    losses = (terms if weight is None else terms * weight).sum(input.ndim - 1) / input.size(-1)
    return losses if reduction == "none" else losses.mean() if reduction == "mean" else losses.sum()
