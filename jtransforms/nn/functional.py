"""The operators of `torch.nn.functional`."""

from jtransforms.ops.nn.activations import *
from jtransforms.ops.nn.classification import *
from jtransforms.ops.nn.embedding import *
from jtransforms.ops.nn.linear import *
from jtransforms.ops.nn.losses import *
from jtransforms.ops.nn.normalization import *
