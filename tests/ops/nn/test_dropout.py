import numpy as np
import pytest

import jtransforms as jt
from support import assert_close, normal

F = jt.nn.functional


@pytest.fixture(autouse=True)
def _seed():
    jt.manual_seed(0)


def test_dropout_scales_what_it_keeps_and_its_gradient_uses_the_same_mask():
    result, pull = jt.vjp(lambda x: F.dropout(x, 0.2), jt.ones(4000))
    assert_close(np.unique(result.numpy()), np.array([0, 1.25]))
    assert abs((result.numpy() == 0).mean() - 0.2) < 0.03
    assert_close(pull(jt.ones(4000)), result)


def test_dropout_draws_nothing_when_it_is_off_or_total():
    x, state = jt.ones(2, 3), jt.get_rng_state()
    assert F.dropout(x, training=False) is x
    assert jt.vmap(lambda v: F.dropout(v, 0.0) + F.dropout(v, 1.0))(x).tolist() == x.tolist()
    assert jt.get_rng_state().tolist() == state.tolist()


@pytest.mark.parametrize(("name", "rank"), [("dropout1d", 3), ("dropout2d", 4), ("dropout3d", 5)])
def test_channel_dropout_drops_whole_channels_in_place(name, rank):
    x = jt.ones(4, 8, *[2] * (rank - 2))
    assert getattr(F, name)(x, inplace=True) is x
    channels = x.numpy().reshape(4, 8, -1)
    assert (channels == channels[..., :1]).all()
    assert len(np.unique(channels[..., 0], axis=0)) > 1


def test_alpha_dropout_keeps_mean_and_variance():
    result = F.alpha_dropout(jt.tensor(normal(4000)), 0.3, training=True).numpy()
    assert_close((result.mean(), result.std()), (0, 1), 0.05)


def test_rrelu_draws_slopes_for_negative_elements():
    slopes = -F.rrelu(-jt.ones(4000), 0.1, 0.3, training=True).numpy()
    assert_close((slopes.min(), slopes.mean(), slopes.max()), (0.1, 0.2, 0.3), 0.005)


def test_hard_gumbel_softmax_samples_the_classes_with_the_soft_gradient():
    logits = jt.tensor([0.2, 0.8]).log().expand(2000, 2)
    results = {}
    for hard in (False, True):
        jt.manual_seed(1)
        samples, pull = jt.vjp(lambda x, hard=hard: F.gumbel_softmax(x, 0.5, hard), logits)
        results[hard] = pull(jt.tensor(normal(2000, 2)))
    assert set(np.unique(samples.numpy())) == {0, 1}
    assert_close(samples.numpy().mean(0), np.array([0.2, 0.8]), 0.03)
    assert_close(results[True], results[False])


def test_a_bad_probability_raises():
    with pytest.raises(ValueError, match="between 0 and 1"):
        F.dropout(jt.ones(2), 1.5, training=False)
