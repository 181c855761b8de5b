"""Linear maps of one spatial axis, such as an interpolation or a padding, and the tables that kernels take them as.

Positions are rounded as in PyTorch's CPU operators, since one rounding can decide which input an output reads.
"""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, TypeAlias

import numpy as np

from . import checks
from .devices import DType

Table: TypeAlias = np.ndarray[Any, Any]
_Terms: TypeAlias = tuple[Table, Table, Table]  # the output, the input and the weight of each term, sorted by output

_CUBIC_SLOPE = -0.75  # the parameter of Keys's kernel, "Cubic convolution interpolation", 1981
_SMALL_IMAGE = 128  # up to this height plus width of its result, PyTorch upsamples any image as a channels-last one


class AxisMap(NamedTuple):
    """A linear map from `size` positions to `out` positions."""

    rule: str
    size: int
    out: int
    options: tuple[Any, ...] = ()


class Taps(NamedTuple):
    """The maps of three axes, whose positions are numbered one axis after another.

    Position i is the sum of `weights[t] * source[indices[t]]` for t from `starts[i]` up to `starts[i + 1]`. No weight
    is zero, so a NaN reaches only the positions that depend on it.
    """

    starts: Table
    indices: Table
    weights: Table


def _axis_map(rule: str, size: int, out: int, *options: Any) -> AxisMap:
    return AxisMap(rule, checks.integer("size", size, 1), checks.integer("out", out, 1), options)


def _scale(scale: float | None) -> float | None:
    """PyTorch takes a scale that is not positive for none."""
    return None if scale is None or checks.number("scale", scale) <= 0 else float(scale)


def nearest(size: int, out: int, scale: float | None = None, exact: bool = False) -> AxisMap:
    """Each output copies the input at its left edge, or with `exact` at its centre. `scale` replaces `out / size`."""
    return _axis_map("nearest", size, out, _scale(scale), bool(exact))


def nearest_forward(
    shape: Sequence[int], outs: Sequence[int], scales: Sequence[float | None], exact: bool, channels_last: bool
) -> tuple[AxisMap, ...]:
    """The maps by which PyTorch's forward pass upsamples an array of this shape and memory format.

    PyTorch has two kernels, which choose different inputs for a few sizes. `nearest` follows the one for channels-last
    images, as PyTorch's backward passes all do.
    """
    axes = [nearest(*axis, exact) for axis in zip(shape[2:], outs, scales, strict=True)]
    by_pixel = (len(axes) > 1 and channels_last and shape[1] > 3) or (len(axes) == 2 and sum(outs) <= _SMALL_IMAGE)
    return tuple(axis if by_pixel else axis._replace(rule="nearest in planes") for axis in axes)


def linear(size: int, out: int, align_corners: bool, scale: float | None = None) -> AxisMap:
    """Interpolation between two inputs. With `align_corners`, the first and the last positions coincide."""
    return _axis_map("linear", size, out, _scale(scale), bool(align_corners))


def cubic(size: int, out: int, align_corners: bool, scale: float | None = None) -> AxisMap:
    """Cubic convolution of four inputs, with the edges repeated."""
    return _axis_map("cubic", size, out, _scale(scale), bool(align_corners))


def adaptive_average(size: int, out: int) -> AxisMap:
    """Each output is the mean of all the inputs that it overlaps."""
    return _axis_map("average", size, out)


def padded(size: int, before: int, after: int, mode: str) -> AxisMap:
    """Padding by the mode "reflect", "replicate" or "circular". A negative amount crops."""
    mode, size = checks.choice("mode", mode, ("reflect", "replicate", "circular")), checks.integer("size", size, 1)
    kept = size + min(before, 0) + min(after, 0)
    most = {"reflect": size - 1, "circular": kept}.get(mode)
    if most is not None and max(before, after) > most:
        raise ValueError(f"padding must be at most {most} for mode {mode!r} and size {size}, got ({before}, {after})")
    if before + size + after < 1:
        raise ValueError(f"padding must leave some of the {size} positions, got ({before}, {after})")
    return _axis_map(mode, size, before + size + after, int(before))


def _copies(axis: AxisMap, inputs: Table) -> _Terms:
    return np.arange(axis.out), inputs, np.ones(axis.out)


def _step(axis: AxisMap, real: Any, scale: float | None) -> Any:
    """The distance between two outputs, in inputs."""
    return real(axis.size) / real(axis.out) if scale is None else real(1 / scale)


def _centres(axis: AxisMap, real: Any, scale: float | None) -> Table:
    """Where the outputs lie among the inputs. The wider type makes one rounding of it, as a fused multiply-add does."""
    wide = np.float64 if real is np.float32 else np.longdouble
    return ((np.arange(axis.out, dtype=real) + 0.5).astype(wide) * _step(axis, real, scale) - 0.5).astype(real)


def _floor(axis: AxisMap, positions: Table) -> Table:
    """The input at or before each position, which is first rounded to float32."""
    return np.minimum(np.floor(positions.astype(np.float32)).astype(np.float64), axis.size - 1).astype(np.int64)


