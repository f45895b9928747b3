"""Subscripts of nested tensors. Integers and slices give views, wherever a layout can be one."""

from __future__ import annotations

import operator
from typing import Any

import numpy as np

from jtransforms.base import dtypes, shapes
from jtransforms.base.types import Value
from jtransforms.core import checks
from jtransforms.nested import jagged, tables
from jtransforms.nested.base import Call, Unpacked, handles
from jtransforms.nested.jagged import JaggedTensor, gathered
from jtransforms.nested.rows import NOWHERE, Rows, put_rows, take_rows
from jtransforms.nested.strided import Geometry, StridedTensor, viewing_all
from jtransforms.nested.tables import derive
from jtransforms.tensors import access, convert, viewing
from jtransforms.tensors.tensor import Tensor

_ALL = slice(None)


def _refuse(x: Any, what: str) -> Any:
    raise Unpacked(
        f"{what} is not supported for a nested tensor of shape {x._describe()}. Index each component "
        "with jt.vmap(function)(nested), or convert the tensor with to_padded_tensor or unbind."
    )


def _cut(xp: Any, table: Any, start: int, stop: int, step: int) -> Any:
    return table[start:stop:step]


def _ends(xp: Any, offsets: Any, lengths: Any) -> Any:
    last = offsets[-1:] if not lengths.shape[0] else offsets[-2:-1] + lengths[-1:]
    return xp.concatenate([offsets[:1], xp.maximum(last, offsets[:1])])


def _closed(xp: Any, starts: Any, lengths: Any) -> Any:
    return xp.concatenate([starts, xp.sum(starts[-1:] + lengths[-1:], keepdims=True)])


def _picked(x: StridedTensor, positions: Any) -> StridedTensor:
    old = x._geometry
    columns = (
        tuple(column[i] for i in positions) for column in (old.sizes, old.strides, old.offsets)
    )
    sizes, strides, offsets = columns
    return StridedTensor(viewing.view_of(x._buffer), Geometry(sizes, strides, offsets, old.rank))  # type: ignore[arg-type]


def _checked(entry: slice) -> tuple[int | None, int | None, int]:
    start, stop, step = (
        n if n is None else operator.index(n) for n in (entry.start, entry.stop, entry.step)
    )
    if step is not None and step < 1:
        raise ValueError(f"step must be greater than zero, got {step}")
    return start, stop, step or 1


def slice_batch(x: Any, entry: slice) -> Any:
    """Return a view of some components."""
    start, stop, step = slice(*_checked(entry)).indices(len(x))
    stop = max(start, stop)
    if isinstance(x, StridedTensor):
        return _picked(x, range(start, stop, step))
    rows = x._rows
    if (start, stop, step) == (0, len(x), 1):
        return x._with(viewing.view_of(x._buffer))
    sizes = derive(_cut, rows.sizes(), sizes=(start, stop, step))
    if step == 1 and rows.lengths is None:
        offsets, lengths = derive(_cut, rows.offsets, sizes=(start, stop + 1, 1)), None
    else:
        offsets = derive(_closed, derive(_cut, rows.starts(), sizes=(start, stop, step)), sizes)
        lengths = sizes
    window = derive(_ends, offsets, sizes)
    part = JaggedTensor(x._buffer, Rows(offsets, lengths, window, rows.capacity, False), x._dim)
    if not rows.is_concrete:
        return part._with(viewing.view_of(x._buffer))
    # Without the other components' rows, the cost of an operator follows the size of the slice.
    return jagged.over(part._shown(), access.read(part.offsets()), lengths, x._dim)


def _gather(xp: Any, table: Any, index: Any) -> Any:
    return table[index]


