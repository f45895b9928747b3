"""PyTorch's tensors and function transforms, on JAX."""

from jtransforms import _loading
from jtransforms import autograd as autograd
from jtransforms import cuda as cuda
from jtransforms import extend as extend
from jtransforms import fft as fft
from jtransforms import func as func
from jtransforms import linalg as linalg
from jtransforms import nested as nested
from jtransforms import nn as nn
from jtransforms import random as random
from jtransforms import return_types as return_types
from jtransforms import serialization as serialization
from jtransforms import special as special
from jtransforms import testing as testing
from jtransforms import utils as utils
from jtransforms.constants import *
from jtransforms.core.grad_mode import *
from jtransforms.core.view_func import ViewFunc as ViewFunc
from jtransforms.func import *
from jtransforms.interop import ufuncs as _ufuncs  # noqa: F401 (it adds a method)
from jtransforms.interop.dlpack import *
from jtransforms.ops.arithmetic import *
from jtransforms.ops.bessel import *
from jtransforms.ops.calculus import *
from jtransforms.ops.cdist import *
from jtransforms.ops.choosing import *
from jtransforms.ops.comparisons import *
from jtransforms.ops.conversion import *
from jtransforms.ops.creation import *
from jtransforms.ops.diagonals import *
from jtransforms.ops.einsum import *
from jtransforms.ops.extrema import *
from jtransforms.ops.gamma import *
from jtransforms.ops.gathering import *
from jtransforms.ops.gaussian import *
from jtransforms.ops.incomplete_gamma import *
from jtransforms.ops.indexing import *
from jtransforms.ops.joining import *
from jtransforms.ops.legacy import *
from jtransforms.ops.linalg.top_level import *
from jtransforms.ops.logical import *
from jtransforms.ops.nn.recurrent import *
from jtransforms.ops.nn.spatial_names import *
from jtransforms.ops.nn.top_level import *
from jtransforms.ops.powers import *
from jtransforms.ops.printing import set_printoptions as set_printoptions
from jtransforms.ops.products import *
from jtransforms.ops.random.generator import *
from jtransforms.ops.random.sampling import *
from jtransforms.ops.ranges import *
from jtransforms.ops.rearranging import *
from jtransforms.ops.reductions import *
from jtransforms.ops.reinterpret import *
from jtransforms.ops.rounding import *
from jtransforms.ops.scans import *
from jtransforms.ops.scattering import *
from jtransforms.ops.searching import *
from jtransforms.ops.signs import *
from jtransforms.ops.slicing import *
from jtransforms.ops.sorting import *
from jtransforms.ops.spectrograms import *
from jtransforms.ops.statistics import *
from jtransforms.ops.trigonometry import *
from jtransforms.ops.type_info import *
from jtransforms.ops.vector_norms import *
from jtransforms.ops.view_copies import *
from jtransforms.ops.views import *
from jtransforms.ops.writes import *
from jtransforms.transforms.call_jax import call_jax as call_jax
from jtransforms.transforms.control_flow import cond as cond
from jtransforms.transforms.control_flow import scan as scan
from jtransforms.transforms.control_flow import while_loop as while_loop
from jtransforms.transforms.jit import jit as jit

__version__ = "0.1.0"

#: The helpers and families for batch rules.
rules = _loading.load()
