"""A program's jaxpr as a function of arrays, and how XLA compiles it."""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from typing import Any

import jax
from jax.core import Tracer
from jax.extend.core import ClosedJaxpr

from jtransforms.core.materializing import materialize_p
from jtransforms.core.meshes import has_many_devices
from jtransforms.core.state import is_tracing
from jtransforms.core.types import Value
from jtransforms.transforms.factoring.rewrite import factored
from jtransforms.transforms.factoring.steps import MOVES, size_of
from jtransforms.transforms.staging.inputs import Tracing

# By default XLA starts everything on a CPU as early as it can, which keeps many temporaries alive
# together. A large block of them is mapped afresh on every call, and that costs more than the overlap
# gains, since large operations keep the cores busy on their own.
_FRUGAL = {"xla_cpu_scheduler_type": "CPU_SCHEDULER_TYPE_MEMORY_OPTIMIZED"}
#: One temporary of this many elements makes a program large.
_LARGE = 2**20
_NO_NEW_BUFFER = MOVES | {"dynamic_update_slice", "scatter"}


@functools.cache
def _is_available() -> bool:
    try:
        jax.jit(lambda: (), compiler_options=_FRUGAL).lower().compile()
    except jax.errors.JaxRuntimeError:
        return False
    return True


def _options_for(jaxpr: Any) -> dict[str, Any] | None:
    """Return the compiler's options for a program that is not part of another."""
    results = set(map(id, jaxpr.outvars))
    computed = (eqn for eqn in jaxpr.eqns if eqn.primitive.name not in _NO_NEW_BUFFER)
    temporaries = (var for eqn in computed for var in eqn.outvars if id(var) not in results)
    is_large = any(size_of(var.aval) >= _LARGE for var in temporaries)
    return _FRUGAL if is_large and jax.default_backend() == "cpu" and _is_available() else None


class Executable:
    """Computes a program's traced outputs from the arrays of all its inputs, captured ones too."""

    def __init__(self, closed: ClosedJaxpr, region: Tracing) -> None:
        placeholders = {id(leaf): place for place, leaf in enumerate(region.leaves)}
        self._name, self._jaxpr = region.name, closed.jaxpr
        self._given_in_full = region.given_in_full
        self._constants = [
            (placeholders[id(constant)], None) if id(constant) in placeholders else (None, constant)
            for constant in closed.consts
        ]
        #: The enclosing trace's values among the constants, such as a captured view's offsets.
        self.closed_over = [x for _, x in self._constants if isinstance(x, Tracer)]
        self._compiled: dict[tuple[tuple[int, ...], bool], Callable[..., Any]] = {}

    def inline(self, *leaves: Value, closed_over: Sequence[Value] = ()) -> list[Value]:
        """Compute as part of a larger program, with any new values for `closed_over`."""
        given = [
            materialize_p(leaf) if place in self._given_in_full else leaf
            for place, leaf in enumerate(leaves)
        ]
        return self._evaluate(*given, closed_over=closed_over)

    def _evaluate(self, *leaves: Value, closed_over: Sequence[Value] = ()) -> list[Value]:
        twins = dict(zip(map(id, self.closed_over), closed_over, strict=False))
        constants = [
            twins.get(id(constant), constant) if place is None else leaves[place]
            for place, constant in self._constants
        ]
        explicit = leaves[: len(self._jaxpr.invars)]
        return factored(ClosedJaxpr(self._jaxpr, constants))(*explicit)

    def compiled(self, donated: tuple[int, ...] = ()) -> Callable[..., list[Value]]:
        """Return the jitted function, which reuses the buffers at the `donated` places."""
        is_inner = is_tracing()
        function = self._compiled.get((donated, is_inner))
        if function is None:
            pure = functools.partial(self.inline if is_inner else self._evaluate)
            pure.__name__ = self._name  # type: ignore[attr-defined]
            function = self._compiled[donated, is_inner] = jax.jit(
                pure,
                donate_argnums=donated,
                keep_unused=has_many_devices(),
                compiler_options=None if is_inner else _options_for(self._jaxpr),
            )
        return function
