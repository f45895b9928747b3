"""`jit`: a function that does what another does, as one XLA program wherever that is possible."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any, ParamSpec, TypeVar, overload

from jtransforms.core.errors import api_boundary
from jtransforms.core.state import settings, state
from jtransforms.staging.compiler import Compiler
from jtransforms.staging.packing import can_stage
from jtransforms.staging.uncompiled import run_uncompiled
from jtransforms.transforms.vmap import name_of
from jtransforms.xla.tracing import EAGER, trace_state

P = ParamSpec("P")
R = TypeVar("R")


@overload
def jit(
    func: Callable[P, R], *, fullgraph: bool = False, check_indices: bool = True
) -> Callable[P, R]: ...
@overload
def jit(
    *, fullgraph: bool = False, check_indices: bool = True
) -> Callable[[Callable[P, R]], Callable[P, R]]: ...
def jit(
    func: Callable[..., Any] | None = None, *, fullgraph: bool = False, check_indices: bool = True
) -> Any:
    """Compile a function with XLA, keeping its results, its writes and its effects on Python's objects.

    Each call sees the present state of all that the function reaches, and may branch on tensors. What
    cannot be compiled runs as it is, after one warning. The result's `explain()` says why it was traced
    again or ran uncompiled.

    Args:
        func: The function. Without it, the result is a decorator.
        fullgraph: Raise where a call would otherwise run uncompiled.
        check_indices: Whether an index out of range raises, which makes a call with run-time
            indices wait for its result. If false, XLA clamps or drops such an index.
    """
    if func is None:
        return functools.partial(jit, fullgraph=fullgraph, check_indices=check_indices)
    compiler = Compiler(f"jit({name_of(func)})", func, check_indices, fullgraph)

    @api_boundary
    @functools.wraps(func, updated=())
    def compiled(*args: Any, **kwargs: Any) -> Any:
        region = state.region
        if compiler.shortcuts.known and region is None and not state.levels:
            shortcut, _, tensors, arrays = compiler.shortcuts.find(args, kwargs, settings(), True)
            if shortcut and (result := shortcut(tensors, arrays)) is not NotImplemented:
                return result
        if region is not None and EAGER != region.trace == trace_state():
            outer, region.checks = region.checks, region.checks and check_indices
            try:
                return run_uncompiled(func, compiler.habits, args, kwargs)
            finally:
                region.checks = outer
        if not can_stage():
            return run_uncompiled(func, compiler.habits, args, kwargs)
        return compiler(args, kwargs)

    compiled.explain = compiler.explain  # type: ignore[attr-defined]
    return compiled
