"""Batch rules for random draws.

A key that is shared gives every example the same noise, and a batched key gives each its own.
`jax.vmap` of the kernels does just that, and draws shared noise only once.
"""

from __future__ import annotations

from jtransforms.ops.random.generator import example_key_p, next_key_p
from jtransforms.ops.random.samplers import SAMPLERS

from . import families

families.vectorized(next_key_p, example_key_p, *SAMPLERS)
