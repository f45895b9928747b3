import numpy as np
import pytest

import jtransforms as jt
from support import assert_close, normal

HIDDEN = np.triu(np.ones((3, 3), bool), 1)
PADDING = np.arange(3) >= np.array([[3], [2]])
ARGUMENTS = {
    "query": normal(3, 2, 4),
    "key": normal(3, 2, 4, seed=1),
    "value": normal(3, 2, 4, seed=2),
    "embed_dim_to_check": 4,
    "num_heads": 2,
    "in_proj_weight": normal(12, 4),
    "in_proj_bias": normal(12),
    "bias_k": None,
    "bias_v": None,
    "add_zero_attn": False,
    "dropout_p": 0.0,
    "out_proj_weight": normal(4, 4),
    "out_proj_bias": normal(4),
}
CASES = {
    "extra keys": {
        "bias_k": normal(1, 1, 4),
        "bias_v": normal(1, 1, 4, seed=1),
        "add_zero_attn": True,
        "attn_mask": HIDDEN,
        "key_padding_mask": PADDING,
    },
    "causal": {"attn_mask": HIDDEN, "is_causal": True, "need_weights": False},
    "by head": {"attn_mask": normal(4, 3, 3), "average_attn_weights": False},
    "static": {"static_k": normal(4, 3, 2), "static_v": normal(4, 3, 2, seed=1)},
    "unbatched, with separate weights": {
        "query": normal(3, 4),
        "key": normal(3, 5),
        "value": normal(3, 1),
        "key_padding_mask": PADDING[1],
        "use_separate_proj_weight": True,
        "q_proj_weight": normal(4, 4),
        "k_proj_weight": normal(4, 5),
        "v_proj_weight": normal(4, 1),
    },
}


@pytest.mark.parametrize("case", CASES)
def test_matches_pytorch(torch, case):
    given = ARGUMENTS | CASES[case]
    theirs = {k: torch.tensor(v) if isinstance(v, np.ndarray) else v for k, v in given.items()}
    got = jt.jit(jt.nn.functional.multi_head_attention_forward)(**given)
    assert_close(got, torch.nn.functional.multi_head_attention_forward(**theirs), 1e-4)


def test_a_mask_that_would_only_broadcast_is_refused():
    with pytest.raises(RuntimeError, match=r"attn_mask must have shape \(3, 3\)"):
        jt.nn.functional.multi_head_attention_forward(**ARGUMENTS, attn_mask=HIDDEN[:1])
