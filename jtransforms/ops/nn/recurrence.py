"""The loop of a recurrent layer. Its backward step reads what the forward one kept."""

from __future__ import annotations

import functools
from typing import Any

import jax
import jax.numpy as jnp

from jtransforms.base.types import Value
from jtransforms.core import values
from jtransforms.dispatch.layers import fused
from jtransforms.ops.products.contraction import contract_p
from jtransforms.xla.compile import precision


def _advance(kind: str, x: Any, recurrent: Any, h: Any, c: Any) -> tuple[Any, Any]:
    """Return the next state, from the input's and the hidden state's shares of the gates."""
    if kind == "lstm":
        # On a CPU, one sigmoid of the whole row is quicker than three of its parts.
        enter, keep, _, leave = jnp.split(jax.nn.sigmoid(gates := x + recurrent), 4, -1)
        c = keep * c + enter * jnp.tanh(jnp.split(gates, 4, -1)[2])
        return leave * jnp.tanh(c), c
    if kind == "gru":
        split = 2 * h.shape[-1]
        reset, keep = jnp.split(jax.nn.sigmoid(x[:, :split] + recurrent[:, :split]), 2, -1)
        candidate = jnp.tanh(x[:, split:] + reset * recurrent[:, split:])
        return candidate + keep * (h - candidate), None
    return (jnp.tanh if kind == "rnn_tanh" else jax.nn.relu)(x + recurrent), None


@fused("recurrence")
def recurrence_p(
    xs: Any, h: Any, c: Any, weight: Any, bias: Any, projection: Any, *, kind: str, reverse: bool
) -> tuple[jax.Array, ...]:
    """Gives every hidden state, each step's recurrent share, the last state, and any earlier cells."""

    columns = jax.lax.optimization_barrier(weight.T)  # or XLA would transpose it in every step

    def step(carry: Any, x: jax.Array) -> Any:
        recurrent = jnp.matmul(carry[0], columns, precision=precision())
        recurrent = recurrent if bias is None else recurrent + bias
        h, c = _advance(kind, x, recurrent, *carry)
        h = h if projection is None else jnp.matmul(h, projection.T, precision=precision())
        return (h, c), (h, recurrent, carry[1])

    last, (hs, shares, cs) = jax.lax.scan(step, (h, c), xs, reverse=reverse)
    return hs, shares, *(part for part in (*last, cs) if part is not None)


@fused("recurrence_backward")
def _backward_p(
    xs: Any,
    h: Any,
    weight: Any,
    hs: Any,
    shares: Any,
    cs: Any,
    *seeds: Any,
    kind: str,
    reverse: bool,
) -> tuple[jax.Array, ...]:
    """Gives the cotangents of the two shares, the state that entered each step, and that of the first."""
    of_hs, of_h, of_c = (
        jnp.zeros_like(like) if seed is None and like is not None else seed
        for seed, like in zip(seeds, (hs, h, None if cs is None else cs[0]), strict=True)
    )
    entering = jnp.concatenate([hs[1:], h[None]] if reverse else [h[None], hs[:-1]])
    is_plain_sum = kind != "gru"

    def step(carry: Any, kept: Any) -> Any:
        *given, of_output = kept
        pull = jax.vjp(functools.partial(_advance, kind), *given)[1]
        of_x, of_share, of_h, of_c = pull((carry[0] + of_output, carry[1]))
        of_h += jnp.matmul(of_share, weight, precision=precision())
        return (of_h, of_c), (of_x, None if is_plain_sum else of_share)

    kept = xs, shares, entering, cs, of_hs
    first, (of_xs, of_shares) = jax.lax.scan(step, (of_h, of_c), kept, reverse=not reverse)
    return (
        of_xs,
        of_xs if is_plain_sum else of_shares,
        entering,
        *(x for x in first if x is not None),
    )


def _recurrence_vjp(saved: Any, cotangents: Any, wanted: Any, **static: Any) -> Any:
    xs, h, c, weight, _, projection, hs, shares, *_, cs = saved
    of_hs, of_shares, of_h, of_c, of_cs = (*cotangents, None, None)[:5]
    if any(x is not None for x in (projection, of_shares, of_cs)) or hs.dtype != shares.dtype:
        return NotImplemented
    kept = xs, h, weight, hs, shares, None if c is None else cs
    of_xs, of_shares, entering, *first = _backward_p(*kept, of_hs, of_h, of_c, **static)
    steps = (0, 1), (0, 1)
    of_weight: Value = (
        contract_p(of_shares, entering, summed=steps, batch=((), ())) if wanted[3] else None
    )
    of_bias = values.sum_p(of_shares, dims=(0, 1)) if wanted[4] else None
    return [of_xs, *(*first, None)[:2], of_weight, of_bias, None]


recurrence_p.keeps_outputs, recurrence_p.vjp = True, _recurrence_vjp
