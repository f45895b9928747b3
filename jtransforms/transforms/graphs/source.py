"""Python source under construction, with the objects that its names refer to."""

from __future__ import annotations

import enum
import importlib
import keyword
import math
import re
from collections.abc import Callable, Mapping, Sequence
from types import SimpleNamespace
from typing import Any

import numpy as np

from jtransforms.base import dtypes
from jtransforms.base.types import Size
from jtransforms.tensors import devices

_LITERALS = (bool, int, float, str, type(None))


def _unused(hint: str, taken: dict[str, int]) -> str:
    """Return a new identifier, and add it to `taken`, which holds each name's last suffix."""
    stem = re.sub(r"\W+", "_", hint).strip("_")
    name = stem = stem if stem.isidentifier() else f"value{stem}"
    while name in taken or keyword.iskeyword(name):
        taken[stem] = taken.get(stem, 0) + 1
        name = f"{stem}_{taken[stem]}"
    taken[name] = 0
    return name


class Source:
    """The body of one function."""

    def __init__(self) -> None:
        self.parameters: list[str] = []
        self.lines: list[str] = []
        self.scope: dict[str, Any] = {
            "jt": importlib.import_module("jtransforms"),
            "np": np,
            "inf": math.inf,
            "nan": math.nan,
            "prims": SimpleNamespace(),
            "lax": SimpleNamespace(),
        }
        self._names = dict.fromkeys([*self.scope, "complex", "slice"], 0)
        self._members: dict[str, dict[str, int]] = {"prims": {}, "lax": {}}

    def name(self, hint: str) -> str:
        """Return a new identifier that resembles `hint`."""
        return _unused(hint, self._names)

    def parameter(self, hint: str) -> str:
        """Add a parameter."""
        self.parameters.append(self.name(hint))
        return self.parameters[-1]

    def constant(self, hint: str, value: Any) -> str:
        """Return a global name for an object."""
        name = self.name(hint)
        self.scope[name] = value
        return name

    def member(self, namespace: str, hint: str, value: Any) -> str:
        """Return a name for an object inside `prims` or `lax`."""
        name = _unused(hint, self._members[namespace])
        setattr(self.scope[namespace], name, value)
        return f"{namespace}.{name}"

    def assign(self, hint: str, expression: str) -> str:
        """Add a statement that names one result."""
        name = self.name(hint)
        self.lines.append(f"{name} = {expression}")
        return name

    def unpack(self, hint: str, expression: str, count: int) -> list[str]:
        """Add a statement that names each entry of a sequence."""
        names = [self.name(hint) for _ in range(count)]
        targets = f"({names[0]},)" if count == 1 else ", ".join(names)
        self.lines.append(f"{targets} = {expression}" if count else expression)
        return names

    def function(self, results: Sequence[str]) -> str:
        """Return the whole definition."""
        body = [*self.lines, f"return {', '.join(results) or None}"]
        lines = [f"def forward({', '.join(self.parameters)}):", *(f"    {line}" for line in body)]
        return "\n".join(lines) + "\n"


def spell(value: Any, other: Callable[[Any], str]) -> str:
    """Return an expression for a value. `other` spells whatever has no literal."""
    kind = type(value)
    if kind in _LITERALS:
        return repr(value)
    if kind is complex:
        return f"complex({value.real!r}, {value.imag!r})"
    if kind in (tuple, list, Size):
        items = ", ".join([spell(item, other) for item in value])
        return f"[{items}]" if kind is list else f"({items}{',' * (len(value) == 1)})"
    if kind is slice:
        return f"slice{spell((value.start, value.stop, value.step), other)}"
    if value is ...:
        return "..."
    if isinstance(value, dtypes.dtype):
        return f"jt.{value.name}"
    if isinstance(value, devices.device):
        return repr(str(value))
    if isinstance(value, enum.Enum) and kind in (devices.memory_format, devices.layout):
        return f"jt.{value.name}"
    return other(value)


def call(
    function: str, args: Sequence[Any], kwargs: Mapping[str, Any], other: Callable[[Any], str]
) -> str:
    """Return the expression for a call."""
    parts = [spell(argument, other) for argument in args]
    for name, argument in kwargs.items():
        text = spell(argument, other)
        is_plain = name.isidentifier() and not keyword.iskeyword(name)
        parts.append(f"{name}={text}" if is_plain else f"**{{{name!r}: {text}}}")
    return f"{function}({', '.join(parts)})"


def subscript(index: Any, other: Callable[[Any], str]) -> str:
    """Return what goes between square brackets."""
    if type(index) is tuple and index:
        entries = [spell(e, other) if type(e) is tuple else subscript(e, other) for e in index]
        return ", ".join(entries) + "," * (len(index) == 1)
    if type(index) is not slice:
        return spell(index, other)
    bounds = (index.start, index.stop, index.step)
    return ":".join("" if b is None else spell(b, other) for b in bounds).removesuffix(
        ":" * (index.step is None)
    )
