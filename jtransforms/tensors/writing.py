"""A write to a tensor, in three steps. Below this module nothing is ever mutated.

The plan is the chain of views whose inverses take the values back to the storage. The mask keeps the
old values where the write must not land. The commit gives the storage its new value.
"""

from __future__ import annotations

import functools
import math

import numpy as np

from jtransforms.base import atomic, dtypes
from jtransforms.base.types import NUMBER_TYPES, Value
from jtransforms.core import conditions, donation, history, provenance, values
from jtransforms.core.primitive import innermost, shed, unshared, wrappers
from jtransforms.core.state import state
from jtransforms.tensors import devices
from jtransforms.tensors.access import contents, is_eager, locate, resolve, through
from jtransforms.tensors.layout import Layout, overlaps_itself
from jtransforms.tensors.storage import Storage
from jtransforms.tensors.tensor import Tensor
from jtransforms.tensors.views import chain as chains
from jtransforms.tensors.views import kinds as views
from jtransforms.tensors.views.chain import Chain
from jtransforms.xla.compile import Compiled
from jtransforms.xla.meshes import has_many_devices
from jtransforms.xla.tracing import is_tracing, x64

_PARTIAL = (views.window, views.diagonal, views.unfold, views.strided)


def write(
    tensor: Tensor, value: Value, name: str, *, is_guarded: bool = False, is_new: bool = False
) -> None:
    """Put a value or a number, which must broadcast to the tensor's shape, into the tensor.

    `is_guarded` says that the value equals the old one if a run-time check has failed, and `is_new`
    that no other tensor has its array.
    """
    atomic.within(atomic.lock, _write, tensor, value, name, is_guarded, is_new)


def _write(tensor: Tensor, value: Value, name: str, is_guarded: bool, is_new: bool) -> None:
    storage, layout, gate = locate(tensor), tensor._layout, tensor._gate
    storage.check_writable(name, layout)
    check_not_leaf(tensor, name)
    is_fill = isinstance(value, NUMBER_TYPES)
    value = dtypes.fit_number(value, layout.dtype) if is_fill else shed(value)
    if 0 in layout.physical()[0]:
        return
    chain = _without_overlap(name, tensor, storage, is_fill)
    shape = (
        _without_repeats(layout).shape if is_fill and chain is not tensor._chain else layout.shape
    )
    old, mask = contents(storage), _mask(storage, is_guarded)
    is_plain = (gate is None or gate.history.value is None) and mask is None
    is_one_kernel = is_plain and not layout.mapped and is_eager(old, value, *chains.state_of(chain))
    if chain is tensor._chain and _prefers_strides(storage, layout, chain, is_one_kernel):
        chain = chains.restride(storage.layout, layout, gather=True)
    if chain and is_one_kernel:
        donate = storage.can_donate and value is not old
        writer = chains.fused_writer(chains.structure_of(chain), shape, layout.dtype.dtype, donate)
        return overwrite(storage, writer, value, *chains.state_of(chain))
    if gate is None and is_plain and _updates_in_place(storage, layout, chain, value):
        value = values.conform(value, shape, layout.dtype)
        update = lambda: storage.replace(chains.write_back(old, chain, value), owned=True)
        return donation.offering(old if storage.owned else None, update, storage.replace)
    storage.owned = False
    base = through(gate, old)
    if is_fill and not chain:
        value = devices.full_at(devices.home_of(old), shape, value, layout.dtype)
    given, value = value, values.conform(value, shape, layout.dtype)
    if value is given and not (is_new or is_fill or innermost(value) is innermost(old)):
        value = unshared(value)
    if mask is not None:
        value = conditions.select(mask, value, chains.replay(base, chain))
    _commit(name, tensor, storage, chains.write_back(base, chain, value), base, old)


def check_write(tensor: Tensor, name: str) -> None:
    """Raise now if no values could be written to a tensor, so that several writes fail as one."""
    storage = locate(tensor)
    storage.check_writable(name, tensor._layout)
    check_not_leaf(tensor, name)
    _without_overlap(name, tensor, storage, is_fill=False)


def check_not_leaf(tensor: Tensor, name: str) -> None:
    """Refuse a write that would have to be recorded, to a tensor that has no history to add it to."""
    leaf = None if tensor._gate is None else tensor._gate.leaf
    if leaf is not None and leaf.level.alive and leaf.level.records:
        what = "a" if leaf.owner() is tensor else "a view of a"
        raise RuntimeError(
            f"{name}: {what} leaf Variable that requires grad is being used in an in-place operation. "
            "Write under no_grad, or to a clone."
        )


