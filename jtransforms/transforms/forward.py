"""Forward mode: `jvp`."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from jtransforms.base.types import Value
from jtransforms.core import values
from jtransforms.core.autodiff import JvpLevel
from jtransforms.core.errors import api_boundary
from jtransforms.tensors import access, trees
from jtransforms.tensors.tensor import Tensor, wrap
from jtransforms.transforms import differentiate
from jtransforms.transforms.differentiate import Outcome


def push(
    name: str, func: Callable[..., Any], primals: Any, tangents: Any, others: Any, has_aux: bool
) -> tuple[Outcome, list[Tensor]]:
    """Call `func` on the primals, and also return the tangent of each output."""
    tensors, structure = differentiate.differentiable_leaves(name, primals)
    given = differentiate.matching_values(name, "tangent", tangents, tensors, structure)
    outcome = differentiate.run(
        name, JvpLevel(), func, (tensors, structure), given, others, has_aux
    )
    return outcome, list(map(_beside, outcome.outputs, outcome.histories))


def _beside(output: Tensor, tangent: Value) -> Tensor:
    pushed = wrap(values.zeros_like(output._layout) if tangent is None else tangent)
    return access.settled(pushed, access.home_like(output))


@api_boundary
def jvp(
    func: Callable[..., Any],
    primals: Any,
    tangents: Any,
    *,
    strict: bool = False,
    has_aux: bool = False,
) -> tuple[Any, ...]:
    """Return `func(*primals)` and its derivative in the direction of `tangents`.

    Args:
        func: Returns tensors in any pytree, or `(result, aux)` with `has_aux`.
        primals: A tuple of arguments.
        tangents: A tuple with the same structure and shapes.
        strict: Raise if an output does not depend on the primals, instead of giving zeros.
        has_aux: If true, `aux` is returned third.
    """
    if not isinstance(primals, (tuple, list)):
        raise RuntimeError(
            f"jvp: primals must be a tuple, as in jvp(f, (x,), (t,)); got {type(primals).__name__}"
        )
    outcome, pushed = push("jvp", func, tuple(primals), tangents, (), has_aux)
    if strict and any(tangent is None for tangent in outcome.histories):
        raise RuntimeError("jvp: an output is independent of the inputs, which strict=True forbids")
    return (outcome.result(), trees.unflatten(outcome.structure, pushed), outcome.aux)[
        : 2 + has_aux
    ]
