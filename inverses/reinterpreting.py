"""Inverses of the views that read each element differently."""

from __future__ import annotations

from typing import Any

from jtransforms.base.types import Value
from jtransforms.core import values
from jtransforms.tensors.views import kernels
from jtransforms.tensors.views import kinds as views
from jtransforms.tensors.views.kinds import inverse_of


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
