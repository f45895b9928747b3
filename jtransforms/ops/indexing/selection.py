"""`x[mask]` for a batched or traced mask, which has no static shape and so is deferred.

Unselected entries are carried along, and each operator sees harmless values in their place. The
`where` that puts those there also stops whatever derivative comes back, NaN included.
"""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import Any, NamedTuple, NoReturn, TypeAlias

import jax

from jtransforms.base import dtypes, shapes
from jtransforms.base.dtypes import DType
from jtransforms.base.types import Shape, Value
from jtransforms.core import history
from jtransforms.core.state import state
from jtransforms.dispatch.apply import apply, copied, result_type
from jtransforms.dispatch.operator import Operand, Operator
from jtransforms.ops.basics.writes import copy_, is_same_view
from jtransforms.ops.indexing.addressing import check_same_dtype, reshaped, without_leading_ones
from jtransforms.ops.indexing.kernels import slice_mask_p
from jtransforms.ops.indexing.masking import choose, lined_up, realigned, spread
from jtransforms.ops.indexing.subscripts import check_uncut, slice_indices
from jtransforms.ops.pointwise.choosing import where_p
from jtransforms.ops.views.slicing import position_of
from jtransforms.tensors import access, trees
from jtransforms.tensors.layout import preserved_strides
from jtransforms.tensors.tensor import Tensor
from jtransforms.tensors.viewing import view_of

Handler: TypeAlias = Callable[[Operator, tuple[Any, ...], dict[str, Any]], Any]

#: How the operators that are not tagged as pointwise treat selections, by name.
HANDLERS: dict[str, Handler] = {}


class Mask(NamedTuple):
    """A mask as it was when it selected something."""

    #: Its elements, as a vector.
    flat: Tensor
    #: A view of the user's tensor, and what its storage held.
    source: Tensor
    contents: Value
    #: Whether it is that of a slice such as `i:i + 4`, and so as a rule selects everything.
    is_window: bool = False

    @classmethod
    def of(cls, mask: Tensor) -> Mask:
        """Take a snapshot, which later writes to the mask do not reach."""
        flat = reshaped(copied(mask), (mask._layout.numel,))
        return cls(flat, view_of(mask), access.locate(mask).value)

    def is_same(self, other: Mask) -> bool:
        """Return whether two masks are certain to be equal."""
        return self.contents is other.contents and is_same_view(self.source, other.source)


class _Unsized(RuntimeError):
    """An action needs the number of selected entries."""


