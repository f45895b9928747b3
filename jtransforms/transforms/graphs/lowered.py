"""Spells a trace as pure operations: the primitives that reached their kernels.

While tracing, each primitive leaves a mark in the jaxpr. Whatever else the results depend on,
such as a `call_jax` or a compiled loop, is there as JAX's own equations, so nothing can be missed.
"""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any

import jax
import jax.extend.core as jex
import numpy as np
from jax.core import Tracer

from jtransforms.base import dtypes
from jtransforms.base.types import Value
from jtransforms.core import values
from jtransforms.core.primitive import Primitive, as_tuple
from jtransforms.dispatch.apply import evaluate
from jtransforms.dispatch.operator import METHODS
from jtransforms.tensors import access, convert
from jtransforms.tensors.devices import memory_format
from jtransforms.tensors.layout import overlaps_itself
from jtransforms.tensors.tensor import Tensor, wrap
from jtransforms.tensors.views import kernels
from jtransforms.tensors.views import kinds as views
from jtransforms.tensors.views.kernels import Cut
from jtransforms.transforms.graphs.source import Source, call, subscript

_mark_p = jex.Primitive("mark")
_mark_p.multiple_results = True
_mark_p.def_abstract_eval(lambda *operands, mark: mark.types)


@dataclass(frozen=True, slots=True)
class Name:
    """A tensor in the generated code."""

    text: str
    #: The name of the tensor that owns its storage, or `None` for an input or a constant.
    root: str | None = None
    #: Whether it is sure to be contiguous, and to cover its storage.
    is_whole: bool = False


@dataclass(eq=False)
class _Mark:
    #: `spell(lowered, *operands)` adds statements, and gives a `Name` for each result.
    spell: Callable[..., Sequence[Name]]
    #: The operands, with `Tracer` in place of each one that the equation has.
    operands: list[Any]
    types: list[Any] = field(repr=False)


def mark(spell: Callable[..., Sequence[Name]], operands: Sequence[Value], like: Any) -> Any:
    """Leave an equation in the running trace. Return its results, which have the types of `like`."""
    types = [jax.core.ShapedArray(result.shape, result.dtype) for result in like]
    holes = [Tracer if isinstance(operand, jax.Array) else operand for operand in operands]
    arrays = [operand for operand in operands if isinstance(operand, jax.Array)]
    return _mark_p.bind(*arrays, mark=_Mark(spell, holes, types))


def _run(op: Primitive, *operands: Any, **static: Any) -> Any:
    """Apply a primitive to tensors. A PRNG key, which no tensor can hold, stays a value."""
    result = evaluate(op, operands, static)[0]
    outputs = [wrap(y) if dtypes.is_supported(y.dtype) else y for y in as_tuple(result)]
    return outputs[0] if len(outputs) == 1 else outputs


def _as_primitive(jaxpr: Any, equation: Any, inputs: list[Any], outputs: list[Any]) -> Primitive:
    debug_info = jaxpr.debug_info._replace(arg_names=None, result_paths=None)
    alone = jex.Jaxpr((), inputs, outputs, [equation], equation.effects, debug_info)
    run = jex.jaxpr_as_fun(jex.ClosedJaxpr(alone, ()))
    return Primitive(
        equation.primitive.name, lambda *arrays: [convert.from_jax(y) for y in run(*arrays)]
    )


def _needed(jaxpr: Any) -> list[Any]:
    """Return the equations that the results depend on, and those with effects."""
    wanted, kept = set(map(id, jaxpr.outvars)), []
    for equation in reversed(jaxpr.eqns):
        if equation.effects or wanted.intersection(map(id, equation.outvars)):
            kept.append(equation)
            wanted.update(map(id, equation.invars))
    return kept[::-1]


