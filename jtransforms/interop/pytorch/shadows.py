"""Joins PyTorch's graph to ours, where one of its tensors that requires a gradient meets one of ours."""

from __future__ import annotations

import functools
import weakref
from collections.abc import Sequence
from typing import Any

import torch
from torch.autograd.graph import get_gradient_edge

from jtransforms.base.subsets import Mask
from jtransforms.base.types import Value
from jtransforms.core import checks, history, values
from jtransforms.core.autodiff import ROOT
from jtransforms.core.custom_rule import Values, with_rule
from jtransforms.core.grad_mode import grad_mode
from jtransforms.core.state import state
from jtransforms.core.tape import Leaf
from jtransforms.interop.pytorch.mirrors import mirror, to_ours, to_torch
from jtransforms.tensors import access, leaves
from jtransforms.tensors.tensor import Tensor, handle, wrap

#: By the id of one of PyTorch's tensors: its node there, and the tensor that stands for it in our graph.
_shadows: dict[int, tuple[Any, Tensor]] = {}


def shadow(tensor: torch.Tensor) -> Tensor:
    """Return the tensor of ours whose gradient goes on into PyTorch's graph, or into a leaf's `grad`."""
    if id(tensor) not in _shadows:
        weakref.finalize(tensor, _shadows.pop, id(tensor), None)
    source = mirror(tensor) if tensor.grad_fn is None else (tensor.grad_fn, tensor._version)
    known, ours = _shadows.get(id(tensor), (None, None))
    if ours is None or known != source:
        ours = _leaf(tensor, source) if tensor.grad_fn is None else _joined([tensor], {})[0]
        _shadows[id(tensor)] = source, ours
    return ours


def _leaf(tensor: torch.Tensor, storage: Any) -> Tensor:
    ours, ROOT.is_used = handle(storage, storage.layout), True
    leaves.give_leaf(ours, Leaf(ROOT))
    ours.register_post_accumulate_grad_hook(functools.partial(_pass_on, weakref.ref(tensor)))
    return ours


def _pass_on(reference: weakref.ref[torch.Tensor], ours: Tensor) -> None:
    gradient, ours.grad = ours.grad, None
    if (tensor := reference()) is not None and gradient is not None:
        torch.autograd.backward(tensor, to_torch(gradient.detach(), tensor.device))


def _leaves_of(tensors: Sequence[torch.Tensor]) -> list[torch.Tensor]:
    found = {}
    pending: list[Any] = [get_gradient_edge(x).node for x in tensors]
    while pending:
        if (node := pending.pop()) is not None and node not in found:
            found[node] = getattr(node, "variable", None)
            pending += [earlier for earlier, _ in node.next_functions]
    return [x for x in found.values() if x is not None]


def _joined(outputs: Sequence[torch.Tensor], given: dict[int, Value]) -> list[Tensor]:
    """Return copies of tensors that PyTorch has computed, which depend on its leaves in our graph too."""
    sources = _leaves_of(outputs)
    with grad_mode(True):
        inputs = [given[id(x)] if id(x) in given else access.read(shadow(x)) for x in sources]
        results = with_rule(
            _Rule(outputs, sources), inputs, [access.read(to_ours(x)) for x in outputs], inputs
        )
    return list(map(wrap, results))


class _Rule:
    """The derivative of a part of PyTorch's graph, which PyTorch computes."""

    def __init__(self, outputs: Sequence[torch.Tensor], sources: list[torch.Tensor]) -> None:
        self._edges, self._sources = list(map(get_gradient_edge, outputs)), sources
        self._likes = [(to_ours(x.new_empty(0)).dtype, tuple(x.shape), x.device) for x in outputs]

    def backward(self, saved: Values, cotangents: Values, wanted: Mask) -> Values:
        seeds, creates = [], state.grad_enabled
        given = dict(zip(map(id, self._sources), saved, strict=True))
        for cotangent, (dtype, shape, device) in zip(cotangents, self._likes, strict=True):
            cotangent = values.full(shape, False, dtype) if cotangent is None else cotangent
            way_out = "Move the tensor that it comes from onto our storage, with jt.adopt."
            array = checks.to_array(cotangent, "A gradient for PyTorch's own autograd", way_out)
            seeds.append(
                to_torch(wrap(array), device).requires_grad_(
                    creates and history.is_tracked(cotangent)
                )
            )
            given[id(seeds[-1])] = cotangent
        found = torch.autograd.grad(
            self._edges, self._sources, seeds, True, creates, allow_unused=True
        )
        tracked = [x for x in found if x is not None and x.requires_grad]
        joined = dict(
            zip(map(id, tracked), _joined(tracked, given) if tracked else (), strict=True)
        )
        return [
            None if x is None else access.read(joined[id(x)] if id(x) in joined else to_ours(x))
            for x in found
        ]

    def jvp(self, saved: Values, tangents: Values) -> Values:
        raise NotImplementedError(
            "forward mode cannot pass through PyTorch's own graph. Use jt.adopt."
        )
