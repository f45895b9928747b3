"""`vmap`: runs a function of one example on a whole batch."""

from __future__ import annotations

import contextlib
import functools
import operator
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import jax

from jtransforms.base.types import Value
from jtransforms.core import checks, conditions, values
from jtransforms.core.agreement import Split
from jtransforms.core.batching import VmapLevel, is_batched
from jtransforms.core.errors import Uncompilable, api_boundary, warn
from jtransforms.core.primitive import innermost, is_concrete
from jtransforms.core.rebatch import remove_batch
from jtransforms.core.state import end_levels, state
from jtransforms.tensors import access, convert, devices, trees, viewing
from jtransforms.tensors.extents import Extent, check_same_size, computed
from jtransforms.tensors.padded import PaddedTensor, padded, parts_of
from jtransforms.tensors.tensor import Tensor, handle, wrap
from jtransforms.tensors.views import chain as chains
from jtransforms.tensors.views import kinds as views
from jtransforms.tensors.views.lifting import without_batch
from jtransforms.transforms.chunking import Entangled, Ragged, Restart, Run, Stacked, in_chunks
from jtransforms.xla.meshes import has_many_devices

RANDOMNESS = ("error", "same", "different")
#: How many examples `jit` traces one at a time.
_MOST_UNROLLED = 8


def name_of(func: Callable[..., Any]) -> str:
    """Return a function's name, for an error message."""
    return getattr(func, "__name__", type(func).__name__)


def vmap(
    func: Callable[..., Any],
    in_dims: Any = 0,
    out_dims: Any = 0,
    randomness: str = "error",
    *,
    chunk_size: int | None = None,
) -> Callable[..., Any]:
    """Return a function that maps `func` over a dimension of its arguments.

    The result is what a loop over the examples would give, stacked. Mapped arguments are views
    of the caller's tensors, so writes to them reach the caller. Keyword arguments are not mapped.

    Args:
        func: A function of one example, which returns tensors in any pytree.
        in_dims: The dimension to map for all arguments, or a tuple with one entry an argument.
            An entry is an integer, `None` for a shared argument, or a pytree of those.
        out_dims: Where the batch goes in each result. `None` is for results that have none.
        randomness: Whether random draws are an "error", the "same" or "different" for each example.
        chunk_size: Map this many examples at a time, to bound memory. The results are the same.
    """
    if chunk_size is not None and chunk_size < 1:
        raise ValueError(f"vmap: chunk_size must be None or greater than 0, got {chunk_size}")
    if randomness not in RANDOMNESS:
        raise RuntimeError(f"vmap: randomness must be one of {RANDOMNESS}, got {randomness!r}")
    name = f"vmap({name_of(func)})"
    if not all(dim is None or isinstance(dim, int) for dim in trees.flatten(out_dims)[0]):
        raise ValueError(f"{name}: out_dims must hold only integers and None, got {out_dims!r}")

    @api_boundary
    @functools.wraps(func, updated=())
    def mapped(*args: Any, **kwargs: Any) -> Any:
        leaves, structure = trees.flatten(args)
        dims = _input_dims(name, in_dims, leaves, structure)

        def run(given: list[Any], size: int, first: Value = None, scope: Any = None) -> Stacked:
            with VmapLevel(size, randomness, first) as level, _restarting(name, level):
                examples = [
                    x if dim is None else _example(x, level, dim)
                    for x, dim in zip(given, dims, strict=True)
                ]
                if first is None and has_many_devices():
                    level.home = _batch_home(given, dims)
                with scope(level, examples) if scope else contextlib.nullcontext():
                    result = func(*trees.unflatten(structure, examples), **kwargs)
                end_levels(level.depth + 1)
                if level.disagreement is not None:
                    raise level.disagreement
                return _stack_outputs(name, level, result, out_dims)

        for leaf, dim in zip(leaves, dims, strict=True):
            if dim is not None and type(leaf) is not Tensor:
                result = leaf._map(name, run, leaves, dims, chunk_size)
                if result is not NotImplemented:
                    return result
        return _map_dense(name, run, leaves, dims, chunk_size)

    return mapped


