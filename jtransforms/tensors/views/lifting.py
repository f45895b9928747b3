"""Turns a view of one example into the same view of the whole batch, step by step.

Strides alone could do it too, but they go through the flat storage, which gathers a sharded batch.
"""

from __future__ import annotations

from typing import Any

from jtransforms.core import values
from jtransforms.tensors.layout import Layout
from jtransforms.tensors.views import kinds as views
from jtransforms.tensors.views.chain import Chain
from jtransforms.tensors.views.kinds import Step

_ELEMENTWISE = (views.conj, views.neg, views.as_real, views.as_complex)


def _lifted(step: Step, size: int, before: Layout) -> Chain | None:
    view, static = step.view, step.static
    first: Chain = ()
    changes: dict[str, Any] = {}
    if view is views.window:
        changes["cuts"] = tuple(cut._replace(dim=cut.dim + 1) for cut in static["cuts"])
    elif view is views.permute:
        changes["dims"] = (0, *(dim + 1 for dim in static["dims"]))
    elif view is views.reshape or view is views.expand:
        changes["shape"] = (size, *static["shape"])
        if view is views.expand and (added := len(static["shape"]) - len(before.shape)):
            first = (views.reshape(shape=(size, *[1] * added, *before.shape)),)
    elif view is views.diagonal or view is views.unfold:
        changes = {name: static[name] + 1 for name in static if name.startswith("dim")}
    elif view not in _ELEMENTWISE:
        return None
    return (*first, Step(view, step.state, static | changes, step.overlapping))


def without_batch(base: Layout, chain: Chain, dim: int) -> Chain | None:
    """Return the chain with its last batch shown as `dim`, or `None` if a step cannot be lifted."""
    at = max(place for place, step in enumerate(chain) if step.view is views.batch)
    for step in chain[:at]:
        base = step.view.geometry(base, *step.state, **step.static)
    source, steps = chain[at].static["dim"], chain[at + 1 :]
    size = base.shape[source]
    result = (*chain[:at], views.permute(dims=values.moved_dims(len(base.shape), source, 0)))
    example = views.batch.geometry(base, **chain[at].static)
    for step in steps:
        if (lifted := _lifted(step, size, example)) is None:
            return None
        result += lifted
        example = step.view.geometry(example, *step.state, **step.static)
    return (*result, views.permute(dims=values.moved_dims(len(example.shape) + 1, 0, dim)))
