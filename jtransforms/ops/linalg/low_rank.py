"""The leading singular vectors, from a random sketch (Halko, Martinsson and Tropp, 2011)."""

from __future__ import annotations

from jtransforms.dispatch.operator import operator
from jtransforms.ops.linalg.common import check_matrix
from jtransforms.ops.linalg.factorizations import qr
from jtransforms.ops.linalg.spectral import svd
from jtransforms.ops.random.sampling import randn
from jtransforms.tensors.tensor import Tensor


@operator(method=False)
def svd_lowrank(
    A: Tensor, q: int | None = 6, niter: int | None = 2, M: Tensor | None = None
) -> tuple[Tensor, Tensor, Tensor]:
    """Return `U`, `S` and `V` of rank `q`, with `A - M` close to `U @ diag(S) @ V.mH`.

    It draws random numbers. Each of `niter` rounds of multiplying by the matrix improves the result.
    """
    check_matrix("svd_lowrank", A)
    matrix = A if M is None else A - M
    is_wide = A.shape[-2] < A.shape[-1]
    tall = matrix.mH if is_wide else matrix
    basis = qr(tall @ randn(tall.shape[-1], 6 if q is None else q, dtype=tall.dtype)).Q
    for _ in range(2 if niter is None else niter):
        basis = qr(tall @ qr(tall.mH @ basis).Q).Q
    u, s, vh = svd(basis.mH @ tall, full_matrices=False)
    return (vh.mH, s, basis @ u) if is_wide else (basis @ u, s, vh.mH)


@operator(method=False)
def pca_lowrank(
    A: Tensor, q: int | None = None, center: bool = True, niter: int = 2
) -> tuple[Tensor, Tensor, Tensor]:
    """Return `svd_lowrank` of samples in rows, less their mean. `V` holds the principal directions."""
    check_matrix("pca_lowrank", A)
    most = min(A.shape[-2:])
    q = min(6, most) if q is None else q
    if not 0 <= q <= most or niter < 0:
        raise ValueError(f"pca_lowrank: needs 0 <= q <= {most} and niter >= 0, got {q} and {niter}")
    return svd_lowrank(A, q, niter, A.mean(-2, keepdim=True) if center else None)
