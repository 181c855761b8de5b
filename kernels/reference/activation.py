"""Element-wise activations."""

import math
from collections.abc import Callable

import numpy as np

from ._arrays import Array, double

_SELU = 1.0507009873554805, 1.6732632423543772
_erfc = np.vectorize(math.erfc, otypes=[np.float64])


def _softplus(x: Array) -> Array:
    return np.logaddexp(0, x)


def _sigmoid(x: Array) -> Array:
    return np.exp(-_softplus(-x))


def _cdf(x: Array) -> Array:
    return _erfc(-x / math.sqrt(2)) / 2


def _elu(x: Array, alpha: float) -> Array:
    return np.where(x > 0, x, alpha * np.expm1(np.minimum(x, 0)))


def _elu_slope(x: Array, alpha: float) -> Array:
    return np.where(x > 0, 1, alpha * np.exp(np.minimum(x, 0)))


def _gelu_tanh(x: Array) -> Array:
    return np.tanh(math.sqrt(2 / math.pi) * (x + 0.044715 * x**3))


def _gelu_tanh_slope(x: Array) -> Array:
    t = _gelu_tanh(x)
    return (1 + t) / 2 + x / 2 * (1 - t**2) * math.sqrt(2 / math.pi) * (1 + 3 * 0.044715 * x**2)


def _mish_slope(x: Array) -> Array:
    t = np.tanh(_softplus(x))
    return t + x * (1 - t**2) * _sigmoid(x)


_Function = Callable[[Array], Array]
_VALUE_AND_SLOPE: dict[str, tuple[_Function, _Function]] = {
    "identity": (lambda x: x, np.ones_like),
    "relu": (lambda x: np.maximum(x, 0), lambda x: x > 0),
    "relu6": (lambda x: np.clip(x, 0, 6), lambda x: (x > 0) & (x < 6)),
    "hardtanh": (lambda x: np.clip(x, -1, 1), lambda x: abs(x) < 1),
    "leakyrelu": (lambda x: np.where(x > 0, x, 0.01 * x), lambda x: np.where(x > 0, 1, 0.01)),
    "elu": (lambda x: _elu(x, 1), lambda x: _elu_slope(x, 1)),
    "selu": (lambda x: _SELU[0] * _elu(x, _SELU[1]), lambda x: _SELU[0] * _elu_slope(x, _SELU[1])),
    "sigmoid": (_sigmoid, lambda x: _sigmoid(x) * _sigmoid(-x)),
    "tanh": (np.tanh, lambda x: 1 - np.tanh(x) ** 2),
    "softplus": (_softplus, _sigmoid),
    "softsign": (lambda x: x / (1 + abs(x)), lambda x: 1 / (1 + abs(x)) ** 2),
    "swish": (lambda x: x * _sigmoid(x), lambda x: _sigmoid(x) * (1 + x * _sigmoid(-x))),
    "mish": (lambda x: x * np.tanh(_softplus(x)), _mish_slope),
    "gelu": (lambda x: x * _cdf(x), lambda x: _cdf(x) + x * np.exp(-x * x / 2) / math.sqrt(2 * math.pi)),
    "gelu_tanh": (lambda x: x * (1 + _gelu_tanh(x)) / 2, _gelu_tanh_slope),
}


def activate(x: Array, activation: str | None) -> Array:
    return _VALUE_AND_SLOPE[activation or "identity"][0](double(x))


def activate_backward(dy: Array, x: Array, activation: str | None) -> Array:
    return double(dy) * _VALUE_AND_SLOPE[activation or "identity"][1](double(x))