class Selection(Tensor):
    """The entries of one dimension that a mask selects, whose number is not known."""

    __slots__ = ("_checked_in", "_dim", "_full", "_mask")

    def __init__(self, full: Tensor, dim: int, mask: Mask) -> None:
        #: All entries, selected or not. In-place operators write to it.
        self._full = full
        self._dim = dim
        self._mask = mask
        self._checked_in: Any = None

    def _sizes(self) -> str:
        sizes = ["?" if dim == self._dim else str(n) for dim, n in enumerate(self._full.shape)]
        return f"({', '.join(sizes)}{',' * (len(sizes) == 1)})"

    def _refuse(self, action: str) -> NoReturn:
        raise _Unsized(
            f"{action} is not possible for a selection of shape {self._sizes()}: its size depends "
            "on the data, since the mask or the slice bounds are batched or traced. It supports "
            "operators that treat each entry alone, reductions, and assignment through a mask. "
            "Otherwise keep the full shape with jt.where(mask, x, other), or use narrow "
            "for a slice of fixed length."
        )

    def _dense(self, action: str) -> Tensor:
        """Return the entries of a window, which must all be selected. Refuse any other selection."""
        if not self._mask.is_window:
            self._refuse(action)
        if self._checked_in != (scope := (state.region, state.condition)):
            check_uncut(self._mask.flat)
            self._checked_in = scope
        return self._full

    def __getattr__(self, name: str) -> Any:
        # Whatever needs a shape or a storage ends up here, since those slots stay empty.
        if name in Tensor.__slots__:
            return getattr(self._dense("Using the shape or the storage"), name)
        raise AttributeError(f"'Tensor' object has no attribute {name!r}")

    def __repr__(self) -> str:
        return f"tensor(<data-dependent selection>, size={self._sizes()}, dtype={self.dtype})"

    def __format__(self, format_spec: str) -> str:
        return self._refuse("Formatting a number") if format_spec else repr(self)

    @property
    def dtype(self) -> DType:
        """The type of the elements."""
        return self._full.dtype

    @property
    def ndim(self) -> int:
        """The number of dimensions."""
        return self._full.ndim

    def size(self, dim: Any = None) -> Any:
        """Return the size of a dimension other than the selected one."""
        if dim is None or shapes.wrap_dim(dim, self.ndim) == self._dim:
            return self._dense("size()").size(dim)
        return self._full.size(dim)

    def _parts(self) -> tuple[Any, None]:
        return (self._dense("Passing into or out of a transform"),), None

    @classmethod
    def _from_parts(cls, parts: Any, rest: Any) -> Tensor:
        dense: Tensor = parts[0]
        return dense

    @classmethod
    def _intercept(cls, op: Operator, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        handler = HANDLERS.get(op.name, pointwise if "pointwise" in op.tags else refuse)
        try:
            return handler(op, args, kwargs)
        except _Unsized:
            found = _selections((args, kwargs))
            if not all(x._mask.is_window for x in found) or op.tags >= {"view", "inplace"}:
                raise
        dense = lambda x: x._dense(op.name) if isinstance(x, Selection) else x
        return op.run(*trees.tree_map(dense, (args, kwargs)))

    def _keep(self) -> Tensor:
        return lined_up(self._mask.flat, self._dim, self.ndim)

    def _filled(self, filler: Operand = 1) -> Tensor:
        """Return a new tensor with `filler` for the unselected entries."""
        return choose(self._keep(), self._full, filler)

    def _moved_to(self, name: str, mask: Mask) -> Selection:
        """Return the same entries, at the places that another mask selects."""
        if mask.is_same(self._mask):
            return self
        full = realigned(name, self._full, self._dim, self._mask.flat, mask.flat)
        return Selection(full, self._dim, mask)


# Registered so that JAX's own transforms explain the refusal too.
jax.tree_util.register_pytree_node(Selection, Selection._parts, lambda _, parts: next(iter(parts)))


def _selections(arguments: Any) -> list[Selection]:
    return [leaf for leaf in trees.flatten(arguments)[0] if isinstance(leaf, Selection)]


def refuse(op: Operator, args: tuple[Any, ...], kwargs: dict[str, Any]) -> NoReturn:
    """Raise the error for an operator that needs to know a selection's size."""
    _selections((args, kwargs))[0]._refuse(op.name)


def _size_from_end(tensor: Tensor, back: int) -> int:
    return tensor._layout.shape[-back] if back <= tensor.ndim else 1


def pointwise(op: Operator, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    """Run an operator that treats each element alone on all entries."""
    given = [*args, *kwargs.values()]
    first = _selections(given)[0]
    is_in_place = "inplace" in op.tags
    if is_in_place and (given[0] is not first or "view" in op.tags):
        refuse(op, args, kwargs)
    if "view" in op.tags:
        return Selection(op.function(first._full), first._dim, first._mask)
    back, keep = first.ndim - first._dim, first._keep()
    tensors = [getattr(x, "_full", x) for x in given if isinstance(x, Tensor)]

    def prepared(operand: Any) -> Any:
        if isinstance(operand, Selection):
            if operand.ndim - operand._dim != back:
                first._refuse(f"{op.name} with a selection of shape {operand._sizes()}")
            return operand._moved_to(op.name, first._mask)._filled()
        if not isinstance(operand, Tensor):
            return operand
        if _size_from_end(operand, back) != 1:
            first._refuse(f"{op.name} with a tensor of shape {tuple(operand.shape)}")
        # A fill needs its value 0-d, and only moves it, so no NaN can come back.
        if "fill" in op.name or not history.may_be_tracked(access.read(operand)):
            return operand
        return choose(keep, operand if operand.ndim else operand.to(result_type(*tensors)), 1)

    operands = [prepared(operand) for operand in given]
    named = dict(zip(kwargs, operands[len(args) :], strict=True))
    result = op.function(*operands[: len(args)], **named)
    if is_in_place:
        copy_(first._full, choose(keep, result, first._full))
    if result is operands[0] and given[0] is first:
        return first
    return Selection(result, result.ndim - back, first._mask)


def _on_metadata(op: Operator, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    """Run an operator that reads no more of a selection than its dtype or its device."""
    named = {name: getattr(operand, "_full", operand) for name, operand in kwargs.items()}
    return op.function(*(getattr(operand, "_full", operand) for operand in args), **named)


def _converted(op: Operator, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    """Run an operator that maps its first operand, and reads no more than metadata of the rest."""
    input, result = (*args, *kwargs.values())[0], _on_metadata(op, args, kwargs)
    if not isinstance(input, Selection):
        return result
    return input if result is input._full else Selection(result, input._dim, input._mask)


def _where(op: Operator, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    return (pointwise if len(args) + len(kwargs) > 1 else refuse)(op, args, kwargs)


def assign(op: Operator, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    """Run a write whose value alone is a selection."""
    if _selections(args[:2]):
        refuse(op, args, kwargs)
    return op.function(*args, **kwargs)


HANDLERS.update(dict.fromkeys(("index_put", "index_put_"), assign), where=_where)
for _name in ("to", "type_as", "zeros_like", "ones_like", "full_like", "empty_like"):
    HANDLERS[_name] = _converted
for _name in ("rand_like", "randn_like", "Tensor.data", "Tensor.real", "Tensor.imag"):
    HANDLERS[_name] = _converted
for _name in ("is_floating_point", "is_complex", "Tensor.device", "Tensor.requires_grad"):
    HANDLERS[_name] = _on_metadata
for _name in ("new_zeros", "new_ones", "new_empty"):
    HANDLERS[_name] = _on_metadata


def _mask_of(entry: Tensor | slice, size: int) -> Tensor:
    if isinstance(entry, Tensor):
        return entry
    bounds = (entry.start, entry.stop)
    low, high = (None if isinstance(bound, Tensor) else bound for bound in bounds)
    *defaults, step = slice_indices(slice(low, high, entry.step), size)
    start, stop = (
        position_of(bound) if isinstance(bound, Tensor) else default
        for bound, default in zip(bounds, defaults, strict=True)
    )
    return apply(slice_mask_p, start, stop, size=size, step=min(step, max(size, 1)))


def _merged(shape: Shape, dim: int, count: int, size: int | None = None) -> Shape:
    """Return a shape with one dimension, by default of their product, in place of `count`."""
    size = math.prod(shape[dim : dim + count]) if size is None else size
    return (*shape[:dim], size, *shape[dim + count :])


def select(view: Tensor, dim: int, entry: Tensor | slice, is_window: bool) -> Selection:
    """Defer indexing from `dim` on. As in PyTorch, a mask gives a copy and a slice a view."""
    shape = view._layout.shape
    mask = _mask_of(entry, shape[dim])
    if isinstance(entry, slice):
        return Selection(view_of(view), dim, Mask.of(mask)._replace(is_window=is_window))
    return Selection(reshaped(copied(view), _merged(shape, dim, mask.ndim)), dim, Mask.of(mask))


def is_uniform(view: Tensor, dim: int, mask: Tensor, value: Operand) -> bool:
    """Return whether a value is the same for all entries that a mask selects."""
    back = view.ndim - mask.ndim + 1 - dim
    return not isinstance(value, Tensor) or _size_from_end(value, back) == 1


def assigned(
    name: str, view: Tensor, dim: int, entry: Tensor | slice, value: Operand, add: bool
) -> Tensor:
    """Return a view's values after a write through a mask or a slice, without their number."""
    shape = view._layout.shape
    mask = _mask_of(entry, shape[dim])
    if isinstance(value, Tensor):
        value = _laid_out(name, view, dim, mask, value, converts=isinstance(entry, slice))
    else:
        value = dtypes.fit_number(value, view.dtype)
    keep = reshaped(mask, mask._layout.shape + (1,) * (len(shape) - dim - mask.ndim))
    result = where_p.on(keep, view + value if add else value, view, dtype=view.dtype)
    strides = preserved_strides(view._layout)
    return result if result._layout.strides == strides else copied(result, strides)


def _laid_out(
    name: str, view: Tensor, dim: int, mask: Tensor, value: Tensor, converts: bool
) -> Tensor:
    """Return a value for the selected entries as one that broadcasts to the whole view."""
    shape = view._layout.shape
    one_entry = _merged(shape, dim, mask.ndim, 1)
    back = len(one_entry) - dim
    if not converts and (isinstance(value, Selection) or value._layout.numel != 1):
        check_same_dtype(name, view, value)
    if isinstance(value, Selection):
        if value.ndim - value._dim != back:
            value._refuse(f"{name} into dimension {dim} of shape {shape}")
        value, is_spread = value._moved_to(name, Mask.of(mask))._full, True
    elif is_spread := _size_from_end(value, back) != 1:
        value = spread(name, value, value.ndim - back, reshaped(mask, (mask._layout.numel,)))
    given = (1,) * back + value._layout.shape
    before, after = given[back:][:-back], given[len(given) - back + 1 :]
    entry = without_leading_ones((*before, 1, *after), len(one_entry))
    shapes.check_broadcasts_to(name, entry, one_entry)
    middle = mask._layout.shape if is_spread else (1,) * mask.ndim
    return reshaped(value, (*entry[:-back], *middle, *after))
