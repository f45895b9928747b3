"""Views that take part of a tensor along one dimension."""

from __future__ import annotations

import itertools
from collections.abc import Iterator, Sequence
from typing import cast

from jtransforms.base import dtypes, shapes
from jtransforms.base.types import Dims, Value
from jtransforms.core import checks
from jtransforms.dispatch.operator import DataSize, operator, operator_of
from jtransforms.dispatch.tags import TAKES_NUMBERS, VIEW
from jtransforms.tensors.access import read
from jtransforms.tensors.padded import PaddedTensor
from jtransforms.tensors.tensor import Tensor
from jtransforms.tensors.viewing import view_of
from jtransforms.tensors.views import kinds as views
from jtransforms.tensors.views.kernels import Cut, wrap_index_p


def _dim_of(name: str, input: Tensor, dim: int) -> tuple[int, int]:
    if not input.ndim:
        raise IndexError(f"{name}() cannot be applied to a 0-d tensor")
    dim = shapes.wrap_dim(dim, input.ndim)
    return dim, input._layout.shape[dim]


def position_of(index: int | Tensor) -> Value:
    """Return an integer, or a one-element tensor, as an `int` if it is known and else as a value."""
    if not isinstance(index, Tensor):
        return shapes.as_size(index)
    if index.dtype.category != dtypes.INTEGRAL or index._layout.numel != 1:
        raise TypeError(
            f"expected one integer, got a tensor of {index.dtype} with shape {tuple(index.shape)}"
        )
    value = read(index)
    return checks.to_host(value, "", "").item() if checks.is_known(value) else value


def checked_index(name: str, index: int | Tensor, size: int, dim: int) -> Value:
    """Return an index into a dimension as a non-negative start, or raise `IndexError`."""
    position = position_of(index)
    if isinstance(position, int) or not size:
        if not size or not -size <= position < size:
            raise IndexError(
                f"{name}: index {index} is out of bounds for dimension {dim} with size {size}"
            )
        return position % size
    checks.check_index(position, size, dim, name)
    return wrap_index_p(position, size=size)


def _piece(
    input: Tensor, dim: int, start: Value, size: int | None, output: int | None = None
) -> Tensor:
    if size == input._layout.shape[dim] and output is None:
        return view_of(input)
    step = views.window(start, cuts=(Cut(dim, size),))
    step.output_index = output
    return view_of(input, step)


@operator(tags=VIEW + TAKES_NUMBERS)
def select(input: Tensor, dim: int, index: int | Tensor) -> Tensor:
    """View one entry of a dimension, without that dimension. The index may be traced or batched."""
    dim, size = _dim_of("select", input, dim)
    return _piece(input, dim, checked_index("select", index, size, dim), None)


@operator(tags=VIEW + TAKES_NUMBERS)
def narrow(input: Tensor, dim: int, start: int | Tensor, length: DataSize) -> Tensor:
    """View `length` entries of a dimension from `start`. Both may be traced or batched."""
    if isinstance(length, Tensor):
        given = input, dim, start, length
        return cast(Tensor, PaddedTensor._intercept(operator_of(narrow), given, {}))
    dim, size = _dim_of("narrow", input, dim)
    if not 0 <= length <= size:
        raise RuntimeError(f"narrow: length must be between 0 and {size}, got {length}")
    first = position_of(start)
    message = (
        f"narrow: start ({{}}) + length ({length}) is out of range for a dimension of size {size}"
    )
    if isinstance(first, int):
        if not -size <= first <= size:
            raise IndexError(message.format(first))
        first += size * (first < 0)
        if first + length > size:
            raise RuntimeError(message.format(first))
        return _piece(input, dim, first, length)
    checks.check(
        first, lambda at: (at < -size) | (at + size * (at < 0) > size - length), IndexError, message
    )
    return _piece(input, dim, wrap_index_p(first, size=size, length=length), length)


def slice_along(
    input: Tensor, dim: int = 0, start: int | None = None, end: int | None = None, step: int = 1
) -> Tensor:
    """View the entries `start:end:step` of a dimension."""
    dim, size = _dim_of("slice", input, dim)
    if step < 1:
        raise RuntimeError(f"slice step must be positive, got {step}. To reverse, use flip.")
    taken = range(size)[start:end:step]
    return view_of(input, views.window(taken.start, cuts=(Cut(dim, len(taken), step),)))


@operator(tags=VIEW)
def unbind(input: Tensor, dim: int = 0) -> tuple[Tensor, ...]:
    """View each entry of a dimension."""
    dim, size = _dim_of("unbind", input, dim)
    return tuple(_piece(input, dim, index, None, index) for index in range(size))


@operator(name="__iter__", tags=VIEW)
def _iterate(input: Tensor) -> Iterator[Tensor]:
    if not input.ndim:
        raise TypeError("iteration over a 0-d tensor")
    return iter(unbind(input))


def _pieces(input: Tensor, dim: int, bounds: Sequence[int]) -> tuple[Tensor, ...]:
    return tuple(
        _piece(input, dim, start, max(stop - start, 0), output)
        for output, (start, stop) in enumerate(itertools.pairwise(bounds))
    )


