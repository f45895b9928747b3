"""What happens where an error or a warning leaves the library: it points at the user's own line."""

from __future__ import annotations

import contextlib
import functools
import sys
import traceback
import warnings
from collections.abc import Callable
from types import FrameType, TracebackType
from typing import ParamSpec, TypeVar

import jax

from jtransforms.core import frames
from jtransforms.core.state import Snapshot, bar_shortcut, restore, snapshot, state

P = ParamSpec("P")
R = TypeVar("R")

_HIDDEN = ("jtransforms", "jax", contextlib.__name__)


def _is_hidden(frame: FrameType) -> bool:
    return frames.owner(frame) in _HIDDEN


class Uncompilable(BaseException):
    """Ends a trace that cannot stand for its function. No `except Exception` may stop it."""

    def __init__(self, reason: str, way_out: str, place: str | None = None) -> None:
        place = frames.user_line() if place is None else place
        super().__init__(f"{reason}{f' ({place})' * bool(place)}. {way_out}")
        region = state.region
        while region is not None:
            region.refusal, region = region.refusal or self, region.parent


def warn(message: str) -> None:
    """Issue a `UserWarning` from the nearest line of the user's code."""
    if state.region is not None and state.region.is_symbolic:
        return state.region.warnings.append(message)  # type: ignore[no-any-return]
    bar_shortcut()
    frame, level = sys._getframe(), 1
    while frame.f_back is not None and _is_hidden(frame):
        frame, level = frame.f_back, level + 1
    warnings.warn(message, stacklevel=level)


def recover(error: BaseException, before: Snapshot) -> None:
    """Put this thread's state back as it was when a call began, and tidy that call's error."""
    if not isinstance(error, Exception):
        # A context whose exit was interrupted would otherwise run it late, when its frame is freed.
        for frame, _ in traceback.walk_tb(error.__traceback__):
            if frame.f_globals is vars(contextlib):
                frame.clear()
    restore(before)
    trim_traceback(error)


def trim_traceback(error: BaseException) -> None:
    """Drop our frames and JAX's from a traceback, unless `jax_traceback_filtering` is off."""
    if jax.config.values["jax_traceback_filtering"] == "off":
        return
    kept = []
    entry = error.__traceback__
    while entry is not None:
        if not _is_hidden(entry.tb_frame):
            kept.append(entry)
        entry = entry.tb_next
    trimmed = None
    for entry in reversed(kept):
        trimmed = TracebackType(trimmed, entry.tb_frame, entry.tb_lasti, entry.tb_lineno)
    error.__traceback__ = trimmed


def api_boundary(function: Callable[P, R]) -> Callable[P, R]:
    """Make errors that leave `function` end in the user's own line, and leave no state behind."""

    @functools.wraps(function)
    def boundary(*args: P.args, **kwargs: P.kwargs) -> R:
        before = snapshot()
        try:
            return function(*args, **kwargs)
        except BaseException as error:
            recover(error, before)
            raise

    return boundary
