"""Orthogonal polynomials, evaluated by their three-term recurrences."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, Protocol

import jax
import jax.numpy as jnp

from jtransforms.base.promotion import Promotion
from jtransforms.dispatch.elementwise import ORDERED, Numbers, Pointwise
from jtransforms.dispatch.operator import Operand, operator
from jtransforms.dispatch.tags import POINTWISE
from jtransforms.tensors.tensor import Tensor


class Family(Protocol):
    """An operator that evaluates the polynomial of degree `n` at `x`."""

    def __call__(self, x: Operand, n: Operand, *, out: Tensor | None = None) -> Tensor: ...


def _family(name: str, first: Callable[..., Any], step: Callable[..., Any]) -> Family:
    """Declare polynomials by `first(x)`, of degree 1, and `step(x, k, p[k], p[k - 1])`."""

    def kernel(x: jax.Array, n: jax.Array) -> jax.Array:
        x, n = jnp.broadcast_arrays(*jax.lax.stop_gradient((x, n)))
        degree = jnp.where(jnp.isfinite(n), n, -1).astype(jnp.int32)

        def advance(k: jax.Array, pair: tuple[jax.Array, jax.Array]) -> tuple[jax.Array, jax.Array]:
            return jnp.where(k < degree, step(x, k.astype(x.dtype), *pair), pair[0]), pair[0]

        start = (first(x), jnp.ones_like(x))
        last = jax.lax.fori_loop(jnp.int32(1), degree.max(initial=0), advance, start)[0]
        result: jax.Array = jnp.where(degree > 0, last, degree == 0)
        return result

    op = Pointwise(name, kernel, Promotion.INT_TO_FLOAT, accepts=ORDERED, differentiable=False)

    def evaluate(x: Operand, n: Operand) -> Tensor:
        Numbers.EITHER.check(name, x, n)
        return op.on(x, n)

    evaluate.__doc__ = f"Evaluate `{name}` of degree `n` at `x`. As in PyTorch, it has no gradient."
    declare = operator(name=name, namespace="special", tags=POINTWISE)
    return declare(evaluate)  # type: ignore[return-value]


def _chebyshev(kind: str, first: Callable[..., Any]) -> tuple[Family, Family]:
    """Declare one kind of Chebyshev polynomials, on [-1, 1] and shifted to [0, 1]."""
    name = f"chebyshev_polynomial_{kind}"
    return (
        _family(name, first, lambda x, k, p, q: 2 * x * p - q),
        _family(
            f"shifted_{name}", lambda x: first(2 * x - 1), lambda x, k, p, q: (4 * x - 2) * p - q
        ),
    )


chebyshev_polynomial_t, shifted_chebyshev_polynomial_t = _chebyshev("t", lambda x: x)
chebyshev_polynomial_u, shifted_chebyshev_polynomial_u = _chebyshev("u", lambda x: 2 * x)
chebyshev_polynomial_v, shifted_chebyshev_polynomial_v = _chebyshev("v", lambda x: 2 * x - 1)
chebyshev_polynomial_w, shifted_chebyshev_polynomial_w = _chebyshev("w", lambda x: 2 * x + 1)
hermite_polynomial_h = _family(
    "hermite_polynomial_h", lambda x: 2 * x, lambda x, k, p, q: 2 * (x * p - k * q)
)
hermite_polynomial_he = _family(
    "hermite_polynomial_he", lambda x: x, lambda x, k, p, q: x * p - k * q
)
laguerre_polynomial_l = _family(
    "laguerre_polynomial_l",
    lambda x: 1 - x,
    lambda x, k, p, q: ((2 * k + 1 - x) * p - k * q) / (k + 1),
)
legendre_polynomial_p = _family(
    "legendre_polynomial_p", lambda x: x, lambda x, k, p, q: ((2 * k + 1) * x * p - k * q) / (k + 1)
)
