"""Operators that join tensors into a new one."""

from __future__ import annotations

import functools
from collections.abc import Sequence

import jax
import jax.numpy as jnp

from jtransforms.core import shapes, values
from jtransforms.core.apply import apply, copied, evaluate
from jtransforms.core.dtypes import DType
from jtransforms.core.layout import dense_strides
from jtransforms.core.operator import operator
from jtransforms.core.primitive import primitive
from jtransforms.core.promotion import promote_types
from jtransforms.core.tensor import Tensor, wrap
from jtransforms.ops.conversion import to
from jtransforms.ops.views import unsqueeze
from jtransforms.ops.writes import suggested_format

__all__ = ["cat", "concat", "concatenate", "stack"]


@primitive("stack", linear=True)
def stack_p(*xs: jax.Array, dim: int) -> jax.Array:
    return jnp.stack(xs, dim)


def _common_dtype(name: str, tensors: Sequence[Tensor]) -> DType:
    """Check that there is a list of tensors, and return the type that holds them all."""
    if not isinstance(tensors, (list, tuple)) or not all(isinstance(t, Tensor) for t in tensors):
        raise TypeError(f"{name} expects a list or tuple of tensors, got {type(tensors).__name__}")
    if not tensors:
        error = ValueError if name == "cat" else RuntimeError
        raise error(f"{name} expects a non-empty list of tensors")
    return functools.reduce(promote_types, (tensor.dtype for tensor in tensors))


def _converted(tensors: Sequence[Tensor], dtype: DType) -> list[Tensor]:
    return [tensor if tensor.dtype is dtype else to(tensor, dtype) for tensor in tensors]


@operator(method=False)
def cat(tensors: Sequence[Tensor], dim: int = 0) -> Tensor:
    """Join tensors along an existing dimension. Those of shape `(0,)` fit anywhere."""
    dtype = _common_dtype("cat", tensors)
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
    result, is_new = evaluate(values.concatenate_p, parts, {"dim": dim})
    return wrap(result, strides, owned=is_new)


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
    return apply(stack_p, *_converted(tensors, dtype), dim=dim)
