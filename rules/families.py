"""Batch rules that fit whole families of primitives. Each call registers the rule."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from types import MethodType
from typing import Any, TypeAlias

from jtransforms.base.types import Value
from jtransforms.core.batching import Pair, batched_at
from jtransforms.core.primitive import Primitive, as_tuple

from .helpers import (
    align_pointwise,
    batch_size,
    bdim_to_front,
    check_example,
    ensure_bdim,
    logical_rank,
    reshape_dim_into,
    reshape_dim_outof,
    skip_bdim,
)

#: `rule(op, pairs, static)`
Rule: TypeAlias = Callable[[Any, Sequence[Pair], dict[str, Any]], Any]


def _register(
    ops: Sequence[Any], rule: Rule, *, is_inherited: bool = True, checks: bool = False
) -> None:
    """Give a rule to primitives, or to all the primitives of some classes.

    With `checks`, a call that would fail for one example fails for the batch too.
    """

    def batch_rule(op: Primitive, *pairs: Pair, **static: Any) -> Any:
        if checks:
            check_example(op, pairs, static)
        return rule(op, pairs, static)

    for op in ops:
        op.batch_rule = batch_rule if isinstance(op, type) else MethodType(batch_rule, op)
        op.family = staticmethod(rule) if is_inherited else None


def _is_array(pair: Pair) -> bool:
    return hasattr(pair.value, "shape")


def _only_first_is_batched(pairs: Sequence[Pair]) -> bool:
    return all(pair.bdim is None for pair in pairs[1:])


def leading_bdims(*ops: Primitive) -> None:
    """For primitives whose first operand alone accepts any leading dimensions."""

    def rule(op: Primitive, pairs: Sequence[Pair], static: dict[str, Any]) -> Any:
        if not _only_first_is_batched(pairs):
            return NotImplemented
        return batched_at(op(*map(bdim_to_front, pairs), **static), 0)

    _register(ops, rule)


def unary(*ops: Primitive) -> None:
    """For primitives that treat each element of their first operand alone. The batch stays put."""

    def rule(op: Primitive, pairs: Sequence[Pair], static: dict[str, Any]) -> Any:
        if not _only_first_is_batched(pairs):
            return NotImplemented
        return batched_at(op(*(pair.value for pair in pairs), **static), pairs[0].bdim)

    _register(ops, rule)


def pointwise(*ops: Primitive | type[Primitive]) -> None:
    """For primitives that broadcast all their operands. Batched ones are padded to a common rank."""

    def rule(op: Primitive, pairs: Sequence[Pair], static: dict[str, Any]) -> Any:
        aligned, bdim = align_pointwise(*pairs)
        return batched_at(op(*aligned, **static), bdim)

    _register(ops, rule)


def variadic_bdims(*ops: Primitive) -> None:
    """For primitives that accept any leading dimensions, the same on all their array operands."""

    def rule(op: Primitive, pairs: Sequence[Pair], static: dict[str, Any]) -> Any:
        size = batch_size(*pairs)
        fronted = [ensure_bdim(pair, size) if _is_array(pair) else pair.value for pair in pairs]
        return batched_at(op(*fronted, **static), 0)

    _register(ops, rule, checks=True)


def along_dims(*ops: Primitive) -> None:
    """For primitives that act along a static, non-negative `dim` or `dims`: reductions, scans, sorts.

    All array operands must have one rank.
    """

    def rule(op: Primitive, pairs: Sequence[Pair], static: dict[str, Any]) -> Any:
        size = batch_size(*pairs)
        shifted = dict(static)
        if "dim" in static:
            shifted["dim"] = static["dim"] + 1
        else:
            shifted["dims"] = tuple(dim + 1 for dim in static["dims"])
        fronted = [ensure_bdim(pair, size) if _is_array(pair) else pair.value for pair in pairs]
        return batched_at(op(*fronted, **shifted), 0)

    _register(ops, rule)


def axiswise(*ops: Primitive | type[Primitive]) -> None:
    """For primitives that act along `dims` of one array, and drop them unless `keepdim` is set."""

    def rule(op: Primitive, pairs: Sequence[Pair], static: dict[str, Any]) -> Any:
        x, dims = pairs[0], static["dims"]
        assert x.bdim is not None
        dropped = 0 if static.get("keepdim", True) else sum(dim < x.bdim for dim in dims)
        result = op(*(pair.value for pair in pairs), **static | {"dims": skip_bdim(x, dims)})
        return batched_at(result, x.bdim - dropped)

    _register(ops, rule)


def _merged_call(op: Primitive, pairs: Sequence[Pair], static: dict[str, Any], merged: int) -> Any:
    """Fold the batch into dimension 0 of the first `merged` operands, and out of every result."""
    check_example(op, pairs, static)
    size = batch_size(*pairs)
    operands: list[Value] = [
        reshape_dim_into(0, 0, ensure_bdim(pair, size))
        if index < merged and _is_array(pair)
        else pair.value
        for index, pair in enumerate(pairs)
    ]
    result = op(*operands, **static)
    split = tuple(reshape_dim_outof(0, size, out, pairs[0].shape[0]) for out in as_tuple(result))
    return batched_at(split if type(result) is tuple else split[0], 0)


def existing_bdim(*ops: Primitive) -> None:
    """For primitives whose first operand has a batch dimension of its own, at 0."""

    def rule(op: Primitive, pairs: Sequence[Pair], static: dict[str, Any]) -> Any:
        return (
            _merged_call(op, pairs, static, 1) if _only_first_is_batched(pairs) else NotImplemented
        )

    _register(ops, rule, is_inherited=False)


def existing_bdim_all(*ops: Primitive) -> None:
    """For primitives whose array operands all have a batch dimension at 0. It copies shared ones."""
    _register(
        ops,
        lambda op, pairs, static: _merged_call(op, pairs, static, len(pairs)),
        is_inherited=False,
    )


def optional_bdim(*ops: Primitive, feature_rank: int) -> None:
    """For primitives whose array operands all have rank `feature_rank`, or all one more."""

    def rule(op: Primitive, pairs: Sequence[Pair], static: dict[str, Any]) -> Any:
        ranks = {logical_rank(pair) for pair in pairs if _is_array(pair)}
        if ranks == {feature_rank + 1}:
            return _merged_call(op, pairs, static, len(pairs))
        check_example(op, pairs, static)
        if ranks != {feature_rank}:
            raise RuntimeError(
                f"{op.name}: expected every operand to have {feature_rank} dimensions, or every one "
                f"{feature_rank + 1}; got shapes {[pair.shape for pair in pairs]}"
            )
        size = batch_size(*pairs)
        fronted = [ensure_bdim(p, size) if _is_array(p) else bdim_to_front(p) for p in pairs]
        return batched_at(op(*fronted, **static), 0)

    _register(ops, rule, is_inherited=False)
