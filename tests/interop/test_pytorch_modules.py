"""What `functional_call` promises about a module's state, its autograd features and its errors."""

import collections
import copy
import dataclasses
import functools
import subprocess
import sys

import numpy as np
import pytest

import jtransforms as jt
from jtransforms.func import functional_call, stack_module_state
from support import assert_close, normal, require, traces

torch = require("torch")
nn = torch.nn
X = normal(2, 3)


def ours(named):
    return {name: jt.as_tensor(tensor) for name, tensor in named}


class Scaled(nn.Module):
    """Runs a function of its input times a parameter."""

    def __init__(self, function):
        super().__init__()
        self.function = function
        self.w = nn.Parameter(torch.tensor([0.5, -1.0, 2.0]))

    def forward(self, x):
        return self.function(x * self.w)


def check_gradient(module, transform=lambda f: f):
    loss = lambda params, x: functional_call(module, params, x).sum()
    got = transform(jt.vmap(jt.grad(loss), (None, 0)))(
        ours(module.named_parameters()), jt.tensor(X)
    )
    for i, x in enumerate(torch.tensor(X)):
        module.zero_grad()
        module(x).sum().backward()
        assert_close([g[i] for g in got.values()], [p.grad for p in module.parameters()])


def test_importing_the_package_leaves_pytorch_alone():
    code = (
        "import sys, jtransforms; jtransforms.ones(1) + [1.0][0]; assert 'torch' not in sys.modules"
    )
    subprocess.run([sys.executable, "-c", code], check=True, timeout=120)


def test_tensors_and_dtypes_of_pytorch_are_accepted():
    theirs = torch.tensor(X, requires_grad=True).T
    assert jt.as_tensor(theirs).stride() == jt.tensor(theirs).stride() == (1, 3)
    assert_close(theirs + jt.tensor(X).T, 2 * X.T)
    assert (
        jt.tensor(theirs.bfloat16()).dtype is jt.zeros(1, dtype=torch.bfloat16).dtype is jt.bfloat16
    )
    assert jt.ones(1).view(torch.int32).item() == 0x3F800000
    assert jt.ones(1).to(theirs.half()).dtype is jt.float16
    assert jt.ones(1).to(torch.device("cpu"), torch.long).dtype == jt.int64
    source = torch.zeros(2)
    converted = jt.as_tensor(source)
    source += 1
    assert converted.tolist() == [0, 0]


def tied():
    model = nn.Sequential(nn.Linear(3, 3, bias=False), nn.Tanh(), nn.Linear(3, 3, bias=False))
    model[2].weight = model[0].weight
    return model


def test_tied_weights_share_one_tensor_unless_untied():
    model, w = tied(), normal(3, 3)
    check_gradient(model)
    untied = functional_call(model, {"0.weight": w}, X, tie_weights=False)
    assert_close(untied, np.tanh(X @ w.T) @ model[2].weight.detach().numpy().T)
    with pytest.raises(ValueError, match="tied"):
        functional_call(model, {"0.weight": jt.tensor(w), "2.weight": jt.tensor(w)}, X)


def test_names_are_checked():
    model, w = nn.Linear(3, 3), jt.ones(3, 3)
    with pytest.raises(
        RuntimeError, match=r"Unexpected key\(s\): \['b'\]. Missing key\(s\): \['bias'\]"
    ):
        functional_call(model, {"weight": w, "b": w}, X, strict=True)
    with pytest.raises(ValueError, match="more than one"):
        functional_call(model, [{"weight": w}, {"weight": w}], X)
    with pytest.raises(TypeError, match="torch.nn.Module"):
        functional_call(len, {}, X)
    functional_call(tied(), {"2.weight": w}, X, strict=True)


class Counter(nn.Module):
    def __init__(self):
        super().__init__()
        self.register_buffer("total", torch.zeros(3))
        self.history = []

    def forward(self, x, fails=False):
        self.total = self.total + x.sum(0)
        self.last = x
        self.history.append(x)
        return torch.mkldnn_max_pool2d(x, 2) if fails else self.total


def test_a_reassigned_buffer_comes_back_in_the_dict():
    buffers = {"total": jt.ones(3)}
    jt.jit(lambda buffers: functional_call(Counter(), buffers, X))(buffers)
    assert_close(buffers["total"], 1 + X.sum(0))


def test_an_unsupported_function_is_named_and_the_module_is_restored():
    model = Counter()
    total, attributes = model.total, dict(vars(model))
    with pytest.raises(NotImplementedError, match="torch.mkldnn_max_pool2d"):
        functional_call(model, {"total": jt.ones(3)}, X, {"fails": True})
    assert model.total is total and not model.history and vars(model).keys() == attributes.keys()
    assert all(vars(model)[name] is value for name, value in attributes.items())
    assert type(torch.ones(1)) is torch.Tensor and torch.is_grad_enabled()


