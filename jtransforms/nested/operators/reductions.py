"""Reductions over any dimensions of a nested tensor."""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import Any

from jtransforms.base import dtypes, shapes
from jtransforms.base.types import Shape
from jtransforms.dispatch.operator import OPERATORS
from jtransforms.nested.base import Call, each_result, handles
from jtransforms.nested.construction import to_strided
from jtransforms.nested.jagged import JaggedTensor
from jtransforms.nested.mapping import by_component, nested_like
from jtransforms.nested.operators.pointwise import as_jagged, in_layout_of, is_packable
from jtransforms.nested.operators.segments import Segments
from jtransforms.nested.rows import NOWHERE
from jtransforms.ops.indexing.masking import lined_up
from jtransforms.ops.pointwise.choosing import where
from jtransforms.tensors.tensor import Tensor, wrap

#: `reduce(call, segments, x)` gives one result or several, as `Segments` shapes them.
Reducer = Callable[[Call, Segments, Tensor], Any]
_REDUCERS: dict[str, Reducer] = {}


def _reducer(*names: str) -> Callable[[Reducer], Reducer]:
    def register(reduce: Reducer) -> Reducer:
        _REDUCERS.update(dict.fromkeys(names, reduce))
        return reduce

    return register


def _without_nan(x: Tensor) -> Tensor:
    return where(x.isnan(), 0, x)


def _root(x: Tensor, power: float) -> Tensor:
    """Take a root whose slope at zero is zero, as that of a norm is."""
    safe = where(x == 0, 1, x)
    return where(x == 0, 0, safe.sqrt() if power == 2 else safe ** (1 / power))


def _squared(x: Tensor) -> Tensor:
    return (x * x.conj()).real if x.is_complex() else x * x


_REDUCERS.update(
    sum=lambda call, over, x: over.sum(x),
    nansum=lambda call, over, x: over.sum(_without_nan(x)),
    prod=lambda call, over, x: over.prod(x),
    mean=lambda call, over, x: over.mean(x),
    nanmean=lambda call, over, x: over.sum(_without_nan(x)) / over.sum((~x.isnan()).to(x.dtype)),
    count_nonzero=lambda call, over, x: over.sum((x != 0).int()),
    any=lambda call, over, x: over.sum((x != 0).int()) != 0,
    all=lambda call, over, x: over.sum((x == 0).int()) == 0,
    amax=lambda call, over, x: over.extreme(x, "amax"),
    amin=lambda call, over, x: over.extreme(x, "amin"),
    aminmax=lambda call, over, x: (over.extreme(x, "amin"), over.extreme(x, "amax")),
)


@_reducer("max", "min", "argmax", "argmin")
def _located(call: Call, over: Segments, x: Tensor) -> Any:
    kind = f"a{call.name[-3:]}"
    if call["dim"] is None:
        return over.extreme(x, kind)
    best = over.extreme(x.detach(), kind)
    positions = lined_up(wrap(over.rows.positions()), 0, x.ndim)
    is_best = (x == over.spread(best)) | x.isnan()
    is_empty = over.sizes(x.ndim) == 0
    index = where(is_empty, 0, over.extreme(where(is_best, positions, NOWHERE), "amin"))
    if call.name.startswith("arg"):
        return index
    if x.dtype.is_floating_point:  # the derivative goes to the first of several equal elements
        best = where(is_empty, best, over.sum(where(positions == over.spread(index), x, 0)))
    return best, index


def _shifted(over: Segments, x: Tensor) -> tuple[Tensor, Tensor]:
    """Return `x` less its largest element, where that is finite, and what was taken off."""
    largest = over.extreme(x.detach().real, "amax")
    largest = where(largest.isinf(), 0, largest)
    return over.rows.masked(x - over.spread(largest)), largest


@_reducer("logsumexp")
def _logsumexp(call: Call, over: Segments, x: Tensor) -> Tensor:
    shifted, largest = _shifted(over, x)
    return over.sum(shifted.exp()).log() + largest


@_reducer("var", "std", "var_mean", "std_mean")
def _moments(call: Call, over: Segments, x: Tensor) -> Any:
    unbiased = call["dim"] if isinstance(call["dim"], bool) else call["unbiased"]
    correction = (
        int(unbiased is None or unbiased) if call["correction"] is None else call["correction"]
    )
    mean = over.mean(x)
    squares = over.sum(_squared(x - over.spread(mean)))
    freedom = over.sizes(x.ndim) - correction
    undefined = squares.detach() * math.inf
    spread = where(freedom > 0, squares / where(freedom > 0, freedom, 1), undefined)
    spread = _root(spread, 2) if call.name.startswith("std") else spread
    return (spread, mean) if call.name.endswith("mean") else spread


