"""What both layouts share, and how an operator call reaches its handler."""

from __future__ import annotations

import functools
import inspect
from collections.abc import Callable, Sequence
from typing import Any, ClassVar, NamedTuple, NoReturn, TypeVar

from jtransforms.base.dtypes import DType
from jtransforms.base.types import Shape, Size, Value
from jtransforms.dispatch.operator import Operator, operator_of
from jtransforms.dispatch.tags import LIKE, POINTWISE, REDUCTION, Tags
from jtransforms.nested.tables import Table
from jtransforms.tensors import devices, trees
from jtransforms.tensors.tensor import Tensor


class Unpacked(NotImplementedError):
    """A call has no packed form. It reaches the user if no loop over the components can stand in."""


class Call:
    """One call of an operator that has a nested tensor among its arguments."""

    def __init__(self, op: Operator, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        self.op, self.args, self.kwargs = op, args, kwargs
        #: For messages.
        self.name = op.name.rpartition(".")[2]

    @functools.cached_property
    def _bound(self) -> inspect.BoundArguments:
        return self.op.signature.declared.bind(*self.args, **self.kwargs)

    @functools.cached_property
    def _flat(self) -> tuple[list[Any], trees.Structure]:
        return trees.flatten((self.args, self.kwargs))

    def __getitem__(self, name: str) -> Any:
        """Return an argument, its default, or `None` if there is no such parameter."""
        parameter = self._bound.signature.parameters.get(name)
        has_default = parameter is not None and parameter.default is not parameter.empty
        return self._bound.arguments.get(
            name, parameter.default if parameter and has_default else None
        )

    @property
    def input(self) -> Any:
        """The first argument."""
        return self.args[0] if self.args else next(iter(self._bound.arguments.values()))

    def but(self, *input: Any, **changes: Any) -> Call:
        """Return the call with another first argument, or with other arguments replaced by name."""
        signature = self._bound.signature
        arguments: Any = {**self._bound.arguments, **changes}
        arguments.update(zip(signature.parameters, input, strict=False))
        bound = inspect.BoundArguments(signature, arguments)
        return Call(self.op, bound.args, bound.kwargs)

    def tensors(self) -> list[Tensor]:
        """Return the tensors among the arguments, in order."""
        return [leaf for leaf in self._flat[0] if isinstance(leaf, Tensor)]

    def nested(self) -> list[Any]:
        """Return the nested tensors among the arguments, in order."""
        return [tensor for tensor in self.tensors() if isinstance(tensor, NestedTensor)]

    def converted(self, convert: Callable[[Any], Any]) -> Call:
        """Return the call with each tensor replaced, in order."""
        leaves = [convert(leaf) if isinstance(leaf, Tensor) else leaf for leaf in self._flat[0]]
        return Call(self.op, *trees.unflatten(self._flat[1], leaves))

    def run(self) -> Any:
        """Run the operator on tensors that are not nested."""
        return self.op.run(self.args, dict(self.kwargs))

    def refuse(self, detail: str = "") -> NoReturn:
        """Raise the error for a call that nested tensors do not support."""
        shapes = " and ".join(tensor._describe() for tensor in self.nested())
        raise Unpacked(
            f"{self.name}{detail and ' '}{detail} is not supported for a nested tensor of shape "
            f"{shapes}. Write it for one component, and run that with jt.vmap(function)(nested); or "
            "convert the tensor with to_padded_tensor or unbind."
        )


def each_result(convert: Callable[[Tensor], Any], result: Any) -> Any:
    """Convert an operator's result, or each of them, keeping the kind of tuple."""
    if isinstance(result, Tensor):
        return convert(result)
    return getattr(result, "_make", type(result))(map(convert, result))


H = TypeVar("H", bound=Callable[..., Any])


class _Handler(NamedTuple):
    run: Callable[[Call], Any]
    takes_turned: bool


_HANDLERS: dict[Operator | Tags, _Handler] = {}


def handles(*operators: Any, takes_turned: bool = False, **traits: Any) -> Callable[[H], H]:
    """Register `handler(call, **traits)` for some functions, methods and properties.

    A tag among them stands for those of its operators that have no handler of their own.
    """

    def register(handler: H) -> H:
        for each in operators:
            key = each if type(each) is tuple else operator_of(getattr(each, "fget", each))
            _HANDLERS[key] = _Handler(functools.partial(handler, **traits), takes_turned)
        return handler

    return register


def _handler_for(op: Operator) -> _Handler | None:
    tagged = (_HANDLERS[tags] for tags in (POINTWISE, LIKE, REDUCTION) if op.tags.issuperset(tags))
    return _HANDLERS.get(op) or next(tagged, None)


class NestedTensor(Tensor):
    """A batch of tensors that differ in size, packed into one buffer.

    Make one with `jt.nested.nested_tensor` or another constructor of `jt.nested`.
    """

    __slots__ = ("_buffer",)

    _kind: ClassVar[devices.layout]
    #: An ordinary tensor, which all components are views of.
    _buffer: Tensor

    @classmethod
    def _intercept(cls, op: Operator, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        call, handler = Call(op, args, kwargs), _handler_for(op)
        if not all(type(x) is Tensor or isinstance(x, NestedTensor) for x in call.tensors()):
            return NotImplemented
        is_turned = any(type(x) is Turned for x in call.nested())
        try:
            if handler is None or (is_turned and not handler.takes_turned):
                call.refuse()
            return handler.run(call)
        except Unpacked:
            if (result := cls._loop(call)) is NotImplemented:
                raise
            return result

    @staticmethod
    def _loop(call: Call) -> Any:
        """See `looping.each_component`."""

    def __getattr__(self, name: str) -> Any:
        # Whatever needs a dense tensor's shape or storage ends up here: those slots stay empty.
        if name in Tensor.__slots__:
            raise NotImplementedError(
                f"this needs a dense tensor, not a nested one of shape {self._describe()}. Run it on "
                "each component with jt.vmap(function)(nested), or convert the tensor with "
                "to_padded_tensor, values or unbind."
            )
        raise AttributeError(f"'NestedTensor' object has no attribute {name!r}")

    @property
    def dtype(self) -> DType:
        """The type of the elements."""
        return self._buffer.dtype

    @property
    def is_nested(self) -> bool:
        """True."""
        return True

    def stride(self, dim: Any = None) -> Any:
        """Raise: each component has strides of its own."""
        raise RuntimeError(
            f"a nested tensor of shape {self._describe()} has no strides. Ask one of its components."
        )

    def to_padded_tensor(self, padding: float, output_size: Sequence[int] | None = None) -> Tensor:
        """Return a dense copy, with `padding` after the end of each component."""
        raise NotImplementedError

    def __repr__(self) -> str:
        head = f"size={self._describe()}, layout={self._kind}"
        if not self._is_printable():
            return f"nested_tensor(<traced>, {head}, dtype={self.dtype})"
        count = len(self)
        shown = range(count) if count <= 8 else (0, 1, 2, None, -3, -2, -1)
        lines = ["..." if i is None else repr(self._component(i % count)) for i in shown]
        body = "".join("\n  " + line.replace("\n", "\n  ") + "," for line in lines)
        return f"nested_tensor([{body}{body and chr(10)}], {head})"

    def __format__(self, format_spec: str) -> str:
        return format(repr(self), format_spec)

    def _describe(self) -> str:
        """Show the shape, with `*` for a ragged dimension."""
        return f"({', '.join('*' if n is None else str(n) for n in self._regular_sizes())})"

    def _is_printable(self) -> bool:
        return True

    def _regular_sizes(self) -> tuple[int | None, ...]:
        """Return the size of each dimension, or `None` for a ragged one."""
        raise NotImplementedError

    def _with(self, buffer: Tensor) -> Any:
        """Return the same components of another buffer."""
        raise NotImplementedError

    def _fit(self, name: str, other: NestedTensor) -> Tensor:
        """Return the elements of a tensor with equal sizes, placed as in this one's buffer."""
        raise NotImplementedError

    def _component(self, position: int) -> Tensor:
        """Return a view of one component."""
        raise NotImplementedError

    def _shapes(self, action: str) -> Table:
        """Return the shapes of the components, one a row."""
        raise NotImplementedError

    def _places(self, action: str) -> Callable[[Table, Shape], Value]:
        """Return a function that finds components of one shape, for `_take` and `_put`."""
        raise NotImplementedError

    def _take(self, places: Value) -> Tensor:
        """Return a copy of some components, stacked."""
        raise NotImplementedError

    def _put(self, places: Value, stacked: Tensor) -> None:
        """Write back what `_take` gave."""
        raise NotImplementedError

    def _open(self) -> tuple[Tensor, Any]:
        return self._buffer, _Shell(self)


class Turned(NestedTensor):
    """A view of a nested tensor with the batch as a later dimension, as layers without `batch_first` take."""

    __slots__ = ("_batch", "_inner")

    def __init__(self, inner: NestedTensor, batch: int) -> None:
        self._inner, self._batch, self._buffer = inner, batch, inner._buffer

    def _moved(self, items: Sequence[Any]) -> tuple[Any, ...]:
        """Move the entry for the batch from the front to its place."""
        return (*items[1 : self._batch + 1], items[0], *items[self._batch + 1 :])

    @property
    def ndim(self) -> int:
        """The number of dimensions, the batch included."""
        return self._inner.ndim

    @property
    def shape(self) -> Size:
        """The size of each dimension."""
        return Size(self._moved(self._inner.shape))

    def size(self, dim: Any = None) -> Any:
        """Return the shape, or the size of one dimension."""
        return self.shape if dim is None else self._inner.size(self._moved(range(self.ndim))[dim])

    def __repr__(self) -> str:
        return f"{self._inner!r}.movedim(0, {self._batch})"

    def _regular_sizes(self) -> tuple[int | None, ...]:
        return self._moved(self._inner._regular_sizes())

    def _with(self, buffer: Tensor) -> Any:
        return Turned(self._inner._with(buffer), self._batch)

    def _fit(self, name: str, other: Any) -> Tensor:
        return self._inner._fit(name, other.movedim(self._batch, 0))

    def _parts(self) -> tuple[Any, Any]:
        parts, rest = self._inner._parts()
        return parts, (type(self._inner), rest, self._batch)

    @classmethod
    def _from_parts(cls, parts: Any, rest: Any) -> Tensor:
        return cls(rest[0]._from_parts(parts, rest[1]), rest[2])

    def _map(self, name: str, *_: Any) -> NoReturn:
        raise ValueError(
            f"{name}: move the batch of a nested tensor of shape {self._describe()} to the front"
        )


class _Shell:
    """What a derivative with respect to a nested tensor, or of one, has in common with it."""

    def __init__(self, like: NestedTensor) -> None:
        self.like = like

    def unflatten(self, children: Sequence[Any]) -> Any:
        (buffer,) = children
        if not isinstance(buffer, Tensor):
            return None if buffer is None else f"<nested tensor of shape {self.like._describe()}>"
        if type(buffer) is not Tensor or buffer.shape != self.like._buffer.shape:
            raise NotImplementedError(
                f"a Jacobian that involves a nested tensor of shape {self.like._describe()} has no "
                "layout. Use vjp or jvp, or differentiate its values() or its padded form."
            )
        return self.like._with(buffer)

    def fit(self, other: Any) -> Tensor:
        if type(other) is not type(self.like):
            raise RuntimeError(
                f"a tangent or cotangent of a nested tensor of shape {self.like._describe()} must be "
                f"nested too, with the layout {self.like._kind}. Start from jt.ones_like(nested)."
            )
        return self.like._fit("a tangent or cotangent", other)
