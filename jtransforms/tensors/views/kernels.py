"""The primitives that read views. Those that put the values back are in `inverses`."""

from __future__ import annotations

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jtransforms.base.types import Shape, Value
from jtransforms.core.primitive import primitive
from jtransforms.core.values import tangent_follows


class Cut(NamedTuple):
    """How a window narrows one dimension. A `size` of `None` picks one entry and drops it."""

    dim: int
    size: int | None
    step: int = 1

    @property
    def span(self) -> int:
        """How many entries lie between the first and the last one taken, inclusive."""
        return 1 if self.size is None else max((self.size - 1) * self.step + 1, 0)


def box_around(
    shape: Shape, starts: tuple[Value, ...], cuts: tuple[Cut, ...]
) -> tuple[Any, Any, Any]:
    """Return the corner, the sizes and the steps of the box around a window."""
    index_type = jnp.result_type(int)
    corner: list[Any] = [index_type.type(0)] * len(shape)
    spans, steps = list(shape), [1] * len(shape)
    for cut, start in zip(cuts, starts, strict=True):
        corner[cut.dim] = lax.convert_element_type(start, index_type)
        spans[cut.dim], steps[cut.dim] = cut.span, cut.step
    return corner, spans, steps


@tangent_follows
@primitive("window", linear=True)
def window_p(x: jax.Array, *starts: jax.Array, cuts: tuple[Cut, ...]) -> jax.Array:
    corner, spans, steps = box_around(x.shape, starts, cuts)
    box = lax.dynamic_slice(x, corner, spans, allow_negative_indices=False)
    if any(step > 1 for step in steps):
        box = lax.slice(box, [0] * x.ndim, spans, steps)
    return lax.squeeze(box, [cut.dim for cut in cuts if cut.size is None])


def _window_on_host(x: Any, *starts: Any, cuts: tuple[Cut, ...]) -> Any:
    index: list[Any] = [slice(None)] * x.ndim
    for cut, given in zip(cuts, starts, strict=True):
        start = min(max(int(given), 0), x.shape[cut.dim] - cut.span)  # as XLA clamps it
        index[cut.dim] = start if cut.size is None else slice(start, start + cut.span, cut.step)
    return x[tuple(index)]


window_p.on_host = _window_on_host


@tangent_follows
@primitive("diagonal", linear=True)
def diagonal_p(x: jax.Array, *, offset: int, dim1: int, dim2: int) -> jax.Array:
    moved = jnp.moveaxis(x, (dim1, dim2), (-2, -1))
    rows, columns = diagonal_indices(moved.shape, offset)
    if not rows.size:
        return jnp.zeros((*moved.shape[:-2], 0), x.dtype)
    return moved[..., rows, columns]


def diagonal_length(rows: int, columns: int, offset: int) -> int:
    """Return the number of entries on a diagonal."""
    return max(min(rows + min(offset, 0), columns - max(offset, 0)), 0)


def diagonal_indices(shape: Shape, offset: int) -> tuple[Any, Any]:
    """Return the rows and the columns of a diagonal of the last two dimensions."""
    steps = jnp.arange(diagonal_length(shape[-2], shape[-1], offset))
    return steps + max(-offset, 0), steps + max(offset, 0)


def sliding_indices(count: int, size: int, step: int) -> jax.Array:
    """Return the indices that `unfold` shows, one row a window."""
    return jnp.arange(count)[:, None] * step + jnp.arange(size)


@tangent_follows
@primitive("unfold", linear=True)
def unfold_p(x: jax.Array, *, dim: int, size: int, step: int) -> jax.Array:
    windows = sliding_indices((x.shape[dim] - size) // step + 1, size, step)
    return jnp.moveaxis(jnp.take(x, windows, dim, mode="clip"), dim + 1, -1)


def flat_places(offset: Any, shape: Shape, strides: Shape) -> jax.Array:
    """Return each element's place in the flat storage. An array `offset` covers leading dims."""
    offset = lax.convert_element_type(offset, jnp.result_type(int))
    places = lax.broadcast_in_dim(offset, shape, range(offset.ndim))
    for dim, stride in enumerate(strides):
        if shape[dim] > 1:
            places += lax.broadcasted_iota(places.dtype, shape, dim) * stride
    return places


@tangent_follows
@primitive("strided", linear=True)
def strided_p(flat: jax.Array, offset: jax.Array, *, shape: Shape, strides: Shape) -> jax.Array:
    if 0 in shape:
        return jnp.zeros(shape, flat.dtype)
    return flat.at[flat_places(offset, shape, strides)].get(
        mode="clip", wrap_negative_indices=False
    )


@primitive("shift_offset")
def shift_offset_p(
    offset: jax.Array, index: jax.Array, *, stride: int, divisor: int = 1
) -> jax.Array:
    return (offset + lax.convert_element_type(index, jnp.result_type(int)) * stride) // divisor


@primitive("wrap_index")
def wrap_index_p(index: jax.Array, *, size: int, length: int = 1) -> jax.Array:
    """An unchecked index is clamped here, so that a view's offset agrees with its window."""
    index = lax.convert_element_type(index, jnp.result_type(int)).reshape(())
    return jnp.clip(jnp.where(index < 0, index + size, index), 0, size - length)


@primitive("bitcast", differentiable=False)
def bitcast_p(x: jax.Array, *, dtype: np.dtype[Any]) -> jax.Array:
    return lax.stop_gradient(x).view(dtype)


@tangent_follows
@primitive("as_real", linear=True)
def as_real_p(x: jax.Array) -> jax.Array:
    return jnp.stack([x.real, x.imag], -1)


@tangent_follows
@primitive("as_complex", linear=True)
def as_complex_p(x: jax.Array) -> jax.Array:
    return lax.complex(x[..., 0], x[..., 1])


@tangent_follows
@primitive("negate", linear=True)
def negate_p(x: jax.Array) -> jax.Array:
    return lax.neg(x)
