"""The `ctx` of an `autograd.Function`, and how its contents reach `backward` and `jvp`."""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple, NoReturn, TypeVar, cast

import jax

from jtransforms.base.subsets import Mask
from jtransforms.base.types import Spec, Value
from jtransforms.core import history, values
from jtransforms.core.custom_rule import Values, with_rule
from jtransforms.core.grad_mode import grad_mode
from jtransforms.core.primitive import has_derivative
from jtransforms.tensors import access, convert, trees
from jtransforms.tensors.storage import Storage
from jtransforms.tensors.tensor import Tensor, wrap

F = TypeVar("F", bound=Callable[..., Any])


def _is_data(leaf: Any) -> bool:
    return isinstance(leaf, (Tensor, jax.Array))


def flatten_entries(entries: Iterable[Any]) -> tuple[list[Any], trees.Structure]:
    """Flatten a tuple. An entry without tensors is one leaf, so that it stays the same object."""
    leaves, structures = [], []
    for entry in entries:
        found, structure = trees.flatten(entry)
        is_opened = any(map(_is_data, found))
        leaves += found if is_opened else [entry]
        structures.append(structure if is_opened else None)
    return leaves, (tuple, None, tuple(structures))


def _checked(name: str, tensors: tuple[Any, ...]) -> tuple[Any, ...]:
    for position, tensor in enumerate(tensors):
        if tensor is not None and not isinstance(tensor, Tensor):
            raise TypeError(
                f"{name} takes only tensors, but argument {position} is of type "
                f"{type(tensor).__name__}. Keep other values as attributes of ctx."
            )
    return tensors


class FunctionCtx:
    """Carries tensors, and any attribute that you set, from `forward` to `backward` and `jvp`."""

    # Only the user's attributes are in `__dict__`.
    __slots__ = (
        "__dict__",
        "_constants",
        "_dirty",
        "_for_forward",
        "_materialize",
        "_saved",
        "needs_input_grad",
    )

    def __init__(self, needs_input_grad: tuple[bool, ...]) -> None:
        #: For each argument of `forward`, whether its gradient is wanted.
        self.needs_input_grad = needs_input_grad
        self._saved: tuple[Any, ...] = ()
        self._for_forward: tuple[Any, ...] = ()
        self._dirty: tuple[Tensor, ...] = ()
        self._constants: tuple[Tensor, ...] = ()
        self._materialize = True

    @property
    def saved_tensors(self) -> tuple[Any, ...]:
        """What `save_for_backward` was given; in `jvp`, what `save_for_forward` was, if anything."""
        return self._saved

    def save_for_backward(self, *tensors: Tensor | None) -> None:
        """Keep the present values of tensors for `backward`."""
        self._saved = _checked("save_for_backward", tensors)

    def save_for_forward(self, *tensors: Tensor | None) -> None:
        """Keep the present values of tensors for `jvp`."""
        self._for_forward = _checked("save_for_forward", tensors)

    def mark_dirty(self, *tensors: Tensor) -> None:
        """Declare the inputs that `forward` changed in place. It must return them."""
        self._dirty = _checked("mark_dirty", tensors)

    def mark_non_differentiable(self, *tensors: Tensor) -> None:
        """Declare outputs that are constants to every derivative."""
        self._constants = _checked("mark_non_differentiable", tensors)

    def set_materialize_grads(self, value: bool) -> None:
        """Choose between zeros (the default) and `None` for an absent gradient or tangent."""
        self._materialize = value

    def _contents(self) -> tuple[Any, ...]:
        return self._saved, self._for_forward, *vars(self).values()

    def _restore(self, names: Iterable[str], contents: tuple[Any, ...]) -> None:
        self._saved, self._for_forward, *attributes = contents
        vars(self).update(dict(zip(names, attributes, strict=True)))


class Leaf(NamedTuple):
    """One leaf of the arguments or the results of a call."""

    #: `None` for anything but a tensor.
    spec: Spec | None
    differentiable: bool


