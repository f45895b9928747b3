"""Looking elements up in another tensor, and finding the distinct ones."""

from __future__ import annotations

import math
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jtransforms.base import dtypes, shapes
from jtransforms.core import checks
from jtransforms.core.primitive import primitive
from jtransforms.core.values import cast_array
from jtransforms.dispatch.apply import apply, apply_many, result_type
from jtransforms.dispatch.axiswise import check_ordered
from jtransforms.dispatch.operator import Operand, operator
from jtransforms.ops.basics.creation import tensor
from jtransforms.tensors.access import read
from jtransforms.tensors.extents import Extent
from jtransforms.tensors.padded import along
from jtransforms.tensors.tensor import Tensor
from jtransforms.xla.sizes import is_symbolic

#: Up to this many candidates, comparing with each is faster than sorting them.
_FEW = 64


@primitive("searchsorted", differentiable=False)
def searchsorted_p(
    edges: jax.Array, x: Any, sorter: jax.Array | None, *, side: str, common: Any, dtype: Any
) -> jax.Array:
    edges, x = cast_array(edges, common), cast_array(x, common)
    if sorter is not None:
        edges = jnp.take_along_axis(edges, sorter, -1)
    method = "compare_all" if is_symbolic(edges.shape[-1]) else "scan"
    search: Any = lambda edges, x: jnp.searchsorted(edges, x, side=side, method=method)
    for _ in range(edges.ndim - 1):
        search = jax.vmap(search)
    return jnp.where(jnp.isnan(x), edges.shape[-1], search(edges, x)).astype(dtype)


@primitive("isin", differentiable=False)
def isin_p(x: Any, candidates: Any, *, invert: bool, common: Any) -> jax.Array:
    x, candidates = cast_array(x, common), cast_array(candidates, common)
    method = "compare_all" if candidates.size <= _FEW else "binary_search"
    return jnp.isin(x, candidates, invert=invert, method=method)


def _comparable(name: str, first: Operand, second: Operand) -> tuple[Any, Any, Any]:
    """Return two operands, with numbers made fit for a kernel, and the type to compare them in."""
    common = result_type(first, second)
    if common.is_complex:
        raise RuntimeError(f"{name}: complex numbers are not supported, got {common}")
    has_number = not (isinstance(first, Tensor) and isinstance(second, Tensor))
    if has_number and common.category == dtypes.INTEGRAL and common.itemsize < 4:
        common = dtypes.int32  # the number need not fit the tensor's type
    left, right = (
        x if isinstance(x, Tensor) else dtypes.fit_number(x, common) for x in (first, second)
    )
    return left, right, common.dtype


def _search(
    name: str, edges: Tensor, input: Operand, sorter: Tensor | None, right: bool, out_int32: bool
) -> Tensor:
    shape = tuple(input.shape) if isinstance(input, Tensor) else ()
    is_aligned = len(shape) == edges.ndim > 0 and shape[:-1] == edges.shape[:-1]
    if edges.ndim != 1 and not is_aligned:
        raise RuntimeError(
            f"{name}: the sorted sequence must be 1-d, or match the input in all but the last "
            f"dimension; got shapes {tuple(edges.shape)} and {shape}"
        )
    if sorter is not None:
        if sorter.shape != edges.shape or sorter.dtype is not dtypes.int64:
            raise RuntimeError(
                f"{name}: sorter must be int64 of shape {tuple(edges.shape)}, as from argsort; "
                f"got {sorter.dtype} of shape {tuple(sorter.shape)}"
            )
        size = edges.shape[-1]
        message = f"{name}: sorter index {{}} is out of range for size {size}"
        checks.check(read(sorter), lambda i: (i < 0) | (i >= size), RuntimeError, message)
    edges, input, common = _comparable(name, edges, input)
    side, dtype = "right" if right else "left", dtypes.int32 if out_int32 else dtypes.int64
    return apply(searchsorted_p, edges, input, sorter, side=side, common=common, dtype=dtype.dtype)


@operator(method=False)
def searchsorted(
    sorted_sequence: Tensor,
    input: Operand,
    *,
    out_int32: bool = False,
    right: bool = False,
    side: str | None = None,
    sorter: Tensor | None = None,
) -> Tensor:
    """Return where each element would go to keep the last dimension of a sequence sorted."""
    if side not in (None, "left", "right") or (right and side == "left"):
        raise RuntimeError(
            f"searchsorted: side must be 'left' or 'right', and agree with right={right}; "
            f"got {side!r}"
        )
    right = right or side == "right"
    return _search("searchsorted", sorted_sequence, input, sorter, right, out_int32)


