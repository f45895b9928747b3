"""Bounds the number of compiled kernels that a process keeps.

Each one holds about a megabyte and several memory maps, and every new shape makes another.
"""

from __future__ import annotations

import functools
import threading
import weakref
from collections.abc import Callable
from typing import Any

import jax

MOST_KERNELS = 2048


class _Ledger:
    """Counts each jitted function's traces, the least recently traced function first."""

    def __init__(self) -> None:
        self._counts: dict[weakref.ref[Any], int] = {}
        self._total = 0
        self._lock = threading.Lock()

    def add(self, traced: weakref.ref[Any]) -> list[weakref.ref[Any]]:
        """Note one trace, and return the functions that must forget theirs."""
        with self._lock:
            self._counts[traced] = self._counts.pop(traced, 0) + 1
            self._total += 1
            evicted = []
            while self._total > MOST_KERNELS:
                evicted.append(next(iter(self._counts)))
                self._total -= self._counts.pop(evicted[-1])
            return evicted


_ledger = _Ledger()


def bounded_jit(function: Callable[..., Any], **options: Any) -> Callable[..., Any]:
    """Like `jax.jit`, but forgets its compilations once many newer ones have been made."""

    @functools.wraps(function)
    def counted(*operands: Any) -> Any:
        for evicted in _ledger.add(reference):
            if (kernel := evicted()) is not None:
                kernel.clear_cache()
        return function(*operands)

    jitted = jax.jit(counted, **options)
    reference = weakref.ref(jitted)
    return jitted
