"""Histograms and covariances."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from jtransforms.base import dtypes, shapes
from jtransforms.base.promotion import Promotion
from jtransforms.core import checks
from jtransforms.core.errors import warn
from jtransforms.core.primitive import primitive
from jtransforms.core.values import widened
from jtransforms.dispatch.apply import apply, apply_many
from jtransforms.dispatch.axiswise import as_index
from jtransforms.dispatch.operator import operator
from jtransforms.tensors.access import read
from jtransforms.tensors.tensor import Tensor


class HistogramDD(NamedTuple):
    """The result of `histogramdd`."""

    hist: Tensor
    bin_edges: tuple[Tensor, ...]


class Histogram(NamedTuple):
    """The result of `histogram`."""

    hist: Tensor
    bin_edges: Tensor


def _tally(bins: jax.Array, weights: jax.Array | None, length: int) -> jax.Array:
    """Add up the weights, or count, in each bin. Bins from `length` on are dropped."""
    bins = as_index(bins).ravel()
    terms = jnp.ones_like(bins) if weights is None else weights.ravel()
    return jnp.zeros(length, terms.dtype).at[bins].add(terms, mode="drop")


@primitive("bincount", linear=True)
def bincount_p(x: jax.Array, weights: jax.Array | None, *, length: int) -> jax.Array:
    return _tally(x, weights, length)


@primitive("histogram_range", differentiable=False)
def histogram_range_p(x: jax.Array, low: Any, high: Any, *, from_data: bool, pad: float) -> Any:
    if from_data:
        low, high = x.min(), x.max()
    ends = jnp.stack([low, high]).astype(x.dtype)
    return jnp.where(ends[0] == ends[1], ends + jnp.array([-pad, pad], x.dtype), ends)


@primitive("histc", differentiable=False)
def histc_p(x: jax.Array, ends: jax.Array, *, bins: int) -> jax.Array:
    points, (low, high) = widened(x), widened(ends)
    positions = jnp.minimum(as_index((points - low) * bins / (high - low)), bins - 1)
    is_inside = (points >= low) & (points <= high)
    return _tally(jnp.where(is_inside, positions, bins), None, bins).astype(x.dtype)


def _bin_of(x: jax.Array, edges: jax.Array) -> jax.Array:
    """The last bin has both its edges."""
    return jnp.minimum(jnp.searchsorted(edges, x, side="right") - 1, len(edges) - 2)


@primitive("histogram")
def histogram_p(
    x: jax.Array, edges: jax.Array, weights: jax.Array | None, *, bins: int | None, density: bool
) -> tuple[jax.Array, jax.Array]:
    if bins is not None:  # `edges` holds only the two ends
        steps, step = jnp.arange(bins + 1, dtype=x.dtype), (edges[1] - edges[0]) / bins
        is_low = steps < (bins + 1) // 2
        edges = jnp.where(is_low, edges[0] + step * steps, edges[1] - step * (bins - steps))
    bins = len(edges) - 1
    positions = _bin_of(x, edges)
    is_inside = (x >= edges[0]) & (x <= edges[-1])
    hist = _tally(jnp.where(is_inside, positions, bins), weights, bins).astype(x.dtype)
    return hist / hist.sum() / jnp.diff(edges) if density else hist, edges


@primitive("histogramdd")
def histogramdd_p(x: jax.Array, weights: Any, *edges: jax.Array, density: bool) -> jax.Array:
    shape = [len(each) - 1 for each in edges]
    cells, is_inside, volumes = jnp.zeros((), int), jnp.ones((), bool), jnp.ones((), x.dtype)
    for column, each, bins in zip(x.reshape(-1, len(edges)).T, edges, shape, strict=True):
        cells = cells * bins + _bin_of(column, each)
        is_inside &= (column >= each[0]) & (column <= each[-1])
        volumes = volumes[..., None] * jnp.diff(each)
    hist = _tally(jnp.where(is_inside, cells, volumes.size), weights, volumes.size)
    hist = hist.astype(x.dtype).reshape(shape)
    return hist / hist.sum() / volumes if density else hist


@operator()
def bincount(input: Tensor, weights: Tensor | None = None, minlength: int = 0) -> Tensor:
    """Count each non-negative integer, or add up its weights.

    For a batched or traced input, the result has length `minlength`, and a larger element raises.
    """
    if input.ndim != 1 or input.dtype.category != dtypes.INTEGRAL:
        raise RuntimeError(
            f"bincount: expected 1-d integers, got {input.dtype} of shape {tuple(input.shape)}"
        )
    if weights is not None and weights.shape != input.shape:
        raise RuntimeError(
            f"bincount: weights must have the input's shape {tuple(input.shape)}, "
            f"got {tuple(weights.shape)}"
        )
    length, value = shapes.as_size(minlength), read(input)
    if length < 0:
        raise RuntimeError(f"bincount: minlength cannot be negative, got {length}")
    checks.check(value, lambda x: x < 0, RuntimeError, "bincount: got the negative element {}")
    if len(input) and (checks.is_known(value) or not length):
        way_out = "Pass a minlength above every element."
        host = checks.to_host(value, "The length of the result of bincount", way_out)
        length = max(length, int(host.max()) + 1)
    else:
        message = (
            f"bincount: element {{}} does not fit minlength={length}, which is the result's length "
            "under vmap and jit. Pass a larger minlength."
        )
        checks.check(value, lambda x: as_index(x) >= length, RuntimeError, message)
    shapes.check_size("bincount", (length,), dtypes.int64)
    if weights is not None and weights.dtype is not dtypes.float32:
        weights = weights.to(dtypes.float64)
    return apply(bincount_p, input, weights, length=length)


def _ends(
    name: str, input: Tensor, bins: int, low: float, high: float, from_data: bool, pad: float
) -> Tensor:
    """Return the outer edges of a histogram, moved apart by `pad` if they are equal."""
    if bins <= 0 or low > high:
        raise RuntimeError(
            f"{name}: expected bins > 0 and min <= max, got {bins}, {low} and {high}"
        )
    shapes.check_size(name, (bins,), input.dtype)
    from_data = from_data and 0 not in input.shape
    ends = apply(histogram_range_p, input, float(low), float(high), from_data=from_data, pad=pad)
    message = f"{name}: the range is not finite. Give finite ends for the bins."
    checks.check(read(ends), lambda end: ~(abs(end) < float("inf")), RuntimeError, message)
    return ends


def _check_floating(name: str, input: Tensor) -> None:
    if not input.dtype.is_floating_point:
        raise NotImplementedError(
            f"{name}: expected a floating-point tensor, got {input.dtype}. Use bincount, or .float()."
        )


@operator()
def histc(input: Tensor, bins: int = 100, min: float = 0, max: float = 0) -> Tensor:
    """Count the elements in equal bins from `min` to `max`, or over the data if those are equal."""
    _check_floating("histc", input)
    bins = shapes.as_size(bins)
    return apply(histc_p, input, _ends("histc", input, bins, min, max, min == max, 1.0), bins=bins)


@operator()
def histogram(
    input: Tensor,
    bins: int | Tensor = 100,
    *,
    range: Sequence[float] | None = None,
    weight: Tensor | None = None,
    density: bool = False,
) -> Histogram:
    """Count or weigh the elements in `bins` equal bins, or between the given edges."""
    _check_floating("histogram", input)
    if weight is not None and (weight.numel(), weight.dtype) != (input.numel(), input.dtype):
        raise RuntimeError(
            f"histogram: weight must be like the input, {input.dtype} of shape {tuple(input.shape)}; "
            f"got {weight.dtype} of shape {tuple(weight.shape)}"
        )
    if isinstance(bins, Tensor):
        if range is not None:
            raise TypeError("histogram: range goes with a number of bins, not with their edges")
        if bins.ndim != 1 or len(bins) < 2 or bins.dtype is not input.dtype:
            raise RuntimeError(
                f"histogram: expected at least 2 edges in a 1-d tensor of {input.dtype}, "
                f"got {bins.dtype} of shape {tuple(bins.shape)}"
            )
        edges, count = bins, None
    else:
        if range is not None and len(range) != 2:
            raise RuntimeError(f"histogram: range must be (min, max), got {range}")
        (low, high), count = range or (0, 1), shapes.as_size(bins)
        edges = _ends("histogram", input, count, low, high, range is None, 0.5)
    return Histogram(*apply_many(histogram_p, input, edges, weight, bins=count, density=density))


@operator(method=False)
def histogramdd(
    input: Tensor,
    bins: Any,
    *,
    range: Sequence[float] | None = None,
    weight: Tensor | None = None,
    density: bool = False,
) -> HistogramDD:
    """Count or weigh points, whose coordinates are the last dimension, in a grid of bins.

    `bins` is a number for all coordinates, or a number or a tensor of edges for each. `range` has the
    least and the greatest value of each in turn.
    """
    _check_floating("histogramdd", input)
    count = input.shape[-1] if input.ndim > 1 else 0
    bins = list(bins) if isinstance(bins, Sequence) else [bins] * count
    if not 0 < count == len(bins) or (range is not None and len(range) != 2 * count):
        raise RuntimeError(
            f"histogramdd: an input of shape {tuple(input.shape)} needs 2 dimensions or more, and bins and "
            f"two ends for each entry of the last; got {len(bins)} bins and range={range}"
        )
    if weight is not None and (weight.shape, weight.dtype) != (input.shape[:-1], input.dtype):
        raise RuntimeError(
            f"histogramdd: weight must be {input.dtype} of shape {tuple(input.shape[:-1])}, got "
            f"{weight.dtype} of shape {tuple(weight.shape)}"
        )
    columns = input.reshape(-1, count).unbind(1)
    edges = tuple(
        histogram(x, n, range=None if range is None else range[2 * i : 2 * i + 2]).bin_edges
        for i, (x, n) in enumerate(zip(columns, bins, strict=True))
    )
    shapes.check_size("histogramdd", tuple(len(each) - 1 for each in edges), input.dtype)
    return HistogramDD(apply(histogramdd_p, input, weight, *edges, density=density), edges)


def _check_weights(name: str, weights: Tensor, count: int, category: int) -> None:
    if weights.ndim > 1 or weights.numel() != count or weights.dtype.category != category:
        kind = "integers" if category == dtypes.INTEGRAL else "floats"
        raise RuntimeError(
            f"cov: {name} must be {count} {kind}, one for each observation; "
            f"got {weights.dtype} of shape {tuple(weights.shape)}"
        )
    checks.check(read(weights), lambda w: w < 0, RuntimeError, f"cov: {name} cannot be negative")


@operator()
def cov(
    input: Tensor,
    *,
    correction: int = 1,
    fweights: Tensor | None = None,
    aweights: Tensor | None = None,
) -> Tensor:
    """Return the covariance matrix of the rows, whose columns are the observations."""
    if input.ndim > 2 or input.dtype is dtypes.bool:
        raise RuntimeError(
            f"cov: expected numbers in at most 2 dimensions, got {input.dtype} of shape "
            f"{tuple(input.shape)}"
        )
    rows = input if input.ndim == 2 else input.reshape(1, input.numel())
    rows, count = rows.to(Promotion.INT_TO_FLOAT.apply(rows.dtype)), rows.shape[1]
    if fweights is not None:
        _check_weights("fweights", fweights, count, dtypes.INTEGRAL)
    if aweights is not None:
        _check_weights("aweights", aweights, count, dtypes.FLOATING)
    weights = fweights if aweights is None else aweights * (1 if fweights is None else fweights)
    if weights is None:
        if count <= correction:
            warn(f"cov: degrees of freedom is <= 0 with {count} observations")
        centred = rows - rows.mean(1, keepdim=True)
        return (centred @ centred.mH / max(count - correction, 0)).squeeze()
    total = weights.sum()
    if count:
        checks.check(read(total), lambda t: t == 0, RuntimeError, "cov: the weights sum to zero")
    centred = rows - (rows * weights).sum(1, keepdim=True) / total
    lost = correction if aweights is None else correction * (weights * aweights).sum() / total
    return (centred @ (centred * weights).mH / (total - lost).clamp(min=0)).squeeze()


@operator()
def corrcoef(input: Tensor) -> Tensor:
    """Return the Pearson correlation matrix of the rows, whose columns are the observations."""
    covariance = cov(input)
    if not covariance.ndim:
        return covariance / covariance
    spread = covariance.diagonal().real.sqrt()
    result = covariance / spread[:, None] / spread
    if result.dtype.is_complex:
        return result.real.clamp(-1, 1) + 1j * result.imag.clamp(-1, 1)
    return result.clamp(-1, 1)
