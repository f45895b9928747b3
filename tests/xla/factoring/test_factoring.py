"""Compiled programs leave large products unbuilt, and still give what eager code gives."""

import math

import jax
import numpy as np
import pytest
from jax.extend.core import jaxpr_as_fun, jaxprs_in_params

import jtransforms as jt
import jtransforms.nn.functional as F
from jtransforms.func import grad, jacrev, vmap
from jtransforms.xla.factoring.rewrite import factored

B, M, N, T = 24, 96, 80, 3
FULL = B * M * N


def normal(seed, *shape, dtype=np.float32):
    return np.random.default_rng(seed).normal(size=shape).astype(dtype)


def traced(function, *arrays):
    """Return the jaxpr that `jit` hands to XLA."""
    compiled = jt.jit(function)

    def on_arrays(*values):
        results = compiled(*jax.tree.map(jt.tensor, values))
        return jax.tree.leaves(results)

    return jax.make_jaxpr(on_arrays)(*arrays).jaxpr


def equations(jaxpr):
    for eqn in jaxpr.eqns:
        yield eqn
        for inner in jaxprs_in_params(eqn.params):
            yield from equations(inner)


def largest(function, *arrays):
    eqns = equations(traced(function, *arrays))
    return max(math.prod(var.aval.shape) for eqn in eqns for var in eqn.outvars)


def compiled_on(function, *arrays):
    results = jax.tree.leaves(jt.jit(function)(*jax.tree.map(jt.tensor, arrays)))
    return np.asarray(results[0]) if len(results) == 1 else results


def assert_close(got, want, tolerance=2e-5):
    for a, b in zip(jax.tree.leaves(got), jax.tree.leaves(want), strict=True):
        a, b = np.asarray(a, np.float64), np.asarray(b, np.float64)
        assert a.shape == b.shape
        np.testing.assert_allclose(a, b, rtol=0, atol=tolerance * np.abs(b).max())


def assert_like_eager(function, *arrays):
    assert_close(compiled_on(function, *arrays), function(*jax.tree.map(jt.tensor, arrays)))


def outer(a, x):
    return jt.einsum("btm,btn->bmn", a, x)


def rows(g):
    return g.flatten(1)


def joined(g):
    return jt.cat([rows(g), g.sum(2), rows(2 * g.mT)], 1)


def per_example(f):
    return f.view(-1, 1, 1)


def scaled_in_place(g, f):
    g.mul_(per_example(f))
    rows(g).div_(3)
    return g.sum(0)


def with_a_row_of_fives(g):
    g[0, 1] = 5.0
    return g


def clipped_by_where(g, f):
    norms = per_example(rows(g).norm(dim=1))
    return jt.where(norms > norms.mean(), g / norms, g).sum(0)


def clipped_as_one_vector(g, f):
    flat = joined(g)
    return (flat / flat.norm(dim=1, keepdim=True).clamp(min=1)).mean(0)


USES = {
    "norm": lambda g, f: rows(g).norm(dim=1),
    "square": lambda g, f: vmap(lambda one: one.square().sum())(g),
    "pow": lambda g, f: g.pow(2).sum((1, 2)),
    "abs pow": lambda g, f: (g.abs() ** 2).sum((1, 2)),
    "times itself": lambda g, f: (rows(g) * rows(g)).sum(-1),
    "dot itself": lambda g, f: vmap(lambda one: one.flatten() @ one.flatten())(g),
    "vector_norm": lambda g, f: jt.linalg.vector_norm(g.mT, dim=(1, 2), keepdim=True),
    "einsum": lambda g, f: jt.einsum("i,i...->...", f, g),
    "tensordot": lambda g, f: jt.tensordot(f, g, 1),
    "scaled": lambda g, f: (g * per_example(f)).sum(0),
    "mean": lambda g, f: (-g / per_example(f)).mean(0),
    "in place": scaled_in_place,
    "clipping": lambda g, f: (g / per_example(rows(g).norm(dim=1).clamp(min=1))).sum(0),
    "where": clipped_by_where,
    "masked": lambda g, f: g.masked_fill(per_example(f) > 0, 0).sum(0),
    "kernel": lambda g, f: rows(g) @ rows(g).T,
    "influence": lambda g, f: rows(g)[:4] @ rows(g)[4:].T,
    "against the mean": lambda g, f: rows(g) @ rows(g).mean(0),
    "against a vector": lambda g, f: rows(g) @ jt.arange(M * N).sin(),
    "chosen": lambda g, f: g[f.argsort()[:12]].mean(0),
    "alternate": lambda g, f: rows(g.flip(0)[::2]).norm(dim=1),
    "written to": lambda g, f: rows(with_a_row_of_fives(g)).norm(dim=1),
    "against one": lambda g, f: joined(g) @ joined(g)[3].tanh(),
    "preconditioned": lambda g, f: (g / (g[0].square() + g[1].square() + 1)).sum((1, 2)),
    "cosine": lambda g, f: F.cosine_similarity(rows(g), rows(g).mean(0, keepdim=True)),
    "from the mean": lambda g, f: rows(g - g.mean(0)).norm(dim=1),
    "joined kernel": lambda g, f: joined(g) @ joined(g).T,
    "joined against a vector": lambda g, f: joined(g) @ jt.arange(2 * M * N + M).sin(),
    "joined clipping": clipped_as_one_vector,
}


