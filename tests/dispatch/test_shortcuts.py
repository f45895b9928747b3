"""A repeated eager call skips most of the library, and must still do all that the first one did."""

import jax
import numpy as np
import pytest

import jtransforms as jt
import jtransforms.nn.functional as F
from support import assert_close, normal


def test_repeated_calls_follow_their_arguments():
    a, b = normal(5, 7), normal(5, 7, seed=1)
    x, y = jt.tensor(a), jt.tensor(b)
    for _ in range(3):
        assert_close((x - x, x - y, y - x, x - x.clone()), (0 * a, a - b, b - a, 0 * a))
        assert_close((x.sum(0), x.sum(dim=1), x * 2, x * 3), (a.sum(0), a.sum(1), a * 2, a * 3))
        assert [np.signbit((x.abs() * zero).numpy()).all() for zero in (0.0, -0.0)] == [False, True]
        assert [(x.int() * one).dtype for one in (1, 1.0)] == [jt.int32, jt.float32]
        assert x.t().clone().sin().stride() == (1, 7)


def test_repeated_calls_still_check_warn_and_draw():
    table = jt.ones(3, 2)
    for _ in range(3):
        F.embedding(jt.tensor([2]), table)
        jt.linalg.inv(jt.eye(2))
        with pytest.warns(UserWarning, match="dim=") as seen:
            F.softmax(table)
        assert seen[0].filename == __file__
    with pytest.raises(IndexError):
        F.embedding(jt.tensor([3]), table)
    with pytest.raises(jt.linalg.LinAlgError):
        jt.linalg.inv(jt.zeros(2, 2))
    assert len({jt.rand_like(table).sum().item() for _ in range(4)}) == 4


def test_the_default_dtype_is_heeded_on_every_call():
    x = jt.tensor([1, 2])
    assert [x.sin().dtype for _ in range(3)] == [jt.float32] * 3
    jt.set_default_dtype(jt.float16)
    try:
        assert x.sin().dtype is jt.float16
    finally:
        jt.set_default_dtype(jt.float32)


def test_a_float_may_differ_on_every_call():
    a = normal(3, 2)
    x = jt.tensor(a)
    for number in (0.5, 0.5, 0.5, 1.0, 0.0, -3.25, float("inf")):
        with np.errstate(all="ignore"):
            expected = a * number, number - a, a / np.float32(number), a > number, a + number * a
        assert_close(
            (x * number, number - x, x / number, x > number, x.add(x, alpha=number)), expected
        )
    for exponent in (2.0, 2.0, 2.0, 0.5, 3.0):
        assert_close(x.abs() ** exponent, abs(a) ** exponent)


def test_repeated_in_place_calls_reach_views_and_spare_copies():
    a, b = normal(4, 3), normal(4, 3, seed=1)
    x, y = jt.tensor(a), jt.tensor(b)
    row = x[1]
    for step in range(4):
        earlier, array = x.clone(), x.jax()
        assert x.mul_(0.5 + step).add_(y).add_(x) is x
        assert_close((earlier, array), (a, a))
        a = 2 * (a * (0.5 + step) + b)
        assert_close((x, row, y), (a, a[1], b))


def test_out_is_not_taken_for_the_input_that_it_was_cloned_from():
    x = jt.zeros(2)
    for _ in range(3):
        jt.cos(x, out=x)
    before, twin = x.numpy(), x.clone()
    jt.cos(x, out=twin)
    assert_close((x, twin), (before, np.cos(before)))


def test_repeated_in_place_calls_still_refuse():
    x = jt.ones(3)
    for _ in range(3):
        x.add_(1.0)
    with pytest.raises(RuntimeError, match="outside this JAX transform"):
        jax.jit(lambda: x.add_(1.0))()
    assert_close(x, np.full(3, 4, "float32"))
