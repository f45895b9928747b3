"""JAX's own transforms keep our 64-bit types, although they run in 32-bit mode."""

import jax
import numpy as np
import pytest

import jtransforms as jt
import jtransforms.nn.functional as F
from support import assert_close, normal

FUNCTIONS = {
    "softmax": lambda x: x.softmax(1),
    "argmax": lambda x: x.gather(1, x.argmax(1, keepdim=True)),
    "sort": lambda x: x.sort(1).values[:, :2],
    "embedding": lambda x: F.embedding(x.argmin(0), x),
    "cross_entropy": lambda x: F.cross_entropy(x, x.argmin(1)),
    "write": lambda x: x.clone().index_add_(0, x.argmin(0), x.tanh())[1:],
    "where": lambda x: jt.where(x > 0, x * 0.1, 2.0).cumsum(0),
    "solve": lambda x: jt.linalg.solve(x, x[0].exp()),
    "scan": lambda x: jt.scan(lambda c, row: (c * row + 0.1, c), x[0], x)[1],
    "cond": lambda x: jt.cond(x.sum() > 0, jt.sin, jt.cos, (x,)),
    "max_pool": lambda x: F.max_pool1d(x, 2, 1),
    "draw": lambda x: x[jt.randint(3, (4,), generator=jt.Generator())],
}
COMPOSITIONS = {
    "grad": jax.grad,
    "jit(grad)": lambda f: jax.jit(jax.grad(f)),
    "grad(jit)": lambda f: jax.grad(jax.jit(f)),
    "vmap(grad)": lambda f: lambda x: jax.tree.map(first, jax.vmap(jax.grad(f))(x[None])),
}


def first(array):
    return np.asarray(array)[0]


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("name", FUNCTIONS)
@pytest.mark.sweep
def test_jax_differentiates_float64_code_as_we_do(name):
    loss = lambda x: FUNCTIONS[name](x).sin().sum()
    x = jt.tensor(normal(3, 3, dtype=np.float64))
    want = jt.grad(loss)(x)
    for composition in COMPOSITIONS.values():
        assert_close(composition(lambda x: loss(x).jax())(x), want, 1e-13)


def test_jax_takes_second_and_forward_derivatives():
    function = lambda x: (jt.as_tensor(x).softmax(0) / 7).square().sum().jax()
    reference = lambda x: ((jax.nn.softmax(x) / 7) ** 2).sum()
    assert_close(*(jax.jit(jax.hessian(f))(normal(3)) for f in (function, reference)), 1e-7)


def test_jax_transposes_a_linear_function():
    pull = jax.linear_transpose(lambda x: (jt.as_tensor(x)[1:] / 4).jax(), normal(3))
    assert pull(np.ones(2, np.float32))[0].tolist() == [0, 0.25, 0.25]


@pytest.mark.parametrize("platform", ["cpu", "cuda"])
def test_a_program_lowers_for_each_platform(platform):
    def step(x):
        x[0] = x[1] / 7
        return x.half().softmax(0)

    exported = jax.export.export(jax.jit(step), platforms=[platform])(jt.ones(2, 3))
    assert "stablehlo.divide" in exported.mlir_module()
