"""Lets a kernel reuse the buffer of an array that nothing will read again, under any levels."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator

from jtransforms.core.primitive import innermost, is_concrete
from jtransforms.core.state import state
from jtransforms.core.types import Value
from jtransforms.xla.tracing import is_tracing

#: Below this many bytes, a copy is cheaper than compiling a second kernel that donates.
DONATION_BYTES = 2**15


def is_large(nbytes: int) -> bool:
    """Return whether a buffer is worth donating. One of a symbolic size never is."""
    return type(nbytes) is int and nbytes >= DONATION_BYTES


@contextlib.contextmanager
def offered(value: Value) -> Iterator[None]:
    """Offer the array inside a value, or nothing for `None`, to a primitive that `takes_donation`."""
    array = innermost(value)
    is_worthwhile = array is not None and is_concrete(array) and is_large(array.nbytes)
    state.donation = array if is_worthwhile and not is_tracing() else None
    try:
        yield
    finally:
        state.donation = None
