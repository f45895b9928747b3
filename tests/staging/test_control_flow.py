import jax
import numpy as np
import pytest

import jtransforms as jt
from jtransforms.utils.checkpoint import checkpoint
from support import assert_close, normal


def python_scan(step, carry, xs):
    ys = []
    for x in xs:
        carry, y = step(carry, x)
        ys.append(y)
    return carry, jt.stack(ys)


def python_cond(pred, true_fn, false_fn, operands=()):
    return (true_fn if pred else false_fn)(*operands)


def python_while(test, body, carried):
    while test(*carried):
        carried = body(*carried)
    return carried


def looped(function, in_dims):
    assert in_dims == (None, 0)
    return lambda w, xs: jt.stack([function(w, x) for x in xs])


def tangent(function):
    return lambda w, x: jt.jvp(function, (w, x), (w.cos(), x.sin()))[1]


def total(function):
    return lambda *args: function(*args).sin().sum()


# Each takes a function of (w, x) and a vmap, and gives a function of (w, xs).
NESTS = {
    "plain": lambda f, vmap: lambda w, xs: f(w, xs[0]),
    "vmap": lambda f, vmap: vmap(f, (None, 0)),
    "vmap-grad": lambda f, vmap: vmap(jt.grad(f), (None, 0)),
    "grad-vmap": lambda f, vmap: jt.grad(total(vmap(f, (None, 0)))),
    "vmap-jvp": lambda f, vmap: vmap(tangent(f), (None, 0)),
    "jvp-grad": lambda f, vmap: lambda w, xs: tangent(jt.grad(f))(w, xs[1]),
    "grad-grad": lambda f, vmap: lambda w, xs: jt.grad(total(jt.grad(f, 1)))(w, xs[1]),
    "grad-jit": lambda f, vmap: (
        lambda w, xs: jt.grad(jt.jit(f) if vmap is jt.vmap else f)(w, xs[1])
    ),
}


def data():
    xs = normal(2, 4, 3)
    xs[0] -= 1
    xs[1] += 1
    return jt.tensor(normal(3, 3)), jt.tensor(xs)


def check_nest(nest, build, ours, plain):
    want = NESTS[nest](build(plain), looped)(*data())
    assert np.isfinite(want.numpy()).all()
    function = NESTS[nest](build(ours), jt.vmap)
    assert_close(
        (function if nest in ("vmap", "grad-jit") else jt.jit(function))(*data()), want, 1e-4
    )


def recurrent(scan):
    def function(w, x):
        log = jt.zeros(2, 3)

        def step(h, row):
            h = (h @ w.t() + row).tanh()
            log[1].add_(h * h)
            return h, h * row

        h, ys = scan(step, jt.zeros(3), x)
        return h.sum() + ys.cos().sum() + log.prod(1).sum()

    return function


def branching(cond):
    def function(w, x):
        out = jt.ones(3)

        def positive(s):
            out[1:].mul_(w[0, 1:] * s)
            return (s * w.square()).sqrt().sum()

        return cond(x.sum() > 0, positive, lambda s: s * 3, (x.sum(),)) + out.square().sum()

    return function


def doubling(while_loop):
    def function(w, x):
        steps = jt.zeros(2)

        def body(u, n):
            steps[1] += u
            return u * (2 + w[0, 0].square()) + u.sin(), n + 1

        u, n = while_loop(lambda u, n: u < 40, body, (x[0, 0].exp(), 0))
        return u + n + steps[1]

    return function


def layered(call):
    def function(w, x):
        calls = jt.zeros(())
        for weight in (w, w.t()):
            x = call(lambda u: (u @ weight * calls.add_(1)).tanh(), x)  # noqa: B023
        return x.sum() * calls

    return function


@pytest.mark.parametrize("nest", NESTS)
@pytest.mark.sweep
def test_scan_matches_a_python_loop(nest):
    check_nest(nest, recurrent, jt.scan, python_scan)


@pytest.mark.parametrize("nest", NESTS)
def test_cond_matches_a_python_if_and_keeps_the_other_branch_nan_out(nest):
    check_nest(nest, branching, jt.cond, python_cond)


