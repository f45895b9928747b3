"""The helpers of `torch.nn.utils` that need no modules."""

from __future__ import annotations

import sys
from collections.abc import Iterable
from typing import cast

from jtransforms.core.grad_mode import no_grad
from jtransforms.ops.arranging.joining import cat, stack
from jtransforms.ops.basics.creation import zeros
from jtransforms.ops.spatial.padding import pad
from jtransforms.tensors.convert import as_argument
from jtransforms.tensors.tensor import Tensor

__all__ = [
    "clip_grad_norm_", "clip_grad_value_", "clip_grads_with_norm_", "get_total_norm",
    "pad_sequence", "parameters_to_vector", "unpad_sequence", "vector_to_parameters",
]  # fmt: skip


def parameters_to_vector(parameters: Iterable[Tensor]) -> Tensor:
    """Join the elements of some tensors into one vector."""
    return cat([parameter.view(-1) for parameter in parameters])


def vector_to_parameters(vec: Tensor, parameters: Iterable[Tensor]) -> None:
    """Copy consecutive pieces of a vector into some tensors. Unlike in PyTorch, none aliases it."""
    targets = [parameter.detach() for parameter in parameters]
    sizes = [target.numel() for target in targets]
    for target, piece in zip(targets, vec.detach()[: sum(sizes)].split(sizes), strict=True):
        target.copy_(piece.view_as(target))


def get_total_norm(
    tensors: Tensor | Iterable[Tensor],
    norm_type: float = 2.0,
    error_if_nonfinite: bool = False,
    foreach: bool | None = None,
) -> Tensor:
    """Return the norm of the tensors' norms, without derivative history.

    `foreach` picks one of PyTorch's kernels. Here there is one, with the result of either.
    """
    listed = [tensors] if isinstance(tensors, Tensor) else tensors
    norms = [tensor.detach().norm(float(norm_type)) for tensor in listed]
    total = stack(norms).norm(float(norm_type)) if norms else zeros(())
    if error_if_nonfinite and not total.isfinite():
        raise RuntimeError(f"get_total_norm: the norm of order {norm_type} is non-finite")
    return total


def _gradients(parameters: Tensor | Iterable[Tensor]) -> list[Tensor]:
    listed = [parameters] if hasattr(parameters, "grad") else parameters
    return [as_argument(x.grad) for x in cast(Iterable[Tensor], listed) if x.grad is not None]


def _scale_down(gradients: list[Tensor], max_norm: float, total_norm: Tensor) -> None:
    with no_grad():
        factor = (max_norm / (total_norm + 1e-6)).clamp(max=1.0)
        for gradient in gradients:
            gradient.mul_(factor)


def clip_grads_with_norm_(
    parameters: Tensor | Iterable[Tensor],
    max_norm: float,
    total_norm: Tensor,
    foreach: bool | None = None,
) -> None:
    """Scale each `grad` in place by `max_norm / total_norm`, if that is below 1."""
    _scale_down(_gradients(parameters), max_norm, total_norm)


def clip_grad_norm_(
    parameters: Tensor | Iterable[Tensor],
    max_norm: float,
    norm_type: float = 2.0,
    error_if_nonfinite: bool = False,
    foreach: bool | None = None,
) -> Tensor:
    """Scale each `grad` in place, so that their joint norm is at most `max_norm`. Return what it was."""
    gradients = _gradients(parameters)
    total = get_total_norm(gradients, norm_type, error_if_nonfinite)
    _scale_down(gradients, max_norm, total)
    return total


def clip_grad_value_(
    parameters: Tensor | Iterable[Tensor], clip_value: float, foreach: bool | None = None
) -> None:
    """Clamp each `grad` in place, to at most `clip_value` in magnitude."""
    with no_grad():
        for gradient in _gradients(parameters):
            gradient.clamp_(-clip_value, clip_value)


def pad_sequence(
    sequences: Tensor | Iterable[Tensor],
    batch_first: bool = False,
    padding_value: float = 0.0,
    padding_side: str = "right",
) -> Tensor:
    """Stack tensors whose first dimensions differ, padding each to the longest."""
    listed = list(sequences)
    if not listed:
        raise RuntimeError("pad_sequence: received an empty list of sequences")
    if padding_side not in ("left", "right"):
        raise RuntimeError(f"pad_sequence: padding_side is 'left' or 'right', got {padding_side!r}")
    longest, padded = max(map(len, listed)), []
    for sequence in listed:
        gap = longest - len(sequence)
        widths = (0, 0) * (sequence.ndim - 1) + ((gap, 0) if padding_side == "left" else (0, gap))
        padded.append(pad(sequence.to(listed[0].dtype), widths, value=padding_value))
    return stack(padded, 0 if batch_first else 1)


def unpad_sequence(
    padded_sequences: Tensor, lengths: Tensor, batch_first: bool = False
) -> list[Tensor]:
    """Undo `pad_sequence`, for padding on the right."""
    rows = padded_sequences.unbind(0 if batch_first else 1)
    return [row[:length].clone() for row, length in zip(rows, lengths.tolist(), strict=True)]


# PyTorch's users know the padding helpers from `torch.nn.utils.rnn`.
rnn = sys.modules[f"{__name__}.rnn"] = sys.modules[__name__]
