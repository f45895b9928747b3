"""The strided layout: a flat buffer, with static tables of sizes, strides and offsets."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass
from typing import Any, NoReturn

import numpy as np

from jtransforms.base import shapes
from jtransforms.base.types import Shape, Value
from jtransforms.dispatch.apply import apply
from jtransforms.nested import tables
from jtransforms.nested.base import NestedTensor
from jtransforms.nested.kernels import put_rows_p
from jtransforms.nested.rows import NOWHERE, put_rows, take_rows
from jtransforms.nested.tables import Table
from jtransforms.ops.indexing.masking import choose
from jtransforms.tensors import access, devices, viewing
from jtransforms.tensors.layout import dense_strides, extent, is_packed, overlaps_itself, positions
from jtransforms.tensors.tensor import Tensor, wrap


@dataclass(frozen=True)
class Geometry:
    """Where each component lies in the buffer. Without components, `rank` still counts."""

    sizes: tuple[Shape, ...]
    strides: tuple[Shape, ...]
    offsets: Shape
    rank: int

    @classmethod
    def packed(cls, sizes: Sequence[Shape], rank: int) -> Geometry:
        """Return the geometry of row-major components that follow each other from 0."""
        offsets, total = [], 0
        for size in sizes:
            offsets.append(total)
            total += math.prod(size)
        return cls(tuple(sizes), tuple(map(dense_strides, sizes)), tuple(offsets), rank)

    @functools.cached_property
    def numel(self) -> int:
        """The number of elements in all components."""
        total = sum(map(math.prod, self.sizes))
        if total >= 2**63:
            raise RuntimeError(
                "numel: the number of elements in this nested tensor overflows int64"
            )
        return total

    @functools.cached_property
    def is_contiguous(self) -> bool:
        """Whether the components are row-major, and follow each other from 0."""
        wanted = Geometry.packed(self.sizes, self.rank).offsets
        return all(
            is_packed(size, strides) and (at == expected or 0 in size)
            for (size, strides, at), expected in zip(self.places(), wanted, strict=True)
        )

    @functools.cached_property
    def regular(self) -> tuple[int | None, ...]:
        """The size that all components share in each dimension, or `None`."""
        columns = list(map(set, zip(*self.sizes, strict=True))) or [{0}] * self.rank
        return tuple(min(column) if len(column) == 1 else None for column in columns)

    def places(self) -> list[tuple[Shape, Shape, int]]:
        """Return each component's size, strides and offset."""
        return list(zip(self.sizes, self.strides, self.offsets, strict=True))

    def elements(self) -> Table:
        """Return the position in the buffer of every element, component by component."""
        found = [positions(size, strides).ravel() + at for size, strides, at in self.places()]
        return np.concatenate([np.zeros(0, np.int64), *found])

    def overlaps(self) -> bool:
        """Return whether two elements share one place."""
        if self.is_contiguous:
            return False
        if any(map(overlaps_itself, self.sizes, self.strides)):
            return True
        return bool(np.unique(self.elements()).size < self.numel)


