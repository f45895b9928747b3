"""Times what changes from call to call: Python state, the lengths in a batch, and a loop's steps.

python -m benchmarks.dynamic [--write docs/performance.md]
"""

import argparse
import copy
from pathlib import Path

import equinox.internal as eqxi
import jax
import jax.numpy as jnp
import numpy as np
import torch
import transformers

import jtransforms as jt
from benchmarks import ragged
from benchmarks.measure import check, figure, replace_figures, seconds, table

STEPS, BATCHES = 1000, 50


def _jagged(parts):
    return jt.nested.nested_tensor([jt.tensor(part) for part in parts], layout=jt.jagged)


def _per_example():
    return jt.jit(jt.vmap(jt.grad(lambda w, x: ragged.block(jt, w, x)), (None, 0)))


def per_example_gradients():
    weights, parts = ragged.data(64)
    w, x, step = jax.tree.map(jt.tensor, weights), _jagged(parts), _per_example()
    padded, keep = ragged.padded_batch(parts)
    one = lambda w, x, keep: ragged.padded_loss(w, x[None], keep[None])
    theirs, arrays = jax.jit(jax.vmap(jax.grad(one), (None, 0, 0))), jax.device_put(weights)
    return lambda: step(w, x), lambda: theirs(arrays, padded, keep)


def programs_for_many_batches():
    """Return how many programs the per-example gradients of differently ragged batches take."""
    step, traces = _per_example(), 0
    for seed in range(BATCHES):
        weights, parts = ragged.data(64, seed)
        before = step.explain()
        jax.block_until_ready(step(weights, _jagged(parts)))
        traces += step.explain() != before
    return traces


def loop_gradient():
    rng = np.random.default_rng(0)
    w, h = (jnp.asarray(rng.normal(size=(n, 128)) / 16, jnp.float32) for n in (128, 32))

    def ours(w, h, count):
        body = lambda i, h: (i + 1, 0.99 * h + 0.02 * (h @ w).tanh())
        return jt.while_loop(lambda i, h: i < count, body, (0, h))[1].square().sum()

    def theirs(w, h, count):
        body = lambda c: (c[0] + 1, 0.99 * c[1] + 0.02 * jnp.tanh(c[1] @ w))
        options = {"kind": "checkpointed", "max_steps": STEPS}
        return jnp.sum(eqxi.while_loop(lambda c: c[0] < count, body, (0, h), **options)[1] ** 2)

    given, steps = (w, h, jnp.asarray(STEPS)), (jt.jit(jt.grad(ours)), jax.jit(jax.grad(theirs)))
    tensors = tuple(map(jt.tensor, given))
    return lambda: steps[0](*tensors), lambda: steps[1](*given)


def _trainer(model):
    optimizer = torch.optim.AdamW(model.parameters(), 1e-5)

    def step(x):
        optimizer.zero_grad()
        loss = model(x).square().mean()
        loss.backward()
        optimizer.step()
        return loss.detach()

    return step, optimizer


def _deep_model():
    """100 layers, and so 200 parameters."""
    torch.manual_seed(0)
    return torch.nn.Sequential(*(torch.nn.Linear(32, 32) for _ in range(100))), torch.randn(16, 32)


def training_step():
    model, x = _deep_model()
    ours, theirs = jt.jit(_trainer(jt.adopt(copy.deepcopy(model)))[0]), _trainer(model)[0]
    given = jt.tensor(x)
    return lambda: ours(given), lambda: theirs(x)


def state_check():
    """Two calls that compute next to nothing, of which one reaches that model and optimizer."""
    model, x = _deep_model()
    step, optimizer = _trainer(jt.adopt(model))
    step(x)
    given, reaching = jt.ones(()), lambda x: x * len(model) * len(optimizer.state)
    ours, pure = jt.jit(reaching), jt.jit(lambda x: x * 100 * 200)
    return lambda: ours(given), lambda: pure(given)


def decoding():
    torch.manual_seed(0)
    sizes = {
        "hidden_size": 64,
        "intermediate_size": 128,
        "num_attention_heads": 4,
        "vocab_size": 256,
    }
    config = transformers.LlamaConfig(num_hidden_layers=2, eos_token_id=None, **sizes)
    model, prompt = transformers.LlamaForCausalLM(config).eval(), torch.randint(1, 256, (1, 6))
    generate = lambda model: np.array(
        model.generate(prompt, max_new_tokens=8, pad_token_id=0).tolist()
    )
    adopted = jt.adopt(copy.deepcopy(model))
    return lambda: generate(adopted), lambda: generate(model)


RACES = {
    "Per-example gradients of `ragged_block`, 64 sequences": (per_example_gradients, "JAX, padded"),
    "Gradient of a `while_loop` of 1,000 steps of a 32 x 128 layer": (loop_gradient, "Equinox"),
    "An adopted AdamW step, 200 parameters": (training_step, "PyTorch"),
    "A compiled call that only reaches that model and optimizer": (state_check, "A pure one"),
    "Uncompiled `generate` of 8 tokens, two Llama layers of width 64": (decoding, "PyTorch"),
}


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--write", type=Path, help="a page whose figures to replace")
    options, rows = parser.parse_args(), []
    for name, (prepare, peer) in RACES.items():
        runs = [lambda run=run: jax.block_until_ready(run()) for run in prepare()]
        for _ in range(3):  # an optimizer's first steps make its state
            check(runs[0](), runs[1](), name)
        ours, theirs = seconds(dict(enumerate(runs))).values()
        rows.append([name, figure(ours * 1e3), peer, figure(theirs * 1e3), figure(theirs / ours)])
        print(rows[-1], flush=True)
    count = f"{BATCHES} such ragged batches, of random lengths, take {programs_for_many_batches()} programs."
    print(text := f"{table(['Work', 'Our ms', 'Peer', 'Its ms', 'Ratio'], rows)}\n\n{count}")
    if options.write:
        replace_figures(options.write, "dynamic figures", text)


if __name__ == "__main__":
    main()
