"""Operations whose derivatives you state yourself, under the names of `torch.autograd`."""

import sys

from jtransforms.transforms.custom_function import Function
from jtransforms.transforms.function_context import FunctionCtx, once_differentiable

__all__ = ["Function", "FunctionCtx", "once_differentiable"]

# PyTorch's users know these names from `torch.autograd.function`.
function = sys.modules[f"{__name__}.function"] = sys.modules[__name__]
