"""`make_fx`: traces a function into Python code that can be read and run."""

from __future__ import annotations

import inspect
import itertools
from collections.abc import Callable, Sequence
from typing import Any

import jax
import numpy as np

from jtransforms.base.types import Value
from jtransforms.core.errors import api_boundary
from jtransforms.core.grad_mode import grad_mode
from jtransforms.core.state import state
from jtransforms.tensors import access, convert, trees
from jtransforms.tensors.layout import Layout
from jtransforms.tensors.tensor import Tensor
from jtransforms.transforms.differentiate import private_copy
from jtransforms.transforms.functionalize import is_jax_data
from jtransforms.transforms.graphs.lowered import Lowered, Name
from jtransforms.transforms.graphs.recorder import Recorder
from jtransforms.transforms.graphs.source import Source
from jtransforms.transforms.vmap import name_of
from jtransforms.xla import sealing
from jtransforms.xla.tracing import x64


def _with_tensors(name: str, leaves: Sequence[Any]) -> list[Any]:
    trees.check_dense(name, leaves)
    return [
        convert.to_tensor(leaf) if is_jax_data(leaf) or isinstance(leaf, np.ndarray) else leaf
        for leaf in leaves
    ]


def _tensors(leaves: Sequence[Any]) -> list[Tensor]:
    return [leaf for leaf in leaves if type(leaf) is Tensor]


def _layouts(leaves: Sequence[Any]) -> list[Any]:
    return [leaf._layout if type(leaf) is Tensor else leaf for leaf in leaves]


def _filled(template: Sequence[Any], tensors: Sequence[Tensor]) -> list[Any]:
    """Undo `_layouts`."""
    given = iter(tensors)
    return [next(given) if type(leaf) is Layout else leaf for leaf in template]


def _hints(func: Callable[..., Any], args: tuple[Any, ...], kwargs: dict[str, Any]) -> list[str]:
    """Return, for each leaf of the arguments, the name of the parameter that it came in by."""
    try:
        parameters = list(inspect.signature(func).parameters.values())
    except (TypeError, ValueError):
        parameters = []
    positional = (p.name for p in parameters if p.kind < p.VAR_POSITIONAL)
    named = zip(itertools.chain(positional, itertools.repeat("arg")), args, strict=False)
    return [name for name, tree in (*named, *kwargs.items()) for _ in trees.flatten(tree)[0]]


