"""Restates the steps that XLA would compute differently from how they were written.

Its simplifier treats floats as real numbers: it divides by a reciprocal, merges constants, and turns
a product with a mask into a choice. Switching it off makes some programs nine times slower, so each
such step is hidden from it instead.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from typing import Any

import jax.numpy as jnp
from jax import lax

from jtransforms.xla.steps import MOVES, Node, Step, bind

#: These pick among their operand's elements, which other steps then subtract or compare with.
_CHOOSERS = frozenset([
    "reduce_max", "reduce_min", "argmax", "argmin", "cummax", "cummin", "sort", "top_k", "reduce",
    "reduce_window", "reduce_window_max", "reduce_window_min", "scatter-max", "scatter-min",
])  # fmt: skip
#: XLA computes the results of these once. Any other step may be repeated in each fusion that uses it.
_STORED = _CHOOSERS | {"dot_general", "conv_general_dilated", "reduce_sum", "scan", "while", "cond"}
#: The results of these are no products, so they cannot become part of a fused multiply-add.
_NO_PRODUCT = MOVES | {"add", "add_any", "sub", "neg", "div", "max", "min", "abs", "select_n"} | {
    "slice", "dynamic_slice", "dynamic_update_slice", "gather", "concatenate", "pad", "iota",
    "convert_element_type", "stop_gradient", "scatter", "scatter-add", "rev", "stack",
    "optimization_barrier",
}  # fmt: skip
#: XLA merges each of these with such a step before it, as `log(exp(x))` into `x`, and so loses an
#: overflow or a NaN.
_MERGES = {
    "log": {"exp", "pow", "integer_pow", "sqrt", "rsqrt"},
    "sqrt": {"mul", "square", "integer_pow"},
    "pow": {"exp", "pow"},
    "mul": {"exp"},
}
_SUMS = frozenset(["reduce_sum", "reduce_prod", "cumsum", "cumprod"])


def _is_float(node: Node) -> bool:
    return hasattr(node.aval, "dtype") and jnp.issubdtype(node.aval.dtype, jnp.floating)


def _is_half(node: Node) -> bool:
    return _is_float(node) and node.aval.dtype.itemsize < 4


def _rounded(x: Any) -> Any:
    """Return `x`, such that no compiler can merge the step that made it with one that uses it."""
    return lax.select(lax.ne(x, x), lax.full_like(x, math.nan), x)


def _compared(steps: Sequence[Step], leaving: Sequence[Node]) -> set[Node]:
    """Return the arrays that must have the same bits wherever they are computed.

    Otherwise `x - x.max()` can be positive, and `x == x.max()` can hold nowhere.
    """
    found = set(filter(_is_float, leaving))
    for step in reversed(steps):
        if step.name in _CHOOSERS or not (step.name in _STORED or found.isdisjoint(step.results)):
            found.update(filter(_is_float, step.operands))
    return found


class Arithmetic:
    """Runs the steps of one jaxpr.

    Args:
        steps: All of them.
        constants: The arrays that XLA may know the contents of.
        leaving: The results that go on to steps that are not known here.
        is_cpu: Whether they will run on a CPU.
    """

    def __init__(
        self, steps: Sequence[Step], constants: set[Node], leaving: Sequence[Node], is_cpu: bool
    ) -> None:
        self._constants = constants
        self._is_cpu = is_cpu
        self._chosen_from = _compared(steps, ())
        self._compared = _compared(steps, leaving) if leaving else self._chosen_from
        # A CPU drops barriers before it fuses. Elsewhere, each would cost a pass over memory.
        self._hidden: Callable[[Any], Any] = lax.optimization_barrier if is_cpu else _rounded

    def entering(self, node: Node, x: Any) -> Any:
        """Prepare an input that XLA sees the making of."""
        return _rounded(x) if node in self._chosen_from else x

    def run(self, step: Step, operands: Sequence[Any]) -> Sequence[Any]:
        """Return the results of a step."""
        if len(step.results) != 1 or not step.results[0].is_inexact:
            return bind(step.eqn, operands)
        with step.eqn.ctx.manager:
            result = self._result(step, *operands)
            is_product = step.name not in _STORED and step.name not in _NO_PRODUCT
            return [
                _rounded(result) if is_product and step.results[0] in self._compared else result
            ]

    def _result(self, step: Step, *operands: Any) -> Any:
        name, params, (node,) = step.name, step.eqn.params, step.results
        if name == "div" and _is_float(node):
            return self._quotient(step, *operands)
        if name in _SUMS and _is_half(node):
            (total,) = bind(step.eqn, [operands[0].astype(jnp.float32)])
            return total.astype(node.aval.dtype)
        if name == "scatter-add" and _is_half(node) and not params["unique_indices"]:
            x, indices, rows = operands
            options = {key: params[key] for key in ("dimension_numbers", "mode")}
            total = lax.scatter_add(
                x.astype(jnp.float32), indices, rows.astype(jnp.float32), **options
            )
            return total.astype(node.aval.dtype)
        makers = [x.origin.step and x.origin.step.name for x in step.operands]
        if name in _MERGES and _MERGES[name].issuperset(makers[: 1 + (name == "mul")]):
            operands = (self._hidden(operands[0]), *operands[1:])
        (result,) = bind(step.eqn, operands)
        return self._hidden(result) if self._would_merge(step) else result

    def _would_merge(self, step: Step) -> bool:
        if step.name in ("add", "sub", "mul"):
            neutral = 1 if step.name == "mul" else 0
            return any(x in self._constants and x.origin.number != neutral for x in step.operands)
        if step.name != "convert_element_type" or step.operands[0].number is not None:
            return False
        (source,), (result,) = step.operands, step.results
        return not source.is_inexact or result.aval.dtype.itemsize < source.aval.dtype.itemsize

    def _quotient(self, step: Step, x: Any, y: Any) -> Any:
        dtype, divisor = step.results[0].aval.dtype, step.operands[1].origin.number
        if divisor is not None and 2**-14 <= divisor <= 2**14 and math.frexp(divisor)[0] == 0.5:
            return self._hidden(lax.div(x, y))  # its reciprocal is exact
        if not self._is_cpu and dtype != jnp.float64:
            # A GPU's own division is up to two units off. In 64 bits, even a reciprocal rounds right.
            wide = lax.div(*(lax.convert_element_type(side, jnp.float64) for side in (x, y)))
            return self._hidden(lax.convert_element_type(wide, dtype))
        x, y = jnp.broadcast_arrays(x, y)
        return self._hidden(lax.div(x, lax.optimization_barrier(y)))