def _split_dim(name: str, input: Tensor, dim: int) -> tuple[int, int]:
    if not input.ndim:
        raise RuntimeError(f"{name} expects at least a 1-dimensional tensor")
    return _dim_of(name, input, dim)


@operator(tags=VIEW)
def split_with_sizes(input: Tensor, split_sizes: Sequence[int], dim: int = 0) -> tuple[Tensor, ...]:
    """View consecutive pieces of the given sizes."""
    dim, size = _split_dim("split", input, dim)
    sizes = tuple(map(shapes.as_size, split_sizes))
    if sum(sizes) != size or min(sizes, default=0) < 0:
        raise RuntimeError(
            f"split: the sizes {sizes} must be non-negative and sum exactly to {size}, the size of "
            f"dimension {dim} of shape {tuple(input.shape)}"
        )
    return _pieces(input, dim, [0, *itertools.accumulate(sizes)])


def _one_of(name: str, *spellings: Dims | None) -> Dims:
    """Return the argument that says where to split, which PyTorch knows by several names."""
    given = [argument for argument in spellings if argument is not None]
    if len(given) != 1:
        raise TypeError(f"{name}() needs exactly one argument that says where to split")
    return given[0]


@operator(tags=VIEW)
def split(
    input: Tensor,
    split_size_or_sections: Dims | None = None,
    dim: int = 0,
    *,
    split_size: Dims | None = None,
) -> tuple[Tensor, ...]:
    """View consecutive pieces of one size, of which the last may be smaller, or of listed sizes."""
    split_size_or_sections = _one_of("split", split_size_or_sections, split_size)
    if isinstance(split_size_or_sections, Sequence):
        return split_with_sizes(input, split_size_or_sections, dim)
    dim, size = _split_dim("split", input, dim)
    if split_size_or_sections < bool(size):
        raise RuntimeError(
            f"split: cannot cut {size} entries into pieces of {split_size_or_sections}"
        )
    return _pieces(input, dim, [*range(0, size, split_size_or_sections), size] if size else [0, 0])


@operator(tags=VIEW)
def chunk(input: Tensor, chunks: int, dim: int = 0) -> tuple[Tensor, ...]:
    """View at most `chunks` pieces of one size, of which the last may be smaller."""
    dim, size = _split_dim("chunk", input, dim)
    if chunks < 1:
        raise RuntimeError(f"chunk expects chunks to be greater than 0, got {chunks}")
    return split(input, -(-size // chunks) if size else [0] * chunks, dim)


@operator(tags=VIEW)
def tensor_split(
    input: Tensor,
    indices_or_sections: Dims | None = None,
    dim: int = 0,
    *,
    sections: int | None = None,
    indices: Dims | None = None,
) -> tuple[Tensor, ...]:
    """View a number of nearly equal pieces, or the pieces between listed positions."""
    indices_or_sections = _one_of("tensor_split", indices_or_sections, sections, indices)
    dim, size = _split_dim("tensor_split", input, dim)
    if isinstance(indices_or_sections, Sequence):
        inner = [slice(at).indices(size)[1] for at in indices_or_sections]
        return _pieces(input, dim, [0, *inner, size])
    if indices_or_sections < 1:
        raise RuntimeError(
            f"tensor_split: the number of sections must be positive, got {indices_or_sections}"
        )
    each, extra = divmod(size, indices_or_sections)
    return _pieces(input, dim, [n * each + min(n, extra) for n in range(indices_or_sections + 1)])


def _even_split(
    name: str, input: Tensor, sections: Dims, dim: int, rank: int
) -> tuple[Tensor, ...]:
    if input.ndim < rank:
        raise RuntimeError(
            f"{name} needs at least {rank} dimensions, got shape {tuple(input.shape)}"
        )
    if isinstance(sections, int) and (sections == 0 or input.shape[dim] % sections):
        raise RuntimeError(f"{name}: size {input.shape[dim]} is not divisible by {sections}")
    return tensor_split(input, sections, dim)


@operator(tags=VIEW)
def hsplit(
    input: Tensor,
    indices_or_sections: Dims | None = None,
    *,
    sections: int | None = None,
    indices: Dims | None = None,
) -> tuple[Tensor, ...]:
    """Split along the columns, evenly or at listed positions."""
    where = _one_of("hsplit", indices_or_sections, sections, indices)
    return _even_split("hsplit", input, where, int(input.ndim > 1), 1)


@operator(tags=VIEW)
def vsplit(
    input: Tensor,
    indices_or_sections: Dims | None = None,
    *,
    sections: int | None = None,
    indices: Dims | None = None,
) -> tuple[Tensor, ...]:
    """Split along the rows, evenly or at listed positions."""
    where = _one_of("vsplit", indices_or_sections, sections, indices)
    return _even_split("vsplit", input, where, 0, 2)


@operator(tags=VIEW)
def dsplit(
    input: Tensor,
    indices_or_sections: Dims | None = None,
    *,
    sections: int | None = None,
    indices: Dims | None = None,
) -> tuple[Tensor, ...]:
    """Split along the third dimension, evenly or at listed positions."""
    where = _one_of("dsplit", indices_or_sections, sections, indices)
    return _even_split("dsplit", input, where, 2, 3)
