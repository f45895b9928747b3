"""Each rule family on a primitive of its kind, against a NumPy loop."""

import itertools

import jax.numpy as jnp
import numpy as np
import pytest

import jtransforms as jt
from jtransforms import rules
from jtransforms.core.primitive import Primitive
from jtransforms.dispatch.apply import apply
from support import assert_close, normal

optional = lambda op: rules.optional_bdim(op, feature_rank=1)
rows = lambda xp, x, y: xp.einsum("nf,nf->n", x, y)

CASES = {
    "unary": (rules.unary, lambda xp, x: xp.sin(x), [(2, 3)], {}),
    "pointwise": (rules.pointwise, lambda xp, x, y: x * y, [(3,), (2, 1)], {}),
    "variadic": (rules.variadic_bdims, lambda xp, x, y: x @ y, [(2, 3), (3, 2)], {}),
    "along": (rules.along_dims, lambda xp, x, dim: xp.cumsum(x, dim), [(2, 3)], {"dim": 0}),
    "existing": (
        rules.existing_bdim,
        lambda xp, x, w: xp.einsum("nf,f->n", x, w),
        [(2, 3), (3,)],
        {},
    ),
    "existing-all": (rules.existing_bdim_all, rows, [(2, 3), (2, 3)], {}),
    "optional-without": (optional, lambda xp, x, y: (x * y).sum(-1), [(3,), (3,)], {}),
    "optional-with": (optional, lambda xp, x, y: (x * y).sum(-1), [(2, 3), (2, 3)], {}),
}


@pytest.mark.parametrize("name", CASES)
def test_family_matches_a_loop(name):
    family, function, shapes, static = CASES[name]
    op = Primitive(name, lambda *xs, **static: function(jnp, *xs, **static))
    family(op)
    arrays = [normal(4, *shape, seed=i) for i, shape in enumerate(shapes)]
    for dims in itertools.product([None, -1], repeat=len(arrays)):
        if any(dims):
            pairs = list(zip(arrays, dims, strict=True))
            want = [function(np, *(a[i if d else 0] for a, d in pairs), **static) for i in range(4)]
            given = [jt.tensor(np.moveaxis(a, 0, -1) if d else a[0]) for a, d in pairs]
            assert_close(
                jt.vmap(lambda *xs: apply(op, *xs, **static), dims)(*given), np.stack(want)
            )


@pytest.mark.parametrize("family", [rules.variadic_bdims, rules.existing_bdim, optional])
def test_the_batch_never_stands_in_for_a_missing_dimension(family):
    op = Primitive("inverse", jnp.linalg.inv)
    family(op)
    with pytest.raises(RuntimeError, match=r"float32\[3\]"):
        jt.vmap(lambda v: apply(op, v))(jt.eye(3))


def test_helpers_count_in_logical_dimensions():
    array = jnp.arange(24).reshape(2, 3, 4)
    batched, shared = rules.Pair(array, 1), rules.Pair(array, None)
    assert (
        rules.logical_rank(batched),
        rules.logical_numel(batched),
        rules.batch_size(shared, batched),
    ) == (2, 8, 3)
    assert (rules.physical_dims(batched, (0, -1)), rules.physical_dim(shared, -1)) == ((1, 2), 2)
    assert (rules.if_batched(batched, 0), rules.if_batched(shared, 0)) == (0, None)
    assert rules.pad_to_rank(batched, 3).shape == (3, 1, 2, 4)
    assert rules.ensure_bdim(shared, 5).shape == (5, 2, 3, 4)
    merged = rules.reshape_dim_into(2, 0, array)
    assert_close(merged, np.moveaxis(array, 2, 0).reshape(8, 3))
    assert_close(rules.reshape_dim_outof(0, 4, merged), np.moveaxis(array, 2, 0))
    assert rules.reshape_dim_outof(0, 4, jnp.zeros(0)).shape == (4, 0)
    with pytest.raises(ValueError, match="equal parts"):
        rules.reshape_dim_outof(0, 3, merged)
