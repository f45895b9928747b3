import collections
import traceback

import jax
import numpy as np
import pytest

import jtransforms as jt
from support import assert_close, normal


def test_pytree_dims_negative_dims_and_shared_results():
    Pair = collections.namedtuple("Pair", "a b")
    a, b = normal(3, 2), normal(2, 3)

    def f(inputs, shared, *, scale):
        return Pair(inputs["a"] * inputs["b"] * scale, shared + 1), jt.ones(2)

    mapped = jt.vmap(f, ({"b": -1, "a": 0}, None), (Pair(-1, None), 0))
    got = mapped({"a": jt.tensor(a), "b": b}, jt.zeros(()), scale=2)
    assert_close(got, (2 * a.T * b, np.ones(()), np.ones((3, 2))))
    got[1][0].zero_()
    assert got[1].sum().item() == 4


def test_writes_reach_the_caller_and_results_alias_it():
    x = jt.tensor(array := normal(2, 3, 4))
    result = jt.vmap(jt.vmap(lambda v: v[1:].mul_(2), in_dims=1), in_dims=1, out_dims=2)(x)
    result.add_(1)
    array[1:] = array[1:] * 2 + 1
    assert_close((x, result), (array, array[1:].transpose(2, 0, 1)))


def test_per_example_starts_read_and_write():
    x = jt.zeros(2, 4)
    jt.vmap(lambda v, i: v.narrow(0, i, 2).add_(i + 5))(x, jt.tensor([0, -2]))
    assert x.tolist() == [[5, 5, 0, 0], [0, 0, 3, 3]]
    with pytest.raises(IndexError, match=r"start \(3\)"):
        jt.vmap(lambda v, i: v.narrow(0, i, 2))(x, jt.tensor([0, 3]))


def test_as_strided_counts_from_each_example():
    x = jt.arange(8.0).view(2, 4)
    jt.vmap(lambda v, i: v[i].as_strided((2,), (2,)).neg_())(x, jt.tensor([1, 0]))
    assert x.tolist() == [[0, -1, 2, -3], [-4, 5, -6, 7]]


def test_examples_that_overlap_cannot_be_written():
    x = jt.zeros(3)
    with pytest.raises(RuntimeError, match="overlap"):
        jt.vmap(lambda v: v.add_(1))(x.unfold(0, 2, 1))
    jt.vmap(lambda v: v[0].add_(1))(x.unfold(0, 2, 1))
    assert x.tolist() == [1, 1, 0]


def test_an_empty_batch():
    assert jt.vmap(jt.grad(lambda v: (v.view(2, -1).t() @ v[:2]).sum()))(jt.ones(0, 6)).shape == (
        0,
        6,
    )


@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (lambda x: jt.vmap(jt.add)(x, x.t()), ValueError, r"5 \(dim 0 of \(5, 2\)\), 2 "),
        (lambda x: jt.vmap(jt.sin, (0, 0))(x), ValueError, r"structure is \(\*,\)"),
        (lambda x: jt.vmap(jt.sin, 2)(x), ValueError, r"shape \(5, 2\).*None"),
        (lambda x: jt.vmap(jt.add)(x, 1), ValueError, "type int"),
        (lambda x: jt.vmap(jt.sin, 0, None)(x), ValueError, "cannot be None"),
        (lambda x: jt.vmap(jt.sin, 0, 2)(x), IndexError, r"shape \(2,\)"),
        (lambda x: jt.vmap(lambda v: v + jt.ones(5))(x), RuntimeError, r"\(2,\) and \(5,\)"),
        (lambda x: jt.vmap(lambda v: v.sum(1))(x), IndexError, r"\[-1, 0\]"),
        (lambda x: jt.vmap(jt.linalg.inv)(x[:2]), RuntimeError, r"\(2,\)"),
        (
            lambda x: jt.vmap(lambda v: v[0].item())(x.cumsum(0)),
            RuntimeError,
            r"item.*Keep it as a tensor",
        ),
        (lambda x: jt.vmap(lambda v: v if v[0] else -v)(x.tril(-1)), RuntimeError, r"jt\.cond"),
        (lambda x: jt.vmap(lambda v: x[0].copy_(v))(x * 2), RuntimeError, r"\(2,\).*in_dims=0"),
        (lambda x: jt.vmap(np.asarray)(x), RuntimeError, "call_jax"),
    ],
)
def test_bad_input_is_named_in_logical_shapes(call, error, message):
    x = jt.ones(5, 2)
    with pytest.raises(error, match=message):
        call(x)
    assert x.sum().item() == 10


def test_a_traceback_ends_in_the_users_line():
    with pytest.raises(RuntimeError) as caught:
        jt.jit(jt.vmap(jt.grad(lambda v: v @ jt.ones(3))))(jt.ones(4, 2))
    frames = traceback.extract_tb(caught.tb)
    assert frames[-1].filename == __file__
    assert len(frames) <= 3


@pytest.mark.parametrize("keep", [lambda v: v, lambda v: v * 2])
def test_an_escaped_tensor_raises_also_in_a_later_vmap(keep):
    kept = []
    jt.vmap(lambda v: kept.append(keep(v)) or v)(jt.ones(2))
    for use in (lambda: kept[0] + 1, lambda: jt.vmap(lambda v: v + kept[0])(jt.ones(2))):
        with pytest.raises(RuntimeError, match="escaped from vmap"):
            use()


@pytest.mark.parametrize("compiled", [False, True])
@pytest.mark.parametrize("randomness", ["same", "different"])
def test_chunks_change_nothing(compiled, randomness):
    def run(chunk_size):
        jt.manual_seed(0)
        x, calls = jt.tensor(normal(2, 7)), jt.zeros(())
        f = lambda v: (v.mul_(2).sum() + jt.rand(3) * calls.add_(1), calls * 1)
        mapped = jt.vmap(f, 1, (1, None), randomness, chunk_size=chunk_size)
        return (jt.jit(mapped) if compiled else mapped)(x), x, calls, jt.rand(1)

    assert_close(run(3), run(None))


def test_chunks_bound_memory_and_trace_the_body_twice():
    traces = []

    def loss(w, x):
        traces.append(1)
        return (x[:, None] * w).sin().sum()

    f = jt.jit(jt.grad(lambda w, xs: jt.vmap(jt.grad(loss), (None, 0), chunk_size=4)(w, xs).sum()))
    w, xs = normal(5), normal(42, 3)
    want = -(np.sin(xs[..., None] * w) * xs[..., None] ** 2).sum((0, 1))
    assert_close(f(jt.tensor(w), jt.tensor(xs)), want, 1e-4)
    assert len(traces) == 2
    forward = jt.jit(jt.vmap(loss, (None, 0), chunk_size=4))
    program = str(jax.make_jaxpr(forward)(jt.tensor(w), jt.tensor(xs)))
    assert "[4,3,5]" in program
    assert "[42,3,5]" not in program
