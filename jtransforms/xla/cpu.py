"""Works around the defects of XLA's CPU backend, in the releases that have them."""

from __future__ import annotations

import collections
import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxlib.version import __version_info__ as JAXLIB

from jtransforms.xla.steps import ELEMENTWISE, MOVES, Node, Step, bind

#: The YNNPACK library gets only lone matrix products. Its fused reductions give wrong rows, drop NaNs
#: and end the process in some releases (jax-ml/jax#39103, #39257), and its convolutions are slow.
OPTIONS = {"xla_cpu_experimental_ynn_fusion_type": "LIBRARY_FUSION_TYPE_INDIVIDUAL_DOT"}

#: Whether reductions go wrong where `OPTIONS` cannot be set.
_MISCOMPILES_REDUCTIONS = JAXLIB < (0, 12, 1)
#: Whether XLA fuses the computation of a value into its in-place write although, past a reshape, the
#: value comes from the same buffer (openxla/xla#49176).
_MISCOMPILES_WRITES = JAXLIB < (0, 12, 2)


class _Reduction(NamedTuple):
    neutral: float
    combine: Callable[[Any, Any], Any]
    #: The same, in a spelling that the library does not recognise.
    disguised: Callable[[Any, Any], Any]


_REDUCTIONS = {
    "reduce_sum": _Reduction(0, lax.add, lambda a, b: a - (-b)),
    "reduce_max": _Reduction(-math.inf, lax.max, lambda a, b: lax.select(a != a, a, lax.max(a, b))),
    "reduce_min": _Reduction(math.inf, lax.min, lambda a, b: lax.select(a != a, a, lax.min(a, b))),
}


#: XLA reduces each axis in runs of this length, but walks the runs of all axes as one.
_RUN = 32
#: A longer chain of additions loses digits that PyTorch keeps.
_LONGEST_CHAIN = 128
_LEAST_FOLDED = 2**16
_LEAST_WIDTH = 192


def _stages(shape: Sequence[Any], axes: Sequence[int]) -> list[list[int]]:
    """Group the axes of a sum, the last ones first, so that no chain of additions is long."""
    stages: list[list[int]] = [[]]
    chain = 1
    for axis in sorted(axes, reverse=True):
        run = min(shape[axis], _RUN) if isinstance(shape[axis], int) else _RUN
        if chain * run > _LONGEST_CHAIN:
            stages.append([])
            chain = 1
        stages[-1].append(axis)
        chain *= run
    return stages


