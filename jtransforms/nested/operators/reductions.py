"""Reductions over any dimensions of a nested tensor."""

from __future__ import annotations

import math
from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

from jtransforms.base import dtypes, shapes
from jtransforms.base.types import Shape
from jtransforms.dispatch.tags import REDUCTION
from jtransforms.nested.base import Call, each_result, handles
from jtransforms.nested.construction import to_strided
from jtransforms.nested.jagged import JaggedTensor
from jtransforms.nested.mapping import by_component, nested_like
from jtransforms.nested.operators.pointwise import as_jagged, in_layout_of, is_packable
from jtransforms.nested.operators.segments import Segments
from jtransforms.nested.rows import NOWHERE
from jtransforms.ops.indexing.masking import lined_up
from jtransforms.ops.nn.activations import glu
from jtransforms.ops.nn.normalization import normalize
from jtransforms.ops.pointwise.choosing import where
from jtransforms.ops.reductions.sums import std_mean, var_mean
from jtransforms.ops.reductions.vector_norms import vector_norm
from jtransforms.tensors.tensor import Tensor, wrap


class _Reducer(NamedTuple):
    """How an operator reduces the ragged dimension."""

    #: `reduce(call, segments, x)` gives one result or several, as `Segments` shapes them.
    reduce: Callable[[Call, Segments, Tensor], Any]
    #: Whether it computes in its result's type.
    accumulates: bool = False
    #: Whether it gives positions, which without a `dim` count all elements.
    is_positional: bool = False


def _without_nan(x: Tensor) -> Tensor:
    return where(x.isnan(), 0, x)


def _root(x: Tensor, power: float) -> Tensor:
    """Take a root whose slope at zero is zero, as that of a norm is."""
    safe = where(x == 0, 1, x)
    return where(x == 0, 0, safe.sqrt() if power == 2 else safe ** (1 / power))


def _squared(x: Tensor) -> Tensor:
    return (x * x.conj()).real if x.is_complex() else x * x


def _located(call: Call, over: Segments, x: Tensor, kind: str) -> Any:
    if call["dim"] is None:
        return over.extreme(x, kind)
    best = over.extreme(x.detach(), kind)
    positions = lined_up(wrap(over.rows.positions()), 0, x.ndim)
    is_best = (x == over.spread(best)) | x.isnan()
    is_empty = over.sizes(x.ndim) == 0
    index = where(is_empty, 0, over.extreme(where(is_best, positions, NOWHERE), "amin"))
    if x.dtype.is_floating_point:  # the derivative goes to the first of several equal elements
        best = where(is_empty, best, over.sum(where(positions == over.spread(index), x, 0)))
    return best, index


def _position(call: Call, over: Segments, x: Tensor, kind: str) -> Any:
    return _located(call, over, x.detach(), kind)[1]


def _shifted(over: Segments, x: Tensor) -> tuple[Tensor, Tensor]:
    """Return `x` less its largest element, where that is finite, and what was taken off."""
    largest = over.extreme(x.detach().real, "amax")
    largest = where(largest.isinf(), 0, largest)
    return over.rows.masked(x - over.spread(largest)), largest


def _logsumexp(call: Call, over: Segments, x: Tensor) -> Tensor:
    shifted, largest = _shifted(over, x)
    return over.sum(shifted.exp()).log() + largest


def _moments(call: Call, over: Segments, x: Tensor, root: bool, with_mean: bool) -> Any:
    unbiased = call["dim"] if isinstance(call["dim"], bool) else call["unbiased"]
    correction = (
        int(unbiased is None or unbiased) if call["correction"] is None else call["correction"]
    )
    mean = over.mean(x)
    squares = over.sum(_squared(x - over.spread(mean)))
    freedom = over.sizes(x.ndim) - correction
    undefined = squares.detach() * math.inf
    spread = where(freedom > 0, squares / where(freedom > 0, freedom, 1), undefined)
    spread = _root(spread, 2) if root else spread
    return (spread, mean) if with_mean else spread


def _norm(over: Segments, x: Tensor, order: Any) -> Tensor:
    power = 2 if order in (None, "fro") else order
    if power == 2:
        return _root(over.sum(_squared(x)), 2)
    if power == 0:
        return over.sum((x != 0).int())
    if math.isinf(power):
        return over.extreme(x.abs(), "amax" if power > 0 else "amin").clamp_min(0)
    powers = where(x == 0, 0 if power > 0 else math.inf, where(x == 0, 1, x).abs() ** power)
    return _root(over.sum(powers), power)


