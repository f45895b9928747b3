"""Checks that the private parts of PyTorch that the bridge leans on behave as it assumes.

A hook that has moved would fail silently, with zero gradients for example.
"""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any

import torch
from torch.autograd.function import once_differentiable
from torch.nn.modules import transformer

from jtransforms.core.state import state
from jtransforms.interop.pytorch import (
    composites,  # noqa: F401
    functions,
)
from jtransforms.interop.pytorch.mirrors import plainly
from jtransforms.interop.pytorch.running import running
from jtransforms.interop.pytorch.tensors import Proxy


class _WithContext(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, seen: Any) -> Any:
        seen(ctx)


class _WithSetup(torch.autograd.Function):
    @staticmethod
    def forward(seen: Any) -> Any:
        return None

    @staticmethod
    def setup_context(ctx: Any, inputs: Any, output: Any) -> None:
        inputs[0](ctx)


#: Bound before any module runs, as in `round_through = Round.apply`.
_APPLIERS: list[Any] = [_WithContext.apply, _WithSetup.apply]


def _functions_reach_us() -> bool:
    seen: list[Any] = []
    for apply in _APPLIERS:
        apply(seen.append)
    return [type(ctx) for ctx in seen] == [functions.Context] * len(_APPLIERS)


def _vmap_reaches_us() -> bool:
    try:
        torch.vmap(lambda x: x)(None)
    except ValueError as error:
        return "there is nothing to map" in str(error)
    return False


def _aliases_are_told_apart() -> bool:
    base, other = torch.empty(2, device="cpu"), torch.empty(2, device="cpu")
    places = [x.untyped_storage()._cdata for x in (base, base[1:], other)]
    return bool(places[0] == places[1] != places[2])


_CHECKS: dict[str, Callable[[], bool]] = {
    "the interception of torch functions": lambda: isinstance(torch.as_tensor(0), Proxy),
    "DisableTorchFunction": lambda: type(plainly(torch.empty, 0)) is torch.Tensor,
    "Variable": lambda: isinstance(torch.autograd.Variable(torch.as_tensor(0)), Proxy),
    "autograd.Function.apply": _functions_reach_us,
    "once_differentiable": lambda: getattr(once_differentiable(abs), "__wrapped__", None) is abs,
    "torch.vmap": _vmap_reaches_us,
    "nn.Transformer's test for a causal mask": lambda: (
        "_detect_is_causal_mask" in transformer.TransformerEncoder.forward.__code__.co_names
    ),
    "the identity of a storage": lambda: plainly(_aliases_are_told_apart),
}


@functools.cache
def check() -> None:
    """Raise unless every assumption holds. One success is remembered."""
    recorder, state.recorder = state.recorder, None  # a graph must not show these calls
    for name, holds in _CHECKS.items():
        cause = None
        try:
            if running(holds):
                continue
        except Exception as error:
            cause = error
        raise RuntimeError(
            f"functional_call: in PyTorch {torch.__version__}, {name} does not work as jtransforms "
            "needs, so results could be wrong. Install PyTorch 2.13 or 2.14."
        ) from cause
    state.recorder = recorder
