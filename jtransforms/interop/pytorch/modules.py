"""Lends a module other tensors for one call."""

from __future__ import annotations

import collections
import contextlib
import difflib
import functools
from collections.abc import Callable, Sequence
from typing import Any

import jax
import numpy as np
import torch
from torch.nn import Module

from jtransforms.base import atomic
from jtransforms.core import history
from jtransforms.core.donation import is_large
from jtransforms.core.grad_mode import grad_mode
from jtransforms.core.state import state
from jtransforms.interop.pytorch import containers, internals
from jtransforms.interop.pytorch.attributes import Snapshot
from jtransforms.interop.pytorch.dispatch import watch_modes
from jtransforms.interop.pytorch.mirrors import check_initialized
from jtransforms.interop.pytorch.running import running
from jtransforms.interop.pytorch.tensors import (
    Proxy,
    borrowed,
    converted,
    is_trainable,
)
from jtransforms.staging import regions
from jtransforms.staging.heap import lock
from jtransforms.tensors import access, convert
from jtransforms.tensors.storage import undoing
from jtransforms.tensors.tensor import Tensor

_TABLES = ("_parameters", "_buffers")
#: Under this name, the wrapper that `torch.compile` returns holds the module.
_COMPILED = "_orig_mod"


def _full_name(module: Module, name: str) -> str:
    """Return a name as the module spells it, with or without the steps that `torch.compile` adds."""
    *path, key = [part for part in name.split(".") if part != _COMPILED]
    owner: Module | None = module
    steps: list[str] = []
    for part in [*path, None]:
        while owner is not None and _COMPILED in owner._modules:
            owner = owner._modules[_COMPILED]
            steps.append(_COMPILED)
        if owner is not None and part is not None:
            owner = owner._modules.get(part)
            steps.append(part)
    if owner is not None and key in owner._modules:
        raise TypeError(f"functional_call: {name!r} names a submodule, not a tensor")
    return ".".join([*steps, key]) if owner is not None else name


def _slot(module: Module, name: str) -> tuple[dict[str, Any], str]:
    """Return the dict that holds a full name's tensor, and its key there."""
    path, _, key = name.rpartition(".")
    with contextlib.suppress(AttributeError):
        attributes = vars(module.get_submodule(path))
        for table in (*map(attributes.get, _TABLES), attributes):
            if table is not None and key in table:
                return table, key
    known = [each for each, _ in (*module.named_parameters(), *module.named_buffers())]
    hint = "".join(f" Did you mean {x!r}?" for x in difflib.get_close_matches(name, known, 1))
    raise RuntimeError(
        f"functional_call: {type(module).__name__} has no parameter, buffer or attribute {name!r}, "
        f"so that tensor would be ignored.{hint}"
    )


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


class _Calling(Module):
    def __init__(self, function: Callable[..., Any]) -> None:
        super().__init__()
        vars(self)["forward"] = function


def as_module(function: Callable[..., Any]) -> Module:
    """Return a module that calls a function."""
    return function if isinstance(function, Module) else _Calling(function)


def call(
    module: Module,
    dictionaries: Sequence[Any],
    args: tuple[Any, ...],
    kwargs: dict[str, Any],
    tie_weights: bool,
    strict: bool,
) -> Any:
    """Return a module's result. If it assigns to a name in one of the dicts, that gets the tensor."""
    internals.check()
    regions.follow(module.forward if type(module) is _Calling else module, type(module).__name__)
    watch_modes()
    given = {
        _full_name(module, name): (dictionary, name)
        for dictionary in dictionaries
        for name in dictionary
    }
    if len(given) < sum(map(len, dictionaries)):
        raise ValueError(f"functional_call: a tensor is named both with and without {_COMPILED!r}")
    tensors = {full: dictionary[name] for full, (dictionary, name) in given.items()}
    inputs: list[Any] = [args, kwargs]
    enabled = state.grad_enabled and (borrowed.copies is None or torch.is_grad_enabled())

    def attempt() -> Any:
        _check(module, tensors, inputs)
        assigned, before = _assignments(module, tensors, tie_weights, strict), Snapshot(module)
        # Those that a write might donate are left out, so that it stays cheap.
        passed = [x for x in tensors.values() if type(x) is Tensor]
        undo_writes = undoing(
            s for s in map(access.locate, passed) if not is_large(s.layout.nbytes)
        )
        undo = [undo_writes, before.undo]

        def forward() -> Any:
            with grad_mode(enabled):
                result, rebound = running(lambda: _forward(module, assigned, inputs), undo)
            before.keep_changes()
            for full in rebound.keys() & given.keys():
                dictionary, name = given[full]
                undo.append(functools.partial(dictionary.__setitem__, name, tensors[full]))
                dictionary[name] = rebound[full]
            return result

        return atomic.unless_failed(forward, lambda: [step() for step in undo])

    return atomic.within(lock, attempt)


def _forward(
    module: Module, assigned: dict[str, Any], inputs: list[Any]
) -> tuple[Any, dict[str, Any]]:
    """Return a module's result, and the new tensor of each lent name that it assigned to."""
    loan, slots = _Loan(), {name: _slot(module, name) for name in assigned}
    originals = [table[key] for table, key in slots.values()]
    for name, (table, key) in slots.items():
        table[key] = loan.lend(assigned[name])

    def run() -> Any:
        # In place, since a module may fill an argument, such as a cache of keys and values.
        containers.replaced(inputs, loan.lend, in_place=True)
        return module(*inputs[0], **inputs[1])

    result = atomic.restoring(
        run, lambda: containers.replaced(inputs, loan.take_back, in_place=True)
    )
    rebound = {}
    for name, (table, key) in slots.items():
        if (now := table.get(key)) is not loan.lend(assigned[name]):
            rebound[name] = _ours(now)
        elif isinstance(assigned[name], (jax.Array, np.ndarray)):
            _refuse_lost_write(name, assigned[name], now.link.ours)
    for (table, key), original in zip(slots.values(), originals, strict=True):
        table[key] = original
    result = containers.replaced(result, _ours, in_place=False)
    containers.make_pytrees(result)
    return result, rebound


def _refuse_lost_write(name: str, given: Any, copy: Tensor) -> None:
    if copy._storage.version:
        raise RuntimeError(
            f"functional_call: the module writes to {name!r}, but the write cannot reach a "
            f"{type(given).__module__}.{type(given).__name__}. Pass jt.as_tensor of it."
        )