class Lowered:
    """Turns a marked jaxpr into source."""

    def __init__(self, keep_views: bool) -> None:
        self.source = Source()
        self.keep_views = keep_views
        #: The parameters that have the strides of a contiguous tensor whenever the code runs.
        self.contiguous: set[Name] = set()
        self._primitives: dict[Primitive, str] = {}
        self._returned: set[str | None] = {None}

    def spell(self, closed: Any, parameters: Sequence[Name]) -> list[Name]:
        """Add the statements of a jaxpr, and return the names of its results."""
        jaxpr = closed.jaxpr
        names = dict(zip(jaxpr.invars, parameters, strict=True))
        constants = dict(zip(jaxpr.constvars, closed.consts, strict=True))

        def name_of(atom: Any) -> Name:
            if isinstance(atom, jex.Literal):
                literal: Any = atom
                return self._constant(np.asarray(literal.val, literal.aval.dtype))
            if atom not in names:
                names[atom] = self._constant(constants[atom])
            return names[atom]

        for equation in _needed(jaxpr):
            outputs = equation.outvars
            if equation.primitive is _mark_p:
                found, given = equation.params["mark"], map(name_of, equation.invars)
                results = found.spell(
                    self, *[next(given) if x is Tracer else x for x in found.operands]
                )
            elif equation.primitive.name == "stop_gradient":
                results = [self._view("detach", name_of(equation.invars[0]))]
            else:
                variables = (x for x in equation.invars if not isinstance(x, jex.Literal))
                inputs = list(dict.fromkeys(variables))
                outputs = [x for x in outputs if not isinstance(x, jex.DropVar)]
                op = _as_primitive(jaxpr, equation, inputs, outputs)
                results = self._kernel("lax", op, list(map(name_of, inputs)), {}, len(outputs))
            names.update(zip(outputs, results, strict=True))
        return list(map(name_of, jaxpr.outvars))

    def _constant(self, array: Any) -> Name:
        if dtypes.is_supported(array.dtype):
            array = convert.to_tensor(array)
        return Name(self.source.constant("constant", array))

    def _refer(self, value: Any) -> str:
        if type(value) is Name:
            return value.text
        if isinstance(value, np.dtype):
            name = str(value)
            return (
                name if self.source.scope.get(name) is value else self.source.constant(name, value)
            )
        if isinstance(value, np.generic) and value.dtype.kind in "biuf":
            return repr(value)
        return self.source.constant("static", value)

    def _call(self, function: str, *args: Any, **kwargs: Any) -> str:
        return call(function, args, kwargs, self._refer)

    def _new(self, function: str, *args: Any, is_whole: bool = True, **kwargs: Any) -> Name:
        text = self.source.assign(function, self._call(f"jt.{function}", *args, **kwargs))
        return Name(text, text, is_whole)

    def _kernel(
        self, namespace: str, op: Primitive, operands: Any, static: dict[str, Any], count: int
    ) -> list[Name]:
        if op not in self._primitives:
            self._primitives[op] = self.source.member(
                namespace, op.name, functools.partial(_run, op)
            )
        expression = call(self._primitives[op], operands, static, self._refer)
        if count == 1:
            texts = [self.source.assign(op.name, expression)]
        else:
            texts = self.source.unpack(op.name, expression, count)
        return [Name(text, text, True) for text in texts]

    def _view(self, function: str, base: Name, *args: Any) -> Name:
        if not self.keep_views:
            return self._new(f"{function}_copy", base, *args)
        if function == "slice":
            dim, *bounds = args
            cut = slice(*bounds[: 2 if bounds[2] == 1 else 3])
            index = subscript((*[slice(None)] * dim, cut) if dim else cut, self._refer)
            return Name(self.source.assign(function, f"{base.text}[{index}]"), base.root)
        if function == "view" and not (base.is_whole or base in self.contiguous):
            function = "reshape"
        if function in METHODS:
            text = self.source.assign(function, self._call(f"{base.text}.{function}", *args))
        else:
            text = self.source.assign(function, self._call(f"jt.{function}", base, *args))
        return Name(text, base.root, base.is_whole and function in ("view", "detach"))

    def _clone(self, tensor: Name) -> Name:
        return self._new("clone", tensor, memory_format=memory_format.contiguous_format)

    def _whole(self, tensor: Name) -> Name:
        return tensor if tensor.is_whole else self._clone(tensor)

    def _cut(self, base: Name, cut: Cut, start: int) -> Name:
        return self._view(*_cut_call(base, cut, start))

    def _window_scatter(self, base: Name, view: Name, cuts: list[tuple[Cut, int]]) -> Name:
        *rest, last = cuts
        if rest:
            view = self._window_scatter(self._cut(base, *last), view, rest)
        function, _, *args = _cut_call(base, *last)
        return self._new(f"{function}_scatter", base, view, *args, is_whole=base.is_whole)

    def _by_torch_name(self, op: Primitive, operands: Any, static: dict[str, Any]) -> Name | None:
        """Spell a view or a scatter as PyTorch does, if it has a name for it."""
        is_scatter = any(op is view.inverse for view in _SCATTERED)
        base, state = operands[0] if operands else None, operands[1 + is_scatter :]
        if type(base) is not Name or not all(type(entry) is int for entry in state):
            return None
        if op in _VIEWS:
            function, keywords = _VIEWS[op]
            return self._view(function, base, *[static[keyword] for keyword in keywords])
        if op is kernels.window_p:
            for cut, start in reversed(list(zip(static["cuts"], state, strict=True))):
                base = self._cut(base, cut, start)
            return base
        if op is views.window.inverse:
            cuts = list(zip(static["cuts"], state, strict=True))
            return self._window_scatter(base, operands[1], cuts)
        if op is views.diagonal.inverse:
            where: tuple[Any, ...] = static["offset"], static["dim1"], static["dim2"]
            return self._new("diagonal_scatter", *operands, *where, is_whole=base.is_whole)
        if op is kernels.as_complex_p:
            return self._view("view_as_complex", self._whole(base))
        if op is kernels.strided_p:
            where = static["shape"], static["strides"], *state
            return self._view("as_strided", self._whole(base), *where)
        if op is views.strided.inverse and not overlaps_itself(**static):
            where = static["shape"], static["strides"], *state
            return self._new("as_strided_scatter", self._whole(base), operands[1], *where)
        return None

    # The methods below spell marks.

    def primitive(
        self, *operands: Any, op: Primitive, static: dict[str, Any], count: int
    ) -> list[Name]:
        """Apply a primitive."""
        result = self._by_torch_name(op, operands, static)
        return self._kernel("prims", op, operands, static, count) if result is None else [result]

    def captured(self, *, tensor: Tensor) -> list[Name]:
        """Read a tensor that the function closes over."""
        return [Name(self.source.constant("captured", tensor))]

    def check(self, tensor: Name, *, test: Callable[[Value], None]) -> list[Name]:
        """Make a check on the contents of a tensor."""
        function = self.source.constant("check", lambda given: test(access.read(given)))
        self.source.lines.append(f"{function}({tensor.text})")
        return [tensor]

    def snapshot(self, tensor: Name) -> list[Name]:
        """Keep a value from the writes to the inputs."""
        return [self._clone(tensor) if tensor.root is None else tensor]

    def result(self, tensor: Name) -> list[Name]:
        """Give a value a storage that no input, constant or other result has."""
        if tensor.root in self._returned or not tensor.is_whole:
            tensor = self._clone(tensor)
        self._returned.add(tensor.root)
        return [tensor]

    def write(self, target: Name, value: Name) -> list[Name]:
        """Write an input's last value into it."""
        self.source.lines.append(f"{target.text}.copy_({value.text})")
        return [target]


def _cut_call(base: Name, cut: Cut, start: int) -> tuple[Any, ...]:
    if cut.size is None:
        return "select", base, cut.dim, start
    return "slice", base, cut.dim, start, start + cut.span, cut.step


#: PyTorch's name for each simple view, with the order of its arguments.
_VIEWS = {
    values.reshape_p: ("view", ("shape",)),
    values.permute_p: ("permute", ("dims",)),
    values.expand_p: ("expand", ("shape",)),
    kernels.diagonal_p: ("diagonal", ("offset", "dim1", "dim2")),
    kernels.unfold_p: ("unfold", ("dim", "size", "step")),
    kernels.as_real_p: ("view_as_real", ()),
}
_SCATTERED = (views.window, views.diagonal, views.strided)
