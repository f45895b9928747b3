import numpy as np
import pytest

import jtransforms as jt
from support import assert_close, check_op, normal

F = jt.nn.functional

#: Every kink of every activation, and both tails.
POINTS = np.array([-100, -3, -1, -0.5, -0.2, 0, 0.5, 1, 3, 6, 21, 100], np.float32)

ACTIVATIONS = {
    "relu": {}, "relu6": {}, "hardtanh": {}, "hardsigmoid": {}, "hardswish": {}, "hardshrink": {},
    "softshrink": {}, "selu": {}, "silu": {}, "mish": {}, "gelu": {}, "logsigmoid": {},
    "softsign": {}, "tanhshrink": {}, "rrelu": {}, "leaky_relu": {"negative_slope": 0.3},
    "elu": {"alpha": 2.0}, "celu": {"alpha": 2.0}, "softplus": {"beta": 2.0, "threshold": 2.0},
    "threshold": {"threshold": 0.5, "value": 7.0},
}  # fmt: skip


@pytest.mark.parametrize("name", ACTIVATIONS)
def test_values_and_slopes_at_kinks_match_pytorch(name):
    call = lambda xp, x: getattr(xp.nn.functional, name)(x, **ACTIVATIONS[name])
    check_op(call, POINTS, vmap=False)


def test_activations_with_shapes_match_pytorch():
    def call(xp, x, slopes):
        F = xp.nn.functional
        return F.prelu(x, slopes), F.glu(x, 1), F.gelu(x, approximate="tanh"), F.softmin(x, 1)

    check_op(call, normal(2, 4, 3), normal(4))


def test_inplace_flag_writes_through_a_view():
    x = jt.tensor([[-1.0, 2.0], [-3.0, -4.0]])
    column = x[:, 0]
    assert F.leaky_relu(column, 0.5, True) is column
    assert F.relu(x[1, 1:], inplace=True).item() == 0
    assert x.tolist() == [[-0.5, 2.0], [-1.5, 0.0]]
    assert F.hardtanh(x, inplace=False).tolist() == [[-0.5, 1.0], [-1.0, 0.0]]
    assert x.relu_().tolist() == [[0.0, 2.0], [0.0, 0.0]]


def test_relu_keeps_nan_and_integers():
    assert np.isnan(jt.relu(jt.tensor(np.nan)).item())
    assert F.relu(jt.tensor([-1, 2], dtype=jt.int8)).dtype == jt.int8


def test_elu_has_a_second_derivative():
    assert_close(
        jt.vmap(jt.grad(jt.grad(F.elu)))(jt.tensor([-1.0, 200.0])), np.array([1 / np.e, 0])
    )


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: F.gelu(jt.ones(2), approximate="fast"), "approximate"),
        (lambda: F.gelu(jt.tensor([1])), "floating-point"),
        (lambda: F.glu(jt.ones(3)), "even size"),
        (lambda: F.prelu(jt.ones(2, 3), jt.ones(2)), "3 channels"),
        (lambda: F.softshrink(jt.ones(2), -1), "lambd"),
    ],
)
def test_bad_arguments_raise(call, message):
    with pytest.raises(RuntimeError, match=message):
        call()
