import jax
import numpy as np
import pytest

import jtransforms as jt
from jtransforms.nested.rows import capacity_for
from support import assert_close, normal, traces

F, nested = jt.nn.functional, jt.nested
PARTS = [normal(n, 2, seed=i) for i, n in enumerate((3, 1, 3))]
LAYOUTS = pytest.mark.parametrize("layout", [jt.strided, jt.jagged])


def jagged(*lengths, width=2):
    parts = [normal(n, width, seed=i) for i, n in enumerate(lengths)]
    return nested.nested_tensor(parts, layout=jt.jagged)


@LAYOUTS
def test_derivatives_are_nested(layout):
    x = nested.nested_tensor(PARTS, layout=layout)
    slopes = [np.cos(part) for part in PARTS]
    assert_close(list(jt.grad(lambda x: x.sin().sum())(x).unbind()), slopes)
    assert_close(list(jt.jvp(jt.sin, (x,), (jt.ones_like(x),))[1].unbind()), slopes)
    assert_close(list(jt.vjp(jt.sin, x)[1](jt.ones_like(x))[0].unbind()), slopes)
    assert_close(list(jt.functionalize(lambda x: x.clone().cos_())(x).unbind()), slopes)
    with pytest.raises(NotImplementedError, match="Jacobian"):
        jt.jacrev(jt.sin)(x)


@LAYOUTS
def test_only_as_nested_tensor_keeps_derivatives(layout):
    through = lambda make: jt.grad(lambda a: make([a, a[:1]], layout=layout).sum())(jt.ones(2))
    assert through(nested.as_nested_tensor).tolist() == [2, 1]
    assert through(nested.nested_tensor).tolist() == [0, 0]


@LAYOUTS
def test_vmap_batches_equal_sizes_and_writes_back(layout):
    x, calls, seen = nested.nested_tensor(PARTS, layout=layout), jt.zeros(()), []

    def function(part, shift):
        seen.append(part.shape)
        calls.add_(1)
        return part.add_(shift).flip(0), part @ part.T, part.sum()

    flipped, square, total = jt.vmap(function)(x, jt.arange(3.0))
    want = [part + i for i, part in enumerate(PARTS)]
    assert (seen[-2:], calls.item()) == ([(3, 2), (1, 2)], 1)
    assert (flipped.layout, square.layout, total.is_nested) == (layout, jt.strided, False)
    assert_close([list(y.unbind()) for y in (x, flipped)], [want, [p[::-1] for p in want]])
    assert_close(list(square.unbind()), [p @ p.T for p in want])


def test_vmap_composes_with_grad_and_randomness():
    x, w = jagged(3, 1, 3), jt.ones(2)
    loss = lambda w, part: (part @ w).mean()
    means = np.stack([part.mean(0) for part in PARTS])
    assert_close(jt.jit(jt.vmap(jt.grad(loss), (None, 0)))(w, x), means)
    assert_close(jt.grad(lambda w: jt.vmap(loss, (None, 0))(w, x).sum())(w), means.sum(0))
    draws = lambda mode: set(jt.vmap(lambda part: jt.rand(()), randomness=mode)(x).tolist())
    assert (len(draws("same")), len(draws("different"))) == (1, 3)


def test_vmap_refuses_a_write_that_an_alias_would_miss():
    x = jagged(3, 1)
    with pytest.raises(RuntimeError, match="another way"):
        jt.vmap(lambda a, b: a.add_(1) + b)(x, x)
    assert_close(list(x.unbind()), PARTS[:2])


def test_vmap_over_offsets():
    pool = lambda values, offsets: nested.nested_tensor_from_jagged(values, offsets).sum(1)
    got = jt.vmap(pool, (None, 0))(jt.arange(4.0), jt.tensor([[0, 1, 4], [0, 3, 4]]))
    assert got.tolist() == [[0, 6], [3, 3]]


def test_capacities_waste_little():
    for count in range(257, 100_000, 97):
        capacity = capacity_for(count)
        assert count <= capacity == capacity_for(capacity) < count * 1.23


def test_new_lengths_compile_few_programs():
    compiles, rng = [], np.random.default_rng(0)
    listener = lambda event, *_, **__: compiles.extend(
        [event] * event.endswith("backend_compile_duration")
    )
    step = jt.jit(lambda x: (x.exp(), x.mean(1)))
    jax.monitoring.register_event_duration_secs_listener(listener)
    try:
        for batch in range(50):
            parts = [np.ones((n, 3), np.float32) for n in rng.integers(1, 100, 64)]
            x = nested.nested_tensor(parts, layout=jt.jagged)
            if batch % 2:
                offsets = np.cumsum([0, *map(len, parts)])
                x = nested.nested_tensor_from_jagged(jt.tensor(np.concatenate(parts)), offsets)
            assert np.allclose(step(x)[1].numpy(), 1)
    finally:
        jax.monitoring.unregister_event_duration_listener(listener)
    assert 1 <= len(compiles) <= 8


