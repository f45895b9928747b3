"""One definition of an operator gives its function, method, `op_`, `out=` and dunder forms."""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any, ParamSpec, TypeAlias, TypeVar, cast

import numpy as np

from jtransforms.base import dtypes
from jtransforms.base.atomic import lock
from jtransforms.base.promotion import can_cast
from jtransforms.base.types import NUMBER_TYPES, Number, Size
from jtransforms.core.errors import recover, trim_traceback, warn
from jtransforms.core.state import is_watched, snapshot, state, unwatched
from jtransforms.dispatch.apply import Update
from jtransforms.dispatch.arguments import Signature, subclasses_among
from jtransforms.dispatch.feeding import without_symbols
from jtransforms.dispatch.placing import placed_call
from jtransforms.dispatch.repeating import Repeats, can_repeat
from jtransforms.dispatch.tags import HOST, METADATA, MOVING, Tags
from jtransforms.tensors import access, trees, viewing, writing
from jtransforms.tensors.convert import as_array_like
from jtransforms.tensors.extents import Length
from jtransforms.tensors.methods import Methods
from jtransforms.tensors.storage import all_or_none
from jtransforms.tensors.tensor import Tensor
from jtransforms.xla.placement import has_many_places

P = ParamSpec("P")
F = TypeVar("F", bound=Callable[..., Any])

Operand: TypeAlias = Tensor | Number
#: A parameter that PyTorch reads as a number, such as `alpha`. A batched or traced one stays 0-d.
Factor: TypeAlias = Tensor | Number
#: A size that may be data. A Python integer that changes is compiled for, not made an input.
DataSize: TypeAlias = Tensor | int


