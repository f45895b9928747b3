"""Turns the parts of a subscript that depend on a size into views and indices, which a trace can take."""

from __future__ import annotations

from typing import Any

import jax.numpy as jnp

from jtransforms.base import shapes
from jtransforms.core import checks
from jtransforms.ops.indexing.sizing import sliced
from jtransforms.ops.indexing.subscripts import dims_used, entries_of, is_mask, is_unknown
from jtransforms.ops.views.slicing import position_of
from jtransforms.tensors import symbols
from jtransforms.tensors.extents import check_same_size, computed
from jtransforms.tensors.padded import padded, parts_of
from jtransforms.tensors.tensor import Tensor, wrap
from jtransforms.tensors.viewing import view_of
from jtransforms.tensors.views import kinds as views
from jtransforms.tensors.views.kernels import Cut

_ALL = slice(None)


def _size(tensor: Tensor, dim: int) -> Any:
    full, extents = parts_of(tensor)
    extent = extents[dim]
    return full.size(dim) if extent is None else extent.value


def _located(index: Any, size: Any) -> tuple[Any, Any]:
    index = jnp.reshape(index, ()).astype(jnp.int64)
    is_inside = (index >= -size) & (index < size)
    return jnp.where(is_inside, index % size, 0), jnp.where(is_inside, checks.PASSED, index)


def selected(input: Tensor, dim: int, index: Any) -> Tensor:
    """View one entry of a padded dimension."""
    (full, extents), position = parts_of(input), position_of(index)
    extent = extents[dim]
    assert extent is not None
    message = f"index {{}} is out of bounds for dimension {dim}, whose size depends on the data"
    is_fixed = type(position) is int
    if not extent.capacity or (is_fixed and not -extent.capacity <= position < extent.capacity):
        raise IndexError(message.format(index))
    start, failure = computed(_located, position, extent.value)
    if not (is_fixed and -extent.least <= position < extent.least):
        checks.check(failure, checks.has_failed, IndexError, message)
    step = views.window(position if is_fixed and position >= 0 else start, cuts=(Cut(dim, None),))
    rest = extents[:dim] + extents[dim + 1 :]
    return padded(view_of(full, step), rest, getattr(input, "_is_slice", True))


def _overshoot(start: Any, length: Any, size: Any) -> tuple[Any, Any, Any]:
    first = jnp.reshape(start, ()).astype(jnp.int64)
    first = jnp.where(first < 0, first + size, first)
    return first, first + length, (first < 0) | (length < 0) | (first + length > size)


def narrowed(input: Tensor, dim: int, start: Any, length: Any) -> Tensor:
    """Do what `narrow` does, where the dimension's size or the length is data."""
    dim, start, count = shapes.wrap_dim(dim, input.ndim), position_of(start), position_of(length)
    first, last, is_outside = computed(_overshoot, start, count, _size(input, dim))
    message = f"narrow: start + length is out of range for dimension {dim}"
    checks.check(is_outside, lambda outside: outside, RuntimeError, message)
    full, extents = parts_of(input)
    if type(count) is int:
        view = full.narrow(dim, start if type(start) is int and start >= 0 else wrap(first), count)
        return padded(view, [None if d == dim else x for d, x in enumerate(extents)], True)
    if type(start) is int and start >= 0:
        return sliced(input, dim, slice(start, wrap(last) if start else length))
    return sliced(input, dim, slice(wrap(first), wrap(last)))


def _indices_of(mask: Tensor, input: Tensor, dim: int) -> tuple[Tensor, ...]:
    for place, (ours, theirs) in enumerate(
        zip(parts_of(mask)[1], parts_of(input)[1][dim:], strict=False)
    ):
        sizes = _size(mask, place), _size(input, dim + place)
        if ours is None and theirs is None and sizes[0] != sizes[1]:
            raise IndexError(
                f"the shape of the mask {tuple(mask.shape)} does not match the shape of the indexed "
                f"tensor {tuple(input.shape)} from dimension {dim} on"
            )
        if (ours and ours.identity) != (theirs and theirs.identity):
            check_same_size("indexing by a mask", *sizes)
    return tuple(mask.nonzero(as_tuple=True))


def resolved(
    input: Tensor, index: Any, selects: bool = True, keeps_mask: bool = False
) -> tuple[Tensor, tuple[Any, ...]]:
    """Return a view and a subscript that address the same elements, with no mask and no open size.

    `selects` is as in `parse`. With `keeps_mask`, a mask that is the only tensor stays.
    """
    entries = entries_of(index)
    spare = input.ndim - sum(map(dims_used, entries))
    if spare < 0:
        raise IndexError(f"too many indices for a tensor of shape {tuple(input.shape)}")
    keeps_mask = keeps_mask and sum(isinstance(entry, Tensor) for entry in entries) == 1
    rest: list[Any] = []
    dim = 0
    for entry in entries:
        is_padded = dim < input.ndim and parts_of(input)[1][dim] is not None
        is_integer = type(entry) is int or (
            selects and isinstance(entry, Tensor) and not entry.ndim and not is_mask(entry)
        )
        if type(entry) is slice:
            entry = slice(*map(symbols.pinned, (entry.start, entry.stop, entry.step)))
            bounds = entry.start, entry.stop, entry.step
            is_whole = all(bound is None for bound in bounds)
            if not is_whole and (is_padded or any(map(is_unknown, bounds[:2]))):
                input, entry = sliced(input, dim, entry), _ALL
        elif is_integer and is_padded:
            input = selected(input, dim, entry)
            continue
        elif is_mask(entry) and not keeps_mask:
            if not entry.ndim:
                input, entry = input.unsqueeze(dim), entry[None]
            rest += _indices_of(entry, input, dim)
            dim += entry.ndim
            continue
        rest.append(entry)
        dim, spare = (dim + spare, 0) if entry is ... else (dim + dims_used(entry), spare)
    return input, tuple(rest)
