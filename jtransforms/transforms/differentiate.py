"""Runs a function under a differentiating level. Reverse and forward mode share this."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

from jtransforms.base import dtypes
from jtransforms.base.types import Value
from jtransforms.core.autodiff import DifferentiatingLevel, GradLevel
from jtransforms.core.primitive import shed
from jtransforms.core.state import end_levels
from jtransforms.tensors import access, convert, trees, viewing, writing
from jtransforms.tensors.facts import may_intersect
from jtransforms.tensors.layout import Layout, overlaps_itself
from jtransforms.tensors.storage import Storage, all_or_none
from jtransforms.tensors.tensor import Tensor, handle, wrap

Argnums = int | tuple[int, ...]


def split_arguments(
    name: str,
    func: Callable[..., Any],
    args: tuple[Any, ...],
    kwargs: dict[str, Any],
    argnums: Argnums,
) -> tuple[Callable[..., Any], tuple[Any, ...], Any]:
    """Return `func` as a function of the chosen arguments, those arguments, and all the others."""
    chosen = tuple(argnums) if isinstance(argnums, (tuple, list)) else (argnums,)
    if not chosen or not all(isinstance(position, int) for position in chosen):
        raise RuntimeError(
            f"{name}: argnums must be an int or a non-empty tuple of ints, got {argnums!r}"
        )
    if not all(-len(args) <= position < len(args) for position in chosen):
        raise RuntimeError(f"{name}: got argnums={argnums}, but only {len(args)} positional inputs")
    positions = [position % len(args) for position in chosen]
    if len(set(positions)) < len(positions):
        raise RuntimeError(f"{name}: argnums must be unique, got {argnums}")

    def partial(*varied: Any) -> Any:
        merged = dict(enumerate(args)) | dict(zip(positions, varied, strict=True))
        return func(*merged.values(), **kwargs)

    others = [arg for position, arg in enumerate(args) if position not in positions]
    return partial, tuple(args[position] for position in positions), (others, kwargs)


def differentiable_leaves(name: str, primals: Any) -> tuple[list[Tensor], trees.Structure]:
    """Return the tensors to differentiate by. `None`s stay in the structure, and are no leaves."""
    leaves, structure = trees.open_subclasses(*trees.flatten(primals, none_is_leaf=False))
    tensors = []
    for leaf in leaves:
        tensor = convert.to_tensor(leaf) if isinstance(leaf, float) else convert.as_argument(leaf)
        if tensor is NotImplemented:
            raise TypeError(
                f"{name}: can differentiate only by tensors, got {type(leaf).__name__}. Pass other "
                "values as arguments that are not differentiated."
            )
        if tensor.dtype.category < dtypes.FLOATING:
            raise RuntimeError(
                f"{name}: can differentiate only by floating-point or complex tensors, got "
                f"{tensor.dtype} of shape {tuple(tensor.shape)}. Convert it with .float(), or leave "
                "it out of argnums."
            )
        tensors.append(tensor)
    return tensors, structure


@dataclass
class Outcome:
    """What a function returned under a differentiating level."""

    outputs: list[Tensor]
    #: Each output's edge or tangent, or `None` if it does not depend on the inputs.
    histories: list[Any]
    structure: trees.Structure
    aux: Any

    def result(self) -> Any:
        """Return the outputs in the function's own structure."""
        return trees.unflatten(self.structure, self.outputs)


def private_copy(tensor: Tensor, value: Value) -> Tensor:
    """Give a value a storage of its own, with strides that alias as the argument's would."""
    layout = tensor._layout
    if layout.is_dense:
        return wrap(value, layout.strides)
    geometry = layout.shape, layout.strides
    spread = None if overlaps_itself(*geometry) else geometry
    gapped = Layout(*geometry, layout.dtype, strided=False, spread=spread)
    return handle(wrap(value)._storage, gapped)


def _split_aux(name: str, result: Any, has_aux: bool) -> tuple[Any, Any]:
    if not has_aux:
        return result, None
    if not (isinstance(result, tuple) and len(result) == 2):
        raise RuntimeError(
            f"{name}: with has_aux=True, the function must return a tuple (output, aux)"
        )
    return result


def _output_tensors(name: str, result: Any) -> tuple[list[Tensor], trees.Structure]:
    leaves, structure = trees.open_subclasses(*trees.flatten(result, none_is_leaf=False))
    tensors = [convert.as_array_like(leaf) for leaf in leaves]
    if not tensors or any(tensor is NotImplemented for tensor in tensors):
        kinds = ", ".join(type(leaf).__name__ for leaf in leaves) or repr(result)
        raise RuntimeError(
            f"{name}: the function must return tensors, got {kinds}. Return other values with has_aux=True."
        )
    return tensors, structure


