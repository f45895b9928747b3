"""Computes each call of a PyTorch function that reaches us.

Inside a module that `functional_call` runs, and while `jit` traces, all calls do. Otherwise only those with
one of our tensors or a proxy among their arguments do.
"""

from __future__ import annotations

import functools
import types
from collections.abc import Callable
from typing import Any, TypeVar

import torch
from torch.overrides import TorchFunctionMode, redispatch_function

from jtransforms.base import atomic, dtypes
from jtransforms.core import history
from jtransforms.core.autodiff import ROOT
from jtransforms.core.checks import Undecided
from jtransforms.core.errors import Uncompilable
from jtransforms.core.state import state
from jtransforms.dispatch.repeating import Repeats, can_repeat
from jtransforms.interop.pytorch import shadows, snapshots
from jtransforms.interop.pytorch.arguments import (
    adopted_operands,
    as_ours,
    as_theirs,
    each,
    is_container,
    pinned,
    tensors_in,
)
from jtransforms.interop.pytorch.counterparts import (
    FIXED,
    counterpart,
    is_write,
    name_of,
    operator_for,
)
from jtransforms.interop.pytorch.mirrors import linked, on_host, plainly, to_ours, to_torch
from jtransforms.interop.pytorch.tensors import (
    Proxy,
    become_proxy,
    borrowed,
    converted,
    is_lasting,
    is_plain,
    is_trainable,
    settled,
    torch_dtype,
    unsupported,
)
from jtransforms.staging import regions
from jtransforms.tensors import access, devices, passing, trees
from jtransforms.tensors.tensor import Tensor
from jtransforms.transforms.autocast import Casting
from jtransforms.xla.placement import has_many_places
from jtransforms.xla.tracing import is_tracing

R = TypeVar("R")

#: By PyTorch's function, what takes its arguments as they are. See `composites`.
COMPOSITES: dict[Any, Callable[..., Any]] = {}
#: Their Python functions only call others, so one that we lack can run as it is written.
_WRITTEN_IN_PYTHON = ("torch._lowrank", "torch.functional", "torch.nn.functional", "torch.nn.init")
_members = vars(torch._C.TensorBase)
_REQUIRES_GRAD, _GRAD_FN, _SET_DATA = (
    _members["requires_grad"].__get__,
    _members["grad_fn"].__get__,
    _members["data"].__set__,
)
_DETACHING = (torch.detach, torch.Tensor.detach, _members["data"].__get__)
#: These show raw memory, which PyTorch's savers read. They get that of a copy.
_RAW = (torch.Tensor.data_ptr, torch.Tensor.untyped_storage, torch.Tensor.storage)
#: The members of a tensor that belong to PyTorch's own autograd.
_AUTOGRAD = frozenset(
    {
        "backward",
        "grad",
        "grad_fn",
        "is_leaf",
        "register_hook",
        "requires_grad",
        "requires_grad_",
        "retain_grad",
    }
)
NEEDS_PYTORCH = (
    "it uses PyTorch's autograd on tensors that are not adopted",
    "Call jt.adopt on their module, or use no_grad.",
)


class Interception(TorchFunctionMode):
    """Takes the calls without a proxy too: factories, and operations on a module's own tensors."""

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        return run(func, args, kwargs or {})


def intercepted(action: Callable[[], R]) -> R:
    """Call PyTorch code from inside a call that reached us, for which PyTorch has put the mode aside."""
    if borrowed.copies is None and not borrowed.is_tracing:
        return action()
    with Interception():
        return action()


def _casting() -> Any:
    """A proxy says that it is on the CPU, so that autocast counts for any device."""
    if not torch._C._is_any_autocast_enabled():
        return state.autocast
    enabled = [x for x in ("cpu", "cuda") if torch.is_autocast_enabled(x)] or ["cuda"]
    low = [dtypes.canonical(torch.get_autocast_dtype(device)) for device in enabled]
    return Casting((("cpu", low[0]), ("cuda", low[-1]))["cpu" not in enabled :])


def _modes() -> tuple[Any, ...]:
    return torch.is_grad_enabled(), torch.get_default_dtype(), _casting()


def watch_modes() -> None:
    """Let the programs being traced depend on the modes that PyTorch had when they were called."""
    regions.watch(_modes, _modes)


