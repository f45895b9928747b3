import array
import collections
import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jtransforms as jt
from support import assert_close, check_op

GRID = np.arange(6, dtype=np.float32).reshape(2, 3)


def read_only(data):
    data = data.copy()
    data.flags.writeable = False
    return data


INPUTS = {
    "fortran": np.asfortranarray(GRID),
    "reversed": GRID[::-1, ::-1].copy()[::-1, ::-1],
    "gaps": np.repeat(GRID, 2, 1)[:, ::2],
    "big-endian": GRID.astype(">f4"),
    "big-endian double": GRID.astype(">f8"),
    "read-only": read_only(GRID),
    "unaligned field": np.rec.fromarrays([np.zeros((2, 3), "i1"), GRID])["f1"],
    "lists": GRID.tolist(),
    "ranges": (range(3), range(3, 6)),
    "arrays in a list": list(GRID.astype(">f4")),
    "numpy scalars": [list(row) for row in GRID],
    "other sequences": collections.deque([array.array("f", row) for row in GRID]),
    "jax": lambda: jnp.asarray(GRID),
    "jax rows": lambda: list(jnp.asarray(GRID)),
}


@pytest.mark.parametrize("data", INPUTS.values(), ids=INPUTS)
def test_ordinary_data_works_as_a_tensor_and_as_an_operand(data):
    data = data() if callable(data) else data
    x = jt.tensor(GRID)
    assert_close([jt.tensor(data), jt.as_tensor(data)], [GRID, GRID])
    assert_close(jt.add(x, data), 2 * GRID)
    assert_close(jt.cat([x, data]), np.concatenate([GRID, GRID]))
    assert_close(jt.flip(data, [0]), GRID[::-1])


def test_numpy_operands_work_on_either_side():
    x = jt.tensor(GRID)
    for result in (x * GRID[:1], GRID[:1] * x, np.broadcast_to(GRID[0], (2, 3)) * x):
        assert isinstance(result, jt.Tensor)
        assert_close(result, GRID * GRID[0])
    assert (np.float64(2) * x).dtype is jt.float32
    assert x.view(np.int64(3), np.uint8(2)).shape == (3, 2)


@pytest.mark.parametrize(
    "data",
    [
        True,
        3,
        2.5,
        1j,
        [],
        [[], []],
        [True, 2],
        [1, 2.5],
        range(3),
        np.float16(1),
        np.uint8(3),
        [np.float64(1), 2],
        np.zeros((0, 2), np.int16),
        np.ones((2, 3, 4)).transpose(2, 0, 1),
    ],
    ids=lambda data: type(data).__name__,
)
def test_tensor_infers_what_pytorch_infers(torch, data):
    got, want = jt.tensor(data), torch.tensor(data)
    assert (got.shape, got.dtype.name) == (want.shape, str(want.dtype).removeprefix("torch."))
    assert got.tolist() == want.tolist()
    assert got.stride() == want.stride() or not want.numel()


def test_bfloat16_data_keeps_its_type():
    data = np.ones(2, jnp.bfloat16)
    assert jt.tensor(data).dtype is jt.tensor(list(data)).dtype is jt.bfloat16


def test_large_integers_beside_floats_stay_exact():
    assert jt.tensor([2**53 + 1, 1.0], dtype=jt.int64).tolist() == [2**53 + 1, 1]


def test_one_element_tensors_in_a_list_count_as_numbers():
    assert jt.tensor([jt.ones(1), jt.ones(1, 1), 2]).tolist() == [1, 1, 2]
    assert jt.tensor([jt.ones(1), jt.ones(1)]).shape == (2,)


def test_lists_of_per_example_scalars_become_per_example_tensors():
    rotation = lambda a: jt.tensor([[a, 0], [1, -a]])
    want = [[[1, 0], [1, -1]], [[2, 0], [1, -2]]]
    assert jt.vmap(rotation)(jt.tensor([1.0, 2.0])).tolist() == want
    assert jt.jit(rotation)(jt.tensor(2.0)).tolist() == want[1]


