"""Pickles of tensors. Every later release must read what this module writes; see docs/saving.md.

A tensor is pickled as a view of a storage. Pickle stores an object once however often it is
named, and that is what keeps aliasing.
"""

from __future__ import annotations

import copyreg
import sys
from typing import Any

import numpy as np

from jtransforms.base import dtypes
from jtransforms.base.dtypes import DType
from jtransforms.base.types import Shape
from jtransforms.core import checks, history
from jtransforms.core.autodiff import ROOT
from jtransforms.dispatch.operator import attach
from jtransforms.interop import pytorch
from jtransforms.tensors import access, convert, leaves, viewing
from jtransforms.tensors.layout import Layout
from jtransforms.tensors.pytree import refuse_live
from jtransforms.tensors.storage import Storage
from jtransforms.tensors.tensor import Tensor, handle, wrap
from jtransforms.tensors.views import kinds as views

FORMAT_VERSION = 1

_WAY_OUT = "Return it from the transformed function, and pickle it there."


def _check_version(version: int) -> None:
    if version != FORMAT_VERSION:
        raise ValueError(
            f"this pickle has tensors in format {version}, and this release of jtransforms reads "
            f"formats up to {FORMAT_VERSION}. Upgrade jtransforms."
        )


def _named(name: str) -> DType:
    found: DType = getattr(dtypes, name)
    return found


def rebuild_storage(
    version: int, dtype: str, data: np.ndarray[Any, Any], stride: Shape
) -> tuple[Tensor, str]:
    """Return a tensor that shows a whole new storage, and the type that it was saved with."""
    _check_version(version)
    saved = _named(dtype)
    if (bits := dtypes.bits_of(saved)) is not None:
        data = data.astype(bits).view(saved.dtype)
    return wrap(convert.from_host(data, saved), tuple(stride)), dtype


def rebuild_tensor(
    version: int,
    storage: tuple[Tensor, str],
    dtype: str,
    size: Shape,
    stride: Shape,
    storage_offset: int,
    is_conj: bool,
    is_neg: bool,
) -> Tensor:
    """Return a view of what `rebuild_storage` gave."""
    _check_version(version)
    base, saved = storage[0], _named(dtype)
    whole = base._layout
    geometry = tuple(size), tuple(stride), saved, storage_offset
    if geometry == (whole.shape, whole.strides, whole.dtype, 0) and not (is_conj or is_neg):
        return handle(base._storage, whole)
    layout = Layout(*geometry, conj=is_conj, neg=is_neg)
    viewing.check_in_bounds("unpickling", handle(base._storage, layout), layout)
    result = viewing.view_at(base, layout)
    result._base = None
    return result


def _reduce_storage(storage: Storage) -> tuple[Any, ...]:
    layout = storage.layout
    data = checks.to_host(access.read(handle(storage, layout)), "Pickling", _WAY_OUT)
    if (bits := dtypes.bits_of(layout.dtype)) is not None:
        data = data.view(bits)
    return rebuild_storage, (FORMAT_VERSION, layout.dtype.name, data, layout.strides)


def _reduce(input: Tensor) -> Any:
    """Describe the tensor to `pickle`, with its whole storage."""
    if type(input) is not Tensor:
        raise TypeError(f"cannot pickle a {type(input).__name__}. Pickle dense tensors instead.")
    if sys._getframe(1).f_globals.get("__name__") == "torch.serialization":
        return pytorch.reduce_for_torch(input)  # so that `torch.load` opens it by default
    storage, layout = access.locate(input), input._layout
    base = access.read(handle(input._storage, storage.layout, gate=input._gate))
    if layout.mapped or history.is_tracked(base, lambda level: level is not ROOT):
        refuse_live("Pickling", _WAY_OUT)
    if not layout.strided:
        raise RuntimeError(
            f"cannot pickle a view of shape {layout.shape} that strides do not describe, such as a "
            "user-defined one. Pickle its base, or a .clone()."
        )
    offset = views.offset_value(layout)
    if not isinstance(offset, int):
        offset = int(checks.to_host(offset, "Pickling", _WAY_OUT))
    view = layout.dtype.name, layout.shape, layout.strides, offset, layout.conj, layout.neg
    attributes = {k: x for k, x in vars(input).items() if k not in ("grad", leaves.HOOKS)}
    if leaves.requires_grad(input):
        attributes["requires_grad"] = True
    # Given as slots, the attributes are set one by one, which also goes through properties.
    return (
        rebuild_tensor,
        (FORMAT_VERSION, storage, *view),
        (None, attributes) if attributes else None,
    )


attach("__reduce__", _reduce)
copyreg.pickle(Storage, _reduce_storage)
