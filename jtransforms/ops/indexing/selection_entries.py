"""Operators that treat each entry of a deferred selection alone, and selections used as indices."""

from __future__ import annotations

import math
from typing import Any

import numpy as np

from jtransforms.base import dtypes, shapes
from jtransforms.dispatch.apply import copied
from jtransforms.dispatch.operator import OPERATORS, Operator
from jtransforms.ops.arranging.joining import cat
from jtransforms.ops.basics.ranges import arange
from jtransforms.ops.indexing.addressing import check_range
from jtransforms.ops.indexing.selection import HANDLERS, Mask, Selection, assign, refuse
from jtransforms.ops.indexing.selection_reductions import options_of
from jtransforms.tensors.convert import to_tensor
from jtransforms.tensors.tensor import Tensor

Args = tuple[Any, ...]
Kwargs = dict[str, Any]


def _split(op: Operator, args: Args, kwargs: Kwargs) -> tuple[Selection, Kwargs]:
    """Return the first argument, which must be the only selection, and the others by name."""
    options = options_of(op, args, kwargs)
    input = options.pop(next(iter(options)))
    if not isinstance(input, Selection) or any(isinstance(x, Selection) for x in options.values()):
        refuse(op, args, kwargs)
    return input, options


def _aligned(op: Operator, operands: Any, filler: int) -> tuple[Selection, list[Tensor]]:
    """Return the first of some selections of one form, and all their entries at its places."""
    first = operands[0]
    for x in operands:
        if not isinstance(x, Selection) or (x.ndim, x._dim) != (first.ndim, first._dim):
            refuse(op, (operands,), {})
    return first, [x._moved_to(op.name, first._mask)._filled(filler) for x in operands]


def _along_a_dim(op: Operator, args: Args, kwargs: Kwargs) -> Any:
    input, options = _split(op, args, kwargs)
    if options["dim"] is None:
        refuse(op, args, kwargs)
    if input._dim not in shapes.wrap_dims(options["dim"], input.ndim):
        entries = input._filled()
    elif op.name.endswith("softmax") and input.dtype.is_floating_point:
        # With nothing selected, infinities alone would send NaN back.
        entries = input._filled(-math.inf).where(input._mask.flat.any(), 0)
    elif op.name in ("cumsum", "cumprod"):
        entries = input._filled(int(op.name == "cumprod"))
    else:
        refuse(op, args, kwargs)
    return Selection(op.function(entries, **options), input._dim, input._mask)


def _on_vector_pairs(op: Operator, args: Args, kwargs: Kwargs) -> Any:
    """Run `cross` or `cosine_similarity` along a dimension other than the selected one."""
    options = options_of(op, args, kwargs)
    first, entries = _aligned(op, [options.pop(name) for name in list(options)[:2]], 1)
    if options["dim"] is None or (dim := shapes.wrap_dim(options["dim"], first.ndim)) == first._dim:
        refuse(op, args, kwargs)
    result = op.function(*entries, **options)
    return Selection(
        result, first._dim - (dim < first._dim) * (first.ndim - result.ndim), first._mask
    )


def _dot(op: Operator, args: Args, kwargs: Kwargs) -> Any:
    return op.function(*_aligned(op, list(options_of(op, args, kwargs).values()), 0)[1])


def _norm(op: Operator, args: Args, kwargs: Kwargs) -> Any:
    """Run the forms of `linalg.norm` that are vector norms."""
    input, options = _split(op, args, kwargs)
    order, dim = options.pop("ord"), options["dim"]
    count = input.ndim if dim is None else len(shapes.as_ints(dim))
    if count != 1 and (order is not None or (dim is not None and count != 2)):
        refuse(op, args, kwargs)
    return OPERATORS["linalg.vector_norm"].call(input, 2 if order is None else order, **options)


def _flatten(op: Operator, args: Args, kwargs: Kwargs) -> Any:
    input, options = _split(op, args, kwargs)
    start, end = (shapes.wrap_dim(dim, input.ndim) for dim in options.values())
    if start < end and start <= input._dim <= end:
        refuse(op, args, kwargs)
    place = input._dim - (end - start) * (end < input._dim)
    return Selection(op.function(input._full, start, end), place, input._mask)


