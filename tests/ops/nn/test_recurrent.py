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
