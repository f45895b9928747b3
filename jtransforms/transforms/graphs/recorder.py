"""Watches one trace, and keeps it in both spellings for as long as both are possible."""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from typing import Any

import jax
from jax.extend.core import set_current_trace, take_current_trace

from jtransforms.base.types import Spec, Value
from jtransforms.core import checks
from jtransforms.core.primitive import Primitive, as_tuple
from jtransforms.core.state import state
from jtransforms.dispatch.operator import Operator
from jtransforms.dispatch.tags import READS_STRIDES
from jtransforms.staging import regions
from jtransforms.tensors import access
from jtransforms.tensors.storage import Storage
from jtransforms.tensors.tensor import Tensor, handle
from jtransforms.tensors.views import chain
from jtransforms.transforms.graphs.lowered import Lowered, mark
from jtransforms.transforms.graphs.written import Unspellable, Written
from jtransforms.xla.tracing import trace_state


class Recorder(regions.Region):
    """The region of a `make_fx`, and its `state.recorder`."""

    def __init__(self, name: str) -> None:
        super().__init__(name)
        #: `None` once the function has done something that only the lowered spelling can show.
        self.as_written: Written | None = None
        self.keep_views = True
        #: The value that each input and each captured storage started with.
        self.entering: dict[Storage, Value] = {}
        #: For each mutated storage, the input's position, or the captured tensor.
        self.mutated: list[int | Tensor] = []
        self._outside: dict[Storage, int | Tensor] = {}
        self._checks: list[Value] = []
        #: Those of the operators that the function itself called.
        self._tags: set[str] = set()
        self._writes = False
        self._is_inside_operator = False
        self._versions = 0
        self._levels = state.levels
        with take_current_trace() as self._jax_trace:
            pass

    def begin(self, inputs: Sequence[Tensor], hints: Sequence[str]) -> None:
        """Take the traced arguments."""
        self.as_written = Written(inputs, hints)
        for position, tensor in enumerate(inputs):
            self.entering[tensor._storage] = tensor._storage.value
            self._outside[tensor._storage] = position

    def is_current(self) -> bool:
        """Return whether JAX is tracing the function itself, and not something that it calls."""
        return bool(trace_state() == self.trace)

    @property
    def depends_on_strides(self) -> bool:
        """Whether inputs with other strides might have given another answer."""
        return "reads strides" in self._tags or (self._writes and "may alias" in self._tags)

    def note_stride(self) -> None:
        """Note a call of `Tensor.stride`, which is no operator."""
        if not self._is_inside_operator:
            self._tags.update(READS_STRIDES)

    def placed_inputs(self) -> list[int]:
        """Return the positions of the inputs whose storage offset the function has used."""
        return [at for at in map(self._outside.get, self.starts) if isinstance(at, int)]

    def capture(self, outer: Storage) -> Value:
        """Return a tracer for a captured storage, so that its contents stay out of the graph."""
        spell = functools.partial(Lowered.captured, tensor=handle(outer, outer.layout))
        with set_current_trace(self._jax_trace):
            return mark(spell, (), [Spec(outer.layout.shape, outer.layout.dtype.dtype)])[0]

    def admit(self, outer: Storage, value: Value) -> Storage:
        """Make a stand-in. A graph raises before its first write, so writes need no guard."""
        inner = super().admit(outer, value)
        inner.external = False
        self.entering[inner], self._outside[inner] = value, handle(outer, outer.layout)
        return inner

    def functionalize(self, keep_views: bool) -> None:
        """Note that the function calls `functionalize`."""
        self.as_written = None
        self.keep_views = self.keep_views and keep_views

    def record(self, op: Operator, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        """Run an operator, and spell the call if the function itself made it."""
        self._writes = self._writes or "inplace" in op.tags or "out" in kwargs
        if self._is_inside_operator:
            return op.run(args, kwargs)
        self._tags |= op.tags
        if state.levels != self._levels or state.region is not self or not self.is_current():
            self.as_written = None
        expression = self._spelled(lambda written: written.expression(op, args, kwargs))
        self._is_inside_operator = True
        try:
            result = op.run(args, kwargs)
        finally:
            self._is_inside_operator = False
            self._versions = self._count_writes()
        subject = args[0] if args else None
        spelled = self._spelled(lambda written: written.add(op, expression, result, subject))
        return result if self.as_written is None else spelled

    def _count_writes(self) -> int:
        return sum(storage.version for storage in self.entering)

    def _spelled(self, spell: Callable[[Written], Any]) -> Any:
        if self.as_written is not None and self._versions == self._count_writes():
            try:
                return spell(self.as_written)
            except Unspellable:
                pass
        self.as_written = None
        return None

    def mark(
        self, op: Primitive, operands: Sequence[Value], static: dict[str, Any], result: Any
    ) -> Any:
        """Return a kernel's result as that of one marked equation."""
        if not self.is_current():
            return result
        outputs = as_tuple(result)
        spell = functools.partial(Lowered.primitive, op=op, static=static, count=len(outputs))
        marked = mark(spell, operands, outputs)
        return tuple(marked) if type(result) is tuple else marked[0]

    def mark_check(self, array: Value, is_bad: Any, error: type[Exception], message: str) -> None:
        """Leave a check for the graph to make when it runs."""
        self._mark_test(array, lambda value: checks.check(value, is_bad, error, message))

    def _mark_test(self, array: Value, test: Callable[[Value], None]) -> None:
        self._checks += mark(functools.partial(Lowered.check, test=test), [array], [array])

    def written_results(self, outputs: Sequence[Tensor]) -> list[str] | None:
        """Return the names of the results, if the whole function could be spelled as written."""
        names: list[str] | None = self._spelled(lambda written: list(map(written.refer, outputs)))
        return names

    def lowered_results(self, outputs: Sequence[Tensor]) -> list[Value]:
        """End the lowered spelling: return the results, and then whatever else has to run."""
        if self.fault is not None:
            self._mark_test(self.fault, regions.report)
        # A detached result is given up as an alias, since a replay would restore its history.
        homes = [access.locate(y) if y._gate is None else None for y in outputs]
        roots: dict[Storage, Value] = dict(self.entering)
        for home in homes:
            if home is not None and home not in roots:
                roots[home] = _marked(Lowered.result, access.contents(home))
        copies = [
            _marked(Lowered.result, access.read(y)) if home is None else None
            for y, home in zip(outputs, homes, strict=True)
        ]
        changed = [storage for storage in self.entering if storage.version]
        self.mutated = [self._outside[storage] for storage in changed]
        last = [_marked(Lowered.snapshot, access.contents(storage)) for storage in changed]
        for storage, value in zip(changed, last, strict=True):
            roots[storage] = _marked(Lowered.write, roots[storage], value)
        results = [
            copy if home is None else chain.replay(roots[home], y._chain)
            for y, home, copy in zip(outputs, homes, copies, strict=True)
        ]
        return [*results, *self._checks, *(roots[storage] for storage in changed)]


def _marked(spell: Callable[..., Any], *operands: jax.Array) -> Value:
    return mark(spell, operands, operands[:1])[0]
