"""`detect_anomaly`: names the operator and the line that made a NaN."""

from __future__ import annotations

import contextlib
import functools
import operator
from collections.abc import Sequence
from typing import Any

from jtransforms.base.types import Value
from jtransforms.core import checks, frames
from jtransforms.core.grad_mode import grad_mode
from jtransforms.core.primitive import has_derivative
from jtransforms.core.state import state
from jtransforms.dispatch.operator import Operator
from jtransforms.dispatch.tags import FACTORY, HOST, METADATA, VIEW
from jtransforms.tensors import access, convert, trees
from jtransforms.tensors.tensor import Tensor

#: Operators that compute no numbers.
_UNWATCHED = (*FACTORY, *HOST, *METADATA, *VIEW, "attribute")


def _has_nan(things: Any) -> Any:
    """Return a Boolean for each example. A NaN that is given as a number counts."""
    found: list[Any] = [False]
    for leaf in trees.flatten(things)[0]:
        tensor = convert.as_array_like(leaf)
        if isinstance(leaf, (float, complex)):
            found.append(leaf != leaf)
        elif isinstance(tensor, Tensor) and has_derivative(tensor.dtype):
            with grad_mode(False):
                found.append(tensor.isnan().any().cpu())
    return convert.to_tensor(functools.reduce(operator.or_, found))


class Detector:
    """Looks at the results of each operator that the user calls, and of each backward step."""

    def __init__(self) -> None:
        #: The operator that is running.
        self.running: Operator | None = None

    def run(self, op: Operator, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        """Call an operator, and raise if it gives a NaN without having been given one."""
        try:
            self.running = op
            if not op.tags.isdisjoint(_UNWATCHED):
                return op.call(*args, **kwargs)
            was_clean = ~_has_nan((args, {k: x for k, x in kwargs.items() if k != "out"}))
            result = op.call(*args, **kwargs)
            is_made = _has_nan(args[0] if result is None else result) & was_clean
            checks.check(
                access.read(is_made), lambda x: x, RuntimeError, f"{self.place()} made a NaN"
            )
            return result
        finally:
            self.running = None

    def place(self) -> str:
        """Return what is running, with the user's line."""
        name = "the function" if self.running is None else self.running.name
        return f"{name} at {frames.user_line()}"

    def check_step(self, origin: str | None, cotangents: Sequence[Value]) -> None:
        """Raise if a backward step has given a NaN."""
        origin = origin or "a step that ran before detect_anomaly began"
        for cotangent in filter(has_derivative, cotangents):
            checks.check(
                cotangent, lambda x: x != x, RuntimeError, f"the backward of {origin} made a NaN"
            )


class detect_anomaly(contextlib.ContextDecorator):
    """Raise at the first operator or backward step that makes a NaN, and name its line. Also a decorator.

    It is for debugging: meanwhile `jit`, loops and branches run as plain Python.
    """

    def __init__(self, check_nan: bool = True) -> None:
        self._is_on = check_nan
        self._outer: list[Detector | None] = []

    def __enter__(self) -> None:
        self._outer.append(state.detector)
        state.detector = Detector() if self._is_on else None

    def __exit__(self, *exception: object) -> None:
        state.detector = self._outer.pop()


class set_detect_anomaly:
    """Turn `detect_anomaly` on or off at once. Used in a `with`, it is restored afterwards."""

    def __init__(self, mode: bool, check_nan: bool = True) -> None:
        self._switch = detect_anomaly(mode and check_nan)
        self._switch.__enter__()

    def __enter__(self) -> None:
        pass

    def __exit__(self, *exception: object) -> None:
        self._switch.__exit__()


def is_anomaly_enabled() -> bool:
    """Return whether `detect_anomaly` is on in this thread."""
    return state.detector is not None
