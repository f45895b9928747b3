"""Repeats an eager call of a plain program, without encoding its arguments again."""

from __future__ import annotations

from typing import Any, NamedTuple

from jtransforms.base import atomic
from jtransforms.base.types import Value
from jtransforms.core import checks
from jtransforms.core.state import settings, state
from jtransforms.dispatch.shortcuts import describe
from jtransforms.staging.assumptions import Assumption, Call, Scripted
from jtransforms.staging.decoding import Decoder
from jtransforms.staging.heap import Heap
from jtransforms.staging.packing import Packer
from jtransforms.staging.program import Program
from jtransforms.tensors.storage import Storage
from jtransforms.tensors.tensor import Tensor, handle
from jtransforms.xla.meshes import has_many_devices
from jtransforms.xla.placement import has_many_places, jax_default
from jtransforms.xla.tracing import is_tracing

_MOST_ENTRIES = 256


class _Entry(NamedTuple):
    program: Program
    heap: Heap
    #: The other assumptions, less the script: the key has the arguments that it would check.
    assumptions: list[Assumption]


def _key(
    args: tuple[Any, ...], kwargs: dict[str, Any], tensors: list[Tensor], given: list[Value]
) -> Any:
    key = [settings(), not kwargs]
    is_simple = describe((args, kwargs) if kwargs else args, key, tensors, given)
    for tensor in tensors:
        if (
            tensor._gate
            or tensor.__dict__
            or tensor._chain
            or tensor._layout is not tensor._storage.layout
        ):
            return None
    return tuple(key) if is_simple else None


class DirectCalls:
    """The programs of one function that take whole tensors, and change nothing but tensors' contents."""

    def __init__(self) -> None:
        self._entries: dict[Any, _Entry] = {}

    def remember(self, args: tuple[Any, ...], kwargs: dict[str, Any], program: Program) -> None:
        """Note the program of a call that has just run, if later ones like it can go direct."""
        if not (program.is_plain and program.notes.only_results) or state.levels:
            return
        tensors: list[Tensor] = []
        if (key := _key(args, kwargs, tensors, [])) is None or is_tracing() or has_many_devices():
            return
        if has_many_places() and any(home != jax_default() for _, home in program.notes.homes):
            return
        if len({tensor._storage for tensor in tensors}) == len(tensors):
            if len(self._entries) >= _MOST_ENTRIES:
                self._entries.clear()
            others = [x for x in program.assumptions[1:] if type(x) is not Scripted]
            self._entries[key] = _Entry(program, program.notes.heap, others)

    def call(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        """Return the function's result, or `NotImplemented` to leave the call to the usual path."""
        if not self._entries or state.levels or is_tracing():
            return NotImplemented
        tensors: list[Tensor] = []
        given: list[Value] = []
        with atomic.lock:
            if (entry := self._entries.get(_key(args, kwargs, tensors, given))) is None:
                return NotImplemented
            (program, heap, assumptions), storages = entry, [tensor._storage for tensor in tensors]
            if program.escaped or len(set(storages)) < len(storages) or not heap.holds():
                return NotImplemented
            if assumptions:
                call = Call(storages, Packer(given))
                for assumption in assumptions:
                    if not assumption.holds(call):
                        return NotImplemented
                given = call.packer.leaves

            def store(outputs: list[Value]) -> list[Value]:
                for position, output in program.writes.items():
                    storages[position].replace(outputs[output], owned=True)
                return outputs

            if program.writes:
                outputs = program.execute(storages, given, store)
            else:
                outputs = program.executable.compiled()(*given)
        effects = program.notes
        if effects.result == len(storages):
            result = handle(Storage(outputs[0], effects.layouts[0], True, True), effects.layouts[0])
        else:
            storages += [
                Storage(*pair, True, True) for pair in zip(outputs, effects.layouts, strict=False)
            ]
            result = Decoder(storages, (), (), tensors).tree(effects.result)
        if program.fault is not None:
            checks.raise_fault(outputs[program.fault])
        return result
