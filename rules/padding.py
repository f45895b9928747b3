"""How JAX's primitives run on padded arrays. All kernels are made of these."""

from __future__ import annotations

import itertools
import math
import operator
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.custom_derivatives import SymbolicZero

from jtransforms.base.subsets import chosen, merged
from jtransforms.tensors.layout import dense_strides
from jtransforms.xla import steps
from jtransforms.xla.padding import KEEP_APART, RULES, Call, Rule, run_padded
from jtransforms.xla.sizes import (
    Sizes,
    is_static,
    is_symbolic,
    kept,
    positions,
    reshape_keeps_padding,
    resized,
)


def _rule(names: str, keeps_apart: bool = False) -> Callable[[Rule], Rule]:
    def register(rule: Rule) -> Rule:
        RULES.update(dict.fromkeys(names.split(), rule))
        KEEP_APART.update(names.split() if keeps_apart else ())
        return rule

    return register


def _is_inexact(x: Any) -> bool:
    return jnp.issubdtype(jnp.result_type(x), jnp.inexact)


# Steps that keep entries apart.


@_rule(
    " ".join(steps.ELEMENTWISE),
    keeps_apart=True,
)
def _elementwise(call: Call) -> Sequence[Any]:
    def spread(x: Any, shape: Any) -> Any:
        if shape == call.shape or not (isinstance(x, jax.core.Tracer) and _is_inexact(x)):
            return x
        return call.sizes.filled(jnp.broadcast_to(x, call.sizes.padded(call.shape)), call.shape)

    return call.bind(*map(spread, call.operands, call.shapes))


@_rule("broadcast_in_dim iota stack unstack")
@_rule("transpose squeeze bitcast_convert_type optimization_barrier", keeps_apart=True)
def _as_it_is(call: Call) -> Sequence[Any]:
    return call.bind(*call.operands)


@_rule("dim_as_value")
def _size(call: Call) -> Sequence[Any]:
    aval: Any = call.eqn.outvars[0].aval
    return [lax.convert_element_type(call.sizes.value(call.params["dim"]), aval.dtype)]


@_rule(
    "cholesky eig eigh geqrf householder_product lu lu_pivots_to_permutation qr svd triangular_solve"
)
def _matrices(call: Call) -> Sequence[Any]:
    is_vector = call.eqn.primitive.name == "lu_pivots_to_permutation"
    call.need(is_static(call.shapes[0][-1 if is_vector else -2 :]))
    return call.bind(*map(call.filled, range(len(call.operands))))


@_rule("fft")
def _fourier(call: Call) -> Sequence[Any]:
    call.need(is_static(call.params["fft_lengths"]))
    return call.bind(*call.operands)


# Steps that combine entries, for which the padding is made neutral.


def _neutral(name: str, dtype: Any) -> Any:
    if any(word in name for word in ("max", "min", "logsumexp", "top_k")):
        if dtype == np.bool_:
            return "min" in name
        ends = (-math.inf, math.inf)
        if jnp.issubdtype(dtype, jnp.integer):
            ends = jnp.iinfo(dtype).min, jnp.iinfo(dtype).max
        return np.asarray(ends["min" in name], dtype)
    return ~np.zeros((), dtype) if name == "reduce_and" else int("prod" in name)


@_rule(
    """argmax argmin dot_general reduce_and reduce_max reduce_min reduce_or reduce_prod reduce_sum
    reduce_xor top_k"""
)
def _reduction(call: Call) -> Sequence[Any]:
    call.need(not is_symbolic(call.params.get("k")))
    neutral = _neutral(call.eqn.primitive.name, call.operands[0].dtype)
    return call.bind(*(call.filled(i, neutral) for i in range(len(call.operands))))


@_rule("cumlogsumexp cummax cummin cumprod cumsum")
def _scan_along(call: Call) -> Sequence[Any]:
    return _reduction(call) if call.params["reverse"] else call.bind(call.filled(0))


@_rule("reduce")
def _reduction_from(call: Call) -> Sequence[Any]:
    count = len(call.operands) // 2
    starts = call.operands[count:]
    return call.bind(*itertools.starmap(call.filled, enumerate(starts)), *starts)


def _need_fixed_windows(call: Call, window: Any) -> None:
    call.need(is_static(window) and is_static([before for before, _ in call.params["padding"]]))


@_rule("reduce_window reduce_window_max reduce_window_min reduce_window_sum")
def _windows(call: Call) -> Sequence[Any]:
    _need_fixed_windows(call, (*call.params["window_dimensions"], *call.params["window_strides"]))
    return _reduction_from(call) if "jaxpr" in call.params else _reduction(call)