def test_a_compiled_call_follows_later_changes_to_the_module():
    model = nn.Sequential(nn.Linear(3, 3), nn.BatchNorm1d(3)).eval()
    inner = jt.jit(lambda x: functional_call(model, {}, x), check_indices=False)
    run = jt.jit(lambda x: inner(x))

    def agrees(count):
        want = copy.deepcopy(model)(torch.tensor(X))
        assert_close(run(X), want, 1e-3)
        assert traces(run) == count

    inner(X)
    agrees(1)
    model[0].weight.data.mul_(2)
    agrees(1)
    model[0].bias.data = torch.ones(3)
    agrees(1)
    model.train()
    agrees(2)
    model.eval()
    agrees(2)
    model[0].weight = nn.Parameter(torch.eye(3))
    agrees(3)


def test_an_ensemble_runs_on_a_module_without_values():
    models = [nn.Sequential(nn.Linear(3, 2), nn.BatchNorm1d(2)).eval() for _ in range(2)]
    skeleton = copy.deepcopy(models[0]).to("meta")
    got = jt.vmap(lambda state: functional_call(skeleton, state, X))(stack_module_state(models))
    assert_close(got, torch.stack([model(torch.tensor(X)) for model in models]))
    with pytest.raises(RuntimeError, match="meta device"):
        functional_call(skeleton, {}, X)
    with pytest.raises(RuntimeError, match="training/eval"):
        stack_module_state([models[0].train(), models[1]])


class Bent(torch.autograd.Function):
    """Its backward is not the derivative of its forward."""

    @staticmethod
    def forward(ctx, x, factor):
        ctx.save_for_backward(x)
        ctx.factor, ctx.kept = factor, []
        ctx.kept.append(x.cos())
        return x.round()

    @staticmethod
    def backward(ctx, gradient):
        (x,) = ctx.saved_tensors
        return ctx.factor * gradient * torch.sin(x) + ctx.kept[0] * torch.ones(3), None


class Once(torch.autograd.Function):
    @staticmethod
    def forward(x):
        return x * 2

    @staticmethod
    def setup_context(ctx, inputs, output):
        ctx.save_for_backward(output)

    @staticmethod
    @torch.autograd.function.once_differentiable
    def backward(ctx, gradient):
        return gradient * ctx.saved_tensors[0]


bent = Bent.apply


def partly_constant(x):
    with torch.no_grad():
        scale = x.exp()
        with torch.enable_grad():
            shift = x.sin()
    return x * scale + shift


def checkpointed(reentrant):
    checkpoint = require("torch.utils.checkpoint").checkpoint
    return lambda x: checkpoint(lambda y: bent(y, 2.0) * y, x, use_reentrant=reentrant)


@pytest.mark.parametrize("transform", [lambda f: f, jt.jit], ids=["eager", "jit"])
@pytest.mark.parametrize(
    "function",
    [lambda x: bent(x, 3.0), Once.apply, partly_constant, checkpointed(True), checkpointed(False)],
    ids=["function", "setup_context", "no_grad", "reentrant", "checkpoint"],
)
def test_autograd_features_inside_a_module_are_honoured(function, transform):
    check_gradient(Scaled(function), transform)


def test_derivatives_that_would_be_lost_are_refused():
    loss = lambda module: lambda x: functional_call(module, {}, x).sum()
    x = jt.tensor(X[0])
    with pytest.raises(RuntimeError, match="twice"):
        jt.jacrev(jt.grad(loss(Scaled(Once.apply))))(x)
    with pytest.raises(NotImplementedError, match="jvp"):
        jt.jvp(loss(Scaled(Once.apply)), (x,), (x,))
    with torch.no_grad(), pytest.raises(RuntimeError, match="jt.no_grad"):
        jt.grad(loss(Scaled(torch.sin)))(x)


def test_forward_mode_and_second_derivatives():
    module = Scaled(torch.tanh)
    got = jt.hessian(lambda x: functional_call(module, {}, x).sum())(jt.tensor(X[0]))
    assert_close(
        got, torch.autograd.functional.hessian(lambda x: module(x).sum(), torch.tensor(X[0]))
    )


def test_dropout_draws_afresh_under_jit():
    run = jt.jit(lambda x: functional_call(nn.Dropout(), {}, x))
    assert run(jt.ones(64)).tolist() != run(jt.ones(64)).tolist()


@pytest.mark.parametrize("slots", [False, True])
def test_any_object_carries_results_out_of_a_transform(slots):
    kind = dataclasses.make_dataclass("Report", ["label", "values"], slots=slots)
    module = Scaled(lambda x: kind("doubled", [2 * x]))
    report = jt.jit(jt.vmap(lambda x: functional_call(module, {}, x)))(X)
    assert report.label == "doubled"
    assert_close(report.values, module(torch.tensor(X)).values)


