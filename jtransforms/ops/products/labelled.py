"""Products of tensors whose dimensions carry labels, planned as calls of `contract_p`."""

from __future__ import annotations

import functools
import itertools
import math
from collections.abc import Hashable, Iterable, Sequence
from typing import Any, TypeAlias

from jtransforms.base.types import Shape
from jtransforms.core import values
from jtransforms.dispatch.apply import apply
from jtransforms.ops.products.contraction import contract_p
from jtransforms.tensors.tensor import Tensor

#: One label for each dimension, without repeats.
Labels: TypeAlias = tuple[Hashable, ...]
#: The position of an operand, or a pair of trees to multiply.
Tree: TypeAlias = "int | tuple[Tree, Tree]"

#: Up to this many operands, every order is weighed. That takes 3**n steps.
_EXHAUSTIVE = 8


def contract(operands: Sequence[Tensor], labels: Sequence[Labels], output: Labels) -> Tensor:
    """Multiply two or more tensors of one dtype, and sum over the labels that `output` lacks.

    A dimension of size 1 broadcasts: it is dropped, so the operand is never repeated.
    """
    shapes = tuple(operand._layout.shape for operand in operands)
    trims, steps, order = _plan(tuple(labels), shapes, output)
    stack = list(operands)
    for position, (summed, shape) in enumerate(trims):
        if summed:
            stack[position] = apply(values.sum_p, stack[position], dims=summed)
        if stack[position]._layout.shape != shape:
            stack[position] = apply(values.reshape_p, stack[position], shape=shape)
    for left, right, static in steps:
        stack.append(apply(contract_p, stack[left], stack[right], **static))
    return stack[-1] if order is None else apply(values.permute_p, stack[-1], dims=order)


@functools.lru_cache(maxsize=1024)
def _plan(
    labels: tuple[Labels, ...], shapes: tuple[Shape, ...], output: Labels
) -> tuple[list[tuple[Shape, Shape]], list[tuple[int, int, dict[str, Any]]], Shape | None]:
    """Return each operand's sum and new shape, the products, and the last permutation, if any."""
    given = [dict(zip(*pair, strict=True)) for pair in zip(labels, shapes, strict=True)]
    grown = {label: size for each in given for label, size in each.items() if size != 1}
    held = [
        [label for label, size in each.items() if size == grown.get(label, 1)] for each in given
    ]
    uses = [*output, *itertools.chain(*held)]
    terms = [tuple(label for label in each if uses.count(label) > 1) for each in held]
    trims = [
        (
            tuple(d for d, (label, n) in enumerate(each.items()) if n != 1 and label not in term),
            tuple(each[label] for label in term),
        )
        for each, term in zip(given, terms, strict=True)
    ]
    steps: list[tuple[int, int, dict[str, Any]]] = []
    waiting = set(range(len(terms)))

    def emit(tree: Tree) -> int:
        if isinstance(tree, int):
            return tree
        left, right = emit(tree[0]), emit(tree[1])
        waiting.difference_update((left, right))
        kept = (*output, *itertools.chain(*(terms[i] for i in sorted(waiting))))
        if not waiting and _pair(terms[right], terms[left], kept)[1] == output:
            is_ordered = _pair(terms[left], terms[right], kept)[1] == output
            left, right = (left, right) if is_ordered else (right, left)
        static, result = _pair(terms[left], terms[right], kept)
        steps.append((left, right, static))
        terms.append(result)
        waiting.add(len(terms) - 1)
        return len(terms) - 1

    result = terms[emit(_cheapest_tree(terms[:], grown, output))]
    return trims, steps, None if result == output else tuple(map(result.index, output))


def _pair(left: Labels, right: Labels, kept: Labels) -> tuple[dict[str, Any], Labels]:
    """Return the static arguments of one product, and the labels of its result."""
    common = [label for label in left if label in right]
    batch = sorted((label for label in common if label in kept), key=kept.index)
    summed = [label for label in common if label not in kept]
    static = {
        name: (tuple(map(left.index, chosen)), tuple(map(right.index, chosen)))
        for name, chosen in (("summed", summed), ("batch", batch))
    }
    return static, (*batch, *(label for label in (*left, *right) if label not in common))


def _cheapest_tree(terms: Sequence[Labels], sizes: dict[Hashable, int], output: Labels) -> Tree:
    """Choose the order of the products that takes the fewest multiplications."""
    everything = frozenset(range(len(terms)))
    if len(terms) == 2:
        return (0, 1)

    def volume(labels: Iterable[Hashable]) -> int:
        known = (sizes.get(label, 1) for label in labels)
        return math.prod(n if isinstance(n, int) else 128 for n in known)  # a guess, if symbolic

    @functools.cache
    def open_labels(group: frozenset[int]) -> frozenset[Hashable]:
        outside = set(output).union(*(terms[i] for i in everything - group))
        return frozenset(label for i in group for label in terms[i] if label in outside)

    def cost(first: frozenset[int], second: frozenset[int]) -> int:
        return volume(open_labels(first) | open_labels(second))

    @functools.cache
    def best(group: frozenset[int]) -> tuple[int, Tree]:
        head, *rest = sorted(group)
        options = []
        for count in reversed(range(len(rest))):  # ties go left to right
            for companions in itertools.combinations(rest, count):
                first = frozenset((head, *companions))
                (spent, left), (more, right) = best(first), best(group - first)
                options.append((spent + more + cost(first, group - first), (left, right)))
        return min(options, key=lambda option: option[0]) if options else (0, head)

    if len(terms) <= _EXHAUSTIVE:
        return best(everything)[1]
    trees: dict[frozenset[int], Tree] = {frozenset([i]): i for i in range(len(terms))}
    while len(trees) > 1:
        first, second = min(
            itertools.combinations(trees, 2),
            key=lambda pair: (open_labels(pair[0]).isdisjoint(open_labels(pair[1])), cost(*pair)),
        )
        trees[first | second] = (trees.pop(first), trees.pop(second))
    return trees[everything]
