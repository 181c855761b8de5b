"""Recurrent layers, one step of one sequence at a time. Each function returns y and the last states."""

from collections.abc import Callable
from typing import Any

import numpy as np

from ._arrays import Array, double
from .activation import activate

_States = list[Array]


def _unroll(
    step: Callable[[Array, _States], _States],
    x: Array,
    widths: list[int],
    initial: list[Array | None],
    mask: Array | None = None,
    reverse: bool = False,
    masked: str = "carry",
) -> tuple[Array, ...]:
    """Run `step` over each sequence. It takes an input and the states, h first, and returns the next states."""
    batch, steps, _ = x.shape
    y = np.zeros((batch, steps, widths[0]))
    last = [
        np.zeros((batch, n)) + double(0 if state is None else state) for n, state in zip(widths, initial, strict=True)
    ]
    for n in range(batch):
        for t in reversed(range(steps)) if reverse else range(steps):
            if mask is None or mask[n, t]:
                for state, new in zip(last, step(double(x[n, t]), [state[n].copy() for state in last]), strict=True):
                    state[n] = new
                y[n, t] = last[0][n]
            elif masked == "reset":
                for state in last:
                    state[n] = 0
    return y, *last


def _affine(w: Array, v: Array, bias: Array | None, gates: int) -> Array:
    return (double(w) @ v + double(0 if bias is None else bias)).reshape(gates, -1)


def lstm(
    x: Array,
    w_ih: Array,
    w_hh: Array,
    bias: Array | None = None,
    *,
    h0: Array | None = None,
    c0: Array | None = None,
    peephole: Array | None = None,
    activation: str | None = "tanh",
    gate_activation: str | None = "sigmoid",
    w_hr: Array | None = None,
    **options: Any,
) -> tuple[Array, ...]:
    p = np.zeros(3) if peephole is None else double(peephole)

    def step(x: Array, states: _States) -> _States:
        h, c = states
        i, f, g, o = _affine(w_ih, x, bias, 4) + _affine(w_hh, h, None, 4)
        i, f = activate(i + p[0] * c, gate_activation), activate(f + p[1] * c, gate_activation)
        c = f * c + i * activate(g, activation)
        h = activate(o + p[2] * c, gate_activation) * activate(c, activation)
        return [h if w_hr is None else double(w_hr) @ h, c]

    return _unroll(step, x, [w_hh.shape[1], len(w_hh) // 4], [h0, c0], **options)


def gru(
    x: Array,
    w_ih: Array,
    w_hh: Array,
    b_ih: Array | None = None,
    b_hh: Array | None = None,
    *,
    h0: Array | None = None,
    reset_after: bool = True,
    activation: str | None = "tanh",
    gate_activation: str | None = "sigmoid",
    **options: Any,
) -> tuple[Array, ...]:
    def step(x: Array, states: _States) -> _States:
        (h,), from_x = states, _affine(w_ih, x, b_ih, 3)
        from_h = _affine(w_hh, h, b_hh, 3)
        reset, update = activate(from_x[:2] + from_h[:2], gate_activation)
        recalled = reset * from_h[2] if reset_after else _affine(w_hh, reset * h, b_hh, 3)[2]
        return [(1 - update) * activate(from_x[2] + recalled, activation) + update * h]

    return _unroll(step, x, [w_hh.shape[1]], [h0], **options)


def rnn(
    x: Array,
    w_ih: Array,
    w_hh: Array,
    bias: Array | None = None,
    *,
    h0: Array | None = None,
    activation: str | None = "tanh",
    gain: Array | None = None,
    eps: float = 1e-5,
    **options: Any,
) -> tuple[Array, ...]:
    def step(x: Array, states: _States) -> _States:
        products = np.array([double(w_ih) @ x, double(w_hh) @ states[0]])
        if gain is not None:
            deviation = np.sqrt(products.var(1, keepdims=True) + eps)
            products = double(gain) * (products - products.mean(1, keepdims=True)) / np.where(deviation, deviation, 1)
        return [activate(products.sum(0) + double(0 if bias is None else bias), activation)]

    return _unroll(step, x, [w_hh.shape[1]], [h0], **options)


def recurrent(
    cell: Any,
    x: Array,
    w_ih: Array,
    w_hh: Array,
    b_ih: Array | None = None,
    b_hh: Array | None = None,
    *,
    h0: Array | None = None,
    state0: Array | None = None,
    params: Array | None = None,
    **options: Any,
) -> tuple[Array, ...]:
    """Run a user's cell, by calling its function with NumPy arrays."""

    def step(x: Array, states: _States) -> _States:
        from_x, from_h = _affine(w_ih, x, b_ih, cell.gates), _affine(w_hh, states[0], b_hh, cell.gates)
        result = cell(from_x, from_h, states[0], states[1:], () if params is None else double(params))
        h, state = result if isinstance(result, tuple | list) else (result, ())
        return [np.broadcast_to(value, states[0].shape) for value in (h, *state)]

    initial = [h0, *([None] * cell.states if state0 is None else state0)]
    y, h, *state = _unroll(step, x, [w_hh.shape[1]] * len(initial), initial, **options)
    return y, h, np.reshape(state, (cell.states, *h.shape))
