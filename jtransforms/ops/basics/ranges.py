"""Factories whose elements depend on their position."""

from __future__ import annotations

import math
from typing import Any, Unpack

import jax
import jax.numpy as jnp
import numpy as np

from jtransforms.base import dtypes, shapes
from jtransforms.base.dtypes import DType
from jtransforms.base.types import Shape, Value
from jtransforms.core import checks, history
from jtransforms.core.batching import is_batched
from jtransforms.core.primitive import primitive
from jtransforms.core.values import cast_array
from jtransforms.dispatch.apply import result_type
from jtransforms.dispatch.operator import Factor, Operand, operator
from jtransforms.dispatch.tags import FACTORY
from jtransforms.ops.basics import affine
from jtransforms.tensors import convert
from jtransforms.tensors.access import value_of
from jtransforms.tensors.devices import FactoryOptions, placed
from jtransforms.tensors.extents import bounded, computed
from jtransforms.tensors.padded import along
from jtransforms.tensors.tensor import Tensor, wrap


@primitive("arange", differentiable=False)
def arange_p(start: jax.Array, step: jax.Array, *, count: int, dtype: np.dtype[Any]) -> jax.Array:
    return (start + step * jax.lax.iota(dtypes.int64.dtype, count)).astype(dtype)


@primitive("eye", differentiable=False)
def eye_p(*, shape: Shape, dtype: np.dtype[Any]) -> jax.Array:
    return jnp.eye(shape[0], shape[1], dtype=dtype)


def _spaced(xp: Any, start: Any, end: Any, base: float | None, steps: int) -> Any:
    """Count from the nearer end, with NumPy or `jax.numpy`, so that both ends come out exact."""
    position = xp.arange(steps, dtype=start.real.dtype)
    step = (end - start) / max(steps - 1, 1)
    is_early = position < max(steps // 2, 1)
    points = xp.where(is_early, start + step * position, end - step * (steps - 1 - position))
    points = xp.where(position == 0, start, points)
    return points if base is None else base**points


@primitive("spaced")
def spaced_p(start: Any, end: Any, base: Any, *, steps: int, dtype: np.dtype[Any]) -> jax.Array:
    wide = dtypes.working_type(dtype)
    return cast_array(
        _spaced(jnp, cast_array(start, wide), cast_array(end, wide), base, steps), dtype
    )


def _count(start: Any, end: Any, step: Any) -> int:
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
    start: Factor | None = None,
    end: Factor | None = None,
    step: float = 1,
    *,
    dtype: DType | None = None,
    **options: Unpack[FactoryOptions],
) -> Tensor:
    """Make the numbers from `start` up to `end`, exclusive. `arange(end)` starts at 0."""
    if isinstance(start, Tensor) and (length := affine.distance(start, end)) is not None:
        return (start + arange(0, length, step, **options)).to(dtype=dtype)
    if any(is_batched(value_of(bound)) for bound in (start, end)):
        first, last = (None, start) if end is None else (start, end)
        return _per_example(0 if first is None else first, last, step, dtype, options)
    return _counted(_bound(start), _bound(end), step, dtype, options)


