"""`vmap` over the components of nested tensors: they run in groups, each as one batch."""

from __future__ import annotations

import contextlib
from collections.abc import Callable
from typing import Any

from jtransforms.nested.base import Call, NestedTensor, each_result
from jtransforms.nested.construction import as_nested_tensor, from_dense
from jtransforms.nested.groups import Argument, Group, Job, by_size, by_tier
from jtransforms.nested.jagged import JaggedTensor
from jtransforms.nested.stacking import joined, nested_from
from jtransforms.nested.streaming import streamed
from jtransforms.nested.strided import Geometry, StridedTensor
from jtransforms.nested.tables import derive
from jtransforms.nested.tiers import tiers_for
from jtransforms.tensors import access, trees
from jtransforms.tensors.tensor import Tensor
from jtransforms.transforms.chunking import Entangled, Rehearsal, Restart, Run
from jtransforms.transforms.vmap import Nesting, one_by_one, vmap
from jtransforms.xla.tracing import is_tracing


def _inverse(xp: Any, *groups: Any) -> Any:
    return xp.argsort(xp.concatenate(groups))


def map_nested(
    name: str, run: Run, leaves: list[Any], dims: list[int | None], chunk: int | None
) -> Any:
    """Do the work of a `vmap` in groups: padded ones if that works, and else those of one size."""
    job = Job(name, run, leaves, dims)
    if {type(tensor) for tensor in job.nested.values()} == {JaggedTensor}:
        lengths = [tensor._rows.sizes() for tensor in job.nested.values()]
        tiers = tiers_for(lengths, may_stream=is_tracing())
        if tiers is not None and tiers.streams:
            with contextlib.suppress(Restart, Entangled):
                return streamed(job, tiers, chunk)
            tiers = tiers_for(lengths, may_stream=False)
        if tiers is not None:
            with contextlib.suppress(Restart):
                return _map_groups(job, by_tier(job.nested, tiers, chunk))
    try:
        return _map_groups(job, by_size(name, job.nested, job.count, chunk))
    except Restart as restart:
        return one_by_one(name, run, leaves, dims, restart)


def _map_groups(job: Job, groups: list[Group]) -> Any:
    name, arguments, copies = job.name, job.arguments, list(map(job.take, groups))
    uses = {each.storage: (each.storage.reads, each.storage.version) for each in arguments.values()}
    results = []
    for group, given in zip(groups, copies, strict=True):
        # Writes to what the examples share, such as a counter, happen once: in the last group.
        mapped = set(map(access.locate, given.values()))
        with contextlib.nullcontext() if group is groups[-1] else Rehearsal(mapped):
            results.append(job.run(group, given))
    outputs, out_dims, structure = results[-1]
    if any(result[1:] != (out_dims, structure) for result in results):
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
            rows, *others = {job.origins.get(getattr(part, "identity", None)) for part in parts}
            outputs[i] = joined(name, parts, places, dim, is_jagged, None if others else rows)
    for each, where, copy in written:
        each.put(where, copy)
    return trees.unflatten(structure, outputs)


def _check_unshared(
    name: str,
    arguments: list[Argument],
    written: list[Argument],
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
