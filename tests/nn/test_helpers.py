import numpy as np
import pytest

import jtransforms as jt
from jtransforms.nn import init
from jtransforms.nn.utils.rnn import pad_sequence, unpad_sequence
from support import assert_close, normal, require


@pytest.mark.parametrize(
    ("name", "options"),
    [
        ("xavier_uniform_", {"gain": 2}),
        ("xavier_normal_", {}),
        ("kaiming_uniform_", {"a": 5**0.5}),
        ("kaiming_normal_", {"mode": "fan_out", "nonlinearity": "relu"}),
        ("trunc_normal_", {"mean": 1, "a": 0.5, "b": 3}),
        ("trunc_normal_", {"std": 0.02}),
    ],
)
def test_initialisers_have_the_distributions_of_pytorch(torch, name, options):
    def deciles(xp):
        xp.manual_seed(0)
        draws = getattr(xp.nn.init, name)(xp.empty(200, 50, 4), **options)
        return np.quantile(draws.numpy(), np.linspace(0.1, 0.9, 9))

    want = deciles(torch)
    np.testing.assert_allclose(deciles(jt), want, atol=0.02 * np.ptp(want))


def test_orthogonal_rows_are_orthogonal():
    rows = init.orthogonal_(jt.empty(2, 2, 2), gain=2).flatten(1)
    np.testing.assert_allclose(rows @ rows.T, 4 * init.eye_(jt.ones(2, 2)), atol=1e-5)


def test_padding_sequences_and_back():
    sequences = [jt.tensor([1, 2]), jt.tensor([3])]
    assert pad_sequence(sequences, True, -1.0, "left").tolist() == [[1, 2], [-1, 3]]
    restored = unpad_sequence(pad_sequence(sequences), jt.tensor([2, 1]))
    assert [each.tolist() for each in restored] == [[1, 2], [3]]


def test_parameters_to_a_vector_and_back():
    parameters = [jt.zeros(1, 2), jt.zeros(())]
    jt.nn.utils.vector_to_parameters(jt.tensor([1.0, 2.0, 2.0]), parameters)
    assert jt.nn.utils.parameters_to_vector(parameters).tolist() == [1, 2, 2]
    assert_close(jt.nn.utils.get_total_norm(parameters), np.float32(3))


@pytest.mark.parametrize("scale", [1e-3, 1.0, 1e15])
@pytest.mark.parametrize(
    "clip",
    [
        lambda utils, xs: utils.clip_grad_norm_(xs, 0.5),
        lambda utils, xs: utils.clip_grad_norm_(iter(xs), 0.5, "inf"),
        lambda utils, xs: utils.clip_grad_norm_(xs[0], 2, 1),
        lambda utils, xs: utils.clip_grad_value_(xs, 0.3),
    ],
)
def test_gradient_clipping(clip, scale):
    def step(xp):
        xs = [xp.tensor(normal(3, n), requires_grad=True) for n in (2, 3, 4)]
        (scale * (xs[0].square().sum() + xs[1].sin().sum())).backward()
        return clip(xp.nn.utils, xs), [x.grad for x in xs]

    want = step(require("torch"))
    assert_close(step(jt), want)
    assert_close(jt.jit(lambda: step(jt))(), want)