@pytest.mark.parametrize("length", [1, T], ids=["vector", "sequence"])
@pytest.mark.parametrize("use", USES)
@pytest.mark.sweep
def test_a_use_of_outer_products_does_not_build_them(use, length):
    arrays = normal(0, B, length, M), normal(1, B, length, N), normal(2, B)
    function = lambda a, x, f: USES[use](outer(a, x), f)
    assert largest(function, *arrays) < FULL / 4
    assert_like_eager(function, *arrays)


def clip(per_example_gradient, weight, inputs, chunk_size=None):
    def one(x):
        g = per_example_gradient(weight, x)
        return g / g.square().sum().sqrt().clamp(min=1.0)

    return vmap(one, chunk_size=chunk_size)(inputs).sum(0)


@pytest.mark.parametrize("layer", [F.linear, lambda x, w: x @ w.T], ids=["linear", "matmul"])
@pytest.mark.parametrize("shape", [(N,), (T, N)], ids=["vector", "sequence"])
def test_clipping_matches_a_numpy_loop(layer, shape):
    weight, inputs = normal(0, M, N) / 8, normal(1, B, *shape)
    step = lambda w, xs: clip(grad(lambda w, x: layer(x, w).sin().sum()), w, xs)
    each = [np.cos(x @ weight.T).T @ x for x in inputs.reshape(B, -1, N)]
    want = sum(g / max(1, np.linalg.norm(g)) for g in each)
    assert largest(step, weight, inputs) < FULL / 4
    assert_close(compiled_on(step, weight, inputs), want)


def test_a_weight_that_is_used_many_times_stays_factored():
    def loss(w, h):
        for _ in range(5):
            h = F.linear(h, w).tanh()
        return h.sum() + 0.01 * w.square().sum()

    arrays = normal(0, M, M) / 8, normal(1, B, M)
    step = lambda w, xs: clip(grad(loss), w, xs)
    assert largest(step, *arrays) < FULL / 4
    assert_like_eager(step, *arrays)


def test_a_weight_that_a_loop_uses_stays_factored():
    def loss(w, xs):
        cell = lambda h, x: (F.linear(h + x, w).tanh(), h.sum())
        return jt.scan(cell, jt.zeros(M), xs)[0].sum()

    arrays = normal(0, M, M) / 8, normal(1, B, T, M)
    step = lambda w, xs: clip(grad(loss), w, xs)
    assert largest(step, *arrays) < FULL / 4
    assert_like_eager(step, *arrays)


def test_a_weight_that_is_used_in_parts_stays_factored():
    def loss(w, x):
        query, key, value = (F.linear(x, part) for part in w.chunk(3))
        return ((query @ key.T).softmax(-1) @ value).sin().sum()

    arrays = normal(0, M, N) / 16, normal(1, B, T, N)
    step = lambda w, xs: clip(grad(loss), w, xs)
    assert largest(step, *arrays) < FULL / 4
    assert_like_eager(step, *arrays)


@pytest.mark.parametrize(
    ("embed", "is_tied", "chunk_size"),
    [(F.embedding, False, None), (lambda at, w: w[at], False, 10), (F.embedding, True, None)],
    ids=["embedding", "indexing in chunks", "tied"],
)
def test_clipping_an_embedding_matches_a_numpy_loop(embed, is_tied, chunk_size):
    def loss(w, at):
        h = embed(at, w)
        return (h @ w.T if is_tied else h).sin().sum()

    def by_hand(at):
        h, g = table[at], np.zeros_like(table)
        slope = np.cos(h @ table.T if is_tied else h)
        np.add.at(g, at, slope @ table if is_tied else slope)
        g += slope.T @ h if is_tied else 0
        return g / max(1, np.linalg.norm(g))

    table, tokens = normal(0, M, N) / 8, np.random.default_rng(1).integers(5, size=(B, T))
    step = lambda w, tokens: clip(grad(loss), w, tokens, chunk_size)
    assert largest(step, table, tokens) < FULL / 4
    assert_close(compiled_on(step, table, tokens), sum(map(by_hand, tokens)))


