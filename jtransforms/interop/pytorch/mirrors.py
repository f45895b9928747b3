"""Storages that follow PyTorch's tensors, in both directions."""

from __future__ import annotations

import functools
import weakref
from typing import Any

import numpy as np
import torch
from torch.utils.dlpack import from_dlpack

from jtransforms.base import atomic, dtypes
from jtransforms.base.types import Value
from jtransforms.core import history
from jtransforms.staging import regions
from jtransforms.tensors import convert
from jtransforms.tensors.layout import dense_layout
from jtransforms.tensors.storage import Storage
from jtransforms.tensors.tensor import Tensor, handle, wrap


def plainly(action: Any, *args: Any) -> Any:
    """Call PyTorch itself, also while a module's calls are being sent to us."""
    return atomic.within(torch._C.DisableTorchFunction(), action, *args)


def check_initialized(tensor: Any) -> None:
    """Refuse a lazy module's placeholder, which a call would fill in."""
    if torch.nn.parameter.is_lazy(tensor):
        raise RuntimeError(
            "a lazy module's parameter or buffer has no shape yet. Call the module once in PyTorch."
        )


def _elements(tensor: torch.Tensor) -> np.ndarray[Any, Any]:
    if torch._C._functorch.is_functorch_wrapped_tensor(tensor):
        raise NotImplementedError(
            "a tensor inside a torch.func transform cannot be converted. Use jt.vmap or jt.grad."
        )
    if tensor.is_meta:
        raise RuntimeError(
            f"a PyTorch tensor of shape {tuple(tensor.shape)} is on the meta device, so it has "
            "no values. If a module holds it, pass a tensor in its place to functional_call."
        )
    if tensor.layout != torch.strided or tensor.is_nested or tensor.is_quantized:
        raise TypeError("only dense PyTorch tensors convert: not sparse, nested or quantized ones")
    dtype = dtypes.canonical(tensor.dtype)
    if (bits := dtypes.bits_of(dtype)) is None:
        return tensor.numpy(force=True)
    unsigned = tensor.detach().resolve_neg().view(getattr(torch, bits.name))
    return unsigned.numpy(force=True).view(dtype.dtype)


def on_host(tensor: torch.Tensor) -> np.ndarray[Any, Any]:
    """Return a PyTorch tensor's elements, without a copy if they are on the CPU."""
    check_initialized(tensor)
    host: np.ndarray[Any, Any] = plainly(_elements, tensor)
    return host


def to_ours(tensor: torch.Tensor) -> Tensor:
    """Return a copy of one of PyTorch's tensors."""
    host = on_host(tensor)
    return wrap(convert.from_host(host), convert.strides_of_host(host))


def to_torch(tensor: Tensor, device: Any = "cpu") -> torch.Tensor:
    """Return a copy of a tensor whose contents are known."""
    copy: torch.Tensor = plainly(lambda: from_dlpack(tensor.cpu()).to(device))
    return copy


def place_of(tensor: torch.Tensor) -> int:
    """Return a number that is the same for the tensors on one of PyTorch's storages."""
    place: int = plainly(lambda: torch._C._has_storage(tensor) and tensor.untyped_storage()._cdata)
    return place


def _form(tensor: torch.Tensor, host: np.ndarray[Any, Any]) -> Any:
    return host.shape, host.strides, host.dtype, plainly(getattr, tensor, "requires_grad")


def _same_bits(first: np.ndarray[Any, Any], second: np.ndarray[Any, Any]) -> bool:
    word = f"u{min(first.itemsize, 8)}"
    return np.array_equal(first.ravel().view(word), second.ravel().view(word))


class Mirror(Storage):
    """Holds a copy of a PyTorch tensor, and passes every write on to it.

    It counts as made outside all transforms, so compiled programs capture it like any other storage.
    """

    def __init__(self, tensor: torch.Tensor) -> None:
        host = on_host(tensor)
        layout = dense_layout(host.shape, host.dtype, convert.strides_of_host(host))
        super().__init__(convert.from_host(host), layout, is_eager=True)
        self._form: Any = _form(tensor, host)
        self._read = self.value
        self.tensor = weakref.ref(tensor, functools.partial(_mirrors.pop, id(tensor)))
        _mirrors[id(tensor)] = self

    def refreshed(self) -> Mirror | None:
        """Take up the tensor's contents, or return `None` if it has another form now.

        Contents are compared, because PyTorch's version counter misses writes through `.data`.
        """
        with atomic.lock:
            if (tensor := self.tensor()) is None:  # the function made it, and would make it again
                self.value = self._read
            elif self._form is None or _form(tensor, host := on_host(tensor)) != self._form:
                return None
            elif not _same_bits(host, np.asarray(self.value)):
                super().replace(convert.from_host(host))
            self._read = self.value
            return self

    def check_holds(self, name: str, value: Value, shape: tuple[int, ...]) -> None:
        """Refuse a value with a history, which PyTorch's tensor could not keep."""
        super().check_holds(name, value, shape)
        if history.is_tracked(value):
            raise RuntimeError(
                f"{name}: cannot write a tensor that requires grad into one of PyTorch's, of shape "
                f"{shape}. Call jt.adopt on that tensor, or write value.detach()."
            )

    def replace(self, value: Value, owned: bool = False) -> None:
        """Take a new value, and copy it into the tensor."""
        super().replace(value)
        if (tensor := self.tensor()) is not None:
            plainly(lambda: tensor.detach().copy_(to_torch(wrap(value))))


_mirrors: dict[int, Mirror] = {}


def mirror(tensor: torch.Tensor) -> Mirror:
    """Return a tensor's mirror, brought up to date."""
    known = _mirrors.get(id(tensor))
    return (known and known.refreshed()) or Mirror(tensor)


def forget(tensor: torch.Tensor) -> None:
    """Stop following a tensor. Programs that did so are traced again."""
    if (known := _mirrors.pop(id(tensor), None)) is not None:
        known._form = None


def linked(tensor: torch.Tensor) -> Tensor:
    """Return a tensor whose writes reach PyTorch's. A compiled program reads that afresh on each call."""
    storage = mirror(tensor)
    regions.watch(storage, storage.refreshed)
    return handle(storage, storage.layout)
