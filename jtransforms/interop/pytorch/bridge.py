"""Lets a compiled function use PyTorch's tensors, which it reads afresh and writes back on each call."""

from __future__ import annotations

import dataclasses
import functools
import itertools
from collections.abc import Callable
from typing import Any

import numpy as np
import torch

from jtransforms.base import atomic
from jtransforms.core import history
from jtransforms.core.autodiff import ROOT
from jtransforms.core.errors import Uncompilable
from jtransforms.core.state import state
from jtransforms.interop.pytorch import (
    composites,  # noqa: F401
    mirrors,
)
from jtransforms.interop.pytorch.dispatch import NEEDS_PYTORCH, Interception
from jtransforms.interop.pytorch.running import pop_modes
from jtransforms.interop.pytorch.tensors import (
    Proxy,
    borrowed,
    converted,
    is_lasting,
    is_trainable,
    outlasting,
)
from jtransforms.tensors import symbols
from jtransforms.tensors.storage import Storage
from jtransforms.tensors.tensor import Tensor, handle


@dataclasses.dataclass(frozen=True)
class _Join:
    """Turns one of our tensors into what the function, or its caller, has in its place."""

    is_lasting: bool
    is_input: bool
    is_trainable: bool = False

    def __call__(self, ours: Tensor) -> Any:
        proxy = Proxy(ours, self.is_trainable, self.is_lasting)
        proxy.link.has_history = self.is_trainable
        return proxy if self.is_input else outlasting(proxy)


def is_tensor(thing: Any) -> bool:
    """Return whether something is one of PyTorch's tensors."""
    return issubclass(type(thing), torch.Tensor)


def behind(tensor: Any) -> Tensor | None:
    """Return our tensor that a proxy stands for."""
    return tensor.link.ours if isinstance(tensor, Proxy) else None


def has_attributes(tensor: Any) -> bool:
    """Return whether a twin would lack something: a tensor's attributes, or its class."""
    is_parameter = is_lasting(tensor) and isinstance(tensor, torch.nn.Parameter)
    return is_parameter or len(vars(tensor)) > isinstance(tensor, Proxy)


is_adopted = is_lasting


def split(tensor: Any, is_input: bool) -> tuple[Tensor, _Join]:
    """Return a tensor as ours, and what turns such a one back."""
    if isinstance(tensor, Proxy) and tensor.link.plain is None:
        if tensor.link.has_history and not is_input:
            raise Uncompilable(*NEEDS_PYTORCH, "")
        return converted(tensor), _Join(is_lasting(tensor), is_input)
    tensor = tensor.link.plain if isinstance(tensor, Proxy) else tensor
    if is_input:
        return mirrors.linked(tensor), _Join(False, True, is_trainable(tensor))
    if is_trainable(tensor):
        raise Uncompilable(*NEEDS_PYTORCH, "")
    return mirrors.linked(tensor).clone(), _Join(False, False)


def hides_state(kind: type) -> bool:
    """Return whether PyTorch keeps the state of a type's instances in C++."""
    return issubclass(kind, (torch.Generator, torch.jit.ScriptModule))


def prepare(thing: Any) -> None:
    """Adopt what an optimizer keeps for adopted parameters, which each call would otherwise copy twice."""
    if not issubclass(type(thing), torch.optim.Optimizer) or "state" not in vars(thing):
        return
    kept = symbols.unrecorded(thing.state)
    for entries in (
        x for parameter, x in kept.items() if is_lasting(parameter) and type(x) is dict
    ):
        for name, tensor in entries.items():
            if type(tensor) is torch.Tensor:
                storage = mirrors.Mirror(tensor)
                ours = Storage(storage.value, storage.layout, is_eager=True)
                entries[name] = Proxy(handle(ours, ours.layout), is_lasting=True)


def tracing(action: Callable[[], Any]) -> Any:
    """Call a function with PyTorch's calls sent to our operators."""
    if borrowed.copies is not None:
        return action()
    before = borrowed.is_tracing, torch._C._len_torch_function_stack(), torch.is_grad_enabled()

    def run() -> Any:
        borrowed.is_tracing = True
        torch._C._push_on_torch_function_stack(Interception())
        result = action()
        if torch.is_grad_enabled() != before[2]:
            raise Uncompilable("it leaves PyTorch's grad mode changed", "Use a `with`.", "")
        return result

    def restore() -> None:
        borrowed.is_tracing = before[0]
        pop_modes(before[1])
        torch._C._set_grad_enabled(before[2])

    result = atomic.restoring(run, restore)
    _check_apart()
    return result


def _check_apart() -> None:
    """Each of PyTorch's tensors gets a storage of its own, so a write would not show in its views."""
    used = [
        (x, inner.version)
        for x, inner in state.region.stand_ins.items()
        if type(x) is mirrors.Mirror
    ]
    if any(
        history.is_tracked(state.region.stand_ins[x].value, lambda at: at is ROOT) for x, _ in used
    ):
        raise Uncompilable(
            "it writes a tensor that requires grad into one of PyTorch's", "Detach it.", ""
        )
    groups: dict[int, list[tuple[Any, int]]] = {}
    for storage, version in used:
        if (tensor := storage.tensor()) is not None:
            groups.setdefault(mirrors.place_of(tensor), []).append((tensor, version))
    pairs = map(functools.partial(itertools.combinations, r=2), groups.values())
    for (first, written), (second, also_written) in itertools.chain.from_iterable(pairs):
        if (written or also_written) and np.shares_memory(
            mirrors.on_host(first), mirrors.on_host(second)
        ):
            raise Uncompilable(
                "it writes to a PyTorch tensor and uses another that shares its memory",
                "Take the one as a view of the other inside the function.",
                "",
            )
