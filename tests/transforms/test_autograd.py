"""`.backward()` and its relatives: each program runs on PyTorch too, and must give the same."""

import copy
import gc
import importlib
import pickle
import weakref

import jax.numpy as jnp
import pytest

import jtransforms as jt
from support import assert_close, normal, traces

PROGRAMS = {}


def program(function):
    PROGRAMS[function.__name__] = function
    return function


def leaf(xp, *shape, seed=0):
    return xp.tensor(normal(*shape, seed=seed), requires_grad=True)


def compiled(xp, function):
    return jt.jit(function, fullgraph=True) if xp is jt else function


@program
def accumulates_in_place(xp):
    w, seen = leaf(xp, 3), []
    for k in (1, 2):
        (w * k).sin().backward(xp.ones(3) * k)
        seen.append(w.grad)
    w.grad = None
    (w + w).sum().backward()
    return seen, w.grad, xp.tensor([seen[0] is seen[1], w.is_leaf, (w * 1).is_leaf, w[0].is_leaf])


@program
def gradients_do_not_alias(xp):
    a, b, seed = leaf(xp, 2), leaf(xp, 2, seed=1), xp.ones(2)
    (a + b).backward(seed)
    a.grad.mul_(5)
    return a.grad, b.grad, seed


@program
def views_and_writes(xp):
    w, out = leaf(xp, 2, 3), xp.zeros(3, 3)
    frozen = out.detach()
    out[:2] = w
    out.t()[1:].mul_(w[0, 0])
    (out.square().sum() + (frozen[0] * w[1]).sum()).backward()
    with xp.no_grad():
        w -= 0.1 * w.grad
        row = w[0]
    w.data.mul_(2)
    return w, w.grad, xp.tensor([w.is_leaf, out.requires_grad, frozen.requires_grad]), row


@program
def a_leaf_may_be_a_view_or_an_alias(xp):
    base = xp.tensor(normal(3, 2))
    part, alias, repeated = base[1:].t(), base.detach(), base[0].expand(2, 2)
    for x in (part, alias, repeated):
        x.requires_grad_().square().sum().backward()
    return part.grad, alias.grad, repeated.grad, xp.tensor(base.requires_grad)


@program
def hooks_and_retained_gradients(xp):
    w, seen = leaf(xp, 4), []
    hidden = w * 2
    square = hidden.view(2, 2)
    square.retain_grad(), hidden.retain_grad()
    square.register_hook(lambda g: g * 10)
    square.register_hook(lambda g: seen.append(g.clone())).remove()
    w.register_hook(lambda g: g + 1)
    w.register_post_accumulate_grad_hook(lambda p: seen.append(p.grad.clone()))
    (square.t()[0].sin().sum() + square.sum() + hidden[0]).backward()
    return w.grad, square.grad, hidden.grad, seen


@program
def by_a_view_afterwards(xp):
    w = leaf(xp, 4)
    view = w.exp().view(2, 2)
    return xp.autograd.grad(view[0].prod() + view.sum() + view._base.sum(), [view, w])


@program
def chosen_inputs(xp):
    a, b = leaf(xp, 2), leaf(xp, 2, seed=1)
    left, right = a.sin(), b.cos()
    (left * right).sum().backward(inputs=[a, left])
    right.sum().backward()  # which was not needed, and so was not freed
    unused = xp.autograd.grad(a.sum(), [a, b], allow_unused=True)
    rows = xp.autograd.grad(a.exp(), a, xp.eye(2), is_grads_batched=True)
    return a.grad, b.grad, left.grad, unused, rows


@program
def third_order(xp):
    x = leaf(xp, 3)
    y = (x.tanh() @ x) * x.softmax(0)[0]
    for _ in range(2):
        y = xp.autograd.grad(y, x, create_graph=True)[0].square().sum()
    y.backward()
    return x.grad


@program
def second_order_through_a_custom_function(xp):
    class Cube(xp.autograd.Function):
        @staticmethod
        def forward(ctx, x):
            ctx.save_for_backward(x, y := x**3)
            return y

        @staticmethod
        def backward(ctx, g):
            x, y = ctx.saved_tensors
            return 3 * g * y / x

    x = leaf(xp, 3)
    xp.autograd.grad(Cube.apply(x).sum(), x, create_graph=True)[0].sum().backward()
    return x.grad


def second_order(xp, function, *inputs):
    slopes = xp.autograd.grad(function(*inputs).sin().sum(), inputs, create_graph=True)
    sum(slope.square().sum() for slope in slopes).backward()
    return slopes, [x.grad for x in inputs]


@program
def around_jit(xp):
    w = leaf(xp, 3, 3)
    f = compiled(xp, lambda x: (x @ w.t()).tanh() * x.detach())
    results = [second_order(xp, f, leaf(xp, 3, seed=seed)) for seed in range(3)]
    assert xp is not jt or traces(f) <= 2
    return results, w.grad


