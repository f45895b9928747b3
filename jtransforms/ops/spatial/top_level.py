"""The operators on images that PyTorch also has, or only has, at its top level."""

from __future__ import annotations

from jtransforms.base import shapes
from jtransforms.base.types import Dims, Number
from jtransforms.dispatch.operator import operator
from jtransforms.ops.spatial import adaptive_pooling, padding
from jtransforms.ops.spatial.convolution import (
    conv1d,
    conv2d,
    conv3d,
    conv_transpose1d,
    conv_transpose2d,
    conv_transpose3d,
)
from jtransforms.tensors.tensor import Tensor


@operator(method=False)
def adaptive_max_pool1d(input: Tensor, output_size: Dims) -> tuple[Tensor, Tensor]:
    """Bring the last dimension to `output_size` by taking maxima, and give their positions too."""
    maxima, positions = adaptive_pooling.adaptive_max_pool1d(input, output_size, True)
    return maxima, positions


@operator(method=False)
def constant_pad_nd(input: Tensor, pad: Dims, value: Number = 0) -> Tensor:
    """Pad with a constant, as `nn.functional.pad` does."""
    return padding.pad(input, pad, "constant", value)


@operator(method=False)
def convolution(
    input: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    stride: Dims,
    padding: Dims,
    dilation: Dims,
    transposed: bool,
    output_padding: Dims,
    groups: int,
) -> Tensor:
    """Apply the convolution, or the transposed one, that the weight's rank stands for."""
    if input.ndim != weight.ndim or weight.ndim not in (3, 4, 5):
        raise RuntimeError(
            "convolution: the input and the weight must both be 3D, 4D or 5D, got shapes "
            f"{tuple(input.shape)} and {tuple(weight.shape)}"
        )
    if transposed:
        spread = (conv_transpose1d, conv_transpose2d, conv_transpose3d)[weight.ndim - 3]
        return spread(input, weight, bias, stride, padding, output_padding, groups, dilation)
    if any(shapes.as_ints(output_padding)):
        raise RuntimeError(f"convolution: output_padding={output_padding} needs transposed=True")
    return (conv1d, conv2d, conv3d)[weight.ndim - 3](
        input, weight, bias, stride, padding, dilation, groups
    )
