"""`copy.copy` and `copy.deepcopy` of tensors. Both work inside transforms."""

from __future__ import annotations

import copy
from collections.abc import Callable
from typing import Any

import jax

from jtransforms.core import history
from jtransforms.core.primitive import unshared
from jtransforms.core.state import state
from jtransforms.dispatch.operator import attach
from jtransforms.tensors import access, leaves, trees
from jtransforms.tensors.pytree import pending_leaf
from jtransforms.tensors.storage import Gate, Storage
from jtransforms.tensors.tensor import Tensor, handle
from jtransforms.xla.tracing import trace_state


def _by_parts(input: Tensor, duplicate: Callable[[Any], Any]) -> Tensor | None:
    """Copy a subclass, or a pytree node around a non-array. Return `None` for a dense tensor."""
    if type(input) is not Tensor:
        parts, rest = input._parts()
        return input._from_parts(trees.tree_map(duplicate, parts), rest)
    result: Tensor | None = jax.tree.map(duplicate, input) if pending_leaf(input) else None
    return result


def _copy(input: Tensor) -> Tensor:
    """Return a second handle on the same elements, as in PyTorch."""
    if (result := _by_parts(input, copy.copy)) is None:
        result = input[...]
        result._base = input._base
        if leaves.own_leaf(input) is not None:
            result = input.detach().requires_grad_()
        vars(result).update(vars(input))
    return result


def _deepcopy(input: Tensor, memo: dict[Any, Any]) -> Tensor:
    """Copy the storage, once for all its views in one call, and view it in the same way."""
    if (result := _by_parts(input, lambda part: copy.deepcopy(part, memo))) is not None:
        return result
    if state.recorder is not None:  # a graph can only show operators
        return input.clone()
    access.settle(input)
    layout, gate = input._layout, input._gate

    def twin(storage: Storage) -> Storage:
        # The copy of a shared tensor may come to differ between examples, and could then no longer
        # be the base of a mapped one.
        key = storage, *(level for level, _ in layout.mapped)
        if key not in memo:
            value = access.resolve(storage).value
            if value is not None:
                value = unshared(history.copy_of(access.read(handle(storage, storage.layout))))
            memo[key] = Storage(value, storage.layout)
        result: Storage = memo[key]
        return result

    if gate is not None:
        gate = Gate(twin(gate.history), gate.reverse_only)
    result = memo[id(input)] = handle(
        twin(input._storage), layout, input._chain, gate, None, trace_state()
    )
    vars(result).update(
        {k: copy.deepcopy(x, memo) for k, x in vars(input).items() if k != leaves.HOOKS}
    )
    return result if leaves.own_leaf(input) is None else result.requires_grad_()


attach("__copy__", _copy)
attach("__deepcopy__", _deepcopy)
