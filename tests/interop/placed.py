"""Placement on three virtual devices. `test_many_devices.py` runs this file in a new process.

The expected devices follow PyTorch's rules, and the expected values come from NumPy.
"""

import sys

import jax
import numpy as np
import pytest

import jtransforms as jt
import jtransforms.nn.functional as F

CPU, ONE, TWO = "cpu", "cpu:1", "cpu:2"
X = np.random.default_rng(0).normal(size=(4, 3)).astype(np.float32)
each_way = pytest.mark.parametrize("run", [lambda f: f, jt.jit], ids=["eager", "jit"])


def on(device, data=X):
    """Return a tensor that is committed to a device, also to the default one."""
    return jt.as_tensor(jax.device_put(data, jt.device(device).jax()))


def expect(tensor, device, want=None):
    assert str(tensor.device) == device
    assert tensor.detach().jax().devices() == {jt.device(device).jax()}
    if want is not None:
        np.testing.assert_allclose(tensor.detach().numpy(), want, rtol=1e-5, atol=1e-6)


WRITES = {
    "row": (lambda buffer, x: buffer.__setitem__(0, x[0]), lambda b: b.__setitem__(0, X[0])),
    "whole": (lambda buffer, x: buffer.copy_(x), lambda b: b.__setitem__(..., X)),
    "rows": (lambda buffer, x: buffer.__setitem__([1], x[:1]), lambda b: b.__setitem__(1, X[0])),
    "sum": (lambda buffer, x: buffer.add_(x.sum()), lambda b: b.__iadd__(X.sum())),
    "out": (lambda buffer, x: jt.neg(x[0], out=buffer[1]), lambda b: b.__setitem__(1, -X[0])),
}


@each_way
@pytest.mark.parametrize("name", WRITES)
@pytest.mark.parametrize("target", [None, CPU, ONE])
def test_a_write_never_moves_its_target(run, name, target):
    write, by_numpy = WRITES[name]
    buffer = jt.zeros(4, 3) if target is None else on(target, np.zeros_like(X))
    want, write = np.zeros_like(X), run(write)
    for source in (TWO, CPU, TWO):
        write(buffer, on(source))
        by_numpy(want)
        expect(buffer, target or CPU, want)


@each_way
def test_moves_and_factories(run):
    def function(x):
        moved = (x * 2).to(TWO)
        assert (str(x.device), str(moved.device), str((moved + 1).device)) == (ONE, TWO, TWO)
        made = jt.ones(3, device=TWO)
        back = (moved + made).cpu().to(x.device)
        return moved, moved.cpu(), made, back, made.type_as(x), x.new_ones(2), x.to(moved), x + 1

    function = run(function)
    for _ in range(3):
        results = function(on(ONE))
        devices = TWO, CPU, TWO, ONE, ONE, ONE, TWO, ONE
        wanted = 2 * X, 2 * X, 1, 2 * X + 1, 1, 1, X, X + 1
        for result, device, want in zip(results, devices, wanted, strict=True):
            expect(result, device, want)


def test_one_compiled_function_serves_each_device():
    function = jt.jit(lambda x: (x + jt.ones(3, device=x.device), jt.zeros_like(x)))
    for device in (ONE, TWO, CPU, ONE):
        for result, want in zip(function(on(device)), (X + 1, 0), strict=True):
            expect(result, device, want)


@each_way
def test_gradients_stay_with_their_inputs(run):
    weight = on(TWO)
    loss = lambda x: (x.to(TWO) * weight).sin().sum().cpu()
    for x, device in ((on(ONE), ONE), (jt.tensor(X), CPU)):
        expect(run(jt.grad(loss))(x), device, np.cos(X * X) * X)
        expect(jt.grad(run(loss))(x), device, np.cos(X * X) * X)
        run(lambda x: loss(x).backward())(x.requires_grad_())
        expect(x.grad, device, np.cos(X * X) * X)
    rows = run(jt.vmap(jt.grad(lambda x: x.to(TWO).square().sum())))(on(ONE))
    expect(rows, ONE, 2 * X)
    expect(run(lambda x: jt.jvp(lambda x: x.to(TWO), (x,), (x,))[1])(on(ONE)), TWO, X)


