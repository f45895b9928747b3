"""Batch rules for linear algebra."""

from __future__ import annotations

from jtransforms.ops.linalg import (
    determinants,
    factorizations,
    functions,
    solvers,
    spectral,
)

from . import families

families.variadic_bdims(
    determinants.cofactors_p,
    determinants.det_p,
    determinants.logdet_p,
    determinants.slogdet_p,
    factorizations.cholesky_info_p,
    factorizations.cholesky_p,
    factorizations.householder_product_p,
    factorizations.lu_factor_p,
    factorizations.lu_unpack_p,
    factorizations.qr_p,
    functions.matrix_exp_p,
    solvers.cholesky_inverse_p,
    solvers.inv_p,
    spectral.eig_p,
    spectral.eigh_p,
    spectral.svd_p,
    spectral.svdvals_p,
)
families.unary(functions.vander_p)
