"""Keeps an optimizer's state in step with the parameters that `jit` turns into tensors.

Arrays in a JAX library's containers stay arrays, since the library computes with them. But Optax's
named tuples also hold trees that mirror the parameters, and `jax.tree.map` over both would fail if
one had tensors and the other arrays. So a field with the form of another argument follows it.
"""

from __future__ import annotations

from collections.abc import Hashable, Iterator
from typing import Any

from jtransforms.base import dtypes
from jtransforms.staging.encoding import Encoder, Form

_PLAIN = (tuple, list, dict)


def mirrored(form: Form, encoder: Encoder) -> Form:
    """Return the form of a call's arguments, with the mirroring arrays marked to become tensors."""
    if not encoder.values:
        return form
    storages = list(encoder.storages)

    def outline(form: Form) -> Hashable:
        """Return the containers and shapes of a tree of floats, and `None` for any other tree."""
        dtype: Any
        if type(form) is int or form[0] == "array":
            leaf: Any = storages[form].layout if type(form) is int else encoder.values[form[1]]
            shape, dtype = leaf.shape, getattr(leaf.dtype, "dtype", leaf.dtype)
        elif form[0] == "view":
            shape, dtype = form[5][0], form[5][2].dtype
        elif form[0] == "node" and form[1] in _PLAIN:
            children = list(map(outline, form[3]))
            keys = form[2] or range(len(children))
            is_whole = children and None not in children
            return (form[1], frozenset(zip(keys, children, strict=True))) if is_whole else None
        else:
            return None
        return shape if dtypes.is_inexact(dtype) else None

    def subtrees(form: Form) -> Iterator[Form]:
        yield form
        if type(form) is not int and form[0] == "node" and form[1] in _PLAIN:
            for child in form[3]:
                yield from subtrees(child)

    def rewrite(form: Form, is_field: bool = False, follows: bool = False) -> Form:
        if type(form) is int:
            return form
        if is_field and not follows:
            # Any two scalars are alike, so they say nothing.
            follows = bool(own := outline(form)) and own in arguments
        if form[0] == "array" and follows:
            return "tensor", form[1]
        if form[0] != "node" or not (form[1] in _PLAIN or issubclass(form[1], tuple)):
            return form
        # Whoever put tensors and arrays side by side meant it.
        is_state = form[1] not in _PLAIN and not any(type(child) is int for child in form[3])
        return *form[:3], tuple(rewrite(child, is_state, follows) for child in form[3])

    arguments = set(map(outline, subtrees(form)))
    return rewrite(form)
