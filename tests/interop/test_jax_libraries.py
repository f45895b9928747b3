"""Optax, Equinox and Flax, each checked against the same computation in plain JAX."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jtransforms as jt
from support import assert_close, normal, require, traces

X, Y = normal(5, 3), normal(5)


def same_trees(got, want):
    assert_close(jax.tree.leaves(got), jax.tree.leaves(want), 1e-4)


def initial(*batch):
    return {"w": jnp.asarray(normal(*batch, 3)), "b": jnp.asarray(normal(*batch, 1))}


def loss(params, x, y):
    return ((x @ params["w"] + params["b"] - y) ** 2).mean()


@pytest.fixture(params=["adam", "chain"], scope="module")
def optimizer(request):
    optax = require("optax")
    if request.param == "adam":
        return optax.adam(0.1)
    schedule = optax.cosine_decay_schedule(0.1, 4)
    return optax.chain(optax.clip_by_global_norm(0.5), optax.adamw(schedule))


def updated(optimizer, gradients, params, state):
    updates, state = optimizer.update(gradients, state, params)
    return require("optax").apply_updates(params, updates), state


@functools.partial(jax.jit, static_argnums=0)
def trained_by_jax(optimizer, params):
    step = lambda _, c: updated(optimizer, jax.grad(loss)(c[0], X, Y), *c)
    return jax.lax.fori_loop(0, 3, step, (params, optimizer.init(params)))


@pytest.mark.parametrize("kind", [jt.as_tensor, jnp.asarray], ids=["tensors", "arrays"])
@pytest.mark.parametrize("through_call_jax", [False, True])
def test_optax_in_a_compiled_step(optimizer, kind, through_call_jax):
    @jt.jit
    def step(params, state, x, y):
        arguments = optimizer, jt.grad(loss)(params, x, y), params, state
        return jt.call_jax(updated, *arguments) if through_call_jax else updated(*arguments)

    params = jax.tree.map(kind, initial())
    state = optimizer.init(params)
    for _ in range(3):
        params, state = step(params, state, X, Y)
    same_trees((params, state), trained_by_jax(optimizer, initial()))
    assert traces(step) <= 2


def test_only_the_state_that_mirrors_the_parameters_becomes_tensors():
    optax = require("optax")
    optimizer, params = optax.inject_hyperparams(optax.sgd)(0.1, 0.9), jnp.ones(3)
    step = jt.jit(lambda p, state: updated(optimizer, jt.grad(jt.sum)(p), p, state))
    params, state = step(*step(params, optimizer.init(params)))
    assert_close(params, np.full(3, 1 - 0.1 - 0.19))
    assert isinstance(state.hyperparams["momentum"], jax.Array)


def test_optax_trains_an_ensemble_under_vmap(optimizer):
    def step(params, state):
        gradients = jt.grad(loss)(params, jt.tensor(X), jt.tensor(Y))
        return jt.call_jax(updated, optimizer, gradients, params, state)

    params = jax.tree.map(jt.as_tensor, initial(2))
    state = jt.vmap(lambda member: jt.call_jax(optimizer.init, member))(params)
    compiled = jt.jit(jt.vmap(step))
    for _ in range(3):
        params, state = compiled(params, state)
    same_trees(params, jax.vmap(lambda member: trained_by_jax(optimizer, member)[0])(initial(2)))


def test_optax_refuses_tracked_tensors_and_names_call_jax(optimizer):
    with pytest.raises((TypeError, AttributeError), match="call_jax"):
        jt.vmap(lambda p: updated(optimizer, p, p, optimizer.init(p)))({"w": jt.ones(2, 3)})


def equinox_model():
    eqx = require("equinox")
    model = eqx.nn.MLP(3, "scalar", 4, 1, jax.nn.tanh, key=jax.random.key(0))
    params, rest = eqx.partition(model, eqx.is_array)
    return params, lambda params, x: eqx.combine(params, rest)(x)


def linen_model():
    nn = require("flax.linen")
    model = nn.Sequential([nn.Dense(4), nn.tanh, nn.Dense(1), jnp.squeeze])
    return jax.jit(model.init)(jax.random.key(0), X[0]), model.apply


def nnx_model():
    nnx = require("flax.nnx")
    graph, params = nnx.split(nnx.Linear(3, 2, rngs=nnx.Rngs(0)))
    return params, lambda params, x: nnx.merge(graph, params)(x).prod()


@pytest.mark.parametrize("make", [equinox_model, linen_model, nnx_model])
def test_per_example_gradients_of_a_model(make):
    params, apply = make()
    theirs = jax.grad(lambda params, x, y: (apply(params, x) - y) ** 2)
    want = jax.jit(jax.vmap(theirs, (None, 0, 0)))(params, X, Y)
    ours = jt.grad(lambda params, x, y: jt.call_jax(apply, params, x).sub_(y).square())
    mapped = jt.vmap(ours, (None, 0, 0))
    same_trees(jt.jit(mapped)(jax.tree.map(jt.as_tensor, params), X, Y), want)
    same_trees(mapped(params, X, Y), want)


def test_a_whole_equinox_module_passes_through_jit():
    eqx = require("equinox")
    model = eqx.nn.MLP(3, 2, 4, 1, jax.nn.tanh, key=jax.random.key(0))
    run = jt.jit(jt.vmap(lambda model, x: jt.call_jax(model, x), (None, 0)))
    assert_close(run(model, X), np.stack([model(x) for x in X]))