def _sample(call: Call, x: JaggedTensor) -> Any:
    """Run the operator on a small dense tensor, to check the arguments and to learn the dtypes."""
    sizes = [min(size, 1) if size is not None else 2 for size in x._regular_sizes()]
    sizes[0] = 1
    changes = {"correction": 0} if call["correction"] else {}
    return call.but(x._buffer.new_ones(sizes), **changes).run()


def _over_rows(call: Call, x: JaggedTensor, dims: Shape, reducer: _Reducer) -> Any:
    sample = _sample(call, x)
    samples = [sample] if isinstance(sample, Tensor) else sample
    over = Segments(x, dims)
    data = over.data() if call["dtype"] is None else over.data().to(call["dtype"])
    if reducer.accumulates:
        data = data.to(samples[0].dtype)
        data = data.int() if data.dtype is dtypes.bool else data
    results = reducer.reduce(call, over, data.to(dtypes.opmath(data.dtype)))
    remaining = iter([results] if isinstance(results, Tensor) else results)
    return each_result(
        lambda like: over.finish(next(remaining).to(like.dtype), bool(call["keepdim"])), sample
    )


def _moved(call: Call, dims: Shape) -> Call:
    """Return the call with its dimensions counted without the batch."""
    moved = tuple(dim - 1 for dim in dims)
    return call.but(dim=moved[0] if isinstance(call["dim"], int) else moved)


def _within_rows(call: Call, x: JaggedTensor, dims: Shape) -> Any:
    result = _moved(call, dims).but(x._rows.guarded(x._buffer, x._dim - 1)).run()
    dim = x._dim if call["keepdim"] else x._dim - sum(dim < x._dim for dim in dims)
    return each_result(lambda buffer: JaggedTensor(buffer, x._rows, dim), result)


def _over_everything(call: Call, x: Any) -> Any:
    elements = (to_strided(x) if isinstance(x, JaggedTensor) else x)._elements()
    dim = call["dim"]
    whole = (
        call
        if dim is None or isinstance(dim, bool)
        else call.but(dim=0 if isinstance(dim, int) else (0,))
    )
    result = whole.but(elements).run()
    return each_result(lambda y: y.view([1] * x.ndim), result) if call["keepdim"] else result


@handles(REDUCTION)
def _reduce(call: Call, reducer: _Reducer | None = None) -> Any:
    x, dim = call.input, call["dim"]
    is_all = dim is None or isinstance(dim, bool) or dim in ((), [])
    dims = tuple(range(x.ndim)) if is_all else shapes.wrap_dims(dim, x.ndim)
    ragged = {d for d, size in enumerate(x._regular_sizes()) if size is None}
    if 0 in dims and not ragged <= set(dims):
        raise RuntimeError(
            f"{call.name}: cannot reduce the batch of a nested tensor of shape {x._describe()} and keep "
            "a ragged dimension. Reduce that too, or use to_padded_tensor."
        )
    if reducer and (call["p"] == "nuc" or (is_all and reducer.is_positional)):
        reducer = None
    if isinstance(x, JaggedTensor) and not ragged & set(dims):
        return _within_rows(call, x, dims)
    if reducer and isinstance(x, JaggedTensor):
        return _over_rows(call, x, dims, reducer)
    if len(dims) == x.ndim:
        return _over_everything(call, x)
    if is_packable(call) and (reducer or not ragged & set(dims)):
        return in_layout_of(call, _reduce(as_jagged(call), reducer))
    if 0 in dims:
        return call.but(x.to_padded_tensor(0)).run() if not ragged else call.refuse(f"over {dims}")
    result = by_component(_moved(call, dims))
    is_dense = ragged <= set(dims) and (ragged or 1 in dims)
    return result if is_dense else nested_like(x, result)


def _reduces(operator: Any, reduce: Callable[..., Any], **traits: bool) -> None:
    handles(operator, reducer=_Reducer(reduce, **traits))(_reduce)


def _nanmean(call: Call, over: Segments, x: Tensor) -> Tensor:
    return over.sum(_without_nan(x)) / over.sum((~x.isnan()).to(x.dtype))


