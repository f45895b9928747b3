"""The names of `torch.amp`."""

from jtransforms.transforms.autocast import autocast

__all__ = ["autocast"]
