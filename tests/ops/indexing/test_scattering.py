"""Gathers and scatters."""

import numpy as np
import pytest

import jtransforms as jt
from support import assert_close, check_op, normal

X, SOURCE = normal(3, 4), normal(3, 4, seed=1)
INDEX, UNIQUE = np.array([[2, 0, 2], [1, 1, 1]]), np.array([[2, 0, 3], [1, 3, 0]])


@pytest.mark.parametrize(
    "read",
    [
        lambda xp, x, i: x.gather(1, i),
        lambda xp, x, i: x.index_select(-1, i[0]),
        lambda xp, x, i: x.take(-i),
        lambda xp, x, i: x.take_along_dim(i[:1], 1),
        lambda xp, x, i: x[0, 0].gather(0, i[0, 1] * 0),
    ],
)
def test_gathers_match_pytorch(read):
    check_op(read, X, INDEX)


@pytest.mark.parametrize(
    "write",
    [
        lambda xp, x, i, s: x.scatter_add(1, i, s[:2, :3]),
        lambda xp, x, i, s: x.index_add(0, i[0], s, alpha=2),
        lambda xp, x, i, s: x.index_copy(0, i[0], s),
        lambda xp, x, i, s: x.index_fill(1, i[0], s[0, 0]),
        lambda xp, x, i, s: x.put(-i, s[:2, :3], accumulate=True),
        lambda xp, x, i, s: x.masked_scatter(x[0] > 0, s.t()),
        lambda xp, x, i, s: x.scatter_reduce(1, i, s[:2, :3], "mean", include_self=False),
        lambda xp, x, i, s: x.scatter_reduce(1, i, s[:2, :3].sign(), "amax"),
        lambda xp, x, i, s: x.scatter_reduce(1, i, s[:2, :3].relu(), "prod"),
        lambda xp, x, i, s: x.clone().t().scatter_(0, i.t(), 2.0),
    ],
)
def test_scatters_match_pytorch(write):
    check_op(write, X, INDEX, SOURCE)


def test_source_may_be_larger_than_the_index():
    check_op(lambda xp, x, i, s: x.scatter(1, i, s), X, INDEX, SOURCE, grad=False)


@pytest.mark.parametrize("dtype", [np.int32, bool])
@pytest.mark.parametrize(("reduce", "combine"), [("prod", np.multiply), ("amin", np.minimum)])
def test_reductions_of_integers_match_numpy(dtype, reduce, combine):
    x, index, source = np.array([2, 3, 0], dtype), [1, 0, 1], np.array([5, 0, -2], dtype)
    got = jt.tensor(x).index_reduce_(0, index, source, reduce)
    combine.at(x, index, source)
    assert got.tolist() == x.tolist()


def test_product_has_second_derivatives_at_zeros():
    def product(source):
        return jt.ones(1).scatter_reduce(0, [0, 0, 0], source, "prod").sum()

    assert_close(
        jt.hessian(product)(jt.tensor([0.0, 0, 3])), np.array([[0, 3, 0], [3, 0, 0], [0] * 3])
    )


def test_empty_index_changes_nothing():
    x, nowhere = jt.tensor(X), jt.zeros(0, dtype=jt.long)
    assert_close(x.scatter(0, nowhere, x), X)
    assert x.gather(0, nowhere).shape == (0,)


def test_finding_indices_matches_numpy(both_widths):
    mask = X > 0
    assert_close(jt.nonzero(mask), np.argwhere(mask))
    assert_close(jt.nonzero(mask, as_tuple=True), np.nonzero(mask))
    assert_close(jt.masked_select(X, mask[0]), X[:, mask[0]].ravel())
    assert_close(jt.unravel_index(UNIQUE * 3, (3, 4)), np.unravel_index(UNIQUE * 3, (3, 4)))
    assert jt.tensor(1).nonzero().shape == (1, 0)
    assert jt.argwhere(mask).dtype == jt.int64


def test_nonzero_static_pads_and_cuts():
    masks = jt.tensor([[0, 1, 0, 0], [1, 0, 1, 1]])
    found = jt.vmap(lambda mask: mask.nonzero_static(size=2))(masks)
    assert found.tolist() == [[[1], [-1]], [[0], [2]]]


@pytest.mark.parametrize(
    "write",
    [
        lambda x, i: x.index_add_(0, i, jt.ones(2)),
        lambda x, i: x.scatter_(0, i, 1.0),
        lambda x, i: x.scatter_reduce_(0, i, jt.ones(2), "amax", include_self=False),
        lambda x, i: x.put_(i, jt.ones(2)),
        lambda x, i: x.index_fill_(0, i[:1], x.gather(0, i).sum() + 1),
    ],
)
def test_index_out_of_range_raises_and_changes_nothing(write):
    x = jt.zeros(3)
    for call in (write, jt.jit(write)):
        with pytest.raises(IndexError, match="out of bounds"):
            call(x, jt.tensor([0, 3]))
        assert x.tolist() == [0, 0, 0]
