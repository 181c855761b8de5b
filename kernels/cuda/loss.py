"""Weighting and reducing losses, by `elementwise` and `sums`. A divisor that comes from weights stays on the GPU."""

import functools
import math
import operator
from collections.abc import Callable
from typing import Any

from hotloop.kernels.core import layout
from hotloop.kernels.core.devices import Array
from hotloop.kernels.core.strides import Shape
from hotloop.kernels.core.views import computed
from hotloop.kernels.formulas import tracing
from hotloop.kernels.formulas.losses import ElementLoss
from hotloop.kernels.formulas.tracing import Real
from hotloop.kernels.math import weighted, where

from . import elementwise, sums


def _over(x: Real, divisor: Real | None) -> Real:
    return x if divisor is None else where(divisor == 0, 0, x / divisor)


def _times(x: Real, *factors: Real | None) -> Real:
    for factor in factors:
        x = x if factor is None else weighted(factor, x)
    return x


def _values(value: Callable[..., Real], given: dict[str, Any]) -> list[Real]:
    return [_times(value(given["a"], given["y"], given["option"]), given["weights"])]


def _gradients(value: Callable[..., Real], given: dict[str, Any]) -> list[Real]:
    loss = value(given["a"], given["y"], given["option"])
    slopes = (tracing.derivative(loss, given[name]) * given["scale"] for name in "ay")
    return [_over(_times(slope, given["upstream"], given["weights"]), given["divisor"]) for slope in slopes]


def _weight_terms(value: Callable[..., Real], given: dict[str, Any]) -> list[Real]:
    """The terms of the weights' gradient. Here a zero weight hides only a value that is not finite."""
    term = _times(value(given["a"], given["y"], given["option"]), given["upstream"])
    if given["weights"] is not None:
        term = where((given["weights"] == 0) & ~(abs(term) < math.inf), 0, term)
    return [_over((term if given["mean"] is None else term - given["mean"]) * given["scale"], given["divisor"])]


_OPTIONAL = "weights", "upstream", "divisor", "mean"


@functools.cache
def _source(formula: Any, value: Callable[..., Real], arrays: tuple[str, ...], wanted: tuple[int, ...]) -> str:
    """The `wanted` results of `formula(value, given)`, as a function of the named arrays, the option and a scale."""

    def results(*values: Real) -> list[Real]:
        found = formula(value, dict.fromkeys(_OPTIONAL) | dict(zip((*arrays, "option", "scale"), values, strict=True)))
        return [found[i] for i in wanted]

    return tracing.trace(results, len(arrays) + 2)


def _scaled(x: Real, factor: Real) -> Real:
    return x * factor


class Reduction:
    """The weighted loss of checked predictions `a` and labels `y`. Results are dense in `order`, that of `a`."""

    def __init__(
        self, loss: ElementLoss, option: float, a: Array, y: Array, weights: Array | None, reduction: str
    ) -> None:
        self._value, self._option, self._reduction, self.order = loss.value, option, reduction, layout.order_of(a)
        self._arrays = {"a": a, "y": layout.dense(y, self.order)}
        self._count, self._divisor = max(a.size, 1) if reduction.startswith("mean") else 1, None
        if weights is not None and a.size:
            self._arrays["weights"] = weights = weights.reshape(()) if weights.size == 1 else weights
            if reduction.startswith("mean_by"):
                by_weight = reduction == "mean_by_weight"
                total = sums.careful_total(weights) if by_weight else sums.total(weights, "nonzeros").reshape(())
                self._count, self._divisor = 1, elementwise.apply(_scaled, [total], total, a.size // weights.size)

    def _run(
        self, run: Any, formula: Any, results: dict[int, Array], dloss: float, *more: Any, **optional: Array | None
    ) -> None:
        """Plan a formula through `run`, with each of its results going where `results` says for its number."""
        arrays = self._arrays | {name: array for name, array in optional.items() if array is not None}
        source = _source(formula, self._value, tuple(arrays), tuple(results))
        scale = computed(operator.truediv, dloss, self._count)
        run(source, [*arrays.values()], [*results.values()], (self._option, scale), *more)

    def forward(self, out: Array | None) -> Array:
        a, reduced = self._arrays["a"], self._reduction != "none"
        result = layout.empty(() if reduced else a.shape, a, None if reduced else self.order) if out is None else out
        if not a.size:
            result.fill(0)
        elif not reduced:
            self._run(elementwise.run, _values, {0: result}, 1)
        else:
            self._run(sums.run, _values, {0: result}, 1, self._count)
            if self._divisor is not None:
                elementwise.apply(_over, [result, self._divisor], result)
        return result

    def gradients(self, dloss: float, upstream: Array | None, da: Array | None, dy: Array | None) -> None:
        if results := {i: result for i, result in enumerate((da, dy)) if result is not None}:
            self._run(elementwise.run, _gradients, results, dloss, upstream=upstream, divisor=self._divisor)

    def weights_gradient(self, dloss: float, upstream: Array | None, shape: Shape) -> Array:
        """A new array of the weights' `shape`."""
        a, by_weight, single = self._arrays["a"], self._reduction == "mean_by_weight", math.prod(shape) == 1
        if not a.size or (single and by_weight):  # a single weight cancels from a weighted mean
            return layout.zeros(shape, a)
        result, mean = layout.empty(() if single else shape, a, None if single else self.order), None
        if by_weight:
            mean = self.forward(None)
            mean = mean if upstream is None else elementwise.apply(_scaled, [mean, upstream], mean)
        self._run(sums.run, _weight_terms, {0: result}, dloss, upstream=upstream, divisor=self._divisor, mean=mean)
        return result.reshape(shape)
