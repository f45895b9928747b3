"""Operators that treat each element alone, and those that read only metadata."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from jtransforms.base import dtypes
from jtransforms.core import checks
from jtransforms.dispatch.tags import LIKE, POINTWISE
from jtransforms.nested import tables
from jtransforms.nested.base import Call, NestedTensor, each_result, handles
from jtransforms.nested.construction import to_jagged, to_strided
from jtransforms.nested.jagged import JaggedTensor
from jtransforms.nested.mapping import broadcast_by_component, nested_like, with_batch
from jtransforms.nested.rows import may_be_tracked, repeat_rows
from jtransforms.nested.strided import StridedTensor
from jtransforms.ops.basics.type_info import result_type
from jtransforms.ops.pointwise.choosing import where
from jtransforms.tensors import access, devices
from jtransforms.tensors.tensor import Tensor

_FORMATS = (None, devices.memory_format.preserve_format, devices.memory_format.contiguous_format)


def is_packable(call: Call) -> bool:
    """Return whether all nested operands are ragged in the same one dimension, and no other."""
    ragged = {
        tuple(dim for dim, size in enumerate(x._regular_sizes()) if size is None)
        for x in call.nested()
    }
    return len(ragged) == 1 and len(ragged.pop()) == 1


def as_jagged(call: Call) -> Call:
    """Return a call that `is_packable` with jagged operands only."""
    return call.converted(lambda x: to_jagged(x) if isinstance(x, StridedTensor) else x)


def in_layout_of(call: Call, result: Any) -> Any:
    """Give nested results the layout of a call's first nested operand."""
    if isinstance(call.nested()[0], JaggedTensor):
        return result
    return each_result(lambda x: to_strided(x) if isinstance(x, JaggedTensor) else x, result)


def _is_in_place(call: Call) -> bool:
    has_flag = "inplace" in call.op.signature.by_name
    return "inplace" in call.op.tags or (has_flag and bool(call["inplace"]))


def lined_up(call: Call, like: JaggedTensor, dense: Tensor) -> Tensor:
    """Return a dense operand such that it broadcasts against a jagged tensor's buffer."""
    axis, has_batch = like._dim - 1, with_batch(call, like.ndim)(dense)
    back = like.ndim - like._dim
    if dense.ndim >= back and dense.size(-back) != 1:
        raise RuntimeError(
            f"{call.name}: a tensor of shape {tuple(dense.shape)} does not broadcast with a nested "
            f"tensor of shape {like._describe()}: it must have size 1 in the ragged dimension"
        )
    if has_batch and len(dense) != 1:
        return repeat_rows(dense.squeeze(like._dim), like._rows.owners()).movedim(0, axis)
    return dense[0] if has_batch else dense


def _on_jagged(call: Call, has_checks: bool) -> Any:
    like: JaggedTensor = call.nested()[0]
    rows, axis, tensors = like._rows, like._dim - 1, call.tensors()
    is_in_place = _is_in_place(call)
    is_integral = all(x.dtype.category < dtypes.FLOATING for x in tensors)
    has_checks |= "random" in call.op.tags or (is_integral and "dividing" in call.op.tags)
    is_shared = False

    def prepared(x: Tensor) -> Tensor:
        nonlocal is_shared
        if isinstance(x, JaggedTensor):
            x = x._placed_as(call.name, rows)
        else:
            x = lined_up(call, like, x)
            if x.ndim < like.ndim - like._dim or x.size(like._dim - like.ndim) != rows.capacity:
                is_shared |= may_be_tracked(x)
                return x
        return rows.masked(x, 1, axis) if has_checks else rows.guarded(x, axis)

    dense = call.converted(prepared)
    if is_shared:  # its derivative sums over all rows, so the slope must be finite in the padding
        has_rows: Callable[[Tensor], bool] = lambda x: (
            x.ndim == like.ndim - 1 and x.size(axis) == rows.capacity
        )
        dense = dense.converted(lambda x: rows.harmless(x, axis) if has_rows(x) else x)
    if not is_in_place:
        result = dense.run()
        return (
            like
            if result is dense.input and call.input is like
            else each_result(like._with, result)
        )
    changed = dense.but(dense.input.clone()).run()
    like._buffer.copy_(rows.masked(changed, like._buffer, axis))
    return like