@pytest.mark.parametrize("nest", NESTS)
@pytest.mark.sweep
def test_while_loop_matches_a_python_loop(nest):
    check_nest(nest, doubling, jt.while_loop, python_while)


@pytest.mark.parametrize("nest", ["vmap-grad", "grad-vmap", "jvp-grad", "grad-grad", "grad-jit"])
def test_checkpoint_keeps_values_gradients_and_writes(nest):
    check_nest(nest, layered, checkpoint, lambda f, x: f(x))


def test_shared_predicate_with_batched_and_tracked_branches():
    def function(cond, flag, w, x):
        return cond(flag, lambda: w.sum(), lambda: (w @ x[0]).exp().sum())

    mapped = jt.jit(jt.vmap(jt.grad(function, 2), (None, None, None, 0)))
    w, xs = data()
    for flag in (True, False):
        want = [jt.grad(function, 2)(python_cond, flag, w, x) for x in xs]
        assert_close(mapped(jt.cond, jt.tensor(flag), w, xs), jt.stack(want))


def wander(while_loop, w, count):
    def body(u, n):
        return (u * w).sin() * 0.02 + u * 0.99 + jt.rand(u.shape, dtype=u.dtype) / 100, n + 1

    return while_loop(lambda u, n: n < count, body, (w.cos(), 0))[0].square().sum()


# A carry of 2**15 elements gets 16 slots, which 200 steps fill three times over.
@pytest.mark.parametrize(("size", "counts"), [(2, (0, 1, 2, 300)), (2**15, (17, 200))])
@pytest.mark.sweep
def test_reverse_mode_through_while_loop_repeats_its_draws(size, counts):
    w, step = jt.tensor(normal(size, dtype=np.float64)), jt.grad(wander, 1)
    compiled = jt.jit(step)
    for count in counts:
        jt.manual_seed(0)
        want = step(python_while, w, count), jt.rand(1)
        jt.manual_seed(0)
        assert_close((compiled(jt.while_loop, w, jt.tensor(count)), jt.rand(1)), want, 1e-10)


def test_a_while_loop_inside_other_loops_and_backward():
    def function(scan, while_loop, w):
        def step(total, x):
            return while_loop(lambda u: u < 9, lambda u: (u * w + x,), (total.sin() + 2,))[0], None

        return scan(step, w * 1, jt.arange(3.0))[0]

    w = jt.tensor(1.3, requires_grad=True)
    want = jt.grad(function, 2)(
        lambda f, c, xs: python_scan(lambda *a: (f(*a)[0],) * 2, c, xs), python_while, w.detach()
    )
    jt.jit(lambda: function(jt.scan, jt.while_loop, w).backward())()
    assert_close(w.grad, want, 1e-4)


def test_bodies_compile_to_one_loop_or_branch():
    w, xs = data()
    scanned = str(jax.make_jaxpr(jt.jit(recurrent(jt.scan)))(w, xs[0]))
    assert (scanned.count("scan["), scanned.count("tanh")) == (1, 1)
    assert str(jax.make_jaxpr(jt.jit(branching(jt.cond)))(w, xs[0])).count("cond[") == 1


def test_scan_does_not_keep_a_weight_for_every_step():
    def loss(w, xs):
        return jt.scan(lambda h, x: ((h @ w.t() + x).tanh(), None), xs[0], xs)[0].sum()

    assert "[50,7,7]" not in str(
        jax.make_jaxpr(jt.jit(jt.grad(loss)))(jt.ones(7, 7), jt.ones(50, 7))
    )


def test_scan_in_reverse_along_a_dimension_with_writes_to_its_input():
    x = jt.tensor(array := normal(2, 5))
    step = lambda c, v: (c + v.mul_(2), {"sum": c + v})
    last, ys = jt.scan(step, jt.zeros(2), x, dim=1, reverse=True)
    sums = np.cumsum(2 * array[:, ::-1], 1)[:, ::-1]
    assert_close((x, last, ys), (2 * array, sums[:, 0], sums.T))


