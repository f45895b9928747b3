"""Sorts a ragged batch into a few tiers, each padded to its own length, so that short ones stay cheap."""

from __future__ import annotations

import itertools
import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from jtransforms.base.types import Value
from jtransforms.core.batching import is_batched
from jtransforms.nested import tables
from jtransforms.nested.tables import Table
from jtransforms.tensors.extents import bounded

_MOST_TIERS = 4
#: Each tier is traced and compiled. It must spare at least this many rows.
_ROWS_A_TIER = 512
#: Room for the next batches, whose lengths differ a little.
_SLACK = 1.15
#: A program is reused for batches that would need no less than this part of its rows.
_LEAST_USE = 1 / 3


def longest_first(xp: Any, *lengths: Any) -> Any:
    """Return the order of the components."""
    return xp.argsort(-sum(lengths), stable=True)


def _rounded(length: int) -> int:
    """Return the next of 8, 12, 16, 24, 32 and so on."""
    power = 1 << max(math.ceil(length * _SLACK) - 1, 7).bit_length()
    return power * 3 // 4 if power * 3 // 4 >= max(length * _SLACK, 8) else power


class Tier(NamedTuple):
    """The components from rank `start` up to `stop`."""

    start: int
    stop: int
    #: One for each ragged argument.
    capacities: tuple[int, ...]

    @property
    def rows(self) -> int:
        return (self.stop - self.start) * sum(self.capacities)


class Tiers(NamedTuple):
    """How some ragged arguments are padded."""

    tiers: tuple[Tier, ...]
    #: For each argument, the first one that has the same lengths.
    alike: tuple[int, ...]
    #: 1 if no component is empty, and else 0.
    least: int
    #: Whether the one tier only bounds the lengths, and `streaming` does the sorting.
    streams: bool = False

    @property
    def rows(self) -> int:
        return sum(tier.rows + _ROWS_A_TIER for tier in self.tiers)


def _ranked(lengths: Sequence[Table]) -> Table:
    table = np.stack(lengths, 1)
    return table if len(table) < 2 else table[longest_first(np, *lengths)]


def _cheapest(ranked: Table) -> Tiers:
    def tier(start: int, stop: int) -> Tier:
        return Tier(start, stop, tuple(map(_rounded, ranked[start:stop].max(0).tolist())))

    ranks = [0, *(1 << n for n in range((len(ranked) - 1).bit_length())), len(ranked)]
    possible = {ends: tier(*ends) for ends in itertools.combinations(ranks, 2)}
    alike = tuple(int((ranked == column[:, None]).all(0).argmax()) for column in ranked.T)
    choices = (
        tuple(map(possible.__getitem__, itertools.pairwise((0, *inner, len(ranked)))))
        for count in range(_MOST_TIERS)
        for inner in itertools.combinations(ranks[1:-1], count)
    )
    least = min(int(ranked.min()), 1)
    return min((Tiers(tiers, alike, least) for tiers in choices), key=lambda each: each.rows)


def _holds(chosen: Tiers, ranked: Table) -> bool:
    return (
        all((ranked[tier.start : tier.stop] <= tier.capacities).all() for tier in chosen.tiers)
        and np.array_equal(ranked, ranked[:, chosen.alike])
        and ranked.min() >= chosen.least
        and (chosen.streams or _cheapest(ranked).rows >= chosen.rows * _LEAST_USE)
    )


def _streaming(tiers: Tiers, ranked: Table) -> Tiers:
    whole = Tier(0, len(ranked), tuple(1 << (n - 1).bit_length() for n in ranked.max(0).tolist()))
    return tiers._replace(tiers=(whole,), streams=True)


def tiers_for(lengths: Sequence[Value], may_stream: bool) -> Tiers | None:
    """Return tiers for some vectors of lengths, or `None` if all components are alike.

    `jit` reuses its program for any batch that fits them.
    """
    chosen: list[Tiers | None] = []

    def fits(*contents: Table) -> bool:
        ranked = _ranked(contents)
        is_regular = bool((ranked == ranked[:1]).all())
        if not chosen:
            best = None if is_regular else _cheapest(ranked)
            chosen.append(
                _streaming(best, ranked) if may_stream and best and best.tiers[1:] else best
            )
        return is_regular if chosen[0] is None else not is_regular and _holds(chosen[0], ranked)

    if tables.try_fact(fits, *lengths):
        return chosen[0]
    if not lengths[0].shape[0] or any(map(is_batched, lengths)):
        return None
    way_out = "Pass the nested tensor to jt.jit as an argument."
    rooms = tuple(bounded(table, "vmap of a nested tensor", way_out).capacity for table in lengths)
    return Tiers((Tier(0, lengths[0].shape[0], rooms),), tuple(range(len(rooms))), 0)
