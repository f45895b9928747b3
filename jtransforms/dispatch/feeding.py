"""Takes the symbols out of an operator's arguments: as inputs of the program, or else as their values."""

from __future__ import annotations

from typing import Any

import numpy as np

from jtransforms.base import dtypes
from jtransforms.base.dtypes import DType
from jtransforms.dispatch.arguments import Parameter, Signature
from jtransforms.dispatch.tags import POINTWISE, SUBSCRIPT, TAKES_NUMBERS
from jtransforms.tensors import symbols
from jtransforms.tensors.symbols import is_number, is_symbol, pinned
from jtransforms.tensors.tensor import Tensor

_FEEDS = frozenset(POINTWISE + SUBSCRIPT + TAKES_NUMBERS)


def _holds_symbol(thing: Any) -> bool:
    if type(thing) is slice:
        thing = thing.start, thing.stop, thing.step
    return any(map(_holds_symbol, thing)) if type(thing) in (tuple, list) else is_symbol(thing)


def _plain(thing: Any) -> Any:
    if not _holds_symbol(thing := pinned(thing)):
        return thing
    if type(thing) is slice:
        return slice(*map(pinned, (thing.start, thing.stop, thing.step)))
    return type(thing)(map(_plain, thing))


def _is_ordinary(number: Any, dtype: DType) -> bool:
    """Return whether operators take a number as it is: they refuse or round some."""
    try:
        dtypes.fit_number(number, dtype)
    except RuntimeError:
        return False
    return not 0 < abs(number) < 1e-37 and not (isinstance(number, int) and abs(number) >= 2**63)


def _is_whole(thing: Any) -> bool:
    return is_number(thing) and isinstance(thing, (int, np.integer))


def _subscript(entry: Any) -> Any:
    """A slice keeps its symbols, since only `subscripts.parse` knows the size that it cuts."""
    if type(entry) is tuple:
        return tuple(map(_subscript, entry))
    if type(entry) is slice and entry.step is None:
        bounds = entry.start, entry.stop
        if all(x is None or type(x) is int or (_is_whole(x) and x._array is None) for x in bounds):
            return entry
    return symbols.as_tensor(entry) if _is_whole(entry) or _is_array(entry) else _plain(entry)


def _is_array(thing: Any) -> bool:
    return is_symbol(thing) and thing._kind is np.ndarray and symbols.is_free(thing)


def without_symbols(
    signature: Signature, tags: frozenset[str], args: tuple[Any, ...], kwargs: dict[str, Any]
) -> tuple[tuple[Any, ...], dict[str, Any]]:
    """Return an operator's arguments with a tensor or a plain value for each symbol."""
    if not _holds_symbol((args, *kwargs.values())):
        return args, kwargs
    feeds = not _FEEDS.isdisjoint(tags)
    # As data, a NumPy scalar has a type of its own.
    takes_numpy = "factory" not in tags
    first = next((x.dtype for x in args if issubclass(type(x), Tensor)), dtypes.get_default_dtype())
    dtype = dtypes.canonical(kwargs["dtype"]) if feeds and kwargs.get("dtype") else first

    def given(argument: Any, parameter: Parameter) -> Any:
        if _is_array(argument) and Tensor in parameter.ready and (feeds or takes_numpy):
            return symbols.as_tensor(argument).clone()
        if feeds and parameter.takes_tensors and is_number(argument):
            is_typed = not takes_numpy and argument._kind not in (int, float)
            if not is_typed and (
                argument._array is not None or symbols.derived(_is_ordinary, argument, dtype)
            ):
                return symbols.as_tensor(argument)
        return _plain(argument)

    positional = [
        _subscript(x)
        if place == 1 and "subscript" in tags
        else given(x, signature.parameter(place))
        for place, x in enumerate(args)
    ]
    return tuple(positional), {
        name: given(x, signature.parameter(name)) for name, x in kwargs.items()
    }