def _settled(thing: Any) -> Any:
    if issubclass(type(thing), Proxy):
        return thing if (plain := settled(thing)) is None else plain
    return each(_settled, thing) if is_container(thing) else thing


def _has_history(tensor: Any) -> bool:
    return tensor.link.has_history if isinstance(tensor, Proxy) else is_trainable(tensor)


def _is_on_root(tensor: Any) -> bool:
    """Return whether `.backward()` could reach one of our tensors."""
    ours = converted(tensor) if isinstance(tensor, Proxy) else tensor
    dense = trees.dense_tensors(ours) if isinstance(ours, Tensor) else ()
    return any(history.is_tracked(access.read(x), lambda level: level is ROOT) for x in dense)


def _in_pytorch(func: Any, args: Any, kwargs: dict[str, Any], copy: Callable[[Tensor], Any]) -> Any:
    """Let PyTorch compute a call, on copies of our tensors."""

    def plain(thing: Any) -> Any:
        if isinstance(thing, devices.device):
            return torch.device(str(thing))
        if isinstance(thing, (Proxy, Tensor)):
            return copy(converted(thing) if isinstance(thing, Proxy) else thing)
        return each(plain, thing) if is_container(thing) else thing

    args, kwargs = plain(pinned((tuple(args), kwargs)))
    return func(*args, **kwargs)


def _write_to_pytorch(func: Any, args: Any, kwargs: dict[str, Any]) -> Any:
    """Change one of PyTorch's tensors by ours, outside any module."""

    def copy(source: Tensor) -> torch.Tensor:
        source = source if torch.is_grad_enabled() else source.detach()
        if is_tracing() or not is_plain(source):
            raise RuntimeError(
                f"{name_of(func)}: cannot write a traced, batched or tracked tensor into one of "
                "PyTorch's here. Return it from the transformed function, and write it there."
            )
        return to_torch(source, args[0].device)

    return _in_pytorch(func, args, kwargs, copy)


def _take_over(func: Any, target: torch.Tensor) -> None:
    """Turn one of PyTorch's tensors into a proxy, since it is about to get a history of ours."""
    base = target if target._base is None else target._base
    storage = base.untyped_storage()
    has_others = torch._C._storage_Use_Count(storage._cdata) > 2 + (base is not target)
    if has_others or not storage.resizable() or (base.requires_grad and base.is_leaf):
        raise RuntimeError(
            f"{name_of(func)}: cannot write a tensor that requires grad into one of PyTorch's that is a "
            "leaf or shares its memory. Call jt.adopt on that tensor before taking views of it."
        )
    ours = shadows.shadow(base).clone() if base.requires_grad else to_ours(base)
    if base is not target:
        become_proxy(
            target, ours.as_strided(target.shape, target.stride(), int(target.storage_offset()))
        )
    become_proxy(base, ours)


def _without_counterpart(func: Any, args: Any, kwargs: dict[str, Any], given: list[Any]) -> Any:
    if isinstance(func, types.FunctionType) and func.__module__ in _WRITTEN_IN_PYTHON:
        with Interception():
            return redispatch_function(func, (), args, kwargs)  # type: ignore[no-untyped-call]
    is_getter = getattr(func, "__name__", "") == "__get__"
    attribute = getattr(func.__self__, "__name__", "") if is_getter else ""
    if attribute in FIXED or attribute.startswith("is_") or not given:
        # It neither reads a tensor's contents nor, unless the result shows so, makes a tensor.
        args, kwargs = pinned((args, kwargs))
        result = atomic.within(
            torch._C.DisableTorchFunctionSubclass(), lambda: func(*args, **kwargs)
        )
        if not tensors_in(result):
            return result
    elif borrowed.copies is None and not (is_tracing() or is_write(func) or "out" in kwargs):
        ours = [
            converted(x) if isinstance(x, Proxy) else x
            for x in given
            if isinstance(x, (Proxy, Tensor))
        ]
        if func in _RAW or all(
            is_plain(x if torch.is_grad_enabled() else x.detach()) for x in ours
        ):
            return _in_pytorch(
                func, args, kwargs, functools.partial(snapshots.snapshot, is_kept=func in _RAW)
            )
    unsupported(name_of(func))


def _draw(func: Any, args: Any, kwargs: dict[str, Any], undo: list[Any]) -> Any:
    undo.append(functools.partial(plainly, torch.set_rng_state, plainly(torch.get_rng_state)))
    return on_host(plainly(lambda: func(*args, **kwargs)))


