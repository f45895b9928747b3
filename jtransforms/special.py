"""Special functions, under the names of `torch.special`."""

from jtransforms.ops.pointwise.powers import entr, exp2, expm1, log1p, logit, xlog1py, xlogy
from jtransforms.ops.pointwise.powers import sigmoid as expit
from jtransforms.ops.pointwise.rounding import round
from jtransforms.ops.pointwise.trigonometry import sinc, spherical_bessel_j0
from jtransforms.ops.reductions.scans import log_softmax, softmax
from jtransforms.ops.reductions.sums import logsumexp
from jtransforms.ops.special.bessel import i0, i0e, i1, i1e
from jtransforms.ops.special.gamma import digamma, polygamma, zeta
from jtransforms.ops.special.gamma import lgamma as gammaln
from jtransforms.ops.special.gamma import mvlgamma as multigammaln
from jtransforms.ops.special.gaussian import erf, erfc, erfcx, erfinv, log_ndtr, ndtr, ndtri
from jtransforms.ops.special.incomplete_gamma import igamma as gammainc
from jtransforms.ops.special.incomplete_gamma import igammac as gammaincc
from jtransforms.ops.special.polynomials import (
    chebyshev_polynomial_t,
    chebyshev_polynomial_u,
    chebyshev_polynomial_v,
    chebyshev_polynomial_w,
    hermite_polynomial_h,
    hermite_polynomial_he,
    laguerre_polynomial_l,
    legendre_polynomial_p,
    shifted_chebyshev_polynomial_t,
    shifted_chebyshev_polynomial_u,
    shifted_chebyshev_polynomial_v,
    shifted_chebyshev_polynomial_w,
)

psi = digamma
modified_bessel_i0 = i0
modified_bessel_i1 = i1

__all__ = [
    "chebyshev_polynomial_t", "chebyshev_polynomial_u", "chebyshev_polynomial_v",
    "chebyshev_polynomial_w", "digamma", "entr", "erf", "erfc", "erfcx", "erfinv", "exp2", "expit",
    "expm1", "gammainc", "gammaincc", "gammaln", "hermite_polynomial_h", "hermite_polynomial_he",
    "i0", "i0e", "i1", "i1e", "laguerre_polynomial_l", "legendre_polynomial_p", "log1p", "log_ndtr",
    "log_softmax", "logit", "logsumexp", "modified_bessel_i0", "modified_bessel_i1",
    "multigammaln", "ndtr", "ndtri", "polygamma", "psi", "round",
    "shifted_chebyshev_polynomial_t", "shifted_chebyshev_polynomial_u",
    "shifted_chebyshev_polynomial_v", "shifted_chebyshev_polynomial_w", "sinc",
    "softmax", "spherical_bessel_j0", "xlog1py", "xlogy", "zeta",
]  # fmt: skip
