"""Keeps an optimizer's state in step with the parameters that `jit` turns into tensors.

Arrays in a JAX library's containers stay arrays, since the library computes with them. But Optax's
named tuples also hold trees that mirror the parameters, and `jax.tree.map` over both would fail if
one had tensors and the other arrays. So a field with the form of another argument follows it.
"""

from __future__ import annotations

from collections.abc import Hashable, Iterator
from typing import Any

from jtransforms.base import dtypes
from jtransforms.staging.encoding import Encoder
from jtransforms.staging.forms import Container, Form, Reference, ViewOf

_PLAIN = (tuple, list, dict)


def mirrored(form: Form, encoder: Encoder) -> Form:
    """Return the form of a call's arguments, with the mirroring arrays marked to become tensors."""
    if not encoder.values:
        return form
    storages = list(encoder.storages)

    def outline(form: Form) -> Hashable:
        """Return the containers and shapes of a tree of floats, and `None` for any other tree."""
        leaf: Any
        match form:
            case int():
                leaf = storages[form].layout
            case Reference("array", position):
                leaf = encoder.values[position]
            case ViewOf():
                leaf = form
            case Container(kind, context, forms) if kind in _PLAIN:
                children = list(map(outline, forms))
                keys = context or range(len(children))
                is_whole = children and None not in children
                return (kind, frozenset(zip(keys, children, strict=True))) if is_whole else None
            case _:
                return None
        return leaf.shape if dtypes.is_inexact(getattr(leaf.dtype, "dtype", leaf.dtype)) else None

    def subtrees(form: Form) -> Iterator[Form]:
        yield form
        if type(form) is Container and form.kind in _PLAIN:
            for child in form.children:
                yield from subtrees(child)

    def rewrite(form: Form, is_field: bool = False, follows: bool = False) -> Form:
        if is_field and not follows:
            # Any two scalars are alike, so they say nothing.
            follows = bool(own := outline(form)) and own in arguments
        match form:
            case Reference("array", position) if follows:
                return Reference("tensor", position)
            case Container(kind, context, children) if kind in _PLAIN or issubclass(kind, tuple):
                # Whoever put tensors and arrays side by side meant it.
                is_state = kind not in _PLAIN and int not in map(type, children)
                rewritten = tuple(rewrite(child, is_state, follows) for child in children)
                return Container(kind, context, rewritten)
        return form

    arguments = set(map(outline, subtrees(form)))
    return rewrite(form)
