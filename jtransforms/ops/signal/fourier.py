"""Discrete Fourier transforms: the operators of `jtransforms.fft`."""

from __future__ import annotations

import functools
from collections.abc import Sequence
from typing import Protocol, Unpack

import jax
import jax.numpy as jnp
import numpy as np

from jtransforms.base import dtypes, shapes
from jtransforms.base.dtypes import DType
from jtransforms.base.promotion import Promotion
from jtransforms.base.types import Dims, Shape
from jtransforms.dispatch.axiswise import Axiswise, check_inexact
from jtransforms.dispatch.operator import operator
from jtransforms.dispatch.tags import FACTORY
from jtransforms.ops.basics.creation import tensor
from jtransforms.tensors.devices import FactoryOptions
from jtransforms.tensors.tensor import Tensor

_OPPOSITE_NORM = {"backward": "forward", "ortho": "ortho", "forward": "backward"}
_REAL_INPUT, _REAL_OUTPUT = ("rfft", "ihfft"), ("irfft", "hfft")


def _fourier(x: jax.Array, *, dims: Shape, sizes: Shape, kind: str, norm: str) -> jax.Array:
    if not dims:
        return x.astype(jnp.result_type(x, jnp.complex64))
    if kind == "hfft":
        return jnp.fft.irfftn(x.conj(), sizes, dims, _OPPOSITE_NORM[norm])
    if kind == "ihfft":
        return jnp.fft.rfftn(x, sizes, dims, _OPPOSITE_NORM[norm]).conj()
    result: jax.Array = getattr(jnp.fft, f"{kind}n")(x, sizes, dims, norm)
    return result


