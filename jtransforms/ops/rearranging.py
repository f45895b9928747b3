"""Copies that reverse, rotate or repeat a tensor's elements."""

from __future__ import annotations

import jax
import jax.numpy as jnp

from jtransforms.core import shapes
from jtransforms.core.apply import apply
from jtransforms.core.operator import operator
from jtransforms.core.primitive import primitive
from jtransforms.core.tensor import Tensor
from jtransforms.core.types import Dims, Shape
from jtransforms.core.values import tangent_follows

__all__ = ["tile"]


@tangent_follows
@primitive("tile", linear=True)
def tile_p(x: jax.Array, *, repeats: Shape) -> jax.Array:
    return jnp.tile(x, repeats)


@operator()
def repeat(input: Tensor, *sizes: Dims, repeats: Dims | None = None) -> Tensor:
    """Lay copies of the tensor side by side: one count a dimension, with new ones in front."""
    counts = shapes.as_ints(sizes if repeats is None else repeats)
    added = len(counts) - input.ndim
    if added < 0:
        raise RuntimeError(
            f"repeat: {counts} has fewer entries than shape {tuple(input.shape)} has dimensions. "
            "Use tile, which pads them with 1s."
        )
    padded = (1,) * added + input._layout.shape
    shape = tuple(count * size for count, size in zip(counts, padded, strict=True))
    shapes.check_size("repeat", counts)
    shapes.check_size("repeat", shape, input.dtype)
    return apply(tile_p, input, repeats=counts)


@operator()
def tile(input: Tensor, *sizes: Dims, dims: Dims | None = None) -> Tensor:
    """Like `repeat`, but leading dimensions without a count stay as they are."""
    counts = shapes.as_ints(sizes if dims is None else dims)
    return repeat(input, (1,) * (input.ndim - len(counts)) + counts)
