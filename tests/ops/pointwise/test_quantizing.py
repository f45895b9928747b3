import numpy as np
import pytest

import jtransforms as jt
from support import check_op, normal

X = np.concatenate([3 * normal(3, 40), np.float32([[0.25, 1e9, -1e30, -0.75]] * 3)], 1)
SCALES = np.float32([0.5, 0.01, 0.3])


@pytest.mark.parametrize(
    "function",
    [
        lambda xp, x: xp.fake_quantize_per_tensor_affine(x, 0.1, 3, 0, 15),
        lambda xp, x: xp.fake_quantize_per_tensor_affine(x.half(), 0.5, 0, -8, 7),
        lambda xp, x: xp.fake_quantize_per_tensor_affine(
            x, xp.tensor([0.5]), xp.tensor([1], dtype=xp.int32), -4, 3
        ),
        lambda xp, x: xp.fake_quantize_per_channel_affine(
            x, xp.tensor(SCALES), xp.tensor([1, -3, 0], dtype=xp.int32), 0, -8, 7
        ),
        lambda xp, x: xp.fake_quantize_per_channel_affine(
            x.t(), xp.tensor(SCALES), xp.tensor([1.25, -3, 0.5]), 1, -8, 7
        ),
    ],
)
def test_fake_quantization(function):
    check_op(function, X)


def test_infinities_are_clamped():
    ends, zero = jt.tensor([[np.inf, -np.inf]]), jt.zeros(1, dtype=jt.int32)
    assert jt.fake_quantize_per_channel_affine(ends, [0.5], zero, 0, -2, 4).tolist() == [[2, -1]]


def test_a_zero_point_outside_the_range_is_refused():
    for zero in (9, jt.tensor(9)):
        with pytest.raises(RuntimeError, match="zero_point 9"):
            jt.fake_quantize_per_tensor_affine(X, 0.1, zero, 0, 7)
