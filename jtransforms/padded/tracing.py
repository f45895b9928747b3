"""Traces one call of an operator, with JAX's symbols in place of its run-time sizes."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from jtransforms.base import atomic
from jtransforms.base.types import Shape, Value
from jtransforms.core.primitive import Primitive
from jtransforms.core.state import state
from jtransforms.dispatch.operator import Operator
from jtransforms.staging.regions import Region
from jtransforms.tensors import access, trees
from jtransforms.tensors.layout import dense_strides, memory_order
from jtransforms.tensors.padded import parts_of
from jtransforms.tensors.storage import Storage
from jtransforms.tensors.tensor import Tensor, wrap
from jtransforms.tensors.views import kinds as views
from jtransforms.xla.padding import Unpaddable
from jtransforms.xla.sealing import traced
from jtransforms.xla.sizes import is_static, reshape_keeps_padding
from jtransforms.xla.tracing import x64

#: How many times one operator may draw from a generator.
MOST_DRAWS = 4


class Product(NamedTuple):
    """A size, as an integer times some of a call's counts, which are given by position."""

    factor: int
    counts: tuple[int, ...] = ()

    def given(self, lengths: Sequence[Any]) -> Any:
        """Return the size for some numbers or symbols as the counts."""
        return math.prod([lengths[count] for count in self.counts], start=self.factor)


class Input(NamedTuple):
    """A tensor among a call's arguments."""

    sizes: tuple[Product, ...]
    dtype: np.dtype[Any]
    #: Its dimensions, from the outermost in memory to the innermost.
    order: Shape
    is_number: bool
    #: Which of "grad" and "jvp" track it.
    modes: frozenset[str] = frozenset()

    def shape(self, lengths: Sequence[Any]) -> Shape:
        return tuple(size.given(lengths) for size in self.sizes)


class Form(NamedTuple):
    """A call without its values."""

    op: Operator
    #: `arguments.filled(tensors, size_of)` gives the positional and the named ones.
    arguments: Any
    inputs: tuple[Input, ...]
    settings: Any


class Result(NamedTuple):
    """A tensor that a call gave."""

    shape: Shape
    order: Shape
    #: The position of the input that it is, or is a view of.
    source: int | None
    is_source: bool
    #: For a view, whether the same view of the padded input has the real entries first.
    keeps_padding: bool
    #: The dimensions whose sizes the operator computed from contents.
    counted: Shape


class Outputs(NamedTuple):
    """What a traced call computes."""

    results: list[Value]
    #: The sizes of each result.
    counts: list[list[Value]]
    #: Each input afterwards.
    inputs: list[Value]
    #: For each check, a number for its message, or `checks.PASSED`.
    failures: list[Value]


class Trace(NamedTuple):
    """One call, for some numbers or symbols as its counts."""

    #: Takes the keys for its draws and then the inputs, and gives flat `Outputs`.
    jaxpr: Any
    outputs: Any
    structure: trees.Structure
    #: A `Result` for each tensor, and anything else as it is.
    leaves: list[Any]
    written: tuple[int, ...]
    errors: list[tuple[type[Exception], str]]
    draws: int
    warnings: list[str]

    @property
    def results(self) -> list[Result]:
        return [leaf for leaf in self.leaves if type(leaf) is Result]


class _Symbolic(Region):
    """Hands an operator's checks, draws and warnings to the caller, under whose levels they belong."""

    is_symbolic = True

    def __init__(self, form: Form, keys: Sequence[Value], arrays: Sequence[Value]) -> None:
        super().__init__(form.op.name)
        self.modes_of = {id(x): given.modes for x, given in zip(arrays, form.inputs, strict=True)}
        self.modes = frozenset[str]().union(*self.modes_of.values())
        self.keys = list(keys)
        self.failures: list[tuple[Value, type[Exception], str]] = []
        self.warnings: list[str] = []

    def replacement(self, op: Primitive) -> Primitive:
        """Return the primitive to run in place of one whose rules JAX does not know."""
        if not self.modes or (op.linear and "jvp" in self.modes):
            return op
        if op.restated_as is None:
            raise Unpaddable(f"only the rules of {op.name} know its derivative")
        return op.restated_as

    def stand_in(self, storage: Storage) -> Storage:
        raise Unpaddable(f"{self.name} uses a tensor that is not among its arguments")


