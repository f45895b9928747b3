"""`jacrev`, `jacfwd` and `hessian`: `vmap` of a derivative over a basis."""

from __future__ import annotations

import functools
import itertools
import math
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp

from jtransforms.base.types import Shape, Value
from jtransforms.core import values
from jtransforms.core.errors import api_boundary
from jtransforms.core.primitive import Primitive
from jtransforms.tensors import access, trees
from jtransforms.tensors.layout import Layout
from jtransforms.tensors.tensor import Tensor, wrap
from jtransforms.transforms import differentiate
from jtransforms.transforms.differentiate import Argnums
from jtransforms.transforms.forward import push
from jtransforms.transforms.reverse import Recording
from jtransforms.transforms.vmap import vmap


def _unit_vector(index: jax.Array, *, first: int, shape: Shape, dtype: Any) -> jax.Array:
    return (jnp.arange(math.prod(shape)) == index - first).astype(dtype).reshape(shape)


_unit_vector_p = Primitive("unit_vector", _unit_vector)
indices_p = Primitive("indices", lambda *, count: jnp.arange(count))


def unit(index: Tensor, like: Layout, first: int = 0) -> Value:
    """Return a basis vector, made where it is used so that a chunk never sees the whole basis."""
    return _unit_vector_p(access.read(index), first=first, shape=like.shape, dtype=like.dtype.dtype)


def check_real(name: str, role: str, tensors: Sequence[Any]) -> None:
    """Refuse complex tensors."""
    for tensor in tensors:
        if jnp.issubdtype(tensor.dtype, jnp.complexfloating):
            raise RuntimeError(
                f"{name}: expected real {role}, got a complex tensor of shape {tuple(tensor.shape)}. "
                "Split it with view_as_real, or use vjp or jvp."
            )


def _reshaped(block: Tensor, shape: Sequence[int]) -> Tensor:
    return wrap(values.reshape(access.read(block), shape))


def _assemble(
    blocks: list[list[Tensor]], outputs: trees.Structure, inputs: trees.Structure, argnums: Argnums
) -> Any:
    rows = [trees.unflatten(inputs, row) for row in blocks]
    return trees.unflatten(outputs, [row[0] for row in rows] if isinstance(argnums, int) else rows)


def jacrev(
    func: Callable[..., Any],
    argnums: Argnums = 0,
    *,
    has_aux: bool = False,
    chunk_size: int | None = None,
) -> Callable[..., Any]:
    """Return a function that gives the Jacobian of `func` by reverse mode.

    Each block has the output's shape followed by the input's. It suits few outputs and many
    inputs. `chunk_size` computes that many rows at a time. See `grad` for `argnums` and `has_aux`.
    """
    if chunk_size is not None and chunk_size < 1:
        raise ValueError(f"jacrev: chunk_size must be None or greater than 0, got {chunk_size}")

    @api_boundary
    @functools.wraps(func, updated=())
    def jacobian(*args: Any, **kwargs: Any) -> Any:
        partial, primals, others = differentiate.split_arguments(
            "jacrev", func, args, kwargs, argnums
        )
        check_real("jacrev", "inputs", differentiate.differentiable_leaves("jacrev", primals)[0])
        recording = Recording("jacrev", partial, primals, others, has_aux)
        outputs = recording.outcome.outputs
        check_real("jacrev", "outputs", outputs)

        def rows(position: int, like: Layout) -> list[Tensor]:
            # One output at a time: zero cotangents for the others could make NaNs.
            def row(index: Tensor) -> list[Tensor]:
                seed = unit(index, like)
                return recording.pull(
                    [seed if i == position else None for i in range(len(outputs))]
                )

            blocks = vmap(row, chunk_size=chunk_size)(wrap(indices_p(count=like.numel)))
            return [_reshaped(block, like.shape + tuple(block.shape[1:])) for block in blocks]

        blocks = [rows(position, output._layout) for position, output in enumerate(outputs)]
        result = _assemble(blocks, recording.outcome.structure, recording.structure, argnums)
        return (result, recording.outcome.aux) if has_aux else result

    return jacobian


def jacfwd(
    func: Callable[..., Any],
    argnums: Argnums = 0,
    has_aux: bool = False,
    *,
    randomness: str = "error",
) -> Callable[..., Any]:
    """Return a function that gives the Jacobian of `func` by forward mode.

    It suits many outputs and few inputs. `randomness` is `vmap`'s, over the Jacobian's columns.
    """

    @api_boundary
    @functools.wraps(func, updated=())
    def jacobian(*args: Any, **kwargs: Any) -> Any:
        partial, primals, others = differentiate.split_arguments(
            "jacfwd", func, args, kwargs, argnums
        )
        inputs, structure = differentiate.differentiable_leaves("jacfwd", primals)
        check_real("jacfwd", "inputs", inputs)
        bounds = [0, *itertools.accumulate(tensor._layout.numel for tensor in inputs)]
        shapes = [tensor.shape for tensor in inputs]
        output_structures, auxes = [], []

        def column(index: Tensor) -> tuple[list[Tensor], Any]:
            units = [
                wrap(unit(index, x._layout, at)) for x, at in zip(inputs, bounds, strict=False)
            ]
            tangents = trees.unflatten(structure, units)
            outcome, pushed = push("jacfwd", partial, primals, tangents, others, has_aux)
            check_real("jacfwd", "outputs", pushed)
            output_structures.append(outcome.structure)
            auxes.append(trees.flatten(outcome.aux))
            return pushed, [leaf for leaf in auxes[0][0] if isinstance(leaf, Tensor)]

        is_shared = randomness != "different"
        columns, tensors = vmap(column, 0, (-1, None if is_shared else 0), randomness)(
            wrap(indices_p(count=bounds[-1]))
        )
        blocks = [
            [
                _reshaped(stacked[..., start:stop], stacked.shape[:-1] + shape)
                for shape, (start, stop) in zip(shapes, itertools.pairwise(bounds), strict=True)
            ]
            for stacked in columns
        ]
        result = _assemble(blocks, output_structures[0], structure, argnums)
        if not has_aux:
            return result
        (leaves, aux_structure), found = auxes[0], (x if is_shared else x[0] for x in tensors)
        leaves = [next(found) if isinstance(leaf, Tensor) else leaf for leaf in leaves]
        return result, trees.unflatten(aux_structure, leaves)

    return jacobian


def hessian(func: Callable[..., Any], argnums: Argnums = 0) -> Callable[..., Any]:
    """Return a function that gives the Hessian of `func`, by forward over reverse mode."""
    return jacfwd(jacrev(func, argnums), argnums)
