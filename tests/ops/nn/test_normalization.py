import numpy as np
import pytest

import jtransforms as jt
from support import assert_close, check_op, check_vmap, normal

F = jt.nn.functional

X, WEIGHT, BIAS = normal(2, 4, 4), normal(4), normal(4, seed=1)

NORMS = {
    "layer": lambda F, x, w, b: F.layer_norm(x, (4,), w, b),
    "rms": lambda F, x, w, b: F.rms_norm(x, (4,), w) + b,
    "group": lambda F, x, w, b: F.group_norm(x, 2, w, b),
    "instance": lambda F, x, w, b: F.instance_norm(x, weight=w, bias=b),
    "batch": lambda F, x, w, b: F.batch_norm(x, None, None, w, b, training=True),
    "evaluation": lambda F, x, w, b: F.batch_norm(x, b.detach(), w.detach().abs(), w, b),
}


@pytest.mark.parametrize("name", NORMS)
def test_norms_match_pytorch(name):
    call = lambda xp, *tensors: NORMS[name](xp.nn.functional, *tensors)
    check_op(call, X, WEIGHT, BIAS, in_dims=(1, None, None))


def test_parameters_can_be_mapped_over_a_shared_input():
    check_vmap(lambda xp, *xs: NORMS["group"](F, *xs), X, WEIGHT, BIAS, in_dims=(None, 0, None))


def test_norms_without_parameters_match_pytorch():
    def call(xp, x):
        return xp.nn.functional.local_response_norm(x, 2, 0.5), xp.nn.functional.normalize(x)

    check_op(call, X, vmap=False)


def test_half_precision_is_normalised_in_float32():
    result = F.layer_norm(jt.tensor([-1000, 1000], dtype=jt.float16), (2,), jt.ones(2))
    assert (result.dtype, result.tolist()) == (jt.float16, [-1, 1])


def test_batch_norm_updates_captured_statistics_under_grad():
    mean, var = jt.zeros(4), jt.ones(4)
    jt.grad(lambda x: F.batch_norm(x, mean, var, training=True).sum())(jt.tensor(X))
    assert_close((mean, var), (0.1 * X.mean((0, 2)), 0.9 + 0.1 * X.var((0, 2), ddof=1)))


def test_batch_norm_updates_mapped_statistics():
    x, mean, var = np.stack([X, 2 * X + 1]), jt.zeros(2, 4), jt.ones(2, 4)
    jt.vmap(F.batch_norm)(jt.tensor(x), mean, var, training=True, momentum=1.0)
    assert_close((mean, var), (x.mean((1, 3)), x.var((1, 3), ddof=1)))


def test_a_shared_statistic_is_refused_and_nothing_changes():
    x, mean, var = jt.tensor(np.stack([X, 2 * X + 1])), jt.zeros(2, 4), jt.ones(4)
    with pytest.raises(RuntimeError, match="running statistics.*share"):
        jt.vmap(F.batch_norm, (0, 0, None))(x, mean, var, training=True)
    assert_close((mean, var), (np.zeros((2, 4)), np.ones(4)))


@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (lambda: F.layer_norm(X, (3,)), RuntimeError, "normalized_shape"),
        (lambda: jt.vmap(lambda x: F.layer_norm(x, (2, 4, 4)))(X), RuntimeError, r"is \(4, 4\)"),
        (lambda: F.group_norm(X, 3), RuntimeError, "divisible"),
        (lambda: F.batch_norm(X, None, None), RuntimeError, "evaluation"),
        (lambda: F.batch_norm(X[0, :1], None, None, training=True), ValueError, "more than 1"),
    ],
)
def test_bad_arguments_raise(call, error, message):
    with pytest.raises(error, match=message):
        call()
