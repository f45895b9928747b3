"""Our tensors as PyTorch code sees them, and PyTorch's tensors as ours."""

from __future__ import annotations

import copy
import functools
import threading
from collections.abc import Callable
from typing import Any, ClassVar, NoReturn

import jax
import numpy as np
import torch
from torch.utils.dlpack import from_dlpack
from torch.utils.weak import WeakIdKeyDictionary

from jtransforms.core import access, checks, convert, dtypes, history
from jtransforms.core.batching import VmapLevel
from jtransforms.core.dtypes import DType
from jtransforms.core.grad_mode import grad_mode
from jtransforms.core.state import state
from jtransforms.core.tensor import Tensor, wrap
from jtransforms.transforms.staging import regions
from jtransforms.xla.tracing import EAGER, is_tracing


def torch_dtype(dtype: DType) -> torch.dtype:
    """Return PyTorch's type for ours."""
    found: torch.dtype = getattr(torch, dtype.name)
    return found


def unsupported(name: str) -> NoReturn:
    """Refuse one of PyTorch's functions."""
    raise NotImplementedError(
        f"functional_call: the module uses {name}, which jtransforms does not have. Write that "
        "step with other operators."
    )


class Proxy(torch.Tensor):
    """A `torch.Tensor` without data, which stands for one of ours while a module runs."""

    ours: Tensor
    #: What it stands for instead, once PyTorch has used it outside a call.
    plain: torch.Tensor | None = None
    #: Runs a PyTorch function that is called on a proxy.
    handler: ClassVar[Callable[..., Any]]

    @staticmethod
    def __new__(cls: Any, ours: Tensor, requires_grad: bool = False) -> Any:
        # Only PyTorch's argument parser reads this shape. A masked selection has none.
        shape = ours._layout.shape if type(ours) is Tensor else (1, 1)
        proxy = torch.Tensor._make_wrapper_subclass(
            cls,
            shape,
            dtype=torch_dtype(ours.dtype),
            device=torch.device("cpu"),
            requires_grad=requires_grad,
        )
        vars(proxy)["ours"] = ours
        return proxy

    @classmethod
    def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        return cls.handler(func, args, kwargs or {})

    @classmethod
    def __torch_dispatch__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:  # type: ignore[override]
        # `Variable(x)` and `torch.Tensor(x)` arrive only here.
        if func is torch.ops.aten.detach.default:
            return Proxy(converted(args[0]).detach())
        if func is torch.ops.aten.alias.default:
            with grad_mode(torch.is_grad_enabled()):
                return Proxy(converted(args[0])[...])
        unsupported(f"{func} from compiled code (TorchScript or C++)")

    def __copy__(self) -> Any:
        return Proxy(copy.copy(converted(self)))

    def __deepcopy__(self, memo: dict[Any, Any]) -> Any:
        return Proxy(copy.deepcopy(converted(self), memo))

    def jax(self) -> Any:
        """Tell `transformers`, by giving a JAX tracer, when it must not branch on contents."""
        if not is_tracing() and not any(isinstance(x, VmapLevel) for x in state.levels):
            return converted(self).jax()
        tracers: list[Any] = []
        jax.eval_shape(lambda x: tracers.append(x), 0)
        return tracers[0]


def is_trainable(array: Any) -> bool:
    """Return whether an array is one of PyTorch's with `requires_grad` set, or stands for one."""
    with torch._C.DisableTorchFunction():
        return isinstance(array, torch.Tensor) and array.requires_grad


def check_initialized(tensor: Any) -> None:
    """Refuse a lazy module's placeholder, which a call would fill in."""
    if torch.nn.parameter.is_lazy(tensor):
        raise RuntimeError(
            "a lazy module's parameter or buffer has no shape yet. Call the module once in PyTorch."
        )


def _on_host(tensor: torch.Tensor) -> np.ndarray[Any, Any]:
    """Return a PyTorch tensor's elements, without a copy if they are on the CPU."""
    check_initialized(tensor)
    with torch._C.DisableTorchFunction():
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
            raise TypeError(
                "only dense PyTorch tensors convert: not sparse, nested or quantized ones"
            )
        if tensor.dtype != torch.bfloat16:
            return tensor.numpy(force=True)
        bits = tensor.detach().resolve_neg().view(torch.int16)
        return bits.numpy(force=True).view(dtypes.bfloat16.dtype)


