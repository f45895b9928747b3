"""Runs one call of an operator that has run-time sizes among its arguments."""

from __future__ import annotations

import contextlib
import weakref
from collections.abc import Callable, Sequence
from typing import Any

from jtransforms.base import shapes
from jtransforms.base.types import Value
from jtransforms.core import checks, history
from jtransforms.core.errors import warn
from jtransforms.core.state import state
from jtransforms.dispatch.arguments import subclasses_among
from jtransforms.dispatch.operator import Operator, in_place_of, operator_of
from jtransforms.ops.arranging.rearranging import repeat_interleave
from jtransforms.ops.indexing import items
from jtransforms.ops.random.generator import next_key
from jtransforms.ops.views import slicing
from jtransforms.padded import subscripts
from jtransforms.padded.calls import Call, mapped, plain_number
from jtransforms.padded.kernels import Computed, Kernel, kernel_for
from jtransforms.padded.tracing import Result
from jtransforms.tensors import access, trees, writing
from jtransforms.tensors.extents import Extent, Length, are_equal
from jtransforms.tensors.layout import dense_strides
from jtransforms.tensors.padded import PaddedTensor, padded, parts_of
from jtransforms.tensors.storage import all_or_none
from jtransforms.tensors.tensor import Tensor, wrap
from jtransforms.xla.padding import Unpaddable
from jtransforms.xla.sizes import is_symbolic

#: A result with room for more elements than this is computed at its true size.
_MOST_ROOM = 2**28


