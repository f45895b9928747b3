import math

import numpy as np
import pytest

import jtransforms as jt
from support import assert_close, check_op, normal

NAN, INF = math.nan, math.inf


def test_order_statistics_match_pytorch():
    check_op(lambda xp, x: (*x.sort(0, True), *x.topk(2, 1, False), *x.median(1)), normal(3, 4))


def test_quantiles_match_pytorch_and_have_a_slope_in_q():
    q = np.array([0.1, 0.7], np.float32)
    check_op(lambda xp, x, q: x.quantile(q, 1, keepdim=True), normal(3, 4), q)


@pytest.mark.parametrize("method", ["lower", "higher", "nearest", "midpoint"])
def test_nanquantile_matches_numpy(method):
    x = np.array([4, NAN, 1, 8, 2], np.float32)
    got = jt.tensor(x).nanquantile(0.4, interpolation=method)
    assert_close(got, np.nanquantile(x, 0.4, method=method))


def test_sort_is_stable_in_both_directions():
    x = jt.tensor([1, 0.0, NAN, 1, -0.0])
    assert x.argsort().tolist() == [1, 4, 0, 3, 2]
    assert x.argsort(descending=True).tolist() == [2, 0, 3, 1, 4]


def test_topk_ranks_nan_of_either_sign_highest():
    x = jt.tensor([0, -NAN, INF, -INF])
    assert x.topk(2).indices.tolist() == [1, 2]
    assert x.topk(3, largest=False).indices.tolist() == [3, 0, 2]


def test_topk_reaches_the_lowest_integer():
    x = jt.tensor([5, -128, 127], dtype=jt.int8)
    assert x.topk(2, largest=False).values.tolist() == [-128, 5]


def test_median_propagates_nan_and_nanmedian_skips_it():
    x = jt.tensor([4, NAN, 1, 2, 3])
    assert_close((x.median(0), x.nanmedian(0), x.quantile(0.5)), (NAN, 1, 2, 3, NAN))


def test_ties_share_the_slope_of_the_median():
    assert jt.grad(jt.median)(jt.tensor([2.0, 9, 2])).tolist() == [0.5, 0, 0.5]


def test_mode_prefers_the_smallest_value_and_its_last_index():
    x = jt.tensor([3, 1, 3, 1, 2])
    assert_close((x.mode(), x.kthvalue(3)), (1, 3, 2, 4))


def test_sort_keeps_the_order_of_strides():
    assert jt.ones(2, 3).t().sort().values.stride() == (1, 3)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda x: x.topk(4), "out of range"),
        (lambda x: x.kthvalue(0), "out of range"),
        (lambda x: x.quantile(1.5), "range"),
        (lambda x: jt.vmap(x.quantile)(jt.tensor([0.5, -0.1])), "range"),
        (lambda x: x.quantile(0.5, interpolation="cubic"), "interpolation"),
    ],
)
def test_invalid_calls_raise(call, message):
    with pytest.raises(RuntimeError, match=message):
        call(jt.ones(3))