def test_tensor_drops_history_and_as_tensor_keeps_it():
    x = jt.tensor(3.0)
    assert jt.grad(lambda a: jt.tensor([a, a]).sum() + a)(x).item() == 1
    assert jt.grad(lambda a: jt.as_tensor([a, a]).sum() + a)(x).item() == 3


def test_numpy_data_is_copied_and_tensors_are_shared():
    data = GRID.copy()
    x = jt.from_numpy(data)
    data[0, 0] = 9
    x[1, 0] = 7
    assert (x[0, 0].item(), data[1, 0]) == (0, 3)
    assert jt.as_tensor(x) is jt.asarray(x, copy=False) is jt.as_tensor(x, device=x.device) is x
    jt.asarray(x, copy=True).zero_()
    assert x[1, 0].item() == 7


@pytest.mark.parametrize(
    ("make", "error"),
    [
        (lambda: jt.tensor([[1, 2], [3]]), ValueError),
        (lambda: jt.tensor([[1], 2]), ValueError),
        (lambda: jt.tensor(functools.reduce(lambda x, _: [x], range(70), 0)), ValueError),
        (lambda: jt.tensor("12"), TypeError),
        (lambda: jt.tensor([1, None]), TypeError),
        (lambda: jt.tensor(np.array(["1"]), dtype=jt.float32), TypeError),
        (lambda: jt.tensor([1j], dtype=jt.float32), TypeError),
        (lambda: jt.tensor([2**40], dtype=jt.int32), RuntimeError),
        (lambda: jt.tensor([2**70]), RuntimeError),
        (lambda: jt.tensor([300], dtype=jt.uint8), RuntimeError),
        (lambda: jt.full((2,), 1e300), RuntimeError),
        (lambda: jt.tensor(range(10**15)), RuntimeError),
        (lambda: jt.from_numpy([1]), TypeError),
        (lambda: jt.asarray(GRID, copy=False), ValueError),
        (lambda: jt.zeros(-1), RuntimeError),
        (lambda: jt.zeros(2.0), TypeError),
        (lambda: jt.empty(2**40, 2**20), RuntimeError),
        (lambda: jt.ones(2, dtype=jt.int64, requires_grad=True), RuntimeError),
        (lambda: jt.ones(2).new_zeros(2, colour="red"), TypeError),
        (lambda: jt.full((2,), jt.ones(2)), TypeError),
        (lambda: jt.empty_strided((2,), (-1,)), RuntimeError),
        (lambda: jt.arange(0, 1, 0), RuntimeError),
        (lambda: jt.arange(3, 1), RuntimeError),
        (lambda: jt.arange(jt.inf), RuntimeError),
        (lambda: jt.arange(0, 1, 1e-300), RuntimeError),
        (lambda: jt.arange(2**63 - 1, 2**63 + 1), RuntimeError),
        (lambda: jt.linspace(0, 1, -1), RuntimeError),
        (lambda: jt.linspace(0, 1j, 3, dtype=jt.float32), RuntimeError),
        (lambda: jt.eye(-1), RuntimeError),
    ],
)
def test_bad_input_raises(make, error):
    with pytest.raises(error):
        make()


FACTORIES = [
    lambda xp: (xp.arange(5), xp.arange(7, -3, -2), xp.arange(2, 2), xp.arange(end=3.0)),
    lambda xp: (xp.arange(-1, 1, 0.1), xp.arange(xp.tensor(5), dtype=xp.float16)),
    lambda xp: [xp.arange(0.5, 4, 1.5, dtype=dtype) for dtype in (xp.int16, xp.int64)],
    lambda xp: (xp.linspace(-2, 3, 7), xp.linspace(4, 9, 1), xp.linspace(0, 1, 0)),
    lambda xp: (xp.linspace(0, 1j, 4), xp.linspace(-2.5, 99.5, 34, dtype=xp.int64)),
    lambda xp: (xp.logspace(-1, 2, 4), xp.logspace(0, 9, 10, 2, dtype=xp.int32)),
    lambda xp: (xp.eye(2, 3), xp.eye(0), xp.eye(2, dtype=xp.bool)),
    lambda xp: [xp.tril_indices(4, 3, k) for k in (-5, -1, 0, 7)],
    lambda xp: [xp.triu_indices(3, 4, k) for k in (-5, 0, 2, 7)],
    lambda xp: (xp.scalar_tensor(2), xp.full((2,), True), xp.full([2], 3), xp.ones(size=())),
    lambda xp: [xp.arange(5).new_full((2,), 2.7), xp.arange(5).new_tensor([1.5])],
]