class StridedTensor(NestedTensor):
    """A nested tensor whose components have one rank, and may differ in every dimension."""

    __slots__ = ("_geometry",)

    _kind = devices.layout.strided

    def __init__(self, buffer: Tensor, geometry: Geometry) -> None:
        self._buffer, self._geometry = buffer, geometry

    def _with(self, buffer: Tensor) -> StridedTensor:
        return StridedTensor(buffer, self._geometry)

    def _parts(self) -> tuple[Any, Hashable]:
        return self._buffer, self._geometry

    @classmethod
    def _from_parts(cls, parts: Any, rest: Any) -> StridedTensor:
        return cls(parts, rest)

    def _open(self) -> tuple[Tensor, Any]:
        # Each element needs a place of its own for its derivative.
        return NestedTensor._open(self._packed() if self._geometry.overlaps() else self)

    @property
    def ndim(self) -> int:
        """The number of dimensions, the batch included."""
        return self._geometry.rank + 1

    def __len__(self) -> int:
        return len(self._geometry.sizes)

    def _regular_sizes(self) -> tuple[int | None, ...]:
        return (len(self), *self._geometry.regular)

    @property
    def shape(self) -> NoReturn:
        """Raises: ask `size(dim)` for a regular dimension."""
        raise RuntimeError(
            f"a strided nested tensor of shape {self._describe()} has no single size. Ask size(dim) "
            "for a regular dimension, or ask its components."
        )

    def size(self, dim: Any = None) -> Any:
        """Return the size of a dimension in which all components agree."""
        if dim is None:
            return self.shape
        size = self._regular_sizes()[shapes.wrap_dim(dim, self.ndim)]
        if size is None:
            raise RuntimeError(
                f"size: dimension {dim} of a nested tensor of shape {self._describe()} is irregular, "
                "and has no size. Ask one of the components."
            )
        return size

    def _table(self, rows: Sequence[Shape]) -> Table:
        return np.array(rows, np.int64).reshape(len(self), self._geometry.rank)

    def _nested_tensor_size(self) -> Tensor:
        """Return the components' sizes, one a row."""
        return wrap(tables.constant(self._table(self._geometry.sizes)))

    def _nested_tensor_strides(self) -> Tensor:
        """Return the components' strides, one a row."""
        return wrap(tables.constant(self._table(self._geometry.strides)))

    def _nested_tensor_storage_offsets(self) -> Tensor:
        """Return where each component starts in `values()`."""
        return wrap(tables.constant(np.array(self._geometry.offsets, np.int64)))

    def _shown(self) -> Tensor:
        """Return what `values()` gives."""
        return viewing.view_of(self._buffer)

    def to_padded_tensor(self, padding: float, output_size: Sequence[int] | None = None) -> Tensor:
        """Return a dense copy, with `padding` after the end of each component in each dimension."""
        geometry = self._geometry
        needed = (len(self), *self._table(geometry.sizes).max(0, initial=0).tolist())
        shape = needed if output_size is None else shapes.as_ints(output_size)
        if len(shape) != self.ndim or any(n < m for n, m in zip(shape, needed, strict=True)):
            raise RuntimeError(
                f"to_padded_tensor: output_size {shape} cannot hold components that need {needed}"
            )
        shapes.check_size("to_padded_tensor", shape, self.dtype)
        index = np.full(shape, NOWHERE)
        for position, (size, strides, at) in enumerate(geometry.places()):
            corner: Any = (position, *map(slice, size))
            index[corner] = positions(size, strides) + at
        keep = wrap(tables.constant(index != NOWHERE))
        return choose(keep, take_rows(self._buffer, tables.constant(index)), padding)

    def _component(self, position: int) -> Tensor:
        geometry = self._geometry
        size, strides = geometry.sizes[position], geometry.strides[position]
        at = min(geometry.offsets[position], len(self._buffer))
        if strides == dense_strides(size):
            return self._buffer.narrow(0, at, math.prod(size)).view(size)
        access.settle(self._buffer)
        return viewing.view_at(self._buffer, self._buffer._layout.viewed(size, strides, at))

    def _components(self) -> tuple[Tensor, ...]:
        return tuple(map(self._component, range(len(self))))

    def _shapes(self, action: str) -> Table:
        return self._table(self._geometry.sizes)

    def _places(self, action: str) -> Callable[[Table, Shape], Value]:
        geometry = self._geometry

        def find(members: Table, shape: Shape) -> Value:
            found = [positions(shape, geometry.strides[i]) + geometry.offsets[i] for i in members]
            return tables.constant(np.array(found, np.int64).reshape(len(members), *shape))

        return find

    def _take(self, places: Value) -> Tensor:
        return take_rows(self._buffer, places)

    def _put(self, places: Value, stacked: Tensor) -> None:
        if self._geometry.overlaps():
            raise RuntimeError(
                f"the nested tensor written to, of shape {self._describe()}, overlaps itself: several "
                "of its elements are one memory location. Call .clone() first."
            )
        put_rows(self._buffer, stacked, places)

    def _elements(self) -> Tensor:
        """Return all elements in order, as a vector. It is a view if the tensor is contiguous."""
        geometry = self._geometry
        if geometry.is_contiguous:
            return self._buffer[: geometry.numel]
        shapes.check_size("a nested tensor", (geometry.numel,), self.dtype)
        return take_rows(self._buffer, tables.constant(geometry.elements()))

    def _holding(self, elements: Tensor) -> StridedTensor:
        """Return a contiguous tensor with these sizes, and with the elements of a vector."""
        return StridedTensor(elements, Geometry.packed(self._geometry.sizes, self._geometry.rank))

    def _packed(self) -> StridedTensor:
        """Return the tensor itself if it is contiguous, and else a copy that is."""
        return self if self._geometry.is_contiguous else self._holding(self._elements())

    def _fit(self, name: str, other: Any) -> Tensor:
        if other._geometry.sizes != self._geometry.sizes:
            raise RuntimeError(
                f"{name} with components of shapes {other._geometry.sizes} does not fit a nested "
                f"tensor with {self._geometry.sizes}"
            )
        blank = self._buffer.new_zeros(self._buffer.shape, dtype=other.dtype)
        places = tables.constant(self._geometry.elements())
        return apply(put_rows_p, blank, other._elements(), places)


def viewing_all(components: Sequence[Tensor], buffer: Tensor, rank: int) -> StridedTensor:
    """Return the nested view whose components are the given views of `buffer`."""
    access.settle(buffer)
    layouts, whole = [component._layout for component in components], buffer._layout
    if buffer.ndim != 1 or not whole.is_contiguous:
        span = extent(whole.shape, whole.strides)
        buffer = viewing.view_at(buffer, whole.viewed((span,), (1,)))
    geometry = Geometry(
        tuple(layout.shape for layout in layouts),
        tuple(layout.strides for layout in layouts),
        tuple(layout.offset - whole.offset if layout.numel else 0 for layout in layouts),
        len(layouts[0].shape) if layouts else rank,
    )
    return StridedTensor(buffer, geometry)
