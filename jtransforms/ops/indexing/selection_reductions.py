"""Reductions and losses of deferred selections: the unselected entries are made to count for nothing."""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import Any

from jtransforms.base import dtypes, shapes
from jtransforms.core import checks
from jtransforms.dispatch.apply import apply
from jtransforms.dispatch.operator import OPERATORS, Operator
from jtransforms.ops.indexing.addressing import slices_of
from jtransforms.ops.indexing.kernels import extreme, rank_p, take_p
from jtransforms.ops.indexing.masking import count_set
from jtransforms.ops.indexing.selection import HANDLERS, Selection, pointwise, refuse
from jtransforms.tensors import access
from jtransforms.tensors.tensor import Tensor


def options_of(op: Operator, args: tuple[Any, ...], kwargs: dict[str, Any]) -> dict[str, Any]:
    """Return every argument of a call by name, in order."""
    bound = op.signature.declared.bind(*args, **kwargs)
    bound.apply_defaults()
    return dict(bound.arguments)


class _Reduction:
    """One call of a reduction on a selection."""

    def __init__(self, op: Operator, options: dict[str, Any]) -> None:
        self.op, self.options = op, options
        self.input: Selection = options.pop(next(iter(options)))
        if isinstance(options.get("dim"), bool):  # var(x, unbiased)
            options["dim"], options["unbiased"] = None, options["dim"]
        dim, rank = options.get("dim"), self.input.ndim
        self.dims = (() if dim is None else shapes.wrap_dims(dim, rank)) or tuple(range(rank))
        self.keepdim: bool = options.get("keepdim", False)

    def with_filler(self, filler: Any) -> Any:
        """Run the operator itself, with `filler` for the unselected entries."""
        return self.op.function(self.input._filled(filler), **self.options)

    def count(self) -> Tensor:
        """Return how many selected elements go into each element of the result."""
        others = (self.input._full.shape[dim] for dim in self.dims if dim != self.input._dim)
        return count_set(self.input._mask.flat) * math.prod(others)

    def widened(self, dtype: dtypes.DType) -> Selection:
        """Return the input in the type to compute in, or refuse integers as the operator would."""
        if dtype.category < dtypes.FLOATING:
            raise RuntimeError(
                f"{self.op.name}: expected floating-point or complex numbers, got {dtype}. "
                "Convert the tensor first, as with .float()."
            )
        full = self.input._full.to(dtype).to(dtypes.opmath(dtype))
        return Selection(full, self.input._dim, self.input._mask)


def _mean(call: _Reduction) -> Tensor:
    dtype = call.options["dtype"] or call.input.dtype
    total = call.widened(dtype)._filled(0).sum(call.dims, call.keepdim)
    return (total / call.count()).to(dtype)


def _variance(call: _Reduction) -> Any:
    name, dtype, count = call.op.name, call.input.dtype, call.count()
    unbiased, correction = call.options["unbiased"], call.options["correction"]
    if unbiased is not None and correction is not None:
        raise TypeError(f"{name}: pass unbiased or correction, not both")
    if correction is None:
        correction = int(unbiased is not False)
    input = call.widened(dtype)
    mean = input._filled(0).sum(call.dims, True) / count
    deviations = Selection(input._filled(0) - mean, input._dim, input._mask)._filled(0)
    freedom = (count.to(input.dtype.to_real()) - correction).clamp_min(0)
    if name.startswith("std"):  # the norm's slope at zero is zero, as that of std is
        norm = OPERATORS["linalg.vector_norm"].function(deviations, 2, call.dims, call.keepdim)
        spread = norm / freedom.sqrt()
    else:
        spread = (deviations * deviations.conj()).real.sum(call.dims, call.keepdim) / freedom
    spread = spread.to(dtype.to_real())
    return (spread, mean.reshape(spread.shape).to(dtype)) if name.endswith("mean") else spread


def _check_not_empty(call: _Reduction) -> None:
    message = (
        f"{call.op.name}: the mask selects nothing, and this reduction has no value for an empty "
        "tensor. Reduce jt.where(mask, x, filler) instead."
    )
    count = access.read(count_set(call.input._mask.flat))
    checks.check(count, lambda selected: selected == 0, RuntimeError, message)


