"""Runs a compiled `vmap` over a ragged batch as one loop for each class of lengths.

How many components each class has is data, so one program serves any lengths, and pads none to more than
twice its own. This suits a function that gives dense results, and leaves its arguments as they are.
"""

from __future__ import annotations

import functools
from typing import Any

from jtransforms.base.types import Value
from jtransforms.core import history, values
from jtransforms.nested.groups import Job, padded_group
from jtransforms.nested.kernels import put_rows_p
from jtransforms.nested.tables import derive
from jtransforms.nested.tiers import Tiers
from jtransforms.staging import regions
from jtransforms.staging.bodies import GO, Values
from jtransforms.staging.loops import Schedule, loop
from jtransforms.tensors import access, trees
from jtransforms.tensors.storage import Storage
from jtransforms.tensors.tensor import Tensor, wrap
from jtransforms.transforms.chunking import Entangled, Rehearsal

_MOST_CLASSES, _LEAST_ROOM = 5, 16
#: A step takes about so many rows, unless that would make for more steps than the second number.
_ROWS_A_STEP, _MOST_STEPS = 256, 64
_AT = "at"


def _classes(xp: Any, *operands: Any) -> Any:
    """Return how often the capacities can be halved for each component."""
    *lengths, rooms, most = operands
    fits = [
        xp.stack([n <= room >> halvings for n, room in zip(lengths, rooms, strict=True)]).all(0)
        for halvings in range(most)
    ]
    return xp.stack(fits).sum(0) - 1


def _order(xp: Any, classes: Any) -> Any:
    return xp.argsort(classes, stable=True)


def _members(xp: Any, order: Any, at: Any, count: int) -> Any:
    """The last component fills up the last step."""
    return order[xp.minimum(at + xp.arange(count), order.shape[0] - 1)]


def _moved(xp: Any, at: Any, count: int) -> Any:
    return at + count


def _is_left(xp: Any, classes: Any, at: Any, halvings: int) -> Any:
    return at < (classes <= halvings).sum()


def streamed(job: Job, tiers: Tiers, chunk: int | None) -> Any:
    """Return the result of a `vmap`, or raise `Entangled` before anything has changed."""
    rooms = tiers.tiers[0].capacities
    most = min(_MOST_CLASSES, (max(rooms) // _LEAST_ROOM).bit_length() or 1)
    classes = derive(_classes, *(x._rows.sizes() for x in job.nested.values()), sizes=(rooms, most))
    order, found = derive(_order, classes), list[Any]()
    shared: list[Storage] = []

    def step(halvings: int, before: Values, _: Values) -> tuple[Values, Values]:
        room = [max(each >> halvings, 1) for each in rooms]
        count = max(_ROWS_A_STEP // sum(room), -(-job.count // _MOST_STEPS))
        count = min(count, chunk or count, job.count)
        members = derive(_members, order, before[_AT], sizes=(count,))
        group = padded_group(job.nested, members, room, tiers)
        copies = job.take(group)
        mapped = set(map(access.locate, copies.values()))
        with Rehearsal(mapped) as rehearsal:
            outputs, out_dims, structure = job.run(group, copies)
            if not all(type(x) is Tensor for x in outputs) or None in out_dims:
                raise Entangled
            results = list(map(access.read, outputs))
        form = [(x.shape[1:], x.dtype) for x in results], out_dims, structure
        found[:] = found or form
        # Reverse mode through these loops would keep many copies of the results.
        is_tracked = any(history.is_tracked(x, history.reverse_levels) for x in results)
        if is_tracked or tuple(found) != form or any(storage.version for storage in mapped):
            raise Entangled
        after: Values = {
            i: put_rows_p(before[i] if i in before else _blank(job.count, x), x, members)
            for i, x in enumerate(results)
        }
        if not halvings:  # the first class is never empty
            after |= _shared_writes(job, rehearsal, shared)
        at = derive(_moved, before[_AT], sizes=(count,))
        return before | after | {_AT: at, GO: derive(_is_left, classes, at, sizes=(halvings,))}, {}

    carry: Values = {_AT: values.full((), 0, "int64"), GO: values.full((), True, "bool")}
    written: list[Value] = []
    for halvings in range(most):
        if halvings:
            carry[GO] = derive(_is_left, classes, carry[_AT], sizes=(halvings,))
        final = loop("vmap", Schedule(None), functools.partial(step, halvings), carry, {})[0]
        written = written or [final["shared", i] for i in range(len(shared) * (not halvings))]
        carry = {key: value for key, value in final.items() if type(key) is int or key == _AT}
    regions.commit("vmap", shared, [storage.value for storage in shared], written)
    outputs = [wrap(carry[i]).movedim(0, dim) for i, dim in enumerate(found[1])]
    return trees.unflatten(found[2], outputs)


def _blank(count: int, part: Value) -> Value:
    return values.full((count, *part.shape[1:]), False, part.dtype)


def _shared_writes(job: Job, rehearsal: Rehearsal, shared: list[Storage]) -> Values:
    """Return what a step wrote to what the examples share, which happens once, and list those storages."""
    written = rehearsal.written()
    shared[:] = [storage.copied_from[0] for storage in written if storage.copied_from]
    if len(shared) < len(written) or any(x.storage in shared for x in job.arguments.values()):
        raise Entangled
    return {("shared", i): rehearsal.stand_ins[x].value for i, x in enumerate(written)}
