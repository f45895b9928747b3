"""Einstein summation."""

from __future__ import annotations

import functools
import string
from collections.abc import Hashable, Sequence
from typing import Any

from jtransforms.base import dtypes
from jtransforms.base.types import Shape
from jtransforms.dispatch.apply import result_type
from jtransforms.dispatch.operator import operator
from jtransforms.ops.basics.conversion import converted
from jtransforms.ops.products.labelled import Labels, contract
from jtransforms.ops.products.matrices import check_dtypes
from jtransforms.tensors.convert import to_tensor
from jtransforms.tensors.tensor import Tensor

_LETTERS = string.ascii_uppercase + string.ascii_lowercase


def _from_sublists(args: Sequence[Any]) -> tuple[str, Sequence[Any]]:
    def spelled(sublist: Sequence[Any]) -> str:
        if any(n is not ... and n not in range(len(_LETTERS)) for n in sublist):
            raise ValueError(f"einsum: subscripts must be in the range [0, 52), got {sublist}")
        return "".join("..." if n is ... else _LETTERS[n] for n in sublist)

    equation = ",".join(map(spelled, args[1::2]))
    if len(args) % 2:
        return f"{equation}->{spelled(args[-1])}", args[:-1:2]
    return equation, args[::2]


def _split(term: str, equation: str) -> tuple[str, bool, str]:
    """Return the letters before an ellipsis, whether there is one, and the letters after it."""
    before, ellipsis, after = term.partition("...")
    if any(letter not in _LETTERS for letter in before + after):
        raise RuntimeError(
            f"einsum: invalid subscripts '{term}' in '{equation}': use the letters a-z and A-Z, and "
            "at most one ellipsis"
        )
    return before, bool(ellipsis), after


@functools.lru_cache(maxsize=1024)
def parse(equation: str, shapes: tuple[Shape, ...]) -> tuple[tuple[Labels, ...], Labels]:
    """Return the labels of each operand, repeats included, and of the result.

    The dimensions under an ellipsis are labelled by their negative position in it.
    """
    inputs, arrow, result = equation.replace(" ", "").partition("->")
    terms = inputs.split(",")
    if len(terms) != len(shapes):
        raise RuntimeError(
            f"einsum: '{equation}' names {len(terms)} operands, but {len(shapes)} were provided"
        )
    labels: list[Labels] = []
    sizes: dict[Hashable, int] = {}
    widest = 0
    for term, shape in zip(terms, shapes, strict=True):
        before, has_ellipsis, after = _split(term, equation)
        spare = len(shape) - len(before + after)
        if spare < 0 or (spare and not has_ellipsis):
            raise RuntimeError(
                f"einsum: the subscripts '{term}' in '{equation}' do not match the number of "
                f"dimensions of an operand of shape {shape}"
            )
        widest = max(widest, spare)
        labels.append((*before, *range(-spare, 0), *after))
        own: dict[Hashable, int] = {}
        for label, size in zip(labels[-1], shape, strict=True):
            is_square = own.setdefault(label, size) == size
            if not is_square or (size != 1 and sizes.setdefault(label, size) != size):
                where = f"subscript {label}" if isinstance(label, str) else "the ellipsis"
                raise RuntimeError(
                    f"einsum: the sizes for {where} in '{equation}' do not "
                    f"{'broadcast' if is_square else 'match'}; the shapes are {list(shapes)}"
                )
    if not arrow:
        result = "..." + "".join(letter for letter in _LETTERS if inputs.count(letter) == 1)
    before, has_ellipsis, after = _split(result, equation)
    for letter in before + after:
        if letter not in inputs or result.count(letter) > 1:
            raise RuntimeError(
                f"einsum: output subscript {letter} in '{equation}' must appear in an input, and "
                "only once in the output"
            )
    return tuple(labels), (*before, *range(-widest if has_ellipsis else 0, 0), *after)


def _without_repeats(tensor: Tensor, labels: Labels) -> tuple[Tensor, Labels]:
    """Take the diagonal of dimensions that share a label."""
    for second, label in enumerate(labels):
        if (first := labels.index(label)) != second:
            rest = (*labels[:first], *labels[first + 1 : second], *labels[second + 1 :], label)
            return _without_repeats(tensor.diagonal(0, first, second), rest)
    return tensor, labels


@operator(name="einsum", method=False)
def _einsum(equation: str, *operands: Tensor) -> Tensor:
    """Sum products of the operands' elements as an equation in Einstein's notation says."""
    given, output = parse(equation, tuple(operand._layout.shape for operand in operands))
    tensors, labels = zip(*map(_without_repeats, operands, given), strict=True)
    if len(tensors) == 1:
        summed = [dim for dim, label in enumerate(labels[0]) if label not in output]
        kept = [label for label in labels[0] if label in output]
        total: Tensor = tensors[0].sum(summed) if summed else tensors[0]
        return total.permute([kept.index(label) for label in output])
    # As in PyTorch, only a true matrix product insists on one dtype.
    long = [x for t, ls in zip(tensors, labels, strict=True) for x in _long_labels(t, ls)]
    factors = [
        tensor
        for tensor, own in zip(tensors, labels, strict=True)
        if any(label not in output and long.count(label) > 1 for label in own)
    ]
    if factors:
        check_dtypes("einsum", *factors)
    dtype = result_type(*tensors)
    has_plain_sum = any(label not in output and long.count(label) == 1 for label in long)
    if has_plain_sum and dtype.category < dtypes.FLOATING:
        dtype = dtypes.int64  # as `sum` does
    return contract([converted(tensor, dtype) for tensor in tensors], labels, output)


def _long_labels(tensor: Tensor, labels: Labels) -> list[Hashable]:
    return [label for label, size in zip(labels, tensor._layout.shape, strict=True) if size != 1]


def einsum(*args: Any) -> Tensor:
    """Sum products of the operands' elements as an equation in Einstein's notation says.

    Call it as `einsum("ij,jk->ik", a, b)`, with the operands in a list, or with sublists:
    `einsum(a, [0, 1], b, [1, 2], [0, 2])`. Three or more operands are multiplied in the order that
    takes the fewest operations. With one operand and no sum, the result is a view.
    """
    if len(args) < 2:
        raise ValueError("einsum: give an equation and its operands, or operands and sublists")
    equation, operands = (args[0], args[1:]) if isinstance(args[0], str) else _from_sublists(args)
    if len(operands) == 1 and isinstance(operands[0], (list, tuple)):
        operands = operands[0]
    return _einsum(equation, *map(to_tensor, operands))
