"""Convolutions and transposed convolutions."""

from __future__ import annotations

from typing import Any

from jtransforms.base import dtypes, shapes
from jtransforms.base.types import Dims
from jtransforms.core.primitive import Primitive
from jtransforms.dispatch.apply import evaluate
from jtransforms.dispatch.layers import functional
from jtransforms.ops.spatial import windows
from jtransforms.ops.spatial.convolution_kernels import convolve_p, to_input_p
from jtransforms.tensors.tensor import Tensor


def _check_operands(
    name: str,
    rank: int,
    input: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    groups: int,
    transposed: bool,
) -> int:
    """Check shapes and types, and return the number of output channels."""
    windows.check_rank(name, input, rank)
    if groups < 1:
        raise RuntimeError(f"{name}: groups must be at least 1, got {groups}")
    given = f"a weight of shape {tuple(weight.shape)} with groups={groups}"
    if weight.ndim != rank + 2 or weight.shape[0] < groups or weight.shape[0] % groups:
        raise RuntimeError(
            f"{name}: expected a {rank + 2}D weight whose first size is a positive multiple of "
            f"groups, got {given}"
        )
    channels = weight.shape[1] * groups, weight.shape[0]
    taken, made = channels[::-1] if transposed else channels
    if input.shape[-rank - 1] != taken:
        raise RuntimeError(
            f"{name}: for {given}, expected the input {tuple(input.shape)} to have {taken} "
            f"channels, but got {input.shape[-rank - 1]} channels instead"
        )
    if bias is not None and bias.shape != (made,):
        raise RuntimeError(
            f"{name}: for {given}, expected a bias of shape ({made},), got {tuple(bias.shape)}"
        )
    if 0 in input.shape[-rank:] and 0 not in input.shape[:-rank]:
        raise RuntimeError(
            f"{name}: only the batch or the channels may be empty, got shape {tuple(input.shape)}"
        )
    for other in (weight, bias):
        if other is not None and other.dtype != input.dtype:
            raise RuntimeError(
                f"{name}: the input, weight and bias must have one dtype, got {input.dtype} and "
                f"{other.dtype}. Convert one with .to()."
            )
    if input.dtype is dtypes.bool:
        raise windows.refuse_dtype(name, input)
    return made


def _run(
    op: Primitive, input: Tensor, weight: Tensor, bias: Tensor | None, **static: Any
) -> Tensor:
    """Apply a primitive to an input with or without a batch, and add the bias."""
    batch = input if input.ndim == weight.ndim else input.unsqueeze(0)
    value, is_new = evaluate(op, (batch, weight), static)
    channels_last = windows.is_channels_last(batch) or windows.is_channels_last(weight)
    result = windows.formatted(value, channels_last, is_new)
    if bias is not None:
        result = result + bias.reshape(bias.shape[0], *[1] * (weight.ndim - 2))
    return result if batch is input else result.squeeze(0)


