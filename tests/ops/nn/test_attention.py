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
