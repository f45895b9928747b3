"""Sums, quotients and powers, and what all pointwise operators share."""

import math
import operator

import numpy as np
import pytest

import jtransforms as jt
from support import assert_close, check_op, equations_of, normal

INTEGERS = np.array([7, -7, 6, 0, -1], np.int32)
DIVISORS = np.array([2, 2, -4, 3, -1], np.int32)


@pytest.mark.parametrize(
    "name",
    ["add", "sub", "mul", "floordiv", "mod", "pow", "and_", "or_", "xor", "lshift", "rshift"],
)
def test_python_operators_agree_with_python(name):
    apply, apply_in_place = getattr(operator, name), getattr(operator, "i" + name.strip("_"))
    x = jt.tensor([1, 2, 5])
    assert apply(x, 3).tolist() == [apply(n, 3) for n in (1, 2, 5)]
    assert apply(-3, x).tolist() == [apply(-3, n) for n in (1, 2, 5)]
    view = x[:]
    assert apply_in_place(view, 3) is view
    assert x.tolist() == [apply(n, 3) for n in (1, 2, 5)]


@pytest.mark.parametrize(
    "function",
    [
        lambda xp, x, y: xp.add(x, y, alpha=2.5) * xp.rsub(x, y, alpha=3),
        lambda xp, x, y: xp.addcmul(x, x, y, value=2) + xp.addcdiv(y, x, y, value=0.5),
        lambda xp, x, y: xp.lerp(x, y, y),
        lambda xp, x, y: x % y + xp.fmod(x, y),
        lambda xp, x, y: x.abs() ** y / y,
    ],
)
def test_broadcast_arithmetic_matches_pytorch(function):
    check_op(function, normal(2, 3), normal(3), tol=1e-4)


def test_promotion_follows_kinds_before_widths(both_widths):
    half, byte, mask = (jt.ones(2, dtype=kind) for kind in (jt.float16, jt.uint8, jt.bool))
    assert (half * 2.5).dtype is (half + jt.tensor(1.0)).dtype is (half**2).dtype is jt.float16
    assert (byte + 300).tolist() == [45, 45]
    assert (byte / byte).dtype is (byte**0.5).dtype is byte.exp().dtype is jt.float32
    assert (mask + 1).dtype is (mask**2).dtype is jt.int64
    assert (mask + mask).dtype is (mask**True).dtype is jt.bool
    assert jt.float_power(byte, 2).dtype is jt.float64


def test_results_keep_the_order_of_dimensions():
    x = jt.ones(2, 3).t()
    assert (x * 2.0).stride() == (x + x).stride() == (1, 3)
    assert x.masked_fill(x > 0, 2).stride() == (2, 1)


def test_a_result_equal_to_its_operand_is_still_a_copy():
    x = jt.ones(20_000) * 1.0
    y = x**1
    y[0] = 5
    x[1] = 7
    assert (x[0].item(), y[1].item()) == (1, 1)


