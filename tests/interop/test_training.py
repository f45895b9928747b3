"""PyTorch's training code on adopted modules, compiled and not, against the same code in PyTorch."""

import copy
import functools
import gc
import io
import pickle
import subprocess
import sys

import jax
import numpy as np
import pytest

import jtransforms as jt
from support import assert_close, normal, require, traces

torch = require("torch")
nn, optim, F = torch.nn, torch.optim, torch.nn.functional
strict = functools.partial(jt.jit, fullgraph=True)
same = lambda thing: thing


def batch(seed):
    return torch.tensor(normal(4, 3, seed=seed)), torch.tensor(normal(4, 2, seed=seed))


def mlp(adopt, *middle):
    torch.manual_seed(0)
    return adopt(nn.Sequential(nn.Linear(3, 4), *middle, nn.Tanh(), nn.Linear(4, 2)))


def stepper(model, optimizer):
    def step(x, y):
        optimizer.zero_grad()
        loss = F.mse_loss(model(x), y)
        loss.backward()
        optimizer.step()
        return loss

    return step


def agree(run, tol=1e-4, compilers=(same, strict)):
    """Check `run(adopt, compile)`, uncompiled and compiled, against PyTorch."""
    want = run(same, same)
    for compiler in compilers:
        assert_close(run(jt.adopt, compiler), want, tol)


OPTIMIZERS = {
    "Adadelta": {},
    "Adafactor": {},
    "Adagrad": {"lr_decay": 0.1},
    "Adam": {"amsgrad": True, "weight_decay": 0.1},
    "AdamW": {"maximize": True},
    "Adamax": {},
    "ASGD": {"t0": 5},
    "Muon": {},
    "NAdam": {},
    "RAdam": {},
    "RMSprop": {"centered": True, "momentum": 0.5},
    "Rprop": {},
    "SGD": {"momentum": 0.9, "nesterov": True},
}


@pytest.mark.parametrize(
    ("name", "foreach"),
    [(name, x) for name in OPTIMIZERS for x in (False, True) if not (name == "Muon" and x)],
)
@pytest.mark.sweep
def test_an_optimizer_matches_pytorch_over_20_steps(name, foreach):
    def run(adopt, compiler):
        torch.manual_seed(0)
        model = adopt(nn.Linear(3, 2, bias=name != "Muon"))
        options = OPTIMIZERS[name] | ({"foreach": True} if foreach else {})
        optimizer = getattr(optim, name)(model.parameters(), lr=0.02, **options)
        schedule = optim.lr_scheduler.CosineAnnealingLR(optimizer, 30)
        step, losses = compiler(stepper(model, optimizer)), []
        for seed in range(20):
            losses.append(step(*batch(seed)).item())
            schedule.step()
        has_branches = name in ("Adafactor", "ASGD", "RAdam")
        assert compiler is same or has_branches or traces(step) <= 2
        return losses, model.state_dict()

    agree(run, 5e-3 if name == "Muon" else 1e-4)  # which computes in bfloat16


@pytest.mark.filterwarnings("ignore:.*runs uncompiled")
def test_lbfgs_calls_its_closure():
    def run(adopt, compiler):
        torch.manual_seed(0)
        model = adopt(nn.Linear(3, 2)).double()
        optimizer = optim.LBFGS(model.parameters(), 0.1, max_iter=2)
        closure = lambda x, y: stepper(model, optim.SGD(model.parameters(), 0.0))(
            x.double(), y.double()
        )
        step = compiler(lambda x, y: optimizer.step(lambda: closure(x, y)))
        return [step(*batch(0)).item() for _ in range(20)], model.state_dict()

    agree(run, compilers=(same, jt.jit))


def test_clipping_accumulation_schedules_and_averages_in_one_step():
    def run(adopt, compiler):
        model = mlp(adopt, nn.BatchNorm1d(4))
        optimizer = optim.SGD(model.parameters(), 0.1, momentum=0.5)
        schedule = optim.lr_scheduler.LambdaLR(optimizer, lambda n: 1 / (n + 1))
        average = optim.swa_utils.AveragedModel(
            model, multi_avg_fn=optim.swa_utils.get_ema_multi_avg_fn(0.5)
        )
        shadow, count, losses = copy.deepcopy(model), [0], []

        def step(x, y):
            loss = F.mse_loss(model(x), y)
            loss.backward()
            losses.append(loss.item())
            count[0] += 1
            if count[0] % 2 == 0:
                nn.utils.clip_grad_norm_(model.parameters(), 0.5)
                nn.utils.clip_grad_value_(model.parameters(), 0.1, foreach=True)
                optimizer.step(), optimizer.zero_grad(), schedule.step()
                average.update_parameters(model)
                for kept, now in zip(
                    shadow.state_dict().values(), model.state_dict().values(), strict=True
                ):
                    kept.copy_(0.5 * kept + 0.5 * now)

        step = compiler(step)
        for seed in range(12):
            step(*batch(seed))
        return losses, average.state_dict(), shadow.state_dict(), model.eval()(batch(0)[0])

    agree(run)