def _copy(host: np.ndarray[Any, Any]) -> Tensor:
    return wrap(convert.from_host(host), convert.strides_of_host(host))


_mirrors: Any = WeakIdKeyDictionary()


def _same_bits(first: np.ndarray[Any, Any], second: np.ndarray[Any, Any]) -> bool:
    word = f"u{min(first.itemsize, 8)}"
    return np.array_equal(first.ravel().view(word), second.ravel().view(word))


def _mirror(tensor: torch.Tensor) -> Any:
    """Return the storage that follows a PyTorch tensor, brought up to date.

    Contents are compared, because PyTorch's version counter misses writes through `.data`.
    """
    host = _on_host(tensor)
    form = host.shape, host.strides, host.dtype
    known, storage = _mirrors.get(tensor, (None, None))
    if known != form:
        storage = _copy(host)._storage
        # It outlives whatever is running now, like a tensor made at the top level.
        storage.region, storage.trace, storage.born, storage.condition = None, EAGER, 0, None
        _mirrors[tensor] = form, storage
    elif not _same_bits(host, np.asarray(storage.value)):
        storage.replace(convert.from_host(host))
    return storage


class Borrowed(threading.local):
    """The running module's private copies of the PyTorch tensors that it has used."""

    #: By the id of their storage and then their own, with the tensor that keeps the ids in use.
    #: `None` while no module runs.
    copies: dict[int, dict[int, tuple[torch.Tensor, Tensor]]] | None = None

    def get(self, tensor: torch.Tensor) -> Tensor:
        """Return a tensor's copy. A compiled program reads the original afresh on each call."""
        assert self.copies is not None
        with torch._C.DisableTorchFunction():
            place = tensor.untyped_storage()._cdata if torch._C._has_storage(tensor) else 0
        relatives = self.copies.setdefault(place, {})
        for other, written in list(relatives.values()):
            if other is not tensor and written._storage.version:
                _follow_write(tensor, other, relatives)
        if id(tensor) not in relatives:
            storage = _mirror(tensor)
            regions.observe(id(tensor), functools.partial(_mirror, tensor))
            own = wrap(access.contents(access.resolve(storage)), storage.layout.strides)
            relatives[id(tensor)] = tensor, own
        return relatives[id(tensor)][1]


def _follow_write(
    tensor: torch.Tensor, other: torch.Tensor, relatives: dict[int, tuple[torch.Tensor, Tensor]]
) -> None:
    """Let a tensor see what was written to the copy of another on its storage, or refuse."""
    known, written = relatives.get(id(tensor)), relatives[id(other)][1]
    if known is not None and known[1]._storage is written._storage:
        return
    host, others = _on_host(tensor), _on_host(other)
    if known is None and host.__array_interface__ == others.__array_interface__:
        relatives[id(tensor)] = tensor, written.detach()  # as `Variable` and `Parameter` make it
    elif np.shares_memory(host, others):
        raise NotImplementedError(
            f"functional_call: the module writes to a tensor of shape {others.shape} and uses one "
            f"of shape {host.shape} that shares its memory. Pass both, as views of one of our tensors."
        )


borrowed = Borrowed()


def converted(tensor: torch.Tensor) -> Tensor:
    """Return the tensor behind a proxy, or a copy of any other of PyTorch's tensors."""
    if isinstance(tensor, Proxy):
        if tensor.plain is None:
            return tensor.ours
        tensor = tensor.plain
    return _copy(_on_host(tensor)) if borrowed.copies is None else borrowed.get(tensor)


def settled(proxy: Proxy) -> torch.Tensor | None:
    """Turn a proxy that outlived its call into plain data, unless a transform still needs it."""
    if proxy.plain is None and type(proxy.ours) is Tensor:
        value = access.read(proxy.ours)
        if checks.is_known(value) and not history.is_tracked(value):
            proxy.plain = from_dlpack(proxy.ours).to("cpu", torch_dtype(proxy.ours.dtype))
    return proxy.plain
