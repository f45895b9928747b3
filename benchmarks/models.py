"""Races whole models, and a Laplacian, against the strongest peer for each job.

python -m benchmarks.models [MODEL ...] [--no-compile] [--write docs/performance.md]
"""

import argparse
import copy
import time
import warnings
from pathlib import Path

import folx
import jax
import jax.numpy as jnp
import numpy as np
import torch
import torch.nn.functional as F
from opacus import GradSampleModule
from opacus.grad_sample import GradSampleModuleFastGradientClipping

import jtransforms as jt
from benchmarks.measure import check, figure, peak_megabytes, replace_figures, seconds, table
from benchmarks.modules import MODELS

OURS = "jtransforms"


def losses(functional, scores, labels):
    """One loss for each example."""
    each = functional.cross_entropy(scores.flatten(0, -2), labels.flatten(), reduction="none")
    return each.view(len(labels), -1).mean(1)


def on_jtransforms(model, x, y, clipped):
    def loss(p, x, y):
        return losses(jt.nn.functional, jt.func.functional_call(model, p, (x,)), y).sum()

    def private(p, x, y):
        each = jt.vmap(jt.grad(lambda p, x, y: loss(p, x[None], y[None])), in_dims=(None, 0, 0))(
            p, x, y
        )
        factor = 1 / sum(g.flatten(1).square().sum(1) for g in each.values()).sqrt().clamp(min=1.0)
        return {k: jt.einsum("i,i...->...", factor, g) for k, g in each.items()}

    step = jt.jit(private if clipped else jt.grad(loss))
    arguments = (
        {k: jt.as_tensor(p.detach()) for k, p in model.named_parameters()},
        jt.as_tensor(x),
        jt.as_tensor(y),
    )
    return lambda: jax.block_until_ready(step(*arguments))


def on_torch(model, x, y, wrap=lambda f: f):
    loss, named = wrap(lambda x, y: losses(F, model(x), y).sum()), dict(model.named_parameters())
    return lambda: dict(
        zip(named, torch.autograd.grad(loss(x, y), list(named.values())), strict=True)
    )


def on_opacus(model, x, y):
    hooked = GradSampleModule(model, loss_reduction="sum")

    def step():
        hooked.zero_grad(set_to_none=True)
        losses(F, hooked(x), y).sum().backward()
        each = {k: p.grad_sample for k, p in model.named_parameters()}
        factor = 1 / torch.stack([g.flatten(1).norm(dim=1) for g in each.values()]).norm(
            dim=0
        ).clamp(min=1.0)
        return {k: torch.einsum("i,i...->...", factor, g) for k, g in each.items()}

    return step


def on_ghost(model, x, y):
    hooked = GradSampleModuleFastGradientClipping(model, loss_reduction="sum", max_grad_norm=1.0)

    def step():
        hooked.zero_grad(set_to_none=True)
        each = losses(F, hooked(x), y)
        each.sum().backward(retain_graph=True)
        hooked.zero_grad(set_to_none=True)
        hooked.disable_hooks()
        (each * hooked.get_clipping_coef()).sum().backward()
        hooked.enable_hooks()
        return {k: p.grad for k, p in model.named_parameters()}

    return step


def trainer(model, x, y, wrap=lambda f: f):
    optimizer = torch.optim.AdamW(model.parameters(), 1e-5)

    def step(x, y):
        optimizer.zero_grad()
        loss = losses(F, model(x), y).mean()
        loss.backward()
        optimizer.step()
        return loss.detach()

    step = wrap(step)
    return lambda: step(x, y).item()


JOBS = {
    "gradient": {
        OURS: lambda *given: on_jtransforms(*given, clipped=False),
        "PyTorch": on_torch,
        "torch.compile": lambda *given: on_torch(*given, torch.compile),
    },
    "clipped": {
        OURS: lambda *given: on_jtransforms(*given, clipped=True),
        "Opacus": on_opacus,
        "Opacus, ghost": on_ghost,
    },
    "AdamW step": {
        OURS: lambda model, x, y: trainer(jt.adopt(model), x, y, jt.jit),
        "PyTorch": trainer,
    },
}


def laplacians(has_gradient):
    """A tanh network with 32 inputs and three hidden layers of 128, at 256 points."""
    rng, shapes = np.random.default_rng(0), [(32, 128), (128, 128), (128, 128), (128, 1)]
    weights = [
        jnp.asarray(rng.normal(size=shape) / shape[0] ** 0.5, jnp.float32) for shape in shapes
    ]
    points = jnp.asarray(rng.normal(size=(256, 32)), jnp.float32)

    def step(xp, library, laplacian):
        def field(weights, x):
            for weight in weights[:-1]:
                x = xp.tanh(x @ weight)
            return (x @ weights[-1])[0]

        loss = lambda w, xs: (library.vmap(laplacian(lambda x: field(w, x)))(xs) ** 2).mean()
        return library.jit(library.grad(loss) if has_gradient else loss)

    ours = step(jt, jt, jt.func.laplacian)
    theirs = step(jnp, jax, lambda f: lambda x: folx.forward_laplacian(f)(x).laplacian)
    tensors = jax.tree.map(jt.tensor, (weights, points))
    return {
        OURS: lambda: jax.block_until_ready(ours(*tensors)),
        "folx": lambda: jax.block_until_ready(theirs(weights, points)),
    }


def row(name, runs):
    results, first = {}, {}
    for who, run in runs.items():
        start = time.perf_counter()
        results[who] = run()
        first[who] = time.perf_counter() - start
        check(results[who], results[OURS], f"{name}: {who}")
        run()  # an optimizer's second step is the first with its state
    times = seconds(runs)
    best = min((who for who in runs if who != OURS), key=times.get, default=None)
    cells = [
        name,
        figure(times[OURS] * 1e3),
        "",
        "",
        f"{first[OURS]:.1f}",
        f"{peak_megabytes(runs[OURS]):.0f}",
    ]
    if best is not None:
        cells[2:4] = best, f"{times[OURS] / times[best]:.2f}"
        cells[4] += f" ({first['torch.compile']:.0f})" if "torch.compile" in first else ""
        cells[5] += f" ({peak_megabytes(runs[best]):.0f})"
    print(cells, flush=True)
    return cells


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("models", nargs="*", default=list(MODELS))
    parser.add_argument("--no-compile", action="store_true", help="leave torch.compile out")
    parser.add_argument("--write", type=Path, help="a page whose figures to replace")
    options, rows = parser.parse_args(), []
    warnings.simplefilter("ignore")
    for job, contestants in JOBS.items():
        for name in options.models[: 1 if job == "AdamW step" else None]:
            torch.manual_seed(0)
            model, x, y = MODELS[name]()
            runs = {
                who: prepare(copy.deepcopy(model), x, y)
                for who, prepare in contestants.items()
                # Opacus takes only its own LSTM class.
                if not (name == "lstm" and "Opacus" in who)
                and not (options.no_compile and "compile" in who)
            }
            rows.append(row(f"`{name}`, {job}", runs))
    rows += [row("Laplacian", laplacians(False)), row("Laplacian, gradient", laplacians(True))]
    header = (
        "Work",
        "Our ms",
        "Fastest peer",
        "Our time over its",
        "First call, s (torch.compile)",
        "Peak MB (peer)",
    )
    print(text := table(header, rows))
    if options.write:
        replace_figures(options.write, "model figures", text)


if __name__ == "__main__":
    main()