def _steps_between(start: Any, end: Any, step: Any) -> tuple[Any, Any]:
    is_whole = all(jnp.issubdtype(x.dtype, jnp.integer) for x in (start, end, step))
    gap = cast_array(end, "int64" if is_whole else "float64") - start
    count = -(-gap // step) if is_whole else jnp.ceil(gap / step)
    return count.astype("int64"), ~((gap * step >= 0) & jnp.isfinite(gap) & (step != 0))


def _per_example(start: Any, end: Any, step: float, dtype: DType | None, options: Any) -> Tensor:
    count, is_bad = computed(_steps_between, value_of(start), value_of(end), step)
    message = f"arange: the bounds are not finite, or are inconsistent with the step, {step}"
    checks.check(is_bad, lambda bad: bad, RuntimeError, message)
    extent = bounded(count, "The shape of arange", "Give a bound, as in jt.arange(most)[:n].")
    is_real = result_type(start, end, step).is_floating_point
    wide = dtypes.float64 if is_real else dtypes.int64
    numbers = arange(extent.capacity, dtype=wide, **options) * step + start
    return along(numbers.to(dtype or (dtypes.get_default_dtype() if is_real else wide)), 0, extent)


def _bound(bound: Any) -> Any:
    if not isinstance(bound, Tensor):
        return bound
    return checks.to_host(value_of(bound), "The shape of arange", "Pass Python numbers.").item()


def _counted(
    start: float | None,
    end: float | None,
    step: float,
    dtype: DType | None,
    options: FactoryOptions,
) -> Tensor:
    if end is None:
        start, end = None, start
    if end is None or any(isinstance(n, (complex, list, tuple, str)) for n in (start, end, step)):
        raise TypeError(f"arange expects real numbers, got {start}, {end} and {step}")
    start = 0 if start is None else start
    if dtype is None:
        is_real = any(isinstance(number, float) for number in (start, end, step))
        dtype = dtypes.get_default_dtype() if is_real else dtypes.int64
    if dtype.category not in (dtypes.INTEGRAL, dtypes.FLOATING):
        raise NotImplementedError(f"arange is not implemented for {dtype}. Convert the result.")
    count = _count(start, end, step)
    if dtype.category == dtypes.INTEGRAL:
        start, end, step = (int(n) if isinstance(n, float) else n for n in (start, end, step))
        if dtype == dtypes.int64:  # for this type alone, PyTorch counts after truncating
            count = _count(start, end, step)
    shapes.check_size("arange", (count,), dtype)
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


def _sampled(
    name: str, start: Operand, end: Operand, steps: int, base: float | None, dtype: DType | None
) -> Value:
    if any(isinstance(bound, Tensor) and bound.ndim for bound in (start, end)):
        raise RuntimeError(f"{name} only supports 0-d tensors as start and end. Use vmap for more.")
    given = result_type(start, end)
    if dtype is None:
        dtype = dtypes.default_for(max(given.category, dtypes.FLOATING))
    if dtype is dtypes.bool or (given.is_complex and not dtype.is_complex):
        raise RuntimeError(f"{name}: cannot make {dtype} values from bounds of type {given}")
    steps = shapes.as_size(steps)
    shapes.check_size(name, (steps,), dtype)
    bounds = [value_of(start), value_of(end)]
    is_whole = dtype.category == dtypes.INTEGRAL
    if not is_whole and not all(checks.is_known(b) and not history.is_tracked(b) for b in bounds):
        bounds = [b if hasattr(b, "shape") else dtypes.fit_number(b, dtype) for b in bounds]
        return spaced_p(*bounds, base, steps=steps, dtype=dtype.dtype)
    # On the host, in double precision: a rounding error must not change an integer result.
    way_out = "Ask for a floating-point dtype, and convert the result."
    ends = np.array(
        [checks.to_host(bound, f"An integer {name}", way_out).item() for bound in bounds],
        complex if dtype.is_complex else float,
    )
    if is_whole and (base is None or steps > 1):
        ends = np.trunc(ends)
    with np.errstate(all="ignore"):
        return convert.from_host(_spaced(np, ends[0], ends[1], base, steps), dtype)


@operator(method=False, tags=FACTORY)
def linspace(
    start: Operand,
    end: Operand,
    steps: int,
    *,
    dtype: DType | None = None,
    **options: Unpack[FactoryOptions],
) -> Tensor:
    """Make `steps` evenly spaced numbers from `start` to `end`, inclusive."""
    return wrap(placed(_sampled("linspace", start, end, steps, None, dtype), options))


@operator(method=False, tags=FACTORY)
def logspace(
    start: Operand,
    end: Operand,
    steps: int,
    base: float = 10.0,
    *,
    dtype: DType | None = None,
    **options: Unpack[FactoryOptions],
) -> Tensor:
    """Make `base ** linspace(start, end, steps)`."""
    return wrap(placed(_sampled("logspace", start, end, steps, float(base), dtype), options))


def _triangle(
    name: str, row: int, col: int, offset: int, dtype: DType | None, *, lower: bool
) -> Value:
    """List the positions that a triangle covers, without making the whole matrix."""
    row, col, offset = shapes.as_ints((row, col, offset))
    shapes.check_size(name, (row, col))
    shapes.check_size(name, (row,), dtypes.int64)
    rows = np.arange(row)
    edges = np.clip(rows + offset + lower, 0, col)
    firsts, counts = (0, edges) if lower else (edges, col - edges)
    total = int(counts.sum())
    shapes.check_size(name, (2, total), dtypes.int64)
    columns = np.arange(total) - np.repeat(np.cumsum(counts) - counts - firsts, counts)
    return convert.from_host(np.stack([np.repeat(rows, counts), columns]), dtype)


@operator(method=False, tags=FACTORY)
def tril_indices(
    row: int,
    col: int,
    offset: int = 0,
    *,
    dtype: DType | None = None,
    **options: Unpack[FactoryOptions],
) -> Tensor:
    """List the rows and the columns of the entries on and below a diagonal, as two rows."""
    return wrap(placed(_triangle("tril_indices", row, col, offset, dtype, lower=True), options))


@operator(method=False, tags=FACTORY)
def triu_indices(
    row: int,
    col: int,
    offset: int = 0,
    *,
    dtype: DType | None = None,
    **options: Unpack[FactoryOptions],
) -> Tensor:
    """List the rows and the columns of the entries on and above a diagonal, as two rows."""
    return wrap(placed(_triangle("triu_indices", row, col, offset, dtype, lower=False), options))
