"""Follows integer arithmetic on a batched or traced position, to learn lengths such as `i:i + 4`."""

from __future__ import annotations

import weakref
from typing import Any, NamedTuple

from jtransforms.base import dtypes
from jtransforms.core.primitive import is_concrete
from jtransforms.tensors import access
from jtransforms.tensors.storage import Storage
from jtransforms.tensors.tensor import Tensor


class _Form(NamedTuple):
    """The number `scale * root + shift`."""

    #: What a storage held, and which element of it is meant. Compared by identity.
    root: tuple[Any, ...]
    scale: int
    shift: int


_forms: weakref.WeakKeyDictionary[Storage, _Form] = weakref.WeakKeyDictionary()


def _is_position(operand: Any) -> bool:
    """Narrower integers are left out, since their arithmetic wraps around."""
    is_wide = type(operand) is Tensor and operand.dtype in (dtypes.int32, dtypes.int64)
    return is_wide and operand._layout.numel == 1


def _form_of(position: Tensor) -> _Form:
    storage = access.locate(position)
    if not storage.version and not position._chain and storage in _forms:
        return _forms[storage]
    return _Form((storage.value, position._layout), 1, 0)


def noted(result: Tensor, operand: Any, scale: Any, shift: Any) -> Tensor:
    """Return `result`, remembering that it is `scale * operand + shift` if those are integers."""
    is_affine = type(scale) is int and type(shift) is int and _is_position(operand)
    if is_affine and not is_concrete(result._storage.value):
        form = _form_of(operand)
        _forms[result._storage] = _Form(form.root, scale * form.scale, scale * form.shift + shift)
    return result


def distance(start: Any, stop: Any) -> int | None:
    """Return `stop - start`, if it is the same whatever the two tensors hold."""
    if not (_is_position(start) and _is_position(stop)):
        return None
    first, last = _form_of(start), _form_of(stop)
    is_same = all(a is b for a, b in zip(first.root, last.root, strict=True))
    return last.shift - first.shift if is_same and first.scale == last.scale else None
