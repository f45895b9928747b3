"""Operators that write at indices. Their in-place forms cost the size of what is written."""

from __future__ import annotations

import math
from collections.abc import Callable

from jtransforms.base import dtypes, shapes
from jtransforms.core import checks, history, values
from jtransforms.dispatch.apply import Update, apply
from jtransforms.dispatch.operator import Operand, operator, updating
from jtransforms.ops.indexing.addressing import (
    along,
    check_integers,
    check_range,
    check_same_dtype,
    check_vector,
    reshaped,
    scattered,
    slices_of,
)
from jtransforms.ops.indexing.gathering import at_least_1d, check_fits, expanded, unraveled
from jtransforms.ops.indexing.kernels import Address, rank_p, take_p
from jtransforms.ops.indexing.masking import choose, count_set, lined_up
from jtransforms.ops.pointwise.choosing import check_mask
from jtransforms.tensors import access
from jtransforms.tensors.tensor import Tensor, wrap

_REDUCTIONS = {name: name for name in ("sum", "prod", "mean", "amax", "amin")}


def _reduction(name: str, input: Tensor, reduce: str, known: dict[str, str]) -> str:
    if reduce not in known:
        raise RuntimeError(f"{name}: reduce must be one of {', '.join(known)}; got {reduce!r}")
    if input.dtype.is_complex and known[reduce] in ("amax", "amin"):
        raise RuntimeError(f"{name}: complex numbers have no order, so there is no {reduce}")
    return known[reduce]


def _on_vector(input: Tensor, plan: Callable[[Tensor], Update]) -> Update | Tensor:
    """Plan a write to a tensor, treating a 0-d one as a vector."""
    return plan(input) if input.ndim else reshaped(plan(at_least_1d(input)).compute(), ())


def _scatter(
    name: str, input: Tensor, dim: int, index: Tensor, src: Operand, how: str, own: bool = True
) -> Update | Tensor:
    dim = shapes.wrap_dim(dim, input.ndim)
    check_integers(name, index)
    if isinstance(src, Tensor):
        check_same_dtype(name, input, src)
    if not index._layout.numel:  # PyTorch accepts an empty index of any shape
        if isinstance(src, Tensor):  # the source gets a gradient of zeros
            src = reshaped(at_least_1d(src)[:0], (0,) * max(input.ndim, 1))
        at = along(dim, max(input.ndim, 1))
        nowhere = reshaped(index, (0,) * len(at.places))
        return _on_vector(input, lambda target: scattered(target, src, [nowhere], at))
    check_fits(name, index, input, "the input", dim)
    index = at_least_1d(index)
    if isinstance(src, Tensor):
        check_fits(name, index, src, "src")
        if src.ndim and src._layout.shape != index._layout.shape:
            src = src[tuple(map(slice, index._layout.shape))]
    check_range(name, index, (input._layout.shape or (1,))[dim], dim)
    at = along(dim, index.ndim)
    return _on_vector(input, lambda target: scattered(target, src, [index], at, how, own))


@operator(inplace=True)
@updating
def scatter(
    input: Tensor,
    dim: int,
    index: Tensor,
    src: Operand | None = None,
    *,
    value: Operand | None = None,
    reduce: str | None = None,
) -> Update | Tensor:
    """Write each element of `src` to the same place but with the matching index in `dim`.

    `src` may be a number, also called `value`. `reduce` is `"add"` or `"multiply"`; without it,
    the last of several writes to one place wins.
    """
    source = value if src is None else src
    if source is None or (src is not None and value is not None):
        raise TypeError("scatter: expected exactly one of src and value")
    known = {"add": "sum", "multiply": "prod"}
    how = "set" if reduce is None else _reduction("scatter", input, reduce, known)
    if isinstance(value, Tensor):
        _check_scalar("scatter", value)
        source = expanded(wrap(values.cast(access.read(value), input.dtype)), index._layout.shape)
    return _scatter("scatter", input, dim, index, source, how)


@operator(inplace=True)
@updating
def scatter_add(input: Tensor, dim: int, index: Tensor, src: Tensor) -> Update | Tensor:
    """Add each element of `src` to the place that `scatter` would write it to."""
    return _scatter("scatter_add", input, dim, index, src, "sum")


@operator(inplace=True)
@updating
def scatter_reduce(
    input: Tensor, dim: int, index: Tensor, src: Tensor, reduce: str, *, include_self: bool = True
) -> Update | Tensor:
    """Scatter, combining what meets by `"sum"`, `"prod"`, `"mean"`, `"amax"` or `"amin"`."""
    how = _reduction("scatter_reduce", input, reduce, _REDUCTIONS | {"max": "amax", "min": "amin"})
    return _scatter("scatter_reduce", input, dim, index, src, how, include_self)


def _write_slices(
    name: str, input: Tensor, dim: int, index: Tensor, source: Tensor, how: str, own: bool = True
) -> Update | Tensor:
    dim = shapes.wrap_dim(dim, input.ndim)
    check_vector(name, index)
    check_same_dtype(name, input, source)
    shape, count = input._layout.shape or (1,), index._layout.numel
    expected, given = (*shape[:dim], count, *shape[dim + 1 :]), source._layout.shape or (1,)
    if given != expected:
        is_miscounted = how == "set" and len(given) > dim and given[dim] != count
        raise (IndexError if is_miscounted else RuntimeError)(
            f"{name}: {count} indices into dimension {dim} of shape {tuple(input.shape)} need a "
            f"source of shape {expected}, got {tuple(source.shape)}"
        )
    check_range(name, index, shape[dim], dim)
    indices, at = [at_least_1d(index)], slices_of(dim)
    return _on_vector(input, lambda target: scattered(target, source, indices, at, how, own))