def test_a_tensor_kept_by_a_hook_converts_or_becomes_one_of_pytorch():
    model, kept = nn.Tanh(), []
    model.register_forward_hook(lambda module, inputs, output: kept.append(output))
    functional_call(model, {}, X)
    assert_close(jt.as_tensor(kept[0]), np.tanh(X))
    assert type(kept[0].sin()) is torch.Tensor
    kept[0][0].zero_()
    assert_close(jt.as_tensor(kept[0]), np.tanh(X) * np.float32([[0], [1]]))
    both = lambda x: (functional_call(model, {}, x) + kept[-1].sin()).sum()
    want = torch.func.grad(lambda x: (x.tanh() + x.tanh().sin()).sum())(torch.tensor(X))
    for transform in (lambda f: f, jt.vmap, jt.jit):
        assert_close(transform(jt.grad(both))(jt.tensor(X)), want)


class Packed(nn.Module):
    def __init__(self):
        super().__init__()
        self.lstm = nn.LSTM(2, 2, bidirectional=True)

    def forward(self, x):
        packed = nn.utils.rnn.pack_padded_sequence(x, [2, 3, 2], True, enforce_sorted=False)
        output, state = self.lstm(packed)
        return nn.utils.rnn.pad_packed_sequence(output, True, -1.0, 4), state


@pytest.mark.parametrize(
    "make",
    [
        Packed,
        lambda: nn.utils.parametrizations.weight_norm(nn.Linear(2, 2)),
        lambda: nn.MaxPool1d(2, return_indices=True),
    ],
    ids=["packed", "weight_norm", "indices"],
)
def test_layers_that_call_private_functions(make):
    module, x = make(), normal(3, 3, 2)
    assert_close(jt.jit(lambda x: functional_call(module, {}, x))(x), module(torch.tensor(x)))


F, Variable = nn.functional, torch.autograd.Variable
IDIOMS = {
    "variable": lambda x: Variable(x) * torch.Tensor(x),
    "filled_variable": lambda x: Variable(torch.FloatTensor([0, 0, 0]).fill_(2)) * x,
    "filled_parameter": lambda x: nn.Parameter(torch.Tensor([0, 0, 0]).add_(2)).detach() * x,
    "in_place": lambda x: torch.clamp_(x.clone(), 0, 1) + x * x.get_device(),
    "init": lambda x: nn.init.constant_(torch.empty(3), 2) * x,
    "composite": lambda x: F.linear_cross_entropy(x, torch.eye(3), torch.tensor(1)),
    "aten": lambda x: torch.ops.aten.mul.Tensor(x, torch.ops.aten.gelu(x)),
    "copies": lambda x: copy.deepcopy(x.detach()).add_(1) * copy.copy(x.detach()) * x,
    "pad_sequence": lambda x: nn.utils.rnn.pad_sequence([x, x[:2]]),
    "vmap": lambda x: torch.vmap(torch.mul, (0, None), 1)(x, x.sin())[0],
    "distribution": lambda x: torch.distributions.Normal(x, x.exp(), True).log_prob(2 * x),
}


@pytest.mark.parametrize("name", IDIOMS)
def test_idioms_inside_a_module(name):
    check_gradient(Scaled(IDIOMS[name]), jt.jit)


@pytest.mark.parametrize("transform", [lambda f: f, jt.vmap, jt.jit], ids=["eager", "vmap", "jit"])
def test_a_distribution_still_validates_its_arguments(transform):
    module = Scaled(lambda x: torch.distributions.Normal(0.0, x, validate_args=True).entropy())
    with pytest.raises(ValueError, match="distribution"):
        transform(lambda x: functional_call(module, {}, x))(jt.ones(2, 3))


def test_gamma_and_dirichlet_samples_have_the_right_means_and_derivatives_of_those():
    def means(x):
        gamma, dirichlet = torch.distributions.Gamma(x, 1.0), torch.distributions.Dirichlet(x)
        return torch.stack([gamma.rsample((20_000,)), dirichlet.rsample((20_000,))]).mean(1)

    jt.manual_seed(0)
    a, along, module = np.float32([0.01, 0.5, 3]), np.float32([1, 1, 0]), Scaled(means)
    run = lambda w: functional_call(module, {"w": w}, jt.ones(3))
    mean, slope = jt.jit(lambda w, v: jt.jvp(run, (w,), (v,)))(a, along)
    # The largest standard errors are 0.012 and 0.024.
    np.testing.assert_allclose(mean, [a, a / a.sum()], atol=0.05)
    np.testing.assert_allclose(slope, [along, along / a.sum() - 2 * a / a.sum() ** 2], atol=0.1)


