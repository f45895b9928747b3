"""The operators of `torch.linalg`."""

from jtransforms.ops.linalg.common import LinAlgError
from jtransforms.ops.linalg.determinants import det, slogdet
from jtransforms.ops.linalg.factorizations import (
    cholesky, cholesky_ex, householder_product, lu, lu_factor, lu_factor_ex, qr,
)  # fmt: skip
from jtransforms.ops.linalg.functions import (
    cross, diagonal, matmul, matrix_exp, matrix_power, multi_dot, vander, vecdot,
)  # fmt: skip
from jtransforms.ops.linalg.least_squares import lstsq, matrix_rank, pinv
from jtransforms.ops.linalg.norms import cond, matrix_norm, norm
from jtransforms.ops.reductions.vector_norms import vector_norm
from jtransforms.ops.linalg.solvers import (
    inv, inv_ex, lu_solve, solve, solve_ex, solve_triangular, tensorinv, tensorsolve,
)  # fmt: skip
from jtransforms.ops.linalg.spectral import eig, eigh, eigvals, eigvalsh, svd, svdvals

__all__ = [
    "LinAlgError", "cholesky", "cholesky_ex", "cond", "cross", "det", "diagonal", "eig", "eigh",
    "eigvals", "eigvalsh", "householder_product", "inv", "inv_ex", "lstsq", "lu", "lu_factor",
    "lu_factor_ex", "lu_solve", "matmul", "matrix_exp", "matrix_norm", "matrix_power",
    "matrix_rank", "multi_dot", "norm", "pinv", "qr", "slogdet", "solve", "solve_ex",
    "solve_triangular", "svd", "svdvals", "tensorinv", "tensorsolve", "vander", "vecdot",
    "vector_norm",
]  # fmt: skip
