"""The hashable records that describe a call's arguments, and what it returns and assigns."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any, Literal, NamedTuple

from jtransforms.base import dtypes
from jtransforms.base.types import Shape

#: One of the records below, or the position of a storage for a tensor that shows all of it.
Form = Any


@dataclass(frozen=True, slots=True)
class Static:
    """Something that stands for itself, and is compared by `key`."""

    key: Any
    value: Any = field(compare=False)


class Host(NamedTuple):
    """A Python value that is no part of the form: a guard checks it, or a symbol stands for it."""

    kind: type
    position: int


class Reference(NamedTuple):
    """A tensor or an object that was met before, or a run-time value and what to make of it."""

    kind: Literal["same tensor", "same object", "array", "tensor", "number"]
    position: int


class Container(NamedTuple):
    """A pytree node. See `trees.children_of`."""

    kind: type
    context: Any
    children: tuple[Form, ...]


#: The keys and the values of one of `objects.holders_of`.
Entries = tuple[tuple[Form, Form], ...]


class Instance(NamedTuple):
    """Any other object that can be made blank and filled."""

    kind: type
    settings: Static
    parts: tuple[Entries, ...]


class Attributed(NamedTuple):
    """A tensor with attributes."""

    tensor: Form
    attributes: Entries


class Converted(NamedTuple):
    """What a function makes of something else, such as a PyTorch tensor of one of ours."""

    convert: Callable[[Any], Any]
    source: Form


class Subclass(NamedTuple):
    """An instance of a subclass of `Tensor`, as its `_parts` describe it."""

    kind: Any
    rest: Any
    parts: Form


class ViewOf(NamedTuple):
    """Any dense tensor."""

    storage: int
    #: The position of the gate's storage, and whether it is `reverse_only`.
    gate: tuple[int, bool] | None
    chain: tuple[Any, ...]
    #: Where the chain's offsets begin among the run-time values.
    first_value: int
    shape: Shape
    strides: Shape
    dtype: dtypes.DType
    #: `None` if it is the run-time value after those.
    offset: int | None
    #: The depth and the stride of each `vmap` that maps it.
    mapped: tuple[tuple[int, int], ...]
    #: The layout's `conj`, `neg`, `strided` and `spread`.
    flags: tuple[Any, ...]
    has_base: bool
    #: The position among the run-time values of its leaf's edge, and whether it is that leaf itself.
    leaf: tuple[int, bool] | None = None