@program
def around_scan_and_cond(xp):
    def recur(w, xs):
        step = lambda h, x: ((h @ w.t().exp() + x).tanh(), h * x)
        if xp is jt:
            last, ys = jt.scan(step, xs[0], xs)
            return jt.jit(jt.cond)(last.sum() > -9, lambda: last.exp() * ys.sum(0), lambda: last)
        h, total = xs[0], 0
        for x in xs:
            h, y = step(h, x)
            total = total + y
        return h.exp() * total

    return second_order(xp, recur, leaf(xp, 2, 2), leaf(xp, 3, 2))


@program
def around_vmap_and_grad(xp):
    f = lambda w, xs: xp.vmap(xp.func.grad(lambda x: (w @ x).sin().sum()))(xs)
    return second_order(xp, f, leaf(xp, 2, 2), leaf(xp, 3, 2))


@program
def around_checkpoint_call_jax_and_while_loop(xp):
    checkpoint = importlib.import_module(f"{xp.__name__}.utils.checkpoint").checkpoint
    w, x = leaf(xp, 2), leaf(xp, 2, seed=1)
    y = checkpoint(lambda u: (u * w).tanh(), x, use_reentrant=False)
    y = jt.call_jax(jnp.exp, y) if xp is jt else y.exp()
    if xp is jt:
        (y,) = jt.while_loop(lambda u: u.sum() < 20, lambda u: u * 2 + w.square(), (y,))
    while y.sum() < 20:
        y = y * 2 + w.square()
    y.sum().backward()
    return w.grad, x.grad


@program
def inside_jit(xp):
    w, losses = leaf(xp, 3), []

    def step(b, x):
        x = x.clone().requires_grad_()
        (speed,) = xp.autograd.grad((w * x + b).tanh().sum(), x, create_graph=True)
        loss = speed.square().sum()
        loss.backward()
        with xp.no_grad():
            for p in (w, b):
                p -= 0.1 * p.grad
            w.grad = None
        return loss

    f, biases = compiled(xp, step), [leaf(xp, 3, seed=1), leaf(xp, 3, seed=2)]
    for seed in range(6):
        losses.append(f(biases[seed % 2], xp.tensor(normal(3, seed=seed))))
    assert xp is not jt or traces(f) == 2
    return (
        losses,
        w,
        biases,
        [b.grad for b in biases],
        xp.tensor([w.is_leaf, losses[0].requires_grad]),
    )


@program
def an_argument_becomes_a_leaf_in_jit(xp):
    f = compiled(xp, lambda x: x.requires_grad_().square().sum())
    xs = [xp.tensor(normal(2, seed=seed)) for seed in range(2)]
    for x in xs:
        f(x).backward()
    return [x.grad for x in xs]


@program
def inside_vmap(xp):
    w, xs = leaf(xp, 2), xp.tensor(normal(3, 2))
    tracked = xs.clone().requires_grad_()
    mapping = jt.vmap if xp is jt else lambda f: lambda xs: xp.stack([f(x) for x in xs])
    own = lambda x: xp.autograd.grad((x.requires_grad_() * w).sin().sum(), x, create_graph=True)[0]
    shared = lambda x: xp.autograd.grad((x * w).sin().sum(), w)[0]
    results = [mapping(f)(x) for f, x in ((own, xs), (own, tracked), (shared, xs))]
    results[0].sum().backward()
    mapping(lambda x: (x * w).exp().sum().backward() or x)(xs)
    return results, w.grad


@program
def a_hook_in_vmap_sees_one_example(xp):
    def f(x):
        hidden = x * 2
        hidden.register_hook(lambda g: g / g.norm())
        return hidden.square()

    xs = leaf(xp, 3, 2)
    (jt.vmap(f)(xs) if xp is jt else xp.stack([f(x) for x in xs])).sum().backward()
    return xs.grad


@program
def inside_scan(xp):
    w = leaf(xp, 2)

    def step(x, _):
        x = x.detach().requires_grad_()
        return x - 0.1 * xp.autograd.grad((x * w).cos().sum(), x, create_graph=True)[0], None

    x = xp.ones(2)
    x = jt.scan(step, x, length=2)[0] if xp is jt else step(step(x, None)[0], None)[0]
    x.sum().backward()
    return x, w.grad


@program
def nested_tensors(xp):
    parts = [xp.tensor(normal(n, 2)) for n in (2, 3)]
    x, w = xp.nested.nested_tensor(parts, layout=xp.jagged, requires_grad=True), leaf(xp, 2)
    (x.sin() * w).values().sum().backward()
    return list(x.grad.unbind()), w.grad, xp.tensor(x.is_leaf)


@program
def copies_and_pickles(xp):
    w = leaf(xp, 2)
    w.decay = 0.5
    w.square().sum().backward()
    twins = copy.deepcopy(w), pickle.loads(pickle.dumps(w))
    for twin in twins:
        (twin * twin.decay).sum().backward()
    return w.grad, [twin.grad for twin in twins]


