"""Matrix products, and the layers and losses of neural networks."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

from jtransforms.base import dtypes
from jtransforms.dispatch.operator import operator_of
from jtransforms.nested.base import Call, handles
from jtransforms.nested.construction import as_nested_tensor, to_jagged
from jtransforms.nested.jagged import JaggedTensor, RaggedSize
from jtransforms.nested.mapping import broadcast_by_component, by_component, nested_like
from jtransforms.nested.operators.pointwise import as_jagged, in_layout_of, is_packable, pointwise
from jtransforms.nested.rows import Rows, may_be_tracked, repeat_rows, running_total
from jtransforms.nested.strided import StridedTensor
from jtransforms.nested.tables import derive
from jtransforms.ops.linalg import functions
from jtransforms.ops.nn import losses, normalization
from jtransforms.ops.nn.classification import cross_entropy, nll_loss
from jtransforms.ops.nn.dropout import dropout1d, dropout2d, dropout3d
from jtransforms.ops.nn.embedding import embedding, one_hot
from jtransforms.ops.nn.linear import linear
from jtransforms.ops.products.matrices import bmm, matmul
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


def _on_strided(call: Call, handler: Callable[[Call], Any]) -> Any:
    if is_packable(call):
        return in_layout_of(call, handler(as_jagged(call)))
    return nested_like(call.input, by_component(call))


@handles(linear)
def _linear(call: Call) -> Any:
    x, weight, bias = _only_input_is_nested(call), call["weight"], call["bias"]
    _check_regular(call, x, 1)
    if isinstance(x, StridedTensor):
        return _on_strided(call, _linear)
    if bias is not None and bias.ndim > 1:
        call.refuse("with a bias of more than one dimension")
    return x._with(call.but(_factor(x, weight)).run())


@handles(embedding, one_hot)
def _look_up(call: Call) -> Any:
    x = _only_input_is_nested(call)
    if isinstance(x, StridedTensor) and is_packable(call):
        return _on_strided(call, _look_up)
    if isinstance(x, StridedTensor):
        flat = call.but(x._elements()).run()
        wider = x._geometry.packed([(*size, flat.size(1)) for size in x._geometry.sizes], x.ndim)
        return StridedTensor(flat.contiguous().flatten(), wider)
    if call["scale_grad_by_freq"] or call["max_norm"] is not None:  # these count the indices
        return _without_padding(call, x)
    return x._with(call.but(x._rows.masked(x._buffer, 0, x._dim - 1)).run())


@handles(normalization.layer_norm, centres=True)
@handles(normalization.rms_norm)
def _norm(call: Call, centres: bool = False) -> Any:
    x, shape = _only_input_is_nested(call), call["normalized_shape"]
    shape = shape if isinstance(shape, Sequence) else (shape,)
    if any(isinstance(size, RaggedSize) for size in shape):
        return _norm_over_rows(call, x, shape, centres)
    _check_regular(call, x, len(shape))
    if isinstance(x, StridedTensor):
        return _on_strided(call, _norm)
    is_tracked = any(map(may_be_tracked, (x._buffer, call["weight"], call["bias"])))
    buffer = x._rows.harmless(x._buffer, x._dim - 1) if is_tracked else x._buffer
    return x._with(call.but(buffer).run())


def _without_padding(call: Call, x: JaggedTensor) -> JaggedTensor:
    """Run an operator on exactly the components' rows, as its batch."""
    exact = x._exact(call.name)
    rows = Rows(derive(running_total, x._rows.sizes()), None, None, len(exact), True)
    return JaggedTensor._from_rows_first(call.but(exact).run(), rows, x._dim)


