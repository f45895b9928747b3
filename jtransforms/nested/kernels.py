"""Primitives on arrays whose first dimension holds the rows of all components."""

from __future__ import annotations

import functools
from typing import Any

import jax
import jax.numpy as jnp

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


@primitive("put_rows", linear=True)
def put_rows_p(x: jax.Array, rows: jax.Array, index: jax.Array) -> jax.Array:
    """Replace rows. An index past the end is dropped."""
    return x.at[index].set(rows, mode="drop") if x.shape[0] else x


@primitive("reduce_rows")
def reduce_rows_p(x: jax.Array, owners: jax.Array, *, count: int, kind: str) -> jax.Array:
    """Combine the rows of each of `count` owners. The rows of any other owner are dropped."""
    reduce = {"sum": jax.ops.segment_sum, "amax": jax.ops.segment_max, "amin": jax.ops.segment_min}
    return reduce[kind](x, owners, count, mode="drop")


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
