"""Takes the tensors and the run-time sizes out of a call's arguments."""

from __future__ import annotations

from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from jtransforms.base import dtypes
from jtransforms.core.autodiff import TensorWrapper
from jtransforms.core.primitive import wrappers
from jtransforms.core.state import settings
from jtransforms.dispatch.operator import Operator
from jtransforms.dispatch.tags import SUBSCRIPT, TAKES_NUMBERS
from jtransforms.padded.tracing import Form, Input, Product
from jtransforms.tensors import access, convert, symbols
from jtransforms.tensors.extents import Count, Extent, Length
from jtransforms.tensors.layout import memory_order
from jtransforms.tensors.padded import parts_of
from jtransforms.tensors.tensor import Tensor, handle


class Place(NamedTuple):
    """Stands for one of a call's tensors."""

    position: int


def mapped(thing: Any, convert: Callable[[Any], Any]) -> Any:
    """Convert all that tuples, lists, dicts and slices hold."""
    if type(thing) is slice:
        return slice(*mapped((thing.start, thing.stop, thing.step), convert))
    if type(thing) is dict:
        return {key: mapped(item, convert) for key, item in thing.items()}
    if isinstance(thing, (tuple, list)) and type(thing) not in (Place, Product):
        items = [mapped(item, convert) for item in thing]
        return items if isinstance(thing, list) else tuple(items)
    return convert(thing)


@dataclass(frozen=True)
class Arguments:
    """A call's arguments, with a `Place` for each tensor and a `Product` for each run-time size."""

    tree: Any = field(compare=False)
    #: Tells 1 from 1.0, and 0.0 from -0.0.
    text: str

    def filled(self, tensors: Sequence[Tensor], size_of: Callable[[Product], Any]) -> Any:
        def fill(leaf: Any) -> Any:
            if type(leaf) is Place:
                return tensors[leaf.position]
            return size_of(leaf) if type(leaf) is Product else leaf

        return mapped(self.tree, fill)


def plain_number(length: Tensor) -> Tensor:
    """Return a `Length` as an ordinary 0-d tensor, which promotes as a Python number does."""
    return handle(length._storage, length._layout)


class Call:
    """One call of an operator that has run-time sizes among its arguments."""

    def __init__(self, op: Operator, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        self.op, self.args, self.kwargs = op, args, kwargs
        self.tensors: list[Tensor] = []
        self.counts: list[Count] = []
        self._positions: dict[Hashable, int] = {}
        self.generator = kwargs.get("generator")
        #: Whether an argument is a function, which may do anything.
        self.is_opaque = False
        tree = (
            [self._argument(x, place) for place, x in enumerate(args)],
            {name: self._argument(x, name) for name, x in kwargs.items() if name != "generator"},
        )
        inputs = tuple(map(self._input, self.tensors))
        self.form = Form(op, Arguments(tree, repr(tree)), inputs, settings()[2:])

    def takes_tensors(self, place: int | str) -> bool:
        """Return whether a `Length` stands for data in an argument, and not for a size."""
        parameter = self.op.signature.parameter(place)
        takes_any = parameter.takes_tensors and not self.op.tags.isdisjoint(
            SUBSCRIPT + TAKES_NUMBERS
        )
        return parameter.is_data or takes_any

    def _argument(self, argument: Any, place: int | str) -> Any:
        takes_tensors = self.takes_tensors(place)

        def leaf(thing: Any) -> Any:
            if type(thing) is Length and not takes_tensors:
                extent = thing._extent
                return thing._known(self.op.name) if extent is None else self._product(extent)
            if type(thing) is float and takes_tensors and "arithmetic" in self.op.tags:
                # As an operand, a number that changes compiles nothing more.
                thing = Length(convert.to_value(thing, dtypes.float64))
            thing = plain_number(thing) if type(thing) is Length else symbols.pinned(thing)
            if (tensor := convert.as_array_like(thing)) is NotImplemented:
                self.is_opaque |= callable(thing) and not isinstance(thing, (type, dtypes.DType))
                return thing
            if not any(tensor is x for x in self.tensors):
                self.tensors.append(tensor)
            return Place(next(i for i, x in enumerate(self.tensors) if x is tensor))

        return mapped(argument, leaf)

    def _product(self, extent: Extent) -> Product:
        for count in extent.counts:
            if self._positions.setdefault(count.identity, len(self.counts)) == len(self.counts):
                self.counts.append(count)
        return Product(extent.factor, tuple(self._positions[n.identity] for n in extent.counts))

    def _input(self, tensor: Tensor) -> Input:
        full, extents = parts_of(tensor)
        layout = full._layout
        sizes = tuple(
            Product(size) if extent is None else self._product(extent)
            for size, extent in zip(layout.shape, extents, strict=True)
        )
        order = tuple(range(full.ndim)) if layout.is_contiguous else memory_order(layout.strides)
        whole = access.through(full._gate, access.contents(access.locate(full)))
        levels = [x.level for x in wrappers(whole) if isinstance(x, TensorWrapper)]
        levels += [full._gate.leaf.level] if full._gate and full._gate.leaf else []
        modes = frozenset("grad" if x.has_tape else "jvp" for x in levels if x.records)
        return Input(sizes, layout.dtype.dtype, order, access.locate(full).is_number, modes)

    def extent(self, size: Product) -> Extent | None:
        """Undo `_product`. A fixed size has none."""
        return (
            Extent(tuple(self.counts[i] for i in size.counts), size.factor) if size.counts else None
        )

    def on_whole_room(self) -> Any:
        """Run the operator on the padded tensors as they are, with capacities for sizes."""
        capacities = [count.capacity for count in self.counts]
        fulls = [parts_of(tensor)[0] for tensor in self.tensors]
        args, kwargs = self.form.arguments.filled(fulls, lambda size: size.given(capacities))
        return self.op.function(*args, **kwargs)