def _among_selected(call: _Reduction, index: Tensor) -> Tensor:
    """Turn the index of an extreme among all entries into its index among the selected ones."""
    input = call.input
    ranks = apply(rank_p, input._mask.flat)
    if len(call.dims) == 1:
        return apply(take_p, ranks, index, at=slices_of(0, index.ndim))
    size, inner = input._full.shape[input._dim], math.prod(input._full.shape[input._dim + 1 :])
    rank = apply(take_p, ranks, index // inner % size, at=slices_of(0, index.ndim))
    return (index // (inner * size) * count_set(input._mask.flat) + rank) * inner + index % inner


def _extreme(call: _Reduction) -> Any:
    _check_not_empty(call)
    name, dtype = call.op.name, call.input.dtype.dtype
    if name == "aminmax":
        low, high = (call.with_filler(extreme(dtype, highest=side)) for side in (True, False))
        return low._make((low.min, high.max))
    result = call.with_filler(extreme(dtype, highest=name.endswith("min")))
    if name.startswith("arg"):
        return _among_selected(call, result)
    if isinstance(result, Tensor):
        return result
    return result._make((result.values, _among_selected(call, result.indices)))


def _norm(call: _Reduction) -> Any:
    order = call.options["p" if call.op.name == "norm" else "ord"]
    if order == "nuc":
        call.input._refuse("The nuclear norm")
    is_negative = not isinstance(order, str | None) and order < 0
    if is_negative or order == math.inf:
        _check_not_empty(call)
    return call.with_filler(math.inf if is_negative else 0)


def _logsumexp(call: _Reduction) -> Any:
    if call.input.dtype.category < dtypes.FLOATING:
        call.input = call.widened(dtypes.get_default_dtype())
    return call.with_filler(-math.inf)


def _skipping_nan(call: _Reduction) -> Any:
    """Run an order statistic, or `nanmean`, through the form that passes over NaN."""
    input, name = call.input, call.op.name
    has_indices = name.endswith("median") and call.options.get("dim") is not None
    if input.dtype.category < dtypes.FLOATING or has_indices:
        input._refuse(f"This form of {name}")
    call.op = OPERATORS[f"nan{name.removeprefix('nan')}"]
    result = call.with_filler(math.nan)
    if name.startswith("nan"):
        return result
    return result.masked_fill(input._filled(0).isnan().any(call.dims, call.keepdim), math.nan)


def _neutral(filler: int) -> Callable[[_Reduction], Any]:
    return lambda call: call.with_filler(filler)


_ACROSS_SELECTED: dict[str, Callable[[_Reduction], Any]] = {
    **dict.fromkeys(("sum", "nansum", "any", "count_nonzero"), _neutral(0)),
    **dict.fromkeys(("prod", "all"), _neutral(1)),
    **dict.fromkeys(("max", "min", "amax", "amin", "aminmax", "argmax", "argmin"), _extreme),
    **dict.fromkeys(("var", "std", "var_mean", "std_mean"), _variance),
    **dict.fromkeys(("norm", "linalg.vector_norm"), _norm),
    **dict.fromkeys(("nanmean", "median", "nanmedian"), _skipping_nan),
    "mean": _mean,
    "logsumexp": _logsumexp,
}


def _reduce(op: Operator, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    options = options_of(op, args, kwargs)
    if any(isinstance(options.get(name), Tensor) for name in ("dim", "other")):  # max(x, y)
        return pointwise(op, args, kwargs)
    call = _Reduction(op, options)
    input = call.input
    if input._dim in call.dims:
        return _ACROSS_SELECTED[op.name](call)
    dim = input._dim - (0 if call.keepdim else sum(each < input._dim for each in call.dims))
    result = call.with_filler(1)
    if isinstance(result, Tensor):
        return Selection(result, dim, input._mask)
    return getattr(result, "_make", tuple)([Selection(each, dim, input._mask) for each in result])


def _loss_options(op: Operator, args: tuple[Any, ...], kwargs: dict[str, Any]) -> dict[str, Any]:
    options = options_of(op, args, kwargs)
    is_legacy = options.get("size_average") is not None or options.get("reduce") is not None
    if is_legacy or options["reduction"] not in ("none", "sum", "mean"):
        refuse(op, args, kwargs)
    return options


def _reduced(losses: Selection, reduction: str) -> Tensor:
    return losses if reduction == "none" else losses.sum() if reduction == "sum" else losses.mean()


def _pointwise_loss(op: Operator, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Tensor:
    options = _loss_options(op, args, kwargs)
    if options.get("weight") is not None and "cross_entropy" not in op.name:
        refuse(op, args, kwargs)  # such a mean divides by the sum of the weights
    return _reduced(pointwise(op, (), options | {"reduction": "none"}), options["reduction"])


def _class_loss(op: Operator, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    options = _loss_options(op, args, kwargs)
    input, target = options["input"], options["target"]
    if not all(isinstance(x, Selection) and x._dim == 0 for x in (input, target)) or input.ndim < 2:
        refuse(op, args, kwargs)
    target, reduction = target._moved_to(op.name, input._mask), options["reduction"]
    is_index = target.dtype.category < dtypes.FLOATING
    options["input"] = input._filled()
    options["target"] = (
        target.long()._filled(options["ignore_index"]) if is_index else target._filled()
    )
    if is_index and reduction != "none":
        return op.function(**options)
    losses = op.function(**options | {"reduction": "none"})
    return _reduced(Selection(losses, 0, input._mask), reduction)


HANDLERS.update(dict.fromkeys(_ACROSS_SELECTED, _reduce))
for _name in ("mse", "l1", "smooth_l1", "huber", "soft_margin", "poisson_nll"):
    HANDLERS[f"nn.functional.{_name}_loss"] = _pointwise_loss
for _name in ("binary_cross_entropy", "binary_cross_entropy_with_logits"):
    HANDLERS[f"nn.functional.{_name}"] = _pointwise_loss
for _name in ("cross_entropy", "nll_loss"):
    HANDLERS[f"nn.functional.{_name}"] = _class_loss
