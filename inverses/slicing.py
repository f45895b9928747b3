"""Inverses of the views that show part of their base. They leave the rest as it was."""

from __future__ import annotations

from jtransforms.core import view_kernels as kernels
from jtransforms.core import views
from jtransforms.core.views import inverse_of

inverse_of(views.window)(kernels.window_scatter_p)
inverse_of(views.diagonal)(kernels.diagonal_scatter_p)
inverse_of(views.unfold)(kernels.unfold_scatter_p)
inverse_of(views.strided)(kernels.strided_scatter_p)