class Nesting:
    """What `jtransforms.nested` does for `vmap`."""

    #: Makes a nested tensor of a `Ragged`.
    stack: Callable[[Ragged], Tensor]
    #: Like `Tensor._map`, for any arguments.
    in_groups: Callable[..., Any]


def _map_dense(name: str, run: Run, leaves: list[Any], dims: list[Any], chunk: int | None) -> Any:
    extent = _shared_extent(name, leaves, dims)
    if extent is not None:
        return _map_padded(run, leaves, dims, extent)
    size = _batch_size(name, leaves, dims)
    try:
        if chunk is not None and chunk < size and PaddedTensor not in map(type, leaves):
            with contextlib.suppress(Entangled):
                return in_chunks(run, leaves, dims, size, chunk)
        outputs, _, structure = run(leaves, size)
    except Restart as restart:
        return one_by_one(name, run, leaves, dims, restart)
    return trees.unflatten(
        structure, [Nesting.stack(x) if type(x) is Ragged else x for x in outputs]
    )


def one_by_one(name: str, run: Run, leaves: list[Any], dims: list[Any], why: Restart) -> Any:
    """Map each example alone, so that its sizes are plain numbers."""
    reason = f"{why} needs one number, in which the examples of {name} differ"
    way_out = "Keep to operators on whole tensors."
    size = next(x.size(dim) for x, dim in zip(leaves, dims, strict=True) if dim is not None)
    if size > _MOST_UNROLLED and state.region is not None and state.region.can_assume():
        raise Uncompilable(reason, way_out)
    warn(f"{reason}. They run one at a time. {way_out}")
    return Nesting.in_groups(name, run, leaves, dims, 1)


@contextlib.contextmanager
def _restarting(name: str, level: VmapLevel) -> Iterator[None]:
    """Undo a run that has to be split, or that failed on padded examples, and raise `Restart`."""
    try:
        yield
    except BaseException as error:
        is_split = level.restart is not None and isinstance(error, (Exception, Split))
        if not (is_split or (level.is_padded and isinstance(error, Exception))):
            raise
        level.restart = level.restart or str(error)
    finally:
        written, level.overwritten = level.overwritten or {}, None
    if level.restart is None:
        return
    arrays = [innermost(old) for old in written.values()]
    if any(
        x is ... or (isinstance(x, jax.Array) and is_concrete(x) and x.is_deleted()) for x in arrays
    ):
        raise RuntimeError(
            f"{name} cannot start again with fewer examples, since the function has changed a tensor from "
            f"outside for good. Write to it later, or to a clone. The cause: {level.restart}"
        )
    for storage, old in written.items():
        storage.value, storage.owned = old, False
    raise Restart(level.restart)


def _example(tensor: Tensor, level: VmapLevel, dim: int) -> Tensor:
    step = views.batch(depth=level.depth, dim=dim)
    if type(tensor) is not PaddedTensor:
        return viewing.view_of(tensor, step)
    full, extents = parts_of(tensor)
    return padded(viewing.view_of(full, step), extents[:dim] + extents[dim + 1 :], True)


def _shared_extent(name: str, leaves: list[Any], dims: list[Any]) -> Extent | None:
    """Return the mapped dimensions' size if it is data. Where it is so only for some, make those dense."""
    mapped = {
        i: parts_of(leaves[i])[1][dim]
        for i, dim in enumerate(dims)
        if dim is not None and type(leaves[i]) is PaddedTensor
    }
    extents: list[Extent] = [extent for extent in mapped.values() if extent is not None]
    is_shared = (
        len(extents) == len(dims) - dims.count(None) and len({x.capacity for x in extents}) == 1
    )
    if is_shared and not extents[0].counts[0].is_window:
        for other in extents[1:]:
            check_same_size(name, extents[0].value, other.value)
        return extents[0]
    for i, extent in mapped.items():
        leaves[i] = leaves[i] if extent is None else leaves[i]._dense(name)
    return None


