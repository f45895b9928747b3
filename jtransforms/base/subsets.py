"""Picks some entries of a sequence, such as the tracked operands, and puts others in their places."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from typing import Any, TypeAlias

Mask: TypeAlias = tuple[bool, ...]


def chosen(items: Iterable[Any], mask: Sequence[bool]) -> tuple[Any, ...]:
    """Return the items that a mask picks."""
    return tuple([item for item, is_chosen in zip(items, mask, strict=True) if is_chosen])


def merged(items: Iterable[Any], mask: Sequence[bool], replacements: Iterable[Any]) -> list[Any]:
    """Return the items, with replacements for those that a mask picks."""
    given = iter(replacements)
    return [next(given) if is_chosen else x for x, is_chosen in zip(items, mask, strict=True)]


def spread(items: Iterable[Any], mask: Sequence[bool]) -> list[Any]:
    """Undo `chosen`, with `None` in the remaining places."""
    return merged([None] * len(mask), mask, items)
