"""The shortcut of a compiled function: it runs a plain program, without encoding the arguments again."""

from __future__ import annotations

import functools
import operator
from typing import Any

from jtransforms.base import atomic
from jtransforms.base.types import Value
from jtransforms.core import checks
from jtransforms.core.state import settings, state
from jtransforms.dispatch.shortcuts import Shortcuts
from jtransforms.staging.assumptions import Assumption, Call, Scripted
from jtransforms.staging.decoding import Decoder
from jtransforms.staging.packing import Packer
from jtransforms.staging.program import Program
from jtransforms.tensors.storage import Storage
from jtransforms.tensors.tensor import Tensor, handle
from jtransforms.xla.meshes import has_many_devices
from jtransforms.xla.placement import has_many_places, jax_default

_VALUE = operator.attrgetter("value")


def remember(shortcuts: Shortcuts, args: Any, kwargs: dict[str, Any], program: Program) -> None:
    """Note the shortcut of a call that has just run, if it took whole tensors and changed only contents."""
    if not (program.is_plain and program.notes.only_results) or state.levels or has_many_devices():
        return
    if has_many_places() and any(home != jax_default() for _, home in program.notes.homes):
        return
    _, key, tensors, _ = shortcuts.find(args, kwargs, settings(), True)
    is_whole = all(x._layout is x._storage.layout and not (x._gate or x._chain) for x in tensors)
    if key is not None and is_whole and _own_storages(tensors) is not None:
        # The key has the arguments that the script would check.
        others = [x for x in program.assumptions[1:] if type(x) is not Scripted]
        shortcuts.keep(key, functools.partial(_run, program, others))


def _own_storages(tensors: list[Tensor]) -> list[Storage] | None:
    """Return the tensors' storages, unless two share one, or one has attributes."""
    storages = [tensor._storage for tensor in tensors if not tensor.__dict__]
    return storages if len(set(storages)) == len(tensors) else None


def _run(
    program: Program, assumptions: list[Assumption], tensors: list[Tensor], given: list[Value]
) -> Any:
    effects = program.notes
    with atomic.lock:
        if (storages := _own_storages(tensors)) is None or program.escaped:
            return NotImplemented
        # Another thread may have written since the arrays were collected.
        is_current = all(map(operator.is_, given, map(_VALUE, storages)))
        if not (is_current and effects.heap.holds()):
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
    if effects.result == len(storages):
        result = handle(Storage(outputs[0], effects.layouts[0], True, True), effects.layouts[0])
    else:
        made = [Storage(*pair, True, True) for pair in zip(outputs, effects.layouts, strict=False)]
        result = Decoder(storages + made, (), (), tensors).tree(effects.result)
    if program.fault is not None:
        checks.raise_fault(outputs[program.fault])
    return result