def test_division_rounds_as_asked():
    x, y = jt.tensor(INTEGERS), jt.tensor(DIVISORS)
    assert jt.div(x, y, rounding_mode="floor").tolist() == [3, -4, -2, 0, 1]
    assert jt.div(x, y, rounding_mode="trunc").tolist() == [3, -3, -1, 0, 1]
    assert jt.fmod(x, y).tolist() == [1, -1, 2, 0, 0]
    assert (jt.tensor([1.0, -1.0]) // 0).tolist() == [math.inf, -math.inf]


def test_truncating_division_of_a_multiple_is_exact():
    multiples = jt.tensor(np.arange(100, dtype=np.float32) * 41)
    assert jt.div(multiples, 41, rounding_mode="trunc").tolist() == list(range(100))


@pytest.mark.parametrize("transform", [lambda f: f, jt.vmap, jt.jit], ids=["eager", "vmap", "jit"])
def test_integer_division_by_zero_raises(transform):
    with pytest.raises(RuntimeError, match="ZeroDivisionError"):
        transform(lambda x: 6 % x)(jt.tensor(INTEGERS))
    with pytest.raises(RuntimeError, match="ZeroDivisionError"):
        transform(lambda x: x // 0)(jt.tensor(INTEGERS))


def test_a_tiny_divisor_has_a_finite_gradient():
    x, y = jt.tensor([0.0, 1e-25]), jt.tensor([1e-25, 1e-25])
    assert_close(jt.grad(lambda y: (x / y).sum())(y), np.array([0, -1e25]))
    assert_close(jt.jvp(lambda y: x / y, (y,), (jt.ones(2),))[1], np.array([0, -1e25]))
    assert_close(jt.grad(jt.grad(lambda y: 3 / y))(jt.tensor(2.0)), np.array(0.75))


def test_integer_powers_use_the_whole_exponent():
    exponents = [0, 5, 64, 101, 2**31 - 1]
    got = jt.tensor([[3], [2], [-1]], dtype=jt.int32) ** jt.tensor(exponents, dtype=jt.int32)
    want = [[pow(base, n, 2**32) for n in exponents] for base in (3, 2, -1)]
    assert got.numpy().view(np.uint32).tolist() == want
    assert (jt.tensor([1, -1, 2]) ** jt.tensor(-3)).tolist() == [1, -1, 0]


def test_powers_have_pytorchs_slopes_at_zero():
    base, exponent = np.float32([0, 0, 0, 2]), np.float32([0, 1, 2, 0])
    check_op(lambda xp, x, y: (x**y, x**0, x**2, x**1.5, 0**y), base, exponent)


def test_gcd_ends_at_the_smallest_integer():
    x, y = jt.tensor([-128, -128, 0], dtype=jt.int8), jt.tensor([6, 127, -4], dtype=jt.int8)
    assert jt.gcd(x, y).tolist() == [2, 1, 4]
    assert jt.lcm(jt.tensor([4, 0, -6]), jt.tensor([6, 0, 9])).tolist() == [12, 0, 18]


def test_common_arithmetic_is_plain_in_a_jaxpr():
    def function(x):
        x = jt.as_tensor(x)
        return ((x * x + x) / x).square().pow(2).jax()

    equations = equations_of(function, normal(3))
    assert [each.primitive.name for each in equations] == [
        "mul",
        "add",
        "div",
        "square",
        "integer_pow",
    ]


@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (lambda x: 1 - (x > 0), RuntimeError, "bool operand"),
        (lambda x: -(x > 0), RuntimeError, "not implemented for jtransforms.bool"),
        (lambda x: x.add_(1, alpha=0.5), RuntimeError, "alpha=0.5"),
        (lambda x: x.div_(2), RuntimeError, "can't be cast"),
        (lambda x: x.div(2, rounding_mode="up"), RuntimeError, "rounding_mode"),
        (lambda x: x.pow_(-1), RuntimeError, "negative integer powers"),
        (lambda x: x.addcdiv_(x, x), RuntimeError, "integer division"),
        (lambda x: x + x[:2], RuntimeError, "do not broadcast"),
        (lambda x: jt.maximum(x, 1), TypeError, "must be tensors"),
        (lambda x: jt.pow(2, 2), TypeError, "at least one"),
    ],
)
def test_invalid_calls_raise_and_change_nothing(call, error, message):
    x = jt.tensor(INTEGERS)
    with pytest.raises(error, match=message):
        call(x)
    assert x.tolist() == INTEGERS.tolist()


def test_a_learning_rate_may_be_traced_or_batched():
    def step(rate):
        p, g = jt.ones(2), jt.tensor([2.0, 4.0])
        return p.sub_(g, alpha=rate).addcdiv_(g, g, value=-rate)

    assert jt.jit(jt.vmap(step))(jt.tensor([0.5, 2.0])).tolist() == [[-0.5, -1.5], [-5, -9]]
    with pytest.raises(RuntimeError, match="cannot scale"):
        jt.jit(lambda rate: jt.arange(2).add(1, alpha=rate))(jt.tensor(0.5))


def test_nextafter_has_pytorchs_slopes():
    check_op(lambda xp, x, y: xp.nextafter(x, y), np.float32([1, 2]), np.float32([3, 2]))