def _storages(tree: Any) -> list[Storage]:
    found = []
    for tensor in trees.dense_tensors(tree):
        found.append(access.locate(tensor))
        if tensor._gate is not None:
            found.append(access.resolve(tensor._gate.history))
    return found


def run(
    name: str,
    level: DifferentiatingLevel,
    func: Callable[..., Any],
    inputs: tuple[Sequence[Tensor], trees.Structure],
    histories: Sequence[Any],
    others: Any,
    has_aux: bool,
) -> Outcome:
    """Call `func` with tracked copies of the inputs, and write their changes back afterwards.

    The tensors in `others` are the arguments that are not differentiated. They may be written to.
    """
    primals, structure = inputs
    entering = [access.read(primal) for primal in primals]
    sources = [access.locate(primal) for primal in primals]
    reads = [storage.reads for storage in sources]
    admitted = _storages(others)
    with level:
        level.admitted.update(admitted)
        for primal, storage in zip(primals, sources, strict=True):
            level.pinned.setdefault(storage, []).append(primal._layout)
        copies = list(map(private_copy, primals, map(level.wrap, entering, histories)))
        for copy, primal, storage in zip(copies, primals, sources, strict=True):
            copy._storage.copied_from = storage, primal._layout
        # The function may reshape its arguments in place, so it gets handles of its own.
        arguments = [handle(copy._storage, copy._layout) for copy in copies]
        result, aux = _split_aux(name, func(*trees.unflatten(structure, arguments)), has_aux)
        outputs, output_structure = _output_tensors(name, result)
        end_levels(level.depth + 1)
        found = [level.unwrap(shed(access.read(output)))[1] for output in outputs]
    reached, level.reached = level.reached, {}
    for copy in copies:
        copy._storage.copied_from = access.locate(copy).copied_from = None
    written = [i for i, copy in enumerate(copies) if access.locate(copy).version]
    for i in written:
        seen = reached.get(sources[i], [])
        shared = [p._layout for j, p in enumerate(primals) if j != i and sources[j] is sources[i]]
        was_read_whole = sources[i].reads - reads[i] != len(seen)
        if was_read_whole or any(may_intersect(primals[i]._layout, x) for x in {*seen, *shared}):
            raise RuntimeError(
                f"{name}: the function writes to a differentiated argument of shape "
                f"{tuple(primals[i].shape)} that it also reaches another way, as a second argument "
                "or a captured tensor. Pass a clone."
            )
        writing.check_write(primals[i], name)

    def write_back() -> None:
        for i in written:
            writing.write(primals[i], access.read(copies[i]), name, is_new=True)

    all_or_none([sources[i] for i in written if len(written) > 1], write_back)
    for view in list(level.views.values()) if isinstance(level, GradLevel) else ():
        if (
            all(mapping.alive for mapping, _ in view._layout.mapped)
            and view._storage.born < level.serial
        ):
            viewing.silence(view)
    _release([outputs, aux], admitted)
    return Outcome(outputs, found, output_structure, aux)


def _release(results: Any, admitted: list[Storage]) -> None:
    """Drop the wrappers of the level that ended, which keep its whole tape alive."""
    for storage in [*admitted, *_storages(results)]:
        access.contents(storage)
    if not viewing.is_differentiating():
        for tensor in trees.dense_tensors(results):
            tensor._gate = None


def matching_values(
    name: str, what: str, tree: Any, like: Sequence[Tensor], structure: trees.Structure
) -> list[Value]:
    """Return the values of tangents or cotangents, checked against the tensors they belong to."""
    leaves = trees.flatten_like(tree, structure)
    if leaves is None:
        raise RuntimeError(
            f"{name}: the {what}s have the structure {trees.describe(trees.flatten(tree)[1])}, but "
            f"must have {trees.describe(structure)}"
        )
    found: list[Value] = []
    for leaf, partner in zip(leaves, like, strict=True):
        if leaf is None or partner.dtype.category < dtypes.FLOATING:
            found.append(None)
            continue
        tensor = convert.to_tensor(leaf)
        if tensor.shape != partner.shape or (
            tensor.dtype.is_complex and not partner.dtype.is_complex
        ):
            raise RuntimeError(
                f"{name}: a {what} of shape {tuple(tensor.shape)} and type {tensor.dtype} does not fit "
                f"a tensor of shape {tuple(partner.shape)} and type {partner.dtype}"
            )
        found.append(convert.to_value(tensor, partner.dtype))
    return found
