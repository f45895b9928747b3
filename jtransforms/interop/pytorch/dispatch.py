"""Sends each call of a PyTorch function to our function of the same name."""

from __future__ import annotations

import functools
import importlib
import operator
import types
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch._ops import OpOverloadPacket
from torch.overrides import TorchFunctionMode, redispatch_function, resolve_name

from jtransforms.base import atomic, dtypes
from jtransforms.base.dtypes import DType
from jtransforms.base.types import Size
from jtransforms.core.checks import Undecided
from jtransforms.core.errors import Uncompilable
from jtransforms.core.grad_mode import grad_mode
from jtransforms.core.state import state
from jtransforms.interop.pytorch.mirrors import on_host, plainly, to_torch
from jtransforms.interop.pytorch.substitutes import SUBSTITUTES
from jtransforms.interop.pytorch.tensors import (
    Proxy,
    borrowed,
    converted,
    is_lasting,
    is_plain,
    is_trainable,
    settled,
    torch_dtype,
    unsupported,
)
from jtransforms.staging import regions
from jtransforms.tensors import devices, symbols
from jtransforms.tensors.tensor import Tensor
from jtransforms.xla.tracing import is_tracing

_NAMESPACES = ("", ".nn.functional", ".linalg", ".fft", ".special")

#: Their Python functions only call others, so one that we lack can run as it is written.
_COMPOSITE = ("torch._lowrank", "torch.functional", "torch.nn.functional", "torch.nn.init")

#: What a tensor can tell without its contents, and what a write cannot change.
_FIXED = frozenset({"device", "dtype", "layout", "is_cpu", "is_cuda", "is_meta", "is_nested"})

_REQUIRES_GRAD = vars(torch._C.TensorBase)["requires_grad"].__get__
_DETACHING = (torch.detach, torch.Tensor.detach, vars(torch._C.TensorBase)["data"].__get__)
#: The members of a tensor that belong to PyTorch's own autograd.
_AUTOGRAD = frozenset(
    {
        "backward",
        "grad",
        "grad_fn",
        "is_leaf",
        "register_hook",
        "requires_grad",
        "requires_grad_",
        "retain_grad",
    }
)
NEEDS_PYTORCH = (
    "it uses PyTorch's autograd on tensors that are not adopted",
    "Call jt.adopt on their module, or detach them.",
)


def _each(convert: Callable[[Any], Any], items: Any) -> Any:
    """Convert a container's items. If none changes, it stays the same object."""
    old = list(items.values() if isinstance(items, dict) else items)
    new = list(map(convert, old))
    if all(map(operator.is_, old, new)):
        return items
    if isinstance(items, dict):
        return dict(zip(items, new, strict=True))
    return getattr(items, "_make", type(items))(new)


def _is_container(thing: Any) -> bool:
    return type(thing) in (tuple, list, dict) or hasattr(type(thing), "_make")


def unwrapped(thing: Any) -> Any:
    """Put our tensors in place of PyTorch's, in tuples, lists and dicts too."""
    if isinstance(thing, torch.Tensor):
        return converted(thing)
    return _each(unwrapped, thing) if _is_container(thing) else thing


def wrapped(thing: Any) -> Any:
    """Put proxies in place of our tensors, in tuples, lists and dicts too."""
    if isinstance(thing, Tensor):
        return Proxy(thing)
    return _each(wrapped, thing) if _is_container(thing) else thing


def _plain(thing: Any) -> Any:
    if isinstance(thing, Proxy):
        return thing if (plain := settled(thing)) is None else plain
    return _each(_plain, thing) if _is_container(thing) else thing


def _argument(thing: Any) -> Any:
    if symbols.is_symbol(thing):
        return thing
    if isinstance(thing, torch.Tensor):
        return converted(thing)
    if isinstance(thing, torch.device):
        return None  # JAX places the results
    if isinstance(thing, (torch.layout, torch.memory_format)):
        kind: Any = getattr(devices, type(thing).__name__)
        name = str(thing).removeprefix("torch.")
        return kind[name] if name in kind.__members__ else unsupported(str(thing))
    if isinstance(thing, torch.Generator):
        unsupported("a torch.Generator")
    if isinstance(thing, torch.Size):
        return tuple(thing)
    if isinstance(thing, slice):
        return slice(*map(_argument, (thing.start, thing.stop, thing.step)))
    return _each(_argument, thing) if _is_container(thing) else thing


def _result(thing: Any) -> Any:
    if isinstance(thing, Size):
        return torch.Size(thing)
    return torch_dtype(thing) if isinstance(thing, DType) else wrapped(thing)


