"""What operators along dimensions share: the reading of `dim`, `keepdim`, and the type to compute in.

Their primitives take a tuple `dims`. It is empty for a 0-d tensor, so that under `vmap` the
batch dimension can never be taken for the tensor's own.
"""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from jtransforms.base import dtypes, shapes
from jtransforms.base.dtypes import DType
from jtransforms.base.types import Dims, Shape
from jtransforms.core.primitive import Primitive, register
from jtransforms.core.values import cast_array
from jtransforms.dispatch.apply import apply_strided, evaluate
from jtransforms.tensors.tensor import Tensor, wrap


class ValuesIndices(NamedTuple):
    """Chosen elements, and their positions along one dimension."""

    values: Tensor
    indices: Tensor


def reduced_dims(input: Tensor, dim: Dims | None) -> Shape:
    """Return the dimensions that `dim` names, sorted. `None` and `()` name all of them."""
    rank = input.ndim
    dims = () if dim is None else shapes.wrap_dims(dim, rank)
    return tuple(sorted(dims) if dims and rank else range(rank))


def one_dim(input: Tensor, dim: int) -> Shape:
    """Return the `dims` for an operator that takes exactly one dimension."""
    dim = shapes.wrap_dim(dim, input.ndim)
    return (dim,) if input.ndim else ()


def count_along(x: Tensor | jax.Array, dims: Shape) -> int:
    """Return how many elements go into each result."""
    shape = x.shape
    return math.prod(shape[dim] for dim in dims)


def accumulator(input: Tensor, dtype: DType | None) -> DType:
    """Return the type of a sum or a product: integers and Booleans become int64."""
    return dtype or (input.dtype if is_inexact(input.dtype) else dtypes.int64)


def is_inexact(dtype: DType) -> bool:
    """Return whether a type is floating-point or complex."""
    return dtype.category >= dtypes.FLOATING


def check_inexact(name: str, dtype: DType) -> None:
    """Refuse integers and Booleans."""
    if not is_inexact(dtype):
        raise RuntimeError(
            f"{name}: expected a floating-point or complex dtype, got {dtype}. "
            "Convert the tensor first, such as with .float()."
        )


def check_ordered(name: str, input: Tensor) -> None:
    """Refuse complex numbers."""
    if input.dtype.is_complex:
        raise RuntimeError(
            f"{name}: complex numbers have no order, got {input.dtype}. Pass .abs() or .real."
        )


def check_nonempty(name: str, input: Tensor, dims: Shape, error: type[Exception]) -> None:
    """Refuse a reduction that has no identity and no elements."""
    if count_along(input, dims) == 0:
        raise error(
            f"{name}: cannot reduce dimensions {dims} of shape {tuple(input.shape)}, which hold no "
            "elements. Pass a `dim` of non-zero size."
        )


def merged_last(x: jax.Array, dims: Shape) -> jax.Array:
    """Inside a kernel, merge `dims` into one last dimension."""
    kept = [dim for dim in range(x.ndim) if dim not in dims]
    return x.transpose(*kept, *dims).reshape(*(x.shape[d] for d in kept), count_along(x, dims))


def as_index(x: jax.Array) -> jax.Array:
    """Inside a kernel, convert to the type of indices."""
    return x.astype(dtypes.int64.dtype)


class Axiswise(Primitive):
    """A primitive that acts along `dims` of one array. Any other operands are numbers or `None`.

    16-bit floats reach `compute` as float32.
    """

    def __init__(self, name: str, compute: Callable[..., Any], **traits: bool) -> None:
        def kernel(x: jax.Array, *numbers: Any, dtype: Any, **static: Any) -> Any:
            wide = dtypes.working_type(dtype)
            result = compute(cast_array(cast_array(x, dtype), wide), *numbers, **static)
            return jax.tree.map(lambda y: cast_array(y, dtype) if y.dtype == wide else y, result)

        super().__init__(name, kernel, **traits)
        register(self)

    def on(
        self,
        input: Tensor,
        *numbers: Any,
        dtype: DType | None = None,
        strides: Shape | None = None,
        **static: Any,
    ) -> Tensor:
        """Apply a primitive with one output to `input`, converted to `dtype` first."""
        static["dtype"] = (dtype or input.dtype).dtype
        return apply_strided(self, strides, input, *numbers, **static)

    def many(
        self, input: Tensor, *numbers: Any, strides: Shape | None = None, **static: Any
    ) -> tuple[Tensor, ...]:
        """Apply a primitive with several outputs."""
        static["dtype"] = input.dtype.dtype
        result, is_new = evaluate(self, (input, *numbers), static)
        return tuple(wrap(output, strides, owned=is_new) for output in result)


def reduction(name: str, function: Callable[..., Any], **traits: bool) -> Axiswise:
    """Declare a primitive, with `dims` and `keepdim`, from a `function(x, dims, ...)` that drops `dims`."""

    def compute(x: jax.Array, *numbers: Any, dims: Shape, keepdim: bool, **static: Any) -> Any:
        result = function(x, dims, *numbers, **static)
        return jax.tree.map(lambda y: jnp.expand_dims(y, dims), result) if keepdim else result

    return Axiswise(name, compute, **traits)


def lanewise(name: str, function: Callable[..., Any], **traits: bool) -> Axiswise:
    """Declare a primitive, with one or no `dims`, from a `function(x, axis, ...)` that keeps the rank."""

    def compute(x: jax.Array, *numbers: Any, dims: Shape, **static: Any) -> Any:
        if dims:
            return function(x, dims[0], *numbers, **static)
        return jax.tree.map(lambda y: y[..., 0], function(x[..., None], x.ndim, *numbers, **static))

    return Axiswise(name, compute, **traits)