@operator(inplace=True)
@updating
def index_add(
    input: Tensor, dim: int, index: Tensor, source: Tensor, *, alpha: Operand = 1
) -> Update | Tensor:
    """Add `alpha` times each entry of `source`'s `dim` to the entry that `index` names."""
    if isinstance(alpha, Tensor):
        _check_scalar("index_add", alpha)
        source = source * alpha.to(source.dtype)
    elif alpha != 1:
        source = source * wrap(
            values.full((), dtypes.fit_number(alpha, source.dtype), source.dtype)
        )
    return _write_slices("index_add", input, dim, index, source, "sum")


@operator(inplace=True)
@updating
def index_copy(input: Tensor, dim: int, index: Tensor, source: Tensor) -> Update | Tensor:
    """Copy each entry of `source`'s `dim` to the entry that `index` names. The last one wins."""
    return _write_slices("index_copy", input, dim, index, source, "set")


@operator(inplace=True)
@updating
def index_reduce(
    input: Tensor,
    dim: int,
    index: Tensor,
    source: Tensor,
    reduce: str,
    *,
    include_self: bool = True,
) -> Update | Tensor:
    """Like `index_add`, but combine by `"prod"`, `"mean"`, `"amax"` or `"amin"`."""
    known = {name: how for name, how in _REDUCTIONS.items() if name != "sum"}
    how = _reduction("index_reduce", input, reduce, known)
    return _write_slices("index_reduce", input, dim, index, source, how, include_self)


def _check_scalar(name: str, value: Operand) -> None:
    if isinstance(value, Tensor) and value.ndim:
        raise RuntimeError(
            f"{name}: expected a number or a 0-d tensor, got shape {tuple(value.shape)}"
        )


@operator(inplace=True)
@updating
def index_fill(input: Tensor, dim: int, index: Tensor, value: Operand) -> Update | Tensor:
    """Fill the entries of `dim` that `index` names with a number or a 0-d tensor."""
    dim = shapes.wrap_dim(dim, input.ndim)
    check_vector("index_fill", index)
    _check_scalar("index_fill", value)
    if isinstance(value, Tensor) and value.dtype.is_complex and not input.dtype.is_complex:
        raise RuntimeError(f"index_fill: cannot write a complex value into {input.dtype}")
    check_range("index_fill", index, (input._layout.shape or (1,))[dim], dim, negative=True)
    if isinstance(value, Tensor) and input.ndim and history.is_tracked(access.read(value)):
        # A mask makes an entry that is named twice count once in the value's gradient.
        blank = wrap(values.full((input._layout.shape[dim],), False, dtypes.bool))
        named = scattered(blank, True, [index], slices_of(0, index.ndim)).compute()
        return choose(lined_up(~named, dim, input.ndim), input, value)
    at = slices_of(dim, index.ndim)
    return _on_vector(input, lambda target: scattered(target, value, [index], at))


@operator(inplace=True)
@updating
def put(input: Tensor, index: Tensor, source: Tensor, accumulate: bool = False) -> Update | Tensor:
    """Write or add the elements of `source` at indices into the flattened tensor."""
    check_integers("put", index)
    check_same_dtype("put", input, source)
    if index._layout.numel != source._layout.numel:
        raise IndexError(
            f"put: the index (shape {tuple(index.shape)}) and the source (shape "
            f"{tuple(source.shape)}) must have the same number of elements"
        )
    if index._layout.numel and not input._layout.numel:
        raise IndexError(f"put: cannot write into an empty tensor of shape {tuple(input.shape)}")
    check_range("put", index, input._layout.numel, 0, negative=True)
    indices = unraveled(index, input._layout.shape) if input.ndim > 1 else (index,)
    at = Address(tuple(range(len(indices))), tuple(range(index.ndim)))
    source, how = reshaped(source, index._layout.shape), "sum" if accumulate else "set"
    return _on_vector(input, lambda target: scattered(target, source, indices, at, how))


@operator(inplace=True)
def masked_scatter(input: Tensor, mask: Tensor, source: Tensor) -> Tensor:
    """Replace the elements where `mask` is true by those of `source`, taken in order."""
    name = "masked_scatter"
    check_mask(name, mask)
    check_same_dtype(name, input, source)
    shape = shapes.broadcast(input._layout.shape, mask._layout.shape, name=name)
    mask, room = expanded(mask, shape), source._layout.numel
    message = f"{name}: the mask selects {{}} elements, but the source has only {room}"
    checks.check(access.read(count_set(mask)), lambda count: count > room, RuntimeError, message)
    ranks = reshaped(apply(rank_p, reshaped(mask, (math.prod(shape),))), shape)
    spread = apply(take_p, reshaped(source, (room,)), ranks, at=slices_of(0, len(shape)))
    return choose(mask, spread, input).contiguous()
