"""`vmap` over the components of nested tensors: they run in groups, each as one batch."""

from __future__ import annotations

import collections
import contextlib
import functools
from collections.abc import Callable
from typing import Any, NamedTuple, cast

import numpy as np

from jtransforms.base.types import Value
from jtransforms.core.batching import BatchedTensor, VmapLevel
from jtransforms.nested import tables
from jtransforms.nested.base import Call, NestedTensor, each_result
from jtransforms.nested.construction import as_nested_tensor, from_dense
from jtransforms.nested.jagged import JaggedTensor, grid
from jtransforms.nested.rows import Rows, take_rows
from jtransforms.nested.stacking import joined, nested_from, picked
from jtransforms.nested.strided import Geometry, StridedTensor
from jtransforms.nested.tables import derive
from jtransforms.nested.tiers import longest_first, tiers_for
from jtransforms.tensors import access, trees
from jtransforms.tensors.extents import Extent
from jtransforms.tensors.padded import PaddedTensor, along
from jtransforms.tensors.tensor import Tensor, wrap
from jtransforms.transforms.chunking import Ragged, Rehearsal, Restart, Run
from jtransforms.transforms.vmap import Nesting, one_by_one, vmap


class _Group(NamedTuple):
    """Examples that run as one batch."""

    #: Their positions, as a table.
    members: Value
    #: By the position of each nested argument, where its components' elements are.
    places: dict[int, Value]
    #: By the position of each padded argument, their lengths and all else that makes a `Count`.
    lengths: dict[int, tuple[Value, int, int]]


class _Argument:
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


def _by_size(name: str, nested: dict[int, Any], count: int, chunk: int | None) -> list[_Group]:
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
            groups.append(_Group(tables.constant(members), places, {}))
    return groups


def _between(xp: Any, table: Any, start: int, stop: int) -> Any:
    return table[start:stop]


def _by_tier(nested: dict[int, JaggedTensor], chunk: int | None) -> list[_Group] | None:
    """Return groups of components that are padded alike."""
    rows = [tensor._rows for tensor in nested.values()]
    sizes = [each.sizes() for each in rows]
    found = tiers_for(sizes)
    if found is None:
        return None
    order, groups = derive(longest_first, *sizes), []
    for start, stop, capacities in found.tiers:
        for at in range(start, stop, chunk or stop):
            members = derive(_between, order, sizes=(at, min(at + (chunk or stop), stop)))
            lengths = [derive(picked, table, members) for table in sizes]
            group = _Group(members, {}, {})
            for i, each, first, room in zip(nested, rows, found.alike, capacities, strict=True):
                starts = derive(picked, each.starts(), members)
                group.places[i] = derive(grid, starts, lengths[first], sizes=(room,))
                group.lengths[i] = lengths[first], room, found.least
            groups.append(group)
    return groups


def _less_positions(xp: Any, members: Any) -> Any:
    return members - xp.arange(members.shape[0])


def _inverse(xp: Any, *groups: Any) -> Any:
    return xp.argsort(xp.concatenate(groups))


def map_nested(
    name: str, run: Run, leaves: list[Any], dims: list[int | None], chunk: int | None
) -> Any:
    """Do the work of a `vmap` in groups: padded ones if that works, and else those of one size."""
    arguments = {i: _Argument(name, leaves[i], d) for i, d in enumerate(dims) if d is not None}
    counts = [each.tensor.size(each.dim) for each in arguments.values()]
    if len(set(counts)) > 1:
        raise ValueError(
            f"{name}: the mapped dimensions must have the same size, got {counts}. Check in_dims, "
            "and use None for inputs that the examples share."
        )
    nested = {i: each.tensor for i, each in arguments.items() if each.is_nested}
    is_jagged = {type(tensor) for tensor in nested.values()} == {JaggedTensor}
    if is_jagged and (tiers := _by_tier(nested, chunk)) is not None:
        with contextlib.suppress(Restart):
            return _map_groups(name, run, leaves, arguments, tiers)
    try:
        return _map_groups(name, run, leaves, arguments, _by_size(name, nested, counts[0], chunk))
    except Restart as restart:
        return one_by_one(name, run, leaves, dims, restart)


