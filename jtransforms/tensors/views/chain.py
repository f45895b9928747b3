"""Chains of views: how they grow, how a read replays them, and how a write runs them backwards."""

from __future__ import annotations

import functools
import itertools
import math
from collections.abc import Callable, Iterator
from typing import Any, TypeAlias

import jax
import numpy as np

from jtransforms.base.types import Shape, Value
from jtransforms.core import values
from jtransforms.core.primitive import Wrapper
from jtransforms.core.rebatch import remove_batch
from jtransforms.core.state import state
from jtransforms.tensors.layout import Layout, dense_layout, extent, memory_order, overlaps_itself
from jtransforms.tensors.views import kinds as views
from jtransforms.tensors.views.kernels import Cut, strided_p
from jtransforms.tensors.views.kinds import Step, View
from jtransforms.xla.compile import Compiled

Chain: TypeAlias = tuple[Step, ...]


def extend(chain: Chain, step: Step) -> Chain:
    """Add a step, merging it into the last one where the two make a single view."""
    if not chain or chain[-1].view is not step.view:
        return (*chain, step)
    last, view = chain[-1], step.view
    if view is views.reshape:
        return (*chain[:-1], step)
    if view is views.conj or view is views.neg:
        return chain[:-1]
    if view is views.permute:
        dims = tuple(last.static["dims"][dim] for dim in step.static["dims"])
        return chain[:-1] if dims == tuple(sorted(dims)) else (*chain[:-1], view(dims=dims))
    if view is views.window and all(type(start) is int for start in last.state + step.state):
        return (*chain[:-1], _merge_windows(last, step))
    return (*chain, step)


def _merge_windows(first: Step, second: Step) -> Step:
    merged = {cut.dim: (cut, at) for cut, at in zip(first.static["cuts"], first.state, strict=True)}
    dropped = [cut.dim for cut in first.static["cuts"] if cut.size is None]
    for cut, start in zip(second.static["cuts"], second.state, strict=True):
        dim = cut.dim
        for gone in dropped:
            dim += gone <= dim
        earlier, origin = merged.get(dim, (Cut(dim, 0), 0))
        step = earlier.step * cut.step if cut.size is not None and cut.size > 1 else 1
        merged[dim] = Cut(dim, cut.size, step), origin + start * earlier.step
    cuts, starts = zip(*(merged[dim] for dim in sorted(merged)), strict=True)
    output_index = first.output_index if second.output_index is None else second.output_index
    return Step(views.window, starts, {"cuts": cuts}, output_index=output_index)


def replay(base: Value, chain: Chain) -> Value:
    """Return the value of the view at the end of a chain."""
    for step in chain:
        base = step.view.forward(base, *step.state, **step.static)
    return base


def write_back(base: Value, chain: Chain, value: Value) -> Value:
    """Return the base in which the view at the end of a chain holds `value`."""
    bases = [base]
    for step in chain[:-1]:
        bases.append(replay(bases[-1], (step,)))
    for step in reversed(chain):
        if step.view.inverse is None:
            raise RuntimeError(f"cannot write through the view {step.view.name}: it has no inverse")
        value = step.view.inverse(bases.pop(), value, *step.state, **step.static)
    return value


def state_of(chain: Chain) -> list[Value]:
    """Return the state of all steps, in order."""
    return [offset for step in chain for offset in step.state]


def structure_of(chain: Chain) -> tuple[Any, ...]:
    """Return a chain without its state, as a cache key."""
    return tuple([step.structure() for step in chain])


def rebuild(structure: tuple[Any, ...], offsets: Iterator[Value]) -> Chain:
    """Undo `structure_of` and `state_of`."""
    return tuple(
        Step(view, tuple(next(offsets) for _ in range(count)), dict(static), overlapping)
        for view, count, static, overlapping in structure
    )


@functools.lru_cache(maxsize=4096)
def fused_reader(structure: tuple[Any, ...]) -> Callable[..., jax.Array]:
    """Compile `replay` of one structure, as a function of the base and the state."""

    def read_view(base: jax.Array, *offsets: Value) -> Value:
        return replay(base, rebuild(structure, iter(offsets)))

    return Compiled(read_view)


@functools.lru_cache(maxsize=4096)
def fused_writer(
    structure: tuple[Any, ...], shape: Shape, dtype: np.dtype[Any], donate: bool
) -> Compiled:
    """Compile `write_back` of one structure, which also broadcasts and converts the value."""

    def write_view(base: jax.Array, value: Value, *offsets: Value) -> Value:
        value = values.conform(value, shape, dtype)
        return write_back(base, rebuild(structure, iter(offsets)), value)

    return Compiled(write_view, donated=(0,) if donate else ())


