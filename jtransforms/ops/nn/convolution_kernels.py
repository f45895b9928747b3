"""The three primitives of convolution, whose backward steps are each other.

An input is `(*models, batch, channels, *size)`, a weight `(*models, out channels, channels of a
group, *kernel)` and an output `(*models, batch, out channels, *size)`. The leading dimensions,
which `vmap` adds, index independent convolutions.
"""

from __future__ import annotations

import math
from typing import Any

import jax
import jax.numpy as jnp

from jtransforms.core import values
from jtransforms.core.primitive import primitive
from jtransforms.core.types import Shape, Value
from jtransforms.ops.contraction import precision
from jtransforms.ops.nn.windows import Window, output_size


def _by_xla(x: jax.Array, w: jax.Array, window: Window, groups: int) -> jax.Array:
    """Convolve with XLA's own operation, to which each model is a set of groups."""
    rank = len(window)
    models, (batch, channels, *size) = x.shape[: -rank - 2], x.shape[-rank - 2 :]
    count, filters, counts = math.prod(models), w.shape[-rank - 2], output_size(window, size)
    if 0 in x.shape or 0 in w.shape:  # spelled as a product, so that it can be transposed
        return jnp.broadcast_to(x.sum() * w.sum(), (*models, batch, filters, *counts)).astype(
            x.dtype
        )
    y = jax.lax.conv_general_dilated(
        jnp.moveaxis(x, len(models), 0).reshape(batch, count * channels, *size),
        w.reshape(count * filters, *w.shape[-rank - 1 :]),
        window_strides=[slide.stride for slide in window],
        padding=[(slide.before, slide.after) for slide in window],
        rhs_dilation=[slide.dilation for slide in window],
        feature_group_count=count * groups,
        precision=precision(),
    )
    return jnp.moveaxis(y.reshape(batch, *models, filters, *counts), 0, len(models))


@primitive("convolve", multilinear=True)
def convolve_p(x: jax.Array, w: jax.Array, *, window: Window, groups: int) -> jax.Array:
    return _by_xla(x, w, window, groups)


@primitive("convolve_to_input", multilinear=True)
def to_input_p(
    y: jax.Array, w: jax.Array, *, window: Window, groups: int, size: Shape
) -> jax.Array:
    """The transpose of `convolve_p` in its input, which has the given spatial size."""
    rank = len(window)
    x = jax.ShapeDtypeStruct((*y.shape[: -rank - 1], w.shape[-rank - 1] * groups, *size), y.dtype)
    result: jax.Array = jax.linear_transpose(lambda x: _by_xla(x, w, window, groups), x)(y)[0]
    return result


@primitive("convolve_to_weight", multilinear=True)
def to_weight_p(x: jax.Array, y: jax.Array, *, window: Window, groups: int) -> jax.Array:
    """The transpose of `convolve_p` in its weight."""
    axis = -len(window) - 1
    shape = (*x.shape[: axis - 1], y.shape[axis], x.shape[axis] // groups)
    w = jax.ShapeDtypeStruct((*shape, *(slide.kernel for slide in window)), x.dtype)
    result: jax.Array = jax.linear_transpose(lambda w: _by_xla(x, w, window, groups), w)(y)[0]
    return result


def _convolve_vjp(operands: Any, cotangents: Any, wanted: Any, **static: Any) -> list[Value]:
    (x, w), (g,) = operands, cotangents
    size = x.shape[-len(static["window"]) :]
    return [
        to_input_p(g, values.conj(w), **static, size=size) if wanted[0] else None,
        to_weight_p(values.conj(x), g, **static) if wanted[1] else None,
    ]


def _to_input_vjp(
    operands: Any, cotangents: Any, wanted: Any, *, size: Shape, **static: Any
) -> list[Value]:
    (y, w), (g,) = operands, cotangents
    return [
        convolve_p(g, values.conj(w), **static) if wanted[0] else None,
        to_weight_p(g, values.conj(y), **static) if wanted[1] else None,
    ]


def _to_weight_vjp(operands: Any, cotangents: Any, wanted: Any, **static: Any) -> list[Value]:
    (x, y), (g,) = operands, cotangents
    size = x.shape[-len(static["window"]) :]
    return [
        to_input_p(values.conj(y), g, **static, size=size) if wanted[0] else None,
        convolve_p(values.conj(x), g, **static) if wanted[1] else None,
    ]


convolve_p.vjp = _convolve_vjp
to_input_p.vjp = _to_input_vjp
to_weight_p.vjp = _to_weight_vjp
