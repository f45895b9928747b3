"""Utilities, under the names that `torch.utils` gives them."""

from jtransforms.utils import checkpoint as checkpoint
