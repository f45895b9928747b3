"""Comparisons, and the operators that choose between operands."""

import math

import numpy as np
import pytest

import jtransforms as jt
from support import check_op, normal

KINKS = np.float32([-2, -1, 0, 1, 2])


def test_slopes_at_kinks_and_ties_are_pytorchs():
    check_op(lambda xp, x: (x.abs(), x.clamp(-1, 1), x.clamp(min=0), x.clamp_max(0)), KINKS)
    other = np.float32([-2, 0, 0, -1, 3])
    check_op(lambda xp, x, y: (xp.maximum(x, y), xp.minimum(x, y), xp.fmax(x, y)), KINKS, other)
    check_op(lambda xp, x, y: x.clamp(y, -y), KINKS, other)


def test_an_infinite_gradient_stops_at_the_operand_that_was_not_chosen():
    x = jt.tensor([-1.0, 4.0])
    assert jt.grad(lambda x: x.clamp(min=0).sqrt().sum())(x).tolist() == [0, 0.25]
    assert jt.grad(lambda x: jt.maximum(x, jt.zeros(2)).sqrt().sum())(x).tolist() == [0, 0.25]


def test_where_and_masked_fill_broadcast():
    def function(xp, x, mask, value):
        return (
            xp.where(mask, x, value),
            x.where(mask, 2),
            x.masked_fill(mask, value),
            xp.where(mask, 1, 0),
        )

    check_op(function, normal(3), normal(2, 3) > 0, normal())


def test_where_with_a_condition_alone_gives_indices():
    rows, columns = jt.where(jt.tensor([[0, 1], [1, 0]]))
    assert (rows.tolist(), columns.tolist()) == ([0, 1], [1, 0])


def test_masked_fill_refuses_what_it_cannot_store():
    x, mask = jt.ones(2, dtype=jt.float16), jt.tensor([True, False])
    with pytest.raises(RuntimeError, match="without overflow"):
        x.masked_fill_(mask, -1e9)
    with pytest.raises(RuntimeError, match="mask of dtype bool"):
        x.masked_fill_(x, 0)
    assert x.masked_fill_(mask, -math.inf).tolist() == [-math.inf, 1]


def test_nan_wins_in_maximum_and_loses_in_fmax():
    x, y = jt.tensor([math.nan, 1.0]), jt.tensor([2.0, math.nan])
    assert jt.maximum(x, y).isnan().tolist() == x.clamp(min=y).isnan().tolist() == [True, True]
    assert jt.fmax(x, y).tolist() == jt.fmin(x, y).tolist() == [2, 1]


def test_nan_to_num_uses_the_limits_of_the_tensors_own_type():
    x = jt.tensor([math.nan, math.inf, -math.inf, 2], dtype=jt.float16)
    assert x.nan_to_num().tolist() == [0, 65504, -65504, 2]
    assert x.nan_to_num(1, 3, -3).tolist() == [1, 3, -3, 2]


def test_integers_compare_with_numbers_beyond_32_bits(both_widths):
    x = jt.tensor([-(2**31), 0, 2**31 - 1])
    assert (x < 2**31).tolist() == (x > -(2**40)).tolist() == [True] * 3
    assert (x == 2**32).tolist() == [False] * 3
    assert x.clamp(max=2**40).tolist() == x.tolist()


def test_a_number_is_rounded_to_the_type_it_is_compared_with():
    assert (jt.tensor([0.1], dtype=jt.bfloat16) == 0.1).item()


def test_isclose_agrees_with_numpy():
    x, y = (
        np.float32([1, 1, np.inf, np.inf, np.nan]),
        np.float32([1.05, 1.2, np.inf, -np.inf, np.nan]),
    )
    for equal_nan in (False, True):
        got = jt.isclose(jt.tensor(x), jt.tensor(y), rtol=0.1, equal_nan=equal_nan)
        assert got.tolist() == np.isclose(x, y, rtol=0.1, equal_nan=equal_nan).tolist()


def test_python_answers_name_the_way_out_under_vmap():
    x = jt.tensor([1.0, 2.0])
    assert (2 in x, 3 in x, jt.equal(x, x), jt.equal(x, x[:1]), x.allclose(x)) == (
        True,
        False,
        True,
        False,
        True,
    )
    with pytest.raises(RuntimeError, match=r"isclose\(a, b\).all\(\)"):
        jt.vmap(lambda x: jt.allclose(x, x))(x)


def test_logical_operators_take_any_type():
    x, y = jt.tensor([0.0, 0.5, 0.0, 2.0]), jt.tensor([0, 0, 3, 1])
    assert jt.logical_and(x, y).tolist() == [False, False, False, True]
    assert jt.logical_xor(x, y).tolist() == [False, True, True, False]
    assert x.logical_not_().tolist() == [1.0, 0.0, 1.0, 0.0]
