"""What the neural-network operators share: fused primitives, checks and declarations."""

from __future__ import annotations

import functools
import inspect
from collections.abc import Callable
from typing import Any, TypeVar, cast

import jax
import jax.numpy as jnp

from jtransforms.base import dtypes
from jtransforms.base.dtypes import DType
from jtransforms.base.types import Shape
from jtransforms.core import history
from jtransforms.core.autodiff import DifferentiatingLevel
from jtransforms.core.primitive import Primitive, register
from jtransforms.core.values import cast_array
from jtransforms.dispatch.apply import apply_strided, result_type
from jtransforms.dispatch.operator import in_place_of, operator
from jtransforms.dispatch.tags import Tags
from jtransforms.tensors.access import peek
from jtransforms.tensors.tensor import Tensor

F = TypeVar("F", bound=Callable[..., Any])

NAMESPACE = "nn.functional"

#: Declares an operator of `jt.nn.functional`.
functional = operator(namespace=NAMESPACE)


class Fused(Primitive):
    """A whole layer or loss as one primitive, which computes in one floating-point type.

    Args:
        name: The primitive's name.
        function: Takes arrays, and any static keywords. 16-bit floats arrive as float32.
        indices: How many leading operands keep their type, as indices and masks must.
    """

    def __init__(self, name: str, function: Callable[..., Any], indices: int = 0) -> None:
        def kernel(*operands: Any, dtype: Any, **static: Any) -> Any:
            wide = dtypes.working_type(dtype)
            promoted = [x if x is None else cast_array(x, wide) for x in operands[indices:]]
            result = function(*operands[:indices], *promoted, **static)
            if isinstance(result, tuple):  # the statistics that follow the result stay wide
                return result[0].astype(dtype), *result[1:]
            return result.astype(dtype) if result.dtype == wide else result

        super().__init__(name, kernel)
        self.indices = indices
        register(self)

    def on(
        self,
        *operands: Any,
        dtype: DType | None = None,
        strides: Shape | None = None,
        **static: Any,
    ) -> Tensor:
        """Apply the primitive to tensors, numbers and `None`s. `dtype` overrides the promotion."""
        dtype = dtype or result_type(*operands[self.indices :])
        return apply_strided(self, strides, *operands, dtype=dtype.dtype, **static)


def fused(name: str, indices: int = 0) -> Callable[[Callable[..., Any]], Fused]:
    """Declare the decorated function as a `Fused` primitive."""
    return lambda function: Fused(name, function, indices)


def with_inplace_flag(tags: Tags) -> Callable[[F], F]:
    """Declare a functional operator whose last parameter, `inplace`, selects its `op_` form."""

    def declare(function: F) -> F:
        count = len(inspect.signature(function).parameters)
        out_of_place = operator(namespace=NAMESPACE, inplace=True, tags=tags)(function)
        in_place = in_place_of(out_of_place)

        @functools.wraps(out_of_place)
        def call(*args: Any, **kwargs: Any) -> Any:
            if len(args) == count:
                return (in_place if args[-1] else out_of_place)(*args[:-1], **kwargs)
            return (in_place if kwargs.pop("inplace", False) else out_of_place)(*args, **kwargs)

        return cast(F, call)

    return declare


def floating(name: str, *operands: Any) -> DType:
    """Return the common type of the operands, which must be a real floating-point one."""
    dtype = result_type(*operands)
    if not dtype.is_floating_point:
        raise NotImplementedError(
            f"{name}: not implemented for {dtype}; it needs a floating-point tensor. Convert with "
            ".float()."
        )
    return dtype


def real(name: str, *operands: Any) -> DType:
    """Return the common type of the operands, which must be an integer or a real float."""
    dtype = result_type(*operands)
    if dtype.is_complex or dtype is dtypes.bool:
        raise NotImplementedError(f"{name}: not implemented for {dtype}. Convert with .float().")
    return dtype


def check_integers(name: str, role: str, tensor: Tensor) -> None:
    """Refuse a tensor that cannot hold indices."""
    if tensor.dtype.category != dtypes.INTEGRAL:
        raise RuntimeError(
            f"{name}: expected {role} of an integer type, got {tensor.dtype}. Convert with .long()."
        )


def check_shape(name: str, role: str, tensor: Tensor | None, shape: Shape) -> None:
    """Refuse a tensor, if there is one, of any other shape."""
    if tensor is not None and tensor.shape != shape:
        raise RuntimeError(
            f"{name}: expected {role} of shape {tuple(shape)}, got {tuple(tensor.shape)}"
        )


def _is_recording(level: DifferentiatingLevel) -> bool:
    return history.reverse_levels(level) and level.records


def held_constant(name: str, role: str, tensor: Tensor | None) -> Tensor | None:
    """Treat an argument as PyTorch does one without derivatives.

    Reverse mode refuses to vary it, and forward mode holds it fixed.
    """
    if tensor is None or not history.is_tracked(peek(tensor)):
        return tensor
    if history.is_tracked(peek(tensor), _is_recording):
        raise RuntimeError(
            f"{name} is not differentiable with respect to argument {role!r}. Pass {role}.detach(), "
            "or leave it out of the arguments that are differentiated."
        )
    return tensor.detach()


def at_least(x: jax.Array, low: Any) -> jax.Array:
    """Inside a kernel, clamp from below. The slope at the bound is 1, and NaN stays."""
    return jnp.where(x < low, low, x)


def floored(x: jax.Array, low: Any) -> jax.Array:
    """Inside a kernel, clamp from below, with a slope of 1 everywhere."""
    constant = jax.lax.stop_gradient(x)
    return jnp.where(x < low, low + (x - constant), x)


def along(x: jax.Array, dim: int, rank: int) -> jax.Array:
    """Inside a kernel, lay a vector along one dimension of an array of the given rank."""
    return x.reshape(x.size, *[1] * (rank - dim - 1))
