"""From `stride=`, `padding=` and `dilation=` to the geometry of a sliding window.

PyTorch's fake kernels call these functions with symbolic sizes. So sizes meet only arithmetic and comparisons: hashing
one, or converting it to `int`, would specialise a compiled graph to that size.
"""

from collections.abc import Sequence
from typing import Any, TypeAlias

from . import checks
from .checks import Array, Shape
from .problems import LARGEST_SIZE, Slide

PerAxis: TypeAlias = int | Sequence[int]
Padding: TypeAlias = int | str | Sequence[int | Sequence[int]]

WINOGRAD_TAPS, WINOGRAD_STRIDE = 5, 2  # the most on an axis, if there are several


def _is_too_large(size: int) -> bool:
    """Whether a size exceeds the limit. A symbolic size passes, and is checked once it is known."""
    return isinstance(size, int) and size > LARGEST_SIZE


def _size(name: str, value: Any, least: int) -> int:
    if type(value).__name__ == "SymInt":  # padding that was worked out from symbolic sizes
        return value
    size = checks.integer(name, value, least)
    if size > LARGEST_SIZE:
        raise ValueError(f"{name} must be at most {LARGEST_SIZE}, got {size}")
    return size


def _entries(name: str, value: Any, rank: int) -> Sequence[Any]:
    if not isinstance(value, tuple | list):
        return (value,) * rank
    if len(value) != rank:
        raise ValueError(f"{name} must be an integer or have one entry for each of {rank} spatial axes, got {value!r}")
    return value


def per_axis(name: str, value: PerAxis, rank: int, least: int = 1) -> Shape:
    """Expand an option to one integer for each spatial axis."""
    return tuple([_size(name, entry, least) for entry in _entries(name, value, rank)])


