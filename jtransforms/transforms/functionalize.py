"""`functionalize`: the boundary between code that mutates and callers that must not see it."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any

import jax
import numpy as np

from jtransforms.base import dtypes
from jtransforms.core.errors import api_boundary
from jtransforms.core.primitive import Wrapper
from jtransforms.core.state import state
from jtransforms.tensors import access, convert, trees
from jtransforms.tensors.tensor import Tensor

_REMOVABLE = ("mutations", "mutations_and_views")


def is_jax_data(leaf: Any) -> bool:
    """Return whether a leaf is a JAX array or tracer that a tensor can hold. PRNG keys are not."""
    return isinstance(leaf, jax.Array) and dtypes.is_supported(leaf.dtype)


def _to_tensor(leaf: Any) -> Any:
    is_data = is_jax_data(leaf) or (isinstance(leaf, np.ndarray) and leaf.dtype.kind in "biufc")
    return convert.to_tensor(leaf) if is_data else leaf


def _to_array(leaf: Any) -> Any:
    """Return a tensor's array, unless one of our own levels needs it to stay a tensor."""
    if type(leaf) is not Tensor:
        return leaf
    value = access.read(leaf)
    return leaf if isinstance(value, Wrapper) else value


def _speaks_arrays(leaves: list[Any]) -> bool:
    if any(map(is_jax_data, leaves)):
        return True
    # `jax.jit` turns NumPy arrays into its own, and the answer should not depend on it.
    has_numpy = any(isinstance(leaf, np.ndarray) for leaf in leaves)
    return has_numpy and not any(isinstance(leaf, Tensor) for leaf in leaves)


def functionalize(func: Callable[..., Any], *, remove: str = "mutations") -> Callable[..., Any]:
    """Return a version of `func` that shows no mutation to whatever transforms it.

    On tensors it has the results and effects of `func`, since no transform here ever sees a write.
    Given `jax.Array`s, it hands `func` tensors and returns arrays, so that `jax.jit`, `jax.grad`,
    `jax.vmap` and `lax.scan` can run it. Arrays pass by value: return what `func` changes.

    Args:
        func: May use views and in-place operators freely.
        remove: What the graph of an enclosing `make_fx` is free of: "mutations", or
            "mutations_and_views", which also replaces each view by its `_copy` form.
    """
    if remove not in _REMOVABLE:
        raise RuntimeError(f"functionalize: remove must be one of {_REMOVABLE}, got {remove!r}")

    @api_boundary
    @functools.wraps(func, updated=())
    def functional(*args: Any, **kwargs: Any) -> Any:
        if state.recorder is not None:
            state.recorder.functionalize(keep_views=remove == "mutations")
        leaves, structure = trees.flatten((args, kwargs))
        if not _speaks_arrays(leaves):
            return func(*args, **kwargs)
        args, kwargs = trees.unflatten(structure, [_to_tensor(leaf) for leaf in leaves])
        return trees.tree_map(_to_array, func(*args, **kwargs))

    return functional
