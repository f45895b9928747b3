"""The level and the wrapper of `vmap`."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, NoReturn

import jax

from jtransforms.base.types import Shape, Value
from jtransforms.core import values
from jtransforms.core.primitive import Primitive, Wrapper, freeze, wrappers
from jtransforms.core.state import Level


class Pair(NamedTuple):
    """What a batch rule sees of an operand: a value, and where its batch dimension is, if any."""

    value: Value
    bdim: int | None

    @property
    def shape(self) -> Shape:
        """The shape of one example. Numbers and `None` count as 0-d."""
        shape: Shape = getattr(self.value, "shape", ())
        return shape if self.bdim is None else shape[: self.bdim] + shape[self.bdim + 1 :]


def with_bdim_at(pair: Pair, dim: int, size: int) -> Value:
    """Return a pair's value with the batch at `dim`, repeating it if it has no batch."""
    if pair.bdim is not None:
        return values.movedim(pair.value, pair.bdim, dim)
    before, after = pair.shape[:dim], pair.shape[dim:]
    value = values.reshape(pair.value, (*before, 1, *after)) if dim else pair.value
    return values.expand(value, (*before, size, *after))


def raise_escaped() -> NoReturn:
    """Refuse a per-example value whose `vmap` has returned."""
    raise RuntimeError(
        "this tensor escaped from vmap: it holds one value for each example of a call that has "
        "returned. Return it from the mapped function instead of keeping it in an outside variable."
    )


@jax.tree_util.register_pytree_node_class
class BatchedTensor(Wrapper):
    """One value for each example, stacked along `bdim`, which the user does not see."""

    __slots__ = ("bdim",)

    outlives_level = False
    level: VmapLevel

    def __init__(self, value: Value, level: VmapLevel, bdim: int) -> None:
        self.value = value
        self.level = level
        self.bdim = bdim

    @property
    def shape(self) -> Shape:
        """The shape of one example."""
        shape: Shape = self.value.shape
        return shape[: self.bdim] + shape[self.bdim + 1 :]

    def after_death(self) -> NoReturn:
        """Raise: there is no one value that the batch could stand for."""
        raise_escaped()

    def tree_flatten(self) -> tuple[tuple[Value, ...], tuple[Level, Any]]:
        """The tag is the batch dimension."""
        return (self.value,), (self.level, self.bdim)


def is_batched(value: Value, level: VmapLevel | None = None) -> bool:
    """Return whether a value differs between the examples of a level, or of any."""
    return any(isinstance(w, BatchedTensor) and level in (None, w.level) for w in wrappers(value))


def last_example(value: Value, is_over: Callable[[Level], bool]) -> Value:
    """Return what a loop would have left in a variable, for each `vmap` that `is_over`."""
    inner = value
    while isinstance(inner, Wrapper) and not (
        type(inner) is BatchedTensor and is_over(inner.level)
    ):
        inner = inner.value
    if not isinstance(inner, BatchedTensor):
        return value
    return _last_p(last_example(inner.value, is_over), dim=inner.bdim)


_last_p = Primitive("last", lambda x, *, dim: jax.lax.index_in_dim(x, -1, dim, False), linear=True)

_count_p = Primitive(
    "count", lambda first, *, size: jax.lax.iota("int64", size) + (0 if first is None else first)
)


class VmapLevel(Level):
    """A running `vmap` over `size` examples."""

    kind = "vmap"
    #: The sharding of a vector with an entry for each example, if the batch is split over devices.
    home: Any = None
    #: What to raise if the function returns: it was sent to a `raise` that only some examples reach.
    disagreement: Exception | None = None
    #: Whether its examples differ in size, and were padded.
    is_padded = False
    #: Whether Python has used one of its run-time sizes, as a loop over a selection does.
    has_sized = False
    #: Why it has to start again with fewer examples, if it has to.
    restart: str | None = None

    def __init__(self, size: int, randomness: str = "error", first: Value = None) -> None:
        super().__init__()
        #: Where these examples begin, if they are one chunk of a batch.
        self.first = first
        self.can_stage = first is None or randomness != "different"
        self.size = size
        self.randomness = randomness
        self.overwritten = {}

    def signature(self) -> tuple[Any, ...]:
        """Return the kind, the batch size and the randomness mode."""
        return (self.kind, self.size, self.randomness)

    def example_indices(self) -> Value:
        """Return each example's position in the batch, as a 0-d value."""
        return BatchedTensor(_count_p(self.first, size=self.size), self, 0)

    def unwrap(self, value: Value) -> Pair:
        """Take this level's wrapper off a value, if it is the outermost one."""
        if type(value) is BatchedTensor and value.level is self:
            return Pair(value.value, value.bdim)
        return Pair(value, None)

    def wrap(self, value: Value, bdim: int | None) -> Value:
        """Undo `unwrap`."""
        return value if bdim is None else BatchedTensor(value, self, bdim)

    def join(self, parts: Sequence[Value], tag: Any) -> Value:
        """Return the batch with its examples along dimension `tag`."""
        return BatchedTensor(parts[0], self, tag)

    def lifted(self, value: Value, dim: int) -> Value:
        """Move the batch to `dim`, or repeat a value that has none."""
        return BatchedTensor(with_bdim_at(self.unwrap(value), dim, self.size), self, dim)

    def process(self, op: Primitive, operands: tuple[Value, ...], static: dict[str, Any]) -> Any:
        """Apply the primitive's batch rule."""
        pairs = [self.unwrap(operand) for operand in operands]
        result = NotImplemented if op.batch_rule is None else op.batch_rule(*pairs, **static)
        if result is NotImplemented:
            result = vectorize(op, pairs, static)
        if isinstance(result[0], tuple):
            return tuple(self.wrap(*pair) for pair in result)
        return self.wrap(*result)


def vectorize(op: Primitive, pairs: Sequence[Pair], static: dict[str, Any]) -> Any:
    """Batch a primitive by `jax.vmap` of its kernel. This is the rule of last resort."""
    bdims = tuple(pair.bdim for pair in pairs)
    key = ("vmap", freeze(static), bdims)
    mapped = op.derived.get(key)
    if mapped is None:
        mapped = op.derived[key] = Primitive(
            f"vmap_{op.name}",
            jax.vmap(op.specialized(static), in_axes=bdims),
            linear=op.linear,
            multilinear=op.multilinear,
            differentiable=op.differentiable,
        )
    return batched_at(mapped(*(pair.value for pair in pairs)), 0)


def batched_at(result: Any, bdim: int | None) -> Any:
    """Turn a primitive's output, or each of its outputs, into a pair with the given `bdim`."""
    if type(result) is tuple:
        return [Pair(output, bdim) for output in result]
    return Pair(result, bdim)
