"""Watches the code that a trace runs: for the globals that it names, and for calls that cannot repeat."""

from __future__ import annotations

import dis
import functools
import io
import itertools
import os
import random
import sys
from collections.abc import Callable
from types import CodeType, FrameType
from typing import Any, NamedTuple, TypeVar

import numpy as np

from jtransforms.base import atomic
from jtransforms.core import frames
from jtransforms.core.errors import Uncompilable
from jtransforms.core.state import state
from jtransforms.staging.heap import Heap
from jtransforms.staging.objects import DRAW
from jtransforms.tensors.symbols import exact_key

R = TypeVar("R")

_CLOCK = "it reads a clock", "Read it outside, and pass in the time."
_OUTPUT = "it prints, or uses a file or a stream", "Return what it needs, and do that outside."
_SYSTEM = "it calls the operating system or another thread", "Do that outside."
#: Why a built-in function cannot be traced, by its module and then by its name.
_IMPURE: dict[Any, dict[str | None, tuple[str, str] | None]] = {
    "time": {None: _CLOCK},
    "builtins": dict.fromkeys(("print", "input", "breakpoint"), _OUTPUT),
    "_thread": dict.fromkeys(("start_new_thread", "start_joinable_thread"), _SYSTEM),
    os.name: {None: _SYSTEM, "urandom": DRAW, "getrandom": DRAW}
    | dict.fromkeys(("fspath", "getcwd", "getpid", "cpu_count", "_path_normpath")),
    **{module: {None: _OUTPUT} for module in ("io", "_io", "_socket", "select")},
}
#: Python's own bookkeeping, which reads files and clocks.
_HOUSEKEEPING = frozenset({"importlib", "linecache", "warnings", "inspect", "traceback"})


class _Scan(NamedTuple):
    """What a piece of the user's code mentions."""

    names: frozenset[str]
    imports: frozenset[str]
    attributes: frozenset[str]
    compares_identities: bool
    compares_types: bool
    #: The first line that names `random`.
    random_line: int | None


@functools.lru_cache(maxsize=4096)
def _scan(code: CodeType, file: str) -> _Scan:
    steps = list(dis.get_instructions(code))
    names = frozenset(x.argval for x in steps if x.opname.endswith(("_GLOBAL", "LOAD_NAME")))
    words = (x for x in code.co_consts if type(x) is str and x.isidentifier())
    lines = (x.positions.lineno for x in steps if x.argval == "random" and x.positions)
    return _Scan(
        names,
        frozenset(x.argval for x in steps if x.opname == "IMPORT_NAME"),
        frozenset((*code.co_names, *words)),
        any(b.opname == "IS_OP" and a.opname != "LOAD_CONST" for a, b in itertools.pairwise(steps)),
        "type" in names and not names.isdisjoint(("int", "float", "str", "list", "dict")),
        next(lines, None),
    )


def _why_impure(function: Any) -> tuple[str, str] | None:
    receiver, name = function.__self__, function.__name__
    if issubclass(kind := type(receiver), (random.Random, io.IOBase)):
        return DRAW if issubclass(kind, random.Random) else _OUTPUT
    if name in ("now", "utcnow", "today") and getattr(receiver, "__module__", "") == "datetime":
        return _CLOCK
    reasons = _IMPURE.get(function.__module__)
    return reasons and reasons.get(name, reasons.get(None))  # type: ignore[return-value]


def _is_the_functions_own(frame: FrameType) -> bool:
    """Return false for what an import, a library's log or our own work brings with it."""
    is_logging = False
    for package in map(frames.owner, frames.stack(frame)):
        if package in _HOUSEKEEPING or package in frames.OURS:
            return False
        if package not in sys.stdlib_module_names:
            return not (is_logging and package in frames.LIBRARIES)
        is_logging = is_logging or package == "logging"
    return False


class Watcher:
    """A profile function. It sees each frame before that runs, and each call of a built-in function.

    Args:
        heap: Gets the globals.
        on_growth: Called when the heap has grown.
        is_strict: Whether an impure call ends the trace.
    """

    def __init__(self, heap: Heap, on_growth: Callable[[], None], is_strict: bool) -> None:
        self._heap, self._on_growth, self._is_strict = heap, on_growth, is_strict
        self._codes: dict[int, CodeType] = {}
        self._ours: set[int] = set()
        self._import: FrameType | None = None
        self._numpy: tuple[Any, str] | None = None
        #: Whether the user's code uses `is`, or compares the result of `type`.
        self.compares_identities = self.compares_types = False

    def run(self, action: Callable[[], R]) -> R:
        """Call a function under watch. A profiler of the user's goes on afterwards."""
        outer: Any = sys.getprofile()
        outer_watcher = state.watcher
        self._outer = outer if callable(outer) else None

        def watched() -> R:
            state.watcher = self._see
            sys.setprofile(state.watcher)
            return action()

        def restore() -> None:
            state.watcher = outer_watcher
            getattr(outer, "enable", lambda: sys.setprofile(outer))()

        result = atomic.restoring(watched, restore)
        if self.restore_numpy():
            raise Uncompilable(*DRAW, self._numpy[1] if self._numpy else None)
        return result

    def restore_numpy(self) -> bool:
        """Undo any draws from NumPy's global generator, whose calls no profile function sees."""
        if self._numpy is None or exact_key(self._numpy[0]) == exact_key(np.random.get_state()):
            return False
        np.random.set_state(self._numpy[0])
        return True

    def _see(self, frame: FrameType, event: str, argument: Any) -> None:
        key = id(frame.f_code)
        if key in self._ours:
            return
        if self._outer is not None:
            self._outer(frame, event, argument)
        if self._import is not None:
            self._import = None if event == "return" and frame is self._import else self._import
        elif event == "c_call":
            if self._is_strict and (why := _why_impure(argument)) and _is_the_functions_own(frame):
                raise Uncompilable(*why)
        elif event == "call" and key not in self._codes:
            self._enter(frame)

    def _enter(self, frame: FrameType) -> None:
        code, package = frame.f_code, frames.owner(frame)
        if code.co_name == "_find_and_load":  # an import happens once, and must not be undone
            self._import = frame
            return
        self._codes[id(code)] = code
        if package in frames.OURS:
            self._ours.add(id(code))
        if package in frames.LIBRARIES:
            return
        scan, heap = _scan(code, code.co_filename), self._heap
        self.compares_identities |= scan.compares_identities
        self.compares_types |= scan.compares_types
        if scan.random_line is not None and self._numpy is None and self._is_strict:
            self._numpy = np.random.get_state(), f"{code.co_filename}:{scan.random_line}"
        names = scan.names | scan.attributes if "globals" in scan.names else scan.names
        heap.follow_code(frame.f_globals, names, scan.attributes)
        for name in scan.imports:
            heap.follow(sys.modules.get(name), name)
        if not scan.attributes.isdisjoint(("environ", "getenv")):
            heap.follow(vars(os.environ)["_data"], "os.environ")
        self._on_growth()
