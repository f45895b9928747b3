"""A repeated eager call skips most of the library, and must still do all that the first one did."""

import numpy as np
import pytest

import jtransforms as jt
import jtransforms.nn.functional as F
from support import assert_close, normal


def test_repeated_calls_follow_their_arguments():
    a, b = normal(5, 7), normal(5, 7, seed=1)
    x, y = jt.tensor(a), jt.tensor(b)
    for _ in range(2):
        assert_close((x - x, x - y, y - x, x - x.clone()), (0 * a, a - b, b - a, 0 * a))
        assert_close((x.sum(0), x.sum(dim=1), x * 2, x * 3), (a.sum(0), a.sum(1), a * 2, a * 3))
        assert [np.signbit((x.abs() * zero).numpy()).all() for zero in (0.0, -0.0)] == [False, True]
        assert [(x.int() * one).dtype for one in (1, 1.0)] == [jt.int32, jt.float32]
        assert x.t().clone().sin().stride() == (1, 7)


def test_repeated_calls_still_check_warn_and_draw():
    table = jt.ones(3, 2)
    for _ in range(2):
        F.embedding(jt.tensor([2]), table)
        jt.linalg.inv(jt.eye(2))
        with pytest.warns(UserWarning, match="dim=") as seen:
            F.softmax(table)
        assert seen[0].filename == __file__
    with pytest.raises(IndexError):
        F.embedding(jt.tensor([3]), table)
    with pytest.raises(jt.linalg.LinAlgError):
        jt.linalg.inv(jt.zeros(2, 2))
    assert len({jt.rand_like(table).sum().item() for _ in range(3)}) == 3


def test_the_default_dtype_is_heeded_on_every_call():
    x = jt.tensor([1, 2])
    assert x.sin().dtype is jt.float32
    jt.set_default_dtype(jt.float16)
    try:
        assert x.sin().dtype is jt.float16
    finally:
        jt.set_default_dtype(jt.float32)
