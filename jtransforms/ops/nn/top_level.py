"""The neural-network operators that PyTorch also has at its top level, in those signatures."""

from __future__ import annotations

from jtransforms.base.types import Dims
from jtransforms.ops.nn import dropout as drops
from jtransforms.ops.nn import normalization
from jtransforms.ops.nn.embedding import embedding as functional_embedding
from jtransforms.tensors.tensor import Tensor

# `cudnn_enable` and `cudnn_enabled` permit a choice of kernel, which XLA makes here.


def layer_norm(
    input: Tensor,
    normalized_shape: Dims,
    weight: Tensor | None = None,
    bias: Tensor | None = None,
    eps: float = 1e-5,
    cudnn_enable: bool = True,
) -> Tensor:
    """See `nn.functional.layer_norm`."""
    return normalization.layer_norm(input, normalized_shape, weight, bias, eps)


def group_norm(
    input: Tensor,
    num_groups: int,
    weight: Tensor | None = None,
    bias: Tensor | None = None,
    eps: float = 1e-5,
    cudnn_enabled: bool = True,
) -> Tensor:
    """See `nn.functional.group_norm`."""
    return normalization.group_norm(input, num_groups, weight, bias, eps)


def batch_norm(
    input: Tensor,
    weight: Tensor | None,
    bias: Tensor | None,
    running_mean: Tensor | None,
    running_var: Tensor | None,
    training: bool,
    momentum: float,
    eps: float,
    cudnn_enabled: bool,
) -> Tensor:
    """See `nn.functional.batch_norm`, which takes the statistics before the parameters."""
    tensors = input, running_mean, running_var, weight, bias
    return normalization.batch_norm(*tensors, training, momentum, eps)


def instance_norm(
    input: Tensor,
    weight: Tensor | None,
    bias: Tensor | None,
    running_mean: Tensor | None,
    running_var: Tensor | None,
    use_input_stats: bool,
    momentum: float,
    eps: float,
    cudnn_enabled: bool,
) -> Tensor:
    """See `nn.functional.instance_norm`, which takes the statistics before the parameters."""
    tensors = input, running_mean, running_var, weight, bias
    return normalization.instance_norm(*tensors, use_input_stats, momentum, eps)


def embedding(
    weight: Tensor,
    indices: Tensor,
    padding_idx: int = -1,
    scale_grad_by_freq: bool = False,
    sparse: bool = False,
) -> Tensor:
    """See `nn.functional.embedding`. Here a negative `padding_idx` means that there is none."""
    padding = padding_idx if padding_idx >= 0 else None
    return functional_embedding(indices, weight, padding, None, 2.0, scale_grad_by_freq, sparse)


def dropout(input: Tensor, p: float, train: bool) -> Tensor:
    """See `nn.functional.dropout`."""
    return drops.dropout(input, p, train)


def dropout_(input: Tensor, p: float, train: bool) -> Tensor:
    """The in-place form of `dropout`."""
    return drops.dropout(input, p, train, inplace=True)


def alpha_dropout(input: Tensor, p: float, train: bool) -> Tensor:
    """See `nn.functional.alpha_dropout`."""
    return drops.alpha_dropout(input, p, train)
