"""Attention by cuDNN's fused kernels, which JAX offers for 16-bit floats on recent GPUs.

They have one backward step and no other derivative, so the plain formula gives the rest.
"""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any

import jax

from jtransforms.base import dtypes
from jtransforms.core.primitive import primitive
from jtransforms.tensors.tensor import Tensor

IMPLEMENTATION = "cudnn"


def _attend(implementation: Any, scale: float, causal: bool, *operands: jax.Array) -> jax.Array:
    """Take and give `(..., heads, rows, features)`."""
    given = (x.reshape(-1, *x.shape[-3:]).swapaxes(1, 2) for x in operands)
    result = jax.nn.dot_product_attention(
        *given, scale=scale, is_causal=causal, implementation=implementation
    )
    return result.swapaxes(1, 2).reshape(operands[0].shape)


def _pull(implementation: Any, scale: float, causal: bool, *operands: jax.Array) -> Any:
    attend = functools.partial(_attend, implementation, scale, causal)
    return jax.vjp(attend, *operands[:3])[1](operands[3])


def _fused(function: Callable[..., Any], implementation: str, scale: float, causal: bool) -> Any:
    fast, plain = (functools.partial(function, x, scale, causal) for x in (implementation, "xla"))
    call = jax.custom_jvp(lambda *operands: fast(*operands))
    call.defjvp(lambda operands, tangents: jax.jvp(plain, operands, tangents))
    return call


@primitive("cudnn_attention")
def cudnn_p(*operands: jax.Array, **static: Any) -> Any:
    """Takes a query, a key and a value."""
    return _fused(_attend, **static)(*operands)


@primitive("cudnn_attention_backward")
def backward_p(*operands: jax.Array, **static: Any) -> Any:
    """Takes those, and the result's cotangent."""
    return _fused(_pull, **static)(*operands)


cudnn_p.vjp = lambda saved, cotangents, wanted, **static: backward_p(*saved, *cotangents, **static)


@functools.lru_cache(maxsize=256)
def _is_accepted(causal: bool, *specs: jax.ShapeDtypeStruct) -> bool:
    """JAX knows which sizes this cuDNN takes on this card, and refuses the others while tracing."""
    try:
        jax.eval_shape(functools.partial(_pull, IMPLEMENTATION, 1.0, causal), *specs, specs[0])
    except (NotImplementedError, RuntimeError, ValueError):
        return False
    return True


def is_on_gpu(tensor: Tensor) -> bool:
    """Return whether a tensor is on a card with Ampere's architecture or a later one."""
    return tensor.is_cuda and float(tensor.device.jax().compute_capability) >= 8


def applies(query: Tensor, key: Tensor, value: Tensor, causal: bool) -> bool:
    """Return whether the kernels can take operands of rank 4 that have no mask and no dropout."""
    if query.dtype not in (dtypes.float16, dtypes.bfloat16) or not is_on_gpu(query):
        return False
    if key.shape != value.shape or not key.numel() or (causal and query.size(-2) != key.size(-2)):
        return False
    specs = (jax.ShapeDtypeStruct(tuple(x.shape), x.dtype.dtype) for x in (query, key, value))
    return _is_accepted(causal, *specs)
