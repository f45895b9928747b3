"""Makes the second example of a batch, so that a rule that reads only the first is caught."""

import numpy as np


def another(array):
    """Return an array with other values in another order. Indices stay in range, and distinct."""
    other = np.flip(array).copy()
    if array.dtype.kind in "fc":
        return np.asarray(other * 0.75, array.dtype)
    if np.array_equal(other, array):
        other = np.roll(array, 1)
    if np.array_equal(other, array):
        other = ~array if array.dtype == bool else array - (array > 0)
    return np.asarray(other, array.dtype)
