"""Lets a kernel reuse the buffer of an array that nothing will read again, under any levels."""

from __future__ import annotations

from collections.abc import Callable
from typing import TypeVar

import jax

from jtransforms.base.types import Value
from jtransforms.core.primitive import innermost, is_concrete
from jtransforms.core.state import state
from jtransforms.xla.compile import DONATION_BYTES
from jtransforms.xla.tracing import is_tracing

R = TypeVar("R")


def is_large(nbytes: int) -> bool:
    """Return whether a buffer is worth donating. One of a symbolic size never is."""
    return type(nbytes) is int and nbytes >= DONATION_BYTES


def offering(value: Value, action: Callable[[], R], rescue: Callable[[Value], None]) -> R:
    """Call `action`, in which a primitive that `takes_donation` may take the array inside a value.

    If one did and `action` does not finish, `rescue` gets the value around that primitive's result.
    """
    array, taken = innermost(value), list[Value]()
    if array is None or not is_concrete(array) or not is_large(array.nbytes) or is_tracing():
        return action()
    try:
        state.donation = array, taken
        result = action()
        state.donation = None
        return result
    except BaseException:
        if taken:
            rescue(jax.tree.map(lambda leaf: taken[0] if leaf is array else leaf, value))
        raise
