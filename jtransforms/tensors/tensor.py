"""`Tensor`: a mutable handle on a storage. This module holds its metadata; operators add the rest."""

from __future__ import annotations

import builtins
from collections.abc import Hashable
from typing import Any, cast, overload

from jtransforms.base.dtypes import DType
from jtransforms.base.shapes import wrap_dim
from jtransforms.base.types import Shape, Size, Value
from jtransforms.core.state import state
from jtransforms.tensors.layout import Layout, dense_layout
from jtransforms.tensors.methods import Methods
from jtransforms.tensors.passing import Passing
from jtransforms.tensors.storage import Gate, Storage
from jtransforms.tensors.views.chain import Chain


class Tensor(Methods, Passing):
    """A multi-dimensional array with real views and in-place updates.

    Make one with `jt.tensor`, `jt.as_tensor` or a factory such as `jt.zeros`.
    """

    __slots__ = (
        "__dict__",
        "__weakref__",
        "_base",
        "_chain",
        "_gate",
        "_layout",
        "_lineage",
        "_origin",
        "_storage",
    )

    #: Makes the operators of NumPy's subclasses, and of pandas, defer to ours.
    __array_priority__ = 1000

    _storage: Storage
    _layout: Layout
    _chain: Chain
    _gate: Gate | None
    #: For a view that is tracked, see `lineage`.
    _lineage: Any
    #: The tensor that this one is a view of, if any.
    _base: Tensor | None
    #: JAX's trace state when this handle was made.
    _origin: Any

    def __hash__(self) -> builtins.int:
        return id(self)

    @classmethod
    def _intercept(cls, op: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        """Run an operator that has an instance of this subclass among its arguments.

        Returning `NotImplemented` leaves the call to the next subclass among them. By default the
        instances count as plain tensors, and the results are of the subclass.
        """
        given = [x for item in (*args, *kwargs.values()) for x in _items(item) if type(x) is cls]
        try:
            for tensor in given:
                tensor.__class__ = Tensor
            result = op.run(args, kwargs)
        finally:
            for tensor in given:
                tensor.__class__ = cls
        for tensor in _items(result):
            if type(tensor) is Tensor and not any(tensor is x for x in (*args, *kwargs.values())):
                tensor.__class__ = cls
        return result

    def _parts(self) -> tuple[Any, Hashable]:
        """Return the pytree of dense tensors inside an instance of a subclass, and all the rest."""
        return handle(
            self._storage, self._layout, self._chain, self._gate, self._base, self._origin
        ), None

    @classmethod
    def _from_parts(cls, parts: Any, rest: Any) -> Tensor:
        """Undo `_parts`."""
        tensor = parts[...]
        tensor.__class__, tensor._base = cls, parts._base
        return cast(Tensor, tensor)

    def _open(self) -> tuple[Tensor, Any]:
        """Return the dense tensor that derivatives are taken of, and a subclass's shell around it.

        `shell.unflatten([dense])` closes it again, and `shell.fit(other)` gives the dense tensor
        for a tangent or a cotangent.
        """
        return self, None

    def _map(self, name: str, run: Any, leaves: list[Any], dims: list[Any], chunk: Any) -> Any:
        """Do the work of a `vmap` that maps this instance of a subclass. See `chunking.Run`."""
        return NotImplemented

    @property
    def shape(self) -> Size:
        """The size of each dimension. Under `vmap`, that of one example."""
        return Size(self._layout.shape)

    @property
    def dtype(self) -> DType:
        """The type of the elements."""
        return self._layout.dtype

    @property
    def __numpy_dtype__(self) -> Any:
        # `jnp.asarray` asks NumPy for the type before it converts.
        return self.dtype.dtype

    @property
    def ndim(self) -> builtins.int:
        """The number of dimensions."""
        return len(self._layout.shape)

    @property
    def is_nested(self) -> builtins.bool:
        """Whether this is a nested (ragged) tensor."""
        return False

    def dim(self) -> builtins.int:
        """Return the number of dimensions."""
        return self.ndim

    ndimension = dim

    @overload
    def size(self, dim: None = None) -> Size: ...
    @overload
    def size(self, dim: builtins.int) -> builtins.int: ...
    def size(self, dim: builtins.int | None = None) -> Size | builtins.int:
        """Return the shape, or the size of one dimension."""
        return self.shape if dim is None else _entry(self._layout.shape, dim)

    @overload
    def stride(self, dim: None = None) -> Shape: ...
    @overload
    def stride(self, dim: builtins.int) -> builtins.int: ...
    def stride(self, dim: builtins.int | None = None) -> Shape | builtins.int:
        """Return the strides that PyTorch would have, or that of one dimension."""
        if state.recorder is not None:
            state.recorder.note_stride()
        return self._layout.strides if dim is None else _entry(self._layout.strides, dim)

    def __len__(self) -> builtins.int:
        if not self._layout.shape:
            raise TypeError("len() of a 0-d tensor")
        return self._layout.shape[0]


def _items(thing: Any) -> list[Any]:
    return (
        [x for item in thing for x in _items(item)] if isinstance(thing, (list, tuple)) else [thing]
    )


def _entry(entries: Shape, dim: int) -> int:
    if not entries:
        raise IndexError(f"dimension specified as {dim} but the tensor has no dimensions")
    return entries[wrap_dim(dim, len(entries))]


def handle(
    storage: Storage,
    layout: Layout,
    chain: Chain = (),
    gate: Gate | None = None,
    base: Tensor | None = None,
    origin: Any = None,
) -> Tensor:
    """Make a tensor from its parts."""
    tensor = object.__new__(Tensor)
    tensor._storage = storage
    tensor._layout = layout
    tensor._chain = chain
    tensor._gate = gate
    tensor._base = base
    tensor._lineage = None
    tensor._origin = storage.trace if origin is None else origin
    return tensor


def wrap(value: Value, strides: Shape | None = None, *, owned: bool = False) -> Tensor:
    """Make a tensor with a new storage that holds `value`. Any `strides` must be dense."""
    layout = dense_layout(value.shape, value.dtype, strides)
    return handle(Storage(value, layout, owned), layout)
