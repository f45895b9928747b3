"""Make a `scan` hand out the factors of large products, in place of the products.

A chunked `vmap` stacks such products, and the backward pass of a recurrent layer adds them up.
"""

from __future__ import annotations

from collections import Counter
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jtransforms.xla.factoring import evaluation, factors, forms, plan, rules, running, terms
from jtransforms.xla.factoring.factors import Factor, Reader, Source
from jtransforms.xla.factoring.forms import Form
from jtransforms.xla.factoring.products import GROWTH, has_large_product, opened
from jtransforms.xla.factoring.terms import Term, Unfactorable
from jtransforms.xla.steps import Node, Step, added, bodies, flatten, inline, live_steps, scan_parts


def stack_factors(steps: list[Step]) -> tuple[list[Step], dict[Step, Form]]:
    """Return new steps, and the forms of those among them that stand for a loop's products."""
    result: list[Step] = []
    stacked: dict[Step, Form] = {}
    for step in steps:
        is_pure_scan = step.name == "scan" and not step.eqn.effects and step.eqn.params["length"]
        if is_pure_scan and has_large_product(bodies(step.eqn)[0].jaxpr):
            loop = _Loop(step)
            if loop.products:
                result += loop.rewritten() + list(loop.products)
                stacked |= loop.products
                continue
        result.append(step)
    return result, stacked


class _Loop:
    """A `scan`, with the results that are products told apart from the rest."""

    def __init__(self, step: Step) -> None:
        self._step = step
        self._inputs, self._steps, outputs = flatten(bodies(step.eqn)[0], opened)
        #: A step for each product, which stands for building it after the loop.
        self.products: dict[Step, Form] = {}
        #: The results of the new loop, with what its body gives for each.
        self._carries: dict[Node, Node] = {}
        self._stacks: dict[Node, Source] = {}
        #: The type in which to compute each of the stacks that are factors.
        self._types: dict[Node, Any] = {}
        shared, count = scan_parts(step)
        #: The places of the operands that the body shares, walks through, and still carries.
        self._shared, self._walked = range(shared), range(shared + count, len(self._inputs))
        self._carried: list[int] = []

        found = plan.Analysis(self._steps, {}).forms
        uses = Counter(outputs + [node for own in self._steps for node in own.operands])
        for place, (inner, outer) in enumerate(zip(outputs, step.results, strict=True)):
            if place >= count:
                if not self._add_product(found.get(inner), outer):
                    self._stacks[outer] = inner
                continue
            entry = shared + place
            total = self._inputs[entry]
            is_unread = uses[total] == uses[inner] == 1 and step.operands[entry].is_zero
            if not (is_unread and self._add_product(found.get(added(total, inner)), outer)):
                self._carries[outer] = inner
                self._carried.append(entry)

    def _add_product(self, form: Form | None, result: Node) -> bool:
        """Describe a result as the stack or the sum of a form's values, if that is much smaller."""
        if form is None:
            return False
        stacks: dict[Source, Node] = {}

        def stack(factor: Factor, term: Term) -> Factor:
            if indices := factor.indices(term.sizes):
                return factors.one_hot(stack(indices, term), factor.labels[-1], term.sizes)
            if isinstance(factor.source, Node) and factor.source.known is not None:
                return factor
            node = stacks.setdefault(factor.source, Node(None))
            return Factor(node, term.axes[0] + factor.labels)

        shape = self._step.eqn.params["length"], *form.shape
        try:
            whole = forms.each_term(
                forms.broadcast(form, shape, range(1, len(shape))),
                lambda x: terms.make([stack(factor, x) for factor in x.factors], x.axes, x.sizes),
            )
            whole = whole if result.shape == shape else forms.continued(forms.total(whole, (0,)))
        except Unfactorable:
            return False
        stored = sum(part.stored for part in evaluation.sums_in(whole))
        if not rules.is_worth_keeping(whole) or GROWTH * stored > result.size:
            return False
        self._stacks |= {node: source for source, node in stacks.items()}
        self._types |= dict.fromkeys(stacks.values(), running.working_type(form, result.aval.dtype))
        result.step = Step(self._step.eqn, list(stacks.values()), [result])
        self.products[result.step] = whole
        return True

    def rewritten(self) -> list[Step]:
        """Return the steps of the new loop, which take over the results that are not products."""
        operands, nodes = self._step.operands, [*self._carries, *self._stacks]
        closed = jax.make_jaxpr(self._scan)(*(node.aval for node in operands))
        steps: list[Step] = []
        # The nodes are given steps of their own, since `scan` may hand back one of its operands.
        (copy,) = jax.make_jaxpr(jnp.copy)(np.float32(0)).eqns
        for node, result in zip(nodes, inline(closed, operands, steps, opened), strict=True):
            node.aval, node.step = result.aval, Step(copy, [result], [node])
            steps.append(node.step)
        return steps

    def _scan(self, *operands: Any) -> list[Any]:
        sources = [*self._carries.values(), *self._stacks.values()]
        wanted = [leaf for source in sources for leaf in factors.leaves_of(source)]
        steps = live_steps(self._steps, wanted)
        groups = self._shared, self._carried, self._walked
        inputs = [self._inputs[place] for group in groups for place in group]
        shared, first, walked = ([operands[place] for place in group] for group in groups)

        def body(carry: Any, xs: Any) -> Any:
            arrays = running.run(inputs, steps, {}, wanted, *shared, *carry, *xs)
            read = dict[Source, Any](zip(wanted, arrays, strict=True)).__getitem__
            return [*map(read, self._carries.values())], [
                Reader(read, self._types[node])(source) if node in self._types else read(source)
                for node, source in self._stacks.items()
            ]

        params = {key: self._step.eqn.params[key] for key in ("length", "reverse", "unroll")}
        last, stacks = lax.scan(body, first, walked, **params)
        return [*last, *stacks]