@_reducer("norm", "vector_norm")
def _norm(call: Call, over: Segments, x: Tensor) -> Tensor:
    order = call["p" if call.name == "norm" else "ord"]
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


def _over_rows(call: Call, x: JaggedTensor, dims: Shape) -> Any:
    sample = _sample(call, x)
    samples = [sample] if isinstance(sample, Tensor) else sample
    over = Segments(x, dims)
    data = over.data() if call["dtype"] is None else over.data().to(call["dtype"])
    if call.name in ("sum", "nansum", "prod", "logsumexp"):
        data = data.to(samples[0].dtype)
        data = data.int() if data.dtype is dtypes.bool else data
    results = _REDUCERS[call.name](call, over, data.to(dtypes.opmath(data.dtype)))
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


@handles("<reduction>")
def _reduce(call: Call) -> Any:
    x, dim = call.input, call["dim"]
    if call.name in ("max", "min") and len(call.tensors()) == 2:
        return OPERATORS[f"{call.name}imum"].call(*call.tensors())
    is_all = dim is None or isinstance(dim, bool) or dim in ((), [])
    if call.name in ("any", "all") and dim in ((), []):
        return x != 0
    dims = tuple(range(x.ndim)) if is_all else shapes.wrap_dims(dim, x.ndim)
    ragged = {d for d, size in enumerate(x._regular_sizes()) if size is None}
    if 0 in dims and not ragged <= set(dims):
        raise RuntimeError(
            f"{call.name}: cannot reduce the batch of a nested tensor of shape {x._describe()} and keep "
            "a ragged dimension. Reduce that too, or use to_padded_tensor."
        )
    is_native = (
        call.name in _REDUCERS and call["p"] != "nuc" and not (is_all and "arg" in call.name)
    )
    if isinstance(x, JaggedTensor) and not ragged & set(dims):
        return _within_rows(call, x, dims)
    if is_native and isinstance(x, JaggedTensor):
        return _over_rows(call, x, dims)
    if len(dims) == x.ndim:
        return _over_everything(call, x)
    if is_packable(call) and (is_native or not ragged & set(dims)):
        return in_layout_of(call, _reduce(as_jagged(call)))
    if 0 in dims:
        return call.but(x.to_padded_tensor(0)).run() if not ragged else call.refuse(f"over {dims}")
    result = by_component(_moved(call, dims))
    is_dense = ragged <= set(dims) and (ragged or 1 in dims)
    return result if is_dense else nested_like(x, result)


@handles("softmax", "log_softmax", "cumsum", "cumprod", "cummax", "cummin", "logcumsumexp")
@handles("sort", "argsort", "glu", "normalize")
def _along(call: Call) -> Any:
    """Run an operator that acts along one dimension, and keeps the others."""
    x = call.input
    dim = shapes.wrap_dim(call["dim"], x.ndim)
    if dim == 0:
        call.refuse("along the batch")
    if not isinstance(x, JaggedTensor):
        if is_packable(call):
            return in_layout_of(call, _along(as_jagged(call)))
    elif dim != x._dim:
        result = call.but(x._rows.guarded(x._buffer, x._dim - 1), dim=dim - 1).run()
        return each_result(x._with, result)
    elif call.name == "normalize":
        return x / x.norm(call["p"], dim, keepdim=True).clamp_min(call["eps"])
    elif call.name in ("softmax", "log_softmax", "cumsum", "cumprod"):
        return _along_rows(call, x)
    return nested_like(x, by_component(call.but(dim=dim - 1)))


def _along_rows(call: Call, x: JaggedTensor) -> JaggedTensor:
    dtype = _sample(call, x).dtype
    over = Segments(x, (x._dim,))
    data = over.data().to(dtype).to(dtypes.opmath(dtype))
    if call.name.startswith("cum"):
        result = over.scan(data, call.name.removeprefix("cum"))
    else:
        shifted = data - over.spread(over.extreme(data.detach(), "amax"))
        total = over.rows.masked(over.spread(over.sum(shifted.exp())), 1)
        result = shifted.exp() / total if call.name == "softmax" else shifted - total.log()
    return JaggedTensor._from_rows_first(result.to(dtype), x._rows, x._dim)
