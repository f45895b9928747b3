"""What every pointwise operator shares: promotion, broadcasting and the result's strides."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, Protocol

import jax

from jtransforms.core import dtypes, shapes
from jtransforms.core.apply import evaluate, result_type
from jtransforms.core.dtypes import DType
from jtransforms.core.layout import pointwise_strides
from jtransforms.core.operator import operator
from jtransforms.core.primitive import Primitive, register
from jtransforms.core.promotion import Promotion
from jtransforms.core.tensor import Tensor, wrap
from jtransforms.core.values import cast_array

POINTWISE = ("pointwise",)

#: Every pointwise primitive. They share one batch rule.
POINTWISE_PRIMITIVES: list[Pointwise] = []


class Pointwise(Primitive):
    """A primitive that applies `function` to broadcast operands of one promoted type.

    Args:
        name: The primitive's name.
        function: Takes arrays, and any static keywords. 16-bit floats arrive as float32.
        promotion: How the operands' common type becomes the type to compute in.
        masks: How many leading operands keep their type and take no part in promotion.
        **traits: See `Primitive`.
    """

    def __init__(
        self,
        name: str,
        function: Callable[..., Any],
        promotion: Promotion = Promotion.DEFAULT,
        *,
        masks: int = 0,
        **traits: bool,
    ) -> None:
        def kernel(*operands: Any, dtype: Any, **static: Any) -> jax.Array:
            wide = dtypes.opmath(dtypes.from_numpy(dtype)).dtype
            promoted = [x if x is None else cast_array(x, wide) for x in operands[masks:]]
            result: jax.Array = function(*operands[:masks], *promoted, **static)
            return result.astype(dtype) if result.dtype == wide else result

        super().__init__(name, kernel, **traits)
        self.promotion = promotion
        self.masks = masks
        register(self)
        POINTWISE_PRIMITIVES.append(self)

    def on(self, *operands: Any, dtype: DType | None = None, **static: Any) -> Tensor:
        """Apply the primitive to tensors, numbers and `None`s. `dtype` overrides the promotion."""
        if dtype is None:
            dtype = self.promotion.apply(result_type(*operands[self.masks :]))
        layouts, given, is_plain = [], list(operands), True
        for position, operand in enumerate(operands):
            if isinstance(operand, Tensor):
                layouts.append(operand._layout)
                is_plain = is_plain and operand._layout.plain
            elif operand is not None and position >= self.masks:
                given[position] = dtypes.fit_number(operand, dtype, wrap=True)
        if len(layouts) > 1 and any(layout.shape != layouts[0].shape for layout in layouts):
            shape = shapes.broadcast(*(layout.shape for layout in layouts), name=self.name)
            shapes.check_size(self.name, shape, dtype)
        static["dtype"] = dtype.dtype
        result, is_new = evaluate(self, given, static)
        strides = None if is_plain else pointwise_strides(result.shape, layouts)
        return wrap(result, strides, owned=is_new)


class Unary(Protocol):
    """An operator of one tensor."""

    def __call__(self, input: Tensor, *, out: Tensor | None = None) -> Tensor: ...


def unary(
    name: str,
    function: Callable[..., Any],
    doc: str,
    promotion: Promotion = Promotion.INT_TO_FLOAT,
    *,
    namespace: str = "",
    inplace: bool = True,
    **traits: bool,
) -> Unary:
    """Declare a pointwise primitive of one tensor, with its operator."""
    op = Pointwise(name, function, promotion, **traits)

    def definition(input: Tensor) -> Tensor:
        return op.on(input)

    definition.__doc__ = doc
    declare = operator(name=name, namespace=namespace, inplace=inplace, tags=POINTWISE)
    return declare(definition)  # type: ignore[return-value]
