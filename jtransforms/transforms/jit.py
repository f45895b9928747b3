"""`jit`: `jax.jit` around a pure function of storages, with the function's results and effects."""

from __future__ import annotations

import collections
import functools
import warnings
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, ParamSpec, TypeVar, overload

from jtransforms.core import access, trees, viewing
from jtransforms.core.errors import trim_traceback
from jtransforms.core.layout import Layout, overlaps_itself, preserved_strides
from jtransforms.core.state import EAGER, state, trace_state
from jtransforms.core.storage import Storage
from jtransforms.core.tensor import Tensor, wrap
from jtransforms.core.types import Value
from jtransforms.transforms.staging.encoding import Decoder, Encoder, Form
from jtransforms.transforms.staging.packing import can_stage
from jtransforms.transforms.staging.program import Bound, Inputs, Program, Programs
from jtransforms.transforms.vmap import name_of

P = ParamSpec("P")
R = TypeVar("R")

#: A function that has been traced this often is probably given a static argument that varies.
_STORM = 10


@dataclass(slots=True)
class _Effects:
    """How to rebuild a call's result, and its changes to the arguments, from a program's values."""

    result: Form
    #: The storages made inside, whose values come first among the program's results.
    layouts: list[Layout]
    #: The new view of each argument whose metadata changed, by position.
    rebound: list[tuple[int, Form]]
    #: The new contents of each list or dict that changed, by position.
    refilled: list[tuple[int, Form]]
    #: For each outside storage that grew, its position and that of its successor.
    grown: list[tuple[int, int]]


def _identity(tensor: Tensor) -> tuple[int, ...]:
    return id(tensor._storage), id(tensor._layout), id(tensor._gate)


def _entries(container: Any) -> list[Any]:
    return [*container, *container.values()] if isinstance(container, dict) else list(container)


def _compact_lone_views(tree: Any) -> None:
    """Give a view that is all that leaves of a new storage its own, so that XLA can drop the rest."""
    tensors = {id(tensor): tensor for tensor in trees.dense_tensors(tree)}.values()
    users = collections.Counter(map(access.locate, tensors))
    for tensor in tensors:
        storage, layout = access.locate(tensor), tensor._layout
        is_view = tensor._chain or tensor._gate is not None
        is_lone = users[storage] == 1 and not storage.external and storage is tensor._storage
        if is_view and is_lone and not overlaps_itself(layout.shape, layout.strides):
            viewing.rebind("jit", tensor, wrap(access.read(tensor), preserved_strides(layout)))


def _trace(
    name: str, func: Callable[..., Any], form: Form, inputs: Inputs, checks: bool
) -> Program:
    effects = []

    def function(storages: list[Storage], values: list[Value]) -> Sequence[Value]:
        decoder = Decoder(storages, values)
        args, kwargs = decoder.tree(form)
        arguments, containers = decoder.tensors, decoder.containers
        # The parts are held, so that their ids stay theirs.
        before = [(_identity(t), t._storage, t._layout, t._gate) for t in arguments]
        contents = list(map(_entries, containers))
        result = func(*args, **kwargs)

        changed = [i for i, tensor in enumerate(arguments) if _identity(tensor) != before[i][0]]
        refilled = [
            (i, container)
            for i, container in enumerate(containers)
            if list(map(id, _entries(container))) != list(map(id, contents[i]))
        ]
        _compact_lone_views([result, [arguments[i] for i in changed], refilled])
        region: Any = state.region
        outside = list(region.stand_ins.values())
        encoder = Encoder(is_input=False)
        encoder.know(arguments)
        for storage in outside:
            encoder.position(storage)
        forms = encoder.tree(result), [(i, encoder.tree(container)) for i, container in refilled]
        rebound = [(i, encoder.view(arguments[i])) for i in changed]
        grown = [(i, encoder.position(_successor(s))) for i, s in enumerate(outside) if s.moved]
        made = list(encoder.storages)[len(outside) :]
        effects.append(_Effects(forms[0], [s.layout for s in made], rebound, forms[1], grown))
        return [*map(access.contents, made), *encoder.values]

    program = Program(name, function, inputs, checks)
    (program.notes,) = effects
    return program


