"""The jagged layout: one ragged dimension, whose lengths are run-time data."""

from __future__ import annotations

from collections.abc import Callable, Hashable, Sequence
from typing import Any, NoReturn

import numpy as np

from jtransforms.base import shapes
from jtransforms.base.types import Shape, Size, Value
from jtransforms.core import checks
from jtransforms.core.primitive import is_concrete
from jtransforms.core.state import state
from jtransforms.nested import tables
from jtransforms.nested.base import NestedTensor
from jtransforms.nested.buffers import grow
from jtransforms.nested.rows import NOWHERE, Rows, capacity_for, put_rows, take_rows
from jtransforms.nested.tables import Table, derive
from jtransforms.ops.indexing.masking import choose
from jtransforms.ops.spatial.padding import pad
from jtransforms.tensors import access, devices, viewing
from jtransforms.tensors.layout import dense_strides, extent
from jtransforms.tensors.tensor import Tensor, wrap
from jtransforms.xla.tracing import is_tracing


class RaggedSize:
    """Stands for the ragged dimension in a jagged tensor's shape. `view` and `reshape` take it."""

    __slots__ = ("rows",)

    def __init__(self, rows: Rows) -> None:
        self.rows = rows

    def __repr__(self) -> str:
        return "*"

    def __hash__(self) -> int:
        return self.rows.count

    def __eq__(self, other: object) -> bool:
        if not isinstance(other, RaggedSize) or self.rows.count != other.rows.count:
            return False
        mine, theirs = self.rows, other.rows
        if mine.offsets is theirs.offsets and mine.lengths is theirs.lengths:
            return True
        return bool(tables.fact("Comparing shapes", np.array_equal, mine.sizes(), theirs.sizes()))

    def __index__(self) -> NoReturn:
        raise TypeError(
            "the size of a ragged dimension is not one number. Use offsets().diff() for the "
            "lengths, or run the code on each component with jt.vmap."
        )


def _relative(xp: Any, offsets: Any, window: Any) -> Any:
    return offsets - window[0]


def grid(xp: Any, starts: Any, lengths: Any, width: int) -> Any:
    """A formula for the rows of some components, each padded with `NOWHERE`."""
    columns = xp.arange(width)
    return xp.where(columns < lengths[:, None], starts[:, None] + columns, NOWHERE)


def _is_somewhere(xp: Any, index: Any) -> Any:
    return index != NOWHERE


