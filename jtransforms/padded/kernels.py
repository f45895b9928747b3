"""Makes a primitive of a plan, for padded operands of given capacities."""

from __future__ import annotations

import functools
import math
import operator
from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from jtransforms.base.dtypes import is_inexact
from jtransforms.base.types import Shape
from jtransforms.core.checks import PASSED
from jtransforms.core.primitive import Primitive
from jtransforms.padded.plans import Case, Plan, plan_for
from jtransforms.padded.tracing import MOST_DRAWS, Form, Outputs, Product, Trace
from jtransforms.xla import steps
from jtransforms.xla.padding import Unpaddable, opened, run_padded
from jtransforms.xla.sealing import traced
from jtransforms.xla.sizes import Sizes, is_symbolic, kept, resized, within
from jtransforms.xla.tracing import x64


class Computed(NamedTuple):
    """What a kernel gives."""

    #: `None` for a view that keeps the padding.
    results: list[Any]
    #: The sizes that are no products of the call's counts.
    counts: list[Any]
    #: By position, the inputs that the operator wrote to. Their padding is as it was.
    written: dict[int, Any]
    failures: list[Any]


class Kernel:
    """A call on padded operands.

    Args:
        form: The call.
        plan: What it does.
        capacities: That of each count.
        shares_views: Whether views that keep the padding are left to the caller.
    """

    def __init__(self, form: Form, plan: Plan, capacities: Shape, shares_views: bool) -> None:
        self.form, self.plan, self.capacities = form, plan, capacities
        self.symbols = plan.cases[0].lengths
        self.room = Sizes(
            {
                str(symbol): capacities[i]
                for i, symbol in enumerate(self.symbols)
                if plan.equals[i].counts == (i,)
            },
            {},
        )
        self.traced = [case for case in plan.cases if isinstance(case.outcome, Trace)]
        self.is_copied = [not (shares_views and x.keeps_padding) for x in plan.general.results]
        #: Each new count, as its value in each traced case or as a place in `Outputs.counts`.
        self.counts: list[Any] = []
        #: For each result, each size as a product or as a position in `counts`.
        self.sizes = [self._sizes(i) for i in range(len(self.is_copied))]
        self.shapes = [self._shape(i) for i in range(len(self.is_copied))]
        self.errors = [error for case in plan.cases for error in _errors_of(case)]
        self.is_needed = any(self.is_copied) or bool(
            self.counts or self.errors or plan.general.written
        )
        self.primitive = Primitive(f"padded_{form.op.name}", self._flat)
        operands = [jax.ShapeDtypeStruct((), np.int64)] * len(capacities)
        operands += [jax.ShapeDtypeStruct((2,), np.uint32)] * plan.general.draws
        operands += [jax.ShapeDtypeStruct(x.shape(capacities), x.dtype) for x in form.inputs]
        with x64(), jax.core.eval_context():
            self._jaxpr, self._structure = traced(self._run, *operands)
            self._try_derivative(operands)
        #: For each output, the operands that it has a derivative by.
        self.sources = _sources(self._jaxpr)
        self.largest = max(map(math.prod, self.shapes), default=0)

    def _try_derivative(self, operands: list[Any]) -> None:
        """A stated derivative has steps of its own, and it is too late to decline those when it runs."""
        listed = steps.flatten(self.plan.general.jaxpr, opened)[1]
        if "pointwise" not in self.form.op.tags and any(
            x.name == "custom_jvp_call" for x in listed
        ):
            jax.eval_shape(lambda *given: jax.linearize(self._flat, *given)[0], *operands)

    def _each(self, position: int) -> list[Any]:
        """Return each size of a result, as its values in the traced cases."""
        traces: list[Any] = [case.outcome for case in self.traced]
        return list(zip(*(found.results[position].shape for found in traces), strict=True))

    def _sizes(self, position: int) -> list[Product | int]:
        found: list[Product | int] = []
        counted = self.plan.general.results[position].counted
        for dim, sizes in enumerate(self._each(position)):
            product = None if dim in counted else self.plan.product(sizes)
            count = [position, dim] if dim in counted else sizes
            if product is None and count not in self.counts:
                self.counts.append(count)
            found.append(self.counts.index(count) if product is None else product)
        return found

    def _shape(self, position: int) -> Shape:
        return tuple(
            max(map(self.room.capacity, sizes))
            if isinstance(size, int)
            else size.given(self.capacities)
            for size, sizes in zip(self.sizes[position], self._each(position), strict=True)
        )

    def computed(self, outputs: Iterable[Any]) -> Computed:
        """Arrange the primitive's outputs."""
        found: Computed = self._structure.unflatten(outputs)
        return found

    def _flat(self, *operands: Any) -> tuple[Any, ...]:
        return tuple(jax.core.eval_jaxpr(self._jaxpr.jaxpr, self._jaxpr.consts, *operands))

    def _run(self, *operands: Any) -> Computed:
        counts, draws = len(self.capacities), self.plan.general.draws
        lengths, arrays = operands[:counts], operands[counts + draws :]
        keys = [
            *operands[counts : counts + draws],
            *[np.zeros(2, np.uint32)] * (MOST_DRAWS - draws),
        ]
        sizes = Sizes(
            self.room.capacities,
            {str(x): n for x, n in zip(self.symbols[::-1], lengths[::-1], strict=True)},
        )
        total, failures = None, []
        for case in self.plan.cases:
            tests = [
                n >= self.plan.least if is_symbolic(size) else n == size
                for n, size in zip(lengths, case.lengths, strict=True)
            ]
            applies = functools.reduce(operator.and_, tests)
            if not isinstance(case.outcome, Trace):
                failures.append(jnp.where(applies, 0, PASSED))
                continue
            found = self._case(case, sizes, applies, keys, arrays)
            failures += [jnp.where(applies, failure, PASSED) for failure in found.failures]
            total = found._replace(failures=[]) if total is None else _chosen(applies, found, total)
        assert total is not None
        for position, value in total.written.items():
            real = within(value.shape, self.form.inputs[position].shape(lengths))
            total.written[position] = kept(real, value, arrays[position])
        return total._replace(failures=failures)

    def _case(self, case: Any, sizes: Sizes, applies: Any, keys: Any, arrays: Any) -> Computed:
        given = []
        for array, operand in zip(arrays, self.form.inputs, strict=True):
            shape = operand.shape(case.lengths)
            array = sizes.filled(resized(array, sizes.padded(shape)), shape)
            if len(self.plan.cases) > 1 and is_inexact(array.dtype):
                array = kept(applies, array, jax.lax.stop_gradient(array))
            given.append(array)
        flat = run_padded(case.outcome.jaxpr, sizes, [*keys, *given])
        found: Outputs = case.outcome.outputs.unflatten(flat)
        is_general, place = case is self.plan.cases[0], self.traced.index(case)

        def fitted(value: Any, shape: Shape) -> Any:
            return resized(value, shape) if is_general or value.size else _SKIPPED

        return Computed(
            [
                fitted(value, shape) if is_copied else None
                for value, shape, is_copied in zip(
                    found.results, self.shapes, self.is_copied, strict=True
                )
            ],
            [
                jnp.int64(found.counts[x[0]][x[1]] if type(x) is list else sizes.value(x[place]))
                for x in self.counts
            ],
            {i: fitted(found.inputs[i], arrays[i].shape) for i in self.plan.general.written},
            found.failures,
        )


