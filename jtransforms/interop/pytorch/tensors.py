"""Our tensors as PyTorch code sees them, and PyTorch's tensors as ours."""

from __future__ import annotations

import copy
import dataclasses
import functools
import threading
from collections.abc import Callable
from typing import Any, ClassVar, NamedTuple, NoReturn

import jax
import numpy as np
import torch

from jtransforms.base.dtypes import DType
from jtransforms.core import checks, history
from jtransforms.core.batching import VmapLevel, last_example
from jtransforms.core.grad_mode import grad_mode
from jtransforms.core.state import Level, state
from jtransforms.dispatch.apply import copied
from jtransforms.interop.pytorch.mirrors import (
    forget,
    linked,
    on_host,
    place_of,
    plainly,
    to_ours,
    to_torch,
)
from jtransforms.interop.pytorch.snapshots import snapshot
from jtransforms.staging import regions
from jtransforms.tensors import access, writing
from jtransforms.tensors.extents import Length
from jtransforms.tensors.layout import Layout, preserved_strides
from jtransforms.tensors.storage import Storage, undoing
from jtransforms.tensors.tensor import Tensor, wrap
from jtransforms.xla.tracing import is_tracing

_CPU, _make = torch.device("cpu"), torch.Tensor._make_wrapper_subclass


@functools.cache
def torch_dtype(dtype: DType) -> torch.dtype:
    """Return PyTorch's type for ours."""
    found: torch.dtype = getattr(torch, dtype.name)
    return found


def unsupported(name: str) -> NoReturn:
    """Refuse one of PyTorch's functions."""
    raise NotImplementedError(
        f"the PyTorch code uses {name}, which jtransforms does not have. Write that step with other "
        "operators."
    )


@dataclasses.dataclass(slots=True)
class Link:
    """What a proxy stands for."""

    ours: Tensor
    #: The shape and the dtype that PyTorch's C code sees.
    form: tuple[Any, ...]
    #: Whether it is an adopted tensor, or was computed from one. Any other is PyTorch's own in the end.
    is_lasting: bool = False
    #: Whether PyTorch's autograd would have recorded it, had a trace not taken the calls.
    has_history: bool = False
    #: What PyTorch's code for backward hooks finds as its `grad_fn`.
    grad_fn: Any = None
    #: What it stands for instead, once PyTorch has used it outside a call.
    plain: torch.Tensor | None = None
    #: If a module keeps it: its value's own storage, and the levels that were running.
    leftover: tuple[Storage, tuple[Level, ...]] | None = None


def _attribute(name: str, answer: Callable[[Layout], Any]) -> Any:
    """Answer for an adopted, dense tensor at once. Models ask this more often than they compute."""
    ask = vars(torch._C.TensorBase)[name].__get__

    def get(proxy: Proxy) -> Any:
        link = proxy.link
        is_known = link.is_lasting and type(link.ours) is Tensor
        return answer(link.ours._layout) if is_known else ask(proxy)

    return property(get)