def test_adopting_keeps_objects_ties_and_gradients_and_release_undoes_it():
    model = mlp(same)
    model.tied, model.view = model[0].weight, nn.Parameter(model[0].weight.data[1:], False)
    model[0].bias.scale = 2
    model[0].bias.register_hook(lambda g: g * 0 + 7)
    parameters, x = list(model.parameters()), batch(0)[0]
    model(x).sum().backward()
    want = copy.deepcopy(model.state_dict()), 2 * model.tied.grad
    assert jt.adopt(model) is jt.adopt(model) is model
    model(x).sum().backward()
    for _ in range(2):
        assert all(
            a is b and isinstance(a, nn.Parameter)
            for a, b in zip(parameters, model.parameters(), strict=True)
        )
        assert_close((model.state_dict(), model.tied.grad), want)
        assert (model[0].bias.scale, model[0].bias.grad[0].item(), model.view.requires_grad) == (
            2,
            14,
            False,
        )
        model.tied.data[1, 0] += 1
        model.view[0, 0] -= 1
        assert jt.release(model) is model
    assert type(model.tied) is nn.Parameter and type(model(x)) is torch.Tensor
    with pytest.raises(RuntimeError, match="lazy"):
        jt.adopt(mixed := nn.Sequential(nn.Linear(1, 1), nn.LazyLinear(1)))
    assert type(mixed[0].weight) is nn.Parameter


