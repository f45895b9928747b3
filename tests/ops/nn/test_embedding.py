import numpy as np
import pytest

import jtransforms as jt
from support import assert_close, check_op, normal

F = jt.nn.functional

TABLE, INDEX = normal(4, 3), np.array([1, 2, 2, 0, 3])


@pytest.mark.parametrize("in_dims", [(0, None), (None, 1)])
def test_embedding_matches_pytorch(in_dims):
    call = lambda xp, i, w: xp.nn.functional.embedding(i, w, -1, scale_grad_by_freq=True)
    check_op(call, INDEX, TABLE, in_dims=in_dims)


def test_the_padding_row_gets_no_gradient_through_vmap():
    loss = lambda w: jt.vmap(lambda i: F.embedding(i, w, padding_idx=1))(INDEX).sum()
    assert jt.grad(loss)(jt.tensor(TABLE))[:, 0].tolist() == [1, 0, 2, 1]


def test_max_norm_shortens_the_rows_that_are_read():
    table = jt.tensor([[3.0, 4.0], [6.0, 8.0], [0.0, 0.5]])
    F.embedding(jt.tensor([0, 2, 0]), table, max_norm=1)
    assert_close(table, np.array([[0.6, 0.8], [6, 8], [0, 0.5]]))


@pytest.mark.parametrize("index", [-1, 4])
def test_an_index_out_of_range_raises(index):
    with pytest.raises(IndexError, match=f"index {index} is out of bounds"):
        F.embedding(jt.tensor([index]), jt.tensor(TABLE))


@pytest.mark.parametrize("mode", ["sum", "mean", "max"])
def test_bags_match_pytorch(mode):
    def call(xp, index, table, offsets):
        return xp.nn.functional.embedding_bag(index, table, offsets, mode=mode, padding_idx=0)

    check_op(call, INDEX, TABLE, np.array([0, 3, 3]), in_dims=(-1, -1, None))


def test_one_hot(both_widths):
    result = F.one_hot(jt.tensor(INDEX))
    assert (result.dtype, result.tolist()) == (jt.int64, np.eye(4)[INDEX].tolist())
    assert jt.vmap(F.one_hot)(INDEX, num_classes=4).tolist() == result.tolist()
    with pytest.raises(RuntimeError, match="Pass num_classes"):
        jt.vmap(F.one_hot)(INDEX)
    with pytest.raises(RuntimeError, match="smaller than 3"):
        F.one_hot(INDEX, 3)


@pytest.mark.parametrize("look_up", [F.embedding, F.embedding_bag])
def test_sparse_gradients_are_refused(look_up):
    with pytest.raises(NotImplementedError, match="no sparse gradients"):
        look_up(INDEX[None], TABLE, sparse=True)
