"""Makes views of tensors, and changes what an existing tensor views."""

from __future__ import annotations

import numpy as np

from jtransforms.base.shapes import check_size
from jtransforms.base.types import Shape
from jtransforms.core import history, values
from jtransforms.core.autodiff import GradLevel, Tape, TensorWrapper, live_levels
from jtransforms.core.checks import check
from jtransforms.core.state import state
from jtransforms.tensors.access import contents, is_differentiated, locate, read, resolve, settle
from jtransforms.tensors.facts import known_offset
from jtransforms.tensors.layout import (
    Layout,
    dense_layout,
    dense_strides,
    extent,
    memory_order,
    positions,
)
from jtransforms.tensors.lineage import Lineage
from jtransforms.tensors.storage import Gate, Storage
from jtransforms.tensors.tensor import Tensor, handle
from jtransforms.tensors.views import chain as chains
from jtransforms.tensors.views import kinds as views
from jtransforms.tensors.views.kernels import Cut
from jtransforms.tensors.views.kinds import Step
from jtransforms.xla.tracing import is_tracing, trace_state

#: A longer chain is replaced by one that goes by strides, so that reads stay fast.
_LONGEST_CHAIN = 16


def _view(tensor: Tensor, layout: Layout, chain: chains.Chain) -> Tensor:
    base = tensor if tensor._base is None else tensor._base
    view = handle(tensor._storage, layout, chain, tensor._gate, base, trace_state())
    if state.grad_floor or not state.grad_enabled:
        silence(view)
    return _noted(view)


def silence(view: Tensor) -> None:
    """Keep a view that was taken under `no_grad` from being differentiated after that has ended."""
    gate = view._gate
    if state.grad_enabled:  # by a transform inside `no_grad`, which must still see through it
        for level in state.levels:
            if isinstance(level, GradLevel) and level.serial == state.grad_floor:
                level.views[id(view)] = view
    elif gate is not None and gate.leaf is not None:
        view._gate = gate._replace(leaf=None)
    elif (gate is None or not gate.reverse_only) and _is_recorded(view):
        view._gate = Gate(Storage(None, view._storage.layout), reverse_only=gate is None)


def _noted(view: Tensor) -> Tensor:
    if state.condition is not None:
        state.condition.views[id(view)] = view
    return view


def _is_recorded(tensor: Tensor) -> bool:
    """Return whether a replay of the view, after `no_grad` has ended, would be differentiated."""
    gate = tensor._gate
    value = contents(locate(tensor) if gate is None else resolve(gate.history))
    return value is not None and is_differentiated(value)


def view_of(tensor: Tensor, *steps: Step, strides: Shape | None = None) -> Tensor:
    """Return a view. `strides` overrides those of the result, for dimensions of size 1."""
    settle(tensor)
    layout, chain = tensor._layout, tensor._chain
    for step in steps:
        layout, chain = step.layout_after(layout), chains.extend(chain, step)
    if strides is not None and strides != layout.strides:
        layout = layout.viewed(layout.shape, strides)
    if len(chain) > _LONGEST_CHAIN + len(layout.mapped) and layout.strided:
        chain = chains.restride(tensor._storage.layout, layout)
    view = _view(tensor, layout, chain)
    if (
        tensor._lineage is not None
        or tensor._gate is not None
        or type(tensor._storage.value) is TensorWrapper
    ):
        view._lineage = _lineage_of(tensor, steps)
    return view


def _lineage_of(tensor: Tensor, steps: chains.Chain) -> Lineage | None:
    """Only `.backward()` and its relatives can ask about a view afterwards, so `grad` is spared this."""
    gate, parent = tensor._gate, tensor._lineage
    if history.is_silenced() or state.recorder is not None:
        return None
    is_leaf = gate is not None and gate.leaf is not None
    if (
        parent is None
        and not is_leaf
        and type(getattr(tensor._storage.value, "level", None)) is not Tape
    ):
        return None
    source = contents(locate(tensor))
    if parent is not None and parent.source is source and parent.region is state.region:
        return Lineage(source, parent, steps)
    if parent is not None and tensor._storage.region is not state.region:
        parent.bypass()
    return Lineage(source, None, tensor._chain + steps)


