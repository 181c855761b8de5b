"""Dropout. Its random numbers follow from a seed and each element's index, so the backward pass draws them again."""

import math
from collections.abc import Sequence

from hotloop.kernels.core import checks, layout
from hotloop.kernels.core.checks import Array, Tensor
from hotloop.kernels.core.problems import Noise
from hotloop.kernels.core.views import computed
from hotloop.kernels.formulas.activations import SELU_ALPHA, SELU_SCALE
from hotloop.kernels.formulas.random import normal, two_noises
from hotloop.kernels.formulas.tracing import Real
from hotloop.kernels.math import fma, where

from . import mapping
from .activation import InputGradient
from .dispatch import planned
from .mapping import Formula, Operand

_SATURATED = -SELU_SCALE * SELU_ALPHA  # SELU's lower bound
_planned = planned("rate", "seed", "first_row")


def dropped(x: Real, rate: Real, scale: Real, u: Real) -> Real:
    return where(u < rate, 0, x * scale)


def _saturated(x: Real, rate: Real, low: Real, scale: Real, shift: Real, u: Real) -> Real:
    return fma(where(u < rate, low, x), scale, shift)


def _jittered(x: Real, deviation: Real, u: Real, v: Real) -> Real:
    return x * fma(normal(u, v), deviation, 1)


def _alpha_scale(rate: float) -> float:
    return ((1 - rate) + _SATURATED**2 * (1 - rate) * rate) ** -0.5


def _formula(
    x: Array, rate: float, seed: int, kind: str, shared_axes: Sequence[int], first_row: int
) -> tuple[Formula, list[Operand]]:
    rate = computed(checks.number, "rate", rate, 0, 1)
    seed = computed(checks.integer, "seed", seed, 0)
    first_row = computed(checks.integer, "first_row", first_row, 0)
    shared = checks.axes("shared_axes", shared_axes, x.ndim)
    shape = tuple(1 if axis in shared else n for axis, n in enumerate(x.shape))
    noise = Noise(seed, shape, 0, 0 if 0 in shared else first_row)
    if checks.choice("kind", kind, ("bernoulli", "alpha", "gaussian")) == "bernoulli":
        return dropped, [x, rate, computed(lambda rate: 1 / (1 - rate), rate), noise]
    if kind == "gaussian":
        return _jittered, [x, computed(lambda rate: math.sqrt(rate / (1 - rate)), rate), *two_noises(noise)]
    scale = computed(_alpha_scale, rate)
    shift = computed(lambda scale, rate: -scale * rate * _SATURATED, scale, rate)
    return _saturated, [x, rate, _SATURATED, scale, shift, noise]


@_planned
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
    variance of SELU's outputs (arXiv:1706.02515). One draw serves along all `shared_axes`. The draws depend only on the
    seed and the shape: give each call a new seed. If x is a slice of a batch, pass its offset as `first_row` to get the
    draws that the whole batch would have there.
    """
    x = checks.real("x", x, halves=True)
    formula, operands = _formula(x, rate, seed, kind, shared_axes, first_row)
    return mapping.evaluate(formula, *operands, out=checks.output(out, x, x.shape, x=x))


@_planned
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
    dy = checks.real("dy", dy, halves=True)
    formula, operands = _formula(dy, rate, seed, kind, shared_axes, first_row)
    (given,) = checks.gradient_outputs(needs, out, accumulate, dy, {"dx": dy.shape}, dy=dy)
    (dx,) = mapping.gradients(formula, dy, operands, needs, [accumulate and given is not None])
    return InputGradient(None if dx is None else layout.write_back(dx, given, accumulate))