@program
def dual_tensors(xp):
    ad, w = xp.autograd.forward_ad, leaf(xp, 2)
    out = xp.zeros(3)
    with ad.dual_level():
        out[1:] = (ad.make_dual(xp.ones(2), xp.arange(2.0)) * w).sin()
        primal, tangent = ad.unpack_dual(out)
    tangent.sum().backward()
    return primal, tangent, w.grad, xp.tensor(ad.unpack_dual(out).tangent is None)


@program
def functional(xp):
    F, w = xp.autograd.functional, leaf(xp, 2)
    x, y = (xp.tensor(normal(2, seed=seed)) for seed in (1, 2))
    pair, scalar = lambda a, b: ((a * b * w).sin(), a.sum()), lambda a, b: (a * b.exp() * w).sum()
    F.jacobian(lambda a: (a * w).sin(), x, create_graph=True).sum().backward()
    results = [
        F.jacobian(pair, (x, y)),
        F.hessian(scalar, (x, y), vectorize=True),
        F.vjp(pair, (x, y), (y, x[0])),
        F.jvp(pair, (x, y), (y, x)),
        F.vhp(scalar, (x, y), (y, x)),
        F.hvp(lambda a: scalar(a, a), x, y),
    ]
    return results, w.grad, xp.tensor(results[2][0][0].requires_grad)


@pytest.mark.parametrize("name", PROGRAMS)
@pytest.mark.sweep
def test_a_program_gives_what_pytorch_gives(name, torch):
    assert_close(PROGRAMS[name](jt), PROGRAMS[name](torch), 1e-4)


def twice(w):
    loss = w.sin().sum()
    loss.backward(), loss.backward()


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (twice, "second time"),
        (jt.jit(twice), "second time"),
        (lambda w: w.add_(1), "a leaf Variable that requires grad"),
        (lambda w: w[:1].zero_(), "a view of a leaf"),
        (lambda w: w.index_fill_(0, jt.tensor([0]), 1), "leaf"),
        (lambda w: (w * 2).backward(), "scalar outputs"),
        (lambda w: w.detach().sum().backward(), "does not require grad"),
        (lambda w: (w * 2).requires_grad_(False), "leaf variables"),
        (lambda w: w.long().requires_grad_(), "floating point"),
        (lambda w: jt.autograd.grad(w.sum(), leaf(jt, 2)), "not have been used"),
        (
            lambda w: jt.autograd.functional.jacobian(lambda a, b: a, (w, w), strict=True),
            "independent",
        ),
        (
            lambda w: jt.grad(lambda x: jt.autograd.grad(x @ w, w, create_graph=True)[0][0])(
                w.detach()
            ),
            "cannot see",
        ),
    ],
)
def test_misuse_raises_and_leaves_the_leaf_alone(call, message):
    w = leaf(jt, 2)
    with pytest.raises(RuntimeError, match=message):
        call(w)
    assert_close(w, normal(2), 0)


def test_backward_in_jit_through_an_outside_graph_runs_uncompiled():
    w = leaf(jt, 2)
    with pytest.warns(UserWarning, match="recorded outside"):
        jt.jit(lambda h: h.sum().backward())(w * 3)
    assert w.grad.tolist() == [3, 3]


def test_backward_frees_what_the_graph_saved():
    w = leaf(jt, 2)
    hidden = w.exp()
    array, loss = weakref.ref(hidden._storage.value.value), hidden.sin().sum()
    del hidden
    loss.backward(), gc.collect()
    assert array() is None and "grad_fn" in repr(loss) and "requires_grad=True" in repr(w)


def test_gradcheck_finds_a_wrong_derivative():
    class Square(jt.autograd.Function):
        @staticmethod
        def forward(ctx, x, slope, detaches):
            ctx.save_for_backward(x)
            ctx.options = slope, detaches
            return x * x

        @staticmethod
        def backward(ctx, g):
            (x,), (slope, detaches) = ctx.saved_tensors, ctx.options
            return slope * g * (x.detach() if detaches else x), None, None

    x, z = (
        leaf(jt, 2).detach().double().requires_grad_(),
        jt.tensor([1 + 2j], dtype=jt.cdouble, requires_grad=True),
    )
    check, again = jt.autograd.gradcheck, jt.autograd.gradgradcheck
    assert check(lambda x, z: (x * z).exp(), (x, z), check_forward_ad=True, check_batched_grad=True)
    assert check(Square.apply, (x, 2, True)) and again(Square.apply, (x, 2, False))
    assert again(jt.sin, x, check_fwd_over_rev=True)
    assert not again(Square.apply, (x, 2, True), raise_exception=False)
    with pytest.raises(jt.autograd.GradcheckError, match="Jacobian mismatch"):
        check(Square.apply, (x, 3, False))


def test_a_subclass_that_adds_nothing_is_a_tensor():
    metres = type("Metres", (jt.Tensor,), {})([1.0, 2.0]).requires_grad_()
    doubled = jt.jit(lambda x: x * 2)(metres)
    doubled.sum().backward()
    assert type(doubled) is type(metres) and metres.grad.tolist() == [2, 2]
