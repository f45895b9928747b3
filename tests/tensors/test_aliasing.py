"""Random programs of views and writes, against NumPy's views and finite differences."""

import math
import random

import numpy as np
import pytest
from numpy.lib.stride_tricks import as_strided, sliding_window_view

import jtransforms as jt
from support import assert_close, normal

SHAPE = (3, 4)


def unfold(a, size, step):
    return sliding_window_view(a, size, -1, writeable=True)[..., ::step, :]


def diagonal(a):
    size, stride = min(a.shape[-2:]), sum(a.strides[-2:])
    return as_strided(a, (*a.shape[:-2], size), (*a.strides[:-2], stride))


def random_view(rng, a):
    """Return a view as a function of a tensor and as a function of an array."""
    n = a.shape[-1] if a.ndim else 0
    options = [
        (lambda t: t.expand(2, *t.shape), lambda a: as_strided(a, (2, *a.shape), (0, *a.strides)))
    ]
    if a.ndim:
        size, step = rng.randint(1, n), rng.randint(1, 3)
        index = ..., rng.choice([rng.randrange(-n, n), slice(rng.randrange(n), None, step), None])
        order = rng.sample(range(a.ndim), a.ndim)
        options += [(lambda t: t[index], lambda a: a[index])] * 2
        options += [(lambda t: t.permute(order), lambda a: a.transpose(order))] * 2
        options += [(lambda t: t.unfold(-1, size, step), lambda a: unfold(a, size, step))]
    if a.ndim > 1:
        options += [(lambda t: t.diagonal(0, -2, -1), diagonal)]
    if a.flags.c_contiguous and a.size % 2 == 0:
        options += [(lambda t: t.view(2, -1), lambda a: a.reshape(2, -1))]
        options += [
            (lambda t: t.as_strided((2,), (a.size - 1,)), lambda a: a.reshape(-1)[:: a.size - 1])
        ]
    return rng.choice(options)


def overlaps(a):
    places = {sum(np.multiply(index, a.strides)) for index in np.ndindex(a.shape)}
    return len(places) < a.size


def random_write(rng, a):
    """Return a write of one tensor into another, for tensors and for arrays."""
    fill = (lambda t, u: t.fill_(0.5), lambda a, b: a.fill(0.5))
    options = [
        (lambda t, u: t.mul_(u.mean()), lambda a, b: np.copyto(a, a * b.mean())),
        (lambda t, u: t.copy_(t.sin() + u.sum()), lambda a, b: np.copyto(a, np.sin(a) + b.sum())),
    ]
    return fill if overlaps(a) else rng.choice([fill, *options, *options])


def program(seed):
    """Return one program as a function of a tensor, and as a function of an array."""
    rng, steps, live = random.Random(seed), [], [np.zeros(SHAPE)]
    for _ in range(10):
        target = rng.choice([len(live) - 1, rng.randrange(len(live))])
        if rng.random() < 0.6 and live[target].ndim < 4:
            steps.append((view := random_view(rng, live[target]), target, None))
            live.append(view[1](live[target]))
        else:
            steps.append((random_write(rng, live[target]), target, rng.randrange(len(live))))

    def run(side, x):
        live = [x]
        for functions, target, source in steps:
            if source is None:
                live.append(functions[side](live[target]))
            else:
                functions[side](live[target], live[source])
        return live

    return lambda x: run(0, x), lambda x: run(1, x)


def weighted(live):
    weights = [np.cos(np.arange(math.prod(x.shape))).reshape(x.shape) for x in live]
    return sum((x * w).sum() for x, w in zip(live, weights, strict=True))


def slopes(function, x):
    units = np.eye(x.size).reshape(-1, *x.shape) * 1e-6
    return (
        np.reshape([weighted(function(x + u)) - weighted(function(x - u)) for u in units], x.shape)
        / 2e-6
    )


@pytest.mark.parametrize("seed", range(12))
@pytest.mark.parametrize("mode", ["eager", "jit", "jit-vmap"])
@pytest.mark.sweep
def test_results_and_their_aliasing(mode, seed):
    ours, theirs = program(seed + 100 * len(mode))
    arrays = normal(2, *SHAPE, seed=seed, dtype=float)
    x = jt.tensor(arrays, dtype=jt.float32)
    got = {"eager": ours, "jit": jt.jit(ours), "jit-vmap": jt.jit(jt.vmap(ours))}[mode](
        x if "vmap" in mode else x[1]
    )
    want = [theirs(array) for array in (arrays if "vmap" in mode else arrays[1:])]
    x.add_(1)
    arrays += 1
    stacked = [np.stack(each) for each in zip(*want, strict=True)]
    assert_close((got, x), (stacked if "vmap" in mode else want[0], arrays), 1e-3)


@pytest.mark.parametrize("seed", range(12))
@pytest.mark.sweep
def test_derivatives(seed):
    ours, theirs = program(seed)
    arrays = normal(2, *SHAPE, seed=seed, dtype=float) / 2
    loss, x = lambda v: weighted(ours(v)), jt.tensor(arrays, dtype=jt.float32)
    both = lambda v: (jt.grad(loss)(v.clone()), jt.jvp(loss, (v.clone(),), (jt.ones(SHAPE),))[1])
    want = np.stack([slopes(theirs, array) for array in arrays])
    assert_close(jt.jit(jt.vmap(both))(x), (want, want.sum((1, 2))), 2e-3)