def _on_strided(call: Call) -> Any:
    """Run an operator on the elements of strided tensors of equal sizes, and on scalars."""
    like: StridedTensor = call.nested()[0]
    dense = call.converted(lambda x: x._elements() if isinstance(x, StridedTensor) else x)
    result = dense.run()
    is_same = result is dense.input and call.input is like
    return like if is_same else each_result(like._holding, result)


def _check_broadcast(call: Call) -> None:
    """Refuse sizes that would broadcast for some components only."""
    first, *others = call.nested()
    for other in others:
        if len(other) != len(first):
            raise RuntimeError(
                f"{call.name}: the nested tensors have {len(first)} and {len(other)} components"
            )
        mine, theirs = first._shapes(call.name), other._shapes(call.name)
        differs = (mine != theirs) & (mine != 1).any(0) & (theirs != 1).any(0)
        if differs.any():
            position = int(differs.any(1).argmax())
            raise RuntimeError(
                f"{call.name}: the nested tensors differ in the shape of component {position}: "
                f"{tuple(mine[position].tolist())} and {tuple(theirs[position].tolist())}"
            )


@handles(POINTWISE, Tensor.frexp)
def pointwise(call: Call, has_checks: bool = False) -> Any:
    """Run an operator that treats each element alone. One that checks them gets ones as padding."""
    like, *others = call.nested()
    is_in_place = _is_in_place(call)
    if "view" in call.op.tags:
        return call.refuse() if is_in_place else _on_buffer(call)
    if is_in_place and call.input is not like:
        call.refuse("into a dense tensor")
    if any(other.ndim != like.ndim for other in others):
        shapes = " and ".join(x._describe() for x in call.nested())
        raise RuntimeError(f"{call.name}: nested tensors need equal ranks, got shapes {shapes}")
    kinds = set(map(type, call.nested()))
    if kinds == {StridedTensor} and (not is_in_place or like._geometry.is_contiguous):
        is_equal = all(other._geometry.sizes == like._geometry.sizes for other in others)
        if is_equal and all(x.is_nested or not x.ndim for x in call.tensors()):
            return _on_strided(call)
    if is_packable(call) and (not is_in_place or isinstance(like, JaggedTensor)):
        return in_layout_of(call, _on_jagged(as_jagged(call), has_checks))
    _check_broadcast(call)
    for dense in call.tensors():
        sizes = zip(
            like._regular_sizes()[::-1], () if dense.is_nested else dense.shape[::-1], strict=False
        )
        if any(own is None and size != 1 for own, size in sizes):
            raise RuntimeError(
                f"{call.name}: a tensor of shape {tuple(dense.shape)} does not broadcast with a nested "
                f"tensor of shape {like._describe()}: it must have size 1 in each ragged dimension"
            )
    result = broadcast_by_component(call, like.ndim)
    return like if is_in_place else nested_like(like, result)


def _is_same_view(first: Any, second: Any) -> bool:
    """Return whether two handles are certain to show the same elements in the same places."""
    if type(first) is not type(second) or not first._buffer.is_set_to(second._buffer):
        return False
    if isinstance(first, StridedTensor):
        return bool(first._geometry == second._geometry)
    return bool(first._dim == second._dim and first._rows.is_same(second._rows))


@handles(Tensor.copy_)
def _copy(call: Call) -> Any:
    return call.input if _is_same_view(call.input, call["src"]) else pointwise(call)


@handles(where)
def _where(call: Call) -> Any:
    return call.refuse("without values") if call["input"] is None else pointwise(call)


