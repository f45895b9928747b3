"""`ViewFunc`: a chain of views as an object that users can inspect, edit and replay."""

from __future__ import annotations

import math
import operator
from collections.abc import Iterator, Sequence
from typing import Any, NoReturn

from jtransforms.base import dtypes
from jtransforms.base.types import Size, Value
from jtransforms.core import checks, values
from jtransforms.core.errors import api_boundary
from jtransforms.tensors import access, viewing
from jtransforms.tensors.convert import to_tensor
from jtransforms.tensors.layout import Layout, dense_layout, extent
from jtransforms.tensors.tensor import Tensor, wrap
from jtransforms.tensors.views import chain as chains
from jtransforms.tensors.views import kinds as views
from jtransforms.tensors.views.chain import Chain
from jtransforms.tensors.views.kernels import Cut
from jtransforms.tensors.views.kinds import Step

#: The static arguments that hold sizes, for each view that has some.
_SIZES = {
    views.reshape: ("shape",),
    views.expand: ("shape",),
    views.strided: ("shape", "strides"),
}


def _is_tensor(entry: Value) -> bool:
    return hasattr(entry, "shape")


def _symints(step: Step) -> list[int]:
    if step.view is not views.window:
        sizes = [n for name in _SIZES.get(step.view, ()) for n in step.static[name]]
        return sizes + [entry for entry in step.state if type(entry) is int]
    found: list[int] = []
    for cut, start in zip(step.static["cuts"], step.state, strict=True):
        if _is_tensor(start):
            found += [] if cut.size is None else [cut.size]
        else:
            found += [start] if cut.size is None else [start, start + cut.span, cut.step]
    return found


def _edited(step: Step, symints: Iterator[int], tensors: Iterator[Value]) -> Step:
    """Undo `_symints`, and replace the tensors."""
    static, state = dict(step.static), []
    for name in _SIZES.get(step.view, ()):
        static[name] = tuple(next(symints) for _ in static[name])
    cuts = list(static["cuts"]) if step.view is views.window else []
    for position, old in enumerate(step.state):
        state.append(
            next(tensors) if _is_tensor(old) else next(symints) if type(old) is int else old
        )
        if cuts and cuts[position].size is not None:
            cuts[position] = _edited_cut(cuts[position], state[-1], symints)
            static["cuts"] = tuple(cuts)
    return Step(step.view, tuple(state), static, output_index=step.output_index)


def _edited_cut(cut: Cut, start: Value, symints: Iterator[int]) -> Cut:
    if _is_tensor(start):
        return cut._replace(size=next(symints))
    end, step = next(symints), next(symints)
    if step < 1 or end < start:
        raise ValueError(
            f"ViewFunc: the slice {start}:{end}:{step} needs start <= end and a positive step"
        )
    return Cut(cut.dim, len(range(start, end, step)), step)


def _misfit(step: Step, layout: Layout, error: type[Exception] = RuntimeError) -> NoReturn:
    raise error(
        f"ViewFunc: {_describe(step)} is out of range for a tensor of shape {layout.shape} and "
        f"strides {layout.strides}"
    )


def _check_start(step: Step, layout: Layout, start: Value, last: int) -> None:
    if _is_tensor(start):
        message = f"ViewFunc: start {{}} is out of range for a tensor of shape {layout.shape}"
        checks.check(start, lambda at: (at < 0) | (at > last), IndexError, message)
    if last < 0 or (not _is_tensor(start) and not 0 <= start <= last):
        _misfit(step, layout, IndexError)


def _check_fits(step: Step, layout: Layout) -> None:
    """Make the checks that the view's operator made when the step was first taken."""
    view, static, shape = step.view, step.static, layout.shape
    fits = all(n >= 0 for name in _SIZES.get(view, ()) for n in static[name])
    if view is views.window:
        for cut, start in zip(static["cuts"], step.state, strict=True):
            if cut.dim >= len(shape) or (cut.size or 0) < 0:
                _misfit(step, layout, IndexError)
            _check_start(step, layout, start, shape[cut.dim] - cut.span)
    elif view is views.reshape:
        fits = fits and math.prod(static["shape"]) == layout.numel
    elif view is views.expand:
        sizes = zip(reversed(shape), reversed(static["shape"]), strict=False)
        fits = fits and len(shape) <= len(static["shape"]) and all(a in (1, b) for a, b in sizes)
    elif view is views.permute:
        fits = len(static["dims"]) == len(shape)
    elif view is views.diagonal:
        fits = max(static["dim1"], static["dim2"]) < len(shape)
    elif view is views.unfold:
        fits = static["dim"] < len(shape) and static["size"] <= shape[static["dim"]]
    elif view is views.strided:
        fits = fits and len(shape) == 1 and layout.is_contiguous
        if fits and (span := extent(static["shape"], static["strides"])):
            _check_start(step, layout, step.state[0], layout.numel - span)
    if not fits:
        _misfit(step, layout)


def _copy(step: Step) -> Step:
    """A step notes whether it overlaps, which depends on the base: each replay needs its own."""
    return Step(step.view, step.state, step.static, output_index=step.output_index)


def _layout_after(layout: Layout, steps: Chain) -> Layout:
    for step in steps:
        _check_fits(step, layout)
        layout = _copy(step).layout_after(layout)
    return layout


def _describe(step: Step) -> str:
    state = ["<tensor>" if _is_tensor(entry) else repr(entry) for entry in step.state]
    if step.view is not views.window:
        static = [f"{name}={value!r}" for name, value in step.static.items()]
        return f"{step.view.name}({', '.join(state + static)})"
    parts = []
    for cut, start, text in zip(step.static["cuts"], step.state, state, strict=True):
        if cut.size is None:
            parts.append(f"select({cut.dim}, {text})")
        elif _is_tensor(start):
            parts.append(f"narrow({cut.dim}, {text}, {cut.size})")
        else:
            parts.append(f"slice({cut.dim}, {start}, {start + cut.span}, {cut.step})")
    return ".".join(parts)


