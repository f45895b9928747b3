"""Bounds the number of compiled kernels that a process keeps.

Each one holds about a megabyte and several memory maps, and every new shape makes another.
"""

from __future__ import annotations

import collections
import contextlib
import functools
import weakref
from collections.abc import Callable
from typing import Any

import jax

MOST_KERNELS = 2048

#: The jitted function behind each recent trace, oldest first.
_traced: collections.deque[weakref.ref[Any]] = collections.deque()


def bounded_jit(function: Callable[..., Any], **options: Any) -> Callable[..., Any]:
    """Like `jax.jit`, but forgets its compilations once many newer ones have been made."""

    @functools.wraps(function)
    def counted(*operands: Any) -> Any:
        _traced.append(reference)
        with contextlib.suppress(IndexError):  # another thread may be evicting too
            while len(_traced) > MOST_KERNELS:
                if (kernel := _traced.popleft()()) is not None:
                    kernel.clear_cache()
        return function(*operands)

    jitted = jax.jit(counted, **options)
    reference = weakref.ref(jitted)
    return jitted
