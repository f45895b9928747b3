"""Reads and writes of tensors. Below this module nothing is ever mutated."""

from __future__ import annotations

import functools
import math
from typing import Any

from jtransforms.base import atomic, dtypes
from jtransforms.base.shapes import check_size
from jtransforms.base.types import NUMBER_TYPES, Value
from jtransforms.core import conditions, donation, history, values
from jtransforms.core.batching import raise_escaped
from jtransforms.core.grad_mode import grad_mode
from jtransforms.core.primitive import Wrapper, innermost, is_concrete, shed, unshared, wrappers
from jtransforms.core.state import state
from jtransforms.tensors import devices
from jtransforms.tensors.layout import Layout, overlaps_itself
from jtransforms.tensors.storage import Gate, Storage
from jtransforms.tensors.tensor import Tensor
from jtransforms.tensors.views import chain as chains
from jtransforms.tensors.views import kinds as views
from jtransforms.tensors.views.chain import Chain
from jtransforms.tensors.views.kernels import keep_if_faulted_p
from jtransforms.xla.compile import Compiled
from jtransforms.xla.meshes import has_many_devices
from jtransforms.xla.tracing import is_tracing


def settle(tensor: Tensor) -> None:
    """Bring a handle up to date with a storage that has grown, and refuse one that escaped."""
    while tensor._storage.moved is not None:
        tensor._storage, prefix = tensor._storage.moved
        tensor._chain = prefix + tensor._chain
    levels = state.levels
    for level, _ in tensor._layout.mapped:
        if level.depth >= len(levels) or levels[level.depth] is not level:
            raise_escaped()


def resolve(storage: Storage) -> Storage:
    """Return the storage itself, or its stand-in while a region that captured it is traced."""
    region = state.region
    if storage.region is region:
        return storage
    if storage.region is not None and storage.region.finished:
        storage.region.release(storage)
        return resolve(storage)
    return storage if region is None else region.stand_in(storage)


def locate(tensor: Tensor) -> Storage:
    """Return the storage that reads and writes of a tensor go to right now."""
    if tensor._storage.moved is not None or tensor._layout.mapped:
        settle(tensor)
    return resolve(tensor._storage)


def contents(storage: Storage) -> Value:
    """Return a storage's value, letting go of the wrappers of levels that have ended."""
    value = storage.value
    if isinstance(value, Wrapper) and not value.level.alive:
        value = storage.value = shed(value)
    return value


def _through(gate: Gate | None, value: Value) -> Value:
    if gate is None:
        return value
    if gate.reverse_only:
        return history.detach(value, history.reverse_levels)
    written = contents(resolve(gate.history))
    return history.detach(value) if written is None else history.graft(value, written)


def _is_eager(*operands: Value) -> bool:
    return all(map(is_concrete, operands)) and not is_tracing()


def peek(tensor: Tensor) -> Value:
    """Return a tensor's value for immediate use. Unless it is dropped again, call `share`."""
    storage = locate(tensor)
    storage.reads += 1
    for level in state.levels:
        if storage in level.pinned:
            level.reached.setdefault(storage, []).append(tensor._layout)
    value = _replayed(tensor, storage) if tensor._chain or tensor._gate else contents(storage)
    condition = state.condition
    if condition is None or condition is storage.condition or not is_differentiated(value):
        return value
    with grad_mode(True, floor=0):  # no gradient leaves a branch for the examples that skip it
        return conditions.select(condition.taken, value, history.detach(value))


def is_differentiated(value: Value) -> bool:
    """Return whether reverse mode tracks a value: ours, or JAX's as far as one can tell."""
    test = history.may_be_tracked if state.region is None else history.is_tracked
    return test(value, history.reverse_levels)


def is_conditional(storage: Storage) -> bool:
    """Return whether a write must reach only the examples that take the running branch."""
    return state.condition not in (None, storage.condition) and not storage.is_entropy


def _replayed(tensor: Tensor, storage: Storage) -> Value:
    value, chain = _through(tensor._gate, contents(storage)), tensor._chain
    if not chain:
        return value
    layout = tensor._layout
    if any(step.overlapping for step in chain):
        if layout.strided and layout.numel < storage.layout.numel:
            chain = chains.restride(storage.layout, layout)  # spares the large view in between
        check_size("reading a view", layout.shape, layout.dtype)
    offsets = chains.state_of(chain)
    if len(chain) > 1 and not layout.mapped and _is_eager(value, *offsets):
        return chains.fused_reader(chains.structure_of(chain))(value, *offsets)
    return chains.replay(value, chain)


def share(tensor: Tensor) -> None:
    """Note that a tensor's array may now be held elsewhere, so that no write donates it."""
    storage = tensor._storage
    (storage if storage.region is state.region else resolve(storage)).owned = False


def read(tensor: Tensor) -> Value:
    """Return a tensor's value, to keep."""
    with atomic.lock:
        value = peek(tensor)
        if not is_concrete(value) or value is resolve(tensor._storage).value:
            share(tensor)
        return value


def home_like(tensor: Tensor) -> Any:
    """Return `devices.home_of` a tensor's value. Only a view on a mesh has to be read for it."""
    home = devices.home_of(contents(locate(tensor)))
    return devices.home_of(read(tensor)) if tensor._chain and hasattr(home, "mesh") else home


def value_of(operand: Any) -> Value:
    """Return `read` of a tensor, and anything else as it is."""
    return read(operand) if isinstance(operand, Tensor) else operand