def _shift(x: jax.Array, *, dims: Shape, sign: int) -> jax.Array:
    return jnp.roll(x, [sign * (x.shape[dim] // 2) for dim in dims], dims) if dims else x


fourier_p = Axiswise("fourier", _fourier, linear=True)
fftshift_p = Axiswise("fftshift", _shift, linear=True)


def transform_dtype(name: str, dtype: DType) -> DType:
    """Return the type that a transform's input becomes. There are no 16-bit transforms."""
    if dtypes.opmath(dtype) is not dtype:
        raise RuntimeError(f"{name}: {dtype} is not supported. Convert with .float().")
    return Promotion.INT_TO_FLOAT.apply(dtype)


def _named_dims(name: str, input: Tensor, dim: Dims) -> Shape:
    dims = shapes.wrap_dims(dim, input.ndim)
    if dims and not input.ndim:
        raise IndexError(f"{name}: dim is {dim}, but the tensor has no dimensions")
    return dims


def _transform(
    name: str, kind: str, input: Tensor, s: Dims | None, dim: Dims | None, norm: str | None
) -> Tensor:
    norm = "backward" if norm is None else norm
    if norm not in _OPPOSITE_NORM:
        raise RuntimeError(f"{name}: norm must be one of {tuple(_OPPOSITE_NORM)}, got {norm!r}")
    if kind in _REAL_INPUT and input.dtype.is_complex:
        raise RuntimeError(f"{name}: expected a real tensor, got {input.dtype}. Use fft or ifft.")
    given = None if s is None else shapes.as_ints(s)
    if dim is None:
        dim = range(0 if given is None else max(input.ndim - len(given), 0), input.ndim)
    dims = _named_dims(name, input, dim)
    if given is not None and len(given) != len(dims):
        raise RuntimeError(f"{name}: got the sizes {given} for the dimensions {dims}")
    if not dims and kind in _REAL_INPUT + _REAL_OUTPUT:
        raise RuntimeError(f"{name}: must transform at least one dimension")
    natural = [input.shape[d] for d in dims]
    if kind in _REAL_OUTPUT:
        natural[-1] = 2 * (natural[-1] - 1)
    sizes = tuple(n if m == -1 else m for m, n in zip(given or natural, natural, strict=True))
    if any(size < 1 for size in sizes):
        raise RuntimeError(f"{name}: invalid number of data points {sizes} along dimensions {dims}")
    dtype = transform_dtype(name, input.dtype)
    shapes.check_size(name, sizes, dtype)
    return fourier_p.on(input, dims=dims, sizes=sizes, kind=kind, norm=norm, dtype=dtype)


class Transform(Protocol):
    """A transform along one dimension."""

    def __call__(
        self,
        input: Tensor,
        n: int | None = None,
        dim: int = -1,
        norm: str | None = None,
        *,
        out: Tensor | None = None,
    ) -> Tensor: ...


class TransformN(Protocol):
    """A transform along several dimensions."""

    def __call__(
        self,
        input: Tensor,
        s: Dims | None = None,
        dim: Dims | None = ...,
        norm: str | None = None,
        *,
        out: Tensor | None = None,
    ) -> Tensor: ...


def _family(kind: str, summary: str) -> tuple[Transform, TransformN, TransformN]:
    """Declare a transform's forms for one, two and any number of dimensions."""

    def one(input: Tensor, n: int | None = None, dim: int = -1, norm: str | None = None) -> Tensor:
        if n is not None and n < 1:
            raise RuntimeError(f"fft.{kind}: invalid number of data points {n}")
        return _transform(f"fft.{kind}", kind, input, n, shapes.as_size(dim), norm)

    def two(
        input: Tensor, s: Dims | None = None, dim: Dims = (-2, -1), norm: str | None = None
    ) -> Tensor:
        return _transform(f"fft.{kind}2", kind, input, s, dim, norm)

    def many(
        input: Tensor, s: Dims | None = None, dim: Dims | None = None, norm: str | None = None
    ) -> Tensor:
        return _transform(f"fft.{kind}n", kind, input, s, dim, norm)

    one.__doc__ = f"Return {summary} along `dim`, for a signal cut or zero-padded to length `n`."
    two.__doc__ = f"Return `{kind}n` along two dimensions."
    many.__doc__ = f"Return {summary} along each `dim`, for a signal of sizes `s`."
    declare = functools.partial(operator, namespace="fft")
    return (  # type: ignore[return-value]
        declare(name=kind)(one),
        declare(name=f"{kind}2")(two),
        declare(name=f"{kind}n")(many),
    )


fft, fft2, fftn = _family("fft", "the discrete Fourier transform")
ifft, ifft2, ifftn = _family("ifft", "the inverse discrete Fourier transform")
rfft, rfft2, rfftn = _family("rfft", "the non-negative frequencies of a real signal")
irfft, irfft2, irfftn = _family("irfft", "the real signal that has these non-negative frequencies")
hfft, hfft2, hfftn = _family("hfft", "the real spectrum of half a Hermitian signal")
ihfft, ihfft2, ihfftn = _family("ihfft", "the half Hermitian signal that has this real spectrum")


def _shifted(name: str, input: Tensor, dim: Dims | None, sign: int) -> Tensor:
    if isinstance(dim, Sequence) and not dim:
        raise RuntimeError(f"{name}: dim cannot be empty. Pass None for all dimensions.")
    dims = _named_dims(name, input, range(input.ndim) if dim is None else dim)
    return fftshift_p.on(input, dims=dims, sign=sign)


@operator(namespace="fft")
def fftshift(input: Tensor, dim: Dims | None = None) -> Tensor:
    """Move the zero frequency to the middle of each `dim`."""
    return _shifted("fft.fftshift", input, dim, 1)


@operator(namespace="fft")
def ifftshift(input: Tensor, dim: Dims | None = None) -> Tensor:
    """Undo `fftshift`."""
    return _shifted("fft.ifftshift", input, dim, -1)


def _frequencies(
    name: str, n: int, d: float, dtype: DType | None, options: FactoryOptions, *, is_onesided: bool
) -> Tensor:
    n, dtype = shapes.as_size(n), dtype or dtypes.get_default_dtype()
    check_inexact(name, dtype)
    shapes.check_size(name, (n,), dtype)
    cycles = np.arange(n // 2 + 1) if is_onesided else np.r_[: (n + 1) // 2, -(n // 2) : 0]
    with np.errstate(divide="ignore", invalid="ignore"):
        return tensor(cycles / (n * float(d)), dtype=dtype, **options)


@operator(namespace="fft", tags=FACTORY)
def fftfreq(
    n: int, d: float = 1.0, *, dtype: DType | None = None, **options: Unpack[FactoryOptions]
) -> Tensor:
    """Return the frequency of each element of `fft`, for `n` samples that are `d` apart."""
    return _frequencies("fft.fftfreq", n, d, dtype, options, is_onesided=False)


@operator(namespace="fft", tags=FACTORY)
def rfftfreq(
    n: int, d: float = 1.0, *, dtype: DType | None = None, **options: Unpack[FactoryOptions]
) -> Tensor:
    """Return the frequency of each element of `rfft`, for `n` samples that are `d` apart."""
    return _frequencies("fft.rfftfreq", n, d, dtype, options, is_onesided=True)
