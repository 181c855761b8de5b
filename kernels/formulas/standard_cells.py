"""The built-in LSTM, GRU and RNN cells, written as a user's cell is. Each one's params start with its biases."""

import functools
from collections.abc import Callable

from hotloop.kernels.core.checks import ActivationLike
from hotloop.kernels.math import fma

from .activations import activated, checked_activation
from .captures import remembered
from .cells import Program, Reals, Step, stage
from .tracing import Real

_Result = tuple[Real, Reals]


def _function(name: str, activation: ActivationLike) -> Callable[[Real], Real]:
    """The activation given as the argument `name`, as a traceable function."""
    if callable(activation):
        return functools.partial(activated, name, activation)
    known = checked_activation(activation, name)
    return (lambda x: x) if known is None else known.differentiable


def _single(step: Step, gates: int, states: int, params: int) -> Program:
    return Program((stage(step, gates, states, params),), gates, states, states, params)


@remembered
def lstm(peepholes: bool, activation: ActivationLike, gate_activation: ActivationLike) -> Program:
    act, gate = _function("activation", activation), _function("gate_activation", gate_activation)

    def step(x: Reals, r: Reals, h: Real, state: Reals, p: Reals) -> _Result:
        (c,), (i, f, g, o) = state, (x[k] + p[k] + r[k] for k in range(4))
        if peepholes:
            i, f = fma(p[4], c, i), fma(p[5], c, f)
        c = fma(gate(i), act(g), gate(f) * c)
        return gate(fma(p[6], c, o) if peepholes else o) * act(c), (c,)

    return _single(step, 4, 1, 4 + 3 * peepholes)


@remembered
def gru(reset_after: bool, activation: ActivationLike, gate_activation: ActivationLike) -> Program:
    act, gate = _function("activation", activation), _function("gate_activation", gate_activation)

    def gates(x: Reals, r: Reals, p: Reals) -> Reals:
        return [gate(x[k] + p[k] + (r[k] + p[3 + k])) for k in range(2)]

    def step(x: Reals, r: Reals, h: Real, state: Reals, p: Reals) -> _Result:
        reset, update = gates(x, r, p)
        new = act(fma(reset, r[2] + p[5], x[2] + p[2]))
        return fma(update, h - new, new), ()

    # Applying the reset gate before the GEMM takes two stages: the candidate's weights multiply `reset * h`.
    def first(x: Reals, r: Reals, h: Real, state: Reals, p: Reals) -> _Result:
        reset, update = gates(x, r, p)
        return reset * h, (h, update)

    def second(x: Reals, r: Reals, _: Real, state: Reals, p: Reals) -> _Result:
        (h, update), new = state, act(x[0] + p[2] + (r[0] + p[5]))
        return fma(update, h - new, new), (0, 0)

    return (
        _single(step, 3, 0, 6) if reset_after else Program((stage(first, 2, 2, 6), stage(second, 1, 2, 6)), 3, 0, 2, 6)
    )


@remembered
def rnn(gains: bool, activation: ActivationLike) -> Program:
    act = _function("activation", activation)

    def step(x: Reals, r: Reals, h: Real, state: Reals, p: Reals) -> _Result:
        return act(fma(p[2], r[0], fma(p[1], x[0], p[0])) if gains else x[0] + p[0] + r[0]), ()

    return _single(step, 1, 0, 1 + 2 * gains)
