"""Functions that make random tensors."""

from __future__ import annotations

import math
from typing import Any, Unpack

from jtransforms.base import dtypes, shapes
from jtransforms.base.dtypes import DType
from jtransforms.base.types import Dims, Shape
from jtransforms.dispatch.apply import result_type
from jtransforms.dispatch.operator import Operand, operator
from jtransforms.dispatch.tags import FACTORY, LIKE, POINTWISE, RANDOM
from jtransforms.ops.random import samplers
from jtransforms.ops.random.generator import Generator
from jtransforms.ops.random.parameters import (
    check_probability,
    inexact,
    integer_range,
    require,
    require_all,
    whole_numbers,
)
from jtransforms.tensors import access
from jtransforms.tensors.devices import FactoryOptions, MemoryFormat, at_home, strides_for
from jtransforms.tensors.tensor import Tensor, wrap

_factory = operator(method=False, tags=FACTORY + RANDOM)
_like = operator(method=False, tags=LIKE + RANDOM)


def _shape(name: str, sizes: tuple[Dims, ...], size: Dims | None) -> Shape:
    if bool(sizes) == (size is not None):
        raise TypeError(f"{name}: give the size once, as in {name}(2, 3) or {name}(size=(2, 3))")
    return shapes.as_ints(sizes if size is None else size)


def _like_input(
    drawn: Tensor, input: Tensor, memory_format: MemoryFormat | None, device: Any
) -> Tensor:
    home = access.home_like(input) if device is None else None
    return wrap(at_home(access.read(drawn), home), strides_for(input._layout, memory_format))


@_factory
def rand(
    *sizes: Dims,
    size: Dims | None = None,
    generator: Generator | None = None,
    dtype: DType | None = None,
    **options: Unpack[FactoryOptions],
) -> Tensor:
    """Draw uniformly from `[0, 1)`."""
    shape, dtype = _shape("rand", sizes, size), inexact("rand", dtype, allow_complex=True)
    return samplers.uniform.draw("rand", generator, shape, dtype, 0.0, 1.0, options=options)


@_factory
def randn(
    *sizes: Dims,
    size: Dims | None = None,
    generator: Generator | None = None,
    dtype: DType | None = None,
    **options: Unpack[FactoryOptions],
) -> Tensor:
    """Draw from the normal distribution with mean 0 and variance 1."""
    shape, dtype = _shape("randn", sizes, size), inexact("randn", dtype, allow_complex=True)
    return samplers.normal.draw("randn", generator, shape, dtype, 0.0, 1.0, options=options)


def _bind(name: str, names: tuple[str, ...], given: tuple[Any, ...], **named: Any) -> list[Any]:
    """Match arguments to `names`, of which only the first, a lower bound, may be left out."""
    open_names = [each for each in names if named[each] is None]
    if len(given) == len(open_names) - 1 and named[names[0]] is None:
        given = (0, *given)
    if len(given) != len(open_names):
        raise TypeError(
            f"{name}: expected the arguments ({', '.join(names[1:])}) or ({', '.join(names)})"
        )
    bound = named | dict(zip(open_names, given, strict=True))
    return [bound[each] for each in names]


@_factory
def randint(
    *arguments: Dims,
    low: int | None = None,
    high: int | None = None,
    size: Dims | None = None,
    generator: Generator | None = None,
    dtype: DType | None = None,
    **options: Unpack[FactoryOptions],
) -> Tensor:
    """Draw integers uniformly from `[low, high)`: `randint(high, size)` or `(low, high, size)`."""
    first, end, shape = _bind(
        "randint", ("low", "high", "size"), arguments, low=low, high=high, size=size
    )
    if not isinstance(shape, (tuple, list)):
        raise TypeError(f"randint: size must be a tuple of integers, got {shape!r}")
    dtype = dtype or dtypes.int64
    bounds, few = integer_range("randint", first, end, dtype)
    return samplers.integers.draw(
        "randint", generator, shapes.as_ints(shape), dtype, *bounds, few=few, options=options
    )


@_factory
def randperm(
    n: int,
    *,
    generator: Generator | None = None,
    dtype: DType | None = None,
    **options: Unpack[FactoryOptions],
) -> Tensor:
    """Return the integers below `n` in a random order."""
    n, dtype = shapes.as_size(n), dtype or dtypes.int64
    require("randperm", 0 <= n <= whole_numbers(dtype)[1] + 1, f"a count that {dtype} holds", n)
    return samplers.permutation.draw("randperm", generator, (n,), dtype, options=options)


@_like
def rand_like(
    input: Tensor,
    *,
    dtype: DType | None = None,
    memory_format: MemoryFormat | None = None,
    **options: Any,
) -> Tensor:
    """Draw a tensor like `input`. See `rand`."""
    return _like_input(
        rand(input.shape, dtype=dtype or input.dtype, **options),
        input,
        memory_format,
        options.get("device"),
    )


