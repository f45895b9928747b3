"""Which device an array is on, and the one device that a program runs on."""

from __future__ import annotations

import collections
import functools
from collections.abc import Sequence
from typing import Any

import jax
import numpy as np

from jtransforms.xla.tracing import x64


@functools.cache
def has_many_places() -> bool:
    """Return whether arrays can be on different devices. A machine with one GPU has its CPU too."""
    return jax.local_device_count() > 1 or jax.default_backend() != "cpu"


def host() -> Any:
    """Return the device that PyTorch calls `cpu`."""
    return jax.local_devices(backend="cpu")[0]


def jax_default() -> Any:
    """Return the device on which JAX makes the arrays that are not committed to one."""
    chosen = jax.default_device.value
    return chosen if isinstance(chosen, jax.Device) else jax.local_devices(backend=chosen)[0]


def is_committed(home: Any) -> bool:
    """Return whether something is the sharding of an array on one device, and on no mesh with axes."""
    is_single = isinstance(home, jax.sharding.Sharding) and home.num_devices == 1
    return is_single and not (isinstance(home, jax.NamedSharding) and home.mesh.axis_names)


def sole_device(home: Any) -> Any:
    """Return a device, or the only one of a sharding. Return `None` for anything else."""
    if is_committed(home):
        return next(iter(home.device_set))
    return home if isinstance(home, jax.Device) else None


def freed(array: Any) -> Any:
    """Return a small array that goes to whichever devices its neighbours are on."""
    if not array.committed or not array.is_fully_replicated:
        return array
    with x64():
        return jax.device_put(np.array(array))


def gathered(operands: Sequence[Any], wanted: Any = None) -> Sequence[Any]:
    """Move a program's operands to one device: the wanted one, or else the one that holds most of them."""
    arrays = [x for x in operands if isinstance(x, jax.Array)]
    if wanted is None and not any(x.committed for x in arrays):
        return operands
    weights: collections.Counter[Any] = collections.Counter()
    for array in arrays:
        if (device := sole_device(array.sharding)) is None:
            return operands  # on a mesh, JAX places the rest
        weights[device] += array.nbytes if array.committed or device != host() else 0
    target = wanted or max(weights, key=weights.__getitem__)
    away = {id(x) for x in arrays if sole_device(x.sharding) != target}
    with x64():
        return [jax.device_put(x, target) if id(x) in away else x for x in operands]
