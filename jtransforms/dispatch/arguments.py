"""Converts an operator's arguments to what its annotations ask for."""

from __future__ import annotations

import functools
import inspect
import re
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np

from jtransforms.base import dtypes
from jtransforms.base.types import NUMBER_TYPES, Size
from jtransforms.core import checks, history
from jtransforms.tensors.access import read
from jtransforms.tensors.convert import as_array_like, to_tensor
from jtransforms.tensors.tensor import Tensor

_NEUTRAL = frozenset({type(None), str, slice, type(...)})
_NUMBERS = frozenset(NUMBER_TYPES)


@dataclass(frozen=True, slots=True)
class Parameter:
    """How one parameter treats its argument."""

    #: Types that need no conversion and hide no tensor.
    ready: frozenset[type]
    convert: Callable[[Any], Any]

    @property
    def is_data(self) -> bool:
        """Whether it is declared to take tensors, and so is no size."""
        return self.convert in (_tensor, _tensors, _operand, _array_or_other)

    @property
    def takes_tensors(self) -> bool:
        """Whether it takes a tensor as well as a number."""
        return self.convert is _factor or {Tensor, int} <= self.ready


def _number(argument: Any) -> Any:
    """Give NumPy scalars, and subclasses of Python's numbers, as plain numbers."""
    if isinstance(argument, np.generic):
        return argument.item()
    kind: Any
    for kind in NUMBER_TYPES:
        if isinstance(argument, kind):
            return kind(argument)
    return argument


def _tensor(argument: Any) -> Any:
    return argument if argument is None else to_tensor(argument)


def _tensors(argument: Any) -> Any:
    if isinstance(argument, (list, tuple)) or inspect.isgenerator(argument):
        return [_array_or_other(item) if item is None else to_tensor(item) for item in argument]
    return _array_or_other(argument)


def _operand(argument: Any) -> Any:
    argument = _number(argument)
    return (
        argument
        if type(argument) in _NUMBERS or type(argument) in _NEUTRAL
        else to_tensor(argument)
    )


def _array_or_other(argument: Any) -> Any:
    tensor = as_array_like(argument)
    return _number(argument) if tensor is NotImplemented else tensor


def _scalar(argument: Any) -> Any:
    """Read a one-element tensor that is given where a number is wanted."""
    if isinstance(argument, np.ndarray):
        return argument.tolist()
    tensor = as_array_like(argument)
    if tensor is NotImplemented:
        return _number(argument)
    if type(tensor) is not Tensor:
        return tensor
    value = read(tensor)
    if history.is_tracked(value):
        raise TypeError("this argument must be a number: a tensor here would lose its gradient")
    action = "A tensor used as a Python number (like .item())"
    return checks.to_host(value, action, "Pass a Python number.").tolist()


def _factor(argument: Any) -> Any:
    """Like `_scalar`, but keep a 0-d tensor that is batched or traced."""
    if type(argument) is Tensor and not argument.ndim:
        value = read(argument)
        if not checks.is_known(value) and not history.is_tracked(value):
            return argument
    return _scalar(argument)


def _dtype(argument: Any) -> Any:
    return None if argument is None else dtypes.canonical(argument)


@functools.cache
def parameter_for(annotation: object) -> Parameter:
    """Choose the conversion for a parameter from the text of its annotation."""
    text = annotation if isinstance(annotation, str) else ""
    words = set(re.findall(r"\w+", text)) - {"None", "builtins"}
    if re.search(r"(Sequence|Iterable)\[Tensor", text):
        return Parameter(_NEUTRAL | {Tensor}, _tensors)
    if words == {"Tensor"}:
        return Parameter(frozenset({Tensor, type(None)}), _tensor)
    scalars = {"Number", "int", "float", "bool", "complex"}
    if words & {"Tensor", "Operand"}:
        is_operand = words <= scalars | {"Tensor", "Operand"}
        return Parameter(
            _NEUTRAL | _NUMBERS | {Tensor}, _operand if is_operand else _array_or_other
        )
    if words == {"Factor"}:
        return Parameter(_NUMBERS, _factor)
    if words == {"DataSize"}:  # a function of its own, so that `takes_tensors` is false
        return Parameter(_NUMBERS, functools.partial(_factor))
    if words == {"DType"}:
        return Parameter(frozenset({type(None)}), _dtype)
    if words and words <= scalars | {"Dims", "Sequence", "Shape", "str", "tuple", "list"}:
        return Parameter(_NEUTRAL | _NUMBERS | {Size, tuple, list}, _scalar)
    return Parameter(_NEUTRAL | _NUMBERS | {Tensor}, lambda argument: argument)


_ANY = parameter_for("Any")
_SYNONYMS = {"axis": ("dim", "dims"), "keepdims": ("keepdim",), "x": ("input",), "a": ("input",)}
#: More positional arguments than this are checked on the slow path.
_MAX_POSITIONAL = 12


class Signature:
    """The conversions for all of a function's parameters."""

    def __init__(self, function: Callable[..., Any]) -> None:
        self.declared = inspect.signature(function)
        self.positional: list[Parameter] = []
        self.variadic = _ANY
        self.by_name: dict[str, Parameter] = {}
        for name, declared in self.declared.parameters.items():
            parameter = parameter_for(declared.annotation)
            if declared.kind is declared.VAR_POSITIONAL:
                self.variadic = parameter
            elif declared.kind is not declared.VAR_KEYWORD:
                self.by_name[name] = parameter
                if declared.kind is not declared.KEYWORD_ONLY:
                    self.positional.append(parameter)
        padding = [self.variadic] * (_MAX_POSITIONAL - len(self.positional))
        #: For each position, the types that can skip `convert`. The last entry accepts none.
        self.ready = (*(p.ready for p in self.positional + padding), frozenset[type]())

    def parameter(self, place: int | str) -> Parameter:
        """Return the parameter at a position, or with a name."""
        if isinstance(place, str):
            return self.by_name.get(place, _ANY)
        return self.positional[place] if place < len(self.positional) else self.variadic

    def convert(
        self, args: tuple[Any, ...], kwargs: dict[str, Any]
    ) -> tuple[tuple[Any, ...], dict[str, Any]]:
        """Return the converted arguments, with NumPy's keyword spellings made ours."""
        parameters = self.positional + [self.variadic] * (len(args) - len(self.positional))
        positional = tuple(
            [
                a if type(a) in p.ready else p.convert(a)
                for a, p in zip(args, parameters, strict=False)
            ]
        )
        named = {}
        for name, argument in kwargs.items():
            if name not in self.by_name:
                known = (
                    n for n in _SYNONYMS.get(name, ()) if n in self.by_name and n not in kwargs
                )
                name = next(known, name)
            parameter = self.by_name.get(name, _ANY)
            named[name] = (
                argument if type(argument) in parameter.ready else parameter.convert(argument)
            )
        return positional, named


def subclasses_among(arguments: Any) -> list[type[Tensor]]:
    """Return the subclasses of `Tensor` that have an instance among the arguments, in order."""
    found: list[type[Tensor]] = []
    for argument in arguments:
        if isinstance(argument, (list, tuple)):
            found += [kind for kind in subclasses_among(argument) if kind not in found]
        elif isinstance(argument, Tensor) and type(argument) not in (Tensor, *found):
            found.append(type(argument))
    return found
