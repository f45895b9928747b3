"""Operators that join tensors into a new one, or bring them to a common shape."""

from __future__ import annotations

import functools
import itertools
import math
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jtransforms.base import dtypes, shapes
from jtransforms.base.dtypes import DType
from jtransforms.base.promotion import promote_types
from jtransforms.base.types import Dims, Size
from jtransforms.core import values
from jtransforms.core.primitive import primitive
from jtransforms.dispatch.apply import apply, apply_strided, copied
from jtransforms.dispatch.operator import operator
from jtransforms.dispatch.tags import VIEW
from jtransforms.ops.basics.conversion import converted
from jtransforms.ops.views.shaping import expand, reshape, unsqueeze
from jtransforms.tensors.access import read
from jtransforms.tensors.convert import to_tensor
from jtransforms.tensors.devices import suggested_format
from jtransforms.tensors.layout import dense_strides
from jtransforms.tensors.tensor import Tensor, wrap


@primitive("stack", linear=True)
def stack_p(*xs: jax.Array, dim: int) -> jax.Array:
    return jnp.stack(xs, dim)


@primitive("block_diag", linear=True)
def block_diag_p(*blocks: jax.Array) -> jax.Array:
    edges = [0, *itertools.accumulate(block.shape[-1] for block in blocks)]
    rows = [
        jnp.pad(block, [(0, 0)] * (block.ndim - 1) + [(left, edges[-1] - right)])
        for block, (left, right) in zip(blocks, itertools.pairwise(edges), strict=True)
    ]
    return jnp.concatenate(rows, -2)


def _common_dtype(
    name: str, tensors: Sequence[Tensor], error: type[Exception] = RuntimeError
) -> DType:
    """Check that there is a list of tensors, and return the type that holds them all."""
    if not isinstance(tensors, (list, tuple)) or not all(isinstance(t, Tensor) for t in tensors):
        raise TypeError(f"{name} expects a list or tuple of tensors, got {type(tensors).__name__}")
    if not tensors:
        raise error(f"{name} expects a non-empty list of tensors")
    given: list[DType] = [tensor.dtype for tensor in tensors]
    return functools.reduce(promote_types, given)


def _converted(tensors: Sequence[Tensor], dtype: DType) -> list[Tensor]:
    return [converted(tensor, dtype) for tensor in tensors]


@operator(method=False)
def cat(tensors: Sequence[Tensor], dim: int = 0) -> Tensor:
    """Join tensors along an existing dimension. Those of shape `(0,)` fit anywhere."""
    dtype = _common_dtype("cat", tensors, ValueError)
    for position, tensor in enumerate(tensors):
        if not tensor.ndim:
            raise RuntimeError(
                f"cat: the zero-dimensional tensor at position {position} cannot be concatenated. "
                "Use stack instead."
            )
    parts = [tensor for tensor in tensors if tensor._layout.shape != (0,)]
    if not parts:
        return wrap(values.full((0,), False, dtype))
    first = parts[0]._layout.shape
    dim = shapes.wrap_dim(dim, len(first))
    for part in parts:
        shape = part._layout.shape
        if len(shape) != len(first) or (*shape[:dim], *shape[dim + 1 :]) != (
            *first[:dim],
            *first[dim + 1 :],
        ):
            raise RuntimeError(
                f"cat: sizes of tensors must match except in dimension {dim}, got shapes {first} "
                f"and {shape}"
            )
    length = sum(part._layout.shape[dim] for part in parts)
    shape = (*first[:dim], length, *first[dim + 1 :])
    shapes.check_size("cat", shape, dtype)
    formats = {suggested_format(tensor._layout) for tensor in tensors}
    order = formats.pop().order(len(shape)) if len(formats) == 1 else None
    strides = dense_strides(shape, order)
    parts = _converted(parts, dtype)
    if len(parts) == 1:
        return copied(parts[0], strides)
    if len(parts) > values.MOST_JOINED:
        return wrap(values.concatenate(list(map(read, parts)), dim), strides)
    return apply_strided(values.concatenate_p, strides, *parts, dim=dim)


concat = concatenate = cat


