import numpy as np
import pytest

import jtransforms as jt
from support import assert_close, check_op, normal


def test_a_plain_rnn_is_its_recurrence():
    x, h, w_ih, w_hh = normal(4, 2, 3), normal(2, 2), normal(2, 3), normal(2, 2, seed=1)
    output, last = jt.rnn_tanh(x, h[None], [w_ih, w_hh], False, 1, 0.0, False, False, False)
    want = np.stack([h := np.tanh(step @ w_ih.T + h @ w_hh.T) for step in x])
    assert_close((output, last), (want, want[-1:]))


@pytest.mark.parametrize(("name", "gates"), [("lstm", 4), ("gru", 3), ("rnn_relu", 1)])
def test_cells(name, gates):
    def cell(xp, x, h, *weights):
        return getattr(xp, f"{name}_cell")(x, (h, -h) if name == "lstm" else h, *weights)

    weights = (
        normal(2 * gates, 3),
        normal(2 * gates, 2),
        normal(2 * gates),
        normal(2 * gates, seed=1),
    )
    check_op(cell, normal(4, 3), normal(4, 2), *weights, vmap=name == "gru")


def test_a_state_of_the_wrong_batch_size_is_refused():
    with pytest.raises(RuntimeError, match=r"hidden state of shape \(4, 2\), got \(1, 2\)"):
        jt.gru_cell(jt.ones(4, 3), jt.ones(1, 2), jt.ones(6, 3), jt.ones(6, 2))


@pytest.mark.parametrize(("name", "gates"), [("lstm", 4), ("gru", 3), ("rnn_tanh", 1)])
@pytest.mark.sweep
def test_both_directions_match_pytorch_to_second_order(torch, name, gates):
    shapes = [
        (4, 2, 3),
        (2, 2, 2),
        *[(2 * gates, 3), (2 * gates, 2), (2 * gates,), (2 * gates,)] * 2,
    ]
    given = [normal(*shape, seed=i, dtype=np.float64) for i, shape in enumerate(shapes)]

    def derivatives(xp, given):
        def loss(given):
            x, h, *weights = given
            state = (h, h.cos()) if name == "lstm" else h
            results = getattr(xp, name)(x, state, weights, True, 1, 0.0, True, True, False)
            return sum(result.sin().sum() for result in results)

        first = xp.func.grad(loss)
        return first(given), xp.func.grad(lambda a: sum(g.square().sum() for g in first(a)))(given)

    want = derivatives(torch, list(map(torch.tensor, given)))
    assert_close(jt.jit(derivatives)(jt, given), want, 1e-9)
