"""Recovers the contents of traced values that were computed from constants alone.

Evaluating every such operation while tracing would compile each one, and would bake large
arrays into the program. So only the recipe is noted, and it runs if someone asks.
"""

from __future__ import annotations

import weakref
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import jax
from jax.core import Tracer

from jtransforms.base.types import Value
from jtransforms.core.state import bar_shortcut


@dataclass(slots=True)
class _Recipe:
    kernel: Callable[..., Any]
    operands: tuple[Value, ...]
    output: int | None
    #: Removes the entry when its tracer is collected.
    reference: weakref.ref[Any]
    contents: jax.Array | None = None


_recipes: dict[int, _Recipe] = {}


def is_constant(value: Value) -> bool:
    """Return whether `evaluate` can give the contents of an unwrapped value."""
    return not isinstance(value, Tracer) or id(value) in _recipes


def note(kernel: Callable[..., Any], operands: tuple[Value, ...], result: Any) -> None:
    """Remember how a traced result was made, if it was made from constants."""
    if not all(map(is_constant, operands)):
        return
    outputs = enumerate(result) if isinstance(result, tuple) else [(None, result)]
    for output, tracer in outputs:
        key = id(tracer)
        if isinstance(tracer, Tracer) and key not in _recipes:
            reference = weakref.ref(tracer, _forget(key))
            _recipes[key] = _Recipe(kernel, operands, output, reference)


def _forget(key: int) -> Callable[[object], object]:
    return lambda _: _recipes.pop(key, None)


def _known(value: Value) -> Value:
    return _recipes[id(value)].contents if isinstance(value, Tracer) else value


def evaluate(value: Value) -> Value:
    """Return the concrete array for a value that `is_constant`."""
    if not isinstance(value, Tracer):
        bar_shortcut()
        return value
    pending = [value]
    with jax.core.eval_context():
        while pending:
            recipe = _recipes[id(pending[-1])]
            missing = [v for v in recipe.operands if isinstance(v, Tracer) and _known(v) is None]
            if missing:
                pending += missing
                continue
            if recipe.contents is None:
                result = recipe.kernel(*map(_known, recipe.operands))
                recipe.contents = result if recipe.output is None else result[recipe.output]
            pending.pop()
    return _known(value)
