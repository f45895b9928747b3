"""`cond`, `while_loop` and `scan`: control flow that compiles, under every transform."""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from jtransforms.base.shapes import wrap_dim
from jtransforms.base.types import Value
from jtransforms.core import checks, conditions, history, values
from jtransforms.core.agreement import agreed
from jtransforms.core.batching import is_batched
from jtransforms.core.errors import api_boundary
from jtransforms.core.primitive import innermost, unshared
from jtransforms.core.state import is_stepping
from jtransforms.ops.arranging.joining import stack
from jtransforms.ops.basics import creation
from jtransforms.staging.bodies import GO, Values
from jtransforms.staging.branches import branch
from jtransforms.staging.loops import Body, Schedule, loop
from jtransforms.tensors import access, convert, symbols, trees, writing
from jtransforms.tensors.extents import Length
from jtransforms.tensors.padded import PaddedTensor
from jtransforms.tensors.tensor import wrap
from jtransforms.transforms.function_shells import has_shell
from jtransforms.xla.tracing import is_tracing


def _predicate(name: str, predicate: Any) -> Value:
    tensor = convert.to_tensor(symbols.pinned(predicate))
    if tensor._layout.numel != 1:
        raise RuntimeError(
            f"{name}: the predicate must have one element, got shape {tuple(tensor.shape)}. Reduce it "
            "with .any() or .all(), or choose for each element with jt.where."
        )
    return values.reshape(values.cast(access.read(tensor), bool), ())


def _if_window(leaf: Any) -> Any:
    """Give a slice such as `x[i:i + 4]` its fixed shape."""
    is_fixed = type(leaf) is PaddedTensor and Length not in map(type, leaf.shape)
    return leaf._dense("A loop or a branch") if is_fixed else leaf


def _unpacked(tree: Any) -> tuple[list[Value], trees.Structure]:
    """Return the values in a pytree of tensors, arrays and numbers."""
    leaves, structure = trees.flatten(tree, none_is_leaf=False)
    if PaddedTensor in map(type, leaves) and all(
        type(x) is PaddedTensor or not has_shell(x) for x in leaves
    ):
        leaves, structure = trees.open_subclasses([*map(_if_window, leaves)], structure)
    leaves = [creation.tensor(leaf) if symbols.is_symbol(leaf) else leaf for leaf in leaves]
    return [history.copy_of(convert.to_value(leaf)) for leaf in leaves], structure


def _packed(structure: trees.Structure, items: Values) -> Any:
    return trees.unflatten(structure, [wrap(items[i]) for i in range(trees.leaf_count(structure))])


def _copies(tree: Any) -> Any:
    found, structure = _unpacked(tree)
    return _packed(structure, dict(enumerate(map(unshared, found))))


def _holds(name: str, predicate: Value) -> bool:
    """Decide in Python, because a body does, and so cannot be part of an XLA loop or branch."""
    action = f"{name}, whose body looks at contents in Python,"
    way_out = "Use jt.cond or jt.where in the body."
    return bool(checks.to_host(agreed(predicate, action, way_out), action, way_out))


def _steps_in_python() -> bool:
    return is_stepping() and not is_tracing()


def _like(
    name: str, roles: str, tree: Any, model: Sequence[Value], structure: trees.Structure
) -> Values:
    """Return a pytree's values, which must match earlier ones in structure, shapes and dtypes."""
    leaves = trees.flatten_like(tree, structure)
    if leaves is None:
        raise RuntimeError(
            f"{name}: {roles} must have one structure, got {trees.describe(structure)} and "
            f"{trees.describe(trees.flatten(tree)[1])}"
        )
    found = _unpacked([x._dense(name) if type(x) is PaddedTensor else x for x in leaves])[0]
    types = [[f"{v.dtype}{list(v.shape)}" for v in side] for side in (model, found)]
    if types[0] != types[1]:
        raise RuntimeError(
            f"{name}: {roles} must agree in shapes and dtypes, got {', '.join(types[0])} and "
            f"{', '.join(types[1])}"
        )
    return dict(enumerate(found))


