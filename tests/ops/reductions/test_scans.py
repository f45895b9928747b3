import math

import numpy as np
import pytest

import jtransforms as jt
from support import assert_close, check_op, normal

NAN, INF = math.nan, math.inf


def test_scans_match_pytorch():
    x = normal(2, 3)
    x[0, 1] = 0
    check_op(lambda xp, x: (x.cumsum(0), x.cumprod(1), x.logcumsumexp(1), *x.cummin(1)), x)


def test_softmax_matches_pytorch():
    check_op(lambda xp, x: (x.softmax(0), xp.log_softmax(x, -1)), normal(2, 3))


def test_softmax_survives_large_and_masked_scores():
    x = jt.tensor([1000, 1000, -INF])
    assert x.softmax(0).tolist() == [0.5, 0.5, 0]
    assert jt.grad(lambda x: x.log_softmax(0)[0])(x).tolist() == [0.5, -0.5, 0]


def test_logcumsumexp_has_finite_slopes_around_masked_terms():
    x = jt.tensor([-INF, -INF, 0, -INF, -INF, -INF, 0])
    slopes = jt.grad(lambda x: x.logcumsumexp(0)[-1])(x)
    assert_close(slopes, np.array([0, 0, 0.5, 0, 0, 0, 0.5]))


def test_cummax_takes_the_last_tie_and_keeps_nan():
    values, indices = jt.tensor([2, 1, 2, NAN, 9]).cummax(0)
    assert_close(values, np.array([2, 2, 2, NAN, NAN]))
    assert indices.tolist() == [0, 0, 2, 3, 3]


def test_cumsum_counts_booleans_and_writes_through_views():
    assert jt.tensor([True, False, True]).cumsum(0).tolist() == [1, 1, 2]
    x = jt.ones(2, 2)
    x[:, 1].cumsum_(0)
    assert x.tolist() == [[1, 1], [1, 2]]


def test_softmax_of_integers_names_the_way_out():
    with pytest.raises(NotImplementedError, match="Pass dtype"):
        jt.tensor([1, 2]).softmax(0)
