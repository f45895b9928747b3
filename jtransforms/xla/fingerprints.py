"""Tells whether two traces computed the same thing, so that the second needs no compiling."""

from __future__ import annotations

from collections.abc import Hashable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.core import Tracer
from jax.extend.core import Literal

#: The rules in these calls matter only to JAX's own transforms.
_WITH_RULES = ("custom_jvp_call", "custom_vjp_call")
_MOST_COMPARED = 4096


class Same:
    """Compares equal only for one and the same object, which it keeps alive."""

    __slots__ = ("value",)

    def __init__(self, value: Any) -> None:
        self.value = value

    def __eq__(self, other: object) -> bool:
        return type(other) is Same and other.value is self.value

    def __hash__(self) -> int:
        return id(self.value)


def fingerprint(thing: Any, with_rules: bool = True) -> Any:
    """Return a key for a jaxpr, an array or a tuple of those. Equal keys mean equal results."""
    done: dict[int, Hashable] = {}

    def of(item: Any) -> Any:
        if isinstance(item, (tuple, list)):
            return type(item), tuple(map(of, item))
        if isinstance(item, (int, float, complex)):
            return type(item), repr(item)
        if hasattr(item, "eqns"):
            if id(item) not in done:
                done[id(item)] = (
                    of_jaxpr(getattr(item, "jaxpr", item)),
                    of(getattr(item, "consts", ())),
                )
            return done[id(item)]
        if hasattr(item, "__array__") and not isinstance(item, (type, Tracer)):
            is_key = jnp.issubdtype(item.dtype, jax.dtypes.extended)
            if item.size <= _MOST_COMPARED and not is_key:
                return item.shape, item.dtype, np.asarray(item).tobytes()
            return Same(item)
        try:
            hash(item)
        except TypeError:
            return Same(item)
        return type(item), item

    def of_jaxpr(jaxpr: Any) -> Any:
        given = [*jaxpr.constvars, *jaxpr.invars]
        numbers = {var: number for number, var in enumerate(given)}

        def atoms(listed: Any) -> Any:
            return tuple(
                [(x.aval, of(x.val)) if isinstance(x, Literal) else numbers[x] for x in listed]
            )

        key: list[Hashable] = [tuple([var.aval for var in given])]
        for eqn in jaxpr.eqns:
            params = eqn.params
            if not with_rules and eqn.primitive.name in _WITH_RULES:
                params = {"call_jaxpr": params["call_jaxpr"]}
            context = done.get(id(eqn.ctx)) or done.setdefault(id(eqn.ctx), repr(eqn.ctx))
            key.append(
                (eqn.primitive, atoms(eqn.invars), context, *params, *map(of, params.values()))
            )
            numbers.update((var, (len(key), place)) for place, var in enumerate(eqn.outvars))  # type: ignore[misc]
        return (*key, atoms(jaxpr.outvars))

    return of(thing)
