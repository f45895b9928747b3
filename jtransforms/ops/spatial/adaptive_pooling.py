"""Pooling to a given size."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from jtransforms.base import shapes
from jtransforms.base.types import Shape
from jtransforms.dispatch.layers import functional
from jtransforms.ops.spatial import pooling_kernels as kernels
from jtransforms.ops.spatial import windows
from jtransforms.ops.spatial.pooling import maxima
from jtransforms.ops.spatial.windows import Slide, Window, apply_in_format
from jtransforms.tensors.tensor import Tensor


def _adaptive_size(name: str, rank: int, input: Tensor, output_size: Any) -> Shape:
    """Check the arguments of adaptive pooling. A size of `None` keeps the input's."""
    windows.check_rank(name, input, rank)
    if not input.dtype.is_floating_point:
        raise windows.refuse_dtype(name, input)
    if 0 in input.shape[-rank:]:
        raise RuntimeError(f"{name}: cannot pool over an empty dimension of {tuple(input.shape)}")
    if isinstance(output_size, Sequence):
        if len(output_size) != rank:
            raise RuntimeError(f"{name}: output_size must have {rank} entries, got {output_size}")
        pairs = zip(output_size, input.shape[-rank:], strict=True)
        output_size = [old if new is None else new for new, old in pairs]
    size = windows.per_dim(name, "output_size", output_size, rank, 0)
    shapes.check_size(name, (*input.shape[:-rank], *size), input.dtype)
    return size


def _even_window(input: Tensor, size: Shape) -> Window | None:
    """Return the sliding window that adaptive pooling amounts to, if the sizes divide."""
    pairs = list(zip(input.shape[-len(size) :], size, strict=True))
    if any(new == 0 or old % new for old, new in pairs):
        return None
    return tuple(Slide(old // new, old // new, 1, 0, 0) for old, new in pairs)


def _adaptive_max_pool(rank: int, input: Tensor, output_size: Any, return_indices: bool) -> Any:
    name = f"adaptive_max_pool{rank}d"
    size = _adaptive_size(name, rank, input, output_size)
    windows.check_filled(name, input, rank)
    if window := _even_window(input, size):
        return maxima(input, return_indices, window=window)
    return maxima(input, return_indices, size=size)


def adaptive_average(name: str, rank: int, input: Tensor, output_size: Any) -> Tensor:
    """Average over the windows that give the last `rank` dimensions the size asked for."""
    size = _adaptive_size(name, rank, input, output_size)
    if window := _even_window(input, size):
        return apply_in_format(kernels.avg_pool_p, input, None, window=window, counts_padding=True)
    return apply_in_format(kernels.adaptive_avg_pool_p, input, size=size)


@functional
def adaptive_max_pool1d(
    input: Tensor, output_size: int | Sequence[int | None], return_indices: bool = False
) -> Any:
    """Bring the last dimension to `output_size` by taking maxima."""
    return _adaptive_max_pool(1, input, output_size, return_indices)


@functional
def adaptive_max_pool2d(
    input: Tensor, output_size: int | Sequence[int | None], return_indices: bool = False
) -> Any:
    """Bring the last two dimensions to `output_size` by taking maxima."""
    return _adaptive_max_pool(2, input, output_size, return_indices)


@functional
def adaptive_max_pool3d(
    input: Tensor, output_size: int | Sequence[int | None], return_indices: bool = False
) -> Any:
    """Bring the last three dimensions to `output_size` by taking maxima."""
    return _adaptive_max_pool(3, input, output_size, return_indices)


@functional
def adaptive_avg_pool1d(input: Tensor, output_size: int | Sequence[int | None]) -> Tensor:
    """Bring the last dimension to `output_size` by averaging."""
    return adaptive_average("adaptive_avg_pool1d", 1, input, output_size)


@functional
def adaptive_avg_pool2d(input: Tensor, output_size: int | Sequence[int | None]) -> Tensor:
    """Bring the last two dimensions to `output_size` by averaging."""
    return adaptive_average("adaptive_avg_pool2d", 2, input, output_size)


@functional
def adaptive_avg_pool3d(input: Tensor, output_size: int | Sequence[int | None]) -> Tensor:
    """Bring the last three dimensions to `output_size` by averaging."""
    return adaptive_average("adaptive_avg_pool3d", 3, input, output_size)
