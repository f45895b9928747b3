import numpy as np

from support import check_op, normal


def test_distances_match_pytorch_also_between_equal_and_zero_rows():
    def call(xp, x, y):
        F = xp.nn.functional
        return F.cosine_similarity(x, y, eps=0.1), F.pairwise_distance(x, y, 3), F.pdist(x)

    check_op(
        call, np.array([[0, 0], [1, 2], [1, 2], [0.01, 0]], np.float32), normal(1, 2), vmap=False
    )
