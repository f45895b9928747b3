"""How tensors print."""

from __future__ import annotations

from typing import Any

import numpy as np

from jtransforms.core import access, checks, dtypes
from jtransforms.core.autodiff import TensorWrapper
from jtransforms.core.batching import BatchedTensor
from jtransforms.core.operator import attach
from jtransforms.core.primitive import Wrapper
from jtransforms.core.pytree import pending_leaf
from jtransforms.core.tensor import Tensor
from jtransforms.core.types import Value


def _show_array(array: Value) -> str:
    dtype = dtypes.from_numpy(array.dtype)
    if not checks.is_known(array):
        return f"tensor(<traced>, size={array.shape}, dtype={dtype})"
    host = checks.to_host(array, "", "")
    shown = host.astype(np.float32) if dtype is dtypes.bfloat16 else host
    text = np.array2string(
        shown, precision=4, separator=", ", prefix="tensor(", floatmode="maxprec_equal"
    )
    size = f", size={host.shape}" if not host.size and host.ndim != 1 else ""
    is_default = dtype is dtypes.default_for(dtype.category)
    return f"tensor({text}{size}{'' if is_default else f', dtype={dtype}'})"


def describe_wrapper(wrapper: Wrapper) -> str:
    """Return a wrapper's class and tags, up to where its value goes."""
    level = wrapper.level
    tags = f"level={level.depth + 1}" if level.alive else "dead"
    if isinstance(wrapper, BatchedTensor):
        tags += f", bdim={wrapper.bdim}"
    elif isinstance(wrapper, TensorWrapper):
        tags += f", {level.kind}"
    return f"{type(wrapper).__name__}({tags}, value="


def show(value: Value) -> str:
    """Return a value's contents inside the nesting of its levels."""
    if not isinstance(value, Wrapper):
        return _show_array(value)
    inner = show(value.value).replace("\n", "\n    ")
    return f"{describe_wrapper(value)}\n    {inner}\n)"


def _repr(self: Tensor) -> str:
    for leaf in pending_leaf(self):
        return f"tensor({leaf!r})"
    stored = self._storage.value
    escaped = isinstance(stored, BatchedTensor) and not stored.is_alive
    if escaped or not all(level.alive for level, _ in self._layout.mapped):
        return f"tensor(<escaped from vmap>, size={self._layout.shape})"
    return show(access.read(self))


def _format(self: Tensor, format_spec: str) -> str:
    if format_spec or (not self.ndim and checks.is_known(access.read(self))):
        number: Any = self.item()
        return format(number, format_spec)
    return repr(self)


attach("__repr__", _repr)
attach("__format__", _format)
