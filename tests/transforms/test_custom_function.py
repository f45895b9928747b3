import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jtransforms as jt
from jtransforms.autograd import Function
from jtransforms.autograd.function import once_differentiable
from support import assert_close, normal

X, W = normal(3, 2), normal(2)


@pytest.fixture(params=["eager", "jit"])
def compiled(request):
    return jt.jit if request.param == "jit" else lambda f: f


class Exp(Function):
    """Its slope is doubled, so that a test can tell the rule from the true derivative."""

    generate_vmap_rule = True
    forward = staticmethod(lambda x: x.exp())
    backward = staticmethod(lambda ctx, g: 2 * g * ctx.saved_tensors[0])
    jvp = staticmethod(lambda ctx, t: 2 * t * ctx.saved_tensors[0])

    @staticmethod
    def setup_context(ctx, inputs, output):
        ctx.save_for_backward(output)
        ctx.save_for_forward(output)


class Scale(Function):
    """The old style, with a tensor as an attribute, and slopes that are ten times too large."""

    @staticmethod
    def forward(ctx, x, w, label="scale"):
        ctx.save_for_backward(x)
        ctx.kept = {"w": w, "factor": 10}
        return x * w

    @staticmethod
    def backward(ctx, g):
        g = g * ctx.kept["factor"]
        return g * ctx.kept["w"], g * ctx.saved_tensors[0], None


class HostSquare(Function):
    forward = staticmethod(lambda x: jt.tensor(x.numpy() ** 2))
    setup_context = staticmethod(lambda ctx, inputs, output: ctx.save_for_backward(*inputs))
    backward = staticmethod(lambda ctx, g: 2 * g * ctx.saved_tensors[0])
    vmap = staticmethod(lambda info, in_dims, x: (HostSquare.apply(x), in_dims[0]))


@pytest.mark.parametrize("order", ["rrr", "fff", "frf", "rfr"])
def test_rules_hold_to_third_order(order, compiled):
    f = Exp.apply
    for mode in order:
        f = jt.jacrev(f) if mode == "r" else jt.jacfwd(f)
    assert_close(compiled(f)(jt.tensor(0.5)), 8 * np.exp(0.5))


def test_old_style_under_vmap_of_grad(compiled):
    f = compiled(jt.vmap(jt.grad(lambda x, w: Scale.apply(x, w).sum(), (0, 1)), (1, None)))
    assert_close(f(jt.tensor(X.T), jt.tensor(W)), (np.tile(10 * W, (3, 1)), 10 * X))


def test_old_style_under_grad_of_vmap_sums_over_a_shared_input(compiled):
    mapped = compiled(jt.vmap(lambda x, w: Scale.apply(x, w, label="named"), (1, None)))
    f = jt.grad(lambda x, w: mapped(x, w).sum(), (0, 1))
    for scale in (1, 2):  # a cached backward must see the second call's attributes
        got = f(jt.tensor(scale * X.T), jt.tensor(scale * W))
        assert_close(got, (np.tile(10 * scale * W, (3, 1)).T, 10 * scale * X.sum(0)))


def test_jvp_of_vmap(compiled):
    f = lambda x: jt.jvp(jt.vmap(Exp.apply, 1), (x,), (jt.ones_like(x),))[1]
    assert_close(compiled(f)(jt.tensor(X)), 2 * np.exp(X).T)


def test_a_stashed_input_is_differentiable():
    by_x = lambda w: jt.grad(lambda x: Scale.apply(x, w))(jt.tensor(2.0))
    assert jt.grad(by_x)(jt.tensor(3.0)).item() == 10


def test_vmap_method_lets_forward_use_numpy():
    x = jt.tensor(X)
    assert_close(jt.vmap(jt.vmap(HostSquare.apply), 1)(x), X.T**2)
    assert_close(jt.vmap(jt.grad(lambda v: HostSquare.apply(v).sum()))(x), 2 * X)
    assert_close(jt.grad(lambda v: jt.vmap(HostSquare.apply)(v).sum())(x), 2 * X)


