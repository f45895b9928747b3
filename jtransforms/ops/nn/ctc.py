"""The connectionist temporal classification loss."""

from __future__ import annotations

from typing import Any

import jax
import jax.numpy as jnp

from jtransforms.core import checks
from jtransforms.core.primitive import primitive
from jtransforms.dispatch.apply import apply
from jtransforms.dispatch.layers import check_integers, floating, functional, fused
from jtransforms.ops.nn.losses import reduced, reduction_of
from jtransforms.tensors.access import peek
from jtransforms.tensors.tensor import Tensor


def _log_sum(*terms: jax.Array) -> jax.Array:
    """Add probabilities given as logarithms. Where all are 0, the slopes are 0 and not NaN."""
    stacked = jnp.stack(terms)
    is_impossible = (stacked == -jnp.inf).all(0)
    return jnp.where(
        is_impossible, -jnp.inf, jax.nn.logsumexp(jnp.where(is_impossible, 0, stacked), 0)
    )


def _shifted(x: jax.Array, steps: int, fill: Any) -> jax.Array:
    return jnp.pad(x, (steps, 0), constant_values=fill)[: x.size]


def _sequence_loss(x: jax.Array, labels: jax.Array, frames: Any, length: Any, blank: Any) -> Any:
    """Run the forward recursion over the labels of one sequence, with blanks around each."""
    states = jnp.full(2 * labels.size + 1, blank).at[1::2].set(labels.astype(int))
    may_skip = (states != _shifted(states, 2, -1)) & (jnp.arange(states.size) % 2 == 1)
    is_read = (jnp.arange(len(x)) < frames)[:, None]
    x = jnp.where(is_read, x, 0)

    def step(alpha: jax.Array, frame: tuple[jax.Array, jax.Array]) -> tuple[jax.Array, None]:
        skipped = jnp.where(may_skip, _shifted(alpha, 2, -jnp.inf), -jnp.inf)
        arrived = _log_sum(alpha, _shifted(alpha, 1, -jnp.inf), skipped) + frame[0]
        return jnp.where(frame[1], arrived, alpha), None

    start = jnp.full(states.size, -jnp.inf, x.dtype).at[0].set(0)
    alpha = jax.lax.scan(step, start, (x[:, states], is_read))[0]
    loss = -_log_sum(alpha[2 * length], _shifted(alpha, 1, -jnp.inf)[2 * length])
    # PyTorch's gradient has the extra term `exp(x)`, which a log_softmax before it cancels.
    mass = jnp.where(is_read, jnp.exp(x), 0).sum()
    return loss + (mass - jax.lax.stop_gradient(mass))


@fused("ctc_loss", indices=4)
def ctc_p(
    labels: jax.Array,
    frames: jax.Array,
    lengths: jax.Array,
    blank: Any,
    x: jax.Array,
    *,
    zero_infinity: bool,
    reduction: str,
) -> jax.Array:
    losses = jax.vmap(_sequence_loss, (1, 0, 0, 0, None))(
        x, labels, frames, lengths.astype(int), blank
    )
    if zero_infinity:
        losses = jnp.where(losses == jnp.inf, 0, losses)
    return reduced(losses / jnp.maximum(lengths, 1) if reduction == "mean" else losses, reduction)


@primitive("ctc_labels", differentiable=False)
def ctc_labels_p(targets: jax.Array, lengths: jax.Array, *, width: int) -> jax.Array:
    """Gives one row of labels a sequence, padded with zeros."""
    positions = jnp.arange(width)
    if targets.ndim == 1:
        targets = targets[(jnp.cumsum(lengths) - lengths)[:, None] + positions]
    return jnp.where(positions < lengths[:, None], targets[:, :width], 0).astype(int)


def _check_range(role: str, tensor: Tensor, largest: int) -> None:
    message = f"ctc_loss: expected {role} to be between 0 and {largest}, got {{}}"
    checks.check(peek(tensor), lambda n: (n < 0) | (n > largest), RuntimeError, message)


def _lengths(role: str, lengths: Tensor, count: int, largest: int) -> Tensor:
    check_integers("ctc_loss", role, lengths)
    if lengths.numel() != count:
        raise RuntimeError(f"ctc_loss: expected {count} {role}, got shape {tuple(lengths.shape)}")
    _check_range(role, lengths, largest)
    return lengths.reshape(count)


@functional
def ctc_loss(
    log_probs: Tensor,
    targets: Tensor,
    input_lengths: Tensor,
    target_lengths: Tensor,
    blank: int = 0,
    reduction: str = "mean",
    zero_infinity: bool = False,
) -> Tensor:
    """Return the negative log-likelihood of each target, summed over its alignments.

    Args:
        log_probs: The result of a log_softmax, of shape `(T, N, C)` or `(T, C)`.
        targets: Padded labels of shape `(N, S)`, or all the sequences' labels in one vector.
        input_lengths: How many of the `T` frames each sequence has.
        target_lengths: How many labels each sequence has.
        blank: The class that stands for no label.
        reduction: The "mean" first divides each loss by its target's length.
        zero_infinity: Whether a target that has no alignment costs 0 instead of infinity.
    """
    floating("ctc_loss", log_probs)
    reduction = reduction_of(reduction)
    x = log_probs.unsqueeze(1) if log_probs.ndim == 2 else log_probs
    if (
        x.ndim != 3
        or not x.numel()
        or targets.shape[:-1] not in ((), x.shape[1:2])
        or not targets.ndim
    ):
        raise RuntimeError(
            "ctc_loss: expected non-empty log_probs of shape (T, N, C) or (T, C), and targets of shape "
            f"(N, S) or (S,); got {tuple(log_probs.shape)} and {tuple(targets.shape)}"
        )
    (steps, count, classes), width = x.shape, targets.shape[-1]
    if not 0 <= blank < classes:
        raise RuntimeError(f"ctc_loss: blank must be one of the {classes} classes, got {blank}")
    frames = _lengths("input_lengths", input_lengths, count, steps)
    lengths = _lengths("target_lengths", target_lengths, count, width)
    if targets.ndim == 1:
        message = f"ctc_loss: the target_lengths add up to {{}}, but there are {width} targets"
        checks.check(peek(lengths.sum()), lambda n: n != width, RuntimeError, message)
        if checks.is_known(peek(lengths)):  # rows as wide as the whole vector would waste work
            width = int(lengths.max())
    labels = apply(ctc_labels_p, targets, lengths, width=width)
    _check_range("targets", labels, classes - 1)
    operands = labels, frames, lengths, blank, x
    loss = ctc_p.on(*operands, zero_infinity=bool(zero_infinity), reduction=reduction)
    return loss if log_probs.ndim == 3 else loss.reshape(())