def _successor(storage: Storage) -> Storage:
    while storage.moved is not None:
        storage = storage.moved[0]
    return storage


def _call(program: Program, bound: Bound, encoder: Encoder) -> Any:
    effects: _Effects = program.notes
    for position, _ in effects.rebound:
        viewing.check_rebindable(program.name, encoder.tensors[position])
    results = program.run(bound)
    exclusive = program.exclusive if not state.levels and trace_state() == EAGER else ()
    made = [
        Storage(value, layout, form in exclusive)
        for value, layout, form in zip(results, effects.layouts, program.results, strict=False)
    ]
    decoder = Decoder(bound.storages + made, results[len(made) :], encoder.tensors)
    result = decoder.tree(effects.result)
    for position, form in effects.refilled:
        container, contents = encoder.containers[position], decoder.tree(form)
        container.clear()
        (container.update if isinstance(container, dict) else container.extend)(contents)
    for position, successor in effects.grown:
        viewing.forward_storage(decoder.storages[position], decoder.storages[successor])
    for position, form in effects.rebound:
        viewing.rebind(program.name, encoder.tensors[position], decoder.view(form))
    return result


def _inline(func: Callable[..., Any], encoder: Encoder, form: Form, args: Any, kwargs: Any) -> Any:
    """Call the function as it is, with the same conversion of arrays as a compiled call."""
    if len(encoder.tensors) > len({id(t) for t in trees.dense_tensors((args, kwargs))}):
        args, kwargs = _Reusing(encoder).tree(form)
    return func(*args, **kwargs)


class _Reusing(Decoder):
    """Decodes to the very tensors that were encoded."""

    def __init__(self, encoder: Encoder) -> None:
        super().__init__([], encoder.values, encoder.tensors)
        self._remaining = iter(encoder.tensors)

    def tree(self, form: Form) -> Any:
        is_tensor = type(form) is int or form[0] == "view"
        return next(self._remaining) if is_tensor else super().tree(form)


@overload
def jit(func: Callable[P, R], *, check_indices: bool = True) -> Callable[P, R]: ...
@overload
def jit(*, check_indices: bool = True) -> Callable[[Callable[P, R]], Callable[P, R]]: ...
def jit(func: Callable[..., Any] | None = None, *, check_indices: bool = True) -> Any:
    """Compile a function with XLA, keeping its results, its aliasing and its writes.

    The function is traced once for each combination of shapes, strides, aliasing, enclosing
    transforms and static arguments: those that are not tensors or arrays. Tensors that it closes
    over are read afresh, and written back, on each call.

    Args:
        func: The function. Without it, the result is a decorator.
        check_indices: Whether an index out of range raises, which makes a call with run-time
            indices wait for its result. If false, XLA clamps or drops such an index.
    """
    if func is None:
        return functools.partial(jit, check_indices=check_indices)
    name = f"jit({name_of(func)})"
    programs = Programs(name)

    def trace(form: Form, inputs: Inputs) -> Program:
        if programs.traces == _STORM:
            warnings.warn(
                f"{name} has been compiled {_STORM} times. Each new shape, and each new value of an "
                "argument that is not a tensor, compiles again: pass numbers that vary as tensors.",
                stacklevel=5,
            )
        return _trace(name, func, form, inputs, check_indices)

    @functools.wraps(func, updated=())
    def compiled(*args: Any, **kwargs: Any) -> Any:
        try:
            encoder = Encoder(is_input=True)
            form = encoder.tree((args, kwargs))
            region = state.region
            is_inside = region is not None and region.trace == trace_state() and check_indices
            if is_inside or not can_stage():
                return _inline(func, encoder, form, args, kwargs)
            inputs = Inputs(list(encoder.storages), encoder.values)
            key = form, region is None or region.checks
            return _call(*programs.get(key, inputs, lambda: trace(form, inputs)), encoder)
        except Exception as error:
            trim_traceback(error)
            raise

    return compiled
