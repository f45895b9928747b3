"""Views without aliasing: `*_copy` reads a view into a new tensor, `*_scatter` writes one back."""

from __future__ import annotations

import functools
import inspect
from collections.abc import Callable, Sequence
from typing import Any, TypeVar, cast

from jtransforms.base.types import Dims
from jtransforms.core import values
from jtransforms.dispatch.apply import apply, copied
from jtransforms.dispatch.operator import operator
from jtransforms.dispatch.tags import READS_STRIDES, Tags
from jtransforms.ops.basics.writes import clone, copy_
from jtransforms.ops.views import reinterpret, slicing
from jtransforms.ops.views import shaping as views
from jtransforms.tensors import viewing
from jtransforms.tensors.layout import extent
from jtransforms.tensors.tensor import Tensor
from jtransforms.tensors.views import kinds

F = TypeVar("F", bound=Callable[..., Any])


def _copy_form(view: F, name: str | None = None, *, method: bool = False, tags: Tags = ()) -> F:
    """Declare the operator that takes a view's arguments and returns contiguous copies."""
    definition, name = inspect.unwrap(view), name or view.__name__

    @functools.wraps(definition)
    def copy(*args: Any, **kwargs: Any) -> Any:
        result = definition(*args, **kwargs)
        return copied(result) if isinstance(result, Tensor) else tuple(map(copied, result))

    copy.__doc__ = f"Like the view `{name}`, but the result is a contiguous copy."
    return cast(F, operator(name=f"{name}_copy", method=method, tags=tags)(copy))


def _alias(input: Tensor) -> Tensor:
    return viewing.view_of(input)


alias_copy = _copy_form(_alias, "alias")
as_strided_copy = _copy_form(views.as_strided, tags=READS_STRIDES)
detach_copy = _copy_form(reinterpret.detach)
diagonal_copy = _copy_form(views.diagonal)
expand_copy = _copy_form(views.expand)
narrow_copy = _copy_form(slicing.narrow, method=True)
permute_copy = _copy_form(views.permute)
select_copy = _copy_form(slicing.select)
slice_copy = _copy_form(slicing.slice_along, "slice")
split_copy = _copy_form(slicing.split)
split_with_sizes_copy = _copy_form(slicing.split_with_sizes)
squeeze_copy = _copy_form(views.squeeze)
t_copy = _copy_form(views.t)
transpose_copy = _copy_form(views.transpose)
unbind_copy = _copy_form(slicing.unbind)
unfold_copy = _copy_form(views.unfold)
unsqueeze_copy = _copy_form(views.unsqueeze)
view_as_complex_copy = _copy_form(reinterpret.view_as_complex)
view_as_real_copy = _copy_form(reinterpret.view_as_real)


@operator(method=False)
def view_copy(input: Tensor, *shape: Any, size: Dims | None = None, dtype: Any = None) -> Tensor:
    """Like `view`, but the result is a contiguous copy, so the tensor's strides do not matter."""
    return copied(views.view(copied(input), *shape, size=size, dtype=dtype))


def _put(name: str, part: Tensor, src: Tensor) -> None:
    if part.shape != src.shape:
        raise RuntimeError(
            f"{name}: expected src to have a size equal to the slice of the input, "
            f"{tuple(part.shape)}; got {tuple(src.shape)}. Expand it first."
        )
    copy_(part, src)


@operator()
def select_scatter(input: Tensor, src: Tensor, dim: int, index: int | Tensor) -> Tensor:
    """Return a copy in which the view `select(dim, index)` holds `src`."""
    result = clone(input)
    _put("select_scatter", slicing.select(result, dim, index), src)
    return result


@operator()
def slice_scatter(
    input: Tensor,
    src: Tensor,
    dim: int = 0,
    start: int | None = None,
    end: int | None = None,
    step: int = 1,
) -> Tensor:
    """Return a copy in which the entries `start:end:step` of a dimension hold `src`."""
    result = clone(input)
    _put("slice_scatter", slicing.slice_along(result, dim, start, end, step), src)
    return result


@operator()
def diagonal_scatter(
    input: Tensor, src: Tensor, offset: int = 0, dim1: int = 0, dim2: int = 1
) -> Tensor:
    """Return a copy in which the view `diagonal(offset, dim1, dim2)` holds `src`."""
    result = clone(input)
    _put("diagonal_scatter", views.diagonal(result, offset, dim1, dim2), src)
    return result


@operator(tags=READS_STRIDES)
def as_strided_scatter(
    input: Tensor,
    src: Tensor,
    size: Sequence[int],
    stride: Sequence[int],
    storage_offset: int | None = None,
) -> Tensor:
    """Return what the tensor would hold after writing `src` to `as_strided(size, stride, ...)`."""
    if any(n > 1 and not step for n, step in zip(input.shape, input.stride(), strict=True)):
        input = clone(input)  # as in PyTorch, an expanded tensor counts as its dense copy
    part = views.strided_layout(input, size, stride, storage_offset)
    gap = 0 if storage_offset is None else storage_offset - input.storage_offset()
    # A scratch storage, because under `vmap` one example's write must not reach another.
    own, other = max(-gap, 0), max(gap, 0)
    count = max(own + extent(input.shape, input.stride()), other + extent(part.shape, part.strides))
    blank = values.full((count,), False, input.dtype)
    where = {"shape": input._layout.shape, "strides": input._layout.strides}
    flat = apply(kinds.strided.inverse, blank, input, own, **where)
    _put("as_strided_scatter", views.as_strided(flat, size, stride, other), src)
    return clone(views.as_strided(flat, input.shape, input.stride(), own))
