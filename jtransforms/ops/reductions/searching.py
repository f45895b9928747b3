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
from jtransforms.dispatch.apply import apply, result_type
from jtransforms.dispatch.axiswise import check_ordered
from jtransforms.dispatch.operator import Operand, operator
from jtransforms.ops.basics.creation import tensor
from jtransforms.tensors.access import read
from jtransforms.tensors.tensor import Tensor

#: Up to this many candidates, comparing with each is faster than sorting them.
_FEW = 64


@primitive("searchsorted", differentiable=False)
def searchsorted_p(
    edges: jax.Array, x: Any, sorter: jax.Array | None, *, side: str, common: Any, dtype: Any
) -> jax.Array:
    edges, x = cast_array(edges, common), cast_array(x, common)
    if sorter is not None:
        edges = jnp.take_along_axis(edges, sorter, -1)
    search: Any = lambda edges, x: jnp.searchsorted(edges, x, side=side)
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
    way_out = "Use sort and compare neighbours, or bincount with minlength."
    host = checks.to_host(read(source), f"The shape of the result of {name}", way_out)
    rows = np.moveaxis(host, axis, 0).reshape(-1, width).astype(dtypes.opmath(input.dtype).dtype)
    order = np.lexsort(rows.T[::-1]) if sorts else np.arange(len(rows))
    rows = rows[order]
    is_first = np.ones(len(rows), bool)
    is_first[1:] = (rows[1:] != rows[:-1]).any(1)
    results = [source.index_select(axis, tensor(order[is_first]))]
    if return_inverse:
        inverse = np.empty_like(order)
        inverse[order] = np.cumsum(is_first) - 1
        results.append(tensor(inverse.reshape(input.shape) if dim is None else inverse))
    if return_counts:
        results.append(tensor(np.diff(np.flatnonzero(is_first), append=len(rows))))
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
