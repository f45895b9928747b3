"""Batch rules: the helpers, the families, then one file an operator family.

The helpers and families are public, for the rules of your own primitives.
"""

import importlib
import pkgutil

from jtransforms.core.batching import Pair, vectorize

from .families import (
    along_dims,
    existing_bdim,
    existing_bdim_all,
    optional_bdim,
    pointwise,
    unary,
    variadic_bdims,
)
from .helpers import (
    align_pointwise,
    batch_rule,
    batch_size,
    bdim_to_front,
    check_example,
    ensure_bdim,
    if_batched,
    logical_numel,
    logical_rank,
    pad_to_rank,
    physical_dim,
    physical_dims,
    reshape_dim_into,
    reshape_dim_outof,
    skip_bdim,
)

__all__ = [
    "Pair",
    "align_pointwise",
    "along_dims",
    "batch_rule",
    "batch_size",
    "bdim_to_front",
    "check_example",
    "ensure_bdim",
    "existing_bdim",
    "existing_bdim_all",
    "if_batched",
    "logical_numel",
    "logical_rank",
    "optional_bdim",
    "pad_to_rank",
    "physical_dim",
    "physical_dims",
    "pointwise",
    "reshape_dim_into",
    "reshape_dim_outof",
    "skip_bdim",
    "unary",
    "variadic_bdims",
    "vectorize",
]

# Each file registers the rules that it defines.
for _module in pkgutil.iter_modules(__path__):
    importlib.import_module(f"{__name__}.{_module.name}")
