"""What all losses share: weights, the five reductions, and the three gradients that come with them."""

import functools
import math
from collections.abc import Callable

import numpy as np

from hotloop.kernels.core import checks, devices, layout
from hotloop.kernels.core.checks import PLAIN, Array, DType, Shape, Tensor
from hotloop.kernels.cpu.jit.compiler import Routine
from hotloop.kernels.cpu.jit.integers import ceil_div
from hotloop.kernels.cpu.jit.target import VECTOR_BYTES
from hotloop.kernels.cpu.runtime.launcher import Schedule
from hotloop.kernels.cpu.tuning import STREAM_BYTES
from hotloop.kernels.formulas import tracing
from hotloop.kernels.formulas.losses import ElementLoss
from hotloop.kernels.ops import sums

from . import elements as cpu

REDUCTIONS = ("mean_by_nonzero_weight_count", "mean", "mean_by_weight", "sum", "none")
Shortcut = tuple[Callable[..., None], float]


class Elementwise:
    """A loss with a value for each element. Each of its routines is traced when it is first needed."""

    def __init__(self, name: str, loss: ElementLoss) -> None:
        self.name, self.formula = name, loss.value

    @functools.cached_property
    def values(self) -> Routine:
        return cpu.value_routine(self.name, tracing.trace(lambda *args: [self.formula(*args)], 3))

    @functools.cached_property
    def gradients(self) -> Routine:
        source = tracing.trace(lambda *args: [tracing.derivative(self.formula(*args), x) for x in args[:2]], 3)
        return cpu.gradient_routine(self.name, source)


AS_GIVEN = Elementwise("given", ElementLoss(lambda a, y, _: a))  # for values that another kernel has computed


def checked_weights(weights: Tensor | float | None, like: Array, shape: Shape) -> Array | None:
    """The weights of unreduced losses of this shape."""
    if weights is None:
        return None
    if isinstance(weights, int | float | np.number):
        (array := layout.empty((), like)).fill(checks.scalar("weights", weights))
        return array
    array = checks.real("weights", weights, like)
    fits = array.ndim == len(shape) and all(w in (1, n) for w, n in zip(array.shape, shape, strict=True))
    if not fits and array.size != 1:
        per_example = f", such as {shape[:1] + (1,) * (len(shape) - 1)} for one per example" * (len(shape) > 1)
        raise ValueError(
            f"weights must be a scalar, or have shape {shape} with any axes set to 1{per_example}; got {array.shape}"
        )
    return array


def checked_dloss(dloss: Tensor | float, reduction: str, like: Array, shape: Shape) -> tuple[float, Array | None]:
    """The incoming gradient, as a number times an optional array."""
    if type(dloss) is float:
        return dloss, None
    if reduction == "none" and hasattr(dloss, "ndim") and dloss.ndim:
        return 1.0, checks.real("dloss", dloss, like, shape)
    if devices.is_on_a_gpu(dloss):  # where it stays
        return 1.0, checks.real("dloss", dloss, like, ())
    return checks.scalar("dloss", dloss), None


@functools.lru_cache(maxsize=1024)
def _schedule(size: int, summed: bool) -> Schedule:
    items = ceil_div(size, STREAM_BYTES)
    work = size // VECTOR_BYTES * 4
    return Schedule(items, summed, scratch_bytes=cpu.SCRATCH_BYTES, shared_bytes=8 * items, work=work)


