"""Runs PyTorch's modules on our tensors. Only the files beside this one import PyTorch."""

from __future__ import annotations

import functools
import importlib.util
import sys
from collections.abc import Callable, Mapping, Sequence
from typing import IO, Any, TypeVar

from jtransforms.core.errors import api_boundary
from jtransforms.core.state import state
from jtransforms.ops.arranging.joining import stack
from jtransforms.ops.random.generator import AFTER_SEEDING
from jtransforms.staging import objects
from jtransforms.tensors import convert, devices, symbols
from jtransforms.tensors.tensor import Tensor
from jtransforms.transforms.jit import jit

M = TypeVar("M")

_HINTS = {"backend", "dynamic", "mode", "name", "options", "recompile_limit", "isolate_recompiles"}


def _is_imported() -> bool:
    return hasattr(
        sys.modules.get("torch"), "vmap"
    )  # which PyTorch defines near the end of its import


def _is_torch(thing: Any, *path: str) -> bool:
    """Return whether something is an instance of one of PyTorch's classes, without importing it."""
    kind: Any = sys.modules.get("torch")
    for name in path:
        kind = getattr(kind, name, None)
    return kind is not None and isinstance(thing, kind)


def _from_torch(data: Any) -> Any:
    if not _is_torch(data, "Tensor"):
        return NotImplemented
    from jtransforms.interop.pytorch import tensors

    return tensors.as_operand(data)


def _link(data: Any) -> Any:
    if not _is_torch(data, "Tensor"):
        return NotImplemented
    from jtransforms.interop.pytorch import tensors

    return tensors.as_argument(data)


