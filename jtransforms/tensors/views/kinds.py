"""The primitive views. Each is a function of values, a rule for its layout, and an inverse."""

from __future__ import annotations

from collections.abc import Callable, Hashable
from typing import Any, TypeVar

import numpy as np

from jtransforms.base import dtypes
from jtransforms.base.types import Shape, Value
from jtransforms.core import checks, values
from jtransforms.core.rebatch import add_batch_p
from jtransforms.core.state import state
from jtransforms.tensors.layout import Layout, overlaps_itself, view_strides
from jtransforms.tensors.views import kernels
from jtransforms.tensors.views.kernels import Cut

F = TypeVar("F", bound=Callable[..., Any])

#: The library's own views, by name.
VIEWS: dict[str, View] = {}


class View:
    """One kind of view.

    All three functions take the view's state (offsets, which may be traced or batched) by
    position and its static arguments by keyword.

    Args:
        name: Names the view in errors and graphs.
        forward: `forward(base, ...)` gives the view's value.
        geometry: `geometry(layout, ...)` gives the view's layout, or raises if there is none.
        can_overlap: Whether the view may show one element of its base more than once.
    """

    #: `inverse(base, view, ...)` gives the base with the view's values put back.
    #: That of a view which shows only part of its base is a primitive, the view's scatter.
    inverse: Any = None

    def __init__(
        self,
        name: str,
        forward: Callable[..., Value],
        geometry: Callable[..., Layout],
        *,
        can_overlap: bool = False,
    ) -> None:
        self.name = name
        self.forward = forward
        self.geometry = geometry
        self.can_overlap = can_overlap

    def __repr__(self) -> str:
        return f"<view {self.name}>"

    def __call__(self, *offsets: Value, **static: Any) -> Step:
        """Return one step of a chain."""
        return Step(self, offsets, static)


class Step:
    """A view with its arguments. Never changed once it is in a chain."""

    __slots__ = ("output_index", "overlapping", "state", "static", "view")

    def __init__(
        self,
        view: View,
        offsets: tuple[Value, ...],
        static: dict[str, Any],
        overlapping: bool = False,
        output_index: int | None = None,
    ) -> None:
        self.view = view
        self.state = offsets
        self.static = static
        #: Whether the result shows an element twice, so that the inverse cannot be used.
        self.overlapping = overlapping
        #: Which output of `split`, `unbind` and the like this is.
        self.output_index = output_index

    def structure(self) -> Hashable:
        """Return everything but the state, as a cache key."""
        return self.view, len(self.state), tuple(self.static.items()), self.overlapping

    def layout_after(self, layout: Layout) -> Layout:
        """Return the view's layout, and note whether it overlaps itself."""
        result = self.view.geometry(layout, *self.state, **self.static)
        if self.view.can_overlap:
            self.overlapping = overlaps_itself(*result.physical())
        return result


def inverse_of(view: View) -> Callable[[F], F]:
    """Register the decorated function as a view's inverse."""

    def register(inverse: F) -> F:
        view.inverse = inverse
        return inverse

    return register


def _view(
    forward: Callable[..., Value], *, can_overlap: bool = False
) -> Callable[[Callable[..., Layout]], View]:
    def declare(geometry: Callable[..., Layout]) -> View:
        name = geometry.__name__
        VIEWS[name] = View(name, forward, geometry, can_overlap=can_overlap)
        return VIEWS[name]

    return declare


@_view(kernels.window_p)
def window(layout: Layout, *starts: Value, cuts: tuple[Cut, ...]) -> Layout:
    """Slices and selects any number of dimensions at once. The cuts are in ascending order."""
    shape, strides = list(layout.shape), list(layout.strides)
    shift, shifts = 0, layout.shifts
    for (dim, size, step), start in zip(reversed(cuts), reversed(starts), strict=True):
        if type(start) is int:
            shift += start * strides[dim]
        else:
            shifts += ((start, strides[dim]),)
        if size is None:
            del shape[dim], strides[dim]
        else:
            shape[dim], strides[dim] = size, strides[dim] * step
    result = layout.viewed(shape, strides, shift)
    result.shifts = shifts
    return result


