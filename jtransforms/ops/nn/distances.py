"""Distances and similarities between vectors, and the margin losses that rank them."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jtransforms.base import shapes
from jtransforms.dispatch.apply import result_type
from jtransforms.dispatch.layers import at_least, floating, floored, functional, fused
from jtransforms.ops.nn.losses import Loss, reduced, reduction_of
from jtransforms.ops.reductions.sums import flat_sqrt
from jtransforms.tensors.convert import to_tensor
from jtransforms.tensors.tensor import Tensor


@fused("cosine_similarity")
def cosine_similarity_p(x: jax.Array, y: jax.Array, eps: jax.Array, *, dim: int) -> jax.Array:
    def unit(v: jax.Array) -> jax.Array:
        return v / floored(flat_sqrt(jnp.square(v).sum(dim, keepdims=True)), eps)

    x, y = jnp.broadcast_arrays(jnp.atleast_1d(x), y)
    return (unit(x) * unit(y)).sum(dim)


@functional
def cosine_similarity(x1: Tensor, x2: Tensor, dim: int = 1, eps: float = 1e-8) -> Tensor:
    """Return the cosine of the angle between vectors along `dim`. Lengths count as at least `eps`."""
    dtype = floating("cosine_similarity", x1, x2)
    if eps < 0:
        raise RuntimeError(f"cosine_similarity: eps must be non-negative, got {eps}")
    rank = len(shapes.broadcast(x1.shape, x2.shape, name="cosine_similarity"))
    return cosine_similarity_p.on(x1, x2, eps, dtype=dtype, dim=shapes.wrap_dim(dim, rank))


@functional
def pairwise_distance(
    x1: Tensor, x2: Tensor, p: float = 2.0, eps: float = 1e-6, keepdim: bool = False
) -> Tensor:
    """Return the `p`-norm of `x1 - x2 + eps` along the last dimension."""
    return (x1 - x2 + eps).norm(p, -1, keepdim)


@functional
def pdist(input: Tensor, p: float = 2.0) -> Tensor:
    """Return the `p`-norm distance between each row of a matrix and each later row."""
    floating("pdist", input)
    if input.ndim != 2 or not p >= 0:
        raise RuntimeError(
            f"pdist: expected a 2-D tensor and a non-negative p, got shape {tuple(input.shape)} and {p}"
        )
    first, second = (input.index_select(0, to_tensor(i)) for i in np.triu_indices(len(input), 1))
    return (first - second).norm(p, 1) if input.shape[1] else first.sum(1)


def _hinge_embedding(x: jax.Array, y: jax.Array, margin: jax.Array) -> jax.Array:
    return jnp.where(y != 1, at_least(margin - x, 0), 0) + jnp.where(y != -1, x, 0)


hinge_embedding_p = Loss("hinge_embedding_loss", _hinge_embedding)
margin_ranking_p = Loss("margin_ranking_loss", lambda a, b, y, m: at_least(m - y * (a - b), 0))


@fused("cosine_embedding_loss")
def cosine_embedding_p(a: Any, b: Any, y: Any, margin: Any, *, reduction: str) -> jax.Array:
    cosine = (a * b).sum(-1) / jnp.sqrt(((a * a).sum(-1) + 1e-12) * ((b * b).sum(-1) + 1e-12))
    apart = jnp.where(y == -1, at_least(cosine - margin, 0), 0)
    return reduced(jnp.where(y == 1, 1 - cosine, apart), reduction)


@functional
def hinge_embedding_loss(
    input: Tensor,
    target: Tensor,
    margin: float = 1.0,
    size_average: bool | None = None,
    reduce: bool | None = None,
    reduction: str = "mean",
) -> Tensor:
    """Return the distance `input` where the target is 1, and its shortfall of `margin` where -1."""
    reduction = reduction_of(reduction, size_average, reduce)
    dtype = floating("hinge_embedding_loss", input)
    return hinge_embedding_p.of(input, target, margin, reduction=reduction, dtype=dtype)


@functional
def margin_ranking_loss(
    input1: Tensor,
    input2: Tensor,
    target: Tensor,
    margin: float = 0.0,
    size_average: bool | None = None,
    reduce: bool | None = None,
    reduction: str = "mean",
) -> Tensor:
    """Return `max(0, margin - target * (input1 - input2))`."""
    name = "margin_ranking_loss"
    reduction = reduction_of(reduction, size_average, reduce)
    if not input1.ndim == input2.ndim == target.ndim:
        raise RuntimeError(
            f"{name}: all input tensors should have the same number of dimensions, got shapes "
            f"{tuple(input1.shape)}, {tuple(input2.shape)} and {tuple(target.shape)}"
        )
    dtype = floating(name, input1, input2, target, 1.0)
    return margin_ranking_p.of(input1, input2, target, margin, reduction=reduction, dtype=dtype)


@functional
def cosine_embedding_loss(
    input1: Tensor,
    input2: Tensor,
    target: Tensor,
    margin: float = 0.0,
    size_average: bool | None = None,
    reduce: bool | None = None,
    reduction: str = "mean",
) -> Tensor:
    """Return 1 minus the cosine where the target is 1, and its excess over `margin` where -1."""
    name = "cosine_embedding_loss"
    reduction = reduction_of(reduction, size_average, reduce)
    if target.ndim > 1 or not input1.ndim == input2.ndim == target.ndim + 1:
        raise RuntimeError(
            f"{name}: expected 1-D inputs with a 0-d target, or 2-D inputs with a 1-D target; got "
            f"shapes {tuple(input1.shape)}, {tuple(input2.shape)} and {tuple(target.shape)}"
        )
    shapes.broadcast(input1.shape, input2.shape, (*target.shape, 1), name=name)
    dtype = floating(name, input1, input2, 1.0)
    return cosine_embedding_p.on(input1, input2, target, margin, dtype=dtype, reduction=reduction)


@functional
def triplet_margin_with_distance_loss(
    anchor: Tensor,
    positive: Tensor,
    negative: Tensor,
    *,
    distance_function: Callable[..., Any] | None = None,
    margin: float = 1.0,
    swap: bool = False,
    reduction: str = "mean",
) -> Tensor:
    """Return `max(0, margin + d(anchor, positive) - d(anchor, negative))`.

    With `swap`, the negative's distance is to the nearer of the other two.
    """
    reduction = reduction_of(reduction)
    if margin <= 0:
        raise ValueError(f"triplet_margin_loss: margin must be greater than 0, got {margin}")
    if not anchor.ndim == positive.ndim == negative.ndim:
        raise RuntimeError(
            "triplet_margin_loss: the anchor, positive and negative must have the same number of "
            f"dimensions, got {anchor.ndim}, {positive.ndim} and {negative.ndim}"
        )
    distance = distance_function or pairwise_distance
    near, far = distance(anchor, positive), distance(anchor, negative)
    if swap:
        far = far.minimum(distance(positive, negative))
    dtype = result_type(near, far, margin)
    return margin_ranking_p.of(far, near, 1, margin, reduction=reduction, dtype=dtype)


@functional
def triplet_margin_loss(
    anchor: Tensor,
    positive: Tensor,
    negative: Tensor,
    margin: float = 1.0,
    p: float = 2.0,
    eps: float = 1e-6,
    swap: bool = False,
    size_average: bool | None = None,
    reduce: bool | None = None,
    reduction: str = "mean",
) -> Tensor:
    """Apply `triplet_margin_with_distance_loss` with `pairwise_distance`."""
    return triplet_margin_with_distance_loss(
        anchor,
        positive,
        negative,
        distance_function=lambda a, b: pairwise_distance(a, b, p, eps),
        margin=margin,
        swap=swap,
        reduction=reduction_of(reduction, size_average, reduce),
    )
