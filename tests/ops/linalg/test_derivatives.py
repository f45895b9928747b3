import itertools

import numpy as np
import pytest

import jtransforms as jt
from jtransforms import linalg
from support import assert_close, normal

REAL = normal(3, 3, dtype=np.float64)
COMPLEX = normal(3, 3, dtype=np.complex128)
HERMITIAN = COMPLEX @ COMPLEX.conj().T + np.eye(3)


def derivatives(xp, function, array):
    """Return a tangent, a gradient and the gradient's tangent, along fixed directions."""
    like = lambda x, seed: xp.tensor(normal(*x.shape, seed=seed, dtype=x.numpy().dtype))
    a = xp.tensor(array)
    direction, weights = like(a, 1), like(function(xp, a).resolve_conj(), 2)
    tangent = xp.func.jvp(lambda y: function(xp, y), (a,), (direction,))[1]
    pull = lambda x: xp.func.vjp(lambda y: function(xp, y), x)[1](weights)[0]
    return tangent, xp.func.jvp(pull, (a,), (like(a, 3),))


def eigh_function(xp, a):
    spectrum, vectors = xp.linalg.eigh(a, "U")
    return vectors * spectrum.sqrt() @ vectors.mH


def polar_factor(xp, a):
    u, _, vh = xp.linalg.svd(a, full_matrices=False)
    return u @ vh


@pytest.mark.parametrize(
    ("function", "array"),
    [
        (lambda xp, a: xp.linalg.cholesky(a, upper=True), HERMITIAN),
        (eigh_function, HERMITIAN),
        (polar_factor, COMPLEX[:2]),
        (lambda xp, a: xp.linalg.qr(a).R, COMPLEX[:2]),
        (lambda xp, a: xp.linalg.eig(a).eigenvectors.abs(), REAL),
        (lambda xp, a: xp.linalg.pinv(a), COMPLEX[:2]),
        (lambda xp, a: xp.linalg.matrix_exp(a), 2 * REAL),
    ],
)
@pytest.mark.sweep
def test_two_orders_match_pytorch_off_the_hermitian_matrices_too(torch, function, array):
    assert_close(derivatives(jt, function, array), derivatives(torch, function, array), 1e-8)


def mixed_difference(a, directions):
    """Return a mixed derivative of det along rank-1 directions, in each of which it is affine."""
    total = 0
    for chosen in itertools.product([0, 1], repeat=len(directions)):
        moved = a + sum(step * each for step, each in zip(chosen, directions, strict=True))
        total += (-1) ** (len(chosen) - sum(chosen)) * np.linalg.det(moved)
    return total


@pytest.mark.parametrize("size", [3, 6])
@pytest.mark.sweep
def test_det_has_its_true_derivatives_at_every_rank(size):
    ranks = np.array([size, size - 1, size - 2, size - 3, 0])
    columns = np.arange(size) >= size - ranks[:, None, None]
    batch = normal(5, size, size, dtype=np.float64) * columns
    directions = [np.outer(*normal(2, size, seed=seed, dtype=np.float64)) for seed in range(3)]
    steps = [jt.tensor(direction).expand(batch.shape) for direction in directions]
    first = lambda a: jt.jvp(linalg.det, (a,), (steps[0],))[1]
    second = lambda a: jt.jvp(first, (a,), (steps[1],))[1]
    value, pull = jt.vjp(second, jt.tensor(batch))
    third = (pull(jt.ones_like(value))[0] * steps[2]).sum((1, 2))
    want = [mixed_difference(batch, directions[:order]) for order in (1, 2, 3)]
    assert_close([first(jt.tensor(batch)), value, third], want, 1e-9)


def test_eigenvalues_have_a_gradient_where_they_repeat():
    assert_close(jt.grad(lambda a: linalg.eigvalsh(a).sum())(jt.eye(3)), np.eye(3))
    assert_close(jt.grad(lambda a: linalg.svd(a).S.sum())(jt.eye(3)), np.eye(3))


def test_the_tangent_of_cholesky_inverse_is_the_true_one():
    factor, direction = np.linalg.cholesky(HERMITIAN), np.tril(COMPLEX)
    inverse = lambda x: np.linalg.inv(x @ x.conj().T)
    want = (inverse(factor + 1e-6 * direction) - inverse(factor - 1e-6 * direction)) / 2e-6
    assert_close(
        jt.jvp(jt.cholesky_inverse, (jt.tensor(factor),), (jt.tensor(direction),))[1], want
    )


def test_a_complete_qr_of_a_tall_matrix_has_no_derivative():
    with pytest.raises(RuntimeError, match="mode='reduced'"):
        jt.grad(lambda a: linalg.qr(a, "complete").Q.sum())(jt.tensor(REAL[:, :2]))


def test_per_example_gradients_of_a_gaussian_likelihood_compile():
    def loss(covariance, x):
        factor = linalg.cholesky(covariance)
        return x @ jt.cholesky_solve(x[:, None], factor)[:, 0] + covariance.logdet()

    covariance, xs = REAL @ REAL.T + np.eye(3), normal(4, 3, dtype=np.float64)
    inverse = np.linalg.inv(covariance)
    want = np.stack([inverse - np.outer(inverse @ x, inverse @ x) for x in xs])
    per_example = jt.jit(jt.vmap(jt.grad(loss), (None, 0)))
    assert_close(per_example(jt.tensor(covariance), jt.tensor(xs)), want, 1e-9)