@_like
def randn_like(
    input: Tensor,
    *,
    dtype: DType | None = None,
    memory_format: MemoryFormat | None = None,
    **options: Any,
) -> Tensor:
    """Draw a tensor like `input`. See `randn`."""
    return _like_input(
        randn(input.shape, dtype=dtype or input.dtype, **options),
        input,
        memory_format,
        options.get("device"),
    )


@_like
def randint_like(
    input: Tensor,
    *bounds: int,
    dtype: DType | None = None,
    memory_format: MemoryFormat | None = None,
    **options: Any,
) -> Tensor:
    """Draw a tensor like `input`. See `randint`."""
    drawn = randint(*bounds, size=input.shape, dtype=dtype or input.dtype, **options)
    return _like_input(drawn, input, memory_format, options.get("device"))


@operator(tags=POINTWISE + RANDOM)
def bernoulli(
    input: Tensor, p: float | None = None, *, generator: Generator | None = None
) -> Tensor:
    """Draw 1 with the probabilities in `input`, or with probability `p`, and otherwise 0."""
    chance = input if p is None else float(p)
    check_probability("bernoulli", chance)
    return samplers.bernoulli.draw("bernoulli", generator, input.shape, input.dtype, chance)


@operator(tags=RANDOM)
def multinomial(
    input: Tensor,
    num_samples: int,
    replacement: bool = False,
    *,
    generator: Generator | None = None,
) -> Tensor:
    """Draw indices in proportion to the weights in a vector, or in each row of a matrix."""
    name = "multinomial"
    require(name, input.ndim in (1, 2), "a 1-D or 2-D input", f"shape {tuple(input.shape)}")
    inexact(name, input.dtype)
    require(name, num_samples > 0, "a positive num_samples", num_samples)
    if not replacement:
        limit = f"at most {input.shape[-1]} samples without replacement"
        require(name, num_samples <= input.shape[-1], limit, num_samples)
    valid = "a probability tensor without inf, nan or elements < 0"
    require_all(name, input, lambda w: (w >= 0) & (w < math.inf), valid)
    require_all(name, input.sum(-1), lambda total: total > 0, "a sum of probabilities above 0")
    shape, dtype = (*input.shape[:-1], shapes.as_size(num_samples)), dtypes.int64
    sampler = samplers.categories
    return sampler.draw(name, generator, shape, dtype, input, replacement=bool(replacement))


@operator(method=False, tags=RANDOM)
def normal(
    mean: Operand = 0.0,
    std: Operand = 1.0,
    size: Dims | None = None,
    *,
    generator: Generator | None = None,
    dtype: DType | None = None,
    **options: Unpack[FactoryOptions],
) -> Tensor:
    """Draw from normal distributions. Give a `size` if `mean` and `std` are both numbers.

    No gradient reaches `mean` or `std`. For one, write `mean + std * randn_like(mean)`.
    """
    tensors = [each for each in (mean, std) if isinstance(each, Tensor)]
    if size is None and tensors:
        shape = shapes.broadcast(*(tensor.shape for tensor in tensors), name="normal")
        dtype = dtype or result_type(*tensors)
    elif size is not None and not any(tensor.ndim for tensor in tensors):
        shape = shapes.as_ints(size)
    else:
        raise TypeError("normal: give a size if, and only if, mean and std are both numbers")
    dtype = inexact("normal", dtype, allow_complex=True)
    require("normal", not result_type(std).is_complex, "a real std", result_type(std))
    require_all("normal", std, lambda s: s >= 0, "std >= 0.0")
    mean, std = (x if isinstance(x, Tensor) else x * 1.0 for x in (mean, std))
    return samplers.normal.draw("normal", generator, shape, dtype, mean, std, options=options)


@operator(method=False, tags=POINTWISE + RANDOM)
def poisson(input: Tensor, generator: Generator | None = None) -> Tensor:
    """Draw from Poisson distributions with the rates in `input`."""
    dtype = inexact("poisson", input.dtype)
    require_all("poisson", input, lambda rate: rate >= 0, "non-negative rates")
    return samplers.poisson.draw("poisson", generator, input.shape, dtype, input)


@operator(method=False, tags=POINTWISE + RANDOM)
def binomial(count: Tensor, prob: Tensor, generator: Generator | None = None) -> Tensor:
    """Draw the number of successes in `count` trials of probability `prob`."""
    dtype, shape = inexact("binomial", count.dtype), shapes.broadcast(count.shape, prob.shape)
    require_all("binomial", count, lambda trials: trials >= 0, "non-negative counts")
    check_probability("binomial", prob)
    return samplers.binomial.draw("binomial", generator, shape, dtype, count, prob.to(dtype))
