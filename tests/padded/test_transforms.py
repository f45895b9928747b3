"""Tensors with run-time sizes under each transform, against eager PyTorch."""

import jax
import numpy as np
import pytest

import jtransforms as jt
from support import assert_close, compilations, normal, traces

X, W = normal(3, 5, 2), normal(2, 2, seed=1)
MASKS = np.array([[1, 0, 1, 1, 0], [0, 1, 1, 0, 0], [1, 1, 1, 1, 1]], bool)


def attention(xp, s, w):
    size, width = s.shape
    heads = (s @ w).view(size, width, 1).transpose(0, 1)
    scores = (heads @ heads.mT * size**-0.5).masked_fill(xp.ones(size, size).tril() == 0, -np.inf)
    return (scores.softmax(-1) @ heads).transpose(0, 1).reshape(size, -1)


def written(xp, s, w):
    s = s * 1
    s[0], s[-1, 1] = w[0], 3
    s[1:].mul_(s[:-1].clone())
    s[s < 0] = s[s < 0].exp()
    s.t().add_(xp.arange(s.size(0)))
    return s


USES = {
    "attention": attention,
    "written": written,
    "sorted": lambda xp, s, w: (s @ w).sort(0, descending=True).values.cumsum(0).flip(0),
    "joined": lambda xp, s, w: xp.cat([w, s.t().flatten()[:, None] * w[0], s[-2:]]),
    "statistics": lambda xp, s, w: xp.stack([s.median(0)[0], s.std(0), s.topk(2, 0)[0][1] @ w]),
    "convolved": lambda xp, s, w: xp.nn.functional.conv1d(
        s.t(), w[:, None], padding=1, groups=2
    ).t(),
    "distinct": lambda xp, s, w: (s > 0).sum(1).unique(return_counts=True)[1] * w[0, 0] * s.mean(),
    "found": lambda xp, s, w: s[xp.where(s > -0.5)].log1p() / s.numel() + w.sum(),
    "narrowed": lambda xp, s, w: s.narrow(0, 1, (s[1:, 0] > 0).sum()) @ w,
    "repeated": lambda xp, s, w: s.repeat_interleave((s[:, 0] > 0) + 1, 0) @ w,
}


def poisoned(row):
    return np.where(MASKS[row, :, None], X[row], np.nan)


@pytest.mark.parametrize("use", USES.values(), ids=USES)
@pytest.mark.sweep
def test_values_and_gradients_have_their_true_size_and_no_nan(torch, use):
    def step(xp):
        def loss(x, w, mask):
            y = use(xp, x[mask], w)
            return y.sin().cumsum(0).sum(), y

        return xp.func.grad(loss, (0, 1), has_aux=True)

    xs = np.stack([poisoned(row) for row in range(3)])
    (by_x, by_w), ys = jt.jit(jt.vmap(step(jt), (0, None, 0)))(xs, W, MASKS)
    for row in range(3):
        want = step(torch)(*map(torch.tensor, (xs[row], W, MASKS[row])))
        assert_close((by_x[row], by_w[row], ys[row]), want, 1e-4)


def test_a_selection_leaves_jit_with_its_true_size_and_compiles_once():
    compiled = jt.jit(lambda x, mask: (x.t()[:, mask] * 2, x[mask].size(0), x[: mask.sum()]))
    for row in range(3):
        x = jt.tensor(X[row])
        doubled, count, prefix = compiled(x, jt.tensor(MASKS[row]))
        assert_close(doubled.view(-1), 2 * X[row].T[:, MASKS[row]].ravel())
        assert count == MASKS[row].sum() and type(count) is int
        prefix.zero_()
        assert_close(x, X[row] * (np.arange(5) >= count)[:, None])
    assert traces(compiled) == 1


def loss(x, mask):
    return (x[mask].log() * x[mask].mean()).sum()


def looped(function):
    return lambda xs, masks: jt.stack(list(map(function, xs, masks)))


