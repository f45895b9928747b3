"""Run a jaxpr, computing from factors the reductions for which that pays."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any

import jax
from jax.extend.core import jaxpr_as_fun

from jtransforms.xla.factoring import loops, plan
from jtransforms.xla.factoring.products import has_large_product, opened
from jtransforms.xla.factoring.running import run
from jtransforms.xla.steps import BODIES, Step, bodies, flatten, with_bodies


def factored(closed: Any) -> Callable[..., list[Any]]:
    """Return a closed jaxpr as a function, like `jaxpr_as_fun`, that avoids its large products."""
    return _rewritten(closed) or jaxpr_as_fun(closed)


def _rewritten(closed: Any) -> Callable[..., list[Any]] | None:
    """Return `None` if there is nothing to gain."""
    if not has_large_product(closed.jaxpr):
        return None
    inputs, steps, outputs = flatten(closed, opened)
    steps, stacked = loops.stack_factors(steps)
    steps, shortcuts = plan.choose(steps, outputs, stacked)
    is_moved = not stacked.keys() <= shortcuts.keys()
    if stacked and not is_moved:  # all of them are built, which the loops do in smaller pieces
        inputs, steps, outputs = flatten(closed, opened)
        steps, shortcuts = plan.choose(steps, outputs, {})
    changed = [_rewrite_bodies(s) for s in steps if s.name in BODIES and s not in shortcuts]
    if not (shortcuts or is_moved or any(changed)):
        return None
    return functools.partial(run, inputs, steps, shortcuts, outputs)


def _rewrite_bodies(step: Step) -> bool:
    """Rewrite the jaxprs that a call, a branch or a loop runs. Return whether any changed."""
    old = bodies(step.eqn)
    functions = [None if body.effects else _rewritten(body) for body in old]
    if not any(functions):
        return False
    new = tuple(
        jax.make_jaxpr(function)(*body.in_avals) if function else body
        for function, body in zip(functions, old, strict=True)
    )
    if any(body.consts for body in new):  # the primitives take these as operands
        return False
    step.eqn = with_bodies(step.eqn, new)
    return True
