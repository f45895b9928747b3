"""Matrix products, and the layers and losses of neural networks."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from jtransforms.base import dtypes
from jtransforms.dispatch.operator import operator_of
from jtransforms.nested.base import Call, handles
from jtransforms.nested.construction import as_nested_tensor, to_jagged
from jtransforms.nested.jagged import JaggedTensor, RaggedSize
from jtransforms.nested.mapping import broadcast_by_component, by_component, nested_like
from jtransforms.nested.operators.pointwise import as_jagged, in_layout_of, is_packable, pointwise
from jtransforms.nested.operators.projection import projected
from jtransforms.nested.rows import Rows, may_be_tracked, repeat_rows, running_total
from jtransforms.nested.strided import StridedTensor
from jtransforms.nested.tables import derive
from jtransforms.ops.products.matrices import matmul
from jtransforms.tensors.tensor import Tensor

#: Up to this many elements, a matrix for each row costs less than a program for each length.
_SMALL_MATRIX = 4096


def _factor(x: JaggedTensor, *partners: Tensor | None) -> Tensor:
    """Return the buffer for a product, whose partners' derivatives sum over all its rows."""
    rows, axis = x._rows, x._dim - 1
    return rows.masked(x._buffer, 0, axis) if any(map(may_be_tracked, partners)) else x._buffer


def _check_regular(call: Call, x: Any, count: int) -> None:
    if x.ndim <= count or None in x._regular_sizes()[x.ndim - count :]:
        raise RuntimeError(
            f"{call.name}: the last {count} dimension(s) of a nested tensor of shape {x._describe()} "
            "must be regular, and not the batch"
        )


def _only_input_is_nested(call: Call) -> Any:
    if len(call.nested()) > 1 or not call.input.is_nested:
        call.refuse("with nested parameters")
    return call.input


@handles("linear", "layer_norm", "rms_norm", "embedding", "one_hot")
def _rowwise(call: Call) -> Any:
    """Run an operator that maps the last few dimensions, with shared parameters."""
    x, shape = _only_input_is_nested(call), call["normalized_shape"]
    shape = shape if shape is None or isinstance(shape, Sequence) else (shape,)
    if shape is not None and any(isinstance(size, RaggedSize) for size in shape):
        return _norm_over_rows(call, x, shape)
    _check_regular(call, x, int(call.name == "linear") if shape is None else len(shape))
    if isinstance(x, StridedTensor):
        if is_packable(call):
            return in_layout_of(call, _rowwise(as_jagged(call)))
        if call.name in ("embedding", "one_hot"):
            flat = call.but(x._elements()).run()
            wider = x._geometry.packed(
                [(*size, flat.size(1)) for size in x._geometry.sizes], x.ndim
            )
            return StridedTensor(flat.contiguous().flatten(), wider)
        return nested_like(x, by_component(call))
    rows, axis = x._rows, x._dim - 1
    if call.name == "linear":
        weight, bias = call["weight"], call["bias"]
        buffer = _factor(x, weight)
        if bias is not None and bias.ndim > 1:
            call.refuse("with a bias of more than one dimension")
        is_usual = bias is None or (bias.dtype is x.dtype and bias.shape == weight.shape[:1])
        if is_usual and weight.ndim == 2 and (product := projected(buffer, weight.T)) is not None:
            return x._with(product if bias is None else product + bias)
    elif call["scale_grad_by_freq"] or call["max_norm"] is not None:  # these count the indices
        return _without_padding(call, x)
    elif shape is None:
        buffer = rows.masked(x._buffer, 0, axis)
    else:
        is_tracked = any(map(may_be_tracked, (x._buffer, call["weight"], call["bias"])))
        buffer = rows.harmless(x._buffer, axis) if is_tracked else x._buffer
    return x._with(call.but(buffer).run())


def _without_padding(call: Call, x: JaggedTensor) -> JaggedTensor:
    """Run an operator on exactly the components' rows, as its batch."""
    exact = x._exact(call.name)
    rows = Rows(derive(running_total, x._rows.sizes()), None, None, len(exact), True)
    return JaggedTensor._from_rows_first(call.but(exact).run(), rows, x._dim)