def test_one_row_for_each_example_stays_factored():
    table, labels = normal(0, M, N), np.arange(B) % 5 - 2
    step = lambda w, labels: clip(grad(lambda w, at: w[at].sin().sum()), w, labels)
    want, slopes = np.zeros_like(table), np.cos(table[labels])
    np.add.at(want, labels, slopes / np.linalg.norm(slopes, axis=1, keepdims=True))
    assert largest(step, table, labels) < FULL / 4
    assert_close(compiled_on(step, table, labels), want)


def test_an_infinite_gradient_of_one_token_stays_in_its_row():
    tokens, slopes = np.arange(B * T).reshape(B, T), normal(0, B, T, N)
    slopes[0, 1, 2] = np.inf
    each = vmap(grad(lambda w, at, slope: (F.embedding(at, w) * slope).sum()), (None, 0, 0))
    total = lambda *xs: each(*xs).sum(0)
    assert largest(total, normal(1, M, N), tokens, slopes) < FULL / 4
    got = compiled_on(total, normal(1, M, N), tokens, slopes)
    np.testing.assert_array_equal(got, np.pad(slopes.reshape(-1, N), [(0, M - B * T), (0, 0)]))


@pytest.mark.parametrize("use", ["clipping", "joined kernel"])
def test_products_leave_a_chunked_map_as_their_factors(use):
    arrays = normal(0, B, M), normal(1, B, N)
    function = lambda a, x: USES[use](vmap(jt.outer, chunk_size=9)(a.sin(), x), None)
    assert largest(function, *arrays) < FULL / 4
    assert_like_eager(function, *arrays)


def test_a_chunked_map_still_builds_in_chunks_what_it_must_build():
    function = lambda a, x: vmap(jt.outer, chunk_size=8)(a, x).tanh()
    eqns = equations(traced(function, normal(0, B, M), normal(1, B, N)))
    products = [e for e in eqns if e.primitive.name in ("dot_general", "mul")]
    assert max(math.prod(eqn.outvars[0].aval.shape) for eqn in products) == 8 * M * N


def test_the_tangent_kernel_does_not_build_the_jacobians():
    def kernel(weights, xs):
        model = lambda w, x: F.linear(F.linear(x, w[0]).tanh(), w[1])
        jacobians = [j.flatten(2) for j in vmap(jacrev(model), (None, 0))(weights, xs)]
        return sum(jt.einsum("Naf,Mbf->NMab", j, j) for j in jacobians)

    arrays = [normal(0, M, N) / 8, normal(1, 3, M)], normal(2, B, N)
    assert largest(kernel, *arrays) < FULL / 4
    assert_like_eager(kernel, *arrays)


@pytest.mark.parametrize(
    ("use", "length"), [("clipping", T), ("kernel", T), ("joined clipping", 1)]
)
@pytest.mark.sweep
def test_derivatives_are_the_eager_ones(use, length):
    arrays = normal(0, B, length, M), normal(1, B, length, N), normal(2, B)
    loss = lambda a, x, f: USES[use](outer(a, x), f).square().sum()
    want = grad(loss, (0, 1))(*map(jt.tensor, arrays))
    assert_close(compiled_on(grad(loss, (0, 1)), *arrays), want)
    assert largest(grad(loss, (0, 1)), *arrays) < FULL / 4
    assert_close(grad(jt.jit(loss), (0, 1))(*map(jt.tensor, arrays)), want)
    through_jax = lambda *xs: jax.tree.leaves(jt.jit(loss)(*map(jt.as_tensor, xs)))[0]
    assert_close(jax.jit(jax.grad(through_jax, (0, 1)))(*arrays), want)


def written_to(g):
    g[g > 1] = 5.0
    return rows(g).norm(dim=1)


@pytest.mark.parametrize(
    "use",
    [written_to, lambda g: (g, g.sum(0)), lambda g: (g.tanh().sum(0), rows(g).norm(dim=1))],
    ids=["written to", "returned", "nonlinear"],
)
def test_any_other_use_builds_the_product_once(use):
    arrays = normal(0, B, 1, M), normal(1, B, 1, N)
    function = lambda a, x: use(outer(a, x))
    products = [
        e for e in equations(traced(function, *arrays)) if e.primitive.name == "dot_general"
    ]
    assert [eqn.outvars[0].aval.shape for eqn in products].count((B, M, N)) == 1
    assert_like_eager(function, *arrays)


