"""A program's jaxpr as a function of arrays, and how XLA compiles it."""

from __future__ import annotations

import functools
from collections.abc import Callable, Hashable, Iterable, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax.core import Tracer
from jax.extend.core import ClosedJaxpr, jaxpr_as_fun, jaxprs_in_params

from jtransforms.base.types import Value
from jtransforms.core.provenance import run_noted
from jtransforms.staging.inputs import Tracing
from jtransforms.xla import steps
from jtransforms.xla.compile import Compiled, run_stepwise
from jtransforms.xla.factoring.rewrite import factored
from jtransforms.xla.fingerprints import fingerprint
from jtransforms.xla.placement import has_many_places
from jtransforms.xla.sealing import traced
from jtransforms.xla.steps import MOVES, size_of
from jtransforms.xla.tiling import in_tiles
from jtransforms.xla.tracing import is_tracing, x64

#: The C library keeps a block of this many bytes from one call to the next, and maps a larger one afresh.
_BLOCK = 30 * 2**20
#: By default XLA starts everything as early as it can. That keeps the cores busy, and many temporaries alive.
_FRUGAL: dict[str, Any] = {"xla_cpu_scheduler_type": "CPU_SCHEDULER_TYPE_MEMORY_OPTIMIZED"}
#: One temporary of this many elements makes a program large.
_LARGE = 2**20
_NO_NEW_BUFFER = MOVES | {"dynamic_update_slice", "scatter"}


def _is_large(jaxpr: Any) -> bool:
    results = set(map(id, jaxpr.outvars))
    computed = (eqn for eqn in jaxpr.eqns if eqn.primitive.name not in _NO_NEW_BUFFER)
    temporaries = (var for eqn in computed for var in eqn.outvars if id(var) not in results)
    return any(size_of(var.aval) >= _LARGE for var in temporaries)


def _fits_blocks(jaxpr: Any) -> bool:
    """Return whether each array fits a block. XLA prints a warning for one that does not."""
    used = {id(var) for eqn in jaxpr.eqns for var in eqn.invars}.union(map(id, jaxpr.outvars))
    made = (var for eqn in jaxpr.eqns for var in eqn.outvars if id(var) in used)
    avals = (var.aval for var in made if size_of(var.aval) > 1)  # a token has no dtype
    inner = (body for eqn in jaxpr.eqns for body in jaxprs_in_params(eqn.params))
    # A CPU widens the narrower types to compute.
    fits = all(size_of(aval) * max(aval.dtype.itemsize, 4) <= _BLOCK for aval in avals)
    return fits and all(map(_fits_blocks, inner))


def _has_callbacks(jaxpr: Any) -> bool:
    return any(
        any(word in eqn.primitive.name for word in ("callback", "debug_print"))
        or any(map(_has_callbacks, jaxprs_in_params(eqn.params)))
        for eqn in jaxpr.eqns
    )


class Retreat(NamedTuple):
    """How a run that fails a guard gives back the buffers that were donated to it."""

    #: The output that is -1 if the guards hold.
    verdict: int
    #: Each output that replaces a donated input, with that input.
    kept: tuple[tuple[int, int], ...]


def _unless_missed(closed: ClosedJaxpr, verdict: int, kept: dict[int, Value]) -> list[Value]:
    """Compute the verdict, and the rest in a branch. A select would make each write a whole pass."""
    _, listed, outputs = steps.flatten(closed, lambda eqn: None)
    early = steps.live_steps([x for x in listed if not x.eqn.effects], [outputs[verdict]])
    if any(x.step is not None and x.step.eqn.effects for step in early for x in step.operands):
        early = steps.live_steps(listed, [outputs[verdict]])
    done, made = set(early), [node for step in early for node in step.results]

    missed, *known = steps.evaluate([], early, [outputs[verdict], *made])
    results: list[Value] = jax.lax.cond(
        missed < 0,
        lambda: steps.evaluate(made, [x for x in listed if x not in done], outputs, *known),
        lambda: [kept.get(at, jnp.zeros(x.shape, x.aval.dtype)) for at, x in enumerate(outputs)],
    )
    results[verdict] = missed
    return results


