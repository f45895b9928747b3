"""Short tracebacks."""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Callable
from types import TracebackType
from typing import ParamSpec, TypeVar

import jax

P = ParamSpec("P")
R = TypeVar("R")

_HIDDEN = ("jtransforms", "jax", contextlib.__name__)


def trim_traceback(error: BaseException) -> None:
    """Drop our frames and JAX's from a traceback, unless `jax_traceback_filtering` is off."""
    if jax.config.values["jax_traceback_filtering"] == "off":
        return
    kept = []
    entry = error.__traceback__
    while entry is not None:
        if entry.tb_frame.f_globals.get("__name__", "").partition(".")[0] not in _HIDDEN:
            kept.append(entry)
        entry = entry.tb_next
    trimmed = None
    for entry in reversed(kept):
        trimmed = TracebackType(trimmed, entry.tb_frame, entry.tb_lasti, entry.tb_lineno)
    error.__traceback__ = trimmed


def api_boundary(function: Callable[P, R]) -> Callable[P, R]:
    """Make errors that leave `function` end in the user's own line."""

    @functools.wraps(function)
    def boundary(*args: P.args, **kwargs: P.kwargs) -> R:
        try:
            return function(*args, **kwargs)
        except Exception as error:
            trim_traceback(error)
            raise

    return boundary
