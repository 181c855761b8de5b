"""The sliding windows of convolution and pooling: for each tap, a strided view of the padded input."""

import itertools
import math
from typing import Any

import numpy as np

from ._arrays import Array, double


def per_axis(value: Any, rank: int) -> list[Any]:
    return list(value) if isinstance(value, tuple | list) else [value] * rank


class Windows:
    def __init__(
        self,
        x: Array,
        kernel_size: Any,
        stride: Any = None,
        padding: Any = 0,
        dilation: Any = 1,
        ceil_mode: bool = False,
    ) -> None:
        rank = x.ndim - 2
        options = (per_axis(v, rank) for v in (kernel_size, stride or kernel_size, padding, dilation))
        self.pads, self.overhang, views = [(0, 0), (0, 0)], [(0, 0), (0, 0)], []
        for size, taps, step, pad, spacing in zip(x.shape[2:], *options, strict=True):
            span = (taps - 1) * spacing + 1
            total = max((math.ceil(size / step) - 1) * step + span - size, 0)
            named = {"valid": (0, 0), "causal": (span - 1, 0), "same": (total // 2, total - total // 2)}
            before, after = named[pad] if isinstance(pad, str) else per_axis(pad, 2)
            starts = list(range(0, before + size + after - span + (step if ceil_mode else 1), step))
            if ceil_mode and starts[-1] >= before + size:
                starts.pop()
            self.pads.append((before, after))
            self.overhang.append((0, max(starts[-1] + span - (before + size + after), 0)))
            views.append([slice(t * spacing, t * spacing + starts[-1] + 1, step) for t in range(taps)])
        self.taps = [(slice(None), slice(None), *view) for view in itertools.product(*views)]  # in row-major order
        self.inside = tuple(slice(before, before + n) for (before, _), n in zip(self.pads, x.shape, strict=True))

    def pad(self, x: Array, value: float = 0.0, beyond: float = 0.0) -> Array:
        return np.pad(np.pad(double(x), self.pads, constant_values=value), self.overhang, constant_values=beyond)
