import numpy as np
import pytest

import jtransforms as jt
from support import assert_close, check_op, normal


def test_stft_matches_pytorch():
    def spectra(xp, x, window):
        return x.stft(8, 3, 5, window, normalized=True, return_complex=True)

    check_op(spectra, normal(2, 12), normal(5))


def test_istft_undoes_stft():
    x, window = jt.tensor(normal(21)), jt.hann_window(8)
    spectra = x.stft(8, window=window, return_complex=True)
    assert_close(spectra.istft(8, window=window, length=21), x)


def test_istft_refuses_windows_that_lose_samples():
    with pytest.raises(RuntimeError, match="add up to zero"):
        jt.ones(3, 2, dtype=jt.complex64).istft(4, window=jt.hann_window(4), center=False)


@pytest.mark.parametrize(
    ("ours", "numpys"),
    [
        (jt.hann_window, np.hanning),
        (jt.hamming_window, np.hamming),
        (jt.blackman_window, np.blackman),
        (jt.bartlett_window, np.bartlett),
        (jt.kaiser_window, lambda n: np.kaiser(n, 12)),
    ],
)
def test_windows_match_numpy(ours, numpys):
    assert_close((ours(6, False), ours(6), ours(1)), (numpys(6), numpys(7)[:-1], np.ones(1)))
    assert ours(0).shape == (0,)
