"""The primitives that read and write at integer indices. Every indexing operator uses them."""

from __future__ import annotations

import functools
import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jtransforms.base.dtypes import is_inexact, working_type
from jtransforms.base.types import FAR, Shape, Value
from jtransforms.core import values
from jtransforms.core.primitive import Primitive, primitive
from jtransforms.tensors.layout import dense_strides
from jtransforms.xla.sizes import is_static


class Address(NamedTuple):
    """How indices, which broadcast together, pick a *part* of an array.

    The part has the dimensions of the indices, and those of the array that nothing addresses.
    """

    #: The array's dimension for each index.
    dims: Shape
    #: Where the indices' dimensions lie in the part, in ascending order.
    places: Shape
    #: Pairs of a dimension of the array and one of the indices, which run side by side.
    paired: tuple[tuple[int, int], ...] = ()

    @property
    def addressed(self) -> Shape:
        """The array's dimensions that an index or a pairing picks one entry of."""
        return (*self.dims, *(dim for dim, _ in self.paired))

    def free(self, rank: int) -> Shape:
        """Return the array's dimensions that the part keeps whole."""
        return tuple(dim for dim in range(rank) if dim not in self.addressed)

    def part_shape(self, shape: Shape, index_shape: Shape) -> Shape:
        """Return the shape of the part."""
        part = [shape[dim] for dim in self.free(len(shape))]
        for place, size in zip(self.places, index_shape, strict=True):
            part.insert(place, size)
        return tuple(part)


def _coordinates(shape: Shape, indices: Sequence[jax.Array], at: Address) -> list[jax.Array]:
    """Return a non-negative index for each addressed dimension, all of one shape."""
    index_type = jnp.result_type(int)
    cast = [lax.convert_element_type(index, index_type) for index in indices]
    wrapped = [jnp.where(i < 0, i + shape[dim], i) for i, dim in zip(cast, at.dims, strict=True)]
    given = jnp.broadcast_arrays(*wrapped)
    return [*given, *(lax.broadcasted_iota(index_type, given[0].shape, d) for _, d in at.paired)]


@values.tangent_follows
@primitive("take_at", linear=True)
def take_p(x: jax.Array, *indices: jax.Array, at: Address) -> jax.Array:
    """Read the part. Indices out of range are clamped."""
    coordinates = _coordinates(x.shape, indices, at)
    part = at.part_shape(x.shape, coordinates[0].shape)
    if 0 in part or 0 in x.shape:
        return jnp.zeros(part, x.dtype)
    windows = tuple(dim for dim in range(len(part)) if dim not in at.places)
    numbers = lax.GatherDimensionNumbers(windows, tuple(sorted(at.addressed)), at.addressed)
    sizes = [1 if dim in at.addressed else size for dim, size in enumerate(x.shape)]
    return lax.gather(x, jnp.stack(coordinates, -1), numbers, sizes, mode="clip")


class _Scatter:
    """A write to a part, as a list of rows that each go to one place."""

    def __init__(self, x: jax.Array, indices: Sequence[jax.Array], at: Address) -> None:
        coordinates = _coordinates(x.shape, indices, at)
        self.at, self.dtype = at, x.dtype
        self.part = at.part_shape(x.shape, coordinates[0].shape)
        self.is_empty = 0 in self.part or 0 in x.shape
        self.sizes = [x.shape[dim] for dim in at.addressed]
        self.coordinates = [coordinate.ravel() for coordinate in coordinates]
        self.count = self.coordinates[0].size

    def rows(self, source: Any) -> jax.Array:
        """Broadcast an array or a number to the part, and give it one row an index."""
        rank = len(self.at.places)
        part = jnp.broadcast_to(values.cast_array(source, self.dtype), self.part)
        moved = jnp.moveaxis(part, self.at.places, range(rank))
        return moved.reshape(self.count, *moved.shape[rank:])

    def run(self, scatter: Any, x: jax.Array, rows: jax.Array, only: Any = None) -> jax.Array:
        """Scatter the rows. `only` marks some of them, no two of which go to one place."""
        first, *rest = self.coordinates
        starts = jnp.stack([first if only is None else jnp.where(only, first, FAR), *rest], -1)
        dims = self.at.addressed
        numbers = lax.ScatterDimensionNumbers(tuple(range(1, rows.ndim)), tuple(sorted(dims)), dims)
        is_unique = only is not None or self.count == 1
        result: jax.Array = scatter(x, starts, rows, numbers, unique_indices=is_unique, mode="drop")
        return result

    def add(self, x: jax.Array, rows: jax.Array) -> jax.Array:
        """Add the rows. Half precision is summed in float32, at a cost that goes by their number."""
        is_few = (
            type(x.size) is type(rows.size) is int and self.count > 1 and 16 * rows.size < x.size
        )
        if not is_few or working_type(x.dtype) == x.dtype:
            return self.run(lax.scatter_add, x, rows)
        keys = self.keys()
        firsts = jnp.searchsorted(jnp.sort(keys), keys)
        totals = jax.ops.segment_sum(values.widened(rows), firsts, self.count)[firsts]
        return self.run(lax.scatter_add, x, totals.astype(x.dtype), self.last_rows())

    def keys(self) -> jax.Array:
        """Return one number for each row's place."""
        keys = self.coordinates[0]
        for coordinate, size in zip(self.coordinates[1:], self.sizes[1:], strict=True):
            keys = keys * size + coordinate
        return keys

    def last_rows(self) -> jax.Array:
        """Mark the last row for each place, since backends scatter in any order."""
        keys, order = self.keys(), jnp.arange(self.count)
        room = math.prod(self.sizes)
        if is_static((room, self.count)) and room <= max(64 * self.count, 4096):
            return jnp.zeros(room, order.dtype).at[keys].max(order)[keys] == order
        keys, order = lax.sort_key_val(keys, order)
        return jnp.zeros(self.count, bool).at[order].set(_ends_of_runs(keys))