@operator(method=False)
def bucketize(
    input: Operand, boundaries: Tensor, *, out_int32: bool = False, right: bool = False
) -> Tensor:
    """Return the bucket of each element, among sorted 1-d `boundaries`."""
    if boundaries.ndim != 1:
        raise RuntimeError(
            f"bucketize: boundaries must be 1-d, got shape {tuple(boundaries.shape)}"
        )
    return _search("bucketize", boundaries, input, None, right, out_int32)


@operator(method=False)
def isin(
    elements: Operand, test_elements: Operand, *, assume_unique: bool = False, invert: bool = False
) -> Tensor:
    """Return whether each element is among `test_elements`. `assume_unique` is only a promise."""
    elements, test_elements, common = _comparable("isin", elements, test_elements)
    return apply(isin_p, elements, test_elements, invert=invert, common=common)


def _runs(tensor: Tensor, sorts: bool) -> tuple[Any, ...]:
    """Return the first of each run of equal rows, each row's run, and the runs' lengths."""
    rows = checks.to_host(read(tensor), "", "") if tensor._layout.numel else np.zeros(tensor.shape)
    order = np.lexsort(rows.T[::-1]) if sorts else np.arange(len(rows))
    rows, is_first, inverse = rows[order], np.ones(len(rows), bool), np.empty_like(order)
    is_first[1:] = (rows[1:] != rows[:-1]).any(1)
    inverse[order] = np.cumsum(is_first) - 1
    return order[is_first], inverse, np.diff(np.flatnonzero(is_first), append=len(rows))


@primitive("runs", differentiable=False)
def runs_p(rows: jax.Array, *, sorts: bool) -> tuple[jax.Array, ...]:
    """Gives `_runs` with room for a run a row, and the number of runs."""
    order = places = jnp.arange(rows.shape[0])
    if sorts:
        by_column = lambda order, column: (order[jnp.argsort(column[order])], None)
        order = jax.lax.scan(by_column, order, rows.T, reverse=True)[0]
    is_first = (places == 0) | (rows[order] != rows[order[jnp.maximum(places - 1, 0)]]).any(1)
    runs, zeros = jnp.cumsum(is_first) - 1, jnp.zeros_like(places)
    firsts = zeros.at[runs].add(jnp.where(is_first, order, 0))
    return firsts, zeros.at[order].set(runs), zeros.at[runs].add(1), is_first.sum()


def _distinct(
    name: str,
    input: Tensor,
    dim: int | None,
    return_inverse: bool,
    return_counts: bool,
    *,
    sorts: bool,
) -> Any:
    source = input.reshape(-1) if dim is None else input
    axis = 0 if dim is None else shapes.wrap_dim(dim, input.ndim)
    if not source.ndim:
        raise IndexError(f"{name}: dim is {dim}, but the tensor has no dimensions")
    width = math.prod(size for d, size in enumerate(source.shape) if d != axis)
    if not width:
        raise RuntimeError(
            f"{name}: the slices of shape {tuple(input.shape)} along {dim} are empty"
        )
    rows = source.movedim(axis, 0).reshape(-1, width).to(dtypes.opmath(input.dtype))
    if checks.is_known(read(rows)) or rows._layout.shape[0] == 0:
        firsts, inverse, counts = map(tensor, _runs(rows, sorts))
        results = [source.index_select(axis, firsts), counts]
    else:
        firsts, inverse, counts, number = apply_many(runs_p, rows, sorts=sorts)
        extent = Extent.of(read(number), rows._layout.shape[0], least=1)
        results = [along(source.index_select(axis, firsts), axis, extent), along(counts, 0, extent)]
    results[1:] = results[1:] * bool(return_counts)
    if return_inverse:
        results.insert(1, inverse.view(input.shape) if dim is None else inverse)
    return tuple(results) if len(results) > 1 else results[0]


@operator()
def unique(
    input: Tensor,
    sorted: bool = True,
    return_inverse: bool = False,
    return_counts: bool = False,
    dim: int | None = None,
) -> Any:
    """Return the distinct elements, or slices along `dim`, in order whatever `sorted` is."""
    check_ordered("unique", input)
    return _distinct("unique", input, dim, return_inverse, return_counts, sorts=True)


@operator()
def unique_consecutive(
    input: Tensor, return_inverse: bool = False, return_counts: bool = False, dim: int | None = None
) -> Any:
    """Return the first of each run of equal elements, or of equal slices along `dim`."""
    return _distinct("unique_consecutive", input, dim, return_inverse, return_counts, sorts=False)
