"""`Rows`: which rows of a jagged tensor's buffer belong to which component.

All other rows are padding. Two rules keep them out of every result. They may hold anything, NaN
included, so whatever mixes rows masks them first. And no derivative may reach them, so whatever
reads a tracked buffer stops the one that comes back.
"""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import Any

import numpy as np

from jtransforms.base import dtypes
from jtransforms.base.types import Value
from jtransforms.core import history
from jtransforms.core.primitive import is_concrete
from jtransforms.dispatch.apply import apply, copied
from jtransforms.dispatch.operator import Operand
from jtransforms.nested import tables
from jtransforms.nested.kernels import put_rows_p, repeat_rows_p, take_rows_p
from jtransforms.nested.tables import Table, derive
from jtransforms.ops.indexing.masking import choose, lined_up
from jtransforms.tensors import access
from jtransforms.tensors.layout import preserved_strides
from jtransforms.tensors.tensor import Tensor, wrap

#: As the index of a row, it reads zeros and drops a write.
NOWHERE = 2**31 - 1


def capacity_for(count: int) -> int:
    """Round a number of rows up: to a power of two until 256, and then by less than a fifth."""
    if count <= 256:
        return max(32, 1 << (count - 1).bit_length())
    step = math.floor(4 * math.log2(count)) - 1
    while (capacity := math.ceil(2 ** (step / 4) / 8) * 8) < count:
        step += 1
    return capacity


def may_be_tracked(tensor: Tensor | None) -> bool:
    """Return whether a derivative may be taken of a dense tensor."""
    if tensor is None or tensor.dtype.category < dtypes.FLOATING:
        return False
    value = access.contents(access.locate(tensor))
    return tensor._gate is not None or history.may_be_tracked(value)


def take_rows(tensor: Tensor, index: Value) -> Tensor:
    """Gather along the first dimension. See `NOWHERE`."""
    return apply(take_rows_p, tensor, index)


def repeat_rows(tensor: Tensor, owners: Value) -> Tensor:
    """Give each row the entry of its component. Padding gets zeros."""
    return apply(repeat_rows_p, tensor, owners)


def put_rows(target: Tensor, rows: Tensor, index: Value) -> None:
    """Write along the first dimension. See `NOWHERE`."""
    target.copy_(apply(put_rows_p, target, rows, index))


def running_total(xp: Any, lengths: Any) -> Any:
    """Return the offsets of components that follow each other from 0."""
    return xp.concatenate([xp.zeros(1, lengths.dtype), xp.cumsum(lengths)])


def _with_last(xp: Any, vector: Any, last: int) -> Any:
    return xp.concatenate([vector, xp.full(1, last, vector.dtype)])


def _starts(xp: Any, offsets: Any) -> Any:
    return offsets[:-1]


def _lengths(xp: Any, offsets: Any) -> Any:
    return offsets[1:] - offsets[:-1]


def _owners(xp: Any, starts: Any, lengths: Any, capacity: int) -> Any:
    rows = xp.arange(capacity)
    latest = xp.searchsorted(starts, rows, side="right") - 1
    ends = _with_last(xp, starts + lengths, 0)
    return xp.where(rows < ends[latest], latest, starts.shape[0])


def _is_owned(xp: Any, owners: Any, count: int) -> Any:
    return owners < count


def _sources(xp: Any, owners: Any, starts: Any, other_starts: Any) -> Any:
    shifts = _with_last(xp, other_starts - starts, 0)
    return xp.where(owners < starts.shape[0], xp.arange(owners.shape[0]) + shifts[owners], NOWHERE)


def _positions(xp: Any, owners: Any, starts: Any) -> Any:
    return _sources(xp, owners, starts, xp.zeros_like(starts))


def _first_owned(xp: Any, valid: Any) -> Any:
    return xp.min(xp.where(valid, xp.arange(valid.shape[0]), NOWHERE), keepdims=True)


def _packed_window(xp: Any, offsets: Any) -> Any:
    return xp.stack([offsets[0], offsets[-1]])


def _differ(xp: Any, first: Any, second: Any) -> Any:
    return first != second