def pads(padding: Padding, sizes: Shape, spans: list[int], strides: Shape) -> list[tuple[int, int]]:
    if not isinstance(padding, str):
        pairs = [p if isinstance(p, tuple | list) else (p, p) for p in _entries("padding", padding, len(sizes))]
        if any(len(pair) != 2 for pair in pairs):
            raise ValueError(f"padding must have an integer or a (before, after) pair for each axis, got {padding!r}")
        return [(_size("padding", before, 0), _size("padding", after, 0)) for before, after in pairs]
    if checks.choice("padding", padding, ("valid", "same", "causal")) == "valid":
        return [(0, 0)] * len(sizes)
    if padding == "causal":
        if len(sizes) != 1:
            raise ValueError(f"padding='causal' needs one spatial axis, got {len(sizes)}")
        return [(spans[0] - 1, 0)]
    totals = [max(span - 1 - (size - 1) % stride, 0) for size, span, stride in zip(sizes, spans, strides, strict=True)]
    return [(total // 2, total - total // 2) for total in totals]


def slides(
    sizes: Shape, taps: Shape, stride: PerAxis, padding: Padding, dilation: PerAxis, ceil_mode: bool = False
) -> tuple[Slide, ...]:
    """The window along each spatial axis of an input of `sizes`."""
    if 0 in sizes:
        raise ValueError(f"x must have no empty spatial axis, got sizes {sizes}")
    strides, dilations = per_axis("stride", stride, len(sizes)), per_axis("dilation", dilation, len(sizes))
    spans = [(k - 1) * d + 1 for k, d in zip(taps, dilations, strict=True)]
    result = []
    for axis, (before, after) in enumerate(pads(padding, sizes, spans, strides)):
        size, step = sizes[axis], strides[axis]
        out = (before + size + after - spans[axis] + (step - 1 if ceil_mode else 0)) // step + 1
        if ceil_mode and (out - 1) * step >= before + size:  # the last window must start before the trailing padding
            out -= 1
        if out < 1:
            raise ValueError(
                f"x must be at least as large as the window, which spans {spans[axis]} on spatial axis {axis}; "
                f"got {size} with padding ({before}, {after})"
            )
        if _is_too_large(spans[axis]):
            raise ValueError(f"dilation must leave a window of at most {LARGEST_SIZE}, got one of {spans[axis]}")
        result.append(Slide(size, taps[axis], step, dilations[axis], before, after, out))
    return tuple(result)


def transposed_slides(
    sizes: Shape, taps: Shape, stride: PerAxis, padding: Padding, output_padding: PerAxis, dilation: PerAxis
) -> tuple[Slide, ...]:
    """The windows of the convolution that a transposed one is the data gradient of. Their outputs have `sizes`."""
    if 0 in sizes:
        raise ValueError(f"x must have no empty spatial axis, got sizes {sizes}")
    strides, dilations = per_axis("stride", stride, len(sizes)), per_axis("dilation", dilation, len(sizes))
    extras = per_axis("output_padding", output_padding, len(sizes), 0)
    spans, result = [(k - 1) * d + 1 for k, d in zip(taps, dilations, strict=True)], []
    both = pads(padding, tuple(n * s for n, s in zip(sizes, strides, strict=True)), spans, strides)
    for n, k, step, d, span, extra, (before, after) in zip(
        sizes, taps, strides, dilations, spans, extras, both, strict=True
    ):
        fixed = isinstance(padding, str) and padding != "valid"
        if extra >= (1 if fixed else max(step, d)):
            need = f"0 with padding={padding!r}" if fixed else "less than the stride or the dilation"
            raise ValueError(f"output_padding must be {need}, got {output_padding!r}")
        if isinstance(padding, str) and padding == "causal":
            before, after = 0, max(span - step, 0)
        size = n * step if fixed else (n - 1) * step + span - before - after + extra
        if size < 1 or _is_too_large(size) or _is_too_large(span):
            raise ValueError(
                f"stride, dilation and padding must leave 1 to {LARGEST_SIZE} outputs on each axis, got {size}"
            )
        result.append(Slide(size, k, step, d, before, after, n))
    return tuple(result)


def spatial_rank(x: Any, w: Any = None) -> int:
    """The number of spatial axes of x (N, C, *spatial), which w must share. Both may be any library's arrays."""
    if not 3 <= x.ndim <= 5:
        raise ValueError(f"x must be (N, C, *spatial) with 1 to 3 spatial axes, got shape {tuple(x.shape)}")
    if w is not None and w.ndim != x.ndim:
        raise ValueError(f"w must have {x.ndim} axes like x, got shape {tuple(w.shape)}")
    return x.ndim - 2


def winograd_is_possible(axes: Sequence[Any]) -> bool:
    """Whether Winograd's algorithm can take a window with these axes. The CPU's planner compiles this too.

    A 1-D window must be padded alike on both sides, by half its reach. Any other may be meant to be causal.
    """
    real_axes, last = 0, axes[-1]
    for axis in axes:
        real_axes += 1 if max(axis.size, axis.taps, axis.stride, axis.out) > 1 else 0
    if real_axes == 1 and last.taps > 2:
        reach = (last.taps - 1) * last.dilation
        return last.stride == 1 and last.before == last.after and reach <= 2 * last.before <= reach + last.dilation
    with_several_taps = 0
    for axis in axes:
        if axis.taps > WINOGRAD_TAPS or axis.stride > min(axis.taps, WINOGRAD_STRIDE):
            return False
        if axis.stride > 1 and axis.dilation > 1:
            return False
        with_several_taps += 1 if axis.taps > 1 else 0
    return with_several_taps >= 2


def images(x: checks.Tensor, *, halves: checks.Halves = False) -> Array:
    """The checked x (N, C, *spatial). `halves` admits bfloat16 and float16."""
    spatial_rank(array := checks.real("x", x, halves=halves))
    if array.shape[1] == 0:
        raise ValueError(f"x must have at least one channel, got shape {array.shape}")
    return array


def output_shape(batch: int, channels: int, axes: tuple[Slide, ...]) -> Shape:
    return batch, channels, *[axis.out for axis in axes]
