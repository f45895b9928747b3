import contextlib
import sys

import jax
import numpy as np
import pytest

import jtransforms as jt
import jtransforms.nn.functional as F
from support import assert_close, normal

X = np.float32([[0, 1], [4, 9]])
WAYS = {
    "eager": lambda f: f,
    "jit": jt.jit,
    "vmap": jt.vmap,
    "jit of vmap": lambda f: jt.jit(jt.vmap(f)),
    "scan": lambda f: lambda x: jt.scan(lambda c, row: (c, f(row)), jt.zeros(()), x)[1],
    "ragged": lambda f: (
        lambda x: jt.vmap(f)(jt.nested.as_nested_tensor([x[0], x[1, :1]], layout=jt.jagged))
    ),
}
each_way = pytest.mark.parametrize("way", WAYS)


def line_of(function, ahead):
    return f"{__file__}:{function.__code__.co_firstlineno + ahead}"


@each_way
def test_the_line_that_makes_a_nan_is_named(way):
    def function(x):
        y = x.exp() - 2
        return y.log_().sum() * 2

    run = WAYS[way](function)
    assert run(jt.tensor(X)).isnan().any()
    with pytest.raises(RuntimeError) as caught, jt.autograd.detect_anomaly():
        run(jt.tensor(X))
    assert str(caught.value) == f"log_ at {line_of(function, 2)} made a NaN"
    assert not jt.is_anomaly_enabled()


@each_way
def test_the_line_whose_gradient_is_a_nan_is_named(way):
    def function(x):
        root = x.sqrt()
        return (root * 0).sum()

    run = WAYS[way](function)
    for differentiate in (
        jt.grad(lambda x: run(x).sum()),
        lambda x: run(x.requires_grad_()).sum().backward(),
    ):
        with pytest.raises(RuntimeError) as caught, jt.autograd.set_detect_anomaly(True):
            differentiate(jt.tensor(X))
        assert str(caught.value) == f"the backward of sqrt at {line_of(function, 1)} made a NaN"


@each_way
def test_nans_that_are_given_and_clean_code_pass(way):
    def function(x):
        holes = x.masked_fill(x > 5, np.nan) + 1
        return holes.nansum() + F.softmax(x.masked_fill(x > 5, -np.inf), -1).square().sum()

    run = jt.grad_and_value(lambda x: WAYS[way](function)(x).sum())
    want = run(jt.tensor(X))
    with jt.autograd.detect_anomaly():
        assert_close(run(jt.tensor(X)), want)


def test_a_custom_backward_is_watched():
    class Broken(jt.autograd.Function):
        forward = staticmethod(lambda ctx, x: x.clone())
        backward = staticmethod(lambda ctx, g: jt.full_like(g, np.nan))

    loss = lambda x: Broken.apply(x).sum()
    with pytest.raises(RuntimeError, match=line_of(loss, 0)), jt.autograd.detect_anomaly():
        jt.grad(loss)(jt.ones(2))


def test_compilation_can_be_turned_off():
    seen = []

    def count_down(n):
        seen.append(jt.debug_unwrap(n).tolist())
        return jt.cond(n > 0, lambda: n - 1, lambda: n + 0)

    loop = jt.jit(lambda n: jt.while_loop(lambda n: n > 0, count_down, (n,))[0], fullgraph=True)
    with jax.disable_jit():
        assert loop(jt.tensor(2)).item() == 0
        assert jt.vmap(loop)(jt.tensor([1, 2])).tolist() == [0, 0]
        jt.scan(lambda n, _: (count_down(n), None), jt.tensor(7), length=2)
    assert seen == [2, 1, [1, 2], [0, 1], 7, 6]


def test_a_compiled_function_is_entered_again_with_compilation_off():
    function, entered = jt.jit(lambda x: x + 1), []
    for _ in range(3):
        function(jt.ones(1))
    sys.setprofile(lambda frame, *_: entered.append(frame.f_code))
    try:
        with jax.disable_jit():
            function(jt.ones(1))
    finally:
        sys.setprofile(None)
    assert function.__wrapped__.__wrapped__.__code__ in entered


@pytest.mark.parametrize("way", [way for way in WAYS if way != "ragged"])
@pytest.mark.parametrize("outer", [lambda f: f, jt.grad], ids=["value", "grad"])
def test_jax_prints_our_tensors_once_a_call(way, outer, capsys):
    large = jt.zeros(2**16)

    def function(x):
        jax.debug.print("x is {x}", x=x * 2)
        return x.sum()

    inner = outer(lambda x: WAYS[way](function)(x).sum())
    run = jt.jit(lambda x: (large.add_(1), inner(x))) if "jit" in way else inner
    for shift in range(3):
        run(jt.tensor(X + shift))
        jax.effects_barrier()
        text = capsys.readouterr().out
        assert text.count("x is") == (2 if way == "scan" else 1)
        assert f"{8 + 2 * shift}., {18 + 2 * shift}." in text


def test_jax_formats_a_number(capsys):
    jt.jit(jt.grad(lambda x: (jax.debug.print("{:.2f}", x.sum()), x.sum())[1]))(jt.tensor(X))
    jax.effects_barrier()
    assert capsys.readouterr().out == "14.00\n"


def everyday_code():
    """Return results from each part of the library."""
    jt.manual_seed(0)
    x, buffer = jt.tensor(normal(3, 4, 8)), jt.zeros(2**14)

    def step(x, n):
        buffer[n : n + 2].add_(x.detach().sum())
        kept = F.dropout(x)[x > 0]
        total = jt.scan(lambda c, row: (c * row.mean() + 1, None), jt.ones(()), x)[0]
        total = jt.while_loop(lambda t: t < 9, lambda t: (t * t + 2,), (total,))[0]
        return (kept.mean() if x.sum() > 0 else kept.std()) + total * jt.arange(3)[1]

    jagged = jt.nested.as_nested_tensor([x[0], x[1, :2]], layout=jt.jagged)
    heads = jagged.unflatten(-1, (2, 4)).transpose(1, 2)
    image = lambda x: F.max_pool2d(F.conv2d(x[None, None], jt.ones(2, 1, 2, 2)), 2).sum()
    return (
        jt.jit(jt.grad(step))(x, 3),
        buffer,
        F.scaled_dot_product_attention(heads, heads, heads).values(),
        jt.vmap(jt.grad(lambda row: F.layer_norm(row, (8,)).cumsum(0).sin().sum()))(
            jagged
        ).values(),
        jt.jit(jt.vmap(jt.grad(image)))(x),
        F.cross_entropy(x[0] + x[0, 0].int(), jt.tensor([0, 1, 2, 3])),
        jt.func.laplacian(lambda x: jt.linalg.norm(x.tanh()))(x[0]),
        jax.jit(jax.grad(lambda x: (jt.as_tensor(x) * jt.arange(8)).sum().jax()))(x.jax()),
    )


def test_jaxs_strict_settings_change_nothing():
    strict = [
        jax.numpy_rank_promotion("raise"),
        jax.numpy_dtype_promotion("strict"),
        jax.checking_leaks(),
    ]
    with contextlib.ExitStack() as stack:
        list(map(stack.enter_context, strict))
        got = everyday_code()
        assert jax.numpy_rank_promotion.value == "raise"
    with jax.disable_jit():
        stepwise = everyday_code()
    assert_close((got, stepwise), [everyday_code()] * 2)


def test_a_profile_can_show_named_scopes():
    def function(x):
        with jax.named_scope("encoder"):
            return x.sin()

    assert "encoder/sin" in jax.jit(jt.jit(function)).lower(jt.ones(2)).as_text(debug_info=True)
