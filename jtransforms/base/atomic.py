"""Keeps writes whole, whatever another thread or an interrupt does.

Ctrl-C can land between any two lines, those of a `finally` or an `__exit__` too. So these helpers take
functions in place of blocks, and run their last step again if it was cut short.
"""

from __future__ import annotations

import contextlib
import threading
from collections.abc import Callable
from typing import Any, TypeVar

R = TypeVar("R")

#: Held from reading a storage's array until a kernel has it, and for all of a write. No function of the
#: user's is traced under it, apart from kernels.
lock: Any = threading.RLock()


def within(
    context: contextlib.AbstractContextManager[Any], action: Callable[..., R], *args: Any
) -> R:
    """Call `action` in a context that is written in C. On one line, no debugger can stop before its exit."""
    with context: return action(*args)  # fmt: skip  # noqa: E701


def completed(start: Callable[[list[Any]], object], finish: Callable[[Any], R]) -> R:
    """Call `start` with a list. Once that has an entry, `finish` gets it, even after an interrupt.

    `finish` must be safe to repeat.
    """
    started: list[Any] = []
    try:
        start(started)
        return finish(started[0])
    except BaseException:
        if started:
            with contextlib.suppress(Exception):  # the first error is the one to report
                finish(started[0])
        raise


def unless_failed(action: Callable[[], R], undo: Callable[[], object]) -> R:
    """Call `action`, and `undo` if it raises or is interrupted."""
    try:
        return action()
    except BaseException:
        undo()
        raise


def restoring(action: Callable[[], R], restore: Callable[[], object]) -> R:
    """Call `action`, and then `restore`, which must be safe to repeat, however `action` ends."""
    return unless_failed(lambda: (action(), restore())[0], restore)
