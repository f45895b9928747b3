"""Batch rules for convolution. A shared operand is never copied.

If both operands are batched, the batch becomes one more leading dimension of models. If one is,
the batch joins the dimension that this operand has in common with the result alone.
"""

from __future__ import annotations

from typing import Any

from jtransforms.core import values
from jtransforms.core.batching import Pair
from jtransforms.core.primitive import Primitive
from jtransforms.ops.spatial.convolution_kernels import convolve_p, to_input_p, to_weight_p

from .helpers import batch_rule, batch_size, bdim_to_front

#: A dimension, counted from the first after the models, and whether it spans all the groups.
Place = tuple[int, bool]

_EXAMPLES, _CHANNELS = (0, False), (1, True)
_WEIGHT_ROWS, _WEIGHT_COLUMNS = (0, True), (1, False)


def _rule(op: Primitive, *routes: tuple[Place, Place]) -> None:
    """Register a rule, given for each operand the place of its batch in it and in the result."""

    @batch_rule(op)
    def rule(*pairs: Pair, **static: Any) -> Pair:
        if all(pair.bdim is not None for pair in pairs):
            return Pair(op(*map(bdim_to_front, pairs), **static), 0)
        side = 0 if pairs[0].bdim is not None else 1
        size, shape = batch_size(*pairs), pairs[side].shape
        models = len(shape) - len(static["window"]) - 2
        (source, is_split), (target, stays_split) = routes[side]

        # Within each group, the batch is the outer factor.
        dim, groups = models + source, static["groups"] if is_split else 1
        inner = shape[dim] // groups
        value = bdim_to_front(pairs[side])
        if groups > 1:
            value = values.reshape(value, (size, *shape[:dim], groups, inner, *shape[dim + 1 :]))
        value = values.movedim(value, 0, dim + (groups > 1))
        operands = [pair.value for pair in pairs]
        operands[side] = values.reshape(value, (*shape[:dim], size * shape[dim], *shape[dim + 1 :]))
        result = op(*operands, **static)

        dim, groups = models + target, static["groups"] if stays_split else 1
        before, after = result.shape[:dim], result.shape[dim + 1 :]
        if groups > 1:
            result = values.reshape(result, (*before, groups, size, inner, *after))
            result = values.movedim(result, dim + 1, dim)
        return Pair(values.reshape(result, (*before, size, groups * inner, *after)), dim)


_rule(convolve_p, (_EXAMPLES, _EXAMPLES), (_WEIGHT_ROWS, _CHANNELS))
_rule(to_input_p, (_EXAMPLES, _EXAMPLES), (_WEIGHT_COLUMNS, _CHANNELS))
_rule(to_weight_p, (_CHANNELS, _WEIGHT_COLUMNS), (_CHANNELS, _WEIGHT_ROWS))
