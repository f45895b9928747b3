"""Which equations are large products, and which calls may hide one."""

from __future__ import annotations

import itertools
from typing import Any

import jax
import jax.numpy as jnp
from jax.extend.core import JaxprEqn

from jtransforms.xla.steps import BODIES, bodies, size_of

#: A product with fewer elements than this stays in the cache, and is not worth a rewrite.
SMALLEST = 1 << 15
#: A product is large if it has this many times the elements of its factors.
GROWTH = 2
SCATTERS = "scatter-add", "scatter"


def is_real(aval: Any) -> bool:
    """Return whether an array has an ordinary floating-point type."""
    floats = jnp.float32, jnp.float64, jnp.float16, jnp.bfloat16
    return getattr(aval, "dtype", None) in floats and not aval.weak_type


def is_large_product(eqn: JaxprEqn) -> bool:
    """Return whether an equation is a product that is much larger than its operands.

    Adding rows to a table counts as one: a one-hot matrix times the rows.
    """
    if eqn.primitive.name not in ("dot_general", "mul", *SCATTERS):
        return False
    size = size_of(eqn.outvars[0].aval)
    if size < SMALLEST:
        return False
    sizes = [size_of(var.aval) for var in eqn.invars[-2:]]
    return min(sizes) > 1 and size >= GROWTH * sum(sizes) and is_real(eqn.outvars[0].aval)


def has_large_product(jaxpr: Any) -> bool:
    """Return whether a jaxpr, or a call, branch or loop in it, has a large product."""
    return any(
        any(map(has_large_product, bodies(eqn)))
        if eqn.primitive.name in BODIES
        else is_large_product(eqn)
        for eqn in jaxpr.eqns
    )


def opened(eqn: JaxprEqn) -> Any:
    """Return the jaxpr of a call on large arrays, whose steps may take part in a product."""
    if not any(size_of(var.aval) >= SMALLEST for var in (*eqn.invars, *eqn.outvars)):
        return None
    if eqn.primitive.name == "split":
        return _as_slices(eqn)
    return eqn.params["jaxpr"] if eqn.primitive.name == "jit" else None


def _as_slices(split: JaxprEqn) -> Any:
    """Return a `split` as a jaxpr whose steps have one result each."""
    ends = itertools.accumulate(map(int, split.params["sizes"]), initial=0)
    ranges, axis = list(itertools.pairwise(ends)), split.params["axis"]
    slices = lambda x: [jax.lax.slice_in_dim(x, *bounds, axis=axis) for bounds in ranges]
    return jax.make_jaxpr(slices)(split.invars[0].aval)
