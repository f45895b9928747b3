"""Seeded random programs give the same values and derivatives factored as in NumPy and plain JAX."""

import functools
import math

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from jtransforms.xla.factoring import loops, plan, products, rewrite, rules, running


@pytest.fixture(autouse=True)
def _factor_whatever_can_be(monkeypatch):
    for module in (products, plan):
        monkeypatch.setattr(module, "SMALLEST", 1)
    for module in (products, rules, loops):
        monkeypatch.setattr(module, "GROWTH", 0)
    monkeypatch.setattr(plan, "_MARGIN", 0)
    monkeypatch.setattr(plan, "_MARGIN_IF_BUILT", 0)
    monkeypatch.setattr(plan, "_LEAST_SAVING", -math.inf)
    monkeypatch.setattr(plan, "_MOST_GROWTH", math.inf)
    with jax.enable_x64(True):  # as wherever the library factors
        yield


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

        def take(x, y):
            along = axis(x)
            positions = rng.integers(x.shape[along], size=rng.integers(1, 5))
            index = pick([positions, slice(None, None, -1), slice(None, None, 2)])
            if xp is jnp and index is positions:
                return [jnp.take(z, positions, along, mode="clip") for z in (x, y)]
            return [z[(slice(None),) * along + (index,)] for z in (x, y)]

        def pad(x, y):
            def padded(z):
                corner = [int(rng.integers(extra + 1)) for extra in extras]
                if xp is np:
                    return np.pad(z, [(c, e - c) for c, e in zip(corner, extras, strict=True)])
                zeros = jnp.zeros(np.add(z.shape, extras))
                return jax.lax.dynamic_update_slice(zeros, z, list(map(np.int32, corner)))

            extras = [pick([0, 0, 2]) for _ in x.shape]
            return padded(x), padded(y)

        def embedded():
            """Add rows of `b` to a table for each example, some of them twice or out of range."""
            tokens, mode = rng.integers(5, size=b.shape[:2]), pick(["clip", "drop"])
            is_mapped = pick([True, False])
            if xp is np:
                chosen = tokens.clip(max=3) if mode == "clip" else tokens
                return np.einsum("btm,btn->bmn", np.eye(5)[chosen, :4], b)
            if is_mapped:
                add = lambda at, rows: jnp.zeros((4, 6)).at[at].add(rows, mode=mode)
                return jax.vmap(add)(tokens, b)
            examples = jax.lax.broadcasted_iota(tokens.dtype, tokens.shape, 0)
            index = jnp.stack([examples, tokens], -1)
            dims = jax.lax.ScatterDimensionNumbers((2,), (0, 1), (0, 1))
            return jax.lax.scatter_add(jnp.zeros((3, 4, 6)), index, b, dims, mode=mode)

        def written():
            """Write rows of `b` over zeros. Only a single row is the same as an addition."""
            starts = rng.integers(6, size=3)
            if xp is np:
                corners = starts.clip(max=4 - b.shape[1])
                gaps = [[(at, 4 - at - b.shape[1]), (0, 0)] for at in corners]
                return np.stack([*map(np.pad, b, gaps)])
            write = lambda rows, at: jax.lax.dynamic_update_slice(jnp.zeros((4, 6)), rows, (at, at))
            return jax.vmap(write)(b, starts)

        def in_a_loop():
            if xp is np:
                return np.einsum("btm,btn,b->bmn", a, b, [0.5, 1.5, 2.5])
            return jax.lax.scan(lambda s, ab: (s + 1, s * (ab[0].T @ ab[1])), 0.5, (a, b))[1]

        def added_up():
            if xp is np:
                return np.einsum("btm,btn->bmn", a, b)
            add = lambda total, ab: (total + ab[0][:, :, None] * ab[1][:, None], None)
            walked = a.swapaxes(0, 1), b.swapaxes(0, 1)
            return jax.lax.scan(add, jnp.zeros((3, 4, 6)), walked, reverse=True)[0]

        moves = [
            *(reshape, transpose, narrow, join, expand, reduce, take, pad),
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
        x = pick(
            [lambda: xp.einsum("btm,btn->bmn", a, b), embedded, written, in_a_loop, added_up]
        )()
        y = pick(
            [lambda: xp.einsum("bm,bn->bmn", c, d), lambda: c[:, :, None] * d[:, None], embedded]
        )()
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
    return isinstance(factored, functools.partial) and factored.func is running.run


@pytest.mark.parametrize("first", range(0, 24, 12))
@pytest.mark.sweep
def test_random_programs_keep_their_values_and_derivatives(first):
    rewritten = [check(seed, derivatives=seed % 9 == 0) for seed in range(first, first + 12)]
    assert sum(rewritten) >= 4
