"""Discrete Fourier transforms, as in `torch.fft`."""

from jtransforms.ops.signal.fourier import *
