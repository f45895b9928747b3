"""Code that only some examples of a `vmap` should run, while all of them do."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator

import jax
import jax.numpy as jnp

from jtransforms.base.types import Value
from jtransforms.core.primitive import primitive
from jtransforms.core.state import Condition, state


@primitive("select_value", linear=True)
def select_p(predicate: jax.Array, chosen: jax.Array, other: jax.Array) -> jax.Array:
    return jnp.where(predicate, chosen, other)


def select(predicate: Value, chosen: Value, other: Value) -> Value:
    """Return one of two values of one shape and dtype. The other puts no NaN into a derivative."""
    return select_p(predicate, chosen, other)


def if_taken(flag: Value) -> Value:
    """Return a Boolean value, made false for the examples that the running code is not for."""
    return flag if state.condition is None else select(state.condition.taken, flag, False)


@contextlib.contextmanager
def only_where(predicate: Value) -> Iterator[None]:
    """Keep a block's writes, failed checks and gradients from the examples that fail a predicate."""
    outer, state.condition = state.condition, Condition(if_taken(predicate))
    try:
        yield
    finally:
        state.condition = outer
