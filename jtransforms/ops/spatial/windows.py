"""What operators on images and volumes share: sliding windows, argument checks, memory formats."""

from __future__ import annotations

import itertools
import operator
from collections.abc import Sequence
from typing import Any, NamedTuple

import jax

from jtransforms.base import shapes
from jtransforms.base.types import Shape
from jtransforms.core.primitive import Primitive
from jtransforms.dispatch.apply import evaluate
from jtransforms.tensors.devices import memory_format, suggested_format
from jtransforms.tensors.layout import dense_strides
from jtransforms.tensors.tensor import Tensor, wrap


class Slide(NamedTuple):
    """How a window moves along one dimension. Negative padding crops."""

    kernel: int
    stride: int
    dilation: int
    before: int
    after: int

    @property
    def reach(self) -> int:
        """The number of elements from a window's first tap to its last, inclusive."""
        return self.dilation * (self.kernel - 1) + 1

    def places(self, size: int) -> int:
        """Return how many windows fit along a dimension."""
        return (size + self.before + self.after - self.reach) // self.stride + 1


#: One slide for each of the last dimensions.
Window = tuple[Slide, ...]
#: The slide that leaves a dimension as it is.
WHOLE = Slide(1, 1, 1, 0, 0)


def output_size(window: Window, shape: Sequence[int]) -> Shape:
    """Return the number of windows along each of the last dimensions of `shape`."""
    return tuple(s.places(n) for s, n in zip(window, shape[-len(window) :], strict=True))


def is_padded(window: Window) -> bool:
    """Return whether a window adds to its input, or crops it."""
    return any(slide.before or slide.after for slide in window)


def taps_of(x: jax.Array, fill: Any, window: Window, spread: Shape = ()) -> list[jax.Array]:
    """Inside a kernel, return the first element of every window, then the second, and so on.

    `spread` moves the elements of each of those dimensions so far apart first.
    """
    slides = (WHOLE,) * (x.ndim - len(window)) + window
    steps = (1,) * (x.ndim - len(spread)) + spread
    x = jax.lax.pad(
        x, fill, [(s.before, s.after, n - 1) for s, n in zip(slides, steps, strict=True)]
    )
    spans = [size - s.reach + 1 for size, s in zip(x.shape, slides, strict=True)]
    return [
        jax.lax.slice(x, corner, [*map(operator.add, corner, spans)], [s.stride for s in slides])
        for corner in itertools.product(*(range(0, s.reach, s.dilation) for s in slides))
    ]


def per_dim(name: str, what: str, given: Any, rank: int, least: int = 1) -> Shape:
    """Read an argument that is one integer, or one for each spatial dimension."""
    sizes = shapes.as_ints(given)
    if len(sizes) not in (1, rank):
        raise RuntimeError(f"{name}: {what} must be one integer or {rank} of them, got {given}")
    if any(size < least for size in sizes):
        raise RuntimeError(f"{name}: {what} must be at least {least}, got {given}")
    return sizes * rank if len(sizes) == 1 else sizes


def read_window(
    name: str, rank: int, kernel_size: Any, stride: Any, padding: Any, dilation: Any
) -> Window:
    """Check PyTorch's four arguments, and gather them by dimension."""
    paddings = per_dim(name, "padding", padding, rank, 0)
    return tuple(
        map(
            Slide,
            per_dim(name, "kernel_size", kernel_size, rank),
            per_dim(name, "stride", stride, rank),
            per_dim(name, "dilation", dilation, rank),
            paddings,
            paddings,
        )
    )


def check_fits(name: str, window: Window, shape: Sequence[int]) -> None:
    """Refuse an input that has no room for one window."""
    if any(count < 1 for count in output_size(window, shape)):
        sizes = shape[-len(window) :]
        padded = tuple(n + s.before + s.after for s, n in zip(window, sizes, strict=True))
        raise RuntimeError(
            f"{name}: the kernel spans {tuple(s.reach for s in window)}, which is more than the "
            f"padded input size {padded}. Use a smaller kernel or more padding."
        )


def check_rank(name: str, input: Tensor, rank: int) -> None:
    """Refuse an input that is not channels and `rank` spatial dimensions, with or without a batch."""
    if input.ndim not in (rank + 1, rank + 2):
        raise RuntimeError(
            f"{name}: expected {rank + 1}D (unbatched) or {rank + 2}D (batched) input, "
            f"but got shape {tuple(input.shape)}"
        )


def check_filled(name: str, input: Tensor, rank: int) -> None:
    """Apply `check_rank`, and let no dimension but the batch be empty."""
    check_rank(name, input, rank)
    if 0 in input.shape[-rank - 1 :]:
        raise RuntimeError(
            f"{name}: only the batch dimension may be empty, got shape {tuple(input.shape)}"
        )


def refuse_dtype(name: str, input: Tensor) -> NotImplementedError:
    """Return the error for an element type that an operator does not take."""
    return NotImplementedError(
        f"{name} is not implemented for {input.dtype}. Convert the input with .float() first."
    )


def is_channels_last(tensor: Tensor) -> bool:
    """Return whether the strides of a batch of images or volumes put the channels innermost."""
    return suggested_format(tensor._layout) is not memory_format.contiguous_format


def formatted(value: Any, channels_last: bool, owned: bool = False) -> Tensor:
    """Make a new tensor in one of the two memory formats."""
    order = (0, *range(2, value.ndim), 1)
    return wrap(value, dense_strides(value.shape, order) if channels_last else None, owned=owned)


def apply_in_format(op: Primitive, input: Tensor, *others: Any, **static: Any) -> Tensor:
    """Run a primitive whose result is channels-last if `input` is."""
    result, is_new = evaluate(op, (input, *others), static)
    return formatted(result, is_channels_last(input), is_new)
