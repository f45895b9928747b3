"""Gives values that are already computed a derivative that someone else has stated.

The computation itself runs once, on detached inputs. `with_rule` then takes the levels off one by
one, and gives the outputs a history at each.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, Protocol

import jax

from jtransforms.base.subsets import Mask
from jtransforms.base.types import Value
from jtransforms.core import history, provenance, values
from jtransforms.core.autodiff import DifferentiatingLevel, GradLevel
from jtransforms.core.batching import VmapLevel, with_bdim_at
from jtransforms.core.primitive import shed, top_level
from jtransforms.core.rebatch import add_batch, remove_batch
from jtransforms.core.state import state
from jtransforms.core.tape import Node

Values = Sequence[Value]


class Rule(Protocol):
    """The derivatives of one call. It holds no values and no levels, so `jit` may keep it."""

    def backward(self, saved: Values, cotangents: Values, wanted: Mask) -> Values:
        """Return a cotangent, or `None`, for each input."""

    def jvp(self, saved: Values, tangents: Values) -> Values:
        """Return a tangent, or `None`, for each output."""


@dataclass(frozen=True, slots=True)
class Output:
    """Stands, among the saved values, for an output with the history that it is about to get."""

    index: int


def _resolved(saved: Values, outputs: Values) -> tuple[Value, ...]:
    return tuple(outputs[value.index] if type(value) is Output else value for value in saved)


@dataclass(slots=True)
class _Backward:
    rule: Rule
    wanted: Mask

    def __call__(self, saved: tuple[Value, ...], cotangents: Values) -> Values:
        return self.rule.backward(saved, cotangents, self.wanted)


def _batched(level: VmapLevel, batch: Values, bdims: Sequence[int | None]) -> list[Value]:
    return [
        value if value is None or bdim is None else add_batch(value, level, bdim)
        for value, bdim in zip(batch, bdims, strict=True)
    ]


@dataclass(slots=True)
class _Mapped:
    """A rule for one example, as a rule for a whole batch whose outputs lie along dimension 0."""

    rule: Rule
    depth: int
    size: int
    randomness: str
    input_dims: list[int | None]
    saved_dims: list[int | None]

    def backward(self, saved: Values, cotangents: Values, wanted: Mask) -> Values:
        # The `vmap` that made the call has returned by now.
        with VmapLevel(self.size, self.randomness) as level:
            gradients = self.rule.backward(
                _batched(level, saved, self.saved_dims),
                _batched(level, cotangents, [0] * len(cotangents)),
                wanted,
            )
            stacked = [
                None if gradient is None else remove_batch(gradient, level, bdim or 0)
                for gradient, bdim in zip(gradients, self.input_dims, strict=True)
            ]
        return [
            values.sum_p(gradient, dims=(0,)) if gradient is not None and bdim is None else gradient
            for gradient, bdim in zip(stacked, self.input_dims, strict=True)
        ]

    def jvp(self, saved: Values, tangents: Values) -> Values:
        level = state.levels[self.depth]
        assert isinstance(level, VmapLevel)
        pushed = self.rule.jvp(
            _batched(level, saved, self.saved_dims), _batched(level, tangents, self.input_dims)
        )
        return [None if tangent is None else remove_batch(tangent, level, 0) for tangent in pushed]


def with_rule(rule: Rule, inputs: Values, outputs: Values, saved: Values) -> Values:
    """Make detached `outputs` depend on `inputs` as `rule` says. Both must be inexact."""
    if not outputs or not any(map(history.may_be_tracked, inputs)):
        return outputs
    inputs, outputs, saved = ([shed(v) for v in group] for group in (inputs, outputs, saved))
    level = top_level((*inputs, *outputs, *saved))
    if level is None:
        return outputs if history.is_silenced() else _for_jax(rule, inputs, outputs, saved)
    if isinstance(level, VmapLevel):
        return _through_vmap(level, rule, inputs, outputs, saved)
    assert isinstance(level, DifferentiatingLevel)
    inputs, histories = zip(*map(level.unwrap, inputs), strict=True)
    sources = [value.index if type(value) is Output else level.unwrap(value)[1] for value in saved]
    saved = [level.unwrap(value)[0] for value in saved]
    outputs = with_rule(rule, inputs, outputs, saved)
    wanted = tuple(entry is not None for entry in histories)
    if not (any(wanted) and level.records):
        return outputs
    saved = _resolved(saved, outputs)
    if isinstance(level, GradLevel):
        node = Node(_Backward(rule, wanted), saved, histories, len(outputs), sources)
        return level.track(tuple(outputs), node)
    # The rule may have used a captured tensor that this level, or a later one, tracks.
    floor = level.serial
    return [
        level.wrap(output, history.detach(tangent, lambda other: other.serial >= floor))
        for output, tangent in zip(outputs, rule.jvp(saved, histories), strict=True)
    ]


def _through_vmap(
    level: VmapLevel, rule: Rule, inputs: Values, outputs: Values, saved: Values
) -> Values:
    given, kept = list(map(level.unwrap, inputs)), list(map(level.unwrap, saved))
    mapped = _Mapped(
        rule,
        level.depth,
        level.size,
        level.randomness,
        [pair.bdim for pair in given],
        [0 if type(pair.value) is Output else pair.bdim for pair in kept],
    )
    stacked = [with_bdim_at(level.unwrap(output), 0, level.size) for output in outputs]
    attached = with_rule(mapped, [p.value for p in given], stacked, [p.value for p in kept])
    return [level.wrap(output, 0) for output in attached]


def _for_jax(rule: Rule, inputs: Values, outputs: Values, saved: Values) -> Values:
    """State the backward rule for an enclosing `jax.grad` too. Our own levels never use this."""
    wanted = tuple(map(history.may_be_tracked, inputs))
    references = [value if type(value) is Output else None for value in saved]

    @jax.custom_vjp
    def attached(inputs: Values, outputs: Values, arrays: Values) -> Values:
        return outputs

    def forward(inputs: Values, outputs: Values, arrays: Values) -> tuple[Values, Values]:
        results = attached(inputs, outputs, arrays)
        merged = [reference or array for reference, array in zip(references, arrays, strict=True)]
        return results, _resolved(merged, results)

    def backward(saved: Values, cotangents: Values) -> Any:
        gradients = rule.backward(saved, list(map(values.conj, cotangents)), wanted)
        return [g if g is None else values.conj(g) for g in gradients], None, None

    attached.defvjp(forward, backward)
    arrays = [None if type(value) is Output else value for value in saved]
    results = attached(list(inputs), list(outputs), arrays)
    return list(map(provenance.standing_for, results, outputs))
