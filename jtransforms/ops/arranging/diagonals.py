"""Diagonals and triangles of matrices."""

from __future__ import annotations

from typing import Any

import jax
import jax.numpy as jnp

from jtransforms.base import shapes
from jtransforms.core import values
from jtransforms.core.primitive import primitive
from jtransforms.core.values import tangent_follows
from jtransforms.dispatch.apply import apply, copied
from jtransforms.dispatch.operator import Operand, operator
from jtransforms.dispatch.tags import INPLACE
from jtransforms.ops.basics.writes import fill_
from jtransforms.ops.views import shaping as views
from jtransforms.ops.views.slicing import split_with_sizes
from jtransforms.tensors.tensor import Tensor
from jtransforms.tensors.views import kinds


@tangent_follows
@primitive("triangle", linear=True)
def triangle_p(x: jax.Array, diagonal: Any, *, upper: bool) -> jax.Array:
    offsets = jnp.arange(x.shape[-1]) - jnp.arange(x.shape[-2])[:, None]
    return jnp.where(offsets >= diagonal if upper else offsets <= diagonal, x, jnp.zeros_like(x))


def _triangle(name: str, input: Tensor, diagonal: int, *, upper: bool) -> Tensor:
    if input.ndim < 2:
        raise RuntimeError(
            f"{name}: the input must have at least 2 dimensions, got shape {tuple(input.shape)}"
        )
    clamped = max(-(2**31), min(shapes.as_size(diagonal), 2**31 - 1))
    return apply(triangle_p, input, clamped, upper=upper)


@operator(inplace=True)
def tril(input: Tensor, diagonal: int = 0) -> Tensor:
    """Zero the entries of each matrix above a diagonal."""
    return _triangle("tril", input, diagonal, upper=False)


@operator(inplace=True)
def triu(input: Tensor, diagonal: int = 0) -> Tensor:
    """Zero the entries of each matrix below a diagonal."""
    return _triangle("triu", input, diagonal, upper=True)


@operator()
def diag_embed(input: Tensor, offset: int = 0, dim1: int = -2, dim2: int = -1) -> Tensor:
    """Put the last dimension on a diagonal of two new dimensions, with zeros elsewhere."""
    first, second = (shapes.wrap_dim(dim, input.ndim + 1) for dim in (dim1, dim2))
    if first == second:
        raise RuntimeError(f"diag_embed: the dimensions cannot be identical, got {dim1} and {dim2}")
    shape, offset = list(input.shape[:-1]), shapes.as_size(offset)
    for dim in sorted((first, second)):
        shape.insert(dim, input.shape[-1] + abs(offset))
    shapes.check_size("diag_embed", tuple(shape), input.dtype)
    zeros = values.full(shape, False, input.dtype)
    return apply(kinds.diagonal.inverse, zeros, input, offset=offset, dim1=first, dim2=second)


@operator()
def diag(input: Tensor, diagonal: int = 0) -> Tensor:
    """Put a vector on a diagonal of a matrix of zeros, or copy a diagonal of a matrix."""
    if input.ndim not in (1, 2):
        raise RuntimeError(
            f"diag supports 1D or 2D tensors, got shape {tuple(input.shape)}. For a batch, use "
            "diag_embed or diagonal."
        )
    if input.ndim == 1:
        return diag_embed(input, diagonal)
    return copied(views.diagonal(input, diagonal))


@operator()
def diagflat(input: Tensor, offset: int = 0) -> Tensor:
    """Put all elements on a diagonal of a matrix of zeros."""
    return diag_embed(views.flatten(input), offset)


@operator()
def trace(input: Tensor) -> Tensor:
    """Sum the diagonal of a matrix."""
    if input.ndim != 2:
        raise RuntimeError(
            f"trace: expected a matrix, got shape {tuple(input.shape)}. For a batch, use "
            ".diagonal(0, -2, -1).sum(-1)."
        )
    return views.diagonal(input).sum()


@operator(tags=INPLACE)
def fill_diagonal_(input: Tensor, fill_value: Operand, wrap: bool = False) -> Tensor:
    """Fill the main diagonal. With `wrap`, in a tall matrix it skips a row and starts again."""
    shape = input._layout.shape
    if len(shape) < 2 or (len(shape) > 2 and any(size != shape[0] for size in shape)):
        raise RuntimeError(
            "fill_diagonal_ needs a matrix, or more dimensions that are all of equal length; got "
            f"shape {shape}"
        )
    if isinstance(fill_value, Tensor):
        fill_value = copied(fill_value)  # it may be an element that is about to change
    line = input
    if wrap and len(shape) == 2:
        period = shape[1] + 1
        count, rest = divmod(shape[0], period)
        blocks, line = split_with_sizes(input, [count * period, rest])
        fill_(views.diagonal(views.unflatten(blocks, 0, (count, period)), 0, 1, 2), fill_value)
    while line.ndim > 1:
        line = views.diagonal(line)
    fill_(line, fill_value)
    return input
