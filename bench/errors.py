"""Prints the rounding error of each convolution algorithm, as a Markdown table. Run it as a script."""

import numpy as np

from hotloop import kernels
from hotloop.kernels import reference

SHAPES = {
    "3x3, 56 x 56": ((4, 64, 56, 56), 3, 1),
    "3x3, 14 x 14": ((16, 256, 14, 14), 3, 1),
    "3x3 stride 2, 56 x 56": ((4, 64, 56, 56), 3, 2),
    "5x5, 28 x 28": ((8, 64, 28, 28), 5, 1),
    "3x3x3, 16 x 24 x 24": ((2, 32, 16, 24, 24), 3, 1),
}


def errors(shape: tuple[int, ...], taps: int, stride: int) -> list[float]:
    """The largest error in any of y, dx and dw, as a share of that array's largest value."""
    rng, options = np.random.default_rng(0), {"stride": stride, "padding": taps // 2}
    x, w = (rng.standard_normal(s, np.float32) for s in (shape, (shape[1], shape[1], *[taps] * (len(shape) - 2))))
    y = reference.conv(x, w, **options)
    dy = rng.standard_normal(y.shape, np.float32)
    exact, worst = (y, *reference.conv_backward(dy, x, w, **options)[:2]), []
    for dtype in np.float32, np.float64:
        for algorithm in "direct", "winograd":
            arrays, given = [array.astype(dtype) for array in (dy, x, w)], {**options, "algorithm": algorithm}
            ours = kernels.conv(*arrays[1:], **given), *kernels.conv_backward(*arrays, **given)[:2]
            worst.append(max(abs(a - b).max() / abs(b).max() for a, b in zip(ours, exact, strict=True)))
    return worst


if __name__ == "__main__":
    print("| Kernel and image | Channels | float32 direct | Winograd | float64 direct | Winograd |\n|---|" + "--:|" * 5)
    for name, case in SHAPES.items():
        print(f"| {name} | {case[0][1]} | {' | '.join(f'{error:.0e}' for error in errors(*case))} |")
