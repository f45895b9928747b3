"""The methods that replay a view on another base."""

from __future__ import annotations

from collections.abc import Callable

from jtransforms.dispatch.operator import operator
from jtransforms.tensors.convert import to_tensor
from jtransforms.tensors.tensor import Tensor
from jtransforms.tensors.view_func import ViewFunc, view_func_of


@operator()
def view_func(input: Tensor) -> ViewFunc | None:
    """Return the views that lead from `_base` to this tensor, or `None` if it is no view."""
    return view_func_of(input)


@operator()
def _view_func(
    input: Tensor,
    new_base: Tensor,
    symint_visitor_fn: Callable[[int], int] | None = None,
    tensor_visitor_fn: Callable[..., object] | None = None,
) -> Tensor | None:
    """Return the same view of `new_base`, with its state passed through the visitors, if any.

    The result is `None` if this is no view, or if `new_base` has another shape than `_base`.
    """
    replay = view_func_of(input)
    if replay is None or new_base.shape != replay.base_shape:
        return None
    if symint_visitor_fn is not None or tensor_visitor_fn is not None:
        symints, tensors = replay.get_symints(), replay.get_tensors()
        replay = replay.clone_and_set(
            list(map(symint_visitor_fn, symints)) if symint_visitor_fn else None,
            [to_tensor(tensor_visitor_fn(x)) for x in tensors] if tensor_visitor_fn else None,
        )
    return replay(new_base)
