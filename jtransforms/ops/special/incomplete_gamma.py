"""The regularized incomplete gamma functions.

XLA's series lose about `a * log(a)` roundings, so large `a` takes Temme's uniform expansion
(NIST DLMF 8.12), in which `mu = x / a - 1` and `eta**2 / 2 = mu - log1p(mu)`.
"""

from __future__ import annotations

import functools
import math
from fractions import Fraction

import jax
import jax.numpy as jnp
import numpy as np

from jtransforms.base.dtypes import FLOATING
from jtransforms.dispatch.elementwise import binary

#: From this `a` on, the expansion reaches double precision for `abs(eta) < 1`.
_LARGE = 100
#: From this `a` on, the smaller of the two functions underflows for every other `eta`.
_HUGE = 2000


@functools.cache
def _expansion(orders: int = 7, degree: int = 26) -> list[list[float]]:
    """Return the coefficients of `eta**n / a**k` in the expansion's sum, by `k` and then `n`."""
    count = degree + 2 * orders
    mu = [Fraction(0), Fraction(1)]  # as a series in eta, from mu * mu' = eta * (1 + mu)
    for n in range(2, count + 2):
        mu.append(
            mu[n - 1] / (n + 1) - sum(mu[i] * mu[n + 1 - i] for i in range(2, n)) / Fraction(2)
        )
    ratio = [Fraction(1)]  # eta / mu
    for n in range(1, count + 1):
        ratio.append(-sum((mu[i + 1] * ratio[n - i] for i in range(1, n + 1)), Fraction(0)))
    rows = [ratio[1:]]
    while len(rows) < orders:
        last = rows[-1]
        rows.append([(n + 2) * last[n + 2] - last[1] * rows[0][n] for n in range(len(last) - 2)])
    return [[float(term) for term in row[:degree]] for row in rows]


def _eta(mu: jax.Array) -> jax.Array:
    """Near 0 the logarithm is expanded in `mu / (2 + mu)`, where nothing cancels."""
    is_near = abs(mu) < 0.5
    near, far = jnp.where(is_near, mu, 0), jnp.where(is_near, 1, mu)
    t = near / (2 + near)
    series = jnp.polyval(jnp.asarray(1 / np.arange(35, 1, -2), mu.dtype), t * t)
    inner = near * jnp.sqrt((2 - 4 * t * series / (2 + near)) / (2 + near))
    return jnp.where(is_near, inner, jnp.sign(far) * jnp.sqrt(2 * (far - jnp.log1p(far))))


def _uniform(a: jax.Array, eta: jax.Array, sign: int) -> jax.Array:
    table = jnp.asarray(_expansion(), a.dtype)[::-1, ::-1]
    rows = jnp.polyval(table.T.reshape(*table.T.shape, *[1] * a.ndim), jnp.clip(eta, -1, 1))
    z = jnp.clip(eta * jnp.sqrt(a / 2), -40, 40)
    rest = jnp.exp(-z * z) * jnp.polyval(rows, 1 / a) * jax.lax.rsqrt(a) / math.sqrt(2 * math.pi)
    return jax.lax.erfc(sign * z) / 2 + sign * rest


def _incomplete(a: jax.Array, x: jax.Array, *, is_upper: bool) -> jax.Array:
    a, x = jnp.broadcast_arrays(a, x)
    is_full, is_empty = (a == 0) | (x == math.inf), (x == 0) | (a == math.inf)
    is_undefined = ~((a >= 0) & (x >= 0)) | is_full & is_empty

    is_large = (a >= _LARGE) & (a < math.inf)
    large = jnp.where(is_large, a, _LARGE)
    eta = _eta(jnp.clip((jnp.where(is_large, x, large) - large) / large, -0.9, 9))
    is_large &= (abs(eta) < 1) | (a >= _HUGE)
    series = jax.lax.igammac if is_upper else jax.lax.igamma
    is_unused = is_large | (a == 0) | (a == math.inf)
    small = series(jnp.where(is_unused, 1, a), jnp.where(is_unused, 1, x))
    inside = jnp.where(is_large, _uniform(large, eta, 1 if is_upper else -1), small)

    result = jnp.where(is_full, not is_upper, jnp.where(a == math.inf, is_upper, inside))
    return jnp.where(is_undefined, math.nan, result)


igamma = binary(
    "igamma", functools.partial(_incomplete, is_upper=False),
    "Return the regularized lower incomplete gamma function.", accepts=(FLOATING,),
)  # fmt: skip
igammac = binary(
    "igammac", functools.partial(_incomplete, is_upper=True),
    "Return the regularized upper incomplete gamma function.", accepts=(FLOATING,),
)  # fmt: skip
