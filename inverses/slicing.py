"""The scatters: inverses of the views that show part of their base. They leave the rest as it was."""

from __future__ import annotations

from typing import Any

import jax
import jax.numpy as jnp
from jax import lax

from jtransforms.base.types import Shape, Value
from jtransforms.core import values
from jtransforms.core.primitive import primitive
from jtransforms.tensors.views import kinds as views
from jtransforms.tensors.views.kernels import (
    Cut,
    box_around,
    diagonal_indices,
    flat_places,
    sliding_indices,
    window_p,
)
from jtransforms.tensors.views.kinds import inverse_of


@inverse_of(views.window)
@primitive("window_scatter", linear=True)
def window_scatter_p(
    base: jax.Array, view: jax.Array, *starts: jax.Array, cuts: tuple[Cut, ...]
) -> jax.Array:
    corner, spans, steps = box_around(base.shape, starts, cuts)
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


@inverse_of(views.diagonal)
@primitive("diagonal_scatter", linear=True)
def diagonal_scatter_p(
    base: jax.Array, view: jax.Array, *, offset: int, dim1: int, dim2: int
) -> jax.Array:
    moved = jnp.moveaxis(base, (dim1, dim2), (-2, -1))
    rows, columns = diagonal_indices(moved.shape, offset)
    moved = moved.at[..., rows, columns].set(view, unique_indices=True, indices_are_sorted=True)
    return jnp.moveaxis(moved, (-2, -1), (dim1, dim2))


@inverse_of(views.unfold)
@primitive("unfold_scatter", linear=True)
def unfold_scatter_p(
    base: jax.Array, view: jax.Array, *, dim: int, size: int, step: int
) -> jax.Array:
    index = (*[slice(None)] * dim, sliding_indices(view.shape[dim], size, step))
    return base.at[index].set(jnp.moveaxis(view, -1, dim + 1))


@inverse_of(views.strided)
@primitive("strided_scatter", linear=True)
def strided_scatter_p(
    flat: jax.Array, view: jax.Array, offset: jax.Array, *, shape: Shape, strides: Shape
) -> jax.Array:
    return flat.at[flat_places(offset, shape, strides)].set(view, wrap_negative_indices=False)