@operator(method=False)
def stack(tensors: Sequence[Tensor], dim: int = 0) -> Tensor:
    """Join tensors of one shape along a new dimension."""
    dtype = _common_dtype("stack", tensors)
    first = tensors[0]._layout.shape
    for position, tensor in enumerate(tensors):
        if tensor._layout.shape != first:
            raise RuntimeError(
                f"stack expects each tensor to be equal size, but got {first} at entry 0 and "
                f"{tensor._layout.shape} at entry {position}"
            )
    dim = shapes.wrap_dim(dim, len(first) + 1)
    shapes.check_size("stack", (len(tensors), *first), dtype)
    if len(first) in (3, 4) and not all(tensor._layout.plain for tensor in tensors):
        return cat([unsqueeze(tensor, dim) for tensor in tensors], dim)  # may be channels-last
    parts = _converted(tensors, dtype)
    if len(parts) > (most := values.MOST_JOINED):
        runs = (parts[at : at + most] for at in range(0, len(parts), most))
        return wrap(values.concatenate([stack_p(*map(read, run), dim=dim) for run in runs], dim))
    return apply(stack_p, *parts, dim=dim)


def _listed(arguments: tuple[Any, ...]) -> list[Tensor]:
    """Read `f(a, b)` and `f([a, b])` alike."""
    is_list = len(arguments) == 1 and isinstance(arguments[0], (list, tuple))
    return list(map(to_tensor, arguments[0] if is_list else arguments))


def _each(function: Callable[[Tensor], Tensor], arguments: tuple[Any, ...]) -> Any:
    results = tuple(map(function, _listed(arguments)))
    is_single = len(arguments) == 1 and not isinstance(arguments[0], (list, tuple))
    return results[0] if is_single else results


def _at_least_1d(tensor: Tensor) -> Tensor:
    return tensor if tensor.ndim else unsqueeze(tensor, 0)


def _at_least_2d(tensor: Tensor) -> Tensor:
    return tensor if tensor.ndim > 1 else unsqueeze(_at_least_1d(tensor), 0)


def _at_least_3d(tensor: Tensor) -> Tensor:
    return tensor if tensor.ndim > 2 else unsqueeze(_at_least_2d(tensor), -1)


@operator(method=False, tags=VIEW)
def atleast_1d(*tensors: Tensor | Sequence[Tensor]) -> Any:
    """View each 0-d tensor as a vector. Several tensors, or a list, give a tuple."""
    return _each(_at_least_1d, tensors)


@operator(method=False, tags=VIEW)
def atleast_2d(*tensors: Tensor | Sequence[Tensor]) -> Any:
    """View each tensor with at least two dimensions. A vector becomes a row."""
    return _each(_at_least_2d, tensors)


@operator(method=False, tags=VIEW)
def atleast_3d(*tensors: Tensor | Sequence[Tensor]) -> Any:
    """View each tensor with at least three dimensions. A matrix gains a last one."""
    return _each(_at_least_3d, tensors)


def _reshaped(
    name: str, function: Callable[[Tensor], Tensor], tensors: Sequence[Tensor]
) -> list[Tensor]:
    _common_dtype(name, tensors)
    return list(map(function, tensors))


@operator(method=False)
def hstack(tensors: Sequence[Tensor]) -> Tensor:
    """Join vectors end to end, and other tensors along their second dimension."""
    parts = _reshaped("hstack", _at_least_1d, tensors)
    return cat(parts, int(parts[0].ndim > 1))


@operator(method=False)
def vstack(tensors: Sequence[Tensor]) -> Tensor:
    """Join tensors along their first dimension. Vectors count as rows."""
    return cat(_reshaped("vstack", _at_least_2d, tensors))


row_stack = vstack


@operator(method=False)
def dstack(tensors: Sequence[Tensor]) -> Tensor:
    """Join tensors along their third dimension, after `atleast_3d`."""
    return cat(_reshaped("dstack", _at_least_3d, tensors), 2)


@operator(method=False)
def column_stack(tensors: Sequence[Tensor]) -> Tensor:
    """Join tensors along their second dimension. Vectors count as columns."""

    def as_columns(tensor: Tensor) -> Tensor:
        return tensor if tensor.ndim > 1 else reshape(tensor, tensor.numel(), 1)

    return cat(_reshaped("column_stack", as_columns, tensors), 1)


