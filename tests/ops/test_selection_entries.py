import numpy as np
import pytest

import jtransforms as jt
from support import assert_close, normal

F = jt.nn.functional

X, W = jt.tensor(normal(4, 3)), jt.tensor(normal(3, 3)).flip(0) + 0.5
INDEX = jt.tensor([2, 9, 0, 2])  # the second is out of range, and never selected
MASKS = jt.tensor([[True, False, True, True], [False, False, True, False]])

PROGRAMS = {
    "layers": lambda x, w, m: F.layer_norm(F.linear(x[m], w, w[0]) @ w, (3,)).softmax(-1),
    "views": lambda x, w, m: x[m][:, None, 1:].squeeze(1) * x[m][..., 0].view(-1, 1),
    "later_dim": lambda x, w, m: x.T[:, m][1:].unsqueeze(0)[0, 1, None].cumsum(0),
    "joins": lambda x, w, m: jt.stack([jt.cat([x[m], x[m] ** 2], 1)] * 2).log_softmax(0),
    "look_ups": lambda x, w, m: w[INDEX[m]] * F.embedding(INDEX[m], w) * F.one_hot(INDEX[m], 3),
    "filter": lambda x, w, m: F.normalize(x[m][INDEX[m] > 0]) @ w[0],
    "index_add": lambda x, w, m: w.clone().index_add_(0, INDEX[m], x[m], alpha=2),
}


@pytest.mark.parametrize("name", PROGRAMS)
def test_deferred_selections_match_those_of_known_masks(name):
    step = jt.grad_and_value(lambda *args: PROGRAMS[name](*args).sin().sum(), (0, 1))
    x = X.clone()
    x[1] = np.nan
    grads, values = jt.jit(jt.vmap(step, (None, None, 0)))(x, W, MASKS)
    (x_grad, w_grad), value = step(x, W, MASKS[0])
    for got, want in zip((*grads, values), (x_grad, w_grad, value), strict=True):
        assert_close(got[0], want.numpy())


@pytest.mark.parametrize(
    "mix",
    [
        lambda s: s.softmax(0),
        lambda s: s[0],
        lambda s: s[1:],
        lambda s: s.view(-1, 1),
        lambda s: s.squeeze(),
        lambda s: jt.cat([s, s]),
        lambda s: jt.ones(2, 4) @ s,
        lambda s: s[:, 0] @ jt.ones(4),
        lambda s: F.layer_norm(s, (4, 3)),
    ],
)
def test_operators_that_mix_the_entries_raise(mix):
    with pytest.raises(RuntimeError, match="not possible for a selection"):
        jt.vmap(lambda mask: mix(X[mask]).sum())(MASKS)
