"""The context in which PyTorch code runs on our tensors."""

from __future__ import annotations

import functools
import sys
from collections.abc import Callable
from typing import Any, TypeVar

import torch
from torch._functorch import apis
from torch.nn.modules import transformer

from jtransforms.base import atomic, dtypes
from jtransforms.core.grad_mode import grad_mode
from jtransforms.core.state import state
from jtransforms.interop.pytorch import seeding
from jtransforms.interop.pytorch.dispatch import Interception, unwrapped, wrapped
from jtransforms.interop.pytorch.tensors import borrowed
from jtransforms.ops.random import generator
from jtransforms.staging.heap import lock
from jtransforms.transforms.vmap import vmap

R = TypeVar("R")


def running(action: Callable[[], R], rollback: list[Any] | None = None) -> R:
    """Call `action` with this thread's PyTorch calls sent to our operators, in our grad mode.

    Its writes to PyTorch's tensors reach them when it has finished. `rollback` gets what reverts them.
    """
    return atomic.within(lock, lambda: _run(action, [] if rollback is None else rollback))


def _run(action: Callable[[], R], rollback: list[Any]) -> R:
    undo: list[Callable[[], object]] = []

    def run() -> R:
        _enter(undo)
        if borrowed.copies is not None and borrowed.region is state.region:
            return action()
        undo.append(functools.partial(_refill, vars(borrowed), vars(borrowed).copy()))
        borrowed.copies, borrowed.region, borrowed.has_drawn = {}, state.region, False
        result = action()
        borrowed.write_back(rollback)
        return result

    def restore() -> None:
        while undo:
            undo[-1]()
            undo.pop()

    return atomic.restoring(run, restore)


def _refill(fields: dict[str, Any], before: dict[str, Any]) -> None:
    fields.clear()
    fields.update(before)


def _enter(undo: list[Callable[[], object]]) -> None:
    """Change PyTorch's state. Each step is first given an `undo` that is safe to call at any time."""
    if borrowed.copies is None:
        for owner, name, replacement in PATCHES:
            undo.append(functools.partial(_put, owner, name, vars(owner).get(name)))
            setattr(owner, name, _for_this_thread(getattr(owner, name), replacement))
        undo.append(vars(dtypes.default).clear)
        dtypes.default.dtype = dtypes.canonical(torch.get_default_dtype())
        if (frames := sys.modules.get("torch._dynamo.eval_frame")) is not None:
            # Until that slow import, nothing is compiled.
            undo.append(functools.partial(frames._set_stance, frames._stance))
            torch.compiler.set_stance("force_eager")
    undo.append(functools.partial(pop_modes, torch._C._len_torch_function_stack()))
    undo.append(functools.partial(torch._C._set_grad_enabled, torch.is_grad_enabled()))
    torch._C._set_grad_enabled(state.grad_enabled)
    torch._C._push_on_torch_function_stack(Interception())


def _put(owner: Any, name: str, original: Any) -> None:
    if original is not None:
        setattr(owner, name, original)
    elif name in vars(owner):
        delattr(owner, name)


def pop_modes(count: int) -> None:
    """Leave so many of PyTorch's function modes on the stack."""
    while torch._C._len_torch_function_stack() > count:
        torch._C._pop_torch_function_stack()


def _for_this_thread(original: Any, replacement: Any) -> Any:
    def chosen(*args: Any, **kwargs: Any) -> Any:
        return (original if borrowed.copies is None else replacement)(*args, **kwargs)

    return chosen


def _vmap(function: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    (in_dims, out_dims, randomness, chunk_size), inputs = args[:4], args[4:]

    def example(*examples: Any) -> Any:
        return running(lambda: unwrapped(function(*wrapped(examples), **kwargs)))

    mapped = vmap(example, in_dims, out_dims, randomness, chunk_size=chunk_size)
    with grad_mode(torch.is_grad_enabled()):
        return wrapped(mapped(*unwrapped(inputs)))


def _before_draw() -> None:
    if borrowed.copies is not None and not borrowed.has_drawn:
        borrowed.has_drawn = True
        seeding.follow_pytorch()


generator.BEFORE_DRAW.append(_before_draw)

#: A module's draws come from our generator, so that is the one that it seeds, saves and restores.
_SEEDING: dict[str, Callable[..., Any]] = {
    "manual_seed": generator.manual_seed,
    "get_rng_state": lambda: wrapped(generator.get_rng_state()),
    "set_rng_state": lambda new_state: generator.set_rng_state(unwrapped(new_state)),
}

#: What `__torch_function__` would not see. Each is in place only while a module runs.
PATCHES: list[tuple[Any, str, Callable[..., Any]]] = [
    (apis, "vmap_impl", _vmap),
    # `nn.Transformer` reads a mask's contents only to choose a kernel.
    (transformer, "_detect_is_causal_mask", lambda mask, is_causal, size=None: is_causal is True),
    *((home, *entry) for home in (torch, torch.random) for entry in _SEEDING.items()),
]
