"""`Segments`: reductions over the rows of each component, or over those of all."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

from jtransforms.base import dtypes
from jtransforms.base.dtypes import DType
from jtransforms.base.types import Value
from jtransforms.dispatch.apply import apply
from jtransforms.dispatch.operator import Operand
from jtransforms.nested.jagged import JaggedTensor
from jtransforms.nested.kernels import reduce_rows_p, scan_rows_p
from jtransforms.nested.rows import NOWHERE, repeat_rows, take_rows
from jtransforms.nested.tables import derive
from jtransforms.ops.basics.type_info import finfo, iinfo
from jtransforms.ops.indexing.masking import lined_up
from jtransforms.ops.pointwise.choosing import where
from jtransforms.tensors.devices import memory_format
from jtransforms.tensors.tensor import Tensor, wrap


def _last_rows(xp: Any, starts: Any, sizes: Any) -> Any:
    return xp.where(sizes > 0, starts + sizes - 1, NOWHERE)


def _total(xp: Any, sizes: Any) -> Any:
    return xp.sum(sizes, keepdims=True)


def bound_of(dtype: DType, kind: str) -> Any:
    """Return the finite value that `amax` or `amin` gives for an empty component."""
    if dtype is dtypes.bool:
        return kind == "amin"
    info: Any = finfo(dtype) if dtype.is_floating_point else iinfo(dtype)
    return info.min if kind == "amax" else info.max


class Segments:
    """Reduces tensors shaped like a jagged tensor's rows-first buffer.

    A result keeps its rank, with the components, or 1 for them all, in place of the rows.

    Args:
        like: The jagged tensor.
        dims: The dimensions to reduce, in its terms. They include the ragged one.
    """

    def __init__(self, like: JaggedTensor, dims: Sequence[int]) -> None:
        self.like, self.rows, self.dims = like, like._rows, dims
        self.is_whole = 0 in dims
        #: The regular dimensions to reduce, as those of the rows-first buffer.
        self.axes = tuple(d if d < like._dim else d - 1 for d in dims if d not in (0, like._dim))

    def data(self) -> Tensor:
        """Return the rows-first buffer, with zeros as padding."""
        return self.rows.masked(self.like._rows_first())

    def sizes(self, rank: int) -> Tensor:
        """Return how many elements go into each result."""
        sizes: Value = self.rows.sizes()
        sizes = derive(_total, sizes) if self.is_whole else sizes
        across = math.prod(self.like._rows_first().size(axis) for axis in self.axes)
        counts = lined_up(wrap(sizes), 0, rank)
        return counts if across == 1 else counts * across

    def _reduce(self, x: Tensor, kind: str, neutral: Operand) -> Tensor:
        if self.is_whole:
            x, axes = self.rows.masked(x, neutral), (0, *self.axes)
            result: Tensor = getattr(x, kind)(axes, keepdim=True)
            return result
        x = getattr(x, kind)(self.axes, keepdim=True) if self.axes else x
        return apply(reduce_rows_p, x, self.rows.owners(), count=self.rows.count, kind=kind)

    def sum(self, x: Tensor) -> Tensor:
        """Add up numbers, which are not Boolean."""
        return self._reduce(x, "sum", 0).to(x.dtype)

    def mean(self, x: Tensor) -> Tensor:
        """Average. An empty component gives NaN, which no derivative passes through."""
        sizes = self.sizes(x.ndim)
        return where(sizes > 0, self.sum(x) / sizes.clamp_min(1), math.nan)

    def extreme(self, x: Tensor, kind: str) -> Tensor:
        """Take `amax` or `amin`."""
        if x.dtype is dtypes.bool:
            return self.extreme(x.to(dtypes.uint8), kind) != 0
        bound = bound_of(x.dtype, kind)
        neutral = math.copysign(math.inf, bound) if x.dtype.is_floating_point else bound
        if not self.rows.capacity:
            return self.sum(x).add(bound)
        return where(self.sizes(x.ndim) > 0, self._reduce(x, kind, neutral), bound)

    def prod(self, x: Tensor) -> Tensor:
        """Multiply."""
        x = self.rows.masked(x, 1)
        for axis in (0, *self.axes) if self.is_whole else self.axes:
            x = x.prod(axis, keepdim=True, dtype=x.dtype)
        if self.is_whole:
            return x
        last = derive(_last_rows, self.rows.starts(), self.rows.sizes())
        products = take_rows(self.scan(x, "prod"), last)
        return where(lined_up(wrap(self.rows.sizes()), 0, x.ndim) > 0, products, 1).to(x.dtype)

    def scan(self, x: Tensor, kind: str) -> Tensor:
        """Accumulate a `sum` or a `prod` along each component's rows."""
        return apply(scan_rows_p, x, self.rows.owners(), kind=kind) if len(x) else x.clone()

    def spread(self, reduced: Tensor) -> Tensor:
        """Give each row the result of its component. Padding gets zeros."""
        if self.is_whole:
            return self.rows.masked(reduced)
        return repeat_rows(reduced, self.rows.owners())

    def finish(self, reduced: Tensor, keepdim: bool) -> Tensor:
        """Give a result the dimensions that the caller expects."""
        kept = reduced.unsqueeze(self.like._dim)
        return (kept if keepdim else kept.squeeze(tuple(self.dims))).clone(
            memory_format=memory_format.contiguous_format
        )
