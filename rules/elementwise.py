"""The batch rule of every pointwise primitive."""

from jtransforms.dispatch.elementwise import POINTWISE_PRIMITIVES

from . import families

families.pointwise(*POINTWISE_PRIMITIVES)
