"""Runs a jaxpr with symbolic shapes on padded arrays, so that one program serves all lengths.

Padding may hold anything, NaN included, and so may its cotangent. An elementwise step leaves both where
they are. Any other step first fills the padding that it reads, and its results are filled with zeros.
Each fill is a `select`, which stops derivatives of any order. `rules/padding.py` has the rules.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any, TypeAlias

from jax.extend.core import ClosedJaxpr, JaxprEqn

from jtransforms.xla import steps
from jtransforms.xla.sealing import sealed_p
from jtransforms.xla.sizes import Sizes, is_static, is_symbolic, resized


class Unpaddable(NotImplementedError):
    """A step has no rule for these symbolic shapes."""


@dataclass
class Call:
    """One step that involves symbolic sizes, with its padded operands."""

    eqn: JaxprEqn
    operands: list[Any]
    sizes: Sizes

    @property
    def params(self) -> dict[str, Any]:
        return self.eqn.params

    @property
    def shapes(self) -> list[Any]:
        """The symbolic shapes of the operands."""
        return [_shape_of(var) for var in self.eqn.invars]

    @property
    def shape(self) -> Any:
        """The symbolic shape of the first result."""
        return _shape_of(self.eqn.outvars[0])

    def filled(self, position: int, filler: Any = 0) -> Any:
        """Return an operand with `filler` as its padding."""
        return self.sizes.filled(self.operands[position], self.shapes[position], filler)

    def need(self, condition: bool) -> None:
        """Decline the step unless a condition holds."""
        if not condition:
            raise Unpaddable(f"{self.eqn.primitive.name} of shapes {self.shapes} needs their sizes")

    def bind(self, *operands: Any, **changes: Any) -> Sequence[Any]:
        """Run the step's primitive, with capacities for the sizes among its parameters."""

        def padded(param: Any) -> Any:
            if type(param) is tuple:
                return tuple(map(padded, param))
            return self.sizes.capacity(param) if is_symbolic(param) else param

        params = {name: padded(param) for name, param in self.params.items()}
        return steps.bind(self.eqn.replace(params=params | changes), operands)


Rule: TypeAlias = Callable[[Call], Sequence[Any]]

#: By the name of JAX's primitive.
RULES: dict[str, Rule] = {}
#: The primitives whose results need no filling, since no padding in them comes from a real entry.
KEEP_APART: set[str] = set()


def _shape_of(var: Any) -> Any:
    return getattr(var.aval, "shape", ())


def _inner_steps(param: Any) -> Iterator[JaxprEqn]:
    if isinstance(param, tuple):
        for item in param:
            yield from _inner_steps(item)
    else:
        yield from getattr(param, "eqns", ())


def _is_symbolic(eqn: JaxprEqn) -> bool:
    return (
        eqn.primitive.name == "dim_as_value"
        or not all(is_static(_shape_of(var)) for var in (*eqn.invars, *eqn.outvars))
        or any(map(_is_symbolic, _inner_steps(tuple(eqn.params.values()))))
    )


def opened(eqn: JaxprEqn) -> Any:
    """Return the closed jaxpr of a plain call."""
    if eqn.primitive.name == "remat2":
        return ClosedJaxpr(eqn.params["jaxpr"], ())
    return eqn.params["jaxpr"] if eqn.primitive is sealed_p or eqn.primitive.name == "jit" else None


def run_padded(closed: Any, sizes: Sizes, arguments: Sequence[Any]) -> list[Any]:
    """Return a jaxpr's padded results. The caller keeps derivatives from the arguments' padding."""

    def compute(step: steps.Step, read: Callable[[steps.Node], Any]) -> Sequence[Any]:
        operands = list(map(read, step.operands))
        if not _is_symbolic(step.eqn):
            return steps.bind(step.eqn, operands)
        call = Call(step.eqn, operands, sizes)
        call.need(step.name in RULES)
        results = []
        for result, node in zip(RULES[step.name](call), step.results, strict=True):
            result = resized(result, sizes.padded(node.shape))
            may_leak = step.name not in KEEP_APART and node.is_inexact
            results.append(sizes.filled(result, node.shape) if may_leak else result)
        return results

    return steps.run(*steps.flatten(closed, opened), arguments, compute)
