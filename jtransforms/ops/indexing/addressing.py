"""What the indexing operators share: checks on indices, and writes that cost their own size."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from jtransforms.base import dtypes, shapes
from jtransforms.base.types import Number, Shape
from jtransforms.core import checks, values
from jtransforms.core.state import state
from jtransforms.dispatch.apply import Update, apply_many
from jtransforms.ops.indexing.kernels import Address, locate_p, put_p, reduce_p
from jtransforms.tensors import access, writing
from jtransforms.tensors.convert import from_host
from jtransforms.tensors.layout import overlaps_itself
from jtransforms.tensors.tensor import Tensor, handle, wrap
from jtransforms.tensors.views import kinds as views


def reshaped(tensor: Tensor, shape: Sequence[int]) -> Tensor:
    """Return a tensor's values under another shape, for reading only."""
    if tuple(shape) == tensor._layout.shape:
        return tensor
    return wrap(values.reshape(access.read(tensor), shape))


def without_leading_ones(shape: Shape, rank: int) -> Shape:
    """Drop leading sizes of 1 down to the given rank, as an assignment does with its value."""
    while len(shape) > rank and shape[0] == 1:
        shape = shape[1:]
    return shape


def along(dim: int, rank: int) -> Address:
    """Address as `gather` does: an index of the array's rank replaces one coordinate."""
    return Address((dim,), tuple(range(rank)), tuple((d, d) for d in range(rank) if d != dim))


def slices_of(dim: int, rank: int = 1) -> Address:
    """Address as `index_select` does: an index of the given rank takes one dimension's place."""
    return Address((dim,), tuple(range(dim, dim + rank)))


def check_integers(name: str, index: Tensor, error: type[Exception] = RuntimeError) -> None:
    """Refuse an index that is not of int32 or int64."""
    if index.dtype not in (dtypes.int64, dtypes.int32) and index._layout.numel:
        raise error(
            f"{name}: expected an index of dtype int64 or int32, got {index.dtype}. Use .long()."
        )


def check_range(name: str, index: Tensor, size: int, dim: int, *, negative: bool = False) -> None:
    """Raise `IndexError`, now or when the compiled program runs, for an index out of range."""
    checks.check_index(access.read(index), size, dim, name, negative=negative)


def check_vector(name: str, index: Tensor) -> None:
    """Refuse an index of more than one dimension, or one that is not of integers."""
    if index.ndim > 1:
        raise IndexError(f"{name}: the index must be a vector, got shape {tuple(index.shape)}")
    check_integers(name, index)


def check_same_dtype(name: str, target: Tensor, source: Tensor) -> None:
    """Refuse a source whose dtype is not the target's."""
    if source.dtype != target.dtype:
        raise RuntimeError(
            f"{name}: the source and destination dtypes must match, got {source.dtype} for the "
            f"source and {target.dtype} for the destination. Convert the source with .to()."
        )


def set_places(tensor: Tensor) -> np.ndarray[Any, Any]:
    """Return the indices of a known tensor's non-zero elements, one row a dimension."""
    return np.argwhere(checks.to_host(access.read(tensor), "", "")).T


def index_tensor(index: np.ndarray[Any, Any]) -> Tensor:
    """Return indices that were found on the host."""
    return wrap(from_host(index, dtypes.int64))


def _is_pinned(tensor: Tensor) -> bool:
    """Return whether a transform forbids writes to some of the tensor's storage."""
    return any(access.locate(tensor) in level.pinned for level in state.levels)


class Scatter(Update):
    """An `Update` by `put_p` or `reduce_p`. A small one through a view goes straight to the base."""

    __slots__ = ()

    def commit(self, name: str) -> None:
        """Change the target itself."""
        Update.commit(self._on_base() if self._skips_the_view() else self, name)

    def _part_shape(self) -> Shape:
        index_shape = shapes.broadcast(*(index._layout.shape for index in self.operands[1:]))
        at: Address = self.static["at"]
        return at.part_shape(self.target._layout.shape, index_shape)

    def _skips_the_view(self) -> bool:
        target, layout = self.target, self.target._layout
        if not target._chain or layout.mapped or not layout.strided or layout.conj or layout.neg:
            return False
        base = access.locate(target).layout
        count = math.prod(self._part_shape())
        is_small = count > 0 and writing.scatter_is_cheaper(count, layout)
        is_plain = target._gate is None and layout.dtype is base.dtype and not _is_pinned(target)
        return is_small and is_plain and not overlaps_itself(layout.shape, layout.strides)

    def _on_base(self) -> Update:
        layout, storage = self.target._layout, self.target._storage
        base, (source, *indices) = storage.layout, self.operands
        located = apply_many(
            locate_p,
            views.offset_value(layout),
            *indices,
            at=self.static["at"],
            view=(layout.shape, layout.strides),
            base=(base.shape, base.strides),
        )
        at = Address(tuple(range(len(base.shape))), tuple(range(located[0].ndim)))
        whole = handle(storage, base)
        return Update(self.op, whole, (source, *located), self.static | {"at": at}, self.droppable)


def scattered(
    target: Tensor,
    source: Tensor | Number,
    indices: Sequence[Tensor],
    at: Address,
    how: str = "set",
    include_self: bool = True,
) -> Update:
    """Plan to set the addressed part to `source`, or to combine the two as `reduce_p` does."""
    if not isinstance(source, Tensor):
        source = dtypes.fit_number(source, target.dtype)
    elif source.dtype is not target.dtype:
        source = wrap(values.cast(access.read(source), target.dtype))
    static: dict[str, Any] = {"at": at, "how": how, "include_self": include_self}
    if how in ("set", "sum") and include_self:
        return Scatter(put_p, target, (source, *indices), {"at": at, "add": how == "sum"}, 1)
    return Scatter(reduce_p, target, (source, *indices), static, 1)