@_rule("conv_general_dilated")
def _convolution(call: Call) -> Sequence[Any]:
    batch, features, *_ = call.params["dimension_numbers"].lhs_spec
    _need_fixed_windows(call, (*call.shapes[1], call.shapes[0][features]))
    call.need(call.params["batch_group_count"] == 1 or not is_symbolic(call.shapes[0][batch]))
    return call.bind(call.filled(0), call.operands[1])


@_rule("sort")
def _sort(call: Call) -> Sequence[Any]:
    if not is_symbolic(call.shape[call.params["dimension"]]):
        return call.bind(*call.operands)
    is_padding = ~call.sizes.real(call.shape)
    return call.bind(is_padding, *call.operands, num_keys=call.params["num_keys"] + 1)[1:]


# Steps that move entries, to places that depend on the lengths.


def _from(x: Any, axis: int, start: Any, count: int, step: int = 1) -> Any:
    """Return `count` entries of an axis from any `start`. Those beyond its ends are arbitrary."""
    size = x.shape[axis]
    if not size or not count:
        return resized(x, (*x.shape[:axis], count, *x.shape[axis + 1 :]))
    if step != 1:
        return jnp.take(x, start + step * jnp.arange(count), axis, mode="clip")
    is_known = isinstance(start, int)
    margins = (-start, start + count - size, 0) if is_known else (count, count, 0)
    changes = [margins if each == axis else (0, 0, 0) for each in range(x.ndim)]
    x = lax.pad(x, jnp.zeros((), x.dtype), changes)
    if is_known:
        return x
    return lax.dynamic_slice_in_dim(x, start + count, count, axis, allow_negative_indices=False)


def _box(call: Call, x: Any, shape: Any, starts: Any, steps: Any = None) -> Any:
    for axis, (start, count) in enumerate(zip(starts, call.sizes.padded(shape), strict=True)):
        x = _from(x, axis, call.sizes.value(start), count, steps[axis] if steps else 1)
    return x


@_rule("slice")
def _slice(call: Call) -> Sequence[Any]:
    starts, strides = call.params["start_indices"], call.params["strides"]
    call.need(is_static(strides or ()))
    return [_box(call, call.operands[0], call.shape, starts, strides)]


def _corner(call: Call, starts: Sequence[Any], part: Any) -> list[Any]:
    """Move a box inside the real entries, as XLA moves one inside an array."""
    return [
        0 if size == taken else jnp.clip(start, 0, call.sizes.value(size - taken))
        for start, size, taken in zip(starts, call.shapes[0], part, strict=True)
    ]


@_rule("dynamic_slice")
def _dynamic_slice(call: Call) -> Sequence[Any]:
    x, *starts = call.operands
    return [_box(call, x, call.shape, _corner(call, starts, call.shape))]


def _placed(call: Call, base: Any, part: Any, shape: Any, starts: Sequence[Any]) -> Any:
    """Return `base` with the real entries of a part, whose symbolic shape is given, from `starts` on."""
    inside = jnp.ones(base.shape, bool)
    for axis, (start, size) in enumerate(zip(starts, shape, strict=True)):
        part = _from(part, axis, -start, base.shape[axis])
        at = positions(base.shape, axis) - start
        inside &= (at >= 0) & (at < call.sizes.value(size))
    return kept(inside, part, base)


@_rule("dynamic_update_slice")
def _dynamic_update(call: Call) -> Sequence[Any]:
    base, part, *starts = call.operands
    return [_placed(call, base, part, call.shapes[1], _corner(call, starts, call.shapes[1]))]


@_rule("pad")
def _pad(call: Call) -> Sequence[Any]:
    (x, filler), config = call.operands, call.params["padding_config"]
    gaps = [gap for _, _, gap in config]
    call.need(is_static(gaps))
    x = lax.pad(x, filler, [(0, 0, gap) for gap in gaps])
    shape = [size + gap * (size - 1) for size, gap in zip(call.shapes[0], gaps, strict=True)]
    base = jnp.broadcast_to(filler, call.sizes.padded(call.shape))
    return [_placed(call, base, x, shape, [call.sizes.value(before) for before, _, _ in config])]


def _corners(shapes: Sequence[Any], axis: int) -> list[list[Any]]:
    """Return where each of some parts begins, if they follow each other along an axis."""
    offsets = itertools.accumulate([shape[axis] for shape in shapes[:-1]], initial=0)
    return [[at if each == axis else 0 for each in range(len(shapes[0]))] for at in offsets]


