"""View inverses: one for each primitive view.

An inverse is a write-back, not a gradient: given the old base and the view's new values, it
returns the base that writing through the view leaves. A chain that shows an element twice is
written by strides instead, so no inverse here meets an overlap.
"""

from jtransforms.tensors.views.kinds import inverse_of

from . import rearranging, reinterpreting, slicing

__all__ = ["inverse_of", "rearranging", "reinterpreting", "slicing"]
