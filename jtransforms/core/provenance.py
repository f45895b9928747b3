"""Recovers the contents of traced values, from the kernels that made them.

Evaluating every operation while tracing would compile each one, and would bake large arrays into the
program. So only the recipe is noted, and it runs if someone asks. What comes from constants alone is
always noted. While `jit` traces, so is what comes from its inputs, for the call at hand.
"""

from __future__ import annotations

import weakref
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import jax
from jax.core import Tracer

from jtransforms.base.types import Value
from jtransforms.core.state import bar_shortcut, state, unwatched
from jtransforms.xla.compile import compiled_call


@dataclass(slots=True)
class _Recipe:
    kernel: Callable[..., Any]
    operands: tuple[Value, ...]
    output: int | None
    #: The tracer. For a constant it is a weak reference, which removes the entry in the end.
    owner: Any
    contents: jax.Array | None = None


_constants: dict[int, _Recipe] = {}


def is_constant(value: Value) -> bool:
    """Return whether an unwrapped value has the same contents in every call."""
    return not isinstance(value, Tracer) or id(value) in _constants


def can_evaluate(value: Value) -> bool:
    """Return whether `evaluate` can give the contents of an unwrapped value."""
    return is_constant(value) or (state.recipes is not None and id(value) in state.recipes)


def note(
    kernel: Callable[..., Any], operands: tuple[Value, ...], result: Any, is_fixed: bool = True
) -> None:
    """Remember how a traced result was made. Unless the kernel `is_fixed`, that is for this call only."""
    is_lasting = is_fixed and all(map(is_constant, operands))
    if state.region is not None and state.region.is_symbolic:
        return
    if not is_lasting and (state.recipes is None or not all(map(can_evaluate, operands))):
        return
    outputs = enumerate(result) if isinstance(result, (tuple, list)) else [(None, result)]
    for output, tracer in outputs:
        if can_evaluate(tracer):
            continue
        if is_lasting:
            owner = weakref.ref(tracer, _forget(id(tracer)))
            _constants[id(tracer)] = _Recipe(kernel, operands, output, owner)
        else:
            state.recipes[id(tracer)] = _Recipe(kernel, operands, output, tracer)


def standing_for(tracer: Value, original: Value) -> Value:
    """Return a tracer, noting that in the call at hand it holds what another value does."""
    note(lambda array: array, (original,), tracer, is_fixed=False)
    return tracer


def run_noted(function: Callable[..., Any], *arguments: Any) -> Any:
    """Compile and call a function of pytrees of arrays, which may close over any arrays."""
    kernel, operands, structure = compiled_call(function, *arguments)
    results = kernel(*operands)
    note(kernel, operands, results, is_fixed=False)
    return structure.unflatten(results)


def _forget(key: int) -> Callable[[object], object]:
    return lambda _: _constants.pop(key, None)


def _recipe(tracer: Value) -> _Recipe:
    return _constants.get(id(tracer)) or state.recipes[id(tracer)]


def recipe_of(value: Value) -> tuple[Callable[..., Any], tuple[Value, ...]] | None:
    """Return the kernel and the operands that made a traced value, if they were noted."""
    if not (isinstance(value, Tracer) and can_evaluate(value)):
        return None
    return _recipe(value).kernel, _recipe(value).operands


def _known(value: Value) -> Value:
    return _recipe(value).contents if isinstance(value, Tracer) else value


def evaluate(value: Value) -> Value:
    """Return the concrete array for a value that passes `can_evaluate`."""
    if not isinstance(value, Tracer):
        bar_shortcut()
        return value
    pending = [value]
    with jax.core.eval_context():
        while pending:
            recipe = _recipe(pending[-1])
            missing = [v for v in recipe.operands if isinstance(v, Tracer) and _known(v) is None]
            if missing:
                pending += missing
                continue
            if recipe.contents is None:
                result = unwatched(recipe.kernel, *map(_known, recipe.operands))
                recipe.contents = result if recipe.output is None else result[recipe.output]
            pending.pop()
    return _known(value)
