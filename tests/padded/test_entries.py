import numpy as np
import pytest

import jtransforms as jt
from support import normal

F = jt.nn.functional

X, W = normal(4, 3), normal(3, 3)[::-1] + 0.5
X[1] = np.nan  # never selected, like the index that is out of range
INDEX = np.array([2, 9, 0, 2])
MASKS = np.array([[True, False, True, True], [False, False, True, False]])


def layers(xp, F, x, w, i, m):
    hidden = F.layer_norm(F.linear(x[m], w, w[0]) @ w, (3,)).softmax(-1)
    return xp.stack([xp.cat([hidden, x[m] ** 2], 1), xp.cat([x[m], hidden], -1)]).log_softmax(0)


def views(xp, F, x, w, i, m):
    later = x.T[:, m][1:].unsqueeze(0)[0, 1, None].cumsum(0).sum()
    return x[m][:, None, 1:].squeeze(1) * x[m][..., 0].view(-1, 1) + later


def look_ups(xp, F, x, w, i, m):
    rows = w[i[m]] * F.embedding(i[m], w) * F.one_hot(i[m], 3)
    return w.clone().index_add_(0, i[m], rows, alpha=2) + (F.normalize(x[m][i[m] > 0]) @ w[0]).sum()


def writes(xp, F, x, w, i, m):
    table = w.clone()
    table[xp.arange(-1, 3)[m], i[m]] = x[m].gather(1, i[m][:, None])[:, 0] * x[m, i[m]]
    table[i[m & (i == 2)] - 1] = 2.0
    return table


def vectors(xp, F, x, w, i, m):
    across = x[m].softmax(0).cumsum(0)[:, 0].dot(x[:, 1].masked_select(m))
    areas = xp.linalg.norm(x[m].cross(x[m] + 1, 1), dim=1)
    return F.cosine_similarity(x[m], x[m] @ w) * areas + across


@pytest.mark.parametrize("program", [layers, views, look_ups, writes, vectors])
@pytest.mark.sweep
def test_deferred_selections_match_pytorch(torch, program):
    def step(xp):
        loss = lambda *args: program(xp, xp.nn.functional, *args).sin().sum()
        x, w = (xp.tensor(each, dtype=xp.float32) for each in (X, W))
        return lambda m: xp.func.grad_and_value(loss, (0, 1))(x, w, xp.tensor(INDEX), m)

    grads, values = jt.jit(jt.vmap(step(jt)))(MASKS)
    for row, mask in enumerate(MASKS):
        want_grads, want_value = step(torch)(torch.tensor(mask))
        for got, want in zip((*grads, values), (*want_grads, want_value), strict=True):
            np.testing.assert_allclose(got[row], want, rtol=1e-4, atol=1e-5)