@_view(values.reshape)
def reshape(layout: Layout, *, shape: Shape) -> Layout:
    """Shows the same elements in the same order under another shape."""
    strides = view_strides(layout, shape)
    if strides is None:
        raise RuntimeError(
            f"view: size {shape} is not compatible with a tensor of shape {layout.shape} and "
            f"strides {layout.strides}. Use .reshape(...) instead."
        )
    result = layout.viewed(shape, strides)
    result.plain = layout.plain
    return result


@_view(values.permute)
def permute(layout: Layout, *, dims: Shape) -> Layout:
    """Reorders dimensions."""
    return layout.viewed([layout.shape[d] for d in dims], [layout.strides[d] for d in dims])


@_view(values.expand, can_overlap=True)
def expand(layout: Layout, *, shape: Shape) -> Layout:
    """Repeats dimensions of size 1, and adds leading ones."""
    added = len(shape) - len(layout.shape)
    kept = zip(layout.shape, layout.strides, shape[added:], strict=True)
    strides = [stride if old == new else 0 for old, stride, new in kept]
    for dim in reversed(range(added)):
        strides.insert(0, shape[dim + 1] * strides[0] if shape[dim] == 1 and strides else 0)
    return layout.viewed(shape, strides)


@_view(kernels.diagonal_p)
def diagonal(layout: Layout, *, offset: int, dim1: int, dim2: int) -> Layout:
    """Replaces two dimensions by one of their diagonals, as the last dimension."""
    shape, strides = layout.shape, layout.strides
    length = kernels.diagonal_length(shape[dim1], shape[dim2], offset)
    rest = [dim for dim in range(len(shape)) if dim not in (dim1, dim2)]
    return layout.viewed(
        [*(shape[dim] for dim in rest), length],
        [*(strides[dim] for dim in rest), strides[dim1] + strides[dim2]],
        abs(offset) * strides[dim2 if offset > 0 else dim1] if length else 0,
    )


@_view(kernels.unfold_p, can_overlap=True)
def unfold(layout: Layout, *, dim: int, size: int, step: int) -> Layout:
    """Slides a window along one dimension, and shows its contents as the last dimension."""
    shape, strides = [*layout.shape, size], [*layout.strides, layout.strides[dim]]
    shape[dim], strides[dim] = (shape[dim] - size) // step + 1, strides[dim] * step
    return layout.viewed(shape, strides)


@_view(kernels.strided_p, can_overlap=True)
def strided(layout: Layout, offset: Value, *, shape: Shape, strides: Shape) -> Layout:
    """Shows any strided part of a flat storage."""
    if type(offset) is int:
        return layout.viewed(shape, strides, offset)
    return layout.viewed(shape, strides).but(shifts=(*layout.shifts, (offset, 1)))


def offset_value(layout: Layout) -> Value:
    """Return the whole storage offset: an integer, or a value if it is traced or batched."""
    offset: Value = layout.offset
    for index, stride in layout.shifts:
        offset = kernels.shift_offset_p(offset, index, stride=stride)
    return offset


