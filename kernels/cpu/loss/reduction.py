"""Planning what all losses share: weights, the five reductions, and the three gradients that come with them."""

import math

import numpy as np

from hotloop.kernels.core import layout
from hotloop.kernels.core.devices import Array, DType
from hotloop.kernels.core.integers import ceil_div
from hotloop.kernels.core.strides import Shape
from hotloop.kernels.cpu import sums
from hotloop.kernels.cpu.jit.compiler import Routine
from hotloop.kernels.cpu.jit.target import VECTOR_BYTES
from hotloop.kernels.cpu.runtime.launcher import Schedule
from hotloop.kernels.cpu.tuning import STREAM_BYTES
from hotloop.kernels.formulas.losses import ElementLoss

from .elements import SCRATCH_BYTES, gradient_routine, sweep, value_routine


def _or_null(array: Array | None, like: Array) -> Array | DType:
    """An absent array becomes a null pointer of the dtype that it would have, so that fewer variants are compiled."""
    return like.dtype if array is None else array


class Reduction:
    """The weighted loss of checked predictions `a` and labels `y`. Results are dense in `order`, that of `a`.

    If `a` has 16 bits, the weights and the arrays for results may be like it or be float32.
    """

    def __init__(
        self, loss: ElementLoss, option: float, a: Array, y: Array, weights: Array | None, reduction: str
    ) -> None:
        self._loss, self._option, self._reduction = loss, option, reduction
        self.order = layout.order_of(a)
        self._a, self._y = layout.dense(a, self.order), layout.dense(y, self.order)
        self._wide = layout.widened(a)
        self._weights: Array | None = None
        self._axes: Array | None = None
        self._weight_sum: Array | None = None
        self._divisor = a.size if reduction.startswith("mean") else 1
        if weights is not None and a.size:
            self._take_weights(weights.reshape((1,) * a.ndim) if weights.size == 1 else weights)

    def _take_weights(self, weights: Array) -> None:
        self._weights = weights = layout.dense(weights, self.order)
        if weights.shape != self._a.shape:
            axes = sums.broadcast_axes(self._a.shape, weights.shape, self.order)
            axes += [(1, 0)] * (2 - len(axes))
            self._axes = np.array([len(axes), *np.ravel(axes)], np.int64)
        if self._reduction.startswith("mean_by"):
            self._weight_sum = sums.total(weights, "values" if self._reduction == "mean_by_weight" else "nonzeros")
            self._divisor = self._a.size // weights.size

    def _sweep(
        self, routine: Routine, scale: float, upstream: Array | None, first: Array | None, second: Array | None,
        total: Array | None, for_weights: bool = False, mean: Array | None = None,
    ) -> None:  # fmt: skip
        a, upstream = self._a, None if upstream is None else layout.dense(upstream, self.order)
        nbytes = a.size * self._wide.itemsize
        items, work = ceil_div(nbytes, STREAM_BYTES), nbytes // VECTOR_BYTES * 4
        schedule = Schedule(items, total is not None, scratch_bytes=SCRATCH_BYTES, shared_bytes=8 * items, work=work)
        result = next(array for array in (first, second, total) if array is not None)
        first_type, second_type = ((result if array is None else array).dtype for array in (first, second))
        address = routine.address(a.dtype, a=a.dtype, y=a.dtype, first=first_type, second=second_type)
        weights, incoming = _or_null(self._weights, a), _or_null(upstream, a)
        results = [_or_null(array, result) for array in (first, second, total)]
        sweep.add_step(
            a.dtype, schedule, address, a.size, weights, self._axes, incoming, for_weights, mean, a, self._y,
            self._option, scale, self._divisor, self._weight_sum, *results,
        )  # fmt: skip

    def forward(self, out: Array | None) -> Array:
        if self._reduction == "none":
            values = layout.output_buffer(out, self._a.shape, self._a, self.order)
            self._sweep(value_routine(self._loss), 1.0, None, values, None, None)
            return layout.write_back(values, out)
        total = layout.empty((), self._a) if out is None else out
        self._sweep(value_routine(self._loss), 1.0, None, None, None, total)
        return total

    def gradients(self, dloss: float, upstream: Array | None, da: Array | None, dy: Array | None) -> None:
        """Write the gradients of the predictions and the labels into `da` and `dy`. Either may be None."""
        if da is not None or dy is not None:
            self._sweep(gradient_routine(self._loss), dloss, upstream, da, dy, None)

    def weights_gradient(self, dloss: float, upstream: Array | None, shape: Shape) -> Array:
        """The gradient of the weights, as a new array of their `shape`. It is float32 if `a` has 16 bits."""
        a, by_weight, single = self._a, self._reduction == "mean_by_weight", math.prod(shape) == 1
        if not a.size or (single and by_weight):  # a single weight cancels from a weighted mean
            return layout.zeros(shape, self._wide)
        if single:
            total = layout.empty(shape, self._wide)
            self._sweep(value_routine(self._loss), dloss, upstream, None, None, total, True)
            return total
        terms = layout.empty(a.shape, self._wide, self.order)
        mean = self.forward(layout.empty((), self._wide)) if by_weight else None
        self._sweep(value_routine(self._loss), dloss, upstream, terms, None, None, True, mean)
        return sums.sum_to(terms, shape, self.order)
