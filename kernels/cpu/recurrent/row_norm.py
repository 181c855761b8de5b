"""Layer normalisation of one row, in place. Rows have room for whole vectors."""

from hotloop.kernels.cpu.jit.compiler import Routine
from hotloop.kernels.cpu.jit.integers import round_up
from hotloop.kernels.cpu.jit.memory import Ptr
from hotloop.kernels.cpu.simd.vector import fma, keep_first, lane_sum, lanes, load, scalar_sqrt, splat, store


def _normalise(row: Ptr, count: int, eps: float, keep: Ptr) -> None:
    """Set row to `(row - mean) / sqrt(var + eps)`, with 0 / 0 = 0. `keep` gets a copy, then a vector of the scale."""
    step, total, squares = lanes(row), splat(row, 0.0), splat(row, 0.0)
    for j in range(0, count, step):
        total += keep_first(load(row + j) - row[0], count - j, 0.0)  # so that equal values give exact zeros
    first, shift = row[0], lane_sum(total) / count
    for j in range(0, count, step):
        centred = keep_first(load(row + j) - first - shift, count - j, 0.0)
        squares = fma(centred, centred, squares)
        store(row + j, centred)
    variance = lane_sum(squares) / count + eps
    factor = splat(row, 0.0 if variance == 0 else 1 / scalar_sqrt(variance))
    for j in range(0, count, step):
        store(row + j, load(row + j) * factor)
        store(keep + j, load(row + j))
    store(keep + round_up(count, step), factor)


def _normalise_backward(d: Ptr, count: int, kept: Ptr) -> None:
    """The vjp of `_normalise`, in place in `d`. `kept` is what that stored in `keep`."""
    step, total, along = lanes(d), splat(d, 0.0), splat(d, 0.0)
    for j in range(0, count, step):
        total += keep_first(load(d + j), count - j, 0.0)
        along += keep_first(load(d + j) * load(kept + j), count - j, 0.0)
    mean, slope, factor = lane_sum(total) / count, lane_sum(along) / count, load(kept + round_up(count, step))
    for j in range(0, count, step):
        store(d + j, fma(load(kept + j), -slope, load(d + j) - mean) * factor)


normalise, normalise_backward = Routine(_normalise), Routine(_normalise_backward)
