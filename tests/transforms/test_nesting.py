"""Every nesting of up to three transforms, against loops and finite differences in NumPy."""

import itertools

import numpy as np
import pytest

import jtransforms as jt
from support import assert_close, normal

NAMES = ("vmap", "grad", "jvp", "functionalize", "jit")
NESTS = [nest for depth in (1, 2, 3) for nest in itertools.product(NAMES, repeat=depth)]


def with_writes(x):
    h = jt.zeros(2, 2)
    h[0] = x
    h.t()[1:].mul_(x[0])
    h.diagonal().add_(x.sin())
    return (h * h).sum(0)


def with_formulas(x):
    return np.array([(x[0] + np.sin(x[0])) ** 2, (x[0] * x[1]) ** 2 + np.sin(x[1]) ** 2])


def weights(shape):
    return np.cos(np.arange(np.prod(shape))).reshape(shape)


def difference(function, x, direction, h=1e-2):
    """A central difference of fourth order, which stays accurate when nested."""
    at = lambda step: function(x + step * h * direction)
    return (8 * (at(1) - at(-1)) - at(2) + at(-2)) / (12 * h)


# Each keeps the shape of its argument.
TRANSFORMS = {
    "vmap": jt.vmap,
    "grad": lambda f: jt.grad(lambda x: (f(x) * weights(x.shape)).sum()),
    "jvp": lambda f: lambda x: jt.jvp(f, (x,), (jt.tensor(weights(x.shape)),))[1],
    "functionalize": jt.functionalize,
    "jit": jt.jit,
}


def gradient(f):
    def slopes(x):
        loss = lambda v: (f(v) * weights(v.shape)).sum()
        units = np.eye(x.size).reshape(-1, *x.shape)
        return np.reshape([difference(loss, x, unit) for unit in units], x.shape)

    return slopes


ORACLES = {
    "vmap": lambda f: lambda x: np.stack([f(row) for row in x]),
    "grad": gradient,
    "jvp": lambda f: lambda x: difference(f, x, weights(x.shape)),
    "functionalize": lambda f: f,
    "jit": lambda f: f,
}


@pytest.mark.parametrize("nest", NESTS, ids="-".join)
@pytest.mark.sweep
def test_nesting(nest):
    ours, oracle = with_writes, with_formulas
    for name in reversed(nest):
        ours, oracle = TRANSFORMS[name](ours), ORACLES[name](oracle)
    x = normal(*[3] * nest.count("vmap"), 2)
    assert_close(ours(jt.tensor(x)), oracle(x.astype(float)), 2e-4)