class Rows:
    """The places of the components in a buffer of `capacity` rows. Never changed once made.

    Args:
        offsets: Where each component starts, in order, and where the last one may end.
        lengths: `None` if each component reaches to the next offset.
        window: The first row that `values()` shows and the one after the last, or `None` for all.
        capacity: How many rows the buffer has.
        packed: Whether the components are known to follow each other from row 0.
    """

    __slots__ = ("_derived", "capacity", "lengths", "offsets", "packed", "window")

    def __init__(
        self, offsets: Value, lengths: Value, window: Value, capacity: int, packed: bool
    ) -> None:
        self.offsets, self.lengths, self.window = offsets, lengths, window
        self.capacity, self.packed = capacity, packed
        self._derived: dict[str, Value] = {}

    @classmethod
    def of_lengths(cls, lengths: Value, bound: int | None = None) -> Rows:
        """Return packed rows. `bound` is their capacity if the lengths are traced."""
        if is_concrete(lengths):
            bound = capacity_for(int(np.asarray(lengths).sum()))
        assert bound is not None
        offsets = derive(running_total, lengths)
        return cls(offsets, None, derive(_packed_window, offsets), bound, True)

    @property
    def count(self) -> int:
        """The number of components."""
        return int(self.offsets.shape[0]) - 1

    @property
    def tables(self) -> tuple[Value, Value, Value]:
        """All the run-time data."""
        return self.offsets, self.lengths, self.window

    @property
    def is_concrete(self) -> bool:
        """Whether no table is traced or batched."""
        return all(map(is_concrete, self.tables))

    def _kept(self, name: str, compute: Callable[[], Value]) -> Value:
        """Cache a table, unless it belongs to a trace that these rows may outlive."""
        table = self._derived.get(name)
        if table is None and is_concrete(table := compute()):
            self._derived[name] = table
        return table

    def starts(self) -> Value:
        """Return each component's first row."""
        return self._kept("starts", lambda: derive(_starts, self.offsets))

    def sizes(self) -> Value:
        """Return each component's number of rows."""
        if self.lengths is not None:
            return self.lengths
        return self._kept("sizes", lambda: derive(_lengths, self.offsets))

    def owners(self) -> Value:
        """Return each row's component, or `count` for padding."""
        sizes = (self.capacity,)
        return self._kept(
            "owners", lambda: derive(_owners, self.starts(), self.sizes(), sizes=sizes)
        )

    def valid(self) -> Value:
        """Return whether each row belongs to a component."""
        return self._kept("valid", lambda: derive(_is_owned, self.owners(), sizes=(self.count,)))

    def positions(self) -> Value:
        """Return each row's position in its component, or `NOWHERE`."""
        return derive(_positions, self.owners(), self.starts())

    def sources(self, starts: Value) -> Value:
        """Return where each row lies in a buffer whose components begin at `starts`."""
        return derive(_sources, self.owners(), self.starts(), starts)

    def host_sizes(self, action: str) -> Table:
        """Return `sizes` as a NumPy array. `jit` is then guarded on them."""
        return tables.contents(action, self.sizes())

    def is_same(self, other: Rows) -> bool:
        """Return whether both are certain to give each row the same owner."""
        if self.capacity != other.capacity:
            return False
        if self.offsets is other.offsets and self.lengths is other.lengths:
            return True
        return (self.is_concrete and other.is_concrete) and (
            np.array_equal(self.starts(), other.starts())
            and np.array_equal(self.sizes(), other.sizes())
        )

    def check_sizes(self, name: str, other: Rows) -> None:
        """Raise, now or when the program runs, unless both have the same lengths."""
        if self.count != other.count:
            raise RuntimeError(
                f"{name}: the nested tensors have {self.count} and {other.count} components"
            )
        if self.offsets is not other.offsets or self.lengths is not other.lengths:
            message = (
                f"{name}: the nested tensors differ in the length of component {{}}. Give them "
                "equal lengths, or pad both with to_padded_tensor."
            )
            sizes = self.sizes(), other.sizes()
            tables.check_components(_differ, *sizes, error=RuntimeError, message=message)

    def masked(self, buffer: Tensor, filler: Operand = 0, axis: int = 0) -> Tensor:
        """Return a copy of a buffer, whose rows run along `axis`, with `filler` as its padding."""
        keep = lined_up(wrap(self.valid()), axis, buffer.ndim)
        result = choose(keep, buffer, filler)
        if result.shape != buffer.shape:
            return result
        strides = preserved_strides(buffer._layout)
        return result if result._layout.strides == strides else copied(result, strides)

    def guarded(self, buffer: Tensor, axis: int = 0) -> Tensor:
        """Return a buffer's values, such that no derivative passes through its padding."""
        return self.masked(buffer, buffer.detach(), axis) if may_be_tracked(buffer) else buffer

    def harmless(self, buffer: Tensor, axis: int = 0) -> Tensor:
        """Return a buffer with a real row as its padding, which is in every operator's domain."""
        if not self.capacity:
            return buffer
        first = derive(_first_owned, self.valid())
        row = take_rows(buffer.detach().movedim(axis, 0), first).movedim(0, axis)
        return self.masked(buffer, row, axis)
