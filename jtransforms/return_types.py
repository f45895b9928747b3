"""The named tuples that operators return. Pickles name them here, so every release keeps them."""

from jtransforms.dispatch.axiswise import ValuesIndices
from jtransforms.ops.linalg.determinants import SlogdetResult
from jtransforms.ops.linalg.factorizations import (
    CholeskyResult,
    LUFactorExResult,
    LUFactorResult,
    LUResult,
    QRResult,
)
from jtransforms.ops.linalg.least_squares import LstsqResult
from jtransforms.ops.linalg.solvers import InverseResult, SolveResult
from jtransforms.ops.linalg.spectral import EigenResult, SVDResult
from jtransforms.ops.linalg.top_level import TriangularSolveResult, USVResult
from jtransforms.ops.pointwise.rounding import Frexp
from jtransforms.ops.reductions.extrema import MinMax
from jtransforms.ops.reductions.statistics import Histogram, HistogramDD

__all__ = [
    "CholeskyResult",
    "EigenResult",
    "Frexp",
    "Histogram",
    "HistogramDD",
    "InverseResult",
    "LUFactorExResult",
    "LUFactorResult",
    "LUResult",
    "LstsqResult",
    "MinMax",
    "QRResult",
    "SVDResult",
    "SlogdetResult",
    "SolveResult",
    "TriangularSolveResult",
    "USVResult",
    "ValuesIndices",
]