class Proxy(torch.Tensor):
    """A `torch.Tensor` without data, which stands for one of ours."""

    link: Link
    #: The class that it has as one of PyTorch's own tensors.
    plain_class: ClassVar[type] = torch.Tensor
    #: Runs a PyTorch function that is called on a proxy.
    handler: ClassVar[Callable[..., Any]]

    shape = _attribute("shape", lambda layout: torch.Size(layout.shape))
    dtype = _attribute("dtype", lambda layout: torch_dtype(layout.dtype))
    device = _attribute("device", lambda layout: _CPU)

    @staticmethod
    def __new__(
        cls: Any, ours: Tensor, requires_grad: bool = False, is_lasting: bool = False
    ) -> Any:
        # Only PyTorch's argument parser reads this shape. A nested or padded tensor has none.
        is_dense = type(ours) is Tensor or type(ours) is Length
        form = (ours._layout.shape, ours._layout.dtype) if is_dense else ((1, 1), ours.dtype)
        proxy = _make(
            cls, form[0], dtype=torch_dtype(form[1]), device=_CPU, requires_grad=requires_grad
        )
        proxy.link = Link(ours, form, is_lasting)
        return proxy

    @classmethod
    def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        return cls.handler(func, args, kwargs or {})

    @classmethod
    def __torch_dispatch__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:  # type: ignore[override]
        # `Variable(x)` and `torch.Tensor(x)` arrive only here.
        if func is torch.ops.aten.detach.default:
            return Proxy(converted(args[0]).detach(), False, is_lasting(args[0]))
        if func is torch.ops.aten.alias.default:
            with grad_mode(torch.is_grad_enabled()):
                return Proxy(converted(args[0])[...], False, is_lasting(args[0]))
        unsupported(f"{func} from compiled code (TorchScript or C++)")

    def current(self) -> Tensor:
        """Return the tensor that it stands for. After a `vmap`, that is the last example's."""
        link = self.link
        if link.leftover is not None:
            storage, levels = link.leftover
            if len(alive := tuple(level for level in levels if level.alive)) < len(levels):
                link.ours = wrap(last_example(access.resolve(storage).value, lambda x: not x.alive))
                link.leftover = storage, alive
        return link.ours

    def refresh(self) -> None:
        """Follow a change to the shape or the dtype, which PyTorch's C code reads from the proxy itself."""
        if type(ours := self.link.ours) is Tensor and self.link.form != (
            ours._layout.shape,
            ours.dtype,
        ):
            self.link.form = ours._layout.shape, ours.dtype
            torch._C._swap_tensor_impl(self, Proxy(ours))

    def _like(self, ours: Tensor, attributes: dict[str, Any]) -> Any:
        twin = Proxy(ours, is_lasting=self.link.is_lasting)
        twin.__class__ = type(self)
        vars(twin).update(attributes)
        return twin

    def _attributes(self) -> dict[str, Any]:
        return {name: value for name, value in vars(self).items() if name != "link"}

    def __copy__(self) -> Any:
        return self._like(copy.copy(converted(self)), self._attributes())

    def __deepcopy__(self, memo: dict[Any, Any]) -> Any:
        ours = copy.deepcopy(converted(self), memo)
        if isinstance(self, torch.nn.Parameter):
            ours.grad = None
        return self._like(ours, copy.deepcopy(self._attributes(), memo))

    def __reduce_ex__(self, protocol: Any) -> Any:
        """A pickle holds one of PyTorch's own tensors, and opens without this library."""
        ours = converted(self)
        plain = plainly(snapshot(ours).requires_grad_, ours.requires_grad)
        plain.__class__ = self.plain_class
        vars(plain).update(self._attributes())
        return plainly(plain.__reduce_ex__, protocol)

    def jax(self) -> Any:
        """Tell `transformers`, by giving a JAX tracer, when it must not branch on contents."""
        if not is_tracing() and not any(isinstance(x, VmapLevel) for x in state.levels):
            return converted(self).jax()
        tracers: list[Any] = []
        jax.eval_shape(lambda x: tracers.append(x), 0)
        return tracers[0]


@functools.cache
def _proxy_class(kind: type) -> type[Proxy]:
    """Return the class for an adopted instance of one of PyTorch's, such as `Parameter`."""
    return (
        Proxy if kind is torch.Tensor else type(kind.__name__, (Proxy, kind), {"plain_class": kind})
    )


def become_proxy(tensor: torch.Tensor, ours: Tensor) -> None:
    """Make one of PyTorch's tensors stand for one of ours from now on."""
    proxy, kind = Proxy(ours, is_lasting=True), _proxy_class(type(tensor))
    forget(tensor)
    vars(tensor)["link"] = proxy.link
    tensor.__class__ = kind
    torch._C._swap_tensor_impl(tensor, proxy)


def become_plain(proxy: Proxy, values: torch.Tensor) -> None:
    """Undo `become_proxy`, with the given tensor's contents."""
    torch._C._swap_tensor_impl(proxy, values)
    proxy.__class__ = proxy.plain_class
    del vars(proxy)["link"]


def is_trainable(array: Any) -> bool:
    """Return whether an array is one of PyTorch's with `requires_grad` set, or stands for one."""
    return isinstance(array, torch.Tensor) and bool(plainly(getattr, array, "requires_grad"))


