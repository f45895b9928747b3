"""Runs an operator without a packed form on each component, as on a batch of one.

That has a meaning if the operator treats each entry of a dense batch alone, which a trace with a symbolic
batch size shows. The same trace shows which dense operands have the batch, and where results have it.
"""

from __future__ import annotations

import functools
import itertools
from typing import Any, NamedTuple

import jax

from jtransforms.base.types import Shape
from jtransforms.core.state import settings
from jtransforms.nested.base import Call, NestedTensor, Turned
from jtransforms.nested.mapping import nested_like
from jtransforms.padded.calls import Arguments, Place
from jtransforms.padded.dispatch import entangle
from jtransforms.padded.tracing import Form, Input, Product, Trace, trace
from jtransforms.tensors import trees
from jtransforms.tensors.tensor import Tensor
from jtransforms.transforms.vmap import vmap
from jtransforms.xla.batchwise import is_batchwise
from jtransforms.xla.sizes import is_symbolic

#: Two lengths for the ragged dimensions, which show the sizes that depend on them.
_LENGTHS = (120, 168)
_BATCH, _RAGGED = Product(1, (0,)), Product(1, (1,))


class _Result(NamedTuple):
    batch: int
    #: The dimensions whose sizes depend on the ragged ones.
    ragged: Shape
    #: The position of the operand that it would be a view of.
    source: int | None


def _input(sizes: Any, dtype: Any, batch: int | None) -> Input:
    shown = [_RAGGED if size is None else Product(size) for size in sizes]
    if batch is not None:
        shown[batch] = _BATCH
    return Input(tuple(shown), dtype.dtype, tuple(range(len(shown))), False)


@functools.lru_cache(maxsize=1024)
def _results(form: Form) -> list[_Result] | None:
    """Return what a call gives, or `None` if it is no loop over the components."""
    (batch,) = jax.export.symbolic_shape("batch", constraints=["batch >= 2"])
    try:
        first, second = (trace(form, (batch, length)) for length in _LENGTHS)
    except Exception:
        return None
    changed = [*range(len(first.results)), *_written_outputs(first)]
    if not changed or not is_batchwise(first.jaxpr, changed) or first.structure != second.structure:
        return None
    if any(_BATCH not in form.inputs[position].sizes for position in first.written):
        return None
    found = []
    for one, other in zip(first.results, second.results, strict=True):
        places = [dim for dim, size in enumerate(one.shape) if is_symbolic(size)]
        if len(places) != 1 or one.shape[places[0]] != batch or one.counted:
            return None
        ragged = tuple(dim for dim, size in enumerate(one.shape) if size != other.shape[dim])
        found.append(_Result(places[0], ragged, one.source))
    return found


def _written_outputs(found: Trace) -> list[int]:
    places = found.outputs.unflatten(range(found.outputs.num_leaves))
    return [places.inputs[position] for position in found.written]


def _sizes(tensor: Tensor) -> tuple[Any, int | None]:
    """Return a tensor's sizes, and where it has the batch for certain."""
    if isinstance(tensor, Turned):
        return tensor._regular_sizes(), tensor._batch
    return (
        (tensor._regular_sizes(), 0) if isinstance(tensor, NestedTensor) else (tensor.shape, None)
    )


def each_component(call: Call) -> Any:
    """Return an operator's result, or `NotImplemented` if it mixes the components."""
    tensors = list({id(tensor): tensor for tensor in call.tensors()}.values())
    places = {id(tensor): Place(position) for position, tensor in enumerate(tensors)}
    marked = call.converted(lambda tensor: places[id(tensor)])
    tree = list(marked.args), marked.kwargs
    arguments, like = Arguments(tree, repr(tree)), call.nested()[0]
    like = getattr(like, "_inner", like)
    options = [
        [batch]
        if batch is not None
        else [None, *(d for d in (0, 1) if sizes[d : d + 1] == (len(like),))]
        for sizes, batch in map(_sizes, tensors)
    ]
    for batches in itertools.islice(itertools.product(*options), 32):
        inputs = [_input(_sizes(x)[0], x.dtype, at) for x, at in zip(tensors, batches, strict=True)]
        results = _results(Form(call.op, arguments, tuple(inputs), settings()[2:]))
        if results is not None:
            return _mapped(call, arguments, tensors, batches, results, like)
    return NotImplemented


def _mapped(
    call: Call,
    arguments: Arguments,
    tensors: list[Any],
    batches: Any,
    results: list[_Result],
    like: Any,
) -> Any:
    found: list[Any] = []

    def one(*components: Tensor) -> list[Tensor]:
        given = [
            x if at is None else x.unsqueeze(at) for x, at in zip(components, batches, strict=True)
        ]
        args, kwargs = arguments.filled(given, lambda size: size.factor)
        found[:] = trees.flatten(call.op.run(tuple(args), kwargs))
        outputs = [leaf for leaf in found[0] if isinstance(leaf, Tensor)]
        return [x.squeeze(result.batch) for x, result in zip(outputs, results, strict=True)]

    one.__name__ = call.name
    operands = [getattr(x, "_inner", x) for x in tensors]
    dims = tuple(0 if x.is_nested else at for x, at in zip(operands, batches, strict=True))
    stacked = iter(zip(vmap(one, dims, randomness="different")(*operands), results, strict=True))

    def arranged(output: Any, result: _Result) -> Tensor:
        if result.source is not None and "inplace" in call.op.tags:
            source: Tensor = tensors[result.source]
            return source
        if result.ragged:
            output = nested_like(like, output, result.ragged[0] + (result.ragged[0] < result.batch))
        if result.source is not None:
            entangle(output._open()[0], operands[result.source]._open()[0])
        return output.movedim(0, result.batch) if result.batch else output  # type: ignore[no-any-return]

    leaves = [arranged(*next(stacked)) if isinstance(x, Tensor) else x for x in found[0]]
    return trees.unflatten(found[1], leaves)


NestedTensor._loop = staticmethod(each_component)  # type: ignore[method-assign]
