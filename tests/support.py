"""Checks that the tests share. Expected values come from eager PyTorch or from a loop."""

import contextlib
import importlib
import os
import re

import jax
import numpy as np
import pytest

import jtransforms as jt
from jtransforms.tensors import trees
from jtransforms.xla import sealing
from tools.examples import another


def require(name):
    """Import an optional package. Without it the test is skipped, except in CI."""
    if os.environ.get("CI"):
        return importlib.import_module(name)
    return pytest.importorskip(name, reason=f"needs {name}: install jtransforms[tests]")


def normal(*shape, seed=0, dtype=np.float32):
    """Return seeded normal samples, as a NumPy array."""
    rng = np.random.default_rng([seed, *shape])
    parts = rng.normal(size=(2, *shape))
    return np.asarray(parts[0] + 1j * parts[1] if np.dtype(dtype).kind == "c" else parts[0], dtype)


def leaves(tree):
    """Return the tensors of a result from either library, as NumPy arrays."""
    if isinstance(tree, dict):
        tree = list(tree.values())
    if isinstance(tree, (tuple, list)):
        return [leaf for item in tree for leaf in leaves(item)]
    if hasattr(tree, "resolve_conj"):
        tree = tree.detach().resolve_conj().resolve_neg()
        tree = (tree.float() if "bfloat16" in str(tree.dtype) else tree).numpy()
    return [] if tree is None else [np.asarray(tree)]


def assert_close(got, want, tol=1e-5):
    """Compare two results leaf by leaf: shapes, then values."""
    got, want = leaves(got), leaves(want)
    assert [x.shape for x in got] == [x.shape for x in want]
    for ours, theirs in zip(got, want, strict=True):
        np.testing.assert_allclose(ours, theirs, rtol=tol, atol=tol)


def _inexact(tree):
    items = tree if isinstance(tree, (tuple, list)) else [tree]
    return tuple(x for x in items if x.is_floating_point() or x.is_complex())


def _pullback(xp, function, arrays):
    """Return the gradients of the inexact arguments, for fixed cotangents."""
    tensors = [xp.tensor(array) for array in arrays]
    varied = [i for i, array in enumerate(arrays) if array.dtype.kind in "fc"]

    def partial(*chosen):
        merged = dict(enumerate(tensors)) | dict(zip(varied, chosen, strict=True))
        return _inexact(function(xp, *(x.clone() for x in merged.values())))

    if xp is jt:
        outputs, pull = jt.vjp(partial, *(tensors[i] for i in varied))
    else:
        inputs = [tensors[i].requires_grad_() for i in varied]
        outputs = partial(*inputs)
        pull = lambda gs: xp.autograd.grad(outputs, inputs, gs, materialize_grads=True)
    return pull(tuple(xp.tensor(normal(*x.shape, seed=7, dtype=x.dtype)) for x in leaves(outputs)))


def check_vmap(function, *arrays, tol=1e-5, in_dims=None):
    """Check `vmap` of `function(jt, *tensors)` against a loop over two examples that differ."""
    in_dims = in_dims or (-1,) * len(arrays)
    pairs = [(a, a if dim is None else another(a)) for a, dim in zip(arrays, in_dims, strict=True)]
    columns = list(zip(pairs, in_dims, strict=True))
    loop = [leaves(function(jt, *map(jt.tensor, example))) for example in zip(*pairs, strict=True)]
    batch = [jt.tensor(p[0] if dim is None else np.stack(p, dim)) for p, dim in columns]
    mapped = jt.vmap(lambda *xs: function(jt, *xs), tuple(in_dims))(*batch)
    assert_close(mapped, [np.stack(outputs) for outputs in zip(*loop, strict=True)], tol)


def check_op(function, *arrays, tol=1e-5, grad=True, vmap=True, in_dims=None):
    """Run `function(xp, *tensors)` on both libraries: values, dtypes, gradients, and `vmap`."""
    torch = require("torch")
    arrays = [np.asarray(array) for array in arrays]
    got = function(jt, *map(jt.tensor, arrays))
    want = function(torch, *map(torch.tensor, arrays))
    assert_close(got, want, tol)
    assert [x.dtype for x in leaves(got)] == [x.dtype for x in leaves(want)]
    assert all(
        isinstance(leaf, jt.Tensor) for leaf in trees.flatten(got)[0] if hasattr(leaf, "shape")
    )
    if grad and any(x.dtype.kind in "fc" for x in arrays) and _inexact(got):
        assert_close(_pullback(jt, function, arrays), _pullback(torch, function, arrays), 10 * tol)
    if vmap and arrays:
        check_vmap(function, *arrays, tol=10 * tol, in_dims=in_dims)


def equations_of(function, *arrays):
    """Return the JAX equations that our kernels add to a compiled program."""
    with jax.enable_x64(True):
        return sealing.traced(function, *arrays)[0].eqns


def traces(compiled):
    """Return how often a compiled function has been traced."""
    lines = [line for line in compiled.explain().splitlines() if line.startswith("Traced")]
    return sum(int(found[1]) if (found := re.search(r"(\d+) times\)$", x)) else 1 for x in lines)


_compiled = []
jax.monitoring.register_event_duration_secs_listener(
    lambda event, *_, **__: "backend_compile" in event and _compiled.append(event)
)


@contextlib.contextmanager
def compilations():
    """Give a list that, after the block, has an entry for each program that XLA compiled in it."""
    found, start = [], len(_compiled)
    yield found
    found += _compiled[start:]
