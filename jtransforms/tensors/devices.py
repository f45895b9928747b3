"""Devices, memory formats and layouts, as PyTorch names them."""

from __future__ import annotations

import enum
import functools
from collections.abc import Callable, Sequence
from typing import Any, TypedDict

import jax
import numpy as np
from jax.sharding import NamedSharding, PartitionSpec, Sharding

from jtransforms.base.types import Shape, Value
from jtransforms.core import values
from jtransforms.core.autodiff import TensorWrapper
from jtransforms.core.batching import BatchedTensor
from jtransforms.core.primitive import innermost, is_concrete, shed, wrappers
from jtransforms.tensors.layout import Layout, dense_strides, preserved_strides
from jtransforms.xla import meshes
from jtransforms.xla.compile import Compiled
from jtransforms.xla.tracing import is_tracing, x64


class device:
    """Where a tensor lives: `device("cpu")`, `device("cuda", 1)` or `device("cuda:1")`.

    The index counts the devices of this process.
    """

    def __init__(self, type: Any, index: int | None = None) -> None:
        if isinstance(type, jax.Device):
            is_cpu = type.platform == "cpu"
            position = jax.local_devices(backend=type.platform).index(type)
            type, index = type.platform, None if is_cpu and not position else position
        name, _, number = ("cuda:" * isinstance(type, int) + str(type)).partition(":")
        if name not in ("cpu", "cuda", "gpu", "tpu"):
            raise RuntimeError(f"expected a device of type cpu, cuda or tpu, got {type!r}")
        self.type = "cuda" if name == "gpu" else name
        self.index = int(number) if number else index

    def __eq__(self, other: object) -> bool:
        return isinstance(other, device) and str(self) == str(other)

    def __hash__(self) -> int:
        return hash(str(self))

    def __str__(self) -> str:
        return self.type if self.index is None else f"{self.type}:{self.index}"

    def __repr__(self) -> str:
        return f"device({str(self)!r})"

    def __reduce__(self) -> tuple[Any, ...]:
        return device, (str(self),)

    def jax(self) -> Any:
        """Return the `jax.Device`."""
        try:
            return jax.local_devices(backend=self.type)[self.index or 0]
        except (RuntimeError, IndexError):
            raise RuntimeError(f"JAX has no device {self}; it has {jax.local_devices()}") from None


def device_of(value: Value) -> device:
    """Return where a value lives. A traced or sharded one answers with its first device."""
    array = innermost(value)
    devices = array.sharding.addressable_devices if is_concrete(array) else jax.local_devices()
    return device(min(devices, key=lambda each: each.id))


def moved_to(value: Value, target: Any) -> Value:
    """Return a value on a device. While tracing, XLA decides where values live."""
    if target is None:
        return value
    destination = device(target).jax()
    if is_tracing() or device_of(value) == device(destination):
        return value
    with x64():
        return jax.tree.map(lambda array: jax.device_put(array, destination), value)


def home_of(value: Value) -> Sharding | None:
    """Return the sharding that a value was given, for one example, or `None` if it is free to move.

    That of a traced value is known only along Explicit mesh axes.
    """
    if is_concrete(value):
        return value.sharding if getattr(value, "committed", False) else None
    array = innermost(value)
    home = home_of(array) if is_concrete(array) else meshes.explicit_sharding(array)
    if home is None or array.ndim == value.ndim:
        return home
    if not isinstance(home, NamedSharding):
        return home if len(home.device_set) == 1 else None
    split = meshes.entries(home, array.ndim)
    for bdim in reversed(_batch_dims(value)):
        del split[bdim]
    return home.update(spec=PartitionSpec(*split))


def _batch_dims(value: Value) -> list[int]:
    return [wrapper.bdim for wrapper in wrappers(value) if isinstance(wrapper, BatchedTensor)]


def at_home(value: Value, home: Sharding | None) -> Value:
    """Return a value sharded as `home_of` said of another. A batch stays where it is."""
    if home is None or _batch_dims(value):
        return value
    if isinstance(value := shed(value), TensorWrapper):
        return TensorWrapper(at_home(value.value, home), value.level, value.history)
    with x64():
        if is_concrete(value) and not is_tracing():
            return value if value.sharding == home else jax.device_put(value, home)
        return meshes.typed_as(value, home)


