import numpy as np
import pytest

import jtransforms as jt
from support import assert_close, check_op, normal

Y, POINTS = normal(3, 4), np.array([0, 0.5, 2, 2.25], np.float32)


@pytest.mark.parametrize("edge_order", [1, 2])
def test_gradient_matches_numpy(edge_order):
    got = jt.gradient(Y, spacing=[0.5, POINTS], edge_order=edge_order)
    assert_close(got, np.gradient(Y, 0.5, POINTS, edge_order=edge_order))


def test_gradient_is_differentiable_in_the_coordinates():
    check_op(lambda xp, y, x: xp.gradient(y, spacing=[x], dim=1), Y, POINTS)


def test_diff_matches_numpy():
    assert_close(jt.diff(Y, 2, 0, prepend=Y[:1]), np.diff(Y, 2, 0, prepend=Y[:1]))
    assert jt.tensor([True, True, False]).diff().tolist() == [False, True]


def test_trapezoid_matches_numpy():
    assert_close(jt.trapezoid(Y, POINTS), np.trapezoid(Y, POINTS))
    assert_close(jt.cumulative_trapezoid(Y, dx=2)[:, -1], np.trapezoid(Y, dx=2))


def test_mismatched_points_raise():
    with pytest.raises(RuntimeError, match="one x for each"):
        jt.trapezoid(Y, POINTS, dim=0)
    with pytest.raises(RuntimeError, match="3 coordinates"):
        jt.gradient(Y, spacing=[POINTS], dim=0)
