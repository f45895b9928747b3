"""Logical and bitwise operators."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import jax.numpy as jnp

from jtransforms.base import dtypes
from jtransforms.base.promotion import Promotion
from jtransforms.dispatch.elementwise import BITS, Binary, Numbers, Pointwise, binary, unary
from jtransforms.dispatch.operator import Operand, operator
from jtransforms.dispatch.tags import POINTWISE
from jtransforms.tensors.tensor import Tensor


def _connective(word: str, function: Callable[..., Any]) -> Binary:
    op = Pointwise(f"logical_{word}", function, differentiable=False)

    def connect(input: Operand, other: Operand) -> Tensor:
        Numbers.NEITHER.check(op.name, input, other)
        return op.on(input, other, dtype=dtypes.bool)

    connect.__doc__ = f"Return the logical {word} of the elements. Any but zero counts as true."
    declare = operator(name=op.name, inplace=True, tags=POINTWISE)
    return declare(connect)  # type: ignore[return-value]


logical_and = _connective("and", jnp.logical_and)
logical_or = _connective("or", jnp.logical_or)
logical_xor = _connective("xor", jnp.logical_xor)
logical_not = unary(
    "logical_not", lambda x: x == 0, "Return whether each element is zero.", Promotion.DEFAULT,
    differentiable=False,
)  # fmt: skip


def _bitwise(
    name: str,
    function: Callable[..., Any],
    symbol: str,
    dunder: str,
    accepts: tuple[int, ...] = BITS,
) -> Binary:
    doc = f"Return `input {symbol} other`."
    return binary(
        f"bitwise_{name}", function, doc, numbers=Numbers.EITHER, dunder=dunder, accepts=accepts
    )


bitwise_and = _bitwise("and", jnp.bitwise_and, "&", "and")
bitwise_or = _bitwise("or", jnp.bitwise_or, "|", "or")
bitwise_xor = _bitwise("xor", jnp.bitwise_xor, "^", "xor")
bitwise_left_shift = _bitwise("left_shift", jnp.left_shift, "<<", "lshift", (dtypes.INTEGRAL,))
bitwise_right_shift = _bitwise("right_shift", jnp.right_shift, ">>", "rshift", (dtypes.INTEGRAL,))
bitwise_not = unary(
    "bitwise_not", jnp.invert, "Return `~input`.", Promotion.DEFAULT, dunder="invert", accepts=BITS
)