class JaggedTensor(NestedTensor):
    """A nested tensor whose components differ in one dimension, and are joined along it."""

    __slots__ = ("_dim", "_rows")

    _kind = devices.layout.jagged

    def __init__(self, buffer: Tensor, rows: Rows, dim: int = 1) -> None:
        self._buffer, self._rows = buffer, rows
        #: The ragged dimension. The buffer lacks the batch dimension, so its rows lie at one less.
        self._dim = dim

    @classmethod
    def _from_rows_first(cls, buffer: Tensor, rows: Rows, dim: int) -> JaggedTensor:
        return cls(buffer if dim == 1 else buffer.movedim(0, dim - 1), rows, dim)

    def _rows_first(self) -> Tensor:
        """Return a view of the buffer with the rows as its first dimension."""
        return self._buffer if self._dim == 1 else self._buffer.movedim(self._dim - 1, 0)

    def _with(self, buffer: Tensor) -> JaggedTensor:
        return JaggedTensor(buffer, self._rows, self._dim)

    def _parts(self) -> tuple[Any, Hashable]:
        rows = self._rows
        held = tuple([None if table is None else wrap(table) for table in rows.tables])
        return (self._buffer, held), (self._dim, rows.packed)

    @classmethod
    def _from_parts(cls, parts: Any, rest: Any) -> JaggedTensor:
        (buffer, held), (dim, packed) = parts, rest
        offsets, lengths, window = map(access.value_of, held)
        return cls(buffer, Rows(offsets, lengths, window, buffer.size(dim - 1), packed), dim)

    @property
    def ndim(self) -> int:
        """The number of dimensions, the batch included."""
        return self._buffer.ndim + 1

    def __len__(self) -> int:
        return self._rows.count

    def _regular_sizes(self) -> tuple[int | None, ...]:
        sizes = enumerate((len(self), *self._buffer.shape))
        return tuple(None if dim == self._dim else size for dim, size in sizes)

    @property
    def shape(self) -> Size:
        """The size of each dimension, with a placeholder for the ragged one."""
        sizes: Any = (RaggedSize(self._rows) if n is None else n for n in self._regular_sizes())
        return Size(sizes)

    def size(self, dim: Any = None) -> Any:
        """Return the shape, or the size of one dimension."""
        return self.shape if dim is None else self.shape[shapes.wrap_dim(dim, self.ndim)]

    def stride(self, dim: Any = None) -> Any:
        """Return the strides, or that of one dimension. A placeholder stands for one that is ragged."""
        inner = self._buffer.stride()
        strides = [RaggedSize(self._rows) if n > inner[self._dim - 1] else n for n in inner]
        found = RaggedSize(self._rows), *strides
        return found if dim is None else found[shapes.wrap_dim(dim, self.ndim)]

    def _shown(self) -> Tensor:
        """Return what `values()` gives."""
        window = self._rows.window
        if window is None:
            return viewing.view_of(self._buffer)
        first, last = tables.contents("values()", window).tolist()
        return self._buffer.narrow(self._dim - 1, first, last - first)

    def offsets(self) -> Tensor:
        """Return a copy of where each component starts in `values()`, and where the last ends."""
        rows = self._rows
        if rows.window is None or rows.packed:
            return wrap(rows.offsets)
        return wrap(derive(_relative, rows.offsets, rows.window))

    def lengths(self) -> Tensor | None:
        """Return a copy of the lengths if there may be gaps between components, and else `None`."""
        return None if self._rows.lengths is None else wrap(self._rows.lengths)

    def to_padded_tensor(self, padding: float, output_size: Sequence[int] | None = None) -> Tensor:
        """Return a dense copy, with `padding` after the end of each component.

        It is as wide as the longest component, unless `output_size` gives its shape. As in PyTorch,
        that may cut components short.
        """
        rows, regular = self._rows, self._regular_sizes()
        if output_size is None:
            longest = lambda sizes: int(sizes.max(initial=0))
            width = tables.fact("to_padded_tensor without output_size", longest, rows.sizes())
            shape = tuple(width if n is None else n for n in regular)
        else:
            shape = shapes.as_ints(output_size)
        if len(shape) != self.ndim or any(
            n < (m or 0) for n, m in zip(shape, regular, strict=True)
        ):
            raise RuntimeError(
                f"to_padded_tensor: output_size {shape} cannot hold a nested tensor of shape "
                f"{self._describe()}"
            )
        shapes.check_size("to_padded_tensor", shape, self.dtype)
        places = derive(grid, rows.starts(), rows.sizes(), sizes=(shape[self._dim],))
        keep = wrap(derive(_is_somewhere, places))[(..., *[None] * (self.ndim - 2))]
        padded = choose(keep, take_rows(self._rows_first(), places), padding).movedim(1, self._dim)
        extra = [amount for n, m in zip(padded.shape, shape, strict=True) for amount in (m - n, 0)]
        return (pad(padded, extra[::-1], value=padding) if any(extra) else padded).contiguous()

    def _is_printable(self) -> bool:
        return all(table is None or checks.is_known(table) for table in self._rows.tables)

    def _component(self, position: int) -> Tensor:
        place = lambda starts, sizes: (int(starts[position]), int(sizes[position]))
        rows = self._rows
        start, length = tables.fact("Taking a component", place, rows.starts(), rows.sizes())
        return self._buffer.narrow(self._dim - 1, start, length)

    def _components(self) -> tuple[Tensor, ...]:
        rows = self._rows
        starts, sizes = tables.contents("unbind", rows.starts()), rows.host_sizes("unbind")
        places = zip(starts.tolist(), sizes.tolist(), strict=True)
        return tuple(self._buffer.narrow(self._dim - 1, *place) for place in places)

    def _shapes(self, action: str) -> Table:
        table = np.tile(np.array(self._buffer.shape, np.int64), (len(self), 1))
        table[:, self._dim - 1] = self._rows.host_sizes(action)
        return table

    def _places(self, action: str) -> Callable[[Table, Shape], Value]:
        starts = tables.contents(action, self._rows.starts())
        return lambda members, shape: tables.constant(
            starts[members, None] + np.arange(shape[self._dim - 1])
        )

    def _take(self, places: Value) -> Tensor:
        return take_rows(self._rows_first(), places).movedim(1, self._dim)

    def _put(self, places: Value, stacked: Tensor) -> None:
        put_rows(self._rows_first(), stacked.movedim(self._dim, 1), places)

    def _placed_as(self, name: str, rows: Rows) -> Tensor:
        """Return the buffer with its components, which must have equal lengths, where `rows` says."""
        if rows.is_same(self._rows):
            return self._buffer
        rows.check_sizes(name, self._rows)
        if rows.packed and self._rows.packed and rows.capacity == self._rows.capacity:
            return self._buffer
        moved = take_rows(self._rows_first(), rows.sources(self._rows.starts()))
        return moved.movedim(0, self._dim - 1)

    def _fit(self, name: str, other: Any) -> Tensor:
        if other._regular_sizes() != self._regular_sizes():
            raise RuntimeError(
                f"{name} of shape {other._describe()} does not fit a nested tensor of shape "
                f"{self._describe()}"
            )
        return self._rows.masked(other._placed_as(name, self._rows), 0, self._dim - 1)

    def _packed(self) -> JaggedTensor:
        """Return the tensor itself if its components follow each other, and else a copy."""
        rows = self._rows
        if rows.packed:
            return self
        return gathered(self._rows_first(), rows.starts(), rows.sizes(), self._dim, rows.capacity)

    def _exact(self, action: str) -> Tensor:
        """Return the components' rows and no others, as the first dimension."""
        total = tables.fact(action, lambda sizes: int(sizes.sum()), self._rows.sizes())
        return self._packed()._rows_first()[:total]


