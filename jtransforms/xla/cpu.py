"""Works around the defects of XLA's CPU backend, in the releases that have them."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxlib.version import __version_info__ as JAXLIB

from jtransforms.xla.steps import ELEMENTWISE, Node, Step, bind

#: The YNNPACK library gets only lone matrix products. Its fused reductions give wrong rows, drop NaNs
#: and end the process in some releases (jax-ml/jax#39103, #39257), and its convolutions are slow.
OPTIONS = {"xla_cpu_experimental_ynn_fusion_type": "LIBRARY_FUSION_TYPE_INDIVIDUAL_DOT"}

#: Whether reductions go wrong where `OPTIONS` cannot be set.
_MISCOMPILES_REDUCTIONS = JAXLIB < (0, 12, 1)
#: Whether XLA fuses the computation of a value into its in-place write although, past a reshape, the
#: value comes from the same buffer (openxla/xla#49176).
_MISCOMPILES_WRITES = JAXLIB < (0, 12, 2)

#: Each reduction's neutral element, and its step in a spelling that the library does not recognise.
_DISGUISES: dict[str, tuple[float, Callable[[Any, Any], Any]]] = {
    "reduce_sum": (0, lambda a, b: a - (-b)),
    "reduce_max": (-math.inf, lambda a, b: lax.select(a != a, a, lax.max(a, b))),
    "reduce_min": (math.inf, lambda a, b: lax.select(a != a, a, lax.min(a, b))),
}


#: XLA reduces each axis in runs of this length, but walks the runs of all axes as one.
_RUN = 32
#: A longer chain of additions loses digits that PyTorch keeps.
_LONGEST_CHAIN = 128
_LEAST_FOLDED = 2**16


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
    axis = next((axis for axis in axes if x.shape[axis] >= 8), axes[0])
    count = max(n for n in range(1, _RUN + 1) if x.shape[axis] % n == 0)
    batch = math.prod(x.shape[:axis])
    if count < 4 or x.size < _LEAST_FOLDED // 16 * batch:
        return x
    with step.eqn.ctx.manager:
        ones = lax.optimization_barrier(jnp.ones((batch, 1, count), x.dtype))
        sums = jnp.matmul(ones, x.reshape(batch, count, -1))
        return sums.reshape(*x.shape[:axis], -1, *x.shape[axis + 1 :])


def _first_run(step: Step) -> int:
    """Return into how many parts a large sum of rows cuts them, to add those first, or else 0.

    XLA builds the whole operand of a long reduction, and fuses the making of it into a short one.
    """
    (x,), axes = step.operands, step.eqn.params["axes"] if step.name == "reduce_sum" else ()
    if x.size < _LEAST_FOLDED or len(x.shape) - 1 not in axes or jax.device_count() > 1:
        return 0
    return next((n for n in (16, 8, 4) if x.shape[-1] % n == 0 and x.shape[-1] >= 16 * n), 0)


def reduced(step: Step, operands: Sequence[Any], has_options: bool) -> Any:
    """Return the result of a reduction that XLA would get wrong, and `None` for any other step."""
    name, params = step.name.replace("_window", ""), step.eqn.params
    if name not in _DISGUISES or not step.results[0].is_inexact:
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
    (neutral, combine), wide = _DISGUISES[name], jnp.promote_types(x.dtype, jnp.float32)
    with step.eqn.ctx.manager:
        x, start = lax.convert_element_type(x, wide), np.asarray(neutral, wide)
        for stage in stages:
            if stage is None:
                x = lax.reduce_window(x, start, combine, **params)
            else:
                x = lax.reduce(x, start, combine if is_disguised else lax.add, sorted(stage))
            x = lax.optimization_barrier(x)
        return x.astype(step.results[0].aval.dtype)


def without_precision(eqn: Any) -> Any:
    """A CPU multiplies in full precision anyway. Asked to, JAX 0.12 also adds one element at a time."""
    is_highest = (
        eqn.primitive.name == "dot_general"
        and eqn.params["precision"] == (lax.Precision.HIGHEST,) * 2
    )
    return eqn.replace(params=eqn.params | {"precision": None}) if is_highest else eqn


def flattened(step: Step, operands: Sequence[Any]) -> Any:
    """Return a large product over the leading axes of both operands, and `None` for any other step.

    XLA reads two matrices as they lie. With more axes it transposes one, and computes whatever that is made
    of inside the transpose, an element at a time.
    """
    if step.name != "dot_general" or min(node.size for node in step.operands) < _LEAST_FOLDED:
        return None
    (left, right), (batch, _) = step.eqn.params["dimension_numbers"]
    is_leading = list(left) == list(right) == list(range(len(left)))
    if batch or not is_leading or len(left) < 2 or jax.device_count() > 1:
        return None
    with step.eqn.ctx.manager:
        matrices = [x.reshape(math.prod(x.shape[: len(left)]), -1) for x in operands]
        params = step.eqn.params | {"dimension_numbers": (((0,), (0,)), ((), ()))}
        return bind(step.eqn.replace(params=params), matrices)[0].reshape(step.results[0].shape)


def built(step: Step, x: Any) -> Any:
    """Return an array that XLA computes in full. A barrier does not stop fusion, but an empty loop does."""
    with step.eqn.ctx.manager:
        none, clear = lax.optimization_barrier(np.int32(0)), lambda _, x: jnp.zeros_like(x)
        return lax.fori_loop(np.int32(0), none, clear, x)


def transposed_for_products(listed: Sequence[Step]) -> set[Node]:
    """Return the large arrays that XLA would compute again inside a transpose, an element at a time."""
    found = set()
    for step in (x for x in listed if x.name == "dot_general" and jax.device_count() == 1):
        (summed, _), (batch, _) = step.eqn.params["dimension_numbers"]
        if batch and len(step.operands[0].shape) - 1 not in summed:
            found.add(step.operands[0].origin)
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
