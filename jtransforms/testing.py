"""Comparisons for tests."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import numpy as np

from jtransforms.base.types import NUMBER_TYPES
from jtransforms.tensors import convert
from jtransforms.tensors.tensor import Tensor

__all__ = ["assert_close"]

#: PyTorch's `rtol` and `atol`. Integers and Booleans must be equal.
_TOLERANCES = {
    "float16": (1e-3, 1e-5),
    "bfloat16": (1.6e-2, 1e-5),
    "float32": (1.3e-6, 1e-5),
    "float64": (1e-7, 1e-7),
    "complex64": (1.3e-6, 1e-5),
    "complex128": (1e-7, 1e-7),
}


class _Mismatch(Exception):
    pass


def _is_sequence(item: Any) -> bool:
    return isinstance(item, Sequence) and not isinstance(item, str)


def _pairs(actual: Any, expected: Any, path: str = "") -> Iterator[tuple[Any, Any, str]]:
    """Yield the leaves of two trees side by side, each with its path."""
    where = f" at {path}" if path else ""
    if all(isinstance(item, Tensor) and item.is_nested for item in (actual, expected)):
        actual, expected = actual.unbind(), expected.unbind()
    if isinstance(actual, Mapping) and isinstance(expected, Mapping):
        if actual.keys() != expected.keys():
            raise _Mismatch(f"The keys do not match{where}: {list(actual)} != {list(expected)}")
        keys = list(actual)
    elif _is_sequence(actual) and _is_sequence(expected):
        if len(actual) != len(expected):
            raise _Mismatch(f"The lengths do not match{where}: {len(actual)} != {len(expected)}")
        keys = list(range(len(actual)))
    else:
        yield actual, expected, where
        return
    for key in keys:
        yield from _pairs(actual[key], expected[key], f"{path}[{key!r}]")


def _on_host(actual: Any, expected: Any) -> tuple[list[np.ndarray[Any, Any]], list[str]]:
    """Return two leaves as NumPy arrays, and the names of their types."""
    pair = actual, expected
    if all(isinstance(item, (*NUMBER_TYPES, np.generic)) for item in pair) or all(
        isinstance(item, (np.ndarray, np.generic)) for item in pair
    ):
        arrays = [np.asarray(item) for item in pair]
        return arrays, [array.dtype.name for array in arrays]
    arrays = []
    for item in pair:
        is_numpy = isinstance(item, (np.ndarray, np.generic))
        tensor = item if is_numpy else convert.as_array_like(item)
        if tensor is NotImplemented:
            kinds = " and ".join(type(item).__name__ for item in pair)
            raise TypeError(f"assert_close cannot compare {kinds}")
        arrays.append(np.asarray(tensor if is_numpy else tensor.numpy(force=True)))
    return arrays, [array.dtype.name for array in arrays]


def _differences(
    actual: np.ndarray[Any, Any],
    expected: np.ndarray[Any, Any],
    rtol: float,
    atol: float,
    equal_nan: bool,
) -> str | None:
    """Describe the elements that are not close, if there are any."""
    kinds = {actual.dtype.kind, expected.dtype.kind}
    got, want = (
        np.atleast_1d(x).astype(complex if "c" in kinds else float) for x in (actual, expected)
    )
    with np.errstate(all="ignore"):
        gap = abs(got - want)
        if kinds <= set("biu"):  # floats would round large integers
            gap = abs(np.atleast_1d(actual.astype(object) - expected.astype(object))).astype(float)
            is_close = gap <= atol + rtol * abs(want)
        else:
            is_close = np.isclose(got, want, rtol, atol, equal_nan)
        if is_close.all():
            return None
        lines = [f"Mismatched elements: {(~is_close).sum()} / {gap.size}"]
        for kind, errors, allowed in (("absolute", gap, atol), ("relative", gap / abs(want), rtol)):
            worst = np.where(is_close, -1, errors).argmax()
            index = tuple(map(int, np.unravel_index(worst, actual.shape)))
            lines.append(
                f"Greatest {kind} difference: {errors.flat[worst]} at index {index} "
                f"(up to {allowed} allowed)"
            )
    return "\n".join(lines)


def assert_close(
    actual: Any,
    expected: Any,
    *,
    allow_subclasses: bool = True,
    rtol: float | None = None,
    atol: float | None = None,
    equal_nan: bool = False,
    check_device: bool = True,
    check_dtype: bool = True,
    check_layout: bool = True,
    check_stride: bool = False,
    msg: str | Callable[[str], str] | None = None,
) -> None:
    """Raise `AssertionError` unless `|actual - expected| <= atol + rtol * |expected|` everywhere.

    The arguments are tensors, arrays of NumPy or JAX, numbers, or sequences and mappings of them.
    The default tolerances depend on the dtype, and are PyTorch's.
    """
    if (rtol is None) != (atol is None):
        raise ValueError("assert_close: give both rtol and atol, or neither")
    attributes: dict[str, Callable[[Tensor], Any]] = {"is_nested": lambda x: x.is_nested}
    if check_device:
        attributes["device"] = lambda x: x.device
    if check_layout:
        attributes["layout"] = lambda x: x.layout
    if check_stride:
        attributes["stride()"] = lambda x: x.stride()

    def expect_equal(name: str, first: Any, second: Any, where: str) -> None:
        if first != second:
            raise _Mismatch(f"The values for {name!r} do not match{where}: {first} != {second}")

    try:
        for got, want, where in _pairs(actual, expected):
            if got is None or want is None:
                expect_equal("is None", got is None, want is None, where)
                continue
            if not allow_subclasses and type(got) is not type(want):
                raise TypeError(f"assert_close: {type(got)} is not {type(want)}{where}")
            if isinstance(got, Tensor) and isinstance(want, Tensor):
                for name, attribute in attributes.items():
                    expect_equal(name, attribute(got), attribute(want), where)
            (got, want), names = _on_host(got, want)
            expect_equal("shape", got.shape, want.shape, where)
            if check_dtype:
                expect_equal("dtype", names[0], names[1], where)
            defaults = [_TOLERANCES.get(name, (0.0, 0.0)) for name in names]
            relative = max(pair[0] for pair in defaults) if rtol is None else rtol
            absolute = max(pair[1] for pair in defaults) if atol is None else atol
            if (report := _differences(got, want, relative, absolute, equal_nan)) is not None:
                raise _Mismatch(f"The values are not close{where}!\n\n{report}")
    except _Mismatch as mismatch:
        text = str(mismatch)
        raise AssertionError(msg(text) if callable(msg) else text if msg is None else msg) from None