def _check_avoids_gaps(layout: Layout, base: Layout, spread: tuple[Shape, Shape]) -> None:
    shape, strides = layout.physical()
    offset = known_offset(layout) if layout.dtype is base.dtype else None
    fits = offset is not None and offset + extent(shape, strides) <= extent(*spread)
    if 0 not in shape and not (
        fits and np.isin(positions(shape, strides) + offset, positions(*spread)).all()
    ):
        raise RuntimeError(
            f"a view of shape {layout.shape} and strides {layout.strides} reaches outside the "
            f"differentiated argument that it was taken of, which has shape {spread[0]} and strides "
            f"{spread[1]}. Pass the whole base, and slice it inside the function."
        )


def view_at(tensor: Tensor, layout: Layout) -> Tensor:
    """Return a view of any part of a tensor's storage. The caller checks the bounds."""
    settle(tensor)
    if layout.spread is not None:
        _check_avoids_gaps(layout, tensor._storage.layout, layout.spread)
    return _view(tensor, layout, chains.restride(tensor._storage.layout, layout))


def capacity(tensor: Tensor) -> int:
    """Return how many elements of the tensor's type its storage holds."""
    settle(tensor)
    base = tensor._storage.layout
    return base.numel * base.dtype.itemsize // tensor.dtype.itemsize


def storage_start(name: str, tensor: Tensor) -> int:
    """Return the storage offset of the first element that a tensor's storage really holds.

    It is 0, except in the copy that a differentiated argument, or one of `make_fx`, gets.
    """
    start = locate(tensor).start()
    if start is None:
        raise RuntimeError(
            f"{name}: the storage offset of this differentiated argument, viewed with shape "
            f"{tensor._layout.shape}, is batched or traced. Pass a clone."
        )
    return start // tensor.dtype.itemsize


def is_differentiating() -> bool:
    """Return whether a derivative, ours or JAX's, may be under way."""
    return any(level.kind != "vmap" for level in live_levels()) or is_tracing()


def detached(tensor: Tensor) -> Tensor:
    """Return an alias that is a constant to the running derivatives."""
    settle(tensor)
    gate = Gate(Storage(None, tensor._storage.layout)) if is_differentiating() else None
    origin = trace_state()
    return _noted(handle(tensor._storage, tensor._layout, tensor._chain, gate, None, origin))


def gate_with_history(tensor: Tensor, source: Tensor) -> Gate:
    """Return a gate that shows `tensor`'s values with `source`'s history, if that has their shape."""
    storage, layout, written = locate(tensor), tensor._layout, None
    if layout.shape == source._layout.shape and history.may_be_tracked(old := read(source)):
        old = values.cast(old, layout.dtype)
        written = chains.write_back(history.detach(contents(storage)), tensor._chain, old)
    return Gate(Storage(written, storage.layout))


def is_rebindable(tensor: Tensor) -> bool:
    """Return false for a tensor that a trace has merely captured."""
    return not is_tracing() or bool(trace_state() == tensor._origin)


class Rebindings:
    """Counts the changes to tensors' metadata, so that `jit` need not look at each tensor on each call."""

    count = 0


def check_rebindable(name: str, tensor: Tensor) -> None:
    """Refuse a change to a tensor's metadata that would happen only while tracing."""
    Rebindings.count += 1
    for level in state.levels:
        if (
            level.overwritten is not None
            and tensor._storage.born < level.serial
            and not tensor._layout.mapped
        ):
            level.overwritten[None] = ...
    if state.region is not None:
        state.region.note_rebinding(tensor._storage)
    if not is_rebindable(tensor):
        raise RuntimeError(
            f"{name}: cannot change the shape or strides of a captured tensor of shape "
            f"{tensor._layout.shape} while tracing. Pass it as an argument of jt.jit, or use the "
            "out-of-place operator."
        )
    condition = state.condition
    if (
        condition
        and condition is not tensor._storage.condition
        and id(tensor) not in condition.views
    ):
        raise RuntimeError(
            f"{name}: cannot change the shape or strides of a tensor of shape "
            f"{tensor._layout.shape} in a branch that only some examples of a vmap take. Use the "
            "out-of-place operator."
        )