def _fed_draw(func: Any, args: Any, kwargs: dict[str, Any]) -> Any:
    """Let PyTorch itself draw before each run, so that the numbers are those of an uncompiled call."""
    if not state.region.can_assume():
        raise Undecided(f"{name_of(func)} cannot draw again in each step of a compiled loop")
    if args and isinstance(args[0], torch.Tensor):
        like = converted(args[0])
        args = plainly(lambda: torch.empty(like.shape, dtype=torch_dtype(like.dtype))), *args[1:]
    script, draw = state.script, functools.partial(_draw, func, *pinned((args, kwargs)))
    drawn = script.fed(script.add(draw, script.count, is_pure=False)).clone()
    return Proxy(drawn.requires_grad_(bool(kwargs.get("requires_grad"))))


def _while_tracing(
    func: Any, ours: Any, args: Any, kwargs: dict[str, Any], given: list[Any]
) -> Any:
    """Take what an uncompiled call would leave to PyTorch, or return `NotImplemented`."""
    name = getattr(getattr(func, "__self__", None), "__name__", None) or func.__name__
    is_own = bool(args) and isinstance(args[0], torch.Tensor) and not is_lasting(args[0])
    if is_own and name == "requires_grad" and func.__name__ == "__get__":
        is_marked = _has_history(args[0]) or not isinstance(args[0], Proxy)
        return _has_history(args[0]) if is_marked else NotImplemented
    if name in _AUTOGRAD and (
        any(map(_has_history, given)) or (is_own and not isinstance(args[0], Proxy))
    ):
        raise Uncompilable(*NEEDS_PYTORCH)
    is_random = "random" in getattr(getattr(ours, "operator", None), "tags", ())
    is_theirs = not isinstance(kwargs.get("device"), devices.device) and state.script is not None
    if is_random and is_theirs and (not given or (is_own and name.endswith("_like"))):
        return _fed_draw(func, args, kwargs)
    return NotImplemented


def _joins_graphs(func: Any, given: list[Any]) -> bool:
    """Return whether a gradient is to go on into PyTorch's graph. Its operators on our tensors copy."""
    is_method = getattr(torch.Tensor, getattr(func, "__name__", ""), None) is func
    is_wanted = not is_method and any(isinstance(x, Tensor) for x in given)
    return is_wanted or any(is_lasting(x) or _is_on_root(x) for x in given)


def _free_operand(joins: bool, tensor: torch.Tensor) -> Tensor:
    """Outside a module, an operator's writes to one of PyTorch's tensors reach it at once."""
    if isinstance(tensor, Proxy):
        return converted(tensor)
    return shadows.shadow(tensor) if joins and is_trainable(tensor) else linked(tensor)


def _call(
    ours: Callable[..., Any], args: Any, kwargs: dict[str, Any], is_lent: bool, is_theirs: bool
) -> Any:
    """Call one of our operators in PyTorch's modes."""
    before, own = (state.grad_enabled, state.autocast, borrowed.is_calling), dtypes.default.dtype
    device = state.default_device
    is_other = is_theirs and not is_lent and torch_dtype(own) is not torch.get_default_dtype()
    try:
        state.grad_enabled = torch.is_grad_enabled() and (is_lent or before[0])
        state.autocast, borrowed.is_calling = _casting(), is_theirs
        if is_theirs and device is not None:  # what PyTorch's code makes must follow its operands
            state.default_device = None
        if is_other:
            dtypes.default.dtype = dtypes.canonical(torch.get_default_dtype())
        return ours(*args, **kwargs)
    finally:
        state.grad_enabled, state.autocast, borrowed.is_calling = before
        if device is not None:
            state.default_device = device
        if is_other:
            vars(dtypes.default).clear()


@functools.lru_cache(maxsize=4096)
def _reading_counterpart(func: Any) -> tuple[Callable[..., Any] | None, Repeats | None]:
    """Return what computes a function that writes nothing and needs no care, and any shortcuts for it."""
    is_special = func in COMPOSITES or func in (*_RAW, _REQUIRES_GRAD, _GRAD_FN, _SET_DATA)
    if is_special or is_write(func) or (ours := counterpart(func)) is None:
        return None, None
    compute, op = functools.partial(_call, ours, is_lent=False, is_theirs=True), operator_for(func)
    is_repeated = op is not None and can_repeat(op.tags) and not has_many_places()
    return compute, Repeats(compute, op.tags) if op and is_repeated else None


