"""Visits the steps of a loop from the last to the first, keeping only a few of their carries.

The number of steps is known by then, so the carries to keep are those of the binomial schedule (Griewank,
1992). With `s` of them and each step run again at most `r` times, it reverses `(s + r choose s)` steps.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from jtransforms.base.types import Value
from jtransforms.core.autodiff import live_levels
from jtransforms.core.primitive import Primitive, innermost, wrappers
from jtransforms.staging.bodies import GO, Values
from jtransforms.tensors.views import kinds as views
from jtransforms.tensors.views.kernels import Cut

_ENTRY = (Cut(0, None),)
_MOST_REPEATS = 32


class _Key(NamedTuple):
    """Keeps the reversed loop's keys apart from those of the loops that reverse it."""

    part: str
    key: Any = None


_PLAN = _Key("plan")


def _slots_for(carry: Values) -> int:
    """Return how many carries to keep: many small ones, and few where the stack is itself carried."""
    size = sum(innermost(value).size * value.dtype.itemsize for value in carry.values()) + 1
    is_recorded = any(w.level.has_tape for value in carry.values() for w in wrappers(value))
    plenty = (
        16 if is_recorded or sum(level.has_tape for level in live_levels()) > 1 else 2**24 // size
    )
    return max(4, min(16, 2**30 // size), min(plenty, 1024))


def _stride(steps: jax.Array, slots: jax.Array) -> jax.Array:
    """Return how far to go before the next carry is kept, with so many steps to reverse."""
    repeats = jnp.arange(1, _MOST_REPEATS)
    reach = jnp.cumprod(jnp.concatenate([jnp.ones(1), (slots + repeats) / repeats]))
    r = jnp.minimum((reach < steps - 0.5).sum(), _MOST_REPEATS - 1)
    ahead = steps - reach[r] * slots / (slots + r)
    stride = jnp.round(jnp.maximum(ahead, jnp.where(r > 1, reach[r - 2], 1))).astype(steps.dtype)
    return jnp.where(slots > 1, jnp.clip(stride, 1, steps - 1), steps - 1)


# A plan is a vector: how many steps are left to reverse, the slot of the latest kept carry, the step that
# the running carry enters, the step whose carry is kept next, and then the step of each slot.


def _begin(count: jax.Array, *, slots: int) -> tuple[jax.Array, jax.Array]:
    return jnp.zeros(5 + slots, count.dtype).at[0].set(count), count > 0


def _resume(plan: jax.Array) -> tuple[jax.Array, ...]:
    left, top, slots = plan[0], plan[1], plan.size - 5
    at = plan[4 + top]
    return plan.at[2].set(at).at[3].set(at + _stride(left - at, slots - top)), top, at < left - 1


def _advance(plan: jax.Array) -> tuple[jax.Array, ...]:
    """Also gives the slot for the new carry, which is a spare one unless it is kept."""
    left, top, at, slots = plan[0], plan[1], plan[2] + 1, plan.size - 5
    is_kept = (at == plan[3]) & (at < left - 1)
    top, slot = top + is_kept, jnp.where(is_kept, top + 1, slots)
    is_ample = left - at <= slots - top
    stride = jax.lax.cond(
        is_kept & ~is_ample, _stride, lambda *_: jnp.ones_like(at), left - at, slots - top
    )
    head = jnp.stack([left, top, at, jnp.where(is_kept, at + stride, plan[3])])
    return plan.at[4 + slot].set(at).at[:4].set(head), slot, at < left - 1


def _retreat(plan: jax.Array) -> tuple[jax.Array, jax.Array]:
    left, top = plan[0] - 1, plan[1]
    return plan.at[0].set(left).at[1].set(jnp.maximum(top - (plan[4 + top] == left), 0)), left > 0


#: Slots that a short loop never reaches cost it nothing.
_empty_p = Primitive(
    "empty", lambda *, shape, dtype: jax.lax.empty(shape, dtype), differentiable=False
)
_begin_p, _resume_p, _advance_p, _retreat_p = (
    Primitive(kernel.__name__[1:], kernel, differentiable=False)
    for kernel in (_begin, _resume, _advance, _retreat)
)


def _named(part: str, items: Values) -> Values:
    return {_Key(part, key): value for key, value in items.items()}


def _part(part: str, items: Values) -> Values:
    return {k.key: value for k, value in items.items() if type(k) is _Key and k.part == part}


def _kept(stacks: Values, carry: Values, slot: Value) -> Values:
    put = views.window.inverse
    return _named(
        "stack", {key: put(x, carry[key], slot, cuts=_ENTRY) for key, x in stacks.items()}
    )


def backwards(
    repeat: Callable[[Callable[[Values], Values], Values], Values],
    count: Value,
    first: Values,
    step: Callable[[Values], Values],
    visit: Callable[[Values, Values], Values],
    totals: Values,
) -> Values:
    """Return the `totals` after `totals = visit(carry, totals)` for each step's carry, the last first.

    Args:
        repeat: `repeat(body, carry)` runs a loop for as long as its `GO` holds.
        count: How many steps there were.
        first: The carry that entered the first.
        step: Gives the next carry.
        visit: May leave keys out, or add some.
        totals: What the first visit gets.
    """
    slots = _slots_for(first)

    def advance(before: Values) -> Values:
        plan, slot, goes_on = _advance_p(before[_PLAN])
        carry = step(_part("carry", before))
        stacks = _kept(_part("stack", before), carry, slot)
        return (
            stacks
            | _named("carry", {key: carry[key] for key in first})
            | {_PLAN: plan, GO: goes_on}
        )

    def retreat(before: Values) -> Values:
        plan, slot, goes_on = _resume_p(before[_PLAN])
        stacks = _part("stack", before)
        carry = {key: views.window.forward(x, slot, cuts=_ENTRY) for key, x in stacks.items()}
        ahead = repeat(
            advance, _named("stack", stacks) | _named("carry", carry) | {_PLAN: plan, GO: goes_on}
        )
        plan, goes_on = _retreat_p(ahead[_PLAN])
        after = _named("totals", visit(_part("carry", ahead), _part("totals", before)))
        return after | _named("stack", _part("stack", ahead)) | {_PLAN: plan, GO: goes_on}

    plan, goes_on = _begin_p(count, slots=slots)
    empty = {key: _empty_p(shape=(slots + 1, *x.shape), dtype=x.dtype) for key, x in first.items()}
    start = _kept(empty, first, 0) | _named("totals", totals) | {_PLAN: plan, GO: goes_on}
    return _part("totals", repeat(retreat, start))
