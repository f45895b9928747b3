import jax
import numpy as np
import pytest

import jtransforms as jt
from support import assert_close, check_op, normal

F = jt.nn.functional

QUERY, KEY, VALUE = normal(4, 2, 3), normal(2, 5, 3), normal(2, 5, 2)


def test_causal_attention_with_grouped_heads_matches_pytorch():
    def call(xp, *qkv):
        return xp.nn.functional.scaled_dot_product_attention(*qkv, is_causal=True, enable_gqa=True)

    check_op(call, QUERY, KEY, VALUE, in_dims=(0, None, None))


def test_a_query_that_sees_nothing_gives_zeros():
    def call(xp, *tensors):
        return xp.nn.functional.scaled_dot_product_attention(*tensors, scale=0.7)

    check_op(call, QUERY[:2], KEY, VALUE, np.array([[0] * 5, [1, 0, 1, 1, 0]], bool), vmap=False)


def test_heads_that_were_split_off_can_be_viewed_together_again():
    heads = jt.tensor(normal(1, 3, 2, 4)).transpose(1, 2)
    result = F.scaled_dot_product_attention(heads, heads, heads)
    assert result.transpose(1, 2).view(1, 3, 8).is_contiguous()


def test_dropout_acts_on_the_attention_weights():
    jt.manual_seed(0)
    weights = F.scaled_dot_product_attention(jt.zeros(8, 2), jt.zeros(4, 2), jt.eye(4), None, 0.5)
    assert_close(np.unique(weights.numpy()), np.array([0, 0.5]))


def test_shapes_that_do_not_fit_raise():
    with pytest.raises(RuntimeError, match="do not broadcast"):
        F.scaled_dot_product_attention(QUERY, KEY, VALUE)


@pytest.mark.parametrize(
    ("queries", "keys", "causal"), [(300, 270, True), (270, 400, False), (1300, 1300, True)]
)
@pytest.mark.sweep
def test_long_sequences_match_the_formula_to_second_order(torch, queries, keys, causal):
    q, k, v = (
        normal(1, heads, n, 3, seed=i, dtype=np.float64)
        for i, (heads, n) in enumerate([(2, queries), (1, keys), (1, keys)])
    )
    mask = np.where(
        normal(queries, keys) > -1, normal(queries, keys, seed=5, dtype=np.float64), -np.inf
    )
    mask[:, 0], mask[7] = 0, -1e300  # a row in which the scores are lost
    hidden = torch.tensor(~np.tri(queries, keys, dtype=bool) & causal)

    def formula(q, k, v, mask):
        return (q @ k.mT / 3**0.5 + mask).masked_fill(hidden, -np.inf).softmax(-1) @ v

    def ours(q, k, v, mask):
        return F.scaled_dot_product_attention(q, k, v, mask, is_causal=causal, enable_gqa=True)

    def derivatives(xp, attend, *given):
        first = xp.func.grad(lambda *a: attend(*a).sin().sum(), (0, 1, 2))
        if queries > 1000:
            return first(*given)
        second = xp.func.grad(lambda *a: sum(g.square().sum() for g in first(*a)), (0, 1, 2, 3))
        return attend(*given), first(*given), second(*given)

    want = derivatives(torch, formula, *map(torch.tensor, (q, k, v, mask)))
    assert_close(jt.jit(derivatives)(jt, ours, q, k, v, mask), want, 1e-7)


def test_long_sequences_take_memory_that_is_linear_in_their_length():
    def temporaries(length):
        attend = lambda x: F.scaled_dot_product_attention(x, x, x, is_causal=True).sum()
        compiled = jax.jit(jt.grad(attend)).lower(jt.ones(1, length, 8)).compile()
        return compiled.memory_analysis().temp_size_in_bytes

    assert temporaries(8192) < 8192**2 * 4 / 8