@handles(
    Tensor.is_floating_point, Tensor.is_complex, Tensor.is_signed, Tensor.is_conj, Tensor.is_neg,
    Tensor.element_size, Tensor.itemsize, Tensor.device, Tensor.is_cuda, Tensor.is_cpu,
    Tensor.requires_grad, Tensor.is_leaf, Tensor.is_sparse, result_type, Tensor.new_full,
    Tensor.new_zeros, Tensor.new_ones, Tensor.new_empty, Tensor.new_tensor, takes_turned=True,
)  # fmt: skip
def _on_metadata(call: Call) -> Any:
    return call.converted(lambda x: x._buffer if isinstance(x, NestedTensor) else x).run()


@handles(Tensor.to, Tensor.type_as, Tensor.requires_grad_, takes_turned=True)
@handles(Tensor.data, Tensor.real, Tensor.imag, takes_turned=True)
def _on_buffer(call: Call) -> Any:
    """Run an operator that maps its first operand, and reads no more than metadata of the rest."""
    input, result = call.input, _on_metadata(call)
    if not isinstance(input, NestedTensor):
        return result
    return input if result is input._buffer else input._with(result)


@handles(LIKE, Tensor.clone)
def _like(call: Call) -> Any:
    input, format = call.input, call.kwargs.get("memory_format")
    if format not in _FORMATS or call.kwargs.get("layout") not in (None, input._kind):
        call.refuse("with another layout or memory format")
    if any(x is not input for x in call.nested()):
        call.refuse()
    kwargs = {name: value for name, value in call.kwargs.items() if name != "layout"}
    call = Call(call.op, call.args, kwargs)
    if isinstance(input, StridedTensor):
        return input._holding(
            call.converted(lambda x: input._elements() if x is input else x).run()
        )
    source = input._packed() if format is _FORMATS[-1] else input
    return source._with(call.converted(lambda x: source._buffer if x is input else x).run())


@handles(Tensor.layout)
def _layout(call: Call) -> Any:
    return call.input._kind


@handles(Tensor.values, Tensor._values)
def _values(call: Call) -> Any:
    return call.input._shown()


@handles(Tensor.numel)
def _numel(call: Call) -> Any:
    input = call.input
    if isinstance(input, StridedTensor):
        count = input._geometry.numel
    else:
        count = tables.fact("numel()", lambda sizes: int(sizes.sum()), input._rows.sizes())
        for size in input._regular_sizes()[1:]:
            count *= 1 if size is None else size
    return count


@handles(Tensor.nbytes)
def _nbytes(call: Call) -> Any:
    return _numel(call) * call.input.dtype.itemsize


@handles(Tensor.is_contiguous)
def _is_contiguous(call: Call) -> Any:
    input = call.input
    if isinstance(input, StridedTensor):
        return input._geometry.is_contiguous
    return input._rows.lengths is None and input._buffer.is_contiguous()


@handles(Tensor.contiguous)
def _contiguous(call: Call) -> Any:
    input = call.input
    if call["memory_format"] not in _FORMATS:
        call.refuse("with another memory format")
    if isinstance(input, StridedTensor):
        return input._packed()
    packed = input if input._rows.lengths is None else input._packed()
    return packed if packed._buffer.is_contiguous() else packed._with(packed._buffer.contiguous())


@handles(Tensor.tolist)
def _tolist(call: Call) -> Any:
    return [component.tolist() for component in call.input._components()]


@handles(Tensor.allclose, test=Tensor.isclose)
def _agree(call: Call, test: Callable[..., Tensor]) -> bool:
    first, second = call.tensors()[:2]
    if not (first.is_nested and second.is_nested):
        call.refuse("with a dense tensor")
    options = {key: value for key, value in call.kwargs.items() if not isinstance(value, Tensor)}
    agree = test(first, second, *call.args[2:], **options).all()
    return bool(checks.to_host(access.read(agree), call.name, f"Use {test.__name__}(...).all()."))


@handles(Tensor.equal)
def _equal(call: Call) -> bool:
    first, *others = (x._shapes(call.name).tolist() for x in call.nested())
    return all(other == first for other in others) and _agree(call, Tensor.eq)
