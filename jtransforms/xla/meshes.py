"""Runs kernels on arrays that are sharded over a mesh.

Along Auto axes XLA places every result, and nothing is needed. Along Explicit axes JAX derives a
result's sharding from the operands', and raises where it sees more than one answer, asking for an
`out_sharding` that PyTorch's signatures have no room for. There we give the answer.
"""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.sharding import AxisType, NamedSharding, PartitionSpec, auto_axes, use_abstract_mesh

from jtransforms.base.types import Shape, Value


def has_many_devices() -> bool:
    """Return whether arrays can be split. If so, even an unused operand says where a kernel runs."""
    return jax.device_count() > 1


def explicit_sharding(array: Value) -> NamedSharding | None:
    """Return the sharding in an array's type, if its mesh has Explicit axes."""
    if not isinstance(array, jax.Array):
        return None
    sharding: NamedSharding = jax.typeof(array).sharding
    return sharding if AxisType.Explicit in sharding.mesh.axis_types else None


def entries(sharding: NamedSharding, rank: int) -> list[Any]:
    """Return, for each dimension, the mesh axis or axes that split it, or `None`."""
    given = list(sharding.spec)
    return given + [None] * (rank - len(given))


def _axes(entry: Any) -> tuple[str, ...]:
    return entry if isinstance(entry, tuple) else () if entry is None else (entry,)


def _inherited(shape: Shape, operands: Sequence[Value]) -> PartitionSpec:
    """Split each dimension of a result as one of the same size is split in an operand."""
    result: list[Any] = [None] * len(shape)
    used: set[str] = set()
    for operand in operands:
        if (sharding := explicit_sharding(operand)) is None:
            continue
        for dim, entry in enumerate(entries(sharding, operand.ndim)):
            axes = set(_axes(entry))
            if not axes or axes & used:
                continue
            size = operand.shape[dim]
            free = [d for d in range(len(shape)) if result[d] is None and shape[d] == size]
            if free:
                result[dim if dim in free else free[0]] = entry
                used |= axes
    return PartitionSpec(*result)


def _described(operand: Value) -> Any:
    if not isinstance(operand, jax.Array):
        return operand
    return jax.ShapeDtypeStruct(operand.shape, operand.dtype, weak_type=operand.weak_type)


def on_any_mesh(kernel: Callable[..., Any]) -> Callable[..., Any]:
    """Return a pure function of arrays that does not fail for want of an `out_sharding`."""

    @functools.wraps(kernel)
    def call(*operands: Value) -> Any:
        sharding = next(filter(None, map(explicit_sharding, operands)), None)
        if sharding is None:
            return kernel(*operands)
        mesh: Any = sharding.mesh
        with use_abstract_mesh(mesh):
            try:
                return kernel(*operands)
            except Exception:  # JAX's sharding errors have no public type. Any other comes again.
                pass
            automatic = mesh.update_axis_types(dict.fromkeys(mesh.explicit_axes, AxisType.Auto))
            with use_abstract_mesh(automatic):
                results = jax.eval_shape(kernel, *map(_described, operands))
            specs = jax.tree.map(lambda result: _inherited(result.shape, operands), results)
            return auto_axes(kernel, axes=mesh.explicit_axes, out_sharding=specs)(*operands)

    return call


def varying_alike(*groups: Sequence[Value]) -> Sequence[Sequence[Value]]:
    """Inside `shard_map`, type every array as differing between devices wherever one of them does.

    Otherwise JAX sums a replicated operand's gradient over the devices, and our own rules do not.
    """
    if not jax.sharding.get_abstract_mesh().manual_axes:
        return groups
    arrays = [x for group in groups for x in group if isinstance(x, jax.Array)]
    true = functools.reduce(lax.bitwise_and, (lax.full_like(x, True, bool, ()) for x in arrays))
    vary = lambda x: jnp.where(true, x, x) if isinstance(x, jax.Array) else x
    return [list(map(vary, group)) for group in groups]


def typed_as(array: Value, sharding: Any) -> Value:
    """While tracing, split an array as `sharding` does along Explicit mesh axes."""
    if not isinstance(sharding, NamedSharding) or not sharding.mesh.explicit_axes:
        return array
    explicit = sharding.mesh.explicit_axes
    split = [tuple(a for a in _axes(entry) if a in explicit) or None for entry in sharding.spec]
    with use_abstract_mesh(sharding.mesh.abstract_mesh):
        return jax.sharding.reshard(array, sharding.update(spec=PartitionSpec(*split)))
