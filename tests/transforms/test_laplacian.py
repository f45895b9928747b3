"""`laplacian`, against the trace of PyTorch's Hessian."""

import jax
import numpy as np
import pytest

import jtransforms as jt
from support import assert_close, normal

W, X = normal(3, 4, dtype=np.float64), normal(2, 3, seed=1, dtype=np.float64)


def field(xp, w, x):
    h = (x @ w).tanh()
    # PyTorch's own higher derivatives of `layer_norm` are wrong.
    plain = (h - h.mean()) / (h.var(correction=0) + 1e-5).sqrt()
    h = jt.nn.functional.layer_norm(h, (4,)) if xp is jt else plain
    h, part = h.clone(), h[:2] * x[:2].flip(0)
    h[1:3] = part
    return (h.softmax(0) @ w.t() * x.norm() / (2 + x[0].detach().sin())).sin()[:2]


def traced(torch, function):
    return lambda w, x: torch.func.hessian(function, 1)(w, x).diagonal(0, -2, -1).sum(-1)


def test_values_and_parameter_gradients_under_vmap(torch):
    def step(xp, laplacian):
        def loss(w, xs):
            found = xp.vmap(laplacian, (None, 0))(w, xs)
            return found.square().sum(), found

        return xp.func.grad(loss, has_aux=True)

    want = step(torch, traced(torch, lambda *a: field(torch, *a)))(torch.tensor(W), torch.tensor(X))
    ours = step(jt, jt.func.laplacian(lambda *a: field(jt, *a), 1))
    assert_close(jt.jit(ours)(W, X), want, 1e-9)


def test_through_compiled_functions_loops_and_a_gradient():
    def energy(x):
        step = lambda u, w: (jt.jit(jt.sin)(u * w + u.roll(1)), None)
        return jt.grad(lambda y: jt.scan(step, y, jt.tensor(W.T))[0].prod())(x)[0]

    x = jt.tensor(X[0])
    assert_close(jt.jit(jt.func.laplacian(energy))(x), jt.hessian(energy)(x).trace(), 1e-9)


def test_several_arguments_results_and_a_write():
    calls = jt.zeros(())

    def f(a, scale, b):
        calls.add_(1)
        return {"both": scale * (a**3).sum() * b**2, "none": 2 * b}

    found = jt.func.laplacian(f, (0, 2))(jt.tensor([1.0, 2.0]), 2, jt.tensor(3.0))
    assert_close((found, calls), ([2 * (18 * 9 + 9 * 2), 0], 1))
    with pytest.raises(RuntimeError, match="real inputs"):
        jt.func.laplacian(jt.sin)(jt.tensor(1j))


def test_a_product_takes_the_second_derivatives_of_all_directions_at_once():
    w = jt.ones(5, 5)
    f = jt.func.laplacian(lambda x: ((x.sin().repeat(2)[:5] @ w).sin() @ w).sin().sum())
    text = jax.jit(f).lower(jt.ones(3)).compile().as_text()
    assert (
        0
        < sum(
            " dot(" in line and "f32[3,5]" in line.split(" dot(")[0] for line in text.splitlines()
        )
        <= 2
    )
