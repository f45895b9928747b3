import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jtransforms as jt
from support import assert_close, normal, require

X, W = normal(3, 2), normal(2, 2)


@pytest.fixture(params=["eager", "jit"])
def compiled(request):
    return jt.jit if request.param == "jit" else lambda f: f


def loss(w, x):
    return jnp.tanh(w @ x).sum()


def test_pytrees_static_leaves_and_keys_pass_both_ways():
    def f(tree, *, key):
        assert isinstance(tree["x"], jax.Array)
        return {"y": tree["x"] * tree["n"], "tag": tree["tag"], "key": jax.random.fold_in(key, 1)}

    out = jt.call_jax(f, {"x": jt.ones(2), "n": 3, "tag": "a"}, key=jax.random.key(0))
    assert isinstance(out["y"], jt.Tensor)
    assert (out["y"].tolist(), out["tag"]) == ([3, 3], "a")
    assert out["key"] == jax.random.fold_in(jax.random.key(0), 1)


@pytest.mark.parametrize(
    "transform",
    [
        lambda xp, f: xp.vmap(xp.grad(f), (None, 0)),
        lambda xp, f: xp.grad(lambda w, x: xp.vmap(f, (None, 0))(w, x).sum()),
        lambda xp, f: lambda w, x: xp.hessian(f)(w, x[0]),
        lambda xp, f: lambda w, x: xp.jacrev(xp.jacrev(f))(w, x[0]),
        lambda xp, f: lambda w, x: xp.jacrev(xp.jacfwd(f))(w, x[0]),
    ],
)
def test_agrees_with_jax_under_transforms(transform, compiled):
    f = compiled(lambda w, x: jt.call_jax(loss, w, x))
    assert_close(transform(jt, f)(jt.tensor(W), jt.tensor(X)), jax.jit(transform(jax, loss))(W, X))


def test_custom_vjp_runs_forward_once_under_vmap_of_grad():
    calls = []

    @jax.custom_vjp
    def snap(x):
        return x.round()

    def forward(x):
        calls.append(x.shape)
        return x.round(), x

    snap.defvjp(forward, lambda x, g: (g * x,))
    assert_close(jt.vmap(jt.grad(lambda x: jt.call_jax(snap, x).sum()))(jt.tensor(X)), X)
    assert calls == [(2,)]


def test_integer_outputs_and_complex_gradients():
    def f(z):
        square, index = jt.call_jax(lambda a: (a * a, jnp.abs(a).argmax()), z)
        return square[index].imag

    assert_close(jt.grad(f)(jt.tensor([1j, 2 + 3j])), np.array([0, 6 + 4j]))


def test_a_closure_is_read_afresh():
    scale = {}
    f = lambda x: x * scale["now"]
    slope = jt.vmap(jt.grad(lambda x: jt.call_jax(f, x)))
    for scale["now"] in (2.0, jnp.array(3.0), np.array(4.0), jnp.array(5.0)):
        assert slope(jt.ones(1)).item() == scale["now"]


@pytest.mark.parametrize("use", [lambda a, w: a * w, lambda a, w: jnp.sin(w) * a, lambda a, w: w])
def test_a_captured_tracked_tensor_is_refused(use):
    with pytest.raises(TypeError, match="call_jax"):
        jt.grad(lambda w: jt.call_jax(lambda a: use(a, w), w))(jt.tensor(1.0))


def test_no_grad_stops_reverse_mode_only():
    f = lambda x: x + jt.no_grad(jt.call_jax)(jnp.exp, x)
    x = jt.tensor(0.0)
    assert (jt.grad(f)(x).item(), jt.jacfwd(f)(x).item()) == (1, 2)


def test_a_shared_result_is_not_repeated_for_each_example():
    f = lambda w, x: jt.call_jax(lambda w, x: (w.T, w @ x), w, x)
    assert_close(jt.vmap(f, (None, 0), (None, 0))(jt.tensor(W), jt.tensor(X)), (W.T, X @ W.T))


def test_per_example_gradients_of_an_equinox_model():
    eqx = require("equinox")
    model = eqx.nn.Linear(2, 1, key=jax.random.key(0))
    f = lambda model, x: jt.call_jax(lambda m, x: m(x)[0], model, x)
    gradients = jt.vmap(jt.grad(f), (None, 0))(model, jt.tensor(X))
    assert_close((gradients.weight, gradients.bias), (X[:, None], np.ones((3, 1))))
