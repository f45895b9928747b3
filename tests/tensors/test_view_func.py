import numpy as np
import pytest

import jtransforms as jt
from support import assert_close


def counting(xp, *shape, start=0):
    return xp.tensor(np.arange(start, start + np.prod(shape), dtype=np.float32).reshape(shape))


@pytest.mark.parametrize(
    "view",
    [
        lambda x: x.view(4, 3)[1:, ::2].t(),
        lambda x: x.unbind(1)[2].unsqueeze(0).expand(2, 3),
        lambda x: x.diagonal(1).unfold(0, 2, 1),
        lambda x: x[1:].as_strided((2, 2), (3, 2), 1),
        lambda x: x.t_()[1:],
        lambda x: x.t().t_()[1],
    ],
)
def test_replay_shows_the_same_elements_of_another_base(view):
    old = view(counting(jt, 3, 4))
    base = old._base + 100
    for replay in (old.view_func(), old.view_func().clone_and_set()):
        assert_close(replay(base), old.numpy() + 100)
    old._view_func(base).zero_()
    assert (base.numpy() == 0).sum() == np.unique(old.numpy()).size


def test_a_base_that_was_reshaped_in_place_is_reached_by_strides():
    x = counting(jt, 2, 3)
    row = x[1]
    x.t_()
    assert row._view_func(x + 10).tolist() == [13, 14, 15]


def test_no_view_or_another_shape_gives_none():
    x = jt.ones(4)
    assert x.view_func() is None
    assert x[1:]._view_func(jt.ones(5)) is None
    with pytest.raises(RuntimeError, match=r"shape \(4,\)"):
        x[1:].view_func()(jt.ones(5))


def test_symints_can_be_replaced():
    x = counting(jt, 6)
    replay = x.view(2, 3)[:, 1:].t().view_func()
    assert (replay.get_symints(), replay.num_symints(), replay.num_tensors()) == (
        [2, 3, 1, 3, 1],
        5,
        0,
    )
    assert replay.clone_and_set([3, 2, 0, 1, 1])(x).tolist() == [[0, 2, 4]]
    wider = replay.clone_and_set([2, 4, 0, 4, 3], base_shape=(8,))
    assert wider(counting(jt, 8)).tolist() == [[0, 4], [3, 7]]
    assert replay(x).tolist() == [[1, 4], [2, 5]]


@pytest.mark.parametrize(
    ("symints", "error", "message"),
    [
        ([2, 3], ValueError, "has 5 symints, but got 2"),
        ([2, 4, 1, 3, 1], RuntimeError, "out of range"),
        ([-2, -3, 1, 3, 1], RuntimeError, "out of range"),
        ([2, 3, 1, 4, 1], IndexError, "out of range"),
        ([2, 3, -1, 2, 1], IndexError, "out of range"),
        ([2, 3, 1, 3, 0], ValueError, "positive step"),
    ],
)
def test_bad_symints_are_refused(symints, error, message):
    with pytest.raises(error, match=message):
        jt.ones(6).view(2, 3)[:, 1:].view_func().clone_and_set(symints)


def test_a_batched_start_is_a_tensor_that_can_be_replaced():
    x = counting(jt, 4)

    def next_pair(start):
        replay = x.narrow(0, start, 2).view_func()
        assert replay.get_symints() == [2]
        return replay.clone_and_set(tensors=[replay.get_tensors()[0] + 1])(x)

    assert jt.vmap(next_pair)(jt.tensor([0, 1])).tolist() == [[1, 2], [2, 3]]
    with pytest.raises(IndexError, match="start 3"):
        jt.vmap(next_pair)(jt.tensor([0, 2]))


def test_output_index_and_chaining():
    x = counting(jt, 6)
    piece, last = x.split(2)[1].view_func(), jt.ones(2)[1].view_func()
    assert (piece.output_index, last.output_index) == (1, None)
    both = piece.then(last)
    assert (both(x).item(), both.get_symints()) == (3, [2, 4, 1, 1])
    with pytest.raises(RuntimeError, match="takes"):
        last.then(piece)


def test_a_slice_of_one_output_keeps_its_index():
    assert jt.zeros(4, 6).unbind()[2][1:].view_func().output_index == 2
