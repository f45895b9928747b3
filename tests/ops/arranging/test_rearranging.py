"""Joining, repeating, flipping, and diagonals."""

import numpy as np
import pytest

import jtransforms as jt
from support import assert_close, check_op, normal

A, B, V = normal(2, 3), normal(2, 3, seed=1), normal(3)


@pytest.mark.parametrize(
    ("function", "arrays"),
    [
        (lambda xp, a, b: xp.cat([a, xp.zeros(0), b], -1), (A, B)),
        (lambda xp, a, b: xp.stack((a, b), axis=1), (A, B)),
        (lambda xp, a, v: xp.block_diag(a, v), (A, V)),
        (lambda xp, a: a.repeat(2, 1, 2), (A,)),
        (lambda xp, a: a.repeat_interleave(2, 1), (A,)),
        (lambda xp, a: a.repeat_interleave(xp.tensor([2, 0, 1]), -1), (A,)),
        (lambda xp, a: a.flip(0, -1), (A,)),
        (lambda xp, a: a.roll((1, -4), (0, 1)), (A,)),
        (lambda xp, a: a.tril(-1), (A,)),
        (lambda xp, a: a.diag_embed(-1, 2, 0), (A,)),
        (lambda xp, a, v: a.select_scatter(v, 0, -1), (A, V)),
    ],
)
def test_values_gradients_and_batches_match_pytorch(function, arrays):
    check_op(function, *arrays, in_dims=(-1, None)[: len(arrays)])


@pytest.mark.parametrize(
    "function",
    [
        lambda xp, a, v: (xp.hstack([v, v[0]]), xp.vstack([a, v]), xp.dstack([a, a])),
        lambda xp, a, v: (xp.column_stack([a.t(), v]), xp.concat([a > 0, a.int(), a.half()])),
        lambda xp, a, v: (xp.atleast_1d(v[0]), xp.atleast_2d(v, a), xp.atleast_3d([v, a])),
        lambda xp, a, v: (*xp.broadcast_tensors(a, v), xp.meshgrid(v, v[:2], indexing="xy")),
        lambda xp, a, v: (xp.cartesian_prod(v, v[:2]), xp.combinations(v, 2, True)),
        lambda xp, a, v: (xp.combinations(v, 4), xp.repeat_interleave(xp.tensor([0, 2, 0, 1, 0]))),
        lambda xp, a, v: (a.rot90(), a.rot90(-1), a.fliplr(), a.roll(2), a.tile(2), a.repeat(0, 1)),
        lambda xp, a, v: (v.diag(1), a.diag(1), a.diagflat(), a.trace(), (a > 0).triu(1)),
        lambda xp, a, v: (a.slice_scatter(a[:, 1:], 1, step=2), a.diagonal_scatter(v[:2], 1)),
    ],
)
def test_composites_match_pytorch(function):
    check_op(function, A, V, grad=False, vmap=False)


@pytest.mark.parametrize(
    "function",
    [
        lambda xp, x: xp.cat([x, x], 1),
        lambda xp, x: xp.cat([x]),
        lambda xp, x: xp.cat([x, x.contiguous()], 1),
        lambda xp, x: xp.stack([x[0], x[0]]),
        lambda xp, x: x.flip(2),
        lambda xp, x: x.flip(()),
        lambda xp, x: x.rot90(1, (2, 3)),
        lambda xp, x: x.roll(1, 2),
        lambda xp, x: x.triu(),
        lambda xp, x: x.repeat(1, 1, 1, 1),
        lambda xp, x: xp.permute_copy(x, (0, 2, 3, 1)),
    ],
)
def test_results_are_copies_with_pytorchs_strides(torch, function):
    def run(xp):
        x = xp.tensor(normal(2, 2, 3, 2)).permute(0, 3, 1, 2)
        result = function(xp, x)
        x.zero_()
        return result

    got, want = run(jt), run(torch)
    assert (got.stride(), got._base) == (want.stride(), None)
    assert_close(got, want)


@pytest.mark.parametrize(
    ("shape", "wrap"), [((7, 2), True), ((2, 3), True), ((7, 2), False), ((2, 2, 2), True)]
)
def test_fill_diagonal_matches_numpy(shape, wrap):
    want = normal(*shape)
    got = jt.tensor(want).fill_diagonal_(5, wrap=wrap)
    np.fill_diagonal(want, 5, wrap)
    assert_close(got, want)


def test_triangles_drop_nans():
    assert jt.full((2, 2), jt.nan).triu(10**12).tolist() == [[0, 0], [0, 0]]


def test_traced_and_batched_repeats_need_the_right_output_size():
    x, counts = jt.tensor(V), jt.tensor([[2, 0, 1], [0, 3, 0]])
    repeat = lambda n: x.repeat_interleave(n, output_size=3)
    assert_close(jt.vmap(repeat)(counts), V[np.array([[0, 0, 2], [1, 1, 1]])])
    assert_close(jt.jit(repeat)(counts[0]), V[[0, 0, 2]])
    for transformed, given in ((jt.jit(repeat), counts[0] + 1), (jt.vmap(repeat), counts + 1)):
        with pytest.raises(RuntimeError, match="add up to 6"):
            transformed(given)
    found = jt.vmap(x.repeat_interleave)(counts + jt.tensor([[0], [1]]))
    assert_close(found.unbind(), [V[[0, 0, 2]], V[[0, 1, 1, 1, 1, 2]]])


@pytest.mark.parametrize(
    "function",
    [
        lambda xp, a: xp.cat([]),
        lambda xp, a: xp.cat(a),
        lambda xp, a: xp.cat([a, a.t()]),
        lambda xp, a: xp.cat([a, a[0]]),
        lambda xp, a: xp.cat([a[0, 0]]),
        lambda xp, a: xp.cat([a, a], 2),
        lambda xp, a: xp.stack([]),
        lambda xp, a: xp.stack([a, a.t()]),
        lambda xp, a: xp.block_diag(a[None]),
        lambda xp, a: xp.meshgrid(a, indexing="ij"),
        lambda xp, a: xp.broadcast_shapes((2,), (3,)),
        lambda xp, a: a.repeat(2),
        lambda xp, a: a.repeat(-1, -1),
        lambda xp, a: a.repeat_interleave(-1),
        lambda xp, a: a.repeat_interleave(xp.tensor([1, -1]), 0),
        lambda xp, a: a.repeat_interleave(xp.tensor([1, 1]), 1),
        lambda xp, a: a.flip(0, 0),
        lambda xp, a: a.roll((1, 1), 0),
        lambda xp, a: a.rot90(1, (0, -2)),
        lambda xp, a: a[0].tril(),
        lambda xp, a: a[None].diag(),
        lambda xp, a: a[None].fill_diagonal_(1),
        lambda xp, a: a.select_scatter(a[0, :1], 0, 0),
        lambda xp, a: a.slice_scatter(a, step=-1),
    ],
)
def test_bad_calls_raise_what_pytorch_raises(torch, function):
    with pytest.raises(Exception) as want:
        function(torch, torch.tensor(A))
    with pytest.raises(want.type):
        function(jt, jt.tensor(A))


def test_a_shift_may_be_traced_or_batched():
    x, shifts = np.arange(6).reshape(2, 3), [-4, 1]
    rolled = jt.jit(jt.vmap(lambda shift: jt.roll(x, (1, shift), (0, 1))))(jt.tensor(shifts))
    assert rolled.tolist() == [np.roll(x, (1, shift), (0, 1)).tolist() for shift in shifts]


def test_a_long_stack_and_its_derivatives():
    check_op(lambda xp, a: xp.stack([a * n for n in range(70)], 1), A)
