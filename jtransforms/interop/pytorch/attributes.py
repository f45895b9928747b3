"""What a `forward` does to its module's attributes, and how that outlasts the transforms.

The changes simply stay. Under `jit`, they are repeated like those to any other object.
"""

from __future__ import annotations

import collections
from collections.abc import Iterator
from typing import Any, NamedTuple

import torch
from torch.nn import Module

from jtransforms.core import checks
from jtransforms.core.batching import is_batched
from jtransforms.interop.pytorch import containers
from jtransforms.interop.pytorch.tensors import Proxy, borrowed, outlasting
from jtransforms.staging import regions
from jtransforms.tensors import access
from jtransforms.tensors.tensor import Tensor
from jtransforms.xla.tracing import is_tracing

_SEQUENCES = (list, collections.deque)
_PLAIN = {*_SEQUENCES, dict, set, collections.OrderedDict, collections.defaultdict}
_VALUES = {int, float, complex, str, bytes, torch.Size, torch.device}
#: PyTorch derives these from the parameters on each call: a recurrent layer's lists, and a weight beside
#: a parameter with one of these endings.
_DERIVED, _SOURCES = ("_flat_weights", "_flat_weight_refs"), ("_orig", "_g")
_ABSENT = object()


def _holders(module: Module) -> list[Any]:
    """Return the attributes of a module, its submodules and their objects, and the containers in those."""
    holders: list[Any] = [vars(submodule) for submodule in module.modules()]
    holders += [vars(x) for own in holders for x in own.values() if containers.has_attributes(x)]
    seen = set(map(id, holders))
    for holder in holders:  # which grows
        for value in holder.values() if isinstance(holder, dict) else holder:
            if type(value) in _PLAIN and id(value) not in seen:
                seen.add(id(value))
                holders.append(value)
    return holders


def _is_same(old: Any, new: Any) -> bool:
    if type(old) is tuple and type(new) is tuple and len(old) == len(new):
        return all(map(_is_same, old, new))
    return old is new or (type(old) is type(new) and type(old) in _VALUES and old == new)


class _Change(NamedTuple):
    holder: Any
    #: `_ABSENT` for all of a list, a deque or a set.
    key: Any
    #: `_ABSENT` if there is no such entry.
    old: Any
    value: Any

    def make(self, value: Any) -> None:
        if self.key is _ABSENT:
            _refill(self.holder, value)
        elif value is _ABSENT:
            self.holder.pop(self.key, None)
        else:
            self.holder[self.key] = value


def _refill(holder: Any, contents: Any) -> None:
    holder.clear()
    (holder.extend if type(holder) in _SEQUENCES else holder.update)(contents)


def _is_derived(holder: dict[Any, Any], key: Any) -> bool:
    parameters = holder.get("_parameters", ())
    return key in _DERIVED or any(f"{key}{ending}" in parameters for ending in _SOURCES)


class Snapshot:
    """A module's attributes before a call."""

    def __init__(self, module: Module) -> None:
        self._saved = [(holder, holder.copy()) for holder in _holders(module)]
        self._tables = {id(x._buffers) for x in module.modules()}

    def undo(self) -> None:
        """Put every attribute back."""
        for holder, contents in self._saved:
            if holder or contents:
                _refill(holder, contents)

    def _changes(self) -> Iterator[_Change]:
        for holder, old in self._saved:
            if not isinstance(holder, dict):
                if not _is_same(tuple(old), tuple(holder)):
                    yield _Change(holder, _ABSENT, old, list(holder))
                continue
            for key in {**old, **holder}:
                before, now = old.get(key, _ABSENT), holder.get(key, _ABSENT)
                if before is now:
                    continue
                change = _Change(holder, key, before, now)
                if _is_same(before, now) or _is_derived(holder, key):
                    change.make(before)
                else:
                    yield change

    def keep_changes(self) -> None:
        """Leave the module with what the call assigned, in a form that stays usable."""
        changes = list(self._changes())
        if not changes or borrowed.copies is not None:  # an enclosing call will see them
            return
        around, revert = list(regions.enclosing()), lambda: [x.make(x.old) for x in changes]
        if rehearsal := next((region for region in around if region.is_rehearsal), None):
            rehearsal.cleanups.append(revert)
            return
        can_carry = bool(around) and not any(x.heap is None or x.is_guest for x in around)
        for change in changes:
            self._check(change, can_carry)
        for change in changes:
            change.make(containers.replaced(change.value, outlasting, in_place=True))

    def _check(self, change: _Change, can_carry: bool) -> None:
        where = "a list" if change.key is _ABSENT else repr(change.key)
        for proxy in _proxies(change.value):
            is_dense = type(proxy.link.ours) is Tensor
            value = access.read(proxy.link.ours) if is_dense else None
            if is_dense and id(change.holder) in self._tables and is_batched(value):
                raise RuntimeError(
                    f"functional_call: the module assigns a per-example value to its buffer {where}, "
                    "which all examples of this vmap share. Pass that buffer, with in_dims=0."
                )
            if is_tracing() and not (is_dense and (can_carry or checks.is_known(value))):
                raise NotImplementedError(
                    f"functional_call: the module keeps a traced tensor in {where}, which cannot leave "
                    "a loop, a branch, a graph or one of JAX's transforms. Return it, or pass a "
                    "tensor under that name and read it from your dict afterwards."
                )


def _proxies(root: Any) -> list[Proxy]:
    return [x for x in containers.arrays_in(root) if isinstance(x, Proxy) and x.link.plain is None]
