"""How tensors print."""

from __future__ import annotations

import sys
from typing import Any, TextIO

import numpy as np

from jtransforms.base import dtypes
from jtransforms.base.types import Value
from jtransforms.core import checks
from jtransforms.core.agreement import can_split
from jtransforms.core.autodiff import ROOT, TensorWrapper
from jtransforms.core.batching import BatchedTensor, is_batched
from jtransforms.core.errors import Uncompilable
from jtransforms.core.primitive import Wrapper, innermost, shed
from jtransforms.core.state import state
from jtransforms.dispatch.operator import attach
from jtransforms.tensors import access
from jtransforms.tensors.pytree import pending_leaf
from jtransforms.tensors.tensor import Tensor, wrap
from jtransforms.tensors.views import kinds as views
from jtransforms.xla.tracing import is_tracing

_PROFILES: dict[str, dict[str, Any]] = {
    "default": {"precision": 4, "threshold": 1000, "edgeitems": 3, "max_line_width": 80},
    "short": {"precision": 2, "threshold": 1000, "edgeitems": 2, "max_line_width": 80},
    "full": {"precision": 4, "threshold": sys.maxsize, "edgeitems": 3, "max_line_width": 80},
}
_options = dict(_PROFILES["default"])


def set_printoptions(
    precision: int | None = None,
    threshold: float | None = None,
    edgeitems: int | None = None,
    linewidth: int | None = None,
    profile: str | None = None,
    sci_mode: bool | None = None,
) -> None:
    """Set how tensors print. `profile` is "default", "short" or "full", and the rest override it."""
    if profile is not None and profile not in _PROFILES:
        raise ValueError(f"set_printoptions: profile is one of {list(_PROFILES)}, got {profile!r}")
    given = zip(_PROFILES["default"], (precision, threshold, edgeitems, linewidth), strict=True)
    _options.update(_PROFILES.get(profile or "", {}))
    _options.update({name: option for name, option in given if option is not None})
    scientific = {"float_kind": f"{{:.{_options['precision']}e}}".format} if sci_mode else None
    _options.update(suppress_small=sci_mode is False, formatter=scientific)


def _show_array(array: Value) -> str:
    dtype = dtypes.from_numpy(array.dtype)
    if not checks.is_known(array) and state.script is not None:
        raise Uncompilable("it turns a tensor into text", "Return the tensor, and show it outside.")
    if not checks.is_known(array):
        return f"tensor(<traced>, size={array.shape}, dtype={dtype})"
    host = checks.to_host(array, "", "")
    shown = host.astype(np.float32) if dtypes.bits_of(dtype) is not None else host
    text = np.array2string(
        shown, separator=", ", prefix="tensor(", floatmode="maxprec_equal", **_options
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
    if value.level is ROOT and isinstance(value, TensorWrapper):
        tag = "requires_grad=True" if value.history[0].backward is None else "grad_fn=<Backward>"
        return f"{show(value.value)[:-1]}, {tag})"
    inner = show(value.value).replace("\n", "\n    ")
    return f"{describe_wrapper(value)}\n    {inner}\n)"


def _has_escaped(tensor: Tensor) -> bool:
    value = tensor._storage.value
    while isinstance(value, Wrapper):
        if isinstance(value, BatchedTensor) and not value.is_alive:
            return True
        value = value.value
    return not all(level.alive for level, _ in tensor._layout.mapped)


def _repr(self: Tensor) -> str:
    for leaf in pending_leaf(self):
        return f"tensor({leaf!r})"
    if _has_escaped(self):
        return f"tensor(<escaped from vmap>, size={self._layout.shape})"
    return show(access.read(self))


def _format(self: Tensor, format_spec: str) -> str:
    value = access.read(self)
    # An integer in text is often a key. Where examples differ, it is shown whole unless they can part.
    is_key = self.dtype.category == dtypes.INTEGRAL and (can_split(value) or not is_batched(value))
    can_ask = not is_tracing() or (state.region is not None and state.region.can_assume())
    if format_spec or (not self.ndim and (checks.is_known(value) or (is_key and can_ask))):
        number: Any = self.item()
        return format(number, format_spec)
    return repr(self)


def _outline(value: Value) -> str:
    if isinstance(value, Wrapper):
        return f"{describe_wrapper(value)}{_outline(value.value)})"
    return f"Tensor{list(value.shape)}"


def dump_tensor(tensor: Tensor, *, file: TextIO | None = None) -> None:
    """Print how a tensor is wrapped, on one line: levels, batch dimensions, and the sizes inside.

    A wrapper whose transform has returned shows as dead, until the next use drops it. For a view
    of such a tensor, the sizes are those of its whole storage.
    """
    if type(tensor) is not Tensor:
        raise TypeError(f"dump_tensor takes a dense tensor, got {type(tensor).__name__}")
    value = tensor._storage.value
    if not _has_escaped(tensor) and (not isinstance(value, Wrapper) or value.is_alive):
        value = access.read(tensor)
    text = _outline(value)
    dims = [step.static["dim"] for step in tensor._chain if step.view is views.batch]
    for (level, _), dim in zip(tensor._layout.mapped, dims, strict=True):
        if not level.alive:  # an argument of `vmap` is a view, and has no wrapper to show
            text = f"{describe_wrapper(BatchedTensor(None, level, dim))}{text})"
    print(text, file=file)


def debug_unwrap(tensor: Tensor, *, recurse: bool = True) -> Tensor:
    """Return a copy of what is inside a tensor's wrappers, or inside the outermost one only.

    Batch dimensions become visible and derivatives are lost. It is for looking, not computing.
    """
    value = shed(access.read(tensor))
    if not isinstance(value, Wrapper):
        return tensor
    return wrap(innermost(value) if recurse else value.value)


attach("__repr__", _repr)
attach("__format__", _format)
