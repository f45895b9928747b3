"""Primitives and views that users declare from JAX kernels."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, TypeVar, overload

import jax
import jax.numpy as jnp
import numpy as np

from jtransforms.base import dtypes
from jtransforms.base.types import NUMBER_TYPES, Value
from jtransforms.core import history
from jtransforms.core.errors import api_boundary
from jtransforms.core.primitive import Primitive
from jtransforms.dispatch.apply import evaluate
from jtransforms.tensors import access, convert, trees, viewing
from jtransforms.tensors.layout import Layout, dense_layout
from jtransforms.tensors.tensor import Tensor, wrap
from jtransforms.tensors.views.kinds import View
from jtransforms.xla.tracing import x64

Kernel = Callable[..., Any]
K = TypeVar("K", bound=Kernel)


def _in_32_bits(x: Any) -> Any:
    """Return an array as JAX's default mode would have made it."""
    with jax.enable_x64(False):
        dtype = jax.dtypes.canonicalize_dtype(x.dtype)
    return jnp.asarray(x, dtype) if dtype != x.dtype else x


def _as_number(x: Value) -> Value:
    """Give a Python number, which arrives in 64 bits, the width of the running mode."""
    if not getattr(x, "weak_type", False):
        return x
    return jax.lax.convert_element_type(x, type(x.dtype.type().item()))


def _strongly_typed(kernel: Kernel) -> Kernel:
    """Adapt a user's kernel. It sees 64-bit mode only if the user or an operand asks for it."""
    is_chosen = jax.enable_x64.value

    def call(*operands: Value, **static: Any) -> Any:
        arrays = [x for x in operands if isinstance(x, jax.Array) and not x.weak_type]
        kinds = {x.dtype.kind for x in arrays if dtypes.is_64_bit(x.dtype)}
        with jax.enable_x64(is_chosen or bool(kinds)):
            result = kernel(*map(_as_number, operands), **static)
        outputs = result if isinstance(result, (tuple, list)) else [result]
        if not outputs or not all(isinstance(y, (jax.Array, np.ndarray)) for y in outputs):
            raise TypeError(f"the kernel must return an array or a tuple of arrays, got {result!r}")
        keeps_floats = is_chosen or not kinds.isdisjoint("fc")
        typed = [y if keeps_floats or y.dtype.kind not in "fc" else _in_32_bits(y) for y in outputs]
        found = tuple(convert.from_jax(jnp.asarray(y)) for y in typed)
        return found if outputs is result else found[0]

    return call


def _operands(name: str, given: tuple[Any, ...], static: dict[str, Any]) -> list[Any]:
    """Return tensors, numbers and `None`s, after refusing what a kernel cannot be cached on."""
    for keyword, argument in static.items():
        try:
            jax.tree.map(_refuse_tensor, argument, is_leaf=lambda leaf: isinstance(leaf, Tensor))
            hash(argument)
        except TypeError:
            raise TypeError(
                f"{name}: the keyword argument {keyword!r} is static, so it must be hashable and hold "
                f"no tensor; got {type(argument).__name__}. Pass data by position."
            ) from None
    trees.check_dense(name, given)
    return [x if x is None or isinstance(x, NUMBER_TYPES) else convert.to_tensor(x) for x in given]


def _refuse_tensor(leaf: Any) -> None:
    if isinstance(leaf, Tensor):
        raise TypeError


class UserPrimitive(Primitive):
    """A primitive that users call on tensors, and that its batch rule calls on values."""

    def __call__(self, *operands: Any, **static: Any) -> Any:
        """Return tensors if any operand is a tensor, and otherwise values such as `jax.Array`s."""
        if any(isinstance(operand, Tensor) for operand in operands):
            return self._on_tensors(operands, static)
        return super().__call__(*operands, **static)

    @api_boundary
    def _on_tensors(self, operands: tuple[Any, ...], static: dict[str, Any]) -> Any:
        result = evaluate(self, _operands(self.name, operands, static), static)[0]
        return tuple(map(wrap, result)) if type(result) is tuple else wrap(result)


