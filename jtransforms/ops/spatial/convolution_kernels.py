"""The three primitives of convolution, whose backward steps are each other.

An input is `(*models, batch, channels, *size)`, a weight `(*models, out channels, channels of a
group, *kernel)` and an output `(*models, batch, out channels, *size)`. The leading dimensions,
which `vmap` adds, index independent convolutions.
"""

from __future__ import annotations

import functools
import math
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp

from jtransforms.base.types import Shape, Value
from jtransforms.core import values
from jtransforms.core.primitive import primitive
from jtransforms.core.values import widened
from jtransforms.ops.spatial import convolution_patches as patches
from jtransforms.ops.spatial import convolution_taps as taps
from jtransforms.ops.spatial.windows import Slide, Window, is_padded, output_size
from jtransforms.xla.compile import precision

#: With more elements than this, one example's patches are too far from fitting in the cache.
_MAX_PATCH_ELEMENTS = 2**21
#: For an unpadded input, XLA builds all the patches at once, which is slow above this many elements.
_MAX_UNTILED_ELEMENTS = 2**22
#: With no more windows than this, XLA's reordering of the weights costs more than the patches.
_FEW_WINDOWS = 64


def _is_cpu() -> bool:
    return jax.default_backend() == "cpu"


def _by_xla(
    x: jax.Array, w: jax.Array, window: Window, groups: int, spread: Shape | None = None
) -> jax.Array:
    """Convolve for one model. `spread` moves the input's elements apart first."""
    convolve = functools.partial(
        jax.lax.conv_general_dilated,
        window_strides=[slide.stride for slide in window],
        padding=[(slide.before, slide.after) for slide in window],
        lhs_dilation=spread,
        rhs_dilation=[slide.dilation for slide in window],
        feature_group_count=groups,
        precision=precision(),
    )
    if not _is_cpu():
        return convolve(x, w)
    # Only this order has a fast CPU kernel, and inside a loop XLA does not change to it by itself.
    size = "DHW"[-len(window) :]
    numbers = f"N{size}C", f"{size}IO", f"N{size}C"
    y = convolve(
        jnp.moveaxis(x, 1, -1), jnp.moveaxis(w, (0, 1), (-1, -2)), dimension_numbers=numbers
    )
    return jnp.moveaxis(y, -1, 1)


