"""The short-time Fourier transform, its inverse, and window functions."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, Unpack

import jax
import jax.numpy as jnp
import numpy as np

from jtransforms.base import dtypes, shapes
from jtransforms.base.dtypes import DType
from jtransforms.base.promotion import promote_types
from jtransforms.core import checks
from jtransforms.core.errors import warn
from jtransforms.core.primitive import primitive
from jtransforms.dispatch.apply import apply, apply_many
from jtransforms.dispatch.axiswise import check_inexact
from jtransforms.dispatch.operator import operator
from jtransforms.dispatch.tags import FACTORY
from jtransforms.ops.basics.creation import ones, tensor
from jtransforms.ops.signal.fourier import transform_dtype
from jtransforms.ops.views.reinterpret import view_as_real
from jtransforms.tensors.access import read
from jtransforms.tensors.devices import FactoryOptions
from jtransforms.tensors.tensor import Tensor

_PAD_MODES = {"constant": "constant", "reflect": "reflect", "replicate": "edge", "circular": "wrap"}
#: Where the overlapping windows add up to less, the signal cannot be recovered.
_MIN_ENVELOPE = 1e-11


def _pad_last(x: jax.Array, before: int, after: int, mode: str = "constant") -> jax.Array:
    return jnp.pad(x, [(0, 0)] * (x.ndim - 1) + [(before, after)], mode)


def _centred(window: jax.Array, n_fft: int) -> jax.Array:
    spare = n_fft - len(window)
    return _pad_last(window, spare // 2, spare - spare // 2)


def _frame_positions(count: int, n_fft: int, hop: int) -> jax.Array:
    return hop * jnp.arange(count)[:, None] + jnp.arange(n_fft)


@primitive("stft", multilinear=True)
def stft_p(
    x: jax.Array,
    window: jax.Array,
    *,
    n_fft: int,
    hop: int,
    padding: tuple[int, int, str],
    norm: str,
    onesided: bool,
) -> jax.Array:
    """The result's last two dimensions are frames and frequencies."""
    x = _pad_last(x, *padding)
    frames = x[..., _frame_positions(1 + (x.shape[-1] - n_fft) // hop, n_fft, hop)]
    return (jnp.fft.rfft if onesided else jnp.fft.fft)(frames * _centred(window, n_fft), norm=norm)


@primitive("istft")
def istft_p(
    x: jax.Array,
    window: jax.Array,
    *,
    n_fft: int,
    hop: int,
    span: tuple[int, int],
    norm: str,
    is_complex: bool,
) -> tuple[jax.Array, jax.Array]:
    """Return the samples in `span`, and the least weight that the windows give any of them."""
    window, count = _centred(window, n_fft), x.shape[-1]
    frames = (jnp.fft.ifft if is_complex else jnp.fft.irfft)(x.mT, n_fft, norm=norm) * window
    positions = _frame_positions(count, n_fft, hop)

    def overlap_add(frames: jax.Array) -> jax.Array:
        total = jnp.zeros((*frames.shape[:-2], n_fft + hop * (count - 1)), frames.dtype)
        return total.at[..., positions].add(frames)[..., slice(*span)]

    envelope = overlap_add(jnp.broadcast_to(window * window, positions.shape))
    signal = _pad_last(overlap_add(frames) / envelope, 0, span[1] - span[0] - len(envelope))
    return signal, jnp.min(jnp.abs(jax.lax.stop_gradient(envelope)), initial=jnp.inf)


def _framing(
    name: str,
    input: Tensor,
    n_fft: int,
    hop_length: int | None,
    win_length: int | None,
    window: Tensor | None,
) -> tuple[int, Tensor]:
    """Return the hop and the window, with defaults filled in."""
    hop = n_fft // 4 if hop_length is None else shapes.as_size(hop_length)
    length = n_fft if win_length is None else shapes.as_size(win_length)
    if hop <= 0 or not 0 < length <= n_fft:
        raise RuntimeError(
            f"{name}: expected hop_length > 0 and 0 < win_length <= n_fft, "
            f"got hop_length={hop}, win_length={length} and n_fft={n_fft}"
        )
    if window is None:
        return hop, ones(length, dtype=input.dtype.to_real())
    if window.shape != (length,):
        raise RuntimeError(
            f"{name}: expected a 1-d window of win_length={length}, got shape {tuple(window.shape)}"
        )
    common = promote_types(input.dtype, window.dtype)
    return hop, window.to(common if window.dtype.is_complex else common.to_real())


@operator()
def stft(
    input: Tensor,
    n_fft: int,
    hop_length: int | None = None,
    win_length: int | None = None,
    window: Tensor | None = None,
    center: bool = True,
    pad_mode: str = "reflect",
    normalized: bool = False,
    onesided: bool | None = None,
    return_complex: bool | None = None,
    align_to_window: bool | None = None,
) -> Tensor:
    """Return the spectra of overlapping windows of a signal, as `(..., frequencies, frames)`."""
    check_inexact("stft", input.dtype)
    if input.ndim not in (1, 2):
        raise RuntimeError(f"stft: expected a 1-d or 2-d tensor, got shape {tuple(input.shape)}")
    hop, window = _framing("stft", input, n_fft, hop_length, win_length, window)
    transform_dtype("stft", window.dtype)
    is_complex = input.dtype.is_complex or window.dtype.is_complex
    if return_complex is None and not is_complex:
        raise RuntimeError("stft: a real input needs return_complex. Pass return_complex=True.")
    if onesided and is_complex:
        raise RuntimeError("stft: cannot be onesided if the input or the window is complex")
    if center and align_to_window is not None:
        raise RuntimeError("stft: align_to_window may be given only with center=False")
    size, spare = input.shape[-1], n_fft - len(window)
    padding = (
        (spare // 2, spare - spare // 2, "constant") if align_to_window else (0, 0, "constant")
    )
    if center:
        limit = {"reflect": size - 1, "circular": size}.get(pad_mode, n_fft)
        if pad_mode not in _PAD_MODES or n_fft // 2 > limit:
            raise RuntimeError(
                f"stft: cannot pad {size} samples by {n_fft // 2} with pad_mode={pad_mode!r}. "
                f"Use a longer signal, or another of {tuple(_PAD_MODES)}."
            )
        padding = (n_fft // 2, n_fft // 2, _PAD_MODES[pad_mode])
    if n_fft > size + padding[0] + padding[1]:
        raise RuntimeError(f"stft: n_fft={n_fft} is longer than the signal of {size} samples")
    spectra = apply(
        stft_p,
        input,
        window,
        n_fft=n_fft,
        hop=hop,
        padding=padding,
        norm="ortho" if normalized else "backward",
        onesided=not is_complex if onesided is None else onesided,
    ).transpose(-2, -1)
    return view_as_real(spectra) if return_complex is False else spectra


@operator()
def istft(
    input: Tensor,
    n_fft: int,
    hop_length: int | None = None,
    win_length: int | None = None,
    window: Tensor | None = None,
    center: bool = True,
    normalized: bool = False,
    onesided: bool | None = None,
    length: int | None = None,
    return_complex: bool = False,
) -> Tensor:
    """Undo `stft`. With `length`, the signal is cut or zero-padded to it."""
    if not input.dtype.is_complex or input.ndim not in (2, 3) or 0 in input.shape:
        raise RuntimeError(
            "istft: expected a non-empty complex tensor of 2 or 3 dimensions, as from stft with "
            f"return_complex=True; got {input.dtype} of shape {tuple(input.shape)}"
        )
    hop, window = _framing("istft", input, n_fft, hop_length, win_length, window)
    frequencies, count = input.shape[-2:]
    onesided = frequencies != n_fft if onesided is None else onesided
    if frequencies != (expected := n_fft // 2 + 1 if onesided else n_fft):
        raise RuntimeError(
            f"istft: expected {expected} frequencies for n_fft={n_fft}, got {frequencies}"
        )
    if hop > len(window):
        raise RuntimeError(f"istft: hop_length={hop} is more than win_length={len(window)}")
    if onesided and return_complex:
        raise RuntimeError("istft: a onesided spectrum has a real signal. Drop return_complex.")
    if window.dtype.is_complex and not return_complex:
        raise RuntimeError("istft: a complex window needs return_complex=True")
    start, total = n_fft // 2 if center else 0, n_fft + hop * (count - 1)
    stop = total - start if length is None else start + length
    if stop <= start:
        raise RuntimeError(f"istft: the signal would have {stop - start} samples")
    if stop > total:
        warn(f"istft: the signal is padded with zeros to length={length}")
    signal, envelope = apply_many(
        istft_p,
        input,
        window,
        n_fft=n_fft,
        hop=hop,
        span=(start, stop),
        norm="ortho" if normalized else "backward",
        is_complex=return_complex,
    )
    message = "istft: the windows add up to zero at some sample. Use a shorter hop, or center=True."
    checks.check(read(envelope), lambda least: least < _MIN_ENVELOPE, RuntimeError, message)
    return signal


def _window(
    name: str,
    length: int,
    periodic: bool,
    curve: Callable[[Any], Any],
    dtype: DType | None,
    options: FactoryOptions,
) -> Tensor:
    """Sample a curve over [-1, 1]. A periodic window stops one step short of the end."""
    length, dtype = shapes.as_size(length), dtype or dtypes.get_default_dtype()
    check_inexact(name, dtype)
    shapes.check_size(name, (length,), dtype)
    points = np.linspace(-1, 1, length, endpoint=not periodic)
    return tensor(np.ones(1) if length == 1 else curve(points), dtype=dtype, **options)


@operator(method=False, tags=FACTORY)
def hann_window(
    window_length: int,
    periodic: bool = True,
    *,
    dtype: DType | None = None,
    **options: Unpack[FactoryOptions],
) -> Tensor:
    """Make a raised-cosine window that starts at zero."""
    curve = lambda t: 0.5 + 0.5 * np.cos(np.pi * t)
    return _window("hann_window", window_length, periodic, curve, dtype, options)


@operator(method=False, tags=FACTORY)
def hamming_window(
    window_length: int,
    periodic: bool = True,
    alpha: float = 0.54,
    beta: float = 0.46,
    *,
    dtype: DType | None = None,
    **options: Unpack[FactoryOptions],
) -> Tensor:
    """Make a raised-cosine window that goes from `alpha - beta` up to `alpha + beta`."""
    curve = lambda t: alpha + beta * np.cos(np.pi * t)
    return _window("hamming_window", window_length, periodic, curve, dtype, options)


@operator(method=False, tags=FACTORY)
def blackman_window(
    window_length: int,
    periodic: bool = True,
    *,
    dtype: DType | None = None,
    **options: Unpack[FactoryOptions],
) -> Tensor:
    """Make a Blackman window, the sum of two cosines and a constant."""
    curve = lambda t: 0.42 + 0.5 * np.cos(np.pi * t) + 0.08 * np.cos(2 * np.pi * t)
    return _window("blackman_window", window_length, periodic, curve, dtype, options)


@operator(method=False, tags=FACTORY)
def bartlett_window(
    window_length: int,
    periodic: bool = True,
    *,
    dtype: DType | None = None,
    **options: Unpack[FactoryOptions],
) -> Tensor:
    """Make a triangular window."""
    return _window("bartlett_window", window_length, periodic, lambda t: 1 - abs(t), dtype, options)


@operator(method=False, tags=FACTORY)
def kaiser_window(
    window_length: int,
    periodic: bool = True,
    beta: float = 12.0,
    *,
    dtype: DType | None = None,
    **options: Unpack[FactoryOptions],
) -> Tensor:
    """Make a Kaiser window. A larger `beta` makes it narrower."""
    curve = lambda t: np.i0(beta * np.sqrt(1 - t * t)) / np.i0(beta)
    return _window("kaiser_window", window_length, periodic, curve, dtype, options)
