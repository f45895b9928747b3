"""The names of `torch.autograd.function`."""

from jtransforms.transforms.custom_function import Function
from jtransforms.transforms.function_context import FunctionCtx, once_differentiable

__all__ = ["Function", "FunctionCtx", "once_differentiable"]
