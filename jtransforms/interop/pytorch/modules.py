"""Lends a module other tensors for one call, and then puts it back as it was."""

from __future__ import annotations

import collections
import contextlib
import functools
import operator
from collections.abc import Iterator
from typing import Any

import torch
from torch.nn import Module

from jtransforms.core import access, convert, history
from jtransforms.core.grad_mode import grad_mode
from jtransforms.core.state import state
from jtransforms.core.tensor import Tensor
from jtransforms.interop.pytorch import containers
from jtransforms.interop.pytorch.running import lock, running
from jtransforms.interop.pytorch.tensors import (
    Proxy,
    borrowed,
    check_initialized,
    converted,
    is_trainable,
)
from jtransforms.transforms.staging import regions

_SEQUENCES = (list, collections.deque)
_PLAIN = {*_SEQUENCES, dict, set, collections.OrderedDict, collections.defaultdict}
_TABLES = ("_parameters", "_buffers", "_modules")


class _Settings:
    """The attributes of a module and its submodules, and their entries, compared by identity."""

    def __init__(self, module: Module) -> None:
        self.parts: list[Any] = [torch.is_grad_enabled(), torch.get_default_dtype()]
        with lock:
            for submodule in module.modules():
                for value in vars(submodule).values():
                    self.parts.append(value)
                    if isinstance(value, (dict, list)) and value:
                        self.parts += value.values() if isinstance(value, dict) else value

    def __eq__(self, other: Any) -> bool:
        return len(self.parts) == len(other.parts) and all(
            map(operator.is_, self.parts, other.parts)
        )


@contextlib.contextmanager
def _restoring(module: Module) -> Iterator[None]:
    """Undo every change to the attributes of a module or a submodule, and to the containers in those."""
    holders: list[Any] = [vars(submodule) for submodule in module.modules()]
    seen = set(map(id, holders))
    for holder in holders:  # which grows
        for value in holder.values() if isinstance(holder, dict) else holder:
            if type(value) in _PLAIN and id(value) not in seen:
                seen.add(id(value))
                holders.append(value)
    saved = [(holder, holder.copy()) for holder in holders]
    try:
        yield
    finally:
        for holder, contents in saved:
            holder.clear()
            (holder.extend if type(holder) in _SEQUENCES else holder.update)(contents)


def _slot(module: Module, name: str) -> tuple[dict[str, Any], str]:
    """Return the dict that holds a dotted name's tensor, and its key there."""
    path, _, key = name.rpartition(".")
    attributes = vars(module.get_submodule(path))
    if key in attributes["_modules"]:
        raise TypeError(f"functional_call: {name!r} names a submodule, not a tensor")
    return next((attributes[t] for t in _TABLES if key in attributes[t]), attributes), key


def _assignments(
    module: Module, tensors: dict[str, Any], tie_weights: bool, strict: bool
) -> dict[str, Any]:
    """Return what each name gets, tied names included."""
    own: dict[str, Any] = dict(module.named_parameters(remove_duplicate=False))
    own.update(module.named_buffers(remove_duplicate=False))
    groups = collections.defaultdict(list)
    for name, tensor in own.items() if tie_weights else ():
        groups[id(tensor)].append(name)
    assigned = dict(tensors)
    for names in groups.values():
        given = [name for name in names if name in tensors]
        if len({id(tensors[name]) for name in given}) > 1:
            raise ValueError(
                f"functional_call got multiple values for keys {sorted(given)}, which are tied. "
                "Pass one of them, or tie_weights=False."
            )
        assigned |= {name: tensors[given[0]] for name in names if given}
    if strict and assigned.keys() != own.keys():
        raise RuntimeError(
            f"functional_call: with strict=True, the names must be those of {type(module).__name__}. "
            f"Unexpected key(s): {sorted(assigned.keys() - own.keys())}. "
            f"Missing key(s): {sorted(own.keys() - assigned.keys())}."
        )
    return assigned


