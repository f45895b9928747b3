"""Sizes, strides and offsets, tracked as PyTorch has them.

They are bookkeeping, which decides what aliases what. XLA picks the real memory layout.
"""

from __future__ import annotations

import contextlib
import functools
import math
import weakref
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import jax
import numpy as np

from jtransforms.base import dtypes
from jtransforms.base.dtypes import DType
from jtransforms.base.types import Shape, Value
from jtransforms.core.batching import VmapLevel


def dense_strides(shape: Shape, order: Sequence[int] | None = None) -> Shape:
    """Return gapless strides, with the dimensions laid out in `order`, outermost first."""
    strides, step = [0] * len(shape), 1
    for dim in reversed(range(len(shape)) if order is None else order):
        strides[dim] = step
        step *= 1 if shape[dim] == 0 else shape[dim]
    return tuple(strides)


def _compare(first: int, second: int) -> int:
    """Order two sizes. A symbolic one, which may be as small as 1, counts as large."""
    if first == second or (type(first) is int and type(second) is int):
        return int(first - second)
    for sign, larger, smaller in ((1, first, second), (-1, second, first)):
        with contextlib.suppress(jax.errors.InconclusiveDimensionOperation):
            return sign if larger >= smaller else -sign
    return jax.export.is_symbolic_dim(first) - jax.export.is_symbolic_dim(second)


def memory_order(strides: Shape) -> Shape:
    """Return the dimensions from the outermost in memory to the innermost."""
    is_static = all(type(stride) is int for stride in strides)
    keys: Sequence[Any] = (
        strides if is_static else list(map(functools.cmp_to_key(_compare), strides))
    )
    return tuple(sorted(range(len(strides)), key=keys.__getitem__, reverse=True))


def is_packed(shape: Shape, strides: Shape, order: Sequence[int] | None = None) -> bool:
    """Return whether the strides are those of `dense_strides`, wherever they matter."""
    expected = dense_strides(shape, order)
    return 0 in shape or all(
        n == 1 or a == b for n, a, b in zip(shape, strides, expected, strict=True)
    )


def extent(shape: Shape, strides: Shape) -> int:
    """Return how many storage elements lie between the first and last element, inclusive."""
    if 0 in shape:
        return 0
    return 1 + sum((size - 1) * stride for size, stride in zip(shape, strides, strict=True))


def positions(shape: Shape, strides: Shape) -> np.ndarray[Any, Any]:
    """Return each element's distance from the first one."""
    total = np.zeros((), np.int64)
    for size, stride in zip(shape, strides, strict=True):
        total = total[..., None] + np.arange(size) * stride
    return total


@functools.lru_cache(maxsize=1024)
def overlaps_itself(shape: Shape, strides: Shape) -> bool:
    """Return whether two elements share one place. The answer is exact."""
    if 0 in shape:
        return False
    reach = 0
    for stride, size in sorted((s, n) for s, n in zip(strides, shape, strict=True) if n > 1):
        if stride <= reach:
            count = math.prod(shape)
            if stride == 0 or count > extent(shape, strides):
                return True
            return np.unique(positions(shape, strides)).size < count
        reach += stride * (size - 1)
    return False


@dataclass(slots=True, weakref_slot=True, eq=False)
class Layout:
    """Where a tensor's elements lie in its storage. Never changed once made."""

    shape: Shape
    strides: Shape
    dtype: DType
    offset: int = 0
    #: The part of the offset that is traced or batched, as (index, stride) terms.
    shifts: tuple[tuple[Value, int], ...] = ()
    #: Dimensions of the storage that `vmap` levels hide, outermost level first, with their strides.
    mapped: tuple[tuple[VmapLevel, int], ...] = ()
    conj: bool = False
    neg: bool = False
    #: False after a view that strides cannot describe.
    strided: bool = True
    #: If the strides are those of a tensor with gaps whose elements alone the storage holds, as
    #: for a differentiated slice: that tensor's shape and strides. `strided` is then false.
    spread: tuple[Shape, Shape] | None = None
    #: For each entry of `mapped`, the layout of the argument as that level first showed it.
    examples: tuple[Layout, ...] = ()
    #: True only if the strides are known to be the contiguous ones. It spares a check.
    plain: bool = field(default=False, init=False)

    def viewed(self, shape: Sequence[int], strides: Sequence[int], shift: int = 0) -> Layout:
        """Return the layout of a view that starts `shift` elements further on."""
        return Layout(
            tuple(shape),
            tuple(strides),
            self.dtype,
            self.offset + shift,
            self.shifts,
            self.mapped,
            self.conj,
            self.neg,
            self.strided,
            self.spread,
            self.examples,
        )

    def but(self, **changes: Any) -> Layout:
        """Return a copy with some fields replaced."""
        return replace(self, **changes)

    @property
    def numel(self) -> int:
        """The number of elements."""
        return math.prod(self.shape)

    @property
    def nbytes(self) -> int:
        """The bytes in all elements."""
        return self.numel * self.dtype.itemsize

    @property
    def is_contiguous(self) -> bool:
        """Whether the elements lie in row-major order without gaps."""
        return self.plain or is_packed(self.shape, self.strides)

    @property
    def is_dense(self) -> bool:
        """Whether the elements lie without gaps or overlaps, in any order of dimensions."""
        return self.plain or is_packed(self.shape, self.strides, memory_order(self.strides))

    def physical(self) -> tuple[Shape, Shape]:
        """Return the shape and strides with the mapped dimensions in front."""
        sizes = tuple(level.size for level, _ in self.mapped)
        return sizes + self.shape, tuple(stride for _, stride in self.mapped) + self.strides

    def intersects(self, other: Layout) -> bool:
        """Return whether two views of one storage may share an element."""
        if self.shifts or other.shifts or self.dtype is not other.dtype:
            return True
        if not (self.strided and other.strided):
            return True
        mine, theirs = self.physical(), other.physical()
        if (
            self.offset + extent(*mine) <= other.offset
            or other.offset + extent(*theirs) <= self.offset
        ):
            return False
        return bool(
            np.isin(positions(*mine) + self.offset, positions(*theirs) + other.offset).any()
        )


