"""A transformer block on sequences of uneven length: nested, padded, and one at a time."""

import jax
import jax.numpy as jnp
import numpy as np
import torch

import jtransforms as jt
from benchmarks.programs import normal

WIDTH, HEADS, LONGEST = 256, 4, 512


def data(sequences, seed=0):
    """Return the weights and the sequences. One has 512 tokens, and the median about 40."""
    rng = np.random.default_rng(seed)
    lengths = [LONGEST, *rng.lognormal(3.7, 0.9, sequences - 1).clip(4, LONGEST).astype(int)]
    weights = normal(
        0, 0.05, qkv=(WIDTH, 3 * WIDTH), up=(WIDTH, 4 * WIDTH), down=(4 * WIDTH, WIDTH)
    )
    return weights, [rng.normal(size=(n, WIDTH)).astype(np.float32) for n in lengths]


def block(xp, w, x):
    """The loss of one sequence, or of a nested batch."""
    q, k, v = (t.unflatten(-1, (HEADS, -1)).transpose(-2, -3) for t in (x @ w["qkv"]).chunk(3, -1))
    h = x + xp.nn.functional.scaled_dot_product_attention(q, k, v).transpose(-2, -3).flatten(-2)
    return (h + (h @ w["up"]).tanh() @ w["down"]).square().sum()


def nested(weights, parts, gradient):
    w = jax.tree.map(jt.tensor, weights)
    x = jt.nested.nested_tensor([jt.tensor(part) for part in parts], layout=jt.jagged)
    loss = lambda w, x: block(jt, w, x)
    step = jt.jit(jt.grad(loss) if gradient else loss)
    return lambda: jax.block_until_ready(step(w, x))


def padded_batch(parts):
    x = jnp.stack([np.pad(part, ((0, LONGEST - len(part)), (0, 0))) for part in parts])
    return x, jnp.arange(LONGEST) < jnp.array([len(part) for part in parts])[:, None]


def padded_loss(w, x, keep):
    q, k, v = (t.reshape(*keep.shape, HEADS, -1) for t in jnp.split(x @ w["qkv"], 3, -1))
    h = x + jax.nn.dot_product_attention(q, k, v, mask=keep[:, None, None]).reshape(x.shape)
    return jnp.sum((h + jnp.tanh(h @ w["up"]) @ w["down"]) ** 2 * keep[..., None])


def padded(weights, parts, gradient):
    step = jax.jit(jax.grad(padded_loss) if gradient else padded_loss)
    w, batch = jax.device_put(weights), padded_batch(parts)
    return lambda: jax.block_until_ready(step(w, *batch))


def looped(weights, parts, gradient):
    w, xs = jax.tree.map(torch.tensor, (weights, parts))
    loss = lambda w: sum(block(torch, w, x) for x in xs)
    step = torch.func.grad(loss) if gradient else loss
    return lambda: step(w)


CONTESTANTS = {"jtransforms": nested, "JAX": padded, "PyTorch": looped}
