import numpy as np
import pytest

import jtransforms as jt
from support import assert_close, normal


@pytest.mark.parametrize("dtype", [np.float64, np.complex128])
@pytest.mark.parametrize(("rows", "columns"), [(20, 8), (8, 20)])
def test_a_matrix_of_low_rank_is_recovered(rows, columns, dtype):
    matrix = 1e6 * normal(2, rows, 3, dtype=dtype) @ normal(2, 3, columns, dtype=dtype)
    u, s, v = jt.jit(jt.svd_lowrank)(jt.tensor(matrix), 4)
    assert (u.shape, s.shape, v.shape) == ((2, rows, 4), (2, 4), (2, columns, 4))
    assert_close(s / 1e6, np.linalg.svdvals(matrix)[:, :4] / 1e6, 1e-9)
    assert_close(u * s[:, None] @ v.mH / 1e6, matrix / 1e6, 1e-9)


def test_principal_components_and_their_gradient():
    points = normal(30, 4, dtype=np.float64) * [5, 3, 1, 0.5] + 100
    u, s, vh = np.linalg.svd(points - points.mean(0))
    _, values, directions = jt.pca_lowrank(jt.tensor(points))
    assert_close((values, directions.abs()), (s, abs(vh.T)), 1e-9)
    slope = jt.grad(lambda x: jt.pca_lowrank(x)[1][0])(jt.tensor(points))
    assert_close(slope, np.outer(u[:, 0], vh[0]), 1e-7)
    with pytest.raises(ValueError, match="q <= 4"):
        jt.pca_lowrank(points, 5)
