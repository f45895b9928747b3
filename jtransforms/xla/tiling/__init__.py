"""Runs a large program on a few examples at a time, where its examples are independent.

XLA gets all of a program's temporaries as one block. A large block is mapped afresh on every call, and its
arrays pass through main memory between the steps. Tiles keep it small.
"""

from jtransforms.xla.tiling.plan import in_tiles as in_tiles