def test_programs_are_guarded_on_the_lengths_that_they_read():
    @jt.jit
    def pad(x):
        return x[:, 1:].to_padded_tensor(0).shape[1]

    assert [pad(jagged(*lengths)) for lengths in [(3, 1), (2, 3), (1, 5)]] == [2, 2, 4]
    assert traces(pad) == 2
    first = jt.jit(lambda values, offsets: nested.nested_tensor_from_jagged(values, offsets)[0])
    assert [len(first(jt.ones(4), jt.tensor([0, n, 4]))) for n in (1, 3, 1)] == [1, 3, 1]
    inside = jt.jit(lambda o: nested.nested_tensor_from_jagged(jt.ones(4), o * 2)[0])
    assert [len(inside(jt.tensor([0, n, 2]))) for n in (1, 2, 1)] == [2, 4, 2]


def test_jit_keeps_aliases_and_captured_tensors():
    values = jt.zeros(3)
    x = nested.nested_tensor_from_jagged(values, [0, 1, 3])
    assert jt.jit(lambda v, x: (v.add_(1), x.sum(1))[1])(values, x).tolist() == [1, 2]
    double = jt.jit(lambda: x.mul_(2).sum(1))
    assert [double().tolist() for _ in range(2)] == [[2, 4], [4, 8]]
    assert values.tolist() == [4, 4, 4]


def attend(q, k, v, **options):
    return F.scaled_dot_product_attention(*(x.transpose(-2, -3) for x in (q, k, v)), **options)


@pytest.mark.parametrize("causal", [False, True])
def test_attention_and_its_derivatives_match_a_loop(causal):
    sequences = lambda lengths, heads: [normal(n, heads, 4, seed=n) for n in lengths]
    parts = sequences((70, 0, 2), 4), sequences((40, 3, 0), 2), sequences((40, 3, 0), 2)
    loss = lambda *qkv: attend(*qkv, is_causal=causal, enable_gqa=True).sin().sum()
    looped = lambda *qkv: sum(loss(*one) for one in zip(*qkv, strict=True))
    got = jt.jit(jt.grad_and_value(loss, (0, 1, 2)))(
        *(nested.nested_tensor(p, layout=jt.jagged) for p in parts)
    )
    want = jt.jit(jt.grad_and_value(looped, (0, 1, 2)))(*parts)
    assert_close((tuple(list(g.unbind()) for g in got[0]), got[1]), want, 1e-4)


def test_attention_under_other_transforms():
    x = jagged(3, 1, 3)
    loss = lambda w, x: F.scaled_dot_product_attention(x * w, x, x * w).square().sum()
    looped = lambda w: sum(loss(w, jt.tensor(part)) for part in PARTS)
    w = jt.tensor([0.5, -1.0])
    want = jt.jit(jt.hessian(looped))(w)
    assert_close(jt.jit(jt.hessian(loss))(w, x), want, 1e-4)
    assert_close(jt.jit(jt.jacrev(jt.grad(loss)))(w, x), want, 1e-4)
    by_jax = jax.jit(jax.grad(lambda w: loss(w, x).jax()))(w)
    assert_close(by_jax, jt.jit(jt.grad(looped))(w), 1e-4)


def test_attention_keeps_sequences_apart():
    x = nested.nested_tensor([PARTS[0], PARTS[1] * np.nan], layout=jt.jagged)
    gradient = jt.jit(jt.grad(lambda x: F.scaled_dot_product_attention(x, x, x)[0].sum()))(x)
    assert gradient[0].isfinite().all()


def test_attention_dropout_is_unbiased_and_differentiable():
    x = nested.nested_tensor([jt.ones(100, 1), jt.ones(20, 1)], layout=jt.jagged)
    total = lambda v: F.scaled_dot_product_attention(x, x, v, dropout_p=0.25).sum()
    gradient, value = jt.jit(jt.grad_and_value(total))(x)
    assert_close(gradient.sum(), value, 1e-4)
    assert 0 < abs(value.item() - 120) < 5


def test_projections_have_batched_and_second_derivatives():
    loss = lambda w, x: F.linear((x @ w).sin(), w, w[:, 0]).square().sum()
    looped = lambda w, parts: sum(loss(w, part) for part in parts)
    for derive, w in [
        (jt.hessian, normal(2, 3)),
        (lambda f: jt.jacrev(jt.grad(f)), normal(2, 3)),
        (lambda f: jt.vmap(jt.grad(f), (0, None)), normal(4, 2, 3)),
    ]:
        assert_close(
            jt.jit(derive(loss))(w, jagged(3, 1, 3)), jt.jit(derive(looped))(w, PARTS), 1e-4
        )


def test_attention_with_a_nested_mask_stays_jagged():
    x = jagged(3, 1, 3)
    got = jt.jit(lambda x: F.scaled_dot_product_attention(x, x, x, x @ x.mT > 0))(x)
    parts = map(jt.tensor, PARTS)
    want = [F.scaled_dot_product_attention(p, p, p, p @ p.T > 0) for p in parts]
    assert got.layout is jt.jagged
    assert_close(list(got.unbind()), want)
