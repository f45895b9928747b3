"""Converts the arguments and the results of PyTorch's functions."""

from __future__ import annotations

import inspect
import operator
from collections.abc import Callable
from typing import Any

import torch

from jtransforms.base.dtypes import DType
from jtransforms.base.types import Size
from jtransforms.dispatch import shortcuts
from jtransforms.interop.pytorch.tensors import (
    Proxy,
    converted,
    torch_dtype,
    unsupported,
)
from jtransforms.tensors import devices, symbols
from jtransforms.tensors.extents import Length
from jtransforms.tensors.tensor import Tensor

_PLAIN = frozenset({bool, int, float, str, type(None), type(...), torch.dtype})
shortcuts.PLAIN.add(torch.dtype)
_SEQUENCES = frozenset({tuple, list, torch.Size})


class _SizeProxy(Proxy):
    """A run-time size, which PyTorch's functions take as a size, and which computes as a number."""


def _as_number(name: str) -> Callable[..., Any]:
    return lambda *operands: wrapped(getattr(Length, name)(*unwrapped(operands)))


for _name in vars(Length):
    if _name.startswith("__") and _name != "__init__" and inspect.isfunction(vars(Length)[_name]):
        setattr(_SizeProxy, _name, _as_number(_name))


def each(convert: Callable[[Any], Any], items: Any) -> Any:
    """Convert a container's items. If none changes, it stays the same object."""
    old = list(items.values() if isinstance(items, dict) else items)
    new = list(map(convert, old))
    if all(map(operator.is_, old, new)):
        return items
    if isinstance(items, dict):
        return dict(zip(items, new, strict=True))
    return getattr(items, "_make", type(items))(new)


def is_container(thing: Any) -> bool:
    """Return whether something is a plain tuple, list or dict, or a named tuple."""
    return type(thing) in (tuple, list, dict) or hasattr(type(thing), "_make")


def unwrapped(thing: Any) -> Any:
    """Put our tensors in place of PyTorch's, in tuples, lists and dicts too."""
    if isinstance(thing, torch.Tensor):
        return converted(thing)
    return each(unwrapped, thing) if is_container(thing) else thing


def wrapped(thing: Any, lasts: bool = False) -> Any:
    """Put proxies in place of our tensors, in tuples, lists and dicts too."""
    if issubclass(type(thing), Tensor):
        return (_SizeProxy if type(thing) is Length else Proxy)(thing, is_lasting=lasts)
    return each(lambda item: wrapped(item, lasts), thing) if is_container(thing) else thing


def pinned(thing: Any) -> Any:
    """Put values in place of symbols, in tuples, lists and dicts too."""
    thing = symbols.pinned(thing)
    return each(pinned, thing) if is_container(thing) else thing


def tensors_in(thing: Any) -> list[Any]:
    """Return the tensors of either library, in tuples, lists and dicts too."""
    found, pending = [], [thing]
    for item in pending:  # which grows
        if issubclass(kind := type(item), (torch.Tensor, Tensor)):
            found.append(item)
        elif kind not in _PLAIN and is_container(item):
            pending += item.values() if kind is dict else item
    return found


def involves_ours(thing: Any) -> bool:
    """Return whether PyTorch alone could not compute with some arguments."""
    return any(isinstance(x, (Proxy, Tensor)) for x in tensors_in(thing))


def as_ours(thing: Any, convert: Callable[[Any], Tensor]) -> Any:
    """Return an argument as our operators take it."""
    if (kind := type(thing)) in _PLAIN or issubclass(kind, symbols.Symbol):
        return thing
    if issubclass(kind, torch.Tensor):
        return convert(thing)
    if kind is tuple:
        return tuple([as_ours(item, convert) for item in thing])
    if isinstance(thing, torch.device):
        return None  # JAX places the results
    if isinstance(thing, (torch.layout, torch.memory_format)):
        ours: Any = getattr(devices, kind.__name__)
        name = str(thing).removeprefix("torch.")
        return ours[name] if name in ours.__members__ else unsupported(str(thing))
    if isinstance(thing, torch.Generator):
        unsupported("a torch.Generator")
    if isinstance(thing, (torch.Size, Size)):
        return as_ours(tuple(thing), convert)
    if isinstance(thing, slice):
        return slice(*as_ours((thing.start, thing.stop, thing.step), convert))
    return each(lambda item: as_ours(item, convert), thing) if is_container(thing) else thing


def adopted_operands(arguments: Any, found: list[Any]) -> list[Any] | None:
    """Do what `as_ours` does, quickly, if all tensors are adopted ones, which are added to `found`."""
    operands = []
    for thing in arguments:
        if (kind := type(thing)) in _PLAIN:
            operands.append(thing)
        elif issubclass(kind, Proxy) and thing.link.is_lasting:
            found.append(thing)
            operands.append(thing.link.ours if thing.link.leftover is None else thing.current())
        elif kind is slice and _PLAIN.issuperset(map(type, (thing.start, thing.stop, thing.step))):
            operands.append(thing)
        elif kind is torch.device:
            operands.append(None)
        elif kind in _SEQUENCES and (items := adopted_operands(thing, found)) is not None:
            operands.append(items if kind is list else tuple(items))
        else:
            return None
    return operands


def as_theirs(thing: Any, lasts: bool) -> Any:
    """Return a result as PyTorch's code expects it."""
    if type(thing) is Size:
        is_fixed = all(type(size) is int for size in thing)
        return torch.Size(thing) if is_fixed else Size(map(wrapped, thing))
    return torch_dtype(thing) if issubclass(type(thing), DType) else wrapped(thing, lasts)
