import numpy as np
import pytest

import jtransforms as jt
from support import assert_close, check_op, check_vmap, equations_of, normal


def equations(function, *shapes):
    """Return the JAX equations that a function of tensors runs."""
    traced = lambda *arrays: function(*map(jt.as_tensor, arrays)).jax()
    return equations_of(traced, *(np.zeros(shape, np.float32) for shape in shapes))


def names(function, *shapes):
    return [equation.primitive.name for equation in equations(function, *shapes)]


@pytest.mark.parametrize(
    ("left", "right"),
    [
        ((3,), (3,)),
        ((3,), (2, 3, 4)),
        ((2, 4, 3), (3,)),
        ((4, 3), (2, 3, 5)),
        ((2, 1, 4, 3), (5, 3, 1)),
        ((1, 4, 0), (2, 0, 3)),
        ((1, 2, 3), (0, 3, 2)),
    ],
)
def test_matmul_broadcasts_as_numpy_does(left, right):
    x, y = normal(*left), normal(*right, seed=1)
    assert_close(jt.tensor(x) @ jt.tensor(y), x @ y)


@pytest.mark.parametrize("in_dims", [(1, None), (None, 2), (0, 1)])
def test_matmul_maps_over_either_operand(in_dims):
    check_vmap(lambda xp, x, y: x @ y, normal(2, 1, 3), normal(3, 2), in_dims=in_dims)


def test_a_broadcast_operand_is_never_copied():
    assert names(jt.matmul, (7, 2, 3), (3, 4)) == ["dot_general"]
    assert names(jt.matmul, (2, 3), (7, 3, 4)) == ["dot_general", "transpose"]
    assert "broadcast_in_dim" not in names(jt.matmul, (5, 1, 2, 3), (1, 7, 3, 4))
    assert names(jt.nn.functional.linear, (7, 2, 3), (4, 3)) == ["dot_general"]
    assert names(lambda x, y: jt.einsum("ij,jk->ki", x, y), (2, 3), (3, 4)) == ["dot_general"]


@pytest.mark.parametrize("matrices", [2, 11])
def test_a_chain_that_ends_in_a_vector_never_multiplies_two_matrices(matrices):
    found = equations(lambda *xs: jt.linalg.multi_dot(xs), *[(6, 6)] * matrices, (6,))
    assert [equation.outvars[0].aval.shape for equation in found] == [(6,)] * matrices


@pytest.mark.parametrize(
    ("equation", "shapes"),
    [
        ("ii", [(3, 3)]),
        ("iji->ji", [(2, 3, 2)]),
        ("Ba, ab", [(2, 3), (3, 4)]),
        ("...ij,...jk->...ki", [(2, 1, 3, 4), (5, 4, 2)]),
        ("ij,jk->k", [(2, 1), (3, 4)]),
        ("bi,bj,bk,ij->kb", [(2, 3), (2, 4), (1, 5), (3, 4)]),
        (",i,j->j", [(), (0,), (2,)]),
    ],
)
def test_einsum_matches_numpy(equation, shapes):
    arrays = [normal(*shape, seed=seed) for seed, shape in enumerate(shapes)]
    assert_close(jt.einsum(equation, arrays), np.einsum(equation, *arrays))


def test_einsum_takes_sublists():
    x, y = normal(2, 3, 4), normal(4, 5)
    assert_close(jt.einsum(x, [..., 0, 30], y, [30, 1], [1, ..., 0]), (x @ y).transpose(2, 0, 1))


def test_einsum_of_one_operand_without_a_sum_is_a_view():
    x = jt.zeros(2, 2)
    jt.einsum("ii->i", x).fill_(1)
    assert_close(x, np.eye(2))


@pytest.mark.parametrize(
    ("function", "shapes"),
    [
        (lambda xp, a, x, y: xp.addmm(a, x, y, beta=0.5, alpha=2j), [(2,), (4, 3), (3, 2)]),
        (lambda xp, a, x, y: a.addbmm_(x, y), [(4, 2), (2, 4, 3), (2, 3, 2)]),
        (lambda xp, x, y: xp.vdot(x, y), [(3,), (3,)]),
        (lambda xp, x, y: xp.kron(x, y), [(2, 3), (2,)]),
        (lambda xp, x, y: xp.tensordot(x, y, ([0, 2], [1, 0])), [(2, 3, 1), (4, 2)]),
        (lambda xp, x, y: xp.linalg.cross(x, y), [(2, 3), (1, 3)]),
    ],
)
def test_complex_products_match_pytorch(function, shapes):
    check_op(function, *(normal(*s, seed=i, dtype=np.complex64) for i, s in enumerate(shapes)))


def test_bilinear_matches_pytorch():
    arrays = normal(5, 2), normal(5, 3), normal(4, 2, 3), normal(4)
    check_op(lambda xp, *xs: xp.nn.functional.bilinear(*xs), *arrays, in_dims=(0, 1, None, None))


@pytest.mark.parametrize("p", [0.5, 1, 2, float("inf")])
def test_cdist_has_pytorchs_slopes_at_ties_and_zeros(p):
    points = np.array([[0, 0], [1, 1], [1, -3]], np.float32)
    check_op(lambda xp, x, y: xp.cdist(x, y, p), points, points[:2], vmap=p == 2, in_dims=(None, 1))


def test_cdist_of_many_rows_matches_the_definition():
    x, y = normal(30, 3), normal(2, 4, 3)
    assert_close(jt.cdist(x, y), np.linalg.norm(x[:, None] - y[:, None], axis=-1), 1e-4)


def test_a_beta_of_zero_drops_nans():
    x = normal(2, 2)
    assert_close(jt.addmm(jt.full((2, 2), np.nan), x, x, beta=0), x @ x)


def test_bfloat16_products_accumulate_in_float32():
    ones = jt.ones(1024, dtype=jt.bfloat16)
    assert (ones @ ones).dtype == jt.bfloat16
    assert (ones @ ones).item() == 1024


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda x: x @ x, r"\(2, 3\) and \(2, 3\) cannot be multiplied"),
        (lambda x: x @ x.T.int(), "same dtype"),
        (lambda x: jt.mm(x, x[0]), "2 and 2 dimensions"),
        (lambda x: jt.bmm(x[None], x.T.expand(2, 3, 2)), "batch sizes"),
        (lambda x: jt.addmv(x.T, x, x[0]), "does not broadcast"),
        (lambda x: jt.einsum("ii", x), "do not match"),
        (lambda x: jt.einsum("ij,ji", x, x), "do not broadcast"),
        (lambda x: jt.einsum("ij->k", x), "output subscript k"),
        (lambda x: jt.einsum("i.j", x), "invalid subscripts"),
    ],
)
def test_bad_operands_are_named_in_logical_shapes(call, message):
    with pytest.raises(RuntimeError, match=message):
        jt.vmap(call)(jt.ones(5, 2, 3))


def test_a_zero_alpha_keeps_nans_in_addr_only():
    nan, one = jt.tensor([float("nan")]), jt.ones(1, 1)
    assert jt.addr(one, nan, nan, alpha=0).isnan().item()
    assert jt.addmm(one, nan[None], nan[None], alpha=0).item() == 1
