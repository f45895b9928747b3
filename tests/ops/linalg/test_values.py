import jax
import numpy as np
import pytest

import jtransforms as jt
from jtransforms import linalg
from support import assert_close, check_vmap, normal

SQUARE = normal(2, 3, 3) + 2 * np.eye(3, dtype=np.float32)
POSITIVE = SQUARE @ SQUARE.swapaxes(1, 2)
TALL = normal(3, 2)


@pytest.mark.parametrize(
    ("name", "args"),
    [
        ("cholesky", [POSITIVE]),
        ("cond", [SQUARE, 1]),
        ("det", [SQUARE]),
        ("eigvalsh", [SQUARE, "U"]),
        ("inv", [SQUARE]),
        ("matrix_power", [SQUARE, -5]),
        ("matrix_rank", [TALL @ TALL.T]),
        ("norm", [TALL, "nuc"]),
        ("norm", [SQUARE, -np.inf, (2, 0), True]),
        ("pinv", [TALL]),
        ("slogdet", [SQUARE]),
        ("solve", [SQUARE, TALL]),
        ("tensorsolve", [normal(2, 4, 2), normal(2, 2), (1,)]),
    ],
)
def test_matches_numpy(name, args):
    assert_close(getattr(linalg, name)(*args), getattr(np.linalg, name)(*args), 1e-4)


def test_factors_multiply_back():
    a = jt.tensor(TALL)
    assert_close(linalg.multi_dot(linalg.lu(a)), TALL)
    assert_close(jt.mm(*linalg.qr(a, "complete")), TALL)
    u, s, v = a.svd()
    assert_close(u * s @ v.T, TALL)
    spectrum, vectors = linalg.eig(SQUARE)
    assert_close(vectors * spectrum[:, None], SQUARE @ vectors.numpy(), 1e-4)


@pytest.mark.parametrize(("left", "adjoint"), [(True, True), (False, False), (False, True)])
def test_lu_solve_solves_each_form(left, adjoint):
    a, b = normal(3, 3, dtype=np.complex64), normal(3, 3, seed=1, dtype=np.complex64)
    x = linalg.lu_solve(*linalg.lu_factor(a), b, left=left, adjoint=adjoint).numpy()
    used = a.conj().T if adjoint else a
    assert_close(used @ x if left else x @ used, b, 1e-4)


def test_lstsq_fills_the_fields_of_its_driver():
    b = normal(3, 4)
    assert_close(linalg.lstsq(TALL, b, driver="gelsd"), np.linalg.lstsq(TALL, b, rcond=None), 1e-4)
    assert linalg.lstsq(TALL, b).residuals.shape == (0,)


def test_matrix_exp_scales_each_matrix_of_a_batch_on_its_own(both_widths):
    angles = np.array([0, 1e-3, 2, 50])
    turn = np.array([[0, -1], [1, 0]])
    want = [np.cos(angle) * np.eye(2) + np.sin(angle) * turn for angle in angles]
    got = linalg.matrix_exp(angles[:, None, None] * turn)
    assert_close(got, np.array(want), 1e-12)


def test_results_are_column_major_as_in_pytorch():
    assert linalg.inv(SQUARE).stride() == (9, 1, 3)


def test_cholesky_ex_reports_the_first_minor_that_fails():
    diagonals = np.array([[1, 1, 1, 1], [-1, 1, 1, 1], [1, 1, 0, -1], [1, 1, 1, -1]], np.float32)
    info = linalg.cholesky_ex(diagonals[:, None] * np.eye(4, dtype=np.float32)).info
    assert info.tolist() == [0, 1, 3, 4]


@pytest.mark.parametrize("transform", [lambda f: f, jt.vmap, jt.jit], ids=["eager", "vmap", "jit"])
@pytest.mark.parametrize(
    ("function", "message"), [(linalg.inv, "element 3"), (linalg.cholesky, "order 3")]
)
def test_one_singular_matrix_in_a_batch_raises(transform, function, message):
    batch = np.stack([POSITIVE[0], np.diag([1, 1, 0]).astype(np.float32)])
    with pytest.raises(linalg.LinAlgError, match=message):
        transform(function)(jt.tensor(batch))


@pytest.mark.parametrize("function", [linalg.svdvals, linalg.eigvals, linalg.pinv])
def test_a_matrix_that_is_not_finite_raises(function):
    with pytest.raises(linalg.LinAlgError, match="non-finite"):
        function(jt.full((3, 2) if function is not linalg.eigvals else (2, 3, 3), np.inf))


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda a: linalg.inv(a[0]), "at least 2 dimensions"),
        (lambda a: linalg.det(a[:2]), r"square matrices, got shape \(2, 3\)"),
        (lambda a: linalg.qr(a.int()), "floating point"),
        (lambda a: linalg.solve(a, a[:2]), "incompatible shapes"),
        (lambda a: linalg.matrix_norm(a, 3), "order 3"),
        (lambda a: linalg.svd(a, driver="gesvd"), "driver"),
        (lambda a: linalg.lu(a, pivot=False), "without pivoting"),
        (lambda a: linalg.lu_solve(a, jt.tensor([0, 1, 2]).int(), a), "between 1 and 3"),
    ],
)
def test_bad_arguments_raise_under_vmap_too(call, message):
    with pytest.raises(RuntimeError, match=message):
        jt.vmap(call)(jt.ones(3, 3, 3))


def test_a_shared_matrix_is_factorized_once():
    check_vmap(lambda xp, a, b: linalg.solve(a, b), SQUARE[0], TALL[:, 0], in_dims=(None, 0))
    solve = lambda b: jt.vmap(linalg.solve, (None, 0))(jt.tensor(SQUARE[0]), jt.as_tensor(b)).jax()
    assert "[7,3,3]" not in str(jax.make_jaxpr(solve)(normal(7, 3)))