def _on_features(op: Operator, args: Args, kwargs: Kwargs) -> Any:
    """Run a product with a shared matrix or vector, or a normalisation of the last dimensions."""
    input, options = _split(op, args, kwargs)
    count = len(shapes.as_ints(options.get("normalized_shape", 1)))
    is_batched = "matmul" in op.name and options["other"].ndim > 2
    is_per_row = op.name.endswith("linear") and getattr(options["bias"], "ndim", 0) > 1
    if input._dim >= input.ndim - count or is_batched or is_per_row:
        refuse(op, args, kwargs)
    return Selection(op.function(input._filled(), **options), input._dim, input._mask)


def _unsqueeze(op: Operator, args: Args, kwargs: Kwargs) -> Any:
    input, options = _split(op, args, kwargs)
    is_before = shapes.wrap_dim(options["dim"], input.ndim + 1) <= input._dim
    return Selection(op.function(input._full, **options), input._dim + is_before, input._mask)


def _squeeze(op: Operator, args: Args, kwargs: Kwargs) -> Any:
    input = args[0] if args else kwargs["input"]
    given = args[1:] or kwargs.get("dim")
    dims = () if given is None else shapes.wrap_dims(shapes.as_ints(given), input.ndim)
    if not dims or input._dim in dims:  # whether that dimension goes would depend on the data
        refuse(op, args, kwargs)
    gone = sum(dim < input._dim and input._full.shape[dim] == 1 for dim in dims)
    return Selection(input._full.squeeze(dims), input._dim - gone, input._mask)


def _reshape(op: Operator, args: Args, kwargs: Kwargs) -> Any:
    """Run a reshape to `(-1, ...)` that keeps each entry of the first dimension whole."""
    input, *sizes = args or [None]
    if kwargs or not isinstance(input, Selection) or isinstance(sizes[0], dtypes.DType):
        refuse(op, args, kwargs)
    shape = shapes.as_ints(sizes)
    result = op.function(input._full, shape) if shape[:1] == (-1,) else None
    if input._dim or result is None or len(result) != len(input._full):
        refuse(op, args, kwargs)
    return Selection(result, 0, input._mask)


def _join(op: Operator, args: Args, kwargs: Kwargs) -> Any:
    options = options_of(op, args, kwargs)
    first, entries = _aligned(op, options["tensors"], 1)
    is_stack = op.name == "stack"
    dim = shapes.wrap_dim(options["dim"], first.ndim + is_stack)
    if dim == first._dim and not is_stack:
        refuse(op, args, kwargs)
    place = first._dim + (is_stack and dim <= first._dim)
    return Selection(op.function(entries, dim), place, first._mask)


def _is_basic(entry: Any) -> bool:
    if isinstance(entry, slice):
        return not any(isinstance(x, Tensor) for x in (entry.start, entry.stop, entry.step))
    return entry is None or entry is Ellipsis or type(entry) is int


def _subscripted(input: Selection, index: Args) -> Selection:
    """Index a selection with integers, slices and `None`, keeping all its entries."""
    if not all(map(_is_basic, index)):
        input._refuse("Indexing with a tensor or a list")
    result = input._full[index]
    skipped = input.ndim - sum(entry is not None and entry is not Ellipsis for entry in index)
    source = place = 0
    for entry in index:
        for step in [slice(None)] * skipped if entry is Ellipsis else [entry]:
            if step is not None and source == input._dim:
                if step != slice(None):
                    input._refuse("Indexing the selected dimension")
                return Selection(result, place, input._mask)
            source, place = source + (step is not None), place + (type(step) is not int)
    return Selection(result, place + input._dim - source, input._mask)


def _is_mask(index: Tensor) -> bool:
    return index.dtype in (dtypes.bool, dtypes.uint8)


def _as_places(input: Tensor, index: Args) -> list[Any]:
    """Turn each vector mask, as in `x[mask, labels[mask]]`, into the selection of its places."""
    entries = list(index)
    for dim, entry in enumerate(index):
        is_vector_mask = type(entry) is Tensor and entry.dtype is dtypes.bool and entry.ndim == 1
        if is_vector_mask and len(entry) == input.size(dim):
            entries[dim] = Selection(arange(len(entry)), 0, Mask.of(entry))
    return entries


