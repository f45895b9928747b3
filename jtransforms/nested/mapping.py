"""`vmap` over the components of nested tensors: those of equal size run as one batch."""

from __future__ import annotations

import collections
import contextlib
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from jtransforms.base.types import Value
from jtransforms.nested import tables
from jtransforms.nested.base import Call, NestedTensor, each_result
from jtransforms.nested.construction import as_nested_tensor, from_dense
from jtransforms.nested.jagged import JaggedTensor, gathered
from jtransforms.nested.rows import running_total, take_rows
from jtransforms.nested.strided import Geometry, StridedTensor
from jtransforms.nested.tables import Table
from jtransforms.ops.arranging.joining import cat
from jtransforms.tensors import access, trees
from jtransforms.tensors.tensor import Tensor
from jtransforms.transforms.chunking import Rehearsal, Run
from jtransforms.transforms.vmap import vmap


class _Argument:
    """A mapped argument, whose examples are copied out in groups, and back if they change."""

    def __init__(self, name: str, tensor: Any, dim: int) -> None:
        self.tensor, self.dim = tensor, dim
        self.is_nested = isinstance(tensor, NestedTensor)
        if self.is_nested and dim:
            raise ValueError(
                f"{name}: a nested tensor of shape {tensor._describe()} can be mapped only over its "
                f"components, with in_dim=0; got {dim}"
            )
        self.count = tensor.size(dim)
        self.shapes = tensor._shapes(name) if self.is_nested else np.zeros((self.count, 0), int)
        self._find = tensor._places(name) if self.is_nested else None
        self.storage = access.locate(tensor._buffer if self.is_nested else tensor)
        self._copies: list[tuple[Value, Tensor]] = []

    def take(self, members: Table) -> Tensor:
        """Return a copy of some examples of one shape."""
        if self._find is None:
            places = tables.constant(members)
            copy = take_rows(self.tensor.movedim(self.dim, 0), places).movedim(0, self.dim)
        else:
            empty = [n or 0 for n in self.tensor._regular_sizes()[1:]]
            places = self._find(members, tuple(self.shapes[members[0]] if self.count else empty))
            copy = self.tensor._take(places)
        self._copies.append((places, copy))
        return copy

    def written(self) -> list[tuple[Value, Tensor]]:
        """Return the copies that the function changed, with their places."""
        return [(places, copy) for places, copy in self._copies if access.locate(copy).version]

    def write_back(self) -> None:
        """Give the caller's tensor the function's changes."""
        for places, copy in self.written():
            if self.is_nested:
                self.tensor._put(places, copy)
            else:
                self.tensor.index_copy_(self.dim, places, copy)


def _groups(name: str, arguments: Sequence[_Argument], chunk: int | None) -> list[Table]:
    counts = [argument.count for argument in arguments]
    if len(set(counts)) > 1:
        raise ValueError(
            f"{name}: the mapped dimensions must have the same size, got {counts}. Check in_dims, "
            "and use None for inputs that the examples share."
        )
    by_shapes = collections.defaultdict(list)
    for position, shapes in enumerate(np.concatenate([a.shapes for a in arguments], 1).tolist()):
        by_shapes[tuple(shapes)].append(position)
    step = chunk or counts[0]
    groups = [
        np.array(members[at : at + step])
        for members in by_shapes.values()
        for at in range(0, len(members), step)
    ]
    return groups or [np.zeros(0, int)]


def map_nested(
    name: str, run: Run, leaves: list[Any], dims: list[int | None], chunk: int | None
) -> Any:
    """Do the work of a `vmap` that has a nested tensor among its mapped arguments."""
    arguments = {i: _Argument(name, leaves[i], d) for i, d in enumerate(dims) if d is not None}
    groups = _groups(name, list(arguments.values()), chunk)
    copies = [{i: each.take(members) for i, each in arguments.items()} for members in groups]
    uses = {each.storage: (each.storage.reads, each.storage.version) for each in arguments.values()}
    results, first = [], 0
    for members, given in zip(groups, copies, strict=True):
        # Writes to what the examples share, such as a counter, happen once: in the last group.
        is_last = members is groups[-1]
        mapped = set(map(access.locate, given.values()))
        with contextlib.nullcontext() if is_last else Rehearsal(mapped):
            operands = [given.get(i, leaf) for i, leaf in enumerate(leaves)]
            outputs, out_dims, structure = run(
                operands, len(members), first if groups[1:] else None
            )
            fronted = [
                x if dim is None else x.movedim(dim, 0).clone()
                for x, dim in zip(outputs, out_dims, strict=True)
            ]
        results.append((fronted, out_dims, structure))
        first += len(members)
    if any(result[1:] != results[0][1:] for result in results):
        raise ValueError(
            f"{name}: the structure or the rank of the result depends on a component's size"
        )
    _check_unshared(name, list(arguments.values()), uses)
    is_jagged = all(type(a.tensor) is not StridedTensor for a in arguments.values())
    joined = [
        fronted[i]
        if dim is None
        else _join(name, [r[0][i] for r in results], groups, dim, is_jagged)
        for i, dim in enumerate(out_dims)
    ]
    for argument in arguments.values():
        argument.write_back()
    return trees.unflatten(structure, joined)


def _check_unshared(
    name: str, arguments: list[_Argument], uses: dict[Any, tuple[int, int]]
) -> None:
    """Refuse a write that another path to the same storage would have missed."""
    for argument in arguments:
        storage = argument.storage
        reads, version = uses[storage]
        is_shared = storage.reads != reads or sum(a.storage is storage for a in arguments) > 1
        if storage.version != version or (is_shared and argument.written()):
            raise RuntimeError(
                f"{name}: the function writes to a mapped tensor that it also reaches another way, "
                "as a second argument or a captured tensor. Pass a clone."
            )


def _join(name: str, parts: list[Tensor], groups: list[Table], dim: int, is_jagged: bool) -> Tensor:
    """Put the groups' results, each with its batch first, into the order of the components."""
    kinds = {(part.ndim, part.dtype) for part in parts}
    if len(kinds) > 1:
        raise ValueError(
            f"{name}: the rank or the dtype of a result depends on a component's size: {kinds}"
        )
    order = np.argsort(np.concatenate(groups))
    sizes = np.array([part.shape[1:] for part in parts], np.int64).reshape(len(parts), -1)
    (ragged,) = np.nonzero((sizes != sizes[0]).any(0))
    if not ragged.size:
        stacked = cat(parts)
        return take_rows(stacked, tables.constant(order)).movedim(0, dim)
    if dim:
        raise ValueError(f"{name}: a result whose size differs between components needs out_dim=0")
    sizes = np.repeat(sizes, list(map(len, groups)), 0)
    if is_jagged and ragged.size == 1:
        axis = int(ragged[0])
        source = cat([part.movedim(axis + 1, 1).flatten(0, 1) for part in parts])
        starts = running_total(np, sizes[:, axis])[order]
        return gathered(
            source, tables.constant(starts), tables.constant(sizes[order, axis]), axis + 1
        )
    grouped = Geometry.packed(list(map(tuple, sizes.tolist())), sizes.shape[1])
    places = grouped.places()
    shapes, strides, offsets = zip(*(places[i] for i in order), strict=True)
    source = cat([part.flatten() for part in parts])
    return StridedTensor(source, Geometry(shapes, strides, offsets, grouped.rank))._packed()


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
