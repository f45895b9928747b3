"""Checks that need several devices. `test_many_devices.py` runs this file in new processes.

Without arguments it uses four virtual devices. With `ADDRESS RANK` it is one of two processes.
Expected values come from NumPy, or from the same code on unsharded tensors.
"""

import copy
import pickle
import sys
from unittest import mock

import jax
import numpy as np
import pytest
from jax.sharding import AxisType, NamedSharding
from jax.sharding import PartitionSpec as P

import jtransforms as jt
import jtransforms.nn.functional as F

rng = np.random.default_rng(0)
X = rng.normal(size=(8, 6)).astype(np.float32)
W = rng.normal(size=(3, 6)).astype(np.float32)
LABELS = rng.integers(3, size=8).astype(np.int32)


def spread(array, mesh, *spec):
    sharding = NamedSharding(mesh, P(*spec))
    return jt.as_tensor(jax.make_array_from_callback(array.shape, sharding, lambda at: array[at]))


def expect(tensor, want, mesh, *spec):
    """Check a tensor's sharding, and the values in this process's shards."""
    array = tensor.jax()
    assert array.shape == want.shape
    assert array.sharding.is_equivalent_to(NamedSharding(mesh, P(*spec)), array.ndim), (
        array.sharding
    )
    for shard in array.addressable_shards:
        np.testing.assert_allclose(shard.data, want[shard.index], rtol=1e-4, atol=1e-5)


def loss(w, x, label):
    logits = jt.zeros(2, 3)
    logits[0] = w @ x
    logits.t()[:, 0].mul_(2)
    return F.cross_entropy(logits.sum(0), label)


def check_per_example_gradients(mesh, eagerly=True):
    odds = np.exp(2 * X @ W.T)
    errors = odds / odds.sum(1, keepdims=True) - np.eye(3)[LABELS]
    want = 2 * errors[:, :, None] * X[:, None]
    per_example = jt.vmap(jt.grad(loss), (None, 0, 0))
    compiled = jt.jit(per_example)
    w, x, labels = spread(W, mesh), spread(X, mesh, "batch"), spread(LABELS, mesh, "batch")
    wrong = spread(np.int32([0, 0, 0, 0, 0, 7, 0, 9]), mesh, "batch")
    for run in (compiled, per_example)[: 1 + eagerly]:
        expect(run(w, x, labels), want, mesh, "batch")
        with pytest.raises(IndexError, match="7"):
            run(w, x, wrong)
    expect(w[labels], W[LABELS], mesh, "batch")


def check_one_function_for_two_shardings(mesh):
    gradient = jt.jit(jt.grad(lambda w, x: F.linear(x, w).square().sum()))
    for spec in ("batch", None):
        expect(gradient(spread(W, mesh), spread(X, mesh, spec)), 2 * W @ X.T @ X, mesh)


def check_nothing_is_gathered(mesh):
    """Look at the programs that XLA is given for a checked `jt.jit` call."""
    arguments = spread(W, mesh), spread(X, mesh, "batch"), spread(LABELS, mesh, "batch")
    compile, programs = jax.jit, []

    def watched(function, **options):
        def call(*arrays):
            if not any(isinstance(array, jax.core.Tracer) for array in arrays):
                programs.append(compile(function, **options).lower(*arrays).compile().as_text())
            return compile(function, **options)(*arrays)

        return call if function.__name__.startswith("jit(") else compile(function, **options)

    with mock.patch.object(jax, "jit", watched):
        jt.jit(jt.vmap(jt.grad(loss), (None, 0, 0)))(*arguments)
    assert programs and not any("all-gather" in text for text in programs)


def assign(x):
    x[..., 1:3].mul_(2)
    x[..., jt.tensor([0, 5])] = 1
    return x


def check_operators(mesh):
    functions = [
        lambda x: (x * 2 + jt.ones(6, device=x.device)).softmax(-1),
        lambda x: jt.cat([x, x.new_ones(x.shape)], -1).gather(-1, x.argsort(-1)),
        lambda x: F.conv1d(x.unsqueeze(-2), jt.tensor(W[:, None, :2])),
        lambda x: jt.call_jax(jax.numpy.tanh, x),
        lambda x: x.unflatten(-1, (2, 3)).mT[..., ::2, :].unfold(-1, 2, 1),
        lambda x: x.zero_(),
        lambda x: x.fill_(x.new_tensor(2)),
        lambda x: x.copy_(jt.tensor(W[0])),
        assign,
    ]
    for function in functions:
        want = function(jt.tensor(X)).numpy()
        for run in (function, jt.jit(jt.vmap(function))):
            expect(run(spread(X, mesh, "batch")), want, mesh, "batch")


