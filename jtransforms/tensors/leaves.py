"""Tensors that require gradients: their nodes, and the graph's view of views.

Being a leaf belongs to a handle and its views, through their gate. The storage holds a plain array, so an
optimizer's write to it is like any other.
"""

from __future__ import annotations

import weakref
from typing import Any

from jtransforms.base import dtypes
from jtransforms.base.types import Value
from jtransforms.core import history
from jtransforms.core.autodiff import TensorWrapper, current_tape
from jtransforms.core.grad_mode import grad_mode
from jtransforms.core.primitive import wrappers
from jtransforms.core.tape import Leaf
from jtransforms.tensors import access, viewing
from jtransforms.tensors.lineage import Lineage
from jtransforms.tensors.storage import Gate, Storage
from jtransforms.tensors.tensor import Tensor, wrap

#: The attribute that holds a leaf's hooks.
HOOKS = "_hooks"


def own_leaf(tensor: Tensor) -> Leaf | None:
    """Return a tensor's node if the tensor is a leaf that requires a gradient, and no view of one."""
    leaf = None if tensor._gate is None else tensor._gate.leaf
    return leaf if leaf is not None and leaf.level.alive and leaf.owner() is tensor else None


def requires_grad(tensor: Tensor) -> bool:
    """Return whether reverse mode tracks a tensor, whatever the grad mode is."""
    gate = tensor._gate
    if gate is not None and (
        gate.reverse_only or (gate.leaf is not None and gate.leaf.level.alive)
    ):
        return gate.leaf is not None and gate.leaf.level.alive
    value = access.contents(access.locate(tensor) if gate is None else access.resolve(gate.history))
    return history.is_tracked(value, history.reverse_levels)


def give_leaf(tensor: Tensor, leaf: Leaf) -> None:
    """Make a tensor the owner of a node."""
    gate = tensor._gate or Gate(Storage(None, tensor._storage.layout), reverse_only=True)
    leaf.owner = weakref.ref(tensor)
    vars(tensor).setdefault("grad", None)
    tensor._gate, tensor._lineage = gate._replace(leaf=leaf), None


def set_requires_grad(tensor: Tensor, wanted: bool) -> None:
    """Make a tensor a leaf of the innermost tape, or make a leaf a constant."""
    leaf = own_leaf(tensor)
    if wanted == requires_grad(tensor):
        if wanted and leaf is None:
            pinned_value(tensor)  # it is about to be differentiated by
        return
    if not wanted and leaf is None:
        raise RuntimeError(
            "requires_grad_: you can only change the requires_grad flags of leaf variables. To use a "
            "computed tensor as a constant, call .detach()."
        )
    if tensor.dtype.category < dtypes.FLOATING:
        raise RuntimeError(
            "requires_grad_: only tensors of floating point and complex dtype can require gradients, "
            f"got {tensor.dtype}"
        )
    viewing.check_rebindable("requires_grad_", tensor)
    if not wanted:
        tensor._gate = tensor._gate and tensor._gate._replace(leaf=None)
        return
    # The gradient is taken of the storage, which must then have a place for each element.
    if any(step.overlapping for step in tensor._chain):
        viewing.rebind("requires_grad_", tensor, wrap(access.read(tensor)))
    give_leaf(tensor, Leaf(current_tape()))


def pinned_value(tensor: Tensor) -> Value:
    """Return a tensor's value, with the edge that its later uses and views will pass through."""
    source = access.contents(access.locate(tensor))
    is_current = tensor._lineage is not None and tensor._lineage.source is source
    if tensor._chain and own_leaf(tensor) is None and not is_current:
        tensor._lineage = Lineage(source, None, tensor._chain)
    with grad_mode(True):
        return access.read(tensor)


def tracking(value: Value) -> TensorWrapper | None:
    """Return the wrapper of the innermost reverse-mode level that tracks a value."""
    found: Any = (
        w for w in wrappers(value) if type(w) is TensorWrapper and history.reverse_levels(w.level)
    )
    return next(found, None)
