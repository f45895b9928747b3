"""PyTorch functions that modules call, and that have no public counterpart of the same meaning."""

from __future__ import annotations

import functools
import itertools
from collections.abc import Callable
from typing import Any

import numpy as np
import torch

from jtransforms.base import dtypes
from jtransforms.core import checks
from jtransforms.interop.pytorch.experts import grouped_mm
from jtransforms.interop.pytorch.tensors import torch_dtype
from jtransforms.nn.utils import pad_sequence
from jtransforms.ops.arranging.joining import cat
from jtransforms.ops.basics.ranges import arange
from jtransforms.ops.nn import recurrent
from jtransforms.ops.random import samplers
from jtransforms.tensors import access, trees
from jtransforms.tensors.convert import to_tensor
from jtransforms.tensors.tensor import Tensor


def _may_need_grad(tensor: Tensor) -> bool:
    return any(access.is_differentiated(access.read(x)) for x in trees.dense_tensors(tensor))


def _type(tensor: Tensor, dtype: Any = None, non_blocking: bool = False) -> Any:
    if dtype is None:
        return torch.empty(0, dtype=torch_dtype(tensor.dtype)).type()
    return tensor.to(torch.empty(0).type(dtype).dtype)


def _weight_norm(v: Tensor, g: Tensor, dim: int = 0) -> Tensor:
    others = [each for each in range(v.ndim) if each != dim]  # -1 stands for no dimension
    return v * (g / (v.norm(2, others, keepdim=True) if others else v.abs()))


def _is_all_true(tensor: Tensor) -> Tensor:
    """PyTorch asks this only to raise if not. For mapped or traced contents, raise in its place."""
    if checks.is_known(value := access.peek(tensor)):
        return tensor.all()
    message = (
        "functional_call: a check inside the module failed, such as that of a distribution's "
        "arguments. Call it outside vmap and jit for PyTorch's own message."
    )
    checks.check(value, lambda holds: ~holds, ValueError, message)
    return to_tensor(True)


def _log_gamma(name: str, concentration: Tensor) -> Tensor:
    wide = concentration.to(dtypes.opmath(concentration.dtype))
    return samplers.log_gamma.draw(name, None, wide.shape, wide.dtype, wide)


def _standard_gamma(concentration: Tensor, generator: None = None) -> Tensor:
    samples = _log_gamma("Gamma", concentration).exp().to(concentration.dtype)
    return samples.clamp(min=torch.finfo(torch_dtype(samples.dtype)).tiny)


def _dirichlet(concentration: Tensor, generator: None = None) -> Tensor:
    samples = _log_gamma("Dirichlet", concentration).softmax(-1).to(concentration.dtype)
    info = torch.finfo(torch_dtype(samples.dtype))
    return samples.clamp(info.tiny, 1 - info.eps / 2)


def _fractional_max_pool(
    input: Tensor, kernel_size: Any, output_size: Any, samples: Tensor
) -> tuple[Tensor, Tensor]:
    """Take the largest element of windows whose places `samples` sets, for each channel."""
    rank = samples.shape[-1]
    planes = input.shape[:-rank]
    samples = samples[: planes[0] if len(planes) == 2 else 1].reshape(*planes, rank)
    offsets = samples.flip(-1) if rank == 2 else samples  # PyTorch's order in two dimensions
    widths, counts = (np.broadcast_to(sizes, rank).tolist() for sizes in (kernel_size, output_size))
    places = input.new_zeros((*planes, 1, 1), dtype=dtypes.int64)
    for size, width, count, offset in zip(
        input.shape[-rank:], widths, counts, offsets.split(1, -1), strict=True
    ):
        if min(width, count) < 1 or count + width - 1 > size:
            raise RuntimeError(
                f"fractional_max_pool{rank}d: {count} windows of size {width} do not fit in {size}"
            )
        step = (size - width) / max(count - 1, 1)
        starts = ((arange(count) + offset) * step).long() - (offset * step).long()
        starts[..., -1] = size - width
        along = starts[..., None, :, None, None] + arange(width)
        places = (places[..., None, :, None] * size + along).flatten(-4, -3).flatten(-2)
    windows = input.flatten(-rank).gather(-1, places.flatten(-2)).view_as(places)
    values, chosen = windows.max(-1, keepdim=True)
    return values.view(*planes, *counts), places.gather(-1, chosen).view(*planes, *counts)


