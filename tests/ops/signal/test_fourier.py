import numpy as np
import pytest

import jtransforms as jt
from support import assert_close, check_op, normal


@pytest.mark.parametrize("name", ["fft", "ifft", "rfft", "irfft", "hfft", "ihfft"])
def test_transforms_match_numpy(name):
    x = normal(4, 2, dtype=np.float32 if name in ("rfft", "ihfft") else np.complex64)
    assert_close(
        getattr(jt.fft, name)(x, 5, 0, "forward"), getattr(np.fft, name)(x, 5, 0, "forward")
    )


def test_real_transforms_have_pytorchs_slopes():
    z = normal(3, 4, dtype=np.complex64)
    check_op(lambda xp, z: xp.fft.ihfft2(xp.fft.irfftn(z, (5, 4), (1, 0), "ortho")), z)


def test_fftn_takes_more_than_three_dimensions():
    x = normal(2, 3, 2, 2)
    assert_close(jt.fft.fftn(x), np.fft.fftn(x))


def test_shifts_and_frequencies_match_numpy():
    frequencies = jt.fft.fftfreq(5, 0.5)
    assert_close(frequencies, np.fft.fftfreq(5, 0.5))
    assert_close(jt.fft.rfftfreq(4), np.fft.rfftfreq(4))
    assert_close(jt.fft.fftshift(frequencies), np.fft.fftshift(frequencies.numpy()))
    assert_close(jt.fft.ifftshift(frequencies), np.fft.ifftshift(frequencies.numpy()))


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda x: jt.fft.rfft(x * 1j), "real tensor"),
        (lambda x: jt.fft.fft(x, 0), "data points"),
        (lambda x: jt.fft.fft(x, norm="unit"), "norm"),
        (lambda x: jt.fft.fftn(x, (2, 2)), "sizes"),
        (lambda x: jt.fft.fft(x.half()), "float16"),
    ],
)
def test_invalid_calls_raise(call, message):
    with pytest.raises(RuntimeError, match=message):
        call(jt.ones(3))