@dataclass(eq=False)
class Operator:
    """What subclasses of `Tensor` and graph recorders are told about the operator being called."""

    #: As users spell it, such as `add`, `add_`, `linalg.inv` or `__getitem__`.
    name: str
    #: The definition, for dense tensors. It converts nothing.
    function: Callable[..., Any]
    #: See `tags`.
    tags: frozenset[str] = frozenset()
    #: For an `op_` form, the operator that it writes the result of.
    out_of_place: Operator | None = None
    #: And for that operator, its `op_` form.
    in_place: Operator | None = field(default=None, init=False)
    #: The public function.
    call: Callable[..., Any] = field(init=False)

    def __post_init__(self) -> None:
        self.signature: Signature = Signature(self.function)
        self.call = _entry_point(self)
        if OPERATORS.setdefault(self.name, self) is not self:
            raise ValueError(f"there is already an operator called {self.name}")

    def dispatch(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        """Convert the arguments, and let a recorder or a subclass of `Tensor` take the call."""
        # `np.max(x, axis=0)` calls the method in this way, and means the values without indices.
        is_numpy = "axis" in kwargs and kwargs.get("out", ...) is None
        args, kwargs = self.signature.convert(args, kwargs)
        if state.recorder is not None:
            return state.recorder.record(self, args, kwargs)
        result = self.run(args, kwargs)
        return result[0] if is_numpy and isinstance(result, tuple) else result

    def run(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        """Compute the result, from converted arguments."""
        if "out" in kwargs and "out" not in self.signature.by_name:
            out = kwargs.pop("out")
            takes_dtype = "factory" in self.tags and "dtype" in self.signature.by_name
            if takes_dtype and isinstance(out, Tensor) and kwargs.get("dtype") is None:
                kwargs["dtype"] = out.dtype
            result = self.run(args, kwargs)
            return result if out is None else _write_out(self.name, result, out)
        if kwargs.get("requires_grad") and "inplace" not in self.tags:
            return self.run(args, kwargs | {"requires_grad": False}).requires_grad_()
        subclasses = subclasses_among((*args, *kwargs.values()))
        for subclass in subclasses:
            if (result := subclass._intercept(self, args, kwargs)) is not NotImplemented:
                return result
        if subclasses:
            raise NotImplementedError(f"{self.name} does not support {subclasses[0].__name__}")
        return self.function(*args, **kwargs)


#: Every operator, by name.
OPERATORS: dict[str, Operator] = {}
#: Every method and property that operators have added to `Tensor`, by name.
METHODS: dict[str, Any] = {}


_SIZES = frozenset({tuple, list, Size})


def _entry_point(op: Operator) -> Callable[..., Any]:
    function, ready = op.function, op.signature.ready
    repeats = Repeats(op.dispatch, op.tags) if can_repeat(op.tags) else None
    is_placed = op.tags.isdisjoint((*HOST, *METADATA, *MOVING, "attribute"))

    # These only read, and would hold up other threads while they wait for the device.
    guard = lock if op.tags.isdisjoint(HOST) else contextlib.nullcontext()

    @functools.wraps(function)
    def call(*args: Any, **kwargs: Any) -> Any:
        if repeats and not (is_placed and has_many_places() and state.operator is None):
            result = repeats.call(args, kwargs, dtypes.default.dtype, state.grad_enabled)
            if result is not NotImplemented:
                return result
        before = snapshot()
        try:
            with guard:
                if state.script is not None:
                    args, kwargs = without_symbols(op.signature, op.tags, args, kwargs)
                    if is_watched() and not any(map(callable, (*args, *kwargs.values()))):
                        return unwatched(functools.partial(call, *args, **kwargs))
                if state.detector is not None and state.detector.running is None:
                    return state.detector.run(op, args, kwargs)
                if is_placed and has_many_places() and state.operator is None:
                    return placed_call(op, call, args, kwargs)
                if state.autocast is not None:
                    return state.autocast.run(op, args, kwargs)
                if not kwargs and state.recorder is None:
                    for argument, types in zip(args, ready, strict=False):
                        kind = type(argument)
                        if kind not in types or (kind in _SIZES and Length in map(type, argument)):
                            break
                    else:
                        return function(*args)
                return op.dispatch(args, kwargs)
        except BaseException as error:
            recover(error, before)
            raise

    call.__name__ = call.__qualname__ = op.name.rpartition(".")[2]
    call.operator = op  # type: ignore[attr-defined]
    return call


def operator_of(function: Callable[..., Any]) -> Operator:
    """Return the operator behind a public function."""
    return cast(Operator, function.operator)  # type: ignore[attr-defined]


def attach(name: str, member: Any) -> None:
    """Add a method or a property to `Tensor`."""
    if METHODS.setdefault(name, member) is not member or name in vars(Tensor):
        raise ValueError(f"Tensor already has a member called {name}")
    setattr(Methods, name, member)


def _check_cast(name: str, result: Tensor, target: Tensor) -> None:
    if not can_cast(result.dtype, target.dtype):
        raise RuntimeError(
            f"{name}: result type {result.dtype} can't be cast to the desired output type "
            f"{target.dtype}. Use the out-of-place operator, or convert the tensor first."
        )


def _write_out(name: str, result: Any, out: Any) -> Any:
    results, targets = ([result], [out]) if isinstance(result, Tensor) else (result, out)
    is_sequence = isinstance(targets, (list, tuple)) and len(targets) == len(results)
    if not is_sequence or not all(isinstance(target, Tensor) for target in targets):
        raise TypeError(f"{name}: out= needs one jtransforms.Tensor for each result")
    for value, target in zip(results, targets, strict=True):
        _check_cast(name, value, target)
        if type(target) is Tensor and target.shape == value.shape:
            writing.check_write(target, name)

    def fill() -> None:
        for value, target in zip(results, targets, strict=True):
            if type(target) is Tensor and target.shape != value.shape:
                if 0 not in target.shape:
                    warn(f"{name}: out= is resized to {tuple(value.shape)}")
                value = value.clone()  # it may be a view of the target
                viewing.resize(name, target, tuple(value.shape))
            target.copy_(value)

    if isinstance(result, Tensor):
        fill()
        return out
    all_or_none(map(access.locate, trees.dense_tensors(targets)), fill)
    return result._make(out) if hasattr(result, "_make") else tuple(out)


def _in_place_form(op: Operator) -> Operator:
    name, function = f"{op.name}_", op.function
    plan = getattr(function, "plan", function)

    @functools.wraps(function)
    def in_place(input: Tensor, *args: Any, **kwargs: Any) -> Tensor:
        result = plan(input, *args, **kwargs)
        if "view" in op.tags:
            return viewing.rebind(name, input, result)
        if isinstance(result, Update):
            if result.target is input:
                result.commit(name)
                return input
            result = result.compute()
        _check_cast(name, result, input)
        if result._layout.shape != input._layout.shape:
            raise RuntimeError(
                f"{name}: the result has shape {result._layout.shape}, which doesn't match the "
                f"shape {input._layout.shape} of the tensor. Use {op.name} instead."
            )
        is_new = result._storage.owned and not result._chain and result is not input
        writing.write(input, access.read(result), name, is_new=is_new)
        return input

    in_place.__doc__ = f"The in-place form of `{op.name}`."
    return Operator(name, in_place, op.tags | {"inplace"}, op)


def _is_operand(other: Any) -> bool:
    plain = (Tensor, *NUMBER_TYPES, np.ndarray, np.generic)
    return isinstance(other, plain) or as_array_like(other) is not NotImplemented


def _binary_dunder(call: Callable[..., Any], *, reflected: bool = False) -> Callable[..., Any]:
    def method(self: Tensor, other: Operand) -> Tensor:
        if type(other) is not Tensor and not _is_operand(other):
            return cast(Tensor, NotImplemented)
        try:
            result: Tensor = call(other, self) if reflected else call(self, other)
        except Exception as error:
            trim_traceback(error)
            raise
        return result

    if not reflected:
        method.operator = operator_of(call)  # type: ignore[attr-defined]
    return method


_UNARY_DUNDERS = ("neg", "pos", "abs", "invert")
_COMPARISONS = ("eq", "ne", "lt", "le", "gt", "ge")


def _attach_dunders(dunder: str, op: Operator, in_place: Operator | None) -> None:
    if dunder in _UNARY_DUNDERS:
        attach(f"__{dunder}__", op.call)
        return
    attach(f"__{dunder}__", _binary_dunder(op.call))
    if dunder not in _COMPARISONS:
        attach(f"__r{dunder}__", _binary_dunder(op.call, reflected=True))
        if in_place is not None:
            attach(f"__i{dunder}__", _binary_dunder(in_place.call))


def operator(
    *,
    name: str | None = None,
    namespace: str = "",
    method: bool | None = None,
    inplace: bool = False,
    dunder: str | None = None,
    tags: Tags = (),
) -> Callable[[F], F]:
    """Make a function of tensors a public operator.

    Arguments are converted as their annotations ask: `Tensor` takes any array, list or number;
    `Operand` keeps numbers; `Sequence[Tensor]`, `DType`, `int`, `float` and `Dims` convert too.
    `out=`, `axis=` and `keepdims=` are accepted.

    Args:
        name: The public name, if it is not the function's.
        namespace: Such as `linalg` or `nn.functional`.
        method: Whether `Tensor` gets a method. By default, only outside a namespace.
        inplace: Whether there is an `op_` form. That of a view changes the tensor's metadata.
        dunder: Such as `add`, for `__add__`, `__radd__` and, with `inplace`, `__iadd__`.
        tags: What kind of operator this is. See `tags`.
    """

    def declare(function: F) -> F:
        short = name or function.__name__
        op = Operator(f"{namespace}.{short}" if namespace else short, function, frozenset(tags))
        in_place = op.in_place = _in_place_form(op) if inplace else None
        if not namespace if method is None else method:
            attach(short, op.call)
            if in_place is not None:
                attach(f"{short}_", in_place.call)
        if dunder is not None:
            _attach_dunders(dunder, op, in_place)
        return cast(F, op.call)

    return declare


def updating(plan: Callable[P, Update | Tensor]) -> Callable[P, Tensor]:
    """Let an operator's definition return an `Update`. Apply it beneath `@operator`."""

    @functools.wraps(plan)
    def compute(*args: P.args, **kwargs: P.kwargs) -> Tensor:
        result = plan(*args, **kwargs)
        return result.compute() if isinstance(result, Update) else result

    compute.plan = plan  # type: ignore[attr-defined]
    return compute


def in_place_of(function: F) -> F:
    """Return the `op_` form of an operator that was declared with `inplace=True`."""
    in_place = operator_of(function).in_place
    assert in_place is not None
    return cast(F, in_place.call)


def alias(function: F, name: str) -> F:
    """Give an operator's method, and its `op_` method, a second name."""
    attach(name, function)
    if (in_place := operator_of(function).in_place) is not None:
        attach(f"{name}_", in_place.call)
    return function


def attribute(name: str, setter: Callable[[Tensor, Any], None] | None = None) -> Callable[[F], F]:
    """Make a function of one tensor a property of `Tensor`."""

    def declare(function: F) -> F:
        call = Operator(f"Tensor.{name}", function, frozenset({"attribute"})).call
        attach(name, property(call, setter, doc=function.__doc__))
        return cast(F, call)

    return declare