@dataclass(slots=True)
class Side:
    """The arguments or the results of a call, without their values."""

    leaves: list[Leaf]
    #: That of a tuple, with an entry for each argument or result.
    structure: trees.Structure

    @property
    def entries(self) -> tuple[trees.Structure, ...]:
        """The structure of each argument or result."""
        assert self.structure is not None
        return self.structure[2]

    def any_by_entry(self, flags: Sequence[bool]) -> tuple[bool, ...]:
        """Turn a flag for each differentiable leaf into a flag for each entry."""
        given = iter(flags)
        by_leaf = iter([leaf.differentiable and next(given) for leaf in self.leaves])
        return tuple(
            any([next(by_leaf) for _ in range(trees.leaf_count(entry))]) for entry in self.entries
        )

    def present(
        self, derivatives: Values, materialize: bool, is_gradient: bool = True
    ) -> tuple[Any, ...]:
        """Arrange the derivatives of the differentiable leaves as the user's method takes them."""
        given = iter(derivatives)
        tensors = []
        for spec, differentiable in self.leaves:
            value = next(given) if differentiable else None
            if (
                value is None
                and spec is not None
                and materialize
                and (is_gradient or differentiable)
            ):
                value = values.zeros_like(spec)
            tensors.append(None if value is None else wrap(value))
        arranged: tuple[Any, ...] = trees.unflatten(self.structure, tensors)
        return arranged

    def collect(self, name: str, what: str, returned: Any) -> list[Value]:
        """Undo `present` for what the user's method returned, and check it."""
        count = len(self.entries)
        is_sequence = isinstance(returned, tuple) or (type(returned) is list and count > 1)
        items = tuple(returned) if is_sequence else (returned,)
        if len(items) < count or any(item is not None for item in items[count:]):
            raise RuntimeError(
                f"{name} returned an incorrect number of values (expected {count}, got "
                f"{len(items)}). Return one for each {what} of forward, with None where there is none."
            )
        found, leaves = [], iter(self.leaves)
        for position, (item, entry) in enumerate(zip(items, self.entries, strict=False)):
            where = f"{name}: the value for {what} {position}"
            parts = trees.flatten_like(item, entry, prefix=item is None)
            if parts is None:
                raise RuntimeError(f"{where} must have the structure {trees.describe(entry)}")
            for part in parts:
                spec, differentiable = next(leaves)
                if spec is None and part is not None:
                    raise RuntimeError(f"{where} must be None, since that {what} is not a tensor")
                if spec is not None and differentiable:
                    found.append(None if part is None else _fitted(where, part, spec, what))
        return found


def _fitted(where: str, derivative: Any, spec: Spec, what: str) -> Value:
    tensor = convert.as_array_like(derivative)
    if type(tensor) is not Tensor:
        raise TypeError(f"{where} must be a tensor or None, got {type(derivative).__name__}")
    value, shape = access.read(tensor), tensor._layout.shape
    trailing = zip(reversed(spec.shape), reversed(shape), strict=False)
    is_broadcast = len(shape) >= spec.ndim and all(n in (1, full) for n, full in trailing)
    if shape != spec.shape and not (what == "input" and is_broadcast):
        raise RuntimeError(f"{where} has shape {shape}, but that {what} has shape {spec.shape}")
    return values.cast(values.sum_to_shape(value, spec.shape), spec.dtype)


class _Slot(NamedTuple):
    """Marks the place of a saved value among the contents of a `ctx`."""

    is_tensor: bool
    #: Whether it came from the caller, who would expect a write to it to be seen.
    is_input: bool


class _Parts(NamedTuple):
    """An instance of a subclass of `Tensor`, taken apart so that its values can be saved."""

    kind: Any
    rest: Any
    parts: Any


def _taken_apart(item: Any) -> Any:
    def parts(leaf: Any) -> Any:
        is_subclass = isinstance(leaf, Tensor) and type(leaf) is not Tensor
        return _Parts(type(leaf), *leaf._parts()[::-1]) if is_subclass else leaf

    leaves = trees.flatten(item)[0]
    return item if all(parts(leaf) is leaf for leaf in leaves) else trees.tree_map(parts, item)


def _put_together(item: Any) -> Any:
    if type(item) is _Parts:
        return item.kind._from_parts(item.parts, item.rest)
    found = trees.children_of(item) if any(map(_is_data, trees.flatten(item)[0])) else None
    return trees.assemble(type(item), found[0], [*map(_put_together, found[1])]) if found else item


