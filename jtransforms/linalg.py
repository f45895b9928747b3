"""The operators of `torch.linalg`."""

from jtransforms.ops.linalg.common import LinAlgError as LinAlgError
from jtransforms.ops.linalg.determinants import *
from jtransforms.ops.linalg.factorizations import *
from jtransforms.ops.linalg.functions import *
from jtransforms.ops.linalg.least_squares import *
from jtransforms.ops.linalg.norms import *
from jtransforms.ops.linalg.solvers import *
from jtransforms.ops.linalg.spectral import *
