"""The members of PyTorch's `Tensor` that say what autograd tracks, and those of sparse layouts."""

from __future__ import annotations

from typing import Any, NoReturn

from jtransforms.core.autodiff import Tape
from jtransforms.dispatch.operator import attribute, operator
from jtransforms.dispatch.tags import INPLACE, METADATA
from jtransforms.tensors import access, leaves
from jtransforms.tensors.tensor import Tensor


@operator(tags=INPLACE + METADATA)
def requires_grad_(input: Tensor, requires_grad: bool = True) -> Tensor:
    """Let `.backward()` compute this tensor's gradient, or stop that."""
    leaves.set_requires_grad(input, bool(requires_grad))
    return input


def _set_requires_grad(input: Tensor, requires_grad: bool) -> None:
    requires_grad_(input, requires_grad)


@attribute("requires_grad", _set_requires_grad)
def _requires_grad(input: Tensor) -> bool:
    """Whether autograd, or a running `grad` or `vjp`, is tracking the tensor."""
    return leaves.requires_grad(input)


@attribute("is_leaf")
def _is_leaf(input: Tensor) -> bool:
    """Whether the tensor is a constant for reverse mode, or an input of it."""
    if leaves.own_leaf(input) is not None or not leaves.requires_grad(input):
        return True
    if input._chain or input._gate is not None:
        return False
    wrapper = leaves.tracking(access.read(input))
    return wrapper is None or (
        wrapper.history[0].backward is None and type(wrapper.level) is not Tape
    )


@attribute("is_sparse")
def _is_sparse(input: Tensor) -> bool:
    """Always false."""
    return False


def _unsupported(name: str, reason: str) -> None:
    def refuse(input: Tensor, *args: Any, **kwargs: Any) -> NoReturn:
        raise NotImplementedError(f"{name}: {reason}")

    refuse.__doc__ = f"Raise, because {reason}."
    operator(name=name)(refuse)


_SPARSE = (
    "indices values crow_indices col_indices ccol_indices row_indices _indices _values to_sparse"
)
for _name in _SPARSE.split():
    _unsupported(_name, "there are no sparse tensors")
for _name in ("storage", "untyped_storage", "data_ptr"):
    _unsupported(_name, "XLA owns the memory, so there is no raw storage; use .jax() or .numpy()")