def rebind(name: str, tensor: Tensor, source: Tensor) -> Tensor:
    """Make `tensor` view what `source` views."""
    check_rebindable(name, tensor)
    if tensor._storage.region is state.region:
        tensor._storage.layout_version += 1
    if source._storage is not tensor._storage:
        tensor._base, tensor._gate = source._base, source._gate
    tensor._storage, tensor._layout, tensor._chain = source._storage, source._layout, source._chain
    tensor._lineage = source._lineage
    return tensor


def forward_storage(storage: Storage, larger: Storage) -> None:
    """Send every view of a storage to a flat one that begins with the same elements."""
    base = storage.layout
    order = memory_order(base.strides)
    prefix = (
        views.window(0, cuts=(Cut(0, base.numel),)),
        views.reshape(shape=tuple(base.shape[dim] for dim in order)),
        views.permute(dims=values.inverse_permutation(order)),
    )
    larger.born, larger.trace, larger.external = storage.born, storage.trace, storage.external
    larger.copied_from = storage.copied_from
    larger.version = storage.version + 1
    for level in state.levels:
        if storage in level.admitted:
            level.admitted.add(larger)
    storage.moved = larger, prefix
    storage.layout_version += 1


def _grow(name: str, tensor: Tensor, count: int) -> None:
    storage = locate(tensor)
    base = storage.layout
    storage.check_writable(name, base)
    if storage is not tensor._storage or tensor._layout.mapped or tensor._gate is not None:
        raise RuntimeError(
            f"{name}: cannot grow the storage of a captured, mapped or detached tensor of shape "
            f"{tensor._layout.shape} inside a transform. Resize it beforehand, or resize a clone."
        )
    size = -(-count * tensor.dtype.itemsize // base.dtype.itemsize)
    check_size(name, (size,), base.dtype)
    flat = chains.replay(contents(storage), chains.flattening(base))
    value = views.window.inverse(
        values.full((size,), False, base.dtype), flat, 0, cuts=(Cut(0, base.numel),)
    )
    forward_storage(storage, Storage(value, dense_layout((size,), base.dtype.dtype)))


def resize(name: str, tensor: Tensor, shape: Shape) -> Tensor:
    """Make a tensor contiguous with a new shape, growing its storage with zeros if needed."""
    layout = tensor._layout
    check_size(name, shape, layout.dtype)
    if shape == layout.shape:
        return tensor
    check_rebindable(name, tensor)
    resized = layout.viewed(shape, dense_strides(shape))
    if layout.mapped and resized.numel > layout.numel:
        raise RuntimeError(
            f"{name}: cannot grow an argument of vmap from shape {layout.shape} to {shape}: the "
            "examples would overlap. Resize a clone."
        )
    needed = extent(*resized.physical())
    if needed > extent(*layout.physical()):  # only then does the place matter
        needed += known_offset(layout) or layout.offset
    if resized.numel and needed > capacity(tensor):
        _grow(name, tensor, needed)
    check_in_bounds(name, tensor, resized)
    return rebind(name, tensor, view_at(tensor, resized))


def check_in_bounds(name: str, tensor: Tensor, layout: Layout) -> None:
    """Refuse a layout that reaches past the end of a tensor's storage."""
    span, room = extent(*layout.physical()), capacity(tensor)
    is_copy = tensor._storage.copied_from is not None and tensor._storage.region is None
    hint = ". A differentiated argument has only its own elements: pass its base" * is_copy
    message = (
        f"{name}: size {layout.shape}, strides {layout.strides} and storage offset {{}} are out of "
        f"bounds for a storage of {room} elements{hint}"
    )
    if span and layout.offset + span > room:
        raise RuntimeError(message.format(layout.offset))
    if span and layout.shifts:
        check(views.offset_value(layout), lambda at: at > room - span, RuntimeError, message)