def _getitem(op: Operator, args: Args, kwargs: Kwargs) -> Any:
    input, index = args[0], args[1] if isinstance(args[1], tuple) else (args[1],)
    if not any(isinstance(entry, Selection) for entry in index):
        return _subscripted(input, index) if isinstance(input, Selection) else refuse(op, args, {})
    first, entries = _aligned(op, _as_places(input, index), 0)
    if not isinstance(input, Selection) and not any(map(_is_mask, entries)):
        return Selection(input[tuple(entries)], first._dim, first._mask)
    is_filter = len(index) == first.ndim == 1 and first.dtype is dtypes.bool
    if not is_filter or not isinstance(input, Selection) or input._dim:
        refuse(op, args, kwargs)
    narrower = first._moved_to(op.name, input._mask)._filled(False)
    return Selection(copied(input._full), 0, Mask.of(narrower))


def _setitem(op: Operator, args: Args, kwargs: Kwargs) -> Any:
    """Write at selected integer indices. The unselected ones write to a spare row."""
    input, index, value = args[0], args[1] if isinstance(args[1], tuple) else (args[1],), args[2]
    if not any(isinstance(entry, Selection) for entry in index):
        return assign(op, args, kwargs)
    first, entries = _aligned(op, _as_places(input, index), 0)
    if isinstance(input, Selection) or first.ndim > 1 or any(map(_is_mask, entries)):
        refuse(op, args, kwargs)
    rank = input.ndim - len(index) + 1
    if isinstance(value, Selection) and (value.ndim, value._dim) == (rank, 0):
        value = value._moved_to(op.name, first._mask)._filled()
    elif isinstance(value, Tensor) or np.ndim(value):
        value = value if isinstance(value, Tensor) else to_tensor(value)
        if isinstance(value, Selection) or (value.ndim >= rank and value.shape[-rank] != 1):
            refuse(op, args, kwargs)
    size = len(input)
    check_range("index_put", entries[0], size, 0, negative=True)
    rows = (entries[0].long() % size).where(first._mask.flat, size)
    padded = cat([input, input[:1]])
    padded[(rows, *entries[1:])] = value
    input.copy_(padded[:size])


def _gather(op: Operator, args: Args, kwargs: Kwargs) -> Any:
    options = options_of(op, args, kwargs)
    first, (input, index) = _aligned(op, [options.pop("input"), options.pop("index")], 0)
    if shapes.wrap_dim(options["dim"], first.ndim) == first._dim:
        refuse(op, args, kwargs)
    return Selection(op.function(input, index=index, **options), first._dim, first._mask)


def _look_up(op: Operator, args: Args, kwargs: Kwargs) -> Any:
    input, options = _split(op, args, kwargs)
    if options.get("max_norm") is not None or options.get("scale_grad_by_freq"):
        refuse(op, args, kwargs)  # the unselected entries would count as uses of row 0
    if options.get("num_classes") == -1:
        refuse(op, args, kwargs)
    return Selection(op.function(input._filled(0), **options), input._dim, input._mask)


def _index_add(op: Operator, args: Args, kwargs: Kwargs) -> Any:
    options = options_of(op, args, kwargs)
    input, index, source = options["input"], options["index"], options["source"]
    if [isinstance(x, Selection) for x in (input, index, source)] != [False, True, True]:
        refuse(op, args, kwargs)
    if source._dim != shapes.wrap_dim(options["dim"], source.ndim):
        refuse(op, args, kwargs)
    options.update(index=index._filled(0), source=source._moved_to(op.name, index._mask)._filled(0))
    return op.function(**options)


HANDLERS.update(
    unsqueeze=_unsqueeze, squeeze=_squeeze, view=_reshape, reshape=_reshape, cat=_join, stack=_join,
    index_add=_index_add, index_add_=_index_add, __getitem__=_getitem, flatten=_flatten, dot=_dot,
    __setitem__=_setitem, gather=_gather,
)  # fmt: skip
HANDLERS["linalg.norm"] = _norm
for _name in ("cross", "linalg.cross", "nn.functional.cosine_similarity"):
    HANDLERS[_name] = _on_vector_pairs
for _name in ("softmax", "log_softmax", "cumsum", "cumprod"):
    HANDLERS[_name] = _along_a_dim
for _name in ("softmax", "log_softmax", "normalize"):
    HANDLERS[f"nn.functional.{_name}"] = _along_a_dim
for _name in ("matmul", "mm", "mv"):
    HANDLERS[_name] = _on_features
for _name in ("linear", "layer_norm", "rms_norm"):
    HANDLERS[f"nn.functional.{_name}"] = _on_features
for _name in ("embedding", "one_hot"):
    HANDLERS[f"nn.functional.{_name}"] = _look_up
