"""Each operator on a nested tensor gives what a loop over its components gives."""

import numpy as np
import pytest

import jtransforms as jt
from support import assert_close, normal

F = jt.nn.functional
LENGTHS = (3, 1, 3)
PARTS = [normal(n, 4, seed=i) for i, n in enumerate(LENGTHS)]
W, ROW = jt.tensor(normal(4, 4, seed=7)), jt.tensor(normal(4, seed=8))


def packed(parts=PARTS):
    return jt.nested.nested_tensor(parts, layout=jt.jagged)


def strided(parts=PARTS):
    return jt.nested.nested_tensor(parts)


def with_gaps(parts=PARTS):
    """NaN lies in every row that belongs to no component."""
    padded = np.full((len(parts), 5, *parts[0].shape[1:]), np.nan, np.float32)
    for row, part in zip(padded, parts, strict=True):
        row[1 : 1 + len(part)] = part
    return jt.nested.narrow(jt.tensor(padded), 1, 1, [len(p) for p in parts], layout=jt.jagged)


def assert_components(got, want):
    if isinstance(got, tuple):
        for position, each in enumerate(got):
            assert_components(each, [result[position] for result in want])
    else:
        assert got.dtype == want[0].dtype
        assert_close(list(got.unbind()), want)


# Dimensions count from the end, so that the same code runs on one component.
PER_COMPONENT = {
    "pointwise": lambda x: jt.where(x > 0, (x * ROW).sin(), x.square() + x),
    "integer_division": lambda x: 7 // (x.abs() + 1).int(),
    "sum": lambda x: (x.sum(-2), x.sum(-1), x.sum((-2, -1), keepdim=True), (x > 0).sum(-2)),
    "mean_prod": lambda x: (x.mean(-2), x.prod(-2), x.nanmean(-2), x.logsumexp(-2)),
    "moments": lambda x: (*jt.var_mean(x, -2, correction=0), x.std((-2, -1))),
    "extremes": lambda x: (*x.max(-2), x.argmin(-2), *x.min(-1), x.amax((-2, -1))),
    "logical": lambda x: ((x > 0).any(-2), (x > 0).all(-2), x.count_nonzero(-2)),
    "norms": lambda x: (x.norm(dim=-2), x.norm(3, -2), F.normalize(x, dim=-2)),
    "median": lambda x: tuple(x.median(-2)),
    "softmax": lambda x: (x.softmax(-2), x.log_softmax(-2), x.softmax(-1)),
    "scans": lambda x: (x.cumsum(-2), x.cumprod(-2), x.cumsum(-1), *x.sort(-2)),
    "layers": lambda x: (F.linear(x, W, ROW), F.layer_norm(x, (4,), ROW), F.rms_norm(x, (4,))),
    "products": lambda x: (x @ W, x @ ROW, W @ x.mT, x.mT @ x, (x @ x.mT).softmax(-1) @ x),
    "heads": lambda x: (x.unflatten(-1, (2, 2)).transpose(-2, -3) * 2).sum(-2),
    "flatten": lambda x: (x.flatten(-2), x.mT.flatten(-2), x.unsqueeze(-2).squeeze(-2)),
    "splits": lambda x: (*x.chunk(2, -1), *x.split([1, 3], -1), *x.unbind(-1)),
    "joins": lambda x: (
        jt.cat([x, x * 2], -1),
        jt.cat([x, x[..., 1:, :]], -2),
        jt.stack([x, x], -1),
    ),
    "slices": lambda x: (
        x[..., -2:, 1],
        x[..., :-1, :],
        x[..., ::2, :],
        x[..., -1, :],
        x[..., None],
    ),
    "embedding": lambda x: F.embedding((x > 0).int() + (x > 1), W),
    "conversions": lambda x: (x.to(jt.float16), jt.ones_like(x), x.clone(), x.mT.contiguous()),
}


@pytest.mark.parametrize("make", [with_gaps, strided])
@pytest.mark.parametrize("name", PER_COMPONENT)
@pytest.mark.sweep
def test_operator_matches_a_loop(name, make):
    function = PER_COMPONENT[name]
    if name == "integer_division":
        function = lambda x: PER_COMPONENT[name](x.nan_to_num(-1.0))
    want = jt.jit(lambda parts: [function(part) for part in parts])(PARTS)
    assert_components(jt.jit(function)(make()), want)


def test_padding_reaches_no_gradient():
    def loss(w, row, x):
        h = F.layer_norm((x.abs() + 1).log() * row, (4,), row, eps=0.0) @ w
        scores = h.softmax(-2) * h.cumsum(-2) / h.norm(dim=-1, keepdim=True)
        pooled = scores.max(-2).values + scores.var(-2, correction=0) + scores.prod(-2)
        return (pooled + scores.logsumexp(-2)).sum() + (row.abs() ** x).sum()

    looped = lambda w, row, parts: sum(loss(w, row, part) for part in parts)
    want = jt.jit(jt.grad(looped, (0, 1, 2)))(W, ROW, PARTS)
    w, row, x = jt.jit(jt.grad(loss, (0, 1, 2)))(W, ROW, with_gaps())
    assert_close((w, row, list(x.unbind())), want, 1e-4)
    assert not x.values().isnan().any()


