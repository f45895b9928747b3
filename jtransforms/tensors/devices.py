"""Devices, memory formats and layouts, as PyTorch names them."""

from __future__ import annotations

import enum
import functools
from collections.abc import Callable, Sequence
from typing import Any, TypeAlias, TypedDict

import jax
import numpy as np
from jax.sharding import NamedSharding, PartitionSpec, Sharding

from jtransforms.base.types import Shape, Value
from jtransforms.core import values
from jtransforms.core.autodiff import TensorWrapper
from jtransforms.core.batching import BatchedTensor
from jtransforms.core.primitive import Primitive, innermost, is_concrete, shed, wrappers
from jtransforms.core.state import bar_shortcut, state
from jtransforms.tensors.layout import Layout, dense_strides, preserved_strides
from jtransforms.xla import meshes, placement
from jtransforms.xla.compile import Compiled
from jtransforms.xla.tracing import is_tracing, x64

#: Where a value lives: the sharding that it was given, or a `jax.Device` if it is free to follow its
#: neighbours. It is `None` if there is only one place, or if that is not known.
Home: TypeAlias = Any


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


def device_at(home: Any) -> device:
    """Return the first device of a home. Where there is none, that is the running program's."""
    if home is None:
        return device(placement.jax_default() if state.region is None else state.region.device())
    devices = [home] if isinstance(home, jax.Device) else home.addressable_devices
    return device(min(devices, key=lambda each: each.id))


def get_default_device() -> device:
    """Return where new tensors go."""
    return device(state.default_device or placement.jax_default())


def set_default_device(device: Any) -> None:
    """Make this thread's new tensors on a device. `None` leaves that to JAX, which prefers a GPU."""
    state.default_device = None if device is None else jax_device(device)


def jax_device(target: Any) -> Any:
    """Return the `jax.Device` for anything that names a device."""
    return device(target).jax()


class _Move(Primitive):
    """Copies to another device. A program runs on one, so there it does nothing."""

    def compiled(self, static: dict[str, Any], donate: bool = False) -> Any:
        def move(array: Value) -> Value:
            with x64():
                return array if is_tracing() else jax.device_put(array, static["target"])

        return move


_move_p = _Move("move", lambda x, source, target: x, linear=True)
_move_p.batch_rule = lambda x, **static: (_move_p(x[0], **static), x[1])
_move_p.vjp = lambda xs, gs, wanted, source, target: (_move_p(gs[0], source=target, target=source),)
values.tangent_follows(_move_p)


def moved_to(value: Value, target: Any) -> Value:
    """Return a value on a device."""
    if target is None:
        return value
    bar_shortcut()
    destination, array = jax_device(target), innermost(value)
    if is_tracing() or array.devices() == {destination}:
        return value
    return _move_p(value, source=array.sharding, target=destination)


def home_of(value: Value) -> Home:
    """Return where a value lives, for one example. That of a traced one is known along Explicit axes."""
    if is_concrete(value):
        if getattr(value, "committed", False):
            return value.sharding
        is_placed = placement.has_many_places() and isinstance(value, jax.Array)
        return placement.sole_device(value.sharding) if is_placed else None
    array = innermost(value)
    home = home_of(array) if is_concrete(array) else meshes.explicit_sharding(array)
    if home is None or array.ndim == value.ndim:
        return home
    if not isinstance(home, NamedSharding):
        return home if placement.sole_device(home) else None
    split = meshes.entries(home, array.ndim)
    for bdim in reversed(_batch_dims(value)):
        del split[bdim]
    return home.update(spec=PartitionSpec(*split))


def _batch_dims(value: Value) -> list[int]:
    return [wrapper.bdim for wrapper in wrappers(value) if isinstance(wrapper, BatchedTensor)]


def at_home(value: Value, home: Home) -> Value:
    """Return a value where `home_of` said that another is. A batch stays on its mesh."""
    if home is None:
        return value
    if (target := placement.sole_device(home)) is not None:
        array = innermost(value)
        if is_tracing() or not isinstance(array, jax.Array):
            return value
        if placement.sole_device(array.sharding) is None and (target is home or _batch_dims(value)):
            return value
        if array.devices() == {target} and (target is home or array.committed):
            return value
        return _move_p(value, source=array.sharding, target=target)
    if _batch_dims(value):
        return value
    if isinstance(value := shed(value), TensorWrapper):
        return TensorWrapper(at_home(value.value, home), value.level, value.history)
    with x64():
        if is_concrete(value) and not is_tracing():
            return value if value.sharding == home else jax.device_put(value, home)
        return meshes.typed_as(value, home)


def full_at(home: Home, shape: Shape, number: Any, dtype: Any) -> Value:
    """Make a value that holds one number everywhere. Each device makes only its own part."""
    if not isinstance(home, NamedSharding) or is_tracing():
        return at_home(values.full(shape, number, dtype), home)
    return _filler(home, shape, np.dtype(dtype))(number)


@functools.lru_cache(maxsize=1024)
def _filler(home: Sharding, shape: Shape, dtype: np.dtype[Any]) -> Callable[[Any], jax.Array]:
    return Compiled(values.full_p.specialized({"shape": shape, "dtype": dtype}), out_shardings=home)


def batch_home(home: Home, source: int, destination: int) -> Sharding | None:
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