def test_a_result_can_be_written_to():
    a, x = jt.tensor(normal(0, B, 1, M)), jt.tensor(normal(1, B, 1, N))
    total = jt.zeros(M, N)
    step = jt.jit(lambda: total.add_(outer(a, x).sum(0)))
    step()
    step()[0] = 0
    want = 2 * np.einsum("btm,btn->mn", np.asarray(a), np.asarray(x))
    want[0] = 0
    assert_close(total, want)


def test_a_long_sequence_is_built_since_gram_matrices_would_cost_more():
    arrays = normal(0, 4, 40, 256), normal(1, 4, 40, 256)
    norms = lambda a, x: rows(outer(a, x)).norm(dim=1)
    assert largest(norms, *arrays) < 4 * 256 * 256
    assert largest(norms, *(np.tile(x, (1, 8, 1)) for x in arrays)) >= 4 * 256 * 256


def test_sums_that_cancel_keep_their_digits():
    a, x = normal(0, B, 1, M), normal(1, B, 1, N)
    gap = np.logspace(-3, 0, B, dtype=np.float32).reshape(B, 1, 1)
    gap[0] = 0
    a, x = np.concatenate([a, -a], 1), np.concatenate([x, x + gap * normal(2, B, 1, N)], 1)
    exact = np.einsum("btm,btn->bmn", a.astype(np.float64), x.astype(np.float64))
    norms = compiled_on(lambda a, x: rows(outer(a, x)).norm(dim=1), a, x)
    np.testing.assert_allclose(norms, np.linalg.norm(exact, axis=(1, 2)), rtol=1e-4, atol=1e-4)


def test_distances_from_a_mean_that_cancel_keep_their_digits():
    a, x = np.tile(normal(0, 1, 1, M), (B, 1, 1)), normal(1, N) + normal(2, B, 1, N) / 300
    exact = np.einsum("btm,btn->bmn", a.astype(np.float64), x.astype(np.float64))
    got = compiled_on(lambda a, x: USES["from the mean"](outer(a, x), None), a, x)
    np.testing.assert_allclose(got, np.linalg.norm(exact - exact.mean(0), axis=(1, 2)), rtol=1e-4)


def test_the_diagonal_of_a_kernel_is_never_negative():
    a, x = normal(0, B, 1, M), normal(1, B, 1, N)
    a, x = np.concatenate([a, -3 * a], 1), np.concatenate([x, x / 3], 1)
    kernel = compiled_on(lambda a, x: USES["kernel"](outer(a, x), None), a, x)
    assert (kernel.diagonal() >= 0).all()


@pytest.mark.parametrize("length", [1, T], ids=["vector", "sequence"])
def test_factors_of_very_different_sizes_do_not_overflow(length):
    arrays = normal(0, B, length, M) * 1e25, normal(1, B, length, N) * 1e-25
    arrays[1][0] = 0
    assert_like_eager(lambda a, x: rows(outer(a, x)).norm(dim=1), *arrays)


@pytest.mark.parametrize("use", ["norm", "square", "kernel", "mean"])
def test_half_precision_does_not_overflow_in_the_factors(use):
    arrays = normal(0, B, 1, M) * 1000, normal(1, B, 1, N) / 1000, 2 + normal(2, B) / 4
    arrays = [x.astype(np.float16) for x in arrays]
    function = lambda a, x, f: USES[use](outer(a, x), f)
    got = compiled_on(function, *arrays)
    assert got.dtype == np.float16
    assert largest(function, *arrays) < FULL / 4
    assert_close(got, function(*(jt.tensor(x).float() for x in arrays)), 2e-3)


def test_a_narrowing_cast_still_rounds():
    arrays = 1 + normal(0, B, 1, M) * 1e-5, np.ones((B, 1, N), np.float32)
    assert (compiled_on(lambda a, x: outer(a, x).half().float().sum(0), *arrays) == B).all()


def test_a_mask_hides_examples_that_are_not_finite():
    a, x = normal(0, B, 1, M), normal(1, B, 1, N)
    a[1, 0, 2], x[3, 0, 4] = np.nan, np.inf

    def finite_sum(a, x):
        g = outer(a, x)
        return jt.where(per_example(rows(g).norm(dim=1).isfinite()), g, 0).sum(0)

    assert largest(finite_sum, a, x) < FULL / 4
    want = np.einsum("btm,btn->mn", np.delete(a, [1, 3], 0), np.delete(x, [1, 3], 0))
    assert_close(compiled_on(finite_sum, a, x), want)


