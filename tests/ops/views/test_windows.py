"""Slices such as `x[i:i + 3]`, whose start is batched or traced and whose length is not."""

import jax
import numpy as np
import pytest

import jtransforms as jt
from support import assert_close, normal

X, W = normal(8, 2), normal(3, seed=1)
USES = {
    "product": lambda x, w, i: w @ x[i : i + 3],
    "scaled bounds": lambda x, w, i: x[i * 3 : 3 * (i + 1)].T @ w,
    "looking back": lambda x, w, i: x[3 + i - 3 : 3 + i][:, 0] * w,
    "from the end": lambda x, w, i: w @ x[4 - i : 7 - i],
    "after pointwise": lambda x, w, i: (x[i : i + 3] * 2 + 1).reshape(2, 3),
    "returned": lambda x, w, i: x[i : i + 3],
    "shape": lambda x, w, i: w * x[i : i + 3].shape[0] * len(x[i : i + 2]),
    "two windows": lambda x, w, i: x[i : i + 3, i : i + 1],
    "beside a list": lambda x, w, i: x[i : i + 3, [1, 0]],
}


@pytest.mark.parametrize("use", USES.values(), ids=USES)
def test_a_window_acts_as_a_dense_tensor(use):
    x, w, want = jt.tensor(X), jt.tensor(W), np.stack([use(X, W, i) for i in (0, 1)])
    compiled = jt.jit(use)
    assert_close(jt.stack([compiled(x, w, jt.tensor(i)) for i in (0, 1)]), want)
    assert_close(jt.vmap(use, (None, None, 0))(x, w, jt.arange(2)), want)
    assert_close(jt.scan(lambda c, i: (c, use(x, w, i)), None, jt.arange(2))[1], want)
    assert_close(jax.jit(use)(x, w, jt.tensor(1)), want[1])


def test_a_window_has_gradients_and_takes_writes():
    def f(x, i):
        y = x.clone()
        y[i : i + 3].t()[0].mul_(2)
        y[i + 1 : i + 3] = y[i : i + 2]
        return (jt.tensor(W) @ y[i : i + 3])[0]

    want = np.zeros_like(X)
    want[2:4, 0] = 2 * (W[0] + W[1]), 2 * W[2]
    assert_close(jt.jit(jt.grad(f))(jt.tensor(X), jt.tensor(2)), want)


def test_a_window_that_is_cut_short_follows_python_where_no_shape_is_needed():
    def f(x, i):
        y = x * 1
        y[i : i + 3] = -1.0
        return y + x[i : i + 3].sum()

    starts = np.arange(-12, 11)
    want = np.stack([f(X, i) for i in starts])
    assert_close(jt.vmap(f, (None, 0))(jt.tensor(X), jt.tensor(starts)), want)


@pytest.mark.parametrize("start", [6, -2])
def test_a_window_that_is_cut_short_raises_where_its_shape_is_needed(start):
    x, i = jt.tensor(X), jt.tensor(start)
    assert_close(jt.jit(USES["returned"])(x, None, i), X[start : start + 3])
    for use in (USES["shape"], USES["beside a list"]):
        with pytest.raises(IndexError, match="reaches past an end"):
            jt.jit(use)(x, 1, i)


def test_bounds_that_only_look_related_are_not_taken_for_a_window():
    def moved(x, i):
        stop = i + 1
        i.sub_(2)
        return x[i:stop].sum()

    def grown(x, i):
        return x[i : (i + 1).add_(2)].sum()

    for f, want in (
        (moved, X[1:4]),
        (grown, X[3:6]),
        (lambda x, i: x[i : 2 * i + 1].sum(), X[3:7]),
    ):
        assert_close(jt.jit(f)(jt.tensor(X), jt.tensor(3)), want.sum())
    pairs = jt.jit(lambda x, i: x[i[0] : i[1] + 1].sum())
    assert_close(pairs(jt.tensor(X), jt.tensor([1, 5])), X[1:6].sum())


def test_arange_takes_bounds_a_known_distance_apart():
    assert jt.vmap(lambda i: jt.arange(i, i + 5, 2))(jt.tensor([0, 7])).tolist() == [
        [0, 2, 4],
        [7, 9, 11],
    ]
