import math

import jax
import numpy as np
import pytest

import jtransforms as jt
from support import assert_close, check_op, normal

NAN, INF = math.nan, math.inf
X = normal(2, 3, 4)
TIES = np.array([[1, 3, 3], [0, 0, -2]], np.float32)


@pytest.mark.parametrize(
    "function",
    [
        lambda xp, x: (x.sum((2, 0), keepdim=True), x.mean(-2), x.sum_to_size(3, 1)),
        lambda xp, x: (x.logsumexp((0, 1)), x.prod(0)),
        lambda xp, x: (*xp.var_mean(x, 1, correction=0), x.std(False)),
        lambda xp, x: (x.norm(), x.norm(3, 1), x.renorm(2, 1, 2.5)),
    ],
)
def test_reductions_match_pytorch(function):
    check_op(function, X)


def test_complex_reductions_match_pytorch():
    check_op(lambda xp, z: (z.var(0), z.norm(1), z.mean()), normal(3, 2, dtype=np.complex64))


def test_ties_and_zeros_have_pytorchs_slopes():
    check_op(lambda xp, x: (x.max(), x.amin(1), *x.max(1), x.prod(1), x.norm(INF, 1)), TIES)


@pytest.mark.parametrize("order", [0.5, 1, 2, 3, INF])
def test_norm_of_zero_has_slope_zero(order):
    assert jt.grad(lambda x: x.norm(order))(jt.zeros(3)).tolist() == [0, 0, 0]


def test_equal_elements_have_no_spread_and_no_slope():
    x = jt.full((7,), 0.1)
    assert x.std().item() == 0
    assert jt.grad(jt.std)(x).tolist() == [0] * 7


def test_norm_has_a_second_derivative():
    x = np.array([3, 0, 4], np.float32)
    assert_close(jt.hessian(jt.norm)(jt.tensor(x)), (np.eye(3) - np.outer(x, x) / 25) / 5)


def test_nan_wins_extrema_and_is_skipped_by_nan_reductions():
    x = jt.tensor([1, NAN, 5, NAN])
    assert (x.argmax().item(), x.argmin().item()) == (1, 1)
    assert_close((x.max(), x.amin(), x.nansum(), x.nanmean()), (NAN, NAN, 6, 3))
    assert jt.grad(jt.max)(x).tolist() == [0, 0.5, 0, 0.5]
    assert jt.grad(jt.nanmean)(x).tolist() == [0.5, 0, 0.5, 0]


def test_integers_accumulate_in_the_index_type(both_widths):
    x = jt.full((3,), 100, dtype=jt.int8)
    assert (x.sum().item(), x.prod().item(), (x > 0).sum().item()) == (300, 10**6, 3)
    assert x.sum().dtype == x.argmax().dtype == x.count_nonzero().dtype == jt.int64
    assert (x.any().dtype, x.to(jt.uint8).all().dtype) == (jt.bool, jt.uint8)


def test_half_floats_accumulate_in_float32():
    x = jt.full((1000,), 300.0, dtype=jt.float16)
    assert x.mean().dtype is x.norm().dtype is jt.float16
    assert (x.mean().item(), x.norm().item()) == (300, np.float16(300 * 1000**0.5))


def test_the_batch_never_stands_in_for_a_missing_dimension():
    x = jt.tensor([1.0, 2.0, 3.0])
    function = lambda s: (s.sum(0), s.softmax(-1), *s.max(0), s.cumsum(0), s.median())
    assert_close(jt.vmap(function)(x), (x, np.ones(3), x, np.zeros(3), x, x))


def test_empty_reductions_give_their_identity():
    x = jt.zeros(0)
    results = x.sum(), x.prod(), x.mean(), x.logsumexp(0), x.all(), x.any(), x.norm()
    assert_close(results, (0, 1, NAN, -INF, True, False, 0))


def test_a_reduction_of_nothing_is_a_copy():
    x = jt.tensor(2.0)
    x.sum().zero_()
    x.sum_to_size(()).zero_()
    assert x.item() == 2


def test_max_of_two_tensors_is_maximum():
    assert jt.max(jt.tensor([1, 5]), jt.tensor(3)).tolist() == [3, 5]
    assert jt.max(jt.tensor([1, 5]), dim=jt.tensor(0)).indices.item() == 1


def test_two_norm_traces_to_plain_operations():
    program = str(jax.make_jaxpr(lambda x: jt.as_tensor(x).norm().jax())(X))
    assert all(name in program for name in ("square", "reduce_sum", "sqrt"))
    assert "custom_jvp" not in program


def test_no_degrees_of_freedom_warns():
    with pytest.warns(UserWarning, match="degrees of freedom"):
        assert math.isnan(jt.ones(1).var().item())


@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (lambda: jt.tensor([1]).mean(), RuntimeError, "floating-point or complex"),
        (lambda: jt.ones(2).sum(1), IndexError, "out of range"),
        (lambda: jt.ones(2, 2).sum((0, -2)), RuntimeError, "more than once"),
        (lambda: jt.ones(0).max(), RuntimeError, "no elements"),
        (lambda: jt.ones(2, 0).argmax(1), IndexError, "no elements"),
        (lambda: jt.max(jt.ones(2), 0.5), TypeError, "clamp"),
        (lambda: jt.max(2, jt.ones(2)), TypeError, "clamp"),
        (lambda: jt.tensor([1j]).amax(), RuntimeError, "no order"),
        (lambda: jt.ones(2).var(0, True, correction=1), TypeError, "not both"),
        (lambda: jt.ones(2).norm(dtype=jt.float16), RuntimeError, "no narrower"),
        (lambda: jt.ones(2, 3).sum_to_size(2), RuntimeError, "not expandable"),
    ],
)
def test_invalid_calls_raise(call, error, message):
    with pytest.raises(error, match=message):
        call()
