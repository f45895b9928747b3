"""Whose code a frame runs, and what the user's line is about to do."""

from __future__ import annotations

import dis
import sys
from collections.abc import Iterator
from types import FrameType

#: Whatever runs below these packages' frames is their own business.
OURS = frozenset({"jtransforms", "jax", "jaxlib"})
#: Packages whose globals and classes are taken not to change. All other code is the user's.
LIBRARIES = (
    OURS
    | sys.stdlib_module_names
    | {"numpy", "scipy", "ml_dtypes", "torch", "transformers", "optax", "flax", "equinox"}
    | {"IPython", "ipykernel", "pluggy", "pytest", "_pytest"}
)


def package_of(module: object) -> str:
    """Return the first part of a module's name."""
    return module.partition(".")[0] if isinstance(module, str) else ""


def owner(frame: FrameType) -> str:
    """Return the package whose code a frame runs."""
    return package_of(frame.f_globals.get("__name__"))


def stack(frame: FrameType | None) -> Iterator[FrameType]:
    """Yield a frame, and then its callers."""
    while frame is not None:
        yield frame
        frame = frame.f_back


def user_line() -> str:
    """Return the file and line of the nearest code of the user's."""
    found = (frame for frame in stack(sys._getframe()) if owner(frame) not in LIBRARIES)
    return next((f"{frame.f_code.co_filename}:{frame.f_lineno}" for frame in found), "")


def is_deliberate(error: BaseException) -> bool:
    """Return whether the user's code ended itself, by `sys.exit` or a `raise`, and Ctrl-C did not."""
    last = error.__traceback__
    while last is not None and last.tb_next is not None:
        last = last.tb_next
    if last is None or owner(last.tb_frame) in LIBRARIES:
        return False
    step = dis.opname[last.tb_frame.f_code.co_code[last.tb_lasti]]
    return isinstance(error, SystemExit) or step == "RAISE_VARARGS"


def answer_that_raises() -> bool | None:
    """For the truth test that is running, return the answer that leads straight to a `raise`."""
    frame = next(each for each in stack(sys._getframe()) if owner(each) not in OURS)
    code = [step for step in dis.get_instructions(frame.f_code) if step.offset >= frame.f_lasti]
    test = next((step for step in code if step.opname not in ("TO_BOOL", "EXTENDED_ARG")), None)
    if test is None or not test.opname.endswith(("IF_TRUE", "IF_FALSE")):
        return None
    jumps = test.opname.endswith("IF_TRUE")
    for answer, start in ((not jumps, test.offset + 1), (jumps, test.argval)):
        names = (step.opname for step in code if step.offset >= start > test.offset)
        ends = (name for name in names if any(x in name for x in ("JUMP", "RETURN", "RAISE")))
        # The far side of a test is also where a loop, or the rest of the function, goes on.
        if next(ends, None) == "RAISE_VARARGS":
            return answer
    return None