@operator(method=False)
def block_diag(*tensors: Tensor) -> Tensor:
    """Lay matrices along the diagonal of a matrix of zeros. Vectors count as rows."""
    if not tensors:
        return wrap(values.full((1, 0), False, dtypes.get_default_dtype()))
    for position, tensor in enumerate(tensors):
        if tensor.ndim > 2:
            raise RuntimeError(
                f"block_diag: tensors must have 2 or fewer dimensions, but entry {position} has "
                f"shape {tuple(tensor.shape)}. For a batch of matrices, use vmap."
            )
    dtype = _common_dtype("block_diag", tensors)
    blocks = _converted(list(map(_at_least_2d, tensors)), dtype)
    shape = tuple(sum(block.shape[dim] for block in blocks) for dim in (0, 1))
    shapes.check_size("block_diag", shape, dtype)
    return apply(block_diag_p, *blocks)


def broadcast_shapes(*sizes: Dims) -> Size:
    """Return the shape that tensors of the given shapes broadcast to."""
    given = [shapes.as_ints([shape]) for shape in sizes]
    for shape in given:
        shapes.check_size("broadcast_shapes", shape)
    return Size(shapes.broadcast(*given, name="broadcast_shapes"))


@operator(method=False, tags=VIEW)
def broadcast_tensors(*tensors: Tensor) -> tuple[Tensor, ...]:
    """Expand tensors to their common shape."""
    shape = shapes.broadcast(*(tensor.shape for tensor in tensors), name="broadcast_tensors")
    return tuple(tensor if tensor.shape == shape else expand(tensor, shape) for tensor in tensors)


@operator(method=False, tags=VIEW)
def meshgrid(
    *tensors: Tensor | Sequence[Tensor], indexing: str | None = None
) -> tuple[Tensor, ...]:
    """View each vector repeated over the grid that all span. `"xy"` swaps the first two axes."""
    axes = _listed(tensors)
    if not axes or any(axis.ndim > 1 or axis.dtype is not axes[0].dtype for axis in axes):
        given = [f"{axis.dtype.name}{list(axis.shape)}" for axis in axes]
        raise RuntimeError(f"meshgrid expects 0-d or 1-d tensors of the same dtype, got {given}")
    if indexing not in (None, "ij", "xy"):
        raise RuntimeError(f'meshgrid: indexing must be "xy" or "ij", got {indexing!r}')
    places = list(range(len(axes)))
    if indexing == "xy":
        places[:2] = places[:2][::-1]
    shape = [axes[place].numel() for place in places]
    return tuple(
        expand(reshape(axis, [n if dim == place else 1 for dim, n in enumerate(shape)]), shape)
        for axis, place in zip(axes, places, strict=True)
    )


@operator(method=False)
def cartesian_prod(*tensors: Tensor) -> Tensor:
    """List every choice of one element from each vector, as rows. One vector is returned as it is."""
    if any(tensor.ndim != 1 for tensor in tensors):
        given = [tuple(tensor.shape) for tensor in tensors]
        raise RuntimeError(f"cartesian_prod expects 1-d tensors, got shapes {given}")
    if len(tensors) == 1:
        return tensors[0]
    return stack([grid.flatten() for grid in meshgrid(*tensors)], 1)


@operator(method=False)
def combinations(input: Tensor, r: int = 2, with_replacement: bool = False) -> Tensor:
    """List every choice of `r` elements of a vector, as rows."""
    if input.ndim != 1 or r < 0:
        raise RuntimeError(
            f"combinations expects a 1-d tensor and a non-negative r, got shape "
            f"{tuple(input.shape)} and r={r}"
        )
    if r == 0:
        return wrap(values.full((0,), False, input.dtype))
    count = math.comb(len(input) + (r - 1) * with_replacement, r)
    shapes.check_size("combinations", (count, r), dtypes.int64)
    choose = itertools.combinations_with_replacement if with_replacement else itertools.combinations
    picks = np.fromiter(itertools.chain.from_iterable(choose(range(len(input)), r)), int, count * r)
    return input[to_tensor(picks.reshape(count, r))]
