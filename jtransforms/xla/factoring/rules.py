"""The form of each primitive's result, given the forms of its operands."""

from __future__ import annotations

import contextlib
import functools
import math
from collections.abc import Callable
from typing import Any

import jax.numpy as jnp
from jax import lax

from jtransforms.xla.factoring import factors, forms, terms
from jtransforms.xla.factoring.factors import Derived, Source
from jtransforms.xla.factoring.forms import Form, Sum
from jtransforms.xla.factoring.products import GROWTH, SCATTERS
from jtransforms.xla.factoring.terms import Term, Unfactorable
from jtransforms.xla.steps import MOVES, Node, Step

#: A rule gets a step and the form of each operand, which for a built one is a single factor.
Rule = Callable[..., Form]
RULES: dict[str, Rule] = {}
_MODES = lax.GatherScatterMode
_INDEX_TYPES = jnp.int32, jnp.int64


def _rule(*names: str) -> Callable[[Rule], Rule]:
    def register(rule: Rule) -> Rule:
        RULES.update(dict.fromkeys(names, rule))
        return rule

    return register


def built(node: Node) -> Form:
    """Return the form of an array that exists. If it is a broadcast, only its source is a factor."""
    moves = []
    source = node
    while source.step is not None and source.step.name in MOVES:
        moves.append(source.step)
        source = source.step.operands[0]
    while moves and moves[-1].results[0].size == source.size:
        source = moves.pop().results[0]
    form: Form = Sum((terms.whole(source),))
    try:
        for step in reversed(moves):
            form = RULES[step.name](step, form)
    except Unfactorable:
        return Sum((terms.whole(node),))
    return form


def operands_of(step: Step) -> list[Node]:
    """Return a step's operands, less an absolute value that the step goes on to square.

    A scatter's indices and rows are always built, so they are left out too.
    """
    if step.name in SCATTERS:
        return step.operands[:1]
    inner = step.operands[0].step
    if inner is None or step.name not in ("square", "integer_pow") or _power(step) != 2:
        return step.operands
    calls = inner.eqn.params["call_jaxpr"].eqns if inner.name == "custom_jvp_call" else [inner.eqn]
    is_abs = [eqn.primitive.name for eqn in calls] == ["abs"] and len(inner.operands) == 1
    return inner.operands if is_abs and len(inner.results) == 1 else step.operands


def _power(step: Step) -> int:
    return int(step.eqn.params.get("y", 2))


def _full(step: Step, form: Form) -> Form:
    """Broadcast an operand of an elementwise step to the shape of the result."""
    return forms.broadcast(form, step.results[0].shape, range(len(form.shape)))


def _single(form: Form) -> Term:
    """Return the term of a form that is one array, perhaps broadcast."""
    form = forms.as_sum(form)
    if form.can_cancel or len(form.terms[0].factors) > 1:
        raise Unfactorable
    return form.terms[0]


@_rule("copy", "convert_element_type")
def _same(step: Step, x: Form) -> Form:
    return x


@_rule("stop_gradient")
def _stop_gradient(step: Step, x: Form) -> Form:
    return forms.each_term(x, lambda term: terms.each_factor(term, lax.stop_gradient))


@_rule("transpose")
def _transpose(step: Step, x: Form) -> Form:
    return forms.transpose(x, step.eqn.params["permutation"])


@_rule("reshape", "squeeze")
def _reshape(step: Step, x: Form) -> Form:
    if step.name == "reshape" and step.eqn.params["dimensions"] is not None:
        x = forms.transpose(x, step.eqn.params["dimensions"])
    return forms.reshape(x, step.results[0].shape)


@_rule("broadcast_in_dim")
def _broadcast(step: Step, x: Form) -> Form:
    dims = [int(dim) for dim in step.eqn.params["broadcast_dimensions"]]
    if dims != sorted(dims):
        raise Unfactorable
    return forms.broadcast(x, step.results[0].shape, dims)


def _take(x: Form, axis: int, positions: Source, length: int) -> Form:
    return forms.choose(x, axis, length, functools.partial(factors.taken, positions=positions))


def _take_range(x: Form, axis: int, start: int, stop: int, stride: int) -> Form:
    if stride == 1:
        return forms.narrow(x, axis, start, stop)
    positions = range(start, stop, stride)
    return _take(x, axis, factors.counting(positions), len(positions))


@_rule("slice")
def _slice(step: Step, x: Form) -> Form:
    params = step.eqn.params
    strides = params["strides"] or [1] * len(x.shape)
    for axis, bounds in enumerate(
        zip(params["start_indices"], params["limit_indices"], strides, strict=True)
    ):
        x = _take_range(x, axis, *map(int, bounds))
    return x


@_rule("rev")
def _reverse(step: Step, x: Form) -> Form:
    for axis in map(int, step.eqn.params["dimensions"]):
        x = _take_range(x, axis, x.shape[axis] - 1, -1, -1)
    return x


