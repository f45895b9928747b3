"""Applies primitives to tensors: the one way from the `Tensor` layer down to the levels."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

import jax

from jtransforms.base import dtypes
from jtransforms.base.dtypes import DType
from jtransforms.base.promotion import combine_tiers, promote_types
from jtransforms.base.types import FAR, Shape, Value
from jtransforms.core import conditions, history, values
from jtransforms.core.primitive import Primitive, innermost, is_concrete, unshared
from jtransforms.tensors import access, writing
from jtransforms.tensors.layout import preserved_strides
from jtransforms.tensors.tensor import Tensor, wrap
from jtransforms.xla.tracing import is_tracing, x64


def result_type(*operands: Any) -> DType:
    """Return PyTorch's common type of tensors and numbers. `None`s are passed over."""
    tiers: list[DType | None] = [None, None, None]
    for operand in operands:
        if isinstance(operand, Tensor):
            tier, dtype = 0 if operand.ndim else 1, operand.dtype
            if tier and type(operand) is Tensor and operand._storage.is_number:
                tier, dtype = 2, dtypes.default_for(dtype.category)
        elif operand is None:
            continue
        else:
            tier, dtype = 2, dtypes.default_for(dtypes.category_of(operand))
        earlier = tiers[tier]
        tiers[tier] = dtype if earlier is None else promote_types(earlier, dtype)
    return combine_tiers(tiers)


def explain(op: Primitive, operands: Sequence[Value], static: dict[str, Any]) -> None:
    """If a kernel refuses one example of these operands, raise that error in logical shapes."""
    specs = [jax.ShapeDtypeStruct(v.shape, v.dtype) if hasattr(v, "shape") else v for v in operands]
    try:
        with x64():
            jax.eval_shape(op.specialized(static), *specs)
    except (TypeError, ValueError, IndexError) as error:
        given = ", ".join(f"{v.dtype}{list(v.shape)}" for v in operands if hasattr(v, "shape"))
        raise RuntimeError(f"{op.name}: {str(error).rstrip('.')}. The operands: {given}") from None


def evaluate(op: Primitive, operands: Sequence[Any], static: dict[str, Any]) -> tuple[Any, bool]:
    """Bind a primitive to the values of tensors. Also say whether the result is a new array."""
    given = [access.peek(v) if isinstance(v, Tensor) else v for v in operands]
    try:
        result = op(*given, **static)
    except (TypeError, ValueError, IndexError):
        explain(op, given, static)
        raise
    is_new = all(map(is_concrete, result)) if type(result) is tuple else is_concrete(result)
    if not is_new:  # a tape, a wrapper or a trace may have kept the operands
        for operand in operands:
            if isinstance(operand, Tensor):
                access.share(operand)
    return result, is_new


def apply(op: Primitive, *operands: Any, **static: Any) -> Tensor:
    """Run a primitive with one output on tensors, numbers and `None`s. The result is contiguous."""
    result, is_new = evaluate(op, operands, static)
    return wrap(result, owned=is_new)


def apply_strided(op: Primitive, strides: Shape | None, /, *operands: Any, **static: Any) -> Tensor:
    """Like `apply`, but the result has the given strides, which must be dense."""
    result, is_new = evaluate(op, operands, static)
    return wrap(result, strides, owned=is_new)


def apply_many(op: Primitive, *operands: Any, **static: Any) -> tuple[Tensor, ...]:
    """Run a primitive with several outputs. See `apply`."""
    result, is_new = evaluate(op, operands, static)
    return tuple(wrap(output, owned=is_new) for output in result)


def copied(tensor: Tensor, strides: Shape | None = None) -> Tensor:
    """Return a tensor with the same values in a new storage, contiguous unless `strides` is given."""
    value = history.copy_of(access.read(tensor))
    is_whole = innermost(value) is innermost(access.locate(tensor).value)
    value = unshared(value) if is_whole else value
    return wrap(value, strides, owned=is_concrete(value) and not is_tracing())


@dataclass(slots=True)
class Update:
    """A primitive that changes part of `target`, its first operand, and is yet to run.

    The in-place form of an operator that returns one costs the size of the change.
    """

    op: Primitive
    target: Tensor
    operands: tuple[Any, ...]
    static: dict[str, Any] = field(default_factory=dict)
    #: The position in `operands` of an index that the kernel skips when it is far out of range.
    #: It lets a failed run-time check drop the write without a pass over the whole target.
    droppable: int | None = None

    def compute(self) -> Tensor:
        """Return the changed values as a new tensor."""
        result, is_new = evaluate(self.op, (self.target, *self.operands), self.static)
        return wrap(result, preserved_strides(self.target._layout), owned=is_new)

    def commit(self, name: str) -> None:
        """Change the target itself."""
        target = self.target
        operands = [access.value_of(operand) for operand in self.operands]
        storage = access.locate(target)
        is_open = target._gate is None or target._gate.is_idle
        is_whole = not target._chain and is_open and not writing.is_conditional(storage)
        if is_whole and all(map(is_concrete, (storage.value, *operands))) and not is_tracing():
            storage.check_writable(name, target._layout)
            kernel = self.op.compiled(self.static, donate=storage.can_donate)
            try:
                writing.overwrite(storage, kernel, *operands)
            except (TypeError, ValueError, IndexError):
                explain(self.op, (storage.value, *operands), self.static)
                raise
            return
        is_guarded = self.droppable is not None and writing.is_faultable(storage)
        if self.droppable is not None and is_guarded:
            index = values.cast(operands[self.droppable], dtypes.int64)
            far = values.full(index.shape, FAR, index.dtype)
            operands[self.droppable] = conditions.select(writing.is_sound(), index, far)
        result = evaluate(self.op, (access.read(target), *operands), self.static)[0]
        writing.write(target, result, name, is_guarded=is_guarded, is_new=True)