def test_a_product_inside_a_loop_stays_factored():
    def summed(a, x):
        each = lambda a, x: rows(outer(a, x)).norm(dim=1)
        return vmap(each, chunk_size=1)(a, x)

    arrays = normal(0, 3, B, 1, M), normal(1, 3, B, 1, N)
    assert largest(summed, *arrays) < FULL / 4
    assert_like_eager(summed, *arrays)


@pytest.mark.parametrize("steps", [30, 70])
def test_a_recurrence_on_outer_products_does_not_grow_quadratically(steps):
    def read_outs(a, x):
        memory, results = 0, []
        for _ in range(steps):
            memory = 0.9 * memory + outer(a, x)
            results.append(memory @ x.mT)
        return sum(results)

    assert len([*equations(traced(read_outs, normal(0, B, 1, M), normal(1, B, 1, N)))]) < 20 * steps


def test_a_program_with_nothing_to_gain_stays_as_it_is():
    attention = lambda q, k, v: (jax.nn.softmax(q @ k.T) @ v).sum()
    closed = jax.make_jaxpr(jax.grad(attention, (0, 1, 2)))(*normal(0, 3, 256, 8))
    assert str(jax.make_jaxpr(factored(closed))(*closed.in_avals)) == str(
        jax.make_jaxpr(jaxpr_as_fun(closed))(*closed.in_avals)
    )


def variance(x, w):
    h = x @ w
    return ((h - h.mean(0)) * (h - h.mean(0))).mean(0)


def weighted_distance(a, b, c, weight):
    d = a[:, :, None] * b[:, None] - c[:, :, None] * b[:, None]
    return (weight * d * d).sum((1, 2))


def kernel_of_differences(a, b, c, _):
    d = (a[:, :, None] * b[:, None] - c[:, :, None] * b[:, None]).reshape(len(a), -1)
    return d @ d.T


NEAR = normal(0, 16, 96), normal(1, 16, 128), normal(0, 16, 96) + 1e-4 * normal(3, 16, 96)
OFFSET = normal(0, 2048, 4) + 10_000, normal(1, 4, 64)


@pytest.mark.parametrize(
    ("function", "arrays"),
    [
        (variance, OFFSET),
        (lambda x, w: ((x @ w - x[:1] @ w) ** 2).mean(0), OFFSET),
        (lambda x, w: (x @ w - x[:1] @ w).mean(0), OFFSET),
        (weighted_distance, (*NEAR, abs(normal(2, 96, 128)) + 0.5)),
        (kernel_of_differences, (*NEAR, np.float32([0]))),
    ],
)
def test_a_result_that_cancels_is_as_accurate_as_uncompiled(function, arrays):
    truth = function(*(array.astype(np.float64) for array in arrays))
    plain = function(*map(jt.tensor, arrays)).numpy()
    assert abs(compiled_on(function, *arrays) - truth).max() <= 4 * abs(plain - truth).max()


@pytest.mark.parametrize("length", [1, T])
@pytest.mark.parametrize(
    "use",
    [
        lambda g: g.square().sum((1, 2)),
        lambda g: g.sum(2),
        lambda g: rows(g) @ rows(g).T,
        lambda g: (g / per_example(rows(g).norm(dim=1))).sum(0),
    ],
)
def test_infinities_and_nans_land_where_they_do_uncompiled(use, length):
    a, x = normal(0, B, length, M), normal(1, B, length, N)
    a[2, 0, 5], a[4, 0, 1], x[2, 0, 7] = np.inf, -np.inf, 0
    function = lambda a, x: use(outer(a, x))
    want = function(jt.tensor(a), jt.tensor(x)).numpy()
    np.testing.assert_allclose(compiled_on(function, a, x), want, rtol=1e-3, atol=1e-2)


@pytest.mark.parametrize("part", [lambda g: g[:, 1:], lambda g: g.view(16, 20, 20, 64)[:, 1:]])
def test_an_infinite_row_of_an_embeddings_gradient_stays_in_its_row(part):
    ids, y = np.arange(1, 97).reshape(16, 6), np.ones((16, 6, 64), np.float32)
    ids[2, 1], y[2, 1] = 0, np.inf
    each = vmap(grad(lambda t, i, y: (F.embedding(i, t) * y).sum()), (None, 0, 0))
    assert_like_eager(lambda *xs: part(each(*xs)).sum(0), np.zeros((400, 64), np.float32), ids, y)
