"""Nested tensors as JAX pytrees, whose one leaf holds `values()` and no padding.

Known lengths are auxiliary data, so that a map over the leaves leaves them alone.
"""

from __future__ import annotations

from typing import Any

import jax

from jtransforms.nested import tables
from jtransforms.nested.jagged import JaggedTensor
from jtransforms.nested.rows import Rows
from jtransforms.nested.strided import StridedTensor
from jtransforms.tensors import access
from jtransforms.tensors.pytree import pending_leaf
from jtransforms.tensors.tensor import Tensor


def _flatten(nested: JaggedTensor) -> tuple[tuple[Any, ...], Any]:
    rows: Any = nested._rows
    if isinstance(rows, tuple):  # JAX put non-arrays in place of the tables
        return (nested._buffer, *rows[0]), rows[1]
    entries = lambda *found: tuple(tuple(table.tolist()) for table in found)
    held = [access.read(x) for x in (nested.offsets(), nested.lengths()) if x is not None]
    known = tables.try_fact(entries, *held)
    if known is None:
        parts, rest = nested._parts()
        return (parts[0], *parts[1]), (None, rest, rows.capacity)
    if rows.window is None:
        return (nested._buffer,), (known, nested._dim, rows.capacity)
    values = nested._shown()
    return (values,), (known, nested._dim, values.size(nested._dim - 1))


def _unflatten(rest: Any, children: Any) -> JaggedTensor:
    """Rebuild a tensor without a look at its leaves, which need not be arrays."""
    (known, dim, capacity), (buffer, *held) = rest, children
    if known is not None:
        offsets, *lengths = map(tables.constant, known)
        packed = not lengths and not known[0][0]
        return JaggedTensor(
            buffer, Rows(offsets, next(iter(lengths), None), None, capacity, packed), dim
        )
    dim, packed = dim
    if any(isinstance(x, Tensor) and pending_leaf(x) for x in held):
        unopened: Any = held, rest
        return JaggedTensor(buffer, unopened, dim)
    offsets, lengths, window = map(access.value_of, held)
    return JaggedTensor(buffer, Rows(offsets, lengths, window, capacity, packed), dim)


jax.tree_util.register_pytree_node(JaggedTensor, _flatten, _unflatten)
jax.tree_util.register_pytree_node(
    StridedTensor,
    lambda nested: ((nested._buffer,), nested._geometry),
    lambda geometry, children: StridedTensor(next(iter(children)), geometry),
)
