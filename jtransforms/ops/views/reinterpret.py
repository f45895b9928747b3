"""Views that read the same elements differently: as another type, conjugated, or detached."""

from __future__ import annotations

from typing import Any

import numpy as np

from jtransforms.base import dtypes
from jtransforms.core.state import state
from jtransforms.dispatch.apply import copied
from jtransforms.dispatch.operator import attribute, operator
from jtransforms.dispatch.tags import INPLACE, METADATA, POINTWISE, VIEW
from jtransforms.tensors import leaves, viewing
from jtransforms.tensors.layout import preserved_strides
from jtransforms.tensors.tensor import Tensor
from jtransforms.tensors.viewing import view_of
from jtransforms.tensors.views import kinds as views
from jtransforms.tensors.views.kernels import Cut
from jtransforms.xla.tracing import is_tracing

#: These views treat each element on its own.
_ELEMENTWISE_VIEW = VIEW + POINTWISE


def is_dtype(candidate: object) -> bool:
    """Return whether an argument names a type, ours, NumPy's or PyTorch's."""
    return isinstance(candidate, (dtypes.dtype, np.dtype, type)) or dtypes.is_torch_dtype(candidate)


def view_dtype(input: Tensor, dtype: Any) -> Tensor:
    """View the same bytes as another type. Such a view has no derivative."""
    target = dtypes.canonical(dtype)
    if target is input.dtype:
        return view_of(input)
    return view_of(viewing.detached(input), views.bitcast(dtype=target.dtype))


@operator(tags=_ELEMENTWISE_VIEW)
def detach(input: Tensor) -> Tensor:
    """Return an alias that every running derivative treats as a constant."""
    return viewing.detached(input)


@operator(tags=VIEW + INPLACE + METADATA)
def detach_(input: Tensor) -> Tensor:
    """Make this handle a constant to every running derivative. Its other aliases are unaffected."""
    viewing.rebind("detach_", input, input)
    input._gate, input._lineage = viewing.detached(input)._gate, None
    return input


def _set_data(input: Tensor, data: Tensor) -> None:
    if not isinstance(data, Tensor):
        raise TypeError(f".data must be a tensor, got {type(data).__name__}")
    if type(data) is Tensor and data._storage is input._storage and data._layout is input._layout:
        return  # `x.data -= y` ends by assigning the alias that it wrote to
    if state.levels or not viewing.is_rebindable(input):
        where = state.levels[-1].kind if state.levels else "a trace that captured the tensor"
        raise RuntimeError(
            f"assigning to .data is not allowed inside {where}. Use tensor.data.copy_(value), or "
            "bind a new name."
        )
    if state.recorder is not None:
        state.recorder.functionalize(keep_views=True)  # the assignment is no operator to spell
    gate = viewing.gate_with_history(data, input) if is_tracing() else data._gate
    leaf = leaves.own_leaf(input)
    if leaf is not None or (leaves.requires_grad(data) and not is_tracing()):
        gate = viewing.detached(data)._gate
    viewing.rebind("assigning .data", input, data)
    input._gate, input._lineage = gate, None
    if leaf is not None:
        leaves.give_leaf(input, leaf)


@attribute("data", _set_data)
def _data(input: Tensor) -> Tensor:
    """The same as `detach()`."""
    return detach(input)


@operator(tags=VIEW)
def view_as_real(input: Tensor) -> Tensor:
    """View complex numbers as pairs of reals along a new last dimension."""
    return view_of(input, views.as_real())


@operator(tags=VIEW)
def view_as_complex(input: Tensor) -> Tensor:
    """View pairs of reals along the last dimension as complex numbers."""
    return view_of(input, views.as_complex())


@operator(tags=_ELEMENTWISE_VIEW)
def conj(input: Tensor) -> Tensor:
    """Return a conjugated view. A real tensor is returned as it is."""
    return view_of(input, views.conj()) if input.dtype.is_complex else input


@operator(name="_neg_view", tags=_ELEMENTWISE_VIEW)
def neg_view(input: Tensor) -> Tensor:
    """Return a negated view."""
    return view_of(input, views.neg())


def _part(input: Tensor, index: int) -> Tensor:
    is_conjugated = input._layout.conj
    steps = [views.conj()] * is_conjugated
    steps += [views.as_real(), views.window(index, cuts=(Cut(input.ndim, None),))]
    return view_of(input, *steps, *[views.neg()] * (is_conjugated and index))


@operator(method=False, tags=_ELEMENTWISE_VIEW)
def real(input: Tensor) -> Tensor:
    """View the real parts. A real tensor is returned as it is."""
    return _part(input, 0) if input.dtype.is_complex else input


@operator(method=False, tags=_ELEMENTWISE_VIEW)
def imag(input: Tensor) -> Tensor:
    """View the imaginary parts."""
    if not input.dtype.is_complex:
        raise RuntimeError(f"imag is not implemented for tensors of type {input.dtype}")
    return _part(input, 1)


def _set_real(input: Tensor, value: Any) -> None:
    real(input).copy_(value)


def _set_imag(input: Tensor, value: Any) -> None:
    imag(input).copy_(value)


@attribute("real", _set_real)
def _real(input: Tensor) -> Tensor:
    """A view of the real parts."""
    return real(input)


@attribute("imag", _set_imag)
def _imag(input: Tensor) -> Tensor:
    """A view of the imaginary parts."""
    return imag(input)


@operator()
def is_conj(input: Tensor) -> bool:
    """Return whether the tensor is a conjugated view."""
    return input._layout.conj


@operator()
def is_neg(input: Tensor) -> bool:
    """Return whether the tensor is a negated view."""
    return input._layout.neg


@operator(tags=POINTWISE)
def resolve_conj(input: Tensor) -> Tensor:
    """Return a copy of a conjugated view, and any other tensor as it is."""
    return copied(input, preserved_strides(input._layout)) if is_conj(input) else input


@operator(tags=POINTWISE)
def resolve_neg(input: Tensor) -> Tensor:
    """Return a copy of a negated view, and any other tensor as it is."""
    return copied(input, preserved_strides(input._layout)) if is_neg(input) else input
