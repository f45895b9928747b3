"""Inverses of the views that show part of their base. They leave the rest as it was."""

from __future__ import annotations

from jtransforms.tensors.views import kernels
from jtransforms.tensors.views import kinds as views
from jtransforms.tensors.views.kinds import inverse_of

inverse_of(views.window)(kernels.window_scatter_p)
inverse_of(views.diagonal)(kernels.diagonal_scatter_p)
inverse_of(views.unfold)(kernels.unfold_scatter_p)
inverse_of(views.strided)(kernels.strided_scatter_p)
