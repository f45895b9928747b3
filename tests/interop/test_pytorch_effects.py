"""What a module writes, assigns and draws, beside `torch.func.functional_call`."""

import copy
import dataclasses
import pickle
import subprocess
import sys

import jax
import numpy as np
import pytest

import jtransforms as jt
from jtransforms.func import functional_call
from support import assert_close, normal, require, traces

torch = require("torch")
nn = torch.nn

X = normal(4, 3)


@pytest.fixture(params=[lambda f: f, jt.jit], ids=["eager", "jit"])
def compiler(request):
    return request.param


def ours(named):
    return {name: jt.as_tensor(tensor) for name, tensor in named}


class Stateful(nn.Module):
    def __init__(self):
        super().__init__()
        self.norm, self.gain = nn.BatchNorm1d(3), nn.Parameter(torch.ones(3))
        self.register_buffer("filled", torch.zeros(3))
        self.register_buffer("total", torch.zeros(3))
        self.penalty = 0.0

    def forward(self, x):
        self.filled.copy_(x[0])
        self.total = self.total + x.sum(0)
        self.penalty = (self.gain * x).square().sum()
        return self.norm(x * self.gain).sin().sum()


@pytest.mark.parametrize("passed", ["nothing", "ours", "theirs"])
@pytest.mark.parametrize("order", ["grad", "jit(grad)", "grad(jit)"])
def test_writes_and_assignments_arrive_as_in_pytorch(order, passed):
    module, reference = Stateful(), Stateful()
    buffers = {name: b.clone() for name, b in module.named_buffers() if passed != "nothing"}
    buffers = ours(buffers.items()) if passed == "ours" else buffers

    def loss(params, buffers, x):
        return functional_call(module, (params, buffers), x) + 0.1 * module.penalty

    slope = jt.grad(jt.jit(loss) if order == "grad(jit)" else loss)
    slope = jt.jit(slope) if order == "jit(grad)" else slope
    first_total = module.total
    for step in range(5):
        x = normal(4, 3, seed=step)
        reference.zero_grad()
        (reference(torch.tensor(x)) + 0.1 * reference.penalty).backward()
        got = slope(ours(module.named_parameters()), buffers, jt.tensor(x))
        assert_close(got, {name: p.grad for name, p in reference.named_parameters()}, 1e-3)
        assert_close(buffers or dict(module.named_buffers()), dict(reference.named_buffers()))
        assert_close(module.penalty.item(), reference.penalty)
    assert not first_total.any() and (passed == "nothing" or not module.filled.any())
    assert order != "jit(grad)" or traces(slope) <= 2
    assert_close(pickle.loads(pickle.dumps(module.state_dict())), module.state_dict())


class Recording(nn.Module):
    def __init__(self):
        super().__init__()
        self.calls, self.history, self.last = 0, [], None

    def forward(self, x):
        self.calls += 1
        self.last = 2 * x
        self.history.append({"sum": x.sum()})
        return x.sum()


def test_python_state_changes_on_every_call(compiler):
    module = Recording()
    run = compiler(lambda x: functional_call(module, {}, x))
    for step in range(3):
        run(jt.tensor(X + step))
    assert module.calls == 3 and type(module.last) is torch.Tensor
    assert_close(module.last, 2 * (X + 2))
    assert_close([entry["sum"] for entry in module.history], [(X + i).sum() for i in range(3)])


@pytest.mark.parametrize("order", ["vmap", "jit(vmap)", "vmap(jit)", "chunks"])
def test_after_vmap_an_attribute_holds_the_last_example(order):
    module = Recording()
    call = lambda x: functional_call(module, {}, x)
    call = jt.jit(call) if order == "vmap(jit)" else call
    mapped = jt.vmap(lambda x: call(x) + module.last, chunk_size=3 if order == "chunks" else None)
    got = (jt.jit(mapped) if order == "jit(vmap)" else mapped)(jt.tensor(X))
    assert_close(got, X.sum(1, keepdims=True) + 2 * X)
    assert_close([module.last, module.history[0]["sum"]], [2 * X[-1], X[-1].sum()])
    assert module.calls == 1


@pytest.mark.parametrize(
    ("transform", "error", "message"),
    [
        (lambda f: lambda x: jt.vmap(f)(x[None]), RuntimeError, "per-example value"),
        (jax.jit, RuntimeError, "outside this JAX transform"),
        (
            lambda f: lambda x: jt.scan(lambda c, _: (c, f(c)), x, length=2),
            NotImplementedError,
            "loop",
        ),
    ],
)
def test_a_write_that_cannot_arrive_raises_and_changes_nothing(transform, error, message):
    module = Stateful()
    before = copy.deepcopy(module.state_dict())
    with pytest.raises(error, match=message):
        transform(lambda x: functional_call(module, {}, x))(jt.tensor(X))
    assert_close(module.state_dict(), before)
    assert module.penalty == 0


def test_a_write_to_a_numpy_buffer_is_refused():
    with pytest.raises(RuntimeError, match="writes to 'running_mean'"):
        functional_call(nn.BatchNorm1d(3), {"running_mean": np.zeros(3, np.float32)}, X)