def _index_batch(x: Any, entry: Any) -> Any:
    """Return a copy of the components that a vector of positions, or a mask, picks."""
    way_out = "Pick the components before jit, or use to_padded_tensor."
    index = checks.to_host(access.read(convert.to_tensor(entry)), "Indexing the batch", way_out)
    if index.ndim != 1 or (index.dtype.kind not in "biu" and index.size):
        _refuse(x, f"An index of shape {index.shape} and type {index.dtype} into the batch")
    positions = np.arange(len(x))[index if index.size else index.astype(int)]
    if isinstance(x, StridedTensor):
        return _picked(x, positions.tolist()).clone()
    rows, chosen = x._rows, tables.constant(positions)
    starts, sizes = (derive(_gather, table, chosen) for table in (rows.starts(), rows.sizes()))
    repeats = int(np.bincount(positions).max(initial=1))
    return gathered(x._rows_first(), starts, sizes, x._dim, rows.capacity * repeats)


def _clamped(xp: Any, sizes: Any, bound: int) -> Any:
    bound = max(min(bound, NOWHERE), -NOWHERE)
    return xp.maximum(sizes + bound, 0) if bound < 0 else xp.minimum(sizes, bound)


def _trimmed_starts(xp: Any, starts: Any, sizes: Any, start: int) -> Any:
    return starts + _clamped(xp, sizes, start)


def _trimmed_sizes(xp: Any, sizes: Any, start: int, stop: int) -> Any:
    return xp.maximum(_clamped(xp, sizes, stop) - _clamped(xp, sizes, start), 0)


def _trimmed(x: JaggedTensor, start: int | None, stop: int | None) -> JaggedTensor:
    """Slice each component's rows by Python's rules."""
    rows, start = x._rows, start or 0
    starts = derive(_trimmed_starts, rows.starts(), rows.sizes(), sizes=(start,))
    sizes = derive(_trimmed_sizes, rows.sizes(), sizes=(start, NOWHERE if stop is None else stop))
    trimmed = Rows(derive(_closed, starts, sizes), sizes, rows.window, rows.capacity, False)
    return JaggedTensor(x._buffer, trimmed, x._dim)


def _is_too_short(xp: Any, sizes: Any, needed: Any) -> Any:
    return sizes < needed


def _row(xp: Any, starts: Any, sizes: Any, index: int) -> Any:
    return starts + (sizes + index if index < 0 else index)


def _row_of_each(x: JaggedTensor, index: int) -> Value:
    rows, needed = x._rows, tables.constant(min(-index if index < 0 else index + 1, NOWHERE))
    message = f"index {index} is out of bounds for the ragged dimension of component {{}}"
    tables.check_components(_is_too_short, rows.sizes(), needed, error=IndexError, message=message)
    return derive(_row, rows.starts(), rows.sizes(), sizes=(index,))


def _is_integer(entry: Any) -> bool:
    if isinstance(entry, Tensor):
        return not entry.is_nested and not entry.ndim and entry.dtype.category == dtypes.INTEGRAL
    return isinstance(entry, (int, np.integer)) and not isinstance(entry, bool)


def _entries(x: Any, index: Any) -> list[Any]:
    """Return an entry for each dimension, with `None`s between them."""
    entries = list(index) if isinstance(index, tuple) else [index]
    entries = [operator.index(entry) if _is_integer(entry) else entry for entry in entries]
    missing = x.ndim - sum(entry is not None and entry is not ... for entry in entries)
    dots = [position for position, entry in enumerate(entries) if entry is ...]
    if missing < 0 or len(dots) > 1:
        raise IndexError(f"too many indices for a nested tensor of shape {x._describe()}")
    at = dots[0] if dots else len(entries)
    return [*entries[:at], *[_ALL] * missing, *entries[at + 1 :]]


def _is_basic(entry: Any) -> bool:
    return entry is None or type(entry) in (int, slice)


def _within(x: Any, entries: list[Any]) -> tuple[Any, int | None]:
    """Return a view by the entries after the batch, less an integer into the ragged dimension."""
    if not all(map(_is_basic, entries)):
        _refuse(x, "An index other than an integer or a slice, after the batch,")
    if isinstance(x, JaggedTensor):
        at = [position for position, entry in enumerate(entries) if entry is not None][x._dim - 1]
        ragged, dim = entries[at], 1 + sum(type(entry) is not int for entry in entries[:at])
        rest = JaggedTensor(x._buffer[(*entries[:at], _ALL, *entries[at + 1 :])], x._rows, dim)
        if type(ragged) is int:
            return rest, ragged
        start, stop, step = _checked(ragged)
        if step == 1:
            return rest if not start and stop is None else _trimmed(rest, start, stop), None
    parts = [component[tuple(entries)] for component in x._components()]
    return viewing_all(parts, x._buffer, sum(type(entry) is not int for entry in entries)), None