def flattening(base: Layout) -> Chain:
    """Return the steps that list a storage's elements in memory order."""
    chain: Chain = () if base.is_contiguous else (views.permute(dims=memory_order(base.strides)),)
    return chain if len(base.shape) == 1 else (*chain, views.reshape(shape=(base.numel,)))


def _reinterpreting(base: Layout, layout: Layout) -> Chain:
    """Return the steps from a flat storage to the same bytes as the view's type."""
    old, new = base.dtype, layout.dtype
    if old is new:
        return ()
    count = base.numel * old.itemsize // new.itemsize
    if old.is_complex and new is old.to_real():
        return views.as_real(), views.reshape(shape=(count,))
    whole = views.window(0, cuts=(Cut(0, count * new.itemsize // old.itemsize),))
    if new.is_complex and old is new.to_real():
        return whole, views.reshape(shape=(count, 2)), views.as_complex()
    return whole, views.bitcast(dtype=new.dtype)


def _by_slices(count: int, offset: int, shape: Shape, strides: Shape) -> Chain | None:
    """Reach a strided part of a flat storage by reshaping and slicing, which beats a gather."""
    order = [dim for dim in memory_order(strides) if shape[dim] > 1]
    if 0 in shape or not order or not all(strides[dim] for dim in order):
        return None
    spacings = [strides[dim] for dim in order]
    if any(outer % inner for outer, inner in itertools.pairwise(spacings)):
        return None
    box = (shape[order[0]], *(a // b for a, b in itertools.pairwise([*spacings, 1])))
    lead = min(offset, count - math.prod(box))
    starts = [
        (offset - lead) // step % size for step, size in zip([*spacings, 1], box, strict=True)
    ]
    sizes = [*(shape[dim] for dim in order), 1]
    if lead < 0 or any(at + n > size for at, n, size in zip(starts, sizes, box, strict=True)):
        return None
    order += [dim for dim in range(len(shape)) if shape[dim] == 1]
    return (
        views.window(lead, cuts=(Cut(0, math.prod(box)),)),
        views.reshape(shape=box),
        views.window(*starts, cuts=tuple(itertools.starmap(Cut, enumerate(sizes)))),
        views.reshape(shape=tuple(shape[dim] for dim in order)),
        views.permute(dims=values.inverse_permutation(order)),
    )


def _spread_out(base: Value, *, strides: Shape) -> Value:
    blank = values.full((extent(base.shape, strides),), False, base.dtype)
    return views.strided.inverse(blank, base, 0, shape=base.shape, strides=strides)


def _spread_layout(base: Layout, *, strides: Shape) -> Layout:
    return dense_layout((extent(base.shape, strides),), base.dtype.dtype)


#: Shows a storage as the stretch of memory that it was copied from, with zeros in the gaps.
_spread = View("spread", _spread_out, _spread_layout)
_spread.inverse = lambda base, view, strides: strided_p(view, 0, shape=base.shape, strides=strides)


def restride(base: Layout, layout: Layout, *, gather: bool = False) -> Chain:
    """Return a chain that reaches `layout` by its strides alone, from a storage laid out as `base`.

    With `gather`, its cost is always that of the view, however large the storage.
    """
    if layout.spread is not None and layout.spread[0] == base.shape:
        step = _spread(strides=layout.spread[1])
        return step, *restride(step.layout_after(base), layout.but(strided=True, spread=None))
    if not layout.strided:
        raise RuntimeError(
            f"this needs the strides of a tensor of shape {layout.shape}, which do not describe its "
            "storage: it is a user-defined view, or a differentiated argument that overlaps itself. "
            "Call .clone() first."
        )
    shape, strides = layout.physical()
    offset, steps = views.offset_value(layout), None
    if type(offset) is int and not gather and state.recorder is None:  # a graph shows `as_strided`
        count = base.numel * base.dtype.itemsize // layout.dtype.itemsize
        steps = _by_slices(count, offset, shape, strides)
    if steps is None:
        if isinstance(offset, Wrapper):
            for level, _ in reversed(layout.mapped):
                offset = remove_batch(offset, level, 0)
        static = {"shape": shape, "strides": strides}
        steps = (Step(views.strided, (offset,), static, overlaps_itself(shape, strides)),)
    steps += tuple(views.batch(depth=level.depth, dim=0) for level, _ in layout.mapped)
    steps += (views.conj(),) * layout.conj + (views.neg(),) * layout.neg
    return flattening(base) + _reinterpreting(base, layout) + steps
