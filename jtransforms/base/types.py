"""Type aliases and small value types that every layer shares."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any, NamedTuple, SupportsIndex, TypeAlias, overload

import numpy as np

Number: TypeAlias = bool | int | float | complex
Shape: TypeAlias = tuple[int, ...]
Dims: TypeAlias = int | Sequence[int]

#: What a primitive takes and gives: a `jax.Array`, a JAX tracer or a wrapper around one.
#: Operands may also be Python numbers or `None`.
Value: TypeAlias = Any

NUMBER_TYPES = (bool, int, float, complex)

#: An index that no dimension reaches, even once JAX has cut it to 32 bits. A write to it is dropped.
FAR = 2**62 + 2**31 - 1


class Spec(NamedTuple):
    """The shape and dtype of a value whose contents are not needed."""

    shape: Shape
    dtype: np.dtype[Any]

    @property
    def ndim(self) -> int:
        """The number of dimensions."""
        return len(self.shape)


class Size(tuple[int, ...]):
    """The shape of a tensor."""

    __slots__ = ()

    def __reduce__(self) -> tuple[Any, ...]:
        return Size, (tuple(self),)

    def numel(self) -> int:
        """Return the number of elements in a tensor of this shape."""
        return math.prod(self)

    @overload
    def __getitem__(self, index: SupportsIndex) -> int: ...
    @overload
    def __getitem__(self, index: slice) -> Size: ...
    def __getitem__(self, index: SupportsIndex | slice) -> int | Size:
        if isinstance(index, slice):
            return Size(tuple.__getitem__(self, index))
        return tuple.__getitem__(self, index)

    def __add__(self, other: tuple[Any, ...]) -> Size:
        return Size((*self, *other))

    def __repr__(self) -> str:
        return f"jtransforms.Size({list(self)})"
