"""The context in which PyTorch code runs on our tensors."""

from __future__ import annotations

import functools
import sys
from collections.abc import Callable
from typing import Any, TypeVar

import torch
from torch._functorch import apis, eager_transforms
from torch.nn.modules import transformer

from jtransforms.base import atomic, dtypes
from jtransforms.core.grad_mode import grad_mode
from jtransforms.core.state import state
from jtransforms.interop.pytorch import seeding
from jtransforms.interop.pytorch.arguments import involves_ours, tensors_in, unwrapped, wrapped
from jtransforms.interop.pytorch.dispatch import Interception
from jtransforms.interop.pytorch.tensors import borrowed, is_lasting
from jtransforms.ops.random import generator
from jtransforms.staging.heap import lock
from jtransforms.transforms.differentiate import split_arguments
from jtransforms.transforms.forward import jvp
from jtransforms.transforms.reverse import grad_and_value, vjp
from jtransforms.transforms.vmap import vmap

R = TypeVar("R")


def running(action: Callable[[], R], rollback: list[Any] | None = None) -> R:
    """Call `action` with this thread's PyTorch calls sent to our operators, in our grad mode.

    Its writes to PyTorch's tensors reach them when it has finished. `rollback` gets what reverts them.
    """
    return atomic.within(lock, lambda: _run(action, [] if rollback is None else rollback))


def _run(action: Callable[[], R], rollback: list[Any]) -> R:
    undo: list[Callable[[], object]] = []

    def run() -> R:
        _enter(undo)
        if borrowed.copies is not None and borrowed.region is state.region:
            return action()
        undo.append(functools.partial(_refill, vars(borrowed), vars(borrowed).copy()))
        borrowed.copies, borrowed.region, borrowed.has_drawn = {}, state.region, False
        result = action()
        borrowed.write_back(rollback)
        return result

    def restore() -> None:
        while undo:
            undo[-1]()
            undo.pop()

    return atomic.restoring(run, restore)


def _refill(fields: dict[str, Any], before: dict[str, Any]) -> None:
    fields.clear()
    fields.update(before)


def _enter(undo: list[Callable[[], object]]) -> None:
    """Change PyTorch's state. Each step is first given an `undo` that is safe to call at any time."""
    if borrowed.copies is None:
        _patch([*_SEEDING_PATCHES, *(() if _Lasting.is_patched else PATCHES)], undo)
        undo.append(vars(dtypes.default).clear)
        dtypes.default.dtype = dtypes.canonical(torch.get_default_dtype())
        if (frames := sys.modules.get("torch._dynamo.eval_frame")) is not None:
            # Until that slow import, nothing is compiled.
            undo.append(functools.partial(frames._set_stance, frames._stance))
            torch.compiler.set_stance("force_eager")
    undo.append(functools.partial(pop_modes, torch._C._len_torch_function_stack()))
    undo.append(functools.partial(torch._C._set_grad_enabled, torch.is_grad_enabled()))
    torch._C._set_grad_enabled(state.grad_enabled)
    torch._C._push_on_torch_function_stack(Interception())


def _patch(
    patches: list[tuple[Any, str, Callable[..., Any]]], undo: list[Callable[[], object]]
) -> None:
    for owner, name, replacement in patches:
        undo.append(functools.partial(_put, owner, name, vars(owner).get(name)))
        # A class's attribute is looked up before there are any arguments to go by.
        is_direct = name == "__getattribute__"
        setattr(
            owner, name, replacement if is_direct else _for_ours(getattr(owner, name), replacement)
        )


class _Lasting:
    is_patched = False


def patch_for_good() -> None:
    """An adopted tensor may meet these anywhere. They leave calls on PyTorch's own tensors as they were."""
    with lock:
        if not _Lasting.is_patched and borrowed.copies is None:
            _patch(PATCHES, [])
            _Lasting.is_patched = True


def _put(owner: Any, name: str, original: Any) -> None:
    if original is not None:
        setattr(owner, name, original)
    elif name in vars(owner):
        delattr(owner, name)