_interned: weakref.WeakValueDictionary[Any, Layout] = weakref.WeakValueDictionary()


@functools.lru_cache(maxsize=4096)
def dense_layout(shape: Shape, numpy_dtype: np.dtype[Any], strides: Shape | None = None) -> Layout:
    """Return the layout of a new tensor, row-major by default. Equal ones are one object."""
    contiguous = dense_strides(shape)
    layout = Layout(
        shape, contiguous if strides is None else strides, dtypes.from_numpy(numpy_dtype)
    )
    layout.plain = layout.strides == contiguous
    return _interned.setdefault((shape, numpy_dtype, layout.strides), layout)


def view_strides(layout: Layout, shape: Shape) -> Shape | None:
    """Return the strides that show the same elements under another shape, if there are any."""
    if layout.plain or 0 in shape or not layout.shape:
        return layout.strides if shape == layout.shape else dense_strides(shape)
    # Each run of dimensions that is evenly spaced can be cut anew on its own.
    runs: list[list[int]] = []
    for size, stride in zip(reversed(layout.shape), reversed(layout.strides), strict=True):
        if runs and (size == 1 or stride == runs[-1][0] * runs[-1][1]):
            runs[-1][0] *= size
        else:
            runs.append([size, stride])
    strides: list[int] = []
    sizes = list(shape)
    for length, stride in runs:
        covered = 1
        while sizes and (covered < length or sizes[-1] == 1):
            strides.append(covered * stride)
            covered *= sizes.pop()
        if covered != length:
            return None
    return tuple(reversed(strides))


def pointwise_strides(shape: Shape, layouts: Sequence[Layout]) -> Shape:
    """Return the strides of an elementwise result: earlier operands decide the order first."""
    if all(layout.shape == shape for layout in layouts):
        if all(layout.is_contiguous for layout in layouts):
            return dense_strides(shape)
        if layouts[0].is_dense and all(each.strides == layouts[0].strides for each in layouts):
            return layouts[0].strides
    votes = []
    for layout in layouts:
        missing = len(shape) - len(layout.shape)
        pairs = zip(layout.shape, layout.strides, shape[missing:], strict=True)
        votes.append([0] * missing + [stride if n == full else 0 for n, stride, full in pairs])

    def compare(inner: int, outer: int) -> int:
        for strides in votes:
            if strides[inner] and strides[outer]:
                if strides[inner] != strides[outer]:
                    return _compare(strides[inner], strides[outer])
                if _compare(shape[inner], shape[outer]) > 0:
                    return 1
        return 0

    # An insertion sort, because dimensions that no operand orders must keep their places.
    innermost_first = list(reversed(range(len(shape))))
    for start in range(1, len(shape)):
        moving = start
        for other in reversed(range(start)):
            verdict = compare(innermost_first[other], innermost_first[moving])
            if verdict < 0:
                break
            if verdict > 0:
                innermost_first[other], innermost_first[moving] = (
                    innermost_first[moving],
                    innermost_first[other],
                )
                moving = other
    return dense_strides(shape, innermost_first[::-1])


def preserved_strides(layout: Layout) -> Shape:
    """Return the strides of a copy that keeps the order of its source's dimensions."""
    return layout.strides if layout.is_dense else pointwise_strides(layout.shape, [layout])