def _places(batch_sizes: Tensor) -> np.ndarray[Any, Any]:
    """Return which `(step, sequence)` pairs a packed batch holds."""
    sizes = np.array(batch_sizes.tolist())
    places: np.ndarray[Any, Any] = np.arange(sizes[0]) < sizes[:, None]
    return places


def _pack(input: Tensor, lengths: Tensor, batch_first: bool) -> tuple[Tensor, Tensor]:
    padded, counts = input.transpose(0, 1) if batch_first else input, lengths.tolist()
    is_sorted = lengths.ndim == 1 and counts == sorted(counts, reverse=True)
    if (
        not is_sorted
        or len(counts) != padded.shape[1]
        or not 0 < counts[-1] <= counts[0] <= len(padded)
    ):
        raise RuntimeError(
            f"pack_padded_sequence: expected {padded.shape[1]} lengths from {len(padded)} down to 1, "
            f"in decreasing order (or pass enforce_sorted=False), got {counts}"
        )
    places = np.arange(counts[0])[:, None] < np.array(counts)
    return padded[places.nonzero()], to_tensor(places.sum(1).tolist())


def _unpack(
    data: Tensor, batch_sizes: Tensor, batch_first: bool, padding_value: float, total_length: int
) -> tuple[Tensor, Tensor]:
    places = _places(batch_sizes)
    shape = max(total_length, len(places)), places.shape[1], *data.shape[1:]
    padded = data.new_full(shape, padding_value)
    padded[places.nonzero()] = data
    return padded.transpose(0, 1) if batch_first else padded, to_tensor(places.sum(0).tolist())


def _recurrent(layers: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    """Run either overload. In a packed batch, the sequences of each length run together."""
    if len(args) < 4 or isinstance(args[3], int):
        return layers(*args, **kwargs)
    data, batch_sizes, hx, *rest = args
    padded, lengths = _unpack(data, batch_sizes, False, 0.0, 0)
    outputs, ends, start = [], [], 0
    for length, group in itertools.groupby(lengths.tolist()):
        rows = slice(start, start := start + len(list(group)))
        state = hx[:, rows] if isinstance(hx, Tensor) else [part[:, rows] for part in hx]
        output, *end = layers(padded[:length, rows], state, *rest, batch_first=False, **kwargs)
        outputs.append(cat([output, output.new_zeros(len(padded) - length, *output.shape[1:])]))
        ends.append(end)
    packed = cat(outputs, 1)[_places(batch_sizes).nonzero()]
    return packed, *(cat(parts, 1) for parts in zip(*ends, strict=True))


_members: Any = torch.Tensor

#: By PyTorch's function. Each takes and gives our tensors.
SUBSTITUTES: dict[Any, Callable[..., Any]] = {
    _members.__repr__: lambda tensor, tensor_contents=None: repr(tensor),
    _members.__reversed__: lambda tensor: tensor.flip(0) if tensor.ndim else tensor,
    _members._is_all_true: _is_all_true,
    # A proxy says that it is on the CPU, so `x.cpu().to(x.device)` could not come back from there.
    _members.cpu: lambda tensor, memory_format=None: tensor,
    _members.get_device: lambda tensor: -1,
    _members.requires_grad.__get__: _may_need_grad,
    _members.type: _type,
    torch._C._nn.fractional_max_pool2d: _fractional_max_pool,
    torch._C._nn.fractional_max_pool3d: _fractional_max_pool,
    torch._C._nn.pad_sequence: pad_sequence,
    torch._grouped_mm: grouped_mm,
    torch._is_all_true: _is_all_true,
    torch._is_any_true: lambda tensor: tensor.any(),
    # The answer only permits a fused kernel of `TransformerEncoder`.
    torch._nested_tensor_from_mask_left_aligned: lambda tensor, mask: False,
    torch._pack_padded_sequence: _pack,
    torch._pad_packed_sequence: _unpack,
    torch._sample_dirichlet: _dirichlet,
    torch._standard_gamma: _standard_gamma,
    torch._weight_norm: _weight_norm,
    **{
        getattr(torch, name): functools.partial(_recurrent, getattr(recurrent, name))
        for name in ("gru", "lstm", "rnn_relu", "rnn_tanh")
    },
}