def _rescaled(name: str, layout: Layout, dtype: dtypes.DType, keep: int) -> Layout:
    """Count strides and offset in elements of another type, for the first `keep` dimensions."""
    old, new = layout.dtype.itemsize, dtype.itemsize
    spaced = [s for s, n in zip(layout.strides[:keep], layout.shape, strict=False) if n > 1]
    if any(n * old % new for n in (layout.offset, *spaced, *(s for _, s in layout.mapped))):
        raise RuntimeError(
            f"{name}: offset {layout.offset} and strides {layout.strides} must be divisible by "
            f"{new // old} to view {layout.dtype} as {dtype}. Call .clone() first."
        )
    shifts = []
    for index, stride in layout.shifts:
        if stride * old % new == 0:
            shifts.append((index, stride * old // new))
            continue
        message = f"{name}: the storage offset must be divisible by {new // old}"
        moved = kernels.shift_offset_p(0, index, stride=stride)
        checks.check(moved, lambda offset: offset % (new // old) != 0, RuntimeError, message)
        shifts.append((kernels.shift_offset_p(0, moved, stride=1, divisor=new // old), 1))
    return layout.but(
        shape=layout.shape[:keep],
        strides=tuple(stride * old // new for stride in layout.strides[:keep]),
        dtype=dtype,
        offset=layout.offset * old // new,
        shifts=tuple(shifts),
        mapped=tuple((level, stride * old // new) for level, stride in layout.mapped),
    )


@_view(kernels.bitcast_p)
def bitcast(layout: Layout, *, dtype: np.dtype[Any]) -> Layout:
    """Reads the same bytes as another type, resizing the last dimension."""
    target = dtypes.from_numpy(dtype)
    old, new = layout.dtype.itemsize, target.itemsize
    if layout.conj or layout.neg:
        raise RuntimeError("view: call .resolve_conj() or .resolve_neg() before changing the dtype")
    if old == new:
        return layout.but(dtype=target)
    if not layout.shape or layout.strides[-1] != 1 or layout.shape[-1] * old % new:
        raise RuntimeError(
            f"view: to view {layout.dtype} as {target}, the last dimension must have stride 1 and "
            f"a fitting size; got shape {layout.shape} and strides {layout.strides}"
        )
    rest = _rescaled("view", layout, target, len(layout.shape) - 1)
    return rest.viewed((*rest.shape, layout.shape[-1] * old // new), (*rest.strides, 1))


@_view(kernels.as_real_p)
def as_real(layout: Layout) -> Layout:
    """Shows complex numbers as pairs along a new last dimension."""
    if not layout.dtype.is_complex:
        raise RuntimeError(f"view_as_real: expected a complex tensor, got {layout.dtype}")
    if layout.conj:
        raise RuntimeError("view_as_real: call .resolve_conj() on a conjugated view first")
    rest = _rescaled("view_as_real", layout, layout.dtype.to_real(), len(layout.shape))
    return rest.viewed((*rest.shape, 2), (*rest.strides, 1))


@_view(kernels.as_complex_p)
def as_complex(layout: Layout) -> Layout:
    """Shows pairs along the last dimension as complex numbers."""
    if layout.dtype not in (dtypes.float32, dtypes.float64):
        raise RuntimeError(f"view_as_complex: expected float32 or float64, got {layout.dtype}")
    if layout.shape[-1:] != (2,) or layout.strides[-1] != 1:
        raise RuntimeError(
            "view_as_complex: the last dimension must have size 2 and stride 1; got shape "
            f"{layout.shape} and strides {layout.strides}"
        )
    return _rescaled("view_as_complex", layout, layout.dtype.to_complex(), len(layout.shape) - 1)


@_view(values.conj_p)
def conj(layout: Layout) -> Layout:
    """Conjugates on every read and write."""
    return layout.but(conj=not layout.conj)


@_view(kernels.negate_p)
def neg(layout: Layout) -> Layout:
    """Negates on every read and write."""
    return layout.but(neg=not layout.neg)


@_view(add_batch_p)
def batch(layout: Layout, *, depth: int, dim: int) -> Layout:
    """Hides a dimension as the batch of a `vmap` level."""
    shape, strides = layout.shape, layout.strides
    example = layout.but(
        shape=shape[:dim] + shape[dim + 1 :],
        strides=strides[:dim] + strides[dim + 1 :],
        mapped=(*layout.mapped, (state.levels[depth], strides[dim])),
    )
    return example.but(examples=(*layout.examples[: len(layout.mapped)], example))
