"""Keeps the channels last from one convolution to the next.

A convolution's kernel transposes its operands and its result, and XLA's CPU backend copies for each. Here a
transpose is put off for as long as the steps that follow can run in either order, so that most cancel.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
from jax import lax

from jtransforms.base.types import Shape
from jtransforms.xla import steps
from jtransforms.xla.steps import ELEMENTWISE, Node, Step

_REDUCTIONS = ("reduce_sum", "reduce_max", "reduce_min")
#: Smaller arrays are transposed at once.
_LEAST_SIZE = 2**12


class _Turned(NamedTuple):
    """An array whose axes, apart from those of size 1, are stored in another order."""

    stored: Any
    #: For each stored axis, which of the array's own it is.
    order: Shape


def _long_axes(shape: Sequence[int]) -> list[int]:
    return [axis for axis, size in enumerate(shape) if size != 1]


def _in_order(x: Any, node: Node, order: Shape) -> Any:
    """Return the given axes of an operand, in that order. Its others have size 1."""
    stored, own = x if isinstance(x, _Turned) else (x, range(len(node.shape)))
    places = [own.index(axis) for axis in order if axis in own]
    places += [place for place in range(len(own)) if place not in places]
    return lax.reshape(lax.transpose(stored, places), [node.shape[axis] for axis in order])


def _plain(x: Any, node: Node) -> Any:
    return _in_order(x, node, tuple(range(len(node.shape)))) if isinstance(x, _Turned) else x


def _keeps_elements(step: Step) -> bool:
    """Return whether a step only adds or removes axes of size 1."""
    old, new = (
        [size for size in node.shape if size != 1] for node in (step.operands[0], step.results[0])
    )
    is_plain = step.name in ("squeeze", "broadcast_in_dim", "slice") or (
        step.name == "reshape" and step.eqn.params["dimensions"] is None
    )
    return is_plain and old == new


def _turned(step: Step, operands: list[Any]) -> _Turned | None:
    """Return a step's result without a transpose, if it can be had."""
    name, params, x = step.name, step.eqn.params, operands[0]
    first, result = step.operands[0], step.results[0]
    if name == "transpose" and first.size >= _LEAST_SIZE:
        order = x.order if isinstance(x, _Turned) else tuple(_long_axes(first.shape))
        return _Turned(_in_order(x, first, order), tuple(map(params["permutation"].index, order)))
    if name in ELEMENTWISE:
        whole = (
            x for x, node in zip(operands, step.operands, strict=True) if node.shape == result.shape
        )
        lead = next((x for x in whole if isinstance(x, _Turned)), None)
        if lead is None:
            return None
        given = [
            _in_order(x, node, lead.order) if node.shape else x
            for x, node in zip(operands, step.operands, strict=True)
        ]
        return _Turned(steps.bind(step.eqn, given)[0], lead.order)
    if not isinstance(x, _Turned):
        return None
    if name in _REDUCTIONS:
        axes = tuple(place for place, axis in enumerate(x.order) if axis in params["axes"])
        (stored,) = steps.bind(step.eqn.replace(params=params | {"axes": axes}), [x.stored])
        kept = [axis for axis in range(len(first.shape)) if axis not in params["axes"]]
        return _Turned(stored, tuple(kept.index(axis) for axis in x.order if axis in kept))
    if len(step.results) == 1 and _keeps_elements(step):
        renamed = dict(zip(_long_axes(first.shape), _long_axes(result.shape), strict=True))
        return _Turned(x.stored, tuple(map(renamed.__getitem__, x.order)))
    return None


def _compute(step: Step, read: Callable[[Node], Any]) -> Sequence[Any]:
    operands = list(map(read, step.operands))
    with step.eqn.ctx.manager:
        if operands and step.results and (result := _turned(step, operands)) is not None:
            is_turned = (
                list(result.order) != sorted(result.order) and step.results[0].size >= _LEAST_SIZE
            )
            return [result if is_turned else _plain(result, step.results[0])]
        return steps.bind(step.eqn, list(map(_plain, operands, step.operands)))


def with_channels_last(closed: Any, opened: steps.Opener) -> Any:
    """Return a closed jaxpr that computes the same, with fewer transposes if it has convolutions."""
    inputs, listed, outputs = steps.flatten(closed, opened)
    convolutions = (step for step in listed if step.name == "conv_general_dilated")
    if jax.device_count() > 1 or not any(
        step.results[0].size >= _LEAST_SIZE for step in convolutions
    ):
        return closed

    def run(*arguments: Any) -> list[Any]:
        return list(map(_plain, steps.run(inputs, listed, outputs, arguments, _compute), outputs))

    return jax.make_jaxpr(run)(*closed.in_avals)