@_rule("gather")
def _gather(step: Step, x: Form, indices: Form) -> Form:
    """Describe the choice of whole slices by a vector of indices."""
    params, node = step.eqn.params, step.operands[1]
    dims = params["dimension_numbers"]
    if node.shape[1:] != (1,) or params["mode"] not in (_MODES.CLIP, _MODES.PROMISE_IN_BOUNDS):
        raise Unfactorable
    axis = int(dims.start_index_map[0])
    others = [other for other in range(len(x.shape)) if other != axis]
    is_whole = all(params["slice_sizes"][other] == x.shape[other] for other in others)
    if not is_whole or dims.operand_batching_dims or tuple(dims.collapsed_slice_dims) != (axis,):
        raise Unfactorable
    order = [others.pop(0) if dim in dims.offset_dims else axis for dim in range(len(x.shape))]
    return forms.transpose(_take(x, axis, node, node.size), order)


def _start(node: Node, last: int) -> int | None:
    """Return where a dynamic slice starts, clamped as it will be, if that is known while tracing."""
    if last == 0:
        return 0
    return None if node.number is None else int(min(max(node.number, 0), last))


@_rule("dynamic_slice")
def _dynamic_slice(step: Step, x: Form, *starts: Form) -> Form:
    for axis, length in enumerate(step.results[0].shape):
        node = step.operands[1 + axis]
        if (start := _start(node, x.shape[axis] - length)) is None:
            function = functools.partial(factors.sliced_at, start=node, length=length)
            x = forms.choose(x, axis, length, function)
        else:
            x = forms.narrow(x, axis, start, start + length)
    return x


@_rule("dynamic_update_slice")
def _update_slice(step: Step, x: Form, part: Form, *starts: Form) -> Form:
    corner = []
    for node, outer, inner in zip(step.operands[2:], x.shape, part.shape, strict=True):
        if (start := _start(node, outer - inner)) is None:
            raise Unfactorable
        corner.append(start)
    return forms.overwrite(x, part, corner)


def _index(node: Node) -> Term:
    """Return an array of indices as a term, in which a count is plain to see."""
    step = node.step
    if step is not None and step.name == "iota":
        axis = step.eqn.params["dimension"]
        count = factors.Factor(factors.counting(range(node.shape[axis])), (axis,))
        return terms.make([count], [(dim,) for dim in range(len(node.shape))], node.shape)
    if step is not None and step.name in MOVES:
        with contextlib.suppress(Unfactorable):
            return _single(RULES[step.name](step, Sum((_index(step.operands[0]),))))
    return terms.whole(node)


def _columns(indices: Node) -> list[Term]:
    """Return each coordinate in an array of index vectors, as it was before they were joined."""
    step, (*shape, count) = indices.step, indices.shape
    params = {} if step is None else step.eqn.params
    is_joined = step is not None and step.name in ("stack", "concatenate")
    if step and is_joined and params.get("axis", params.get("dimension")) == len(shape):
        parts = [*map(_index, step.operands)]
    else:
        parts = [_index(indices)]
    if len(parts) != count:
        parts = [terms.narrow(terms.whole(indices), len(shape), i, i + 1) for i in range(count)]
    return [terms.reshape(part, tuple(shape)) for part in parts]


@_rule(*SCATTERS)
def _scatter(step: Step, table: Form) -> Form:
    """Describe adding whole rows, as in an embedding's gradient, or writing them once over zeros."""
    (old, indices, updates), dims = step.operands, step.eqn.params["dimension_numbers"]
    if indices.aval.dtype not in _INDEX_TYPES:
        raise Unfactorable
    rows, shape = terms.whole(updates), table.shape
    scattered = [axis for axis in range(len(rows.axes)) if axis not in dims.update_window_dims]
    absent = *dims.inserted_window_dims, *dims.operand_batching_dims
    spanned = [axis for axis in range(len(shape)) if axis not in absent]
    window = dict(zip(spanned, map(int, dims.update_window_dims), strict=True))
    widths = [rows.shape[window[axis]] if axis in window else 1 for axis in range(len(shape))]
    indexed = dict(zip(dims.scatter_dims_to_operand_dims, _columns(indices), strict=True))
    if step.eqn.params["mode"] != _MODES.CLIP:
        lengths = tuple(shape[axis] - widths[axis] + 1 for axis in indexed)
        inside = factors.Factor(Derived(_is_inside, (indices,), (lengths,)), tuple(scattered))
        axes = [(axis,) for axis in range(len(rows.axes))]
        rows = terms.mask(rows, terms.make([inside], axes, rows.shape))
    batch = zip(dims.operand_batching_dims, dims.scatter_indices_batching_dims, strict=True)
    places: dict[int, int | tuple[Term, int]] = {**window}
    places |= {axis: scattered[other] for axis, other in batch}
    places |= {axis: (x, shape[axis]) for axis, x in indexed.items() if widths[axis] == 1}
    if len(places) < len(shape):
        raise Unfactorable
    added = Sum((terms.scatter(rows, [places[axis] for axis in sorted(places)], scattered),))
    if added.shape != shape or (step.name == "scatter" and (added.can_cancel or not old.is_zero)):
        raise Unfactorable
    return _sum_of(table, added)