class UserRule:
    """The `backward` and `jvp` of one call of a `Function`, as a rule on values."""

    def __init__(self, function: Any, inputs: Side, outputs: Side) -> None:
        self.function, self.inputs, self.outputs = function, inputs, outputs

    def pack(
        self, ctx: FunctionCtx, value_of: Callable[[Tensor], Value], given: set[Storage]
    ) -> list[Value]:
        """Remember the plain contents of `ctx`, and return the tensors and arrays as values.

        `given` holds the storages of the call's inputs.
        """
        leaves, self.structure = flatten_entries(map(_taken_apart, ctx._contents()))
        self.names, self.materialize = tuple(vars(ctx)), ctx._materialize
        self.template = [
            _Slot(isinstance(leaf, Tensor), getattr(leaf, "_storage", None) in given)
            if _is_data(leaf)
            else leaf
            for leaf in leaves
        ]
        return [
            value_of(leaf) if slot.is_tensor else leaf
            for leaf, slot in zip(leaves, self.template, strict=True)
            if type(slot) is _Slot
        ]

    @contextlib.contextmanager
    def _context(self, saved: Values, wanted: Sequence[bool]) -> Iterator[FunctionCtx]:
        given = iter(saved)
        leaves: list[Any] = [
            leaf
            if type(leaf) is not _Slot
            else wrap(next(given))
            if leaf.is_tensor
            else next(given)
            for leaf in self.template
        ]
        ctx = FunctionCtx(self.inputs.any_by_entry(wanted))
        ctx._restore(self.names, _put_together(trees.unflatten(self.structure, leaves)))
        yield ctx
        for slot, leaf in zip(self.template, leaves, strict=True):
            if type(slot) is _Slot and slot.is_input and access.locate(leaf).version:
                raise RuntimeError(
                    f"{self.function.__name__}: a derivative wrote to a saved input of shape "
                    f"{tuple(leaf.shape)}, but ctx holds only a copy of it. Write to a clone, or "
                    "return the value as that input's gradient."
                )

    def backward(self, saved: Values, cotangents: Values, wanted: Mask) -> Values:
        """Return a cotangent, or `None`, for each differentiable input."""
        function = self.function
        method = function.backward if function.defines("backward") else function.vjp
        given = self.outputs.present(cotangents, self.materialize)
        with self._context(saved, wanted) as ctx:
            returned = method(ctx, *given)
        return self.inputs.collect(f"{function.__name__}.backward", "input", returned)

    def jvp(self, saved: Values, tangents: Values) -> Values:
        """Return a tangent, or `None`, for each differentiable output."""
        with self._context(saved, [tangent is not None for tangent in tangents]) as ctx:
            ctx._saved = ctx._for_forward or ctx._saved
            returned = self.function.jvp(
                ctx, *self.inputs.present(tangents, self.materialize, False)
            )
        return self.outputs.collect(f"{self.function.__name__}.jvp", "output", returned)


@dataclass(slots=True)
class _Refusal:
    name: str

    def backward(self, *given: Any) -> NoReturn:
        raise RuntimeError(
            f"cannot differentiate twice through {self.name}, which is marked with "
            "@once_differentiable. Write it with differentiable operators, and remove the mark."
        )

    jvp = backward


def once_differentiable(backward: F) -> F:
    """Mark a `backward` that cannot be differentiated, so that trying raises instead of giving 0."""

    @functools.wraps(backward)
    def guarded(ctx: FunctionCtx, *cotangents: Any) -> Any:
        sources: list[Value] = []

        def detached(leaf: Any) -> Any:
            if type(leaf) is not Tensor or not has_derivative(value := access.read(leaf)):
                return leaf
            sources.append(value)
            return wrap(history.detach(value))

        cotangents = trees.tree_map(detached, cotangents)
        leaves, structure = flatten_entries(ctx._contents())
        ctx._restore(vars(ctx), trees.unflatten(structure, list(map(detached, leaves))))
        with grad_mode(False):
            leaves, structure = trees.flatten(backward(ctx, *cotangents))
        for position, leaf in enumerate(map(convert.as_array_like, leaves)):
            if type(leaf) is Tensor and has_derivative(value := history.detach(access.read(leaf))):
                rule = _Refusal(backward.__qualname__)
                leaves[position] = wrap(with_rule(rule, sources, [value], ())[0])
        return trees.unflatten(structure, leaves)

    return cast(F, guarded)
