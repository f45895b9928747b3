"""Table look-ups, and one-hot encoding."""

from __future__ import annotations

from typing import Any

import jax
import jax.numpy as jnp

from jtransforms.base import dtypes, shapes
from jtransforms.base.types import Value
from jtransforms.core import checks, values
from jtransforms.core.primitive import primitive
from jtransforms.dispatch.apply import apply
from jtransforms.dispatch.layers import check_integers, check_shape, floating, functional, fused
from jtransforms.tensors.access import peek
from jtransforms.tensors.tensor import Tensor


@values.tangent_follows
@primitive("embedding", linear=True)
def embedding_p(weight: jax.Array, index: jax.Array) -> jax.Array:
    if not weight.size:
        return jnp.zeros((*index.shape, weight.shape[1]), weight.dtype)
    return jnp.take(weight, index, axis=0, mode="clip")


@jax.custom_jvp
def _scale_gradient(x: jax.Array, factor: jax.Array) -> jax.Array:
    return jnp.broadcast_arrays(x, factor)[0]


_scale_gradient.defjvps(
    lambda dx, _, x, factor: jnp.where(factor == 0, 0, dx * factor).astype(x.dtype), None
)


@primitive("scale_gradient")
def scale_gradient_p(x: jax.Array, factor: jax.Array) -> jax.Array:
    """The identity, except that gradients are multiplied by `factor`."""
    return _scale_gradient(x, factor)


def _unscaled_tangent(operands: Any, tangents: Any) -> tuple[Value]:
    return (values.expand(tangents[0], shapes.broadcast(*(x.shape for x in operands))),)


# As in PyTorch, `padding_idx` and `scale_grad_by_freq` leave forward mode alone.
scale_gradient_p.jvp, scale_gradient_p.is_restated = _unscaled_tangent, True


@primitive("gradient_shares", differentiable=False)
def gradient_shares_p(index: jax.Array, padding: Any, *, rows: int, by_freq: bool) -> jax.Array:
    """The part of each look-up's gradient that reaches the table."""
    shares: jax.Array = (index.astype(int) != padding).astype(float)
    if by_freq and index.size:
        shares /= jnp.zeros(rows, int).at[index].add(1)[index]
    return shares[..., None]


@fused("embedding_renorm", indices=1)
def renorm_p(index: jax.Array, weight: jax.Array, max_norm: Any, *, p: Any) -> jax.Array:
    rows = weight[index]
    norms = jnp.linalg.vector_norm(rows, axis=-1, keepdims=True, ord=p)
    return weight.at[index].set(
        jnp.where(norms > max_norm, rows * (max_norm / (norms + 1e-7)), rows)
    )


def _padding_row(name: str, padding_idx: int | None, weight: Tensor) -> int:
    """Return the padding row as a non-negative number, or -1 if there is none."""
    if weight.ndim != 2:
        raise RuntimeError(f"{name}: the weight must be 2-D, got shape {tuple(weight.shape)}")
    if padding_idx is None:
        return -1
    rows = weight.shape[0]
    if not -rows <= padding_idx < rows:
        raise AssertionError(f"{name}: padding_idx {padding_idx} must be within the {rows} rows")
    return padding_idx % rows


@functional
def embedding(
    input: Tensor,
    weight: Tensor,
    padding_idx: int | None = None,
    max_norm: float | None = None,
    norm_type: float = 2.0,
    scale_grad_by_freq: bool = False,
    sparse: bool = False,
) -> Tensor:
    """Look up the rows of `weight` that `input` names.

    Row `padding_idx` gets no gradient. With `max_norm`, longer rows are first shortened in place.
    """
    if sparse:
        raise NotImplementedError("embedding: there are no sparse gradients; leave sparse False")
    padding = _padding_row("embedding", padding_idx, weight)
    check_integers("embedding", "indices", input)
    count = weight.shape[0]
    checks.check_index(peek(input), count, 0, "embedding", negative=False)
    if max_norm is not None and input.numel():
        checks.raise_late_faults()  # before the weight is written
        table, dtype = weight.detach(), floating("embedding", weight)
        table.copy_(renorm_p.on(input, table, max_norm, dtype=dtype, p=float(norm_type)))
    rows = apply(embedding_p, weight, input)
    if (padding < 0 and not scale_grad_by_freq) or weight.dtype.category < dtypes.FLOATING:
        return rows
    shares = apply(gradient_shares_p, input, padding, rows=count, by_freq=bool(scale_grad_by_freq))
    return apply(scale_gradient_p, rows, shares)


