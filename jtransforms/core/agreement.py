"""Lets Python look at a per-example value, if all the examples of a `vmap` agree on it."""

from __future__ import annotations

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jtransforms.base.types import Value
from jtransforms.core import checks, frames
from jtransforms.core.batching import BatchedTensor, VmapLevel, is_batched
from jtransforms.core.primitive import Primitive, innermost, wrappers
from jtransforms.core.state import state


def _agreement(x: jax.Array, taken: jax.Array) -> tuple[jax.Array, jax.Array]:
    x, taken = x.ravel(), taken.ravel()
    first = x[taken.argmax()]
    return first, ((x == first) | ((x != x) & (first != first)) | ~taken).all() & taken.any()


def _alike(x: jax.Array, taken: jax.Array) -> tuple[jax.Array, jax.Array]:
    """Each result depends on both operands, so the two get the same batch dimensions."""
    return jnp.where(taken, x, x), jnp.where(x == x, taken, taken)


_agreement_p = Primitive("agreement", _agreement, differentiable=False)
_alike_p = Primitive("alike", _alike, differentiable=False)


class Split(BaseException):
    """Makes a `vmap` start again with fewer examples. No `except Exception` may stop it."""


def split_by(value: Value, action: str, only_padded: bool = False) -> None:
    """Start a `vmap` again, so that its examples agree on a value."""
    for wrapper in wrappers(value):
        level = wrapper.level
        if isinstance(level, VmapLevel) and (
            level.is_padded or (level.size > 1 and not only_padded)
        ):
            level.restart = action
            raise Split(action)


def can_split(value: Value) -> bool:
    """Return whether examples that differ in a value run apart, since they might have for a size."""
    return any(isinstance(w, BatchedTensor) and w.level.has_sized for w in wrappers(value))


def shared_size(size: Value, action: str, way_out: str) -> Any:
    """Return a run-time size as a Python number. If examples differ in it, their `vmap` starts again."""
    split_by(size, action, only_padded=True)
    for wrapper in wrappers(size):
        if isinstance(wrapper, BatchedTensor):
            wrapper.level.has_sized = True
    if is_batched(size):
        first, agrees = _first_and_agreement(size)
        if not checks.to_host(agrees, action, way_out):
            split_by(size, action)
        size = first
    return checks.to_host(size, action, way_out).item()


def _first_and_agreement(value: Value) -> tuple[Value, Value]:
    taken = True if state.condition is None else state.condition.taken
    result: tuple[Value, Value] = _agreement_p(*map(innermost, _alike_p(value, taken)))
    return result


def agreed(value: Value, action: str, way_out: str, is_test: bool = False) -> Value:
    """Return the one element of a value as it is for every example, or raise."""
    if not is_batched(value):
        return value
    if innermost(value).size:
        first, agrees = _first_and_agreement(value)
        if checks.to_host(agrees, action, way_out):
            return first
        if can_split(value):
            split_by(value, action)
    error = RuntimeError(
        f"{action} depends on the contents of a tensor of shape {value.shape}, which differ between "
        f"the examples of a vmap. {way_out}"
    )
    if not is_test or not innermost(value).size or (answer := frames.answer_that_raises()) is None:
        raise error
    # A loop over the examples would stop at that `raise` too. If it is caught, `vmap` raises instead.
    for wrapper in wrappers(value):
        if isinstance(wrapper, BatchedTensor):
            wrapper.level.disagreement = error
    return np.asarray(answer)
