import re

import jax.numpy as jnp
import numpy as np
import pytest

import jtransforms as jt
from support import assert_close, normal

X, Y = normal(2, 3), normal(2, 3, seed=1)


def scribble(x):
    x.view(-1).add_(1)
    x[0, 1:] *= 2
    x.diagonal().zero_()
    x.as_strided((2,), (2,), 1).mul_(3)
    return {"total": x.t().sum(), "row": x[1], "label": "done"}


def scribbled(array):
    array = array + 1
    array[0, 1:] *= 2
    np.fill_diagonal(array, 0)
    array.reshape(-1)[1:4:2] *= 3
    return array


def test_shows_the_function_as_written():
    def f(x, scale):
        head, _ = x
        head[1:].mul_(scale)
        with jt.no_grad():
            peak = x.T.amax(dim=0)
        return peak + jt.ones(2)

    graph = jt.make_fx(f)(jt.ones(2, 3), 2)
    assert str(graph) == graph.code
    assert graph.code.splitlines() == [
        "def forward(x):",
        "    iter, iter_1 = x.unbind()",
        "    getitem = iter[1:]",
        "    getitem.mul_(2)",
        "    with jt.no_grad():",
        "        T = x.T",
        "        amax = T.amax(dim=0)",
        "    ones = jt.ones(2)",
        "    add = amax.add(ones)",
        "    return add",
    ]


@pytest.mark.parametrize("remove", [None, "mutations", "mutations_and_views"])
def test_a_graph_has_the_results_and_effects_of_the_function(remove):
    example, x, want = jt.tensor(X), jt.tensor(Y), scribbled(Y)
    graph = jt.make_fx(jt.functionalize(scribble, remove=remove) if remove else scribble)(example)
    result = graph(x)
    assert result.pop("label") == "done"
    assert_close((result, x, example), (want.sum(), want[1], want, X))
    assert (result["row"]._base is x) == (remove != "mutations_and_views")
    if remove:
        assert re.findall(r"\.(\w+_)\(", graph.code) == ["copy_"]
        for view in ("select", "slice", "diagonal", "as_strided"):
            assert f"jt.{view}_scatter(" in graph.code
        assert ("view_copy(" in graph.code) != (".view(" in graph.code)


def test_final_writes_do_not_disturb_each_other_or_the_results():
    def swap(x, y):
        old = x.clone()
        x.copy_(y)
        y.copy_(old)
        return old

    x, y = jt.tensor(X), jt.tensor(Y)
    graph = jt.make_fx(jt.functionalize(swap))(x, y)
    assert_close((graph(x, y), x, y), (X, Y, X))
    with pytest.raises(RuntimeError, match="overlaps another input"):
        graph(x, x)


def test_sees_through_vmap_grad_and_jit():
    loss = jt.jit(lambda w, x: (w * x).sin().sum())
    graph = jt.make_fx(jt.vmap(jt.grad(loss), (None, 0)))(jt.ones(3), jt.ones(2, 3))
    assert_close(graph(jt.tensor(X[0]), jt.tensor(Y)), Y * np.cos(X[0] * Y))


def test_a_graph_can_be_transformed_and_keeps_custom_rules():
    class Snap(jt.autograd.Function):
        forward = staticmethod(lambda ctx, x: x.round())
        backward = staticmethod(lambda ctx, g: 7 * g)

    f = lambda x: (Snap.apply(x) + jt.call_jax(jnp.sin, x) + x.detach()).sum()
    graph = jt.make_fx(f)(jt.ones(3))
    assert_close(jt.jit(jt.vmap(jt.grad(graph)))(jt.tensor(X)), 7 + np.cos(X))


@pytest.mark.parametrize("prepare", [lambda f: f, jt.functionalize])
def test_captured_tensors_indices_and_draws_stay_live(prepare):
    calls = jt.zeros(())

    def f(x, i):
        calls.add_(1)
        return x[i] * calls, jt.rand(2)

    x = jt.tensor([1.0, 2.0])
    graph = jt.make_fx(prepare(f))(x, jt.tensor(0))
    first, second = graph(x, jt.tensor(1)), graph(x, jt.tensor(1))
    assert (first[0].item(), second[0].item(), calls.item()) == (2, 4, 2)
    assert first[1].tolist() != second[1].tolist()
    with pytest.raises(IndexError, match="index 2"):
        graph(x, jt.tensor(2))


def test_a_branch_on_contents_raises():
    flag = jt.ones(())
    for f in (lambda x: x if x.sum() > 0 else -x, lambda x: x if flag > 0 else -x):
        with pytest.raises(RuntimeError, match="jt.cond"):
            jt.make_fx(f)(jt.ones(2))


def test_arguments_unlike_the_examples_are_refused():
    graph = jt.make_fx(lambda x, n: x.reshape(-1).add_(n))(jt.ones(2, 2), 1)
    for args in [(jt.ones(3), 1), (jt.ones(2, 2), 2), (jt.ones(2, 2).t(), 1), (jt.ones(2, 2),)]:
        with pytest.raises(RuntimeError, match="the graph"):
            graph(*args)


def test_an_assignment_to_data_is_never_lost():
    def inner(x):
        y = x * 1
        y.data = y * 2
        return y + 1

    def step(p):
        p.data = p.data - 1

    assert_close(jt.make_fx(inner)(jt.tensor(X))(jt.tensor(Y)), 2 * Y + 1)
    with pytest.raises(NotImplementedError, match="input in place"):
        jt.make_fx(step)(jt.tensor(X))


@pytest.mark.parametrize("wrap", [lambda f: f, jt.functionalize])
def test_a_graph_knows_the_offset_and_strides_that_its_function_asks_for(wrap):
    x = jt.arange(24.0).reshape(4, 6)
    inside = wrap(lambda r: r.as_strided((2,), (2,), r.storage_offset() + 1) * 1)
    graph = jt.make_fx(inside)(x[1])
    assert graph(x[1]).tolist() == [7, 9]
    with pytest.raises(RuntimeError, match="at storage offset 6"):
        graph(x[2])
    with pytest.raises(RuntimeError, match="reaches outside"):
        jt.make_fx(wrap(lambda r: r.as_strided((2,), (1,), 0)))(x[1])
    with pytest.raises(RuntimeError, match="with strides"):
        jt.make_fx(wrap(lambda r: r + r.stride(0)))(x[:, :4].clone())(x[:, :4])


def test_an_argument_that_is_named_like_a_keyword():
    graph = jt.make_fx(lambda x: x.clone().uniform_(**{"from": 0.5}))(jt.zeros(100))
    assert graph(jt.zeros(100)).min() >= 0.5