def full_at(home: Sharding | None, shape: Shape, number: Any, dtype: Any) -> Value:
    """Make a value that holds one number everywhere. Each device makes only its own part."""
    if not isinstance(home, NamedSharding) or is_tracing():
        return at_home(values.full(shape, number, dtype), home)
    return _filler(home, shape, np.dtype(dtype))(number)


@functools.lru_cache(maxsize=1024)
def _filler(home: Sharding, shape: Shape, dtype: np.dtype[Any]) -> Callable[[Any], jax.Array]:
    return Compiled(values.full_p.specialized({"shape": shape, "dtype": dtype}), out_shardings=home)


def batch_home(home: Sharding | None, source: int, destination: int) -> Sharding | None:
    """Return the sharding that splits only `destination`, as `home` splits `source`."""
    if not isinstance(home, NamedSharding) or source >= len(home.spec) or home.spec[source] is None:
        return None
    return home.update(spec=PartitionSpec(*[None] * destination, home.spec[source]))


class _Named(enum.Enum):
    def __repr__(self) -> str:
        return f"jtransforms.{self.name}"

    __str__ = __repr__

    def __reduce_ex__(self, protocol: object) -> Any:
        return self.name


class layout(_Named):
    """How a tensor's elements are arranged. Only nested tensors can be jagged."""

    strided = enum.auto()
    jagged = enum.auto()


class memory_format(_Named):
    """An order of dimensions in memory. It affects strides and aliasing, never values."""

    contiguous_format = enum.auto()
    preserve_format = enum.auto()
    channels_last = enum.auto()
    channels_last_3d = enum.auto()

    def order(self, rank: int) -> Sequence[int]:
        """Return the dimensions, outermost first."""
        needed = {"channels_last": 4, "channels_last_3d": 5}.get(self.name)
        if needed is None:
            return range(rank)
        if rank != needed:
            raise RuntimeError(f"required rank {needed} tensor to use {self.name}, got rank {rank}")
        return (0, *range(2, rank), 1)


MemoryFormat = memory_format


def suggested_format(layout: Layout) -> MemoryFormat:
    """Return the named format whose order of dimensions a layout has, gaps or not."""
    shape, strides = layout.shape, layout.strides
    if layout.plain or len(shape) not in (4, 5) or 0 in shape or not strides[1]:
        return memory_format.contiguous_format
    format = memory_format.channels_last if len(shape) == 4 else memory_format.channels_last_3d
    reach = 0
    for dim in reversed(format.order(len(shape))):
        # Where sizes of 1 make both orders fit, the contiguous one wins.
        if strides[dim] < reach or (dim == 0 and reach == strides[1]):
            return memory_format.contiguous_format
        reach = strides[dim] * shape[dim]
    return format


def strides_for(source: Layout, format: MemoryFormat | None) -> Shape:
    """Return the strides of a copy. `None` keeps the order of the source's dimensions."""
    if format is None or format is memory_format.preserve_format:
        return preserved_strides(source)
    return dense_strides(source.shape, format.order(len(source.shape)))


class FactoryOptions(TypedDict, total=False):
    """The keyword arguments that every function that makes a tensor accepts."""

    device: Any
    layout: layout | None
    requires_grad: bool
    pin_memory: bool


def placed(value: Value, options: FactoryOptions) -> Value:
    """Apply a factory's options to the value that it made. `Operator.run` sees to `requires_grad`."""
    if not options:
        return value
    for name in options.keys() - FactoryOptions.__annotations__.keys():
        raise TypeError(f"got an unexpected keyword argument {name!r}")
    if options.get("pin_memory"):
        raise NotImplementedError("pin_memory=True is not supported: JAX manages host memory")
    if options.get("layout") not in (None, layout.strided):
        raise NotImplementedError(f"layout={options['layout']} is not supported for dense tensors")
    return moved_to(value, options.get("device"))
