"""Keeps XLA from computing a write's value while it overwrites what that value comes from.

XLA's CPU backend fuses the computation of an update into an in-place write, and once a reshape is
involved it overlooks that the two share a buffer (openxla/xla#49176). A barrier does not stop that
fusion. A loop of no steps does, and copies nothing.
"""

from __future__ import annotations

from typing import Any

import jax
import jax.numpy as jnp
from jax import lax

from jtransforms.core import constants, history
from jtransforms.core.primitive import innermost, primitive
from jtransforms.core.state import state
from jtransforms.core.types import Value
from jtransforms.core.values import tangent_follows


def _transposable(tangent: jax.Array) -> jax.Array:
    """JAX cannot transpose that loop, so a tangent passes through a conditional."""
    always = lax.optimization_barrier(jnp.array(True))
    result: jax.Array = lax.cond(always, lambda t: t, jnp.zeros_like, tangent)
    return result


@jax.custom_jvp
def _materialize(x: jax.Array) -> jax.Array:
    """Gives `x`, computed in full before anything that uses it."""
    none = lax.optimization_barrier(jnp.array(0))
    result: jax.Array = lax.fori_loop(0, none, lambda _, y: jnp.zeros_like(y), x)
    return result


_materialize.defjvp(lambda xs, ts: (_materialize(*xs), _transposable(*ts)))
materialize_p = tangent_follows(primitive("materialize", linear=True)(_materialize))
materialize_p.vjp = lambda operands, cotangents, wanted: cotangents


def read_in_full(value: Value) -> Value:
    """Keep a traced value from being computed while the buffer that it may come from is written."""
    array, region = innermost(value), state.region
    if constants.is_constant(array) or jax.default_backend() != "cpu" or state.recorder is not None:
        return value
    if region is not None and not history.is_tracked(value) and region.is_given_in_full(array):
        return value
    return materialize_p(value)


_with_guarded_tangent: Any = jax.custom_jvp(lambda x: x)
_with_guarded_tangent.defjvp(lambda xs, ts: (_with_guarded_tangent(*xs), _transposable(*ts)))


def gathered(part: jax.Array, count: Any) -> jax.Array:
    """Return what was read at `count` places. XLA adds one row's gradient by an in-place write."""
    is_one_row = count == 1 and part.size != 1 and jnp.issubdtype(part.dtype, jnp.inexact)
    return _with_guarded_tangent(part) if is_one_row and jax.default_backend() == "cpu" else part