def _is_inside(indices: Any, lengths: tuple[int, ...]) -> Any:
    columns = zip(jnp.unstack(indices, axis=-1), lengths, strict=True)
    return functools.reduce(lax.bitwise_and, ((x >= 0) & (x < length) for x, length in columns))


@_rule("concatenate")
def _concatenate(step: Step, *parts: Form) -> Form:
    return forms.concatenate(parts, int(step.eqn.params["dimension"]))


@_rule("stack")
def _stack(step: Step, *parts: Form) -> Form:
    axis, shape = int(step.eqn.params["axis"]), parts[0].shape
    shape = (*shape[:axis], 1, *shape[axis:])
    return forms.concatenate([forms.reshape(part, shape) for part in parts], axis)


@_rule("neg")
def _negate(step: Step, x: Form) -> Form:
    return forms.blockwise(lambda part: forms.as_sum(part).each(terms.negate), x)


@_rule("add", "add_any", "sub")
def _add(step: Step, x: Form, y: Form) -> Form:
    x, y = _full(step, x), _full(step, y)
    return _sum_of(
        x, _negate(step, y) if step.name == "sub" and not step.operands[1].is_zero else y
    )


def _sum_of(x: Form, y: Form) -> Form:
    for form, other in ((x, y), (y, x)):
        if isinstance(form, Sum) and all(term.is_zero for term in form.terms):
            return other
        if isinstance(form, Sum) and any(t.stored >= math.prod(t.shape) for t in form.terms):
            raise Unfactorable  # an array of this size exists already
    return forms.blockwise(forms.add, x, y)


@_rule("mul")
def _multiply(step: Step, x: Form, y: Form) -> Form:
    if any(node.aval.dtype != step.results[0].aval.dtype for node in step.operands):
        raise Unfactorable
    return forms.blockwise(forms.multiply, _full(step, x), _full(step, y))


@_rule("div")
def _divide(step: Step, x: Form, y: Form) -> Form:
    quotient = lambda part, by: forms.as_sum(part).each(lambda x: terms.divide(x, _single(by)))
    return forms.blockwise(quotient, _full(step, x), _full(step, built(step.operands[1])))


@_rule("square", "integer_pow")
def _square(step: Step, x: Form) -> Form:
    power = _power(step)
    if power not in (1, 2):
        raise Unfactorable
    return x if power == 1 else forms.blockwise(forms.multiply, x, x)


@_rule("select_n")
def _select(step: Step, condition: Form, *cases: Form) -> Form:
    if step.operands[0].aval.dtype != jnp.bool_:
        raise Unfactorable
    holds = _single(_full(step, condition))
    masks = terms.each_factor(holds, lax.bitwise_not), holds
    parts = [
        forms.blockwise(_mask, case, Sum((mask,)))
        for node, case, mask in zip(step.operands[1:], cases, masks, strict=False)
        if not node.is_zero
    ]
    if len(cases) != 2 or not parts:
        raise Unfactorable
    return functools.reduce(functools.partial(forms.blockwise, forms.add), parts)


def _mask(x: Form, condition: Form) -> Form:
    return forms.each_term(x, lambda term: terms.mask(term, _single(condition)))


@_rule("reduce_sum")
def _sum(step: Step, x: Form) -> Form:
    return forms.total(x, tuple(sorted(map(int, step.eqn.params["axes"]))))


@_rule("dot_general")
def _dot(step: Step, x: Form, y: Form) -> Form:
    summed, batch = step.eqn.params["dimension_numbers"]
    if not all(jnp.issubdtype(node.aval.dtype, jnp.floating) for node in step.operands):
        raise Unfactorable

    def ordered(form: Form, side: int) -> Any:
        first = [*map(int, batch[side]), *map(int, summed[side])]
        return forms.transpose(form, first + [a for a in range(len(form.shape)) if a not in first])

    return forms.contract(ordered(x, 0), ordered(y, 1), len(batch[0]), len(summed[0]))


def is_worth_keeping(form: Form) -> bool:
    """Return whether the result of a reduction is still much larger than its factors."""
    if isinstance(form, forms.Blocks):
        kinds = Sum | forms.Blocks
        return all(isinstance(p, kinds) for p in form.parts) and any(
            map(is_worth_keeping, form.parts)
        )
    return isinstance(form, Sum) and math.prod(form.shape) >= GROWTH * form.stored
