import math

import numpy as np
import pytest

import jtransforms as jt
from support import assert_close, check_op, normal


def test_bincount_grows_to_the_largest_element():
    x = jt.tensor([3, 0, 3])
    assert x.bincount(minlength=2).tolist() == [1, 0, 0, 2]
    assert x.bincount(jt.tensor([0.5, 1, 2])).tolist() == [1, 0, 0, 2.5]


@pytest.mark.parametrize("transform", [lambda f: lambda x: jt.vmap(f)(x[None])[0], jt.jit])
def test_bincount_of_unknown_data_has_length_minlength(transform):
    count = transform(lambda x: x.bincount(minlength=3))
    assert count(jt.tensor([1, 1])).tolist() == [0, 2, 0]
    with pytest.raises(RuntimeError, match="element 3 does not fit"):
        count(jt.tensor([1, 3]))
    with pytest.raises(RuntimeError, match="negative"):
        count(jt.tensor([1, -1]))
    with pytest.raises(RuntimeError, match="Pass a minlength"):
        jt.vmap(jt.bincount)(jt.tensor([[1, 1]]))


def test_histc_puts_a_point_on_an_edge_in_the_bin_above():
    assert jt.arange(42.0).histc(41).tolist() == [1] * 40 + [2]


def test_histc_drops_points_outside_its_range():
    x = jt.tensor([-1, 0, 1.5, 2, math.nan])
    assert x.histc(2, 0, 2).tolist() == [1, 2]
    with pytest.raises(RuntimeError, match="not finite"):
        x.histc(2)


def test_histogram_matches_numpy():
    x, weight = normal(20), normal(20, seed=1) ** 2
    got = jt.histogram(x, 4, weight=weight, density=True)
    assert_close(got, np.histogram(x, 4, weights=weight, density=True))


def test_covariances_match_numpy():
    x, counts, weights = normal(2, 4), np.array([1, 2, 0, 3]), normal(4) ** 2
    got = jt.cov(x, fweights=counts, aweights=weights)
    assert_close(got, np.cov(x, fweights=counts, aweights=weights))
    assert_close(jt.corrcoef(x), np.corrcoef(x))


@pytest.mark.parametrize(
    "function",
    [
        lambda xp, x, w: xp.histogramdd(x, 3),
        lambda xp, x, w: xp.histogramdd(x, [2, 4, 1], weight=w, density=True),
        lambda xp, x, w: xp.histogramdd(x, [2, 3, 2], range=[-1, 1, 0, 2, -3, 3], weight=w),
        lambda xp, x, w: xp.histogramdd(x, [xp.tensor([-1.0, 0.0, 0.5, 3.0])] * 3, density=True),
        lambda xp, x, w: xp.histogramdd(x * 0 + 1e4, 2),
    ],
)
@pytest.mark.sweep
def test_histogramdd(function):
    check_op(function, normal(4, 9, 3), abs(normal(4, 9)), grad=False)
