"""Inverses of the views that show all of their base, in another arrangement."""

from __future__ import annotations

from jtransforms.base.types import Shape, Value
from jtransforms.core import values
from jtransforms.core.rebatch import remove_batch_p
from jtransforms.tensors.views import kinds as views
from jtransforms.tensors.views.kinds import inverse_of


@inverse_of(views.reshape)
def _reshape(base: Value, view: Value, *, shape: Shape) -> Value:
    return values.reshape(view, base.shape)


@inverse_of(views.permute)
def _permute(base: Value, view: Value, *, dims: Shape) -> Value:
    return values.permute(view, values.inverse_permutation(dims))


@inverse_of(views.expand)
def _expand(base: Value, view: Value, *, shape: Shape) -> Value:
    # Without an overlap, the view has only gained sizes of 1, or is empty.
    return base if 0 in shape else values.reshape(view, base.shape)


@inverse_of(views.batch)
def _batch(base: Value, view: Value, *, depth: int, dim: int) -> Value:
    return remove_batch_p(view, depth=depth, dim=dim)
