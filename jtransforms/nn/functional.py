"""The operators of `torch.nn.functional`."""

from jtransforms.ops.nn.linear import *