@functools.lru_cache(maxsize=1024)
def _broadcast_axes(full: Shape, small: Shape, order: layout.Order) -> Array:
    words, stride = list[int](), 1
    for length, broadcast in reversed(sums.merged_axes(full, small, order)):
        words += length, 0 if broadcast else stride
        stride *= 1 if broadcast else length
    words += [1, 0] * (2 - len(words) // 2)
    return np.array([len(words) // 2, *words], np.int64)


@functools.lru_cache(maxsize=1024)
def _prepared(loss: Elementwise, backward: bool, dtype: DType, count: int, reduction: str) -> Shortcut | None:
    if dtype not in checks.REALS or count == 0 or reduction not in REDUCTIONS[:-1]:
        return None
    routine, schedule = loss.gradients if backward else loss.values, _schedule(count * dtype.itemsize, not backward)
    run = cpu.sweep.prepared(dtype, schedule, routine.address(dtype), count, None, None, None, False, 0.0)
    return run, 1.0 if reduction == "sum" else 1 / count


def shortcut(loss: object, backward: bool, a: Tensor, y: Tensor, reduction: str) -> Shortcut | None:
    """For the usual call, whose checks would take longer than a small loss: element-wise, reduced, without weights, on
    like row-major arrays. Gives `run(a, y, option, scale, da, dy, total)` and the reduction's scale, or else None."""
    usual = type(a) is type(y) is np.ndarray and type(loss) is Elementwise and type(reduction) is str
    if usual and a.flags.num & y.flags.num & PLAIN == PLAIN and a.shape == y.shape and a.dtype is y.dtype:
        return _prepared(loss, backward, a.dtype, a.size, reduction)
    return None


class Reduction:
    """The weighted loss of checked predictions `a` and labels `y`. Results are dense in `order`, that of `a`."""

    __slots__ = "_a", "_axes", "_divisor", "_loss", "_option", "_reduction", "_weights", "_y", "order"

    def __init__(
        self, loss: Elementwise, option: float, a: Array, y: Array, weights: Array | None, reduction: str
    ) -> None:
        self._loss, self._option, self._reduction = loss, option, reduction
        self.order = layout.order_of(a)
        self._a, self._y = layout.dense(a, self.order), layout.dense(y, self.order)
        self._weights: Array | None = None
        self._axes: Array | None = None
        self._divisor: float = a.size if reduction[0] == "m" else min(a.size, 1)
        if weights is not None and a.size:
            self._take_weights(weights.reshape((1,) * a.ndim) if weights.size == 1 else weights)

    def _take_weights(self, weights: Array) -> None:
        shape = self._a.shape
        self._weights = weights = layout.dense(weights, self.order)
        if weights.shape != shape:
            self._axes = _broadcast_axes(shape, weights.shape, self.order)
        if self._reduction.startswith("mean_by"):
            terms = "values" if self._reduction == "mean_by_weight" else "nonzeros"
            self._divisor = sums.total(weights, terms) * (self._a.size // weights.size)

    def _sweep(
        self, routine: Routine, scale: float, upstream: Array | None, first: Array | None, second: Array | None,
        total: Array | None, offset: float | None = None, weighted: bool = True,
    ) -> None:  # fmt: skip
        a, (weights, axes) = self._a, (self._weights, self._axes) if weighted else (None, None)
        cpu.sweep.launch(
            a.dtype, _schedule(a.nbytes, total is not None), routine.address(a.dtype), a.size, weights, axes, upstream,
            offset is not None, offset or 0.0, a, self._y, self._option, scale, first, second, total,
        )  # fmt: skip

    def forward(self, out: Array | None) -> Array:
        a = self._a
        if self._reduction == "none":
            values = layout.workplace(out, a.shape, a.dtype, self.order)
            self._sweep(self._loss.values, 1.0, None, values, None, None)
            return layout.deliver(values, out)
        total = np.empty((), a.dtype) if out is None else out
        if self._divisor == 0:
            total.fill(0)
        else:
            self._sweep(self._loss.values, 1 / self._divisor, None, None, None, total)
        return total

    def gradients(self, dloss: float, upstream: Array | None, da: Array | None, dy: Array | None) -> None:
        """Overwrite `da` and `dy`."""
        if self._divisor == 0:
            for gradient in da, dy:
                if gradient is not None:
                    gradient.fill(0)
        elif da is not None or dy is not None:
            upstream = None if upstream is None else layout.dense(upstream, self.order)
            self._sweep(self._loss.gradients, dloss * (1 / self._divisor), upstream, da, dy, None)

    def weights_gradient(self, dloss: float, upstream: Array | None, shape: Shape, spare: Array | None) -> Array:
        """A fresh array of the weights' `shape`. `spare` is an array like `a` that may be overwritten."""
        a, weights, by_weight = self._a, self._weights, self._reduction == "mean_by_weight"
        single = math.prod(shape) == 1
        if self._divisor == 0 or (single and by_weight):  # a single weight cancels from a weighted mean
            return np.zeros(shape, a.dtype)
        scale = dloss * (1 / self._divisor)
        upstream = None if upstream is None else layout.dense(upstream, self.order)
        if single and (weights is None or weights.item() != 0):
            total = np.empty(shape, a.dtype)
            self._sweep(self._loss.values, scale, upstream, None, None, total, weighted=False)
            return total
        assert weights is not None
        terms = layout.empty(a.shape, a.dtype, self.order) if spare is None or weights.shape == a.shape else spare
        offset = -scale * self.forward(None).item() if by_weight else 0.0
        self._sweep(self._loss.values, scale, upstream, terms, None, None, offset)
        return sums.sum_to(terms, weights.shape, self.order).reshape(shape)