@functools.cache
def _counterparts() -> dict[Any, Callable[..., Any]]:
    """Return our function for each of PyTorch's, and for each accessor of a tensor's attribute."""
    table: dict[Any, Any] = {}
    for path in _NAMESPACES:
        theirs = importlib.import_module(f"torch{path}")
        for name, ours in vars(importlib.import_module(f"jtransforms{path}")).items():
            function = vars(theirs).get(name)
            if callable(function) and callable(ours) and not isinstance(ours, type):
                table.setdefault(function, ours)
            if variant := vars(theirs).get(f"{name}_with_indices"):
                table[variant] = functools.partial(_with_indices, ours)
    for name in set(dir(Tensor)) & set(dir(torch.Tensor)):
        ours, member = getattr(Tensor, name), getattr(torch.Tensor, name)
        if not isinstance(ours, property):
            if callable(member):
                table.setdefault(member, functools.partial(_call_method, name))
                if name.endswith("_") and not name.startswith("_") and name in vars(torch):
                    table.setdefault(vars(torch)[name], table[member])
        elif name not in _FIXED and hasattr(member, "__get__"):
            table[member.__get__] = functools.partial(_get_attribute, name)
            if ours.fset is not None:
                table[member.__set__] = ours.fset
    return table | SUBSTITUTES


def _counterpart(func: Any) -> Callable[..., Any] | None:
    """Find ours. An ATen operator takes the arguments of the built-in generated from its schema."""
    table, packet = _counterparts(), getattr(func, "overloadpacket", func)
    if isinstance(packet, OpOverloadPacket) and str(packet).startswith("aten."):
        homes = torch._C._VariableFunctions, torch._C._nn, torch._C.TensorBase
        builtins = (getattr(home, packet.__name__, None) for home in homes)
        return next((table[builtin] for builtin in builtins if builtin in table), None)
    return table.get(func)