def test_jax_grad_honours_backward(compiled):
    exp = jt.functionalize(compiled(lambda x: Exp.apply(x)))
    assert_close(jax.grad(jax.grad(exp))(jnp.array(0.5)), 4 * np.exp(0.5))
    loss = jt.functionalize(lambda w: jt.vmap(lambda x: Scale.apply(x, w))(jt.tensor(X)).sum())
    assert_close(jax.jit(jax.grad(loss))(W), 10 * X.sum(0))
    with pytest.raises(TypeError, match="forward-mode"):
        jax.jvp(exp, (jnp.array(0.5),), (jnp.array(1.0),))


@pytest.mark.parametrize("materialize", [True, False])
def test_several_outputs_and_what_backward_sees(materialize, torch):
    def run(xp):
        seen = []

        class Parts(xp.autograd.Function):
            @staticmethod
            def forward(x, y, log, power=2):
                return x**power, x + y, x.floor(), x.argmax()

            @staticmethod
            def setup_context(ctx, inputs, output):
                ctx.log = seen
                ctx.set_materialize_grads(materialize)
                ctx.mark_non_differentiable(output[2])

            @staticmethod
            def backward(ctx, *gradients):
                ctx.log.append((ctx.needs_input_grad, [g is None for g in gradients]))
                return gradients[0] * 7, None, None, None

        def loss(x):
            square, _, floor, _ = Parts.apply(x, xp.ones(2), "label")
            return (square * floor).sum()

        return xp.func.grad(loss)(xp.tensor([1.5, 2.5])).tolist(), seen

    assert run(jt) == run(torch)


def test_mark_dirty_writes_through_a_view(compiled):
    class Bump(Function):
        @staticmethod
        def forward(ctx, x, calls):
            calls += 1
            ctx.mark_dirty(x)
            return x.add_(1)

        backward = staticmethod(lambda ctx, g: (5 * g, None))

    def loss(x):
        y = x.clone()
        tail = y[1:]
        assert Bump.apply(tail, calls) is tail
        return (y * y).sum()

    calls = jt.zeros(())
    assert compiled(jt.vmap(jt.grad(loss)))(jt.ones(1, 2)).tolist() == [[2, 20]]
    assert calls.item() == 1


def test_tensors_in_a_list_get_gradients():
    class Total(Function):
        forward = staticmethod(lambda ctx, parts: parts[0] + parts[1])
        backward = staticmethod(lambda ctx, g: [2 * g, 3 * g])

    assert_close(jt.grad(Total.apply)([jt.tensor(1.0), jt.tensor(1.0)]), [2.0, 3.0])


def test_no_grad_skips_the_rule():
    f = lambda x: x * jt.no_grad(Exp.apply)(x)
    assert jt.grad(f)(jt.tensor(0.0)).item() == 1


def test_once_differentiable_refuses_a_second_derivative():
    class Square(Function):
        forward = staticmethod(lambda x: x * x)
        setup_context = HostSquare.setup_context

        @staticmethod
        @once_differentiable
        def backward(ctx, g):
            return jt.tensor(2 * g.numpy() * ctx.saved_tensors[0].numpy())

    assert jt.grad(Square.apply)(jt.tensor(3.0)).item() == 6
    with pytest.raises(RuntimeError, match="once_differentiable"):
        jt.grad(jt.grad(Square.apply))(jt.tensor(3.0))


@pytest.mark.parametrize(
    ("rule", "error", "message"),
    [
        (None, NotImplementedError, "must implement backward"),
        (lambda ctx, g: g, RuntimeError, "expected 2, got 1"),
        (lambda ctx, g: (g, g), RuntimeError, "not a tensor"),
        (lambda ctx, g: (g[:1], None), RuntimeError, r"has shape \(1,\)"),
        (lambda ctx, g: (1.0, None), TypeError, "got float"),
    ],
)
def test_a_bad_backward_is_reported(rule, error, message):
    methods = {"forward": lambda ctx, x, n: x * n} | ({"backward": rule} if rule else {})
    bad = type("Bad", (Function,), methods)
    with pytest.raises(error, match=message):
        jt.grad(lambda x: bad.apply(x, 2).sum())(jt.ones(2))


def test_a_write_to_a_saved_input_is_not_silently_lost():
    class Log(Function):
        forward = staticmethod(lambda x, record: x * 1)
        setup_context = HostSquare.setup_context
        backward = staticmethod(lambda ctx, g: (ctx.saved_tensors[1].copy_(g), None))

    with pytest.raises(RuntimeError, match="wrote to a saved input"):
        jt.grad(Log.apply)(jt.ones(()), jt.zeros(()))
