import math

import numpy as np
import pytest

import jtransforms as jt
from support import assert_close

N = 4000


@pytest.fixture(autouse=True)
def _seed():
    jt.manual_seed(0)


#: A draw, with its mean and its variance.
DISTRIBUTIONS = {
    "rand": (lambda: jt.rand(N), 0.5, 1 / 12),
    "randn": (lambda: jt.randn(N), 0, 1),
    "complex randn": (lambda: jt.randn(N, dtype=jt.complex64), 0, 1),
    "normal": (lambda: jt.normal(jt.full((N,), 2.0), 3), 2, 9),
    "uniform_": (lambda: jt.zeros(N).uniform_(**{"from": -1, "to": 5}), 2, 3),
    "normal_": (lambda: jt.zeros(N).normal_(2, 3), 2, 9),
    "bernoulli": (lambda: jt.full((N,), 0.3).bernoulli(), 0.3, 0.21),
    "bernoulli_": (lambda: jt.zeros(N, dtype=jt.bool).bernoulli_(0.3), 0.3, 0.21),
    "exponential_": (lambda: jt.zeros(N).exponential_(2), 0.5, 0.25),
    "log_normal_": (lambda: jt.zeros(N).log_normal_(1, 0.5).log(), 1, 0.25),
    "cauchy_": (lambda: ((jt.zeros(N).cauchy_(1, 2) - 1) / 2).atan(), 0, math.pi**2 / 12),
    "geometric_": (lambda: jt.zeros(N).geometric_(0.25), 4, 12),
    "poisson": (lambda: jt.poisson(jt.full((N,), 3.0)), 3, 3),
    "large poisson": (lambda: jt.poisson(jt.full((N,), 1e8)), 1e8, 1e8),
    "randint": (lambda: jt.randint(-2, 3, (N,)), 0, 2),
    "random_": (lambda: jt.zeros(N, dtype=jt.uint8).random_(), 127.5, 256**2 / 12),
    "wide randint": (lambda: jt.randint(-(2**31), 2**30, (N,)), -(2**29), 9 * 2**60 / 12),
    "full randint": (lambda: jt.randint(-(2**31), 2**31, (N,)), 0, 2**64 / 12),
}


@pytest.mark.parametrize("name", DISTRIBUTIONS)
def test_moments(name):
    draw, mean, variance = DISTRIBUTIONS[name]
    samples = draw().numpy().astype(complex)
    assert abs(samples.mean() - mean) < 4 * math.sqrt(variance / N)
    assert samples.var() == pytest.approx(variance, rel=0.15)


def test_wide_types():
    assert jt.randint(2**40, 2**62, (4,)).numpy().min() >= 2**40
    samples = jt.rand(4, dtype=jt.float64).numpy()
    assert (samples != samples.astype(np.float32)).all()


def test_rounding_never_reaches_the_upper_bound():
    assert jt.rand(N, dtype=jt.bfloat16).float().numpy().max() < 1


def test_randperm_is_a_permutation():
    order = jt.randperm(20).tolist()
    assert order != sorted(order) == list(range(20))


def test_multinomial_follows_the_weights_of_each_row():
    drawn = jt.multinomial(jt.tensor([[0.0, 1, 0, 3], [5, 0, 5, 0]]), N, replacement=True).numpy()
    shares = np.array([np.bincount(row, minlength=4) / N for row in drawn])
    assert_close(shares, np.array([[0, 0.25, 0, 0.75], [0.5, 0, 0.5, 0]]), 0.02)
    assert not shares[0, ::2].any()


def test_multinomial_without_replacement_never_repeats():
    drawn = jt.tensor([1.0, 0, 3]).expand(N, 3).multinomial(2).numpy()
    assert (np.sort(drawn) == [0, 2]).all()
    assert abs((drawn[:, 0] == 2).mean() - 0.75) < 0.03


def test_like_forms_keep_strides_and_fills_write_through_views():
    x = jt.zeros(2, 3)
    assert jt.rand_like(x.t()).stride() == jt.randint_like(x.t(), 5).stride() == (1, 3)
    x[:, 1].uniform_(1, 2)
    assert (x.numpy() >= 1).tolist() == [[False, True, False]] * 2


def test_samples_have_no_gradient():
    assert jt.grad(lambda x: (jt.normal(x, x) + x).sum())(jt.ones(N)).tolist() == [1] * N


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: jt.randint(3, 3, (1,)), "less than"),
        (lambda: jt.randint(300, (1,), dtype=jt.uint8), "out of bounds"),
        (lambda: jt.rand(2, dtype=jt.int32), "floating-point"),
        (lambda: jt.bernoulli(jt.tensor([1.5])), "probabilities"),
        (lambda: jt.normal(0.0, jt.tensor([-1.0])), "std >= 0"),
        (lambda: jt.multinomial(jt.zeros(2), 1), "sum of probabilities"),
        (lambda: jt.multinomial(jt.ones(2), 3), "without replacement"),
        (lambda: jt.zeros(2).uniform_(1, 0), "range"),
    ],
)
def test_bad_arguments_raise_and_draw_nothing(call, message):
    state = jt.get_rng_state().tolist()
    with pytest.raises(RuntimeError, match=message):
        call()
    assert jt.get_rng_state().tolist() == state


def test_binomial_draws_have_the_right_moments():
    jt.random.manual_seed(0)
    draws = jt.binomial(jt.full((4000, 1), 40.0), jt.tensor([0.0, 0.25, 1.0])).numpy()
    np.testing.assert_allclose(draws.mean(0), [0, 10, 40], atol=0.2)
    np.testing.assert_allclose(draws.var(0), [0, 7.5, 0], atol=0.7)
