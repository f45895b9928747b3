"""Runs an operator on the device that PyTorch would use, where there are several."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import jax
from jax.sharding import make_single_device_sharding

from jtransforms.base import dtypes
from jtransforms.core.primitive import is_concrete
from jtransforms.core.state import is_stepping, state
from jtransforms.tensors import access, devices, trees
from jtransforms.tensors.devices import Home
from jtransforms.tensors.storage import Storage
from jtransforms.tensors.tensor import Tensor, wrap
from jtransforms.xla.placement import host, is_committed, jax_default, sole_device
from jtransforms.xla.tracing import is_tracing


def _follows(tensor: Tensor, position: int) -> bool:
    """Return whether a tensor is a scalar or an index on the CPU, which may meet those of any device."""
    is_index = position > 0 and tensor.dtype.category < dtypes.FLOATING
    return (is_index or not tensor.ndim) and sole_device(access.locate(tensor).home) == host()


def _common_home(name: str, tensors: list[Tensor]) -> Home:
    leading = [x for position, x in enumerate(tensors) if not _follows(x, position)] or tensors
    homes = [home for x in leading if (home := access.locate(x).home) is not None]
    given = [home for home in homes if is_committed(home)]
    if len(set(given)) > 1:
        listed = " and ".join(dict.fromkeys(str(devices.device_at(home)) for home in given))
        raise RuntimeError(
            f"{name}: expected all tensors to be on the same device, but found {listed}. Move them "
            "with .to(device)."
        )
    return next(iter(given or homes), None)


def _brought(thing: Any, device: Any, kept: Storage | None) -> Any:
    """Move a tensor, unless JAX will."""
    if type(thing) is not Tensor or (storage := access.locate(thing)) is kept:
        return thing
    if not is_committed(home := storage.home) or sole_device(home) == device:
        return thing
    strides = devices.strides_for(thing._layout, None)
    return wrap(devices.moved_to(access.read(thing), device), strides)


def note_home(tensor: Tensor, home: Home) -> None:
    """Say where a new, traced tensor belongs. It is moved there when it leaves its program."""
    access.locate(tensor).settle_at(home)
    if state.region is not None and (device := sole_device(home)) is not None:
        state.region.note_device(device)


def home_for(device: Any) -> Home:
    """Return the home of a tensor that is made on a device."""
    device = devices.jax_device(device)
    return device if device == jax_default() else make_single_device_sharding(device)


def placed_call(op: Any, call: Callable[..., Any], args: Any, kwargs: dict[str, Any]) -> Any:
    """Call an operator beside its operands, or beside the tensor that it writes, and keep its results there.

    The arrays that it makes on the way need no care, since they are made on that device too.
    """
    tensors = trees.dense_tensors((args, kwargs))
    storages = list(map(access.locate, tensors))
    written = trees.dense_tensors(args[:1] if "inplace" in op.tags else kwargs.get("out"))
    if any(x.home is not None and sole_device(x.home) is None for x in storages):
        home = None  # on a mesh, JAX places everything
    elif written:
        home = access.locate(written[0]).home
    elif (device := kwargs.get("device")) is not None or not tensors:
        device = state.default_device if device is None else device
        home = None if device is None else home_for(device)
    else:
        home = _common_home(op.name, tensors)
    device, is_eager = sole_device(home), not is_tracing()
    if device is not None and is_eager and kwargs.get("device") is None:
        kept = access.locate(written[0]) if written else None
        args, kwargs = trees.tree_map(lambda x: _brought(x, device, kept), (args, kwargs))
    is_elsewhere = device is not None and is_eager and device != jax_default()
    try:
        state.operator, state.may_raise_late = op, is_eager and not written and not is_stepping()
        with jax.default_device(device if is_elsewhere else jax.default_device.value):
            result = call(*args, **kwargs)
    finally:
        state.operator, state.may_raise_late = None, False
    for tensor in trees.dense_tensors(result) if home is not None else ():
        if (storage := access.locate(tensor)) in storages or storage.traced_home is not None:
            continue
        if not is_eager:
            note_home(tensor, home)
        elif is_elsewhere and is_concrete(storage.value) and not storage.value.committed:
            storage.settle_at(make_single_device_sharding(device))
    return result
