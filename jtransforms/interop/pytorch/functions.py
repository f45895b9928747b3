"""Runs a module's `torch.autograd.Function`s as ours.

`apply` is written in C, and is often bound long before a call, so it cannot be replaced. But it asks the
class for `_backward_cls`, then for `forward`, and then for `setup_context`, and those answers can.
"""

from __future__ import annotations

import functools
import threading
from collections.abc import Callable
from itertools import compress
from typing import Any

import torch
from torch.autograd.function import BackwardCFunction, FunctionMeta, once_differentiable

from jtransforms.core.grad_mode import grad_mode
from jtransforms.interop.pytorch.arguments import involves_ours, tensors_in, unwrapped, wrapped
from jtransforms.interop.pytorch.running import PATCHES, running
from jtransforms.interop.pytorch.tensors import borrowed, is_lasting
from jtransforms.transforms import function_context
from jtransforms.transforms.custom_function import Function

_ONCE = once_differentiable(print).__code__


class _Progress(threading.local):
    #: The function whose `apply` has begun, and the grad mode that it was called in.
    begun: tuple[Any, bool] | None = None
    #: The function whose `apply` will next ask for `setup_context`, which ours has already run.
    done: Any = None


_progress = _Progress()


def _look_up(function: Any, name: str) -> Any:
    found, begun = type.__getattribute__(function, name), _progress.begun
    if name == "_backward_cls":
        _progress.begun, _progress.done = (function, torch.is_grad_enabled()), None
    elif name == "forward" and begun is not None and begun[0] is function:
        _progress.begun = None
        return functools.partial(_forward, *begun)
    elif name == "setup_context" and _progress.done is function:
        _progress.done = None
        return lambda ctx, inputs, output: None
    return found


PATCHES.append((FunctionMeta, "__getattribute__", _look_up))


def _forward(function: Any, is_grad_enabled: bool, /, *args: Any, **kwargs: Any) -> Any:
    if borrowed.copies is None and not involves_ours((args, kwargs)):
        return type.__getattribute__(function, "forward")(*args, **kwargs)
    has_context = bool(args) and isinstance(args[0], BackwardCFunction)
    with torch.set_grad_enabled(is_grad_enabled):
        result = _apply(function, *args[has_context:], **kwargs)
    _progress.done = None if has_context else function
    return result


def _apply(function: Any, *args: Any, **kwargs: Any) -> Any:
    name = f"{function.__module__}.{function.__name__}"
    if name == "torch.nn.modules._functions.BackwardHookFunction":
        return _with_hooks(args)
    if name == "torch.utils.checkpoint.CheckpointFunction":
        # Its backward calls PyTorch's engine, to get the gradients of this very call.
        body, _, *inputs = args
        return body(*inputs)
    if name == "torch.distributions.dirichlet._Dirichlet":
        return torch._sample_dirichlet(*args)  # ours has a derivative of its own
    with grad_mode(torch.is_grad_enabled()):
        result = _counterpart(function).apply(*unwrapped(args), **unwrapped(kwargs))
    return wrapped(result, any(map(is_lasting, tensors_in(args))))


class _HookPoint(list[Callable[..., Any]]):
    """The `grad_fn` with which PyTorch's code for a module's backward hooks registers them."""

    register_hook = list.append

    def name(self) -> str:
        return "BackwardHookFunctionBackward"


def _hooked(hook: Any, gradients: Any) -> Any:
    return unwrapped(hook(gradients, gradients))


class _Hooked(Function):
    """Changes nothing, and shows the gradients of all its tensors to some hooks at once."""

    @staticmethod
    def forward(ctx: Any, hooks: Callable[[], _HookPoint], *tensors: Any) -> Any:
        ctx.hooks = hooks
        ctx.set_materialize_grads(False)
        ctx.mark_non_differentiable(*compress(tensors, [not x for x in ctx.needs_input_grad[1:]]))
        return tensors

    @staticmethod
    def backward(ctx: Any, *gradients: Any) -> Any:
        for hook in ctx.hooks():
            given = wrapped(gradients)
            gradients = running(functools.partial(_hooked, hook, given)) or gradients
        return None, *gradients


def _with_hooks(tensors: tuple[Any, ...]) -> Any:
    hooks = _HookPoint()
    results = _Hooked.apply(lambda: hooks, *unwrapped(tensors))
    proxies = wrapped(results, any(map(is_lasting, tensors)))
    for ours, proxy in zip(results, proxies, strict=True):
        if ours.requires_grad:
            ours.register_hook(lambda _: None)  # so that no program takes the backward pass away
        proxy.link.grad_fn = hooks
    return proxies


class Context:
    """Shows our `ctx` to PyTorch code: tensors go in as ours, and come out as proxies."""

    def __init__(self, ctx: function_context.FunctionCtx) -> None:
        vars(self)["_ours"] = ctx

    def __getattr__(self, name: str) -> Any:
        member = getattr(self._ours, name)
        if callable(getattr(function_context.FunctionCtx, name, None)):
            return lambda *args, **kwargs: member(*unwrapped(args), **kwargs)
        if type(member) in (list, dict):  # the caller may fill it
            return vars(self).setdefault(name, wrapped(member))
        return wrapped(member)

    def __setattr__(self, name: str, value: Any) -> None:
        vars(self).pop(name, None)
        setattr(self._ours, name, unwrapped(value))

    def _hand_back(self) -> None:
        for name in vars(self).keys() - {"_ours"}:
            setattr(self, name, vars(self)[name])


def _adapted(method: Callable[..., Any]) -> Callable[..., Any]:
    if getattr(method, "__code__", None) is _ONCE:
        inner = _adapted(method.__wrapped__)  # type: ignore[attr-defined]
        return function_context.once_differentiable(inner)

    @functools.wraps(method)
    def adapted(*args: Any) -> Any:
        given = [
            Context(arg) if isinstance(arg, function_context.FunctionCtx) else wrapped(arg)
            for arg in args
        ]

        def call() -> Any:
            result = method(*given)
            if given and isinstance(given[0], Context):
                given[0]._hand_back()
            return unwrapped(result)

        return running(call)

    return adapted


@functools.lru_cache(maxsize=256)
def _counterpart(function: Any) -> type[Function]:
    members: dict[str, Any] = {"generate_vmap_rule": function.generate_vmap_rule}
    for name in ("forward", "setup_context", "vmap", "backward", "vjp", "jvp"):
        if (method := getattr(function, name)) is not getattr(torch.autograd.Function, name):
            members[name] = staticmethod(_adapted(method))
    return type(function.__name__, (Function,), members)
