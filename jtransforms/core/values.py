"""The structural primitives that levels and rules themselves need, as functions of values."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jtransforms.base.dtypes import is_inexact, saturated, working_type
from jtransforms.base.types import Shape, Value
from jtransforms.core.primitive import Primitive, primitive

#: How many values one kernel joins.
MOST_JOINED = 32


def cast_array(x: Any, dtype: Any) -> jax.Array:
    """Inside a kernel, convert an array or a number. A real type takes the real part."""
    target = np.dtype(dtype)
    if jnp.iscomplexobj(x) and target.kind not in "cb":
        x = jnp.real(x)
    if target.kind == "b":
        return jnp.asarray(x).astype(target)
    if target.itemsize == 1 and is_inexact(target):
        x = saturated(jnp, jnp.asarray(x), target)
    return jax.lax.convert_element_type(x, target)


def widened(x: jax.Array) -> jax.Array:
    """Inside a kernel, convert narrower floats to float32, for computing."""
    return x.astype(working_type(x.dtype))


def tangent_follows(op: Primitive) -> Primitive:
    """State that `op` is linear in its first operand, and that the others are indices."""
    op.jvp = lambda operands, tangents, **static: (op(tangents[0], *operands[1:], **static),)
    return op


@tangent_follows
@primitive("reshape", linear=True)
def reshape_p(x: jax.Array, *, shape: Shape) -> jax.Array:
    return jax.lax.reshape(x, shape)


@tangent_follows
@primitive("permute", linear=True)
def permute_p(x: jax.Array, *, dims: Shape) -> jax.Array:
    return jax.lax.transpose(x, dims)


@tangent_follows
@primitive("expand", linear=True)
def expand_p(x: jax.Array, *, shape: Shape) -> jax.Array:
    return jnp.broadcast_to(x, shape)


@tangent_follows
@primitive("cast", linear=True)
def cast_p(x: jax.Array, *, dtype: np.dtype[Any]) -> jax.Array:
    return cast_array(x, dtype)


@primitive("full")
def full_p(number: jax.Array, *, shape: Shape, dtype: np.dtype[Any]) -> jax.Array:
    return jnp.broadcast_to(cast_array(number, dtype), shape)


@tangent_follows
@primitive("sum_dims", linear=True)
def sum_p(x: jax.Array, *, dims: Shape) -> jax.Array:
    return jnp.sum(x, dims, promote_integers=False)


@primitive("accumulate", linear=True)
def accumulate_p(x: jax.Array, y: jax.Array) -> jax.Array:
    return jax.lax.add(x, y)


@primitive("concatenate", linear=True)
def concatenate_p(*xs: jax.Array, dim: int) -> jax.Array:
    return jnp.concatenate(xs, dim)


concatenate_p.on_host = lambda *xs, dim: np.concatenate(xs, dim)


@tangent_follows
@primitive("conjugate", linear=True)
def conj_p(x: jax.Array) -> jax.Array:
    return jnp.conj(x)


def reshape(value: Value, shape: Sequence[int]) -> Value:
    """Give a value another shape. Every size must be spelled out."""
    shape = tuple(shape)
    return value if value.shape == shape else reshape_p(value, shape=shape)


def permute(value: Value, dims: Sequence[int]) -> Value:
    """Reorder dimensions."""
    dims = tuple(dims)
    return value if dims == tuple(range(len(dims))) else permute_p(value, dims=dims)


def moved_dims(rank: int, source: int, destination: int) -> Shape:
    """Return the permutation that moves one dimension."""
    dims = [dim for dim in range(rank) if dim != source]
    dims.insert(destination, source)
    return tuple(dims)


def movedim(value: Value, source: int, destination: int) -> Value:
    """Move one dimension. Neither position may be negative."""
    if source == destination:
        return value
    return permute_p(value, dims=moved_dims(value.ndim, source, destination))


def inverse_permutation(dims: Sequence[int]) -> Shape:
    """Return the permutation that undoes `dims`."""
    return tuple(sorted(range(len(dims)), key=dims.__getitem__))


def expand(value: Value, shape: Sequence[int]) -> Value:
    """Broadcast a value."""
    shape = tuple(shape)
    return value if value.shape == shape else expand_p(value, shape=shape)


def concatenate(parts: Sequence[Value], dim: int) -> Value:
    """Join values, in rounds, since XLA compiles a concatenation of thousands slowly."""
    while len(parts) > MOST_JOINED:
        starts = range(0, len(parts), MOST_JOINED)
        parts = [concatenate_p(*parts[at : at + MOST_JOINED], dim=dim) for at in starts]
    return concatenate_p(*parts, dim=dim)


def cast(value: Value, dtype: Any) -> Value:
    """Convert a value's elements."""
    dtype = np.dtype(dtype)
    return value if value.dtype == dtype else cast_p(value, dtype=dtype)


def conj(value: Value) -> Value:
    """Conjugate a value, if it is complex."""
    return conj_p(value) if value.dtype.kind == "c" else value


def full(shape: Sequence[int], number: Any, dtype: Any) -> Value:
    """Make a value that holds one number everywhere."""
    return full_p(number, shape=tuple(shape), dtype=np.dtype(dtype))


def zeros_like(like: Any) -> Value:
    """Make zeros with the shape and dtype of a value or a `Spec`."""
    return full(like.shape, False, like.dtype)


def conform(value: Value, shape: Shape, dtype: Any) -> Value:
    """Broadcast and convert a value or a number."""
    if not hasattr(value, "shape"):
        return full(shape, value, dtype)
    return expand(cast(value, dtype), shape)


def sum_to_shape(value: Value, shape: Shape) -> Value:
    """Sum over the dimensions that broadcasting from `shape` would add."""
    padded = (1,) * (value.ndim - len(shape)) + shape
    dims = tuple(dim for dim, size in enumerate(padded) if size != value.shape[dim])
    return reshape(sum_p(value, dims=dims) if dims else value, shape)


def accumulate(total: Value, term: Value) -> Value:
    """Add two derivatives of one shape and dtype, where `None` stands for zero."""
    if total is None or term is None:
        return term if total is None else total
    return accumulate_p(total, term)


def _sum_vjp(operands: Any, cotangents: Any, wanted: Any, *, dims: Shape) -> tuple[Value]:
    shape = operands[0].shape
    kept = [1 if dim in dims else size for dim, size in enumerate(shape)]
    return (expand(reshape(cotangents[0], kept), shape),)


# Stated in our own primitives, these backward steps stay visible to our batch rules.
reshape_p.vjp = lambda xs, gs, wanted, shape: (reshape(gs[0], xs[0].shape),)
permute_p.vjp = lambda xs, gs, wanted, dims: (permute(gs[0], inverse_permutation(dims)),)
expand_p.vjp = lambda xs, gs, wanted, shape: (sum_to_shape(gs[0], xs[0].shape),)
cast_p.vjp = lambda xs, gs, wanted, dtype: (cast(gs[0], xs[0].dtype),)
sum_p.vjp = _sum_vjp
accumulate_p.vjp = lambda xs, gs, wanted: (gs[0], gs[0])
accumulate_p.jvp = lambda xs, ts: (accumulate(*ts),)