class ViewFunc:
    """The views that lead from a base to one of its views. Get one from `Tensor.view_func()`.

    It is immutable, and holds no reference to the base. Its state is that of the primitive views,
    with neighbours of one kind merged. The symints are the sizes of `view` and `expand`; the index
    of a `select`; the start, end and step of a slice; the length of a `narrow` that starts at a
    tensor; and the sizes, strides and offset of a strided gather. The tensors are the indices and
    starts that are traced or batched. Dimensions and dtypes cannot be replaced.
    """

    __slots__ = ("_base", "_steps")

    def __init__(self, base: Layout, steps: Chain) -> None:
        self._base, self._steps = base, steps

    def __repr__(self) -> str:
        return f"ViewFunc({'.'.join(['base', *map(_describe, self._steps)])})"

    @property
    def base_shape(self) -> Size:
        """The shape of the bases that this can be replayed on."""
        return Size(self._base.shape)

    @property
    def output_index(self) -> int | None:
        """Which output of the last `split`, `unbind` or the like this is, if there was one."""
        indices = [step.output_index for step in self._steps if step.output_index is not None]
        return indices[-1] if indices else None

    @api_boundary
    def __call__(self, base: Tensor) -> Tensor:
        """Return the same view of another base, which it aliases."""
        base = to_tensor(base)
        if base.shape != self._base.shape:
            raise RuntimeError(
                f"ViewFunc: expected a base of shape {self._base.shape}, got {tuple(base.shape)}. "
                "Use clone_and_set(base_shape=...) to adapt it."
            )
        _layout_after(base._layout, self._steps)
        return viewing.view_of(base, *map(_copy, self._steps))

    def get_symints(self) -> list[int]:
        """Return the integers that can be replaced, from the first view to the last."""
        return [symint for step in self._steps for symint in _symints(step)]

    def get_tensors(self) -> list[Tensor]:
        """Return copies of the tensors that can be replaced, from the first view to the last."""
        return [wrap(entry) for entry in chains.state_of(self._steps) if _is_tensor(entry)]

    def num_symints(self) -> int:
        """Return the length of `get_symints()`."""
        return len(self.get_symints())

    def num_tensors(self) -> int:
        """Return the length of `get_tensors()`."""
        return len(self.get_tensors())

    @api_boundary
    def clone_and_set(
        self,
        symints: Sequence[int] | None = None,
        tensors: Sequence[Tensor] | None = None,
        *,
        base_shape: Sequence[int] | None = None,
    ) -> ViewFunc:
        """Return a copy with other symints, other tensors, or for bases of another shape."""
        old = self.get_tensors()
        symints = self.get_symints() if symints is None else list(map(operator.index, symints))
        tensors = old if tensors is None else list(map(to_tensor, tensors))
        counts = {
            "symints": (self.num_symints(), len(symints)),
            "tensors": (len(old), len(tensors)),
        }
        for what, (expected, given) in counts.items():
            if given != expected:
                raise ValueError(f"clone_and_set: {self!r} has {expected} {what}, but got {given}")
        state = iter(symints), iter(list(map(_replacement, old, tensors)))
        steps = tuple(_edited(step, *state) for step in self._steps)
        base = self._base
        if base_shape is not None:
            base = dense_layout(tuple(base_shape), base.dtype.dtype)
        _layout_after(base, steps)
        return ViewFunc(base, steps)

    def then(self, other: ViewFunc) -> ViewFunc:
        """Return the chain that applies this first and `other` second. Their state is joined."""
        shape = _layout_after(self._base, self._steps).shape
        if shape != other._base.shape:
            raise RuntimeError(
                f"then: {self!r} gives shape {shape}, but {other!r} takes {other._base.shape}"
            )
        return ViewFunc(self._base, self._steps + other._steps)


def _replacement(old: Tensor, new: Any) -> Value:
    is_lossy = new.dtype.category != old.dtype.category and old.dtype.category < dtypes.FLOATING
    if new.shape != old.shape or is_lossy:
        raise ValueError(
            f"clone_and_set: expected a tensor of shape {tuple(old.shape)} and type {old.dtype}, got "
            f"{tuple(new.shape)} and {new.dtype}"
        )
    return values.cast(access.read(new), old.dtype)


def view_func_of(view: Tensor) -> ViewFunc | None:
    """Return the way from `view._base` to `view`, or `None` for a tensor that is no view."""
    base = view._base
    if base is None:
        return None
    access.settle(view)
    access.settle(base)
    own = base._chain
    if view._storage is base._storage and view._chain[: len(own)] == own:
        return ViewFunc(base._layout, view._chain[len(own) :])
    # The base is no longer, or never was, the start of the chain. The strides still relate the two.
    start, layout = base._layout, view._layout
    offset = layout.offset * layout.dtype.itemsize - start.offset * start.dtype.itemsize
    end = offset + extent(layout.shape, layout.strides) * layout.dtype.itemsize
    is_simple = start.is_dense and start.strided and not (start.conj or start.neg)
    is_static = not (start.shifts or start.mapped or layout.shifts or layout.mapped)
    is_inside = offset >= 0 and end <= start.numel * start.dtype.itemsize
    if not (view._storage is base._storage and is_simple and is_static and is_inside):
        raise RuntimeError(
            f"view_func: a view of shape {layout.shape} cannot be reached from its base, which now "
            f"has shape {start.shape} and strides {start.strides}. Take the view of a clone."
        )
    return ViewFunc(
        start, chains.restride(start, layout.but(offset=offset // layout.dtype.itemsize))
    )
