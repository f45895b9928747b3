"""Argument checks for dimensions and shapes, shared by all operators."""

from __future__ import annotations

import math
import operator
from collections.abc import Sequence
from typing import Any, cast

import jax

from jtransforms.base.dtypes import DType
from jtransforms.base.types import Dims, Shape

#: No machine holds this much, and XLA aborts the process on sizes not far above it.
_MAX_BYTES = 2**44


def wrap_dim(dim: int, rank: int) -> int:
    """Return a dimension as a non-negative number. A 0-d tensor accepts 0 and -1."""
    dim, bound = operator.index(dim), max(rank, 1)
    if not -bound <= dim < bound:
        raise IndexError(
            f"Dimension out of range (expected to be in range of [{-bound}, {bound - 1}], "
            f"but got {dim})"
        )
    return dim % bound


def wrap_dims(dims: Dims, rank: int) -> Shape:
    """Wrap one dimension or several, in order, and refuse repeats."""
    wrapped = tuple(wrap_dim(dim, rank) for dim in (dims if isinstance(dims, Sequence) else [dims]))
    if len(set(wrapped)) < len(wrapped):
        raise RuntimeError(f"a dimension appears more than once in {dims}")
    return wrapped


def as_size(size: Any) -> int:
    """Return an integer argument as a Python integer, or as the symbolic size that it is."""
    is_ready = type(size) is int or jax.export.is_symbolic_dim(size)
    return cast(int, size) if is_ready else operator.index(size)


def as_ints(sizes: Any) -> Shape:
    """Read `f(2, 3)`, `f((2, 3))` and `f(size=(2, 3))` alike, given `f`'s variadic arguments."""
    if not isinstance(sizes, Sequence):
        sizes = sizes.tolist() if getattr(sizes, "ndim", False) else (sizes,)
    elif len(sizes) == 1 and (isinstance(sizes[0], Sequence) or getattr(sizes[0], "ndim", False)):
        sizes = sizes[0]
    return tuple(map(as_size, sizes))


def check_size(name: str, shape: Shape, dtype: DType | None = None) -> None:
    """Refuse a negative or absurd shape. With a dtype, the elements must also fit in memory."""
    if not all(type(size) is int for size in shape):
        return
    if any(size < 0 for size in shape):
        raise RuntimeError(f"{name}: sizes cannot be negative, got {shape}")
    count = math.prod(shape)
    if count >= 2**63 or (dtype is not None and count * dtype.itemsize > _MAX_BYTES):
        raise RuntimeError(f"{name}: a tensor of shape {shape} is too large to allocate")


def infer_size(shape: Shape, numel: int) -> Shape:
    """Fill in the one size given as -1, and check that the shape holds `numel` elements."""
    unknown = [dim for dim, size in enumerate(shape) if size == -1]
    if len(unknown) > 1:
        raise RuntimeError(f"only one dimension can be inferred, got shape {shape}")
    if any(size < 0 for size in shape if size != -1):
        raise RuntimeError(f"invalid size in shape {shape}")
    known = math.prod(size for size in shape if size != -1)
    if unknown and known == 0 == numel:
        raise RuntimeError(f"cannot reshape a tensor of 0 elements into {shape}: -1 is ambiguous")
    if (known == 0 or numel % known) if unknown else known != numel:
        raise RuntimeError(f"shape '{list(shape)}' is invalid for input of size {numel}")
    return tuple(numel // known if size == -1 else size for size in shape)


def broadcast(*shapes: Sequence[int], name: str = "broadcast") -> Shape:
    """Return the shape that all the given ones broadcast to."""
    rank = max(map(len, shapes), default=0)
    result = [1] * rank
    for shape in shapes:
        for dim, size in enumerate(shape, rank - len(shape)):
            if size != 1 and result[dim] not in (1, size):
                listed = " and ".join(str(tuple(each)) for each in shapes)
                raise RuntimeError(
                    f"{name}: shapes {listed} do not broadcast: size {result[dim]} must match size "
                    f"{size} at dimension {dim}, or one of them must be 1. Reshape an operand."
                )
            if size != 1:
                result[dim] = size
    return tuple(result)


def check_broadcasts_to(name: str, shape: Shape, target: Shape) -> None:
    """Refuse a shape that does not broadcast to exactly `target`."""
    if shape != target and broadcast(shape, target, name=name) != target:
        raise RuntimeError(
            f"{name}: a value of shape {tuple(shape)} does not fit a tensor of shape "
            f"{tuple(target)}. Reshape it, or use the out-of-place operator."
        )
