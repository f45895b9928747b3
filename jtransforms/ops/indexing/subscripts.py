"""Reads what stands between the brackets of `x[...]`."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from jtransforms.base import dtypes, shapes
from jtransforms.base.types import Value
from jtransforms.core import checks
from jtransforms.core.errors import warn
from jtransforms.dispatch.apply import apply_many
from jtransforms.ops.basics import affine
from jtransforms.ops.indexing.kernels import slice_window_p
from jtransforms.ops.views.shaping import unsqueeze
from jtransforms.ops.views.slicing import checked_index
from jtransforms.tensors import access, symbols
from jtransforms.tensors.convert import as_array_like, to_tensor
from jtransforms.tensors.extents import check_uncut
from jtransforms.tensors.tensor import Tensor
from jtransforms.tensors.viewing import view_of
from jtransforms.tensors.views import kinds as views
from jtransforms.tensors.views.kernels import Cut
from jtransforms.xla.sizes import is_symbolic

_BASIC = frozenset({int, slice, type(None), type(...)})
_PLAIN_BOUNDS = frozenset({int, type(None)})
_ALL = slice(None)


class Subscript(NamedTuple):
    """A subscript, split into the view that its basic entries give and the rest."""

    view: Tensor
    #: Integer tensors, masks, and slices with bounds that are not known, each with the first
    #: dimension of the view that it addresses.
    advanced: Sequence[tuple[int, Any]] = ()
    #: Whether that is one slice of a known length, such as `i:i + 4`, which the view is cut to.
    #: The slice then takes all of its dimension, unless it reaches past an end of the tensor.
    is_window: bool = False


def is_unknown(entry: Any) -> bool:
    """Return whether an entry or a bound is a tensor whose contents are batched or traced."""
    return isinstance(entry, Tensor) and not checks.is_known(access.read(entry))


def _bound(bound: Any) -> Any:
    if type(bound) in _PLAIN_BOUNDS:
        return bound
    tensor = as_array_like(bound)
    return tensor if is_unknown(tensor) else shapes.as_size(bound)


def _entry(entry: Any) -> Any:
    """Return an entry as one of the basic types, or as a tensor of integers or Booleans."""
    if type(entry) in _BASIC:
        return entry
    if isinstance(entry, (bool, np.bool_, list, tuple, range)):
        tensor = to_tensor(entry)
        if not tensor._layout.numel and not isinstance(entry, (bool, np.bool_)):
            return tensor.long()
    elif (tensor := as_array_like(entry)) is NotImplemented:
        if not hasattr(entry, "__index__"):
            raise IndexError(
                "only integers, slices, None, ..., and tensors or lists of integers or Booleans "
                f"are valid indices, got {type(entry).__name__}"
            )
        return shapes.as_size(entry)
    if tensor.dtype.category > dtypes.INTEGRAL:
        raise IndexError(
            f"tensors used as indices must hold integers or Booleans, got {tensor.dtype}. "
            "Use .long()."
        )
    if tensor.dtype is dtypes.uint8:
        warn("a uint8 index is read as a mask; use .bool() or .long()")
        return tensor.bool()
    return tensor


def _entries(index: Any) -> Sequence[Any]:
    if isinstance(index, tuple):
        return index
    # As in PyTorch, a short list that holds more than numbers stands for a tuple.
    is_short = isinstance(index, list) and len(index) < 32
    if is_short and not all(isinstance(entry, (int, float, np.generic)) for entry in index):
        return tuple(index)
    return (index,)


def is_mask(entry: Any) -> bool:
    """Return whether an entry is a Boolean tensor."""
    return isinstance(entry, Tensor) and entry.dtype is dtypes.bool


def entries_of(index: Any) -> list[Any]:
    """Return a subscript's entries, each of a basic type or a tensor of integers or Booleans."""
    return list(map(_entry, _entries(index)))


def dims_used(entry: Any) -> int:
    """Return how many dimensions an entry addresses."""
    if entry is None or entry is ...:
        return 0
    return entry.ndim if is_mask(entry) else 1


