import jax
import pytest

import jtransforms as jt
from jtransforms.core.primitive import shed, wrappers
from jtransforms.tensors.access import read


def test_wrappers_nest_by_level_and_are_pytrees():
    kept = []

    def f(v):
        value = read(v)
        kept.append(value)
        assert [(type(w).__name__, w.level.depth, w.shape) for w in wrappers(value)] == [
            ("TensorWrapper", 1, (3,)),
            ("BatchedTensor", 0, (3,)),
        ]
        (leaf,) = jax.tree.leaves(value)
        assert leaf.shape == (2, 3)
        assert jax.tree.map(lambda x: x[:, :1], value).shape == (1,)
        return v.sum()

    jt.vmap(jt.grad(f))(jt.ones(2, 3))
    assert not kept[0].is_alive
    with pytest.raises(RuntimeError, match="escaped"):
        shed(kept[0])


def test_views_and_fresh_tensors_are_one_kind_of_pytree():
    x = jt.ones(2, 2)
    assert (
        jax.tree.structure(x.t()[0])
        == jax.tree.structure(x)
        == jax.tree.structure(jax.tree.map(id, x))
    )
    assert jax.tree.leaves(jax.tree.map(lambda _: "anything", x)) == ["anything"]
    assert (jax.device_get(x) + 1).tolist() == [[2, 2], [2, 2]]


def test_jax_converts_a_plain_tensor_and_refuses_a_tracked_one():
    x = jt.tensor([1.0, 2.0])
    assert jax.numpy.asarray(x).tolist() == [1, 2]
    for function in (jax.numpy.asarray, jax.numpy.sin):
        with pytest.raises(TypeError, match="call_jax"):
            jt.grad(function)(x)
