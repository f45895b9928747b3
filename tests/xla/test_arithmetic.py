"""Arithmetic happens as it was written, whoever compiles it."""

import math

import jax
import numpy as np
import pytest

import jtransforms as jt
import jtransforms.nn.functional as F
from support import assert_close, normal

NAN, INF = math.nan, math.inf


def in_a_loop(f):
    return lambda *xs: jt.scan(lambda c, _: (c, f(*xs)), jt.zeros(()), length=2)[1][0]


def checkpointed(f):
    run = lambda _, *xs: (jt.zeros(()), jt.utils.checkpoint.checkpoint(f, *xs))
    return lambda *xs: jt.grad(run, has_aux=True)(jt.zeros(()), *xs)[1]


@pytest.fixture(params=[lambda f: f, jt.jit, jax.jit, in_a_loop, checkpointed])
def run(request):
    return lambda f, *arrays: request.param(f)(*map(jt.tensor, arrays)).double().numpy()


def floats(*numbers):
    return np.float32(numbers)


@pytest.mark.parametrize(
    ("function", "arrays"),
    [
        (lambda x: x / 7, [7 * np.arange(99, dtype=np.float32)]),
        (lambda x: x / 7, [normal(99, dtype=np.float64)]),
        (lambda x: x / 1e38, [floats(1e38, 3e38)]),
        (lambda x, y: x / y, [normal(9, 11), normal(9, 1)]),
        (lambda x, y: x / y / y, [floats(0, 1e-20), floats(1e-20, 1e-20)]),
        (lambda x: x.mean(1), [np.ones((3, 41), np.float32)]),
        (lambda x: x // np.float32(0.1).item(), [floats(1, 0.5, 6, -1)]),
        (lambda p: 1 - p + 1e-8, [floats(1, 0.5)]),
        (lambda x: x + 12582912.0 - 12582912.0, [floats(0.3, 1.7, -2.6)]),
        (lambda x: (x + 1).T - 1, [floats([1e-9, 0.1])]),
        (lambda x: x * 1e-30 * 1e-30, [floats(1e30, 0)]),
        (lambda x, keep: x * keep, [floats(NAN, INF, 2), np.array([False, False, True])]),
        (lambda x: x * 0, [floats(NAN, INF, 2)]),
        (lambda x: x * False, [floats(NAN, INF, 2)]),
    ],
)
def test_results_have_the_bits_of_numpy(run, function, arrays):
    with np.errstate(invalid="ignore"):
        np.testing.assert_array_equal(run(function, *arrays), function(*arrays))


@pytest.mark.parametrize("narrow", [jt.float32, jt.bfloat16, jt.float16])
def test_a_narrowing_cast_rounds(run, narrow):
    x = normal(50, dtype=np.float64).astype(np.float64 if narrow is jt.float32 else np.float32)
    want = x.astype(narrow.dtype).astype(x.dtype)
    np.testing.assert_array_equal(run(lambda x: x.to(narrow).to(x.dtype) - x, x), want - x)


def test_a_subnormal_number_does_not_vanish(run):
    assert_close(run(lambda p: -(p * (p + 1e-40).log()).sum(), floats(0.5, 0, 0.5)), math.log(2))
    for _ in range(3):  # the shortcut of a repeated call must not take the number
        jt.tensor([1e30]) * 0.5
    assert_close(run(lambda x: x * 1e-40 * 1e10, floats(1e30)), floats(1))
    assert_close(run(lambda x: x / 1e-40 / 1e30, floats(1e-10)), floats(1))
    assert run(lambda x: x < 1e-40, floats(0)) == 1


@pytest.mark.parametrize(
    "function",
    [
        lambda x: x.softmax(-1),
        lambda x: x.log_softmax(-1),
        lambda x: x.logsumexp(-1),
        lambda x: (x - x.amax(-1, keepdim=True)).exp().sum(-1).log(),
        lambda x: F.cross_entropy(x, x.argmax(-1)),
    ],
)
@pytest.mark.sweep
def test_normalising_large_computed_scores_stays_finite(run, function):
    scores = normal(16, 33) * 1e12
    assert np.isfinite(run(lambda x, y: function(0.3 * x), scores, scores)).all()
    assert np.isfinite(run(lambda x, y: function(x * y + 0.3 * x), scores, normal(16, 33))).all()


def test_the_gradient_of_a_computed_maximum_finds_its_winner(run):
    x, y = normal(64, 33), normal(64, 33, seed=1)
    scores = x * y + 0.3 * x
    want = (scores == scores.max(1, keepdims=True)) * (y + 0.3)
    assert_close(run(jt.grad(lambda x, y: (x * y + 0.3 * x).amax(1).sum()), x, y), want)


@pytest.mark.parametrize("rows", [2, 40_000])
@pytest.mark.parametrize("dtype", [jt.bfloat16, jt.float16])
@pytest.mark.sweep
def test_half_precision_scatters_accumulate_in_float32(run, dtype, rows):
    index, ones = np.arange(8192) % 2, np.ones((8192, 2), dtype.dtype)
    table = np.zeros((rows * 4, 2), dtype.dtype)
    added = run(lambda t, i, x: t.index_add(0, i, x), table, index, ones)
    slope = run(jt.grad(lambda t, i: F.embedding(i, t).float().sum()), table, index)
    for total in (added, slope):
        assert (total[:2] == 4096).all() and not total[2:].any()


def test_a_long_jagged_sum_is_as_accurate_as_a_dense_one():
    parts = [jt.full((300_000, 1), 0.1), jt.ones(2, 1)]
    x = jt.nested.nested_tensor(parts, layout=jt.jagged)
    assert_close(x.mean(1), floats([0.1], [1]), 1e-6)
    slope = jt.grad(lambda b: (x * b).sum(1).sum())(jt.ones(2, 1, 1))
    assert_close(slope.flatten(), floats(30_000, 2), 1e-6)


def test_numpy_reductions_of_a_tensor_give_values():
    x = normal(2, 3)
    assert_close(np.max(jt.tensor(x), axis=0), x.max(0))
    assert len(jt.tensor(x).max(axis=0)) == 2


def test_a_view_taken_inside_grad_under_no_grad_is_constant_outside():
    def outer(x):
        with jt.no_grad():
            _, part = jt.grad(lambda y: (y.sum(), x[:1]), has_aux=True)(jt.ones(2))
        return part.sum() + 2 * x.sum()

    assert jt.grad(outer)(jt.ones(2)).tolist() == [2, 2]


@pytest.mark.parametrize(
    "function",
    [
        lambda x: x.exp().log(),
        lambda x: x.exp() * (-x).exp(),
        lambda x: (x * x).sqrt(),
        lambda x: x.square().sqrt(),
        lambda x: x.pow(x).log(),
        lambda x: x.pow(4.0).log(),
        lambda x: x.exp().pow(1 / x),
        lambda x: x.pow(1.5).pow(2 / 3),
    ],
)
def test_the_compiler_cancels_no_overflow(torch, function):
    x = np.float32([120, -200, 1e30, 1e-30, -2, 3])
    np.testing.assert_allclose(jt.jit(function)(x), function(torch.tensor(x)), 1e-5, 1e-7)
