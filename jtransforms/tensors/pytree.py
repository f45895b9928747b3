"""`Tensor` as a JAX pytree."""

from __future__ import annotations

import itertools
import sys
from collections.abc import Callable
from typing import Any, NoReturn

import jax

from jtransforms.base import dtypes
from jtransforms.base.types import Shape, Value
from jtransforms.core import frames
from jtransforms.core.batching import VmapLevel
from jtransforms.core.primitive import Wrapper, wrappers
from jtransforms.core.rebatch import remove_batch
from jtransforms.tensors import convert
from jtransforms.tensors.access import read
from jtransforms.tensors.layout import dense_layout
from jtransforms.tensors.tensor import Tensor, handle, wrap
from jtransforms.xla.tracing import trace_state


def refuse_live(
    action: str, way_out: str = "Run JAX code on it with jt.call_jax(function, *tensors)."
) -> NoReturn:
    """Refuse to hand JAX or NumPy a value that one of our levels has wrapped."""
    raise TypeError(
        f"{action} is not possible for a tensor that vmap, grad or jvp is tracking: the batch or "
        f"the gradient would be lost. {way_out}"
    )


class LiveLeaf:
    """What JAX's tree functions see of a tensor with a live level. It has arithmetic only."""

    __slots__ = ("_value",)

    # JAX's errors about an unknown argument print its class, so the way out stands there.
    __qualname__ = "LiveLeaf (tracked by vmap, grad or jvp: run JAX code on it with jt.call_jax)"

    __array_priority__ = 1000

    def __init__(self, value: Value) -> None:
        self._value = value

    @property
    def shape(self) -> Shape:
        """The logical shape."""
        shape: Shape = self._value.shape
        return shape

    @property
    def ndim(self) -> int:
        """The logical rank."""
        return len(self.shape)

    @property
    def dtype(self) -> Any:
        """The NumPy dtype."""
        return self._value.dtype

    @property
    def weak_type(self) -> NoReturn:
        """JAX asks for this when it is about to trace the leaf as an array."""
        refuse_live("A JAX operation")

    def __array__(self, *args: Any, **kwargs: Any) -> NoReturn:
        refuse_live("Conversion to an array")

    def __bool__(self) -> NoReturn:
        refuse_live("A truth test of a pytree leaf")

    def __getitem__(self, index: Any) -> NoReturn:
        refuse_live("Indexing a pytree leaf")

    def __getattr__(self, name: str) -> NoReturn:
        # An AttributeError, so that `hasattr` probes pass by.
        raise AttributeError(
            f"the pytree leaf of a tracked tensor has arithmetic only, not .{name}. Use "
            "jt.call_jax, or pass is_leaf=lambda x: isinstance(x, jt.Tensor) to the tree function."
        )

    def __repr__(self) -> str:
        return f"<tracked tensor of shape {self.shape}: use jt.call_jax to run JAX code on it>"


def _leaf_of(tensor: Tensor) -> Any:
    value = read(tensor)
    return LiveLeaf(value) if isinstance(value, Wrapper) else value


def _arithmetic(name: str) -> Callable[..., Any]:
    def method(self: LiveLeaf, *others: Any) -> Any:
        result = getattr(wrap(self._value), name)(*others)
        return result if result is NotImplemented else _leaf_of(result)

    return method


for _name in ("add", "sub", "mul", "truediv", "floordiv", "mod", "pow", "matmul"):
    setattr(LiveLeaf, f"__{_name}__", _arithmetic(f"__{_name}__"))
    setattr(LiveLeaf, f"__r{_name}__", _arithmetic(f"__r{_name}__"))
for _name in ("neg", "pos", "abs", "lt", "le", "gt", "ge", "eq", "ne"):
    setattr(LiveLeaf, f"__{_name}__", _arithmetic(f"__{_name}__"))

convert.CONVERTERS.append(lambda x: wrap(x._value) if type(x) is LiveLeaf else NotImplemented)


class _Pending:
    """Stands for the storage or the layout of a tensor that JAX rebuilt around a non-array.

    JAX passes `None`, axis numbers and the like to `unflatten`, so only a real use converts it.
    """

    def __init__(self, tensor: Tensor, slot: str, leaf: Any) -> None:
        self.tensor, self.slot, self.leaf = tensor, slot, leaf

    def __getattr__(self, name: str) -> Any:
        tensor = self.tensor
        if self.slot == "_layout" and isinstance(self.leaf, jax.ShapeDtypeStruct):
            return getattr(dense_layout(self.leaf.shape, self.leaf.dtype), name)
        if pending_leaf(tensor):
            opened = wrap(convert.to_value(self.leaf))
            tensor._storage, tensor._layout = opened._storage, opened._layout
        return getattr(getattr(tensor, self.slot), name)


def pending_leaf(tensor: Tensor) -> tuple[Any, ...]:
    """Return the non-array that JAX put into a tensor, alone in a tuple, or an empty tuple."""
    storage: Any = tensor._storage
    return (storage.leaf,) if type(storage) is _Pending else ()


def _is_for_debugging() -> bool:
    """Return whether `jax.debug` is taking a tensor apart. It only looks, so no level is lost."""
    callers = itertools.islice(frames.stack(sys._getframe()), 6)
    return any(frame.f_globals is jax.debug.print.__globals__ for frame in callers)


def _as_shown(value: Value) -> Value:
    """Return the array inside a value, with the outermost batch first."""
    for wrapper in list(wrappers(value)):
        level = wrapper.level
        value = remove_batch(value, level, 0) if isinstance(level, VmapLevel) else value.value
    return value


def _flatten(tensor: Tensor) -> tuple[tuple[Any, ...], None]:
    (leaf,) = pending_leaf(tensor) or (_leaf_of(tensor),)
    if type(leaf) is LiveLeaf and _is_for_debugging():
        return (_as_shown(leaf._value),), None
    return (leaf,), None


def _unflatten(_: None, children: Any) -> Tensor:
    (leaf,) = children
    if type(leaf) is LiveLeaf:
        return wrap(leaf._value)
    if isinstance(leaf, jax.Array) and dtypes.is_supported(leaf.dtype) and not leaf.weak_type:
        return wrap(leaf)
    parts: Any = None
    tensor = handle(parts, parts, origin=trace_state())
    parts = _Pending(tensor, "_storage", leaf), _Pending(tensor, "_layout", leaf)
    tensor._storage, tensor._layout = parts
    return tensor


jax.tree_util.register_pytree_node(Tensor, _flatten, _unflatten)
