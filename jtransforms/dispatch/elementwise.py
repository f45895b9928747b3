"""What every pointwise operator shares: promotion, broadcasting and the result's strides."""

from __future__ import annotations

import enum
import functools
from collections.abc import Callable
from typing import Any, Protocol

import jax
import jax.numpy as jnp
from jax.custom_derivatives import SymbolicZero

from jtransforms.base import dtypes, shapes
from jtransforms.base.dtypes import BOOLEAN, COMPLEX, FLOATING, INTEGRAL, DType
from jtransforms.base.promotion import Promotion
from jtransforms.core.primitive import Primitive, register
from jtransforms.core.values import cast_array
from jtransforms.dispatch.apply import evaluate, result_type
from jtransforms.dispatch.operator import Operand, operator
from jtransforms.dispatch.tags import ARITHMETIC
from jtransforms.tensors.layout import pointwise_strides
from jtransforms.tensors.tensor import Tensor, wrap

#: The categories of type that a primitive may compute in.
ANY: tuple[int, ...] = (BOOLEAN, INTEGRAL, FLOATING, COMPLEX)
NUMERIC: tuple[int, ...] = (INTEGRAL, FLOATING, COMPLEX)
ORDERED: tuple[int, ...] = (BOOLEAN, INTEGRAL, FLOATING)
REAL: tuple[int, ...] = (INTEGRAL, FLOATING)
BITS: tuple[int, ...] = (BOOLEAN, INTEGRAL)


class Pointwise(Primitive):
    """A primitive that applies `function` to broadcast operands of one promoted type.

    Args:
        name: The primitive's name.
        function: Takes arrays, and any static keywords. 16-bit floats arrive as float32.
        promotion: How the operands' common type becomes the type to compute in.
        masks: How many leading operands keep their type and take no part in promotion.
        accepts: The categories of type that it computes in. Others are refused.
        widen: If false, 16-bit floats arrive as they are, and numbers are rounded to them.
        **traits: See `Primitive`.
    """

    def __init__(
        self,
        name: str,
        function: Callable[..., Any],
        promotion: Promotion = Promotion.DEFAULT,
        *,
        masks: int = 0,
        accepts: tuple[int, ...] = ANY,
        widen: bool = True,
        **traits: bool,
    ) -> None:
        def kernel(*operands: Any, dtype: Any, **static: Any) -> jax.Array:
            wide = dtypes.working_type(dtype) if widen else dtype
            promoted = [x if x is None else cast_array(x, wide) for x in operands[masks:]]
            result: jax.Array = function(*operands[:masks], *promoted, **static)
            return cast_array(result, dtype) if result.dtype == wide else result

        super().__init__(name, kernel, **traits)
        self.promotion = promotion
        self.masks = masks
        self.accepts = accepts
        register(self)

    def on(self, *operands: Any, dtype: DType | None = None, **static: Any) -> Tensor:
        """Apply the primitive to tensors, numbers and `None`s. `dtype` overrides the promotion."""
        if dtype is None:
            dtype = self.promotion.apply(result_type(*operands[self.masks :]))
        if dtype.category not in self.accepts:
            raise NotImplementedError(
                f"{self.name} is not implemented for {dtype}. Convert the operands with .to()."
            )
        layouts, given, is_plain = [], list(operands), True
        for position, operand in enumerate(operands):
            if isinstance(operand, Tensor):
                layouts.append(operand._layout)
                is_plain = is_plain and operand._layout.plain
            elif operand is not None and position >= self.masks:
                given[position] = dtypes.fit_number(operand, dtype, wrap=True)
        if len(layouts) > 1 and any(layout.shape != layouts[0].shape for layout in layouts):
            shape = shapes.broadcast(*(layout.shape for layout in layouts), name=self.name)
            shapes.check_size(self.name, shape, dtype)
        static["dtype"] = dtype.dtype
        result, is_new = evaluate(self, given, static)
        strides = None if is_plain else pointwise_strides(result.shape, layouts)
        return wrap(result, strides, owned=is_new)