@pytest.mark.filterwarnings("ignore:.*weight_norm")
@pytest.mark.parametrize(
    "make", [lambda: nn.utils.weight_norm(nn.Linear(3, 2)), lambda: nn.GRU(3, 2)]
)
def test_what_pytorch_derives_from_the_parameters_causes_no_retrace(make):
    module = make()
    run = jt.jit(lambda p, x: functional_call(module, p, x))
    for _ in range(3):
        got = run(ours(module.named_parameters()), X)
    assert traces(run) == 1
    assert_close(got, module(torch.tensor(X)))


def test_a_name_is_used_or_refused():
    layer, weight = nn.Linear(3, 1, bias=False), jt.ones(1, 3)
    compiled, want = torch.compile(layer, backend="eager"), X.sum(1, keepdims=True)
    for module in (layer, compiled):
        for name in ("weight", "_orig_mod.weight"):
            assert_close(functional_call(module, {name: weight}, X, strict=True), want)
    assert_close(functional_call(nn.Sequential(compiled), {"0.weight": weight}, X), want)
    for name in ("weigth", "module.weight"):
        with pytest.raises(RuntimeError, match="Did you mean 'weight'"):
            functional_call(layer, {name: weight}, X)


def test_in_place_operators_change_an_array_of_pytorch_or_numpy():
    parameter, array, step = nn.Parameter(torch.ones(3)), np.ones(3), jt.arange(3.0)
    with torch.no_grad():
        for target in (parameter, array):
            target -= 0.5 * step
            target[:1] = step[2:]
        parameter.data.mul_(step)
    assert (parameter.tolist(), array.tolist()) == ([0, 0.5, 0], [2, 0.5, 0])
    with pytest.raises(RuntimeError, match="leaf"):
        parameter -= step
    jt.jit(lambda g: parameter.data.__isub__(g))(step)
    with pytest.warns(UserWarning, match="writes to the NumPy array"):
        jt.jit(lambda g: array.__isub__(g))(step)
    assert (parameter.tolist(), array.tolist()) == ([0, -0.5, -2], [2, -0.5, -2])
    for other in (parameter, array, np.float32(1)):
        assert type(other - step) is type(other < step) is jt.Tensor
    assert type(np.sin(step)) is np.ndarray


@pytest.mark.parametrize("transform", [jt.jit, jt.vmap, lambda f: jt.jit(jt.vmap(f))])
def test_a_write_to_an_argument_reaches_a_tensor_of_pytorch(transform):
    x, double = torch.ones(2, 3), transform(lambda x: x.mul_(2).sum())
    double(x), x.add_(1), double(x), double(x)
    assert x.tolist() == [[12] * 3] * 2


def test_either_seed_repeats_the_masks(compiler):
    dropout = nn.Dropout()
    run = compiler(lambda: functional_call(dropout, {}, jt.ones(64)))

    def masks(*seedings):
        for seeding in seedings:
            seeding(3)
        return run().tolist(), run().tolist()

    for seedings in ([torch.manual_seed], [jt.manual_seed], [torch.manual_seed, jt.manual_seed]):
        first, second = masks(*seedings)
        assert first != second and masks(*seedings) == (first, second)
    assert masks(lambda _: torch.manual_seed(4)) != masks(torch.manual_seed)
    saved, mask = torch.get_rng_state(), run().tolist()
    torch.set_rng_state(saved)
    assert run().tolist() == mask


class Rounded(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x, slope=3):
        ctx.slope = slope
        return x.round()

    @staticmethod
    def backward(ctx, g):
        return g * ctx.slope


BOUND_EARLY = Rounded.apply


def test_a_function_keeps_its_backward_however_it_was_bound():
    module = nn.Identity()
    module.forward = lambda x: BOUND_EARLY(x) + Rounded.apply(x)
    assert_close(jt.grad(lambda x: functional_call(module, {}, x).sum())(X), np.full_like(X, 6))


def test_a_hook_that_has_moved_is_noticed():
    # In a process of its own, since `adopt` leaves the hooks in place for good.
    script = """
import torch, jtransforms as jt
from jtransforms.interop.pytorch import functions, running
running.PATCHES = [patch for patch in running.PATCHES if patch[0] is not functions.FunctionMeta]
jt.func.functional_call(torch.nn.Identity(), {}, jt.ones(1))
"""
    ran = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True)
    assert "autograd.Function.apply does not work" in ran.stderr


def test_jax_does_not_learn_the_classes_of_results():
    kind, module = dataclasses.make_dataclass("Report", ["value"]), nn.Identity()
    module.forward = kind
    assert_close(jt.jit(lambda x: functional_call(module, {}, x))(X).value, X)
    assert not jax.tree_util.is_tree_node(kind)


def test_new_tensors_have_the_default_dtype_of_pytorch():
    module = nn.Identity()
    module.forward = lambda: torch.ones(2)
    torch.set_default_dtype(torch.bfloat16)
    try:
        assert functional_call(module, {}).dtype is jt.bfloat16
    finally:
        torch.set_default_dtype(torch.float32)
    assert jt.ones(2).dtype is jt.float32