@api_boundary
def cond(
    pred: Any,
    true_fn: Callable[..., Any],
    false_fn: Callable[..., Any],
    operands: Sequence[Any] = (),
) -> Any:
    """Return `true_fn(*operands)` if `pred` holds, and else `false_fn(*operands)`.

    The branches may close over tensors and write to them. They return new tensors, which must agree
    in structure, shapes and dtypes. Under `vmap`, each example takes its own branch: both run, and
    the one not taken leaves no trace in that example's values, writes or gradients.
    """
    if not isinstance(operands, (tuple, list)):
        raise TypeError(f"cond: operands must be a tuple, got {type(operands).__name__}")
    predicate = pred if isinstance(pred, bool) else _predicate("cond", pred)

    def in_python() -> Any:
        holds = predicate if isinstance(predicate, bool) else _holds("cond", predicate)
        return _copies((true_fn if holds else false_fn)(*operands))

    if isinstance(predicate, bool) or checks.is_known(predicate):
        return in_python()
    first: list[Any] = []

    def side(index: int) -> Values:
        if index:
            return _like("cond", "the results of both branches", false_fn(*operands), *first)
        first[:] = _unpacked(true_fn(*operands))
        return dict(enumerate(first[0]))

    if is_batched(predicate):
        with conditions.only_where(predicate):
            chosen = side(0)
        with conditions.only_where(conditions.select(predicate, False, True)):
            other = side(1)
        result = {key: conditions.select(predicate, chosen[key], other[key]) for key in chosen}
    else:
        try:
            result = branch(innermost(predicate), side)
        except checks.Undecided:
            return in_python()
    return _packed(first[1], result)


@api_boundary
def while_loop(
    cond_fn: Callable[..., Any], body_fn: Callable[..., Any], carried_inputs: Sequence[Any]
) -> tuple[Any, ...]:
    """Repeat `carried = body_fn(*carried)` while `cond_fn(*carried)` holds, and return `carried`.

    The carried tensors pass by value, and keep their shapes and dtypes. Both functions may close over
    tensors and write to them. Under `vmap`, each example stops after its own number of steps. Reverse
    mode keeps a few carries, and runs the steps between them again.
    """
    if not isinstance(carried_inputs, (tuple, list)):
        raise TypeError(
            f"while_loop: carried_inputs must be a tuple, got {type(carried_inputs).__name__}"
        )
    start, structure = _unpacked(tuple(carried_inputs))

    def test(carried: Values) -> Value:
        return _predicate("while_loop", cond_fn(*_packed(structure, carried)))

    def advance(carried: Values) -> Values:
        result = body_fn(*_packed(structure, carried))
        result = result if isinstance(result, (tuple, list)) else (result,)
        after = _like(
            "while_loop", "the carried inputs and the body's results", result, start, structure
        )
        return after | {GO: test(after)}

    def step(carried: Values, _: Values) -> tuple[Values, Values]:
        go = carried[GO]
        if not is_batched(go):
            return advance(carried), {}
        with conditions.only_where(go):
            after = advance(carried)
        return {key: conditions.select(go, value, carried[key]) for key, value in after.items()}, {}

    carry: Values = dict(enumerate(start))
    carry[GO] = conditions.if_taken(test(carry))
    if _steps_in_python():
        while np.any(innermost(carry[GO])):
            carry = step(carry, {})[0]
    else:
        with contextlib.suppress(checks.Undecided):
            return tuple(_packed(structure, loop("while_loop", Schedule(None), step, carry, {})[0]))
        while _holds("while_loop", carry[GO]):
            carry = advance(carry)
    return tuple(_packed(structure, {key: unshared(value) for key, value in carry.items()}))