class Doubled(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        return x.round()

    @staticmethod
    def backward(ctx, g):
        return 2 * g


def filled(model, x):
    out, total = torch.zeros(4, 3), torch.zeros(())
    out[:, 1:] += model(x)
    total += out.square().sum()
    return total


def hooked(model, x):
    model[0].register_full_backward_hook(lambda module, inward, outward: None)
    model[2].register_full_backward_hook(
        lambda module, inward, outward: (inward[0] * outward[0].mean(),)
    )
    return model(x).square().sum()


def penalised(model, x):
    x = x.clone().requires_grad_()
    (slope,) = torch.autograd.grad(model((2 * x).sin()).sum(), x, create_graph=True)
    return slope.square().sum() + torch.autograd.grad(slope.sum(), x, create_graph=True)[0].sum()


LOSSES = {
    "function": lambda model, x: Doubled.apply(model(x)).sum(),
    "filled": filled,
    "hooked": hooked,
    "penalised": penalised,
    "checkpoint": lambda model, x: (
        torch.utils.checkpoint.checkpoint(model, x, use_reentrant=False).exp().sum()
    ),
    "torch.func": lambda model, x: torch.func.jacrev(model[1:])(model[0](x[0])).square().sum(),
    "noise": lambda model, x: model(x + torch.randn_like(x) * torch.rand(4, 1)).square().sum(),
    "distribution": lambda model, x: (
        torch.distributions.Categorical(logits=model(x)).entropy().sum()
    ),
}


@pytest.mark.filterwarnings("ignore:Full backward hook")
@pytest.mark.parametrize("name", LOSSES)
def test_idioms_around_an_adopted_module(name):
    def run(adopt, compiler):
        model = mlp(adopt)
        model(batch(1)[0]).sum().backward()
        if name == "hooked":
            hooked(model, batch(1)[0])
        loss = LOSSES[name] if name != "hooked" else lambda model, x: model(x).square().sum()
        step = compiler(lambda x: loss(model, x).backward())
        step(batch(0)[0]), step(batch(2)[0])
        return [p.grad for p in model.parameters()]

    agree(run)


def test_a_module_that_is_not_adopted_still_gets_its_gradients_and_writes():
    def run(adopt, compiler):
        model, before, after = mlp(adopt), nn.Linear(3, 3), nn.BatchNorm1d(2)
        compiler(lambda x: after(model(before(x))).sin().sum().backward())(batch(0)[0])
        return before.weight.grad, model[0].weight.grad, after.weight.grad, after.running_mean

    with pytest.warns(UserWarning, match="jt.adopt"):
        agree(run, compilers=(same, jt.jit))


def test_a_write_that_cannot_reach_its_tensor_raises():
    model, out = mlp(jt.adopt), torch.zeros(4, 2)
    other = out[0]
    with pytest.raises(RuntimeError, match="shares its memory"):
        out.copy_(model(batch(0)[0]))
    with pytest.raises(RuntimeError, match="leaf"):
        model[0].weight.mul_(2)
    assert not other.any()


def test_transforms_map_and_differentiate_an_adopted_module():
    model, plain, (x, _) = mlp(jt.adopt), mlp(same), batch(0)
    slopes = jt.jit(jt.vmap(jt.grad(lambda row: model(row).sum())))(jt.tensor(x))
    slopes.square().sum().backward()
    want = torch.vmap(torch.func.grad(lambda row: plain(row).sum()))(x)
    want.square().sum().backward()
    assert_close((slopes, model[0].weight.grad), (want, plain[0].weight.grad))


@pytest.mark.parametrize("library", [torch, jt], ids=["torch.save", "jt.save"])
@pytest.mark.sweep
def test_a_resumed_run_equals_one_that_was_not_stopped(library):
    def start(compiler):
        model = mlp(jt.adopt, nn.Dropout(0.3), nn.BatchNorm1d(4), nn.Dropout(0.3))
        optimizer = optim.AdamW(model.parameters(), 0.01)
        return model, optimizer, compiler(stepper(model, optimizer))

    model, optimizer, step = start(strict)
    for seed in range(3):
        step(*batch(seed))
    library.save(
        (model.state_dict(), optimizer.state_dict(), torch.get_rng_state()), file := io.BytesIO()
    )
    want = [step(*batch(seed)) for seed in range(3, 6)], model.state_dict()
    for compiler, tol in ((strict, 0), (same, 1e-5)):
        model, optimizer, step = start(compiler)
        weights, moments, seed = library.load(io.BytesIO(file.getvalue()))
        (
            model.load_state_dict(weights),
            optimizer.load_state_dict(moments),
            torch.set_rng_state(seed),
        )
        assert_close(([step(*batch(seed)) for seed in range(3, 6)], model.state_dict()), want, tol)


def test_what_is_saved_opens_without_this_library(tmp_path):
    model, base = mlp(jt.adopt), jt.arange(6.0)
    model.tied = model[0].weight
    torch.save(
        {"model": model.state_dict(), "ours": (base, base[1::2].bfloat16(), base[2:])},
        tmp_path / "a",
    )
    script = """if True:
        import sys, torch
        loaded = torch.load(sys.argv[1])
        loaded["model"]["tied"].zero_(), loaded["ours"][0].neg_()
        assert not loaded["model"]["0.weight"].any() and "jtransforms" not in sys.modules
        assert [x.tolist() for x in loaded["ours"][1:]] == [[1, 3, 5], [-2, -3, -4, -5]]"""
    subprocess.run([sys.executable, "-c", script, tmp_path / "a"], check=True, timeout=120)
    twin = pickle.loads(pickle.dumps(model))
    assert type(twin.tied) is nn.Parameter and twin.tied is twin[0].weight
    del model.tied
    require("safetensors.torch").save_file(model.state_dict(), tmp_path / "b")
    assert_close(
        [jt.load(tmp_path / "b")[name] for name in model.state_dict()], model.state_dict(), 0
    )


def test_memory_is_flat():
    model = mlp(jt.adopt)
    step = strict(stepper(model, optim.Adam(model.parameters())))

    def usage(steps):
        for _ in range(steps):
            step(*batch(0))
        gc.collect()
        return len(jax.live_arrays()), len(gc.get_objects())

    (arrays, objects), (later_arrays, later_objects) = usage(50), usage(300)
    assert later_arrays == arrays and later_objects < objects + 100


TAKERS = {
    "loss module": lambda x, y: nn.CrossEntropyLoss(torch.tensor([1.0, 2, 3]))(x, y),
    "function": lambda x, y: (
        torch.cat([x, torch.ones(1, 3)]).sum()
        + torch.zeros(2, dtype=torch.float32, device=x.device)
    ),
    "normal": lambda x, y: torch.distributions.Normal(x, 2.0).log_prob(x.sin()),
    "categorical": lambda x, y: torch.distributions.Categorical(probs=x.exp()).log_prob(y),
    "multivariate": lambda x, y: torch.distributions.MultivariateNormal(x[0], x.t() @ x).log_prob(
        x
    ),
    "loader": lambda x, y: list(
        torch.utils.data.DataLoader(torch.utils.data.TensorDataset(x, y), 3)
    ),
    "only in PyTorch": lambda x, y: torch.geqrf(x.detach())[0] + x,
}


@pytest.mark.parametrize("name", TAKERS)
def test_pytorch_takes_our_tensors(name):
    def run(xp):
        x = xp.tensor(normal(4, 3), requires_grad=True)
        result = TAKERS[name](x, xp.tensor([0, 2, 1, 1]))
        (result[0][0] if name == "loader" else result).sum().backward()
        return result, x.grad

    assert_close(run(jt), run(torch), 1e-4)


def test_a_distribution_of_our_tensors_draws_for_each_example():
    draw = jt.vmap(
        lambda mean: torch.distributions.Normal(mean, 1.0).rsample(), randomness="different"
    )
    assert len(set(draw(jt.zeros(5)).tolist())) == 5


def test_call_torch_runs_any_pytorch_code_under_our_transforms():
    scale = torch.arange(3.0)
    energy = lambda x, *, power: (
        torch.func.jacfwd(torch.sin)(x * scale).to(x.dtype).pow(power).sum()
    )
    got = strict(jt.vmap(jt.grad(lambda x: jt.call_torch(energy, x, power=2))))(normal(2, 3))
    assert_close(got, torch.vmap(torch.func.grad(energy))(torch.tensor(normal(2, 3)), power=2))


def block():
    torch.manual_seed(0)
    layers = nn.Conv1d(4, 4, 1), nn.BatchNorm1d(4), nn.GroupNorm(2, 4), nn.LayerNorm(4)
    return nn.Sequential(
        *layers, nn.TransformerEncoderLayer(4, 2, 8, 0.0, batch_first=True), nn.Linear(4, 4)
    )


@pytest.mark.parametrize("library", [torch, jt], ids=["torch.autocast", "jt.autocast"])
def test_autocast_gives_each_layer_pytorchs_dtype(library):
    def run(adopt, compiler):
        model, x = adopt(block()), torch.tensor(normal(2, 4, 4))

        def step(x):
            with (torch if adopt is same else library).autocast("cpu"):
                outputs = [x := layer(x) for layer in model]
                outputs += [F.mse_loss(x, outputs[0]), torch.einsum("bij,bjk->bik", x.float(), x)]
            outputs[-2].backward()
            return outputs

        outputs = compiler(step)(x)
        return [np.array(y.dtype == torch.bfloat16) for y in outputs], outputs, model[5].weight.grad

    agree(run, 0.1)


def test_repeated_calls_on_adopted_tensors_follow_pytorchs_modes():
    plain = torch.randn(3, 3)
    weight, x = jt.adopt(plain.clone().requires_grad_()), jt.adopt(plain.clone())
    for _ in range(4):
        with torch.no_grad():
            assert not (x @ weight).requires_grad
            assert not weight[1:].requires_grad
            with torch.autocast("cpu"):
                assert (x @ weight).dtype == torch.bfloat16
        assert (x @ weight).requires_grad
        assert x.to(torch.float32) is x
        assert (x.to(torch.float64).dtype, x[..., 1:].shape) == (torch.float64, (3, 2))
        x[..., 1:].mul_(2), plain[..., 1:].mul_(2)
        assert (x * 2.0).tolist() == (plain * 2.0).tolist()
    assert (x.unsqueeze_(0).shape, x.device) == ((1, 3, 3), plain.device)


def test_uncompiled_generation_gives_pytorchs_tokens_every_time():
    transformers = require("transformers")
    torch.manual_seed(0)
    sizes = {"hidden_size": 32, "intermediate_size": 32, "num_attention_heads": 2, "vocab_size": 64}
    config = transformers.LlamaConfig(num_hidden_layers=1, eos_token_id=None, **sizes)
    model = transformers.LlamaForCausalLM(config).eval()
    adopted, options = jt.adopt(copy.deepcopy(model)), {"max_new_tokens": 4, "pad_token_id": 0}
    for prompt in torch.randint(1, 64, (4, 1, 5)):
        assert (
            adopted.generate(prompt, **options).tolist()
            == model.generate(prompt, **options).tolist()
        )
