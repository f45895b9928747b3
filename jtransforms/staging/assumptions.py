"""What a trace took for granted. A program serves a later call only if all of it still holds."""

from __future__ import annotations

from collections.abc import Callable, Hashable
from typing import Any, NamedTuple, Protocol

import numpy as np

from jtransforms.core.checks import passes
from jtransforms.core.primitive import Wrapper, is_concrete
from jtransforms.staging import regions
from jtransforms.staging.packing import Form, Packer
from jtransforms.tensors import access, facts
from jtransforms.tensors.storage import Storage


class Call(NamedTuple):
    """The storages of one call, explicit and then captured, and the arrays inside all its inputs."""

    storages: list[Storage]
    packer: Packer


class Assumption(Protocol):
    """One thing that a trace depends on, beside the shapes and static arguments in its key."""

    def holds(self, call: Call) -> bool:
        """Return whether it is true of a call."""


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
        storage = access.resolve(self.storage)
        if self.position is not None:
            return storage is call.storages[self.position]
        value = storage.value
        has_escaped = isinstance(value, Wrapper) and not (value.is_alive or value.outlives_level)
        if has_escaped or call.packer.pack(value) != self.form:
            return False
        call.storages.append(storage)
        return True


class Unaliased(NamedTuple):
    """No captured storage has turned up among the explicit ones, unless it was there before."""

    def holds(self, call: Call) -> bool:
        return len(set(call.storages)) == len(call.storages)


class Passes(NamedTuple):
    """An array passes a check, which the host makes so that no call waits for a verdict.

    A call that fails it gets another trace, which makes the check in its place among the writes.
    """

    place: int
    is_bad: Callable[[Any], Any]

    def holds(self, call: Call) -> bool:
        array = call.packer.leaves[self.place]
        return is_concrete(array) and passes(np.asarray(array), self.is_bad)


class Fact(NamedTuple):
    """A summary of some arrays' contents is what it was. See `facts.observe`."""

    summary: Callable[..., Hashable]
    #: Each argument of `summary`: a position among the program's arrays, or else a value.
    sources: list[Any]
    fact: Hashable

    def holds(self, call: Call) -> bool:
        values = [call.packer.leaves[x] if type(x) is int else x for x in self.sources]
        return bool(facts.observe(self.summary, *values) == self.fact)


class StartsAt(NamedTuple):
    """A storage begins at the byte that the trace's storage offsets count from."""

    position: int
    start: int | None

    def holds(self, call: Call) -> bool:
        return call.storages[self.position].start() == self.start
