"""Finds our function of the same name for each of PyTorch's."""

from __future__ import annotations

import functools
import importlib
from collections.abc import Callable
from typing import Any

import torch
from torch._ops import OpOverloadPacket
from torch.overrides import resolve_name

from jtransforms.dispatch.operator import Operator
from jtransforms.interop.pytorch.substitutes import SUBSTITUTES
from jtransforms.tensors.tensor import Tensor

_NAMESPACES = ("", ".nn.functional", ".linalg", ".fft", ".special")

#: What a tensor can tell without its contents, and what a write cannot change.
FIXED = frozenset({"device", "dtype", "layout", "is_cpu", "is_cuda", "is_meta", "is_nested"})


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
    for name in filter(functools.partial(hasattr, Tensor), dir(torch.Tensor)):
        ours, member = getattr(Tensor, name), getattr(torch.Tensor, name)
        if not isinstance(ours, property):
            if callable(member):
                table.setdefault(member, functools.partial(_call_method, name))
                if name.endswith("_") and not name.startswith("_") and name in vars(torch):
                    table.setdefault(vars(torch)[name], table[member])
        elif name not in FIXED and hasattr(member, "__get__"):
            table[member.__get__] = functools.partial(_get_attribute, name)
            if ours.fset is not None:
                table[member.__set__] = ours.fset
    return table | SUBSTITUTES


def counterpart(func: Any) -> Callable[..., Any] | None:
    """Find ours. An ATen operator takes the arguments of the built-in generated from its schema."""
    table, packet = _counterparts(), getattr(func, "overloadpacket", func)
    if isinstance(packet, OpOverloadPacket) and str(packet).startswith("aten."):
        homes = torch._C._VariableFunctions, torch._C._nn, torch._C.TensorBase
        builtins = (getattr(home, packet.__name__, None) for home in homes)
        return next((table[builtin] for builtin in builtins if builtin in table), None)
    return table.get(func)


def operator_for(func: Any) -> Operator | None:
    """Return the operator that a function's counterpart is, if it is one."""
    ours: Any = counterpart(func)
    is_method = getattr(ours, "func", None) is _call_method
    return getattr(getattr(Tensor, ours.args[0]) if is_method else ours, "operator", None)


def _with_indices(pool: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    return pool(*args, **kwargs | {"return_indices": True})


def _call_method(name: str, tensor: Any, /, *args: Any, **kwargs: Any) -> Any:
    return getattr(tensor, name)(*args, **kwargs)


def _get_attribute(name: str, tensor: Tensor) -> Any:
    return getattr(tensor, name)


def name_of(func: Any) -> str:
    """Return a function's name, for an error message."""
    known = resolve_name(func)
    module = getattr(func, "__module__", None) or "torch"
    return str(known or f"{module}.{getattr(func, '__name__', func)}").removesuffix(".__get__")


def is_write(func: Any) -> bool:
    """Return whether a function changes its first argument."""
    name = getattr(func, "__name__", "")
    is_operator = name.startswith("__i") and hasattr(torch.Tensor, f"__{name[3:]}")
    return is_operator or name == "__setitem__" or (name.endswith("_") and not name.endswith("__"))