def test_per_example_branch_writes_only_its_own_examples():
    x = jt.tensor([[1.0, 2, 3], [-1, 2, 3]])
    jt.vmap(lambda v: jt.cond(v[0] > 0, lambda: v[1].neg_(), lambda: v[2].zero_()))(x)
    assert x.tolist() == [[1, -2, 3], [-1, 2, 0]]
    shared = jt.zeros(())
    with pytest.raises(RuntimeError, match="share"):
        jt.vmap(lambda v: jt.cond(v[0] > 0, lambda: shared.add_(1), lambda: shared))(x)


@pytest.mark.parametrize("compiled", [False, True])
def test_an_index_is_checked_only_in_the_branch_taken(compiled):
    table = jt.tensor([5.0, 6.0])
    look_up = jt.vmap(lambda i: jt.cond(i < 3, lambda: table[i], lambda: jt.zeros(())))
    look_up = jt.jit(look_up) if compiled else look_up
    assert look_up(jt.tensor([1, 9])).tolist() == [6, 0]
    with pytest.raises(IndexError, match="index 2 "):
        look_up(jt.tensor([2, 9]))


@pytest.mark.parametrize("compiled", [False, True])
def test_a_bad_index_in_a_loop_raises_and_drops_later_writes(compiled):
    def function(out, picks):
        return jt.scan(lambda c, i: (c + out[i].add_(1), None), jt.zeros(()), picks)[0]

    out = jt.zeros(3)
    with pytest.raises(IndexError, match="index 7 "):
        (jt.jit(function) if compiled else function)(out, jt.tensor([0, 7, 1]))
    assert out.tolist() == [1, 0, 0]


def test_a_loop_draws_what_a_python_loop_draws():
    step = lambda c, x: (c, jt.rand(2))
    jt.manual_seed(3)
    want = python_scan(step, None, jt.zeros(3))[1], jt.rand(1)
    jt.manual_seed(3)
    assert_close((jt.scan(step, None, length=3)[1], jt.rand(1)), want, 0)


def test_mismatched_results_are_named():
    with pytest.raises(RuntimeError, match=r"float32\[2\] and float32\[3\]"):
        jt.scan(lambda c, x: (jt.zeros(3), None), jt.zeros(2), length=1)
    with pytest.raises(RuntimeError, match="one structure"):
        jt.jit(lambda p: jt.cond(p, lambda: p, lambda: (p, p)), fullgraph=True)(jt.tensor(True))


def test_checkpoint_recomputes_with_the_same_draws():
    dropped = lambda u: jt.nn.functional.dropout(u, 0.5).exp()
    loss = lambda x: checkpoint(dropped, x, use_reentrant=False).log().sum()
    gradient, value = jt.grad_and_value(loss)(jt.ones(40))
    assert_close(gradient.sum(), value, 1e-4)


def test_checkpoint_runs_its_function_again_behind_a_barrier():
    loss = lambda x: checkpoint(lambda u: u.tanh().exp(), x).sum()
    before, after = str(jax.make_jaxpr(jt.grad(loss))(jt.ones(2))).split("optimization_barrier")
    assert "tanh" in before
    assert "tanh" in after


def test_a_checkpoint_may_capture_a_view_with_a_traced_offset():
    def f(table, index):
        row = table[index]
        return jt.utils.checkpoint.checkpoint(lambda: row.square().sum())

    def scanned(table):
        return jt.scan(lambda total, i: (total + f(table, i), None), 0.0, jt.tensor([1, 1]))[0]

    table = jt.tensor([[1.0], [3.0]])
    slopes = jt.vmap(jt.grad(jt.jit(f)), (None, 0))(table, jt.tensor([0, 1]))
    assert slopes.tolist() == [[[2], [0]], [[0], [6]]]
    assert jt.grad(scanned)(table).tolist() == [[0], [12]]


def test_a_per_example_branch_may_reshape_only_its_own_tensors_in_place():
    def own(m):
        return m[:].t_()[0] + m.clone().t_()[0]

    m, picks = jt.arange(8.0).view(2, 2, 2), jt.tensor([True, False])
    mapped = jt.vmap(lambda m, pick, f: jt.cond(pick, f, lambda m: m[0], (m,)), (0, 0, None))
    assert mapped(m, picks, own).tolist() == [[0, 4], [4, 5]]
    with pytest.raises(RuntimeError, match="only some examples"):
        mapped(m, picks, lambda m: m.t_()[0])
