"""Recurrent layers and their cells."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from jtransforms.dispatch.apply import apply_many
from jtransforms.dispatch.layers import check_shape, floating
from jtransforms.dispatch.operator import operator
from jtransforms.ops.arranging.joining import cat, stack
from jtransforms.ops.nn.dropout import check_rate, dropout
from jtransforms.ops.nn.linear import linear
from jtransforms.ops.nn.recurrence import recurrence_p
from jtransforms.ops.products.matrices import check_dtypes
from jtransforms.tensors.tensor import Tensor

_GATES = {"lstm": 4, "gru": 3, "rnn_tanh": 1, "rnn_relu": 1}


def _sweep(
    kind: str, input: Tensor, start: Sequence[Tensor], weights: Sequence[Any], reverse: bool = False
) -> list[Tensor]:
    """Run one direction of one layer over `(steps, batch, features)`. Return all states, and the last."""
    dtype = floating(kind, input)
    w_ih, w_hh, b_ih, b_hh, w_hr = weights
    check_dtypes(kind, input, *start, *weights)
    if w_hh.ndim != 2 or w_hh.shape[0] % _GATES[kind]:
        raise RuntimeError(
            f"{kind}: expected w_hh of shape ({_GATES[kind]} * hidden, hidden), got {tuple(w_hh.shape)}"
        )
    (gates, width), (_, batch, features) = w_hh.shape, input.shape
    hidden = gates // _GATES[kind]
    h, c = start if kind == "lstm" else (start[0], None)
    for role, tensor, shape in (
        ("w_ih", w_ih, (gates, features)),
        ("w_hh", w_hh, (gates, hidden if w_hr is None else width)),
        ("b_ih", b_ih, (gates,)),
        ("b_hh", b_hh, (gates,)),
        ("w_hr", w_hr, (width, hidden)),
        ("a hidden state", h, (batch, width)),
        ("a cell state", c, (batch, hidden)),
    ):
        check_shape(kind, role, tensor, shape)
    operands = linear(input, w_ih, b_ih), h, c, w_hh, b_hh, w_hr
    hs, _, *last = apply_many(
        recurrence_p, *operands, kind=kind, reverse=reverse, dtype=dtype.dtype
    )
    return [result.to(dtype) for result in (hs, *last[:2])]


def _state(kind: str, hx: Any) -> list[Tensor]:
    if kind != "lstm":
        return [hx]
    if isinstance(hx, Tensor) or len(hx) != 2:
        raise RuntimeError(f"{kind} expects two hidden states, (h, c)")
    return list(hx)


def _layers(
    name: str,
    input: Tensor,
    hx: Any,
    params: Sequence[Tensor],
    has_biases: bool,
    num_layers: int,
    rate: float,
    train: bool,
    bidirectional: bool,
    batch_first: bool,
) -> Any:
    if not isinstance(has_biases, (bool, int)):
        raise NotImplementedError(f"{name}: packed sequences work only inside functional_call")
    start, directions = _state(name, hx), 1 + bool(bidirectional)
    sweeps = num_layers * directions
    if input.ndim != 3 or not input.shape[bool(batch_first)]:
        raise RuntimeError(
            f"{name}: expected an input with 3 dimensions and at least one step, got shape "
            f"{tuple(input.shape)}"
        )
    if any(part.ndim != 3 or len(part) != sweeps for part in start):
        raise RuntimeError(
            f"{name}: expected states of shape ({sweeps}, batch, hidden), got "
            f"{[tuple(part.shape) for part in start]}"
        )
    projects = start[0].shape[2] != start[-1].shape[2]
    count = 2 + 2 * bool(has_biases) + projects
    if len(params) != sweeps * count:
        raise RuntimeError(f"{name}: expected {sweeps * count} parameters, got {len(params)}")
    check_rate(name, rate)
    x, ends = input.transpose(0, 1) if batch_first else input, []
    for layer in range(num_layers):
        x = dropout(x, rate, train) if layer else x
        outputs = []
        for index in range(layer * directions, (layer + 1) * directions):
            own = params[index * count : (index + 1) * count]
            weights = (
                *own[:2],
                *(own[2:4] if has_biases else [None] * 2),
                own[-1] if projects else None,
            )
            state = [part[index] for part in start]
            output, *end = _sweep(name, x, state, weights, reverse=bool(index % directions))
            outputs.append(output)
            ends.append(end)
        x = cat(outputs, 2) if bidirectional else outputs[0]
    return x.transpose(0, 1) if batch_first else x, *map(stack, zip(*ends, strict=True))


def _cell(kind: str, input: Tensor, hx: Any, *weights: Tensor | None) -> Any:
    if input.ndim != 2:
        raise RuntimeError(
            f"{kind}_cell: expected an input (batch, features), got {tuple(input.shape)}"
        )
    _, *state = _sweep(kind, input[None], _state(kind, hx), (*weights, None))
    return tuple(state) if len(state) == 2 else state[0]


@operator(method=False)
def lstm(
    input: Tensor,
    hx: Sequence[Tensor],
    params: Sequence[Tensor],
    has_biases: bool,
    num_layers: int,
    dropout: float,
    train: bool,
    bidirectional: bool,
    batch_first: bool,
) -> tuple[Tensor, Tensor, Tensor]:
    """Run an LSTM, and return `(output, h, c)`.

    `params` has `w_ih`, `w_hh`, any two biases and any projection, for each layer and direction.
    """
    options = has_biases, num_layers, dropout, train, bidirectional, batch_first
    output, h, c = _layers("lstm", input, hx, params, *options)
    return output, h, c


@operator(method=False)
def lstm_cell(
    input: Tensor,
    hx: Sequence[Tensor],
    w_ih: Tensor,
    w_hh: Tensor,
    b_ih: Tensor | None = None,
    b_hh: Tensor | None = None,
) -> tuple[Tensor, Tensor]:
    """Return the `(h, c)` after one step of an LSTM."""
    h, c = _cell("lstm", input, hx, w_ih, w_hh, b_ih, b_hh)
    return h, c


def _with_one_state(name: str, title: str) -> Any:
    def layers(
        input: Tensor,
        hx: Tensor,
        params: Sequence[Tensor],
        has_biases: bool,
        num_layers: int,
        dropout: float,
        train: bool,
        bidirectional: bool,
        batch_first: bool,
    ) -> Any:
        options = has_biases, num_layers, dropout, train, bidirectional, batch_first
        return _layers(name, input, hx, params, *options)

    def cell(
        input: Tensor,
        hx: Tensor,
        w_ih: Tensor,
        w_hh: Tensor,
        b_ih: Tensor | None = None,
        b_hh: Tensor | None = None,
    ) -> Any:
        return _cell(name, input, hx, w_ih, w_hh, b_ih, b_hh)

    layers.__doc__ = f"Run {title}, and return `(output, h)`. `params` is as for `lstm`."
    cell.__doc__ = f"Return the hidden state after one step of {title}."
    return operator(name=name, method=False)(layers), operator(name=f"{name}_cell", method=False)(
        cell
    )


gru, gru_cell = _with_one_state("gru", "a gated recurrent unit")
rnn_tanh, rnn_tanh_cell = _with_one_state("rnn_tanh", "a plain RNN with `tanh`")
rnn_relu, rnn_relu_cell = _with_one_state("rnn_relu", "a plain RNN with `relu`")
