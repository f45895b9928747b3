"""Moves data between the places that masks select, without knowing how many there are."""

from __future__ import annotations

from jtransforms.base import dtypes
from jtransforms.core import checks, values
from jtransforms.dispatch.apply import apply
from jtransforms.dispatch.operator import Operand
from jtransforms.ops.indexing.addressing import reshaped, slices_of
from jtransforms.ops.indexing.kernels import match_p, rank_p, take_p
from jtransforms.ops.pointwise.choosing import where_p
from jtransforms.tensors import access
from jtransforms.tensors.tensor import Tensor, wrap


def choose(mask: Tensor, selected: Tensor, other: Operand) -> Tensor:
    """Return `where(mask, selected, other)` in the dtype of `selected`."""
    return where_p.on(mask, selected, other, dtype=selected.dtype)


def count_set(mask: Tensor) -> Tensor:
    """Return how many elements of a mask are true."""
    ones = values.cast(access.read(mask), dtypes.int64)
    return wrap(values.sum_p(ones, dims=tuple(range(mask.ndim))))


def lined_up(mask: Tensor, dim: int, rank: int) -> Tensor:
    """Shape a vector to broadcast along one dimension of a tensor of the given rank."""
    return reshaped(mask, (mask._layout.numel, *[1] * (rank - dim - 1)))


def spread(name: str, source: Tensor, dim: int, mask: Tensor) -> Tensor:
    """Move the entries of a dimension, in order, to the places that a vector `mask` selects."""
    size = source._layout.shape[dim]
    message = (
        f"{name}: a value with {size} entries does not fit the {{}} that are selected. That number "
        "depends on the data: assign a value that broadcasts, or use jt.where."
    )
    checks.check(access.read(count_set(mask)), lambda count: count != size, RuntimeError, message)
    return apply(take_p, source, apply(rank_p, mask), at=slices_of(dim))


def realigned(name: str, source: Tensor, dim: int, old: Tensor, new: Tensor) -> Tensor:
    """Move the entries that the vector `old` selects to the places that `new` selects."""
    message = (
        f"{name}: the two masks select different numbers of entries (they differ by {{}}). Those "
        "numbers depend on the data: use one mask for both, or jt.where."
    )
    surplus = access.read(count_set(old) - count_set(new))
    checks.check(surplus, lambda difference: difference != 0, RuntimeError, message)
    return apply(take_p, source, apply(match_p, old, new), at=slices_of(dim))
