"""Programs that some releases of XLA miscompile on a CPU."""

import jax
import numpy as np
import pytest

import jtransforms as jt
from support import assert_close, normal


@pytest.fixture(params=[lambda f: f, jt.jit, jax.jit])
def wrap(request):
    return request.param


def test_each_of_many_points_keeps_its_own_length(wrap):
    m, points = normal(3, 3), normal(40001, 3)
    lengths = wrap(jt.vmap(lambda m, p: (m @ p).square().sum(), (None, 0)))
    assert_close(lengths(jt.tensor(m), jt.tensor(points)), ((points @ m.T) ** 2).sum(1), 1e-4)


@pytest.mark.parametrize("size", [4095, 20000, 100000])
def test_a_nan_wins_a_large_maximum(wrap, size):
    x = jt.tensor(normal(size))
    x[777] = jt.nan
    extremes = lambda x: jt.stack([x.max(), x.min(), x.norm(jt.inf)])
    assert wrap(extremes)(x).isnan().all()
    assert jt.scan(lambda c, _: (c, extremes(c)), x, length=2)[1].isnan().all()


def test_a_sum_of_rank_eight_runs_and_a_mean_over_short_axes_is_accurate(wrap):
    mean = wrap(lambda w, x: (w[..., None, None, None, None, None] * x).sum(2).log().mean())
    assert_close(mean(jt.ones(5, 4, 6), jt.ones(5, 4, 6, 7, 7, 7, 7, 7)), np.log(6), 2e-6)


def test_the_guards_go_by_the_device_and_not_by_the_default_backend(monkeypatch):
    monkeypatch.setattr(jax, "default_backend", lambda: "gpu")

    def shift(x):
        x[1:] = x.flatten()[:-8].reshape(7, 8) * 2
        return x

    x = normal(8, 8)
    assert_close(jt.jit(lambda x: shift(x * 3))(jt.tensor(x, device="cpu")), shift(x * 3))


@pytest.mark.parametrize("shape", [(4, 4, 4096), (64, 5, 264), (2, 600, 68)])
def test_large_rows_are_reduced_as_in_numpy(shape):
    x = np.random.default_rng(0).normal(3, size=shape).astype(np.float32)
    x[1, 2, -1] = np.nan

    def reductions(xp, x):
        return (x * x).sum(-1), x.sum((0, 2)), xp.amax(x, -1), xp.amin(x, (1, 2))

    for got, want in zip(jt.jit(reductions)(jt, x), reductions(np, x.astype(float)), strict=True):
        np.testing.assert_allclose(got, want, 1e-6)


@pytest.mark.parametrize(
    ("shape", "axes"),
    [
        ((1021, 96), (0,)),
        ((6, 40, 1, 300), (0, 1, 2)),
        ((12, 5, 32, 48), (0, 2)),
        ((3, 400, 64), (1,)),
    ],
)
def test_large_columns_are_summed_as_in_numpy(shape, axes):
    x = np.random.default_rng(0).normal(3, size=shape).astype(np.float32)
    x.flat[5], x.flat[-1] = np.inf, np.nan
    got = jt.jit(lambda x: (x * x).sum(axes))(jt.tensor(x))
    np.testing.assert_allclose(got, (x.astype(float) ** 2).sum(axes), 1e-6)


@pytest.mark.parametrize("widths", [(16, 200), (200, 16), (8, 300), (100, 100)])
def test_a_large_weight_gradient_is_numpys(widths):
    x, g = (normal(6, 70, width) for width in widths)
    gradient = jt.jit(jt.grad(lambda w, x, g: ((x.tanh() @ w) * g.sin()).sum()))
    want = np.einsum("abi,abo->io", np.tanh(x.astype(float)), np.sin(g.astype(float)))
    assert_close(gradient(jt.zeros(widths), jt.tensor(x), jt.tensor(g)), want, 1e-4)
