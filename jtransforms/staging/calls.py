"""A function of pytrees of tensors as a program: its results, their aliasing, and its effects."""

from __future__ import annotations

import collections
import functools
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

from jtransforms.base.types import Value
from jtransforms.core.state import state
from jtransforms.staging.assumptions import Call
from jtransforms.staging.encoding import Decoder, Encoder, Form
from jtransforms.staging.inputs import Inputs
from jtransforms.staging.program import Program
from jtransforms.tensors import access, trees, viewing
from jtransforms.tensors.layout import Layout, overlaps_itself, preserved_strides
from jtransforms.tensors.storage import Storage
from jtransforms.tensors.tensor import Tensor, wrap
from jtransforms.xla.tracing import is_tracing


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
    #: Whether the call reshapes or refills no argument, and the values of new storages are all it needs.
    only_results: bool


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


def trace(name: str, func: Callable[..., Any], form: Form, inputs: Inputs, checks: bool) -> Program:
    """Trace a function on the `(args, kwargs)` that `form` describes."""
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
        region = state.region
        outside = list(region.stand_ins.values())
        encoder = Encoder(is_input=False)
        encoder.know(arguments)
        for storage in outside:
            encoder.position(storage)
        forms = encoder.tree(result), [(i, encoder.tree(container)) for i, container in refilled]
        rebound = [(i, encoder.view(arguments[i])) for i in changed]
        grown = [(i, encoder.position(_successor(s))) for i, s in enumerate(outside) if s.moved]
        made = list(encoder.storages)[len(outside) :]
        only_results = not (rebound or refilled or grown or encoder.values)
        effects.append(
            _Effects(forms[0], [s.layout for s in made], rebound, forms[1], grown, only_results)
        )
        return [*map(access.contents, made), *encoder.values]

    program = Program(name, function, inputs, checks)
    (program.notes,) = effects
    return program


def _successor(storage: Storage) -> Storage:
    while storage.moved is not None:
        storage = storage.moved[0]
    return storage


def call(program: Program, bound: Call, encoder: Encoder, **options: Any) -> Any:
    """Run a program from `trace`, with its effects on the encoded arguments. See `Program.run`."""
    effects: _Effects = program.notes
    for position, _ in effects.rebound:
        viewing.check_rebindable(program.name, encoder.tensors[position])
    return program.run(bound, functools.partial(_finish, program, bound, encoder), **options)


def _finish(program: Program, bound: Call, encoder: Encoder, results: list[Value]) -> Any:
    effects: _Effects = program.notes
    is_eager = not (state.levels or state.region) and not is_tracing()
    exclusive = program.exclusive if is_eager else ()
    made = [
        Storage(value, layout, form in exclusive, is_eager)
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