FOLLOWERS = {
    "nonzero": lambda x: x.nonzero(),
    "mask": lambda x: x[x > 0],
    "unique": lambda x: x.unique(),
    "one_hot": lambda x: F.one_hot(x.argmax(1), 3),
    "jacrev": lambda x: jt.jacrev(lambda x: x + 1)(x),
    "jacfwd": lambda x: jt.jacfwd(lambda x: x + 1)(x),
    "hessian": lambda x: jt.hessian(lambda x: x.sum())(x),
    "jvp": lambda x: jt.jvp(lambda x: x.round().detach(), (x,), (x,))[1],
    "unused": lambda x: jt.grad(lambda x: jt.ones(()))(x),
    "vmap": lambda x: jt.vmap(lambda row: row.new_ones(2))(x),
    "scan": lambda x: jt.scan(lambda c, row: (c + row, c), jt.zeros(3), x)[1],
    "index": lambda x: x[on(CPU, np.int32([0, 2]))],
    "two indices": lambda x: x[on(CPU, np.int32([0, 2])), on(CPU, np.int32([1, 1]))],
    "0-d index": lambda x: x[on(CPU, np.int32(1))],
    "scalar": lambda x: on(CPU, np.float32(2)) * x,
    "dropout": lambda x: F.dropout(x),
    "randn_like": jt.randn_like,
    "normal": lambda x: jt.normal(x, 1.0),
    "multinomial": lambda x: x.abs().multinomial(2),
    "randn": lambda x: jt.randn(2, device=x.device),
    "nested": lambda x: jt.nested.as_nested_tensor([x, x[:2]], layout=jt.jagged).sum(1),
}


@each_way
@pytest.mark.parametrize("name", FOLLOWERS)
def test_results_stay_with_their_operands(run, name):
    function = run(FOLLOWERS[name])
    for device in (ONE, TWO):
        expect(function(on(device)), device)
    expect(jt.randn(2), CPU)


def test_draws_do_not_depend_on_the_device():
    drop = jt.jit(F.dropout)
    jt.manual_seed(0)
    want = [F.dropout(jt.tensor(X)).numpy() for _ in range(3)]
    jt.manual_seed(0)
    for function, device, values in zip(
        (drop, F.dropout, drop), (ONE, TWO, TWO), want, strict=True
    ):
        expect(function(on(device)), device, values)


@each_way
def test_operands_on_two_devices_are_refused(run):
    with pytest.raises(RuntimeError, match="same device, but found cpu:1 and cpu:2"):
        run(jt.add)(on(ONE), on(TWO))


@each_way
def test_the_default_device(run):
    make = run(lambda: (jt.ones(2), jt.tensor([1.0]), jt.arange(2), jt.rand(2), jt.eye(2)))
    try:
        for device in (ONE, TWO):
            jt.set_default_device(device)
            assert jt.get_default_device() == jt.device(device)
            for result in make():
                expect(result, device)
            expect(jt.ones(2, device=CPU), CPU)
            expect(on(CPU).tril().new_zeros(2), CPU)
    finally:
        jt.set_default_device(None)
    expect(make()[0], CPU)


@each_way
def test_a_module_stays_with_its_input(run):
    torch = pytest.importorskip("torch")
    function = lambda x: x.cpu().to(x.device) + torch.ones(3, device=x.device)
    expect(run(lambda x: jt.call_torch(function, x))(on(ONE)), ONE, X + 1)


if __name__ == "__main__":
    jax.config.update("jax_platforms", "cpu")
    jax.config.update("jax_num_cpu_devices", 3)
    sys.exit(pytest.main([__file__, "-q", "-p", "no:cacheprovider", *sys.argv[1:]]))
