"""Neural-network operators. There are no modules here: see `functional`."""

from jtransforms.nn import functional as functional
from jtransforms.nn import init as init
from jtransforms.nn import utils as utils
