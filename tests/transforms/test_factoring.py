"""Compiled programs leave large products unbuilt, and still give what eager code gives."""

import math

import jax
import numpy as np
import pytest
from jax.extend.core import jaxpr_as_fun, jaxprs_in_params

import jtransforms as jt
import jtransforms.nn.functional as F
from jtransforms.func import grad, jacrev, vmap
from jtransforms.transforms.factoring.rewrite import factored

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
    "joined kernel": lambda g, f: joined(g) @ joined(g).T,
    "joined against a vector": lambda g, f: joined(g) @ jt.arange(2 * M * N + M).sin(),
    "joined clipping": clipped_as_one_vector,
}


@pytest.mark.parametrize("length", [1, T], ids=["vector", "sequence"])
@pytest.mark.parametrize("use", USES)
def test_a_use_of_outer_products_does_not_build_them(use, length):
    arrays = normal(0, B, length, M), normal(1, B, length, N), normal(2, B)
    function = lambda a, x, f: USES[use](outer(a, x), f)
    assert largest(function, *arrays) < FULL / 4
    assert_like_eager(function, *arrays)


def clip(per_example_gradient, weight, inputs):
    def one(x):
        g = per_example_gradient(weight, x)
        return g / g.square().sum().sqrt().clamp(min=1.0)

    return vmap(one)(inputs).sum(0)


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
    g[0, 1] = 5.0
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
