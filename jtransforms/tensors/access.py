"""Finds a tensor's storage, and reads its value by replaying its views."""

from __future__ import annotations

from typing import Any

from jtransforms.base import atomic
from jtransforms.base.shapes import check_size
from jtransforms.base.types import Value
from jtransforms.core import conditions, history
from jtransforms.core.batching import raise_escaped
from jtransforms.core.grad_mode import grad_mode
from jtransforms.core.primitive import Wrapper, is_concrete, shed
from jtransforms.core.state import state
from jtransforms.tensors import devices
from jtransforms.tensors.storage import Gate, Storage
from jtransforms.tensors.tensor import Tensor
from jtransforms.tensors.views import chain as chains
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


def through(gate: Gate | None, value: Value) -> Value:
    """Return a storage's value with the history that a gate lets through."""
    if gate is None:
        return value
    if gate.reverse_only:
        return history.detach(value, history.reverse_levels)
    written = contents(resolve(gate.history))
    return history.detach(value) if written is None else history.graft(value, written)


def is_eager(*operands: Value) -> bool:
    """Return whether a kernel on these operands would run at once."""
    return all(map(is_concrete, operands)) and not is_tracing()


def peek(tensor: Tensor) -> Value:
    """Return a tensor's value for immediate use. Unless it is dropped again, call `share`."""
    storage = locate(tensor)
    storage.reads += 1
    for level in state.levels:
        if storage in level.pinned:
            level.reached.setdefault(storage, []).append(tensor._layout)
    is_whole = not (tensor._chain or tensor._gate or tensor._lineage)
    value = contents(storage) if is_whole else _replayed(tensor, storage)
    condition = state.condition
    if condition is None or condition is storage.condition or not is_differentiated(value):
        return value
    with grad_mode(True, floor=0):  # no gradient leaves a branch for the examples that skip it
        return conditions.select(condition.taken, value, history.detach(value))


def is_differentiated(value: Value) -> bool:
    """Return whether reverse mode tracks a value: ours, or JAX's as far as one can tell."""
    test = history.may_be_tracked if state.region is None else history.is_tracked
    return test(value, history.reverse_levels)


def _whole(gate: Gate | None, storage: Storage) -> Value:
    value = through(gate, contents(storage))
    if gate is None or (leaf := gate.leaf) is None or not leaf.level.alive:
        return value
    return history.with_edge(value, leaf.level, (leaf, 0))


def _replayed(tensor: Tensor, storage: Storage) -> Value:
    if (lineage := tensor._lineage) is not None and not history.is_silenced():
        is_current = lineage.source is contents(storage)
        if is_current and (lineage.value is not None or lineage.region is state.region):
            return lineage.read(lambda: _whole(tensor._gate, storage))
        if storage is not tensor._storage:
            lineage.bypass()
    value, chain = _whole(tensor._gate, storage), tensor._chain
    if not chain:
        return value
    layout = tensor._layout
    if any(step.overlapping for step in chain):
        if layout.strided and type(layout.numel) is int and layout.numel < storage.layout.numel:
            chain = chains.restride(storage.layout, layout)  # spares the large view in between
        check_size("reading a view", layout.shape, layout.dtype)
    offsets = chains.state_of(chain)
    if len(chain) > 1 and not layout.mapped and is_eager(value, *offsets):
        reader = chains.fused_reader(chains.structure_of(chain))
        result = reader(value, *offsets)
        if state.kernel_log is not None:
            state.kernel_log.append((reader, (value, *offsets), result))
        return result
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
    home = locate(tensor).traced_home or devices.home_of(contents(locate(tensor)))
    return devices.home_of(read(tensor)) if tensor._chain and hasattr(home, "mesh") else home


def settled(tensor: Tensor, home: Any) -> Tensor:
    """Return a new tensor, put where `home_like` said that another is."""
    if home is not None:
        tensor._storage.settle_at(home)
    return tensor


def value_of(operand: Any) -> Value:
    """Return `read` of a tensor, and anything else as it is."""
    return read(operand) if isinstance(operand, Tensor) else operand
