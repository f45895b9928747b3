"""Turns a dimension into a `vmap` level's batch dimension, and back."""

from __future__ import annotations

from typing import Any

from jtransforms.base.types import Value
from jtransforms.core import values
from jtransforms.core.batching import BatchedTensor, Pair, VmapLevel, raise_escaped, with_bdim_at
from jtransforms.core.primitive import Primitive, Wrapper, shed
from jtransforms.core.state import state


class _LevelOp(Primitive):
    """Acts on the wrapper of the level at `depth`, after passing through any higher levels.

    Its kernel takes values. The level is named by depth so that a cached tape stays valid.
    """

    def __call__(self, *operands: Value, **static: Any) -> Value:
        value, depth = shed(operands[0]), static["depth"]
        if depth >= len(state.levels):
            raise_escaped()
        level = state.levels[depth]
        if isinstance(value, Wrapper) and value.level.serial > level.serial:
            return value.level.process(self, (value,), static)
        return self.kernel(value, level, static["dim"])


def _remove(value: Value, level: VmapLevel, dim: int) -> Value:
    return with_bdim_at(level.unwrap(value), dim, level.size)


add_batch_p = values.tangent_follows(_LevelOp("add_batch", BatchedTensor, linear=True))
remove_batch_p = values.tangent_follows(_LevelOp("remove_batch", _remove, linear=True))
add_batch_p.vjp = lambda xs, gs, wanted, **static: (remove_batch_p(gs[0], **static),)
remove_batch_p.vjp = lambda xs, gs, wanted, **static: (add_batch_p(gs[0], **static),)


def _through_inner_vmap(op: Primitive) -> None:
    def rule(x: Pair, *, depth: int, dim: int) -> Pair:
        assert x.bdim is not None
        return Pair(op(values.movedim(x.value, x.bdim, 0), depth=depth, dim=dim + 1), 0)

    op.batch_rule = rule


_through_inner_vmap(add_batch_p)
_through_inner_vmap(remove_batch_p)


def add_batch(value: Value, level: VmapLevel, dim: int) -> Value:
    """Hide dimension `dim` as the batch of a live level."""
    return add_batch_p(value, depth=level.depth, dim=dim)


def remove_batch(value: Value, level: VmapLevel, dim: int) -> Value:
    """Show a live level's batch as dimension `dim`, repeating a value that has none."""
    return remove_batch_p(value, depth=level.depth, dim=dim)