NESTS = {
    "grad-vmap": lambda vmap, jit: jt.grad(lambda *args: vmap(loss)(*args).sum()),
    "grad-jit": lambda vmap, jit: jt.grad(lambda *args: jit(vmap(loss))(*args).sum()),
    "vmap-jit": lambda vmap, jit: vmap(lambda x, mask: jit(jt.sum)(x[mask].sqrt())),
    "vmap-vmap": lambda vmap, jit: vmap(lambda x, m: jt.vmap(lambda y: y.sqrt().mean(), 1)(x[m])),
    "vmap-rows": lambda vmap, jit: vmap(
        jt.grad(lambda x, m: jt.vmap(lambda row: row.log() @ row)(x[m]).mean())
    ),
    "hessian": lambda vmap, jit: vmap(jt.hessian(loss)),
    "grad-of-selection": lambda vmap, jit: vmap(
        lambda x, m: jt.grad(lambda s: s.log().mean())(x[m]).square().sum()
    ),
    "vjp-of-selection": lambda vmap, jit: vmap(
        lambda x, m: jt.vjp(lambda y: y[m].log(), x)[1](x[m])[0]
    ),
    "scan": lambda vmap, jit: jt.grad(
        lambda xs, ms: (
            jt.scan(lambda c, x: (c + loss(*x), None), jt.zeros(()), (xs, ms))[0]
            if vmap is jt.vmap
            else vmap(loss)(xs, ms).sum()
        )
    ),
    "carried": lambda vmap, jit: vmap(
        jt.grad(
            lambda x, m: jt.scan(lambda s, _: (s.sqrt() + s.mean(), None), x[m], length=2)[0].sum()
        )
    ),
    "branch": lambda vmap, jit: vmap(
        jt.grad(lambda x, m: jt.cond(m[0], jt.log, lambda s: s.flip(0) * s, (x[m],)).mean())
    ),
    "checkpoint": lambda vmap, jit: vmap(
        jt.grad(lambda x, m: jt.utils.checkpoint.checkpoint(jt.log, x[m]).mean())
    ),
}


@pytest.mark.parametrize("nest", NESTS.values(), ids=NESTS)
@pytest.mark.sweep
def test_nested_transforms_match_a_loop(nest):
    given = jt.tensor(np.where(MASKS[..., None], np.exp(X), -1)), jt.tensor(MASKS)
    want = nest(looped, lambda f: f)(*given)
    assert want.isfinite().all()
    assert_close(nest(jt.vmap, jt.jit)(*given), want, 1e-4)


def test_jax_can_differentiate_and_compile_a_selection():
    x, mask = np.where(MASKS[0, :, None], np.exp(X[0]), -1), MASKS[0]
    found = jax.jit(jax.grad(lambda x, m: loss(jt.as_tensor(x), jt.as_tensor(m)).jax()))(x, mask)
    assert_close(found, jt.grad(loss)(jt.tensor(x), jt.tensor(mask)))


def test_backward_and_custom_functions_take_a_selection():
    class Cube(jt.autograd.Function):
        @staticmethod
        def forward(ctx, s):
            ctx.save_for_backward(s)
            return s**3

        @staticmethod
        def backward(ctx, gradient):
            return gradient * ctx.saved_tensors[0].mean()

    xs, masks = jt.tensor(X, requires_grad=True), jt.tensor(MASKS)
    jt.jit(lambda: jt.vmap(lambda x, m: Cube.apply(x[m]).sum())(xs, masks).sum().backward())()
    means = [x[mask].mean() for x, mask in zip(X, MASKS, strict=True)]
    assert_close(xs.grad, np.einsum("b,bt,d->btd", means, MASKS, np.ones(2)))


