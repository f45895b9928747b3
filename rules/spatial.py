"""Batch rules for pooling, padding and resampling."""

from __future__ import annotations

from typing import Any

from jtransforms.core import values
from jtransforms.core.batching import Pair
from jtransforms.ops.spatial import grids, padding, patches, pooling_kernels, resampling

from . import families
from .helpers import batch_rule, batch_size, bdim_to_front, reshape_dim_into, reshape_dim_outof

families.leading_bdims(
    grids.affine_grid_p,
    padding.pad_constant_p,
    padding.pad_from_input_p,
    patches.patches_p,
    patches.sum_patches_p,
    pooling_kernels.adaptive_avg_pool_p,
    pooling_kernels.argmax_pool_p,
    pooling_kernels.avg_pool_p,
    pooling_kernels.max_pool_p,
    resampling.resample_p,
)

families.variadic_bdims(pooling_kernels.unpool_p)


@batch_rule(grids.grid_sample_p)
def _grid_sample(x: Pair, grid: Pair, **options: Any) -> Pair:
    if x.bdim is None:  # more points
        points = values.movedim(bdim_to_front(grid), 0, 1)
        return Pair(grids.grid_sample_p(x.value, points, **options), 2)
    size, dim = batch_size(x, grid), 1 if grid.bdim is None else 0  # more channels, or more images
    points = grid.value if grid.bdim is None else reshape_dim_into(grid.bdim, 0, grid.value)
    result = grids.grid_sample_p(reshape_dim_into(x.bdim, dim, x.value), points, **options)
    return Pair(reshape_dim_outof(dim, size, result, x.shape[dim]), dim)
