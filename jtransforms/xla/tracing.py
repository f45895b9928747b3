"""Which JAX trace is running, and the mode that our own JAX code runs in."""

from __future__ import annotations

import weakref
from collections.abc import Callable
from contextlib import AbstractContextManager
from typing import Any

import jax
from jax.extend.core import find_top_trace, get_opaque_trace_state

#: Identifies the innermost running JAX trace.
trace_state: Callable[[], Any] = get_opaque_trace_state

with jax.core.eval_context():
    #: JAX's trace state when nothing is being traced.
    EAGER = trace_state()
    _EVALUATION = find_top_trace(())

#: JAX's switch for 64-bit types, with the methods that read and set it for this thread.
x64_mode: Any = jax.enable_x64

_claimed: weakref.WeakSet[Any] = weakref.WeakSet()


def is_tracing() -> bool:
    """Return whether a JAX trace, ours or not, is running."""
    return find_top_trace(()) is not _EVALUATION


def claim_trace() -> None:
    """Promise that the jaxpr being traced will be sealed whole, so that its parts need not be."""
    _claimed.add(find_top_trace(()))


def is_claimed() -> bool:
    """Return whether `claim_trace` was called in the innermost running trace."""
    return find_top_trace(()) in _claimed


def x64() -> AbstractContextManager[None]:
    """Return a context in which JAX keeps 64-bit types. No code of the user's may run in it."""
    context: AbstractContextManager[None] = x64_mode(True)
    return context