def _norm_over_rows(call: Call, x: Any, shape: Sequence[Any], centres: bool) -> Any:
    if tuple(shape) != tuple(x.shape[1:][-len(shape) :]):
        raise RuntimeError(
            f"{call.name}: normalized_shape {tuple(shape)} does not end {x._describe()}"
        )
    if call["weight"] is not None or call["bias"] is not None or not centres:
        call.refuse("over the ragged dimension, other than layer_norm without parameters,")
    dims = tuple(range(x.ndim - len(shape), x.ndim))
    centred = x - x.mean(dims, keepdim=True)
    return centred * (centred.square().mean(dims, keepdim=True) + call["eps"]).rsqrt()


@handles(normalization.group_norm, normalization.instance_norm, normalization.local_response_norm)
@handles(dropout1d, dropout2d, dropout3d)
def _per_sample(call: Call) -> Any:
    """Run an operator on channels, in dimension 1, that treats each sample of a batch alone."""
    x = _only_input_is_nested(call)
    if x.ndim < 2 or x._regular_sizes()[1] is None or call["running_mean"] is not None:
        call.refuse("with ragged channels or running statistics")
    result = by_component(call, run=lambda one: one.but(one.input.unsqueeze(0)).run()[0])
    return x if call["inplace"] else nested_like(x, result)


@handles(normalization.batch_norm)
def _batch_norm(call: Call) -> Any:
    x = _only_input_is_nested(call)
    if not is_packable(call) or x._regular_sizes()[1] is None:
        call.refuse("with ragged channels, or without exactly one ragged dimension,")
    return in_layout_of(call, _without_padding(call, as_jagged(call).input))


@handles(Tensor.prelu)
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
        return left._with(matmul(_factor(left, shared), shared))
    if back != 2 or len(right) != len(left) or right.size(-1) * right.size(-2) > _SMALL_MATRIX:
        return None
    vectors = rows.masked(left._rows_first()).unsqueeze(-2)
    product = matmul(vectors, repeat_rows(right, rows.owners())).squeeze(-2)
    return JaggedTensor._from_rows_first(product, rows, dim)


@handles(bmm)
def _bmm(call: Call) -> Any:
    left, right = call.tensors()
    if not (left.ndim == right.ndim == 3 and len(left) == len(right)):
        raise RuntimeError("bmm: expected two 3-D tensors with the same number of matrices")
    return _matmul(call)


@handles(matmul, functions.matmul)
def _matmul(call: Call) -> Any:
    operands: list[Any] = call.tensors()
    left, right = operands
    like, rank = call.nested()[0], max(left.ndim, right.ndim)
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


def _reduced(call: Call, terms: Any) -> Any:
    reduction = _reduction(call)
    if reduction not in ("none", "sum", "mean"):
        raise ValueError(f"{call.name}: {reduction} is not a valid value for reduction")
    return terms if reduction == "none" else getattr(terms, reduction)()


@handles(losses.mse_loss, losses.l1_loss, losses.smooth_l1_loss, losses.huber_loss)
@handles(losses.soft_margin_loss, losses.poisson_nll_loss)
@handles(losses.binary_cross_entropy, takes_weight=True, has_checks=True)
@handles(losses.binary_cross_entropy_with_logits, takes_weight=True)
def _elementwise_loss(call: Call, takes_weight: bool = False, has_checks: bool = False) -> Any:
    if not (call.input.is_nested and call["target"].is_nested):
        call.refuse("with one dense operand")
    if call["weight"] is not None and not takes_weight:
        call.refuse("with a weight")
    _reduction(call)
    return _reduced(call, pointwise(call.but(reduction="none"), has_checks))


@handles(losses.kl_div)
def _divergence(call: Call) -> Any:
    if _reduction(call) == "batchmean":
        return _elementwise_loss(call.but(reduction="sum")) / len(call.input)
    return _elementwise_loss(call)


@handles(cross_entropy, nll_loss)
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
    terms = JaggedTensor._from_rows_first(
        dense.but(reduction="none").run(), rows, max(scores._dim - 1, 1)
    )
    return in_layout_of(call, _reduced(call, terms))