@_rule("concatenate")
def _concatenate(call: Call) -> Sequence[Any]:
    axis = call.params["dimension"]
    if is_static([shape[axis] for shape in call.shapes[:-1]]):
        return call.bind(*call.operands)
    whole = jnp.zeros(call.sizes.padded(call.shape), call.operands[0].dtype)
    for part, shape, at in zip(
        call.operands, call.shapes, _corners(call.shapes, axis), strict=True
    ):
        whole = _placed(call, whole, part, shape, [*map(call.sizes.value, at)])
    return [whole]


@_rule("split")
def _split(call: Call) -> Sequence[Any]:
    shapes: list[Any] = [var.aval.shape for var in call.eqn.outvars]  # type: ignore[attr-defined]
    corners = _corners(shapes, call.params["axis"])
    return [_box(call, call.operands[0], *part) for part in zip(shapes, corners, strict=True)]


@_rule("rev")
def _reverse(call: Call) -> Sequence[Any]:
    (x,) = call.bind(*call.operands)
    for axis in call.params["dimensions"]:
        x = _from(x, axis, x.shape[axis] - call.sizes.value(call.shape[axis]), x.shape[axis])
    return [x]


def _reshaped(sizes: Sizes, x: Any, old: Any, new: Any) -> Any:
    shape = sizes.padded(new)
    if not x.size or (reshape_keeps_padding(old, new) and x.size == math.prod(shape)):
        return x.reshape(shape) if x.size else jnp.zeros(shape, x.dtype)
    rank = jnp.zeros(shape, jnp.int64)
    for axis, size in enumerate(new):
        rank = rank * sizes.value(size) + positions(shape, axis)
    place = jnp.zeros_like(rank)
    for size, stride in zip(old[::-1], dense_strides(x.shape)[::-1], strict=True):
        rank, at = jnp.divmod(rank, jnp.maximum(sizes.value(size), 1))
        place += at * stride
    return jnp.take(x.ravel(), place, mode="clip")


@_rule("reshape")
def _reshape(call: Call) -> Sequence[Any]:
    order = call.params["dimensions"] or range(len(call.shapes[0]))
    old = [call.shapes[0][axis] for axis in order]
    return [_reshaped(call.sizes, jnp.transpose(call.operands[0], order), old, call.shape)]


@_rule("tile")
def _tile(call: Call) -> Sequence[Any]:
    (x,) = call.operands
    for axis, (old, new) in enumerate(zip(call.shapes[0], call.shape, strict=True)):
        if old != new:
            places = jnp.arange(call.sizes.capacity(new)) % jnp.maximum(call.sizes.value(old), 1)
            x = jnp.take(x, places, axis, mode="clip")
    return [x]


@_rule("random_bits")
def _random_bits(call: Call) -> Sequence[Any]:
    """Each entry gets the bits that it would get without padding."""
    call.need(not call.shapes[0])
    (flat,) = call.bind(*call.operands, shape=(math.prod(call.sizes.padded(call.shape)),))
    return [_reshaped(call.sizes, flat, (math.prod(call.shape),), call.shape)]


# Steps at indices.


def _bounded(call: Call, axes: Sequence[int], window: Sequence[Any]) -> Any:
    """Return the indices, with those that reach into the padding clipped or sent out of range."""
    indices, shape = call.operands[1].astype(jnp.int64), call.shapes[0]
    call.need(bool(axes))
    last = jnp.stack([jnp.int64(call.sizes.value(shape[axis] - window[axis])) for axis in axes])
    if call.params["mode"] == lax.GatherScatterMode.FILL_OR_DROP:
        return jnp.where(indices > last, -1, indices)
    return jnp.clip(indices, 0, jnp.maximum(last, 0))


@_rule("gather")
def _gather(call: Call) -> Sequence[Any]:
    axes, window = call.params["dimension_numbers"].start_index_map, call.params["slice_sizes"]
    x, indices = call.operands[0], call.sizes.filled(_bounded(call, axes, window), call.shapes[1])
    # The padding of a slice may reach past the end, where XLA would move the slice back.
    room = [
        size + call.sizes.capacity(taken) * (axis in axes and is_symbolic(taken) and taken != whole)
        for axis, (size, taken, whole) in enumerate(
            zip(x.shape, window, call.shapes[0], strict=True)
        )
    ]
    return call.bind(
        resized(x, tuple(room)), indices, unique_indices=False, indices_are_sorted=False
    )


