"""Operations whose derivatives you state yourself, under the names of `torch.autograd`."""

import sys
from typing import NoReturn

from jtransforms.tensors.devices import NO_AUTOGRAD
from jtransforms.transforms.custom_function import Function
from jtransforms.transforms.function_context import FunctionCtx, once_differentiable

__all__ = ["Function", "FunctionCtx", "once_differentiable"]


def __getattr__(name: str) -> NoReturn:
    hint = f": {NO_AUTOGRAD}" if name in ("backward", "functional", "grad") else ""
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}{hint}")


# PyTorch's users know these names from `torch.autograd.function`.
function = sys.modules[f"{__name__}.function"] = sys.modules[__name__]