def _ends_of_runs(keys: jax.Array) -> jax.Array:
    return jnp.append(keys[1:] != keys[:-1], True)


@primitive("put_at", linear=True)
def put_p(x: jax.Array, source: Any, *indices: jax.Array, at: Address, add: bool) -> jax.Array:
    """Write or add `source`, which broadcasts, to the part. Indices out of range are dropped."""
    scatter = _Scatter(x, indices, at)
    if scatter.is_empty:
        return x
    rows = scatter.rows(source)
    if add:
        return scatter.run(lax.scatter_max, x, rows) if x.dtype == bool else scatter.add(x, rows)
    may_conflict = scatter.count != 1 and jnp.ndim(source) > 0
    return scatter.run(lax.scatter, x, rows, scatter.last_rows() if may_conflict else None)


def _multiply(scatter: _Scatter, x: jax.Array, rows: jax.Array) -> jax.Array:
    """JAX differentiates a product only at unique indices, so repeats are multiplied up first."""
    keys, order = lax.sort_key_val(scatter.keys(), jnp.arange(scatter.count))
    scatter.coordinates = [coordinate[order] for coordinate in scatter.coordinates]

    def combine(left: Any, right: Any) -> tuple[jax.Array, jax.Array]:
        return right[0], jnp.where(left[0] == right[0], left[1], 1) * right[1]

    columns = jnp.expand_dims(keys, range(1, rows.ndim))
    products = lax.associative_scan(combine, (columns, rows[order]))[1]
    return scatter.run(lax.scatter_mul, x, products, _ends_of_runs(keys))


def extreme(dtype: Any, *, highest: bool) -> Any:
    """Return the highest or the lowest value of a NumPy type, as a Python number."""
    if dtype.kind == "b":
        return highest
    if dtype.kind in "iu":
        return int(np.iinfo(dtype).max if highest else np.iinfo(dtype).min)
    return math.inf if highest else -math.inf


