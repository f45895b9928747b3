"""Joins what a `vmap` gave for groups of examples into one tensor, which is nested if sizes differ."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np

from jtransforms.base.types import Value
from jtransforms.core import checks, values
from jtransforms.nested import tables
from jtransforms.nested.construction import to_strided
from jtransforms.nested.jagged import JaggedTensor, gathered
from jtransforms.nested.rows import Rows, take_rows
from jtransforms.nested.strided import Geometry, StridedTensor
from jtransforms.nested.tables import derive
from jtransforms.ops.arranging.joining import cat
from jtransforms.tensors.tensor import Tensor
from jtransforms.transforms.chunking import Ragged


def picked(xp: Any, table: Any, places: Any) -> Any:
    """A formula for some entries of a table."""
    return table[places]


def _are_equal(xp: Any, lengths: Any) -> Any:
    return (lengths == lengths[:1]).all()


def _jagged(parts: Sequence[Ragged], places: Value, rows: Rows | None) -> JaggedTensor:
    dim = parts[0].dim
    source = cat([part.full.movedim(dim, 1).flatten(0, 1) for part in parts])
    rooms = np.repeat([part.full.size(dim) for part in parts], [len(part.full) for part in parts])
    starts = derive(picked, tables.constant(np.cumsum(rooms) - rooms), places)
    if rows is not None:
        return JaggedTensor._from_rows_first(take_rows(source, rows.sources(starts)), rows, dim)
    lengths = derive(picked, values.concatenate([part.lengths for part in parts], 0), places)
    return gathered(source, starts, lengths, dim, len(source))


def nested_from(part: Ragged) -> JaggedTensor:
    """Return the results of a whole batch as a jagged tensor."""
    return _jagged([part], tables.constant(np.arange(len(part.full))), None)


def _strided(name: str, parts: Sequence[Any], places: Value) -> StridedTensor:
    sizes, flat = list[Any](), []
    for part in parts:
        if isinstance(part, Ragged):
            part = to_strided(nested_from(part))
            sizes += map(tuple, part._shapes(name).tolist())
            flat += [component.flatten() for component in part.unbind()]
        else:
            sizes += [tuple(part.shape[1:])] * len(part)
            flat.append(part.flatten())
    grouped = Geometry.packed(sizes, parts[0].ndim - 1)
    known = grouped.places()
    shapes, strides, offsets = zip(*(known[i] for i in tables.contents(name, places)), strict=True)
    return StridedTensor(cat(flat), Geometry(shapes, strides, offsets, grouped.rank))._packed()


def joined(
    name: str, parts: Sequence[Any], places: Value, dim: int, is_jagged: bool, rows: Rows | None
) -> Tensor:
    """Return one result of a `vmap`. It is dense if its size is the same for all examples.

    Args:
        name: For errors.
        parts: The result for each group, as `Ragged` or as a tensor with the batch first.
        places: Where each example lies among all of these.
        dim: Where the batch goes.
        is_jagged: Whether it is jagged if only one dimension differs.
        rows: Packed rows that are known to have its lengths.
    """
    fulls = [part.full if isinstance(part, Ragged) else part for part in parts]
    kinds = {(full.ndim, full.dtype) for full in fulls}
    if len(kinds) > 1:
        raise ValueError(
            f"{name}: the rank or the dtype of a result depends on a component's size: {kinds}"
        )
    ragged = {part.dim for part in parts if isinstance(part, Ragged)}
    ragged |= {d for d in range(1, fulls[0].ndim) if len({full.size(d) for full in fulls}) > 1}
    if not ragged:
        return take_rows(cat(fulls), places).movedim(0, dim)
    if len(ragged) == 1:
        (axis,) = ragged
        padded = [
            part
            if isinstance(part, Ragged)
            else Ragged(part, axis, tables.constant(np.full(len(part), part.size(axis))), None)
            for part in parts
        ]
        lengths = values.concatenate([part.lengths for part in padded], 0)
        if rows is None and checks.to_host(derive(_are_equal, lengths), name, ""):
            size = int(checks.to_host(lengths, name, "")[0]) if len(lengths) else 0
            return joined(name, [x.narrow(axis, 0, size) for x in fulls], places, dim, False, None)
    if dim:
        raise ValueError(f"{name}: a result whose size differs between components needs out_dim=0")
    is_jagged = is_jagged and len(ragged) == 1
    return _jagged(padded, places, rows) if is_jagged else _strided(name, parts, places)
