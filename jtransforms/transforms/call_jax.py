"""`call_jax`: any JAX function as one operation under our transforms.

Each level is answered with the matching JAX transform of the function. Nothing is compiled or
cached here, so a closure is read afresh on every call, and its own `jax.jit`s keep their caches.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import jax
import numpy as np

from jtransforms.base import dtypes
from jtransforms.base.subsets import Mask, chosen, merged, spread
from jtransforms.base.types import Spec, Value
from jtransforms.core import checks, history, provenance, values
from jtransforms.core.errors import api_boundary
from jtransforms.core.grad_mode import grad_mode
from jtransforms.core.primitive import (
    Wrapper,
    has_derivative,
    is_concrete,
    shed,
    top_level,
    unshared,
)
from jtransforms.core.state import Level
from jtransforms.core.tape import Node
from jtransforms.tensors import access, convert, trees
from jtransforms.tensors.devices import at_home, home_of
from jtransforms.tensors.pytree import LiveLeaf
from jtransforms.tensors.tensor import Tensor, wrap
from jtransforms.xla.meshes import varying_alike

#: A JAX function from a list of arrays to a list of arrays.
Flat = Callable[[Sequence[Value]], Sequence[Value]]


def _bind(function: Flat, operands: Sequence[Value]) -> list[Value]:
    """Run a JAX function on values, through every live level among them."""
    operands = [shed(operand) for operand in operands]
    level = top_level(tuple(operands))
    if level is not None:
        parts, tags = zip(*map(level.split, operands), strict=True)
        inner = [first for first, *_ in parts]
        if level.has_tape:
            return _recorded(level, function, inner, tags)
        if any(tag is not None for tag in tags):
            return _mapped(level, function, inner, tags)
        return _pushed(level, function, inner, [next(iter(rest), None) for _, *rest in parts])
    # The function may use our operators, and `no_grad` must not hide them from `jax.jvp`.
    with grad_mode(True, floor=0):
        outputs = function(operands)
    again = jax.enable_x64(jax.enable_x64.value)(lambda *arrays: function(arrays))
    provenance.note(again, tuple(operands), outputs, is_fixed=False)
    # It may still be reading a NumPy array that it closes over, and that the caller will refill.
    jax.block_until_ready(list(filter(is_concrete, outputs)))
    return list(map(history.copy_of, outputs))


def _mapped(level: Level, function: Flat, inner: Sequence[Value], bdims: Any) -> list[Value]:
    mask = [bdim is not None for bdim in bdims]
    differs: list[bool] = []

    def batched(arrays: Sequence[Value]) -> list[Value]:
        outputs: list[Value] = []

        def example(*examples: Value) -> Sequence[Value]:
            outputs[:] = function(merged(arrays, mask, examples))
            # Whatever is no tracer of this `jax.vmap` is shared. Returning it would repeat it,
            # and the weights among a model's residuals would be copied for each example.
            differs[:] = [
                type(output) is type(examples[0]) and not any(output is array for array in arrays)
                for output in outputs
            ]
            return chosen(outputs, differs)

        stacked = jax.vmap(example, chosen(bdims, mask))(*chosen(arrays, mask))
        return merged(outputs, differs, stacked)

    results = _bind(batched, inner)
    return [level.join([y], 0) if flag else y for y, flag in zip(results, differs, strict=True)]


def _pushed(level: Level, function: Flat, inner: Sequence[Value], tangents: Any) -> list[Value]:
    mask, count = [tangent is not None for tangent in tangents], len(inner)
    inexact: list[bool] = []

    def with_tangents(arrays: Sequence[Value]) -> list[Value]:
        primals = arrays[:count]
        outputs, pushed = jax.jvp(
            lambda varied: function(merged(primals, mask, varied)),
            (chosen(primals, mask),),
            (tuple(arrays[count:]),),
        )
        inexact[:] = map(has_derivative, outputs)
        return [*outputs, *chosen(pushed, inexact)]

    homes = map(home_of, chosen(inner, mask))
    results = _bind(with_tangents, [*inner, *map(at_home, chosen(tangents, mask), homes)])
    pairs = zip(results, spread(results[len(inexact) :], inexact), strict=False)
    return [y if pushed is None else level.join([y, pushed], None) for y, pushed in pairs]


@dataclass(slots=True)
class _Pullback:
    """JAX's backward function for one call, with its arrays taken out: they are the node's."""

    wanted: Mask
    #: `None` for an output that has no derivative.
    specs: list[Spec | None]
    structure: Any
    #: The leaves of the backward function, with `None` for each array.
    constants: list[Any]
    #: Each output's sharding. Along Explicit mesh axes, JAX needs the same of its cotangent.
    homes: Sequence[Any] = ()
    #: Whether the call ran in JAX's 64-bit mode.
    is_wide: bool = False

    def __call__(self, saved: tuple[Value, ...], cotangents: Sequence[Value]) -> list[Value]:
        given = [
            at_home(values.zeros_like(spec) if cotangent is None else cotangent, home)
            for spec, cotangent, home in zip(self.specs, cotangents, self.homes, strict=True)
            if spec is not None
        ]

        def pull(arrays: Sequence[Value]) -> list[Value]:
            leaves = merged(self.constants, [leaf is None for leaf in self.constants], arrays)
            # PyTorch's complex gradients are the conjugates of JAX's.
            seeds = [cotangent.conj() for cotangent in arrays[len(saved) :]]
            (gradients,) = self.structure.unflatten(leaves)(seeds)
            return [convert.from_jax(jax.numpy.conj(gradient)) for gradient in gradients]

        with jax.enable_x64(self.is_wide):
            return spread(_bind(pull, [*saved, *given]), self.wanted)


def _recorded(level: Any, function: Flat, inner: Sequence[Value], edges: Any) -> list[Value]:
    if not level.records:
        return _bind(function, inner)
    pullback = _Pullback(tuple(edge is not None for edge in edges), [], None, [])
    pullback.is_wide = jax.enable_x64.value

    def with_residuals(given: Sequence[Value]) -> list[Value]:
        (arrays,) = varying_alike(given)

        def split(varied: Sequence[Value]) -> tuple[list[Value], Sequence[Value]]:
            outputs = function(merged(arrays, pullback.wanted, varied))
            return list(filter(has_derivative, outputs)), outputs

        _, pull, outputs = jax.vjp(split, chosen(arrays, pullback.wanted), has_aux=True)
        leaves, pullback.structure = jax.tree.flatten(pull)
        pullback.constants = [None if isinstance(leaf, jax.Array) else leaf for leaf in leaves]
        pullback.specs = [Spec(y.shape, y.dtype) if has_derivative(y) else None for y in outputs]
        return [*outputs, *(leaf for leaf in leaves if isinstance(leaf, jax.Array))]

    results = _bind(with_residuals, inner)
    count = len(pullback.specs)
    pullback.homes = list(map(home_of, results[:count]))
    node = Node(pullback, tuple(results[count:]), edges, count)
    return list(level.track(tuple(results[:count]), node))


def _returned(leaf: Any) -> Any:
    """Return a leaf of the function's result as a JAX array, if it is any kind of array."""
    if type(leaf) is LiveLeaf or (type(leaf) is Tensor and isinstance(access.read(leaf), Wrapper)):
        raise TypeError(
            f"call_jax: a result of shape {tuple(leaf.shape)} comes from a captured tensor that vmap, "
            "grad or jvp is tracking. Pass that tensor as an argument: jt.call_jax(fn, tensor)."
        )
    if isinstance(leaf, (jax.Array, np.ndarray)) and not dtypes.is_supported(leaf.dtype):
        return leaf
    return convert.to_value(leaf) if isinstance(leaf, (Tensor, jax.Array, np.ndarray)) else leaf


