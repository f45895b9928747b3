"""Which reductions are computed from factors, and which steps are left to run as they are."""

from __future__ import annotations

import contextlib
import functools
import math
from dataclasses import dataclass
from typing import Any

import jax.numpy as jnp

from jtransforms.xla.factoring import evaluation, rules
from jtransforms.xla.factoring.contraction import traffic
from jtransforms.xla.factoring.forms import Form, continued
from jtransforms.xla.factoring.products import SMALLEST, is_large_product, is_real
from jtransforms.xla.factoring.terms import Unfactorable
from jtransforms.xla.steps import MOVES, Node, Step

#: Prices are rough, so the factored way is taken only if it is cheaper by this ratio.
_MARGIN = 1.5
#: The same, for a reduction whose large product is built in any case, so that no memory is saved.
_MARGIN_IF_BUILT = 8
#: A program stays as it is unless this share of its price is saved.
_LEAST_SAVING = 0.05
#: How many operations may replace each step. A recurrence would otherwise grow quadratically.
_MOST_GROWTH = 12
#: The primitives that read a part of an array, which can be built without the rest.
_PARTS = "slice", "dynamic_slice", "gather"


@dataclass(eq=False)
class Shortcut:
    """A reduction, or a part, that can be computed from factors."""

    form: Form

    @functools.cached_property
    def price(self) -> int:
        return evaluation.price(self.form)

    @functools.cached_property
    def length(self) -> int:
        return evaluation.length(self.form)


class Analysis:
    """The forms of a program's arrays."""

    def __init__(self, steps: list[Step], given: dict[Step, Form]) -> None:
        #: The arrays that later steps see in factored form.
        self.forms: dict[Node, Form] = {}
        self.shortcuts: dict[Step, Shortcut] = {}
        #: The steps at which a form begins.
        self.products: set[Step] = set()
        #: The type that each form was first rounded to. A cast to it, or wider, changes nothing much.
        self._types: dict[Node, Any] = {}
        for step in steps:
            if step in given:
                self._begin(step, given[step])
            elif step.name in rules.RULES:
                try:
                    self._describe(step)
                except Unfactorable:
                    self._start(step)

    def _start(self, step: Step) -> None:
        """Begin a form at a large product of built operands, which may have been broadcast."""
        result = step.results[0]
        is_elementwise = step.name in ("mul", "div", "square") and result.size >= SMALLEST
        if not ((is_elementwise or is_large_product(step.eqn)) and _is_ordinary(step)):
            return
        with contextlib.suppress(Unfactorable):
            form = continued(
                rules.RULES[step.name](step, *map(rules.built, rules.operands_of(step)))
            )
            if rules.is_worth_keeping(form):
                self._begin(step, form)

    def _begin(self, step: Step, form: Form) -> None:
        result = step.results[0]
        self.forms[result], self._types[result] = form, result.aval.dtype
        self.products.add(step)

    def _describe(self, step: Step) -> None:
        result, nodes = step.results[0], rules.operands_of(step)
        types = [self._types[node] for node in nodes if node in self.forms]
        if not (types and _is_ordinary(step)):
            raise Unfactorable
        dtype = jnp.result_type(*types)
        if (
            jnp.finfo(result.aval.dtype).bits <= jnp.finfo(dtype).bits
            and result.aval.dtype != dtype
        ):
            raise Unfactorable
        operands = [self.forms.get(node) or rules.built(node) for node in nodes]
        form = rules.RULES[step.name](step, *operands)
        if step.name == "dot_general" or (step.name == "reduce_sum" and step.eqn.params["axes"]):
            self.shortcuts[step] = Shortcut(form)
            if not rules.is_worth_keeping(form := continued(form)):
                return
        elif step.name in _PARTS:
            self.shortcuts[step] = Shortcut(form)
        self.forms[result], self._types[result] = form, dtype


def _is_ordinary(step: Step) -> bool:
    """Return whether a step gives real numbers, and its arrays are neither empty nor sharded by hand."""
    return is_real(step.results[0].aval) and all(
        node.size and not any(node.aval.sharding.spec) and not node.aval.sharding.mesh.manual_axes
        for node in (*step.operands, *step.results)
    )


def _plain_price(step: Step) -> int:
    if step.name in MOVES or step.name in ("convert_element_type", "stop_gradient"):
        return 0
    sizes = [node.size for node in (*step.operands, *step.results)]
    if step.name in _PARTS:
        return traffic(sizes[-1])
    if step.name != "dot_general":
        return traffic(max(sizes, default=0))
    summed = step.eqn.params["dimension_numbers"][0][0]
    return sizes[-1] * math.prod(step.operands[0].shape[axis] for axis in summed) + traffic(*sizes)


def _needed(steps: list[Step], outputs: list[Node], chosen: dict[Step, Shortcut]) -> set[Step]:
    wanted, needed = set(outputs), set()
    for step in reversed(steps):
        if step.eqn.effects or not wanted.isdisjoint(step.results):
            needed.add(step)
            if step in chosen:
                wanted.update(*(part.leaves for part in evaluation.sums_in(chosen[step].form)))
            else:
                wanted.update(step.operands)
    return needed


def _spared(step: Step, needed: set[Step]) -> set[Step]:
    """Return the steps that would have to run if this one ran as it is."""
    found, pending = {step}, [step]
    while pending:
        for node in pending.pop().operands:
            if node.step is not None and node.step not in needed and node.step not in found:
                found.add(node.step)
                pending.append(node.step)
    return found


def _losers(chosen: dict[Step, Shortcut], needed: set[Step], products: set[Step]) -> list[Step]:
    """Return shortcuts that do not pay, alone or together with those that spare the same steps."""
    spared = {step: _spared(step, needed) for step in chosen if step in needed}

    def pays(group: list[Step], steps: set[Step]) -> bool:
        if sum(chosen[step].length for step in group) > _MOST_GROWTH * len(steps):
            return False
        margin = _MARGIN_IF_BUILT if steps.isdisjoint(products) else _MARGIN
        return margin * sum(chosen[step].price for step in group) < sum(map(_plain_price, steps))

    if alone := [s for s, steps in spared.items() if not pays([s], steps)]:
        return alone
    groups: list[tuple[list[Step], set[Step]]] = []
    for step, steps in spared.items():
        joined = [group for group in groups if not steps.isdisjoint(group[1])]
        groups = [group for group in groups if steps.isdisjoint(group[1])]
        members = [step, *(member for group in joined for member in group[0])]
        groups.append((members, steps.union(*(group[1] for group in joined))))
    failed = [sorted(g, key=lambda s: chosen[s].price) for g, steps in groups if not pays(g, steps)]
    return [step for group in failed for step in group[len(group) * 3 // 4 :]]


def choose(
    steps: list[Step], outputs: list[Node], given: dict[Step, Form]
) -> tuple[list[Step], dict[Step, Form]]:
    """Return the steps to run, and the form to compute in place of some of them.

    The steps in `given` can only be computed as those forms.
    """
    analysis = Analysis(steps, given)
    chosen = analysis.shortcuts
    while chosen:
        needed = _needed(steps, outputs, chosen)
        losers = _losers(chosen, needed, analysis.products)
        if not losers:
            kept = [step for step in steps if step in needed]
            before = sum(map(_plain_price, steps))
            after = sum(chosen[s].price if s in chosen else _plain_price(s) for s in kept)
            if before - after < _LEAST_SAVING * before:
                break
            found = given | {step: shortcut.form for step, shortcut in chosen.items()}
            return kept, {step: found[step] for step in kept if step in found}
        for step in losers:
            del chosen[step]
    return steps, given
