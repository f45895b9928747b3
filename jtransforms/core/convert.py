"""Turns outside data into values."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import jax
import numpy as np

from jtransforms.core import dtypes, values
from jtransforms.core.access import read
from jtransforms.core.dtypes import DType
from jtransforms.core.promotion import promote_types
from jtransforms.core.tensor import Tensor, wrap
from jtransforms.core.types import NUMBER_TYPES, Value

#: For other array types, functions that give a `Tensor`, or `NotImplemented` for anything else.
CONVERTERS: list[Callable[[Any], Any]] = []

_SEQUENCES = (list, tuple, range)


def from_host(array: np.ndarray[Any, Any], dtype: DType | None = None) -> jax.Array:
    """Copy NumPy data, since JAX would borrow it and read it later."""
    if dtype is None:
        dtype = dtypes.narrowed(dtypes.from_numpy(array.dtype.newbyteorder("=")))
    narrows = array.dtype.kind in "iu" and dtype.category == dtypes.INTEGRAL and dtype.itemsize >= 4
    if narrows and array.size and array.dtype.itemsize > dtype.itemsize:
        dtypes.fit_number(int(array.min()), dtype)
        dtypes.fit_number(int(array.max()), dtype)
    if array.dtype.kind == "c" and dtype.category not in (dtypes.COMPLEX, dtypes.BOOLEAN):
        array = array.real
    with np.errstate(all="ignore"), jax.core.eval_context():
        placed: jax.Array = jax.device_put(np.array(array, dtype.dtype, order="C"))
    return placed


def from_jax(array: jax.Array) -> jax.Array:
    """Return an array as a tensor holds it: never weakly typed."""
    return jax.lax.convert_element_type(array, array.dtype) if array.weak_type else array


def as_array_like(data: Any) -> Any:
    """Return a `Tensor` for an array of any library, and `NotImplemented` for anything else."""
    if isinstance(data, Tensor):
        return data
    if isinstance(data, jax.Array):
        return wrap(from_jax(data))
    if isinstance(data, np.ndarray):
        return wrap(from_host(data))
    for converter in CONVERTERS:
        if (tensor := converter(data)) is not NotImplemented:
            return tensor
    return NotImplemented


def _leaves(data: Any) -> tuple[tuple[int, ...], list[Any]]:
    """Return the shape of a nested sequence and its entries, in order."""
    shape: list[int] = []
    level = [data]
    while level and any(isinstance(item, _SEQUENCES) for item in level):
        lengths = {len(item) if hasattr(item, "__len__") else None for item in level}
        if len(lengths) > 1:
            found = " and ".join(sorted("a number" if n is None else str(n) for n in lengths))
            raise ValueError(
                f"tensor: the sequences at dimension {len(shape)} differ in length ({found}). "
                "For ragged data, use jt.nested.nested_tensor."
            )
        shape.append(len(level[0]))
        level = [entry for item in level for entry in item]
    return tuple(shape), level


def _inferred(entries: list[Any]) -> DType:
    samples = {getattr(entry, "dtype", type(entry)): entry for entry in entries}
    result = dtypes.bool if entries else dtypes.get_default_dtype()
    for entry in samples.values():
        if hasattr(entry, "dtype"):
            dtype = dtypes.narrowed(dtypes.from_numpy(np.dtype(entry.dtype).newbyteorder("=")))
        else:
            dtype = dtypes.default_for(dtypes.category_of(entry))
        result = promote_types(result, dtype)
    return result


def to_value(data: Any, dtype: DType | None = None) -> Value:
    """Return the value for a number, an array, or nested sequences of those."""
    if isinstance(data, (np.ndarray, np.generic)):
        return from_host(np.asarray(data), dtype)
    if (tensor := as_array_like(data)) is not NotImplemented:
        return read(tensor) if dtype is None else values.cast(read(tensor), dtype)
    if not isinstance(data, (*_SEQUENCES, *NUMBER_TYPES)):
        if hasattr(data, "__array__"):
            return from_host(np.asarray(data), dtype)
        raise TypeError(f"cannot make a tensor from {type(data).__name__}")
    shape, entries = _leaves(data)
    on_host = (*NUMBER_TYPES, np.ndarray, np.generic)
    if all(issubclass(kind, on_host) for kind in set(map(type, entries))):
        dtype = dtype or _inferred(entries)
        host = np.array(entries)
        if dtype.category == dtypes.INTEGRAL and host.size and not hasattr(entries[0], "dtype"):
            dtypes.fit_number(min(entries), dtype)
            dtypes.fit_number(max(entries), dtype)
        if host.dtype == object:
            host = host.astype(float)
        return from_host(host.reshape(shape + host.shape[1:]), dtype)
    entries = [e if isinstance(e, NUMBER_TYPES) else wrap(to_value(e)) for e in entries]
    dtype = dtype or _inferred(entries)
    parts = [to_value(entry, dtype) for entry in entries]
    if len({part.shape for part in parts}) > 1:
        if any(part.shape not in ((), (1,)) for part in parts):
            raise ValueError(f"tensor: the entries differ in shape: {[p.shape for p in parts]}")
        parts = [values.reshape(part, ()) for part in parts]
    rows = [values.reshape(part, (1, *part.shape)) for part in parts]
    return values.reshape(values.concatenate_p(*rows, dim=0), shape + parts[0].shape)


def to_tensor(data: Any) -> Tensor:
    """Return a tensor as it is, and anything else as a new tensor."""
    tensor: Tensor = as_array_like(data)
    return wrap(to_value(data)) if tensor is NotImplemented else tensor