def _convolve(
    rank: int,
    input: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    stride: Dims,
    padding: Dims | str,
    dilation: Dims,
    groups: int,
) -> Tensor:
    name, groups = f"conv{rank}d", shapes.as_size(groups)
    made = _check_operands(name, rank, input, weight, bias, groups, transposed=False)
    amount = 0 if isinstance(padding, str) else padding
    window = windows.read_window(name, rank, weight.shape[2:], stride, amount, dilation)
    if padding == "same":
        if any(slide.stride != 1 for slide in window):
            raise RuntimeError(f"{name}: padding='same' needs a stride of 1, got {stride}")
        window = tuple(s._replace(before=(s.reach - 1) // 2, after=s.reach // 2) for s in window)
    elif isinstance(padding, str) and padding != "valid":
        raise RuntimeError(f"{name}: padding must be 'valid', 'same' or numbers, got {padding!r}")
    windows.check_fits(name, window, input.shape)
    size = windows.output_size(window, input.shape)
    shapes.check_size(name, (*input.shape[: -rank - 1], made, *size), input.dtype)
    return _run(convolve_p, input, weight, bias, window=window, groups=groups)


def _convolve_transposed(
    rank: int,
    input: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    stride: Dims,
    padding: Dims,
    output_padding: Dims,
    groups: int,
    dilation: Dims,
) -> Tensor:
    name, groups = f"conv_transpose{rank}d", shapes.as_size(groups)
    made = _check_operands(name, rank, input, weight, bias, groups, transposed=True)
    window = windows.read_window(name, rank, weight.shape[2:], stride, padding, dilation)
    extras = windows.per_dim(name, "output_padding", output_padding, rank, 0)
    if any(extra >= max(s.stride, s.dilation) for s, extra in zip(window, extras, strict=True)):
        raise RuntimeError(
            f"{name}: output_padding must be smaller than either stride or dilation, got "
            f"output_padding={output_padding}, stride={stride}, dilation={dilation}"
        )
    window = tuple(s._replace(after=s.after - n) for s, n in zip(window, extras, strict=True))
    size = tuple(
        (n - 1) * s.stride + s.reach - s.before - s.after
        for s, n in zip(window, input.shape[-rank:], strict=True)
    )
    if any(n < 1 for n in size):
        raise RuntimeError(
            f"{name}: an input of shape {tuple(input.shape)} gives the output size {size}, which "
            "is too small. Use less padding."
        )
    shapes.check_size(name, (*input.shape[: -rank - 1], made, *size), input.dtype)
    return _run(to_input_p, input, weight, bias, window=window, groups=groups, size=size)


@functional
def conv1d(
    input: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    stride: Dims = 1,
    padding: Dims | str = 0,
    dilation: Dims = 1,
    groups: int = 1,
) -> Tensor:
    """Cross-correlate signals with filters of shape `(out, in / groups, *kernel)`."""
    return _convolve(1, input, weight, bias, stride, padding, dilation, groups)


@functional
def conv2d(
    input: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    stride: Dims = 1,
    padding: Dims | str = 0,
    dilation: Dims = 1,
    groups: int = 1,
) -> Tensor:
    """Cross-correlate images with filters of shape `(out, in / groups, *kernel)`."""
    return _convolve(2, input, weight, bias, stride, padding, dilation, groups)


@functional
def conv3d(
    input: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    stride: Dims = 1,
    padding: Dims | str = 0,
    dilation: Dims = 1,
    groups: int = 1,
) -> Tensor:
    """Cross-correlate volumes with filters of shape `(out, in / groups, *kernel)`."""
    return _convolve(3, input, weight, bias, stride, padding, dilation, groups)


@functional
def conv_transpose1d(
    input: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    stride: Dims = 1,
    padding: Dims = 0,
    output_padding: Dims = 0,
    groups: int = 1,
    dilation: Dims = 1,
) -> Tensor:
    """Apply the transpose of `conv1d`, with filters of shape `(in, out / groups, *kernel)`."""
    return _convolve_transposed(
        1, input, weight, bias, stride, padding, output_padding, groups, dilation
    )


@functional
def conv_transpose2d(
    input: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    stride: Dims = 1,
    padding: Dims = 0,
    output_padding: Dims = 0,
    groups: int = 1,
    dilation: Dims = 1,
) -> Tensor:
    """Apply the transpose of `conv2d`, with filters of shape `(in, out / groups, *kernel)`."""
    return _convolve_transposed(
        2, input, weight, bias, stride, padding, output_padding, groups, dilation
    )


@functional
def conv_transpose3d(
    input: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    stride: Dims = 1,
    padding: Dims = 0,
    output_padding: Dims = 0,
    groups: int = 1,
    dilation: Dims = 1,
) -> Tensor:
    """Apply the transpose of `conv3d`, with filters of shape `(in, out / groups, *kernel)`."""
    return _convolve_transposed(
        3, input, weight, bias, stride, padding, output_padding, groups, dilation
    )