def test_dense_operands_broadcast_over_the_batch():
    shift, matrices = normal(3, 1, 4), normal(3, 4, 2)
    function = jt.jit(lambda x: jt.bmm(x + jt.tensor(shift), jt.tensor(matrices)))
    want = [(p + s) @ m for p, s, m in zip(PARTS, shift, matrices, strict=True)]
    for x in (packed(), strided()):
        assert_close(list(function(x).unbind()), want)


def test_reductions_over_the_batch():
    rows = np.concatenate(PARTS)
    function = jt.jit(lambda x: (x.sum(), x.mean((0, 1)), x.max(), x.var(), x.argmax()))
    want = rows.sum(), rows.mean(0), rows.max(), rows.var(ddof=1), rows.argmax()
    for x in (with_gaps(), strided()):
        assert_close(function(x), want)


def test_two_ragged_dimensions():
    parts = [normal(2, 3), normal(1, 2), normal(2, 3, seed=1)]
    function = lambda x: ((x.mT * 2).softmax(-1), x.sum(-1), x.amax((-1, -2)), x @ x.mT)
    assert_components(jt.jit(function)(strided(parts)), [function(jt.tensor(p)) for p in parts])


def test_cross_entropy_counts_only_real_tokens():
    labels = [np.array([0, 3, -100]), np.array([2]), np.array([1, 1, 0])]
    scores, targets = jt.tensor(np.concatenate(PARTS)), jt.tensor(np.concatenate(labels))
    want = F.cross_entropy(scores, targets, ROW.abs(), label_smoothing=0.1)
    for x in (with_gaps(), with_gaps().mT):
        assert_close(F.cross_entropy(x, packed(labels), ROW.abs(), label_smoothing=0.1), want)
    each = F.cross_entropy(packed(), packed(labels), reduction="none")
    assert_close(each.values(), F.cross_entropy(scores, targets, reduction="none"))
    assert_close(F.mse_loss(with_gaps(), packed() * 3), 4 * scores.square().mean())


def test_batch_subscripts():
    for x in (packed(), strided()):
        assert_close(list(x[1:].unbind()), PARTS[1:])
        assert_close(list(x[::2].unbind()), PARTS[::2])
        assert_close(list(x[[2, 2, 1]].unbind()), [PARTS[2], PARTS[2], PARTS[1]])
        assert_close(x[-1, 1:], PARTS[-1][1:])
    tail = jt.jit(lambda x: x[1:])(packed())
    assert tail.offsets().tolist() == [0, 1, 4]
    assert_close(tail.values(), np.concatenate(PARTS[1:]))


@pytest.mark.parametrize("compile", [lambda f: f, jt.jit], ids=["eager", "jit"])
@pytest.mark.parametrize("make", [packed, strided])
def test_writes_reach_the_buffer_and_nothing_else(make, compile):
    def change(x):
        x[..., 1:, :2] *= 2
        x[..., 0, :] = ROW
        F.relu(x[..., 3], inplace=True)

    x, want = make(), [jt.tensor(part) for part in PARTS]
    compile(change)(x)
    compile(lambda x: x.unbind()[1].add_(1))(x)
    for part in want:
        change(part)
    want[1].add_(1)
    assert_close(x.values().flatten(), jt.cat(want).flatten())


def test_view_keeps_the_ragged_dimension():
    x = packed()
    batch, tokens, _ = x.shape
    for view in (
        x.view(batch, tokens, 2, -1),
        x.view(batch, -1, 2, 2),
        strided().view(3, -1, 2, 2),
    ):
        assert_close(list(view.unbind()), [part.reshape(-1, 2, 2) for part in PARTS])
    with pytest.raises(RuntimeError, match="keep the ragged dimension"):
        x.view(3, 2, 2)


def test_dropout_scales_what_it_keeps():
    kept = F.dropout(jt.ones_like(packed()), 0.5).values()
    assert set(kept.flatten().tolist()) == {0.0, 2.0}


@pytest.mark.parametrize("make", [packed, strided])
def test_refusals(make):
    x = make()
    with pytest.raises(NotImplementedError, match=r"flip.*\(3, \*, 4\).*vmap"):
        x.flip(0)
    for add in (jt.add, jt.jit(jt.add)):
        with pytest.raises(RuntimeError, match="component 1"):
            add(x, make([PARTS[0]] * 3))
    with pytest.raises(RuntimeError, match="size 1 in .* ragged"):
        x + jt.ones(3, 4)
    with pytest.raises(RuntimeError, match="keep a ragged"):
        x.sum(0)
    with pytest.raises(IndexError):
        x[:, 1]
