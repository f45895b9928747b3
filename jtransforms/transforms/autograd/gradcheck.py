"""Compares derivatives with finite differences."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from jtransforms.base import dtypes
from jtransforms.core.errors import api_boundary, warn
from jtransforms.core.grad_mode import grad_mode
from jtransforms.ops.basics.creation import tensor
from jtransforms.tensors import convert
from jtransforms.tensors.tensor import Tensor
from jtransforms.transforms import forward
from jtransforms.transforms.autograd import engine

Array = np.ndarray[Any, Any]


class GradcheckError(RuntimeError):
    """A derivative differs from its finite difference."""


def _is_inexact(thing: Any) -> bool:
    return isinstance(thing, Tensor) and thing.dtype.category >= dtypes.FLOATING


def _tuple(things: Any) -> tuple[Any, ...]:
    return tuple(things) if isinstance(things, (tuple, list)) else (things,)


def _flat(tensors: Sequence[Tensor]) -> Array:
    """Return all the real and imaginary parts, in one vector."""
    arrays = [
        x.to(dtypes.complex128 if x.is_complex() else dtypes.float64).numpy(force=True)
        for x in tensors
    ]
    return np.concatenate([np.zeros(0), *(x.flatten().view(np.float64) for x in arrays)])


def _unflat(vector: Array, like: Sequence[Tensor]) -> list[Tensor]:
    ends = np.cumsum([x.numel() * (1 + x.is_complex()) for x in like])
    parts = np.split(vector, ends[:-1]) if like else []
    return [
        tensor(part.view(complex if x.is_complex() else float).reshape(x.shape), dtype=x.dtype)
        for part, x in zip(parts, like, strict=True)
    ]


@api_boundary
def gradcheck(
    func: Callable[..., Any],
    inputs: Any,
    *,
    eps: float = 1e-6,
    atol: float = 1e-5,
    rtol: float = 1e-3,
    raise_exception: bool = True,
    nondet_tol: float = 0.0,
    check_undefined_grad: bool = True,
    check_grad_dtypes: bool = False,
    check_batched_grad: bool = False,
    check_batched_forward_grad: bool = False,
    check_forward_ad: bool = False,
    check_backward_ad: bool = True,
    fast_mode: bool = False,
    masked: bool | None = None,
) -> bool:
    """Check the whole Jacobian by the inputs that require gradients against central differences.

    `check_backward_ad`, `check_forward_ad` and `check_batched_grad` choose the Jacobians. PyTorch's other
    switches are accepted, and change nothing. The inputs should be float64 or complex128.
    """
    given = [
        x if (ours := convert.as_array_like(x)) is NotImplemented else ours for x in _tuple(inputs)
    ]
    places = [i for i, x in enumerate(_tuple(inputs)) if getattr(x, "requires_grad", False)]
    if not places:
        raise ValueError(
            "gradcheck expects at least one input tensor to require gradient, but none does"
        )
    primals = [given[i] for i in places]
    if any(x.dtype not in (dtypes.float64, dtypes.complex128) for x in primals):
        warn("gradcheck: an input is not of double precision, so the check will likely fail")

    def call(*varied: Tensor) -> list[Tensor]:
        arguments = dict(enumerate(given)) | dict(zip(places, varied, strict=True))
        return list(
            filter(_is_inexact, map(convert.as_array_like, _tuple(func(*arguments.values()))))
        )

    def at(point: Array) -> tuple[list[Tensor], list[Tensor]]:
        with grad_mode(True):
            varied = [x.requires_grad_() for x in _unflat(point, primals)]
            return varied, call(*varied)

    point = _flat(primals)
    (varied, outputs), steps = at(point), np.eye(len(point))
    columns = [
        (_flat(at(point + eps * x)[1]) - _flat(at(point - eps * x)[1])) / (2 * eps) for x in steps
    ]
    numerical = np.reshape(columns, (len(point), len(_flat(outputs)))).T
    tracked = [i for i, y in enumerate(outputs) if y.requires_grad]
    # An output that is marked as not differentiable is passed over, unless they all are.
    is_checked = np.repeat(
        [i in tracked or not tracked for i in range(len(outputs))],
        [len(_flat([y])) for y in outputs],
    )

    def pull(seeds: Sequence[Tensor], **options: Any) -> Any:
        ys, gs = [outputs[i] for i in tracked], [seeds[i] for i in tracked]
        return engine.grad(ys, varied, gs, retain_graph=True, materialize_grads=True, **options)

    seeds = [_unflat(row, outputs) for row in np.eye(len(numerical))]
    found = {}
    if check_backward_ad:
        found["Jacobian"] = [_flat(pull(seed)) if tracked else 0 * point for seed in seeds]
    if check_batched_grad and tracked and seeds:
        rows = pull(
            [tensor([x.numpy() for x in parts]) for parts in zip(*seeds, strict=True)],
            is_grads_batched=True,
        )
        found["Batched Jacobian"] = [_flat([x[i] for x in rows]) for i in range(len(seeds))]
    if check_forward_ad:
        pushed = [
            forward.jvp(call, [x.detach() for x in varied], _unflat(x, primals))[1] for x in steps
        ]
        found["Jacobian computed with forward mode"] = list(np.transpose(list(map(_flat, pushed))))
    for what, rows in found.items():
        analytical = np.reshape(rows, numerical.shape)
        if not np.allclose(analytical[is_checked], numerical[is_checked], rtol, atol):
            if raise_exception:
                raise GradcheckError(
                    f"{what} mismatch,\nnumerical:\n{numerical}\nanalytical:\n{analytical}"
                )
            return False
    return True


@api_boundary
def gradgradcheck(
    func: Callable[..., Any],
    inputs: Any,
    grad_outputs: Any = None,
    *,
    gen_non_contig_grad_outputs: bool = False,
    check_fwd_over_rev: bool = False,
    check_rev_over_rev: bool = True,
    **options: Any,
) -> bool:
    """Apply `gradcheck` to the gradient, as a function of the inputs and of `grad_outputs`."""
    given = _tuple(inputs)

    def call(xs: Sequence[Any]) -> list[Tensor]:
        results = map(convert.as_array_like, _tuple(func(*xs)))
        return [y for y in results if _is_inexact(y) and y.requires_grad]

    if grad_outputs is None:
        like = call(given)
        grad_outputs = [
            x.requires_grad_()
            for x in _unflat(np.random.default_rng(0).uniform(-1, 1, len(_flat(like))), like)
        ]
    places = [i for i, x in enumerate(given) if getattr(x, "requires_grad", False)]

    def gradient(*arguments: Any) -> Any:
        xs, seeds = list(arguments[: len(given)]), arguments[len(given) :]
        varied = [xs[i].requires_grad_() for i in places]
        return engine.grad(call(xs), varied, seeds, create_graph=True, materialize_grads=True)

    arguments = (*given, *_tuple(grad_outputs))
    return gradcheck(
        gradient,
        arguments,
        check_forward_ad=check_fwd_over_rev,
        check_backward_ad=check_rev_over_rev,
        **options,
    )