def _without_overlap(name: str, tensor: Tensor, storage: Storage, is_fill: bool) -> Chain:
    """Return a chain to a tensor's elements in which no step shows an element twice."""
    layout, chain = tensor._layout, tensor._chain
    if not any(step.overlapping for step in chain):
        return chain
    if not is_fill and overlaps_itself(*layout.physical()):
        raise RuntimeError(
            f"{name}: the tensor written to (shape {layout.shape}, strides {layout.strides}) "
            "overlaps itself: several of its elements are one memory location. Call .clone() first."
        )
    return chains.restride(storage.layout, _without_repeats(layout) if is_fill else layout)


def _without_repeats(layout: Layout) -> Layout:
    shape = [n if stride else 1 for n, stride in zip(layout.shape, layout.strides, strict=True)]
    return layout.viewed(shape, layout.strides)


def scatter_is_cheaper(written: int, whole: Layout) -> bool:
    """Return whether scattering so many elements by strides beats rebuilding `whole`."""
    return type(written) is int and donation.is_large(whole.nbytes) and 32 * written < whole.numel


def _prefers_strides(storage: Storage, layout: Layout, chain: Chain, is_one_kernel: bool) -> bool:
    """Return whether a write is small, and its inverses would make XLA copy the storage."""
    base = storage.layout
    if not (chain and layout.strided and scatter_is_cheaper(math.prod(layout.physical()[0]), base)):
        return False
    if is_one_kernel:
        return storage.can_donate and (len(chain) > 1 or chain[0].view is not views.window)
    kinds = [step.view for step in chain if step.view not in (views.reshape, views.batch)]
    return (
        any(view in _PARTIAL for view in kinds[1:])
        and base.is_contiguous
        and layout.dtype is base.dtype
        and is_tracing()
        and state.recorder is None
        and not has_many_devices()
    )


def _updates_in_place(storage: Storage, layout: Layout, chain: Chain, value: Value) -> bool:
    """Return whether an uncompiled write under levels ends in a slice update that cannot fail."""
    if not donation.is_large(storage.layout.nbytes) or history.is_silenced():
        return False
    first = next((step.view for step in chain if step.view is not views.batch), None)
    if first is not views.window or state.region is not None or is_tracing():
        return False
    mapped = [level for level, _ in layout.mapped]
    levels = [w.level for x in (value, *chains.state_of(chain)) for w in wrappers(x)]
    return all(level in mapped or storage.may_hold(level) for level in levels)


def is_conditional(storage: Storage) -> bool:
    """Return whether a write must reach only the examples that take the running branch."""
    return state.condition not in (None, storage.condition) and not storage.is_entropy


def is_faultable(storage: Storage) -> bool:
    """Return whether a write must be dropped if a run-time check has failed before it."""
    return storage.external and state.region is not None and state.region.fault is not None


def is_sound() -> Value:
    """Return whether no run-time check of the running region has failed so far, as a 0-d value."""
    with x64():
        return provenance.standing_for(state.region.fault[0] == 0, np.True_)


def _mask(storage: Storage, is_guarded: bool) -> Value:
    """Return whether a write lands, as a 0-d value, or `None` if it always does."""
    sound = is_sound() if is_faultable(storage) and not is_guarded else None
    if state.condition is None or not is_conditional(storage):
        return sound
    return state.condition.taken if sound is None else conditions.if_taken(sound)


def overwrite(storage: Storage, kernel: Compiled, *operands: Value) -> None:
    """Give a storage the result of a kernel on its array, which the kernel may have taken."""
    start = lambda results: kernel.into(results, (storage.value, *operands))
    atomic.completed(start, functools.partial(storage.replace, owned=True))


def _commit(
    name: str, tensor: Tensor, storage: Storage, new: Value, base: Value, old: Value
) -> None:
    """Replace a storage's value, leaving its history alone where the write is not recorded."""
    gate, shape = tensor._gate, tensor._layout.shape
    if history.is_silenced():
        new = history.graft(new, base, history.silenced_levels)
    if gate is None:
        storage.check_holds(name, new, shape)
        storage.replace(new)
    elif gate.reverse_only:
        if history.is_tracked(new, history.reverse_levels):
            raise RuntimeError(
                f"{name}: this view was made under no_grad, so a tracked value cannot be written "
                "through it. Take the view and write to it in the same grad mode."
            )
        new = history.graft(new, old, history.reverse_levels)
        storage.check_holds(name, new, shape)
        storage.replace(new)
    else:
        kept, side = history.graft(new, old), resolve(gate.history)
        storage.check_holds(name, kept, shape)
        if side.value is not None or history.is_tracked(new) or _jax_may_track(new):
            side.check_holds(name, new, shape)
            side.replace(new)
        storage.replace(kept)


def _jax_may_track(value: Value) -> bool:
    return state.region is None and history.may_be_tracked(value)
