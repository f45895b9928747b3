"""PyTorch's tensors in our checkpoints, and PyTorch's checkpoints as our tensors."""

from __future__ import annotations

from typing import IO, Any

import torch

from jtransforms.interop.pytorch import containers, snapshots
from jtransforms.interop.pytorch.mirrors import on_host, place_of, to_ours
from jtransforms.interop.pytorch.tensors import Proxy, converted, is_lasting
from jtransforms.tensors.tensor import Tensor


def as_saved(tensor: torch.Tensor, memo: dict[Any, Any]) -> tuple[str, Tensor]:
    """Return what a tensor is, and one of ours with its values. Those with one `memo` keep their aliasing."""
    if isinstance(tensor, Proxy):
        return "adopted" if is_lasting(tensor) else "tensor", converted(tensor)
    on_host(tensor)  # which refuses what cannot be converted
    plain = tensor.detach().resolve_conj().resolve_neg()
    if (key := (place_of(plain), plain.dtype)) not in memo:
        count = plain.untyped_storage().nbytes() // plain.element_size()
        memo[key] = plain, to_ours(plain.as_strided((count,), (1,), 0))
    ours = memo[key][1].as_strided(plain.shape, plain.stride(), plain.storage_offset()).detach()
    kind = "parameter" if isinstance(tensor, torch.nn.Parameter) else "tensor"
    return kind, ours.requires_grad_(tensor.requires_grad)


def as_loaded(kind: str, ours: Tensor) -> torch.Tensor:
    """Undo `as_saved`."""
    plain = snapshots.snapshot(ours)
    if kind == "parameter":
        return torch.nn.Parameter(plain, ours.requires_grad)
    return plain.requires_grad_(ours.requires_grad)


def load(file: IO[bytes], weights_only: bool) -> Any:
    """Return what `torch.save` wrote, with our tensors in place of PyTorch's."""
    loaded = torch.load(file, "cpu", weights_only=weights_only)
    theirs = [x for x in containers.arrays_in(loaded) if isinstance(x, torch.Tensor)]
    copies = snapshots.together(theirs)
    for tensor in theirs:
        copies[id(tensor)].requires_grad_(tensor.requires_grad)
    return containers.replaced(loaded, lambda x: copies.get(id(x), x), in_place=True)