def parse(input: Tensor, index: Any, selects: bool = True) -> Subscript:
    """Apply the integers, slices and `None`s of a subscript, and return the rest with the view.

    `selects` says whether a 0-d integer tensor counts as an integer.
    """
    entries, shape = _entries(index), input._layout.shape
    spare = len(shape)
    for entry in entries:
        if type(entry) not in _BASIC:
            entries = entries_of(index)
            spare = len(shape) - sum(map(dims_used, entries))
            break
        spare -= entry is not None and entry is not ...
    if spare < 0:
        raise IndexError(f"too many indices for a tensor of shape {shape}")
    cuts, starts, new_dims, windows, dim, rank = [], [], [], [], 0, 0
    advanced: list[tuple[int, Any]] = []
    for entry in entries:
        if entry is None:
            new_dims.append(rank)
            rank += 1
        elif entry is ...:
            dim, rank, spare = dim + spare, rank + spare, 0
        elif type(entry) is slice and any(map(symbols.is_symbol, (entry.start, entry.stop))):
            start, size = _moving_window(entry, shape[dim])
            cuts.append(Cut(dim, size))
            starts.append(start)
            dim, rank = dim + 1, rank + 1
        elif type(entry) is slice:
            if not {type(entry.start), type(entry.stop), type(entry.step)} <= _PLAIN_BOUNDS:
                entry = slice(_bound(entry.start), _bound(entry.stop), entry.step)
                if isinstance(entry.start, Tensor) or isinstance(entry.stop, Tensor):
                    length = affine.distance(entry.start, entry.stop)
                    if entry.step in (None, 1) and length and 0 < length <= shape[dim]:
                        first, low, high = apply_many(
                            slice_window_p, entry.start, entry.stop, size=shape[dim], length=length
                        )
                        cuts.append(Cut(dim, length))
                        starts.append(access.read(first))
                        windows.append(rank)
                        entry = slice(low, high)
                    advanced.append((rank, entry))
                    entry = _ALL
            if entry != _ALL:
                start, stop, step = slice_indices(entry, shape[dim])
                size = max(-((start - stop) // step), 0)
                if size != shape[dim]:
                    cuts.append(Cut(dim, size, 1 if size in (0, 1) else step))
                    starts.append(start)
            dim, rank = dim + 1, rank + 1
        elif type(entry) is int or (selects and not entry.ndim and not is_mask(entry)):
            cuts.append(Cut(dim, None))
            starts.append(checked_index("index", entry, shape[dim], dim))
            dim += 1
        else:
            used = dims_used(entry)
            if is_mask(entry):
                _check_mask_shape(entry, shape, dim)
            if not used:  # a 0-d mask addresses a new dimension of size 1
                new_dims.append(rank)
                entry = unsqueeze(entry, 0)
            advanced.append((rank, entry))
            dim, rank = dim + used, rank + max(used, 1)
    view = input
    if cuts:
        view = view_of(input, views.window(*starts, cuts=tuple(cuts)))
    elif not advanced:
        view = view_of(input)
    for position in new_dims:
        view = unsqueeze(view, position)
    if windows and len(advanced) > 1:  # only one dimension can have a length that is not known
        for place, entry in advanced:
            if place in windows:
                check_uncut(access.read(entry.stop - entry.start == view.shape[place]))
        return Subscript(view, [pair for pair in advanced if pair[0] not in windows])
    return Subscript(view, advanced, bool(windows))


def _window(start: int | None, stop: int | None, size: int, wants_length: bool) -> int:
    taken = range(size)[start:stop]
    return len(taken) if wants_length else taken.start


def _moving_window(entry: slice, size: int) -> tuple[Value, int]:
    """Return the start and the length of a slice whose bounds differ between compiled calls."""
    start, length = (
        symbols.derived(_window, entry.start, entry.stop, size, x) for x in (False, True)
    )
    is_fed = symbols.is_number(start)
    return access.read(symbols.as_tensor(start)) if is_fed else start, symbols.pinned(length)


def slice_indices(entry: slice, size: int) -> tuple[int, int, int]:
    """Return the start, stop and step of a slice, which may not run backwards."""
    if is_symbolic(size):
        low, high = (
            default if at is None else min(at, size) if at >= 0 else max(size + at, 0)
            for at, default in ((entry.start, 0), (entry.stop, size))
        )
        return low, high, slice_indices(slice(None, None, entry.step), 0)[2]
    start, stop, step = entry.indices(size)
    if step < 1:
        raise ValueError("step must be greater than zero; to reverse, use flip")
    return start, stop, step


def _check_mask_shape(mask: Tensor, shape: tuple[int, ...], dim: int) -> None:
    """Refuse a mask that does not cover the dimensions from `dim` on exactly."""
    if mask._layout.shape != shape[dim : dim + mask.ndim]:
        raise IndexError(
            f"the shape of the mask {tuple(mask.shape)} does not match the shape of the indexed "
            f"tensor {shape} from dimension {dim} on"
        )
