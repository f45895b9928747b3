"""Tensors with run-time sizes."""

from __future__ import annotations

import operator
from collections.abc import Hashable, Sequence
from typing import Any, NoReturn

import jax

from jtransforms.base import shapes
from jtransforms.base.dtypes import DType
from jtransforms.base.types import Size
from jtransforms.core import agreement, checks, conditions, values
from jtransforms.core.primitive import Primitive
from jtransforms.tensors import access
from jtransforms.tensors.extents import Extent, check_same_size, joined_extent, split_extent
from jtransforms.tensors.layout import dense_strides, memory_order
from jtransforms.tensors.tensor import Tensor, wrap
from jtransforms.tensors.viewing import view_of
from jtransforms.tensors.views import kinds as views
from jtransforms.tensors.views.kernels import Cut

_real_p = Primitive(
    "real_entries",
    lambda length, *, shape, dim: jax.lax.broadcasted_iota(length.dtype, shape, dim) < length,
    differentiable=False,
)


def _are_known(extents: Sequence[Extent | None]) -> bool:
    return all(checks.is_known(n.value) for extent in extents if extent for n in extent.counts)


class PaddedTensor(Tensor):
    """A tensor with sizes that are data. `jtransforms.padded` runs operators on it.

    Args:
        full: Has room for the largest sizes, and the real entries first along each dimension.
        extents: The run-time size of each dimension, or `None` for a fixed one.
        is_slice: Whether it is a view of one of the user's dense tensors.
    """

    __slots__ = ("_extents", "_full", "_is_slice")

    def __init__(
        self, full: Tensor, extents: Sequence[Extent | None], is_slice: bool = False
    ) -> None:
        self._full, self._extents, self._is_slice = full, tuple(extents), is_slice

    def _dense(self, action: str) -> Tensor:
        """Return a view of the real entries. See `Count.known`."""
        cuts = [Cut(dim, x.known(action)) for dim, x in enumerate(self._extents) if x is not None]
        cuts = [cut for cut in cuts if cut.size != self._full.size(cut.dim)]
        steps = [views.window(*[0] * len(cuts), cuts=tuple(cuts))] if cuts else []
        return view_of(self._full, *steps)

    def _settled(self, action: str) -> Tensor:
        """Like `_dense`, but without the gaps that padding leaves, even if that takes a copy."""
        view = self._dense(action)
        if self._is_slice or view._layout.is_dense or not self._full._layout.is_dense:
            return view
        order = memory_order(view._layout.strides)
        return wrap(access.read(view), dense_strides(view._layout.shape, order))

    def _masked(self) -> Tensor:
        """Return a copy of the whole room, with zeros as the padding."""
        value = access.read(self._full)
        for dim, extent in enumerate(self._extents):
            if extent is not None:
                is_real = _real_p(extent.value, shape=value.shape, dim=dim)
                value = conditions.select(is_real, value, values.zeros_like(value))
        return wrap(value)

    def __getattr__(self, name: str) -> Any:
        # Whatever needs a fixed shape or a storage ends up here, since those slots stay empty.
        if name in Tensor.__slots__:
            return getattr(self._dense("This use of a tensor with a run-time size"), name)
        raise AttributeError(f"'Tensor' object has no attribute {name!r}")

    def __repr__(self) -> str:
        pairs = zip(self._extents, self._full.shape, strict=True)
        sizes = ", ".join(f"at most {n}" if extent else str(n) for extent, n in pairs)
        return f"tensor(<run-time size>, size=({sizes}), dtype={self.dtype})"

    @property
    def dtype(self) -> DType:
        """The type of the elements."""
        return self._full.dtype

    @property
    def ndim(self) -> int:
        """The number of dimensions."""
        return self._full.ndim

    @property
    def shape(self) -> Size:
        """The size of each dimension, with a `Length` for one that is data."""
        return Size(map(self.size, range(self.ndim)))

    def size(self, dim: Any = None) -> Any:
        """Return the shape, or the size of one dimension."""
        if dim is None:
            return self.shape
        extent = self._extents[shapes.wrap_dim(dim, self.ndim)]
        return self._full.size(dim) if extent is None else extent.shown()

    def __len__(self) -> int:
        return operator.index(self.size(0))

    def _parts(self) -> tuple[Any, Hashable]:
        holders, rests = zip(*map(split_extent, self._extents), strict=True)
        return (self._full, holders), (rests, self._is_slice)

    @classmethod
    def _from_parts(cls, parts: Any, rest: Any) -> Tensor:
        tensor = cls(parts[0], [*map(joined_extent, parts[1], rest[0])], rest[1])
        return tensor._settled("") if _are_known(tensor._extents) else tensor

    def _open(self) -> tuple[Tensor, Any]:
        return self._full, _Shell(self)


def padded(full: Tensor, extents: Sequence[Extent | None], is_slice: bool = False) -> Tensor:
    """Return a `PaddedTensor`, or `full` itself if all its sizes are fixed."""
    return PaddedTensor(full, extents, is_slice) if any(extents) else full


def along(full: Tensor, dim: int, extent: Extent) -> Tensor:
    """Return a tensor of which one dimension is padded."""
    return PaddedTensor(full, [extent if each == dim else None for each in range(full.ndim)])


def parts_of(tensor: Tensor) -> tuple[Tensor, tuple[Extent | None, ...]]:
    """Undo `padded`."""
    if isinstance(tensor, PaddedTensor):
        return tensor._full, tensor._extents
    return tensor, (None,) * tensor.ndim


class _Shell:
    """What a derivative with respect to a padded tensor, or of one, has in common with it."""

    def __init__(self, like: PaddedTensor) -> None:
        self.like = like

    def _refuse(self) -> NoReturn:
        action = "A Jacobian of a tensor with a run-time size"
        for extent in filter(None, self.like._extents):
            agreement.split_by(extent.value, action)
        raise checks.Undecided(f"{action} has no fixed shape. Use vjp or jvp.")

    def unflatten(self, children: Sequence[Any]) -> Any:
        (full,) = children
        if not isinstance(full, Tensor):
            return None if full is None else repr(self.like)
        if type(full) is not Tensor or full.shape != self.like._full.shape:
            self._refuse()
        return PaddedTensor(full, self.like._extents)

    def fit(self, other: Any) -> Tensor:
        like, (full, extents) = self.like._full, parts_of(other)
        if full.ndim != like.ndim:
            return full
        for dim, (ours, theirs) in enumerate(zip(self.like._extents, extents, strict=True)):
            if ours is None and theirs is None:
                continue
            if not (ours and theirs and ours.identity == theirs.identity):
                sizes = (
                    ours.value if ours else like.size(dim),
                    theirs.value if theirs else full.size(dim),
                )
                check_same_size("a tangent, a cotangent or a carried tensor", *sizes)
            value, room = (
                access.read(full.narrow(dim, 0, min(full.size(dim), like.size(dim)))),
                like.size(dim),
            )
            missing = [room - n if each == dim else n for each, n in enumerate(value.shape)]
            full = wrap(values.concatenate([value, values.full(missing, False, value.dtype)], dim))
        return PaddedTensor(full, self.like._extents)._masked()


# JAX's own transforms take only fixed shapes.
jax.tree_util.register_pytree_node(
    PaddedTensor,
    lambda tensor: ((tensor._dense("Passing a tensor to JAX"),), None),
    lambda _, parts: next(iter(parts)),
)
