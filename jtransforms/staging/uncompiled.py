"""Calls a function as it is, with the conversion of arrays that a compiled call makes."""

from __future__ import annotations

import operator
from collections.abc import Callable
from typing import Any

from jtransforms.base import atomic
from jtransforms.staging import objects
from jtransforms.staging.decoding import Decoder
from jtransforms.staging.encoding import Arguments, Habits
from jtransforms.staging.forms import Container, Form, Instance, Reference, ViewOf
from jtransforms.staging.heap import Seen
from jtransforms.staging.mirroring import mirrored
from jtransforms.tensors import convert, trees


def run_uncompiled(func: Callable[..., Any], habits: Habits, args: Any, kwargs: Any) -> Any:
    """Return a function's result. A container is copied only if it holds something to convert."""
    given = Arguments(Habits(lazy=habits.lazy, is_foreign=habits.is_foreign))
    form = mirrored(given.call(args, kwargs), given)
    decoder = Decoder([], given.values)
    copies: dict[int, Any] = {}
    snapshots: list[tuple[Seen, objects.Holder]] = []

    def converted(node: Any, form: Form) -> Any:
        match form:
            case int() | ViewOf():
                return convert.as_argument(node)
            case Reference("array" | "tensor", _):
                return decoder.tree(form)
            case Container(_, _, forms):
                return copied(node, forms)
            case Instance(kind, _, (entries, *_)) if kind in objects.CONTAINERS[:3]:
                new = {k: converted(node[k], x) for k, (_, x) in zip(node, entries, strict=True)}
                if not all(map(operator.is_, new.values(), node.values())):
                    return watched(node, node.copy(), new)
        return copies.get(id(node), node)

    def copied(node: Any, forms: tuple[Form, ...]) -> Any:
        context, children = trees.children_of(node) or (None, node)
        new = list(map(converted, children, forms))
        if all(map(operator.is_, new, children)):
            return node
        return watched(node, trees.assemble(type(node), context, new), {})

    def watched(node: Any, copy: Any, entries: dict[Any, Any]) -> Any:
        for key, value in entries.items():
            copy[key] = value
        for ours, theirs in zip(objects.holders_of(copy), objects.holders_of(node), strict=True):
            snapshots.append((Seen(ours, ours.entries(), "", copy), theirs))
        return copies.setdefault(id(node), copy)

    def hand_back() -> None:
        for seen, original in snapshots:
            for key, value in seen.changes():
                original.put(key, value)

    args, kwargs = converted((args, kwargs), form)
    return atomic.restoring(lambda: func(*args, **kwargs), hand_back)