def _norm_over_rows(call: Call, x: Any, shape: Sequence[Any]) -> Any:
    if tuple(shape) != tuple(x.shape[1:][-len(shape) :]):
        raise RuntimeError(
            f"{call.name}: normalized_shape {tuple(shape)} does not end {x._describe()}"
        )
    if call["weight"] is not None or call["bias"] is not None or call.name != "layer_norm":
        call.refuse("over the ragged dimension, other than layer_norm without parameters,")
    dims = tuple(range(x.ndim - len(shape), x.ndim))
    centred = x - x.mean(dims, keepdim=True)
    return centred * (centred.square().mean(dims, keepdim=True) + call["eps"]).rsqrt()


@handles(
    "group_norm", "instance_norm", "local_response_norm", "dropout1d", "dropout2d", "dropout3d"
)
def _per_sample(call: Call) -> Any:
    """Run an operator on channels, in dimension 1, that treats each sample of a batch alone."""
    x = _only_input_is_nested(call)
    if x.ndim < 2 or x._regular_sizes()[1] is None or call["running_mean"] is not None:
        call.refuse("with ragged channels or running statistics")
    result = by_component(call, run=lambda one: one.but(one.input.unsqueeze(0)).run()[0])
    return x if call["inplace"] else nested_like(x, result)


@handles("batch_norm")
def _batch_norm(call: Call) -> Any:
    x = _only_input_is_nested(call)
    if not is_packable(call) or x._regular_sizes()[1] is None:
        call.refuse("with ragged channels, or without exactly one ragged dimension,")
    return in_layout_of(call, _without_padding(call, as_jagged(call).input))


@handles("prelu")
def _prelu(call: Call) -> Any:
    x, weight = _only_input_is_nested(call), call["weight"]
    slope = weight.reshape(()) if weight.numel() == 1 else weight.view(-1, *[1] * (x.ndim - 2))
    return x.where(x > 0, x * slope)


def _jagged_product(left: Any, right: Any) -> Any:
    """Multiply without knowing the lengths, or return `None`."""
    if isinstance(right, JaggedTensor) and not left.is_nested:
        if left.ndim < 2 or right.ndim < 3:
            return None
        product = _jagged_product(right.mT, left.mT)
        return None if product is None else product.mT
    if not isinstance(left, JaggedTensor) or isinstance(right, StridedTensor):
        return None
    rows, rank, dim = left._rows, left.ndim, left._dim
    if isinstance(right, JaggedTensor):
        if right.ndim != rank or rank < 3:
            return None
        right = JaggedTensor(right._placed_as("matmul", rows), rows, right._dim)
        if dim == right._dim < rank - 2:
            return left._with(
                matmul(rows.guarded(left._buffer, dim - 1), rows.guarded(right._buffer, dim - 1))
            )
        is_contracted = (dim, right._dim) == (rank - 1, rank - 2)
        if not is_contracted or left.size(-2) * right.size(-1) > _SMALL_MATRIX:
            return None
        return (left.mT.unsqueeze(-1) * right.unsqueeze(-2)).sum(-3)
    if dim == rank - 1 or right.ndim > rank:
        return None
    back = rank - dim
    if back > 2 and right.ndim >= back and right.size(-back) != 1:
        return None
    if right.ndim < rank or len(right) == 1:
        shared = right[0] if right.ndim == rank else right
        buffer = _factor(left, shared)
        product = projected(buffer, shared)
        return left._with(matmul(buffer, shared) if product is None else product)
    if back != 2 or len(right) != len(left) or right.size(-1) * right.size(-2) > _SMALL_MATRIX:
        return None
    vectors = rows.masked(left._rows_first()).unsqueeze(-2)
    product = matmul(vectors, repeat_rows(right, rows.owners())).squeeze(-2)
    return JaggedTensor._from_rows_first(product, rows, dim)


