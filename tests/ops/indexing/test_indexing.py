"""Subscripts, against NumPy where it agrees with PyTorch, and against PyTorch elsewhere."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jtransforms as jt
from support import assert_close, check_op, normal

CUBE = np.arange(24, dtype=np.float32).reshape(2, 3, 4)


@pytest.mark.parametrize(
    "index",
    [
        np.s_[[1, -2]],
        np.s_[:, np.array([[2], [0]]), jnp.array([1, -1])],
        np.s_[[1, 0], :, [3, 2]],
        np.s_[..., None, range(1, 3)],
        np.s_[CUBE % 5 == 0],
        np.s_[1:, [True, False, True], np.int8(1) :: 2],
        np.s_[:, []],
        np.s_[True],
        np.s_[..., False],
    ],
    ids=str,
)
def test_reads_and_writes_match_numpy(index):
    x, want = jt.tensor(CUBE), CUBE.copy()
    picked = x[index]
    assert_close(picked, want[index])
    x[index] = want[index] = normal(*picked.shape)
    assert_close(x, want)
    assert_close(picked, CUBE[index])


@pytest.mark.parametrize(
    "read",
    [
        lambda xp, x: x[0, :, [1, 2]],
        lambda xp, x: x[xp.tensor(1), xp.tensor(0) : xp.tensor(2)],
        lambda xp, x: x.permute(2, 0, 1)[:, [1, 0]],
        lambda xp, x: x.transpose(0, 1)[None, [2, 2]],
        lambda xp, x: x[xp.tensor([[0, 1], [1, 1]]).t()],
    ],
)
def test_shapes_strides_and_aliasing_match_pytorch(read, torch):
    def describe(xp):
        x = xp.tensor(CUBE)
        y = read(xp, x)
        strides = [stride for stride, size in zip(y.stride(), y.shape, strict=True) if size > 1]
        return y.tolist(), strides, y._base is x

    assert describe(jt) == describe(torch)


def assign(xp, x, index, value):
    x = x.clone()
    x[index, 1:] = value
    x[:, index] += x[index, index]
    return x


def test_derivatives_match_pytorch():
    check_op(assign, normal(3, 3), [2, 0], normal(2), in_dims=(0, None, -1))


def test_accumulation_adds_repeats():
    def accumulate(xp, x, index, value):
        return x.index_put((index, index), value, accumulate=True)

    check_op(accumulate, normal(3, 3, 2), [1, -2, 0], normal(3, 1))


@pytest.mark.parametrize("in_dims", [(None, 0, None), (1, 1, 0), (None, None, 0)])
def test_each_example_has_its_own_indices(in_dims):
    xs, indices, values = normal(2, 3, 3), np.array([[0, 2], [-2, 0]]), normal(2, 2)
    examples = [
        [a[0 if dim is None else i] for a, dim in zip((xs, indices, values), in_dims, strict=True)]
        for i in range(2)
    ]
    batch = [
        jt.tensor(first if dim is None else np.stack([first, second], dim))
        for first, second, dim in zip(*examples, in_dims, strict=True)
    ]

    def on_numpy(x, index, value):
        x = x.copy()
        x[index, 1:] = value
        x[:, index] += x[index, index]
        return x

    got = jt.vmap(lambda *args: assign(jt, *args), in_dims)(*batch)
    assert_close(got, np.stack([on_numpy(*example) for example in examples]))


def test_empty_batch():
    batch = jt.zeros(0, 3, 3), jt.zeros(0, 2, dtype=jt.long), jt.zeros(0, 2)
    assert jt.vmap(lambda *args: assign(jt, *args))(*batch).shape == (0, 3, 3)


def test_shared_table_is_not_copied():
    def look_up(table, indices):
        return jt.vmap(lambda index: jt.as_tensor(table)[index])(jt.as_tensor(indices)).jax()

    program = str(jax.make_jaxpr(look_up)(jnp.zeros((11, 3)), jnp.zeros((7, 2), int)))
    assert "7,11" not in program
    assert "11,7" not in program


@pytest.mark.parametrize("size", [3, 10_000])
def test_last_of_repeated_indices_wins(size, both_widths):
    x = jt.zeros(size)
    x[[1, 2, 1 - size, 2, 1]] = jt.tensor([1.0, 2, 3, 4, 5])
    assert x[:3].tolist() == [0, 5, 4]


def test_small_write_through_a_large_view_reaches_the_base():
    x, want = jt.zeros(300, 200).t().clone(), np.zeros((200, 300), np.float32)
    for array in (x, want):
        array.T[10:, 1::2][[3, -1], 5:7] = np.array([[1, 2], [3, 4]], np.float32)
    assert_close(x, want)


def test_write_reuses_the_buffer():
    x = jt.zeros(2**16) + 1
    before = x._storage.value
    x.view(256, 256)[[1], [2]] = 5
    assert before.is_deleted()
    assert x[258] == 5


def test_right_hand_side_is_read_first():
    x = jt.arange(2.0**14) + 0
    x[np.arange(2**14)[::-1]] = x
    assert_close(x, np.arange(2**14)[::-1])


@pytest.mark.parametrize("transform", ["eager", "jit", "vmap"])
@pytest.mark.parametrize("bad", [3, -4])
def test_index_out_of_range_raises_and_changes_nothing(transform, bad):
    def write(x, index):
        x[index] = 1.0
        return x

    x, index = jt.zeros(3), jt.tensor([0, bad])
    with pytest.raises(IndexError, match=f"index {bad} is out of bounds"):
        if transform == "vmap":
            jt.vmap(write)(x[None], index[None])
        (jt.jit(write) if transform == "jit" else write)(x, index)
    assert x.tolist() == [0, 0, 0]


@pytest.mark.parametrize(
    ("index", "message"),
    [
        (1.0, "valid indices"),
        ([0.5], "integers or Booleans"),
        ([True, False, True], "shape of the mask"),
        (([0, 1], [0, 1, 2]), "broadcast"),
        (([0], 0, 0, 0), "too many"),
    ],
)
def test_bad_index(index, message):
    with pytest.raises(IndexError, match=message):
        jt.tensor(CUBE)[index]


def test_bad_value():
    x = jt.zeros(3)
    with pytest.raises(RuntimeError, match="broadcast"):
        x[[0, 1]] = jt.ones(3)
    with pytest.raises(RuntimeError, match="dtypes must match"):
        x[[0, 1]] = jt.tensor([1, 2])


def test_small_write_through_a_large_view_under_transforms():
    def write(x, index, value):
        x.view(-1)[index] = value
        return x.sum()

    x, compiled = jt.zeros(128, 256), jt.jit(write)
    assert compiled(x, jt.tensor([1, 257]), jt.tensor([2.0, 3.0])) == 5
    with pytest.raises(IndexError, match="out of bounds"):
        compiled(x, jt.tensor([2, 2**15]), jt.ones(2))
    assert (x[0, 1], x[1, 1], x.sum()) == (2, 3, 5)
    slope = jt.grad(lambda value, index: write(x.clone(), index, value.square()))
    assert_close(jt.vmap(slope)(jt.tensor([[1.0, 2.0]]), jt.tensor([[4, 5]])), np.array([[2, 4]]))