@pytest.mark.parametrize("make", FACTORIES)
def test_factories_match_pytorch(make, both_widths):
    check_op(make, tol=1e-6)


def test_factories_compute_in_the_dtype_of_out():
    assert jt.eye(1, out=jt.empty(0, dtype=jt.int32)).tolist() == [[1]]
    assert jt.linspace(0, 0.1, 2, out=jt.empty(2, dtype=jt.float64)).tolist() == [0, 0.1]


def test_float_ranges_do_not_drift():
    assert jt.arange(-1, 1, 0.1)[10].item() == 0
    assert jt.linspace(0, 299, 300).long().tolist() == list(range(300))


def test_linspace_takes_traced_batched_and_tracked_bounds():
    ends = np.float32([2, -4])
    assert_close(
        jt.vmap(lambda b: jt.linspace(1, b, 4))(jt.tensor(ends)), np.linspace(1, ends, 4).T
    )
    assert_close(jt.jit(lambda b: jt.logspace(0, b, 3))(jt.tensor(2.0)), np.float32([1, 10, 100]))
    assert_close(jt.grad(lambda b: jt.linspace(1, b, 5).sum())(jt.tensor(2.0)), 2.5)


def test_empty_tensors_are_zeros_with_pytorchs_strides(torch):
    def make(xp):
        x = xp.empty(2, 3, 4, 5, memory_format=xp.channels_last)
        gaps = [xp.empty_strided((2, 3), (1, 4)), x.new_empty_strided((2, 2), (0, 1))]
        return [
            x,
            xp.empty_like(x[:, :2]),
            x.new_empty(2, 3),
            xp.empty_permuted((2, 3), (1, 0)),
            *gaps,
        ]

    for got, want in zip(make(jt), make(torch), strict=True):
        assert (got.shape, got.stride(), got._base) == (want.shape, want.stride(), None)
        assert not got.numpy().any()


def test_limits_and_promotion_match_pytorch(torch):
    for name in ("float16", "bfloat16", "float32", "float64", "complex64"):
        got, want = jt.finfo(getattr(jt, name)), torch.finfo(getattr(torch, name))
        for field in ("eps", "max", "min", "tiny", "smallest_normal", "resolution", "dtype"):
            assert getattr(got, field) == getattr(want, field)
    for name in ("uint8", "int16", "int64"):
        got, want = jt.iinfo(getattr(jt, name)), torch.iinfo(getattr(torch, name))
        assert (got.min, got.max, got.bits) == (want.min, want.max, want.bits)
    assert jt.result_type(jt.tensor([1], dtype=jt.uint8), 2.5) is jt.float32
    assert jt.promote_types(jt.uint8, jt.int8) is jt.int16
    assert jt.can_cast(jt.int64, jt.float16) and not jt.can_cast(jt.float16, jt.int64)
    with pytest.raises(TypeError, match="iinfo"):
        jt.finfo(jt.int32)


def test_the_largest_long_fits_a_long_tensor(both_widths):
    assert jt.full((), jt.iinfo(jt.long).max).item() == 2**63 - 1


def test_cuda_agrees_with_jax():
    assert jt.cuda.is_available() == (jax.default_backend() == "gpu")
    assert bool(jt.cuda.device_count()) == jt.cuda.is_available()
    x = jt.ones(3) + 1
    jt.cuda.synchronize()
    assert x.jax().is_ready()