@pytest.mark.parametrize("ends", [[7, 7, 7], [0, 1, 7], [1, 2, 3], [0, 0, 0], [1, 5, 6]])
def test_grouped_products_with_empty_groups_and_spare_rows(ends):
    rows, weights, want = normal(7, 2), normal(3, 2, 4), np.zeros((7, 4), np.float32)
    for start, end, weight in zip([0, *ends], ends, weights, strict=False):
        want[start:end] = rows[start:end] @ weight
    arguments = rows, weights, np.int32(ends)
    assert_close(grouped(*arguments), [want, want.T])
    with pytest.raises(RuntimeError, match="offsets must rise"):
        grouped(rows, weights, np.int32([2, 1, 7]))


class Grouped(nn.Module):
    def forward(self, a, b, ends):
        return [F.grouped_mm(a, b, offs=ends), F.grouped_mm(b.mT, a.mT, offs=ends)]


grouped = jt.jit(lambda *arguments: functional_call(Grouped(), {}, arguments))


@pytest.mark.parametrize("shape", [(2, 2, 9, 8), (2, 9, 8), (1, 2, 9, 8, 4)])
def test_fractional_max_pooling(shape):
    rank, x = 3 if len(shape) == 5 else 2, normal(*shape).round()
    samples = torch.rand(2, 2, rank, generator=torch.Generator().manual_seed(0))
    layer = getattr(nn, f"FractionalMaxPool{rank}d")
    module = layer((2, 3, 2)[:rank], (5, 4, 1)[:rank], None, True, samples)
    assert_close(jt.jit(lambda x: functional_call(module, {}, x))(x), module(torch.tensor(x)))


def test_a_compiled_module_runs_as_written():
    def backend(graph, inputs):
        raise AssertionError("nothing should be compiled")

    module = Scaled(torch.sin)
    got = functional_call(torch.compile(module, backend=backend), {}, X)
    assert_close(got, module(torch.tensor(X)))


def test_a_hook_may_bring_in_our_tensors():
    model = nn.Sequential(nn.Tanh(), nn.Linear(3, 1))

    def loss(steering):
        with model[0].register_forward_hook(lambda module, inputs, output: steering * output):
            return functional_call(model, {}, X[0]).sum()

    assert_close(jt.grad(loss)(jt.ones(3)), np.tanh(X[0]) * model[1].weight.detach().numpy()[0])


def test_a_table_cached_during_a_call_still_serves_pytorch():
    table = functools.cache(lambda: torch.arange(3))
    module = Scaled(lambda x: x * table())
    got = jt.jit(lambda x: functional_call(module, {}, x))(X)
    check_gradient(module)
    assert_close(got, X * np.float32([0, -1, 4]))


def test_a_parameter_of_pytorch_keeps_requires_grad():
    module = Scaled(lambda x: x * module.w.requires_grad)
    for params in ({}, dict(module.named_parameters())):
        assert_close(functional_call(module, params, X), module(torch.tensor(X)))


def test_nested_containers_are_restored_after_an_error():
    module = Scaled(lambda x: module.log["inputs"][0].append(x) or 1 / 0)
    module.log = {"inputs": [collections.deque([1], maxlen=1)]}
    with pytest.raises(ZeroDivisionError):
        functional_call(module, {}, X)
    assert list(module.log["inputs"][0]) == [1]


def test_effects_that_would_be_lost_are_refused():
    lazy, base = nn.LazyLinear(2), torch.zeros(3)
    with pytest.raises(RuntimeError, match="lazy"):
        functional_call(lazy, {}, X)
    with pytest.raises(RuntimeError, match="lazy"):
        jt.as_tensor(lazy.weight)
    assert lazy.has_uninitialized_params()
    head, tail = base[:2], base[2:]
    assert_close(functional_call(Scaled(lambda x: head.add_(1) + tail), {}, X), np.float32([1, 1]))
    assert base.tolist() == [1, 1, 0]
    with pytest.raises(NotImplementedError, match="shares its memory"):
        functional_call(Scaled(lambda x: head.add_(1).sum() + base), {}, X)


@pytest.mark.parametrize("compiler", [lambda f: f, jt.jit], ids=["eager", "jit"])
def test_a_module_seeds_and_restores_the_generator_that_it_draws_from(compiler):
    def fixed_noise(x):
        with torch.random.fork_rng(devices=[]):
            torch.manual_seed(7)
            return torch.randn(3)

    module, before = Scaled(fixed_noise), jt.get_rng_state()
    got = compiler(lambda x: functional_call(module, {}, x))(X)
    assert jt.equal(jt.get_rng_state(), before)
    assert_close(got, jt.randn(3, generator=jt.Generator().manual_seed(7)).numpy())