def _resolved(x: Any, index: Any) -> tuple[Any, int | None]:
    batch, *entries = _entries(x, index)
    if type(batch) is int:
        if not -len(x) <= batch < len(x):
            raise IndexError(f"index {batch} is out of bounds for dimension 0 with size {len(x)}")
        return x._component(batch % len(x))[tuple(entries)], None
    if batch is None or (isinstance(batch, Tensor) and batch.is_nested):
        _refuse(x, "A new dimension before the batch" if batch is None else "A nested index")
    return _within(
        slice_batch(x, batch) if type(batch) is slice else _index_batch(x, batch), entries
    )


def subscript(x: Any, index: Any) -> Any:
    """Return `x[index]`."""
    view, row = _resolved(x, index)
    return view if row is None else take_rows(view._rows_first(), _row_of_each(view, row))


def _is_mask(index: Any) -> bool:
    return isinstance(index, Tensor) and index.is_nested and index.dtype is dtypes.bool


@handles(Tensor.__getitem__)
def _getitem(call: Call) -> Any:
    x, index = call.input, call["index"]
    if x.is_nested:
        return subscript(x, index)
    if not isinstance(index, Tensor) or _is_mask(index):
        call.refuse("as part of an index")
    if isinstance(index, StridedTensor):
        return call.refuse("as an index, with the strided layout,")
    places: Any = index
    return places._with(x[places._rows.masked(places._buffer, 0, places._dim - 1)])


@handles(Tensor.__setitem__)
def _setitem(call: Call) -> None:
    x, index, value = call.input, call["index"], call["value"]
    if not x.is_nested:
        call.refuse("into a dense tensor")
    if _is_mask(index) and not (isinstance(value, Tensor) and value.ndim):
        x.masked_fill_(index[(..., *[None] * (x.ndim - index.ndim))], value)
        return
    if not _is_basic(_entries(x, index)[0]):
        call.refuse("through a vector of positions")
    view, row = _resolved(x, index)
    value = value if isinstance(value, (Tensor, int, float, complex)) else convert.to_tensor(value)
    if row is None:
        view.copy_(value)
        return
    target, places = view._rows_first(), _row_of_each(view, row)
    put_rows(target, take_rows(target, places).copy_(value), places)


def _indexed_dim(call: Call) -> int:
    if len(call.nested()) > 1 or not call.input.is_nested:
        call.refuse("with a nested index")
    return shapes.wrap_dim(call["dim"], call.input.ndim)


@handles(Tensor.select)
def _select(call: Call) -> Any:
    return subscript(call.input, (*[_ALL] * _indexed_dim(call), call["index"]))


@handles(Tensor.index_select)
def _index_select(call: Call) -> Any:
    x, dim = call.input, _indexed_dim(call)
    if isinstance(x, JaggedTensor) and dim not in (0, x._dim):
        return x._with(call.but(x._buffer, dim=dim - 1).run())
    return _select(call)


@handles(Tensor.narrow)
def _narrow(call: Call) -> Any:
    x, dim = call.input, _indexed_dim(call)
    start, length = operator.index(call["start"]), call["length"]
    if length < 0 or (start < 0 and length > -start):
        raise RuntimeError(f"narrow: start {start} and length {length} do not fit any dimension")
    size = x._regular_sizes()[dim]
    if size is None and isinstance(x, JaggedTensor):
        sizes = x._rows.sizes()
    else:
        sizes = tables.constant(x._shapes("narrow")[:, dim - 1] if size is None else [size])
    needed = tables.constant(min(max(-start, start + length), NOWHERE))
    message = f"narrow: start {start} and length {length} exceed dimension {dim} of component {{}}"
    tables.check_components(_is_too_short, sizes, needed, error=RuntimeError, message=message)
    stop = start + length or (None if start < 0 else 0)
    return subscript(x, (*[_ALL] * dim, slice(start, stop)))