def _to_weight_by_xla(x: jax.Array, y: jax.Array, window: Window, groups: int) -> jax.Array:
    """Correlate one model's inputs with its outputs."""
    examples, channels, *size = x.shape
    kernel = [slide.kernel for slide in window]
    if not _is_cpu():
        like = jax.ShapeDtypeStruct((y.shape[1], channels // groups, *kernel), x.dtype)
        w: jax.Array = jax.linear_transpose(lambda w: _by_xla(x, w, window, groups), like)(y)[0]
        return w
    # Examples and channels trade places, and so do strides and dilations.
    x = jnp.moveaxis(x.reshape(examples, groups, channels // groups, *size), (0, 2), (2, 0))
    traded = tuple(
        Slide(m, s.dilation, s.stride, s.before, (m - 1) * s.stride + s.reach - n - s.before)
        for s, n, m in zip(window, size, y.shape[2:], strict=True)
    )
    x = x.reshape(channels // groups, groups * examples, *size)
    return _by_xla(x, y.swapaxes(0, 1), traded, groups).swapaxes(0, 1)


def _is_tunable(x: Shape) -> bool:
    """Return whether the program is for a CPU, and the sizes are known rather than symbolic."""
    return _is_cpu() and all(type(size) is int for size in x)


def prefers_patches(x: Shape, window: Window, groups: int, is_to_weight: bool) -> bool:
    """Return whether patches beat XLA's own convolution, for an input with one leading dimension."""
    if not _is_tunable(x) or (elements := patches.patch_elements(x, window)) > _MAX_PATCH_ELEMENTS:
        return False
    models, examples, channels = x[:3]
    if is_to_weight:
        return models > 1 or groups > 1
    is_depthwise = channels == groups > 1
    return (
        is_depthwise
        or (
            not is_padded(window)
            and examples * elements > _MAX_UNTILED_ELEMENTS
            and jax.device_count() == 1
        )
        or (models > 1 and examples * math.prod(output_size(window, x)) <= _FEW_WINDOWS)
    )


def _each_model(
    kernel: Callable[..., jax.Array], a: jax.Array, b: jax.Array, shape: Shape
) -> jax.Array:
    """Run a kernel that takes one leading dimension, and gives each model a result of `shape`."""
    models = a.shape[: -len(shape)]
    if any(size == 0 for size in (*a.shape, *b.shape)):
        return jnp.zeros((*models, *shape), a.dtype)
    operands = [x.reshape(math.prod(models), *x.shape[len(models) :]) for x in (a, b)]
    if _is_cpu():  # where sums of 16-bit floats would stay that narrow
        operands = [widened(x) for x in operands]
    return kernel(*operands).reshape(*models, *shape).astype(a.dtype)


def _convolve(
    x: jax.Array, w: jax.Array, window: Window, groups: int, spread: Shape | None = None
) -> jax.Array:
    if _is_tunable(x.shape) and taps.is_depthwise(x.shape[2], w.shape[1], window, groups):
        return taps.depthwise(x, w, window, spread)
    if x.dtype.kind in "iu":  # cuDNN has no such convolution
        gaps = [(0, 0, n - 1) for n in (1, 1, 1, *(spread or [1] * len(window)))]
        return patches.convolve(jax.lax.pad(x, jnp.zeros((), x.dtype), gaps), w, window, groups)
    if spread is None and prefers_patches(x.shape, window, groups, is_to_weight=False):
        return patches.convolve(x, w, window, groups)
    together = patches.over_models(lambda x, w: _by_xla(x, w, window, groups, spread))
    if not _is_tunable(x.shape):
        return together(x, w)
    # To XLA, the models of one tile are groups, which it is slow at when they are large.
    cost = math.prod(x.shape[1:]) * math.prod(w.shape[3:])
    return patches.map_tiles(together, patches.tile_size(len(x), cost), x, w)


@primitive("convolve", multilinear=True)
def convolve_p(x: jax.Array, w: jax.Array, *, window: Window, groups: int) -> jax.Array:
    axis = -len(window) - 2
    shape = (x.shape[axis], w.shape[axis], *output_size(window, x.shape))
    return _each_model(lambda x, w: _convolve(x, w, window, groups), x, w, shape)


@primitive("convolve_to_input", multilinear=True)
def to_input_p(
    y: jax.Array, w: jax.Array, *, window: Window, groups: int, size: Shape
) -> jax.Array:
    """The transpose of `convolve_p` in its input, which has the given spatial size.

    It convolves `y`, with its elements a stride apart, with the mirrored weight. `linear_transpose`
    would give the same, but not for integers, and not in tiles.
    """
    rank = len(window)
    strides = tuple(slide.stride for slide in window)
    mirrored = tuple(
        s._replace(
            stride=1, before=s.reach - 1 - s.before, after=n + s.before - 1 - (m - 1) * s.stride
        )
        for s, n, m in zip(window, size, y.shape[-rank:], strict=True)
    )

    def kernel(y: jax.Array, w: jax.Array) -> jax.Array:
        models, filters, channels, *kernel = w.shape
        w = w.reshape(models, groups, filters // groups, channels, *kernel).swapaxes(2, 3)
        w = jnp.flip(
            w.reshape(models, groups * channels, filters // groups, *kernel), range(3, w.ndim - 1)
        )
        return _convolve(y, w, mirrored, groups, strides if max(strides) > 1 else None)

    return _each_model(kernel, y, w, (y.shape[-rank - 2], w.shape[-rank - 1] * groups, *size))


@primitive("convolve_to_weight", multilinear=True)
def to_weight_p(x: jax.Array, y: jax.Array, *, window: Window, groups: int) -> jax.Array:
    """The transpose of `convolve_p` in its weight."""
    axis = -len(window) - 1
    shape = (y.shape[axis], x.shape[axis] // groups, *(slide.kernel for slide in window))

    def kernel(x: jax.Array, y: jax.Array) -> Any:
        if _is_tunable(x.shape) and groups == 1 and all(slide.kernel == 1 for slide in window):
            return taps.single_to_weight(x, y, window)
        if _is_tunable(x.shape) and taps.is_depthwise(x.shape[2], y.shape[2], window, groups):
            return taps.depthwise_to_weight(x, y, window)
        if _is_tunable(x.shape) and groups == 1 and taps.has_long_sums(x.shape, y.shape, window):
            return taps.dense_to_weight(x, y, window)
        if prefers_patches(x.shape, window, groups, is_to_weight=True):
            return patches.to_weight(x, y, window, groups)
        return patches.over_models(lambda x, y: _to_weight_by_xla(x, y, window, groups))(x, y)

    return _each_model(kernel, x, y, shape)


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
