"""Matrix products."""

from __future__ import annotations

import itertools
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp

from jtransforms.base import dtypes, shapes
from jtransforms.base.dtypes import DType
from jtransforms.base.types import Number
from jtransforms.core import checks
from jtransforms.core.primitive import primitive
from jtransforms.dispatch.apply import apply, result_type
from jtransforms.dispatch.elementwise import Pointwise
from jtransforms.dispatch.operator import alias, operator
from jtransforms.dispatch.tags import INPLACE
from jtransforms.ops.basics.conversion import converted
from jtransforms.ops.products.contraction import contract_p
from jtransforms.ops.products.labelled import contract
from jtransforms.tensors.access import read
from jtransforms.tensors.tensor import Tensor

_NONE = ((), ())


def _listed(tensors: Sequence[Tensor]) -> str:
    return " and ".join(str(tensor._layout.shape) for tensor in tensors)


def check_dtypes(name: str, first: Tensor, *others: Tensor | None) -> None:
    """Refuse factors that are Boolean or differ in dtype."""
    dtype = first._layout.dtype
    for other in others:
        if other is not None and other._layout.dtype is not dtype:
            raise RuntimeError(
                f"{name}: expected the operands to have the same dtype, got {dtype} and "
                f"{other.dtype}. Convert one with .to(dtype)."
            )
    if dtype is dtypes.bool:
        raise NotImplementedError(f"{name} is not implemented for {dtype}. Convert with .float().")


def _check_ranks(name: str, tensors: Sequence[Tensor], ranks: Sequence[int]) -> None:
    if any(tensor.ndim != rank for tensor, rank in zip(tensors, ranks, strict=True)):
        raise RuntimeError(
            f"{name}: expected operands with {' and '.join(map(str, ranks))} dimensions, got shapes "
            f"{_listed(tensors)}. Reshape them, or use matmul or einsum."
        )


def matrix_product(name: str, input: Tensor, other: Tensor) -> Tensor:
    """Do what `matmul` does, with `name` in its errors."""
    left, right = input._layout.shape, other._layout.shape
    rows = max(len(right) - 2, 0)
    if not (left and right) or left[-1] != right[rows]:
        raise RuntimeError(
            f"{name}: shapes {left} and {right} cannot be multiplied: the last size of the first "
            "must equal the second-to-last of the second, or the length of a vector. Transpose or "
            "reshape an operand."
        )
    check_dtypes(name, input, other)
    summed = ((len(left) - 1,), (rows,))
    if len(right) <= 2 or len(left) == 1:
        return apply(contract_p, input, other, summed=summed, batch=_NONE)
    if left[:-2] == right[:-2]:
        shared = tuple(range(rows))
        return apply(contract_p, input, other, summed=summed, batch=(shared, shared))
    lead = len(shapes.broadcast(left[:-2], right[:-2], name=name))
    labels = (*range(2 - len(left), 0), "i", "k"), (*range(-rows, 0), "k", "j")
    return contract((input, other), labels, (*range(-lead, 0), "i", "j"))


def _ranked_product(name: str, input: Tensor, other: Tensor, *ranks: int) -> Tensor:
    _check_ranks(name, (input, other), ranks)
    if input._layout.shape[:-2] != other._layout.shape[:-2]:
        raise RuntimeError(
            f"{name}: the batch sizes of shapes {_listed((input, other))} differ. Use matmul to "
            "broadcast them."
        )
    return matrix_product(name, input, other)


@operator(dunder="matmul")
def matmul(input: Tensor, other: Tensor) -> Tensor:
    """Multiply matrices, or vectors, broadcasting any leading dimensions."""
    return matrix_product("matmul", input, other)


@operator()
def mm(input: Tensor, mat2: Tensor) -> Tensor:
    """Multiply two matrices."""
    return _ranked_product("mm", input, mat2, 2, 2)


@operator()
def bmm(input: Tensor, mat2: Tensor) -> Tensor:
    """Multiply two equally long batches of matrices."""
    return _ranked_product("bmm", input, mat2, 3, 3)


@operator()
def mv(input: Tensor, vec: Tensor) -> Tensor:
    """Multiply a matrix and a vector."""
    return _ranked_product("mv", input, vec, 2, 1)


@operator()
def dot(input: Tensor, tensor: Tensor) -> Tensor:
    """Return the dot product of two vectors, conjugating neither."""
    return _ranked_product("dot", input, tensor, 1, 1)


@operator()
def vdot(input: Tensor, other: Tensor) -> Tensor:
    """Return the dot product of two vectors, conjugating the first."""
    return _ranked_product("vdot", input.conj(), other, 1, 1)


def _outer_product(input: Tensor, other: Tensor, dtype: DType) -> Tensor:
    factors = converted(input, dtype), converted(other, dtype)
    return apply(contract_p, *factors, summed=_NONE, batch=_NONE)