def is_faultable(storage: Storage) -> bool:
    """Return whether a write must be dropped if a run-time check has failed before it."""
    return storage.external and state.region is not None and state.region.fault is not None


def unless_faulted(old: Value, new: Value) -> Value:
    """Return `new`, or `old` once the running region has failed a check."""
    assert state.region is not None
    return keep_if_faulted_p(state.region.fault, old, new)


_PARTIAL = (views.window, views.diagonal, views.unfold, views.strided)


def _chain_for_write(name: str, tensor: Tensor, storage: Storage, is_fill: bool) -> Chain:
    layout, chain = tensor._layout, tensor._chain
    if not any(step.overlapping for step in chain):
        return chain
    if not is_fill and overlaps_itself(*layout.physical()):
        raise RuntimeError(
            f"{name}: the tensor written to (shape {layout.shape}, strides {layout.strides}) "
            "overlaps itself: several of its elements are one memory location. Call .clone() first."
        )
    return chains.restride(storage.layout, _without_repeats(layout) if is_fill else layout)


def check_write(tensor: Tensor, name: str) -> None:
    """Raise now if no values could be written to a tensor, so that several writes fail as one."""
    storage = locate(tensor)
    storage.check_writable(name, tensor._layout)
    _chain_for_write(name, tensor, storage, is_fill=False)


def _without_repeats(layout: Layout) -> Layout:
    shape = [n if stride else 1 for n, stride in zip(layout.shape, layout.strides, strict=True)]
    return layout.viewed(shape, layout.strides)


def write(
    tensor: Tensor, value: Value, name: str, *, is_guarded: bool = False, is_new: bool = False
) -> None:
    """Put a value or a number, which must broadcast to the tensor's shape, into the tensor.

    `is_guarded` says that the value equals the old one if a run-time check has failed, and `is_new`
    that no other tensor has its array.
    """
    atomic.within(atomic.lock, _write, tensor, value, name, is_guarded, is_new)


def overwrite(storage: Storage, kernel: Compiled, *operands: Value) -> None:
    """Give a storage the result of a kernel on its array, which the kernel may have taken."""
    start = lambda results: kernel.into(results, (storage.value, *operands))
    atomic.completed(start, functools.partial(storage.replace, owned=True))


def _write(tensor: Tensor, value: Value, name: str, is_guarded: bool, is_new: bool) -> None:
    storage, layout, gate = locate(tensor), tensor._layout, tensor._gate
    storage.check_writable(name, layout)
    is_fill = isinstance(value, NUMBER_TYPES)
    value = dtypes.fit_number(value, layout.dtype) if is_fill else shed(value)
    if 0 in layout.physical()[0]:
        return
    chain = _chain_for_write(name, tensor, storage, is_fill)
    shape = (
        layout.shape if chain is tensor._chain or not is_fill else _without_repeats(layout).shape
    )
    old = contents(storage)
    offsets = chains.state_of(chain)
    ungated = (gate is None or gate.history.value is None) and not is_conditional(storage)
    if chain and ungated and not layout.mapped and _is_eager(old, value, *offsets):
        if _is_needle(storage, layout, chain) and chain is tensor._chain:
            chain = chains.restride(storage.layout, layout, gather=True)
            offsets = chains.state_of(chain)
        donate = storage.can_donate and value is not old
        writer = chains.fused_writer(chains.structure_of(chain), shape, layout.dtype.dtype, donate)
        overwrite(storage, writer, value, *offsets)
        return
    if gate is None and ungated and _updates_in_place(storage, layout, chain, value):
        value = values.conform(value, shape, layout.dtype)
        update = lambda: storage.replace(chains.write_back(old, chain, value), owned=True)
        donation.offering(old if storage.owned else None, update, storage.replace)
        return
    if chain is tensor._chain and _is_traced_needle(storage, layout, chain):
        chain = chains.restride(storage.layout, layout, gather=True)
    storage.owned = False
    base = _through(gate, old)
    if is_fill and not chain:
        value = devices.full_at(devices.home_of(old), shape, value, layout.dtype)
    given, value = value, values.conform(value, shape, layout.dtype)
    if value is given and not (is_new or is_fill or innermost(value) is innermost(old)):
        value = unshared(value)
    if state.condition is not None and is_conditional(storage):
        value = conditions.select(state.condition.taken, value, chains.replay(base, chain))
    if is_faultable(storage) and not is_guarded:
        value = unless_faulted(chains.replay(base, chain), value)
    _store(name, tensor, storage, chains.write_back(base, chain, value), base, old)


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


def _is_needle(storage: Storage, layout: Layout, chain: Chain) -> bool:
    """Return whether a scatter by strides is far cheaper than running the inverses."""
    is_direct = len(chain) == 1 and chain[0].view is views.window
    is_small = layout.numel * 16 < storage.layout.numel
    return is_small and not is_direct and layout.strided and storage.can_donate


def _is_traced_needle(storage: Storage, layout: Layout, chain: Chain) -> bool:
    """Return whether a small write would make XLA copy the storage, if it ran the inverses."""
    base = storage.layout
    if len(chain) < 2 or not donation.is_large(base.nbytes) or not is_tracing():
        return False
    kinds = [step.view for step in chain if step.view not in (views.reshape, views.batch)]
    is_direct = not any(view in _PARTIAL for view in kinds[1:])
    is_flat = base.is_contiguous and layout.strided and layout.dtype is base.dtype
    if is_direct or not is_flat or state.recorder is not None or has_many_devices():
        return False
    count = math.prod(layout.physical()[0])
    return type(count) is int and 64 * count < base.numel


def _store(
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
