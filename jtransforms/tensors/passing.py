"""Lets our tensors pass where PyTorch's Python code asks about a tensor without calling a function on it.

The answers depend on who asks, so nothing of PyTorch's is changed. Its C code must never take one of our
tensors for its own, which is why only the few functions listed here are told that it is one.
"""

from __future__ import annotations

import functools
import sys
from typing import Any

_ASKING = {
    "_validate_sample": "torch.distributions.distribution",
    "collate": "torch.utils.data._utils.collate",
    "_cast": "torch.optim.optimizer",
}


def _asker() -> str:
    name: str = sys._getframe(2).f_globals.get("__name__", "")
    return name


def _class(self: Any) -> type:
    module = _ASKING.get(sys._getframe(1).f_code.co_name)
    if module is None or module != _asker():
        return type(self)
    answer_in_kind()
    theirs: type = sys.modules["torch"].Tensor
    return theirs


class Passing:
    """The base of `Tensor` that `isinstance` consults."""

    __slots__ = ()
    __class__ = property(_class, vars(object)["__class__"].__set__)


def _dtype(self: Any) -> Any:
    """The type of the elements."""
    dtype = self._layout.dtype
    return getattr(sys.modules["torch"], dtype.name) if _asker().startswith("torch.") else dtype


def answer_in_kind() -> None:
    """From the first time that PyTorch meets one of our tensors, give its code its own dtypes."""
    tensor: Any = Passing.__subclasses__()[0]
    if "to" in vars(tensor):
        return
    convert = tensor.to

    def to(self: Any, *args: Any, **kwargs: Any) -> Any:
        result = convert(self, *args, **kwargs)
        if _asker() != "torch.optim.optimizer":
            return result
        return (
            sys.modules["torch"].from_dlpack(result.detach().cpu()).clone()
        )  # state that it loads

    tensor.dtype, tensor.to = property(_dtype), functools.wraps(convert)(to)
