"""Which JAX trace is running, and the mode that our own JAX code runs in."""

from __future__ import annotations

import contextlib
import weakref
from collections.abc import Callable, Iterator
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


def is_jit_disabled() -> bool:
    """Return whether `jax.disable_jit` is in force."""
    return bool(jax.config.jax_disable_jit)  # type: ignore[attr-defined]


@contextlib.contextmanager
def _without_strictness() -> Iterator[None]:
    with (
        x64_mode(True),
        jax.numpy_rank_promotion("allow"),
        jax.numpy_dtype_promotion("standard"),
        jax.check_tracer_leaks(False),
        jax.disable_jit(False),
    ):
        yield


def is_strict() -> bool:
    """Return whether one of JAX's settings for checking the user's own code is on."""
    return bool(
        jax.numpy_rank_promotion.value != "allow"
        or jax.numpy_dtype_promotion.value != "standard"
        or jax.check_tracer_leaks.value
        or is_jit_disabled()
    )


def x64() -> contextlib.AbstractContextManager[None]:
    """Return the context for our own JAX code: it keeps 64-bit types, and none of the strict settings."""
    return _without_strictness() if is_strict() else x64_mode(True)
