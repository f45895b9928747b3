"""Repeats an eager call of a self-contained program, without encoding its arguments again."""

from __future__ import annotations

from typing import Any

from jtransforms.base.atomic import lock
from jtransforms.base.types import Value
from jtransforms.core import checks
from jtransforms.core.state import settings, state
from jtransforms.dispatch.shortcuts import describe
from jtransforms.staging.assumptions import Assumption, Call, Scripted
from jtransforms.staging.decoding import Decoder
from jtransforms.staging.packing import Packer
from jtransforms.staging.program import Program
from jtransforms.tensors.storage import Storage
from jtransforms.tensors.tensor import Tensor, handle
from jtransforms.xla.meshes import has_many_devices
from jtransforms.xla.tracing import is_tracing

_MOST_ENTRIES = 256


class DirectCalls:
    """The programs of one function that capture nothing, and change no argument's metadata."""

    def __init__(self) -> None:
        self._programs: dict[tuple[Any, ...], tuple[Program, list[Assumption]]] = {}

    @staticmethod
    def _key(
        args: tuple[Any, ...], kwargs: dict[str, Any], tensors: list[Tensor], given: list[Value]
    ) -> tuple[Any, ...] | None:
        if state.levels or is_tracing():
            return None
        key = [*settings()]
        is_simple = describe((args, kwargs) if kwargs else args, key, tensors, given)
        if not is_simple or len({tensor._storage for tensor in tensors}) < len(tensors):
            return None
        return (*key, not kwargs)

    def remember(self, args: tuple[Any, ...], kwargs: dict[str, Any], program: Program) -> None:
        """Note the program of a call that has just run, if later ones like it can go direct."""
        if (
            program.is_self_contained
            and program.notes.only_results
            and not program.answers
            and not has_many_devices()
        ):
            if len(self._programs) >= _MOST_ENTRIES:
                self._programs.clear()
            if (key := self._key(args, kwargs, [], [])) is not None:
                # The key has the arguments that a script would check.
                self._programs[key] = (
                    program,
                    [x for x in program.assumptions if type(x) is not Scripted],
                )

    def call(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        """Return the function's result, or `NotImplemented` to leave the call to the usual path."""
        tensors: list[Tensor] = []
        given: list[Value] = []

        def store(outputs: list[Value]) -> list[Value]:
            for position, output in program.writes.items():
                storages[position].replace(outputs[output], owned=True)
            return outputs

        with lock:
            key = self._key(args, kwargs, tensors, given) if self._programs else None
            if (found := self._programs.get(key)) is None or found[0].escaped:  # type: ignore[arg-type]
                return NotImplemented
            (program, assumptions), storages = found, [tensor._storage for tensor in tensors]
            call: Any = Call(storages, Packer(given)) if len(assumptions) > 1 else None
            for assumption in assumptions:  # the first is the heap, which needs no call
                if not assumption.holds(call):
                    return NotImplemented
            outputs, effects = program.execute(storages, given, store), program.notes
        made = [
            Storage(x, layout, True, True)
            for x, layout in zip(outputs, effects.layouts, strict=False)
        ]
        if effects.result == len(tensors):
            result = handle(made[0], made[0].layout)
        else:
            result = Decoder(storages + made, (), (), tensors).tree(effects.result)
        if program.fault is not None:
            checks.raise_fault(outputs[program.fault])
        return result
