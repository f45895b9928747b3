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
from jtransforms.func import *
from jtransforms.interop import ufuncs as _ufuncs  # noqa: F401 (it adds a method)
from jtransforms.interop.dlpack import *
from jtransforms.ops.arranging.diagonals import *
from jtransforms.ops.arranging.joining import *
from jtransforms.ops.arranging.rearranging import *
from jtransforms.ops.arranging.view_copies import *
from jtransforms.ops.basics.conversion import *
from jtransforms.ops.basics.creation import *
from jtransforms.ops.basics.legacy import *
from jtransforms.ops.basics.printing import set_printoptions as set_printoptions
from jtransforms.ops.basics.ranges import *
from jtransforms.ops.basics.type_info import *
from jtransforms.ops.basics.writes import *
from jtransforms.ops.indexing.gathering import *
from jtransforms.ops.indexing.items import *
from jtransforms.ops.indexing.scattering import *
from jtransforms.ops.linalg.top_level import *
from jtransforms.ops.nn.recurrent import *
from jtransforms.ops.nn.top_level import *
from jtransforms.ops.pointwise.arithmetic import *
from jtransforms.ops.pointwise.choosing import *
from jtransforms.ops.pointwise.comparisons import *
from jtransforms.ops.pointwise.logical import *
from jtransforms.ops.pointwise.powers import *
from jtransforms.ops.pointwise.rounding import *
from jtransforms.ops.pointwise.signs import *
from jtransforms.ops.pointwise.trigonometry import *
from jtransforms.ops.products.cdist import *
from jtransforms.ops.products.einsum import *
from jtransforms.ops.products.matrices import *
from jtransforms.ops.random.generator import *
from jtransforms.ops.random.sampling import *
from jtransforms.ops.reductions.calculus import *
from jtransforms.ops.reductions.extrema import *
from jtransforms.ops.reductions.scans import *
from jtransforms.ops.reductions.searching import *
from jtransforms.ops.reductions.sorting import *
from jtransforms.ops.reductions.statistics import *
from jtransforms.ops.reductions.sums import *
from jtransforms.ops.reductions.vector_norms import *
from jtransforms.ops.signal.spectrograms import *
from jtransforms.ops.spatial.top_level import *
from jtransforms.ops.special.bessel import *
from jtransforms.ops.special.gamma import *
from jtransforms.ops.special.gaussian import *
from jtransforms.ops.special.incomplete_gamma import *
from jtransforms.ops.views.reinterpret import *
from jtransforms.ops.views.shaping import *
from jtransforms.ops.views.slicing import *
from jtransforms.tensors.view_func import ViewFunc as ViewFunc
from jtransforms.transforms.call_jax import call_jax as call_jax
from jtransforms.transforms.control_flow import cond as cond
from jtransforms.transforms.control_flow import scan as scan
from jtransforms.transforms.control_flow import while_loop as while_loop
from jtransforms.transforms.jit import jit as jit

__version__ = "0.1.0"

#: The helpers and families for batch rules.
rules = _loading.load()
