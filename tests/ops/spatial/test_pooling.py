"""Pooling and unpooling."""

import numpy as np
import pytest

import jtransforms as jt
from jtransforms.ops.spatial import pooling_kernels
from jtransforms.ops.spatial.windows import Slide
from support import assert_close, check_op, normal

F = jt.nn.functional

CASES = {
    "max": lambda F, x: F.max_pool2d(x, 3, 2, 1, ceil_mode=True, return_indices=True),
    "max of a large window": lambda F, x: F.max_pool3d(x, (2, 3, 2), 2, 1, (1, 1, 2)),
    "adaptive max": lambda F, x: F.adaptive_max_pool2d(x, (3, None), return_indices=True),
    "average": lambda F, x: F.avg_pool2d(x, 3, 2, 1, ceil_mode=True),
    "average without padding": lambda F, x: F.avg_pool2d(x, 3, 2, 1, True, False),
    "average with a divisor": lambda F, x: F.avg_pool3d(x, 2, divisor_override=3),
    "adaptive average": lambda F, x: F.adaptive_avg_pool2d(x, (3, 8)),
    "lp": lambda F, x: F.lp_pool2d(x * (x > 0), 2, 2),
    "unpool": lambda F, x: F.max_unpool2d(
        *F.max_pool2d(x, 3, 2, return_indices=True), 3, 2, output_size=(5, 6)
    ),
}


@pytest.mark.parametrize("name", CASES)
def test_pooling_matches_pytorch_also_at_ties(name):
    check_op(lambda xp, x: CASES[name](xp.nn.functional, x), normal(2, 2, 5, 6).round())


def test_the_first_of_equal_maxima_gets_the_gradient(both_widths):
    x = jt.tensor([[1.0, 1.0, 0.0, 2.0, 2.0]])
    assert F.max_pool1d(x, 3, 2, return_indices=True)[1].tolist() == [[0, 3]]
    assert jt.grad(lambda x: F.max_pool1d(x, 3, 2).sum())(x).tolist() == [[1, 0, 0, 1, 0]]


def test_max_pooling_has_second_derivatives():
    hessian = jt.func.hessian(lambda x: (F.max_pool1d(x[None], 2, 1) ** 3).sum())
    assert_close(hessian(jt.tensor([1.0, 3.0, 2.0])), np.diag([0, 36, 0]))


@pytest.mark.parametrize("few", [0, 9], ids=["reduce_window", "unrolled"])
def test_the_last_nan_wins_and_padding_never_does(monkeypatch, few):
    monkeypatch.setattr(pooling_kernels, "FEW_TAPS", few)
    x = np.array([-np.inf, -np.inf, np.nan, np.nan, 5, 5, 1], np.float32)
    found = pooling_kernels.argmax_pool_p.kernel(x, dtype=np.int32, window=(Slide(3, 2, 1, 1, 1),))
    assert found.tolist() == [0, 3, 3, 5]


def test_integer_averages_round_toward_zero():
    assert F.avg_pool1d(jt.tensor([[-3, 0, 3, 0]]), 2).tolist() == [[-1, 1]]


def test_bad_arguments_are_refused():
    x = jt.zeros(1, 4)
    with pytest.raises(RuntimeError, match="at most half"):
        F.max_pool1d(x, 2, padding=2)
    with pytest.raises(RuntimeError, match="kernel spans"):
        F.avg_pool1d(x, 5)
    with pytest.raises(RuntimeError, match="invalid max index 8"):
        F.max_unpool1d(x, jt.tensor([[0, 2, 4, 8]]), 2)
