"""DLPack, both ways.

Both directions copy. JAX takes a buffer never to change, reads it late and may donate it, while
the other side may write to it at any time, and DLPack cannot be relied on to say "read-only".
"""

from __future__ import annotations

import contextlib
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jtransforms.core import checks, history
from jtransforms.dispatch.operator import operator
from jtransforms.dispatch.tags import HOST
from jtransforms.ops.basics.creation import tensor
from jtransforms.tensors import access, devices
from jtransforms.tensors.pytree import refuse_live
from jtransforms.tensors.tensor import Tensor, wrap
from jtransforms.xla.tracing import x64

#: DLPack's code for main memory.
_CPU = 1


def _refuse_sharing(name: str, copy: bool | None) -> None:
    if copy is False:
        raise BufferError(
            f"{name}: copy=False is not possible, since a write on one side would corrupt the "
            "other. Leave it out. To share a buffer that nobody writes to, go through JAX: "
            "tensor.jax() and jt.as_tensor(jax.dlpack.from_dlpack(array)) do not copy."
        )


def _exported(input: Tensor) -> Any:
    value = access.read(input)
    if history.is_tracked(value):
        refuse_live("A DLPack export without .detach()")
    return checks.to_array(value, "A DLPack export", "Export it outside the transform.")


@operator(name="__dlpack__", tags=HOST)
def _dlpack(
    input: Tensor,
    *,
    stream: Any = None,
    max_version: Any = None,
    dl_device: Any = None,
    copy: Any = None,
) -> Any:
    """Return a capsule with a contiguous copy of the current values, which the receiver owns."""
    _refuse_sharing("__dlpack__", copy)
    array = _exported(input)
    with x64(), jax.core.eval_context():
        return array.__dlpack__(
            stream=stream, max_version=max_version, dl_device=dl_device, copy=True
        )


@operator(name="__dlpack_device__", tags=HOST)
def _dlpack_device(input: Tensor) -> tuple[int, int]:
    """Return DLPack's code for the kind of device, and the device's number."""
    kind, number = _exported(input).__dlpack_device__()
    return kind, number


def _borrowed(source: Any) -> Any:
    """Return the source's own memory as an array of NumPy or JAX, with its exact type."""
    if source.__dlpack_device__()[0] == _CPU:
        # NumPy takes any strides, and read-only buffers. It lacks bfloat16 and float8.
        with contextlib.suppress(BufferError, RuntimeError):
            return np.from_dlpack(source)
    with x64(), jax.core.eval_context():  # JAX takes no strides with gaps
        return jax.dlpack.from_dlpack(getattr(source, "contiguous", lambda: source)())


def from_dlpack(ext_tensor: Any, *, device: Any = None, copy: bool | None = None) -> Tensor:
    """Copy an array of any library that has `__dlpack__`. It stays on its device by default."""
    _refuse_sharing("from_dlpack", copy)
    if isinstance(ext_tensor, Tensor):
        return tensor(_exported(ext_tensor), device=device)
    if not hasattr(ext_tensor, "__dlpack_device__"):
        raise TypeError(
            f"from_dlpack: expected an array with a __dlpack__ method, got "
            f"{type(ext_tensor).__name__}. Pass the array itself, not a capsule."
        )
    array = _borrowed(ext_tensor)
    if isinstance(array, np.ndarray):
        return tensor(array, device="cpu" if device is None else device)
    with x64(), jax.core.eval_context():
        # The source may change as soon as this function returns.
        private = jnp.copy(array).block_until_ready()
    return wrap(devices.moved_to(private, device))
