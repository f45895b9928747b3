"""Tensors that threads share, and buffers that JAX or NumPy may take back."""

import copy
from concurrent.futures import ThreadPoolExecutor

import jax
import numpy as np
import pytest

import jtransforms as jt
from support import assert_close, normal


def together(*jobs):
    with ThreadPoolExecutor(len(jobs)) as pool:
        return list(pool.map(lambda job: job(), jobs))


def add_to_row(x, i):
    x[i] += 1


ADD_TO_ROW, ADD = jt.jit(add_to_row), jt.jit(lambda row: row.add_(1))
ROW_WRITES = {
    "assignment": lambda x, i: x.__setitem__(i, 1.0),
    "view": add_to_row,
    "scatter": lambda x, i: x.index_fill_(0, jt.tensor([i]), 1),
    "compiled": lambda x, i: ADD_TO_ROW(x, jt.tensor(i)),
    "compiled on a view": lambda x, i: ADD(x[i]),
    "vmap": lambda x, i: jt.vmap(lambda entry: entry.add_(1))(x[i]),
}


@pytest.mark.parametrize("width", [4, 64])
@pytest.mark.parametrize("name", ROW_WRITES)
def test_threads_that_write_to_their_own_rows_all_leave_their_mark(name, width):
    x, write = jt.zeros(400, width), ROW_WRITES[name]
    together(*(lambda k=k: [write(x, i) for i in range(k, 400, 4)] for k in range(4)))
    assert (x == 1).all()


def test_a_loop_keeps_what_another_thread_writes_meanwhile():
    x = jt.full((2, 3), jt.nan)

    def body(carry, _):
        x[0] = carry
        together(lambda: x[1].fill_(7))
        return carry + 1, None

    jt.scan(body, jt.zeros(()), length=3)
    assert x.tolist() == [[2] * 3, [7] * 3]


@pytest.mark.parametrize("compiler", [lambda f: f, jt.jit], ids=["eager", "jit"])
def test_a_reader_never_meets_a_deleted_buffer(compiler):
    w = jt.zeros(128, 128)
    step, spread = compiler(lambda: w[:].add_(1).sum()), jt.jit(lambda w: w.max() - w.min())
    reads = [lambda: w.std(), lambda: spread(w), lambda: np.ptp(w.numpy()), lambda: spread(w.t())]
    jobs = [lambda read=read: max(float(read()) for _ in range(150)) for read in reads]
    assert together(lambda: [step() for _ in range(300)], *jobs)[1:] == [0] * 4
    assert (w == 300).all()


COPIES = {
    "clone": jt.clone,
    "tensor": jt.tensor,
    "to": lambda x: x.to(copy=True),
    "deepcopy": copy.deepcopy,
    "copy_": lambda x: jt.empty(3).copy_(x),
    "compiled clone": jt.jit(jt.clone),
    "compiled copy_": lambda x: jt.jit(lambda y, x: y.copy_(x))(jt.empty(3), x),
    "mapped clone": jt.vmap(jt.clone),
    "cond": lambda x: jt.cond(True, lambda y: y, jt.sin, (x,)),
    "call_jax": lambda x: jt.call_jax(lambda a: a, x),
    "pullback": lambda x: jt.vjp(lambda y: y + 1, jt.ones(3))[1](x)[0],
}


@pytest.mark.parametrize("name", COPIES)
def test_a_copy_outlives_the_donation_of_the_original(name):
    x = jt.arange(3.0)
    kept = COPIES[name](x)
    jax.jit(lambda a: a + 1, donate_argnums=0)(x.jax())
    assert kept.tolist() == [0, 1, 2]


@pytest.mark.parametrize("is_captured", [False, True])
def test_call_jax_does_not_keep_a_numpy_array(is_captured):
    room = np.ones(2**16 + 16, np.float32)
    batch = room[-room.ctypes.data % 64 // 4 :][: 2**16]  # aligned, so that JAX can borrow it
    borrow = (lambda _: jax.device_put(batch)) if is_captured else jax.device_put
    result = jt.call_jax(borrow, batch)
    batch[:] = 2
    assert (result == 1).all()


def centred(v, whole, shared):
    return v.sub_(whole.mean()) * 1


def seeing_all_writes(v, whole, shared):
    return v.mul_(2) + whole.sum()


def counting_in_the_batch(v, whole, shared):
    return v * 1 + whole[0].add_(1)


def reshaping(v, whole, shared):
    return v.unsqueeze_(0) * shared.unsqueeze_(0).ndim


def writing(v, whole, shared):
    return v.add_(shared.add_(1)) * 1


@pytest.mark.parametrize("compiler", [lambda f: f, jt.jit], ids=["eager", "jit"])
@pytest.mark.parametrize(
    "function", [centred, seeing_all_writes, counting_in_the_batch, reshaping, writing]
)
def test_chunk_size_changes_no_result_and_no_write(function, compiler):
    def outcome(chunk_size):
        x, shared = jt.tensor(normal(7, 2)), jt.ones(2)
        mapped = jt.vmap(function, (0, None, None), chunk_size=chunk_size)
        return compiler(mapped)(x, x, shared), x, shared

    assert_close(outcome(2), outcome(None))
