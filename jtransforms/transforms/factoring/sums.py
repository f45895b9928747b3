"""Take the dimensions of size 1 out of sums.

A `vmap` over a basis of one vector, as in a Hessian, leaves many. On a CPU, XLA can take thirty times
as long to sum a product that has such a dimension.
"""

from __future__ import annotations

import functools
from typing import Any

import jax
from jax import lax
from jax.extend.core import ClosedJaxpr, JaxprEqn

from jtransforms.core.meshes import has_many_devices
from jtransforms.core.types import Shape
from jtransforms.xla.steps import BODIES, bodies, size_of, with_bodies

#: A sum of fewer elements is quick either way.
_FEWEST = 4096


@functools.partial(jax.jit, static_argnums=(1, 2))
def _squeezed_sum(x: jax.Array, axes: Shape, shape: Shape) -> jax.Array:
    kept = [axis for axis, size in enumerate(x.shape) if size != 1]
    squeezed = lax.reshape(x, [x.shape[axis] for axis in kept])
    return lax.reshape(lax.reduce_sum(squeezed, [kept.index(a) for a in axes if a in kept]), shape)


def squeezed(eqn: JaxprEqn) -> Any:
    """Return an equation whose large sums have no dimension of size 1, also in the jaxprs it runs."""
    if eqn.primitive.name in BODIES:
        old = bodies(eqn)
        new = tuple(map(squeezed_in, old))
        return eqn if all(a is b for a, b in zip(old, new, strict=True)) else with_bodies(eqn, new)
    if eqn.primitive.name != "reduce_sum":
        return eqn
    operand: Any = eqn.invars[0].aval
    is_slow = size_of(operand) >= _FEWEST and 1 in operand.shape and jax.default_backend() == "cpu"
    if not is_slow or has_many_devices():  # a reshape may lose a sharding
        return eqn
    result: Any = eqn.outvars[0].aval
    axes = tuple(eqn.params["axes"])
    (call,) = jax.make_jaxpr(lambda x: _squeezed_sum(x, axes, result.shape))(operand).eqns
    return eqn.replace(primitive=call.primitive, params=call.params)


def squeezed_in(closed: Any) -> Any:
    """Apply `squeezed` to a closed jaxpr. If nothing changes, return the same object."""
    old = closed.jaxpr.eqns
    new = list(map(squeezed, old))
    if all(a is b for a, b in zip(old, new, strict=True)):
        return closed
    return ClosedJaxpr(closed.jaxpr.replace(eqns=new), closed.consts)
