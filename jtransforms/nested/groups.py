"""Copies the examples of a `vmap` out in groups, each of which runs as one batch."""

from __future__ import annotations

import collections
import contextlib
from collections.abc import Sequence
from typing import Any, NamedTuple, cast

import numpy as np

from jtransforms.base.types import Value
from jtransforms.core.batching import BatchedTensor, VmapLevel
from jtransforms.nested import tables
from jtransforms.nested.base import NestedTensor
from jtransforms.nested.jagged import JaggedTensor, grid
from jtransforms.nested.rows import Rows, take_rows
from jtransforms.nested.stacking import picked
from jtransforms.nested.tables import derive
from jtransforms.nested.tiers import Tiers, longest_first
from jtransforms.tensors import access
from jtransforms.tensors.extents import Extent
from jtransforms.tensors.padded import PaddedTensor, along
from jtransforms.tensors.tensor import Tensor, wrap
from jtransforms.transforms.chunking import Ragged, Run, Stacked


class Group(NamedTuple):
    """Examples that run as one batch."""

    #: Their positions, as a table.
    members: Value
    #: By the position of each nested argument, where its components' elements are.
    places: dict[int, Value]
    #: By the position of each padded argument, their lengths and all else that makes a `Count`.
    lengths: dict[int, tuple[Value, int, int]]


class Argument:
    """A mapped argument, whose examples are copied out in groups, and back if they change."""

    def __init__(self, name: str, tensor: Any, dim: int) -> None:
        self.tensor: Any = tensor._dense(name) if type(tensor) is PaddedTensor else tensor
        self.dim, self.is_nested = dim, isinstance(tensor, NestedTensor)
        if self.is_nested and dim:
            raise ValueError(
                f"{name}: a nested tensor of shape {tensor._describe()} can be mapped only over its "
                f"components, with in_dim=0; got {dim}"
            )
        self.storage = access.locate(tensor._buffer if self.is_nested else self.tensor)

    def take(self, places: Value) -> Tensor:
        """Return a copy of some examples."""
        if self.is_nested:
            return cast(Tensor, self.tensor._take(places))
        return take_rows(self.tensor.movedim(self.dim, 0), places).movedim(0, self.dim)

    def put(self, places: Value, copy: Tensor) -> None:
        """Undo `take`."""
        if self.is_nested:
            self.tensor._put(places, copy)
        else:
            self.tensor.index_copy_(self.dim, wrap(places), copy)


def by_size(name: str, nested: dict[int, Any], count: int, chunk: int | None) -> list[Group]:
    """Return groups of components whose shapes are equal."""
    shapes = {i: tensor._shapes(name) for i, tensor in nested.items()}
    finders = {i: tensor._places(name) for i, tensor in nested.items()}
    alike = collections.defaultdict(list)
    for position in range(count):
        alike[tuple(tuple(table[position].tolist()) for table in shapes.values())].append(position)
    if not count:
        alike[tuple(tuple(n or 0 for n in x._regular_sizes()[1:]) for x in nested.values())] = []
    groups = []
    for key, positions in alike.items():
        step = chunk or max(len(positions), 1)
        for at in range(0, max(len(positions), 1), step):
            members = np.array(positions[at : at + step], np.int64)
            places = {i: finders[i](members, shape) for i, shape in zip(nested, key, strict=True)}
            groups.append(Group(tables.constant(members), places, {}))
    return groups


def padded_group(
    nested: dict[int, JaggedTensor], members: Value, rooms: Sequence[int], tiers: Tiers
) -> Group:
    """Return a group whose components are padded to one capacity an argument."""
    lengths = [derive(picked, tensor._rows.sizes(), members) for tensor in nested.values()]
    group = Group(members, {}, {})
    for (i, tensor), first, room in zip(nested.items(), tiers.alike, rooms, strict=True):
        starts = derive(picked, tensor._rows.starts(), members)
        group.places[i] = derive(grid, starts, lengths[first], sizes=(room,))
        group.lengths[i] = lengths[first], room, tiers.least
    return group


def _between(xp: Any, table: Any, start: int, stop: int) -> Any:
    return table[start:stop]


def by_tier(nested: dict[int, JaggedTensor], tiers: Tiers, chunk: int | None) -> list[Group]:
    """Return a group for each tier, or for each chunk of one."""
    order = derive(longest_first, *(tensor._rows.sizes() for tensor in nested.values()))
    return [
        padded_group(
            nested,
            derive(_between, order, sizes=(at, min(at + (chunk or stop), stop))),
            rooms,
            tiers,
        )
        for start, stop, rooms in tiers.tiers
        for at in range(start, stop, chunk or stop)
    ]


def _less_positions(xp: Any, members: Any) -> Any:
    return members - xp.arange(members.shape[0])


class Job:
    """One call of a `vmap` that runs in groups."""

    def __init__(self, name: str, run: Run, leaves: list[Any], dims: list[int | None]) -> None:
        self.name, self._run, self._leaves = name, run, leaves
        self.arguments = {
            i: Argument(name, leaves[i], d) for i, d in enumerate(dims) if d is not None
        }
        self.nested = {i: each.tensor for i, each in self.arguments.items() if each.is_nested}
        counts = [each.tensor.size(each.dim) for each in self.arguments.values()]
        if len(set(counts)) > 1:
            raise ValueError(
                f"{name}: the mapped dimensions must have the same size, got {counts}. Check in_dims, "
                "and use None for inputs that the examples share."
            )
        self.count: int = counts[0]
        #: The rows of the argument that each run-time size came from, by its identity.
        self.origins: dict[Any, Rows] = {}

    def take(self, group: Group) -> dict[int, Tensor]:
        """Return a copy of a group's part of each mapped argument."""
        return {i: x.take(group.places.get(i, group.members)) for i, x in self.arguments.items()}

    def run(self, group: Group, copies: dict[int, Tensor]) -> Stacked:
        """Map the function over a group. Each result is a copy, with the batch first."""

        def padding(level: VmapLevel, examples: list[Any]) -> Any:
            level.is_padded, extents = bool(group.lengths), dict[int, Extent]()
            for i, (lengths, room, least) in group.lengths.items():
                own = Extent.of(BatchedTensor(lengths, level, 0), room, least=least)
                extent, tensor = extents.setdefault(id(lengths), own), self.nested[i]
                examples[i] = along(examples[i], tensor._dim - 1, extent)
                if tensor._rows.packed:
                    self.origins.setdefault(extent.identity, tensor._rows)
            return contextlib.nullcontext()

        given = [copies.get(i, leaf) for i, leaf in enumerate(self._leaves)]
        # An example's draws depend on its position in the whole batch, and not on its group.
        first = derive(_less_positions, group.members)
        outputs, out_dims, structure = self._run(given, group.members.shape[0], first, padding)
        return list(map(_fronted, outputs, out_dims)), out_dims, structure


def _fronted(output: Any, dim: int | None) -> Any:
    if isinstance(output, Ragged):
        return output._replace(full=output.full.clone())
    return output if dim is None else output.movedim(dim, 0).clone()
