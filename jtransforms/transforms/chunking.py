"""`vmap` over a batch in pieces, with the results and effects of mapping it whole."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import jax.numpy as jnp

from jtransforms.core import access, trees, values, views
from jtransforms.core.primitive import Primitive
from jtransforms.core.storage import Storage
from jtransforms.core.tensor import wrap
from jtransforms.core.types import Value
from jtransforms.core.view_kernels import Cut
from jtransforms.core.viewing import view_of
from jtransforms.transforms.staging.bodies import Values
from jtransforms.transforms.staging.loops import Schedule, loop
from jtransforms.transforms.staging.regions import Region
from jtransforms.xla.tracing import is_tracing

#: A mapped function's flat results, the batch dimension of each (or `None`), and their structure.
Stacked = tuple[list[Any], list[int | None], trees.Structure]
#: `run(leaves, size, first)` maps over one piece.
Run = Callable[[list[Any], int, Value], Stacked]

_starts_p = Primitive("chunk_starts", lambda *, stop, step: jnp.arange(0, stop, step))


class Rehearsal(Region):
    """Drops writes to what the examples share, such as a counter or a generator: they happen once."""

    def __init__(self, mapped: set[Storage]) -> None:
        super().__init__("vmap")
        self.mapped = mapped
        self.fault = None if self.parent is None else self.parent.fault

    def stand_in(self, storage: Storage) -> Storage:
        outer = self.outside(storage)
        return outer if outer in self.mapped else super().stand_in(storage)

    def __exit__(self, *exception: object) -> None:
        super().__exit__(*exception)
        if self.parent is not None:
            self.parent.fault = self.fault

    def release(self, storage: Storage) -> None:
        storage.region = self.parent


def in_chunks(
    run: Run, leaves: Sequence[Any], dims: Sequence[int | None], size: int, chunk: int
) -> Any:
    """Map over `size` examples, `chunk` at a time. A trace sees the function twice at most."""
    mapped = [(leaf, dim) for leaf, dim in zip(leaves, dims, strict=True) if dim is not None]

    def piece(first: Value, count: int) -> Stacked:
        parts = [
            leaf if dim is None else view_of(leaf, views.window(first, cuts=(Cut(dim, count),)))
            for leaf, dim in zip(leaves, dims, strict=True)
        ]
        return run(parts, count, first)

    def rehearse(first: Value) -> Values:
        with Rehearsal({access.locate(leaf) for leaf, _ in mapped}):
            outputs, out_dims, _ = piece(first, chunk)
            return {i: access.read(outputs[i]) for i, dim in enumerate(out_dims) if dim is not None}

    last = (size - 1) // chunk * chunk
    stacked: Values | None = None
    if is_tracing():
        starts = {0: _starts_p(stop=last, step=chunk)}
        stacked = loop(
            "vmap", Schedule(last // chunk), lambda _, x: ({}, rehearse(x[0])), {}, starts
        )[1]
    else:
        earlier = [rehearse(first) for first in range(0, last, chunk)]
    outputs, out_dims, structure = piece(last, size - last)
    for i, dim in enumerate(out_dims):
        if dim is not None:
            parts = (
                [each[i] for each in earlier]
                if stacked is None
                else [_merged(stacked[i], dim, last)]
            )
            outputs[i] = wrap(values.concatenate([*parts, access.read(outputs[i])], dim))
    return trees.unflatten(structure, outputs)


def _merged(stacked: Value, dim: int, count: int) -> Value:
    shape = stacked.shape[1:]
    return values.reshape(values.movedim(stacked, 0, dim), (*shape[:dim], count, *shape[dim + 1 :]))
