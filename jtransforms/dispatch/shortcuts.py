"""The cache of eager calls. One that repeats takes a shortcut, past all that was decided the last time.

Operators learn theirs in `repeating`, and compiled functions in `staging.direct`.
"""

from __future__ import annotations

from collections.abc import Callable, Hashable, Iterable, Sequence
from typing import Any, TypeAlias

from jax.core import Tracer

from jtransforms.base import dtypes
from jtransforms.base.types import Size, Value
from jtransforms.core.primitive import Wrapper
from jtransforms.tensors.storage import Storage
from jtransforms.tensors.tensor import Tensor
from jtransforms.xla.tracing import is_tracing

#: `shortcut(tensors, arrays)` gives a call's result, or `NotImplemented` to leave it to the usual path.
Shortcut: TypeAlias = Callable[[list[Tensor], list[Value]], Any]

#: The types of the arguments that stand for themselves in a key.
PLAIN = {bool, int, str, type(None), type(...), dtypes.DType}
_SEQUENCES = frozenset({tuple, list, Size})
_NOT_CONCRETE = (Wrapper, Tracer)
_MOST_ENTRIES = 512
#: A smaller number may be subnormal, which operators treat apart.
_TINY = 2.0**-126


def _describe(
    arguments: Iterable[Any],
    key: list[Any],
    tensors: list[Tensor],
    arrays: list[Value],
    is_recording: bool,
    takes_any_float: bool = False,
) -> bool:
    """Add arguments to a key, and collect their tensors and the arrays of those tensors' storages.

    Return false unless all are simple: numbers, strings, tensors without a history on concrete storages,
    and containers of those. With `takes_any_float`, floats go among the arrays, not into the key.
    """
    for argument in arguments:
        kind = type(argument)
        if kind is Tensor:
            storage, layout, gate = argument._storage, argument._layout, argument._gate
            value = storage.value
            if (
                type(storage) is not Storage
                or storage.moved
                or storage.region
                or storage.copied_from
                or isinstance(value, _NOT_CONCRETE)
                or (gate and (gate.history.value is not None or (gate.leaf and is_recording)))
            ):
                return False
            if layout is storage.layout and gate is None and not argument._chain:
                key.append(layout)
            elif layout.shifts or layout.mapped or argument._lineage:
                return False
            else:  # Views compare by identity. A shortcut gives the same ones each time.
                key.append((layout, storage.layout, argument._chain, gate is None))
            tensors.append(argument)
            arrays.append(value)
        elif kind in PLAIN:
            key.append((kind, argument))
        elif kind is float and takes_any_float and not 0 < abs(argument) < _TINY:
            arrays.append(argument)
            key.append(kind)
        elif kind is float:
            key.append((kind, argument.hex()))
        else:
            if kind is slice:
                argument = argument.start, argument.stop, argument.step
            elif kind is dict:
                key.append(tuple(argument))
                argument = argument.values()
            elif kind not in _SEQUENCES:
                return False
            key.append((kind, len(argument)))
            if not _describe(argument, key, tensors, arrays, is_recording):
                return False
    return True


class Shortcuts:
    """The shortcuts of one function. Ask only outside all transforms."""

    def __init__(self, takes_any_float: bool = False) -> None:
        self._takes_any_float = takes_any_float
        self.known: dict[Hashable, Shortcut] = {}

    def find(
        self, args: Sequence[Any], kwargs: dict[str, Any], modes: Hashable, is_recording: bool
    ) -> tuple[Shortcut | None, Hashable, list[Tensor], list[Value]]:
        """Return any shortcut for a call, the call's key if it could have one, its tensors and its arrays."""
        key: list[Any] = [modes, *kwargs]
        tensors: list[Tensor] = []
        arrays: list[Value] = []
        given = (*args, *kwargs.values()) if kwargs else args
        is_simple = _describe(given, key, tensors, arrays, is_recording, self._takes_any_float)
        if not is_simple or is_tracing():
            return None, None, tensors, arrays
        # Operands are told apart by identity, so repeats make another case.
        if len(arrays) == 2:
            key.append(arrays[0] is arrays[1])
        elif len(arrays) > 2 and len(set(identities := list(map(id, arrays)))) < len(arrays):
            key += map(identities.index, identities)
        return self.known.get(frozen := tuple(key)), frozen, tensors, arrays

    def keep(self, key: Hashable, shortcut: Shortcut) -> None:
        """Note the shortcut for the calls with a key."""
        if len(self.known) >= _MOST_ENTRIES:
            self.known.clear()
        self.known[key] = shortcut
