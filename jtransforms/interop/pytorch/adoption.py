"""Moves PyTorch's tensors onto our storage and back, in place, so that every reference to them holds."""

from __future__ import annotations

import functools
from typing import Any

import torch
from torch.nn import Module

from jtransforms.core.batching import VmapLevel
from jtransforms.core.state import state
from jtransforms.interop.pytorch import containers, internals, snapshots
from jtransforms.interop.pytorch.arguments import tensors_in
from jtransforms.interop.pytorch.running import patch_for_good, running
from jtransforms.interop.pytorch.tensors import (
    Proxy,
    become_plain,
    become_proxy,
    borrowed,
    converted,
    is_lasting,
)
from jtransforms.tensors.tensor import Tensor


def _tensors_of(model: Any) -> list[torch.Tensor]:
    return [*model.parameters(), *model.buffers()] if isinstance(model, Module) else [model]


def _modules_of(model: Any) -> list[Module]:
    return list(model.modules()) if isinstance(model, Module) else []


def _call(module: Module, /, *args: Any, **kwargs: Any) -> Any:
    """Give a module proxies for our tensors, since its code may ask them anything of PyTorch's."""
    lend = lambda array: Proxy(array, is_lasting=True) if isinstance(array, Tensor) else array
    given = (*args, *kwargs.values())
    # What a module passes on to its parts can be large, such as a cache, and holds proxies already.
    if args and type(args[0]) is Proxy:
        given = tuple(x for x in tensors_in(given) if type(x) is not Proxy)
    if any(isinstance(x, (Tensor, tuple, list, dict)) for x in given):
        args, kwargs = containers.replaced((args, kwargs), lend, in_place=False)
    call = functools.partial(module._call_impl, *args, **kwargs)
    # Under `vmap`, its factories and draws must be ours too.
    is_mapped = borrowed.copies is None and any(type(level) is VmapLevel for level in state.levels)
    return running(call) if is_mapped else call()


def adopt(model: Any) -> None:
    """Adopt all of a module's tensors, or none if one of them cannot be."""
    internals.check()
    tensors = [x for x in _tensors_of(model) if not isinstance(x, Proxy)]
    for tensor in tensors:
        if tensor.grad_fn is not None:
            raise RuntimeError(
                f"adopt: a tensor of shape {tuple(tensor.shape)} is no leaf. Detach it first."
            )
    copies = snapshots.together([*tensors, *(x.grad for x in tensors if x.grad is not None)])
    patch_for_good()
    for tensor in tensors:
        ours = copies[id(tensor)].requires_grad_(tensor.requires_grad)
        if tensor.grad is not None:
            ours.grad = copies[id(tensor.grad)]
        before, after = tensor._backward_hooks or {}, tensor._post_accumulate_grad_hooks or {}
        become_proxy(tensor, ours)
        for hook in before.values():
            tensor.register_hook(hook)  # type: ignore[no-untyped-call]
        for hook in after.values():
            tensor.register_post_accumulate_grad_hook(hook)  # type: ignore[no-untyped-call]
    for module in _modules_of(model):
        # PyTorch calls this in place of the module's own code, and leaves it out of copies and pickles.
        module._compiled_call_impl = functools.partial(_call, module)


def release(model: Any) -> None:
    """Give a module's adopted tensors back to PyTorch."""
    tensors: list[Any] = list(filter(is_lasting, _tensors_of(model)))
    plain = [snapshots.snapshot(converted(x)) for x in tensors]
    for tensor, values in zip(tensors, plain, strict=True):
        ours = converted(tensor)
        become_plain(tensor, values.requires_grad_(ours.requires_grad))
        tensor.grad = None if ours.grad is None else snapshots.snapshot(ours.grad)
        ours.detach_()  # which programs that captured it notice
    snapshots.forget()
    for module in _modules_of(model):
        if getattr(module._compiled_call_impl, "func", None) is _call:
            del module._compiled_call_impl
