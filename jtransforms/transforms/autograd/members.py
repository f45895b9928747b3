"""The members of `Tensor` that hold, watch and compute gradients."""

from __future__ import annotations

import functools
import weakref
from collections.abc import Callable
from typing import Any, NamedTuple, Self

from jtransforms.base.types import Value
from jtransforms.core.errors import api_boundary
from jtransforms.core.tape import Node
from jtransforms.dispatch.operator import attach
from jtransforms.tensors import convert, leaves
from jtransforms.tensors.tensor import Tensor
from jtransforms.transforms.autograd import engine

_RETAINED = "retained"


class RemovableHandle:
    """Removes a hook, when asked to or at the end of a `with`."""

    def __init__(self, hooks: dict[Any, Any], hook: Callable[..., Any]) -> None:
        self._hooks, self._key = hooks, object()
        hooks[self._key] = hook
        if _RETAINED in hooks:  # which keeps what the other hooks have made of the gradient
            hooks[_RETAINED] = hooks.pop(_RETAINED)

    def remove(self) -> None:
        """Stop calling the hook."""
        self._hooks.pop(self._key, None)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.remove()


class GradFn(NamedTuple):
    """The step of the graph that made a tensor."""

    node: Node

    def name(self) -> str:
        """Return the name of its primitive, as in `MulBackward`."""
        op = getattr(self.node.backward, "op", None)
        return f"{getattr(op, 'name', '').title().replace('_', '')}Backward"

    def __repr__(self) -> str:
        return f"<{self.name()}>"


def _dense(tensor: Tensor) -> Tensor:
    return tensor._open()[0]


def _get_grad(self: Tensor) -> Tensor | None:
    """The sum of the gradients that `.backward()` has computed, or `None`."""
    dense, shell = self._open()
    held: Tensor | None = vars(dense).get("grad")
    return held if shell is None or held is None else shell.unflatten([held])


def _set_grad(self: Tensor, gradient: Any = None) -> None:
    dense, shell = self._open()
    if gradient is not None:
        given = convert.as_array_like(gradient) if shell is None else shell.fit(gradient)
        if given is NotImplemented:
            raise TypeError(f"grad must be a tensor or None, got {type(gradient).__name__}")
        if (given.shape, given.dtype) != (dense.shape, dense.dtype) or given is dense:
            raise RuntimeError(
                f"cannot assign a gradient of {given.dtype} and size {tuple(given.shape)} to a tensor of "
                f"{dense.dtype} and size {tuple(dense.shape)}, nor a tensor to itself"
            )
        gradient = given
    vars(dense)["grad"] = gradient


def _grad_fn(self: Tensor) -> GradFn | None:
    """The step that made the tensor, or `None` for a leaf."""
    wrapper = None if self.is_leaf else leaves.tracking(leaves.pinned_value(_dense(self)))
    return None if wrapper is None else GradFn(wrapper.history[0])


def backward(
    input: Tensor,
    gradient: Tensor | None = None,
    retain_graph: bool | None = None,
    create_graph: bool = False,
    inputs: Any = None,
) -> None:
    """Add this tensor's gradient to the `grad` of each leaf. See `autograd.backward`."""
    engine.backward([input], [gradient], retain_graph, create_graph, inputs=inputs)


def _node_hooks(name: str, tensor: Tensor) -> dict[Any, Any]:
    wrapper = leaves.tracking(leaves.pinned_value(tensor))
    if wrapper is None:
        raise RuntimeError(f"{name}: cannot be used on a tensor that doesn't require gradient")
    if tensor._lineage is not None:
        tensor._lineage.is_hooked = True
    node, output = wrapper.history
    node.hooks = node.hooks or {}
    hooks: dict[Any, Any] = node.hooks.setdefault(output, {})
    return hooks


def _leaf_hooks(tensor: Tensor, when: str) -> dict[Any, Any]:
    hooks: dict[Any, Any] = vars(tensor).setdefault(leaves.HOOKS, {}).setdefault(when, {})
    return hooks


@api_boundary
def register_hook(self: Tensor, hook: Callable[[Tensor], Tensor | None]) -> RemovableHandle:
    """Call `hook(gradient)` when this tensor's gradient is complete. What it returns replaces that."""
    dense, shell = self._open()

    def on_dense(gradient: Tensor) -> Any:
        result = hook(shell.unflatten([gradient]))
        return None if result is None else shell.fit(result)

    call = hook if shell is None else on_dense
    if leaves.own_leaf(dense) is not None:
        return RemovableHandle(_leaf_hooks(dense, "before"), call)
    return RemovableHandle(
        _node_hooks("register_hook", dense),
        engine.by_example(dense, functools.partial(engine.run_hook, call)),
    )


@api_boundary
def register_post_accumulate_grad_hook(
    self: Tensor, hook: Callable[[Tensor], None]
) -> RemovableHandle:
    """Call `hook(tensor)` each time that this leaf's `grad` has been added to."""
    if leaves.own_leaf(self) is None:
        raise RuntimeError(
            "post accumulate grad hooks can be registered only on leaves that require grad"
        )
    return RemovableHandle(_leaf_hooks(self, "after"), hook)


def _retain(owner: weakref.ref[Tensor], gradient: Value) -> Value:
    if (tensor := owner()) is not None:
        engine.accumulate(tensor, gradient)
    return gradient


@api_boundary
def retain_grad(self: Tensor) -> None:
    """Let `.backward()` fill in `grad` for this tensor, although it is no leaf."""
    if leaves.own_leaf(dense := _dense(self)) is None:
        _node_hooks("retain_grad", dense)[_RETAINED] = functools.partial(
            _retain, weakref.ref(dense)
        )


def _retains_grad(self: Tensor) -> bool:
    """Whether `retain_grad` was called."""
    if self.is_leaf or (wrapper := leaves.tracking(leaves.pinned_value(_dense(self)))) is None:
        return False
    return _RETAINED in (wrapper.history[0].hooks or {}).get(wrapper.history[1], ())


attach("grad", property(_get_grad, _set_grad, _set_grad))
attach("grad_fn", property(_grad_fn))
attach("retains_grad", property(_retains_grad))
for _method in (backward, register_hook, register_post_accumulate_grad_hook, retain_grad):
    attach(_method.__name__, _method)
