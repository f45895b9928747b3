"""What the linear-algebra operators share: checks, result strides and pieces of kernels."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp

from jtransforms.core import checks
from jtransforms.core.primitive import Primitive, as_tuple
from jtransforms.dispatch.apply import copied
from jtransforms.tensors.access import read
from jtransforms.tensors.tensor import Tensor
from jtransforms.xla.compile import precision


class LinAlgError(RuntimeError):
    """A matrix's contents rule an operation out: it is singular, say, or not positive-definite."""


def check_matrix(name: str, A: Tensor, *, square: bool = False, halves: bool = False) -> None:
    """Refuse all but matrices, or batches of them, of a floating-point or complex dtype."""
    shape, dtype = A._layout.shape, A.dtype
    if len(shape) < 2 or (square and shape[-1] != shape[-2]):
        raise RuntimeError(
            f"{name}: the input must have at least 2 dimensions"
            f"{' and hold square matrices' if square else ''}, got shape {shape}"
        )
    if not (dtype.is_floating_point or dtype.is_complex) or (dtype.itemsize < 4 and not halves):
        raise (NotImplementedError if dtype.is_floating_point else RuntimeError)(
            f"{name}: expected a floating point or complex tensor"
            f"{'' if halves else ' of at least 32 bits'}, got {dtype}. Convert it with .float()."
        )


def check_info(info: Tensor, message: str) -> None:
    """Raise `LinAlgError` if any matrix has a non-zero status, which `{}` in the message shows."""
    checks.check(read(info), lambda code: code != 0, LinAlgError, message)


def column_major(matrices: Tensor) -> Tensor:
    """Give a result the strides that it has in PyTorch, where LAPACK wrote it."""
    rows = max(matrices._layout.shape[-2], 1)
    return copied(matrices, (*matrices._layout.strides[:-2], 1, rows))


def mm(*factors: jax.Array) -> jax.Array:
    """Inside a kernel, multiply matrices from left to right."""
    return functools.reduce(lambda x, y: jnp.matmul(x, y, precision=precision()), factors)


def adjoint(a: jax.Array) -> jax.Array:
    """Inside a kernel, take the conjugate transpose."""
    return jnp.conj(a.mT)


def diagonal(a: jax.Array) -> jax.Array:
    """Inside a kernel, take each matrix's diagonal."""
    return a.diagonal(axis1=-2, axis2=-1)


def identity(a: jax.Array) -> jax.Array:
    """Inside a kernel, make one identity matrix with the dtype and the last size of `a`."""
    return jnp.eye(a.shape[-1], dtype=a.dtype)


def split_derivatives(
    op: Primitive, forward: Callable[..., Any], reverse: Callable[..., Any]
) -> None:
    """Give a factorization of Hermitian matrices PyTorch's two derivatives.

    They agree on Hermitian tangents only: PyTorch takes a tangent as it comes, but always returns
    a symmetrized gradient. `forward(tangent, *factors)` gives the factors' tangents, and the
    gradient is the transpose of `reverse`. Both read the factors as operands, so that each higher
    derivative follows the convention of its own mode.
    """

    def pull_kernel(*operands: Any) -> jax.Array:
        factors, cotangents = operands[: len(operands) // 2], operands[len(operands) // 2 :]

        def present(tangent: jax.Array) -> list[jax.Array]:
            pairs = zip(as_tuple(reverse(tangent, *factors)), cotangents, strict=True)
            return [result for result, cotangent in pairs if cotangent is not None]

        pull = jax.vjp(present, jnp.zeros_like(factors[-1]))[1]
        return jnp.conj(pull([jnp.conj(g) for g in cotangents if g is not None])[0])

    push = Primitive(f"{op.name}_jvp", forward)
    pull = Primitive(f"{op.name}_vjp", pull_kernel)
    op.keeps_outputs = True
    op.jvp = lambda xs, ts, **static: as_tuple(push(ts[0], *as_tuple(op(*xs, **static))))
    op.is_restated = True
    op.vjp = lambda xs, gs, wanted, **static: (pull(*xs[1:], *gs),)
