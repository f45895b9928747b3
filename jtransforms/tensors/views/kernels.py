"""The primitives that read views, and those that put a view's values back."""

from __future__ import annotations

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jtransforms.base.types import Shape, Value
from jtransforms.core import values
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


def _box(shape: Shape, starts: tuple[Value, ...], cuts: tuple[Cut, ...]) -> tuple[Any, Any, Any]:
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
    corner, spans, steps = _box(x.shape, starts, cuts)
    box = lax.dynamic_slice(x, corner, spans, allow_negative_indices=False)
    if any(step > 1 for step in steps):
        box = lax.slice(box, [0] * x.ndim, spans, steps)
    return lax.squeeze(box, [cut.dim for cut in cuts if cut.size is None])


@primitive("window_scatter", linear=True)
def window_scatter_p(
    base: jax.Array, view: jax.Array, *starts: jax.Array, cuts: tuple[Cut, ...]
) -> jax.Array:
    corner, spans, steps = _box(base.shape, starts, cuts)
    box = lax.expand_dims(view, [cut.dim for cut in cuts if cut.size is None])
    if any(step > 1 for step in steps):
        gaps = [(0, 0, step - 1) for step in steps]
        taken = lax.pad(jnp.ones(box.shape, bool), False, gaps)
        old = lax.dynamic_slice(base, corner, spans, allow_negative_indices=False)
        box = lax.select(taken, lax.pad(box, jnp.zeros((), box.dtype), gaps), old)
    return lax.dynamic_update_slice(base, box, corner, allow_negative_indices=False)


def _window_vjp(operands: Any, cotangents: Any, wanted: Any, **static: Any) -> tuple[Value]:
    (base, *starts), (part,) = operands, cotangents
    return (window_scatter_p(values.zeros_like(base), part, *starts, **static),)


def _window_scatter_vjp(operands: Any, cotangents: Any, wanted: Any, **static: Any) -> Any:
    (_, view, *starts), (cotangent,) = operands, cotangents
    inside = window_p(cotangent, *starts, **static) if wanted[1] else None
    if not wanted[0]:
        return None, inside
    return window_scatter_p(cotangent, values.zeros_like(view), *starts, **static), inside


window_p.vjp = _window_vjp
window_scatter_p.vjp = _window_scatter_vjp
window_scatter_p.takes_donation = True


@tangent_follows
@primitive("diagonal", linear=True)
def diagonal_p(x: jax.Array, *, offset: int, dim1: int, dim2: int) -> jax.Array:
    moved = jnp.moveaxis(x, (dim1, dim2), (-2, -1))
    rows, columns = _diagonal_indices(moved.shape, offset)
    if not rows.size:
        return jnp.zeros((*moved.shape[:-2], 0), x.dtype)
    return moved[..., rows, columns]


@primitive("diagonal_scatter", linear=True)
def diagonal_scatter_p(
    base: jax.Array, view: jax.Array, *, offset: int, dim1: int, dim2: int
) -> jax.Array:
    moved = jnp.moveaxis(base, (dim1, dim2), (-2, -1))
    rows, columns = _diagonal_indices(moved.shape, offset)
    moved = moved.at[..., rows, columns].set(view, unique_indices=True, indices_are_sorted=True)
    return jnp.moveaxis(moved, (-2, -1), (dim1, dim2))


def diagonal_length(rows: int, columns: int, offset: int) -> int:
    """Return the number of entries on a diagonal."""
    return max(min(rows + min(offset, 0), columns - max(offset, 0)), 0)


def _diagonal_indices(shape: Shape, offset: int) -> tuple[Any, Any]:
    steps = np.arange(diagonal_length(shape[-2], shape[-1], offset))
    return steps + max(-offset, 0), steps + max(offset, 0)


def _windows(count: int, size: int, step: int) -> jax.Array:
    return jnp.arange(count)[:, None] * step + jnp.arange(size)


@tangent_follows
@primitive("unfold", linear=True)
def unfold_p(x: jax.Array, *, dim: int, size: int, step: int) -> jax.Array:
    windows = _windows((x.shape[dim] - size) // step + 1, size, step)
    return jnp.moveaxis(jnp.take(x, windows, dim, mode="clip"), dim + 1, -1)


@primitive("unfold_scatter", linear=True)
def unfold_scatter_p(
    base: jax.Array, view: jax.Array, *, dim: int, size: int, step: int
) -> jax.Array:
    index = (*[slice(None)] * dim, _windows(view.shape[dim], size, step))
    return base.at[index].set(jnp.moveaxis(view, -1, dim + 1))


def _places(offset: Any, shape: Shape, strides: Shape) -> jax.Array:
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
    return flat.at[_places(offset, shape, strides)].get(mode="clip", wrap_negative_indices=False)


@primitive("strided_scatter", linear=True)
def strided_scatter_p(
    flat: jax.Array, view: jax.Array, offset: jax.Array, *, shape: Shape, strides: Shape
) -> jax.Array:
    return flat.at[_places(offset, shape, strides)].set(view, wrap_negative_indices=False)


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