@operator()
def inner(input: Tensor, other: Tensor) -> Tensor:
    """Sum the products over the last dimension of both tensors. A 0-d tensor just scales."""
    if not (input.ndim and other.ndim):
        return input * other
    if input.shape[-1] != other.shape[-1]:
        raise RuntimeError(f"inner: the last sizes of shapes {_listed((input, other))} must match")
    check_dtypes("inner", input, other)
    summed = ((input.ndim - 1,), (other.ndim - 1,))
    return apply(contract_p, input, other, summed=summed, batch=_NONE)


@operator()
def outer(input: Tensor, vec2: Tensor) -> Tensor:
    """Return the matrix of all products of two vectors' elements."""
    _check_ranks("outer", (input, vec2), (1, 1))
    return _outer_product(input, vec2, result_type(input, vec2))


ger = alias(outer, "ger")


def _scaled_sum(product: jax.Array, term: jax.Array, alpha: jax.Array, beta: jax.Array) -> Any:
    def scaled(x: jax.Array, factor: jax.Array) -> jax.Array:
        return factor * jnp.where(factor == 0, jnp.zeros_like(x), x)  # as in BLAS, 0 drops NaNs

    return scaled(product, alpha) + scaled(term, beta)


scaled_sum_p = Pointwise("scaled_sum", _scaled_sum, linear=True)


def add_to_product(
    name: str, product: Tensor, term: Tensor, alpha: Number = 1, beta: Number = 1
) -> Tensor:
    """Return `alpha * product + beta * term`, in the shape of `product`."""
    if term._layout.shape != product._layout.shape[-1:]:
        shape = product._layout.shape
        if shapes.broadcast(term._layout.shape, shape, name=name) != shape:
            raise RuntimeError(
                f"{name}: a term of shape {term._layout.shape} does not broadcast to the product's "
                f"shape {shape}. Add it separately."
            )
    if alpha == 1 and beta == 1:
        return product + term
    return scaled_sum_p.on(product, term, alpha, beta, dtype=product.dtype)


@operator(inplace=True)
def addmm(
    input: Tensor, mat1: Tensor, mat2: Tensor, *, beta: Number = 1, alpha: Number = 1
) -> Tensor:
    """Return `beta * input + alpha * (mat1 @ mat2)`. A `beta` of 0 also drops NaNs in `input`."""
    check_dtypes("addmm", input, mat1)
    return add_to_product("addmm", _ranked_product("addmm", mat1, mat2, 2, 2), input, alpha, beta)


@operator(inplace=True)
def addmv(
    input: Tensor, mat: Tensor, vec: Tensor, *, beta: Number = 1, alpha: Number = 1
) -> Tensor:
    """Return `beta * input + alpha * (mat @ vec)`."""
    check_dtypes("addmv", input, mat)
    return add_to_product("addmv", _ranked_product("addmv", mat, vec, 2, 1), input, alpha, beta)


@operator(inplace=True)
def baddbmm(
    input: Tensor, batch1: Tensor, batch2: Tensor, *, beta: Number = 1, alpha: Number = 1
) -> Tensor:
    """Return `beta * input + alpha * bmm(batch1, batch2)`."""
    check_dtypes("baddbmm", input, batch1)
    product = _ranked_product("baddbmm", batch1, batch2, 3, 3)
    return add_to_product("baddbmm", product, input, alpha, beta)


@operator()
def addbmm(
    input: Tensor, batch1: Tensor, batch2: Tensor, *, beta: Number = 1, alpha: Number = 1
) -> Tensor:
    """Return `beta * input + alpha * bmm(batch1, batch2).sum(0)`."""
    _check_ranks("addbmm", (batch1, batch2), (3, 3))
    if batch1.shape[::2] != batch2.shape[:2]:
        raise RuntimeError(
            f"addbmm: expected shapes (b, n, k) and (b, k, m), got {_listed((batch1, batch2))}"
        )
    check_dtypes("addbmm", input, batch1, batch2)
    product = apply(contract_p, batch1, batch2, summed=((0, 2), (0, 1)), batch=_NONE)
    return add_to_product("addbmm", product, input, alpha, beta)


@operator(tags=INPLACE)
def addbmm_(
    input: Tensor, batch1: Tensor, batch2: Tensor, *, beta: Number = 1, alpha: Number = 1
) -> Tensor:
    """The in-place form of `addbmm`. As in PyTorch, it resizes an `input` that broadcasts."""
    keywords: dict[str, Any] = {"beta": beta, "alpha": alpha, "out": input}
    return addbmm(input, batch1, batch2, **keywords)


