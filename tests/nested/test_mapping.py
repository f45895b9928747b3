"""`vmap` over ragged batches, and the operators that run by way of it."""

import jax
import numpy as np
import pytest

import jtransforms as jt
import jtransforms.nn.functional as F
from support import assert_close, normal, traces

W = normal(4, 4, seed=1)


def parts_of(lengths, width=4):
    return [normal(n, width, seed=i) for i, n in enumerate(lengths)]


def jagged(parts):
    return jt.nested.nested_tensor(list(map(jt.tensor, parts)), layout=jt.jagged)


def block(xp, w, x):
    heads = (x @ w).unflatten(-1, (2, 2)).transpose(0, 1)
    y = xp.nn.functional.scaled_dot_product_attention(heads, heads, heads, is_causal=True)
    return (y.transpose(0, 1).flatten(1) + x)[-1].tanh().sum() + x.var(0, correction=0).sum()


def test_per_example_gradients_match_pytorch_and_compile_once(torch):
    step = jt.jit(jt.vmap(jt.grad(lambda w, x: block(jt, w, x)), (None, 0)))
    for lengths in ([3, 100, *[1, 5, 2] * 4], [2, 5, 4, 4, 99, *[3, 1, 6] * 3]):
        parts = parts_of(lengths)
        want = [torch.func.grad(block, 1)(torch, torch.tensor(W), torch.tensor(x)) for x in parts]
        assert_close(step(W, jagged(parts)), torch.stack(want), 1e-4)
    assert traces(step) == 1


def test_a_streamed_batch_draws_and_counts_as_an_uncompiled_one():
    calls = jt.zeros(())

    def noisy(x, scale):
        calls.add_(1)
        return (F.dropout(x) * scale).sum(0)

    mapped = jt.vmap(noisy, out_dims=1, randomness="different")
    given = jagged(parts_of([3, 64, 17, *[1, 0, 33] * 6])), jt.arange(21.0)
    jt.manual_seed(0)
    want = mapped(*given), jt.rand(2), 2
    jt.manual_seed(0)
    assert_close((jt.jit(mapped)(*given), jt.rand(2), calls), want)
    assert "while" in str(jax.make_jaxpr(jt.jit(jt.vmap(jt.sum)))(given[0]))


def test_a_batch_that_outgrows_the_tiers_compiles_again():
    total = jt.jit(jt.vmap(lambda x: x.cumsum(0)[-1]))
    for lengths in ([9, 9, 8], [24, 1, 1], [1, 1, 24], [8, 8, 8]):
        parts = parts_of(lengths)
        assert_close(total(jagged(parts)), np.stack([x.sum(0) for x in parts]))
    assert traces(total) == 3


@pytest.mark.parametrize("compile", [jt.jit, lambda f: f])
def test_writes_and_ragged_results_come_back_in_order(compile):
    def f(x, scale):
        x.mul_(scale)
        scale.zero_()
        return x + 1, x[1:], x @ x.t()

    parts = parts_of([2, 300, 0, 3, 1, 2])
    x, scales = jagged(parts), jt.arange(6.0)
    same, shorter, square = compile(jt.vmap(f))(x, scales)
    want = [part * i for i, part in enumerate(parts)]
    assert_close(x.unbind(), want)
    assert_close((same - x).unbind(), list(map(np.ones_like, want)))
    assert_close(shorter.unbind(), [part[1:] for part in want])
    assert_close(square.unbind(), [part @ part.T for part in want], 1e-4)
    assert not scales.any()


def test_python_may_branch_on_a_length():
    parts = parts_of([2, 3, 2])
    found = jt.jit(jt.vmap(lambda x: x[0] if len(x) > 2 else jt.fft.fft(x, dim=0)[1].real))
    want = [x[0] if len(x) > 2 else x[0] - x[1] for x in parts]
    assert_close(found(jagged(parts)), np.stack(want))


def test_draws_do_not_depend_on_the_tiers():
    draw = jt.vmap(lambda x: jt.rand_like(x), randomness="different")
    compiled, batch = jt.jit(draw), jagged(parts_of([2, 5, 3]))
    compiled(jagged(parts_of([9, 2, 7])))
    jt.manual_seed(0)
    want = draw(batch).unbind()
    jt.manual_seed(0)
    assert_close(compiled(batch).unbind(), want)
    assert want[0][0, 0] != want[1][0, 0]


LOOPED = {
    "conv1d": lambda xp, x, w: xp.nn.functional.conv1d(
        x.mT, w[..., None].expand(4, 4, 3), padding=2
    ),
    "einsum": lambda xp, x, w: xp.einsum("btd,de,bte->bd", x, w, x),
    "flip": lambda xp, x, w: x.flip(1).roll(1, 1) @ w,
    "pad": lambda xp, x, w: xp.nn.functional.pad(x @ w, (0, 0, 1, 0)),
    "topk": lambda xp, x, w: (x @ w).topk(2)[0],
}


@pytest.mark.parametrize("use", LOOPED.values(), ids=LOOPED)
def test_an_operator_without_a_packed_form_matches_a_loop(torch, use):
    parts = parts_of([3, 1, 4])
    found, pull = jt.vjp(lambda w: use(jt, jagged(parts), w), jt.tensor(W))
    alone = lambda w: [use(torch, torch.tensor(x)[None], w)[0] for x in parts]
    want, their_pull = torch.func.vjp(alone, torch.tensor(W))
    assert_close((found.unbind(), pull(found)), (want, their_pull(want)), 1e-4)


@pytest.mark.parametrize(
    "use",
    [
        lambda x: x.flip(0),
        lambda x: x.roll(1),
        lambda x: x.flipud(),
        lambda x: x.cumsum(0),
        lambda x: x.gather(0, x.long() * 0),
        lambda x: jt.einsum("btd,ctd->bt", x, x),
        lambda x: x[..., 0].tril(),
        lambda x: F.pad(x, (0, 0, 0, 0, 1, -1)),
    ],
)
def test_an_operator_that_mixes_the_components_is_refused(use):
    with pytest.raises(NotImplementedError, match="nested tensor"):
        use(jagged(parts_of([3, 1, 4])))


@pytest.mark.parametrize("layer", ["TransformerEncoderLayer", "GRU"])
def test_stock_layers_take_a_jagged_batch(torch, layer):
    options = {"dim_feedforward": 8, "dropout": 0.0} if layer != "GRU" else {}
    module = getattr(torch.nn, layer)(4, 2, batch_first=True, **options)
    first = lambda result: result[0] if layer == "GRU" else result
    parts = parts_of([3, 1, 4])
    want = [first(module(torch.tensor(x)[None]))[0] for x in parts]
    found = jt.jit(lambda x: first(jt.func.functional_call(module, {}, (x,))))(jagged(parts))
    assert_close(found.unbind(), want, 1e-4)


def test_a_custom_function_sees_nested_tensors_in_both_directions():
    class Scaled(jt.autograd.Function):
        @staticmethod
        def forward(ctx, x):
            ctx.save_for_backward(x)
            return x.round()

        @staticmethod
        def backward(ctx, gradient):
            return gradient * ctx.saved_tensors[0].sum(1, keepdim=True)

    parts = parts_of([3, 1])
    found = jt.grad(jt.jit(lambda x: Scaled.apply(x).sum()))(jagged(parts))
    assert_close(found.unbind(), [np.broadcast_to(x.sum(0), x.shape) for x in parts])