def _nearest(axis: AxisMap, real: Any) -> _Terms:
    scale, exact = axis.options
    outputs, step = np.arange(axis.out), _step(axis, np.float32, scale)
    if exact:
        return _copies(axis, _floor(axis, (outputs + 0.5) * step))
    if axis.out in (axis.size, 2 * axis.size):
        return _copies(axis, outputs // (axis.out // axis.size))
    return _copies(axis, _floor(axis, outputs.astype(np.float32) * step))


def _nearest_in_planes(axis: AxisMap, real: Any) -> _Terms:
    scale, exact = axis.options
    if exact:
        return _copies(axis, _floor(axis, np.maximum(_centres(axis, real, scale), 0).astype(np.float64) + 0.5))
    return _copies(axis, _floor(axis, np.arange(axis.out, dtype=real) * _step(axis, real, scale)))


def _between(axis: AxisMap, real: Any, least: float) -> tuple[Table, Table]:
    """For each output, the input before it, and how far it lies from there to the next."""
    scale, align_corners = axis.options
    if align_corners:
        positions = np.arange(axis.out, dtype=real) * (real(axis.size - 1) / real(max(axis.out - 1, 1)))
    else:
        positions = np.maximum(_centres(axis, real, scale), least)
    left = _floor(axis, positions)
    return left, np.clip(positions - left.astype(real), 0, 1)


def _windows(axis: AxisMap, first: Table, weights: Sequence[Table]) -> _Terms:
    """The terms of outputs that each read some neighbouring inputs, with the edges repeated."""
    inputs = np.clip(np.stack([first + tap for tap in range(len(weights))], 1), 0, axis.size - 1)
    return np.arange(axis.out).repeat(len(weights)), inputs.ravel(), np.stack(weights, 1).ravel()


def _linear(axis: AxisMap, real: Any) -> _Terms:
    if axis.out == axis.size:
        return _copies(axis, np.arange(axis.out))
    left, fraction = _between(axis, real, 0)
    return _windows(axis, left, [1 - fraction, fraction])


def _cubic(axis: AxisMap, real: Any) -> _Terms:
    left, fraction = _between(axis, real, -1)
    t, slope = fraction.astype(np.float64), _CUBIC_SLOPE
    inner = [(1 - d) * (1 + d - (slope + 2) * d * d) for d in (t, 1 - t)]
    return _windows(axis, left - 1, [slope * t * (1 - t) ** 2, *inner, slope * (1 - t) * t**2])


def _average(axis: AxisMap, real: Any) -> _Terms:
    outputs = np.arange(axis.out)
    first = outputs * axis.size // axis.out
    counts = -(-(outputs + 1) * axis.size // axis.out) - first
    inputs = np.arange(counts.sum()) + (first + counts - counts.cumsum()).repeat(counts)
    return outputs.repeat(counts), inputs, (1 / counts).repeat(counts)


def _reflect(axis: AxisMap, real: Any) -> _Terms:
    last = axis.size - 1
    return _copies(axis, last - abs(last - abs(np.arange(axis.out) - axis.options[0])))


def _replicate(axis: AxisMap, real: Any) -> _Terms:
    return _copies(axis, np.clip(np.arange(axis.out) - axis.options[0], 0, axis.size - 1))


def _circular(axis: AxisMap, real: Any) -> _Terms:
    """What wraps round is the part that cropping leaves."""
    (before,) = axis.options
    first, stop = max(-before, 0), min(axis.out - before, axis.size)
    return _copies(axis, first + (np.arange(axis.out) - max(before, 0)) % (stop - first))


_RULES: dict[str, Callable[[AxisMap, Any], _Terms]] = {
    "nearest": _nearest,
    "nearest in planes": _nearest_in_planes,
    "linear": _linear,
    "cubic": _cubic,
    "average": _average,
    "reflect": _reflect,
    "replicate": _replicate,
    "circular": _circular,
}


def taps(axes: Sequence[AxisMap], dtype: DType, transposed: bool) -> Taps:
    """The tables of up to three maps, or of their transposes. Axes of length 1 fill the first places."""
    missing = 3 - len(axes)
    counts, indices, weights = [np.array([0] + [1] * missing)], [np.zeros(missing, np.int64)], [np.ones(missing)]
    for axis in axes:
        outputs, inputs, factors = _RULES[axis.rule](axis, dtype.type)
        if not factors.all():
            outputs, inputs, factors = (table[factors != 0] for table in (outputs, inputs, factors))
        if transposed:
            order = np.argsort(inputs, kind="stable")
            outputs, inputs, factors = inputs, outputs[order], factors[order]
        counts.append(np.bincount(outputs, minlength=axis.size if transposed else axis.out))
        indices.append(inputs)
        weights.append(factors)
    return Taps(np.concatenate(counts).cumsum(), np.concatenate(indices), np.concatenate(weights, dtype=dtype))
