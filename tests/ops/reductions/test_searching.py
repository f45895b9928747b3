import math

import numpy as np
import pytest

import jtransforms as jt
from support import assert_close, check_op, normal


def test_searchsorted_matches_pytorch():
    def search(xp, edges, x):
        return xp.searchsorted(edges, x, sorter=edges.argsort(), side="right")

    check_op(search, normal(2, 5), normal(2, 3), in_dims=(None, 0))


def test_bucketize_promotes_and_puts_nan_last():
    edges = jt.tensor([1, 2, 3])
    assert jt.bucketize(jt.tensor([2, 2.5, math.nan]), edges).tolist() == [1, 2, 3]
    assert jt.bucketize(2, edges, right=True).item() == 2
    assert jt.bucketize(300, edges.to(jt.uint8)).item() == 3


@pytest.mark.parametrize("count", [3, 100])
def test_isin_matches_numpy(count):
    x, candidates = np.arange(-2, 6).reshape(2, 4), 2 * np.arange(count)[::-1]
    assert jt.isin(x, candidates).tolist() == np.isin(x, candidates).tolist()


@pytest.mark.parametrize("dim", [None, 1])
def test_unique_matches_numpy(dim, both_widths):
    x = np.array([[3, 1, 3, 1], [0, 2, 0, 1]])
    got = jt.unique(x, return_inverse=True, return_counts=True, dim=dim)
    assert_close(got, np.unique(x, return_inverse=True, return_counts=True, axis=dim))
    assert got[1].dtype == got[2].dtype == jt.int64


def test_unique_consecutive_counts_runs():
    values, counts = jt.tensor([2, 2, 1, 2]).unique_consecutive(return_counts=True)
    assert (values.tolist(), counts.tolist()) == ([2, 1, 2], [2, 1, 1])


def test_unique_sends_the_slope_to_first_occurrences():
    assert jt.grad(lambda x: x.unique().sum())(jt.tensor([2.0, 1, 2])).tolist() == [1, 1, 0]


def test_batched_unique_gives_a_nested_tensor():
    assert jt.vmap(jt.unique)(jt.tensor([[2, 1, 2], [3, 3, 3]])).tolist() == [[1, 2], [3]]


def test_sorter_out_of_range_raises():
    with pytest.raises(RuntimeError, match="sorter index 2"):
        jt.searchsorted(jt.ones(2), 1, sorter=jt.tensor([0, 2]))