def _with_indices(pool: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    return pool(*args, **kwargs | {"return_indices": True})


def _call_method(name: str, tensor: Any, /, *args: Any, **kwargs: Any) -> Any:
    return getattr(tensor, name)(*args, **kwargs)


def _get_attribute(name: str, tensor: Tensor) -> Any:
    return getattr(tensor, name)


def _name(func: Any) -> str:
    known = resolve_name(func)
    module = getattr(func, "__module__", None) or "torch"
    return str(known or f"{module}.{getattr(func, '__name__', func)}").removesuffix(".__get__")


def _holds(kind: Any, thing: Any) -> bool:
    if issubclass(type(thing), (tuple, list, dict)):
        return any(_holds(kind, x) for x in (thing.values() if isinstance(thing, dict) else thing))
    return issubclass(type(thing), kind)


def _without_counterpart(func: Any, args: Any, kwargs: dict[str, Any]) -> Any:
    """Leave to PyTorch what neither reads a tensor's contents nor makes a tensor."""
    if isinstance(func, types.FunctionType) and func.__module__ in _COMPOSITE:
        with Interception():
            return redispatch_function(func, (), args, kwargs)  # type: ignore[no-untyped-call]
    is_getter = getattr(func, "__name__", "") == "__get__"
    attribute = getattr(func.__self__, "__name__", "") if is_getter else ""
    if (
        attribute in _FIXED
        or attribute.startswith("is_")
        or not _holds((torch.Tensor, Tensor), (args, kwargs))
    ):
        args, kwargs = _pinned((args, kwargs))
        call = functools.partial(func, *args, **kwargs)
        result = atomic.within(torch._C.DisableTorchFunctionSubclass(), call)
        if not _holds(torch.Tensor, result):
            return result
    unsupported(_name(func))


def _is_write(func: Any) -> bool:
    name = getattr(func, "__name__", "")
    is_operator = name.startswith("__i") and hasattr(torch.Tensor, f"__{name[3:]}")
    return is_operator or name == "__setitem__" or (name.endswith("_") and not name.endswith("__"))


def _write_to_pytorch(func: Any, args: Any, kwargs: dict[str, Any]) -> Any:
    """Change one of PyTorch's tensors by ours, outside any module."""

    def plain(thing: Any) -> Any:
        thing = converted(thing) if isinstance(thing, Proxy) else thing
        if not isinstance(thing, Tensor):
            return _each(plain, thing) if _is_container(thing) else thing
        if is_tracing() or not is_plain(thing):
            raise RuntimeError(
                f"{_name(func)}: cannot write a traced, batched or tracked tensor into one of "
                "PyTorch's here. Return it from the transformed function, and write it there."
            )
        return to_torch(thing, args[0].device)

    return func(*plain(tuple(args)), **plain(kwargs))


def _modes() -> tuple[Any, ...]:
    return torch.is_grad_enabled(), torch.get_default_dtype(), torch.is_autocast_enabled("cpu")


def watch_modes() -> None:
    """Let the programs being traced depend on the modes that PyTorch had when they were called."""
    regions.watch(_modes, _modes)


def _tensors_in(thing: Any) -> Iterator[Any]:
    if type(thing) in (tuple, list, dict) or hasattr(type(thing), "_make"):
        for item in thing.values() if type(thing) is dict else thing:
            yield from _tensors_in(item)
    elif issubclass(type(thing), (torch.Tensor, Tensor)):
        yield thing


def _has_history(tensor: Any) -> bool:
    if isinstance(tensor, Proxy):
        return tensor.link.has_history
    return is_trainable(tensor)


def _draw(func: Any, args: Any, kwargs: dict[str, Any], undo: list[Any]) -> Any:
    undo.append(functools.partial(plainly, torch.set_rng_state, plainly(torch.get_rng_state)))
    return on_host(plainly(lambda: func(*args, **kwargs)))


def _fed_draw(func: Any, args: Any, kwargs: dict[str, Any]) -> Any:
    """Let PyTorch itself draw before each run, so that the numbers are those of an uncompiled call."""
    if not state.region.can_assume():
        raise Undecided(f"{_name(func)} cannot draw again in each step of a compiled loop")
    if args and isinstance(args[0], torch.Tensor):
        like = converted(args[0])
        blank = functools.partial(torch.empty, like.shape, dtype=torch_dtype(like.dtype))
        args = plainly(blank), *args[1:]
    script, draw = state.script, functools.partial(_draw, func, *_pinned((args, kwargs)))
    return Proxy(script.fed(script.add(draw, script.count, is_pure=False)).clone())


def _pinned(thing: Any) -> Any:
    thing = symbols.pinned(thing)
    return _each(_pinned, thing) if _is_container(thing) else thing


def _without_ours(func: Any, args: Any, kwargs: dict[str, Any]) -> Any:
    """Let PyTorch compute a call, or else refuse it so that Python asks our reflected operator."""
    args, kwargs = _pinned((args, kwargs))
    if args and isinstance(args[0], torch.Tensor) and _is_write(func):
        return _write_to_pytorch(func, args, kwargs)
    call = functools.partial(func, *args, **kwargs)
    return atomic.within(torch._C.DisableTorchFunctionSubclass(), call)


def _while_tracing(
    func: Any, ours: Any, args: Any, kwargs: dict[str, Any], given: list[Any]
) -> Any:
    """Take what an uncompiled call would leave to PyTorch, or return `NotImplemented`."""
    name = getattr(getattr(func, "__self__", None), "__name__", None) or func.__name__
    is_own = bool(args) and isinstance(args[0], torch.Tensor) and not is_lasting(args[0])
    if is_own and name in _AUTOGRAD and (_has_history(args[0]) or not isinstance(args[0], Proxy)):
        if name == "requires_grad" and func.__name__ == "__get__":
            return _has_history(args[0])
        raise Uncompilable(*NEEDS_PYTORCH)
    is_random = "random" in getattr(getattr(ours, "operator", None), "tags", ())
    if (
        is_random
        and (not given or (is_own and name.endswith("_like")))
        and state.script is not None
    ):
        return _fed_draw(func, args, kwargs)
    return NotImplemented


def run(func: Any, args: Any, kwargs: dict[str, Any]) -> Any:
    """Compute a PyTorch function with our operators."""
    is_lent = borrowed.copies is not None
    if not (is_lent or borrowed.is_tracing):
        args, kwargs = _plain((args, kwargs))  # a hook or a cache may have kept a proxy
        if not _holds(Proxy, (args, kwargs)):
            return _without_ours(func, args, kwargs)
    ours, given = _counterpart(func), list(_tensors_in((args, kwargs)))
    if borrowed.is_tracing:
        watch_modes()
        result = NotImplemented if is_lent else _while_tracing(func, ours, args, kwargs, given)
        if result is not NotImplemented:
            return result
    if ours is None:
        return _without_counterpart(func, args, kwargs)
    if func == _REQUIRES_GRAD and is_trainable(args[0]):
        return True
    if torch.is_autocast_enabled("cpu") or torch.is_autocast_enabled("cuda"):
        raise NotImplementedError(
            "functional_call: torch.autocast is not supported. Cast the tensors that you pass."
        )
    if not (is_lent or borrowed.is_tracing) and _is_write(func) and not isinstance(args[0], Proxy):
        return _write_to_pytorch(func, args, kwargs)
    converted_args, named = _argument(tuple(args)), _argument(kwargs)
    with grad_mode(torch.is_grad_enabled() and (is_lent or state.grad_enabled)):
        result = ours(*converted_args, **named)
    if isinstance(result, Tensor) and converted_args and result is converted_args[0]:
        return args[0]
    lasts = any(map(is_lasting, given))
    if not (is_lent or lasts) and any(isinstance(x, Tensor) for x in given):
        return result
    result = _result(result)
    records = not is_lent and torch.is_grad_enabled() and any(map(_has_history, given))
    records = records and func not in _DETACHING
    for proxy in _tensors_in(result) if lasts or records else ():
        proxy.link.is_lasting = lasts
        proxy.link.has_history = records and dtypes.is_inexact(proxy.link.ours.dtype.dtype)
    return result


Proxy.handler = run


class Interception(TorchFunctionMode):
    """Takes the calls without a proxy too: factories, and operations on a module's own tensors."""

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        return run(func, args, kwargs or {})
