"""Functions that make random tensors, and methods that fill tensors with random numbers."""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import Any, Unpack

import jax.numpy as jnp
import numpy as np

from jtransforms.core import checks, dtypes, shapes
from jtransforms.core.access import peek
from jtransforms.core.apply import copied, result_type
from jtransforms.core.devices import FactoryOptions, MemoryFormat, strides_for
from jtransforms.core.dtypes import DType
from jtransforms.core.operator import Operand, operator
from jtransforms.core.tensor import Tensor
from jtransforms.core.types import Dims, Shape
from jtransforms.ops.random import samplers
from jtransforms.ops.random.generator import Generator

__all__ = [
    "bernoulli", "multinomial", "normal", "poisson", "rand", "rand_like", "randint", "randint_like",
    "randn", "randn_like", "randperm",
]  # fmt: skip

_LARGEST_HALF = 65504

_factory = operator(method=False, tags=("factory", "random"))
_like = operator(method=False, tags=("like", "random"))
_fill = operator(tags=("pointwise", "inplace", "random"))


def _inexact(name: str, dtype: DType | None, *, allow_complex: bool = False) -> DType:
    dtype = dtype or dtypes.get_default_dtype()
    if not (dtype.is_floating_point or (allow_complex and dtype.is_complex)):
        raise NotImplementedError(
            f"{name}: not implemented for {dtype}. Use a floating-point type."
        )
    return dtype


def _require(name: str, holds: bool, expectation: str, got: object) -> None:
    if not holds:
        raise RuntimeError(f"{name}: expected {expectation}, got {got}")


def _require_all(name: str, operand: Any, holds: Callable[[Any], Any], expectation: str) -> None:
    if isinstance(operand, Tensor):
        checks.check(
            peek(operand), lambda x: ~holds(x), RuntimeError, f"{name}: expected {expectation}"
        )
    else:
        _require(name, holds(operand), expectation, operand)


def _shape(name: str, sizes: tuple[Dims, ...], size: Dims | None) -> Shape:
    if bool(sizes) == (size is not None):
        raise TypeError(f"{name}: give the size once, as in {name}(2, 3) or {name}(size=(2, 3))")
    return shapes.as_ints(sizes if size is None else size)


def _like_input(drawn: Tensor, input: Tensor, memory_format: MemoryFormat | None) -> Tensor:
    return copied(drawn, strides_for(input._layout, memory_format))


@_factory
def rand(
    *sizes: Dims,
    size: Dims | None = None,
    generator: Generator | None = None,
    dtype: DType | None = None,
    **options: Unpack[FactoryOptions],
) -> Tensor:
    """Draw uniformly from `[0, 1)`."""
    shape, dtype = _shape("rand", sizes, size), _inexact("rand", dtype, allow_complex=True)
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
    shape, dtype = _shape("randn", sizes, size), _inexact("randn", dtype, allow_complex=True)
    return samplers.normal.draw("randn", generator, shape, dtype, 0.0, 1.0, options=options)


def _whole_numbers(dtype: DType) -> tuple[int, int]:
    """Return the first and the last of the consecutive integers that a type holds."""
    if dtype.category == dtypes.BOOLEAN:
        return 0, 1
    if dtype.category == dtypes.INTEGRAL:
        return int(np.iinfo(dtype.dtype).min), int(np.iinfo(dtype.dtype).max)
    exact = 2 ** (int(jnp.finfo(dtype.dtype).nmant) + 1)
    return -exact, exact


