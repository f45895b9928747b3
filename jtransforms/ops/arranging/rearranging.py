"""Copies that reverse, rotate or repeat a tensor's elements."""

from __future__ import annotations

from collections.abc import Iterable
from typing import Any

import jax
import jax.numpy as jnp

from jtransforms.base import dtypes, shapes
from jtransforms.base.types import Dims, Shape
from jtransforms.core import checks, values
from jtransforms.core.batching import is_batched
from jtransforms.core.primitive import primitive
from jtransforms.core.values import tangent_follows
from jtransforms.dispatch.apply import apply, apply_strided, copied
from jtransforms.dispatch.operator import operator
from jtransforms.ops.basics.ranges import arange
from jtransforms.ops.views.shaping import flatten, transpose
from jtransforms.tensors.access import read
from jtransforms.tensors.devices import suggested_format
from jtransforms.tensors.extents import bounded
from jtransforms.tensors.layout import dense_strides, preserved_strides
from jtransforms.tensors.padded import along
from jtransforms.tensors.tensor import Tensor


@tangent_follows
@primitive("tile", linear=True)
def tile_p(x: jax.Array, *, repeats: Shape) -> jax.Array:
    return jnp.tile(x, repeats)


@tangent_follows
@primitive("repeat_each", linear=True)
def repeat_each_p(x: jax.Array, *, count: int, dim: int) -> jax.Array:
    return jnp.repeat(x, count, dim)


@primitive("repeated_positions", differentiable=False)
def repeated_positions_p(counts: jax.Array, *, total: int) -> jax.Array:
    ends = jnp.cumsum(counts, dtype=dtypes.int64.dtype)
    steps = jnp.zeros(total, ends.dtype).at[ends[:-1]].add(1, mode="drop")
    return jnp.cumsum(steps).astype(counts.dtype)


@tangent_follows
@primitive("flip", linear=True)
def flip_p(x: jax.Array, *, dims: Shape) -> jax.Array:
    return jax.lax.rev(x, dims)


@tangent_follows
@primitive("roll", linear=True)
def roll_p(x: jax.Array, *shifts: Any, dims: Shape) -> jax.Array:
    for shift, dim in zip(shifts, dims, strict=True):
        size = x.shape[dim]
        x = jax.lax.dynamic_slice_in_dim(jnp.concatenate([x, x], dim), size - shift, size, dim)
    return x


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


def _repeated_positions(repeats: Tensor, output_size: int | None) -> Tensor:
    """Return each position in the vector `repeats`, as often as it says."""
    name = "repeat_interleave"
    if repeats.ndim != 1 or repeats.dtype not in (dtypes.int32, dtypes.int64):
        raise RuntimeError(
            f"{name}: repeats must be a vector of int32 or int64, got {repeats.dtype} with shape "
            f"{tuple(repeats.shape)}"
        )
    counts = read(repeats)
    checks.check(counts, lambda n: n < 0, RuntimeError, f"{name}: repeats can not be negative")
    mismatch = f"{name}: the repeats add up to {{}}, but output_size is {output_size}"
    action, way_out = f"The shape of {name}", "Pass output_size, or a Python integer as repeats."
    if output_size is None and is_batched(counts):
        extent = bounded(
            values.sum_p(values.cast(counts, dtypes.int64), dims=(0,)), action, way_out
        )
        shapes.check_size(name, (extent.capacity,), repeats.dtype)
        return along(apply(repeated_positions_p, repeats, total=extent.capacity), 0, extent)
    if output_size is None or checks.is_known(counts):
        is_known = checks.is_known(counts)
        terms = counts if is_known else values.sum_p(values.cast(counts, dtypes.int64), dims=(0,))
        total = int(checks.to_host(terms, action, way_out).sum())
        if output_size not in (None, total):
            raise RuntimeError(mismatch.format(total))
    else:
        total = output_size
        checks.check(values.sum_p(counts, dims=(0,)), lambda n: n != total, RuntimeError, mismatch)
    shapes.check_size(name, (total,), repeats.dtype)
    return apply(repeated_positions_p, repeats, total=total)