@operator(inplace=True)
def addr(
    input: Tensor, vec1: Tensor, vec2: Tensor, *, beta: Number = 1, alpha: Number = 1
) -> Tensor:
    """Return `beta * input + alpha * outer(vec1, vec2)`."""
    _check_ranks("addr", (vec1, vec2), (1, 1))
    dtype = result_type(input.expand(1) if not input.ndim else input, vec1, vec2)
    for label, factor in (("beta", beta), ("alpha", alpha)):
        category = dtypes.category_of(factor)
        is_too_wide = category > max(dtype.category, dtypes.INTEGRAL)
        if is_too_wide or (category == dtypes.BOOLEAN and dtype is not dtypes.bool):
            raise RuntimeError(
                f"addr: {label}={factor!r} is not a number of the kind that a {dtype} result holds"
            )
    product = _outer_product(vec1, vec2, dtype)
    if alpha == 0:  # unlike the BLAS products, this one keeps its NaNs
        product, alpha = product * alpha, 1
    return add_to_product("addr", product, converted(input, dtype), alpha, beta)


def _tensordot_dims(dims: Any, a: Tensor, b: Tensor) -> Any:
    if isinstance(dims, Tensor):
        listed = checks.to_host(read(dims), "tensordot's dims", "Pass integers or lists.")
        dims = listed.item() if listed.size == 1 else listed.tolist()
    if isinstance(dims, int):
        if not 0 <= dims <= min(a.ndim, b.ndim):
            raise RuntimeError(f"tensordot: cannot sum over {dims} dimensions of {_listed((a, b))}")
        return range(-dims, 0), range(dims)
    if not isinstance(dims, Sequence) or len(dims) != 2:
        raise RuntimeError(f"tensordot: dims must be an integer or two lists, got {dims!r}")
    return dims


@operator(method=False)
def tensordot(a: Tensor, b: Tensor, dims: int | Sequence[Sequence[int]] | Tensor = 2) -> Tensor:
    """Sum the products over the last `dims` dimensions of `a` and the first of `b`, or listed ones."""
    given = _tensordot_dims(dims, a, b)
    left, right = shapes.wrap_dims(given[0], a.ndim), shapes.wrap_dims(given[1], b.ndim)
    sizes = [(a.shape[i], b.shape[j]) for i, j in zip(left, right, strict=False)]
    if len(left) != len(right) or any(n != m and 1 not in (n, m) for n, m in sizes):
        raise RuntimeError(
            f"tensordot: dimensions {left} and {right} of shapes {_listed((a, b))} do not match"
        )
    check_dtypes("tensordot", a, b)
    labels = tuple(left[right.index(d)] if d in right else a.ndim + d for d in range(b.ndim))
    output = tuple(label for label in (*range(a.ndim), *labels) if label not in left)
    return contract((a, b), (tuple(range(a.ndim)), labels), output)


@operator()
def kron(input: Tensor, other: Tensor) -> Tensor:
    """Return the Kronecker product. The tensor of lower rank gets leading dimensions of size 1."""
    aligned = itertools.zip_longest(input.shape[::-1], other.shape[::-1], fillvalue=1)
    shape = [n * m for n, m in aligned][::-1]
    labels = [tuple((d, side) for d in range(-x.ndim, 0)) for side, x in enumerate((input, other))]
    dtype = result_type(*(x if x.ndim else x.expand(1) for x in (input, other)))
    factors = converted(input, dtype), converted(other, dtype)
    product = contract(factors, labels, tuple(sorted(labels[0] + labels[1])))
    return product.view(shape)


@primitive("cross", multilinear=True)
def cross_p(x: jax.Array, y: jax.Array, *, dim: int) -> jax.Array:
    return jnp.cross(x, y, axis=dim)


def cross_product(name: str, input: Tensor, other: Tensor, dim: int) -> Tensor:
    """Do what `cross` does, with `name` in its errors."""
    dim = shapes.wrap_dim(dim, input.ndim)
    if input.ndim != other.ndim or not input.ndim or (input.shape[dim], other.shape[dim]) != (3, 3):
        raise RuntimeError(
            f"{name}: the inputs must have the same number of dimensions, and dimension {dim} must "
            f"have length 3; got shapes {_listed((input, other))}"
        )
    shapes.broadcast(input.shape, other.shape, name=name)
    check_dtypes(name, input, other)
    return apply(cross_p, input, other, dim=dim)


@operator()
def cross(input: Tensor, other: Tensor, dim: int | None = None) -> Tensor:
    """Return the cross products along `dim`, by default the first dimension of size 3."""
    if dim is None:
        if 3 not in input.shape:
            raise RuntimeError(f"cross: no dimension of size 3 in shape {tuple(input.shape)}")
        dim = input.shape.index(3)
    return cross_product("cross", input, other, dim)
