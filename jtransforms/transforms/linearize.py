"""`linearize`: one evaluation of a function, for any number of directional derivatives."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from jtransforms.core import values
from jtransforms.core.autodiff import GradLevel
from jtransforms.core.errors import api_boundary
from jtransforms.tensors import access, trees
from jtransforms.tensors.tensor import Tensor, wrap
from jtransforms.transforms import differentiate
from jtransforms.transforms.forward import push
from jtransforms.transforms.reverse import Recording


class _TangentLevel(GradLevel):
    """Records what forward mode does to tangents, which `no_grad` does not stop."""

    obeys_no_grad = False


def _zeros(like: Tensor) -> Tensor:
    return wrap(values.zeros_like(like._layout))


@api_boundary
def linearize(func: Callable[..., Any], *primals: Any) -> tuple[Any, Callable[..., Any]]:
    """Return `func(*primals)`, and a function that maps tangents as `jvp` would, without `func`.

    It keeps the intermediate values of `func`, as `vjp` does.
    """
    inputs, structure = differentiate.differentiable_leaves("linearize", primals)
    like = list(map(_zeros, inputs))
    outcomes = []

    def tangent_map(*tangents: Tensor) -> list[Tensor]:
        outcome, pushed = push(
            "linearize", func, primals, trees.unflatten(structure, tangents), (), False
        )
        outcomes.append(outcome)
        return pushed

    # The tangent map is linear, so it is the transpose of its transpose, wherever those are taken.
    forward = Recording("linearize", tangent_map, like, (), False, _TangentLevel)
    (outcome,) = outcomes
    outputs = list(map(_zeros, outcome.outputs))
    inexact = [
        zeros for zeros in outputs if zeros.dtype.is_floating_point or zeros.dtype.is_complex
    ]

    def transposed(*cotangents: Tensor) -> list[Tensor]:
        given = dict(zip(inexact, map(access.read, cotangents), strict=True))
        return forward.pull([given.get(output) for output in outputs])

    backward = Recording("linearize", transposed, inexact, (), False)

    @api_boundary
    def jvp_fn(*tangents: Any) -> Any:
        given = differentiate.matching_values("linearize", "tangent", tangents, like, structure)
        pushed = dict(zip(inexact, backward.pull(given), strict=True))
        return trees.unflatten(
            outcome.structure, [pushed[x] if x in pushed else _zeros(x) for x in outputs]
        )

    return outcome.result(), jvp_fn
