"""Lets NumPy move small arrays of a new shape, until compiling a kernel for that shape would pay."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import jax
import numpy as np

from jtransforms.xla.compile import DONATION_BYTES, MOST_KERNELS, Compiled
from jtransforms.xla.tracing import is_tracing, x64

#: So many calls on the host take about as long as one compilation.
_PATIENCE = 64


def _is_at_hand(x: Any) -> bool:
    """NumPy's view of a larger array would keep a write from donating it."""
    if not isinstance(x, jax.Array):
        return True
    return not x.committed and x.nbytes < DONATION_BYTES and not x.weak_type


class Deferred(Compiled):
    """A kernel that only moves elements, with a NumPy function that gives the same array."""

    def __init__(self, function: Callable[..., Any], on_host: Callable[..., Any]) -> None:
        super().__init__(function)
        self.on_host = on_host
        self._calls: dict[tuple[Any, ...], int] = {}

    def __call__(self, *operands: Any) -> Any:
        shapes = tuple([getattr(x, "shape", ()) for x in operands])
        calls = self._calls.get(shapes, 0)
        is_due = calls >= _PATIENCE or is_tracing() or jax.default_backend() != "cpu"
        if is_due or not all(map(_is_at_hand, operands)):
            return super().__call__(*operands)
        if len(self._calls) >= MOST_KERNELS:
            self._calls.clear()
        self._calls[shapes] = calls + 1
        with x64():
            arrays = map(np.asarray, jax.block_until_ready(operands))
            return jax.device_put(np.array(self.on_host(*arrays)))

    def eager(self) -> Callable[..., Any]:
        """Return itself, since it chooses on each call."""
        return self
