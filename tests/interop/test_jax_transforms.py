"""Functions of tensors inside JAX's own transforms."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jtransforms as jt
import jtransforms.nn.functional as F
from support import assert_close, normal

X = normal(4, 3)


def with_writes(x):
    h = jt.zeros(2, *x.shape)
    h[0] = x
    h[1] = x.sin()
    h.transpose(0, -1)[1:].mul_(2)
    return h.square().sum(0)


def without_writes(x):
    return (x**2 + jnp.sin(x) ** 2) * np.float32([1, 4, 4])


@pytest.fixture(params=["plain", "jitted"])
def compile(request):
    return jt.jit if request.param == "jitted" else lambda function: function


def on_arrays(function):
    return lambda *arrays: function(*map(jt.as_tensor, arrays)).jax()


@pytest.mark.parametrize(
    "transform",
    [
        jax.jit,
        jax.vmap,
        jax.checkpoint,
        lambda f: jax.grad(lambda x: f(x).sum()),
        lambda f: jax.jit(jax.vmap(jax.hessian(lambda x: f(x).sum()))),
        lambda f: lambda xs: jax.lax.scan(lambda c, x: (f(c * x), c), xs[0], xs / 4),
    ],
    ids=["jit", "vmap", "checkpoint", "grad", "jit-vmap-hessian", "scan"],
)
def test_a_function_with_writes_under_jax(transform, compile):
    got = transform(on_arrays(compile(with_writes)))(X)
    assert_close(got, jax.jit(transform(without_writes))(X), 1e-4)


def test_tensors_are_pytrees_to_jax(compile):
    x, function = jt.tensor(X), compile(with_writes)
    for transform in (jax.jit, jax.vmap):
        result = transform(function)(x)
        assert isinstance(result, jt.Tensor)
        assert_close(result, without_writes(X))
    gradient = jax.grad(lambda x: function(x).sum().jax())(x)
    assert_close(gradient, jax.grad(lambda x: without_writes(x).sum())(X))
    total, _ = jax.lax.scan(lambda total, row: (total.add_(function(row)), None), jt.zeros(3), x)
    assert_close(total, without_writes(X).sum(0))


def test_our_transforms_run_inside_jax(compile):
    ours = on_arrays(compile(jt.vmap(jt.grad(lambda x: with_writes(x).sum()))))
    theirs = jax.grad(lambda x: without_writes(x).sum())
    assert_close(*(jax.jit(jax.grad(lambda x, f=f: f(x).sum()))(X) for f in (ours, theirs)), 1e-4)


def test_eval_shape_gives_tensors_with_a_shape_and_a_dtype(compile):
    result = jax.eval_shape(compile(lambda x: with_writes(x).t().half()), jt.tensor(X))
    assert (result.shape, result.dtype) == ((3, 4), jt.float16)
    assert jax.eval_shape(compile(lambda x: x[0]), result).shape == (4,)


def classifier(x):
    weight = jt.tensor(normal(2, 3))
    h = F.layer_norm(F.linear(x, weight).relu() + x[:, :2], (2,)).unsqueeze(1).flatten(1)
    return jt.cat([h.softmax(-1), x.view(-1, 3, 1).mean(1)], 1) / x.sum(0).max()


def per_example(x):
    return jt.vmap(jt.grad(lambda w, row: (w @ row).tanh().sum()), (None, 0))(jt.ones(2, 3), x)


def looked_up(x):
    return F.cross_entropy(F.embedding(x.argmax(1), jt.eye(3)) + x, x.argmin(1))


@functools.cache
def with_static_sizes(function, size):
    return jt.jit(function)(X[:size])


@pytest.mark.parametrize("function", [with_writes, classifier, per_example, looked_up])
def test_export_with_a_symbolic_batch_size(function, compile):
    spec = jax.ShapeDtypeStruct(jax.export.symbolic_shape("batch, 3"), np.float32)
    exported = jax.export.export(jax.jit(on_arrays(compile(function))))(spec)
    for size in (1, 4):
        assert_close(exported.call(X[:size]), with_static_sizes(function, size), 1e-4)


def test_export_takes_tensors(compile):
    exported = jax.export.export(jax.jit(compile(with_writes)))(jt.tensor(X))
    assert_close(exported.call(jt.tensor(X)), without_writes(X))
