"""`vmap` over a batch in pieces, with the results and effects of mapping it whole."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax.numpy as jnp

from jtransforms.base.types import Value
from jtransforms.core import values
from jtransforms.core.primitive import Primitive
from jtransforms.core.state import state
from jtransforms.staging import regions
from jtransforms.staging.bodies import Values
from jtransforms.staging.loops import Schedule, loop
from jtransforms.staging.regions import Region
from jtransforms.tensors import access, trees
from jtransforms.tensors.storage import Storage
from jtransforms.tensors.tensor import Tensor, handle, wrap
from jtransforms.tensors.viewing import view_of
from jtransforms.tensors.views import kinds as views
from jtransforms.tensors.views.kernels import Cut
from jtransforms.xla.tracing import is_tracing

#: A mapped function's flat results, the batch dimension of each (or `None`), and their structure.
Stacked = tuple[list[Any], list[int | None], trees.Structure]
#: `run(leaves, size, first, scope)` maps over one piece. The function runs inside the context
#: `scope(level, examples)`, if there is one, and on the examples that this gives.
Run = Callable[..., Stacked]

_starts_p = Primitive("chunk_starts", lambda *, stop, step: jnp.arange(0, stop, step))


class Ragged(NamedTuple):
    """A stacked result whose size in one dimension differs between the examples."""

    #: Padded, with the batch first.
    full: Tensor
    dim: int
    lengths: Value
    #: The `identity` of the size, as the function saw it.
    identity: Any

    @property
    def ndim(self) -> int:
        return self.full.ndim


class Restart(Exception):
    """A run has been undone, since it needed as one number a size in which its examples differ."""


class Entangled(BaseException):
    """One chunk could see what the others do, so the batch has to be mapped whole."""


class Rehearsal(Region):
    """Drops writes to what the examples share, such as a counter or a generator: they happen once."""

    is_rehearsal = True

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

    def can_assume(self) -> bool:
        return self.parent is not None and bool(self.parent.can_assume())

    def assume_contents(self, array: Value, need: str, way_out: str) -> Value:
        return self.parent and self.parent.assume_contents(array, need, way_out)

    def release(self, storage: Storage) -> None:
        storage.region = self.parent


class _Trial(Rehearsal):
    """The first chunk, which raises `Entangled` before it has changed anything.

    It maps twins of the mapped storages, so that any other way to them shows up as a stand-in.
    """

    def __init__(self) -> None:
        super().__init__(set())
        self._twins: dict[Storage, Storage] = {}
        self._entering: dict[Storage, Value] = {}

    def twin(self, tensor: Tensor) -> Tensor:
        """Return the same view of the twin of a tensor's storage."""
        access.settle(tensor)
        outer = self.outside(tensor._storage)
        if outer not in self._twins:
            self._entering[outer] = self.capture(outer)
            self._twins[outer] = self.admit(outer, self._entering[outer])
            del self.stand_ins[outer]
        return handle(self._twins[outer], tensor._layout, tensor._chain, tensor._gate)

    def note_rebinding(self, storage: Storage) -> None:
        region = state.region
        while region is not storage.region and region is not self:
            region = region.parent
        if region is not storage.region:
            raise Entangled

    def hand_back(self) -> None:
        """Pass on the writes to the mapped storages."""
        for outer, twin in self._twins.items():
            if outer in self.stand_ins and (twin.version or self.stand_ins[outer].version):
                raise Entangled
        written = {outer: twin for outer, twin in self._twins.items() if twin.version}
        old = [self._entering[outer] for outer in written]
        regions.commit("vmap", list(written), old, [twin.value for twin in written.values()])


def in_chunks(
    run: Run, leaves: Sequence[Any], dims: Sequence[int | None], size: int, chunk: int
) -> Any:
    """Map over `size` examples, `chunk` at a time. A trace sees the function twice at most."""
    mapped = [(leaf, dim) for leaf, dim in zip(leaves, dims, strict=True) if dim is not None]

    def piece(
        first: Value, count: int, source: Callable[[Any], Any] = lambda leaf: leaf
    ) -> Stacked:
        parts = [
            leaf
            if dim is None
            else view_of(source(leaf), views.window(first, cuts=(Cut(dim, count),)))
            for leaf, dim in zip(leaves, dims, strict=True)
        ]
        return run(parts, count, first)

    def results(stacked: Stacked) -> Values:
        outputs, out_dims, _ = stacked
        if any(isinstance(output, Ragged) for output in outputs):
            raise Entangled
        return {i: access.read(outputs[i]) for i, dim in enumerate(out_dims) if dim is not None}

    def try_out(first: Value) -> Values:
        with _Trial() as trial:
            found = results(piece(first, chunk, trial.twin))
        trial.hand_back()
        return found

    def rehearse(first: Value) -> Values:
        with Rehearsal({access.locate(leaf) for leaf, _ in mapped}):
            return results(piece(first, chunk))

    def later(action: Callable[..., Any], *args: Any) -> Any:
        try:
            return action(*args)
        except Restart as restart:
            if versions == [access.locate(leaf).version for leaf, _ in mapped]:
                raise
            raise RuntimeError(
                f"vmap: {restart} needs a size that differs between the examples, after earlier chunks "
                "have written to the arguments. Leave chunk_size out."
            ) from None

    versions = [access.locate(leaf).version for leaf, _ in mapped]
    last = (size - 1) // chunk * chunk
    stacked: Values | None = None
    if is_tracing():
        starts = {0: _starts_p(stop=last, step=chunk)}
        stacked = loop(
            "vmap", Schedule(last // chunk), lambda _, x: ({}, try_out(x[0])), {}, starts
        )[1]
    else:
        earlier = [try_out(0), *(later(rehearse, at) for at in range(chunk, last, chunk))]
    outputs, out_dims, structure = later(piece, last, size - last)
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
