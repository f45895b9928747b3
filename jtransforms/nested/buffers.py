"""Builds buffers on the host where it can, since XLA would compile a program for each size."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import jax
import numpy as np

from jtransforms.base.dtypes import DType
from jtransforms.core.primitive import is_concrete
from jtransforms.core.state import state
from jtransforms.ops.arranging.joining import cat
from jtransforms.tensors import access, convert, viewing
from jtransforms.tensors.devices import moved_to
from jtransforms.tensors.layout import dense_layout, memory_order
from jtransforms.tensors.storage import Storage
from jtransforms.tensors.tensor import Tensor, wrap
from jtransforms.xla.tracing import is_tracing

Array = np.ndarray[Any, Any]


def _in_memory_order(storage: Storage) -> Array:
    return (
        np.asarray(access.contents(storage)).transpose(memory_order(storage.layout.strides)).ravel()
    )


def _beside(array: Array, neighbour: jax.Array) -> Any:
    """Put an array on the device that another was committed to, if any."""
    placed = convert.from_host(array)
    return moved_to(placed, next(iter(neighbour.devices())) if neighbour.committed else None)


def grow(storage: Storage, count: int) -> None:
    """Extend a storage with zeros to `count` elements. Its tensors stay as they are."""
    missing, value = count - storage.layout.numel, access.contents(storage)
    if missing > 0 and is_concrete(value) and not storage.is_entropy:
        flat = np.concatenate([_in_memory_order(storage), np.zeros(missing, value.dtype)])
        larger = Storage(_beside(flat, value), dense_layout(flat.shape, value.dtype))
        viewing.forward_storage(storage, larger)


def _on_host(tensor: Tensor) -> Array | None:
    """Return a tensor's elements without running a kernel, or `None`."""
    storage, layout = access.locate(tensor), tensor._layout
    value = access.contents(storage)
    if not is_concrete(value) or state.recorder is not None or is_tracing():
        return None
    is_plain = layout.strided and not (layout.shifts or layout.mapped or layout.conj or layout.neg)
    if tensor._chain and is_plain and tensor._gate is None and layout.dtype is storage.layout.dtype:
        access.share(tensor)
        steps = [stride * layout.dtype.itemsize for stride in layout.strides]
        flat = _in_memory_order(storage)[layout.offset :]
        return np.lib.stride_tricks.as_strided(flat, layout.shape, steps)
    value = access.read(tensor)
    return np.asarray(value) if is_concrete(value) else None


def joined(parts: Sequence[Tensor], dtype: DType, count: int) -> Tensor:
    """Concatenate tensors along their first dimension, and add zeros up to `count` rows."""
    missing = (count - sum(map(len, parts)), *parts[0].shape[1:])
    arrays: list[Any] = list(map(_on_host, parts))
    if any(array is None for array in arrays):
        parts = [*(part.to(dtype) for part in parts), parts[0].new_zeros(missing, dtype=dtype)]
        return cat(parts)
    if any(part.dtype is not dtype for part in parts):
        with np.errstate(all="ignore"):
            arrays = [(x if dtype.is_complex else x.real).astype(dtype.dtype) for x in arrays]
    whole = np.concatenate([*arrays, np.zeros(missing, dtype.dtype)])
    return wrap(_beside(whole, access.contents(access.locate(parts[0]))))