def _map_padded(run: Run, leaves: list[Any], dims: list[Any], extent: Extent) -> Any:
    """Map over a dimension whose size is data. The padding runs as examples that skip the function."""

    def scope(level: VmapLevel, examples: list[Any]) -> Any:
        return conditions.only_where(computed(operator.lt, level.example_indices(), extent.value))

    try:
        outputs, out_dims, structure = run(leaves, extent.capacity, None, scope)
    except Restart:
        outputs = None
    if outputs is None or Ragged in map(type, outputs):
        raise checks.Undecided(
            "vmap cannot give sizes that differ along a dimension whose size is data"
        )
    for i, dim in enumerate(out_dims):
        if dim is not None:
            full, extents = parts_of(outputs[i])
            outputs[i] = padded(full, [*extents[:dim], extent, *extents[dim + 1 :]])
    return trees.unflatten(structure, outputs)


def _input_dims(
    name: str, in_dims: Any, leaves: list[Any], structure: trees.Structure
) -> list[int | None]:
    """Return each leaf's non-negative mapped dimension, turning mapped arrays into tensors."""
    is_valid = isinstance(in_dims, (int, tuple, list))
    dims = trees.flatten_like(in_dims, structure, prefix=True) if is_valid else None
    if dims is None:
        raise ValueError(
            f"{name}: in_dims={in_dims!r} does not fit the positional arguments, whose structure is "
            f"{trees.describe(structure)}. Give one integer, or a tuple with an entry for each."
        )
    for position, dim in enumerate(dims):
        if dim is None or leaves[position] is None:
            dims[position] = None
            continue
        if not isinstance(dim, int):
            raise ValueError(f"{name}: in_dims must hold only integers and None, got {dim!r}")
        tensor = convert.as_argument(leaves[position])
        if tensor is NotImplemented:
            raise ValueError(
                f"{name}: cannot map over an input of type {type(leaves[position]).__name__}. Pass a "
                "tensor, or use None as its in_dim."
            )
        if not -tensor.ndim <= dim < tensor.ndim:
            raise ValueError(
                f"{name}: in_dim={dim} is out of range for an input of shape {tuple(tensor.shape)}. "
                "Use one of its dimensions, or None to share it between the examples."
            )
        leaves[position], dims[position] = tensor, dim % tensor.ndim
    return dims


def _batch_size(name: str, leaves: Sequence[Any], dims: Sequence[int | None]) -> int:
    mapped = [
        (tuple(parts_of(x)[0].shape), dim)
        for x, dim in zip(leaves, dims, strict=True)
        if dim is not None
    ]
    sizes: set[int] = {shape[dim] for shape, dim in mapped}
    if not sizes:
        raise ValueError(
            f"{name}: there is nothing to map. Pass a tensor whose in_dim is not None."
        )
    if len(sizes) > 1:
        listed = ", ".join(f"{shape[dim]} (dim {dim} of {shape})" for shape, dim in mapped)
        raise ValueError(
            f"{name}: the mapped dimensions must have the same size, got {listed}. Check in_dims, "
            "and use None for inputs that the examples share."
        )
    return sizes.pop()


def _batch_home(leaves: Sequence[Any], dims: Sequence[int | None]) -> Any:
    """Return how the first mapped argument that is split along the batch splits it."""
    homes = (
        devices.batch_home(access.home_like(leaf), dim, 0)
        for leaf, dim in zip(leaves, dims, strict=True)
        if dim is not None and type(leaf) is Tensor
    )
    return next(filter(None, homes), None)


def _stack_outputs(name: str, level: VmapLevel, result: Any, out_dims: Any) -> Stacked:
    outputs, structure = trees.flatten(result)
    if structure is None and isinstance(out_dims, (tuple, list)) and len(out_dims) == 1:
        (out_dims,) = out_dims
    dims = trees.flatten_like(out_dims, structure, prefix=True)
    if dims is None:
        raise ValueError(
            f"{name}: out_dims={out_dims!r} does not fit the result, whose structure is "
            f"{trees.describe(structure)}"
        )
    stacked = [_stack(name, level, output, dim) for output, dim in zip(outputs, dims, strict=True)]
    places = [
        None if not isinstance(x, (Tensor, Ragged)) or dim is None else dim % x.ndim
        for x, dim in zip(stacked, dims, strict=True)
    ]
    return stacked, places, structure


