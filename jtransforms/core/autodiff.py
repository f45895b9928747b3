"""The levels and the wrapper of `grad`, `vjp` and `jvp`."""

from __future__ import annotations

import weakref
from collections.abc import Sequence
from typing import Any, Self, cast

import jax

from jtransforms.base.types import Value
from jtransforms.core.derivatives import Pullback, needed_operands, pushforward
from jtransforms.core.primitive import Primitive, Wrapper, as_tuple, has_derivative
from jtransforms.core.state import Level, state
from jtransforms.core.tape import Node
from jtransforms.core.values import zeros_like


@jax.tree_util.register_pytree_node_class
class TensorWrapper(Wrapper):
    """A value that a differentiating level tracks.

    Its `history` is an edge of the tape in reverse mode, and a tangent in forward mode.
    """

    __slots__ = ("history",)

    level: DifferentiatingLevel

    def __init__(self, value: Value, level: DifferentiatingLevel, history: Any) -> None:
        self.value = value
        self.level = level
        self.history = history

    def tree_flatten(self) -> tuple[tuple[Value, ...], tuple[Level, Any]]:
        """An edge is the tag, and a tangent is a second part."""
        if self.level.has_tape:
            return (self.value,), (self.level, self.history)
        return (self.value, self.history), (self.level, None)


class DifferentiatingLevel(Level):
    """What reverse and forward mode share."""

    can_stage = True

    @property
    def records(self) -> bool:
        """Whether operations are tracked right now."""
        return True

    def unwrap(self, value: Value) -> tuple[Value, Any]:
        """Split a value into what is inside this level's wrapper and its history, or `None`."""
        if type(value) is TensorWrapper and value.level is self:
            return value.value, value.history
        return value, None

    def wrap(self, value: Value, history: Any) -> Value:
        """Undo `unwrap`."""
        return value if history is None else TensorWrapper(value, self, history)

    def join(self, parts: Sequence[Value], tag: Any) -> Value:
        """Return the value with its edge or its tangent."""
        return TensorWrapper(parts[0], self, tag if self.has_tape else parts[1])


class GradLevel(DifferentiatingLevel):
    """A running `grad` or `vjp`. It records even inside an outer `no_grad`."""

    kind = "grad"
    has_tape = True
    obeys_no_grad = True

    def __init__(self) -> None:
        super().__init__()
        #: The views taken under this level, by id, if it began under `no_grad`.
        self.views: weakref.WeakValueDictionary[int, Any] = weakref.WeakValueDictionary()

    def __enter__(self) -> Self:
        self._outer_mode = state.grad_enabled, state.grad_floor
        if not state.grad_enabled and self.obeys_no_grad:
            state.grad_enabled, state.grad_floor = True, self.serial
        return super().__enter__()

    def __exit__(self, *exception: object) -> None:
        state.grad_enabled, state.grad_floor = self._outer_mode
        super().__exit__(*exception)

    @property
    def records(self) -> bool:
        """Whether operations are tracked right now."""
        return (state.grad_enabled and self.serial >= state.grad_floor) or not self.obeys_no_grad

    def signature(self) -> tuple[Any, ...]:
        """Return the kind, and whether an outer `no_grad` has silenced this level."""
        return (self.kind, self.serial >= state.grad_floor, self.obeys_no_grad)

    def process(self, op: Primitive, operands: tuple[Value, ...], static: dict[str, Any]) -> Any:
        """Run the primitive on the unwrapped operands, and add a node to the tape."""
        inner, edges = zip(*map(self.unwrap, operands), strict=True)
        result = op(*inner, **static)
        outputs = as_tuple(result)
        if not (op.differentiable and self.records and any(map(has_derivative, outputs))):
            return result
        wanted = tuple([edge is not None for edge in edges])
        saved = needed_operands(op, inner, wanted) + (outputs if op.keeps_outputs else ())
        node = Node(Pullback(op, static, wanted), saved, edges, len(outputs))
        if type(result) is not tuple:
            return TensorWrapper(result, self, (node, 0))
        return self.track(outputs, node)

    def track(self, outputs: tuple[Value, ...], node: Node) -> tuple[Value, ...]:
        """Wrap the floating-point and complex outputs of a node."""
        return tuple(
            TensorWrapper(output, self, (node, index)) if has_derivative(output) else output
            for index, output in enumerate(outputs)
        )


class Tape(GradLevel):
    """The level of the tensors that require gradients.

    `ROOT` lies below the stack, and never ends. A leaf that is made inside a transform belongs to a tape on
    the stack, so that the transform sees its backward pass, and that tape ends with the transform.
    """

    kind = "autograd"
    #: Whether any leaf was ever made on it. Until then, nothing needs to mind `ROOT`.
    is_used = False

    def __init__(self) -> None:
        super().__init__()
        self.floor = state.levels[-1].floor if state.levels else 0


ROOT = Tape()
ROOT.serial, ROOT.depth, ROOT.alive = 0, -1, True


def current_tape() -> Tape:
    """Return the tape for a new leaf."""
    levels, region = state.levels, state.region
    is_own = (
        bool(levels) and type(levels[-1]) is Tape and (region is None or region.depth < len(levels))
    )
    if is_own:
        return cast(Tape, levels[-1])
    if all(level.floor == 0 and type(level) is not Tape for level in levels) and (
        region is None or region.keeps_leaves
    ):
        ROOT.is_used = True
        return ROOT
    tape = Tape()
    tape.alive, state.levels = True, (*levels, tape)
    return tape


def live_levels() -> tuple[Level, ...]:
    """Return the levels that a value may have, the lowest first."""
    return (ROOT, *state.levels) if ROOT.is_used else state.levels


def level_at(depth: int) -> Level:
    """Return the live level with a depth."""
    return ROOT if depth < 0 else state.levels[depth]


class JvpLevel(DifferentiatingLevel):
    """A running `jvp`."""

    kind = "jvp"

    def lifted(self, value: Value, dim: int) -> Value:
        """Give a value that has no tangent one of zeros."""
        return value if self.owns(value) else TensorWrapper(value, self, zeros_like(value))

    def process(self, op: Primitive, operands: tuple[Value, ...], static: dict[str, Any]) -> Any:
        """Run the primitive on the unwrapped operands, and push their tangents through it."""
        inner, tangents = zip(*map(self.unwrap, operands), strict=True)
        result = op(*inner, **static)
        outputs = as_tuple(result)
        if not (op.differentiable and any(map(has_derivative, outputs))):
            return result
        wrapped = tuple(map(self.wrap, outputs, pushforward(op, inner, tangents, outputs, static)))
        return wrapped if type(result) is tuple else wrapped[0]
