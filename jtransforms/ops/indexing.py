"""`x[index]` and `x[index] = value`."""

from __future__ import annotations

from typing import Any

from jtransforms.core import access, shapes, values, views
from jtransforms.core.operator import Operand, operator
from jtransforms.core.tensor import Tensor
from jtransforms.core.view_kernels import Cut
from jtransforms.core.viewing import view_of
from jtransforms.ops.slicing import checked_index
from jtransforms.ops.views import unsqueeze
from jtransforms.ops.writes import is_same_view


def _basic_view(input: Tensor, index: Any) -> Tensor:
    entries = list(index) if isinstance(index, tuple) else [index]
    shape = input._layout.shape
    spare = len(shape) - sum(entry is not None and entry is not ... for entry in entries)
    if spare < 0:
        raise IndexError(f"too many indices for a tensor of shape {shape}")
    cuts, starts, new_dims, dim, rank = [], [], [], 0, 0
    for entry in entries:
        if entry is None:
            new_dims.append(rank)
            rank += 1
        elif entry is ...:
            dim, rank, spare = dim + spare, rank + spare, 0
        elif isinstance(entry, slice):
            start, stop, step = entry.indices(shape[dim])
            if step < 1:
                raise ValueError("step must be greater than zero; to reverse, use flip")
            size = len(range(start, stop, step))
            if size != shape[dim]:
                cuts.append(Cut(dim, size, step if size > 1 else 1))
                starts.append(start)
            dim, rank = dim + 1, rank + 1
        else:
            cuts.append(Cut(dim, None))
            starts.append(checked_index("index", entry, shape[dim], dim))
            dim += 1
    result = view_of(input, views.window(*starts, cuts=tuple(cuts))) if cuts else view_of(input)
    for position in new_dims:
        result = unsqueeze(result, position)
    return result


@operator(name="__getitem__")
def getitem(input: Tensor, index: Any) -> Tensor:
    """Return `input[index]`."""
    return _basic_view(input, index)


@operator(name="__setitem__", tags=("inplace",))
def setitem(input: Tensor, index: Any, value: Operand) -> None:
    """Do `input[index] = value`."""
    target = _basic_view(input, index)
    if not isinstance(value, Tensor):
        access.write(target, value, "setitem")
    elif not is_same_view(target, value):
        shape = value._layout.shape
        while len(shape) > target.ndim and shape[0] == 1:
            shape = shape[1:]
        shapes.check_broadcasts_to("setitem", shape, target._layout.shape)
        access.write(target, values.reshape(access.read(value), shape), "setitem")
