"""`torch.autograd.functional`, as our transforms with its conventions for tuples and graphs."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from jtransforms.core.errors import api_boundary
from jtransforms.core.grad_mode import grad_mode
from jtransforms.ops.basics.creation import ones_like
from jtransforms.tensors import convert, trees
from jtransforms.tensors.tensor import Tensor
from jtransforms.transforms import jacobians, reverse


def _as_tuple(name: str, what: str, things: Any) -> tuple[Tensor, ...]:
    tensors = tuple(map(convert.as_array_like, things if isinstance(things, tuple) else (things,)))
    if any(tensor is NotImplemented for tensor in tensors):
        raise TypeError(
            f"{name}: the {what} must be either a Tensor or a tuple of Tensors, got {type(things)}"
        )
    return tensors


def _like(model: Any, things: Any) -> Any:
    return tuple(things) if isinstance(model, tuple) else things[0]


def _vector(name: str, v: Any, like: tuple[Tensor, ...]) -> tuple[Tensor, ...]:
    if v is None and (len(like) > 1 or like[0].numel() > 1):
        raise RuntimeError(
            f"{name}: the vector v can only be None for a single tensor with a single element"
        )
    vector = (ones_like(like[0]),) if v is None else _as_tuple(name, "vector v", v)
    if [x.shape for x in vector] != [x.shape for x in like]:
        raise RuntimeError(
            f"{name}: v has invalid size: should be {[tuple(x.shape) for x in like]}, got "
            f"{[tuple(x.shape) for x in vector]}"
        )
    return vector


def _check_used(name: str, func: Callable[..., Any], inputs: tuple[Tensor, ...]) -> None:
    """Refuse an input that no output depends on, and an output that depends on no input."""
    recording = reverse.Recording(name, func, inputs, (), False)
    if not all(recording.depends()) or None in recording.outcome.histories:
        raise RuntimeError(
            f"{name}: an output of the user-provided function is independent of an input, which is not "
            "allowed in strict mode"
        )


def _run(name: str, func: Any, inputs: Any, create_graph: bool, strict: bool, compute: Any) -> Any:
    primals = _as_tuple(name, "inputs", inputs)
    # A transform inside `no_grad` still differentiates, and its results are constants.
    with grad_mode(create_graph):
        if strict:
            _check_used(name, func, primals)
        result = compute(primals)
    return result if create_graph else trees.tree_map(Tensor.detach, result)


def _gradient(name: str, func: Callable[..., Any], count: int) -> Callable[..., Any]:
    """Return a function that gives the gradient of a function with one element, and its value."""

    def scalar(*inputs: Tensor) -> tuple[Tensor, Tensor]:
        output = convert.as_array_like(func(*inputs))
        if output is NotImplemented or output.numel() != 1:
            raise RuntimeError(
                f"{name}: the function should return a single Tensor with a single element"
            )
        return output.sum(), output

    return reverse.grad(scalar, tuple(range(count)), has_aux=True)


@api_boundary
def vjp(
    func: Callable[..., Any],
    inputs: Any,
    v: Any = None,
    create_graph: bool = False,
    strict: bool = False,
) -> Any:
    """Return `func(*inputs)`, and the product of `v` with its Jacobian."""

    def compute(primals: tuple[Tensor, ...]) -> Any:
        outputs, pull = reverse.vjp(func, *primals)
        vector = _vector("vjp", v, _as_tuple("vjp", "outputs", outputs))
        return outputs, _like(inputs, pull(_like(outputs, vector)))

    return _run("vjp", func, inputs, create_graph, strict, compute)


@api_boundary
def jvp(
    func: Callable[..., Any],
    inputs: Any,
    v: Any = None,
    create_graph: bool = False,
    strict: bool = False,
) -> Any:
    """Return `func(*inputs)`, and the product of its Jacobian with `v`."""

    def compute(primals: tuple[Tensor, ...]) -> Any:
        # Pulling back twice needs only backward rules, which are all that many custom functions have.
        outputs, pull = reverse.vjp(func, *primals)
        with grad_mode(True):
            push = reverse.vjp(pull, trees.tree_map(ones_like, outputs))[1]
        return outputs, push(_vector("jvp", v, primals))[0]

    return _run("jvp", func, inputs, create_graph, strict, compute)


def _jacobian(
    func: Callable[..., Any],
    primals: tuple[Tensor, ...],
    inputs: Any,
    is_forward: bool,
    vectorize: bool,
) -> Any:
    argnums = tuple(range(len(primals))) if isinstance(inputs, tuple) else 0
    if is_forward:
        return jacobians.jacfwd(func, argnums)(*primals)
    return jacobians.jacrev(func, argnums, chunk_size=None if vectorize else 1)(*primals)


def _is_forward(name: str, strategy: str) -> bool:
    if strategy not in ("reverse-mode", "forward-mode"):
        raise ValueError(
            f'{name}: the strategy must be "reverse-mode" or "forward-mode", got {strategy!r}'
        )
    return strategy == "forward-mode"


@api_boundary
def jacobian(
    func: Callable[..., Any],
    inputs: Any,
    create_graph: bool = False,
    strict: bool = False,
    vectorize: bool = False,
    strategy: str = "reverse-mode",
) -> Any:
    """Return the Jacobian of each output by each input. Unless `vectorize`, it is built row by row."""
    is_forward = _is_forward("jacobian", strategy)
    compute = lambda primals: _jacobian(func, primals, inputs, is_forward, vectorize)
    return _run("jacobian", func, inputs, create_graph, strict, compute)


@api_boundary
def hessian(
    func: Callable[..., Any],
    inputs: Any,
    create_graph: bool = False,
    strict: bool = False,
    vectorize: bool = False,
    outer_jacobian_strategy: str = "reverse-mode",
) -> Any:
    """Return the second derivatives of a function with one element, by each pair of inputs."""
    is_forward = _is_forward("hessian", outer_jacobian_strategy)
    slope = lambda *xs: _like(inputs, _gradient("hessian", func, len(xs))(*xs)[0])
    compute = lambda primals: _jacobian(slope, primals, inputs, is_forward, vectorize)
    return _run("hessian", slope, inputs, create_graph, strict, compute)


@api_boundary
def vhp(
    func: Callable[..., Any],
    inputs: Any,
    v: Any = None,
    create_graph: bool = False,
    strict: bool = False,
) -> Any:
    """Return `func(*inputs)`, which has one element, and the product of `v` with its Hessian."""

    def compute(primals: tuple[Tensor, ...]) -> Any:
        _, pull, output = reverse.vjp(_gradient("vhp", func, len(primals)), *primals, has_aux=True)
        return output, _like(inputs, pull(_vector("vhp", v, primals)))

    return _run("vhp", func, inputs, create_graph, strict, compute)


def hvp(
    func: Callable[..., Any],
    inputs: Any,
    v: Any = None,
    create_graph: bool = False,
    strict: bool = False,
) -> Any:
    """Return `func(*inputs)`, and the product of its Hessian with `v`. That is symmetric: see `vhp`."""
    return vhp(func, inputs, v, create_graph, strict)
