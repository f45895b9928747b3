"""The members of PyTorch's `Tensor` that belong to its autograd engine or to sparse layouts."""

from __future__ import annotations

from typing import Any, NoReturn

from jtransforms.core import history
from jtransforms.core.autodiff import TensorWrapper
from jtransforms.core.primitive import wrappers
from jtransforms.dispatch.operator import attribute, operator
from jtransforms.tensors import access
from jtransforms.tensors.devices import NO_AUTOGRAD
from jtransforms.tensors.tensor import Tensor


@operator()
def requires_grad_(input: Tensor, requires_grad: bool = True) -> Tensor:
    """Accept `False`. For `True`, raise an error that points to `jt.grad`."""
    if requires_grad:
        raise RuntimeError(f"requires_grad_: {NO_AUTOGRAD}")
    return input


def _set_requires_grad(input: Tensor, requires_grad: bool) -> None:
    requires_grad_(input, requires_grad)


@attribute("requires_grad", _set_requires_grad)
def _requires_grad(input: Tensor) -> bool:
    """Whether a running `grad` or `vjp` is tracking the tensor."""
    return history.is_tracked(access.read(input), history.reverse_levels)


@attribute("is_leaf")
def _is_leaf(input: Tensor) -> bool:
    """Whether the tensor is a constant for `grad` and `vjp`, or an input of the innermost."""
    for wrapper in wrappers(access.read(input)):
        if isinstance(wrapper, TensorWrapper) and history.reverse_levels(wrapper.level):
            return wrapper.history[0].backward is None
    return True


@attribute("grad")
def _grad(input: Tensor) -> None:
    """Always `None`: `jt.grad` returns gradients instead of storing them."""


@operator()
def backward(input: Tensor, *args: Any, **kwargs: Any) -> NoReturn:
    """Raise an error that points to `jt.grad`."""
    raise RuntimeError(f"backward: {NO_AUTOGRAD}")


@attribute("is_sparse")
def _is_sparse(input: Tensor) -> bool:
    """Always false."""
    return False


def _unsupported(name: str, reason: str) -> None:
    def refuse(input: Tensor, *args: Any, **kwargs: Any) -> NoReturn:
        raise NotImplementedError(f"{name}: {reason}")

    refuse.__doc__ = f"Raise, because {reason}."
    operator(name=name)(refuse)


for _name in ("indices", "values", "crow_indices", "col_indices", "ccol_indices", "row_indices"):
    _unsupported(_name, "there are no sparse tensors")
for _name in ("_indices", "_values", "to_sparse"):
    _unsupported(_name, "there are no sparse tensors")
for _name in ("storage", "untyped_storage", "data_ptr"):
    _unsupported(_name, "XLA owns the memory, so there is no raw storage; use .jax() or .numpy()")
