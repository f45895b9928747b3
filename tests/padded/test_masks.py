"""`x[mask]` with a batched or traced mask, against NumPy and against a loop."""

import jax
import numpy as np
import pytest

import jtransforms as jt
import jtransforms.nn.functional as F
from support import assert_close, normal

BATCH = normal(3, 4, 3)


def check(function, *batches):
    """Compare `vmap` and `jit` with eager calls, where masks are known and select at once."""
    batches = batches or (BATCH,)
    rows = [[jt.tensor(batch[i]) for batch in batches] for i in range(len(batches[0]))]
    loop = [function(*(x.clone() for x in row)) for row in rows]
    mapped = jt.vmap(function)(*map(jt.tensor, batches))
    compiled = jt.jit(function)
    for i, (row, want) in enumerate(zip(rows, loop, strict=True)):
        got = compiled(*row)
        assert_close(got, want)
        assert_close(jax.tree.map(lambda x, i=i: x[i], mapped), want)
        assert [x.dtype for x in jax.tree.leaves(got)] == [x.dtype for x in jax.tree.leaves(want)]


def after(statement):
    def function(x):
        x = x.clone()
        m, rows, columns = x > 0, x[:, 0] > 0, x[0] > 0
        exec(statement, {"jt": jt, "x": x, "m": m, "rows": rows, "columns": columns})
        return x

    return function


@pytest.mark.parametrize(
    "statement",
    [
        "x[m] = 2; x[rows] = x[0] - 5; x[:, columns] = x[:, :1] * 2",
        "x[m] += 3; x.t()[columns, 1:] *= x[0, 0]",
        "x[m] = x[m].log() + x[m].clamp(max=1)",
        "x[x > 0] = x[x > 0] * 2",
        "x[m] = x.flip(0)[m.flip(0)]",
        "x[rows] = x[rows] / x[rows].norm(dim=1, keepdim=True)",
        "x[m] = x[m] - x[m].mean()",
        "picked = x[m]; kept = m.clone(); m.logical_not_(); x.zero_(); x[kept] = picked",
        "x[x[0, 0] > 0] = 7",
        "x.index_put_((m,), jt.tensor(2.0), accumulate=True)",
        "x[x.sum(1) >= x.sum(1).sort().values[2]] = jt.arange(6.0).view(2, 3)",
        "n = rows.sum(); x[n:] = 0; x[:n:2].mul_(2); x[:, -n:] += 1",
        "i = rows.sum() % 3; x[i : i + 2] = jt.arange(6.0).view(2, 3)",
    ],
)
@pytest.mark.sweep
def test_assignment_through_unknown_mask(statement):
    check(after(statement))


def test_assignment_matches_numpy():
    got = jt.vmap(after("x[m] = x[m] * 2; x[~m] -= 1"))(jt.tensor(BATCH))
    assert_close(got, np.where(BATCH > 0, BATCH * 2, BATCH - 1))


def test_reductions_match_numpy():
    names = ("sum", "mean", "max", "min", "prod", "argmax", "argmin")

    def reduce(x):
        picked = x[x > -0.5]
        others = picked.var(False), picked.std(), picked.norm(), picked.logsumexp(0)
        return *(getattr(picked, name)() for name in names), *others, (picked > 0).all()

    def expected(x):
        picked = x[x > -0.5]
        others = picked.var(), picked.std(ddof=1), np.linalg.norm(picked), np.log(sum(np.e**picked))
        return *(getattr(picked, name)() for name in names), *others, (picked > 0).all()

    want = [np.array(column) for column in zip(*map(expected, BATCH), strict=True)]
    assert_close(jt.vmap(reduce)(jt.tensor(BATCH)), want)


def test_reductions_along_dimensions():
    def reduce(x):
        picked = x[x[:, 0] > x[:, 0].min()]
        inner = picked.sum(1).max(), picked.argmax()
        return picked.mean(0), *picked.min(0), *jt.var_mean(picked, 0), picked.median(), *inner

    check(reduce)


def test_losses():
    def losses(x):
        rows, labels = x[:, 0] > x[:, 0].min(), x.argmin(1)
        return F.cross_entropy(x[rows], labels[rows]), F.mse_loss(x[x > 0], x.sin()[x > 0])

    check(losses)


def test_unselected_elements_do_not_fail_checks():
    def quotients(a, b):
        return (a[b != 0] // b[b != 0]).sum()

    check(quotients, np.array([[4, 5, 6]]), np.array([[2, 0, 3]]))


def log_in_place(x, w):
    x = x.clone()
    x[x > 0] = x[x > 0].log() * w
    return x.sum()


@pytest.mark.parametrize(
    "loss",
    [
        log_in_place,
        lambda x, w: (w / x[x > 0]).sqrt().sum(),
        lambda x, w: jt.where((x > 0).any(), (x[x > 0] ** w).mean(), 0.0),
    ],
)
def test_unselected_elements_put_no_nan_into_derivatives(loss):
    batch = np.array([[2, 0, -1, -np.inf, 3], [0, -1, -2, 0, -3]], np.float32)
    check(jt.grad(loss, (0, 1)), batch, np.array([2, 2], np.float32))


def test_second_derivatives():
    hessian = jt.vmap(jt.hessian(lambda x: x[x > 0].log().sum()))(jt.tensor([[2.0, 0.0, -1.0]]))
    assert_close(hessian[0], np.diag([-0.25, 0, 0]))


@pytest.mark.parametrize("value", [lambda x: x[x < 9], lambda x: jt.ones(3)])
def test_wrong_count_raises_and_changes_nothing(value):
    def assign(x):
        x[x > 0] = value(x)
        return x

    x = jt.tensor([1.0, 2.0, -1.0])
    for call in (lambda: jt.jit(assign)(x), lambda: jt.vmap(assign)(x[None])):
        with pytest.raises(RuntimeError):
            call()
        assert x.tolist() == [1, 2, -1]