class Graph:
    """A traced function. `code` is its source, and calling the graph runs that source.

    The source takes the tensors among the arguments, and returns those among the results.
    """

    code: str

    def __init__(self, func: Callable[..., Any], args: Any, kwargs: Any) -> None:
        self._name = f"make_fx({name_of(func)})"
        leaves, self._structure = trees.flatten((args, kwargs))
        leaves = _with_tensors(self._name, leaves)
        self._inputs = _layouts(leaves)
        hints = zip(_hints(func, args, kwargs), leaves, strict=True)
        source, results = self._trace(
            func, _tensors(leaves), [h for h, x in hints if type(x) is Tensor]
        )
        self.code = source.function(results)
        exec(compile(self.code, f"<{self._name}>", "exec"), source.scope)
        self._forward = source.scope.pop("forward")

    def __repr__(self) -> str:
        return self.code

    def _trace(
        self, func: Callable[..., Any], examples: list[Tensor], hints: list[str]
    ) -> tuple[Source, list[str]]:
        recorders: list[Recorder] = []
        names: list[str] | None = None
        homes = [(access.locate(x), x._layout) for x in examples]

        is_wide = jax.enable_x64.value

        def flat(*arrays: Value) -> list[Value]:
            nonlocal names
            outer = state.recorder
            with (
                jax.enable_x64(is_wide),
                Recorder(self._name) as recorder,
                grad_mode(True, floor=0),
            ):
                recorders.append(recorder)
                inputs = list(map(private_copy, examples, arrays))
                for copy, home in zip(inputs, homes, strict=True):
                    copy._storage.copied_from = home
                before = [(x._storage, x._layout, x._gate) for x in inputs]
                recorder.begin(inputs, hints)
                args, kwargs = trees.unflatten(self._structure, _filled(self._inputs, inputs))
                state.recorder = recorder
                try:
                    leaves, self._arrangement = trees.flatten(func(*args, **kwargs))
                    leaves = _with_tensors(self._name, leaves)
                    self._outputs = _layouts(leaves)
                    if (names := recorder.written_results(_tensors(leaves))) is not None:
                        return []
                    if before != [(access.locate(x), x._layout, x._gate) for x in inputs]:
                        raise NotImplementedError(
                            f"{self._name}: a graph of pure operators cannot change the shape or "
                            "strides of an input in place. Use the out-of-place view."
                        )
                    return recorder.lowered_results(_tensors(leaves))
                finally:
                    state.recorder = outer

        specs = [jax.ShapeDtypeStruct(x._layout.shape, x.dtype.dtype) for x in examples]
        with x64():
            closed, _ = sealing.traced(flat, *specs)
        (recorder,) = recorders
        self._needs_strides = recorder.depends_on_strides
        self._offsets = {at: examples[at].storage_offset() for at in recorder.placed_inputs()}
        self._mutated = recorder.mutated
        self._captured = list(recorder.stand_ins)
        if names is not None and recorder.as_written is not None:
            return recorder.as_written.source, names
        lowered = Lowered(recorder.keep_views)
        parameters = [Name(lowered.source.parameter(hint)) for hint in hints]
        if self._needs_strides:
            pairs = zip(parameters, examples, strict=True)
            lowered.contiguous = {name for name, x in pairs if x._layout.is_contiguous}
        results = lowered.spell(closed, parameters)
        count = sum(type(leaf) is Layout for leaf in self._outputs)
        return lowered.source, [name.text for name in results[:count]]

    @api_boundary
    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        """Run the graph. The arguments must be like those that it was traced with."""
        leaves, structure = trees.flatten((args, kwargs))
        if structure != self._structure:
            reordered = trees.flatten_like((args, kwargs), self._structure)
            if reordered is None:
                raise RuntimeError(
                    f"{self._name}: the graph takes (args, kwargs) of the structure "
                    f"{trees.describe(self._structure)}, but got {trees.describe(structure)}"
                )
            leaves = reordered
        leaves = _with_tensors(self._name, leaves)
        for traced, given in zip(self._inputs, _layouts(leaves), strict=True):
            if self._summary(traced) != self._summary(given):
                raise RuntimeError(
                    f"{self._name}: the graph was traced for {self._summary(traced)[0]}, but got "
                    f"{self._summary(given)[0]}. Call make_fx again with these arguments."
                )
        self._check_offsets(_tensors(leaves))
        self._check_aliasing(_tensors(leaves))
        results = self._forward(*_tensors(leaves))
        results = results if type(results) is tuple else [results]
        return trees.unflatten(self._arrangement, _filled(self._outputs, results))

    def _summary(self, leaf: Any) -> tuple[str, Any]:
        """Return all that the graph assumes about an argument, in words and as a key."""
        if type(leaf) is not Layout:
            return repr(leaf), id(leaf) if isinstance(leaf, jax.Array) else leaf
        order = "contiguous" if leaf.is_contiguous else f"with strides {leaf.strides}"
        text = f"a tensor of shape {leaf.shape} and type {leaf.dtype}"
        return f"{text}, {order}" if self._needs_strides else text, None

    def _check_offsets(self, inputs: list[Tensor]) -> None:
        for position, traced in self._offsets.items():
            if (given := inputs[position].storage_offset()) != traced:
                raise RuntimeError(
                    f"{self._name}: the graph was traced for a tensor at storage offset {traced}, "
                    f"but got one at {given}. Call make_fx again with these arguments."
                )

    def _check_aliasing(self, inputs: list[Tensor]) -> None:
        """Refuse to postpone a write that the function would have seen through another name."""
        captured = list(map(access.resolve, self._captured)) if self._mutated else []
        for entry in self._mutated:
            target = inputs[entry] if isinstance(entry, int) else entry
            storage = access.locate(target)
            aliases = [
                other
                for other in inputs
                if access.locate(other) is storage and other._layout.intersects(target._layout)
            ]
            if len(aliases) + (storage in captured) > 1:
                raise RuntimeError(
                    f"{self._name}: the graph writes to a tensor of shape {tuple(target.shape)} that "
                    "overlaps another input or a captured tensor. Pass a clone, or use jt.jit."
                )


def make_fx(func: Callable[..., Any]) -> Callable[..., Graph]:
    """Return a function that traces `func` on example arguments, and gives a `Graph`.

    The graph shows the operators as they were called. If `func` uses `functionalize` or another
    transform, it shows pure operators instead, with one final `copy_` for each mutated input.
    Tracing changes no tensor, and uses only shapes and types: a Python branch on the contents of
    an argument or a captured tensor raises.
    """

    @api_boundary
    def trace(*args: Any, **kwargs: Any) -> Graph:
        return Graph(func, args, kwargs)

    return trace
