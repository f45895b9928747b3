"""Seeded random programs give the same values and derivatives factored as in NumPy and plain JAX."""

import math

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from jtransforms.transforms.factoring import plan, rewrite, rules, steps


@pytest.fixture(autouse=True)
def _factor_whatever_can_be(monkeypatch, x64):
    for module in (steps, plan):
        monkeypatch.setattr(module, "SMALLEST", 1)
    for module in (steps, rules):
        monkeypatch.setattr(module, "GROWTH", 0)
    monkeypatch.setattr(plan, "_MARGIN", 0)
    monkeypatch.setattr(plan, "_MARGIN_IF_BUILT", 0)
    monkeypatch.setattr(plan, "_LEAST_SAVING", -math.inf)
    monkeypatch.setattr(plan, "_MOST_GROWTH", math.inf)


def random_program(seed):
    """Return a function of a NumPy-like module and four factors. Each call makes the same draws."""

    def program(xp, a, b, c, d):
        rng = np.random.default_rng(seed)
        pick = lambda options: options[rng.integers(len(options))]
        axis = lambda x: int(rng.integers(x.ndim))
        some_axes = lambda x: tuple({axis(x) for _ in range(rng.integers(1, 4))})

        def dense(x):
            shape = [n if rng.random() < 0.4 else 1 for n in x.shape]
            return xp.asarray(rng.uniform(0.5, 2, shape) * rng.choice([-1, 1], shape))

        def per_example(x):
            return xp.asarray(rng.random((len(x),) + (1,) * (x.ndim - 1)) < 0.5)

        def reshape(x, y):
            shape, left = [], x.size
            for _ in range(rng.integers(1, 4)):
                shape.append(pick([n for n in range(1, 13) if left % n == 0]))
                left //= shape[-1]
            shape = pick([(*shape, left), (len(x), -1), (len(x), -1), (-1, x.shape[-1])])
            return x.reshape(shape), y.reshape(shape)

        def transpose(x, y):
            order = tuple(map(int, rng.permutation(x.ndim)))
            return x.transpose(order), y.transpose(order)

        def narrow(x, y):
            along = axis(x)
            start = int(rng.integers(x.shape[along]))
            stop = int(rng.integers(start, x.shape[along])) + 1
            if rng.random() < 0.5 and xp is jnp:
                at = start if stop % 2 else jnp.abs(start)
                return [jax.lax.dynamic_slice_in_dim(z, at, stop - start, along) for z in (x, y)]
            index = (slice(None),) * along + (slice(start, stop),)
            return x[index], y[index]

        def join(x, y):
            how, along = pick([xp.concatenate, xp.concatenate, xp.stack]), axis(x)
            other = pick([y, xp.asarray(rng.normal(size=x.shape))])
            return how([x, other], along), how([y, x], along)

        def expand(x, y):
            along = axis(x)
            shape = (*x.shape[:along], 2, *x.shape[along:])
            return [xp.broadcast_to(xp.expand_dims(z, along), shape) for z in (x, y)]

        def reduce(x, y):
            along = axis(x)
            return x.sum(along, keepdims=True), y.mean(along, keepdims=True)

        moves = [
            *(reshape, transpose, narrow, join, expand, reduce),
            lambda x, y: (y, x),
            lambda x, y: (x * dense(x), -y),
            lambda x, y: (x / dense(x), 3 * y),
            lambda x, y: (x + y, y),
            lambda x, y: (x - dense(x), y - x),
            lambda x, y: (x * y, y),
            lambda x, y: (xp.where(per_example(x), x, 0), xp.where(per_example(x), x, y)),
            lambda x, y: (x, pick([xp.sin, xp.abs, xp.square])(y)),
        ]

        def contract(x, y):
            roles = rng.integers(3, size=x.ndim)
            if math.prod(n for n, role in zip(x.shape, roles, strict=True) if role == 2) > 40:
                roles[roles == 2] = 1
            left = list(range(x.ndim))
            right = [i + x.ndim * int(roles[i] == 2) for i in left]
            kept = sorted({i for i in left + right if roles[i % x.ndim] != 1})
            return xp.einsum(x, left, y, right, kept)

        ends = [
            lambda x, y: x.sum(some_axes(x)),
            lambda x, y: (x**2).sum(some_axes(x)),
            lambda x, y: (x * y).sum(some_axes(x)),
            lambda x, y: contract(x, x),
            contract,
            lambda x, y: contract(xp.asarray(rng.normal(size=x.shape)), x),
        ]
        x = xp.einsum("btm,btn->bmn", a, b)
        y = pick([lambda: xp.einsum("bm,bn->bmn", c, d), lambda: c[:, :, None] * d[:, None]])()
        for _ in range(rng.integers(1, 6)):
            x, y = pick(moves)(x, y)
        return [pick(ends)(x, y), pick(ends)(y, x)]

    return program


def check(seed, derivatives):
    """Check one program, and return whether it was rewritten."""
    program, rng = random_program(seed), np.random.default_rng(seed)
    length = rng.integers(1, 3)
    arrays = [rng.normal(size=s) for s in [(3, length, 4), (3, length, 6), (3, 4), (3, 6)]]
    plain = lambda *xs: program(jnp, *xs)
    closed = jax.make_jaxpr(plain)(*arrays)
    factored = rewrite.factored(closed)
    pairs = [*zip(jax.jit(factored)(*arrays), program(np, *arrays), strict=True)]
    if derivatives:
        slope = lambda f: jax.grad(lambda xs: sum((y**2).sum() for y in f(*xs)))
        both = jax.jit(lambda xs: (slope(factored)(xs), slope(plain)(xs)))(arrays)
        pairs += zip(*both, strict=True)
    for got, want in pairs:
        assert got.shape == want.shape
        np.testing.assert_allclose(got, want, rtol=1e-9, atol=1e-10 * (1 + np.abs(want).max()))
    return bool(plan.choose(*steps.flatten(closed)[1:])[1])


@pytest.mark.parametrize("first", range(0, 36, 12))
def test_random_programs_keep_their_values_and_derivatives(first):
    rewritten = [check(seed, derivatives=seed % 9 == 0) for seed in range(first, first + 12)]
    assert sum(rewritten) >= 4
