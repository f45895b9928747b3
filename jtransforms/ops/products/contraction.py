"""The one primitive behind every matrix product."""

from __future__ import annotations

import math
from typing import Any, TypeAlias

import jax

from jtransforms.base.types import Shape, Value
from jtransforms.core import values
from jtransforms.core.primitive import primitive
from jtransforms.xla.compile import precision
from jtransforms.xla.meshes import has_many_devices

#: Dimensions of the left and of the right operand that go together, in matching order.
DimPairs: TypeAlias = tuple[Shape, Shape]


@primitive("contract", multilinear=True)
def contract_p(x: jax.Array, y: jax.Array, *, summed: DimPairs, batch: DimPairs) -> jax.Array:
    """The result has the batch dimensions, then the rest of `x`'s, then the rest of `y`'s."""
    has_rows = not batch[1] and summed[1] == (y.ndim - 1,)
    if has_rows and jax.default_backend() == "cpu" and not has_many_devices():
        rest = [x.shape[dim] for dim in free_dims(x.ndim, summed[0], batch[0])]
        if y.ndim > 2:
            # XLA reads one matrix of rows in place, but copies a stack of them to transpose it.
            rows = y.reshape(math.prod(y.shape[:-1]), y.shape[-1])
            product = jax.lax.dot_general(
                x, rows, ((summed[0], (1,)), batch), precision=precision()
            )
            return product.reshape(*rest, *y.shape[:-1])
        if y.ndim == 2 and all(n == 1 for n in rest):
            # A layer applied to one example. With the matrix second, XLA can take four times as long.
            product = jax.lax.dot_general(y, x, (summed[::-1], batch), precision=precision())
            return product.reshape(*rest, y.shape[0])
    return jax.lax.dot_general(x, y, (summed, batch), precision=precision())


def free_dims(rank: int, summed: Shape, batch: Shape) -> Shape:
    """Return an operand's dimensions that are neither summed nor shared."""
    return tuple(dim for dim in range(rank) if dim not in summed and dim not in batch)


def _contract_vjp(
    operands: Any, cotangents: Any, wanted: Any, *, summed: DimPairs, batch: DimPairs
) -> list[Value]:
    free = [free_dims(operands[side].ndim, summed[side], batch[side]) for side in (0, 1)]
    shared = tuple(range(len(batch[0])))
    starts = len(shared), len(shared) + len(free[0])

    def gradient(side: int, other: int) -> Value:
        others_place = tuple(range(starts[other], starts[other] + len(free[other])))
        product = contract_p(
            cotangents[0],
            values.conj(operands[other]),
            summed=(others_place, free[other]),
            batch=(shared, batch[other]),
        )
        partners = [dim for _, dim in sorted(zip(summed[other], summed[side], strict=True))]
        return values.permute(
            product, values.inverse_permutation([*batch[side], *free[side], *partners])
        )

    return [gradient(side, 1 - side) if wanted[side] else None for side in (0, 1)]


contract_p.vjp = _contract_vjp