@handles("matmul", "linalg.matmul", "bmm")
def _matmul(call: Call) -> Any:
    operands: list[Any] = call.tensors()
    left, right = operands
    like, rank = call.nested()[0], max(left.ndim, right.ndim)
    if call.name == "bmm" and not (left.ndim == right.ndim == 3 and len(left) == len(right)):
        raise RuntimeError("bmm: expected two 3-D tensors with the same number of matrices")
    if any(x.ndim != rank or rank < 3 for x in call.nested()) and not (
        rank == 2 and right.ndim == 1
    ):
        call.refuse("where the batch would be a dimension of the matrices")
    if left.is_nested != right.is_nested:
        inner = left._regular_sizes()[-1] if left.is_nested else right._regular_sizes()[-2]
        if inner is None:
            raise RuntimeError(
                f"{call.name}: the ragged dimension of shape {like._describe()} cannot be contracted "
                "with a dense tensor"
            )
    if isinstance(like, StridedTensor) and len(call.nested()) == 1 and is_packable(call):
        return in_layout_of(call, _matmul(as_jagged(call)))
    if (product := _jagged_product(left, right)) is not None:
        return product
    result = broadcast_by_component(Call(operator_of(matmul), (left, right), {}), rank)
    kept = [*left._regular_sizes()[:-1]] if left.is_nested else [1] * (rank - 1)
    kept.append(right._regular_sizes()[-1] if right.is_nested else 1)
    if isinstance(like, JaggedTensor):
        if None not in kept:
            return result
        if kept.count(None) == 1:
            return nested_like(like, result, kept.index(None))
        return as_nested_tensor(result, layout=StridedTensor._kind)
    return nested_like(like, result)


def _reduction(call: Call) -> str:
    if call["size_average"] is not None or call["reduce"] is not None:
        call.refuse("with size_average or reduce, in place of reduction,")
    reduction: str = call["reduction"]
    return reduction


def _reduced(call: Call, losses: Any) -> Any:
    reduction = _reduction(call)
    if reduction == "batchmean" and call.name == "kl_div":
        return losses.sum() / len(losses)
    if reduction not in ("none", "sum", "mean"):
        raise ValueError(f"{call.name}: {reduction} is not a valid value for reduction")
    return losses if reduction == "none" else getattr(losses, reduction)()


@handles("mse_loss", "l1_loss", "smooth_l1_loss", "huber_loss", "soft_margin_loss", "kl_div")
@handles("binary_cross_entropy", "binary_cross_entropy_with_logits", "poisson_nll_loss")
def _elementwise_loss(call: Call) -> Any:
    if not (call.input.is_nested and call["target"].is_nested):
        call.refuse("with one dense operand")
    if call["weight"] is not None and not call.name.startswith("binary"):
        call.refuse("with a weight")
    _reduction(call)
    return _reduced(call, pointwise(call.but(reduction="none")))


@handles("cross_entropy", "nll_loss")
def _classification(call: Call) -> Any:
    """Classes lie in dimension 1, as for dense tensors, or in dimension 2 if 1 is ragged."""
    scores, target, reduction = call.input, call["target"], _reduction(call)
    if len(call.nested()) != 2 or not (scores.is_nested and target.is_nested):
        call.refuse("with one dense operand")
    scores, target = (to_jagged(x) if isinstance(x, StridedTensor) else x for x in (scores, target))
    rows = scores._rows
    labels = target._with(target._placed_as(call.name, rows))._rows_first()
    is_soft = target.ndim == scores.ndim
    if scores.ndim < 3 or target._dim != (scores._dim if is_soft else max(scores._dim - 1, 1)):
        raise RuntimeError(
            f"{call.name}: scores of shape {scores._describe()} do not fit targets of shape "
            f"{target._describe()}"
        )
    ignored = 0 if is_soft else call["ignore_index"]
    labels = rows.masked(labels.long() if labels.dtype is dtypes.uint8 else labels, ignored)
    dense = call.but(rows.masked(scores._rows_first()), target=labels)
    if reduction != "none" and not is_soft:
        return dense.run()
    losses = JaggedTensor._from_rows_first(
        dense.but(reduction="none").run(), rows, max(scores._dim - 1, 1)
    )
    return in_layout_of(call, _reduced(call, losses))
