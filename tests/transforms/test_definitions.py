import jax.numpy as jnp
import numpy as np
import pytest

import jtransforms as jt
from jtransforms.extend import define_primitive, define_view
from support import assert_close, normal

X = normal(2, 3)


@define_view
def rolled(base, shift):
    return jnp.roll(base, shift)


@rolled.define_inverse
def _(base, view, shift):
    return jnp.roll(view, -shift)


def test_a_primitive_needs_no_rules():
    op = define_primitive(lambda x, scale, *, power: (scale * x**power, x.argmax()))
    f = jt.vmap(jt.grad(lambda x: op(x, 2.0, power=3)[0].sum()))
    assert_close(f(jt.tensor(X)), 6 * X**2)
    assert_close(jt.jit(f)(jt.tensor(X)), 6 * X**2)


def test_a_batch_rule_is_used():
    op, seen = define_primitive(lambda x: jnp.cumsum(x, -1)), []

    @jt.rules.batch_rule(op)
    def _(x):
        seen.append((x.shape, x.bdim))
        return op(jt.rules.bdim_to_front(x)), 0

    assert_close(jt.vmap(op, 1)(jt.tensor(X)), X.T.cumsum(-1))
    assert seen == [((2,), 1)]


def test_a_non_differentiable_primitive_is_a_constant():
    op = define_primitive(differentiable=False)(lambda x: x)
    assert jt.grad(lambda x: x * op(x))(jt.tensor(3.0)).item() == 3


@pytest.mark.parametrize("static", [[1], jt.ones(()), (jt.ones(()),)])
def test_data_cannot_be_static(static):
    with pytest.raises(TypeError, match="by position"):
        define_primitive(lambda x, *, by: x)(jt.ones(2), by=static)


def test_a_view_aliases_both_ways():
    x = jt.tensor([1.0, 2.0, 3.0])
    view = rolled(x, 1)
    view[:2].mul_(10)
    x[1] = 0
    assert (x.tolist(), view.tolist()) == ([10, 0, 30], [30, 10, 0])


def test_a_view_with_a_batched_state_under_grad_and_jit():
    def loss(x, shift):
        rolled(x, shift)[0].mul_(5)
        return x.sum()

    for compiled in (lambda f: f, jt.jit):
        x = jt.ones(2, 3)
        got = compiled(jt.vmap(jt.grad(loss)))(x, jt.tensor([0, 1]))
        assert_close((got, x), [np.array([[5, 1, 1], [1, 1, 5]])] * 2)


def test_a_write_needs_a_fitting_inverse():
    head, x = define_view(lambda base: base[:1]), jt.ones(2)
    with pytest.raises(RuntimeError, match="no inverse"):
        head(x).zero_()
    head.define_inverse(lambda base, view: view)
    with pytest.raises(RuntimeError, match="like the base"):
        head(x).zero_()
    assert x.tolist() == [1, 1]
