"""A program's jaxpr as a function of arrays, and how XLA compiles it."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from jax.core import Tracer
from jax.extend.core import ClosedJaxpr, jaxprs_in_params

from jtransforms.base.types import Value
from jtransforms.staging.inputs import Tracing
from jtransforms.xla.compile import Compiled, run_once, run_stepwise
from jtransforms.xla.factoring.rewrite import factored
from jtransforms.xla.steps import MOVES, size_of
from jtransforms.xla.tracing import is_tracing

# By default XLA starts everything on a CPU as early as it can, which keeps many temporaries alive
# together. A large block of them is mapped afresh on every call, and that costs more than the overlap
# gains, since large operations keep the cores busy on their own.
_FRUGAL = {"xla_cpu_scheduler_type": "CPU_SCHEDULER_TYPE_MEMORY_OPTIMIZED"}
#: One temporary of this many elements makes a program large.
_LARGE = 2**20
_NO_NEW_BUFFER = MOVES | {"dynamic_update_slice", "scatter"}


def _options_for(jaxpr: Any) -> dict[str, Any]:
    """Return the compiler's options for a program that is not part of another."""
    results = set(map(id, jaxpr.outvars))
    computed = (eqn for eqn in jaxpr.eqns if eqn.primitive.name not in _NO_NEW_BUFFER)
    temporaries = (var for eqn in computed for var in eqn.outvars if id(var) not in results)
    is_large = any(size_of(var.aval) >= _LARGE for var in temporaries)
    return _FRUGAL if is_large else {}


def _has_callbacks(jaxpr: Any) -> bool:
    return any(
        "callback" in eqn.primitive.name or any(map(_has_callbacks, jaxprs_in_params(eqn.params)))
        for eqn in jaxpr.eqns
    )


class Executable:
    """Computes a program's traced outputs from the arrays of all its inputs, captured ones too."""

    def __init__(self, closed: ClosedJaxpr, region: Tracing) -> None:
        placeholders = {id(leaf): place for place, leaf in enumerate(region.leaves)}
        self._name, self._jaxpr = region.name, closed.jaxpr
        self._constants = [
            (placeholders[id(constant)], None) if id(constant) in placeholders else (None, constant)
            for constant in closed.consts
        ]
        #: The enclosing trace's values among the constants, such as a captured view's offsets.
        self.closed_over = [x for _, x in self._constants if isinstance(x, Tracer)]
        #: Whether it calls back into Python, which may raise, or wait for another thread.
        self.has_callbacks = _has_callbacks(closed.jaxpr)
        self._compiled: dict[tuple[int, ...], Compiled] = {}

    def inline(self, *leaves: Value, closed_over: Sequence[Value] = ()) -> list[Value]:
        """Compute without a program of its own, with any new values for `closed_over`."""
        closed, explicit = self._closed(leaves, closed_over)
        if not is_tracing():
            return run_stepwise(closed, *explicit)
        results: list[Value] = run_once(lambda *given: factored(closed)(*given), *explicit)
        return results

    def _closed(self, leaves: Sequence[Value], closed_over: Sequence[Value]) -> tuple[Any, Any]:
        """Return the jaxpr with a call's arrays as its constants, and its arguments."""
        twins = dict(zip(map(id, self.closed_over), closed_over, strict=False))
        constants = [
            twins.get(id(constant), constant) if place is None else leaves[place]
            for place, constant in self._constants
        ]
        return ClosedJaxpr(self._jaxpr, constants), leaves[: len(self._jaxpr.invars)]

    def compiled(self, donated: tuple[int, ...] = ()) -> Compiled:
        """Return the jitted function, which reuses the buffers at the `donated` places."""
        if donated not in self._compiled:

            def pure(*leaves: Value) -> list[Value]:
                closed, explicit = self._closed(leaves, ())
                return factored(closed)(*explicit)

            pure.__name__ = self._name
            self._compiled[donated] = Compiled(
                pure, _options_for(self._jaxpr), is_kernel=False, donated=donated
            )
        return self._compiled[donated]
