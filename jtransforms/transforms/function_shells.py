"""Lets an `autograd.Function` take nested and padded tensors, by way of their buffers."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from jtransforms.tensors.tensor import Tensor


def _opened(item: Any) -> tuple[Any, Any]:
    return item._open() if isinstance(item, Tensor) else (item, None)


def has_shell(item: Any) -> bool:
    """Return whether something is a tensor that holds a dense one."""
    return _opened(item)[1] is not None


def _buffers(items: Sequence[Any]) -> tuple[Any, ...]:
    return tuple(_opened(item)[0] for item in items)


def _closed(likes: Sequence[Any], buffers: Sequence[Any]) -> list[Any]:
    return [
        buffer if like is None or buffer is None else like._open()[1].unflatten([buffer])
        for like, buffer in zip(likes, buffers, strict=True)
    ]


def _fitted(likes: Sequence[Any], result: Any) -> tuple[Any, ...]:
    items = result if isinstance(result, tuple) else (result,)
    likes = [*likes, *[None] * len(items)]
    return tuple(
        item if like is None or item is None else like._open()[1].fit(item)
        for like, item in zip(likes, items, strict=False)
    )


def _likes(items: Sequence[Any]) -> list[Any]:
    return [item.detach() if has_shell(item) else None for item in items]


def apply_opened(base: Any, function: Any, args: Sequence[Any]) -> Any:
    """Call a subclass of `base`, which is `Function`, through one that takes and gives only buffers."""
    given, returned = _likes(args), list[Any]()

    def forward(ctx: Any, *buffers: Any) -> Any:
        inputs = _closed(given, buffers)
        if function.defines("setup_context"):
            result = function.forward(*inputs)
            function.setup_context(ctx, tuple(inputs), result)
        else:
            result = function.forward(ctx, *inputs)
        outputs = result if isinstance(result, tuple) else (result,)
        returned[:] = _likes(outputs), type(result)
        ctx._dirty, ctx._constants = _buffers(ctx._dirty), _buffers(ctx._constants)
        ctx._likes = [*given], returned[0]
        return _buffers(outputs)

    def backward(ctx: Any, *gradients: Any) -> Any:
        method = function.backward if function.defines("backward") else function.vjp
        return _fitted(ctx._likes[0], method(ctx, *_closed(ctx._likes[1], gradients)))

    def jvp(ctx: Any, *tangents: Any) -> Any:
        return _fitted(ctx._likes[1], function.jvp(ctx, *_closed(ctx._likes[0], tangents)))

    methods = {method.__name__: staticmethod(method) for method in (forward, backward, jvp)}
    buffers = type(function.__name__, (base,), methods).apply(*_buffers(args))  # type: ignore[attr-defined]
    (likes, kind), given[:], returned[:] = returned, [], []  # a program may keep the class
    originals = {id(buffer): arg for buffer, arg in zip(_buffers(args), args, strict=True)}
    results = [
        originals.get(id(x), y) for x, y in zip(buffers, _closed(likes, buffers), strict=True)
    ]
    return getattr(kind, "_make", tuple)(results) if issubclass(kind, tuple) else results[0]
