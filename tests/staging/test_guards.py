"""Python's own branches on tensors, under `jit`, `vmap` and control flow."""

import functools

import jax.numpy as jnp
import pytest

import jtransforms as jt
from support import assert_close, compilations, traces

strict = functools.partial(jt.jit, fullgraph=True)


def halving(x):
    steps = 0
    while x.abs().max() > 1:
        x, steps = x / 2, steps + 1
        if steps == 3 and x.sum() < 0:
            break
    return x * steps


def after_a_loop(x):
    total = jt.scan(lambda c, v: (c + v, None), jt.zeros(()), x)[0]
    return x if jt.call_jax(jnp.sin, total).detach() > 0 else -x


FUNCTIONS = {
    "if": lambda x: x.sin() if x.sum() > 0 else x.cos(),
    "and": lambda x: x * bool(x[0] > 0 and not x[1] > 3),
    "while": halving,
    "item": lambda x: x * (x.max().item() ** 2 / 3 + 1) + x.argmax().item(),
    "item branch": lambda x: x[: x.argmax().item() + 1].sum() * (x.sum().item() > 0),
    "nonzero": lambda x: (x > 0).nonzero().sum() * x,
    "after a loop": after_a_loop,
}
INPUTS = [[1.0, 2.0], [-9.0, 1.0], [3.0, 4.0], [1.5, 1.75], [-10.0, 1.0], [3.5, 3.75]]


@pytest.mark.parametrize("name", FUNCTIONS)
def test_each_path_is_compiled_once(name):
    function = FUNCTIONS[name]
    f = strict(function)
    for row in INPUTS:
        assert_close(f(jt.tensor(row)), function(jt.tensor(row)))
    before = traces(f)
    for row in INPUTS:
        assert_close(f(jt.tensor(row)), function(jt.tensor(row)))
    assert traces(f) == before <= (1 if name == "item" else 4)


@pytest.mark.parametrize("nest", [lambda f: strict(jt.grad(f)), lambda f: jt.grad(strict(f))])
def test_gradients_follow_the_path(nest):
    slope = nest(lambda x: x**3 if x > 0 else 2 * x)
    assert [slope(jt.tensor(x)).item() for x in (2.0, -1.0, 3.0, -2.0)] == [12, 2, 27, 2]


@pytest.mark.parametrize("size", [4, 100_000], ids=["small", "donated"])
def test_a_miss_leaves_no_trace(size):
    def run(compiler):
        jt.manual_seed(0)
        buffer, log = jt.zeros(size) + 0, []

        def step(x):
            buffer[0] += 1
            log.append(jt.rand(()))
            buffer[1 if x > 0 else 2] += x
            if buffer[0] % 3 == 0:
                buffer[3] += 1

        f = compiler(step)
        for x in (1.0, -1.0, 2.0, -2.0, -3.0, 3.0, 4.0, -4.0):
            f(jt.tensor(x))
        return buffer, log

    assert_close(run(strict), run(lambda f: f), 0)


def test_a_guarded_write_reuses_its_buffer():
    buffer = jt.zeros(1000, 100)
    write = strict(lambda x: buffer[1 if x > 0 else 2].add_(x).sum())
    for x in (1.0, -1.0, 1.0):
        write(jt.tensor(x))
    address = buffer._storage.value.unsafe_buffer_pointer()
    write(jt.tensor(-1.0)), write(jt.tensor(1.0))
    assert buffer._storage.value.unsafe_buffer_pointer() == address
    assert buffer[:3, 0].tolist() == [0, 3, -2]


def test_a_failed_assert_raises_after_the_writes_before_it():
    count = jt.zeros(())

    @jt.jit
    def checked(x):
        count.add_(1)
        assert x > 0, "must be positive"
        return x.log()

    checked(jt.tensor(1.0))
    with pytest.raises(AssertionError, match="must be positive"):
        checked(jt.tensor(-1.0))
    assert (checked(jt.tensor(1.0)).item(), count.item(), traces(checked)) == (0, 3, 1)


