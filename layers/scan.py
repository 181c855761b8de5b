"""The layer for the selective scan, on sequences (T, F). See docs/scan.md."""

import dataclasses
from dataclasses import KW_ONLY
from typing import Any

import numpy as np

from hotloop._options import Count
from hotloop.kernels.core.checks import Array, Shape
from hotloop.kernels.formulas.tracing import Real
from hotloop.kernels.math import exp

from . import tape
from .base import passes
from .core import shapes
from .core.shapes import Dims
from .core.trainable import ParamSpec, bias
from .recurrent import RecurrentLayer, State

_FIRST_DELTAS = 0.001, 0.1  # the range within which each channel's step size starts, as in Mamba


def _initial_delta_bias(rng: np.random.Generator, shape: Shape) -> Array:
    """The inverse of softplus, of step sizes that are uniform in their logarithm."""
    low, high = np.log(_FIRST_DELTAS)
    return np.log(np.expm1(np.exp(rng.uniform(low, high, shape))))


def _initial_log_rates(rng: np.random.Generator, shape: Shape) -> Array:
    """State number s, counted from 1, decays at the rate s."""
    return np.tile(np.log(np.arange(1, shape[1] + 1)), (shape[0], 1))


def _negative_exp(x: Real) -> Real:
    return -exp(x)


@dataclasses.dataclass(eq=False)
class SelectiveScanLayer(RecurrentLayer):
    """`kernels.selective_scan` of `u = x @ W.T + b`, which has H = `n_out` channels, with S = `n_states` for each.

    `u @ SW.T` gives `rank` numbers r, and then the scan's b and c. Its delta is `softplus(r @ DW.T + Db)`, its a is
    `-exp(logA)`, and its d is D. A masked step keeps the state.
    """

    _: KW_ONLY
    n_states: Count = 16
    rank: Count = 8

    _applies_mask = True

    def declare(self, input_shape: Dims) -> dict[str, ParamSpec]:
        channels, states = self.n_out, self.n_states
        return {
            "W": ParamSpec((channels, shapes.features(input_shape))),
            "b": bias(channels),
            "SW": ParamSpec((self.rank + 2 * states, channels)),
            "DW": ParamSpec((channels, self.rank)),
            "Db": ParamSpec((channels,), _initial_delta_bias, "other"),
            "logA": ParamSpec((channels, states), _initial_log_rates, "other"),
            "D": ParamSpec((channels,), 1.0, "other"),
        }

    def scan(self, x: Array, state: State | None, training: bool, mask: Array | None) -> tuple[Array, State, Any]:
        if state is not None and len(state) != 1:
            raise ValueError(f"the state must have 1 array, got {len(state)}")
        recording = passes.Recording(self, [x], training)
        p, b_at, c_at = recording.params, self.rank, self.rank + self.n_states
        u = tape.matmul(passes.masked(recording.inputs[0], mask), p["W"].T, p["b"])
        selected = tape.matmul(u, p["SW"].T)
        delta = tape.matmul(selected[..., :b_at], p["DW"].T, p["Db"], activation="softplus")
        a, b, c = tape.elementwise(_negative_exp, p["logA"]), selected[..., b_at:c_at], selected[..., c_at:]
        h0 = None if state is None else state[0]
        y, h = tape.selective_scan(u, passes.masked(delta, mask), a, b, c, p["D"], h0=h0)
        y = passes.masked(y, mask)
        return y.value, (h.value,), (recording, y)

    def scan_backward(self, dy: Array, saved: Any, needs_dx: bool) -> Array | None:
        recording, y = saved
        return recording.backward(y, dy, [needs_dx])[0]