def _intercept(op: Operator, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    if not set(subclasses_among((*args, *kwargs.values()))) <= {PaddedTensor, Length}:
        return NotImplemented
    if op not in _ADDRESSING or "out" in kwargs:
        return run(op, args, kwargs)
    bound = op.signature.declared.bind(*args, **kwargs)
    bound.apply_defaults()
    return _ADDRESSING[op](op, *bound.arguments.values())


def _read(op: Operator, input: Tensor, index: Any) -> Any:
    return run(op, subscripts.resolved(input, index), {})


def _write(op: Operator, input: Tensor, index: Any, value: Any) -> Any:
    is_uniform = not getattr(value, "ndim", 0)
    return run(op, (*subscripts.resolved(input, index, keeps_mask=is_uniform), value), {})


def _put(op: Operator, input: Tensor, indices: Any, *rest: Any) -> Any:
    entries = tuple(slice(None) if index is None else index for index in indices)
    view, entries = subscripts.resolved(input, entries, selects=False)
    indices = [entry if isinstance(entry, Tensor) else None for entry in entries]
    result = run(op, (view, indices, *rest), {})
    return input if result is view else result.reshape(input.shape)


def _select(op: Operator, input: Tensor, dim: int, index: Any) -> Any:
    return input[(*[slice(None)] * shapes.wrap_dim(dim, input.ndim), index)]


def _repeat(op: Operator, input: Any, repeats: Any, dim: Any, size: Any) -> Any:
    """The padding is repeated no times."""
    if repeats is None and type(input) is PaddedTensor:
        return op.call(input._masked(), output_size=size)
    if type(repeats) is not PaddedTensor or repeats.ndim != 1:
        return run(op, (input, repeats, dim), {"output_size": size})
    input, dim = (input.flatten(), 0) if dim is None else (input, dim)
    if not are_equal(op.name, *(access.value_of(x) for x in (input.size(dim), repeats.size(0)))):
        return run(op, (input, repeats, dim), {"output_size": size})
    return input.index_select(dim, op.call(repeats, output_size=size))


_ADDRESSING: dict[Operator, Callable[..., Any]] = {
    operator_of(items.getitem): _read,
    operator_of(items.setitem): _write,
    operator_of(items.index_put): _put,
    operator_of(in_place_of(items.index_put)): _put,
    operator_of(repeat_interleave): _repeat,
    operator_of(slicing.select): _select,
    operator_of(slicing.narrow): lambda op, *args: subscripts.narrowed(*args),
}


def run(op: Operator, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    """Run an operator on padded tensors if it can be, and else at their true sizes."""
    if op.tags >= {"view", "inplace"} and type(args[0]) is PaddedTensor:
        return _rebound(op, args, kwargs)
    call = Call(op, args, kwargs)
    if not call.counts or "metadata" in op.tags:
        result = call.on_whole_room()
        return next((x for x in call.tensors if parts_of(x)[0] is result), result)
    if state.region is not None and state.region.is_symbolic:
        raise Unpaddable(f"{op.name} follows a selection inside another operator")
    if "attribute" in op.tags and type(found := call.on_whole_room()) is bool:
        return found
    kernel = None if "host" in op.tags or call.is_opaque else _kernel(call, shares_views=True)
    if kernel is None or kernel.largest > _MOST_ROOM or not _applies(call, kernel):
        return _at_true_size(call)
    views = _views(call, kernel)
    if views is None:
        kernel, views = _kernel(call, shares_views=False), {}
    return _at_true_size(call) if kernel is None else _finish(call, kernel, views)


def _kernel(call: Call, shares_views: bool) -> Kernel | None:
    _, capacities, leasts, windows = zip(*call.counts, strict=True)
    return kernel_for(call.form, capacities, leasts, not any(windows), shares_views)


def _applies(call: Call, kernel: Kernel) -> bool:
    lengths = [count.value for count in call.counts]
    return all(
        are_equal(call.op.name, length, lengths[size.counts[0]] if size.counts else size.factor)
        for length, size in zip(lengths, kernel.plan.equals, strict=True)
    )


def _at_true_size(call: Call) -> Any:
    name = call.op.name

    def dense(thing: Any, takes_tensors: bool) -> Any:
        if type(thing) is Length:
            return plain_number(thing) if takes_tensors else thing._known(name)
        if type(thing) is not PaddedTensor:
            return thing
        return known.setdefault(id(thing), thing._dense(name))

    def converted(argument: Any, place: int | str) -> Any:
        return mapped(argument, lambda thing: dense(thing, call.takes_tensors(place)))

    known: dict[int, Tensor] = {}
    args = [converted(x, place) for place, x in enumerate(call.args)]
    kwargs = {key: converted(x, key) for key, x in call.kwargs.items()}
    result = call.op.function(*args, **kwargs)
    return next((x for x in call.tensors if known.get(id(x), x) is result), result)


def _rebound(op: Operator, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Tensor:
    """Change a padded tensor's metadata."""
    input: PaddedTensor = args[0]
    if "metadata" in op.tags:
        op.function(input._full)
        return input
    view = op.out_of_place and op.out_of_place.run(args, kwargs)
    if type(view) is not PaddedTensor:
        raise checks.Undecided(
            f"{op.name}: cannot give a tensor with a run-time size a fixed one. Make a new tensor."
        )
    input._full, input._extents = view._full, view._extents
    return input


def _views(call: Call, kernel: Kernel) -> dict[int, Tensor] | None:
    """Return the results that are views of the whole room, or `None` if those do not fit."""
    places = [place for place, is_copied in enumerate(kernel.is_copied) if not is_copied]
    results: list[Any] = kernel.plan.general.results
    if all(results[place].is_source for place in places):
        return {place: parts_of(call.tensors[results[place].source])[0] for place in places}
    if kernel.plan.general.written or kernel.plan.general.draws:
        return None
    with contextlib.suppress(RuntimeError, IndexError):
        found = [x for x in trees.flatten(call.on_whole_room())[0] if isinstance(x, Tensor)]
        if all(found[place].shape == kernel.shapes[place] for place in places):
            return {place: found[place] for place in places}
    return None


def _compute(call: Call, kernel: Kernel) -> Computed:
    """Run the kernel, make its checks, and then its writes."""
    name, lengths = call.op.name, [count.value for count in call.counts]
    if not kernel.is_needed:
        return kernel.computed([])
    fulls = [parts_of(tensor)[0] for tensor in call.tensors]
    for position in kernel.plan.general.written:
        writing.check_write(fulls[position], name)
    keys = []
    for _ in range(kernel.plan.general.draws):
        with next_key(name, call.generator) as key:
            keys.append(key)
    operands = [*lengths, *keys, *map(access.read, fulls)]
    computed = kernel.computed(
        value
        if any(history.may_be_tracked(operands[i]) for i in sources)
        else history.detach(value)
        for value, sources in zip(kernel.primitive(*operands), kernel.sources, strict=True)
    )
    for failure, (error, message) in zip(computed.failures, kernel.errors, strict=True):
        checks.check(failure, checks.has_failed, error, message)

    def write() -> None:
        for position, value in computed.written.items():
            writing.write(fulls[position], value, name)

    all_or_none([access.locate(fulls[position]) for position in computed.written], write)
    return computed


def _finish(call: Call, kernel: Kernel, views: dict[int, Tensor]) -> Any:
    general = kernel.plan.general
    if not general.results and not general.written and not any(map(is_symbolic, general.leaves)):
        return call.on_whole_room()
    # Sizes that are told apart here may turn out to be equal.
    for message in general.warnings if len(call.counts) == 1 else ():
        warn(message)
    computed, new = _compute(call, kernel), dict[int, Extent]()

    def tensor(place: int, result: Result) -> Tensor:
        source = None if result.source is None else call.tensors[result.source]
        if source is not None and result.is_source:
            return source
        extents = [
            new.setdefault(size, Extent.of(computed.counts[size], room))
            if isinstance(size, int)
            else call.extent(size)
            for size, room in zip(kernel.sizes[place], kernel.shapes[place], strict=True)
        ]
        if place in views:
            return padded(views[place], extents, getattr(source, "_is_slice", True))
        value: Value = computed.results[place]
        full = wrap(value, dense_strides(value.shape, result.order))
        if source is not None:
            entangle(full, parts_of(source)[0])
        return padded(full, extents)

    def number(size: Any) -> Any:
        product = kernel.plan.product([case.outcome.leaves[0] for case in kernel.traced])  # type: ignore[union-attr]
        extent = product and call.extent(product)
        return extent.shown() if extent else _at_true_size(call)

    places = iter(range(len(general.results)))
    leaves = [
        tensor(next(places), x) if type(x) is Result else number(x) if is_symbolic(x) else x
        for x in general.leaves
    ]
    return trees.unflatten(general.structure, leaves)


def entangle(copy: Tensor, source: Tensor) -> None:
    """Refuse writes to a copy that stands for a view, and to its source, while both are in use."""
    storages: Sequence[Any] = [access.locate(copy), access.locate(source)]
    for storage, other in (storages, storages[::-1]):
        storage.twins = storage.twins or weakref.WeakSet()
        storage.twins.add(other)


PaddedTensor._intercept = Length._intercept = staticmethod(_intercept)  # type: ignore[method-assign]