def _on_adopted(func: Any, args: Any, kwargs: dict[str, Any]) -> Any:
    """Take most calls of an uncompiled, adopted model, or return `NotImplemented`."""
    found: list[Any] = []
    compute, repeats = _reading_counterpart(func)
    if compute is None or (operands := adopted_operands(args, found)) is None:
        return NotImplemented
    if kwargs:
        if "out" in kwargs or (named := adopted_operands(kwargs.values(), found)) is None:
            return NotImplemented
        kwargs = dict(zip(kwargs, named, strict=True))
    if not found:
        return NotImplemented
    result = NotImplemented
    if repeats and not torch._C._is_any_autocast_enabled():
        is_recording = torch.is_grad_enabled() and state.grad_enabled
        result = repeats.call(operands, kwargs, torch.get_default_dtype(), is_recording)
    if result is NotImplemented:
        result = compute(operands, kwargs)
    if operands and result is operands[0]:
        return args[0]
    return Proxy(result, False, True) if type(result) is Tensor else as_theirs(result, True)


def run(func: Any, args: Any, kwargs: dict[str, Any]) -> Any:
    """Compute a PyTorch function with our operators."""
    is_lent = borrowed.copies is not None
    is_eager = not (is_lent or borrowed.is_tracing)
    if is_eager and (result := _on_adopted(func, args, kwargs)) is not NotImplemented:
        return result
    ours, given = counterpart(func), tensors_in((*args, *kwargs.values()))
    if is_eager and any(isinstance(x, Proxy) and not x.link.is_lasting for x in given):
        args, kwargs = _settled((args, kwargs))  # a hook or a cache has kept one
        given = tensors_in((args, kwargs))
    has_ours = any(isinstance(x, Tensor) for x in given) or isinstance(
        kwargs.get("device"), devices.device
    )
    if has_ours:
        passing.answer_in_kind()
    elif is_eager and not any(isinstance(x, Proxy) for x in given):
        return _in_pytorch(func, args, kwargs, to_torch)
    if borrowed.is_tracing:
        watch_modes()
        result = NotImplemented if is_lent else _while_tracing(func, ours, args, kwargs, given)
        if result is not NotImplemented:
            return result
    if func in COMPOSITES:
        return COMPOSITES[func](*args, **kwargs)
    if ours is None or func in _RAW:
        return _without_counterpart(func, args, kwargs, given)
    if func == _REQUIRES_GRAD and is_trainable(args[0]):
        return True
    if func == _GRAD_FN and isinstance(args[0], Proxy) and args[0].link.grad_fn is not None:
        return args[0].link.grad_fn
    is_recording = not is_lent and torch.is_grad_enabled()
    target = args[0] if args and isinstance(args[0], torch.Tensor) and is_write(func) else None
    if is_eager and target is not None and not isinstance(target, Proxy):
        if (
            not (is_recording and state.grad_enabled and any(map(_is_on_root, given)))
            or state.levels
        ):
            return _write_to_pytorch(func, args, kwargs)
        _take_over(func, target)
    records = is_recording and func not in _DETACHING and any(map(_has_history, given))
    joins = records and _joins_graphs(func, given)
    if joins and not is_eager:
        raise Uncompilable(*NEEDS_PYTORCH)
    lasts = any(map(is_lasting, given))
    is_theirs = is_lent or lasts or not has_ours
    convert = functools.partial(_free_operand, joins) if is_eager else converted
    operands, named = as_ours(tuple(args), convert), kwargs and as_ours(kwargs, convert)
    result = _call(ours, operands, named, is_lent, is_theirs)
    if (target is not None or func == _SET_DATA) and isinstance(args[0], Proxy):
        args[0].refresh()
    for theirs, operand in zip(
        (*args[:1], kwargs.get("out")), (*operands[:1], named.get("out")), strict=False
    ):
        if result is operand and isinstance(theirs, torch.Tensor):
            return theirs
    if not is_theirs:
        return result
    result = as_theirs(result, lasts)
    for proxy in tensors_in(result) if records and not is_eager else ():
        proxy.link.has_history = dtypes.is_inexact(proxy.link.ours.dtype.dtype)
    return result


Proxy.handler = run
