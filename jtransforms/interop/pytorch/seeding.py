"""Lets `torch.manual_seed` decide a module's draws, although they come from our generator.

Each call that draws takes one number from PyTorch's generator. So if that is in any other state at the
next call, the user has seeded it, restored it or drawn from it, and ours is seeded with the number.
"""

from __future__ import annotations

import functools
from typing import Any

import jax
import jax.numpy as jnp
import torch

from jtransforms.base import atomic
from jtransforms.core.primitive import Primitive
from jtransforms.core.state import state
from jtransforms.interop.pytorch.mirrors import plainly
from jtransforms.ops.random import generator
from jtransforms.staging import regions
from jtransforms.tensors import access, writing


class _Link:
    #: PyTorch's state when we last drew from it, or when our generator was last seeded.
    left: bytes | None = None
    #: The version of our generator's storage just after that draw.
    version = -1
    #: PyTorch's state when our generator was last seeded.
    seeded: bytes | None = None
    #: Both generators' states at the start of the last call.
    last_call: tuple[bytes, Any] | None = None


def _state() -> bytes:
    return bytes(plainly(lambda: torch.default_generator.get_state().numpy().tobytes()))


def note_seeding() -> None:
    """Note that our default generator was seeded after anything that happened to PyTorch's."""
    _Link.left, _Link.version, _Link.last_call = _state(), -1, None
    _Link.seeded = _Link.left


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


def _next_seed(undo: list[Any]) -> int:
    """Return a number from PyTorch's generator, or -1 if ours was seeded since that was last used."""
    before = plainly(torch.default_generator.get_state)
    if _Link.seeded is not None and plainly(before.numpy).tobytes() == _Link.seeded:
        return -1
    undo.append(functools.partial(torch.default_generator.set_state, before))
    return int(plainly(lambda: torch.randint(2**62, (), device="cpu").item()))


def _reseeded(words: jax.Array, seed: jax.Array) -> jax.Array:
    halves = jnp.stack([seed >> 32, seed] * 2).astype(words.dtype)
    return jnp.where(seed < 0, words, halves)


_reseeded_p = Primitive("reseeded", _reseeded, differentiable=False)


def key_from_pytorch() -> None:
    """Call this before each draw for an adopted tensor, which PyTorch's state alone then decides.

    So a run resumes from that state, and draws the same numbers compiled or not.
    """
    region, script = state.region, state.script
    if region is not None and not region.can_assume():
        return follow_pytorch()
    seed: Any = (
        _next_seed([])
        if region is None
        else script.fed(script.add(_next_seed, script.count, is_pure=False))
    )
    words = generator.default_generator._state
    writing.write(
        words, _reseeded_p(access.read(words), access.value_of(seed)), "a draw", is_new=True
    )