def _as_tensor(value: Value) -> Any:
    if dtypes.is_supported(value.dtype):
        return wrap(
            jax.block_until_ready(unshared(value)) if is_concrete(value) else unshared(value)
        )
    if isinstance(value, Wrapper):
        raise TypeError(
            f"call_jax: a result of type {value.dtype} differs between the examples of a vmap, and "
            "no tensor can hold it. Convert it first; for a PRNG key, use jax.random.key_data."
        )
    return value


def _in_32_bits(value: Value) -> Value:
    """Narrow integers for JAX's default mode, which would wrap those that do not fit."""
    if not dtypes.is_64_bit(value.dtype):
        return value
    narrow = np.dtype(f"{value.dtype.kind}4")
    checks.check(
        value,
        _Overflows(narrow),
        OverflowError,
        f"call_jax: {{}} does not fit in {narrow}, the widest such type that JAX has by default. "
        "Make the call under `with jax.enable_x64(True):`.",
    )
    return values.cast(value, narrow)


@dataclass(frozen=True)
class _Overflows:
    dtype: np.dtype[Any]

    def __call__(self, x: Any) -> Any:
        return x.astype(self.dtype).astype(x.dtype) != x


@api_boundary
def call_jax(fn: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    """Call a JAX function on tensors, as one operation that all our transforms understand.

    Tensors anywhere in the arguments' pytrees reach `fn` as `jax.Array`s, and other leaves as they
    are. Arrays in its result come back as tensors, apart from PRNG keys. A tensor that a transform
    is tracking must be an argument, not captured by `fn`.

    With a float64 or complex128 tensor, `fn` runs in JAX's 64-bit mode. Outside that mode, int64
    tensors arrive as int32, and an entry that does not fit raises.
    """
    leaves, structure = trees.flatten((args, kwargs))
    trees.check_dense("call_jax", leaves)
    # JAX would borrow a NumPy array, and read it after the caller has refilled it.
    leaves = [leaf.copy() if isinstance(leaf, np.ndarray) else leaf for leaf in leaves]
    is_tensor = [type(leaf) in (Tensor, LiveLeaf) for leaf in leaves]
    is_array: list[bool] = []
    others: list[Any] = []
    arrangement: trees.Structure = None

    def flat(arrays: Sequence[Value]) -> Sequence[Value]:
        nonlocal arrangement
        args, kwargs = trees.unflatten(structure, merged(leaves, is_tensor, arrays))
        results, arrangement = trees.flatten(fn(*args, **kwargs))
        others[:] = map(_returned, results)
        is_array[:] = [isinstance(result, jax.Array) for result in others]
        return chosen(others, is_array)

    operands = list(map(convert.to_value, chosen(leaves, is_tensor)))
    is_wide = jax.enable_x64.value or any(
        has_derivative(x) and dtypes.is_64_bit(x.dtype) for x in operands
    )
    with jax.enable_x64(is_wide):
        outputs = _bind(flat, operands if is_wide else list(map(_in_32_bits, operands)))
    return trees.unflatten(arrangement, merged(others, is_array, list(map(_as_tensor, outputs))))
