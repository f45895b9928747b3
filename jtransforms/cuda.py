"""The part of `torch.cuda` that scripts use to pick a device and to time their work."""

from __future__ import annotations

from typing import Any

import jax

from jtransforms.core.checks import raise_late_faults
from jtransforms.tensors import devices

__all__ = ["device_count", "is_available", "synchronize"]


def device_count() -> int:
    """Return the number of GPUs that JAX can use in this process."""
    try:
        return len(jax.local_devices(backend="cuda"))
    except RuntimeError:
        return 0


def is_available() -> bool:
    """Return whether JAX can use a GPU."""
    return device_count() > 0


def synchronize(device: Any = None) -> None:
    """Wait until every live tensor on a device has been computed; by default, on JAX's backend."""
    target = None if device is None else devices.device(device).jax()
    for array in jax.live_arrays(None if target is None else target.platform):
        if not array.is_deleted() and (target is None or target in array.devices()):
            array.block_until_ready()
    raise_late_faults()
