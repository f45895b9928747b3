"""Batch rules for random draws.

A key that is shared gives every example the same noise, and a batched key gives each its own.
`jax.vmap` of the kernels does just that, and draws shared noise only once.
"""

from __future__ import annotations

from jtransforms.core.batching import vectorize
from jtransforms.ops.random.generator import example_key_p, next_key_p
from jtransforms.ops.random.samplers import SAMPLERS

for _op in (next_key_p, example_key_p, *SAMPLERS):
    _op.batch_rule = lambda *pairs, _op=_op, **static: vectorize(_op, pairs, static)