#: Stands for an empty array, for which any other will do.
_SKIPPED = object()


def _chosen(applies: Any, found: Computed, other: Computed) -> Computed:
    choose = lambda new, old: old if new is _SKIPPED else kept(applies, new, old)
    result: Computed = jax.tree.map(choose, found._replace(failures=[]), other)
    return result


def _errors_of(case: Case) -> Sequence[tuple[type[Exception], str]]:
    outcome = case.outcome
    return outcome.errors if isinstance(outcome, Trace) else [(type(outcome), str(outcome))]


def _sources(closed: Any) -> list[frozenset[int]]:
    inputs, listed, outputs = steps.flatten(closed, opened)
    found = {node: frozenset([position]) for position, node in enumerate(inputs)}
    for step in listed:
        if step.name != "stop_gradient":
            sources = frozenset[int]().union(*(found.get(node, ()) for node in step.operands))
            found |= {x: sources for x in step.results if x.is_inexact}
    return [found.get(node, frozenset()) for node in outputs]


@functools.lru_cache(maxsize=2048)
def kernel_for(
    form: Form, capacities: Shape, leasts: Shape, may_fix: bool, shares_views: bool
) -> Kernel | None:
    """Return the kernel for a call, or `None` if it needs the values of its counts."""
    plan = plan_for(form, leasts, may_fix)
    if plan is None:
        return None
    try:
        return Kernel(form, plan, capacities, shares_views)
    except Unpaddable:
        return None
