"""Lets Python look at a per-example value, if all the examples of a `vmap` agree on it."""

from __future__ import annotations

import jax
import jax.numpy as jnp
import numpy as np

from jtransforms.base.types import Value
from jtransforms.core import checks, frames
from jtransforms.core.batching import BatchedTensor, is_batched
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


def agreed(value: Value, action: str, way_out: str, is_test: bool = False) -> Value:
    """Return the one element of a value as it is for every example, or raise."""
    if not is_batched(value):
        return value
    taken = True if state.condition is None else state.condition.taken
    if innermost(value).size:
        first, agrees = _agreement_p(*map(innermost, _alike_p(value, taken)))
        if checks.to_host(agrees, action, way_out):
            return first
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
