"""`autograd.Function`: an operation whose derivatives and batch rule are the user's."""

from __future__ import annotations

import contextlib
import inspect
from collections.abc import Callable, Iterator
from typing import Any, ClassVar, NamedTuple

from jtransforms.base.types import Spec, Value
from jtransforms.core import history
from jtransforms.core.batching import VmapLevel
from jtransforms.core.custom_rule import Output, with_rule
from jtransforms.core.errors import api_boundary
from jtransforms.core.grad_mode import grad_mode
from jtransforms.core.primitive import has_derivative, shed, top_level
from jtransforms.core.rebatch import add_batch
from jtransforms.core.state import end_levels, state
from jtransforms.tensors import access, convert, trees, viewing, writing
from jtransforms.tensors.extents import Length
from jtransforms.tensors.layout import preserved_strides
from jtransforms.tensors.padded import PaddedTensor
from jtransforms.tensors.tensor import Tensor, wrap
from jtransforms.transforms.function_context import (
    FunctionCtx,
    Leaf,
    Side,
    UserRule,
    flatten_entries,
)
from jtransforms.transforms.function_shells import apply_opened, has_shell
from jtransforms.transforms.functionalize import is_jax_data


class VmapInfo(NamedTuple):
    """What a `Function`'s `vmap` method is told about the running `vmap`."""

    batch_size: int
    randomness: str


def _missing(name: str, purpose: str) -> Any:
    def refuse(cls: type, *args: Any, **kwargs: Any) -> Any:
        raise NotImplementedError(f"{cls.__name__} must implement {name} {purpose}")

    return classmethod(refuse)


class Function:
    """Subclass this to state an operation's derivatives yourself, and call it with `apply`.

    The static methods are PyTorch's:

    - `forward(ctx, *inputs)`, or `forward(*inputs)` with `setup_context(ctx, inputs, output)`.
    - `backward(ctx, *output_gradients)`, or `vjp`, gives a gradient or `None` for each input.
    - `jvp(ctx, *input_tangents)` gives a tangent for each output.
    - `vmap(info, in_dims, *inputs)` gives `(output, out_dims)`. Without it, the other methods run
      on batched tensors, whatever `generate_vmap_rule` says.
    """

    generate_vmap_rule: ClassVar[bool] = False

    forward: ClassVar[Callable[..., Any]] = _missing("forward", "to be applied")
    setup_context: ClassVar[Callable[..., Any]] = _missing("setup_context", "to have it called")
    backward: ClassVar[Callable[..., Any]] = _missing("backward", "to be used in reverse mode")
    vjp: ClassVar[Callable[..., Any]] = backward
    jvp: ClassVar[Callable[..., Any]] = _missing("jvp", "to be used in forward mode")
    vmap: ClassVar[Callable[..., Any]] = _missing("vmap", "to have it called")

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        raise RuntimeError(f"call {type(self).__name__}.apply(...), not an instance of the class")

    @classmethod
    def defines(cls, method: str) -> bool:
        """Return whether a subclass has supplied one of the static methods."""
        return inspect.getattr_static(cls, method) is not vars(Function)[method]

    @classmethod
    @api_boundary
    def apply(cls, *args: Any, **kwargs: Any) -> Any:
        """Run the operation. Tensors inside lists, tuples and dicts count as inputs too."""
        name = cls.__name__
        if cls.defines("backward") and cls.defines("vjp"):
            raise RuntimeError(f"{name} may implement backward or vjp, but not both")
        if cls.generate_vmap_rule and cls.defines("vmap"):
            raise RuntimeError(
                f"{name} has both generate_vmap_rule=True and a vmap method. Drop one."
            )
        args = _positional(cls, args, kwargs)
        if any(map(has_shell, args)) and not cls.defines("vmap"):
            return apply_opened(Function, cls, args)
        leaves, structure = _flatten(name, args)
        level = _mapping_level(leaves) if cls.defines("vmap") else None
        if level is not None:
            return _call_vmap(cls, level, leaves, structure)
        return _call(cls, leaves, structure)


def _positional(function: type[Function], args: Any, kwargs: Any) -> tuple[Any, ...]:
    """Return the inputs by position. As in PyTorch, `setup_context` sees the defaults too."""
    takes_ctx = not function.defines("setup_context")
    if takes_ctx and not kwargs:
        return tuple(args)
    bound = inspect.signature(function.forward).bind(*[None] * takes_ctx, *args, **kwargs)
    bound.apply_defaults()
    if keywords := sorted(kwargs.keys() & bound.kwargs.keys()):
        raise TypeError(
            f"{function.__name__}.apply: {keywords} cannot be keyword-only, because backward "
            "returns gradients by position"
        )
    return bound.args[takes_ctx:]


def _flatten(name: str, entries: tuple[Any, ...]) -> tuple[list[Any], trees.Structure]:
    leaves, structure = flatten_entries(entries)
    leaves = [x._dense(name) if type(x) is PaddedTensor else x for x in leaves]
    leaves = [x._known(name) if type(x) is Length else x for x in leaves]
    trees.check_dense(name, leaves)
    return [convert.to_tensor(leaf) if is_jax_data(leaf) else leaf for leaf in leaves], structure


def _values(leaves: list[Any]) -> list[Value]:
    return [shed(access.read(leaf)) if type(leaf) is Tensor else None for leaf in leaves]


def _side(found: list[Value], structure: trees.Structure, constant: list[bool]) -> Side:
    leaves = [
        Leaf(None if v is None else Spec(v.shape, v.dtype), has_derivative(v) and not is_constant)
        for v, is_constant in zip(found, constant, strict=True)
    ]
    return Side(leaves, structure)


