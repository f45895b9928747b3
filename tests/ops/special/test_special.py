"""Elementary and special functions, above all at the edges of their domains."""

import math

import numpy as np
import pytest

import jtransforms as jt
from support import assert_close, check_op, normal


@pytest.mark.parametrize(
    ("name", "points"),
    [
        ("digamma", [-30.3, -0.5, 0.1, 40]),
        ("gammaln", [-2.5, 0.5, 1, 30]),
        ("erfcx", [-2, 0, 3.9, 4.1]),
        ("log_ndtr", [-20, -1.5, 0, 6]),
        ("ndtri", [0.01, 0.3, 0.5, 0.9]),
        ("i0", [-3, 0, 0.5, 9]),
        ("i1", [-3, 0, 0.5, 9]),
        ("entr", [0, 0.2, 1, 3]),
        ("logit", [0.1, 0.5, 0.9, 1.2]),
        ("sinc", [-2.5, 0, 0.1, 1]),
    ],
)
def test_special_functions_match_pytorch(name, points):
    check_op(lambda xp, x: getattr(xp.special, name)(x), np.float64(points), tol=1e-7, vmap=False)


def test_functions_of_two_operands_match_pytorch():
    def function(xp, x, y):
        return (
            xp.xlogy(x, y),
            xp.special.xlog1py(x, y),
            xp.logaddexp(x, y),
            xp.atan2(x, y),
            xp.hypot(x, y),
        )

    check_op(function, np.float32([0, 0, 2]), np.float32([3, -2, 0.5]))


def test_complex_parts_match_pytorch():
    z = np.append(normal(3, dtype=np.complex64), np.complex64(0))
    check_op(lambda xp, z: (z.abs(), z.angle(), z.sgn(), z.conj_physical()), z)
    check_op(lambda xp, x, y: (xp.complex(x, y), xp.polar(x, y)), np.abs(normal(3)), normal(2, 1))


def test_removable_singularities_have_higher_derivatives():
    zero = jt.tensor(0.0)
    assert_close(jt.grad(jt.grad(jt.sinc))(zero), np.array(-(math.pi**2) / 3))
    assert_close(jt.grad(jt.grad(jt.i0))(zero), np.array(0.5))


def test_poles_and_limits():
    assert jt.digamma(jt.tensor([0.0, -0.0])).tolist() == [-math.inf, math.inf]
    assert jt.lgamma(jt.tensor([1, 2])).tolist() == [0, 0]
    assert jt.xlogy(0, jt.tensor([0.0, math.inf])).tolist() == [0, 0]
    assert jt.igamma(jt.tensor([0.0, 1.0]), jt.tensor([1.0, 0.0])).tolist() == [1, 0]
    assert_close(jt.special.zeta(2, jt.tensor(1.0)), np.array(math.pi**2 / 6))
    assert_close(jt.tensor(1.0).polygamma_(1), np.array(math.pi**2 / 6))


def test_powers_of_the_base_are_exact():
    exponents = np.arange(-100, 100, dtype=np.float32)
    assert jt.exp2(jt.tensor(exponents)).tolist() == (2**exponents).tolist()
    assert jt.log2(jt.tensor(2**exponents)).tolist() == exponents.tolist()
    assert jt.log10(jt.tensor([10, 1000, 100_000])).tolist() == [1, 3, 5]


def test_rounding_agrees_with_numpy():
    assert jt.round(jt.tensor([0.5, 1.5, -2.5])).tolist() == [0, 2, -2]
    x = normal(50) * 100
    for decimals in (2, -1):
        assert jt.round(jt.tensor(x), decimals=decimals).tolist() == np.round(x, decimals).tolist()


def test_ldexp_undoes_frexp():
    x = np.float32([0, 1e-30, -3, 3e38])
    parts = jt.frexp(jt.tensor(x))
    assert parts.exponent.tolist() == np.frexp(x)[1].tolist()
    assert jt.ldexp(*parts).tolist() == x.tolist()


@pytest.mark.parametrize(
    ("name", "series"),
    [
        ("chebyshev_polynomial_t", np.polynomial.Chebyshev),
        ("hermite_polynomial_h", np.polynomial.Hermite),
        ("hermite_polynomial_he", np.polynomial.HermiteE),
        ("laguerre_polynomial_l", np.polynomial.Laguerre),
        ("legendre_polynomial_p", np.polynomial.Legendre),
    ],
)
def test_polynomials_agree_with_numpy(name, series):
    x, degrees = normal(3), (0, 1, 2, 5)
    got = getattr(jt.special, name)(jt.tensor(x), jt.tensor(degrees).unsqueeze(1))
    assert_close(got, np.stack([series.basis(n)(x) for n in degrees]), 1e-4)


@pytest.mark.parametrize("a", [30, 100, 1999, 2000, 1e5])
def test_incomplete_gamma_is_accurate_in_both_tails(a):
    """For an integer `a`, the two functions are the tails of a Poisson distribution."""
    x = np.float32(a + math.sqrt(a) * np.array([-5, -1, 0, 0.01, 2, 7]))
    counts = np.arange(2 * a + 200)[:, None]
    masses = np.exp(counts * np.log(np.float64(x)) - x - np.vectorize(math.lgamma)(counts + 1))
    shape = jt.tensor(float(a))
    for function, tail in ((jt.igammac, masses[: int(a)]), (jt.igamma, masses[int(a) :])):
        np.testing.assert_allclose(function(shape, jt.tensor(x)).numpy(), tail.sum(0), rtol=1e-4)
    slope = jt.grad(lambda x: jt.igamma(shape, x).sum())(jt.tensor(x))
    np.testing.assert_allclose(slope.numpy(), masses[int(a) - 1], rtol=1e-4)


def test_incomplete_gamma_tends_to_the_normal_distribution():
    a, steps = 2.0**40, np.array([-3, -0.5, 0, 2])
    x = jt.tensor([*(a + 2**20 * steps), 0, a / 2, a * 100], dtype=jt.float32)
    expected = [*(math.erfc(-z / math.sqrt(2)) / 2 for z in steps), 0, 0, 1]
    np.testing.assert_allclose(jt.igamma(jt.tensor(a), x).numpy(), expected, rtol=1e-4)