@overload
def define_primitive(kernel: Kernel, /) -> UserPrimitive: ...
@overload
def define_primitive(
    *, name: str | None = None, linear: bool = False, differentiable: bool = True
) -> Callable[[Kernel], UserPrimitive]: ...
def define_primitive(
    kernel: Kernel | None = None,
    /,
    *,
    name: str | None = None,
    linear: bool = False,
    differentiable: bool = True,
) -> Any:
    """Make a JAX kernel a compiled operation on tensors. Use it as a decorator.

    The kernel takes arrays, numbers and `None`s by position and hashable static arguments by
    keyword, and returns an array or a tuple of arrays. It must be pure, as under `jax.jit`. Its
    derivatives are JAX's, and without a rule from `jt.rules` it is batched by `jax.vmap`.

    Args:
        kernel: The computation.
        name: For errors and graphs, if it is not the kernel's own.
        linear: Promises that the kernel is linear in its floating-point operands taken together,
            so that reverse mode need not keep them.
        differentiable: If false, the results are constants to every derivative.
    """

    def declare(kernel: Kernel) -> UserPrimitive:
        typed = _strongly_typed(kernel)
        op = UserPrimitive(
            name or getattr(kernel, "__name__", "primitive"),
            typed if differentiable else lambda *xs, **kw: jax.lax.stop_gradient(typed(*xs, **kw)),
            linear=linear,
            differentiable=differentiable,
        )
        op.__doc__ = kernel.__doc__
        return op

    return declare if kernel is None else declare(kernel)


def _spec(value: Any) -> Any:
    return jax.ShapeDtypeStruct(value.shape, value.dtype) if hasattr(value, "shape") else value


class UserView:
    """A function from a tensor to a view of it. See `define_view`."""

    def __init__(self, kernel: Kernel) -> None:
        name = getattr(kernel, "__name__", "view")
        self.__doc__ = kernel.__doc__
        #: The primitives that read the view and write it back, for `jt.rules`.
        self.read = Primitive(name, _strongly_typed(kernel))
        self.write_back: Primitive | None = None
        self._view = View(name, self.read, self._layout)

    def _layout(self, base: Layout, *state: Value, **static: Any) -> Layout:
        spec = jax.ShapeDtypeStruct(base.shape, base.dtype.dtype)
        with x64():
            result = jax.eval_shape(self.read.compiled(static), spec, *map(_spec, state))
        if isinstance(result, tuple):
            raise TypeError(f"{self._view.name}: the kernel of a view must return one array")
        dense = dense_layout(result.shape, result.dtype)
        return dense.but(mapped=base.mapped, strided=False)

    @api_boundary
    def __call__(self, input: Tensor, *state: Any, **static: Any) -> Tensor:
        """Return the view. Tensors among `state` are read now, and must not need a derivative."""
        name = self._view.name
        base, *operands = _operands(name, (convert.to_tensor(input), *state), static)
        given = [access.value_of(operand) for operand in operands]
        if any(map(history.is_tracked, given)):
            raise RuntimeError(
                f"{name}: only the first argument of a view has a derivative. Detach the others."
            )
        return viewing.view_of(base, self._view(*given, **static))

    def define_inverse(self, kernel: K) -> K:
        """Allow writes: `kernel(base, view, *state, **static)` gives the base with `view` put back.

        It is a write-back, not a gradient: what the view does not show must stay as it was.
        """
        name, typed = f"{self._view.name}_scatter", _strongly_typed(kernel)

        def checked(base: jax.Array, *rest: Value, **static: Any) -> Any:
            result = typed(base, *rest, **static)
            if _spec(result) != _spec(base):
                raise RuntimeError(
                    f"{name}: the inverse must return an array like the base, {_spec(base)}; got "
                    f"{_spec(result)}"
                )
            return result

        if self.write_back is not None:
            raise RuntimeError(f"the view {self._view.name} already has an inverse")
        self._view.inverse = self.write_back = Primitive(name, checked)
        return kernel


def define_view(kernel: Kernel) -> UserView:
    """Make a JAX kernel a view: a result that shares its storage with the first argument.

    `kernel(base, *state, **static)` gives the view's values. The state is numbers or arrays, such
    as indices, and may be traced or batched. The view follows writes to its base, and can itself
    be written to once its `define_inverse` has been used. It has no real strides, so `as_strided`
    on it raises.
    """
    return UserView(kernel)