def _torch_function(cls: Any, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
    """Take a PyTorch function that is called with one of our tensors, as in `parameter -= step`."""
    from jtransforms.interop.pytorch import composites, dispatch  # noqa: F401

    return dispatch.run(func, args, kwargs or {})


def _note_seeding() -> None:
    if "torch" in sys.modules:
        from jtransforms.interop.pytorch import seeding

        seeding.note_seeding()


def _bridge() -> Any:
    if not _is_imported():
        return None
    from jtransforms.interop.pytorch import bridge

    return bridge


objects.BRIDGES.append(_bridge)
symbols.Symbol.__torch_function__ = classmethod(_torch_function)  # type: ignore[attr-defined]
convert.CONVERTERS.append(_from_torch)
convert.LINKS.append(_link)
# A factory that is given one of our devices makes one of our tensors.
devices.device.__torch_function__ = classmethod(_torch_function)  # type: ignore[attr-defined]
Tensor.__torch_function__ = classmethod(_torch_function)  # type: ignore[attr-defined]
AFTER_SEEDING.append(_note_seeding)


def _check_module(name: str, module: Any) -> None:
    if not _is_torch(module, "nn", "Module"):
        raise TypeError(f"{name}: expected a torch.nn.Module, got {type(module).__name__}")


def _check_dictionaries(dictionaries: Sequence[Any]) -> None:
    merged: dict[str, Any] = {}
    for dictionary in dictionaries:
        if not isinstance(dictionary, Mapping):
            raise ValueError(
                "functional_call: expected the parameters and buffers as a dict from names to "
                f"tensors, or a list or tuple of such dicts, got {type(dictionary).__name__}"
            )
        if repeated := sorted(merged.keys() & dictionary.keys()):
            raise ValueError(f"functional_call: {repeated} appear in more than one dict")
        merged.update(dictionary)


@api_boundary
def functional_call(
    module: Any,
    parameter_and_buffer_dicts: Mapping[str, Any] | Sequence[Mapping[str, Any]],
    args: Any = None,
    kwargs: Mapping[str, Any] | None = None,
    *,
    tie_weights: bool = True,
    strict: bool = False,
) -> Any:
    """Call a `torch.nn.Module` on our tensors, with the given parameters and buffers.

    What `forward` writes or assigns reaches the tensors and the dicts that are passed, and for all
    other names the module. If it raises, the module is left as it was.

    Args:
        module: Any module whose `forward` is Python code.
        parameter_and_buffer_dicts: Tensors by name, in one dict or several. The rest are the module's.
        args: The module's argument, or a tuple of them.
        kwargs: Its keyword arguments.
        tie_weights: Whether a tensor passed for one name of a shared parameter serves all its names.
        strict: Whether the names must be exactly those of the module's parameters and buffers.
    """
    _check_module("functional_call", module)
    from jtransforms.interop.pytorch import modules

    given = parameter_and_buffer_dicts
    dictionaries: Sequence[Any] = given if isinstance(given, (list, tuple)) else [given]
    args = () if args is None else args if isinstance(args, tuple) else (args,)
    _check_dictionaries(dictionaries)
    return modules.call(module, dictionaries, args, dict(kwargs or {}), tie_weights, strict)


@api_boundary
def stack_module_state(models: Sequence[Any]) -> tuple[dict[str, Tensor], dict[str, Tensor]]:
    """Return the parameters and the buffers of like modules, stacked for `vmap` to map over."""
    name, models = "stack_module_state", list(models)
    for model in models:
        _check_module(name, model)
    if not models:
        raise RuntimeError(f"{name}: expected at least one model, got 0")
    if len({model.training for model in models}) > 1:
        raise RuntimeError(f"{name}: expected all models to have the same training/eval mode")
    if len(set(map(type, models))) > 1:
        raise RuntimeError(f"{name}: expected all models to be of the same class")

    def stacked(states: list[dict[str, Any]]) -> dict[str, Tensor]:
        if odd := sorted({key for state in states for key in state.keys() ^ states[0].keys()}):
            raise RuntimeError(f"{name}: only some of the models have {odd}")
        return {key: stack([state[key] for state in states]) for key in states[0]}

    return (
        stacked([dict(model.named_parameters()) for model in models]),
        stacked([dict(model.named_buffers()) for model in models]),
    )


@api_boundary
def call_torch(function: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    """Call any PyTorch function or module on our tensors, under any of our transforms.

    It runs as the `forward` of a module does in `functional_call`, and its results hold our tensors.
    """
    from jtransforms.interop.pytorch import modules

    return modules.call(modules.as_module(function), [], args, kwargs, True, False)


def _check_adoptable(name: str, model: Any) -> None:
    if not (_is_torch(model, "nn", "Module") or _is_torch(model, "Tensor")):
        raise TypeError(
            f"{name}: expected a torch.nn.Module or a torch.Tensor, got {type(model).__name__}"
        )
    if state.levels or state.region is not None:
        raise RuntimeError(f"{name}: call it once, outside jit and the other transforms")


@api_boundary
def adopt(model: M) -> M:
    """Move a PyTorch module's parameters and buffers, or one tensor, onto our storage in place.

    They stay the same objects, so PyTorch's optimizers train them, and `jit` compiles such a step whole.
    """
    _check_adoptable("adopt", model)
    from jtransforms.interop.pytorch import adoption

    adoption.adopt(model)
    return model


@api_boundary
def release(model: M) -> M:
    """Undo `adopt` in place: the tensors, and their gradients, are PyTorch's own again."""
    _check_adoptable("release", model)
    from jtransforms.interop.pytorch import adoption

    adoption.release(model)
    return model


def as_saved(thing: Any, memo: dict[Any, Any]) -> tuple[Any, ...] | None:
    """For one of PyTorch's tensors, return what it is, and one of ours with its values."""
    if not _is_torch(thing, "Tensor"):
        return None
    from jtransforms.interop.pytorch import saving

    return saving.as_saved(thing, memo)


def as_loaded(kind: str, tensor: Tensor) -> Any:
    """Undo `as_saved`. Without PyTorch, the tensor stays ours."""
    if kind == "adopted" or importlib.util.find_spec("torch") is None:
        return tensor
    from jtransforms.interop.pytorch import saving

    return saving.as_loaded(kind, tensor)


def load(file: IO[bytes], weights_only: bool) -> Any:
    """Return what `torch.save` wrote, with our tensors in it."""
    from jtransforms.interop.pytorch import saving

    return saving.load(file, weights_only)


def reduce_for_torch(tensor: Tensor) -> Any:
    """Describe one of our tensors to `torch.save`, as one of PyTorch's."""
    from jtransforms.interop.pytorch import tensors

    return tensors.Proxy(tensor).__reduce_ex__(2)


def compile(
    model: Any = None, *, fullgraph: bool = False, disable: bool = False, **hints: Any
) -> Any:
    """Like `jit`, under PyTorch's name. A module is compiled in place, and returned.

    `backend`, `dynamic`, `mode`, `options` and the like choose among PyTorch's compilers, and have
    no effect.
    """
    if unknown := hints.keys() - _HINTS:
        raise TypeError(f"compile: got the unexpected arguments {sorted(unknown)}")
    if model is None:
        return functools.partial(compile, fullgraph=fullgraph, disable=disable)
    if disable:
        return model
    if not _is_torch(model, "nn", "Module"):
        return jit(model, fullgraph=fullgraph)
    # `Module.__call__` prefers this attribute, and copies and pickles leave it out.
    model._compiled_call_impl = jit(model._call_impl, fullgraph=fullgraph)
    return model
