"""Finite differences and the trapezoidal rule."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp

from jtransforms.base import dtypes, shapes
from jtransforms.base.promotion import Promotion
from jtransforms.base.types import NUMBER_TYPES, Dims
from jtransforms.core.primitive import primitive
from jtransforms.core.values import cast_array
from jtransforms.dispatch.apply import apply, result_type
from jtransforms.dispatch.operator import Operand, operator
from jtransforms.ops.arranging.joining import cat
from jtransforms.tensors.convert import to_tensor
from jtransforms.tensors.tensor import Tensor


@primitive("gradient")
def gradient_p(x: jax.Array, spacing: Any, *, dim: int, edge_order: int, dtype: Any) -> jax.Array:
    """`spacing` is one step, or the coordinates along `dim`."""
    y, spacing = jnp.moveaxis(cast_array(x, dtype), dim, -1), cast_array(spacing, dtype)
    steps = jnp.diff(spacing) if spacing.ndim else jnp.full(y.shape[-1] - 1, spacing)
    slopes = jnp.diff(y) / steps
    # Each three neighbours lie on a parabola, whose second derivative is twice `bends`.
    bends = jnp.diff(slopes) / (steps[1:] + steps[:-1])
    if spacing.ndim:
        inner = slopes[..., :-1] + bends * steps[:-1]
    else:
        inner = (y[..., 2:] - y[..., :-2]) / (2 * spacing)
    first, last = slopes[..., :1], slopes[..., -1:]
    if edge_order == 2:
        first, last = first - bends[..., :1] * steps[0], last + bends[..., -1:] * steps[-1]
    return jnp.moveaxis(jnp.concatenate([first, inner, last], -1), -1, dim)


def _neighbours(input: Tensor, dim: int) -> tuple[Tensor, Tensor]:
    """Return all but the last element along `dim`, and all but the first."""
    before = (slice(None),) * dim
    return input[(*before, slice(-1))], input[(*before, slice(1, None))]


@operator()
def diff(
    input: Tensor,
    n: int = 1,
    dim: int = -1,
    prepend: Tensor | None = None,
    append: Tensor | None = None,
) -> Tensor:
    """Return the `n`-th forward difference along `dim`, after joining on the two ends."""
    if not input.ndim or n < 0:
        raise RuntimeError(
            f"diff: needs a dimension and n >= 0, got shape {tuple(input.shape)} and n = {n}"
        )
    dim = shapes.wrap_dim(dim, input.ndim)
    parts = [part for part in (prepend, input, append) if part is not None]
    if len({(part.ndim, part.shape[:dim], part.shape[dim + 1 :]) for part in parts}) > 1:
        raise RuntimeError(
            f"diff: prepend, input and append may differ only in dimension {dim}, "
            f"got shapes {[tuple(part.shape) for part in parts]}"
        )
    if n == 0:
        return input.clone()
    result = cat(parts, dim) if len(parts) > 1 else input
    for _ in range(min(n, max(result.size(dim), 1))):
        left, right = _neighbours(result, dim)
        result = right != left if result.dtype is dtypes.bool else right - left
    return result


@operator(method=False)
def gradient(
    input: Tensor,
    *,
    spacing: Operand | Sequence[Operand] | None = None,
    dim: Dims | None = None,
    edge_order: int = 1,
) -> tuple[Tensor, ...]:
    """Estimate the derivative along each `dim` by central differences.

    `spacing` is one step for all dimensions, or for each one a step or a tensor of coordinates.
    """
    if input.dtype in (dtypes.uint8, dtypes.bool):
        raise RuntimeError(f"gradient: {input.dtype} is not supported. Convert with .float().")
    if edge_order not in (1, 2):
        raise RuntimeError(f"gradient: edge_order must be 1 or 2, got {edge_order}")
    dims = tuple(range(input.ndim)) if dim is None else shapes.wrap_dims(dim, input.ndim)
    if not isinstance(spacing, Sequence):
        spacing = [1 if spacing is None else spacing] * len(dims)
    if len(spacing) != len(dims):
        raise RuntimeError(f"gradient: got {len(spacing)} spacings for the dimensions {dims}")

    def along(dim: int, step: Operand) -> Tensor:
        size, step = input.size(dim), step if isinstance(step, NUMBER_TYPES) else to_tensor(step)
        if size <= edge_order:
            raise RuntimeError(
                f"gradient: dimension {dim} needs more than edge_order={edge_order} elements, got {size}"
            )
        if isinstance(step, Tensor) and step.shape not in ((), (size,)):
            raise RuntimeError(
                f"gradient: expected {size} coordinates for dimension {dim}, got shape "
                f"{tuple(step.shape)}"
            )
        dtype = Promotion.INT_TO_FLOAT.apply(result_type(input, step)).dtype
        return apply(gradient_p, input, step, dim=dim, edge_order=edge_order, dtype=dtype)

    return tuple(map(along, dims, spacing))


def _doubled_areas(name: str, y: Tensor, x: Tensor | None, dx: Operand | None, dim: int) -> Tensor:
    """Return twice the area of each trapezoid along a non-negative `dim`."""
    if x is not None and dx is not None:
        raise TypeError(f"{name}: pass either x or dx, not both")
    if y.dtype is dtypes.bool or (x is not None and x.dtype is dtypes.bool):
        raise RuntimeError(f"{name}: Booleans are not supported. Convert with .float().")
    size, (left, right) = y.size(dim), _neighbours(y, dim)
    if x is None:
        return (left + right) * (1 if dx is None else dx)
    if x.ndim == 1:
        if size and len(x) != size:
            raise RuntimeError(
                f"{name}: there must be one x for each of {size} points, got {len(x)}"
            )
        x = x.reshape([len(x) if d == dim else 1 for d in range(y.ndim)])
    starts, stops = _neighbours(x[(None,) * (y.ndim - x.ndim)], dim)
    return (left + right) * (stops - starts if size else 1)


@operator(method=False)
def trapezoid(
    y: Tensor, x: Tensor | None = None, *, dx: Operand | None = None, dim: int = -1
) -> Tensor:
    """Integrate along `dim` by the trapezoidal rule, over points `x` or steps of `dx`."""
    dim = shapes.wrap_dim(dim, y.ndim)
    return _doubled_areas("trapezoid", y, x, dx, dim).sum(dim) / 2


trapz = trapezoid


@operator(method=False)
def cumulative_trapezoid(
    y: Tensor, x: Tensor | None = None, *, dx: Operand | None = None, dim: int = -1
) -> Tensor:
    """Return the running total of `trapezoid`."""
    dim = shapes.wrap_dim(dim, y.ndim)
    return _doubled_areas("cumulative_trapezoid", y, x, dx, dim).cumsum(dim) / 2
