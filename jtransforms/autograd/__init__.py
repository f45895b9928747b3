"""The names of `torch.autograd`: gradients of tensors that require them, and custom derivatives."""

from jtransforms.autograd import forward_ad, function, functional
from jtransforms.core.grad_mode import enable_grad, no_grad, set_grad_enabled
from jtransforms.transforms.autograd import members as _members  # noqa: F401
from jtransforms.transforms.autograd.anomalies import detect_anomaly, set_detect_anomaly
from jtransforms.transforms.autograd.engine import backward, grad
from jtransforms.transforms.autograd.gradcheck import GradcheckError, gradcheck, gradgradcheck
from jtransforms.transforms.custom_function import Function
from jtransforms.transforms.function_context import FunctionCtx, once_differentiable

__all__ = [
    "Function", "FunctionCtx", "GradcheckError", "backward", "detect_anomaly", "enable_grad",
    "forward_ad", "function", "functional", "grad", "gradcheck", "gradgradcheck", "no_grad",
    "once_differentiable", "set_detect_anomaly", "set_grad_enabled",
]  # fmt: skip
