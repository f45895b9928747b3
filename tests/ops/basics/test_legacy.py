import numpy as np
import pytest

import jtransforms as jt


@pytest.mark.parametrize(
    "make",
    [
        lambda xp: xp.Tensor([[1, 2]]),
        lambda xp: xp.Tensor(2, 3).fill_(1),
        lambda xp: xp.Tensor(xp.Size([2, 3])).zero_(),
        lambda xp: xp.Tensor((2, 3)),
        lambda xp: xp.Tensor(),
        lambda xp: xp.LongTensor([1, 2]),
        lambda xp: xp.FloatTensor(np.arange(3.0)),
        lambda xp: xp.arange(2).new([4, 5]),
        lambda xp: xp.ones(2).new(1, 2).zero_(),
        lambda xp: xp.ones(2).type(xp.ByteTensor),
        lambda xp: xp.ones(2).type(xp.arange(2).type()),
        lambda xp: reversed(xp.ones(2).cumsum(0)),
    ],
)
def test_older_spellings_match_pytorch(torch, make):
    got, want = make(jt), make(torch)
    assert (got.type(), got.shape, got.tolist()) == (want.type(), want.shape, want.tolist())


def test_a_tensor_made_from_a_tensor_shares_its_elements():
    x = jt.zeros(2)
    jt.Tensor(x).add_(1)
    assert x.tolist() == [1, 1]
    assert isinstance(x, jt.FloatTensor)
    assert not isinstance(x, jt.LongTensor)
    with pytest.raises(TypeError, match="expected"):
        jt.LongTensor(x)


def test_only_constants_and_inputs_are_leaves():
    def loss(x):
        assert [x.is_leaf, (x * 2).is_leaf, x.detach().is_leaf] == [True, False, True]
        return x

    jt.grad(loss)(jt.tensor(1.0))