def check_new_tensors(mesh):
    x = spread(X, mesh, "batch")
    jt.ones_like(jt.tensor(X))  # what this call learns must not decide the next one
    expect(jt.ones_like(x), np.ones_like(X), mesh, "batch")
    expect(jt.zeros_like(x.t()), np.zeros_like(X.T), mesh, None, "batch")
    expect(jt.rand_like(x).floor(), np.zeros_like(X), mesh, "batch")
    expect(jt.vmap(jt.ones_like, out_dims=1)(x), np.ones_like(X.T), mesh, None, "batch")
    expect(jt.grad(jt.sum)(x), np.ones_like(X), mesh, "batch")
    expect(jt.grad(lambda x: jt.call_jax(lambda x: 2 * x, x).sum())(x), X * 0 + 2, mesh, "batch")
    expect(copy.deepcopy(x[:, 1:]), X[:, 1:], mesh, "batch")


def check_views_of_examples(mesh):
    def view(x):
        return x.view(2, 3).t()[1:].diagonal().expand(1, 2)

    x, want = spread(X, mesh, "batch"), X.copy()
    stacked = jt.vmap(view, out_dims=1)(x)
    expect(stacked, X[None, :, [1, 5]], mesh, None, "batch")
    stacked.neg_()
    want[:, [1, 5]] *= -1
    expect(x, want, mesh, "batch")


def check_donation(mesh):
    x = jt.zeros_like(spread(np.zeros((8, 2**11), np.float32), mesh, "batch"))
    want = np.zeros(x.shape)
    for target in (x, want):
        target[1, 2] = 3
        target[6] = 4
    expect(x, want, mesh, "batch")


def check_gradients_inside_shard_map():
    def mixed(w, x):
        scaled = jt.call_jax(lambda w, x: w * x, w, x)
        return (x @ w).square().sum() + (w + x).sin().sum() + scaled.square().sum()

    own = lambda w, x: jt.grad(mixed)(jt.as_tensor(w), jt.as_tensor(x)).jax()[None]
    specs = {"in_specs": (P(), P("batch")), "out_specs": P("batch")}
    got = jax.jit(jax.shard_map(own, mesh=mesh_of(AxisType.Auto), **specs))(w := W[0], X)
    rows = 2 * (X @ w)[:, None] * X + np.cos(w + X) + 2 * w * X**2
    np.testing.assert_allclose(got, rows.reshape(4, 2, 6).sum(1), rtol=1e-4, atol=1e-5)


def check_one_other_device():
    other = jax.devices()[1]
    x = jt.ones(2, device=other)
    for result in (x.clone().zero_(), x.clone().copy_(jt.ones(2)), jt.ones_like(x), x.new_ones(3)):
        assert result.jax().devices() == {other}


def mesh_of(kind):
    return jax.make_mesh((jax.device_count(),), ("batch",), axis_types=(kind,))


def on_four_devices():
    jax.config.update("jax_num_cpu_devices", 4)
    for kind in (AxisType.Auto, AxisType.Explicit):
        mesh = mesh_of(kind)
        check_per_example_gradients(mesh)
        check_one_function_for_two_shardings(mesh)
        check_nothing_is_gathered(mesh)
        check_operators(mesh)
        check_new_tensors(mesh)
        check_views_of_examples(mesh)
        check_donation(mesh)
    mixed = jax.make_mesh((2, 2), ("batch", "model"), (AxisType.Explicit, AxisType.Auto))
    with jax.set_mesh(mixed):
        check_per_example_gradients(mixed, eagerly=False)
    check_one_other_device()
    check_gradients_inside_shard_map()
    assert pickle.loads(pickle.dumps(spread(X, mesh, "batch"))).tolist() == X.tolist()


def as_one_of_two_processes(address, rank):
    jax.config.update("jax_num_cpu_devices", 1)
    # With a warm persistent cache, the processes can hang in their first collective on JAX 0.12.
    jax.config.update("jax_enable_compilation_cache", False)
    jax.distributed.initialize(
        coordinator_address=address,
        coordinator_bind_address=address,
        num_processes=2,
        process_id=int(rank),
        cluster_detection_method="deactivate",
        initialization_timeout=120,
    )
    jt.manual_seed(0)
    check_per_example_gradients(mesh_of(AxisType.Explicit))
    mesh = mesh_of(AxisType.Auto)
    check_per_example_gradients(mesh, eagerly=False)
    x = spread(X, mesh, "batch")
    assert x.device == jt.device("cpu")
    assert x.sum().item() == pytest.approx(X.sum(), 1e-4)
    expect(jt.rand_like(x).floor(), np.zeros_like(X), mesh, "batch")
    expect(x.copy_(jt.tensor(W[0])), np.tile(W[0], (8, 1)), mesh, "batch")
    jax.distributed.shutdown()


if __name__ == "__main__":
    jax.config.update("jax_platforms", "cpu")
    as_one_of_two_processes(*sys.argv[1:]) if sys.argv[1:] else on_four_devices()
