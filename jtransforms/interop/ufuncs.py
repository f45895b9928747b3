"""NumPy's ufuncs on tensors. `array + tensor` is a tensor, and `array += tensor` changes the array."""

from __future__ import annotations

from typing import Any

import numpy as np

from jtransforms.core.errors import api_boundary
from jtransforms.dispatch.operator import attach
from jtransforms.tensors.tensor import Tensor

#: The method of the right operand for each ufunc behind one of Python's operators.
_REFLECTED = {
    "add": "radd", "subtract": "rsub", "multiply": "rmul", "divide": "rtruediv",
    "floor_divide": "rfloordiv", "remainder": "rmod", "power": "rpow", "matmul": "rmatmul",
    "bitwise_and": "rand", "bitwise_or": "ror", "bitwise_xor": "rxor", "left_shift": "rlshift",
    "right_shift": "rrshift", "equal": "eq", "not_equal": "ne", "less": "gt", "less_equal": "ge",
    "greater": "lt", "greater_equal": "le",
}  # fmt: skip


def _plain(x: Any) -> Any:
    return np.asarray(x) if isinstance(x, Tensor) else x


@api_boundary
def _array_ufunc(self: Tensor, ufunc: np.ufunc, method: str, *inputs: Any, **kwargs: Any) -> Any:
    """Run one of NumPy's ufuncs on the values, unless it stands for an operator of ours."""
    is_operator = method == "__call__" and not kwargs and ufunc.__name__ in _REFLECTED
    if is_operator and isinstance(inputs[0], (np.ndarray, np.generic)):
        left = inputs[0] if inputs[0].ndim else inputs[0].item()
        return getattr(self, f"__{_REFLECTED[ufunc.__name__]}__")(left)
    written = inputs[:1] if method == "at" else kwargs.get("out", ())
    if any(isinstance(target, Tensor) for target in written):
        raise TypeError(
            f"np.{ufunc.__name__} cannot write to a tensor. Use its own in-place methods."
        )
    named = {name: _plain(argument) for name, argument in kwargs.items()}
    return getattr(ufunc, method)(*map(_plain, inputs), **named)


attach("__array_ufunc__", _array_ufunc)