class Executable:
    """Computes a program's traced outputs from the arrays of all its inputs, captured ones too."""

    def __init__(self, closed: ClosedJaxpr, region: Tracing, retreat: Retreat | None) -> None:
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
        self._types = list(map(jax.typeof, region.leaves))
        self._retreat, self._device = retreat, region.accelerator
        self._compiled: dict[tuple[tuple[int, ...], bool], Compiled] = {}

    @functools.cached_property
    def _fingerprint(self) -> Hashable:
        return fingerprint((self._jaxpr, self._constants)), self._retreat, self._device

    def share_with(self, others: Iterable[Executable]) -> None:
        """Take over what was compiled for an earlier trace, if that computed the same."""
        for other in others:
            is_like = len(other._jaxpr.eqns) == len(self._jaxpr.eqns) and not self.closed_over
            if is_like and other._fingerprint == self._fingerprint:
                self._compiled = other._compiled

    def inline(self, *leaves: Value, closed_over: Sequence[Value] = ()) -> list[Value]:
        """Compute without a program of its own, with any new values for `closed_over`."""
        closed, explicit = self._closed(leaves, closed_over)
        if not is_tracing():
            return run_stepwise(closed, *explicit)
        results: list[Value] = run_noted(lambda *given: factored(closed)(*given), *explicit)
        return results

    def _closed(self, leaves: Sequence[Value], closed_over: Sequence[Value]) -> tuple[Any, Any]:
        """Return the jaxpr with a call's arrays as its constants, and its arguments."""
        twins = dict(zip(map(id, self.closed_over), closed_over, strict=False))
        constants = [
            twins.get(id(constant), constant) if place is None else leaves[place]
            for place, constant in self._constants
        ]
        return ClosedJaxpr(self._jaxpr, constants), leaves[: len(self._jaxpr.invars)]

    def _rewritten(self, tiled: Callable[..., Any] | None, *leaves: Value) -> list[Value]:
        closed, explicit = self._closed(leaves, ())
        if tiled is not None:
            closed = jax.make_jaxpr(functools.partial(tiled, *closed.consts))(*explicit)
        return factored(closed)(*explicit)

    def _tuned(self, is_alone: bool) -> tuple[Callable[..., list[Value]], dict[str, Any]]:
        """Return the function to compile, and the compiler's options for it."""
        is_local = is_alone and not has_many_places()
        tiled = in_tiles(self._jaxpr) if is_local else None
        compute = functools.partial(self._rewritten, tiled)
        if jax.default_backend() != "cpu" or not (tiled or _is_large(self._jaxpr)):
            return compute, {}
        options = {} if tiled else _FRUGAL
        # JAX's persistent cache cannot store a program with several blocks.
        if not is_local or jax.config.values["jax_compilation_cache_dir"]:
            return compute, options
        with x64():
            whole, _ = traced(compute, *self._types)
        blocks = {"xla_multiheap_size_constraint_per_heap": _BLOCK}
        return jaxpr_as_fun(whole), options | (blocks if _fits_blocks(whole.jaxpr) else {})

    def compiled(self, donated: tuple[int, ...] = ()) -> Compiled:
        """Return the jitted function, which reuses the buffers at the `donated` places."""
        key = donated, (is_alone := not is_tracing())
        if key not in self._compiled:
            compute, options = self._tuned(is_alone)

            def pure(*leaves: Value) -> list[Value]:
                if self._retreat is None or not (donated or self.has_callbacks):
                    return compute(*leaves)
                whole, _ = traced(lambda: compute(*leaves))
                kept = {at: leaves[place] for at, place in self._retreat.kept if donated}
                return _unless_missed(whole, self._retreat.verdict, kept)

            pure.__name__ = self._name
            self._compiled[key] = Compiled(
                pure, options, is_kernel=False, donated=donated, device=self._device
            )
        return self._compiled[key]
