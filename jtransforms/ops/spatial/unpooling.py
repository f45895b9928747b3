"""The partial inverse of max-pooling."""

from __future__ import annotations

import math

from jtransforms.base import dtypes, shapes
from jtransforms.base.types import Dims
from jtransforms.core import checks
from jtransforms.dispatch.layers import functional
from jtransforms.ops.spatial import pooling_kernels as kernels
from jtransforms.ops.spatial import windows
from jtransforms.ops.spatial.windows import apply_in_format
from jtransforms.tensors.access import read
from jtransforms.tensors.tensor import Tensor


def _max_unpool(
    rank: int,
    input: Tensor,
    indices: Tensor,
    kernel_size: Dims,
    stride: Dims | None,
    padding: Dims,
    output_size: Dims | None,
) -> Tensor:
    name = f"max_unpool{rank}d"
    stride = kernel_size if stride is None else stride
    window = windows.read_window(name, rank, kernel_size, stride, padding, 1)
    windows.check_filled(name, input, rank)
    if indices.shape != input.shape or indices.dtype != dtypes.int64:
        raise RuntimeError(
            f"{name}: expected int64 indices of the input's shape {tuple(input.shape)}, got "
            f"{indices.dtype} of shape {tuple(indices.shape)}"
        )
    usual = size = tuple(
        (n - 1) * s.stride + s.kernel - 2 * s.before
        for s, n in zip(window, input.shape[-rank:], strict=True)
    )
    if output_size is not None:
        size = shapes.as_ints(output_size)
        size = size[2:] if len(size) == rank + 2 else size
        if len(size) != rank or any(
            abs(given - n) >= s.stride for given, n, s in zip(size, usual, window, strict=True)
        ):
            raise ValueError(
                f"{name}: invalid output_size {output_size}: it must differ from {usual} by less "
                f"than the stride {stride}"
            )
    shapes.check_size(name, (*input.shape[:-rank], *size), input.dtype)
    count = math.prod(size)
    message = f"{name}: found an invalid max index {{}} for outputs of size {size}"
    checks.check(read(indices), lambda i: (i < 0) | (i >= count), RuntimeError, message)
    return apply_in_format(kernels.unpool_p, input, indices, size=size)


@functional
def max_unpool1d(
    input: Tensor,
    indices: Tensor,
    kernel_size: Dims,
    stride: Dims | None = None,
    padding: Dims = 0,
    output_size: Dims | None = None,
) -> Tensor:
    """Put values back where `max_pool1d` found them, among zeros."""
    return _max_unpool(1, input, indices, kernel_size, stride, padding, output_size)


@functional
def max_unpool2d(
    input: Tensor,
    indices: Tensor,
    kernel_size: Dims,
    stride: Dims | None = None,
    padding: Dims = 0,
    output_size: Dims | None = None,
) -> Tensor:
    """Put values back where `max_pool2d` found them, among zeros."""
    return _max_unpool(2, input, indices, kernel_size, stride, padding, output_size)


@functional
def max_unpool3d(
    input: Tensor,
    indices: Tensor,
    kernel_size: Dims,
    stride: Dims | None = None,
    padding: Dims = 0,
    output_size: Dims | None = None,
) -> Tensor:
    """Put values back where `max_pool3d` found them, among zeros."""
    return _max_unpool(3, input, indices, kernel_size, stride, padding, output_size)
