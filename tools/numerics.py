"""Sweeps operators, and short chains of them, against PyTorch on large and awkward data.

python -m tools.numerics [--trials N] [--seed S]

A chain of correctly rounded operators must give PyTorch's bits. Any other must have PyTorch's NaNs and
infinities, and be about as close to the float64 result as PyTorch is.
"""

import argparse
import math
import random
import sys
from dataclasses import dataclass

import jax
import numpy as np
import torch

import jtransforms as jt


def _rows(x):
    return x.reshape(-1, x.shape[-1])


def _spread_over(xp, x, groups):
    """Add rows into a few, in the type that PyTorch's CPU kernel would need to be accurate."""
    rows = _rows(x).float() if xp is torch and x.dtype is torch.bfloat16 else _rows(x)
    index = xp.arange(len(rows)) % groups
    return rows.new_zeros(groups, rows.shape[1]).index_add(0, index, rows).to(x.dtype)


def _written(xp, x):
    x = x.clone()
    x[0] = x.flatten().flip(0).view(x.shape)[0]
    return x


#: These round correctly, and none ends in a product that a following sum could fuse with.
EXACT = {
    "add": lambda xp, x: x + 4096.0,
    "add_epsilon": lambda xp, x: x + 2.0**-27,
    "subtract": lambda xp, x: x - 4096.0,
    "one_minus": lambda xp, x: 1 - x,
    "divide": lambda xp, x: x / 7,
    "divide_by_huge": lambda xp, x: x / 2.0**20 / 3,
    "divide_by_row": lambda xp, x: x / (x[:1].abs() + 3),
    "mask": lambda xp, x: x * (x.flip(0) > 0),
    "times_zero": lambda xp, x: x + 0.0 * x.flip(-1),
    "narrowed": lambda xp, x: x.bfloat16().to(x.dtype),
    "amax": lambda xp, x: x.amax(-1, keepdim=True),
    "amin_first": lambda xp, x: x.amin(0, keepdim=True),
    "max": lambda xp, x: x.max().view(1, 1),
    "less_max": lambda xp, x: x - x.amax(-1, keepdim=True),
    "cummax": lambda xp, x: x.cummax(-1).values,
    "norm_inf": lambda xp, x: xp.linalg.vector_norm(x, math.inf).view(1, 1),
    "max_pool": lambda xp, x: xp.nn.functional.max_pool1d(_rows(x), min(3, x.shape[-1])),
    "sort": lambda xp, x: x.sort(-1).values,
    "relu": lambda xp, x: x.relu(),
    "clamp": lambda xp, x: x.clamp(-2, 3),
    "transpose": lambda xp, x: x.transpose(0, -1),
    "write": _written,
}
#: Exact too, but they would turn an earlier operator's rounding into a whole unit.
JUMPS = {
    "ceil": lambda xp, x: x.ceil(),
    "trunc_divide": lambda xp, x: xp.div(x.float(), 41.0, rounding_mode="trunc").to(x.dtype),
    "argmax": lambda xp, x: x.argmax(-1, keepdim=True).to(x.dtype),
    "is_max": lambda xp, x: (x == x.amax(-1, keepdim=True)).to(x.dtype),
}
ROUNDED = {
    "scale": lambda xp, x: 0.3 * x,
    "tanh": lambda xp, x: x.tanh(),
    "sigmoid": lambda xp, x: x.sigmoid(),
    "log": lambda xp, x: (x.abs() + 1).log(),
    "sqrt": lambda xp, x: x.abs().sqrt(),
    "sum": lambda xp, x: x.sum().view(1, 1),
    "sum_first": lambda xp, x: x.sum(0, keepdim=True),
    "sum_middle": lambda xp, x: (x * x.flip(0).tanh()).sum(x.ndim // 2, keepdim=True),
    "mean": lambda xp, x: x.mean().view(1, 1),
    "mean_last": lambda xp, x: x.mean(-1, keepdim=True),
    "squares": lambda xp, x: x.square().sum(-1, keepdim=True),
    "var": lambda xp, x: x.var(0, correction=0, keepdim=True),
    "cumsum": lambda xp, x: x.cumsum(0),
    "softmax": lambda xp, x: x.softmax(-1),
    "log_softmax": lambda xp, x: x.log_softmax(0),
    "logsumexp": lambda xp, x: x.logsumexp(-1, keepdim=True),
    "layer_norm": lambda xp, x: xp.nn.functional.layer_norm(x, x.shape[-1:]),
    "product": lambda xp, x: x[..., :3] @ x.new_full((min(3, x.shape[-1]), 3), 0.75),
    "outer_norms": lambda xp, x: (
        (_rows(x)[:16, :96, None] * _rows(x)[-16:, None, :96].tanh()).square().sum((1, 2))[None]
    ),
    "index_add": lambda xp, x: _spread_over(xp, x, 3),
}
OPERATORS = EXACT | JUMPS | ROUNDED

#: On both sides of 4,096 and of 32,768 elements, where XLA changes its ways, and up to rank 8.
SHAPES = [
    (5, 7), (63, 64), (41, 101), (3, 20000), (40001, 3), (127, 257), (129, 257), (16, 33, 96),
    (8, 5, 31, 33), (3, 1, 2, 2, 8, 8, 8), (5, 4, 6, 3, 4, 3, 4, 3),
]  # fmt: skip


def _with(array, rng, *entries):
    array.flat[rng.choice(array.size, len(entries), replace=False)] = entries
    return array


DATA = {
    "normal": lambda rng, shape: rng.normal(size=shape),
    "whole": lambda rng, shape: 7.0 * rng.integers(-41, 42, shape),
    "equal": lambda rng, shape: np.full(shape, 1.7),
    "offset": lambda rng, shape: rng.normal(size=shape) + 100,
    "huge": lambda rng, shape: rng.normal(size=shape) * 1e12,
    "tiny": lambda rng, shape: rng.normal(size=shape) * 1e-6,
    "mixed": lambda rng, shape: rng.normal(size=shape) * 10.0 ** rng.uniform(-5, 5, shape),
    "nan": lambda rng, shape: _with(rng.normal(size=shape), rng, np.nan),
    "infinite": lambda rng, shape: _with(rng.normal(size=shape), rng, np.inf, -np.inf),
}
MODES = {"eager": lambda f: f, "jit": jt.jit(fullgraph=True), "jax.jit": jax.jit}


@dataclass(frozen=True)
class Trial:
    """One chain of operators on one tensor."""

    names: tuple[str, ...]
    shape: tuple[int, ...]
    data: str
    dtype: str
    seed: int = 0

    def run(self, xp, x):
        for name in self.names:
            x = OPERATORS[name](xp, x)
        return x

    def fault(self):
        """Describe the first mode that differs from PyTorch, or return `None`."""
        array = DATA[self.data](np.random.default_rng(self.seed), self.shape)
        given = torch.tensor(array).to(getattr(torch, self.dtype))
        want, truth = (self.run(torch, x).double().numpy() for x in (given, given.double()))
        for mode, wrap in MODES.items():
            got = wrap(lambda x: self.run(jt, x))(jt.tensor(given))
            if got.dtype.name != self.dtype or got.shape != want.shape:
                return f"{mode}: got {got.dtype} of shape {got.shape}"
            if difference := self._difference(got.double().numpy(), want, truth):
                return f"{mode}: {difference}"
        return None

    def _difference(self, got, want, truth):
        finite = np.isfinite(want)
        if not np.array_equal(got[~finite], want[~finite], equal_nan=True):
            return f"got {got[~finite][:4]} for PyTorch's {want[~finite][:4]}"
        got, want, truth = got[finite], want[finite], truth[finite]
        info = torch.finfo(getattr(torch, self.dtype))
        allowed = 2 * info.tiny  # subnormal results are flushed
        if want.size and not ROUNDED.keys().isdisjoint(self.names):
            allowed += 8 * np.nanmax(abs(want - truth)) + 16 * info.eps * abs(want).max()
        error = abs(got - want).max(initial=0)
        return None if error <= allowed else f"off by {error:.3g}, where {allowed:.3g} is allowed"


def drawn(seed):
    """Return a random trial: exact operators, then perhaps one that rounds in its own way."""
    rng = random.Random(seed)
    names = rng.choices([*EXACT, *JUMPS], k=rng.randint(0, 3))
    if not names or rng.random() < 0.6:
        names.append(rng.choice(list(ROUNDED)))
    data, dtype = rng.choice(list(DATA)), rng.choice(["float32", "float32", "bfloat16"])
    return Trial(tuple(names), rng.choice(SHAPES), data, dtype, seed)


def main(arguments=None):
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--trials", type=int, default=3000)
    parser.add_argument("--seed", type=int, default=0)
    options, failed = parser.parse_args(arguments), 0
    for seed in range(options.seed, options.seed + options.trials):
        if fault := drawn(seed).fault():
            failed += 1
            print(drawn(seed), fault, flush=True)
    print(f"{options.trials - failed} of {options.trials} trials agree with PyTorch")
    return int(failed > 0)


if __name__ == "__main__":
    sys.exit(main())
