"""The batch rules of whole classes of primitives, which a new member gets by being declared."""

from jtransforms.dispatch.axiswise import Axiswise
from jtransforms.dispatch.elementwise import Pointwise

from . import families

families.pointwise(Pointwise)
families.axiswise(Axiswise)
