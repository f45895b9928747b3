"""Copies between the two libraries that keep aliasing: for adopting, saving and loading."""

from __future__ import annotations

import weakref
from collections.abc import Callable, Iterable
from typing import Any

import torch

from jtransforms.core import checks
from jtransforms.interop.pytorch.mirrors import on_host, place_of, plainly, to_ours, to_torch
from jtransforms.tensors import access
from jtransforms.tensors.layout import memory_order
from jtransforms.tensors.tensor import Tensor, handle, wrap

#: For each array that is alive, what gives PyTorch's storage with a copy of it, or `None`.
_copies: dict[int, Callable[[], Any]] = {}


def snapshot(tensor: Tensor, is_kept: bool = False) -> torch.Tensor:
    """Return a tensor's values as a view, with its strides, of a copy that its aliases share.

    The copy lasts while a result does. If it `is_kept`, as for a raw pointer, it lasts until the next write.
    """
    layout, storage = tensor._layout, access.locate(tensor)
    is_plain = layout.strided and not (layout.shifts or layout.mapped or layout.conj or layout.neg)
    if not is_plain or layout.dtype is not storage.layout.dtype or not layout.numel:
        return to_torch(tensor.detach().clone())
    whole = access.read(handle(storage, storage.layout))
    array = checks.to_array(whole, "Conversion to PyTorch", "Do that outside the transform.")
    if id(array) not in _copies:
        weakref.finalize(array, _copies.pop, id(array), None)
    if (copy := _copies.get(id(array), lambda: None)()) is None:
        ordered = wrap(array).permute(memory_order(storage.layout.strides))
        copy = plainly(lambda: to_torch(ordered).contiguous().clone().untyped_storage())
        _copies[id(array)] = weakref.ref(copy)
    if is_kept:
        _copies[id(array)] = lambda: copy
    blank = plainly(lambda: torch.empty(0, dtype=getattr(torch, layout.dtype.name), device="cpu"))
    view: torch.Tensor = plainly(blank.set_, copy, layout.offset, layout.shape, layout.strides)
    return view


def forget() -> None:
    """Make later snapshots from new copies, since the earlier ones may be written to."""
    _copies.update(dict.fromkeys(_copies, lambda: None))


def _geometry(tensor: torch.Tensor) -> tuple[Any, Any, Any]:
    return tensor.shape, tensor.stride(), tensor.storage_offset()


def together(tensors: Iterable[torch.Tensor]) -> dict[int, Tensor]:
    """Return a copy of each of PyTorch's tensors, by id. Those that share memory still do."""
    groups: dict[Any, dict[int, torch.Tensor]] = {}
    for tensor in tensors:
        on_host(tensor)  # which refuses what cannot be converted
        groups.setdefault((place_of(tensor), tensor.dtype), {})[id(tensor)] = tensor
    copies: dict[int, Tensor] = {}
    for group in groups.values():
        first, *others = group.values()
        if all(_geometry(x) == _geometry(first) for x in others):
            ours = to_ours(first)
            copies |= {key: ours if x is first else ours.detach() for key, x in group.items()}
        else:
            count = first.untyped_storage().nbytes() // first.element_size()
            flat = to_ours(first.detach().as_strided((count,), (1,), 0))
            copies |= {key: flat.as_strided(*_geometry(x)).detach() for key, x in group.items()}
    return copies