_reduces(Tensor.sum, lambda call, over, x: over.sum(x), accumulates=True)
_reduces(Tensor.nansum, lambda call, over, x: over.sum(_without_nan(x)), accumulates=True)
_reduces(Tensor.prod, lambda call, over, x: over.prod(x), accumulates=True)
_reduces(Tensor.logsumexp, _logsumexp, accumulates=True)
_reduces(Tensor.mean, lambda call, over, x: over.mean(x))
_reduces(Tensor.nanmean, _nanmean)
_reduces(Tensor.count_nonzero, lambda call, over, x: over.sum((x != 0).int()))
_reduces(Tensor.amax, lambda call, over, x: over.extreme(x, "amax"))
_reduces(Tensor.amin, lambda call, over, x: over.extreme(x, "amin"))
_reduces(Tensor.aminmax, lambda call, over, x: (over.extreme(x, "amin"), over.extreme(x, "amax")))
_reduces(Tensor.argmax, partial(_position, kind="amax"), is_positional=True)
_reduces(Tensor.argmin, partial(_position, kind="amin"), is_positional=True)
_reduces(Tensor.var, partial(_moments, root=False, with_mean=False))
_reduces(Tensor.std, partial(_moments, root=True, with_mean=False))
_reduces(var_mean, partial(_moments, root=False, with_mean=True))
_reduces(std_mean, partial(_moments, root=True, with_mean=True))
_reduces(Tensor.norm, lambda call, over, x: _norm(over, x, call["p"]))
_reduces(vector_norm, lambda call, over, x: _norm(over, x, call["ord"]))


@handles(Tensor.max, kind="amax", pairwise=Tensor.maximum)
@handles(Tensor.min, kind="amin", pairwise=Tensor.minimum)
def _extreme(call: Call, kind: str, pairwise: Callable[..., Tensor]) -> Any:
    if len(call.tensors()) == 2:
        return pairwise(*call.tensors())
    return _reduce(call, _Reducer(partial(_located, kind=kind)))


@handles(Tensor.any, reduce=lambda call, over, x: over.sum((x != 0).int()) != 0)
@handles(Tensor.all, reduce=lambda call, over, x: over.sum((x == 0).int()) == 0)
def _logical(call: Call, reduce: Callable[..., Tensor]) -> Any:
    return call.input != 0 if call["dim"] in ((), []) else _reduce(call, _Reducer(reduce))


def _along_rows(compute: Callable[[Segments, Tensor], Tensor], call: Call, x: JaggedTensor) -> Any:
    dtype, over = _sample(call, x).dtype, Segments(x, (x._dim,))
    result = compute(over, over.data().to(dtype).to(dtypes.opmath(dtype)))
    return JaggedTensor._from_rows_first(result.to(dtype), x._rows, x._dim)


def _softmax(over: Segments, x: Tensor, log: bool = False) -> Tensor:
    shifted = x - over.spread(over.extreme(x.detach(), "amax"))
    total = over.rows.masked(over.spread(over.sum(shifted.exp())), 1)
    return shifted - total.log() if log else shifted.exp() / total


def _normalized(call: Call, x: JaggedTensor) -> Tensor:
    return x / x.norm(call["p"], x._dim, keepdim=True).clamp_min(call["eps"])


@handles(Tensor.cummax, Tensor.cummin, Tensor.logcumsumexp, Tensor.sort, Tensor.argsort, glu)
@handles(Tensor.cumsum, packed=partial(_along_rows, partial(Segments.scan, kind="sum")))
@handles(Tensor.cumprod, packed=partial(_along_rows, partial(Segments.scan, kind="prod")))
@handles(Tensor.softmax, packed=partial(_along_rows, _softmax))
@handles(Tensor.log_softmax, packed=partial(_along_rows, partial(_softmax, log=True)))
@handles(normalize, packed=_normalized)
def _along(call: Call, packed: Callable[[Call, JaggedTensor], Tensor] | None = None) -> Any:
    """Run an operator that acts along one dimension. `packed` is its form for the ragged one."""
    x = call.input
    dim = shapes.wrap_dim(call["dim"], x.ndim)
    if dim == 0:
        call.refuse("along the batch")
    if not isinstance(x, JaggedTensor):
        if is_packable(call):
            return in_layout_of(call, _along(as_jagged(call), packed))
    elif dim != x._dim:
        result = call.but(x._rows.guarded(x._buffer, x._dim - 1), dim=dim - 1).run()
        return each_result(x._with, result)
    elif packed is not None:
        return packed(call, x)
    return nested_like(x, by_component(call.but(dim=dim - 1)))
