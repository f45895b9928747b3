"""Separates a value from its derivative history, and joins the two again."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import jax
from jax.core import Tracer

from jtransforms.base.types import Value
from jtransforms.core import provenance
from jtransforms.core.autodiff import DifferentiatingLevel, GradLevel, TensorWrapper
from jtransforms.core.batching import VmapLevel, with_bdim_at
from jtransforms.core.grad_mode import grad_mode
from jtransforms.core.primitive import Wrapper, has_derivative, innermost, shed, top_level, wrappers
from jtransforms.core.state import state

#: Picks the differentiating levels that a function below acts on.
Choice = Callable[[DifferentiatingLevel], bool]


def every_level(level: DifferentiatingLevel) -> bool:
    """Choose forward and reverse mode."""
    return True


def reverse_levels(level: DifferentiatingLevel) -> bool:
    """Choose reverse mode."""
    return isinstance(level, GradLevel) and level.obeys_no_grad


def silenced_levels(level: DifferentiatingLevel) -> bool:
    """Choose the levels that `no_grad` keeps from recording."""
    return not level.records


def is_silenced() -> bool:
    """Return whether `no_grad` applies to some enclosing level."""
    return not state.grad_enabled or state.grad_floor > 0


def is_tracked(value: Value, chosen: Choice = every_level) -> bool:
    """Return whether one of the chosen levels tracks a value."""
    if isinstance(value, Tracer) and state.region is not None and state.region.is_symbolic:
        modes = state.region.modes_of.get(id(value), ())
        return "grad" in modes or (bool(modes) and chosen is every_level)
    return any(isinstance(w, TensorWrapper) and chosen(w.level) for w in wrappers(value))


def _may_be_tracked_by_jax(value: Value) -> bool:
    return isinstance(value, Tracer) and has_derivative(value) and not provenance.is_constant(value)


def may_be_tracked(value: Value, chosen: Choice = every_level) -> bool:
    """Return whether one of the chosen levels tracks a value, or `jax.grad` might."""
    return is_tracked(value, chosen) or _may_be_tracked_by_jax(innermost(value))


def detach(value: Value, chosen: Choice = every_level) -> Value:
    """Make a value a constant for the chosen levels, and for JAX's own derivatives."""
    value = shed(value)
    if not isinstance(value, Wrapper):
        if not _may_be_tracked_by_jax(value):
            return value
        return provenance.standing_for(jax.lax.stop_gradient(value), value)
    parts, (level, tag) = value.tree_flatten()
    if isinstance(level, DifferentiatingLevel) and chosen(level):
        return detach(value.value, chosen)
    return level.join([detach(part, chosen) for part in parts], tag)


def with_edge(value: Value, level: GradLevel, edge: Any) -> Value:
    """Let a level track a value, beneath the wrappers of any later levels."""
    value = shed(value)
    if not isinstance(value, Wrapper) or value.level.serial < level.serial:
        return TensorWrapper(value, level, edge)
    (inner, *others), (outer, tag) = value.tree_flatten()
    return outer.join([with_edge(inner, level, edge), *others], tag)


def copy_of(value: Value) -> Value:
    """Return the result of an operation that changes nothing, which `no_grad` still affects."""
    return detach(value, silenced_levels) if is_silenced() else value


@jax.custom_jvp
def _graft_arrays(new: jax.Array, old: jax.Array) -> jax.Array:
    return new


@_graft_arrays.defjvp
def _(primals: Any, tangents: Any) -> tuple[jax.Array, jax.Array]:
    return _graft_arrays(*primals), tangents[1]


def graft(new: Value, old: Value, chosen: Choice = every_level) -> Value:
    """Return `new`, with the history that `old` has at the chosen levels."""
    new, old = shed(new), shed(old)
    if not may_be_tracked(old, chosen):
        return detach(new, chosen)
    if not isinstance(new, Wrapper) and not isinstance(old, Wrapper):
        return provenance.standing_for(_graft_arrays(new, old), new)
    level = top_level((new, old))
    if isinstance(level, VmapLevel):
        with grad_mode(True, floor=0):  # aligning `old` must not lose its history
            new, old = (with_bdim_at(level.unwrap(v), 0, level.size) for v in (new, old))
        return level.wrap(graft(new, old, chosen), 0)
    assert isinstance(level, DifferentiatingLevel)
    (new, new_history), (old, old_history) = level.unwrap(new), level.unwrap(old)
    return level.wrap(graft(new, old, chosen), old_history if chosen(level) else new_history)