def _stack(name: str, level: VmapLevel, output: Any, dim: int | None) -> Any:
    if dim is None or output is None:
        if any(is_batched(access.read(x), level) for x in trees.dense_tensors(output)):
            raise ValueError(
                f"{name}: a result of shape {tuple(output.shape)} differs between the examples, so "
                "its out_dim cannot be None"
            )
        return output
    tensor = convert.as_array_like(output)
    if tensor is NotImplemented and isinstance(output, str):
        return output
    if tensor is NotImplemented:
        raise ValueError(
            f"{name}: the function must return only tensors, got {type(output).__name__}. Use None "
            "as the out_dim of other results."
        )
    if not -tensor.ndim - 1 <= dim <= tensor.ndim:
        raise IndexError(
            f"{name}: out_dim={dim} is out of range for a result of shape {tuple(tensor.shape)}"
        )
    dim %= tensor.ndim + 1
    if type(tensor) is PaddedTensor:
        return _stack_padded(name, level, tensor, dim)
    alias = _as_view_of_input(level, tensor, dim)
    if alias is not None:
        return alias
    value = access.read(tensor)
    stacked = remove_batch(value, level, dim)
    if level.home is not None and not is_batched(value, level):  # no operand has split the repeats
        stacked = devices.at_home(stacked, devices.batch_home(level.home, 0, dim))
    return wrap(stacked)


def _stack_padded(name: str, level: VmapLevel, tensor: PaddedTensor, dim: int) -> Any:
    sized = {d: extent for d, extent in enumerate(tensor._extents) if extent is not None}
    if not any(is_batched(extent.value, level) for extent in sized.values()):
        extents = [*tensor._extents[:dim], None, *tensor._extents[dim:]]
        return padded(_stack(name, level, tensor._full, dim), extents, tensor._is_slice)
    (axis, extent), *others = sized.items()
    lengths = remove_batch(extent.value, level, 0)
    if others or dim or is_batched(lengths) or all(count.is_window for count in extent.counts):
        return _stack(name, level, tensor._settled("A result that is no jagged tensor"), dim)
    return Ragged(_stack(name, level, tensor._full, 0), axis + 1, lengths, extent.identity)


def _as_view_of_input(level: VmapLevel, tensor: Tensor, dim: int) -> Tensor | None:
    """Return the stacked result as a view of the caller's tensor, if each example is a view of it."""
    layout, gate = tensor._layout, tensor._gate
    if not (layout.mapped and layout.mapped[-1][0] is level and layout.strided):
        return None
    if any(is_batched(index, level) for index, _ in layout.shifts):
        return None
    if gate is not None and gate.history.value is not None:
        return None
    access.settle(tensor)
    whole = layout.but(
        shape=(*layout.shape[:dim], level.size, *layout.shape[dim:]),
        strides=(*layout.strides[:dim], layout.mapped[-1][1], *layout.strides[dim:]),
        mapped=layout.mapped[:-1],
    )
    last = tensor._chain[-1]
    if last.view is not views.batch:
        may_split = has_many_devices()
        lifted = without_batch(tensor._storage.layout, tensor._chain, dim) if may_split else None
        if lifted is None:
            return viewing.view_at(tensor, whole)
        return handle(tensor._storage, whole, lifted, gate, tensor._base, tensor._origin)
    chain = tensor._chain[:-1]
    if last.static["dim"] != dim:
        order = values.moved_dims(len(whole.shape), last.static["dim"], dim)
        chain = chains.extend(chain, views.permute(dims=order))
    return handle(tensor._storage, whole, chain, gate, tensor._base, tensor._origin)
