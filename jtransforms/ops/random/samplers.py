"""The primitives that turn a key into samples."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp

from jtransforms.base import dtypes, shapes
from jtransforms.base.dtypes import DType
from jtransforms.base.types import Shape, Value
from jtransforms.core.batching import BatchedTensor
from jtransforms.core.primitive import Primitive, register, wrappers
from jtransforms.core.values import cast_array
from jtransforms.ops.random.generator import Generator, next_key, typed_key
from jtransforms.tensors import access, writing
from jtransforms.tensors.devices import FactoryOptions, placed
from jtransforms.tensors.tensor import Tensor, wrap


class Sampler(Primitive):
    """A primitive of a key and a distribution's parameters.

    The function takes the key, the shape, the dtype and the parameters. Its result is converted
    to that dtype, and has derivatives only if the sampler is `differentiable`.
    """

    def __init__(self, function: Callable[..., jax.Array], differentiable: bool = False) -> None:
        def kernel(
            key: jax.Array, *parameters: Any, shape: Shape, dtype: Any, **static: Any
        ) -> Any:
            samples = cast_array(
                function(typed_key(key), shape, dtype, *parameters, **static), dtype
            )
            return samples if differentiable else jax.lax.stop_gradient(samples)

        super().__init__(f"sample_{function.__name__}", kernel, differentiable=differentiable)
        register(self)

    def draw(
        self,
        name: str,
        generator: Generator | None,
        shape: Shape,
        dtype: DType,
        *parameters: Any,
        options: FactoryOptions | None = None,
        **static: Any,
    ) -> Tensor:
        """Return samples. The parameters are tensors or numbers."""
        shapes.check_size(name, shape, dtype)
        with next_key(name, generator) as key:
            operands = map(access.value_of, parameters)
            samples = self(key, *operands, shape=tuple(shape), dtype=dtype.dtype, **static)
            return wrap(placed(samples, options or {}))

    def fill(
        self,
        name: str,
        generator: Generator | None,
        target: Tensor,
        *parameters: Any,
        **static: Any,
    ) -> Tensor:
        """Write samples into a tensor, and return it."""
        with next_key(name, generator) as key:
            _check_unshared(name, target, key)
            operands, layout = map(access.value_of, parameters), target._layout
            samples = self(key, *operands, shape=layout.shape, dtype=layout.dtype.dtype, **static)
            writing.write(target, samples, name, is_new=True)
        return target


def _check_unshared(name: str, target: Tensor, key: Value) -> None:
    storage = access.locate(target)
    levels = [wrapper.level for wrapper in wrappers(key) if isinstance(wrapper, BatchedTensor)]
    mapped = [level for level, _ in target._layout.mapped]
    for level in levels:
        if not storage.may_hold(level) and level not in mapped:
            raise RuntimeError(
                f"{name}: vmap with randomness='different' cannot fill in place an unbatched tensor "
                f"of shape {target._layout.shape} that all examples share. Create the tensor inside "
                "the function, pass it with in_dims=0, or use randomness='same'."
            )


def _wide(dtype: Any) -> Any:
    """Return the type to draw in, for samples of the given type."""
    if dtypes.is_inexact(dtype):
        return dtypes.working_type(dtype)
    return jnp.float32


def _open_unit(key: jax.Array, shape: Shape, dtype: Any) -> jax.Array:
    """Draw uniformly from (0, 1), where logarithms are finite and not 0."""
    wide = _wide(dtype)
    return jax.random.uniform(key, shape, wide) + float(jnp.finfo(wide).eps) / 2


@Sampler
def uniform(key: jax.Array, shape: Shape, dtype: Any, low: Any, high: Any) -> jax.Array:
    if dtype.kind == "c":
        parts = jax.random.uniform(key, (2, *shape), jnp.finfo(dtype).dtype, low, high)
        return jax.lax.complex(*parts)
    samples = jax.random.uniform(key, shape, _wide(dtype), low, high)
    info = jnp.finfo(dtype)  # rounding must not reach `high`; XLA may skip a plain conversion
    rounded = jax.lax.reduce_precision(samples, info.nexp, info.nmant).astype(dtype)
    return jnp.where(rounded >= cast_array(high, dtype), cast_array(low, dtype), rounded)


@Sampler
def normal(key: jax.Array, shape: Shape, dtype: Any, mean: Any, std: Any) -> jax.Array:
    wide = _wide(dtype)
    return cast_array(mean, wide) + cast_array(std, wide) * jax.random.normal(key, shape, wide)


@Sampler
def log_normal(key: jax.Array, shape: Shape, dtype: Any, mean: Any, std: Any) -> jax.Array:
    return jnp.exp(mean + std * jax.random.normal(key, shape, _wide(dtype)))


@Sampler
def exponential(key: jax.Array, shape: Shape, dtype: Any, rate: Any) -> jax.Array:
    samples: jax.Array = -jnp.log(_open_unit(key, shape, dtype)) / rate
    return samples


@Sampler
def cauchy(key: jax.Array, shape: Shape, dtype: Any, median: Any, sigma: Any) -> jax.Array:
    samples: jax.Array = median + sigma * jax.random.cauchy(key, shape, _wide(dtype))
    return samples


@Sampler
def geometric(key: jax.Array, shape: Shape, dtype: Any, p: Any) -> jax.Array:
    return jnp.ceil(jnp.log(_open_unit(key, shape, dtype)) / jnp.log1p(-p))


@Sampler
def gumbel(key: jax.Array, shape: Shape, dtype: Any) -> jax.Array:
    return -jnp.log(-jnp.log(_open_unit(key, shape, dtype)))


@Sampler
def bernoulli(key: jax.Array, shape: Shape, dtype: Any, p: Any) -> jax.Array:
    is_double = p.dtype == jnp.float64 and not jax.typeof(p).weak_type
    samples: jax.Array = jax.random.uniform(key, shape, p.dtype if is_double else jnp.float32) < p
    return samples


@Sampler
def poisson(key: jax.Array, shape: Shape, dtype: Any, rate: jax.Array) -> jax.Array:
    # JAX's sampler works in float32, which distorts it for large rates. There, a normal with a
    # correction for the skew has the Poisson distribution function to within 0.02 / rate.
    rate, (exact, approximate) = rate.astype(_wide(dtype)), jax.random.split(key)
    z, is_large = jax.random.normal(approximate, shape, rate.dtype), rate > 1000
    large = jnp.round(rate + jnp.sqrt(rate) * z + (z * z - 1) / 6)
    return jnp.where(
        is_large, large, jax.random.poisson(exact, jnp.where(is_large, 0, rate), shape)
    )


@Sampler
def binomial(key: jax.Array, shape: Shape, dtype: Any, count: Any, p: Any) -> jax.Array:
    return jax.random.binomial(key, count, p, shape, _wide(dtype))


@functools.partial(Sampler, differentiable=True)
def log_gamma(key: jax.Array, shape: Shape, dtype: Any, concentration: jax.Array) -> jax.Array:
    # Gamma(a) is Gamma(a + 1) * U ** (1 / a). Neither logarithm nor its derivative underflows.
    a, (first, second) = concentration.astype(_wide(dtype)), jax.random.split(key)
    boosted = jax.random.gamma(first, a + 1, shape, a.dtype)
    return jnp.log(boosted) + jnp.log(_open_unit(second, shape, dtype)) / a


def _below(key: jax.Array, shape: Shape, largest: jax.Array) -> jax.Array:
    """Draw words up to `largest` by rejection. A remainder alone favours the small ones."""
    span = jnp.maximum(largest + 1, 1)  # 1 if every word is allowed, so that none is rejected

    def retry(carry: tuple[jax.Array, jax.Array, jax.Array]) -> Any:
        key, words, pending = carry
        key, fresh = jax.random.split(key)
        words = jnp.where(pending, jax.random.bits(fresh, shape, largest.dtype), words)
        return key, words, words < -span % span

    start = key, jnp.zeros(shape, largest.dtype), jnp.ones(shape, bool)
    words: jax.Array = jax.lax.while_loop(lambda carry: carry[2].any(), retry, start)[1]
    return jnp.where(largest + 1 == 0, words, words % span)


@Sampler
def integers(
    key: jax.Array, shape: Shape, dtype: Any, low: jax.Array, largest: jax.Array, *, few: bool
) -> jax.Array:
    """Draw `low` plus an offset up to `largest`, which is unsigned and as wide as `low`."""
    if few:
        offsets = jax.random.randint(key, shape, 0, largest.astype(jnp.int32) + 1, jnp.int32)
    else:
        offsets = _below(key, shape, largest)
    return low + offsets.astype(low.dtype)


@Sampler
def permutation(key: jax.Array, shape: Shape, dtype: Any) -> jax.Array:
    return jax.random.permutation(key, shape[0])


@Sampler
def categories(
    key: jax.Array, shape: Shape, dtype: Any, weights: jax.Array, *, replacement: bool
) -> jax.Array:
    weights = weights.astype(_wide(weights.dtype))
    if not replacement:  # the order in which exponential clocks with these rates ring
        times = -jnp.log(_open_unit(key, weights.shape, weights.dtype))
        return jax.lax.top_k(jnp.log(weights) - jnp.log(times), shape[-1])[1]
    # A parallel sum need not be flat across a weight of 0, which must never be drawn.
    totals = jax.lax.cummax(jnp.where(weights > 0, weights.cumsum(-1), 0), weights.ndim - 1)
    points = _open_unit(key, shape, weights.dtype)
    search = jnp.vectorize(jnp.searchsorted, signature="(c),(n)->(n)")
    chosen: jax.Array = search(totals, points * totals[..., -1:])
    return chosen
