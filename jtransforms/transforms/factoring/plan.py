"""Which reductions are computed from factors, and which steps are left to run as they are."""

from __future__ import annotations

import contextlib
import math
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any

import jax.numpy as jnp

from jtransforms.transforms.factoring import evaluation, rules
from jtransforms.transforms.factoring.contraction import ELEMENT, KERNEL
from jtransforms.transforms.factoring.forms import Form
from jtransforms.transforms.factoring.steps import SMALLEST, Node, Step, is_large_product, is_real
from jtransforms.transforms.factoring.terms import Unfactorable

#: Prices are rough, so the factored way is taken only if it is cheaper by this ratio.
_MARGIN = 1.25
#: The same, for a reduction whose large product is built in any case, so that no memory is saved.
_MARGIN_IF_BUILT = 8


@dataclass(eq=False, slots=True)
class Shortcut:
    """A reduction that can be computed from factors."""

    form: Form
    price: int = 0


class _Analysis:
    """The forms of a program's arrays."""

    def __init__(self, steps: list[Step]) -> None:
        #: The arrays that later steps see in factored form.
        self.forms: dict[Node, Form] = {}
        self.shortcuts: dict[Step, Shortcut] = {}
        #: The steps at which a form begins.
        self.products: set[Step] = set()
        #: The type that each form was first rounded to. A cast to it, or wider, changes nothing much.
        self._types: dict[Node, Any] = {}
        for step in steps:
            if step.name in rules.RULES:
                try:
                    self._describe(step)
                except Unfactorable:
                    self._start(step)

    def _start(self, step: Step) -> None:
        """Begin a form at a large product of built operands, which may have been broadcast."""
        result = step.results[0]
        is_elementwise = step.name in ("mul", "div") and result.size >= SMALLEST
        if not (is_large_product(step.eqn) or (is_elementwise and is_real(result.aval))):
            return
        with contextlib.suppress(Unfactorable):
            form = rules.RULES[step.name](step, *map(rules.built, step.operands))
            if rules.is_worth_keeping(form):
                self.forms[result], self._types[result] = form, result.aval.dtype
                self.products.add(step)

    def _describe(self, step: Step) -> None:
        result, nodes = step.results[0], rules.operands_of(step)
        types = [self._types[node] for node in nodes if node in self.forms]
        if not (types and is_real(result.aval) and all(x.size for x in (result, *nodes))):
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
            if not rules.is_worth_keeping(form):
                return
        self.forms[result], self._types[result] = form, dtype


def _plain_price(step: Step) -> int:
    if step.name in rules.MOVES or step.name in ("convert_element_type", "stop_gradient"):
        return 0
    size = step.results[0].size
    if step.name in ("slice", "dynamic_slice"):
        return ELEMENT * size
    if step.name != "dot_general":
        return ELEMENT * max(size, *(node.size for node in step.operands), 0)
    summed = step.eqn.params["dimension_numbers"][0][0]
    work = size * math.prod(step.operands[0].shape[axis] for axis in summed)
    return KERNEL + work + ELEMENT * (size + sum(node.size for node in step.operands))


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
    for step in spared:
        chosen[step].price = chosen[step].price or evaluation.price(chosen[step].form)

    def pays(group: Iterable[Step], steps: set[Step]) -> bool:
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
    return [max(g, key=lambda s: chosen[s].price) for g, steps in groups if not pays(g, steps)]


def choose(steps: list[Step], outputs: list[Node]) -> tuple[list[Step], dict[Step, Form]]:
    """Return the steps to run, and the form to compute in place of some of them."""
    analysis = _Analysis(steps)
    chosen = analysis.shortcuts
    while chosen:
        needed = _needed(steps, outputs, chosen)
        losers = _losers(chosen, needed, analysis.products)
        if not losers:
            kept = [step for step in steps if step in needed]
            return kept, {step: chosen[step].form for step in kept if step in chosen}
        for step in losers:
            del chosen[step]
    return steps, {}
