"""The largest and the smallest elements, and where they are."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any, NamedTuple, overload

import jax
import jax.numpy as jnp

from jtransforms.base.types import Dims, Shape
from jtransforms.dispatch.arguments import parameter_for
from jtransforms.dispatch.axiswise import (
    Axiswise,
    ValuesIndices,
    as_index,
    check_nonempty,
    check_ordered,
    merged_last,
    one_dim,
    reduced_dims,
    reduction,
)
from jtransforms.dispatch.operator import Operand, operator, operator_of
from jtransforms.dispatch.tags import REDUCTION
from jtransforms.ops.pointwise.choosing import maximum, minimum
from jtransforms.tensors.tensor import Tensor

Reducer = Callable[[jax.Array, Shape], jax.Array]


class MinMax(NamedTuple):
    """The result of `aminmax`."""

    min: Tensor
    max: Tensor


@functools.partial(jax.custom_jvp, nondiff_argnums=(0, 2))
def shared_by_ties(choose: Reducer, x: jax.Array, dims: Shape) -> jax.Array:
    """Return `choose(x, dims)`. The elements that equal it, NaNs too, share its slope evenly."""
    return choose(x, dims)


@shared_by_ties.defjvp
def _shared_by_ties_jvp(choose: Reducer, dims: Shape, primals: Any, tangents: Any) -> Any:
    (x,), (tangent,) = primals, tangents
    result = shared_by_ties(choose, x, dims)
    kept = jnp.expand_dims(result, dims)
    ties = (x == kept) | (jnp.isnan(x) & jnp.isnan(kept))
    count = jnp.sum(ties, dims, dtype=x.dtype)
    return result, jnp.sum(jnp.where(ties, tangent, 0), dims) / count


# A gather would do, but this way XLA drops the search for the index when only the value is used.
@functools.partial(jax.custom_jvp, nondiff_argnums=(0, 1))
def _found_at(choose: Reducer, dims: Shape, x: jax.Array, index: jax.Array) -> jax.Array:
    return choose(x, dims)


@_found_at.defjvp
def _found_at_jvp(choose: Reducer, dims: Shape, primals: Any, tangents: Any) -> Any:
    (x, index), lanes = primals, merged_last(tangents[0], dims)
    is_chosen = index[..., None] == jnp.arange(lanes.shape[-1])
    return _found_at(choose, dims, x, index), jnp.sum(jnp.where(is_chosen, lanes, 0), -1)


class _Extreme(NamedTuple):
    """The primitives for one end of the order."""

    values: Axiswise
    indices: Axiswise
    both: Axiswise


def _declare(name: str, choose: Reducer, search: Callable[..., jax.Array]) -> _Extreme:
    def indices(x: jax.Array, dims: Shape) -> jax.Array:
        return as_index(search(x, dims[0]) if len(dims) == 1 else search(merged_last(x, dims), -1))

    def both(x: jax.Array, dims: Shape) -> tuple[jax.Array, jax.Array]:
        index = indices(x, dims)
        return _found_at(choose, dims, x, index), index

    return _Extreme(
        reduction(f"a{name}", functools.partial(shared_by_ties, choose)),
        reduction(f"arg{name}", indices, differentiable=False),
        reduction(f"{name}_along", both),
    )


_MAX = _declare("max", jnp.max, jnp.argmax)
_MIN = _declare("min", jnp.min, jnp.argmin)


def _values(name: str, op: Axiswise, input: Tensor, dim: Dims | None, keepdim: bool) -> Tensor:
    check_ordered(name, input)
    dims = reduced_dims(input, dim)
    check_nonempty(name, input, dims, RuntimeError if dim in (None, (), []) else IndexError)
    return op.on(input, dims=dims, keepdim=keepdim)


def _indices(name: str, op: Axiswise, input: Tensor, dim: int | None, keepdim: bool) -> Tensor:
    check_ordered(name, input)
    dims = reduced_dims(input, None) if dim is None else one_dim(input, dim)
    check_nonempty(name, input, dims, IndexError)
    return op.on(input, dims=dims, keepdim=keepdim)


def _any_form(
    name: str,
    end: _Extreme,
    input: Operand,
    dim: int | Tensor | None,
    keepdim: bool,
    other: Tensor | None,
) -> Any:
    if not isinstance(input, Tensor):
        raise TypeError(
            f"{name}: expected a tensor, got {input!r}. Compare with a number by clamp."
        )
    if other is None and isinstance(dim, Tensor):
        dim, other = None, dim
    if (dim is None and keepdim) or (dim is not None and other is not None):
        raise TypeError(f"{name}: the forms are (input), (input, dim, keepdim) and (input, other)")
    if other is not None:
        return (maximum if end is _MAX else minimum)(input, other)
    if dim is None:
        return _values(name, end.values, input, None, False)
    if not isinstance(dim, int):
        raise TypeError(
            f"{name}: expected a dimension or a tensor, got {dim!r}. Use a{name} for several "
            "dimensions, or clamp to compare with a number."
        )
    check_ordered(name, input)
    dims = one_dim(input, dim)
    check_nonempty(name, input, dims, IndexError)
    return ValuesIndices(*end.both.many(input, dims=dims, keepdim=keepdim))


@overload
def max(input: Tensor, dim: int, keepdim: bool = False) -> ValuesIndices: ...
@overload
def max(input: Tensor, dim: Tensor | None = None, *, other: Tensor | None = None) -> Tensor: ...
@operator(tags=REDUCTION)
def max(
    input: Operand,
    dim: int | Tensor | None = None,
    keepdim: bool = False,
    *,
    other: Tensor | None = None,
) -> Any:
    """Return the largest element; along `dim`, also its first index; with a tensor, `maximum`.

    Ties share the slope of the overall maximum. Along `dim`, the indexed element has all of it.
    """
    return _any_form("max", _MAX, input, dim, keepdim, other)


@overload
def min(input: Tensor, dim: int, keepdim: bool = False) -> ValuesIndices: ...
@overload
def min(input: Tensor, dim: Tensor | None = None, *, other: Tensor | None = None) -> Tensor: ...
@operator(tags=REDUCTION)
def min(
    input: Operand,
    dim: int | Tensor | None = None,
    keepdim: bool = False,
    *,
    other: Tensor | None = None,
) -> Any:
    """Return the smallest element, in the same three forms as `max`."""
    return _any_form("min", _MIN, input, dim, keepdim, other)


def _read_named_dim_as_number() -> None:
    """By position a tensor is `other`, but as `dim=` it is a dimension."""
    for function in (max, min):
        operator_of(function).signature.by_name["dim"] = parameter_for("int")


_read_named_dim_as_number()


@operator(tags=REDUCTION)
def amax(input: Tensor, dim: Dims | None = None, keepdim: bool = False) -> Tensor:
    """Return the largest elements along `dim`. Ties share the slope."""
    return _values("amax", _MAX.values, input, dim, keepdim)


@operator(tags=REDUCTION)
def amin(input: Tensor, dim: Dims | None = None, keepdim: bool = False) -> Tensor:
    """Return the smallest elements along `dim`. Ties share the slope."""
    return _values("amin", _MIN.values, input, dim, keepdim)


@operator(tags=REDUCTION)
def aminmax(input: Tensor, *, dim: int | None = None, keepdim: bool = False) -> MinMax:
    """Return `amin` and `amax`."""
    low, high = (_values("aminmax", end.values, input, dim, keepdim) for end in (_MIN, _MAX))
    return MinMax(low, high)


@operator(tags=REDUCTION)
def argmax(input: Tensor, dim: int | None = None, keepdim: bool = False) -> Tensor:
    """Return the first index of the largest element along `dim`, or in the flattened tensor."""
    return _indices("argmax", _MAX.indices, input, dim, keepdim)


@operator(tags=REDUCTION)
def argmin(input: Tensor, dim: int | None = None, keepdim: bool = False) -> Tensor:
    """Return the first index of the smallest element along `dim`, or in the flattened tensor."""
    return _indices("argmin", _MIN.indices, input, dim, keepdim)
