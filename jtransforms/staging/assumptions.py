"""What a trace took for granted. A program serves a later call only if all of it still holds."""

from __future__ import annotations

from collections.abc import Callable, Hashable, Sequence
from typing import Any, NamedTuple, Protocol

import numpy as np

from jtransforms.core.checks import passes
from jtransforms.core.primitive import Wrapper, is_concrete
from jtransforms.staging import regions
from jtransforms.staging.packing import Form, Packer
from jtransforms.tensors import access, facts
from jtransforms.tensors.storage import Storage
from jtransforms.tensors.symbols import Changed, Script
from jtransforms.xla.placement import sole_device


class Call:
    """One call of a program, which its assumptions complete."""

    __slots__ = ("arguments", "fed", "hosts", "packer", "storages", "undo")

    def __init__(self, storages: list[Storage], packer: Packer, arguments: Any = None) -> None:
        #: The explicit ones, and then the captured ones.
        self.storages = storages
        #: Has the arrays inside all inputs.
        self.packer = packer
        #: The `encoding.Arguments`.
        self.arguments = arguments
        #: The slots of the script, and the storage that it made for each of the trace's feeds.
        self.hosts: Sequence[Any] = ()
        self.fed: dict[Storage, Storage] = {}
        #: What takes back the script's draws, the last entry first.
        self.undo: list[Callable[[], object]] = []

    def abandon(self) -> None:
        """Leave no trace of the call."""
        while self.undo:
            self.undo.pop()()


class Assumption(Protocol):
    """One thing that a trace depends on, beside the shapes and static arguments in its key."""

    def holds(self, call: Call) -> bool:
        """Return whether it is true of a call."""

    def reason(self, call: Call) -> str:
        """Say what is different in a call of which it is not true."""


class Scripted(NamedTuple):
    """The call's Python values pass the guards of the script, which computes the rest from them."""

    script: Script

    def holds(self, call: Call) -> bool:
        return not self.reason(call)

    def reason(self, call: Call) -> str:
        try:
            call.hosts = hosts = self.script.run(call.arguments.hosts, call.undo)
        except Exception as error:  # the function would have taken another path, or raised
            return str(error) if type(error) is Changed else f"its arithmetic raised {error!r}"
        call.fed = {storage: hosts[slot] for storage, slot in self.script.feeds.items()}
        return ""


class Apart(NamedTuple):
    """No argument is an object that the function also reaches, where a twin would not do for it."""

    ids: frozenset[int]

    def holds(self, call: Call) -> bool:
        given = call.arguments
        return self.ids.isdisjoint(map(id, (*given.tensors, *given.objects, *given.hosts)))

    def reason(self, call: Call) -> str:
        return "an argument is also among the objects that it reaches"


class Unchanged(NamedTuple):
    """Python state looks as it did after the trace. See `regions.watch`."""

    key: Hashable
    look: Callable[[], object]
    seen: object

    def holds(self, call: Call) -> bool:
        if self.look() != self.seen:
            return False
        regions.watch(self.key, self.look)  # an enclosing trace depends on it too
        return True

    def reason(self, call: Call) -> str:
        return "a PyTorch tensor, or one of PyTorch's modes, changed"


class Captured(NamedTuple):
    """A storage that the function closes over is viewed and wrapped as it was. It joins the call."""

    storage: Storage
    layout_version: int
    form: Form = None
    #: Its position among the explicit storages, if it was one of them too.
    position: int | None = None

    def holds(self, call: Call) -> bool:
        if self.storage.layout_version != self.layout_version:
            return False
        storage = access.resolve(call.fed.get(self.storage, self.storage))
        if self.position is not None:
            return storage is call.storages[self.position]
        value = storage.value
        has_escaped = isinstance(value, Wrapper) and not (value.is_alive or value.outlives_level)
        if has_escaped or call.packer.pack(value) != self.form:
            return False
        call.storages.append(storage)
        return True

    def reason(self, call: Call) -> str:
        return f"a captured tensor of shape {self.storage.layout.shape} is viewed or tracked differently"


class Unaliased(NamedTuple):
    """No captured storage has turned up among the explicit ones, unless it was there before."""

    def holds(self, call: Call) -> bool:
        return len(set(call.storages)) == len(call.storages)

    def reason(self, call: Call) -> str:
        return "an argument shares memory with a captured tensor"


class Passes(NamedTuple):
    """An array passes a check, which the host makes so that no call waits for a verdict.

    A call that fails it gets another trace, which makes the check in its place among the writes.
    """

    place: int
    is_bad: Callable[[Any], Any]

    def holds(self, call: Call) -> bool:
        array = call.packer.leaves[self.place]
        return is_concrete(array) and passes(np.asarray(array), self.is_bad)

    def reason(self, call: Call) -> str:
        return "an index is out of range"


class Fact(NamedTuple):
    """A summary of some arrays' contents is what it was. See `facts.observe`."""

    summary: Callable[..., Hashable]
    #: Each argument of `summary`: a position among the program's arrays, or else a value.
    sources: list[Any]
    fact: Hashable

    def holds(self, call: Call) -> bool:
        values = [call.packer.leaves[x] if type(x) is int else x for x in self.sources]
        return bool(facts.observe(self.summary, *values) == self.fact)

    def reason(self, call: Call) -> str:
        return "the offsets or the lengths in an argument changed"


class StartsAt(NamedTuple):
    """A storage begins at the byte that the trace's storage offsets count from."""

    position: int
    start: int | None

    def holds(self, call: Call) -> bool:
        return call.storages[self.position].start() == self.start

    def reason(self, call: Call) -> str:
        return "the storage offset of an argument changed"


class Placed(NamedTuple):
    """Each storage is on the device that it was on."""

    devices: list[Any]

    def holds(self, call: Call) -> bool:
        return [sole_device(storage.home) for storage in call.storages] == self.devices

    def reason(self, call: Call) -> str:
        return "a tensor is on another device"
