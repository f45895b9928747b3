"""Helpers for batch rules.

A rule takes each operand as a `Pair(value, bdim)` and the static arguments by keyword. It returns
a pair, or a list of pairs. The values may belong to outer transforms, so a rule computes with
primitives and with these helpers, never with `jax.numpy`.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from typing import Any, TypeVar

from jtransforms.base.shapes import wrap_dim
from jtransforms.base.types import Shape, Spec, Value
from jtransforms.core import values
from jtransforms.core.batching import Pair, with_bdim_at
from jtransforms.core.primitive import Primitive, freeze
from jtransforms.dispatch.apply import explain

F = TypeVar("F", bound=Callable[..., Any])


def batch_rule(*ops: Primitive) -> Callable[[F], F]:
    """Register the decorated function as the batch rule of the given primitives.

    A rule may return `NotImplemented` to leave a case to `jax.vmap` of the kernel.
    """

    def register(rule: F) -> F:
        for op in ops:
            op.batch_rule = rule
        return rule

    return register


def batch_size(*pairs: Pair) -> int:
    """Return the size of the batch, from the pairs that have one."""
    sizes: set[int] = {value.shape[bdim] for value, bdim in pairs if bdim is not None}
    if len(sizes) != 1:
        raise ValueError(f"expected batched operands of one batch size, got sizes {sorted(sizes)}")
    return sizes.pop()


def logical_rank(pair: Pair) -> int:
    """Return the rank of one example."""
    return len(pair.shape)


def logical_numel(pair: Pair) -> int:
    """Return the number of elements in one example, also for an empty batch."""
    return math.prod(pair.shape)


def bdim_to_front(pair: Pair) -> Value:
    """Return the value with its batch dimension first. An unbatched one is left alone."""
    return pair.value if pair.bdim is None else values.movedim(pair.value, pair.bdim, 0)


def ensure_bdim(pair: Pair, size: int) -> Value:
    """Return the value with a leading batch dimension, repeating an unbatched one."""
    return with_bdim_at(pair, 0, size)


def if_batched(pair: Pair, bdim: int) -> int | None:
    """Return `bdim` if the pair has a batch dimension, and else `None`."""
    return None if pair.bdim is None else bdim


def physical_dim(pair: Pair, dim: int) -> int:
    """Return where an example's dimension lies once the batch dimension, if any, is in front."""
    return wrap_dim(dim, logical_rank(pair)) + (pair.bdim is not None)


def physical_dims(pair: Pair, dims: Sequence[int]) -> Shape:
    """Apply `physical_dim` to several dimensions."""
    return tuple(physical_dim(pair, dim) for dim in dims)


def skip_bdim(pair: Pair, dims: Sequence[int]) -> Shape:
    """Return where an example's non-negative dimensions lie with the batch dimension left in place."""
    return tuple(dim + (pair.bdim is not None and dim >= pair.bdim) for dim in dims)


def pad_to_rank(pair: Pair, rank: int) -> Value:
    """Put a batch dimension in front, and 1s after it until an example has the given rank."""
    value = bdim_to_front(pair)
    if pair.bdim is None:
        return value
    return values.reshape(value, (value.shape[0], *[1] * (rank - logical_rank(pair)), *pair.shape))


def align_pointwise(*pairs: Pair) -> tuple[list[Value], int]:
    """Return values that broadcast as their examples do, and the batch dimension of the result."""
    rank = max(map(logical_rank, pairs))
    places = {
        (pair.bdim, logical_rank(pair)) for pair in pairs if pair.bdim is not None or pair.shape
    }
    (bdim, _), *others = places
    if not others and bdim is not None:
        return [pair.value for pair in pairs], bdim
    return [pad_to_rank(pair, rank) for pair in pairs], 0


def reshape_dim_into(source: int, destination: int, value: Value) -> Value:
    """Merge dimension `source` into `destination`, counted in the result, as its outer factor."""
    source, destination = wrap_dim(source, value.ndim), wrap_dim(destination, value.ndim - 1)
    moved = values.movedim(value, source, destination)
    shape = list(moved.shape)
    shape[destination : destination + 2] = [shape[destination] * shape[destination + 1]]
    return values.reshape(moved, shape)


def reshape_dim_outof(dim: int, outer: int, value: Value, inner: int | None = None) -> Value:
    """Split a dimension into `outer` and the rest. For an `outer` of 0, `inner` gives the rest."""
    dim = wrap_dim(dim, value.ndim)
    size = value.shape[dim]
    if inner is None:
        inner = size // outer if outer else 0
    if outer * inner != size:
        raise ValueError(f"cannot split a dimension of size {size} into {outer} equal parts")
    return values.reshape(value, (*value.shape[:dim], outer, inner, *value.shape[dim + 1 :]))


def check_example(op: Primitive, pairs: Sequence[Pair], static: dict[str, Any]) -> None:
    """Raise what the kernel raises for one example, so that the batch never stands in for an axis."""
    specs = [Spec(p.shape, p.value.dtype) if hasattr(p.value, "shape") else p.value for p in pairs]
    kinds = tuple(spec if type(spec) is Spec else type(spec) for spec in specs)
    key: Any = ("checked", freeze(static), kinds)
    if key not in op.derived:
        explain(op, specs, static)
        op.derived[key] = True