class Numbers(enum.Enum):
    """Which operands of a binary operator may be Python numbers. PyTorch raises for the rest."""

    NEITHER = "both operands must be tensors"
    SECOND = "the first operand must be a tensor"
    EITHER = "at least one operand must be a tensor"

    def check(self, name: str, first: object, second: object) -> None:
        """Refuse operands that break this rule."""
        if isinstance(first, Tensor):
            is_allowed = self is not Numbers.NEITHER or isinstance(second, Tensor)
        else:
            is_allowed = self is Numbers.EITHER and isinstance(second, Tensor)
        if not is_allowed:
            raise TypeError(
                f"{name}: {self.value}, got {type(first).__name__} and {type(second).__name__}. "
                "Wrap a number in jt.tensor()."
            )


def limits_of(dtype: Any) -> Any:
    """Return the `finfo` or the `iinfo` of a NumPy type."""
    describe: Callable[[Any], Any] = jnp.iinfo if dtype.kind in "iu" else jnp.finfo
    return describe(dtype)


def with_slopes(
    function: Callable[..., jax.Array], *slopes: Callable[..., jax.Array] | None
) -> Callable[..., jax.Array]:
    """Replace JAX's derivative of a pointwise function of arrays.

    Each operand has a `slope(tangent, result, *operands)` that gives its share of the result's
    tangent, or `None` if it has no share. Operands that are not varied add nothing, not even NaN.
    """
    sloped = jax.custom_jvp(lambda *operands: function(*operands))

    def rule(operands: tuple[Any, ...], tangents: tuple[Any, ...]) -> tuple[jax.Array, jax.Array]:
        result = sloped(*operands)
        terms = [
            slope(tangent, result, *operands)
            for slope, tangent in zip(slopes, tangents, strict=True)
            if slope is not None and not isinstance(tangent, SymbolicZero)
        ]
        if not terms:
            return result, jnp.zeros_like(result)
        return result, jnp.broadcast_to(functools.reduce(jnp.add, terms), result.shape)

    sloped.defjvp(rule, symbolic_zeros=True)

    def call(*operands: Any) -> jax.Array:
        is_inexact = any(jnp.issubdtype(x.dtype, jnp.inexact) for x in operands)
        return sloped(*operands) if is_inexact else function(*operands)

    return call


class Unary(Protocol):
    """An operator of one tensor."""

    def __call__(self, input: Tensor, *, out: Tensor | None = None) -> Tensor: ...


class Binary(Protocol):
    """An operator of two tensors or numbers."""

    def __call__(self, input: Operand, other: Operand, *, out: Tensor | None = None) -> Tensor: ...


def _publish(definition: Callable[..., Tensor], name: str, doc: str, **forms: Any) -> Any:
    definition.__doc__ = doc
    return operator(name=name, tags=ARITHMETIC, **forms)(definition)


def unary(
    name: str,
    function: Callable[..., Any],
    doc: str,
    promotion: Promotion = Promotion.INT_TO_FLOAT,
    *,
    namespace: str = "",
    inplace: bool = True,
    dunder: str | None = None,
    **traits: Any,
) -> Unary:
    """Declare a pointwise primitive of one tensor, with its operator. See `Pointwise`."""
    op = Pointwise(name, function, promotion, **traits)

    def definition(input: Tensor) -> Tensor:
        return op.on(input)

    public: Unary = _publish(
        definition, name, doc, namespace=namespace, inplace=inplace, dunder=dunder
    )
    return public


def special_unary(name: str, function: Callable[..., Any], doc: str) -> Unary:
    """Declare a function of real numbers that only the `special` namespace has."""
    return unary(name, function, doc, namespace="special", inplace=False, accepts=ORDERED)


def binary(
    name: str,
    function: Callable[..., Any],
    doc: str,
    promotion: Promotion = Promotion.DEFAULT,
    *,
    numbers: Numbers = Numbers.NEITHER,
    namespace: str = "",
    inplace: bool = True,
    dunder: str | None = None,
    **traits: Any,
) -> Binary:
    """Declare a pointwise primitive of two operands, with its operator. See `Pointwise`."""
    op = Pointwise(name, function, promotion, **traits)

    def definition(input: Operand, other: Operand) -> Tensor:
        numbers.check(name, input, other)
        return op.on(input, other)

    public: Binary = _publish(
        definition, name, doc, namespace=namespace, inplace=inplace, dunder=dunder
    )
    return public
