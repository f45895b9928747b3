"""Pooling over sliding windows."""

from __future__ import annotations

import math
from typing import Any

from jtransforms.base import dtypes, shapes
from jtransforms.base.types import Dims
from jtransforms.dispatch.layers import functional
from jtransforms.ops.spatial import pooling_kernels as kernels
from jtransforms.ops.spatial import windows
from jtransforms.ops.spatial.windows import Slide, Window, apply_in_format
from jtransforms.tensors.tensor import Tensor


def _read_window(
    name: str,
    rank: int,
    input: Tensor,
    kernel_size: Dims,
    stride: Dims | None,
    padding: Dims,
    dilation: Dims,
    ceil_mode: bool,
) -> Window:
    """Check the arguments. `ceil_mode` becomes more padding at the end."""
    if stride is None or not shapes.as_ints(stride):
        stride = kernel_size
    window = windows.read_window(name, rank, kernel_size, stride, padding, dilation)
    windows.check_filled(name, input, rank)
    if input.dtype is dtypes.bool or input.dtype.is_complex:
        raise windows.refuse_dtype(name, input)
    if any(slide.before > slide.kernel // 2 for slide in window):
        raise RuntimeError(
            f"{name}: padding should be at most half of the kernel size, got padding={padding} "
            f"and kernel_size={kernel_size}"
        )
    if ceil_mode:
        window = tuple(map(_rounded_up, window, input.shape[-rank:]))
    windows.check_fits(name, window, input.shape)
    return window


def _rounded_up(slide: Slide, size: int) -> Slide:
    """Make room for a last, partial window, unless it would start in the padding."""
    missing = -(size + slide.before + slide.after - slide.reach) % slide.stride
    longer = slide._replace(after=slide.after + missing)
    return longer if (longer.places(size) - 1) * slide.stride < size + slide.before else slide


def maxima(input: Tensor, return_indices: bool, **static: Any) -> Any:
    """Pool by a sliding `window` or to an adaptive `size`, with the maxima's positions if asked."""
    result = apply_in_format(kernels.max_pool_p, input, **static)
    if return_indices:
        dtype = dtypes.int64.dtype
        return result, apply_in_format(kernels.argmax_pool_p, input, dtype=dtype, **static)
    return result


def _max_pool(
    rank: int,
    input: Tensor,
    kernel_size: Dims,
    stride: Dims | None,
    padding: Dims,
    dilation: Dims,
    ceil_mode: bool,
    return_indices: bool,
) -> Any:
    name = f"max_pool{rank}d"
    window = _read_window(name, rank, input, kernel_size, stride, padding, dilation, ceil_mode)
    return maxima(input, return_indices, window=window)


def _avg_pool(
    rank: int,
    input: Tensor,
    kernel_size: Dims,
    stride: Dims | None,
    padding: Dims,
    ceil_mode: bool,
    count_include_pad: bool,
    divisor: int | None,
) -> Tensor:
    name = f"avg_pool{rank}d"
    window = _read_window(name, rank, input, kernel_size, stride, padding, 1, ceil_mode)
    if divisor is not None and (divisor := shapes.as_size(divisor)) == 0:
        raise RuntimeError(f"{name}: divisor_override must not be zero")
    counts_padding = bool(count_include_pad)
    return apply_in_format(
        kernels.avg_pool_p, input, divisor, window=window, counts_padding=counts_padding
    )


def _lp_pool(
    rank: int, input: Tensor, power: float, kernel_size: Dims, stride: Dims | None, ceil_mode: bool
) -> Tensor:
    name = f"lp_pool{rank}d"
    if power == 0:
        raise ValueError(f"{name}: norm_type must not be zero")
    window = _read_window(name, rank, input, kernel_size, stride, 0, 1, ceil_mode)
    if math.isinf(power):
        sign = 1 if power > 0 else -1
        largest: Tensor = maxima(input.abs() * sign, False, window=window)
        return largest * sign
    mean = apply_in_format(
        kernels.avg_pool_p, input**power, None, window=window, counts_padding=True
    )
    # The mask stops the root's infinite slope at a window of zeros.
    total = mean.masked_fill(mean == 0, 0) * math.prod(slide.kernel for slide in window)
    return total ** (1 / power)


@functional
def max_pool1d(
    input: Tensor,
    kernel_size: Dims,
    stride: Dims | None = None,
    padding: Dims = 0,
    dilation: Dims = 1,
    ceil_mode: bool = False,
    return_indices: bool = False,
) -> Any:
    """Take the maximum of each window over the last dimension. The first of equals wins."""
    return _max_pool(1, input, kernel_size, stride, padding, dilation, ceil_mode, return_indices)


@functional
def max_pool2d(
    input: Tensor,
    kernel_size: Dims,
    stride: Dims | None = None,
    padding: Dims = 0,
    dilation: Dims = 1,
    ceil_mode: bool = False,
    return_indices: bool = False,
) -> Any:
    """Take the maximum of each window over the last two dimensions. The first of equals wins."""
    return _max_pool(2, input, kernel_size, stride, padding, dilation, ceil_mode, return_indices)


@functional
def max_pool3d(
    input: Tensor,
    kernel_size: Dims,
    stride: Dims | None = None,
    padding: Dims = 0,
    dilation: Dims = 1,
    ceil_mode: bool = False,
    return_indices: bool = False,
) -> Any:
    """Take the maximum of each window over the last three dimensions. The first of equals wins."""
    return _max_pool(3, input, kernel_size, stride, padding, dilation, ceil_mode, return_indices)


@functional
def avg_pool1d(
    input: Tensor,
    kernel_size: Dims,
    stride: Dims | None = None,
    padding: Dims = 0,
    ceil_mode: bool = False,
    count_include_pad: bool = True,
) -> Tensor:
    """Average each window over the last dimension."""
    return _avg_pool(1, input, kernel_size, stride, padding, ceil_mode, count_include_pad, None)


@functional
def avg_pool2d(
    input: Tensor,
    kernel_size: Dims,
    stride: Dims | None = None,
    padding: Dims = 0,
    ceil_mode: bool = False,
    count_include_pad: bool = True,
    divisor_override: int | None = None,
) -> Tensor:
    """Average each window over the last two dimensions."""
    return _avg_pool(
        2, input, kernel_size, stride, padding, ceil_mode, count_include_pad, divisor_override
    )


@functional
def avg_pool3d(
    input: Tensor,
    kernel_size: Dims,
    stride: Dims | None = None,
    padding: Dims = 0,
    ceil_mode: bool = False,
    count_include_pad: bool = True,
    divisor_override: int | None = None,
) -> Tensor:
    """Average each window over the last three dimensions."""
    return _avg_pool(
        3, input, kernel_size, stride, padding, ceil_mode, count_include_pad, divisor_override
    )


@functional
def lp_pool1d(
    input: Tensor,
    norm_type: float,
    kernel_size: Dims,
    stride: Dims | None = None,
    ceil_mode: bool = False,
) -> Tensor:
    """Take the root of the sum of powers of each window over the last dimension."""
    return _lp_pool(1, input, norm_type, kernel_size, stride, ceil_mode)


@functional
def lp_pool2d(
    input: Tensor,
    norm_type: float,
    kernel_size: Dims,
    stride: Dims | None = None,
    ceil_mode: bool = False,
) -> Tensor:
    """Take the root of the sum of powers of each window over the last two dimensions."""
    return _lp_pool(2, input, norm_type, kernel_size, stride, ceil_mode)


@functional
def lp_pool3d(
    input: Tensor,
    norm_type: float,
    kernel_size: Dims,
    stride: Dims | None = None,
    ceil_mode: bool = False,
) -> Tensor:
    """Take the root of the sum of powers of each window over the last three dimensions."""
    return _lp_pool(3, input, norm_type, kernel_size, stride, ceil_mode)
