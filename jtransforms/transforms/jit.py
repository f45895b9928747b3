"""`jit`: `jax.jit` around a pure function of storages, with the function's results and effects."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any, ParamSpec, TypeVar, overload

from jtransforms.core.errors import api_boundary, warn
from jtransforms.core.state import state
from jtransforms.staging import calls
from jtransforms.staging.direct import DirectCalls
from jtransforms.staging.encoding import Decoder, Encoder, Form, ViewOf
from jtransforms.staging.inputs import Inputs
from jtransforms.staging.mirroring import mirrored
from jtransforms.staging.packing import can_stage
from jtransforms.staging.program import Program, Programs
from jtransforms.tensors import trees
from jtransforms.transforms.vmap import name_of
from jtransforms.xla.tracing import EAGER, trace_state

P = ParamSpec("P")
R = TypeVar("R")

#: A function that has been traced this often is probably given a static argument that varies.
_STORM = 10


def _inline(func: Callable[..., Any], encoder: Encoder, form: Form, args: Any, kwargs: Any) -> Any:
    """Call the function as it is, with the same conversion of arrays as a compiled call."""
    if len(encoder.tensors) > len({id(t) for t in trees.dense_tensors((args, kwargs))}):
        args, kwargs = _Reusing(encoder).tree(mirrored(form, encoder))
    return func(*args, **kwargs)


class _Reusing(Decoder):
    """Decodes to the very tensors that were encoded."""

    def __init__(self, encoder: Encoder) -> None:
        super().__init__([], encoder.values, encoder.tensors)
        self._remaining = iter(encoder.tensors)

    def tree(self, form: Form) -> Any:
        is_tensor = type(form) in (int, ViewOf)
        return next(self._remaining) if is_tensor else super().tree(form)


@overload
def jit(func: Callable[P, R], *, check_indices: bool = True) -> Callable[P, R]: ...
@overload
def jit(*, check_indices: bool = True) -> Callable[[Callable[P, R]], Callable[P, R]]: ...
def jit(func: Callable[..., Any] | None = None, *, check_indices: bool = True) -> Any:
    """Compile a function with XLA, keeping its results, its aliasing and its writes.

    The function is traced once for each combination of shapes, strides, aliasing, enclosing
    transforms and static arguments: those that are not tensors or arrays. Tensors that it closes
    over are read afresh, and written back, on each call.

    Args:
        func: The function. Without it, the result is a decorator.
        check_indices: Whether an index out of range raises, which makes a call with run-time
            indices wait for its result. If false, XLA clamps or drops such an index.
    """
    if func is None:
        return functools.partial(jit, check_indices=check_indices)
    name = f"jit({name_of(func)})"
    programs, direct = Programs(name), DirectCalls()

    def trace(form: Form, inputs: Inputs) -> Program:
        if programs.traces == _STORM:
            warn(
                f"{name} has been compiled {_STORM} times. Each new shape, and each new value of an "
                "argument that is not a tensor, compiles again: pass numbers that vary as tensors."
            )
        return calls.trace(name, func, form, inputs, check_indices)

    @api_boundary
    @functools.wraps(func, updated=())
    def compiled(*args: Any, **kwargs: Any) -> Any:
        if (result := direct.call(args, kwargs)) is not NotImplemented:
            return result
        encoder = Encoder(is_input=True)
        form = encoder.tree((args, kwargs))
        region = state.region
        is_inside = region is not None and EAGER != region.trace == trace_state() and check_indices
        if is_inside or not can_stage():
            return _inline(func, encoder, form, args, kwargs)
        inputs = Inputs(list(encoder.storages), encoder.values)
        key = form, region is None or region.checks
        program, bound = programs.get(key, inputs, lambda: trace(mirrored(form, encoder), inputs))
        result = calls.call(program, bound, encoder)
        direct.remember(args, kwargs, program)
        return result

    return compiled
