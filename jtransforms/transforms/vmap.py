"""`vmap`: runs a function of one example on a whole batch."""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Callable, Sequence
from typing import Any

from jtransforms.base.types import Value
from jtransforms.core import values
from jtransforms.core.batching import VmapLevel, is_batched
from jtransforms.core.errors import api_boundary
from jtransforms.core.rebatch import remove_batch
from jtransforms.core.state import end_levels
from jtransforms.tensors import access, convert, devices, trees, viewing
from jtransforms.tensors.tensor import Tensor, handle, wrap
from jtransforms.tensors.views import chain as chains
from jtransforms.tensors.views import kinds as views
from jtransforms.tensors.views.lifting import without_batch
from jtransforms.transforms.chunking import Entangled, Stacked, in_chunks
from jtransforms.xla.meshes import has_many_devices

RANDOMNESS = ("error", "same", "different")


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

        def run(given: list[Any], size: int, first: Value = None) -> Stacked:
            with VmapLevel(size, randomness, first) as level:
                examples = [
                    x
                    if dim is None
                    else viewing.view_of(x, views.batch(depth=level.depth, dim=dim))
                    for x, dim in zip(given, dims, strict=True)
                ]
                if first is None and has_many_devices():
                    level.home = _batch_home(given, dims)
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
        size = _batch_size(name, leaves, dims)
        if chunk_size is not None and chunk_size < size:
            with contextlib.suppress(Entangled):
                return in_chunks(run, leaves, dims, size, chunk_size)
        outputs, _, output_structure = run(leaves, size)
        return trees.unflatten(output_structure, outputs)

    return mapped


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
    mapped = [(tuple(x.shape), dim) for x, dim in zip(leaves, dims, strict=True) if dim is not None]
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
        None if not isinstance(x, Tensor) or dim is None else dim % x.ndim
        for x, dim in zip(stacked, dims, strict=True)
    ]
    return stacked, places, structure


def _stack(name: str, level: VmapLevel, output: Any, dim: int | None) -> Any:
    if dim is None or output is None:
        if isinstance(output, Tensor) and is_batched(access.read(output), level):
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
    alias = _as_view_of_input(level, tensor, dim)
    if alias is not None:
        return alias
    value = access.read(tensor)
    stacked = remove_batch(value, level, dim)
    if level.home is not None and not is_batched(value, level):  # no operand has split the repeats
        stacked = devices.at_home(stacked, devices.batch_home(level.home, 0, dim))
    return wrap(stacked)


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
