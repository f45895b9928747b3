"""Batch rules for joining, repeating and rearranging, and for the factories."""

from __future__ import annotations

from jtransforms.base.types import Shape
from jtransforms.core.batching import Pair
from jtransforms.ops.arranging import diagonals, joining, rearranging
from jtransforms.ops.basics import ranges

from . import families
from .helpers import batch_rule, pad_to_rank

families.along_dims(
    joining.stack_p, rearranging.repeat_each_p, rearranging.flip_p, rearranging.roll_p
)
families.variadic_bdims(joining.block_diag_p, diagonals.triangle_p)
# These take only numbers, so no batch ever reaches them.
families.unary(ranges.arange_p, ranges.eye_p)


@batch_rule(rearranging.tile_p)
def _tile(x: Pair, *, repeats: Shape) -> Pair:
    return Pair(rearranging.tile_p(pad_to_rank(x, len(repeats)), repeats=(1, *repeats)), 0)
