"""The names of `torch.autograd.function`."""

from jtransforms.transforms.autograd.custom_function import Function
from jtransforms.transforms.autograd.function_context import FunctionCtx, once_differentiable

__all__ = ["Function", "FunctionCtx", "once_differentiable"]