@operator()
def repeat_interleave(
    input: Tensor,
    repeats: int | Tensor | None = None,
    dim: int | None = None,
    *,
    output_size: int | None = None,
) -> Tensor:
    """Repeat each entry of a dimension, or of the flattened tensor, in its place.

    `output_size`, the sum of `repeats`, spares `jit` a guard. Given only counts, this repeats their
    positions.
    """
    if repeats is None:
        return _repeated_positions(input, output_size)
    if dim is None:
        input, dim = flatten(input), 0
    shape = list(input.shape)
    size, dim = input.size(dim), shapes.wrap_dim(dim, input.ndim)
    if isinstance(repeats, Tensor):
        if repeats.shape not in ((), (1,), (size,)):
            raise RuntimeError(
                f"repeat_interleave: repeats needs one count, or one for each of the {size} "
                f"entries of dimension {dim}; got shape {tuple(repeats.shape)}"
            )
        return input.index_select(dim, _repeated_positions(repeats.expand(size), output_size))
    count = shapes.as_size(repeats)
    shape[dim] *= count
    if count < 0 or output_size not in (None, shape[dim]):
        raise RuntimeError(
            f"repeat_interleave: cannot repeat {size} entries {count} times"
            + ("" if output_size is None else f" into an output_size of {output_size}")
        )
    shapes.check_size("repeat_interleave", tuple(shape), input.dtype)
    return apply(repeat_each_p, input, count=count, dim=dim)


@operator()
def flip(input: Tensor, *which: Dims, dims: Dims | None = None) -> Tensor:
    """Return a copy with the given dimensions reversed."""
    if dims is None and not which:
        raise TypeError("flip() needs the dimensions to reverse")
    chosen = shapes.wrap_dims(shapes.as_ints(which if dims is None else dims), input.ndim)
    strides = preserved_strides(input._layout)
    if not chosen or not input.ndim:
        return copied(input, strides)
    return apply_strided(flip_p, strides, input, dims=tuple(sorted(chosen)))


@operator(name="__reversed__")
def _reversed(input: Tensor) -> Tensor:
    return flip(input, 0) if input.ndim else input


def _check_rank(name: str, input: Tensor, rank: int) -> None:
    if input.ndim < rank:
        raise RuntimeError(f"{name}: the input must be >= {rank}-d, got shape {tuple(input.shape)}")


@operator()
def fliplr(input: Tensor) -> Tensor:
    """Return a copy with the second dimension reversed."""
    _check_rank("fliplr", input, 2)
    return flip(input, 1)


@operator()
def flipud(input: Tensor) -> Tensor:
    """Return a copy with the first dimension reversed."""
    _check_rank("flipud", input, 1)
    return flip(input, 0)


@operator()
def rot90(input: Tensor, k: int = 1, dims: Dims = (0, 1)) -> Tensor:
    """Rotate by `k` quarter turns, from the first of `dims` towards the second."""
    _check_rank("rot90", input, 2)
    given, rank = shapes.as_ints(dims), input.ndim
    if len(given) != 2 or not all(-rank <= dim < rank for dim in given):
        raise RuntimeError(f"rot90: {given} are not two dimensions of shape {tuple(input.shape)}")
    first, second = shapes.wrap_dims(given, rank)
    turns = shapes.as_size(k) % 4
    if turns % 2 == 0:
        return flip(input, first, second) if turns else copied(input)
    turned = transpose(flip(input, second if turns == 1 else first), first, second)
    return copied(turned, turned._layout.strides)


def _shift(amount: Any) -> Any:
    """Return a shift as a number, unless it is a batched or traced one."""
    is_index = isinstance(amount, Tensor) and amount.dtype.category == dtypes.INTEGRAL
    if is_index and not amount.ndim and not checks.is_known(read(amount)):
        return amount.long()
    return shapes.as_ints(amount)[0]


@operator()
def roll(input: Tensor, shifts: Tensor | Dims, dims: Dims | None = None) -> Tensor:
    """Shift entries along dimensions, wrapping around. Without `dims`, shift the flattened tensor."""
    listed: Any = shifts
    is_listed = isinstance(shifts, Iterable) and getattr(listed, "shape", None) != ()
    amounts: Any = tuple(map(_shift, listed if is_listed else [shifts]))
    given = () if dims is None else shapes.as_ints(dims)
    if not given and len(amounts) == 1:
        return roll(flatten(input), amounts, 0).view(input.shape)
    if not amounts or len(amounts) != len(given):
        raise RuntimeError(f"roll: shifts {amounts} and dimensions {given} must align")
    if 0 in input.shape:
        return copied(input, preserved_strides(input._layout))
    wrapped = [amount % input.size(dim) for amount, dim in zip(amounts, given, strict=True)]
    chosen = tuple(shapes.wrap_dim(dim, input.ndim) for dim in given)
    strides = dense_strides(input._layout.shape, suggested_format(input._layout).order(input.ndim))
    if any(isinstance(amount, Tensor) for amount in wrapped):  # each example may have its own
        for amount, dim in zip(wrapped, chosen, strict=True):
            input = input.index_select(dim, (arange(input.size(dim)) - amount) % input.size(dim))
        return copied(input, strides)
    return apply_strided(roll_p, strides, input, *wrapped, dims=chosen)