def _integer_range(name: str, low: int, high: int, dtype: DType) -> tuple[tuple[Any, Any], bool]:
    """Return the parameters of `samplers.integers` for `[low, high)`, and its `few`."""
    low, high = shapes.as_size(low), shapes.as_size(high)
    _require(name, low < high, "'from' to be less than 'to'", f"from={low} and to={high}")
    _require(name, not dtype.is_complex, "a real type", dtype)
    first, last = _whole_numbers(dtypes.index_dtype() if dtype.is_floating_point else dtype)
    if dtype is dtypes.float16:
        first, last = -_LARGEST_HALF, _LARGEST_HALF
    if low < first or high - 1 > last:
        is_narrowed = last == 2**31 - 1 and not dtypes.x64_enabled()
        raise RuntimeError(
            f"{name}: the range [{low}, {high}) is out of bounds for {dtype}, whose draws range "
            f"from {first} to {last}{'; 64-bit integers need jax_enable_x64' * is_narrowed}"
        )
    word = next(
        np.dtype(kind)
        for kind in ("int32", "uint32", "int64", "uint64")  # the same draws in both of JAX's modes
        if np.iinfo(kind).min <= low and high - 1 <= np.iinfo(kind).max
    )
    largest = np.dtype(f"u{word.itemsize}").type(high - 1 - low)
    return (word.type(low), largest), high - low <= 2**16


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
    dtype = dtype or dtypes.index_dtype()
    bounds, few = _integer_range("randint", first, end, dtype)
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
    n, dtype = shapes.as_size(n), dtype or dtypes.index_dtype()
    _require("randperm", 0 <= n <= _whole_numbers(dtype)[1] + 1, f"a count that {dtype} holds", n)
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
        rand(input.shape, dtype=dtype or input.dtype, **options), input, memory_format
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
        randn(input.shape, dtype=dtype or input.dtype, **options), input, memory_format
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
    return _like_input(drawn, input, memory_format)


def _check_probability(name: str, p: Operand) -> None:
    if isinstance(p, Tensor):
        _inexact(name, p.dtype)
    _require_all(name, p, lambda p: (p >= 0) & (p <= 1), "probabilities p in [0, 1]")


@operator(tags=("pointwise", "random"))
def bernoulli(
    input: Tensor, p: float | None = None, *, generator: Generator | None = None
) -> Tensor:
    """Draw 1 with the probabilities in `input`, or with probability `p`, and otherwise 0."""
    chance = input if p is None else float(p)
    _check_probability("bernoulli", chance)
    return samplers.bernoulli.draw("bernoulli", generator, input.shape, input.dtype, chance)


@operator(tags=("random",))
def multinomial(
    input: Tensor,
    num_samples: int,
    replacement: bool = False,
    *,
    generator: Generator | None = None,
) -> Tensor:
    """Draw indices in proportion to the weights in a vector, or in each row of a matrix."""
    name = "multinomial"
    _require(name, input.ndim in (1, 2), "a 1-D or 2-D input", f"shape {tuple(input.shape)}")
    _inexact(name, input.dtype)
    _require(name, num_samples > 0, "a positive num_samples", num_samples)
    if not replacement:
        limit = f"at most {input.shape[-1]} samples without replacement"
        _require(name, num_samples <= input.shape[-1], limit, num_samples)
    valid = "a probability tensor without inf, nan or elements < 0"
    _require_all(name, input, lambda w: (w >= 0) & (w < math.inf), valid)
    _require_all(name, input.sum(-1), lambda total: total > 0, "a sum of probabilities above 0")
    shape, dtype = (*input.shape[:-1], shapes.as_size(num_samples)), dtypes.index_dtype()
    sampler = samplers.categories
    return sampler.draw(name, generator, shape, dtype, input, replacement=bool(replacement))


@operator(method=False, tags=("random",))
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
    dtype = _inexact("normal", dtype, allow_complex=True)
    _require("normal", not result_type(std).is_complex, "a real std", result_type(std))
    _require_all("normal", std, lambda s: s >= 0, "std >= 0.0")
    mean, std = (x if isinstance(x, Tensor) else x * 1.0 for x in (mean, std))
    return samplers.normal.draw("normal", generator, shape, dtype, mean, std, options=options)


@operator(method=False, tags=("pointwise", "random"))
def poisson(input: Tensor, generator: Generator | None = None) -> Tensor:
    """Draw from Poisson distributions with the rates in `input`."""
    dtype = _inexact("poisson", input.dtype)
    _require_all("poisson", input, lambda rate: rate >= 0, "non-negative rates")
    return samplers.poisson.draw("poisson", generator, input.shape, dtype, input)


def _lower_bound(name: str, positional: Any, named: dict[str, Any]) -> Any:
    """Return PyTorch's argument `from`, which Python cannot declare."""
    if unknown := named.keys() - ({"from"} if positional is None else set()):
        raise TypeError(f"{name}: got an unexpected keyword argument {min(unknown)!r}")
    return named.get("from", positional)


