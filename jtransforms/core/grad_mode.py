"""Switches that turn reverse-mode recording off and on. Forward mode ignores them."""

from __future__ import annotations

import contextlib
import functools
import inspect
from collections.abc import Callable, Generator, Iterator
from typing import Any, TypeVar, cast

from jtransforms.core.state import state

F = TypeVar("F", bound=Callable[..., Any])


@contextlib.contextmanager
def grad_mode(enabled: bool, floor: int | None = None) -> Iterator[None]:
    """Set the mode, and optionally the lowest level that records, for a block."""
    outer = state.grad_enabled, state.grad_floor
    state.grad_enabled, state.grad_floor = enabled, outer[1] if floor is None else floor
    try:
        yield
    finally:
        state.grad_enabled, state.grad_floor = outer


class _Switch:
    """A context manager, and a decorator with or without parentheses."""

    enabled: bool

    def __new__(cls, function: Any = None, /, **options: Any) -> Any:
        return cls()(function) if callable(function) else super().__new__(cls)

    def __init__(self) -> None:
        self._outer: list[bool] = []

    def __enter__(self) -> None:
        self._outer.append(state.grad_enabled)
        state.grad_enabled = self.enabled

    def __exit__(self, *exception: object) -> None:
        state.grad_enabled = self._outer.pop()

    def __call__(self, function: F) -> F:
        @functools.wraps(function)
        def switched(*args: Any, **kwargs: Any) -> Any:
            with grad_mode(self.enabled):
                return function(*args, **kwargs)

        @functools.wraps(function)
        def switched_generator(*args: Any, **kwargs: Any) -> Generator[Any, Any, Any]:
            generator = function(*args, **kwargs)
            resume = generator.send
            message: Any = None
            while True:
                try:
                    with grad_mode(self.enabled):
                        item = resume(message)
                except StopIteration as stop:
                    return stop.value
                try:
                    resume, message = generator.send, (yield item)
                except BaseException as error:
                    resume, message = generator.throw, error

        return cast(F, switched_generator if inspect.isgeneratorfunction(function) else switched)


class no_grad(_Switch):
    """Treat results as constants for the enclosing `grad` and `vjp` calls.

    A transform that starts inside the block still differentiates, and so does `jvp`.
    """

    enabled = False


class enable_grad(_Switch):
    """Undo an enclosing `no_grad`."""

    enabled = True


class inference_mode(_Switch):
    """The same as `no_grad`, or as `enable_grad` if `mode` is false."""

    def __init__(self, mode: bool = True) -> None:
        super().__init__()
        self.enabled = not mode


class set_grad_enabled(_Switch):
    """Set the mode at once. Used in a `with` or as a decorator, it is restored afterwards."""

    def __init__(self, mode: bool) -> None:
        super().__init__()
        self.enabled = bool(mode)
        super().__enter__()

    def __enter__(self) -> None:
        if not self._outer:
            super().__enter__()

    def __call__(self, function: F) -> F:
        self.__exit__()
        return super().__call__(function)


def is_grad_enabled() -> bool:
    """Return whether reverse mode records right now."""
    return state.grad_enabled
