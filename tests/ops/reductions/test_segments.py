import numpy as np
import pytest

import jtransforms as jt
from support import assert_close, check_op, normal

LENGTHS = np.array([3, 0, 2, 1])


@pytest.mark.parametrize("initial", [None, 0.5])
@pytest.mark.parametrize("reduce", ["sum", "mean", "prod", "max", "min"])
def test_segment_reduce(reduce, initial):
    function = lambda xp, x, n: xp.segment_reduce(x, reduce, lengths=n, initial=initial)
    check_op(function, normal(6, 2), LENGTHS, in_dims=(-1, None))
    wild = np.float32([1e30, np.inf, 1, np.nan, 2, -np.inf])
    check_op(function, wild, LENGTHS, grad=False, vmap=False)


def test_offsets_may_leave_rows_out_and_differ_along_a_batch():
    offsets = np.array([[1, 3, 5], [0, 0, 6]])
    function = lambda xp, x, at: xp.segment_reduce(x, "sum", offsets=at, axis=1)
    check_op(function, normal(2, 6, 3), offsets, grad=False, in_dims=(-1, None))
    x = normal(2, 6)
    one = jt.jit(jt.vmap(lambda x, at: jt.segment_reduce(x, "sum", offsets=at)))
    assert_close(one(x, offsets), np.array([[x[0, 1:3].sum(), x[0, 3:5].sum()], [0, x[1].sum()]]))


@pytest.mark.parametrize("run", [lambda f: f, jt.jit], ids=["eager", "jit"])
@pytest.mark.parametrize(("lengths", "message"), [([2, 2], "add up to 4"), ([7, -1], "negative")])
def test_lengths_that_do_not_fit_are_refused(run, lengths, message):
    with pytest.raises(RuntimeError, match=message):
        run(lambda n: jt.segment_reduce(jt.ones(6), "sum", lengths=n))(jt.tensor(lengths))