def _call(function: type[Function], leaves: list[Any], structure: trees.Structure) -> Any:
    name, given = function.__name__, _values(leaves)
    inputs = _side(given, structure, [False] * len(given))
    varied = list(filter(has_derivative, given))
    ctx = FunctionCtx(inputs.any_by_entry(list(map(access.is_differentiated, varied))))
    # Writes through a detached alias reach the caller's tensor, and leave its history alone.
    aliases = [
        viewing.detached(leaf) if value is not None and history.may_be_tracked(value) else leaf
        for leaf, value in zip(leaves, given, strict=True)
    ]
    originals = {id(a): leaf for a, leaf in zip(aliases, leaves, strict=True) if type(a) is Tensor}
    with grad_mode(False):
        if function.defines("setup_context"):
            result = _forward(function, aliases, structure)
            function.setup_context(ctx, trees.unflatten(structure, aliases), result)
        else:
            result = function.forward(ctx, *trees.unflatten(structure, aliases))

    results, arrangement = _flatten(name, tuple(result) if isinstance(result, tuple) else (result,))
    dirty, constants = set(map(id, ctx._dirty)), set(map(id, ctx._constants))
    if not dirty <= originals.keys() & set(map(id, results)):
        raise RuntimeError(f"{name}: mark_dirty takes only inputs of forward that it also returns")
    computed = list(map(history.detach, _values(results)))
    outputs = _side(computed, arrangement, [id(leaf) in constants for leaf in results])
    places = [place for place, leaf in enumerate(outputs.leaves) if leaf.differentiable]
    indices = {id(results[place]): index for index, place in enumerate(places)}

    def saved_value(tensor: Tensor) -> Value:
        """Give an input or an output its history back, for derivatives of higher order."""
        key = id(tensor)
        if key in indices and (key in dirty or key not in originals):
            return Output(indices[key])
        return access.read(originals.get(key, tensor))

    rule = UserRule(function, inputs, outputs)
    saved = rule.pack(ctx, saved_value, {tensor._storage for tensor in originals.values()})
    attached = with_rule(rule, varied, [computed[place] for place in places], saved)
    for place, value in zip(places, attached, strict=True):
        computed[place] = value
    for place, (leaf, value) in enumerate(zip(results, computed, strict=True)):
        if id(leaf) in dirty:
            results[place] = originals[id(leaf)]
            writing.write(results[place], value, name)
        elif value is not None:
            results[place] = wrap(value, preserved_strides(leaf._layout))
    returned = trees.unflatten(arrangement, results)
    if not isinstance(result, tuple):
        return returned[0]
    return result._make(returned) if hasattr(result, "_make") else returned


def _forward(function: type[Function], leaves: list[Any], structure: trees.Structure) -> Any:
    """Run a `forward` that has no `ctx`. Detaching may have uncovered a batch for `vmap`."""
    level = _mapping_level(leaves) if function.defines("vmap") else None
    if level is not None:
        return _call_vmap(function, level, leaves, structure)
    return function.forward(*trees.unflatten(structure, leaves))


def _mapping_level(leaves: list[Any]) -> VmapLevel | None:
    level = top_level(tuple(_values(leaves)))
    return level if isinstance(level, VmapLevel) else None


@contextlib.contextmanager
def _outside(level: VmapLevel) -> Iterator[None]:
    """Hide a level, so that random draws in its rule are not batched a second time."""
    levels = state.levels
    state.levels = levels[: level.depth]
    try:
        yield
    finally:
        end_levels(level.depth)
        state.levels = levels


def _call_vmap(
    function: type[Function], level: VmapLevel, leaves: list[Any], structure: trees.Structure
) -> Any:
    name = f"{function.__name__}.vmap"
    pairs = list(map(level.unwrap, _values(leaves)))
    with _outside(level):
        batches = [
            leaf if pair.value is None else wrap(pair.value)
            for leaf, pair in zip(leaves, pairs, strict=True)
        ]
        returned = function.vmap(
            VmapInfo(level.size, level.randomness),
            trees.unflatten(structure, [pair.bdim for pair in pairs]),
            *trees.unflatten(structure, batches),
        )
    if not (isinstance(returned, tuple) and len(returned) == 2):
        raise RuntimeError(f"{name} must return a tuple (output, out_dims)")
    results, arrangement = trees.flatten(returned[0])
    dims = trees.flatten_like(returned[1], arrangement, prefix=True)
    if dims is None:
        raise RuntimeError(
            f"{name}: out_dims={returned[1]!r} does not fit the output, whose structure is "
            f"{trees.describe(arrangement)}"
        )
    results = [_example(name, level, leaf, dim) for leaf, dim in zip(results, dims, strict=True)]
    sources = [id(leaf) for leaf in trees.flatten(returned[0])[0]]
    for leaf, batch, (_, bdim) in zip(leaves, batches, pairs, strict=True):
        if type(batch) is Tensor and access.locate(batch).version:
            value = access.read(batch)
            writing.write(leaf, value if bdim is None else add_batch(value, level, bdim), name)
            results = [leaf if s == id(batch) else r for s, r in zip(sources, results, strict=True)]
    return trees.unflatten(arrangement, results)


def _example(name: str, level: VmapLevel, result: Any, dim: int | None) -> Any:
    tensor = convert.as_array_like(result)
    if dim is None or tensor is NotImplemented:
        return result
    if not -tensor.ndim <= dim < tensor.ndim or tensor.shape[dim] != level.size:
        raise RuntimeError(
            f"{name}: out_dim={dim} of a result of shape {tuple(tensor.shape)} is not a dimension "
            f"of the batch size, {level.size}"
        )
    return wrap(add_batch(access.read(tensor), level, dim % tensor.ndim))