@fused("bag_reduce", indices=3)
def bag_reduce_p(
    index: jax.Array,
    offsets: jax.Array | None,
    padding: Any,
    rows: jax.Array,
    weights: jax.Array | None,
    *,
    bags: int,
    mode: str,
) -> jax.Array:
    if not index.size or not bags:
        return jnp.zeros((bags, rows.shape[-1]), rows.dtype)
    rows = rows if weights is None else rows * weights[..., None]
    rows, position = rows.reshape(index.size, rows.shape[-1]), jnp.arange(index.size)
    if offsets is None:
        bag = position // index.shape[1]
    else:
        bag = jnp.searchsorted(offsets, position, side="right") - 1
    bag = jnp.where(index.ravel() == padding, bags, bag)  # the segment sums drop this bag
    if mode == "max":  # of equal rows, the first alone gets the gradient
        largest = jax.ops.segment_max(jax.lax.stop_gradient(rows), bag, bags)
        wins = (rows == largest[bag]) | jnp.isnan(rows)
        first = jax.ops.segment_min(jnp.where(wins, position[:, None], index.size), bag, bags)
        return jnp.take_along_axis(
            rows, jnp.minimum(first, index.size), 0, mode="fill", fill_value=0
        )
    total = jax.ops.segment_sum(rows, bag, bags)
    if mode == "sum":
        return total
    sizes = jax.ops.segment_sum(jnp.ones_like(position), bag, bags)
    return total / jnp.maximum(sizes, 1)[:, None]


def _bag_count(input: Tensor, offsets: Tensor | None, include_last_offset: bool) -> int:
    if input.ndim == 2 and offsets is None:
        return input.shape[0]
    if input.ndim != 1 or offsets is None or offsets.ndim != 1:
        raise ValueError(
            "embedding_bag: expected a 2-D input without offsets, or a 1-D input with 1-D offsets; "
            f"got an input of shape {tuple(input.shape)} and offsets of shape "
            f"{None if offsets is None else tuple(offsets.shape)}"
        )
    check_integers("embedding_bag", "offsets", offsets)
    count, length = offsets.shape[0], input.shape[0]
    if include_last_offset and not count:
        raise RuntimeError("embedding_bag: include_last_offset needs at least one offset")
    for tested, is_bad, problem in (
        (offsets[:1], lambda o: o != 0, "offsets[0] has to be 0, got {}"),
        (offsets, lambda o: o > length, f"offset {{}} is beyond the input's length {length}"),
        (offsets[1:] - offsets[:-1], lambda step: step < 0, "offsets cannot decrease"),
    ):
        checks.check(peek(tested), is_bad, RuntimeError, f"embedding_bag: {problem}")
    return count - bool(include_last_offset)


@functional
def embedding_bag(
    input: Tensor,
    weight: Tensor,
    offsets: Tensor | None = None,
    max_norm: float | None = None,
    norm_type: float = 2,
    scale_grad_by_freq: bool = False,
    mode: str = "mean",
    sparse: bool = False,
    per_sample_weights: Tensor | None = None,
    include_last_offset: bool = False,
    padding_idx: int | None = None,
) -> Tensor:
    """Return the "sum", "mean" or "max" of the embeddings in each bag. An empty bag gives zeros.

    The bags are the rows of a 2-D input, or the runs of a 1-D input that start at `offsets`.
    Indices equal to `padding_idx` are left out. See `embedding` for the other arguments.
    """
    name = "embedding_bag"
    if mode not in ("sum", "mean", "max"):
        raise ValueError(f"{name}: mode has to be one of sum, mean or max, got {mode!r}")
    if mode == "max" and (scale_grad_by_freq or sparse):
        raise ValueError(f"{name}: mode='max' supports neither scale_grad_by_freq nor sparse")
    if per_sample_weights is not None and mode != "sum":
        raise NotImplementedError(f"{name}: per_sample_weights needs mode='sum', got {mode!r}")
    check_shape(name, "per_sample_weights", per_sample_weights, input.shape)
    padding, dtype = _padding_row(name, padding_idx, weight), floating(name, weight)
    bags = _bag_count(input, offsets, include_last_offset)
    rows = embedding(input, weight, None, max_norm, norm_type, scale_grad_by_freq, sparse)
    operands = input, offsets, padding, rows, per_sample_weights
    return bag_reduce_p.on(*operands, dtype=dtype, bags=bags, mode=mode)


@primitive("one_hot", differentiable=False)
def one_hot_p(index: jax.Array, *, classes: int, dtype: Any) -> jax.Array:
    return (index[..., None] == jnp.arange(classes, dtype=dtype)).astype(dtype)


@functional
def one_hot(input: Tensor, num_classes: int = -1) -> Tensor:
    """Add a last dimension that is 1 at each index, and 0 elsewhere.

    By default its size is the largest index plus 1, which `vmap` and `jit` cannot know.
    """
    check_integers("one_hot", "indices", input)
    if num_classes == -1 and input.numel():
        action = "one_hot: the number of classes"
        num_classes = (
            max(int(checks.to_host(peek(input), action, "Pass num_classes.").max()), 0) + 1
        )
    if num_classes <= 0:
        raise RuntimeError(
            f"one_hot: num_classes must be positive, or -1 for an input with elements, got {num_classes}"
        )
    message = f"one_hot: class values must be non-negative and smaller than {num_classes}, got {{}}"
    checks.check(peek(input), lambda i: (i < 0) | (i >= num_classes), RuntimeError, message)
    return apply(one_hot_p, input, classes=num_classes, dtype=dtypes.int64.dtype)
