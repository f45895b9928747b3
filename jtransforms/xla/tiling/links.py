"""Along which axes a step can run in parts."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple, TypeAlias

from jax import lax

from jtransforms.base.types import Shape
from jtransforms.xla import steps
from jtransforms.xla.sealing import opened
from jtransforms.xla.steps import ELEMENTWISE, Node, Step


@dataclass(frozen=True, slots=True)
class Cut:
    """How an array falls into tiles: `axis` splits as `(outer, count, rest)`, and the middle numbers them."""

    axis: int
    outer: int
    count: int

    def of(self, shape: Shape) -> Shape:
        """Return the shape of a tile."""
        return _replaced(shape, self.axis, shape[self.axis] // self.count)


Cuts: TypeAlias = Sequence[Cut | None]


class Link(NamedTuple):
    """Says that `run` gives the tiles of a step's results from those of its operands.

    An operand without a cut is taken whole. A result without one is the sum of what the tiles give.
    """

    operands: Cuts
    results: Cuts
    run: Callable[[Sequence[Any]], Sequence[Any]]
    #: For a sum that does not start from zero, the operand that it starts from. `run` gets zeros for it.
    starts: dict[int, int] = {}  # noqa: RUF012


class _Axes(NamedTuple):
    """One axis of each operand and result, or `None`. The entries along them do not meet, except in a sum."""

    operands: Sequence[int | None]
    results: Sequence[int | None]
    #: The parameters that hold a size along it, with its place in them.
    sizes: dict[str, int | None] = {}  # noqa: RUF012
    starts: dict[int, int] = {}  # noqa: RUF012


def _replaced(items: Sequence[Any], place: int, item: Any) -> tuple[Any, ...]:
    return (*items[:place], item, *items[place + 1 :])


def _others(rank: int, named: Any) -> list[int]:
    return [axis for axis in range(rank) if axis not in named]


#: Primitives that keep the rank, and the parameter that names the axes along which they act.
_ALONG = {"rev": "dimensions", "concatenate": "dimension", "sort": "dimension", "split": "axis"}
_ALONG |= dict.fromkeys(("cumsum", "cumprod", "cummax", "cummin", "cumlogsumexp"), "axis")
_REDUCTIONS = ("reduce_sum", "reduce_prod", "reduce_max", "reduce_min", "reduce_or", "reduce_and")
_WINDOWS = ("reduce_window_sum", "reduce_window_max", "reduce_window_min", "select_and_scatter_add")
_SLICES = {"slice": "limit_indices", "dynamic_slice": "slice_sizes", "dynamic_update_slice": None}


def _is_untouched(step: Step, axis: int) -> bool:
    """Return whether a primitive that keeps the rank leaves an axis as it is."""
    name, params = step.name, step.eqn.params
    if name in _ALONG:
        named = params[_ALONG[name]]
        return axis not in (named if isinstance(named, tuple) else (named,))
    if name == "pad":
        return not any(params["padding_config"][axis])
    if name in _WINDOWS:
        keys = "window_dimensions", "window_strides", "base_dilation"
        return all(params[x][axis] == 1 for x in keys if x in params) and not any(
            params["padding"][axis]
        )
    if name in _SLICES:
        return len({x.shape[axis] for x in (*step.operands, *step.results) if x.shape}) == 1
    return name in ELEMENTWISE


def _product_axes(step: Step) -> Iterator[_Axes]:
    summed, batch = step.eqn.params["dimension_numbers"]
    left, right = (
        _others(len(x.shape), (*a, *b))
        for x, a, b in zip(step.operands, summed, batch, strict=True)
    )
    kept = [*zip(*batch, strict=True), *((x, None) for x in left), *((None, x) for x in right)]
    yield from (_Axes(pair, [place]) for place, pair in enumerate(kept))
    yield from (_Axes(pair, [None]) for pair in zip(*summed, strict=True))


def _convolution_axes(step: Step) -> Iterator[_Axes]:
    params = step.eqn.params
    x, w, y = params["dimension_numbers"]
    if params["batch_group_count"] > 1:
        return
    yield _Axes([x[0], None], [y[0]])
    if params["feature_group_count"] == 1:
        yield _Axes([x[1], w[1]], [None])
    else:
        yield _Axes([x[1], w[0]], [y[1]], {"feature_group_count": None})


def _gather_axes(step: Step) -> Iterator[_Axes]:
    numbers, sizes = step.eqn.params["dimension_numbers"], step.eqn.params["slice_sizes"]
    shape = step.operands[0].shape
    mates = dict(
        zip(numbers.start_indices_batching_dims, numbers.operand_batching_dims, strict=True)
    )
    for axis, place in enumerate(_others(len(step.results[0].shape), numbers.offset_dims)):
        yield _Axes([mates.get(axis), axis], [place])
    sliced = _others(len(shape), (*numbers.collapsed_slice_dims, *mates.values()))
    for axis, place in zip(sliced, numbers.offset_dims, strict=True):
        if axis not in numbers.start_index_map and sizes[axis] == shape[axis]:
            yield _Axes([axis, None], [place], {"slice_sizes": axis})


def _scatter_axes(step: Step) -> Iterator[_Axes]:
    numbers, (shape, _, rows) = (
        step.eqn.params["dimension_numbers"],
        (x.shape for x in step.operands),
    )
    mates = dict(
        zip(numbers.scatter_indices_batching_dims, numbers.operand_batching_dims, strict=True)
    )
    for axis, place in enumerate(_others(len(rows), numbers.update_window_dims)):
        if axis in mates:
            yield _Axes([mates[axis], axis, place], [mates[axis]])
        elif step.name == "scatter-add":
            yield _Axes([None, axis, place], [None], starts={0: 0})
    sliced = _others(len(shape), (*numbers.inserted_window_dims, *mates.values()))
    for axis, place in zip(sliced, numbers.update_window_dims, strict=True):
        if axis not in numbers.scatter_dims_to_operand_dims and rows[place] == shape[axis]:
            yield _Axes([axis, None, place], [axis])


def _spreading_axes(step: Step) -> Iterator[_Axes]:
    params, shape = step.eqn.params, step.results[0].shape
    sources = {new: old for old, new in enumerate(params.get("broadcast_dimensions", ()))}
    for axis in _others(len(shape), [params.get("dimension")]):
        is_kept = axis in sources and step.operands[0].shape[sources[axis]] == shape[axis]
        yield _Axes(
            [sources[axis] if is_kept else None for _ in step.operands], [axis], {"shape": axis}
        )


_FAMILIES = {
    "broadcast_in_dim": _spreading_axes,
    "iota": _spreading_axes,
    "dot_general": _product_axes,
    "conv_general_dilated": _convolution_axes,
    "gather": _gather_axes,
    "scatter": _scatter_axes,
    "scatter-add": _scatter_axes,
}


def _axes(step: Step) -> Iterator[_Axes]:
    name, params, shape = step.name, step.eqn.params, step.results[0].shape
    if name in _FAMILIES:
        yield from _FAMILIES[name](step)
    elif name == "transpose":
        yield from (_Axes([old], [new]) for new, old in enumerate(params["permutation"]))
    elif name in (*_REDUCTIONS, "argmax", "argmin", "squeeze"):
        dropped = params["dimensions" if name == "squeeze" else "axes"]
        kept = _others(len(step.operands[0].shape), dropped)
        yield from (_Axes([old], [new]) for new, old in enumerate(kept))
        yield from (_Axes([old], [None]) for old in dropped if name == "reduce_sum")
    elif name == "stack":
        for old, new in enumerate(_others(len(shape), [params["axis"]])):
            yield _Axes([old] * len(step.operands), [new])
    else:
        for axis in filter(functools.partial(_is_untouched, step), range(len(shape))):
            given = [
                axis if x.shape[axis : axis + 1] == (shape[axis],) else None for x in step.operands
            ]
            key = _SLICES.get(name)
            yield _Axes(given, [axis] * len(step.results), {key: axis} if key else {})


def _bound(step: Step, **params: Any) -> Callable[[Sequence[Any]], Sequence[Any]]:
    return lambda operands: steps.bind(step.eqn.replace(params=step.eqn.params | params), operands)


def _by_axes(step: Step, place: int, cut: Cut) -> Link | None:
    found = (x for x in _axes(step) if (*x.operands, *x.results)[place] == cut.axis)
    if (axes := next(found, None)) is None:
        return None
    params = {}
    for key, at in axes.sizes.items():
        old = step.eqn.params[key]
        if at is None and old % (cut.outer * cut.count):
            return None
        params[key] = old // cut.count if at is None else _replaced(old, at, old[at] // cut.count)
    operands, results = (
        [None if axis is None else replace(cut, axis=axis) for axis in side] for side in axes[:2]
    )
    return Link(operands, results, _bound(step, **params), axes.starts)


def _reshaping(step: Step, place: int, cut: Cut) -> Link | None:
    """A reshape keeps the tiles if the factor that counts them falls inside one axis."""
    own, other = (step.operands[0].shape, step.results[0].shape)[:: -1 if place else 1]
    before = math.prod(own[: cut.axis]) * cut.outer
    for axis in range(len(other)):
        outer, rest = divmod(before, math.prod(other[:axis]))
        if outer and not rest and other[axis] % (outer * cut.count) == 0:
            old, new = (cut, Cut(axis, outer, cut.count))[:: -1 if place else 1]
            return Link([old], [new], _bound(step, new_sizes=new.of(step.results[0].shape)))
    return None


def _scanned(step: Step, body: Callable[..., Sequence[Any]], length: int, operands: Any) -> Any:
    shared, carried = steps.scan_parts(step)

    def advance(carry: Any, xs: Any) -> Any:
        results = body(*operands[:shared], *carry, *xs)
        return list(results[:carried]), list(results[carried:])

    first, xs = operands[shared : shared + carried], operands[shared + carried :]
    options = {key: step.eqn.params[key] for key in ("reverse", "unroll")}
    last, stacks = lax.scan(advance, list(first), list(xs), length, **options)
    return [*last, *stacks]


def _along_loop(step: Step, cut: Cut) -> Link | None:
    """A loop runs in parts along its steps if it only adds to what it carries."""
    (shared, carried), (body,) = steps.scan_parts(step), steps.bodies(step.eqn)
    inputs, listed, outputs = steps.flatten(body, opened)
    uses = [*outputs, *(node for each in listed for node in each.operands)]
    for old, new in zip(inputs[shared:], outputs[:carried], strict=False):
        if steps.added(old, new) is old or uses.count(old) + uses.count(new) > 2:
            return None
    whole = shared + carried
    evaluate = functools.partial(steps.evaluate, inputs, listed, outputs)
    return Link(
        [None] * whole + [cut] * (len(inputs) - whole),
        [None] * carried + [cut] * (len(outputs) - carried),
        functools.partial(_scanned, step, evaluate, step.eqn.params["length"] // cut.count),
        {place: shared + place for place in range(carried)},
    )


def _across_loop(step: Step, given: Cuts) -> Link | None:
    """A loop runs in parts along another axis if all of its body does."""
    (shared, carried), (body,) = steps.scan_parts(step), steps.bodies(step.eqn)
    inputs, listed, outputs = steps.flatten(body, opened)
    cuts = {
        node: replace(cut, axis=cut.axis - (place >= shared + carried))
        for place, (node, cut) in enumerate(zip(inputs, given, strict=False))
        if cut is not None
    }
    if any(cut.axis < 0 for cut in cuts.values()):
        return None
    ties = list(zip(inputs[shared:], outputs[:carried], strict=False))
    links: dict[Step, Link] = {}
    size = 0
    while size < (size := len(cuts) + len(links)):
        for each in listed:
            nodes = [*each.operands, *each.results]
            if each in links or cuts.keys().isdisjoint(nodes):
                continue
            if (found := link(each, [*map(cuts.get, nodes)])) is None or None in found.results:
                return None
            links[each], pairs = found, zip(nodes, (*found.operands, *found.results), strict=True)
            cuts = {node: x for node, x in pairs if x is not None} | cuts
        cuts = {a: cuts[b] for tie in ties for a, b in (tie, tie[::-1]) if b in cuts} | cuts
    is_whole = all(
        [*map(cuts.get, (*each.operands, *each.results))] == [*x.operands, *x.results]
        for each, x in links.items()
    )
    is_whole &= all(cuts.get(old) == cuts.get(new) for old, new in ties)
    if (
        not is_whole
        or any(x.known is not None for x in cuts)
        or not all(x in cuts for x in outputs)
    ):
        return None

    def outside(nodes: list[Node], stacked: int) -> Cuts:
        pairs = enumerate(map(cuts.get, nodes))
        return [x and replace(x, axis=x.axis + (at >= stacked)) for at, x in pairs]

    def compute(each: Step, read: Callable[[Node], Any]) -> Sequence[Any]:
        return (links[each].run if each in links else _bound(each))([*map(read, each.operands)])

    evaluate = lambda *arrays: steps.run(inputs, listed, outputs, arrays, compute)
    run = functools.partial(_scanned, step, evaluate, step.eqn.params["length"])
    return Link(outside(inputs, shared + carried), outside(outputs, carried), run)


def link(step: Step, given: Cuts) -> Link | None:
    """Return how a step runs on tiles, from the known cuts of its operands and then of its results."""
    place, cut = next(((i, x) for i, x in enumerate(given) if x is not None), (0, None))
    if cut is None or not step.results:
        return None
    if step.name == "reshape":
        is_plain = step.eqn.params["dimensions"] is None and step.results[0].size
        return _reshaping(step, place, cut) if is_plain else None
    if step.name == "optimization_barrier":
        cuts = given[: len(step.operands)]
        return None if None in cuts else Link(cuts, cuts, _bound(step))
    if step.name != "scan":
        found = _by_axes(step, place, cut)
    elif place >= len(step.operands):
        return None
    elif place >= sum(steps.scan_parts(step)) and cut.axis == 0:
        found = _along_loop(step, cut)
    else:
        found = _across_loop(step, given)
    pairs = zip(step.results, found.results if found else (), strict=False)
    return None if any(x is None and node.aval.dtype == bool for node, x in pairs) else found
