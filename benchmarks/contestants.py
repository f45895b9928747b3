"""Each contestant turns a program's name and sizes into a call that waits for its result."""

import jax
import torch

import jtransforms as jt
from benchmarks import twins
from benchmarks.programs import PROGRAMS


def on_jtransforms(name, sizes, wrap=jt.jit):
    function, arguments = PROGRAMS[name](jt, **sizes)
    function, arguments = wrap(function), jax.tree.map(jt.tensor, arguments)
    return lambda: jax.block_until_ready(function(*arguments))


def on_jax(name, sizes, wrap=jax.jit):
    arguments = list(jax.device_put(PROGRAMS[name](torch, **sizes)[1]))
    if name != "cache_decode":
        function = wrap(getattr(twins, name))
        return lambda: jax.block_until_ready(function(*arguments))
    function = wrap(twins.cache_decode, donate_argnums=(0, 1))

    def step():
        out, *arguments[:2] = function(*arguments)
        return out.block_until_ready()

    return step


def on_torch(name, sizes, wrap=lambda function: function):
    function, arguments = PROGRAMS[name](torch, **sizes)
    function, arguments = wrap(function), jax.tree.map(torch.tensor, arguments)
    return lambda: function(*arguments)


CONTESTANTS = {
    "jtransforms": on_jtransforms,
    "JAX": on_jax,
    "PyTorch": on_torch,
    "torch.compile": lambda name, sizes: on_torch(name, sizes, torch.compile),
}