def _map_groups(
    name: str, run: Run, leaves: list[Any], arguments: dict[int, _Argument], groups: list[_Group]
) -> Any:
    copies = [
        {i: each.take(group.places.get(i, group.members)) for i, each in arguments.items()}
        for group in groups
    ]
    uses = {each.storage: (each.storage.reads, each.storage.version) for each in arguments.values()}
    #: The rows of the argument that each run-time size came from, by its identity.
    origins: dict[Any, Rows] = {}

    def padding(group: _Group, level: VmapLevel, examples: list[Any]) -> Any:
        level.is_padded, extents = bool(group.lengths), dict[int, Extent]()
        for i, (lengths, room, least) in group.lengths.items():
            own = Extent.of(BatchedTensor(lengths, level, 0), room, least=least)
            extent, tensor = extents.setdefault(id(lengths), own), arguments[i].tensor
            examples[i] = along(examples[i], tensor._dim - 1, extent)
            if tensor._rows.packed:
                origins.setdefault(extent.identity, tensor._rows)
        return contextlib.nullcontext()

    results = []
    for group, given in zip(groups, copies, strict=True):
        # Writes to what the examples share, such as a counter, happen once: in the last group.
        mapped = set(map(access.locate, given.values()))
        with contextlib.nullcontext() if group is groups[-1] else Rehearsal(mapped):
            outputs, out_dims, structure = run(
                [given.get(i, leaf) for i, leaf in enumerate(leaves)],
                group.members.shape[0],
                derive(_less_positions, group.members),
                functools.partial(padding, group),
            )
            fronted = [_fronted(x, dim) for x, dim in zip(outputs, out_dims, strict=True)]
        results.append((fronted, out_dims, structure))
    if any(result[1:] != results[0][1:] for result in results):
        raise ValueError(
            f"{name}: the structure or the rank of the result depends on a component's size"
        )
    written = [
        (each, group.places.get(i, group.members), given[i])
        for group, given in zip(groups, copies, strict=True)
        for i, each in arguments.items()
        if access.locate(given[i]).version
    ]
    _check_unshared(name, list(arguments.values()), [each for each, _, _ in written], uses)
    is_jagged = all(type(each.tensor) is not StridedTensor for each in arguments.values())
    places = derive(_inverse, *(group.members for group in groups))
    for i, dim in enumerate(out_dims):
        if dim is not None:
            parts = [result[0][i] for result in results]
            rows, *others = {origins.get(getattr(part, "identity", None)) for part in parts}
            outputs[i] = joined(name, parts, places, dim, is_jagged, None if others else rows)
    for each, where, copy in written:
        each.put(where, copy)
    return trees.unflatten(structure, outputs)


def _fronted(output: Any, dim: int | None) -> Any:
    """Return a copy of a stacked result, with the batch first."""
    if isinstance(output, Ragged):
        return output._replace(full=output.full.clone())
    return output if dim is None else output.movedim(dim, 0).clone()


def _check_unshared(
    name: str,
    arguments: list[_Argument],
    written: list[_Argument],
    uses: dict[Any, tuple[int, int]],
) -> None:
    """Refuse a write that another path to the same storage would have missed."""
    for argument in arguments:
        storage = argument.storage
        reads, version = uses[storage]
        is_shared = storage.reads != reads or sum(a.storage is storage for a in arguments) > 1
        if storage.version != version or (is_shared and argument in written):
            raise RuntimeError(
                f"{name}: the function writes to a mapped tensor that it also reaches another way, "
                "as a second argument or a captured tensor. Pass a clone."
            )


def by_component(
    call: Call,
    is_batched: Callable[[Tensor], bool] = lambda dense: False,
    run: Callable[[Call], Any] = Call.run,
) -> Any:
    """Run a call on each component. `is_batched` picks the dense tensors with a batch dimension."""
    operands = call.tensors()
    dims = tuple(0 if x.is_nested or is_batched(x) else None for x in operands)

    def one(*components: Tensor) -> Any:
        remaining = iter(components)
        return run(call.converted(lambda _: next(remaining)))

    one.__name__ = call.name
    return vmap(one, dims, randomness="different")(*operands)


def nested_like(like: NestedTensor, result: Any, dim: int | None = None) -> Any:
    """Make the results of `by_component` nested even if they are regular, as `like` is.

    `dim` is their ragged dimension, if it is not that of `like`.
    """

    def convert(tensor: Tensor) -> Tensor:
        if isinstance(tensor, NestedTensor):
            fits = isinstance(like, StridedTensor) or tensor._regular_sizes().count(None) == 1
            return as_nested_tensor(tensor, layout=like._kind) if fits else tensor
        if isinstance(like, JaggedTensor):
            return from_dense(tensor, like._dim if dim is None else dim)
        if tensor.ndim == 1:
            return StridedTensor(tensor, Geometry.packed([()] * len(tensor), 0))
        return as_nested_tensor(tensor)

    return each_result(convert, result)


def with_batch(call: Call, rank: int) -> Callable[[Tensor], bool]:
    """Return the test for a dense operand that has a batch dimension, given the result's rank."""
    count = len(call.nested()[0])

    def is_batched(dense: Tensor) -> bool:
        if dense.ndim > rank or (dense.ndim == rank and len(dense) not in (1, count)):
            raise RuntimeError(
                f"{call.name}: a tensor of shape {tuple(dense.shape)} does not broadcast with a nested "
                f"tensor of shape {call.nested()[0]._describe()}"
            )
        return dense.ndim == rank

    return is_batched


def broadcast_by_component(call: Call, rank: int) -> Any:
    """Run a call on each component. Dense operands of the given rank have a batch dimension."""
    count, is_batched = len(call.nested()[0]), with_batch(call, rank)

    def spread(x: Tensor) -> Tensor:
        return x.expand(count, *x.shape[1:]) if not x.is_nested and is_batched(x) else x

    return by_component(call.converted(spread), is_batched)


NestedTensor._map = staticmethod(map_nested)  # type: ignore[method-assign, assignment]
Nesting.stack, Nesting.in_groups = nested_from, map_nested