@primitive("reduce_at")
def reduce_p(
    x: jax.Array, source: Any, *indices: jax.Array, at: Address, how: str, include_self: bool
) -> jax.Array:
    """Combine `source` into the part by `sum`, `prod`, `mean`, `amax` or `amin`. See `put_p`."""
    scatter = _Scatter(x, indices, at)
    if scatter.is_empty:
        return x
    if x.dtype == bool:
        how = "amin" if how in ("prod", "amin") else "amax"
    rows = scatter.rows(source)
    if not include_self:
        neutral = extreme(x.dtype, highest=how == "amin") if how[0] == "a" else int(how == "prod")
        x = scatter.run(lax.scatter, x, jnp.full_like(rows, np.asarray(neutral, x.dtype)))
    if how == "prod":
        return _multiply(scatter, x, rows)
    if how in ("amax", "amin"):
        return scatter.run(lax.scatter_max if how == "amax" else lax.scatter_min, x, rows)
    if how == "sum":
        return scatter.add(x, rows)
    total = scatter.run(lax.scatter_add, values.widened(x), values.widened(rows))
    shape = [size if dim in at.addressed else 1 for dim, size in enumerate(x.shape)]
    ones = jnp.ones((scatter.count, *[1] * (rows.ndim - 1)), jnp.int32)
    counts = scatter.run(lax.scatter_add, jnp.full(shape, include_self, jnp.int32), ones)
    counts = jnp.maximum(counts, 1)
    return (total // counts if x.dtype.kind in "iu" else total / counts).astype(x.dtype)


def _take_vjp(operands: Any, cotangents: Any, wanted: Any, *, at: Address) -> tuple[Value]:
    (x, *indices), (cotangent,) = operands, cotangents
    return (put_p(values.zeros_like(x), cotangent, *indices, at=at, add=True),)


def _put_vjp(operands: Any, cotangents: Any, wanted: Any, *, at: Address, add: bool) -> Any:
    """As in PyTorch, a source element that a repeated index overwrote still gets a gradient."""
    (_, source, *indices), (cotangent,) = operands, cotangents
    of_target = of_source = None
    if wanted[0]:
        of_target = cotangent if add else put_p(cotangent, False, *indices, at=at, add=False)
    if wanted[1]:
        of_source = values.sum_to_shape(take_p(cotangent, *indices, at=at), source.shape)
    return of_target, of_source


def _put_jvp(operands: Any, tangents: Any, **static: Any) -> tuple[Value]:
    target = values.zeros_like(operands[0]) if tangents[0] is None else tangents[0]
    source = False if tangents[1] is None else tangents[1]
    return (put_p(target, source, *operands[2:], **static),)


def _put_as_stated(x: jax.Array, source: Any, *indices: jax.Array, at: Address, add: bool) -> Any:
    put = functools.partial(put_p.kernel, at=at, add=add)
    stated = jax.custom_jvp(lambda *operands: put(*operands))
    stated.defjvps(
        lambda t, _, x, source, *places: jnp.where(
            put(jnp.zeros(x.shape, bool), not add, *places), 0, t
        ),
        lambda t, _, x, source, *places: put(jnp.zeros_like(x), t, *places, add=True),
        *[None] * len(indices),
    )
    return (stated if is_inexact(x.dtype) else put)(x, source, *indices)


put_p.is_restated, put_p.restated_as = True, Primitive("put_at", _put_as_stated)
# Stated in our own primitives, these steps keep a shared table shared under `vmap`.
take_p.vjp = _take_vjp
put_p.vjp = _put_vjp
put_p.jvp = _put_jvp


@primitive("locate")
def locate_p(
    offset: Any,
    *indices: jax.Array,
    at: Address,
    view: tuple[Shape, Shape],
    base: tuple[Shape, Shape],
) -> tuple[jax.Array, ...]:
    """Return the indices into a dense base of each element of a view's part.

    `view` and `base` are each a shape and strides. An index out of range stays out of range.
    """
    shape, strides = view
    coordinates = _coordinates(shape, indices, at)
    part = at.part_shape(shape, coordinates[0].shape)
    pairs = zip(coordinates, at.addressed, strict=True)
    places = lax.broadcast_in_dim(sum((c * strides[d] for c, d in pairs), offset), part, at.places)
    windows = (dim for dim in range(len(part)) if dim not in at.places)
    for window, dim in zip(windows, at.free(len(shape)), strict=True):
        places += lax.broadcasted_iota(places.dtype, part, window) * strides[dim]
    first, *rest = (places // stride % size for size, stride in zip(*base, strict=True))
    inside = [(c >= 0) & (c < shape[d]) for c, d in zip(coordinates, at.addressed, strict=True)]
    is_valid = lax.broadcast_in_dim(jnp.stack(inside).all(0), part, at.places)
    return jnp.where(is_valid, first, FAR), *rest


def _set_positions(mask: jax.Array, size: int, fill: Any) -> jax.Array:
    slots = jnp.where(mask, jnp.cumsum(mask, dtype=int) - 1, size)
    return jnp.full(size, fill, int).at[slots].set(jnp.arange(mask.size), mode="drop")


@primitive("nonzero_static", differentiable=False)
def nonzero_p(x: jax.Array, fill: Any, *, size: int) -> jax.Array:
    """Return the indices of the first `size` non-zero elements, padded with `fill`."""
    if not x.ndim or 0 in (x.size, size):
        return jnp.full((size, x.ndim), fill, int)
    flat = _set_positions(x.ravel() != 0, size, -1)
    places = [flat // stride % n for n, stride in zip(x.shape, dense_strides(x.shape), strict=True)]
    return jnp.where(flat[:, None] < 0, fill, jnp.stack(places, -1))


@primitive("rank_in_mask")
def rank_p(mask: jax.Array) -> jax.Array:
    """Count the set elements before each set element of the last dimension."""
    return jnp.maximum(jnp.cumsum(mask, -1, dtype=int) - 1, 0)


def slice_bounds(start: Any, stop: Any, size: int) -> list[jax.Array]:
    """Apply Python's rules to the bounds of a slice."""
    bounds = (jnp.asarray(bound, int).reshape(()) for bound in (start, stop))
    return [jnp.clip(jnp.where(at < 0, at + size, at), 0, size) for at in bounds]


@primitive("slice_window")
def slice_window_p(start: Any, stop: Any, *, size: int, length: int) -> tuple[jax.Array, ...]:
    """Return the start of `length` entries that hold a slice, and the slice's bounds among them."""
    start, stop = slice_bounds(start, stop, size)
    first = jnp.minimum(start, size - length)
    return first, start - first, jnp.maximum(stop - first, 0)


@primitive("slice_mask")
def slice_mask_p(start: Any, stop: Any, *, size: int, step: int) -> jax.Array:
    """Mark the entries that a slice takes of a dimension."""
    start, stop = slice_bounds(start, stop, size)
    places = jnp.arange(size)
    inside: jax.Array = (places >= start) & (places < stop)
    return inside if step == 1 else inside & ((places - start) % step == 0)
