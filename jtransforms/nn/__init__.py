"""Neural-network operators. There are no modules here: see `functional`."""

from jtransforms.nn import functional as functional
