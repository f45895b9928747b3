"""Primitives and wrappers. Calling a primitive sends it through the wrappers' levels."""

from __future__ import annotations

import functools
from collections.abc import Callable, Hashable, Iterator, Sequence
from typing import Any, ClassVar

import jax
import numpy as np
from jax.core import Tracer

from jtransforms.base.dtypes import is_inexact
from jtransforms.base.types import Shape, Value
from jtransforms.core import provenance
from jtransforms.core.state import Level, state
from jtransforms.xla.compile import Compiled
from jtransforms.xla.host import Deferred
from jtransforms.xla.meshes import on_any_mesh
from jtransforms.xla.tracing import is_tracing

#: The library's own primitives, by name.
PRIMITIVES: dict[str, Primitive] = {}


class Wrapper:
    """A value tagged with the level that gives it meaning."""

    __slots__ = ("level", "value")

    #: Whether it stands for the value inside once its level has ended.
    outlives_level: ClassVar[bool] = True

    value: Value
    level: Level

    @property
    def shape(self) -> Shape:
        """The logical shape."""
        shape: Shape = self.value.shape
        return shape

    @property
    def ndim(self) -> int:
        """The logical rank."""
        return len(self.shape)

    @property
    def dtype(self) -> np.dtype[Any]:
        """The NumPy dtype."""
        dtype: np.dtype[Any] = self.value.dtype
        return dtype

    @property
    def is_alive(self) -> bool:
        """Whether the transform that made this wrapper is still running."""
        return self.level.alive

    def after_death(self) -> Value:
        """Return what this wrapper stands for once its level has ended."""
        return self.value

    def tree_flatten(self) -> tuple[tuple[Value, ...], tuple[Level, Any]]:
        """Return the values inside, `value` first, and the level with a tag for the rest."""
        raise NotImplementedError

    @staticmethod
    def tree_unflatten(tags: tuple[Level, Any], parts: Sequence[Value]) -> Value:
        """Undo `tree_flatten`."""
        return tags[0].join(parts, tags[1])


def shed(value: Value) -> Value:
    """Remove the outermost wrappers whose levels have ended."""
    while isinstance(value, Wrapper) and not value.level.alive:
        value = value.after_death()
    return value


def wrappers(value: Value) -> Iterator[Wrapper]:
    """Yield the live wrappers around a value, outermost first."""
    while isinstance(value := shed(value), Wrapper):
        yield value
        value = value.value


def innermost(value: Value) -> Value:
    """Return the array or tracer inside all wrappers, batch dimensions included."""
    while isinstance(value := shed(value), Wrapper):
        value = value.value
    return value


def is_concrete(value: Value) -> bool:
    """Return whether a value is neither wrapped nor traced."""
    return not isinstance(value, (Wrapper, Tracer))


def unshared(value: Value) -> Value:
    """Return a value with a buffer of its own, which outlives JAX's donation of the original's."""
    array = innermost(value)
    if not isinstance(array, (jax.Array, np.ndarray)) or not is_concrete(array) or is_tracing():
        return value
    copy = _copy(array)
    return jax.tree.map(lambda leaf: copy if leaf is array else leaf, shed(value))


@Compiled
def _copy(array: jax.Array) -> jax.Array:
    return array


def has_derivative(value: Value) -> bool:
    """Return whether a value is an array of floating-point or complex numbers."""
    return hasattr(value, "dtype") and is_inexact(value.dtype)


def top_level(values: tuple[Value, ...]) -> Level | None:
    """Return the highest level among values that have been `shed`."""
    levels = [value.level for value in values if isinstance(value, Wrapper)]
    return max(levels, key=lambda level: level.serial, default=None)


def freeze(static: dict[str, Any]) -> Hashable:
    """Return a cache key for static arguments, which tells 1 from 1.0."""
    return (*static.items(), *map(type, static.values())) if static else ()


