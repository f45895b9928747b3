"""The operators of `torch.nn.functional`."""

from jtransforms.ops.nn.activations import *
from jtransforms.ops.nn.adaptive_pooling import *
from jtransforms.ops.nn.classification import *
from jtransforms.ops.nn.convolution import *
from jtransforms.ops.nn.embedding import *
from jtransforms.ops.nn.grids import *
from jtransforms.ops.nn.linear import *
from jtransforms.ops.nn.losses import *
from jtransforms.ops.nn.normalization import *
from jtransforms.ops.nn.padding import *
from jtransforms.ops.nn.patches import *
from jtransforms.ops.nn.pooling import *
from jtransforms.ops.nn.resampling import *
from jtransforms.ops.nn.unpooling import *
