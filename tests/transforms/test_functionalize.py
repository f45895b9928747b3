import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jtransforms as jt
from support import assert_close


def energy(x):
    x[0].mul_(3)
    return (x * x).sum()


@pytest.mark.parametrize("remove", ["mutations", "mutations_and_views"])
def test_tensors_keep_results_effects_and_aliasing(remove):
    x = jt.tensor([1.0, 2.0])
    tail = jt.functionalize(lambda v: v.add_(1)[1:], remove=remove)(x)
    tail.mul_(2)
    assert x.tolist() == [2, 6]


def test_composes_with_our_transforms_in_either_order():
    for f in (
        jt.vmap(jt.grad(jt.functionalize(energy))),
        jt.functionalize(jt.vmap(jt.grad(energy))),
    ):
        assert_close(f(jt.ones(2, 2)), np.array([[18, 2], [18, 2]]))


def test_jax_transforms_run_mutating_code_on_arrays():
    x = jnp.ones((2, 2))
    got = jax.jit(jax.vmap(jax.grad(jt.functionalize(energy))))(x)
    assert isinstance(got, jax.Array)
    assert_close(got, np.array([[18, 2], [18, 2]]))
    assert_close(x, np.ones((2, 2)))


def test_scan_carries_a_pytree_with_a_key():
    @jt.functionalize
    def step(carry, i):
        carry["table"][i] = i + 1
        return carry, carry["table"].sum()

    start = {"table": jnp.zeros(3), "key": jax.random.key(0)}
    carry, totals = jax.lax.scan(step, start, jnp.arange(3))
    assert carry["table"].tolist() == [1, 2, 3]
    assert totals.tolist() == [1, 3, 6]


def test_numpy_arguments_pass_by_value():
    x = np.ones(2, np.float32)
    assert jt.functionalize(energy)(x) == 10
    assert x.tolist() == [1, 1]


def test_a_tracked_result_stays_a_tensor():
    f = lambda w: jt.functionalize(lambda a: (a * w).sum())(jnp.array([2.0, 3.0]))
    assert jt.grad(f)(jt.ones(2)).tolist() == [2, 3]


def test_unknown_remove_is_refused():
    with pytest.raises(RuntimeError, match="mutations_and_views"):
        jt.functionalize(energy, remove="views")