class Primitive:
    """A pure operation: a JAX kernel, and optionally rules for our levels.

    The kernel takes its operands (arrays, numbers or `None`) by position and hashable static
    arguments by keyword, and returns an array or a tuple of arrays. Calling the primitive binds
    it. Without rules, it is batched and differentiated by JAX's transforms of the kernel.

    Args:
        name: Names the primitive in errors and graphs.
        kernel: The computation.
        linear: The derivative does not depend on the floating-point operands, so the tape keeps
            only their shapes.
        multilinear: The result is linear in each operand on its own, like a product.
        differentiable: If false, the outputs are constants to `grad` and `jvp`.
        keeps_outputs: The `vjp` rule receives the outputs too, after the operands.
    """

    #: `rule(*pairs, **static)` gives a pair, a list of pairs, or `NotImplemented`.
    batch_rule: Callable[..., Any] | None = None
    #: `family(call, pairs, static)` is the rule that it shares with its family, in a form that its
    #: derivatives inherit: it keeps a leading batch in front, and makes one `call`.
    family: Callable[..., Any] | None = None
    #: `vjp(operands, cotangents, wanted, **static)` gives a cotangent or `None` an operand.
    #: Operands that the tape dropped arrive as `Spec`s, and absent cotangents as `None`.
    vjp: Callable[..., Any] | None = None
    #: `jvp(operands, tangents, **static)` gives a tangent or `None` an output.
    jvp: Callable[..., Any] | None = None
    #: Whether those rules give other numbers than JAX's derivative of the kernel does, and if so, any
    #: primitive with the same values whose kernel gives those of `vjp`. Padded kernels need to know.
    is_restated = False
    restated_as: Primitive | None = None
    #: Whether the kernel reuses its first operand's buffer when that is offered. Its `vjp` must then
    #: give a new array first, and use the cotangent last, as this primitive's first operand.
    takes_donation = False
    #: For a kernel that only moves elements, the same in NumPy. See `xla.host`.
    on_host: Callable[..., Any] | None = None

    def __init__(
        self,
        name: str,
        kernel: Callable[..., Any],
        *,
        linear: bool = False,
        multilinear: bool = False,
        differentiable: bool = True,
        keeps_outputs: bool = False,
    ) -> None:
        self.name = name
        self.kernel = kernel
        self.linear = linear
        self.multilinear = multilinear
        self.differentiable = differentiable
        self.keeps_outputs = keeps_outputs
        #: Batched and differentiated forms of this primitive. They live as long as it does.
        self.derived: dict[Hashable, Any] = {}
        self._compiled: dict[Hashable, Compiled] = {}

    def __repr__(self) -> str:
        return f"<primitive {self.name}>"

    def __call__(self, *operands: Value, **static: Any) -> Any:
        """Hand the call to the highest live level among the operands, or run the kernel."""
        top = None
        for operand in operands:
            if isinstance(operand, Wrapper):
                level = operand.level
                if not level.alive:
                    return self(*map(shed, operands), **static)
                if top is None or level.serial > top.serial:
                    top = level
        return self._run(operands, static) if top is None else top.process(self, operands, static)

    def _run(self, operands: tuple[Value, ...], static: dict[str, Any]) -> Any:
        """Run the kernel on arrays or tracers, and tell whoever is watching."""
        if self.takes_donation and (offer := state.donation) and operands[0] is offer[0]:
            self.compiled(static, donate=True).into(offer[1], operands)
            return offer[1][0]
        region = state.region
        is_replaced = region is not None and region.is_symbolic and self.is_restated
        kernel = (region.replacement(self) if is_replaced else self).compiled(static)
        result = kernel(*operands) if region is None else region.run(self, kernel, operands)
        if isinstance(result[0] if type(result) is tuple else result, Tracer):
            if state.recorder is not None:
                result = state.recorder.mark(self, operands, static, result)
            if state.grad_floor or not state.grad_enabled:
                result = jax.lax.stop_gradient(result)  # `no_grad` binds `jax.grad` too
            provenance.note(kernel, operands, result)
        elif state.kernel_log is not None:
            state.kernel_log.append((kernel, operands, result))
        return result

    def compiled(self, static: dict[str, Any], donate: bool = False) -> Compiled:
        """Return the jitted kernel; with `donate`, it reuses its first operand's buffer."""
        key = (freeze(static), donate)
        kernel = self._compiled.get(key)
        if kernel is None:
            function = on_any_mesh(self.specialized(static))
            kernel = self._compiled[key] = (
                Compiled(function, donated=(0,) if donate else ())
                if self.on_host is None
                else Deferred(function, functools.partial(self.on_host, **static))
            )
        return kernel

    def specialized(self, static: dict[str, Any]) -> Callable[..., Any]:
        """Return the kernel as a function of the operands alone."""
        kernel = functools.partial(self.kernel, **static)

        def call(*operands: Value) -> Any:
            result = kernel(*operands)
            return tuple(result) if isinstance(result, (tuple, list)) else result

        call.__name__ = self.name
        return call


def register(op: Primitive) -> Primitive:
    """Add one of the library's primitives to the table that the tests sweep."""
    if PRIMITIVES.setdefault(op.name, op) is not op:
        raise ValueError(f"there is already a primitive called {op.name}")
    return op


def primitive(name: str, **traits: bool) -> Callable[[Callable[..., Any]], Primitive]:
    """Declare the decorated kernel as one of the library's primitives. See `Primitive`."""
    return lambda kernel: register(Primitive(name, kernel, **traits))


def as_tuple(result: Any) -> tuple[Value, ...]:
    """Return a primitive's outputs as a tuple, also when there is one."""
    return result if type(result) is tuple else (result,)
