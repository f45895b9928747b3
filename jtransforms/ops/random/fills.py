"""Methods that fill a tensor with random numbers."""

from __future__ import annotations

from typing import Any

import jax.numpy as jnp

from jtransforms.base import shapes
from jtransforms.dispatch.operator import Operand, operator
from jtransforms.dispatch.tags import INPLACE, POINTWISE, RANDOM
from jtransforms.ops.random import samplers
from jtransforms.ops.random.generator import Generator
from jtransforms.ops.random.parameters import (
    check_probability,
    inexact,
    integer_range,
    require,
    whole_numbers,
)
from jtransforms.tensors.tensor import Tensor

_fill = operator(tags=POINTWISE + INPLACE + RANDOM)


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
    largest = float(jnp.finfo(inexact("uniform_", input.dtype, allow_complex=True).dtype).max)
    fits = -largest <= low <= to <= largest and to - low <= largest
    require("uniform_", fits, f"a range [from, to) that fits {input.dtype}", f"from={low}, to={to}")
    return samplers.uniform.fill("uniform_", generator, input, low, float(to))


@_fill
def normal_(
    input: Tensor, mean: float = 0.0, std: float = 1.0, *, generator: Generator | None = None
) -> Tensor:
    """Fill with draws from a normal distribution."""
    is_complex = inexact("normal_", input.dtype, allow_complex=True).is_complex
    require("normal_", std >= 0, "std >= 0.0", std)
    centre = complex(mean, mean) if is_complex else float(mean)
    return samplers.normal.fill("normal_", generator, input, centre, float(std))


@_fill
def bernoulli_(input: Tensor, p: Operand = 0.5, *, generator: Generator | None = None) -> Tensor:
    """Fill with 1 with probability `p`, and otherwise with 0."""
    if isinstance(p, Tensor):
        shapes.check_broadcasts_to("bernoulli_", p._layout.shape, input._layout.shape)
    check_probability("bernoulli_", p)
    return samplers.bernoulli.fill("bernoulli_", generator, input, p * 1.0)


@_fill
def exponential_(
    input: Tensor, lambd: float = 1.0, *, generator: Generator | None = None
) -> Tensor:
    """Fill with draws from the exponential distribution of rate `lambd`."""
    inexact("exponential_", input.dtype)
    require("exponential_", lambd > 0, "lambda > 0.0", lambd)
    return samplers.exponential.fill("exponential_", generator, input, float(lambd))


@_fill
def cauchy_(
    input: Tensor, median: float = 0.0, sigma: float = 1.0, *, generator: Generator | None = None
) -> Tensor:
    """Fill with draws from a Cauchy distribution."""
    inexact("cauchy_", input.dtype)
    require("cauchy_", sigma > 0, "sigma > 0.0", sigma)
    return samplers.cauchy.fill("cauchy_", generator, input, float(median), float(sigma))


@_fill
def log_normal_(
    input: Tensor, mean: float = 1.0, std: float = 2.0, *, generator: Generator | None = None
) -> Tensor:
    """Fill with draws whose logarithms are normal, with the given `mean` and `std`."""
    inexact("log_normal_", input.dtype)
    require("log_normal_", std > 0, "std > 0.0", std)
    return samplers.log_normal.fill("log_normal_", generator, input, float(mean), float(std))


@_fill
def geometric_(input: Tensor, p: float, *, generator: Generator | None = None) -> Tensor:
    """Fill with the number of trials up to a first success, of probability `p`."""
    require("geometric_", 0 < p < 1, "p to be in (0, 1)", p)
    require("geometric_", not input.is_complex(), "a real type", input.dtype)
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
    high = whole_numbers(input.dtype)[1] + 1 if high is None else high
    parameters, few = integer_range("random_", low, high, input.dtype)
    return samplers.integers.fill("random_", generator, input, *parameters, few=few)