def _keeps_padding(view: Tensor) -> bool:
    layout = view._storage.layout
    for step in view._chain:
        after = step.layout_after(layout)
        if step.view is views.reshape:
            is_kept = reshape_keeps_padding(layout.shape, after.shape)
        elif step.view is views.window:
            cut = [layout.shape[each.dim] for each in step.static["cuts"]]
            is_kept = is_static(cut) or all(type(start) is int for start in step.state)
        else:
            is_kept = step.view is not views.strided
        if not is_kept:
            return False
        layout = after
    return True


def _described(leaf: Any, tensors: Sequence[Tensor]) -> Any:
    if not isinstance(leaf, Tensor):
        return leaf
    full, extents = parts_of(leaf)
    source = next((i for i, x in enumerate(tensors) if x._storage is full._storage), None)
    return Result(
        full._layout.shape,
        memory_order(full._layout.strides),
        source,
        source is not None and leaf is tensors[source],
        source is not None and leaf is full and _keeps_padding(full),
        tuple(dim for dim, extent in enumerate(extents) if extent is not None),
    )


def _sizes_of(full: Tensor, extents: Sequence[Any]) -> list[Value]:
    return [x.value if x else jnp.asarray(n) for x, n in zip(extents, full.shape, strict=True)]


def _apart(action: Callable[[], Any]) -> Any:
    """Call a function as if no transform were running."""
    fields = vars(state).copy()

    def apart() -> Any:
        vars(state).clear()
        state.autocast = fields.get("autocast")
        return action()

    def restore() -> None:
        vars(state).clear()
        vars(state).update(fields)

    return atomic.restoring(apart, restore)


def trace(form: Form, lengths: Sequence[Any]) -> Trace:
    """Trace a call, with a number or a symbol for each of its counts."""
    found: list[Any] = []

    def call(keys: list[Value], arrays: list[Value]) -> Outputs:
        with _Symbolic(form, keys, arrays) as region:
            tensors = []
            for array, given in zip(arrays, form.inputs, strict=True):
                tensors.append(wrap(array, dense_strides(array.shape, given.order)))
                tensors[-1]._storage.is_number = given.is_number
            args, kwargs = form.arguments.filled(tensors, lambda size: size.given(lengths))
            leaves, structure = trees.flatten(form.op.function(*args, **kwargs))
            if any(x._layout.shape != y.shape for x, y in zip(tensors, arrays, strict=True)):
                raise Unpaddable(f"{form.op.name} changes the shape of its argument")
            results = [parts_of(leaf) for leaf in leaves if isinstance(leaf, Tensor)]
            found[:] = (
                structure,
                [_described(leaf, tensors) for leaf in leaves],
                tuple(i for i, x in enumerate(tensors) if x._storage.version),
                [failure[1:] for failure in region.failures],
                MOST_DRAWS - len(region.keys),
                region.warnings,
            )
            return Outputs(
                [access.read(full) for full, _ in results],
                [_sizes_of(*result) for result in results],
                list(map(access.read, tensors)),
                [failure[0] for failure in region.failures],
            )

    keys = [jax.ShapeDtypeStruct((2,), np.uint32)] * MOST_DRAWS
    arrays = [jax.ShapeDtypeStruct(given.shape(lengths), given.dtype) for given in form.inputs]
    with x64(), jax.core.eval_context():
        closed, outputs = _apart(lambda: traced(call, keys, arrays))
    return Trace(closed, outputs, *found)
