"""Spells a trace as it was written: one statement for each operator that the function called."""

from __future__ import annotations

import functools
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np

from jtransforms.core.primitive import is_concrete
from jtransforms.core.state import state
from jtransforms.dispatch.operator import METHODS, Operator
from jtransforms.tensors import access, trees
from jtransforms.tensors.storage import Storage
from jtransforms.tensors.tensor import Tensor
from jtransforms.transforms.graphs.source import Source, call, spell, subscript


class Unspellable(Exception):
    """The function did something that is no call of an operator."""


class Written:
    """The operator calls so far."""

    def __init__(self, inputs: Sequence[Tensor], hints: Sequence[str]) -> None:
        self.source = Source()
        self._region = state.region
        #: The tensors are held, so that their ids stay theirs.
        self._names: dict[int, tuple[Tensor, str]] = {}
        self._storages: set[Storage] = set()
        for tensor, hint in zip(inputs, hints, strict=True):
            self._know(tensor, self.source.parameter(hint))

    def _know(self, tensor: Tensor, name: str) -> str:
        self._names[id(tensor)] = tensor, name
        if type(tensor) is Tensor:
            self._storages.add(tensor._storage)
        return name

    def refer(self, value: Any) -> str:
        """Return the name of a tensor or an array."""
        if id(value) in self._names:
            return self._names[id(value)][1]
        if isinstance(value, (np.ndarray, np.generic)):
            return self.source.constant("constant", value.copy())
        if isinstance(value, (range, np.dtype, type)):
            return self.source.constant("constant", value)
        if type(value) is not Tensor:
            raise Unspellable
        storage = value._storage
        if storage.region is not self._region:
            return self._know(value, self.source.constant("captured", value))
        # An array that an operator converted. The function may go on to write to it.
        if value._chain or storage in self._storages or not is_concrete(storage.value):
            raise Unspellable
        constant = self.source.constant("constant", access.read(value))
        return self._know(value, self.source.assign("tensor", f"jt.tensor({constant})"))

    def expression(self, op: Operator, args: tuple[Any, ...], kwargs: dict[str, Any]) -> str:
        """Spell a call, before it runs."""
        short = op.name.rpartition(".")[2]
        if not (args and isinstance(args[0], Tensor)):
            return call(self._function(op), args, kwargs, self.refer)
        subject = self.refer(args[0])
        if "attribute" in op.tags:
            return f"{subject}.{short}"
        if op.call is Tensor.__iter__:
            return f"{subject}.unbind()"
        if "subscript" in op.tags:
            item = f"{subject}[{subscript(args[1], self.refer)}]"
            return f"{item} = {spell(args[2], self.refer)}" if "inplace" in op.tags else item
        if METHODS.get(short) is op.call:
            return call(f"{subject}.{short}", args[1:], kwargs, self.refer)
        return call(self._function(op), args, kwargs, self.refer)

    def _function(self, op: Operator) -> str:
        found = functools.reduce(
            lambda space, name: getattr(space, name, None),
            op.name.split("."),
            self.source.scope["jt"],
        )
        return f"jt.{op.name}" if found is op.call else self.source.constant(op.name, op.call)

    def add(self, op: Operator, expression: str, result: Any, subject: Any) -> Any:
        """Add the statement for a call that has returned. Return its result, ready for use."""
        if isinstance(result, Iterator):
            return iter(self.add(op, expression, tuple(result), subject))
        source, hint = self.source, op.name.rpartition(".")[2]
        start = len(source.lines)
        if "inplace" in op.tags and (result is None or result is subject):
            source.lines.append(expression)
        elif isinstance(result, Tensor):
            self._know(result, source.assign(hint, expression))
        elif any(isinstance(leaf, Tensor) for leaf in trees.flatten(result)[0]):
            if not all(entry is None or isinstance(entry, Tensor) for entry in result):
                raise Unspellable
            names = source.unpack(hint, expression, len(result))
            for entry, name in zip(result, names, strict=True):
                if entry is not None:
                    self._know(entry, name)
        if not state.grad_enabled and len(source.lines) > start:
            self._without_grad(source.lines.pop())
        return result

    def _without_grad(self, statement: str) -> None:
        lines = self.source.lines
        if not (lines and lines[-1].startswith(" ")):
            lines.append("with jt.no_grad():")
        lines.append(f"    {statement}")