class Borrowed(threading.local):
    """The running module's private copies of the PyTorch tensors that it has used."""

    #: By the id of their storage and then their own. `None` while no module runs.
    copies: dict[int, dict[int, _Copy]] | None = None
    #: The region in which they are made.
    region: Any = None
    #: Whether the module has drawn random numbers yet.
    has_drawn = False
    #: Whether `jit` is tracing, and sends all of PyTorch's calls to us.
    is_tracing = False
    #: Whether one of our operators is standing in for a function of PyTorch's.
    is_calling = False

    def get(self, tensor: torch.Tensor) -> Tensor:
        """Return a tensor's copy."""
        assert self.copies is not None
        relatives = self.copies.setdefault(place_of(tensor), {})
        for other in list(relatives.values()):
            if other.original is not tensor and other.is_written:
                _follow_write(tensor, other, relatives)
        if id(tensor) not in relatives:
            home = linked(tensor)
            own = wrap(access.read(home), home._layout.strides)
            relatives[id(tensor)] = _Copy(tensor, own, own._storage, home)
        return relatives[id(tensor)].own

    def write_back(self, undo: list[Callable[[], None]]) -> None:
        """Pass the writes to the copies on to PyTorch's tensors, and add to `undo` what reverts that."""
        assert self.copies is not None
        copies = (copy for relatives in self.copies.values() for copy in relatives.values())
        written = [(copy.home, copy.own) for copy in copies if copy.is_written]
        for home, own in written:
            if (home.shape, home.dtype) != (own.shape, own.dtype):
                unsupported(
                    f"a change to the shape or dtype of its own tensor of shape {home.shape}"
                )
        name = "functional_call (a PyTorch tensor that the module writes to)"
        undo.append(undoing(access.locate(home) for home, _ in written))
        for home, own in written:
            writing.write(home, access.read(own), name)


class _Copy(NamedTuple):
    original: torch.Tensor
    own: Tensor
    #: That of `own` at first. An assignment to `.data` gives it another.
    storage: Storage
    #: Where its writes go in the end.
    home: Tensor

    @property
    def is_written(self) -> bool:
        storage = self.own._storage
        return storage is not self.storage or bool(storage.version or storage.layout_version)


def _follow_write(tensor: torch.Tensor, other: _Copy, relatives: dict[int, _Copy]) -> None:
    """Let a tensor see what was written to the copy of another on its storage, or refuse."""
    known = relatives.get(id(tensor))
    if known is not None and known.own._storage is other.own._storage:
        return
    host, others = on_host(tensor), on_host(other.original)
    if known is None and host.__array_interface__ == others.__array_interface__:
        # As `Variable` and `Parameter` make it.
        relatives[id(tensor)] = other._replace(original=tensor, own=other.own.detach())
    elif np.shares_memory(host, others):
        raise NotImplementedError(
            f"functional_call: the module writes to a tensor of shape {others.shape} and uses one "
            f"of shape {host.shape} that shares its memory. Pass both, as views of one of our tensors."
        )


borrowed = Borrowed()


def is_lasting(thing: Any) -> bool:
    """Return whether something is an adopted tensor, or was computed from one."""
    return issubclass(type(thing), Proxy) and thing.link.is_lasting


def converted(tensor: torch.Tensor) -> Tensor:
    """Return the tensor behind a proxy, or a copy of any other of PyTorch's tensors."""
    if isinstance(tensor, Proxy):
        if tensor.link.plain is None:
            return tensor.current()
        tensor = tensor.link.plain
    if borrowed.copies is not None:
        return borrowed.get(tensor)
    return linked(tensor) if borrowed.is_tracing else to_ours(tensor)


def as_operand(tensor: torch.Tensor) -> Tensor:
    """Like `converted`, but what stands for a tensor of PyTorch's in a trace is copied, as that would be."""
    ours = converted(tensor)
    is_alias = borrowed.is_tracing and borrowed.copies is None and not is_lasting(tensor)
    return (
        copied(ours, preserved_strides(ours._layout)) if is_alias and type(ours) is Tensor else ours
    )


def as_argument(tensor: torch.Tensor) -> Tensor:
    """Like `converted`, but writes to the result reach the tensor outside a module too."""
    is_own = borrowed.copies is not None or isinstance(tensor, Proxy)
    return converted(tensor) if is_own else linked(tensor)


def is_plain(tensor: Tensor) -> bool:
    """Return whether PyTorch could hold all that there is to a tensor."""
    return (
        type(tensor) is Tensor
        and checks.is_known(x := access.read(tensor))
        and not history.is_tracked(x)
    )


def settled(proxy: Proxy) -> torch.Tensor | None:
    """Turn a proxy that outlived its call into plain data, unless a transform still needs it."""
    link = proxy.link
    if link.plain is None and not link.is_lasting and is_plain(proxy.current()):
        link.plain = to_torch(link.ours)
    return link.plain


def outlasting(array: Any) -> Any:
    """Return one of PyTorch's tensors for a proxy, or else a proxy that survives its levels."""
    if (
        not isinstance(array, Proxy)
        or array.link.plain is not None
        or type(array.link.ours) is not Tensor
    ):
        return array
    is_traced = any(region.heap is not None for region in regions.enclosing())
    if not (array.link.is_lasting or is_traced) and is_plain(array.current()):
        return to_torch(array.current())
    if state.levels:
        array.link.leftover = wrap(access.read(array.current()))._storage, state.levels
    return array
