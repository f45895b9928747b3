"""PyTorch functions that need PyTorch's own objects as their arguments, and not our tensors."""

from __future__ import annotations

import functools
import weakref
from collections.abc import Callable
from typing import Any

import torch

from jtransforms.core.state import state
from jtransforms.interop.pytorch import shadows
from jtransforms.interop.pytorch.arguments import unwrapped, wrapped
from jtransforms.interop.pytorch.dispatch import COMPOSITES, intercepted
from jtransforms.interop.pytorch.running import running
from jtransforms.interop.pytorch.tensors import Proxy, borrowed, converted, is_lasting, is_trainable
from jtransforms.tensors.tensor import Tensor
from jtransforms.transforms.autograd import engine

#: The methods for the `_foreach` functions whose names differ from theirs.
_METHODS = {
    "maximum_": "clamp_min_",
    "minimum_": "clamp_max_",
    "maximum": "clamp_min",
    "minimum": "clamp_max",
}


def _foreach(name: str, /, *args: Any, **kwargs: Any) -> Any:
    """Apply a method to the entries of some lists, one place at a time."""
    count = len(next(x for x in args if isinstance(x, (list, tuple))))

    def one(first: Any, *rest: Any) -> Any:
        if name.startswith("addc") and len(rest) == 3:
            return getattr(first, name)(*rest[:2], value=rest[2])
        if name == "norm":
            return torch.linalg.vector_norm(first, *rest, **kwargs)
        if not isinstance(first, (torch.Tensor, Tensor)):
            return getattr(torch, name)(first, *rest)
        return getattr(first, _METHODS.get(name, name))(*rest, **kwargs)

    if name.startswith("addc") and len(args) == 4 and isinstance(args[3], torch.Tensor):
        args = *args[:3], args[3].unbind()
    columns = [x if isinstance(x, (list, tuple)) else [x] * count for x in args]
    results = intercepted(lambda: [one(*row) for row in zip(*columns, strict=True)])
    return args[0] if name.endswith("_") else tuple(results)


def _shadow(thing: Any) -> Tensor | None:
    is_theirs = is_trainable(thing) and not isinstance(thing, Proxy)
    return (
        shadows.shadow(thing)
        if is_theirs and borrowed.copies is None and state.script is None
        else None
    )


engine.SHADOWS.append(_shadow)


def _gradients(outputs: Any, inputs: Any, **options: Any) -> Any:
    found = engine.grad(outputs, inputs, **options)
    is_ours = all(isinstance(x, Tensor) for x in inputs) and borrowed.copies is None
    return (
        found
        if is_ours
        else wrapped(found, borrowed.copies is None or any(map(is_lasting, inputs)))
    )


def _register_hook(tensor: Any, hook: Callable[[Any], Any]) -> Any:
    lasts = is_lasting(tensor)
    return converted(tensor).register_hook(
        lambda x: running(lambda: unwrapped(hook(wrapped(x, lasts))))
    )


def _register_post_hook(tensor: Any, hook: Callable[[Any], Any]) -> Any:
    reference = weakref.ref(tensor)  # an optimizer knows a parameter by its identity
    return converted(tensor).register_post_accumulate_grad_hook(
        lambda _: running(lambda: hook(reference()))
    )


def _backward(tensor: Any, gradient: Any = None, **options: Any) -> None:
    engine.backward([tensor], [gradient], **options)


COMPOSITES.update(
    {
        torch.autograd.backward: engine.backward,
        torch.autograd.grad: _gradients,
        torch.Tensor.backward: _backward,
        torch.Tensor.register_hook: _register_hook,
        torch.Tensor.register_post_accumulate_grad_hook: _register_post_hook,
        torch._has_compatible_shallow_copy_type: lambda *tensors: True,
    }
)
for _name in dir(torch):
    if _name.startswith("_foreach_") and hasattr(torch.Tensor, _METHODS.get(_name[9:], _name[9:])):
        COMPOSITES[getattr(torch, _name)] = functools.partial(_foreach, _name[9:])
