"""Finds out what an operator does for all values of its run-time sizes.

A symbolic trace holds from some least length on. Each shorter length gets a trace of its own, or the error
that the operator raises for it. Where sizes must match, the plan says so, and a run checks that.
"""

from __future__ import annotations

import functools
import itertools
import math
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import jax

from jtransforms.padded.tracing import Form, Product, Trace, trace
from jtransforms.xla.padding import Unpaddable
from jtransforms.xla.sizes import evaluated, is_symbolic

_LEAST_LENGTHS = (1, 2, 3, 4, 6, 8, 12, 16, 32)
_MOST_CASES = 40
#: Sizes that stand for any: they differ from each other and from the usual ones, and divide well.
_UNUSUAL = 840


class Case(NamedTuple):
    """What a call does when some of its counts have fixed values."""

    #: A number or a symbol for each count.
    lengths: tuple[Any, ...]
    outcome: Trace | Exception


class Plan(NamedTuple):
    """What a call does for any values of its counts."""

    #: For each count, what it must equal: a count, which may be itself, or a fixed size.
    equals: tuple[Product, ...]
    #: The value from which each count is symbolic.
    least: int
    #: The first is the general one, which has a trace.
    cases: tuple[Case, ...]

    @property
    def general(self) -> Trace:
        outcome = self.cases[0].outcome
        assert isinstance(outcome, Trace)
        return outcome

    def product(self, sizes: Sequence[Any]) -> Product | None:
        """Return a size as a product of counts, if it is one. `sizes` has its value in each traced case."""
        first, *_ = traced = [
            case.lengths for case in self.cases if isinstance(case.outcome, Trace)
        ]
        ones = {str(symbol): 1 for symbol in first if is_symbolic(symbol)}
        factor, counts = evaluated(sizes[0], ones), []
        for count, symbol in enumerate(first):
            if factor > 0 and self.equals[count].counts == (count,):
                growth = evaluated(sizes[0], ones | {str(symbol): 2}) // factor
                counts += [count] * (max(growth, 1).bit_length() - 1)
        found = Product(factor, tuple(counts))
        fits = all(found.given(lengths) == n for lengths, n in zip(traced, sizes, strict=True))
        return found if fits else None


def _attempt(form: Form, lengths: Sequence[Any]) -> Trace | Exception:
    try:
        return trace(form, lengths)
    except Exception as error:
        return error.with_traceback(None)


def _groupings(count: int) -> list[tuple[int, ...]]:
    """Return the ways in which counts can be equal, as the first of each one's group, the loosest first."""
    if count > 4:
        return [tuple(range(count)), (0,) * count]
    every = itertools.product(*(range(i + 1) for i in range(count)))
    found = [firsts for firsts in every if all(firsts[i] == i for i in firsts)]
    return sorted(found, key=lambda firsts: -len(set(firsts)))


def _constraints(form: Form, count: int) -> Iterator[tuple[Product, ...]]:
    """Yield what the counts might have to equal: each other, or a fixed size of an operand."""
    sizes = [size for given in form.inputs for size in given.sizes]
    fixed = {size.factor for size in sizes if not size.counts}
    for firsts in _groupings(count):
        yield tuple(Product(1, (i,)) for i in firsts)
    for firsts in _groupings(count)[-2:]:
        for first, size in itertools.product(set(firsts), sorted(fixed)):
            yield tuple(Product(size) if i == first else Product(1, (i,)) for i in firsts)


def _symbolic(form: Form, equals: tuple[Product, ...], leasts: Sequence[int]) -> Plan | Exception:
    names = ["length", *(f"length{i}" for i in range(2, len(equals) + 1))]
    free = [i for i, size in enumerate(equals) if size.counts == (i,)]
    for least in _LEAST_LENGTHS:
        bounds = [f"{name} >= {least}" for name in names]
        symbols = jax.export.symbolic_shape(", ".join(names), constraints=bounds)
        options = [
            [x, *range(leasts[i], least)] if i in free else [x] for i, x in enumerate(symbols)
        ]
        if math.prod(map(len, options)) > _MOST_CASES:
            break
        first, *others = (
            tuple(size.given(choice) for size in equals) for choice in itertools.product(*options)
        )
        general = _attempt(form, first)
        if isinstance(general, Trace):
            cases = [Case(lengths, _attempt(form, lengths)) for lengths in others]
            return Plan(equals, least, (Case(first, general), *cases))
        if not isinstance(general, jax.errors.InconclusiveDimensionOperation):
            return general
    return Unpaddable(f"{form.op.name} compares its sizes")


def _kind(found: Trace) -> Any:
    ranks = [len(result.shape) for result in found.results]
    return found.structure, ranks, [aval.dtype for aval in found.jaxpr.out_avals[: len(ranks)]]


def _is_sound(plan: Plan) -> bool:
    """Return whether the short cases give results of the general kind, and raise only real errors."""
    for lengths, outcome in plan.cases[1:]:
        if isinstance(outcome, Trace) and _kind(outcome) != _kind(plan.general):
            return False
        if isinstance(outcome, (NotImplementedError, jax.errors.InconclusiveDimensionOperation)):
            return False
        if isinstance(outcome, TypeError) and any(map(is_symbolic, lengths)):
            return False
    return True


def _is_squeezed(form: Form, plan: Plan) -> bool:
    """Return whether the rank of a view depends on a size being 1, which a symbol never says that it is."""
    single = _attempt(form, [size.given([1] * len(plan.equals)) for size in plan.equals])
    return isinstance(single, Trace) and _kind(single) != _kind(plan.general)


@functools.lru_cache(maxsize=2048)
def plan_for(form: Form, leasts: tuple[int, ...], may_fix: bool) -> Plan | None:
    """Return the plan for a call whose counts are at least `leasts`, or `None` if it needs their values."""
    unusual = [_UNUSUAL * (i + 1) for i in range(len(leasts))]
    candidates = _constraints(form, len(leasts))
    loosest = next(candidates)
    found = _symbolic(form, loosest, leasts)
    if type(found) not in (Plan, Unpaddable) and not isinstance(_attempt(form, unusual), Trace):
        for equals in candidates:
            is_allowed = may_fix or all(size.counts for size in equals)
            if is_allowed and isinstance(_attempt(form, [n.given(unusual) for n in equals]), Trace):
                found = _symbolic(form, equals, leasts)
                break
    if not isinstance(found, Plan) or not _is_sound(found):
        return None
    is_view = any(result.source is not None for result in found.general.results)
    return None if is_view and _is_squeezed(form, found) else found
