"""Factories whose elements depend on their position."""

from __future__ import annotations

import math
from typing import Any, Unpack

import jax
import jax.numpy as jnp
import numpy as np

from jtransforms.core import convert, dtypes, shapes
from jtransforms.core.devices import FactoryOptions, placed
from jtransforms.core.dtypes import DType
from jtransforms.core.operator import operator
from jtransforms.core.primitive import primitive
from jtransforms.core.tensor import Tensor, wrap
from jtransforms.core.types import Shape
from jtransforms.ops.creation import FACTORY

__all__ = ["arange", "eye"]


@primitive("arange", differentiable=False)
def arange_p(start: jax.Array, step: jax.Array, *, count: int, dtype: np.dtype[Any]) -> jax.Array:
    return (start + step * jax.lax.iota(dtypes.index_dtype().dtype, count)).astype(dtype)


@primitive("eye", differentiable=False)
def eye_p(*, shape: Shape, dtype: np.dtype[Any]) -> jax.Array:
    return jnp.eye(shape[0], shape[1], dtype=dtype)


def _count(start: float, end: float, step: float) -> int:
    if any(map(jax.export.is_symbolic_dim, (start, end))):
        return shapes.as_size(-((start - end) // step))
    if step == 0:
        raise RuntimeError("arange: step must be nonzero")
    if not all(map(math.isfinite, (start, end))) or math.isnan(step):
        raise RuntimeError(f"arange: unsupported range from {start} to {end} in steps of {step}")
    if (end < start) if step > 0 else (end > start):
        raise RuntimeError(
            f"arange: the bounds {start} and {end} are inconsistent with the sign of step {step}"
        )
    if all(isinstance(number, int) for number in (start, end, step)):
        return int(-((start - end) // step))
    return math.ceil(min((end - start) / step, 2.0**63))


@operator(method=False, tags=FACTORY)
def arange(
    start: float | None = None,
    end: float | None = None,
    step: float = 1,
    *,
    dtype: DType | None = None,
    **options: Unpack[FactoryOptions],
) -> Tensor:
    """Make the numbers from `start` up to `end`, exclusive. `arange(end)` starts at 0."""
    if end is None:
        start, end = None, start
    if end is None or any(isinstance(n, (complex, list, tuple, str)) for n in (start, end, step)):
        raise TypeError(f"arange expects real numbers, got {start}, {end} and {step}")
    start = 0 if start is None else start
    if dtype is None:
        is_real = any(isinstance(number, float) for number in (start, end, step))
        dtype = dtypes.get_default_dtype() if is_real else dtypes.index_dtype()
    if dtype.category not in (dtypes.INTEGRAL, dtypes.FLOATING):
        raise NotImplementedError(f"arange is not implemented for {dtype}. Convert the result.")
    count = _count(start, end, step)
    shapes.check_size("arange", (count,), dtype)
    if dtype.category == dtypes.INTEGRAL:
        start, step = (int(n) if isinstance(n, float) else n for n in (start, step))
    if isinstance(count, int) and count:
        last = start + step * (count - 1)
        if dtype.category == dtypes.INTEGRAL:
            for bound in (start, last):
                dtypes.fit_number(bound, dtype, wrap=True)
        if not all(abs(n) < 2**31 and n == int(n) for n in (start, step, last)):
            # In 32 bits, the rounding error of the step would grow along the range.
            host = start + step * np.arange(count)
            return wrap(placed(convert.from_host(host, dtype), options))
        start, step = int(start), int(step)
    elif isinstance(count, int):
        start = step = 0
    return wrap(placed(arange_p(start, step, count=count, dtype=dtype.dtype), options))


@operator(method=False, tags=FACTORY)
def eye(
    n: int, m: int | None = None, *, dtype: DType | None = None, **options: Unpack[FactoryOptions]
) -> Tensor:
    """Make a matrix with ones on the diagonal and zeros elsewhere."""
    shape = shapes.as_size(n), shapes.as_size(n if m is None else m)
    dtype = dtype or dtypes.get_default_dtype()
    shapes.check_size("eye", shape, dtype)
    return wrap(placed(eye_p(shape=shape, dtype=dtype.dtype), options))