def pop_modes(count: int) -> None:
    """Leave so many of PyTorch's function modes on the stack."""
    while torch._C._len_torch_function_stack() > count:
        torch._C._pop_torch_function_stack()


def _for_ours(original: Any, replacement: Any) -> Any:
    def chosen(*args: Any, **kwargs: Any) -> Any:
        is_ours = borrowed.copies is not None or involves_ours(args)
        return (replacement if is_ours else original)(*args, **kwargs)

    return chosen


def _on_ours(function: Callable[..., Any]) -> Callable[..., Any]:
    """Return PyTorch code as a function of our tensors."""
    return lambda *args, **kwargs: running(
        lambda: unwrapped(function(*wrapped(args), **wrapped(kwargs)))
    )


def _as_theirs(function: Callable[..., Any], *args: Any) -> Any:
    """Call a function of our tensors as PyTorch code would."""
    with grad_mode(torch.is_grad_enabled()):
        return wrapped(function(*unwrapped(args)), any(map(is_lasting, tensors_in(args))))


def _vmap(function: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    (in_dims, out_dims, randomness, chunk_size), inputs = args[:4], args[4:]
    example = _on_ours(functools.partial(function, **kwargs))
    return _as_theirs(vmap(example, in_dims, out_dims, randomness, chunk_size=chunk_size), *inputs)


def _grad_and_value(
    function: Callable[..., Any], argnums: Any, has_aux: bool, args: Any, kwargs: Any
) -> Any:
    return _as_theirs(
        grad_and_value(_on_ours(functools.partial(function, **kwargs)), argnums, has_aux), *args
    )


def _restricted(function: Callable[..., Any], primals: Any, argnums: Any) -> tuple[Any, Any]:
    """Return PyTorch code as a function of our tensors for the chosen arguments, and those arguments."""
    if argnums is not None:
        function, primals, _ = split_arguments("torch.func", function, tuple(primals), {}, argnums)
    return _on_ours(function), tuple(primals)


def _vjp(
    function: Callable[..., Any], *primals: Any, argnums: Any = None, has_aux: bool = False
) -> Any:
    ours, chosen = _restricted(function, primals, argnums)
    result, pull, *aux = _as_theirs(functools.partial(vjp, ours, has_aux=has_aux), *chosen)
    return (
        result,
        lambda seeds, **options: _as_theirs(functools.partial(pull, **options), seeds),
        *aux,
    )


def _jvp(
    function: Callable[..., Any], primals: Any, tangents: Any, argnums: Any, **options: Any
) -> Any:
    ours, chosen = _restricted(function, primals, argnums)
    return _as_theirs(functools.partial(jvp, ours, **options), chosen, tangents)


def _before_draw() -> None:
    if borrowed.copies is None and borrowed.is_calling:
        seeding.key_from_pytorch()
    elif borrowed.copies is not None and not borrowed.has_drawn:
        borrowed.has_drawn = True
        seeding.follow_pytorch()


generator.BEFORE_DRAW.append(_before_draw)

#: A module's draws come from our generator, so that is the one that it seeds, saves and restores.
_SEEDING: dict[str, Callable[..., Any]] = {
    "manual_seed": generator.manual_seed,
    "get_rng_state": lambda: wrapped(generator.get_rng_state()),
    "set_rng_state": lambda new_state: generator.set_rng_state(unwrapped(new_state)),
}

_SEEDING_PATCHES = [(home, *entry) for home in (torch, torch.random) for entry in _SEEDING.items()]
#: What `__torch_function__` would not see. Each is in place while a module runs, and after `adopt`.
PATCHES: list[tuple[Any, str, Callable[..., Any]]] = [
    (apis, "vmap_impl", _vmap),
    (eager_transforms, "grad_and_value_impl", _grad_and_value),
    (eager_transforms, "_vjp_with_argnums", _vjp),
    (eager_transforms, "_jvp_with_argnums", _jvp),
    # `nn.Transformer` reads a mask's contents only to choose a kernel.
    (transformer, "_detect_is_causal_mask", lambda mask, is_causal, size=None: is_causal is True),
]
