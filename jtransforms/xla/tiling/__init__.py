"""Runs a large program on a few examples at a time, where its examples are independent.

Large temporaries are mapped afresh on every call, and pass through main memory between the steps. Tiles keep
them small.
"""

from jtransforms.xla.tiling.plan import in_tiles as in_tiles