def test_draws_are_those_of_the_uncompiled_call():
    def noisy(x, mask):
        return jt.nn.functional.dropout(x.t()[:, mask]) + jt.randn(x[mask].size(0))

    given = jt.tensor(X[0]), jt.tensor(MASKS[0])
    jt.manual_seed(0)
    want = noisy(*given), jt.rand(2)
    jt.manual_seed(0)
    assert_close((jt.jit(noisy)(*given), jt.rand(2)), want)


def test_a_changing_number_compiles_nothing_more():
    scaled = lambda rate: jt.vmap(lambda x, m: (x[m] * rate).sum())(X, MASKS)
    scaled(0.5)
    with compilations() as compiled:
        assert_close(scaled(0.25), (X * MASKS[..., None]).sum((1, 2)) / 4)
    assert not compiled


@pytest.mark.parametrize(
    ("use", "error"),
    [
        (lambda s: s.max(), RuntimeError),
        (lambda s: s[1], IndexError),
        (lambda s: s.topk(2), RuntimeError),
        (lambda s: s[jt.tensor([-2])], IndexError),
        (lambda s: s.narrow(0, 0, 2), RuntimeError),
    ],
)
def test_too_few_entries_raise_and_change_nothing(use, error):
    def f(x):
        found = use(x[x > 0])
        x.zero_()
        return found

    x = jt.tensor([[1.0, 2.0, 3.0], [-1.0, -2.0, -3.0]])
    for call in (lambda: jt.vmap(f)(x), lambda: jt.jit(f)(x[1])):
        with pytest.raises(error):
            call()
        assert x.all()


def test_one_entry_broadcasts_against_another_size():
    compiled = jt.jit(lambda x, y: x[x > 0] + y[y > 0])
    y = jt.tensor([1.0, 2.0, -1.0])
    assert compiled(jt.tensor([5.0, 6.0, -1.0]), y).tolist() == [6, 8]
    assert compiled(jt.tensor([5.0, -1.0, -1.0]), y).tolist() == [6, 7]


def test_python_that_needs_a_size_runs_each_example_alone_and_writes_once():
    calls = jt.zeros(())

    def f(x, mask):
        calls.add_(1)
        x.mul_(2)
        return sum(i * row for i, row in enumerate(x[mask]))

    xs = jt.tensor(X)
    with pytest.warns(UserWarning, match="one at a time"):
        found = jt.vmap(f)(xs, MASKS)
    want = [2 * np.arange(mask.sum()) @ x[mask] for x, mask in zip(X, MASKS, strict=True)]
    assert_close((found, xs, calls), (np.stack(want), 2 * X, 1))


def test_a_view_that_had_to_be_a_copy_takes_no_write():
    def f(x, mask):
        wide = x.t()[:, mask].contiguous()
        wide.view(-1).zero_()
        return wide.sum()

    with pytest.raises(RuntimeError, match="Clone"):
        jt.vmap(f)(X, MASKS)


def test_sizes_without_a_bound():
    counts = jt.tensor([3, 0, 20])
    ranges = jt.jit(jt.vmap(lambda n: jt.arange(1, n + 1, 0.5)))(counts)
    assert_close(ranges.unbind(), [np.arange(1, n + 1, 0.5) for n in (3, 0, 20)])
    assert jt.jit(jt.arange)(counts[0]).tolist() == [0, 1, 2]
    with pytest.raises(RuntimeError, match=r"arange\(most\)"):
        jax.jit(jt.vmap(lambda n: jt.arange(n).sum()))(counts)


def test_pytorch_code_sees_run_time_sizes(torch):
    class Pool(torch.nn.Module):
        def forward(self, x, mask):
            kept = x[mask]
            size, width = kept.shape
            kept = kept.view(size, width, 1) + torch.arange(size)[:, None, None]
            return torch.cat([kept, torch.zeros(size, width, 1)], 2).reshape(size, -1).sum(0) / size

    found = jt.vmap(lambda *args: jt.func.functional_call(Pool(), {}, args))(X, MASKS)
    assert_close(found, torch.stack([*map(Pool(), torch.tensor(X), torch.tensor(MASKS))]))
