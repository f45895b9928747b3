"""Reverse mode: `vjp`, `grad` and `grad_and_value`."""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from typing import Any

from jtransforms.base.types import Spec, Value
from jtransforms.core import history, values
from jtransforms.core.autodiff import GradLevel
from jtransforms.core.errors import api_boundary
from jtransforms.core.grad_mode import grad_mode
from jtransforms.core.primitive import innermost, unshared
from jtransforms.core.state import state
from jtransforms.core.tape import Node, backpropagate, upstream
from jtransforms.tensors import access, trees
from jtransforms.tensors.devices import Home, full_at
from jtransforms.tensors.tensor import Tensor, wrap
from jtransforms.transforms import differentiate
from jtransforms.transforms.differentiate import Argnums


class Recording:
    """One call of a function, with the tape that leads back to its inputs."""

    def __init__(
        self,
        name: str,
        func: Callable[..., Any],
        primals: Any,
        others: Any,
        has_aux: bool,
        level: type[GradLevel] = GradLevel,
    ) -> None:
        tensors, self.structure = differentiate.differentiable_leaves(name, primals)
        self.specs = [Spec(tensor._layout.shape, tensor.dtype.dtype) for tensor in tensors]
        self._homes = list(map(access.home_like, tensors))
        self._inputs = [Node() for _ in tensors]
        edges = [(node, 0) for node in self._inputs]
        self.outcome = differentiate.run(
            name, level(), func, (tensors, self.structure), edges, others, has_aux
        )

    def depends(self) -> list[bool]:
        """Return for each input whether some output was computed from it."""
        edges = [edge for edge in self.outcome.histories if edge is not None]
        found = upstream(edges)
        return [node in found for node in self._inputs]

    def pull(self, cotangents: Sequence[Value]) -> list[Tensor]:
        """Return the gradient of each input, given a cotangent or `None` for each output."""
        seeds = zip(self.outcome.histories, cotangents, strict=True)
        gradients = backpropagate(seeds, self._inputs)
        seen = {id(innermost(cotangent)) for cotangent in cotangents}
        for position, gradient in enumerate(gradients):  # a sum hands one array to both its terms
            gradients[position] = (
                unshared(gradient) if id(innermost(gradient)) in seen else gradient
            )
            seen.add(id(innermost(gradient)))
        return [
            access.settled(wrap(_or_zeros(gradient, spec, home)), home)
            for gradient, spec, home in zip(gradients, self.specs, self._homes, strict=True)
        ]


def _or_zeros(gradient: Value, spec: Spec, home: Home) -> Value:
    if gradient is None:
        return full_at(home, spec.shape, False, spec.dtype)
    return history.copy_of(gradient)


@api_boundary
def vjp(func: Callable[..., Any], *primals: Any, has_aux: bool = False) -> tuple[Any, ...]:
    """Call `func`, and return its result with a function that pulls cotangents back to `primals`.

    That function takes cotangents in the structure of the result, returns a tuple with a gradient
    for each primal, and may be called many times. With `has_aux`, `func` returns
    `(result, aux)`, and `aux` comes third.
    """
    recording = Recording("vjp", func, primals, (), has_aux)
    outcome = recording.outcome
    # The caller may reshape the results in place before pulling back.
    like = [output.detach() for output in outcome.outputs]

    @api_boundary
    def pull_back(
        cotangents: Any, retain_graph: bool = True, create_graph: bool | None = None
    ) -> Any:
        given = differentiate.matching_values(
            "vjp", "cotangent", cotangents, like, outcome.structure
        )
        with grad_mode(state.grad_enabled if create_graph is None else create_graph):
            return trees.unflatten(recording.structure, recording.pull(given))

    return (outcome.result(), pull_back, outcome.aux)[: 2 + has_aux]


def _differentiated(
    name: str, func: Callable[..., Any], argnums: Argnums, has_aux: bool, args: Any, kwargs: Any
) -> tuple[Any, Tensor, Any]:
    partial, primals, others = differentiate.split_arguments(name, func, args, kwargs, argnums)
    recording = Recording(name, partial, primals, others, has_aux)
    outcome = recording.outcome
    if outcome.structure is not None:
        raise RuntimeError(
            f"{name}: the function must return one scalar tensor, got {trees.describe(outcome.structure)}. "
            "Return (loss, extras) with has_aux=True, or use vjp."
        )
    (loss,) = outcome.outputs
    if loss.ndim or loss.dtype.is_complex:
        raise RuntimeError(
            f"{name}: the function must return a real scalar tensor, got shape {tuple(loss.shape)} and "
            f"type {loss.dtype}. Reduce it, as with .sum(), or use vjp or jacrev."
        )
    gradients = trees.unflatten(
        recording.structure, recording.pull([values.full((), True, loss.dtype)])
    )
    return gradients[0] if isinstance(argnums, int) else gradients, loss, outcome.aux


def grad(
    func: Callable[..., Any], argnums: Argnums = 0, has_aux: bool = False
) -> Callable[..., Any]:
    """Return a function that gives the gradient of the scalar-valued `func`.

    Args:
        func: Returns a 0-d tensor, or `(tensor, aux)` with `has_aux`.
        argnums: Which positional arguments to differentiate by. Each is a tensor or a pytree of
            them. A tuple gives a tuple of gradients.
        has_aux: If true, the result is `(gradient, aux)`.
    """

    @api_boundary
    @functools.wraps(func, updated=())
    def gradient(*args: Any, **kwargs: Any) -> Any:
        gradients, _, aux = _differentiated("grad", func, argnums, has_aux, args, kwargs)
        return (gradients, aux) if has_aux else gradients

    return gradient


def grad_and_value(
    func: Callable[..., Any], argnums: Argnums = 0, has_aux: bool = False
) -> Callable[..., Any]:
    """Like `grad`, but the result is `(gradient, value)`, or `(gradient, (value, aux))`."""

    @api_boundary
    @functools.wraps(func, updated=())
    def gradient_and_value(*args: Any, **kwargs: Any) -> Any:
        gradients, loss, aux = _differentiated(
            "grad_and_value", func, argnums, has_aux, args, kwargs
        )
        return gradients, (loss, aux) if has_aux else loss

    return gradient_and_value
