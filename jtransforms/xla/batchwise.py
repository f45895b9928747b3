"""Tells whether a jaxpr treats each entry of a batch alone. The batch is its one symbolic size."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

from jtransforms.xla import steps
from jtransforms.xla.padding import KEEP_APART, opened
from jtransforms.xla.sizes import is_static, is_symbolic
from jtransforms.xla.steps import Node, Step

#: The parameters that name the axes along which a primitive acts.
_AXES = ("axes", "axis", "dimension", "dimensions")
#: These act on the last two axes.
_MATRICES = (
    "cholesky custom_linear_solve eig eigh geqrf householder_product lu lu_pivots_to_permutation qr svd "
    "triangular_solve"
)


def _batch_axis(node: Node) -> int | None:
    return next((axis for axis, size in enumerate(node.shape) if is_symbolic(size)), None)


def _place(node: Node) -> Any:
    """Return what a reshape must keep: how many entries the axes before the batch have."""
    return math.prod(node.shape[: _batch_axis(node)])


def _is_own_position(node: Node) -> bool:
    step = node.origin.step
    return bool(
        step and step.name == "iota" and step.eqn.params["dimension"] == _batch_axis(node.origin)
    )


def _columns(indices: Node) -> Sequence[Node]:
    step = indices.step
    return (
        step.operands if step is not None and step.name in ("concatenate", "stack") else [indices]
    )


def _acts_along_batch(step: Step) -> bool:
    name, params, (first, *_) = step.name, step.eqn.params, step.operands or step.results
    axis, result = _batch_axis(first), step.results[0]
    if name == "gather" or name.startswith("scatter"):
        numbers, columns = params["dimension_numbers"], _columns(step.operands[1])
        axes = numbers.start_index_map if name == "gather" else numbers.scatter_dims_to_operand_dims
        if axis in axes:
            return len(columns) != len(axes) or not _is_own_position(columns[axes.index(axis)])
        return any(map(_is_own_position, columns)) or (name != "gather" and axis is None)
    if any(map(_is_own_position, step.operands)):
        return name not in (*steps.MOVES, "convert_element_type", "concatenate", "stack")
    if name in KEEP_APART or name in ("broadcast_in_dim", "iota", "stack", "random_bits"):
        return False
    if name == "reshape":
        return bool(params["dimensions"] is not None or _place(first) != _place(result))
    if name == "dot_general":
        return axis in params["dimension_numbers"][0][0]
    if name == "conv_general_dilated":
        return axis != params["dimension_numbers"].lhs_spec[0] or not is_static(
            step.operands[1].shape
        )
    if axis is None:
        return True
    if name == "pad":
        return any(params["padding_config"][axis])
    if name.startswith("reduce_window"):
        return bool(params["window_dimensions"][axis] != 1 or any(params["padding"][axis]))
    if name in ("slice", "dynamic_slice", "dynamic_update_slice", "tile"):
        return any(x.shape and x.shape[axis] != first.shape[axis] for x in (result, *step.operands))
    if name in _MATRICES.split() or name == "fft":
        return axis >= len(first.shape) - (len(params["fft_lengths"]) if name == "fft" else 2)
    named = next((params[key] for key in _AXES if key in params), None)
    return named is None or axis == named or (isinstance(named, tuple) and axis in named)


def _inlined(eqn: Any) -> Any:
    return eqn.params["call_jaxpr"] if eqn.primitive.name.startswith("custom_jvp") else opened(eqn)


def is_batchwise(closed: Any, outputs: Sequence[int] | None = None) -> bool:
    """Return whether each entry of some outputs comes from that entry of the inputs alone."""
    _, listed, leaving = steps.flatten(closed, _inlined)
    wanted = leaving if outputs is None else [leaving[place] for place in outputs]
    for step in steps.live_steps(listed, wanted):
        shapes = [node.shape for node in (*step.operands, *step.results)]
        if step.name == "dim_as_value" or any(sum(map(is_symbolic, x)) > 1 for x in shapes):
            return False
        if step.name in steps.BODIES:
            if is_symbolic(step.eqn.params.get("length")):
                return False
            if not all(map(is_batchwise, steps.bodies(step.eqn))):
                return False
        elif not all(map(is_static, shapes)) and _acts_along_batch(step):
            return False
    return not any(map(_is_own_position, wanted))