@_rule("scatter scatter-add scatter-max scatter-min scatter-mul scatter-sub")
def _scatter(call: Call) -> Sequence[Any]:
    numbers, shape = call.params["dimension_numbers"], call.shapes[0]
    single = (*numbers.inserted_window_dims, *numbers.operand_batching_dims)
    spans = (call.shapes[2][axis] for axis in numbers.update_window_dims)
    window = [1 if axis in single else next(spans) for axis in range(len(shape))]
    call.need(all(a == b or not is_symbolic(a) for a, b in zip(window, shape, strict=True)))
    indices = _bounded(call, numbers.scatter_dims_to_operand_dims, window)
    return call.bind(
        call.filled(0),
        call.sizes.filled(indices, call.shapes[1], -1),
        call.filled(2),
        indices_are_sorted=False,
        mode=lax.GatherScatterMode.FILL_OR_DROP,
    )


# Steps that hold jaxprs.


@_rule("cond")
def _cond(call: Call) -> Sequence[Any]:
    index, *operands = call.operands
    sides = [
        lambda xs, body=body: run_padded(body, call.sizes, xs) for body in call.params["branches"]
    ]
    results: Sequence[Any] = lax.switch(index, sides, operands)
    return results


@_rule("while")
def _while(call: Call) -> Sequence[Any]:
    test, body = call.params["cond_jaxpr"], call.params["body_jaxpr"]
    call.need(not test.out_avals[0].shape)
    first = call.params["cond_nconsts"]
    second = first + call.params["body_nconsts"]
    return lax.while_loop(
        lambda carry: run_padded(test, call.sizes, call.operands[:first] + carry)[0],
        lambda carry: run_padded(body, call.sizes, call.operands[first:second] + carry),
        call.operands[second:],
    )


@_rule("scan")
def _scan(call: Call) -> Sequence[Any]:
    body, length = call.params["jaxpr"], call.params["length"]
    # Only what is scanned or stacked has one more dimension outside the body than inside.
    first = sum(len(x) == y.ndim for x, y in zip(call.shapes, body.in_avals, strict=True))
    count = sum(map(operator.eq, (x.aval for x in call.eqn.outvars), body.out_avals))
    shared, start = call.operands[: first - count], call.operands[first - count : first]

    def step(carry: list[Any], x: Any) -> Any:
        position, entries = x

        def run() -> Any:
            results = run_padded(body, call.sizes, [*shared, *carry, *entries])
            return results[:count], results[count:]

        def skip() -> Any:
            return carry, [
                jnp.zeros(call.sizes.padded(y.shape), y.dtype) for y in body.out_avals[count:]
            ]

        return (
            lax.cond(position < call.sizes.value(length), run, skip)
            if is_symbolic(length)
            else run()
        )

    scanned = jnp.arange(call.sizes.capacity(length)), call.operands[first:]
    final, stacked = lax.scan(step, start, scanned, reverse=call.params["reverse"])
    return [*final, *stacked]


@_rule("custom_linear_solve")
def _solve(call: Call) -> Sequence[Any]:
    given = iter(map(call.filled, range(len(call.operands))))

    def function(closed: Any, count: int) -> Any:
        shared = list(itertools.islice(given, count))
        return closed and (lambda *xs: run_padded(closed, call.sizes, [*shared, *xs[-1]]))

    product, _, *solvers = map(function, call.params["jaxprs"], call.params["const_lengths"])
    results: Sequence[Any] = lax.custom_linear_solve(product, list(given), *solvers)
    return results


@_rule("custom_jvp_call", keeps_apart=True)
def _custom_jvp(call: Call) -> Sequence[Any]:
    """The stated derivative is traced with symbolic shapes too, and padded in turn."""
    closed, capacities = call.params["call_jaxpr"], call.sizes.capacities
    inexact = [_is_inexact(aval.dtype) for aval in closed.out_avals]

    @jax.custom_jvp
    def padded(lengths: Any, *operands: Any) -> list[Any]:
        return run_padded(closed, Sizes(capacities, lengths), operands)

    def pushed(primals: Any, tangents: Any) -> Any:
        lengths, *operands = primals
        varied = [
            type(tangent) is not SymbolicZero and _is_inexact(x)
            for x, tangent in zip(operands, tangents[1:], strict=True)
        ]

        def push(given: Any, seeds: Any) -> Any:
            partial = lambda *some: chosen(
                steps.bind(call.eqn, merged(given, varied, some)), inexact
            )
            return jax.jvp(partial, chosen(given, varied), seeds)[1]

        derivative = jax.make_jaxpr(push)(closed.in_avals, chosen(closed.in_avals, varied))
        seeds = chosen(tangents[1:], varied)
        found = run_padded(derivative, Sizes(capacities, lengths), [*operands, *seeds])
        results = padded(*primals)
        return results, merged(
            [np.zeros(y.shape, jax.dtypes.float0) for y in results], inexact, found
        )

    padded.defjvp(pushed, symbolic_zeros=True)
    return padded(dict(call.sizes.lengths), *call.operands)
