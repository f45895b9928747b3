"""Primitives on arrays whose first dimension holds the rows of all components."""

from __future__ import annotations

import functools
from typing import Any

import jax
import jax.numpy as jnp

from jtransforms.base.dtypes import is_inexact
from jtransforms.core.primitive import primitive
from jtransforms.core.values import tangent_follows


def along_rows(vector: jax.Array, like: jax.Array) -> jax.Array:
    """Shape a vector with an entry for each row to broadcast against `like`."""
    return jnp.expand_dims(vector, range(1, like.ndim))


@tangent_follows
@primitive("take_rows", linear=True)
def take_rows_p(x: jax.Array, index: jax.Array) -> jax.Array:
    """Gather rows. An index past the end gives zeros."""
    if not x.shape[0]:
        return jnp.zeros((*index.shape, *x.shape[1:]), x.dtype)
    return x.at[index].get(mode="fill", fill_value=0)


@tangent_follows
@primitive("repeat_rows", linear=True)
def repeat_rows_p(x: jax.Array, owners: jax.Array) -> jax.Array:
    """Like `take_rows_p`, where a row is taken so often that its gradient is a long sum."""
    rows: jax.Array = take_rows_p.kernel(x, owners)
    return rows


@primitive("put_rows", linear=True)
def put_rows_p(x: jax.Array, rows: jax.Array, index: jax.Array) -> jax.Array:
    """Replace rows. An index past the end is dropped."""
    return x.at[index].set(rows, mode="drop") if x.shape[0] else x


@primitive("reduce_rows")
def reduce_rows_p(x: jax.Array, owners: jax.Array, *, count: int, kind: str) -> jax.Array:
    """Combine the rows of each of `count` owners. The rows of any other owner are dropped."""
    if kind != "sum":
        reduce = jax.ops.segment_max if kind == "amax" else jax.ops.segment_min
        return reduce(x, owners, count, mode="drop")
    # Rows are added one at a time, so only a wider type keeps a long sum accurate.
    wide = jnp.promote_types(x.dtype, jnp.float64) if is_inexact(x.dtype) else x.dtype
    return jax.ops.segment_sum(x.astype(wide), owners, count, mode="drop").astype(x.dtype)


def _reduce_rows_vjp(operands: Any, cotangents: Any, wanted: Any, *, count: int, kind: str) -> Any:
    return (repeat_rows_p(cotangents[0], operands[1]),) if kind == "sum" else NotImplemented


reduce_rows_p.vjp = _reduce_rows_vjp
repeat_rows_p.vjp = lambda xs, gs, wanted: (
    reduce_rows_p(gs[0], xs[1], count=xs[0].shape[0], kind="sum"),
)


@primitive("scan_rows")
def scan_rows_p(x: jax.Array, owners: jax.Array, *, kind: str) -> jax.Array:
    """Accumulate along each run of rows that has one owner."""
    combine = {"sum": jnp.add, "prod": jnp.multiply}[kind]
    neutral = jnp.asarray(kind == "prod", x.dtype)
    begins = along_rows(owners != jnp.roll(owners, 1), x)
    join = functools.partial(_join, combine, neutral)
    scanned: jax.Array = jax.lax.associative_scan(join, (begins, x))[1]
    return scanned


def _join(combine: Any, neutral: jax.Array, left: Any, right: Any) -> tuple[jax.Array, jax.Array]:
    return left[0] | right[0], combine(jnp.where(right[0], neutral, left[1]), right[1])
