"""The context in which PyTorch code runs on our tensors, with its `autograd.Function`s as ours."""

from __future__ import annotations

import contextlib
import functools
import sys
import threading
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch._functorch import apis
from torch.autograd.function import _SingleLevelFunction, once_differentiable
from torch.nn.modules import transformer

from jtransforms.core import dtypes
from jtransforms.core.grad_mode import grad_mode
from jtransforms.core.state import state
from jtransforms.core.tensor import Tensor
from jtransforms.interop.pytorch.dispatch import Interception, run, unwrapped, wrapped
from jtransforms.interop.pytorch.tensors import borrowed, unsupported
from jtransforms.ops.random import generator
from jtransforms.transforms import function_context
from jtransforms.transforms.custom_function import Function
from jtransforms.transforms.vmap import vmap

#: Held while a module's attributes, or those in `_PATCHES`, are not as their owners left them.
lock = threading.RLock()

_ONCE = once_differentiable(print).__code__


@contextlib.contextmanager
def running(*, shares_copies: bool = False) -> Iterator[None]:
    """Send this thread's PyTorch calls to our operators, starting in our grad mode."""
    outer = borrowed.copies
    with lock, contextlib.ExitStack() as stack:
        if outer is None:
            dtypes.default.dtype = dtypes.canonical(torch.get_default_dtype())
            stack.callback(delattr, dtypes.default, "dtype")
            for owner, name, replacement in _PATCHES:
                _patch(stack, owner, name, replacement)
            if "torch._dynamo" in sys.modules:  # else nothing is compiled, and the import is slow
                stack.enter_context(torch.compiler.set_stance("force_eager"))
        borrowed.copies = outer if shares_copies and outer is not None else {}
        stack.callback(setattr, borrowed, "copies", outer)
        with torch.set_grad_enabled(state.grad_enabled), Interception():
            yield


def _patch(stack: contextlib.ExitStack, owner: Any, name: str, replacement: Any) -> None:
    """Add a class method, or replace a function for this thread, until the stack is closed."""
    if isinstance(owner, type):
        setattr(owner, name, classmethod(replacement))
        stack.callback(delattr, owner, name)
        return
    original = getattr(owner, name)

    def chosen(*args: Any, **kwargs: Any) -> Any:
        return (original if borrowed.copies is None else replacement)(*args, **kwargs)

    setattr(owner, name, chosen)
    stack.callback(setattr, owner, name, original)


def _vmap(function: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    (in_dims, out_dims, randomness, chunk_size), inputs = args[:4], args[4:]

    def example(*examples: Any) -> Any:
        with running(shares_copies=True):
            return unwrapped(function(*wrapped(examples), **kwargs))

    mapped = vmap(example, in_dims, out_dims, randomness, chunk_size=chunk_size)
    with grad_mode(torch.is_grad_enabled()):
        return wrapped(mapped(*unwrapped(inputs)))


def _accept_ours(cls: Any, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
    return NotImplemented if borrowed.copies is None else run(func, args, kwargs or {})


def _apply(function: Any, *args: Any, **kwargs: Any) -> Any:
    if borrowed.copies is None:  # another thread, which is running plain PyTorch
        return super(_SingleLevelFunction, function).apply(*args, **kwargs)
    name = f"{function.__module__}.{function.__name__}"
    if name == "torch.nn.modules._functions.BackwardHookFunction":
        unsupported("backward hooks")
    if name == "torch.utils.checkpoint.CheckpointFunction":
        # Its backward calls PyTorch's engine, to get the gradients of this very call.
        body, _, *inputs = args
        return body(*inputs)
    if name == "torch.distributions.dirichlet._Dirichlet":
        return torch._sample_dirichlet(*args)  # ours has a derivative of its own
    with grad_mode(torch.is_grad_enabled()):
        return wrapped(_counterpart(function).apply(*unwrapped(args), **unwrapped(kwargs)))


class _Context:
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


def _adapted(method: Callable[..., Any], *, is_forward: bool) -> Callable[..., Any]:
    if getattr(method, "__code__", None) is _ONCE:
        inner = _adapted(method.__wrapped__, is_forward=False)  # type: ignore[attr-defined]
        return function_context.once_differentiable(inner)

    @functools.wraps(method)
    def adapted(*args: Any) -> Any:
        given = [
            _Context(arg) if isinstance(arg, function_context.FunctionCtx) else wrapped(arg)
            for arg in args
        ]
        with running(shares_copies=is_forward):
            result = method(*given)
            if given and isinstance(given[0], _Context):
                given[0]._hand_back()
            return unwrapped(result)

    return adapted


@functools.lru_cache(maxsize=256)
def _counterpart(function: Any) -> type[Function]:
    members: dict[str, Any] = {"generate_vmap_rule": function.generate_vmap_rule}
    for name in ("forward", "setup_context", "vmap", "backward", "vjp", "jvp"):
        if (method := getattr(function, name)) is not getattr(torch.autograd.Function, name):
            is_forward = name in ("forward", "setup_context")
            members[name] = staticmethod(_adapted(method, is_forward=is_forward))
    return type(function.__name__, (Function,), members)


#: A module's draws come from our generator, so that is the one that it seeds, saves and restores.
_SEEDING: dict[str, Callable[..., Any]] = {
    "manual_seed": generator.manual_seed,
    "get_rng_state": lambda: wrapped(generator.get_rng_state()),
    "set_rng_state": lambda new_state: generator.set_rng_state(unwrapped(new_state)),
}

#: What `__torch_function__` would not see.
_PATCHES: tuple[tuple[Any, str, Callable[..., Any]], ...] = (
    # `Function.apply` calls its base's, also when it was bound long ago.
    (_SingleLevelFunction, "apply", _apply),
    # A hook may bring in one of our tensors that it closes over.
    (Tensor, "__torch_function__", _accept_ours),
    (apis, "vmap_impl", _vmap),
    # `nn.Transformer` reads a mask's contents only to choose a kernel.
    (transformer, "_detect_is_causal_mask", lambda mask, is_causal, size=None: is_causal is True),
    *((home, *entry) for home in (torch, torch.random) for entry in _SEEDING.items()),
)