def _folded(step: Step, x: Any) -> Any:
    """Begin a large sum across rows with a product by ones, which is several times faster than XLA's loop."""
    axes = sorted(step.eqn.params["axes"])
    is_large = step.operands[0].size >= _LEAST_FOLDED and x.dtype == np.float32
    if not is_large or not axes or x.ndim - 1 in axes or jax.device_count() > 1:
        return x
    # The rows keep their width, since XLA computes what it fuses with a wider reshape an element at a time.
    stop = max((axis for axis in axes if x.shape[axis] > 1), default=0) + 1
    start = next((at + 1 for at in reversed(range(stop)) if at not in axes and x.shape[at] > 1), 0)
    rows, width = math.prod(x.shape[start:stop]), math.prod(x.shape[stop:])
    # So it does with a product that has no batch.
    most = min(_LONGEST_CHAIN, x.size // width // 2)
    count = max((n for n in range(1, most + 1) if rows % n == 0), default=1)
    if count < 4 or count * width < _LEAST_FOLDED // 64:
        return x
    with step.eqn.ctx.manager:
        runs = x.reshape(-1, count, width)
        sums = jnp.matmul(lax.optimization_barrier(jnp.ones((len(runs), 1, count), x.dtype)), runs)
        kept = [1] * (stop - start - 1) + [rows // count]
        return sums.reshape(*x.shape[:start], *kept, *x.shape[stop:])


def _first_run(step: Step) -> int:
    """Return into how many parts a large reduction of rows cuts them, to combine those first, or else 0.

    XLA builds the whole operand of a long reduction, and fuses the making of it into a short one.
    """
    (x,), axes = step.operands, step.eqn.params.get("axes", ())
    if x.size < _LEAST_FOLDED or len(x.shape) - 1 not in axes or jax.device_count() > 1:
        return 0
    return next((n for n in (16, 8, 4) if x.shape[-1] % n == 0 and x.shape[-1] >= 16 * n), 0)


def reduced(step: Step, operands: Sequence[Any], has_options: bool) -> Any:
    """Return the result of a reduction that XLA would get wrong, and `None` for any other step."""
    name, params = step.name.replace("_window", ""), step.eqn.params
    if name not in _REDUCTIONS or not step.results[0].is_inexact:
        return None
    (x,), axes = operands, params.get("axes")
    if step.name == "reduce_sum":
        x = _folded(step, x)
    stages = _stages(x.shape, params["axes"]) if step.name == "reduce_sum" else [axes]
    if run := _first_run(step):
        with step.eqn.ctx.manager:
            x, stages = x.reshape(*x.shape[:-1], run, -1), [[x.ndim - 1], *stages]
    is_disguised = _MISCOMPILES_REDUCTIONS and not has_options and not jnp.iscomplexobj(x)
    if len(stages) == 1 and not is_disguised and x is operands[0]:
        return None
    reduction, wide = _REDUCTIONS[name], jnp.promote_types(x.dtype, jnp.float32)
    combine = reduction.disguised if is_disguised else reduction.combine
    with step.eqn.ctx.manager:
        x, start = lax.convert_element_type(x, wide), np.asarray(reduction.neutral, wide)
        for stage in stages:
            if stage is None:
                x = lax.reduce_window(x, start, combine, **params)
            else:
                x = lax.reduce(x, start, combine, sorted(stage))
            x = lax.optimization_barrier(x)
        return x.astype(step.results[0].aval.dtype)


def without_precision(eqn: Any) -> Any:
    """A CPU multiplies in full precision anyway. Asked to, JAX 0.12 also adds one element at a time."""
    is_highest = (
        eqn.primitive.name == "dot_general"
        and eqn.params["precision"] == (lax.Precision.HIGHEST,) * 2
    )
    return eqn.replace(params=eqn.params | {"precision": None}) if is_highest else eqn


def _widths(step: Step) -> list[int] | None:
    """For a large product over the leading axes of both operands, return what is left of each."""
    if step.name != "dot_general" or jax.device_count() > 1:
        return None
    (left, right), (batch, _) = step.eqn.params["dimension_numbers"]
    if batch or not left or not list(left) == list(right) == list(range(len(left))):
        return None
    is_large = (
        all(x.size for x in step.operands)
        and max(x.size for x in step.operands) >= _LEAST_FOLDED // 2
    )
    return [math.prod(x.shape[len(left) :]) for x in step.operands] if is_large else None


def _narrower(widths: list[int]) -> int | None:
    """Return the operand to transpose, if that costs less than it spares the product."""
    return int(widths[1] < widths[0]) if max(widths) >= _LEAST_WIDTH and min(widths) >= 16 else None


def flattened(step: Step, operands: Sequence[Any]) -> Any:
    """Return a large product over the leading axes of both operands, and `None` for any other step.

    XLA's quickest product sums along the rows of its first matrix. Left to itself, it takes a slower one, or
    with more axes transposes the first operand, however large.
    """
    if (widths := _widths(step)) is None:
        return None
    with step.eqn.ctx.manager:
        matrices = [x.reshape(-1, width) for x, width in zip(operands, widths, strict=True)]
        if (side := _narrower(widths)) is not None:
            matrices = [lax.optimization_barrier(matrices[side].T), matrices[1 - side]]
        numbers = (((int(side is not None),), (0,)), ((), ()))
        (product,) = bind(
            step.eqn.replace(params=step.eqn.params | {"dimension_numbers": numbers}), matrices
        )
        return (lax.optimization_barrier(product).T if side else product).reshape(
            step.results[0].shape
        )


def built(step: Step, x: Any) -> Any:
    """Return an array that XLA computes in full. A barrier does not stop fusion, but an empty loop does."""
    with step.eqn.ctx.manager:
        none, clear = lax.optimization_barrier(np.int32(0)), lambda _, x: jnp.zeros_like(x)
        return lax.fori_loop(np.int32(0), none, clear, x)


def built_for_products(listed: Sequence[Step]) -> set[Node]:
    """Return the large operands of products that XLA would compute several times, or an element at a time.

    It does the first for each shape that one is used in, and the second inside a transpose.
    """
    found: set[Node] = set()
    users = (step for step in listed if step.name not in MOVES)
    uses = collections.Counter(node.origin for step in users for node in step.operands)
    for step in (x for x in listed if x.name == "dot_general" and jax.device_count() == 1):
        (summed, _), (batch, _) = step.eqn.params["dimension_numbers"]
        found.update(node.origin for node in step.operands if uses[node.origin] > 1)
        if batch and len(step.operands[0].shape) - 1 not in summed:
            found.add(step.operands[0].origin)
        elif (widths := _widths(step)) and (side := _narrower(widths)) is not None:
            found.add(step.operands[side].origin)
    return {x for x in found if x.step and x.step.name in ELEMENTWISE and x.size >= _LEAST_FOLDED}


def _endangered(step: Step, constants: set[Node], stored: set[Node]) -> int | None:
    """Return the position of a value that a step may overwrite the source of while computing it."""
    if step.name == "dynamic_update_slice":
        position, indices, is_slice = 1, step.operands[2:], True
    elif step.name.startswith("scatter"):
        position, indices = 2, step.operands[1:2]
        is_slice = all(size == 1 for size in indices[0].shape[:-1])
    else:
        return None
    target, value = step.operands[0], step.operands[position]
    if value in constants or (value.origin in stored and value.origin.size < target.size):
        return None
    # Zeros with one moving slice are a gradient, which XLA adds to another by writing in place.
    if target in constants and (not is_slice or value.size == 1 or constants.issuperset(indices)):
        return None
    return position


def guarded(step: Step, operands: list[Any], constants: set[Node], stored: set[Node]) -> list[Any]:
    """Return a step's operands, with any value that it writes computed in full beforehand.

    `stored` are the arrays that exist before the program starts.
    """
    if _MISCOMPILES_WRITES and (position := _endangered(step, constants, stored)) is not None:
        operands[position] = built(step, operands[position])
    return operands
