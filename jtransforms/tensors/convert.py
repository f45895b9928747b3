"""Turns outside data into values."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import jax
import numpy as np

from jtransforms.base import dtypes, shapes
from jtransforms.base.dtypes import DType
from jtransforms.base.promotion import promote_types
from jtransforms.base.types import NUMBER_TYPES, Shape, Value
from jtransforms.core import values
from jtransforms.tensors.access import read
from jtransforms.tensors.layout import dense_strides, memory_order
from jtransforms.tensors.tensor import Tensor, wrap
from jtransforms.xla.placement import has_many_places
from jtransforms.xla.tracing import x64

#: For other array types, functions that give a `Tensor`, or `NotImplemented` for anything else.
CONVERTERS: list[Callable[[Any], Any]] = []
#: The same, for a `Tensor` whose writes reach the array.
LINKS: list[Callable[[Any], Any]] = []

#: NumPy's limit. It also ends the descent into a list that contains itself.
_MAX_RANK = 64


def _is_sequence(kind: type) -> bool:
    return issubclass(kind, Sequence) and not issubclass(kind, (str, bytes))


def _own_dtype(numpy_dtype: np.dtype[Any]) -> DType:
    native = numpy_dtype if numpy_dtype.isnative else numpy_dtype.newbyteorder("=")
    return dtypes.from_numpy(native)


def from_host(array: np.ndarray[Any, Any], dtype: DType | None = None) -> jax.Array:
    """Copy NumPy data, since JAX would borrow it and read it later."""
    array = np.asarray(array)
    if dtype is None or array.dtype.kind not in "biufc":
        own = _own_dtype(array.dtype)  # refuses strings, objects and dates
        dtype = dtype or own
    shapes.check_size("tensor", array.shape, dtype)
    if array.dtype.kind == "c" and dtype.category not in (dtypes.COMPLEX, dtypes.BOOLEAN):
        array = array.real
    with np.errstate(all="ignore"), jax.core.eval_context(), x64():
        array = dtypes.saturated(np, array, dtype.dtype)
        placed: jax.Array = jax.device_put(np.array(array, dtype.dtype, order="C"))
    # An index that has arrived is checked at once. PyTorch's copy to a GPU waits too.
    return (
        placed.block_until_ready()
        if has_many_places() and dtype.category == dtypes.INTEGRAL
        else placed
    )


def strides_of_host(array: np.ndarray[Any, Any]) -> Shape | None:
    """Return the strides of a copy that keeps the order of an array's dimensions, if it has its own."""
    if array.flags.c_contiguous or min(array.strides) <= 0:
        return None
    return dense_strides(array.shape, memory_order(array.strides))


def from_jax(array: jax.Array) -> jax.Array:
    """Return an array as a tensor holds it: never weakly typed."""
    if not array.weak_type:
        return array
    with x64():
        return jax.lax.convert_element_type(array, array.dtype)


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


def as_argument(data: Any) -> Any:
    """Like `as_array_like`, but writes to the result reach an array of a library that has writes."""
    if not isinstance(data, (Tensor, jax.Array, np.ndarray)):
        for link in LINKS:
            if (tensor := link(data)) is not NotImplemented:
                return tensor
    return as_array_like(data)


def _leaves(data: Any) -> tuple[tuple[int, ...], list[Any]]:
    """Return the shape of a nested sequence and its entries, in order."""
    shape: list[int] = []
    level = [data]
    while any(map(_is_sequence, set(map(type, level)))):
        if len(shape) == _MAX_RANK:
            raise ValueError(f"tensor: the sequences are nested more than {_MAX_RANK} deep")
        lengths = {len(item) if hasattr(item, "__len__") else None for item in level}
        if len(lengths) > 1:
            found = " and ".join(sorted("a number" if n is None else str(n) for n in lengths))
            raise ValueError(
                f"tensor: the sequences at dimension {len(shape)} differ in length ({found}). "
                "For ragged data, use jt.nested.nested_tensor."
            )
        shape.append(len(level[0]))
        shapes.check_size("tensor", tuple(shape), dtypes.int64)
        level = [entry for item in level for entry in item]
    return tuple(shape), level


def _inferred(entries: list[Any]) -> DType:
    samples = {getattr(entry, "dtype", type(entry)): entry for entry in entries}
    result = dtypes.bool if entries else dtypes.get_default_dtype()
    for entry in samples.values():
        if hasattr(entry, "dtype"):
            dtype = _own_dtype(np.dtype(entry.dtype))
        else:
            dtype = dtypes.default_for(dtypes.category_of(entry))
        result = promote_types(result, dtype)
    return result


def _on_host(entries: list[Any], dtype: DType) -> np.ndarray[Any, Any]:
    """Stack numbers and NumPy arrays, refusing numbers that `dtype` cannot hold."""
    host = np.array(entries)
    if host.dtype.kind == "c" and dtype.category in (dtypes.INTEGRAL, dtypes.FLOATING):
        raise TypeError(f"tensor: cannot convert complex numbers to {dtype}")
    if dtype.category == dtypes.INTEGRAL and host.size and host.ndim == 1:
        for bound in (host.min(), host.max()):
            dtypes.fit_number(bound.item() if isinstance(bound, np.generic) else bound, dtype)
        if host.dtype.kind in "fO":  # a detour through floats would round large integers
            host = np.array([int(entry) for entry in entries], object).astype(
                np.int64 if dtype.is_signed or dtype.itemsize < 8 else np.uint64
            )
    return host.astype(complex if dtype.is_complex else float) if host.dtype == object else host


def to_value(data: Any, dtype: DType | None = None) -> Value:
    """Return the value for a number, an array, or nested sequences of those."""
    if isinstance(data, (np.ndarray, np.generic)):
        return from_host(np.asarray(data), dtype)
    if (tensor := as_array_like(data)) is not NotImplemented:
        return read(tensor) if dtype is None else values.cast(read(tensor), dtype)
    if not isinstance(data, NUMBER_TYPES) and not _is_sequence(type(data)):
        if hasattr(data, "__array__"):
            return from_host(np.asarray(data), dtype)
        raise TypeError(f"cannot make a tensor from {type(data).__name__}")
    shape, entries = _leaves(data)
    on_host = (*NUMBER_TYPES, np.ndarray, np.generic)
    if all(issubclass(kind, on_host) for kind in set(map(type, entries))):
        dtype = dtype or _inferred(entries)
        host = _on_host(entries, dtype)
        return from_host(host.reshape(shape + host.shape[1:]), dtype)
    # PyTorch reads a tensor with one element as a number, whatever its rank.
    are_scalars = all(
        isinstance(e, (*NUMBER_TYPES, np.generic)) or (isinstance(e, Tensor) and e.numel() == 1)
        for e in entries
    )
    entries = [e if isinstance(e, NUMBER_TYPES) else wrap(to_value(e)) for e in entries]
    dtype = dtype or _inferred(entries)
    parts = [to_value(entry, dtype) for entry in entries]
    inner = () if are_scalars else parts[0].shape
    if not are_scalars and any(part.shape != inner for part in parts):
        raise ValueError(f"tensor: the entries differ in shape: {[p.shape for p in parts]}")
    rows = [values.reshape(part, (1, *inner)) for part in parts]
    return values.reshape(values.concatenate(rows, 0), shape + inner)


def to_tensor(data: Any) -> Tensor:
    """Return a tensor as it is, and anything else as a new tensor."""
    tensor: Tensor = as_array_like(data)
    return wrap(to_value(data)) if tensor is NotImplemented else tensor