def _unrolled(schedule: Schedule, step: Body, carry: Values, xs: Values) -> tuple[Values, Values]:
    """Do in Python what `loop` does."""
    places, rows = range(schedule.length or 0), {}
    written: dict[Any, Any] = {}
    for place in reversed(places) if schedule.reverse else places:
        x = {key: access.read(wrap(value)[place]) for key, value in xs.items()}
        carry, y = step(carry, x)
        written |= dict.fromkeys(y)
        rows[place] = {("x", key): value for key, value in x.items()} | y
    ys = {key: access.read(stack([wrap(rows[place][key]) for place in places])) for key in written}
    return {key: unshared(value) for key, value in carry.items()}, ys


@api_boundary
def scan(
    combine_fn: Callable[[Any, Any], tuple[Any, Any]],
    init: Any,
    xs: Any = None,
    *,
    dim: int = 0,
    reverse: bool = False,
    length: int | None = None,
) -> tuple[Any, Any]:
    """Run `carry, y = combine_fn(carry, x)` for each `x` along a dimension of `xs`.

    Returns the last carry, and the `y`s stacked along dimension 0. The carry passes by value, and
    keeps its shapes and dtypes. The function may write to `x` and to tensors that it closes over.

    Args:
        combine_fn: One step. The carry, `x` and `y` are pytrees of tensors, or `None`.
        init: The first carry.
        xs: What to scan over, or `None` with a `length`.
        dim: The dimension of each tensor in `xs` to scan over.
        reverse: Whether to go from the last entry to the first. The `y`s keep the order of `xs`.
        length: The number of steps.
    """
    start, structure = _unpacked(init)
    leaves, x_structure = trees.flatten(xs, none_is_leaf=False)
    sequences = [convert.to_tensor(leaf) for leaf in leaves]
    if any(not sequence.ndim for sequence in sequences):
        raise ValueError("scan: cannot scan over a 0-d tensor. Close over it instead.")
    sequences = [sequence.movedim(wrap_dim(dim, sequence.ndim), 0) for sequence in sequences]
    lengths = {len(sequence) for sequence in sequences} | (
        {length} if length is not None else set()
    )
    if len(lengths) != 1:
        raise ValueError(
            f"scan: xs and length must give one number of steps, got {sorted(lengths)}"
        )
    y_structure: list[trees.Structure] = []

    def step(carried: Values, x: Values) -> tuple[Values, Values]:
        slices = [wrap(x[i]) for i in range(len(sequences))]
        arguments = trees.unflatten(x_structure, [part.view(part.shape) for part in slices])
        result = combine_fn(_packed(structure, carried), arguments)
        if not isinstance(result, (tuple, list)) or len(result) != 2:
            raise RuntimeError("scan: combine_fn must return a pair (carry, y); y may be None")
        # Each step could have its own size.
        fixed = lambda y: y._dense("A result of scan") if type(y) is PaddedTensor else y
        y, *y_structure[:] = _unpacked(trees.tree_map(fixed, result[1]))
        written: Values = {
            ("x", i): access.read(part) for i, part in enumerate(slices) if part._storage.version
        }
        after = _like("scan", "init and the carry", result[0], start, structure)
        return after, written | dict(enumerate(y))

    given: Values = dict(enumerate(_unpacked(sequences)[0]))
    schedule = Schedule(symbols.pinned(lengths.pop()), reverse, hoists=True)
    try:
        run = (
            _unrolled if schedule.length and _steps_in_python() else functools.partial(loop, "scan")
        )
        final, ys = run(schedule, step, dict(enumerate(start)), given)
    except checks.Undecided:
        if not schedule.length:
            raise
        final, ys = _unrolled(schedule, step, dict(enumerate(start)), given)
    for i, sequence in enumerate(sequences):
        if ("x", i) in ys:
            writing.write(sequence, ys["x", i], "scan")
    return _packed(structure, final), _packed(y_structure[0], ys)
