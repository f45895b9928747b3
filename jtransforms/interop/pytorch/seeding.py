"""Lets `torch.manual_seed` decide a module's draws, although they come from our generator.

Each call that draws takes one number from PyTorch's generator. So if that is in any other state at the
next call, the user has seeded it, restored it or drawn from it, and ours is seeded with the number.
"""

from __future__ import annotations

from typing import Any

import torch

from jtransforms.base import atomic
from jtransforms.interop.pytorch.mirrors import plainly
from jtransforms.ops.random import generator
from jtransforms.staging import regions


class _Link:
    #: PyTorch's state when we last drew from it, or when our generator was last seeded.
    left: bytes | None = None
    #: The version of our generator's storage just after that draw.
    version = -1
    #: Both generators' states at the start of the last call.
    last_call: tuple[bytes, Any] | None = None


def _state() -> bytes:
    state: bytes = plainly(lambda: torch.default_generator.get_state().numpy().tobytes())
    return state


def note_seeding() -> None:
    """Note that our default generator was seeded after anything that happened to PyTorch's."""
    _Link.left, _Link.version, _Link.last_call = _state(), -1, None


def _synchronize() -> None:
    with atomic.lock:
        storage, now = generator.default_generator._state._storage, _state()
        if now == _Link.left and storage.version == _Link.version:
            return  # nothing has drawn since
        seed = plainly(lambda: int(torch.randint(2**62, (), device="cpu")))
        if _Link.last_call is not None and now == _Link.last_call[0]:
            storage.replace(_Link.last_call[1])
        elif now != _Link.left and (
            _Link.left is not None or not generator.default_generator._is_seeded
        ):
            storage.replace(generator.seeded(seed))
        _Link.left, _Link.version, _Link.last_call = _state(), storage.version, (now, storage.value)


def follow_pytorch() -> None:
    """Call this before a module's first draw. A compiled program repeats it before each run."""
    _synchronize()
    regions.watch(_synchronize, _synchronize)
