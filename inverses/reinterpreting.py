"""Inverses of the views that read each element differently."""

from __future__ import annotations

from typing import Any

from jtransforms.core import values, views
from jtransforms.core import view_kernels as kernels
from jtransforms.core.types import Value
from jtransforms.core.views import inverse_of


@inverse_of(views.bitcast)
def _bitcast(base: Value, view: Value, *, dtype: Any) -> Value:
    return kernels.bitcast_p(view, dtype=base.dtype)


@inverse_of(views.as_real)
def _as_real(base: Value, view: Value) -> Value:
    return kernels.as_complex_p(view)


@inverse_of(views.as_complex)
def _as_complex(base: Value, view: Value) -> Value:
    return kernels.as_real_p(view)


@inverse_of(views.conj)
def _conj(base: Value, view: Value) -> Value:
    return values.conj_p(view)


@inverse_of(views.neg)
def _neg(base: Value, view: Value) -> Value:
    return kernels.negate_p(view)