def test_item_leaves_as_a_python_number_and_fails_as_one():
    f = jt.jit(lambda x, n: (1 / x.item(), n.item() * 2**40))
    assert f(jt.tensor(4.0), jt.tensor(3)) == (0.25, 3 * 2**40)
    assert f(jt.tensor(2.0), jt.tensor(2**30)) == (0.5, 2**70)
    with pytest.raises(ZeroDivisionError):
        f(jt.tensor(0.0), jt.tensor(1))


def test_floats_that_python_needs_are_compiled_for_once():
    f = jt.jit(lambda x: float(x) * 2)
    with pytest.warns(UserWarning, match="differ from call to call"):
        assert [f(jt.tensor(x)) for x in (1.0, 2.0, 3.0)] == [2, 4, 6]
    assert traces(f) == 1


def validated(x):
    if (x < 0).any():
        raise ValueError("negative")
    return x.sqrt() * x[0].long().item() if x.sum() else x


@pytest.mark.parametrize("compiler", [lambda f: f, jt.jit], ids=["eager", "jit"])
def test_under_vmap_python_may_look_at_what_all_examples_agree_on(compiler):
    f = compiler(jt.vmap(validated))
    assert f(jt.tensor([[4.0, 1], [4, 9]])).tolist() == [[8, 4], [8, 12]]
    with pytest.raises(ValueError, match="negative"):
        f(jt.tensor([[4.0, 1], [4, -9]]))
    with pytest.raises(RuntimeError, match=r"differ between the examples.*jt\.cond.*jt\.where"):
        f(jt.tensor([[4.0, 1], [1, 9]]))
    with pytest.raises(RuntimeError, match=r"jt\.cond"):
        f(jt.tensor([[0.0, 1], [0, 0]]))


def test_an_error_that_only_some_examples_reach_cannot_be_caught_for_all():
    def forgiving(x):
        try:
            return validated(x)
        except ValueError:
            return x * 0

    with pytest.raises(RuntimeError, match="differ between the examples"):
        jt.vmap(forgiving)(jt.tensor([[4.0, 1], [4, -9]]))


def test_only_the_examples_in_a_branch_must_agree():
    f = jt.vmap(lambda x: jt.cond(x[0] > 0, validated, jt.neg, (x,)))
    assert f(jt.tensor([[-1.0, -1], [4, 9]])).tolist() == [[1, 1], [8, 12]]


@pytest.mark.parametrize("compiler", [lambda f: f, strict], ids=["eager", "jit"])
def test_a_body_that_branches_runs_as_python(compiler):
    def function(xs):
        seen = jt.zeros(())
        step = lambda c, x: (c + x.mul_(2) if x > 0 else c + seen.add_(1), c)
        last, ys = jt.scan(step, 0.0, xs, reverse=True)
        (n,) = jt.while_loop(
            lambda n: n > 1, lambda n: 3 * n + 1 if n % 2 else n // 2, (last.long(),)
        )
        return ys, seen, jt.cond(n > 0, lambda: last if last > 0 else -last, lambda: last * 0)

    xs = jt.tensor([1.0, -1, 2])
    assert_close(
        (*compiler(function)(xs), xs), (jt.tensor([5.0, 4, 0]), 1, 7, jt.tensor([2.0, -1, 4]))
    )


def test_uncompiled_loops_reuse_their_programs():
    def run(w, scale):
        total = jt.scan(lambda c, x: ((c * w + x).relu() * scale, None), w, jt.ones(3))[0]
        return jt.while_loop(lambda u: u < 100, lambda u: u * w, (total,))[0].item()

    assert run(jt.tensor(2.0), 1.0) == 184
    with compilations() as count:
        assert run(jt.tensor(3.0), 1.0) == 282
    assert not count and run(jt.tensor(2.0), 2.0) == 170