@_fill
def uniform_(
    input: Tensor,
    from_: float | None = None,
    to: float = 1.0,
    *,
    generator: Generator | None = None,
    **named: float,
) -> Tensor:
    """Fill with uniform draws from `[from, to)`, by default `[0, 1)`."""
    low = float(_lower_bound("uniform_", from_, named) or 0)
    largest = float(jnp.finfo(_inexact("uniform_", input.dtype, allow_complex=True).dtype).max)
    fits = -largest <= low <= to <= largest and to - low <= largest
    _require(
        "uniform_", fits, f"a range [from, to) that fits {input.dtype}", f"from={low}, to={to}"
    )
    return samplers.uniform.fill("uniform_", generator, input, low, float(to))


@_fill
def normal_(
    input: Tensor, mean: float = 0.0, std: float = 1.0, *, generator: Generator | None = None
) -> Tensor:
    """Fill with draws from a normal distribution."""
    is_complex = _inexact("normal_", input.dtype, allow_complex=True).is_complex
    _require("normal_", std >= 0, "std >= 0.0", std)
    centre = complex(mean, mean) if is_complex else float(mean)
    return samplers.normal.fill("normal_", generator, input, centre, float(std))


@_fill
def bernoulli_(input: Tensor, p: Operand = 0.5, *, generator: Generator | None = None) -> Tensor:
    """Fill with 1 with probability `p`, and otherwise with 0."""
    if isinstance(p, Tensor):
        shapes.check_broadcasts_to("bernoulli_", p._layout.shape, input._layout.shape)
    _check_probability("bernoulli_", p)
    return samplers.bernoulli.fill("bernoulli_", generator, input, p * 1.0)


@_fill
def exponential_(
    input: Tensor, lambd: float = 1.0, *, generator: Generator | None = None
) -> Tensor:
    """Fill with draws from the exponential distribution of rate `lambd`."""
    _inexact("exponential_", input.dtype)
    _require("exponential_", lambd > 0, "lambda > 0.0", lambd)
    return samplers.exponential.fill("exponential_", generator, input, float(lambd))


@_fill
def cauchy_(
    input: Tensor, median: float = 0.0, sigma: float = 1.0, *, generator: Generator | None = None
) -> Tensor:
    """Fill with draws from a Cauchy distribution."""
    _inexact("cauchy_", input.dtype)
    _require("cauchy_", sigma > 0, "sigma > 0.0", sigma)
    return samplers.cauchy.fill("cauchy_", generator, input, float(median), float(sigma))


@_fill
def log_normal_(
    input: Tensor, mean: float = 1.0, std: float = 2.0, *, generator: Generator | None = None
) -> Tensor:
    """Fill with draws whose logarithms are normal, with the given `mean` and `std`."""
    _inexact("log_normal_", input.dtype)
    _require("log_normal_", std > 0, "std > 0.0", std)
    return samplers.log_normal.fill("log_normal_", generator, input, float(mean), float(std))


@_fill
def geometric_(input: Tensor, p: float, *, generator: Generator | None = None) -> Tensor:
    """Fill with the number of trials up to a first success, of probability `p`."""
    _require("geometric_", 0 < p < 1, "p to be in (0, 1)", p)
    _require("geometric_", not input.is_complex(), "a real type", input.dtype)
    return samplers.geometric.fill("geometric_", generator, input, float(p))


@_fill
def random_(
    input: Tensor, *bounds: int | None, generator: Generator | None = None, **named: int | None
) -> Tensor:
    """Fill with uniform integers: `random_()`, `random_(to)` or `random_(from, to)`.

    `from` defaults to 0, and `to` to the end of the consecutive integers that the type holds.
    """
    given = (*bounds, named.pop("to")) if "to" in named else bounds
    if len(given) > 2:
        raise TypeError(f"random_: expected at most the bounds from and to, got {given}")
    low, high = (None, None, *given)[-2:]
    low = _lower_bound("random_", low, named) or 0
    high = _whole_numbers(input.dtype)[1] + 1 if high is None else high
    parameters, few = _integer_range("random_", low, high, input.dtype)
    return samplers.integers.fill("random_", generator, input, *parameters, few=few)