def _check(module: Module, tensors: dict[str, Any], inputs: Any) -> None:
    if any(
        isinstance(m, (torch.jit.ScriptModule, torch.nn.DataParallel)) for m in module.modules()
    ):
        raise RuntimeError(
            "functional_call: cannot run a TorchScript or DataParallel module. Pass the module "
            "that it was made from."
        )
    for own in (*module.parameters(), *module.buffers()):
        check_initialized(own)
    for name, tensor in tensors.items():
        if tensor is not None and not isinstance(tensor, containers.ARRAYS):
            raise TypeError(
                f"functional_call: {name!r} must be a tensor, got {type(tensor).__name__}"
            )
    if borrowed.copies is None and state.grad_enabled and not torch.is_grad_enabled():
        dense = [x for x in containers.arrays_in((tensors, inputs)) if type(x) is Tensor]
        if any(history.is_tracked(access.read(x), history.reverse_levels) for x in dense):
            raise RuntimeError(
                "functional_call: grad is tracking an argument while PyTorch's no_grad or "
                "inference_mode is on, and it is unclear which is meant. To stop the gradient, use "
                "jt.no_grad(); to get it, use torch.enable_grad()."
            )


class _Loan:
    """Gives each array of the caller's one proxy."""

    def __init__(self) -> None:
        self._proxies: dict[int, Proxy] = {}
        self._originals: dict[int, Any] = {}

    def lend(self, array: Any) -> Any:
        """Return an array's proxy."""
        if array is None or isinstance(array, Proxy):
            return array
        if id(array) not in self._proxies:
            proxy = self._proxies[id(array)] = Proxy(convert.to_tensor(array), is_trainable(array))
            self._originals[id(proxy)] = array
        return self._proxies[id(array)]

    def take_back(self, array: Any) -> Any:
        """Undo `lend`. For any other proxy, return the tensor behind it."""
        if id(array) in self._originals:
            return self._originals[id(array)]
        return converted(array) if isinstance(array, Proxy) else array


def _ours(array: Any) -> Any:
    return converted(array) if isinstance(array, torch.Tensor) else array


def call(
    module: Module,
    tensors: dict[str, Any],
    args: tuple[Any, ...],
    kwargs: dict[str, Any],
    tie_weights: bool,
    strict: bool,
) -> tuple[Any, dict[str, Any]]:
    """Return a module's result, and the new tensor of each given name that it assigned to."""
    loan = _Loan()
    inputs: list[Any] = [args, kwargs]
    is_nested = borrowed.copies is not None
    enabled = state.grad_enabled and (not is_nested or torch.is_grad_enabled())
    regions.observe(id(module), functools.partial(_Settings, module))
    with lock:
        _check(module, tensors, inputs)
        assigned = _assignments(module, tensors, tie_weights, strict)
        with _restoring(module), grad_mode(enabled), running():
            for name, tensor in assigned.items():
                table, key = _slot(module, name)
                table[key] = loan.lend(tensor)
            try:
                # In place, since a module may fill an argument, such as a cache of keys and values.
                containers.replaced(inputs, loan.lend, in_place=True)
                result = module(*inputs[0], **inputs[1])
            finally:
                containers.replaced(inputs, loan.take_back, in_place=True)
            rebound = {}
            for name, tensor in tensors.items():
                table, key = _slot(module, name)
                if (now := table.get(key)) is not loan.lend(tensor):
                    rebound[name] = _ours(now)
                elif now is not None and not isinstance(tensor, (Tensor, Proxy)):
                    _refuse_lost_write(name, tensor, now.ours)
            result = containers.replaced(result, _ours, in_place=False)
        containers.make_pytrees(result)
    return result, rebound


def _refuse_lost_write(name: str, given: Any, copy: Tensor) -> None:
    if copy._storage.version:
        raise RuntimeError(
            f"functional_call: the module writes to {name!r}, but the write cannot reach a "
            f"{type(given).__module__}.{type(given).__name__}. Pass jt.as_tensor of it, or leave it out."
        )
