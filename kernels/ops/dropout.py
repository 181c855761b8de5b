"""Dropout. Its random numbers follow from a seed and each element's index, so the backward pass draws them again."""

import math
from collections.abc import Sequence

from hotloop.kernels.core import checks, devices, layout
from hotloop.kernels.core.checks import Array, Tensor
from hotloop.kernels.formulas.activations import SELU_ALPHA, SELU_SCALE
from hotloop.kernels.formulas.tracing import Real
from hotloop.kernels.math import fma, log, sqrt, where

from . import mapping
from .activation import InputGradient
from .mapping import Formula, Noise, Operand

_SINE = tuple((-1) ** k * math.pi ** (2 * k + 1) / math.factorial(2 * k + 1) for k in reversed(range(7)))


def normal(u: Real, v: Real) -> Real:
    """A standard normal number from two uniform ones, by Box and Muller. Taylor's series gives the sine to 1e-9."""
    turn, series = v - 0.5, _SINE[0]
    for coefficient in _SINE[1:]:
        series = fma(turn * turn, series, coefficient)
    return sqrt(-2 * log(u)) * turn * series


def two_noises(noise: Noise) -> tuple[Noise, Noise]:
    """The operands for `normal`."""
    return noise, noise._replace(stream=1)


def _dropped(x: Real, rate: Real, scale: Real, u: Real) -> Real:
    return where(u < rate, 0, x * scale)


def _saturated(x: Real, rate: Real, low: Real, scale: Real, shift: Real, u: Real) -> Real:
    return fma(where(u < rate, low, x), scale, shift)


def _jittered(x: Real, deviation: Real, u: Real, v: Real) -> Real:
    return x * fma(normal(u, v), deviation, 1)


def _formula(
    x: Array, rate: float, seed: int, kind: str, shared_axes: Sequence[int], first_row: int
) -> tuple[Formula, list[Operand]]:
    rate, seed = checks.number("rate", rate, 0, 1), checks.integer("seed", seed, 0)
    shared = checks.axes("shared_axes", shared_axes, x.ndim)
    shape, keep = tuple(1 if axis in shared else n for axis, n in enumerate(x.shape)), 1 - rate
    noise = Noise(seed, shape, 0, checks.integer("first_row", first_row, 0) * (0 not in shared))
    if checks.choice("kind", kind, ("bernoulli", "alpha", "gaussian")) == "bernoulli":
        return _dropped, [x, rate, 1 / keep, noise]
    if kind == "gaussian":
        return _jittered, [x, math.sqrt(rate / keep), *two_noises(noise)]
    low = -SELU_SCALE * SELU_ALPHA
    scale = (keep + low**2 * keep * rate) ** -0.5
    return _saturated, [x, rate, low, scale, -scale * rate * low, noise]


@devices.placed
def dropout(
    x: Tensor,
    rate: float,
    *,
    seed: int,
    kind: str = "bernoulli",
    shared_axes: Sequence[int] = (),
    first_row: int = 0,
    out: Tensor | None = None,
) -> Array:
    """Set each element to 0 with probability `rate`, and divide the others by `1 - rate`.

    The kind "gaussian" multiplies by a normal number of the same mean and variance instead. "alpha" keeps the mean and
    variance of SELU's outputs (arXiv:1706.02515). One draw serves along all `shared_axes`. The draws follow from the
    seed and the shape alone: give each call a new seed. Where x is a part of a batch, its `first_row` in that gives it
    the draws that it would have there.
    """
    x = checks.real("x", x)
    formula, operands = _formula(x, rate, seed, kind, shared_axes, first_row)
    return mapping.evaluate(formula, *operands, out=checks.output(out, x, x.shape, x=x))


@devices.placed
def dropout_backward(
    dy: Tensor,
    rate: float,
    *,
    seed: int,
    kind: str = "bernoulli",
    shared_axes: Sequence[int] = (),
    first_row: int = 0,
    needs: Sequence[bool] = (True,),
    out: Sequence[Tensor | None] | None = None,
    accumulate: bool = False,
) -> InputGradient:
    """The gradient of `dropout` with the same options. It does not depend on x."""
    dy = checks.real("dy", dy)
    formula, operands = _formula(dy, rate, seed, kind, shared_axes, first_row)
    (given,) = checks.gradient_outputs(needs, out, accumulate, dy, {"dx": dy.shape}, dy=dy)
    (dx,) = mapping.gradients(formula, dy, operands, needs)
    return InputGradient(None if dx is None else layout.deliver(dx, given, accumulate))
