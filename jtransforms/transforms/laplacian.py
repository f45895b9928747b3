"""`laplacian`: the trace of a Hessian, carried forward with the value and the Jacobian.

It is `jvp` of `jvp`, under a `vmap` over the unit directions. A second derivative only ever goes on linearly,
so after each primitive it is replaced by its mean over the directions, which later products take just once.
"""

from __future__ import annotations

import functools
import itertools
from collections.abc import Callable
from typing import Any, cast

from jtransforms.base.types import Value
from jtransforms.core import values
from jtransforms.core.autodiff import JvpLevel
from jtransforms.core.batching import VmapLevel
from jtransforms.core.errors import api_boundary
from jtransforms.core.primitive import Primitive, shed
from jtransforms.core.state import state
from jtransforms.ops.pointwise.arithmetic import div_p
from jtransforms.tensors import access, trees
from jtransforms.tensors.tensor import Tensor, wrap
from jtransforms.transforms import differentiate
from jtransforms.transforms.differentiate import Argnums, Outcome
from jtransforms.transforms.jacobians import check_real, indices_p, unit
from jtransforms.transforms.vmap import vmap


class _SecondLevel(JvpLevel):
    """The later of the two `jvp` levels, which lies right above the other and that above the `vmap`."""

    kind = "laplacian"

    def __init__(self) -> None:
        super().__init__()
        self._directions, self._first = cast(tuple[VmapLevel, JvpLevel], state.levels[-2:])

    def process(self, op: Primitive, operands: tuple[Value, ...], static: dict[str, Any]) -> Any:
        """Push the tangents through a primitive, and gather its second derivatives."""
        result = super().process(op, operands, static)
        return (
            tuple(map(self._gathered, result)) if type(result) is tuple else self._gathered(result)
        )

    def _gathered(self, output: Value) -> Value:
        value, tangent = self.unwrap(output)
        if tangent is None:
            return output
        (value, same), (slope, bend) = map(self._first.unwrap, (shed(value), shed(tangent)))
        each, bdim = self._directions.unwrap(bend)
        if bdim is not None:
            bend = div_p(values.sum_p(each, dims=(bdim,)), self._directions.size, dtype=each.dtype)
        # Both levels have the same first derivative. With one of the two unused, it is not computed.
        value = self._first.wrap(value, None if same is None else slope)
        return self.wrap(value, self._first.wrap(slope, bend))


def _tangents(outcome: Outcome) -> list[Tensor]:
    return [
        wrap(values.zeros_like(output._layout) if tangent is None else tangent)
        for output, tangent in zip(outcome.outputs, outcome.histories, strict=True)
    ]


def laplacian(func: Callable[..., Any], argnums: Argnums = 0) -> Callable[..., Any]:
    """Return a function that gives the sum of `func`'s second derivatives by each element of an argument.

    The result has the structure and the shapes of `func`'s. It is the trace of `hessian`, for about the
    cost of `jacfwd`. With a tuple as `argnums`, the sum runs over all those arguments.
    """
    name = "laplacian"

    @api_boundary
    @functools.wraps(func, updated=())
    def summed(*args: Any, **kwargs: Any) -> Any:
        partial, primals, others = differentiate.split_arguments(name, func, args, kwargs, argnums)
        inputs, structure = differentiate.differentiable_leaves(name, primals)
        check_real(name, "inputs", inputs)
        *starts, count = itertools.accumulate((x._layout.numel for x in inputs), initial=0)
        found: list[trees.Structure] = []

        def along(index: Tensor) -> list[Tensor]:
            seeds = [unit(index, x._layout, first) for x, first in zip(inputs, starts, strict=True)]

            def slopes(*given: Tensor) -> list[Tensor]:
                outcome = differentiate.run(
                    name, _SecondLevel(), partial, (given, structure), seeds, others, False
                )
                found[:] = [outcome.structure]
                return _tangents(outcome)

            flat = trees.flatten(tuple(inputs))[1]
            return _tangents(
                differentiate.run(name, JvpLevel(), slopes, (inputs, flat), seeds, others, False)
            )

        bends = vmap(along, randomness="same")(wrap(indices_p(count=count)))
        return trees.unflatten(
            found[0], [wrap(values.sum_p(access.read(x), dims=(0,))) for x in bends]
        )

    return summed
