"""What a `forward` does to its module's attributes, and how that outlasts the transforms.

Uncompiled, the changes simply stay. While a program is traced they are undone when the trace ends, and
made again each time the program has run, with its values.
"""

from __future__ import annotations

import collections
import operator
import sys
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import jax
import numpy as np
import torch
from torch.nn import Module

from jtransforms.base.types import Value
from jtransforms.core import checks, values
from jtransforms.core.batching import is_batched, last_example
from jtransforms.core.primitive import is_concrete
from jtransforms.core.state import state
from jtransforms.interop.pytorch import containers, mirrors
from jtransforms.interop.pytorch.running import lock
from jtransforms.interop.pytorch.tensors import Leftover, Proxy, borrowed, is_plain
from jtransforms.tensors import access, convert, writing
from jtransforms.tensors.storage import Storage
from jtransforms.tensors.tensor import Tensor, wrap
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


class Settings:
    """All that a program assumes about a module, compared by identity."""

    def __init__(self, module: Module) -> None:
        self.parts: list[Any] = [torch.is_grad_enabled(), torch.get_default_dtype()]
        with lock:
            for holder in filter(None, _holders(module)):
                self.parts += [holder, *(holder.values() if isinstance(holder, dict) else holder)]
        self.parts = list(map(mirrors.identity, self.parts))

    def __eq__(self, other: Any) -> bool:
        ours, theirs = self.parts, other.parts
        return len(ours) == len(theirs) and all(map(operator.is_, ours, theirs))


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
        regions, revert = list(_regions()), lambda: [change.make(change.old) for change in changes]
        if rehearsal := next((region for region in regions if region.is_rehearsal), None):
            rehearsal.cleanups.append(revert)
            return
        can_carry = bool(regions) and not any(x.is_body or x.is_guest for x in regions)
        for change in changes:
            self._check(change, can_carry)
        if can_carry:
            regions[-1].cleanups.append(revert)
            _carry_out(changes, regions[-1].depth)
            return
        for change in changes:
            change.make(containers.replaced(change.value, _outlasting, in_place=True))

    def _check(self, change: _Change, can_carry: bool) -> None:
        where = "a list" if change.key is _ABSENT else repr(change.key)
        for proxy in _proxies(change.value):
            is_dense = type(proxy.ours) is Tensor
            value = access.read(proxy.ours) if is_dense else None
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


def _regions() -> Iterator[Any]:
    region = state.region
    while region is not None:
        yield region
        region = region.parent


def _proxies(root: Any) -> list[Proxy]:
    return [x for x in containers.arrays_in(root) if isinstance(x, Proxy) and x.plain is None]


def _outlasting(array: Any) -> Any:
    """Return one of PyTorch's tensors for a proxy, or else a proxy that survives its levels."""
    if not isinstance(array, Proxy) or array.plain is not None or type(array.ours) is not Tensor:
        return array
    if is_plain(ours := array.current()):
        return mirrors.to_torch(ours)
    array.leftover = Leftover(wrap(access.read(ours))._storage, state.levels, None)
    return array


class _Outlet(Storage):
    """Takes a value out of a program. It accepts those of any level."""

    born = sys.maxsize
    #: Called with each value that arrives.
    on_arrival: Callable[[Value], None] | None = None

    def __init__(self, value: Value) -> None:
        blank = convert.from_host(np.zeros(value.shape, value.dtype))
        super().__init__(blank, wrap(value)._layout, is_eager=True)
        access.resolve(self).replace(value)

    def replace(self, value: Value, owned: bool = False) -> None:
        """Take the value that a program computed."""
        self.arrived = value
        if self.on_arrival is not None:
            self.on_arrival(value)


def _carry_out(changes: list[_Change], depth: int) -> None:
    """Make the program that is being traced, inside `depth` levels, repeat changes after each run."""
    outlets: dict[int, _Outlet] = {}
    for proxy in _proxies([change.value for change in changes]):
        value = last_example(access.read(proxy.current()), lambda level: level.depth >= depth)
        outlet = outlets[id(proxy)] = _Outlet(value)
        proxy.leftover = Leftover(outlet, state.levels, state.region)

    def arrived(array: Any) -> Any:
        return (
            _outlasting(Proxy(wrap(outlets[id(array)].arrived))) if id(array) in outlets else array
        )

    def repeat(has_run: Value) -> None:
        if is_concrete(has_run) and not jax.device_get(has_run):
            return
        for change in changes:
            value = containers.replaced(change.value, arrived, in_place=False)
            if id(change.value) in outlets and not isinstance(value, Proxy):
                mirrors.bequeath(change.holder.get(change.key), value)
            change.make(value)

    has_run = values.full((), True, bool)
    if state.region is not None and state.region.fault is not None:
        has_run = writing.is_sound()
    _Outlet(has_run).on_arrival = repeat  # the last to arrive
