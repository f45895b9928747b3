"""Finds the tensors inside a module's arguments and results, whatever objects hold them."""

from __future__ import annotations

import collections
import copy
import dataclasses
import types
from collections.abc import Callable, Iterable
from typing import Any

import jax
import numpy as np
import torch

from jtransforms.tensors import trees
from jtransforms.tensors.symbols import is_symbol
from jtransforms.tensors.tensor import Tensor

ARRAYS = (Tensor, torch.Tensor, jax.Array, np.ndarray)

_CLOSED = (*ARRAYS, type, types.ModuleType, types.FunctionType, types.MethodType, torch.nn.Module)

#: An item of a sequence or a dict, or an attribute, and its index, key or name.
Place = tuple[str, Any]


def has_attributes(thing: Any) -> bool:
    """Return whether something is an ordinary object, in whose attributes tensors may be kept."""
    return (
        not is_symbol(thing)
        and bool(getattr(thing, "__dict__", None))
        and not isinstance(thing, _CLOSED)
    )


def _contents(node: Any) -> dict[Place, Any]:
    if is_symbol(node) or isinstance(node, _CLOSED):
        return {}
    items: Iterable[tuple[Any, Any]] = ()
    if isinstance(node, (tuple, list, dict)):
        items = node.items() if isinstance(node, dict) else enumerate(node)
    attributes = getattr(node, "__dict__", {}).items()
    if not hasattr(node, "__dict__") and dataclasses.is_dataclass(node):  # one with slots
        attributes = [
            (field.name, getattr(node, field.name, None)) for field in dataclasses.fields(node)
        ]
    return {("item", k): v for k, v in items} | {("attribute", k): v for k, v in attributes}


def _fill(node: Any, contents: dict[Place, Any]) -> Any:
    """Store things in an object, past any checks of its class."""
    for (kind, key), value in contents.items():
        if kind == "attribute" and hasattr(node, "__dict__"):
            vars(node)[key] = value
        elif kind == "attribute":
            object.__setattr__(node, key, value)
        else:
            base: Any = next(b for b in _BASES if isinstance(node, b))
            base.__setitem__(node, key, value)
    return node


_BASES = (collections.OrderedDict, dict, list)


def _rebuilt(kind: Any, contents: dict[Place, Any]) -> Any:
    items = [value for (place, _), value in contents.items() if place == "item"]
    if issubclass(kind, tuple):
        return getattr(kind, "_make", kind)(items)
    node = kind.__new__(kind)
    if issubclass(kind, list):
        list.extend(node, items)
    return _fill(node, contents)


def replaced(root: Any, replace: Callable[[Any], Any], *, in_place: bool) -> Any:
    """Replace the arrays inside an object. What holds none that changes stays the same object."""
    done: dict[int, tuple[Any, Any]] = {}

    def visit(node: Any) -> Any:
        if id(node) not in done:
            done[id(node)] = node, node  # ends a cycle
            done[id(node)] = node, replace(node) if isinstance(node, ARRAYS) else opened(node)
        return done[id(node)][1]

    def opened(node: Any) -> Any:
        contents = _contents(node)
        changed = {p: new for p, old in contents.items() if (new := visit(old)) is not old}
        if not changed:
            return node
        if in_place and not isinstance(node, tuple):
            return _fill(node, changed)
        if type(node) is collections.defaultdict:
            return _fill(copy.copy(node), changed)
        return _rebuilt(type(node), contents | changed)

    return visit(root)


def arrays_in(root: Any) -> list[Any]:
    """Return the arrays inside an object."""
    found: list[Any] = []

    def note(array: Any) -> Any:
        found.append(array)
        return array

    replaced(root, note, in_place=False)
    return found


@dataclasses.dataclass(frozen=True)
class _Arrangement:
    """What rebuilds an object around its children."""

    kind: type
    places: tuple[Place, ...]
    repeats: tuple[Any, ...]
    settings: dict[Place, Any] = dataclasses.field(hash=False)

    def unflatten(self, children: Iterable[Any]) -> Any:
        contents = dict(zip(self.places, children, strict=True))
        contents |= {("attribute", key): contents["item", key] for key in self.repeats}
        return _rebuilt(self.kind, contents | self.settings)


def _flatten(node: Any) -> tuple[_Arrangement, list[Any]]:
    """Split an object into children and settings. An attribute that repeats an item is neither."""
    children, repeats, settings = {}, [], {}
    contents = _contents(node)
    for place, value in contents.items():
        kind, key = place
        if kind == "attribute" and ("item", key) in contents and contents["item", key] is value:
            repeats.append(key)
        elif kind == "item" or arrays_in(value):
            children[place] = value
        else:
            settings[place] = value
    return _Arrangement(type(node), tuple(children), tuple(repeats), settings), [*children.values()]


def make_pytrees(root: Any) -> None:
    """Teach our transforms, but not JAX, the classes that hold a result's tensors."""
    seen = set()
    pending = [root]
    while pending:
        node = pending.pop()
        if id(node) in seen or isinstance(node, ARRAYS) or not arrays_in(node):
            continue
        seen.add(id(node))
        if not jax.tree_util.is_tree_node(type(node)) and not hasattr(node, "_fields"):
            trees.NODES[type(node)] = _flatten
        pending += _contents(node).values()