def gathered(
    source: Tensor, starts: Value, lengths: Value, dim: int, bound: int | None = None
) -> JaggedTensor:
    """Pack copies of any runs of a tensor's first dimension. `bound` is as in `Rows.of_lengths`."""
    rows = Rows.of_lengths(lengths, bound)
    return JaggedTensor._from_rows_first(take_rows(source, rows.sources(starts)), rows, dim)


def over(values: Tensor, offsets: Value, lengths: Value, dim: int) -> JaggedTensor:
    """Return a jagged view of `values`, whose buffer reaches on to a standard capacity if it can."""
    packed = lengths is None and is_concrete(offsets) and not np.asarray(offsets)[0]
    count = values.size(dim - 1)
    buffer = _extended(values) if dim == 1 else None
    if buffer is None:
        rows = Rows(offsets, lengths, None, count, packed)
        return JaggedTensor(viewing.view_of(values), rows, dim)
    window = tables.constant([0, count])
    return JaggedTensor(buffer, Rows(offsets, lengths, window, len(buffer), packed))


def _extended(values: Tensor) -> Tensor | None:
    """Return a view with more rows. A storage that holds only `values` grows to make room."""
    if state.levels or state.region is not None or state.recorder is not None or is_tracing():
        return None
    storage, layout = access.locate(values), values._layout
    is_plain = layout.strided and not layout.shifts and values._gate is None
    if not (is_plain and layout.is_contiguous and layout.numel):
        return None
    shape = (capacity_for(len(values)), *layout.shape[1:])
    if not values._chain:
        grow(storage, extent(shape, dense_strides(shape)))
    longer = layout.viewed(shape, dense_strides(shape))
    fits = layout.offset + longer.numel <= viewing.capacity(values)
    return viewing.view_at(values, longer) if fits else None
