"""Activation checkpointing: reverse mode keeps a function's inputs, and runs it again."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import jax

from jtransforms.base import atomic
from jtransforms.base.types import Value
from jtransforms.core.autodiff import GradLevel, live_levels
from jtransforms.core.checks import Undecided
from jtransforms.core.errors import Uncompilable, api_boundary
from jtransforms.core.state import state
from jtransforms.core.tape import Backward
from jtransforms.staging import calls, heap
from jtransforms.staging.encoding import Arguments, Habits
from jtransforms.staging.inputs import Inputs
from jtransforms.staging.packing import Packer, can_stage, components, unpack
from jtransforms.staging.program import Program
from jtransforms.xla.tracing import x64


@dataclass
class _Recompute:
    """Gets a level's saved values by running the program again, and then walks back."""

    program: Program
    depth: int

    def __call__(self, saved: tuple[Value, ...], cotangents: Sequence[Value]) -> Sequence[Value]:
        program, tape = self.program, self.program.tapes[self.depth]
        packer, count = Packer(), len(program.executable.closed_over)
        for value in saved[count:]:
            packer.pack(value)
        # Without the barrier, XLA would merge the two runs and keep the values after all.
        with x64():
            given, cotangents = jax.lax.optimization_barrier((packer.leaves, list(cotangents)))
        leaves = program.leaves_after(
            given, program.executable.inline(*given, closed_over=saved[:count])
        )
        edges = program.record(leaves, packer.edges, below=self.depth)
        return tape.template.pull([unpack(form, leaves, edges) for form in tape.saved], cotangents)


@api_boundary
def checkpoint(
    function: Callable[..., Any],
    *args: Any,
    use_reentrant: bool | None = None,
    preserve_rng_state: bool = True,
    determinism_check: str = "default",
    debug: bool = False,
    early_stop: bool = True,
    **kwargs: Any,
) -> Any:
    """Return `function(*args, **kwargs)`, recomputing its intermediate values in the backward pass.

    The function is traced, as by `jit`. Its writes happen once, and the recomputation draws the same
    random numbers. PyTorch's options are accepted, and change nothing.
    """
    if not can_stage() or not any(isinstance(x, GradLevel) and x.records for x in live_levels()):
        return function(*args, **kwargs)
    encoder = Arguments(Habits())
    form = encoder.call(args, kwargs)
    inputs = Inputs(list(encoder.storages), encoder.values)
    try:
        program = atomic.within(
            heap.lock, calls.trace, "checkpoint", function, form, encoder, inputs
        )
    except (Undecided, Uncompilable) as error:
        if state.region is not None and state.region.refusal is error:
            raise
        return function(*args, **kwargs)
    bound = program.bind(inputs, encoder)
    assert bound is not None
    held = [storage.value for storage in bound.storages]
    entering = [*held[: len(inputs.storages)], *inputs.values, *held[len(inputs.storages) :]]

    def node_for(depth: int) -> tuple[Backward, tuple[Value, ...]]:
        parts = [x for value in entering for x in components(value, depth)]
        return _Recompute(program, depth), (*program.executable.closed_over, *parts)

    return calls.call(program, bound, compile=False, node_for=node_for)
